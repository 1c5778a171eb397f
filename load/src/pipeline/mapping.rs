//! Binds a load's options to its table: which fields the source has, and where each column comes from.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use chrono::{DateTime, NaiveDateTime, Utc};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, Result, did_you_mean};
use hydrofoil_sql::{Context, Scope};
use hydrofoil_storage::{Aggregation, Column, ColumnType, Model};
use hydrofoil_tables::{Generated, Table, Tables, WriteOptions, generated_columns};

use super::expression::Expression;
use super::json_path::PathTree;
use crate::options::{Format, Options};

/// 0 or `upsert`, or 1 or `delete`.
pub const OPERATION: &str = "__op";

/// How the source tells its fields.
pub enum Fields {
    /// It does not: they are those of `columns`, or else the table's.
    Listed,
    /// By a header.
    Named(Vec<String>),
    /// By a schema, which includes the path's columns.
    Typed(SchemaRef),
}

pub struct Mapping {
    pub table: Table,
    pub options: Options,
    pub(super) write: WriteOptions,
    /// In the source's order, and then the path's.
    pub(super) fields: Vec<SourceField>,
    /// The fields that are used. Expressions run over these.
    pub used: SchemaRef,
    /// The columns to write, by their place in the table.
    pub(super) outputs: Vec<(usize, Feed)>,
    pub(super) operation: Option<Feed>,
    /// The write computes them. They are tried here first, so that a value which does not fit rejects only its row.
    pub(super) generated: Vec<(Expression, Generated)>,
    /// Over the outputs, and the fields that have other names.
    pub(super) condition: Option<Expression>,
    pub(super) partitions: Option<HashSet<Vec<Datum>>>,
    pub(super) json_paths: PathTree,
    pub(super) began: DateTime<Utc>,
    /// The same, on the load's clock.
    pub(super) now: NaiveDateTime,
}

pub(super) struct SourceField {
    pub name: String,
    pub is_used: bool,
    /// The type of the column that takes it unchanged.
    pub target: Option<ColumnType>,
    pub feeds_key: bool,
}

pub(super) enum Feed {
    /// By its name among the used ones.
    Field(String),
    Computed(Expression),
    Omitted,
}

impl Mapping {
    pub fn new(tables: &Tables, table: Table, options: Options, fields: Fields) -> Result<Self> {
        let table = if options.are_partitions_temporary { table.with_temporary_partitions()? } else { table };
        let snapshot = tables.storage.metadata().snapshot();
        let partitions =
            options.partitions.as_ref().map(|names| table.partitions_named(&snapshot, names)).transpose()?;
        Self::at(table, options, fields, partitions, Utc::now())
    }

    /// `table` has the partitions that the options name, and `partitions` are their values.
    pub(super) fn at(
        table: Table,
        options: Options,
        fields: Fields,
        partitions: Option<Vec<Vec<Datum>>>,
        began: DateTime<Utc>,
    ) -> Result<Self> {
        let mut assigned = HashMap::new();
        for (name, text) in options.columns.iter().filter_map(|item| Some((&item.name, item.expression.as_ref()?))) {
            if !name.eq_ignore_ascii_case(OPERATION) {
                table.column(name).and_then(|_| table.writable_column(name))?;
            }
            if assigned.insert(name.to_lowercase(), text).is_some() {
                return Err(Error::invalid(format!("`{name}` is assigned twice; remove one")));
            }
        }
        let source = source_schema(&table, &options, fields, &|name| assigned.contains_key(&name.to_lowercase()))?;
        let scope = Scope::new(DEFAULT_CATALOG, Some(&table.name.database));
        let context = Context {
            scope: &scope,
            variables: &options.variables,
            user_variables: &HashMap::new(),
            user: "",
            connection_id: 0,
            last_query_id: None,
            now: began,
            lift_literals: false,
        };

        let mut by_name = HashMap::<_, Vec<_>>::new();
        source.fields().iter().for_each(|field| by_name.entry(field.name().to_lowercase()).or_default().push(field));
        let feed = |name: &str| match (assigned.get(&name.to_lowercase()), by_name.get(&name.to_lowercase())) {
            (Some(text), _) => Expression::bind(text, &source, &context)
                .map(Feed::Computed)
                .map_err(|error| error.context(format_args!("in the expression for `{name}`"))),
            (None, Some(found)) if found.len() > 1 => {
                Err(Error::invalid(format!("several fields are called `{name}`; rename all but one")))
            }
            (None, found) => Ok(found.map_or(Feed::Omitted, |found| Feed::Field(found[0].name().clone()))),
        };
        let mut outputs = Vec::new();
        for (position, column) in table.columns().iter().enumerate() {
            // An export has such a field, and its values are computed again.
            match if column.is_generated() { Feed::Omitted } else { feed(&column.name)? } {
                Feed::Omitted if options.is_partial => {}
                feed => outputs.push((position, feed)),
            }
        }
        let operation = Some(feed(OPERATION)?).filter(|feed| !matches!(feed, Feed::Omitted));
        let condition = options.condition.as_ref().map(|text| {
            let visible = condition_schema(&table, &outputs, &source);
            Expression::bind_condition(text, &visible, &context).map_err(|error| error.context("in \"where\""))
        });
        let condition = condition.transpose()?;

        let schema = table.definition.schema();
        let generated = generated_columns(&table.definition)?.into_iter().filter(|_| !options.is_partial);
        let generated = generated.map(|column| Ok((Expression::new(column.expr.clone(), &schema)?, column)));
        let generated = generated.collect::<Result<_>>()?;

        let fields = describe_fields(&table, &source, &outputs, operation.as_ref(), condition.as_ref());
        let used = source.fields().iter().zip(&fields).filter(|(_, field)| field.is_used);
        let used = Arc::new(Schema::new(used.map(|(field, _)| Arc::clone(field)).collect::<Vec<_>>()));
        let now = options.variables.time_zone().wall_clock(began);
        let mapping = Self {
            write: WriteOptions {
                columns: options.is_partial.then(|| outputs.iter().map(|(position, _)| *position).collect()),
                merge_condition: options.merge_condition.as_ref().map(|name| table.column(name)).transpose()?,
                now: Some(now),
                ..WriteOptions::default()
            },
            json_paths: options.json.tree(&fields[..fields.len().saturating_sub(options.path_columns.len())])?,
            partitions: partitions.map(HashSet::from_iter),
            began,
            now,
            table,
            options,
            fields,
            used,
            outputs,
            operation,
            generated,
            condition,
        };
        mapping.check().map(|()| mapping)
    }

    /// Those that are in the records.
    pub(super) fn record_fields(&self) -> &[SourceField] {
        &self.fields[..self.fields.len() - self.options.path_columns.len()]
    }

    pub(super) fn takes_deletes(&self) -> bool {
        matches!(self.table.definition.model, Model::Primary | Model::Unique)
    }

    fn check(&self) -> Result<()> {
        let (table, name) = (&self.table, &self.table.name);
        let keyed_options = [
            ("envelope", self.options.envelope().is_some()),
            ("partial_update", self.options.is_partial),
            ("merge_condition", self.options.merge_condition.is_some()),
        ];
        if let Some((key, _)) = keyed_options.iter().find(|(_, is_set)| *is_set && !self.takes_deletes()) {
            return Err(Error::invalid(format!(
                "\"{key}\" needs a PRIMARY KEY or UNIQUE KEY table, which `{name}` is not"
            )));
        }
        let is_sum_or_key = |column: &Column| column.aggregation.is_none_or(|kind| kind == Aggregation::Sum);
        if self.options.is_negative
            && !(table.definition.model == Model::Aggregate && table.columns().iter().all(is_sum_or_key))
        {
            return Err(Error::invalid(format!(
                "NEGATIVE needs an AGGREGATE KEY table of sums, which `{name}` is not"
            )));
        }
        if self.outputs.iter().all(|(_, feed)| matches!(feed, Feed::Omitted)) {
            return Err(Error::invalid(format!("\"columns\" names no column of `{name}`; DESC lists them")));
        }
        // A field may be named only to skip it, but hardly by nearly the name of a column that gets nothing.
        let fed = self.outputs.iter().filter(|(_, feed)| !matches!(feed, Feed::Omitted));
        let fed: HashSet<_> = fed.map(|(position, _)| *position).collect();
        let unfed = || table.columns().iter().enumerate().filter(|(position, _)| !fed.contains(position));
        for field in self.fields.iter().filter(|field| !field.is_used && field.name.len() > 3) {
            let letters = |name: &str| name.trim_end_matches(|mark: char| mark.is_ascii_digit()).to_lowercase();
            let others = unfed().map(|(_, column)| &column.name).filter(|name| letters(name) != letters(&field.name));
            let nearest = did_you_mean(&field.name, others.filter(|name| name.len().abs_diff(field.name.len()) < 2));
            if !nearest.is_empty() && table.column(&field.name).is_err() {
                return Err(Error::invalid(format!(
                    "field `{}` is no column of `{name}`{nearest} To skip the field, give it another name",
                    field.name
                )));
            }
        }
        // A delete needs only the key.
        for (position, feed) in &self.outputs {
            if matches!(feed, Feed::Omitted) && (self.operation.is_none() || self.is_key(*position)) {
                table.omitted(*position, 1, self.now)?;
            }
        }
        Ok(())
    }

    pub(super) fn is_key(&self, position: usize) -> bool {
        position < self.table.definition.key.len()
    }
}

impl Feed {
    fn fields(&self) -> &[String] {
        match self {
            Self::Field(name) => std::slice::from_ref(name),
            Self::Computed(expression) => &expression.columns,
            Self::Omitted => &[],
        }
    }
}

fn source_schema(
    table: &Table,
    options: &Options,
    fields: Fields,
    is_assigned: &dyn Fn(&str) -> bool,
) -> Result<Schema> {
    let is_from_path = |name: &str| options.path_columns.iter().any(|path| path.to_lowercase() == name.to_lowercase());
    let listed = options.columns.iter().filter(|item| item.expression.is_none());
    let mut listed: Vec<_> = listed.map(|item| item.name.clone()).collect();
    let is_listed = !listed.is_empty();
    if !is_listed {
        let names = table.writable_columns().map(|position| table.columns()[position].name.clone());
        listed = names.filter(|name| !is_from_path(name)).collect();
    }
    let mut names = match fields {
        Fields::Listed => listed,
        Fields::Named(names) => names,
        Fields::Typed(schema) => {
            let find =
                |name: &str| schema.fields().iter().find(|field| field.name().to_lowercase() == name.to_lowercase());
            if let Some(missing) = listed.iter().find(|name| find(name).is_none() && (is_listed || !is_assigned(name)))
            {
                let nearest = did_you_mean(missing, schema.fields().iter().map(|field| field.name()));
                let advice = if nearest.is_empty() { "; list the columns that they have" } else { &nearest };
                return Err(Error::invalid(format!("the files have no column `{missing}`{advice}")));
            }
            if !is_listed {
                return Ok(schema.as_ref().clone());
            }
            let found = listed.iter().chain(&options.path_columns).filter_map(|name| find(name).cloned());
            return Ok(Schema::new(found.collect::<Vec<_>>()));
        }
    };
    let has_operation = is_assigned(OPERATION) || names.iter().any(|name| name.eq_ignore_ascii_case(OPERATION));
    if options.format == Format::Json && options.json.paths.is_none() && !has_operation {
        names.push(OPERATION.to_owned());
    }
    let field = |name: &String| {
        // Only a change record can spell bytes that are not text.
        let takes_bytes = |position: usize| table.columns()[position].column_type.to_arrow() == DataType::BinaryView;
        let is_bytes = options.envelope().is_some() && !is_assigned(name) && table.column(name).is_ok_and(takes_bytes);
        Field::new(name, if is_bytes { DataType::BinaryView } else { DataType::Utf8View }, true)
    };
    Ok(Schema::new(names.iter().chain(&options.path_columns).map(field).collect::<Vec<_>>()))
}

fn condition_schema(table: &Table, outputs: &[(usize, Feed)], source: &Schema) -> Schema {
    let columns = outputs.iter().map(|(position, _)| &table.columns()[*position]);
    let names: HashSet<_> = columns.clone().map(|column| column.name.to_lowercase()).collect();
    let others = source.fields().iter().filter(|field| !names.contains(&field.name().to_lowercase())).cloned();
    let columns = columns.map(|column| Arc::new(Field::new(&column.name, column.column_type.to_arrow(), true)));
    Schema::new(columns.chain(others).collect::<Vec<_>>())
}

fn describe_fields(
    table: &Table,
    source: &Schema,
    outputs: &[(usize, Feed)],
    operation: Option<&Feed>,
    condition: Option<&Expression>,
) -> Vec<SourceField> {
    let feeds = outputs.iter().map(|(_, feed)| feed).chain(operation);
    let used: HashSet<_> =
        feeds.flat_map(Feed::fields).chain(condition.iter().flat_map(|test| &test.columns)).collect();
    let keys = outputs.iter().filter(|(position, _)| *position < table.definition.key.len());
    let in_key: HashSet<_> = keys.flat_map(|(_, feed)| feed.fields()).collect();
    let direct = outputs.iter().filter(|(_, feed)| matches!(feed, Feed::Field(_)));
    let targets: HashMap<_, _> =
        direct.map(|(position, feed)| (&feed.fields()[0], &table.columns()[*position])).collect();
    let describe = |name: &String| SourceField {
        name: name.clone(),
        is_used: used.contains(name),
        target: targets.get(name).map(|column| column.column_type.clone()),
        feeds_key: in_key.contains(name),
    };
    source.fields().iter().map(|field| describe(field.name())).collect()
}
