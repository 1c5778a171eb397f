//! FROM: tables, views, CTEs, derived tables and joins.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{DFSchema, JoinConstraint, JoinType, NullEquality, TableReference};
use datafusion::logical_expr::{
    EmptyRelation, Expr, Join, LogicalPlan, LogicalPlanBuilder, Operator, SubqueryAlias, TableSource,
};
use datafusion::sql::sqlparser::ast::{self, JoinOperator, TableFactor};
use hydrofoil_conf::{Error, ErrorKind, PADDED_COLUMN, Result, TableName};
use hydrofoil_functions::origin::special_type;
use hydrofoil_functions::rules::marked_dependent;
use hydrofoil_functions::sets::TYPE_KEY;
use hydrofoil_functions::types::without_instants;

use super::names::{Block, Clause, Columns, NamedColumn, Site};
use super::parameter::Lifter;
use super::select::project;
use super::subquery::is_correlated;
use super::unnest::Unnesting;
use super::{Binder, Context, Relation, Rows, check_height, outputs, refuse_present, unsupported};
use crate::StoredQuery;
use crate::files::{FilesCall, refused_in_view};
use crate::past;
use crate::query::{is_dual, name_parts};
use crate::starrocks::operators::coalesce;
use crate::starrocks::time::wall_clock;
use crate::trino::Type;
use crate::typed::{Typed, balanced, normal_type};

pub(super) type Source = (LogicalPlan, Columns);

pub fn one_row() -> LogicalPlan {
    LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: true, schema: Arc::new(DFSchema::empty()) })
}

impl Binder<'_> {
    pub(super) fn from(&self, tables: &[ast::TableWithJoins], block: Block) -> Result<Source> {
        let Some((first, rest)) = tables.split_first() else { return Ok((one_row(), Columns::default())) };
        rest.iter().try_fold(self.joined(first, None, block)?, |left, right| {
            if let Some(call) = Unnesting::of(&right.relation) {
                return self.with_joins(self.unnest(left, &call, false, block)?, &right.joins, block, block);
            }
            let right = self.joined(right, Some(&left.1), block)?;
            self.join(left, right, JoinType::Inner, &ast::JoinConstraint::None, block)
        })
    }

    /// `before` are the columns of the tables before its comma.
    fn joined(&self, table: &ast::TableWithJoins, before: Option<&Columns>, block: Block) -> Result<Source> {
        let site = before.map(|columns| Site::new(block, columns, Clause::On));
        let lateral = Block { outer: site.as_ref().or(block.outer), ..block };
        self.with_joins(self.factor(&table.relation, block, lateral)?, &table.joins, block, lateral)
    }

    fn with_joins(&self, first: Source, joins: &[ast::Join], block: Block, lateral: Block) -> Result<Source> {
        joins.iter().try_fold(first, |left, join| {
            let (join_type, constraint) = join_type(&join.join_operator)?;
            if let Some(call) = Unnesting::of(&join.relation) {
                return self.join_unnest(left, &call, (join_type, constraint), lateral);
            }
            let site = Site::new(lateral, &left.1, Clause::On);
            // A right row that is kept without a match has no left row to depend on.
            let sees_left =
                matches!(join_type, JoinType::Inner | JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti);
            let lateral = if sees_left { Block { outer: Some(&site), ..block } } else { lateral };
            let right = self.factor(&join.relation, block, lateral)?;
            self.join(left, right, join_type, constraint, block)
        })
    }

    /// `lateral` is what a LATERAL subquery here would see.
    fn factor(&self, factor: &TableFactor, block: Block, lateral: Block) -> Result<Source> {
        if let Some(call) = Unnesting::of(factor) {
            return self.unnest((one_row(), Columns::default()), &call, false, block);
        }
        match factor {
            TableFactor::Table {
                name, alias, args, version, partitions, sample, with_hints, with_ordinality, ..
            } => {
                let files = FilesCall::of(factor, self.query.lexed())?;
                refuse_present(&[
                    ("a table function", (args.is_some() && files.is_none()) || *with_ordinality),
                    ("AS OF after FILES()", files.is_some() && version.is_some()),
                    ("PARTITION (...) after FILES()", files.is_some() && !partitions.is_empty()),
                    ("sampling a table", sample.is_some()),
                    ("WITH (...) after a table", !with_hints.is_empty()),
                ])?;
                match files {
                    Some(call) => self.files(&call, alias.as_ref()),
                    None if partitions.is_empty() => {
                        self.named(name_parts(name), version.as_ref(), alias.as_ref(), block)
                    }
                    None => {
                        let source = self.named(name_parts(name), version.as_ref(), alias.as_ref(), block)?;
                        self.in_partitions(source, &name_parts(name), partitions, block)
                    }
                }
            }
            TableFactor::Derived { lateral: false, subquery, alias, sample: None } => {
                self.source(self.query(subquery, block)?, &[], alias.as_ref())
            }
            TableFactor::Derived { subquery, alias, sample: None, .. } => {
                let rows = self.query(subquery, lateral)?;
                let plan = if is_correlated(&rows.plan) { marked_dependent(rows.plan)? } else { rows.plan };
                self.source(Rows { plan, ..rows }, &[], alias.as_ref())
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => self.joined(table_with_joins, None, block),
            TableFactor::NestedJoin { .. } => Err(unsupported("an alias for a join")),
            TableFactor::Derived { .. } => Err(unsupported("sampling a table")),
            TableFactor::Pivot { .. } | TableFactor::Unpivot { .. } => Err(unsupported("PIVOT or UNPIVOT")),
            _ => Err(unsupported("a table function")),
        }
    }

    fn in_partitions(
        &self,
        (plan, columns): Source,
        name: &crate::ObjectName,
        partitions: &[ast::Ident],
        block: Block,
    ) -> Result<Source> {
        let refused = || unsupported("PARTITION (...) in a view, or after anything but a native table,");
        if matches!((name.as_slice(), block.ctes), ([only], Some(ctes)) if ctes.find(only).is_some()) || is_dual(name) {
            return Err(refused());
        }
        // A name may come to stand for other rows.
        self.shared.is_repeatable.set(false);
        let names: Vec<_> = partitions.iter().map(|partition| partition.value.clone()).collect();
        let values: Vec<_> = outputs(&plan).map(|column| column.expr).collect();
        let is_kept = self.shared.relations.is_in_partitions(&self.context.scope.table(name)?, &names, &values);
        Ok((LogicalPlanBuilder::from(plan).filter(is_kept.ok_or_else(refused)??)?.build()?, columns))
    }

    fn named(
        &self,
        name: Vec<String>,
        version: Option<&ast::TableVersion>,
        alias: Option<&ast::TableAlias>,
        block: Block,
    ) -> Result<Source> {
        self.shared.count_query()?;
        if let ([only], Some(ctes)) = (name.as_slice(), block.ctes)
            && let Some((cte, visible)) = ctes.find(only)
        {
            if version.is_some() {
                return Err(past::has_no_past(only));
            }
            let rows = self.query(&cte.query, Block { ctes: Some(&visible), outer: None, lifts: block.lifts })?;
            return self.source(renamed(rows, alias_columns(&cte.alias), only)?, &name, alias);
        }
        if is_dual(&name) {
            return version.map_or(Ok((one_row(), Columns::default())), |_| Err(past::has_no_past("dual")));
        }
        let table = self.context.scope.table(&name)?;
        let pinned = past::name(&table, version, self.query.lexed(), self.context.variables.time_zone())?;
        let relation = self.shared.relations.relation(&pinned)?;
        let rows = match &relation {
            Relation::Table(source) => self.scan(&pinned, Arc::clone(source))?,
            Relation::View(view) => self.inline(&table, || self.view(&table, view))?,
            Relation::ForeignView(view) => self.inline(&table, || self.foreign_view(view))?,
        };
        let rows = self.foreign_input(&pinned, &relation, rows)?;
        let own_name = table.shown().to_owned();
        self.source(rows, &[table.catalog, table.database, own_name], alias)
    }

    fn files(&self, call: &FilesCall, alias: Option<&ast::TableAlias>) -> Result<Source> {
        self.shared.count_query()?;
        // A cached plan would hold the properties, and find no table when run again.
        self.shared.is_repeatable.set(false);
        let is_in_view = !self.shared.open_views.borrow().is_empty();
        match (!is_in_view).then(|| self.shared.relations.relation(&call.name)).transpose()? {
            Some(Relation::Table(source)) => self.source(self.scan(&call.name, source)?, &[], alias),
            _ => Err(refused_in_view()),
        }
    }

    /// Reads a table, with instants on the session's wall clock, or for Trino on UTC's.
    fn scan(&self, table: &TableName, source: Arc<dyn TableSource>) -> Result<Rows> {
        let stored = source.schema();
        if self.foreign.is_some() && self.trino().is_none() {
            crate::foreign::refuse_padded_columns(self.query, &stored)?;
        }
        let mut plan = LogicalPlanBuilder::scan(table.to_reference(), source, None)?.build()?;
        let names: Vec<_> = plan.schema().fields().iter().map(|field| field.name().clone()).collect();
        self.shared.count_terms(names.len())?;
        let is_json = |field: &FieldRef| field.metadata().get(TYPE_KEY).is_some_and(|name| name == "json");
        let mut declared = plan.schema().fields().iter().map(|field| is_json(field).then_some(Type::Json)).collect();
        let mut zone = self.context.variables.time_zone().name();
        if self.trino().is_some() {
            (declared, zone) = (outputs(&plan).map(|column| Some(column.sql_type())).collect(), "UTC");
        }
        if outputs(&plan).any(|column| normal_type(&column.data_type) != column.data_type) {
            let convert = |column: Typed| match without_instants(&column.data_type) == column.data_type {
                true => Ok(column.normalized().expr),
                false => wall_clock(column, zone).map(|column| column.expr),
            };
            let columns = outputs(&plan).map(convert).collect::<Result<Vec<_>>>()?;
            plan = project(plan, names.iter().map(String::as_str).zip(columns))?;
        }
        let rows = Rows { plan, names, declared };
        let is_padded = |position| stored.field(position).metadata().contains_key(PADDED_COLUMN);
        match self.trino().filter(|_| (0..stored.fields().len()).any(is_padded)) {
            // Hive stores a char without its padding, and Spark with it.
            Some(rules) => rows.map(|position, column| match is_padded(position) {
                true => rules.convert(column, &Type::of_column(stored.field(position))),
                false => Ok(column),
            }),
            None => Ok(rows),
        }
    }

    fn view(&self, name: &TableName, view: &StoredQuery) -> Result<Rows> {
        let (query, kept_constant) = (view.parse()?, HashSet::new());
        let context = Context { scope: &view.scope, variables: &view.variables()?, ..*self.context };
        let lifter = Lifter::new(&kept_constant);
        let binder = Binder { shared: self.shared, context: &context, query: &query, lifter: &lifter, foreign: None };
        let rows = binder.query(query.syntax(), Block { ctes: None, outer: None, lifts: false })?;
        renamed(self.read_from(&binder, rows)?, view.column_names.clone(), &name.table)
    }

    fn inline(&self, name: &TableName, bind: impl FnOnce() -> Result<Rows>) -> Result<Rows> {
        if self.shared.open_views.borrow().contains(name) {
            return Err(Error::invalid(format!("view `{name}` is defined in terms of itself; replace or drop it")));
        }
        self.shared.open_views.borrow_mut().push(name.clone());
        let rows = bind();
        self.shared.open_views.borrow_mut().pop();
        rows.map_err(|error| {
            if error.kind == ErrorKind::ResourceLimit { error } else { error.context(format!("in view `{name}`")) }
        })
    }

    /// Gives rows the name by which the query knows them, and a qualifier that nothing else in the plan has.
    fn source(&self, mut rows: Rows, name: &[String], alias: Option<&ast::TableAlias>) -> Result<Source> {
        let name = alias.map_or(name, |alias| std::slice::from_ref(&alias.name.value));
        let wanted = name.last().map_or("subquery", String::as_str);
        if let Some(alias) = alias {
            rows = renamed(rows, alias_columns(alias), wanted)?;
        }
        let qualifier = self.shared.qualifiers.borrow_mut().fresh(wanted);
        let keeps_own_name = alias.is_none() && qualifier == wanted && matches!(rows.plan, LogicalPlan::TableScan(_));
        let plan = if keeps_own_name { rows.plan } else { aliased(rows.plan, qualifier)? };
        for (position, column) in plan.schema().iter().enumerate() {
            if let Some(set) =
                (*column.1.data_type() == DataType::BinaryView).then(|| special_type(&plan, position)).flatten()
            {
                self.shared.sets.borrow_mut().insert(column.into(), set.to_owned());
            }
        }
        let rows = Rows { plan, ..rows };
        let columns = Columns::new(name, rows.names.iter().cloned().zip(rows.columns()));
        Ok((rows.plan, columns))
    }

    pub(super) fn qualify(&self, plan: LogicalPlan, wanted: &str) -> Result<LogicalPlan> {
        aliased(plan, self.shared.qualifiers.borrow_mut().fresh(wanted))
    }

    fn join(
        &self,
        left: Source,
        right: Source,
        join_type: JoinType,
        constraint: &ast::JoinConstraint,
        block: Block,
    ) -> Result<Source> {
        let ((left_plan, mut left), (right_plan, mut right)) = (left, right);
        check_table_names(&left, &right)?;
        let shared_names = match constraint {
            ast::JoinConstraint::Using(names) => names.iter().map(|name| name_parts(name).join(".")).collect(),
            ast::JoinConstraint::Natural => {
                let names = left.of_table(&[]).map(|(_, column)| column.name.clone());
                names.filter(|name| !matches!(right.position(&[], name), Ok(None))).collect()
            }
            _ => Vec::new(),
        };
        let (mut columns, mut tests) = (Columns::default(), Vec::new());
        for name in shared_names {
            let (first, second) = (take_using(&mut left, &name)?, take_using(&mut right, &name)?);
            self.check_alike([&first.data_type, &second.data_type])?;
            tests.push(self.compare(self.shared.copy(&first)?, Operator::Eq, second.clone())?);
            let (first, second) = match self.trino() {
                Some(rules) => rules.unify(vec![first, second]).map(|mut both| (both.remove(0), both.remove(0)))?,
                None => (first, second),
            };
            let value = match join_type {
                JoinType::Full => Typed { declared: first.declared.clone(), ..coalesce(vec![first, second])? },
                JoinType::Right | JoinType::RightSemi | JoinType::RightAnti => second,
                _ => first,
            };
            columns.0.push(NamedColumn { table: [].into(), name, value, needs_table: false });
        }
        let (left_start, right_start) = (columns.0.len(), columns.0.len() + left.0.len());
        columns.0.extend(left.0.into_iter().chain(right.0));
        if let ast::JoinConstraint::On(test) = constraint {
            tests.push(self.filter(test, &Site::new(block, &columns, Clause::On))?);
        }
        match join_type {
            JoinType::LeftSemi | JoinType::LeftAnti => columns.0.truncate(right_start),
            JoinType::RightSemi | JoinType::RightAnti => drop(columns.0.drain(left_start..right_start)),
            _ => {}
        }
        if tests.is_empty() && join_type != JoinType::Inner {
            return Err(Error::invalid("an outer, semi or anti join needs a condition; add ON or USING"));
        }
        let test: Option<Expr> = (!tests.is_empty()).then(|| balanced(tests, Operator::And));
        let (left, right, nulls) = (Arc::new(left_plan), Arc::new(right_plan), NullEquality::NullEqualsNothing);
        let plan = LogicalPlan::Join(Join::try_new(
            left,
            right,
            Vec::new(),
            test,
            join_type,
            JoinConstraint::On,
            nulls,
            false,
        )?);
        check_height(&plan).map(|()| (plan, columns))
    }
}

fn aliased(plan: LogicalPlan, qualifier: String) -> Result<LogicalPlan> {
    Ok(LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(Arc::new(plan), TableReference::bare(qualifier))?))
}

pub(super) fn alias_columns(alias: &ast::TableAlias) -> Vec<String> {
    alias.columns.iter().map(|column| column.name.value.clone()).collect()
}

/// With no names, the columns keep theirs.
fn renamed(rows: Rows, names: Vec<String>, table: &str) -> Result<Rows> {
    if names.is_empty() {
        return Ok(rows);
    }
    if names.len() != rows.names.len() {
        let counts = format!("{} columns, but {} names", rows.names.len(), names.len());
        return Err(Error::invalid(format!("`{table}` has {counts}; give one name for each column")));
    }
    let columns = rows.columns();
    rows.projected(names, columns)
}

pub(super) fn check_table_names(left: &Columns, right: &Columns) -> Result<()> {
    let tables: HashSet<_> = right.0.iter().map(|column| &column.table).filter(|table| !table.is_empty()).collect();
    match left.0.iter().find(|column| tables.contains(&column.table)) {
        Some(repeated) => {
            Err(Error::invalid(format!("`{}` stands twice in FROM; give one an alias", repeated.table.join("."))))
        }
        None => Ok(()),
    }
}

/// Finds a column that USING names, which from now on needs its table's name.
fn take_using(columns: &mut Columns, name: &str) -> Result<Typed> {
    let missing =
        || Error::new(ErrorKind::UnknownColumn, format!("column `{name}` of USING must be on both sides of the join"));
    let index = columns.position(&[], name)?.ok_or_else(missing)?;
    columns.0[index].needs_table = true;
    Ok(columns.0[index].value.clone())
}

pub fn join_type(operator: &JoinOperator) -> Result<(JoinType, &ast::JoinConstraint)> {
    use JoinOperator::*;
    Ok(match operator {
        Join(on) | Inner(on) | CrossJoin(on) | StraightJoin(on) => (JoinType::Inner, on),
        Left(on) | LeftOuter(on) => (JoinType::Left, on),
        Right(on) | RightOuter(on) => (JoinType::Right, on),
        FullOuter(on) => (JoinType::Full, on),
        Semi(on) | LeftSemi(on) => (JoinType::LeftSemi, on),
        RightSemi(on) => (JoinType::RightSemi, on),
        Anti(on) | LeftAnti(on) => (JoinType::LeftAnti, on),
        RightAnti(on) => (JoinType::RightAnti, on),
        AsOf { .. } => return Err(unsupported("ASOF JOIN")),
        _ => return Err(unsupported("APPLY or ARRAY JOIN")),
    })
}
