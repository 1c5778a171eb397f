//! A materialized view's query, bound against today's schemas.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Write;
use std::sync::Arc;
use std::time::Instant;

use chrono::Utc;
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use hydrofoil_catalog::{VersionId, field_id};
use hydrofoil_conf::{Error, ForeignView, Result, TableName, ViewColumn};
use hydrofoil_functions::rollup::STATE_VERSION;
use hydrofoil_functions::rules::has_dependent_subquery;
use hydrofoil_functions::type_name;
use hydrofoil_rewrite::{
    Constraint, DEPENDENT_SUBQUERY, HiddenKind, KeySource, Refusal, ViewShape, key_sources, normalize,
    with_hidden_columns,
};
use hydrofoil_sql::{Bound, Context, Relation, Relations, StoredQuery, bind, bind_expression};
use hydrofoil_storage::{ColumnRole, ColumnType, NativeTable};
use parking_lot::Mutex;

use crate::catch_up::CatchUp;
use crate::retention::BoundRetention;
use crate::{MaterializedView, Resolved, ViewOptions, Views, layout};

pub(crate) struct Definition {
    view: Arc<MaterializedView>,
    /// Each name that the query used, with what it stood for.
    inputs: Vec<(TableName, Relation)>,
    /// Its outputs are the stored columns, hidden ones too.
    pub plan: LogicalPlan,
    /// As `plan`, if it has a subquery that only the engine can turn into a join.
    pub normalized: LogicalPlan,
    pub columns: Vec<(String, ColumnType, ColumnRole)>,
    /// Over the stored columns.
    pub partition_by: Vec<Expr>,
    pub key_sources: Vec<KeySource>,
    /// Its filter is part of the plan.
    pub retention: Option<BoundRetention>,
    /// How often each table is scanned.
    pub scans: BTreeMap<TableName, usize>,
    pub columns_read: ColumnsRead,
    /// Changes if the same files would give other rows: a logical view was replaced, or a column renamed or retyped.
    pub meaning: u128,
    /// Whether the same versions give the same rows. They need not if it reads the clock, or a table without versions.
    pub is_repeatable: bool,
    pub shape: Result<ViewShape, Refusal>,
    /// Those that a refresh checks: the declared keys, and what would let its outer joins answer other joins.
    pub constraints: BTreeSet<Constraint>,
    pub last_check: Mutex<LastCheck>,
    pub catch_up: Mutex<Option<Arc<CatchUp>>>,
}

type ColumnsRead = BTreeSet<(TableName, String)>;

/// The latest freshness verdict, so that it is worked out once for each combination of versions.
#[derive(Default)]
pub(crate) struct LastCheck {
    /// The view's own version and its tables'.
    pub versions: Vec<VersionId>,
    pub is_fresh: bool,
    pub fresh_at: Option<chrono::DateTime<Utc>>,
}

struct Recorder<'a> {
    resolved: &'a Resolved,
    used: Mutex<Vec<TableName>>,
}

impl Views {
    /// `resolved` must hold the view's tables.
    pub(crate) fn definition(&self, view: &Arc<MaterializedView>, resolved: &Resolved) -> Result<Arc<Definition>> {
        let known = self.definitions.lock().get(&view.id).cloned();
        if let Some(known) = known.filter(|known| Arc::ptr_eq(&known.view, view) && known.still_binds(resolved)) {
            return Ok(known);
        }
        let definition = Arc::new(Definition::bind(view, resolved)?);
        self.definitions.lock().insert(view.id, Arc::clone(&definition));
        Ok(definition)
    }

    /// Pins the current version of every table that `query` reads, whatever staleness their catalogs allow.
    pub(crate) async fn resolve_now(&self, query: &StoredQuery) -> Result<Resolved> {
        let names = query.tables()?;
        self.resolve(self.storage.metadata().snapshot(), names, Instant::now(), Some(Default::default())).await
    }
}

/// Runs `bind` in the scope, zone and mode that the query was written in.
pub(crate) fn in_context_of<T>(query: &StoredQuery, bind: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
    bind(&Context {
        scope: &query.scope,
        variables: &query.variables()?,
        user_variables: &HashMap::new(),
        user: "",
        connection_id: 0,
        last_query_id: None,
        now: Utc::now(),
        lift_literals: false,
    })
}

/// With the view's column names, which must differ.
pub fn bind_stored(query: &StoredQuery, relations: &dyn Relations) -> Result<Bound> {
    let mut bound = in_context_of(query, |context| bind(&query.parse()?, context, relations))?;
    if !query.column_names.is_empty() {
        let (named, selected) = (query.column_names.len(), bound.column_names.len());
        if named != selected {
            return Err(Error::invalid(format!(
                "it names {named} columns and its query has {selected}; make them agree"
            )));
        }
        bound.column_names.clone_from(&query.column_names);
    }
    let mut seen = BTreeSet::new();
    match bound.column_names.iter().find(|name| !seen.insert(name.to_lowercase())) {
        Some(name) => Err(Error::invalid(format!("two of its columns are called `{name}`; give one an alias"))),
        None => Ok(bound),
    }
}

impl Definition {
    pub fn bind(view: &Arc<MaterializedView>, resolved: &Resolved) -> Result<Self> {
        let recorder = Recorder { resolved, used: Mutex::default() };
        let bound = bind_stored(&view.query, &recorder)?;
        bound.require_storable()?;
        let input = |name: TableName| resolved.relation(&name).map(|relation| (name, relation));
        let inputs = recorder.used.into_inner().into_iter().map(input).collect::<Result<Vec<_>>>()?;
        if inputs.iter().any(|(name, _)| *name == view.name) {
            return Err(Error::invalid("it would read itself; give it another name"));
        }

        let (plan, hidden) = with_hidden_columns(&bound.plan)?;
        let hidden = hidden.into_iter().enumerate().map(|(index, column)| {
            let role = match column.kind {
                HiddenKind::GroupKey => ColumnRole::GroupKey,
                HiddenKind::RowCount => ColumnRole::RowCount,
                HiddenKind::SortKey => ColumnRole::SortKey,
                HiddenKind::State { function } => ColumnRole::State { function, version: STATE_VERSION },
                HiddenKind::Unmergeable => return None,
            };
            Some((format!("__{index}_{}", column.description), role, column.is_optional))
        });
        let named = bound.column_names.into_iter().map(|name| Some((name, ColumnRole::Visible, false))).chain(hidden);
        let mut storable = Vec::new();
        for ((name, role, is_optional), (qualifier, field)) in
            named.zip(plan.schema().iter()).filter_map(|(named, field)| Some((named?, field)))
        {
            let may_be_set = role == ColumnRole::Visible && *field.data_type() == ColumnType::Binary.to_arrow();
            let position = may_be_set.then(|| plan.schema().index_of_column_by_name(qualifier, field.name())).flatten();
            let set = position.and_then(|position| hydrofoil_functions::origin::special_type(&plan, position));
            match set.and_then(ColumnType::special).or_else(|| ColumnType::from_arrow(field.data_type())) {
                Some(column_type) => {
                    let output = Expr::Column((qualifier, field).into()).alias(&name);
                    storable.push(((name, column_type, role), output, is_optional));
                }
                None if role != ColumnRole::Visible => {}
                None => {
                    let unstorable = type_name(field.data_type());
                    return Err(Error::unsupported(format!(
                        "column `{name}` has the type {unstorable}, which cannot be stored; CAST it"
                    )));
                }
            }
        }
        let options = ViewOptions::new(&view.properties)?;
        let required = storable.iter().filter(|(.., is_optional)| !is_optional).map(|(column, ..)| column);
        let is_stored_without =
            NativeTable::get(&resolved.snapshot, view.id).is_ok_and(|table| layout::has_columns(&table, required));
        let keeps_optional = options.stores_rollup_state.unwrap_or(!is_stored_without);
        let kept = storable.into_iter().filter(|(.., is_optional)| keeps_optional || !is_optional);
        let (columns, outputs): (Vec<_>, Vec<_>) = kept.map(|(column, output, _)| (column, output)).unzip();
        let plan = LogicalPlanBuilder::from(plan).project(outputs)?.build()?;

        let bind_key = |text: &String| {
            in_context_of(&view.query, |context| bind_expression(text, plan.schema().as_arrow(), context))
        };
        let partition_by = view.partition_by.iter().map(bind_key).collect::<Result<Vec<_>>>()?;
        let retention =
            view.retention.as_ref().map(|kept| kept.bind(view, &plan, &partition_by)).transpose()?.flatten();
        let plan = match &retention {
            Some(retention) => LogicalPlanBuilder::from(plan).filter(retention.filter.clone())?.build()?,
            None => plan,
        };
        let is_opaque = has_dependent_subquery(&plan);
        let normalized = if is_opaque { plan.clone() } else { normalize(plan.clone())? };
        let has_versions =
            |(name, _): &(TableName, _)| resolved.pins.get(name).is_none_or(|pin| pin.info().has_versions());
        let is_repeatable = bound.is_repeatable && inputs.iter().all(has_versions);
        let is_traced = is_repeatable && !is_opaque && !partition_by.is_empty();
        let (scans, columns_read, meaning) = survey(&normalized, &inputs)?;
        let shape = match bound.is_repeatable {
            true if is_opaque => Err(Refusal::ViewShape(DEPENDENT_SUBQUERY)),
            true => ViewShape::new(&normalized),
            false => Err(Refusal::ViewShape("a value that changes between runs, such as now()")),
        };
        let mut constraints = options.keys.constraints(view, &Vec::from_iter(scans.keys()), resolved);
        constraints.extend(shape.iter().flat_map(ViewShape::useful_constraints));
        constraints.retain(|_| is_repeatable);
        Ok(Self {
            view: Arc::clone(view),
            key_sources: is_traced.then(|| key_sources(&normalized, &partition_by)).flatten().unwrap_or_default(),
            shape,
            constraints,
            is_repeatable,
            last_check: Mutex::default(),
            catch_up: Mutex::default(),
            inputs,
            plan,
            normalized,
            columns_read,
            retention,
            columns,
            partition_by,
            scans,
            meaning,
        })
    }

    /// Of the tables that it scans.
    pub async fn versions(&self, resolved: &Resolved) -> Result<Vec<(TableName, VersionId)>> {
        let mut versions = Vec::new();
        for table in self.scans.keys() {
            versions.push((table.clone(), resolved.version(table)?.id().await?));
        }
        Ok(versions)
    }

    fn still_binds(&self, resolved: &Resolved) -> bool {
        self.inputs.iter().all(|(name, then)| match (then, resolved.relation(name)) {
            (Relation::Table(then), Ok(Relation::Table(now))) => then.schema() == now.schema(),
            (Relation::View(then), Ok(Relation::View(now))) => *then == now,
            (Relation::ForeignView(then), Ok(Relation::ForeignView(now))) => *then == now,
            _ => false,
        })
    }
}

impl Relations for Recorder<'_> {
    fn relation(&self, name: &TableName) -> Result<Relation> {
        self.used.lock().push(name.clone());
        self.resolved.relation(name)
    }

    fn is_iceberg(&self, name: &TableName) -> bool {
        self.resolved.is_iceberg(name)
    }
}

/// The scans of each table, the columns that they read, and the digest of the definition's meaning.
fn survey(
    plan: &LogicalPlan,
    inputs: &[(TableName, Relation)],
) -> Result<(BTreeMap<TableName, usize>, ColumnsRead, u128)> {
    let mut scans = BTreeMap::new();
    let (mut facts, mut columns) = (BTreeSet::new(), ColumnsRead::new());
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            let table = TableName::from_reference(&scan.table_name);
            let schema = scan.source.schema();
            let filtered = scan.filters.iter().flat_map(Expr::column_refs).map(|column| &column.name);
            for name in scan.projected_schema.fields().iter().map(|field| field.name()).chain(filtered) {
                let mut fact = format!("{table}: ");
                describe(schema.field_with_name(name)?, &mut fact);
                facts.insert(fact);
                columns.insert((table.clone(), name.clone()));
            }
            *scans.entry(table).or_default() += 1;
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    for (name, relation) in inputs {
        if let Relation::ForeignView(view) = relation {
            let ForeignView { engine, text, default_database, columns, .. } = view.as_ref();
            let mut fact = format!("{name}: {engine:?} {} {text} ", default_database.as_deref().unwrap_or_default());
            for ViewColumn { name, query_name, data_type, is_in_milliseconds } in columns {
                _ = write!(fact, "{name} {query_name} {} {is_in_milliseconds};", type_name(data_type));
            }
            facts.insert(fact);
        }
        if let Relation::View(query) = relation {
            let StoredQuery { text, dialect, sql_mode, time_zone, scope, column_names } = query.as_ref();
            let sql_mode = if *dialect == hydrofoil_conf::Dialect::Trino { "trino" } else { sql_mode };
            let database = scope.database.as_deref().unwrap_or_default();
            facts.insert(format!(
                "{name}: {sql_mode} {time_zone} {}.{database} ({}) {text}",
                scope.catalog,
                column_names.join(",")
            ));
        }
    }
    Ok((scans, columns, xxhash_rust::xxh3::xxh3_128(Vec::from_iter(facts).join("\0").as_bytes())))
}

fn describe(field: &Field, text: &mut String) {
    _ = write!(text, "{} #{} ", field.name(), field_id(field).unwrap_or(-1));
    match field.data_type() {
        DataType::Struct(fields) => fields.iter().for_each(|field| describe(field, text)),
        DataType::List(item) | DataType::Map(item, _) => describe(item, text),
        DataType::Timestamp(_, Some(zone)) => text.push_str(zone),
        other => text.push_str(&type_name(other)),
    }
    text.push(';');
}
