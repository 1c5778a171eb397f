//! From the optimiser's plan to DataFusion's, with no more columns at each step than are needed above it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{
    Column, DFSchema, JoinConstraint, JoinType, NullEquality, Result, ScalarValue, Spans, TableReference,
    internal_datafusion_err,
};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::utils::can_hash;
use datafusion::logical_expr::{
    self as logical, EmptyRelation, Expr, Filter, GroupingSet, Limit, LogicalPlan, Operator, Projection, Sort,
    Subquery, SubqueryAlias, TableScan, TableScanBuilder, Union, Values, Window, build_join_schema, lit,
};

use super::expression::{all_of, as_column, as_key, as_scalar, column, ids_of, replaced};
use super::shared_rows::SharedRows;
use super::tree::{Aggregate, Id, Ids, Join, Kind, Node, Op, Query, Table, Value};

/// The result's plan, and then the plans of the rows that are read several times. `used` is by part.
pub fn export(query: &Query, used: &[Ids], result: &DFSchema) -> Result<Vec<LogicalPlan>> {
    let is_read = |node: &Node| if let Op::Read { part, .. } = node.op { Some(part) } else { None };
    let shared: Vec<usize> = Ids::from_iter(query.nodes().filter_map(is_read)).into_iter().collect();
    let exporter = Exporter { query, used, shared: &shared };
    let named = |(id, (table, field)): (&Id, (Option<&TableReference>, &Arc<Field>))| {
        (*id, Column::new(table.cloned(), field.name()))
    };
    let mut plans =
        vec![exporter.with_names(&query.parts[0], query.result.iter().zip(result.iter()).map(named), None)?];
    for part in &shared {
        plans.push(exporter.with_names(
            &query.parts[*part],
            used[*part].iter().map(|id| (*id, exporter.name(*id))),
            None,
        )?);
    }
    Ok(plans)
}

impl Table {
    pub fn to_scan(&self, fetch: Option<usize>) -> Result<TableScan> {
        let schema = self.scan.source.schema();
        let named = |id: Id| Some(Expr::Column(Column::new_unqualified(schema.field(id - self.first).name())));
        TableScanBuilder::new(self.scan.table_name.clone(), Arc::clone(&self.scan.source))
            .with_projection(Some(self.outputs.iter().map(|id| id - self.first).collect()))
            .with_filters(self.tests.iter().map(|test| replaced(test.clone(), named)).collect())
            .with_fetch(fetch)
            .build()
    }
}

struct Exporter<'a> {
    query: &'a Query,
    used: &'a [Ids],
    shared: &'a [usize],
}

struct Rows {
    plan: LogicalPlan,
    /// Several numbers may stand for one column.
    names: HashMap<Id, Column>,
}

impl Rows {
    fn new(plan: LogicalPlan, ids: impl IntoIterator<Item = Id>) -> Self {
        Self { names: ids.into_iter().zip(plan.schema().columns()).collect(), plan }
    }

    fn wrapped(self, wrap: impl FnOnce(Arc<LogicalPlan>) -> Result<LogicalPlan>) -> Result<Self> {
        Ok(Self { plan: wrap(Arc::new(self.plan))?, names: self.names })
    }
}

impl Exporter<'_> {
    fn name(&self, id: Id) -> Column {
        Column::new_unqualified(format!("{}#{id}", self.query.columns.field(id).name()))
    }

    fn schema(&self, ids: impl IntoIterator<Item = Id>) -> Schema {
        let field = |id| Field::new(self.name(id).name, self.query.columns.field(id).data_type().clone(), true);
        Schema::new(ids.into_iter().map(field).collect::<Vec<_>>())
    }

    fn with_names(
        &self,
        node: &Node,
        outputs: impl Iterator<Item = (Id, Column)>,
        fetch: Option<usize>,
    ) -> Result<LogicalPlan> {
        let outputs: Vec<_> = outputs.collect();
        let (input, values) = match &node.op {
            Op::Compute(values) => (&node.inputs[0], values.iter().map(|(id, value)| (*id, value)).collect()),
            _ => (node, HashMap::new()),
        };
        // A value that is given twice must be computed once.
        let is_repeated = Ids::from_iter(outputs.iter().map(|output| output.0)).len() < outputs.len();
        let (input, values) = if is_repeated { (node, HashMap::new()) } else { (input, values) };
        let sources: Vec<Expr> =
            outputs.iter().map(|(id, _)| values.get(id).map_or_else(|| column(*id), |v| (*v).clone())).collect();
        let rows = self.node(input, &sources.iter().flat_map(ids_of).collect(), fetch)?;
        let named = |(source, (_, name)): (&Expr, (Id, Column))| {
            Ok(self.expression(source, &rows.names)?.alias_qualified(name.relation, name.name))
        };
        let outputs = sources.iter().zip(outputs).map(named).collect::<Result<_>>()?;
        Ok(LogicalPlan::Projection(Projection::try_new(outputs, Arc::new(rows.plan))?))
    }

    fn expression(&self, expression: &Expr, names: &HashMap<Id, Column>) -> Result<Expr> {
        let named = expression.clone().transform_up(|part| {
            if let Some(id) = as_column(&part) {
                let name = names.get(&id).ok_or_else(|| internal_datafusion_err!("{} is lost", self.name(id)))?;
                return Ok(Transformed::yes(Expr::Column(name.clone())));
            }
            let Some((part, id)) = as_scalar(&part) else { return Ok(Transformed::no(part)) };
            let plan = self.with_names(&self.query.parts[part], [(id, self.name(id))].into_iter(), None)?;
            let subquery = Subquery { subquery: Arc::new(plan), outer_ref_columns: Vec::new(), spans: Spans::new() };
            Ok(Transformed::yes(Expr::ScalarSubquery(subquery)))
        })?;
        Ok(named.data)
    }

    fn value(&self, (id, value): &Value, names: &HashMap<Id, Column>) -> Result<Expr> {
        Ok(self.expression(value, names)?.alias(self.name(*id).name))
    }

    /// Just the `needed` columns, of which some may be among `values`.
    fn project(&self, rows: Rows, needed: &Ids, values: &[Value]) -> Result<Rows> {
        let values: HashMap<Id, &Value> = values.iter().map(|value| (value.0, value)).collect();
        let (mut names, mut outputs, mut seen) = (HashMap::new(), Vec::new(), HashSet::new());
        for id in needed {
            let source = values.get(id).map_or(Some(*id), |value| as_column(&value.1));
            match (source.map(|source| rows.names.get(&source)), values.get(id)) {
                (Some(Some(name)), _) => {
                    outputs.extend(seen.insert(name).then(|| Expr::Column(name.clone())));
                    names.insert(*id, name.clone());
                }
                (None, Some(value)) => {
                    outputs.push(self.value(value, &rows.names)?);
                    names.insert(*id, self.name(*id));
                }
                _ => {}
            }
        }
        if seen.len() == outputs.len() && outputs.len() == rows.plan.schema().fields().len() {
            return Ok(Rows { plan: rows.plan, names });
        }
        Ok(Rows { plan: LogicalPlan::Projection(Projection::try_new(outputs, Arc::new(rows.plan))?), names })
    }

    /// Gives at least those of `needed` that it has. No more than `fetch` rows will be taken.
    fn node(&self, node: &Node, needed: &Ids, fetch: Option<usize>) -> Result<Rows> {
        let mut below = if matches!(node.op, Op::Aggregate(_)) { Ids::new() } else { needed.clone() };
        below.extend(node.op.expressions().into_iter().flat_map(ids_of));
        let input = || self.project(self.node(&node.inputs[0], &below, None)?, &below, &[]);
        match &node.op {
            Op::Scan(table) => self.scan(table, fetch),
            Op::Values { columns, rows } => self.values(columns, rows),
            Op::Read { part, columns } => self.read(*part, columns),
            Op::Compute(values) => self.project(self.node(&node.inputs[0], &below, fetch)?, needed, values),
            Op::Unnest((item, array)) => {
                // Under an alias, the array gets a column of its own.
                let item = &(*item, array.clone().alias("items"));
                let kept = needed.iter().copied().chain([item.0]).collect();
                let rows =
                    self.project(self.node(&node.inputs[0], &below, None)?, &kept, std::slice::from_ref(item))?;
                let options = datafusion::common::UnnestOptions::new().with_preserve_nulls(false);
                rows.wrapped(|input| {
                    logical::LogicalPlanBuilder::from(input)
                        .unnest_column_with_options(self.name(item.0), options)?
                        .build()
                })
            }
            Op::Join(join) => self.join(join, &node.inputs, needed),
            Op::Aggregate(aggregate) => self.aggregate(aggregate, input()?),
            Op::Union { columns, sources } => self.union(columns, sources, &node.inputs, fetch),
            Op::Limit { skip, fetch } => {
                let count = |count: usize| Box::new(lit(count as i64));
                let rows = self.node(&node.inputs[0], needed, fetch.map(|fetch| fetch + skip))?;
                rows.wrapped(|input| {
                    Ok(LogicalPlan::Limit(Limit { skip: Some(count(*skip)), fetch: fetch.map(count), input }))
                })
            }
            _ => self.step(&node.op, input()?, fetch),
        }
    }

    fn step(&self, op: &Op, mut rows: Rows, fetch: Option<usize>) -> Result<Rows> {
        match op {
            Op::Filter(tests) => {
                let test = self.expression(&all_of(tests.clone()), &rows.names)?;
                rows.wrapped(|input| Ok(LogicalPlan::Filter(Filter::try_new(test, input)?)))
            }
            Op::Sort(keys) => {
                let named = |key: &Expr, is_last: bool| -> Result<Expr> {
                    // So that the next key decides between 0 and -0.
                    self.expression(&if is_last { key.clone() } else { self.with_one_zero(key)? }, &rows.names)
                };
                let expr = (1..).zip(keys).map(|(at, key)| Ok(key.with_expr(named(&key.expr, at == keys.len())?)));
                let expr = expr.collect::<Result<_>>()?;
                rows.wrapped(|input| Ok(LogicalPlan::Sort(Sort { expr, input, fetch })))
            }
            Op::Window(calls) => {
                let named = calls.iter().map(|call| self.value(call, &rows.names)).collect::<Result<_>>()?;
                rows.names.extend(calls.iter().map(|call| (call.0, self.name(call.0))));
                rows.wrapped(|input| Ok(LogicalPlan::Window(Window::try_new(named, input)?)))
            }
            _ => Ok(rows),
        }
    }

    fn scan(&self, table: &Table, fetch: Option<usize>) -> Result<Rows> {
        let alias = TableReference::bare(format!("t{}", table.first));
        let plan = match &table.planned {
            Some(scan) => LogicalPlan::TableScan(
                TableScanBuilder::new(alias, Arc::new(scan.clone()))
                    .with_projection(Some(scan.request.projection.clone()))
                    .build()?,
            ),
            None => {
                let scan = Arc::new(LogicalPlan::TableScan(table.to_scan(fetch)?));
                LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(scan, alias)?)
            }
        };
        Ok(Rows::new(plan, table.outputs.iter().copied()))
    }

    fn values(&self, columns: &[Id], rows: &[Vec<Expr>]) -> Result<Rows> {
        let schema = Arc::new(DFSchema::try_from(self.schema(columns.iter().copied()))?);
        let plan = match rows.is_empty() || columns.is_empty() {
            true => LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: !rows.is_empty(), schema }),
            false => LogicalPlan::Values(Values { schema, values: rows.to_vec() }),
        };
        Ok(Rows::new(plan, columns.iter().copied()))
    }

    fn read(&self, part: usize, columns: &[(Id, Id)]) -> Result<Rows> {
        let position = |pair: &(Id, Id)| self.used[part].range(..pair.1).count();
        let source = SharedRows {
            slot: self.shared.partition_point(|known| *known < part),
            columns: columns.iter().map(position).collect(),
            schema: Arc::new(self.schema(columns.iter().map(|pair| pair.0))),
        };
        Ok(Rows::new(source.into_plan()?, columns.iter().map(|pair| pair.0)))
    }

    fn union(&self, columns: &[Id], sources: &[Vec<Id>], inputs: &[Node], fetch: Option<usize>) -> Result<Rows> {
        let branch = |(input, ids): (&Node, &Vec<Id>)| {
            let outputs = ids.iter().zip(columns).map(|(source, id)| (*source, self.name(*id)));
            self.with_names(input, outputs, fetch).map(Arc::new)
        };
        let branches = inputs.iter().zip(sources).map(branch).collect::<Result<_>>()?;
        Ok(Rows::new(LogicalPlan::Union(Union::try_new_with_loose_types(branches)?), columns.iter().copied()))
    }

    /// Adding zero turns -0 into 0, which DataFusion's sorts and distinct aggregates tell apart.
    fn with_one_zero(&self, value: &Expr) -> Result<Expr> {
        let data_type = self.query.columns.type_of(value)?;
        Ok(if data_type.is_floating() {
            value.clone() + lit(ScalarValue::new_zero(&data_type)?)
        } else {
            value.clone()
        })
    }

    fn aggregate(&self, aggregate: &Aggregate, rows: Rows) -> Result<Rows> {
        let mut calls = aggregate.calls.clone();
        for (_, call) in &mut calls {
            // With an order, its keys have to be the arguments.
            if let Expr::AggregateFunction(AggregateFunction { params, .. }) = call
                && params.distinct
                && params.order_by.is_empty()
            {
                params.args = params.args.iter().map(|value| self.with_one_zero(value)).collect::<Result<_>>()?;
            }
        }
        let named =
            |values: &[Value]| values.iter().map(|value| self.value(value, &rows.names)).collect::<Result<Vec<_>>>();
        let (mut keys, calls) = (named(&aggregate.keys)?, named(&calls)?);
        let mut ids: Vec<Id> = aggregate.keys.iter().map(|key| key.0).collect();
        if let Some(sets) = &aggregate.sets {
            let members = sets.members.iter().map(|set| set.iter().map(|at| keys[*at].clone()).collect());
            keys = vec![Expr::GroupingSet(GroupingSet::GroupingSets(members.collect()))];
            ids.push(sets.id);
        }
        ids.extend(aggregate.calls.iter().map(|call| call.0));
        let mut plan = LogicalPlan::Aggregate(logical::Aggregate::try_new(Arc::new(rows.plan), keys, calls)?);
        if aggregate.sets.is_some() {
            // Every grouping id has the same name.
            let outputs = plan.schema().columns().into_iter().zip(&ids);
            let outputs = outputs.map(|(name, id)| Expr::Column(name).alias(self.name(*id).name)).collect();
            plan = LogicalPlan::Projection(Projection::try_new(outputs, Arc::new(plan))?);
        }
        Ok(Rows::new(plan, ids))
    }

    fn join(&self, join: &Join, inputs: &[Node], needed: &Ids) -> Result<Rows> {
        let left = inputs[0].outputs();
        // A join has one rule for NULL keys.
        let has_plain_key = join.tests.iter().any(|test| self.key(test, Operator::Eq, &left).is_some());
        let (operator, null_equality) = match has_plain_key {
            true => (Operator::Eq, NullEquality::NullEqualsNothing),
            false => (Operator::IsNotDistinctFrom, NullEquality::NullEqualsNull),
        };
        let keys: Vec<[&Expr; 2]> = match (&join.tests[..], join.kind) {
            ([Expr::BinaryExpr(test)], Kind::NotIn) => vec![[&test.left, &test.right]],
            _ => join.tests.iter().filter_map(|test| self.key(test, operator, &left)).collect(),
        };
        let is_residual = |test: &&Expr| join.kind != Kind::NotIn && self.key(test, operator, &left).is_none();
        let residual: Vec<Expr> = join.tests.iter().filter(is_residual).cloned().collect();

        let side = |side: usize| {
            let mut wanted = if side == 0 || join.kind.gives_pairs() { needed.clone() } else { Ids::new() };
            wanted.extend(residual.iter().flat_map(ids_of));
            self.join_side(&inputs[side], wanted, keys.iter().map(|key| key[side]).collect())
        };
        let ((left, left_keys), (right, right_keys)) = (side(0)?, side(1)?);
        let (mut names, right_ids) = (left.names, Ids::from_iter(right.names.keys().copied()));
        names.extend(right.names);
        let filter = (!residual.is_empty()).then(|| self.expression(&all_of(residual), &names)).transpose()?;

        let mut join_type = match join.kind {
            Kind::Inner => JoinType::Inner,
            Kind::Left => JoinType::Left,
            Kind::Full => JoinType::Full,
            Kind::Semi => JoinType::LeftSemi,
            Kind::Anti | Kind::NotIn => JoinType::LeftAnti,
            Kind::Mark(_) => JoinType::LeftMark,
        };
        let mut sides = [(left.plan, left_keys), (right.plan, right_keys)];
        let kept = Arc::clone(sides[0].0.schema());
        if join.builds_right {
            sides.swap(0, 1);
            join_type = join_type.swap();
        }
        let [(build, build_keys), (probe, probe_keys)] = sides;
        let schema = match join.kind {
            Kind::Mark(mark) => {
                let table = TableReference::bare(format!("m{mark}"));
                names.insert(mark, Column::new(Some(table.clone()), "mark"));
                let field = Field::new("mark", DataType::Boolean, false);
                kept.join(&DFSchema::try_from_qualified_schema(table, &Schema::new(vec![field]))?)?
            }
            _ => build_join_schema(build.schema(), probe.schema(), &join_type)?,
        };
        // Above an anti join, a number of the right side may stand for NULL.
        names.retain(|id, _| needed.contains(id) && (join.kind.gives_pairs() || !right_ids.contains(id)));
        let plan = LogicalPlan::Join(logical::Join {
            left: Arc::new(build),
            right: Arc::new(probe),
            null_equality: if keys.is_empty() { NullEquality::NullEqualsNothing } else { null_equality },
            on: build_keys.into_iter().zip(probe_keys).collect(),
            filter,
            join_type,
            join_constraint: JoinConstraint::On,
            schema: Arc::new(schema),
            null_aware: join.kind == Kind::NotIn,
        });
        Ok(Rows { plan, names })
    }

    fn key<'e>(&self, test: &'e Expr, operator: Operator, left: &Ids) -> Option<[&'e Expr; 2]> {
        let (first, _, second) = as_key(test, left).filter(|key| key.1 == operator)?;
        self.query.columns.type_of(first).is_ok_and(|key| can_hash(&key)).then_some([first, second])
    }

    /// With each key as a column.
    fn join_side(&self, input: &Node, mut wanted: Ids, keys: Vec<&Expr>) -> Result<(Rows, Vec<Expr>)> {
        let below = wanted.iter().copied().chain(keys.iter().flat_map(|key| ids_of(key))).collect();
        let rows = self.node(input, &below, None)?;
        wanted.extend(keys.iter().filter_map(|key| as_column(key)));
        if keys.iter().all(|key| as_column(key).is_some()) {
            let rows = self.project(rows, &wanted, &[])?;
            let keys = keys.into_iter().map(|key| self.expression(key, &rows.names)).collect::<Result<_>>()?;
            return Ok((rows, keys));
        }
        let kept: HashSet<&Column> = wanted.iter().filter_map(|id| rows.names.get(id)).collect();
        let columns = rows.plan.schema().columns().into_iter().filter(|name| kept.contains(name));
        let (mut outputs, mut named): (Vec<Expr>, _) = (columns.map(Expr::Column).collect(), Vec::new());
        let first = input.outputs().first().copied().unwrap_or_default();
        for (position, key) in keys.into_iter().enumerate() {
            named.push(self.expression(key, &rows.names)?);
            if as_column(key).is_none() {
                let name = Column::new_unqualified(format!("key#{first}#{position}"));
                outputs.push(std::mem::replace(&mut named[position], Expr::Column(name.clone())).alias(name.name));
            }
        }
        let mut rows = rows.wrapped(|input| Ok(LogicalPlan::Projection(Projection::try_new(outputs, input)?)))?;
        rows.names.retain(|id, _| wanted.contains(id));
        Ok((rows, named))
    }
}
