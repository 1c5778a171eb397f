//! From DataFusion's logical plan to the optimiser's. Subqueries become joins or parts on the way.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, DFSchemaRef, JoinType, NullEquality, Result, internal_err, not_impl_err};
use datafusion::logical_expr::utils::{grouping_set_to_exprlist, split_conjunction};
use datafusion::logical_expr::{
    self as logical, Distinct, Expr, FetchType, GroupingSet, LogicalPlan, Operator, SkipType, TableScan, binary_expr,
    cast,
};

use super::expression::{Columns, as_column, column};
use super::subquery::has_subquery;
use super::tree::{Aggregate, GroupingSets, Id, Ids, Kind, Node, Op, Query, Table, Value, same_keys};

pub(super) struct Importer {
    pub query: Query,
    /// The rows that the current expression is over come last, after those of the queries around it.
    scopes: Vec<Vec<(DFSchemaRef, Vec<Id>)>>,
}

/// With the number of each of the logical plan's columns.
type Imported = (Node, Vec<Id>);

pub fn import(plan: &LogicalPlan) -> Result<Query> {
    let query = Query { parts: vec![Node::one_row()], result: Vec::new(), columns: Columns::default() };
    let mut importer = Importer { query, scopes: Vec::new() };
    (importer.query.parts[0], importer.query.result) = importer.plan(plan)?;
    Ok(importer.query)
}

impl Importer {
    pub fn plan(&mut self, plan: &LogicalPlan) -> Result<Imported> {
        match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan),
            LogicalPlan::SubqueryAlias(alias) => self.plan(&alias.input),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Union(union) => self.union(union),
            LogicalPlan::Values(values) => self.values(plan, values.values.clone()),
            LogicalPlan::EmptyRelation(empty) => {
                self.values(plan, vec![Vec::new(); usize::from(empty.produce_one_row)])
            }
            _ => {
                let [input] = plan.inputs()[..] else { return internal_err!("cannot plan {}", plan.display()) };
                let (rows, ids) = self.plan(input)?;
                self.scopes.push(vec![(Arc::clone(input.schema()), ids.clone())]);
                let imported = self.step(plan, rows, ids);
                self.scopes.pop();
                imported
            }
        }
    }

    /// Subqueries in it are joined to `rows`.
    pub fn expression(&mut self, expression: &Expr, rows: &mut Node) -> Result<Expr> {
        let numbered = expression.clone().transform_up(|part| {
            Ok(Transformed::yes(match part {
                Expr::Alias(alias) => *alias.expr,
                Expr::Column(name) => column(self.resolve(&name, 0)?),
                Expr::OuterReferenceColumn(_, name) => column(self.resolve(&name, 1)?),
                Expr::ScalarSubquery(subquery) => self.scalar_subquery(&subquery, rows)?,
                Expr::Exists(_) | Expr::InSubquery(_) => self.marked(part, rows)?,
                other => return Ok(Transformed::no(other)),
            }))
        })?;
        Ok(numbered.data)
    }

    /// The columns of the rows that the current expression is over.
    pub fn current_schemas(&self) -> impl Iterator<Item = &DFSchemaRef> {
        self.scopes.last().into_iter().flatten().map(|(schema, _)| schema)
    }

    fn resolve(&self, name: &Column, scopes_to_skip: usize) -> Result<Id> {
        for scope in self.scopes.iter().rev().skip(scopes_to_skip) {
            let exact = scope.iter().find_map(|(schema, ids)| {
                let mut fields = schema.iter();
                Some(
                    ids[fields
                        .position(|(table, field)| *field.name() == name.name && table == name.relation.as_ref())?],
                )
            });
            let loose = || scope.iter().find_map(|(schema, ids)| Some(ids[schema.maybe_index_of_column(name)?]));
            if let Some(id) = exact.or_else(|| loose().filter(|_| scopes_to_skip == 0)) {
                return Ok(id);
            }
        }
        internal_err!("column {name} comes from nowhere")
    }

    fn simplified(&mut self, expression: &Expr, rows: &mut Node) -> Result<Expr> {
        let numbered = self.expression(expression, rows)?;
        self.query.columns.simplify(numbered)
    }

    fn values_of<'e>(&mut self, all: impl IntoIterator<Item = &'e Expr>, rows: &mut Node) -> Result<Vec<Value>> {
        let value = |expression: &Expr| {
            let value = self.simplified(expression, rows)?;
            let name = match (&value, expression) {
                (Expr::AggregateFunction(call), _) => call.func.name().to_owned(),
                (Expr::WindowFunction(call), _) => call.fun.name().to_owned(),
                (_, Expr::Alias(alias)) => alias.name.clone(),
                _ => "value".to_owned(),
            };
            self.query.columns.define(&name, value)
        };
        all.into_iter().map(value).collect()
    }

    fn step(&mut self, plan: &LogicalPlan, mut rows: Node, mut ids: Vec<Id>) -> Result<Imported> {
        let node = match plan {
            LogicalPlan::Projection(projection) => return self.projection(&projection.expr, rows),
            LogicalPlan::Aggregate(aggregate) => return self.aggregate(aggregate, rows),
            LogicalPlan::Filter(filter) => self.filter(split_conjunction(&filter.predicate), rows)?,
            LogicalPlan::Distinct(Distinct::All(_)) => rows.grouped(same_keys(Ids::from_iter(ids.clone())), Vec::new()),
            LogicalPlan::Window(window) => {
                let calls = self.values_of(&window.window_expr, &mut rows)?;
                ids.extend(calls.iter().map(|call| call.0));
                rows.under(Op::Window(calls))
            }
            LogicalPlan::Unnest(unnest) => {
                let [(at, _)] = unnest.list_type_columns[..] else { return internal_err!("UNNEST has several arrays") };
                let item = self.query.columns.add(Arc::clone(unnest.schema.field(at)));
                rows.under(Op::Unnest((item, column(std::mem::replace(&mut ids[at], item)))))
            }
            LogicalPlan::Sort(sort) => {
                let keys = sort.expr.iter().map(|key| Ok(key.with_expr(self.simplified(&key.expr, &mut rows)?)));
                let keys = keys.collect::<Result<_>>()?;
                limited(rows.under(Op::Sort(keys)), 0, sort.fetch)
            }
            LogicalPlan::Limit(limit) => match (limit.get_skip_type()?, limit.get_fetch_type()?) {
                (SkipType::Literal(skip), FetchType::Literal(fetch)) => limited(rows, skip, fetch),
                _ => return internal_err!("a LIMIT is not a number"),
            },
            _ => return internal_err!("cannot plan {}", plan.display()),
        };
        Ok((node, ids))
    }

    fn projection(&mut self, outputs: &[Expr], mut rows: Node) -> Result<Imported> {
        let (mut ids, mut values) = (Vec::new(), Vec::new());
        for output in outputs {
            let mut inner = output;
            while let Expr::Alias(alias) = inner {
                inner = &alias.expr;
            }
            if let Expr::Column(name) = inner {
                ids.push(self.resolve(name, 0)?);
            } else {
                values.extend(self.values_of([output], &mut rows)?);
                ids.extend(values.last().map(|value: &Value| value.0));
            }
        }
        Ok((rows.computing(values), ids))
    }

    fn aggregate(&mut self, aggregate: &logical::Aggregate, mut rows: Node) -> Result<Imported> {
        let written = grouping_set_to_exprlist(&aggregate.group_expr)?;
        let keys = self.values_of(written.iter().copied(), &mut rows)?;
        let calls = self.values_of(&aggregate.aggr_expr, &mut rows)?;
        let sets = match &aggregate.group_expr[..] {
            [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => {
                let position = |key: &Expr| written.iter().position(|known| *known == key);
                let members = sets.iter().map(|set| set.iter().filter_map(position).collect()).collect();
                Some(GroupingSets {
                    id: self.query.columns.add(Arc::clone(aggregate.schema.field(keys.len()))),
                    members,
                })
            }
            [Expr::GroupingSet(_)] => return internal_err!("grouping sets are not written out"),
            _ => None,
        };
        let ids = keys.iter().map(|key| key.0).chain(sets.as_ref().map(|sets| sets.id));
        let ids = ids.chain(calls.iter().map(|call| call.0)).collect();
        Ok((rows.under(Op::Aggregate(Aggregate { keys, sets, calls })), ids))
    }

    fn scan(&mut self, scan: &TableScan) -> Result<Imported> {
        let schema = scan.source.schema();
        let first = self.query.columns.add_all(&schema);
        let all: Vec<Id> = (first..first + schema.fields().len()).collect();
        let ids =
            scan.projection.as_ref().map_or_else(|| all.clone(), |kept| kept.iter().map(|at| first + at).collect());
        let outputs = all.iter().copied().collect();
        let table = Table { scan: scan.clone(), first, outputs, tests: Vec::new(), planned: None };
        let mut rows = Node::new(Op::Scan(Box::new(table)), Vec::new());
        if !scan.filters.is_empty() {
            let schema = DFSchema::try_from_qualified_schema(scan.table_name.clone(), &schema)?;
            self.scopes.push(vec![(Arc::new(schema), all)]);
            rows = self.filter(scan.filters.iter().collect(), rows)?;
            self.scopes.pop();
        }
        Ok((limited(rows, 0, scan.fetch), ids))
    }

    fn values(&mut self, plan: &LogicalPlan, rows: Vec<Vec<Expr>>) -> Result<Imported> {
        let ids: Vec<Id> =
            plan.schema().fields().iter().map(|field| self.query.columns.add(Arc::clone(field))).collect();
        Ok((Node::new(Op::Values { columns: ids.clone(), rows }, Vec::new()), ids))
    }

    fn union(&mut self, union: &logical::Union) -> Result<Imported> {
        let (mut inputs, mut sources) = (Vec::new(), Vec::new());
        for input in &union.inputs {
            let (rows, mut ids) = self.plan(input)?;
            let mut casts = Vec::new();
            for (id, field) in ids.iter_mut().zip(union.schema.fields()) {
                if self.query.columns.field(*id).data_type() != field.data_type() {
                    casts.push(self.query.columns.define(field.name(), cast(column(*id), field.data_type().clone()))?);
                    *id = casts[casts.len() - 1].0;
                }
            }
            inputs.push(rows.computing(casts));
            sources.push(ids);
        }
        let ids: Vec<Id> =
            union.schema.fields().iter().map(|field| self.query.columns.add(Arc::clone(field))).collect();
        Ok((Node::new(Op::Union { columns: ids.clone(), sources }, inputs), ids))
    }

    fn join(&mut self, join: &logical::Join) -> Result<Imported> {
        use JoinType::*;
        let (left, left_ids) = self.plan(&join.left)?;
        // A lateral subquery sees the left columns.
        self.scopes.push(vec![(Arc::clone(join.left.schema()), left_ids.clone())]);
        let (right, right_ids) = self.plan(&join.right)?;
        self.scopes
            .last_mut()
            .into_iter()
            .for_each(|scope| scope.push((Arc::clone(join.right.schema()), right_ids.clone())));

        let mark = || Arc::new(Field::new("mark", DataType::Boolean, false));
        let (kind, mut ids) = match join.join_type {
            Inner => (Kind::Inner, [left_ids, right_ids].concat()),
            Left | Right => (Kind::Left, [left_ids, right_ids].concat()),
            Full => (Kind::Full, [left_ids, right_ids].concat()),
            LeftSemi => (Kind::Semi, left_ids),
            RightSemi => (Kind::Semi, right_ids),
            LeftAnti => (if join.null_aware { Kind::NotIn } else { Kind::Anti }, left_ids),
            RightAnti => (Kind::Anti, right_ids),
            LeftMark => (Kind::Mark(self.query.columns.add(mark())), left_ids),
            RightMark => (Kind::Mark(self.query.columns.add(mark())), right_ids),
        };
        if let Kind::Mark(mark) = kind {
            ids.push(mark);
        }
        let is_flipped = matches!(join.join_type, Right | RightSemi | RightAnti | RightMark);
        let (left, right) = if is_flipped { (right, left) } else { (left, right) };
        let node = self.join_on(join, kind, left, right);
        self.scopes.pop();
        Ok((node?, ids))
    }

    fn join_on(&mut self, join: &logical::Join, kind: Kind, left: Node, mut right: Node) -> Result<Node> {
        let equals = match join.null_equality {
            NullEquality::NullEqualsNothing => Operator::Eq,
            NullEquality::NullEqualsNull => Operator::IsNotDistinctFrom,
        };
        let keys: Vec<Expr> =
            join.on.iter().map(|(left, right)| binary_expr(left.clone(), equals, right.clone())).collect();
        let written: Vec<&Expr> = keys.iter().chain(join.filter.iter().flat_map(split_conjunction)).collect();
        if kind == Kind::NotIn {
            let ([(value, item)], None) = (&join.on[..], &join.filter) else {
                return internal_err!("NOT IN has more than its one key");
            };
            let test = self.simplified(value, &mut right)?.eq(self.simplified(item, &mut right)?);
            return Ok(left.joined(kind, right, vec![test]));
        }
        if kind == Kind::Inner {
            let pairs = self.query.join_dependent(left, kind, right, Vec::new())?;
            return self.filter(written, pairs);
        }
        // The condition is a filter on the right rows that depends on the left one.
        if kind != Kind::Full && written.iter().any(|test| has_subquery(test)) {
            let matching = self.filter(written, right)?;
            return self.query.join_dependent(left, kind, matching, Vec::new());
        }
        let (mut tests, mut joined) = (Vec::new(), Node::one_row());
        for test in written {
            let numbered = self.expression(test, &mut joined)?;
            tests.extend(self.query.columns.tests(numbered)?);
        }
        if !joined.inputs.is_empty() {
            return not_impl_err!("a correlated subquery in the ON of a FULL JOIN; compute it in a derived table");
        }
        self.query.join_dependent(left, kind, right, tests)
    }

    /// A column, unless it can be evaluated again and again.
    pub fn settled(&mut self, value: Expr, rows: &mut Node) -> Result<Expr> {
        let value = self.query.columns.simplify(value)?;
        if as_column(&value).is_some() || value.any_column_refs() && !value.is_volatile() {
            return Ok(value);
        }
        let value = self.query.columns.define("value", value)?;
        let id = value.0;
        *rows = rows.take().computing(vec![value]);
        Ok(column(id))
    }
}

fn limited(rows: Node, skip: usize, fetch: Option<usize>) -> Node {
    if skip == 0 && fetch.is_none() { rows } else { rows.under(Op::Limit { skip, fetch }) }
}
