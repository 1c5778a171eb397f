//! Joins whose right side uses columns of the left row.
//!
//! Where it can, the join takes over the conditions that use them. Otherwise the right side is computed for each
//! distinct combination of those columns' values, its domain, and joined back on them, with NULL equal to NULL
//! (Neumann and Kemper, "Unnesting Arbitrary Queries").

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::{DFSchema, Result, ScalarValue, internal_err, not_impl_err};
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, lit};
use datafusion::physical_expr::aggregate::AggregateExprBuilder;

use super::expression::{column, ids_of, is_same, or_else};
use super::subquery::too_large;
use super::tree::{Aggregate, Id, Ids, Join, Kind, Node, Op, Query, Value, same_keys};
use crate::expressions::compile;

/// Nested subqueries copy their domains' copies.
const MOST_COLUMNS: usize = 1_000_000;

struct Domain {
    rows: Node,
    columns: Ids,
}

/// With the domain's columns as it gives them.
type Bound = (Node, Vec<Id>);

impl Query {
    pub fn join_dependent(&mut self, mut left: Node, kind: Kind, right: Node, mut tests: Vec<Expr>) -> Result<Node> {
        let used = used_of(&left, &right);
        if used.is_empty() {
            return Ok(left.joined(kind, right, tests));
        }
        if let Some((independent, pulled)) = self.pull_up(right.clone(), &used, false) {
            tests.extend(pulled);
            return Ok(left.joined(kind, independent, tests));
        }
        let domain = self.domain(&mut left, used)?;
        let (right, ids) = self.bind(right, &domain)?;
        tests.extend(domain.columns.iter().zip(ids).map(|(outer, inner)| is_same(*outer, inner)));
        Ok(left.joined(kind, right, tests))
    }

    /// `right` has one row for each left row. Also returns those of its columns that are now to be computed.
    pub fn join_one_row(&mut self, left: Node, right: Node) -> Result<(Node, Vec<Value>)> {
        let used = used_of(&left, &right);
        if let Some((mut groups, tests)) = self.pull_up(right.clone(), &used, true) {
            let defaults = match (&right.op, &mut groups.op) {
                (Op::Aggregate(before), Op::Aggregate(after)) if before.keys.is_empty() => self.defaults(after)?,
                _ => Vec::new(),
            };
            return Ok((left.joined(Kind::Left, groups, tests), defaults));
        }
        Ok((self.join_dependent(left, Kind::Left, right, Vec::new())?, Vec::new()))
    }

    /// The rows without the conditions on `outer`, and those conditions.
    fn pull_up(&mut self, mut node: Node, outer: &Ids, may_lose_total: bool) -> Option<(Node, Vec<Expr>)> {
        if node.outer_columns().is_disjoint(outer) {
            return Some((node, Vec::new()));
        }
        let is_dependent = |test: &mut Expr| !ids_of(test).is_disjoint(outer);
        let mut pulled: Vec<Expr> = match &mut node.op {
            Op::Filter(tests) | Op::Join(Join { kind: Kind::Inner, tests, .. }) => {
                tests.extract_if(.., is_dependent).collect()
            }
            Op::Sort(_) => return self.pull_up(node.inputs.remove(0), outer, false),
            _ => Vec::new(),
        };
        let open_inputs = match &node.op {
            op if op.expressions().into_iter().any(|expression| !ids_of(expression).is_disjoint(outer)) => return None,
            Op::Join(Join { kind: Kind::Inner, .. }) => 2,
            Op::Join(join) if join.kind != Kind::Full && node.inputs[1].outer_columns().is_disjoint(outer) => 1,
            Op::Aggregate(aggregate)
                if aggregate.sets.is_none() && (may_lose_total || !aggregate.has_grand_total()) =>
            {
                1
            }
            Op::Filter(_) | Op::Compute(_) => 1,
            _ => return None,
        };
        for input in &mut node.inputs[..open_inputs] {
            let (independent, tests) = self.pull_up(input.take(), outer, false)?;
            *input = independent;
            pulled.extend(tests);
        }
        if let Op::Aggregate(aggregate) = &mut node.op {
            let inner = node.inputs[0].outputs();
            let lifted = pulled.into_iter().map(|test| self.above_groups(test, aggregate, &inner, outer));
            pulled = lifted.collect::<Option<_>>()?;
        }
        if matches!(&node.op, Op::Filter(tests) if tests.is_empty()) {
            node = node.inputs.remove(0);
        }
        Some((node, pulled))
    }

    /// `inner = outer` keeps or drops whole groups, once `inner` is a key.
    fn above_groups(&mut self, test: Expr, aggregate: &mut Aggregate, inner: &Ids, outer: &Ids) -> Option<Expr> {
        if ids_of(&test).is_disjoint(inner) {
            return Some(test);
        }
        let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = test else { return None };
        let (own, other) = if ids_of(&left).is_disjoint(inner) { (right, left) } else { (left, right) };
        if !ids_of(&own).is_disjoint(outer) || !ids_of(&other).is_disjoint(inner) {
            return None;
        }
        aggregate.keys.push(self.columns.define("key", *own).ok()?);
        Some((*other).eq(column(aggregate.keys.last()?.0)))
    }

    /// Renames the calls that are not NULL for no rows, such as `count`, and says how to compute their old columns.
    fn defaults(&mut self, aggregate: &mut Aggregate) -> Result<Vec<Value>> {
        let mut defaults = Vec::new();
        for (id, call) in &mut aggregate.calls {
            let of_nothing = self.value_for_no_rows(call)?;
            if !of_nothing.is_null() {
                let old = std::mem::replace(id, self.columns.like(*id));
                defaults.push((old, or_else(*id, lit(of_nothing))));
            }
        }
        Ok(defaults)
    }

    fn value_for_no_rows(&self, call: &Expr) -> Result<ScalarValue> {
        let Expr::AggregateFunction(call) = call else { return internal_err!("{call} is not an aggregate") };
        let stand_in = |argument: &Expr| match argument {
            Expr::Literal(..) => Ok(compile(argument, &DFSchema::empty())?),
            _ => Ok(compile(&lit(ScalarValue::try_new_null(&self.columns.type_of(argument)?)?), &DFSchema::empty())?),
        };
        let arguments = call.params.args.iter().map(stand_in).collect::<Result<_>>()?;
        let builder = AggregateExprBuilder::new(Arc::clone(&call.func), arguments);
        builder.schema(Arc::new(Schema::empty())).alias("nothing").build()?.create_accumulator()?.evaluate()
    }

    /// It may have more values than `left` does, but must not miss one. So rows that could differ if they were computed
    /// again are computed once.
    fn domain(&mut self, left: &mut Node, columns: Ids) -> Result<Domain> {
        let only_adds = match &left.op {
            Op::Join(join) => !matches!(join.kind, Kind::Inner | Kind::Full),
            op => matches!(op, Op::Compute(_)),
        };
        if only_adds && columns.is_subset(&left.inputs[0].outputs()) {
            return self.domain(&mut left.inputs[0], columns);
        }
        let has = |test: fn(&Op) -> bool| left.nodes().any(|node| test(&node.op));
        let picks_rows = left.is_volatile() || has(|op| matches!(op, Op::Limit { .. } | Op::Window(_)));
        let is_independent = left.outer_columns().is_empty();
        if is_independent && (picks_rows || has(|op| matches!(op, Op::Aggregate(_)))) {
            let columns = left.outputs().into_iter().map(|id| (id, id)).collect();
            *left = Node::new(Op::Read { part: self.add_part(left.take()), columns }, Vec::new());
        } else if picks_rows {
            return not_impl_err!(
                "a correlated subquery on correlated rows that come from LIMIT, a window or a random value; use a join"
            );
        }
        Ok(Domain { rows: left.clone(), columns })
    }

    /// The rows of `node` for every value of the domain.
    fn bind(&mut self, mut node: Node, domain: &Domain) -> Result<Bound> {
        if node.outer_columns().is_disjoint(&domain.columns) {
            let (values, ids) = self.values_of(domain)?;
            return Ok((values.joined(Kind::Inner, node, Vec::new()), ids));
        }
        match node.op {
            Op::Join(_) => return self.bind_join(node, domain),
            Op::Union { .. } => return self.bind_union(node, domain),
            Op::Limit { skip, fetch } => return self.bind_limit(node.inputs.remove(0), skip, fetch, domain),
            _ => {}
        }
        let (input, ids) = self.bind(node.inputs.remove(0), domain)?;
        node.inputs.push(input);
        localise(&mut node.op, domain, &ids);
        match &mut node.op {
            Op::Window(calls) => {
                for (_, call) in calls {
                    if let Expr::WindowFunction(call) = call {
                        call.params.partition_by.extend(ids.iter().copied().map(column));
                    }
                }
            }
            Op::Aggregate(Aggregate { sets: Some(_), .. }) => {
                return not_impl_err!("grouping sets in a correlated subquery; use a join");
            }
            Op::Aggregate(aggregate) => {
                let has_total = aggregate.has_grand_total();
                aggregate.keys.extend(same_keys(ids.clone()));
                if has_total {
                    let (defaults, (values, all)) = (self.defaults(aggregate)?, self.values_of(domain)?);
                    return Ok((values.joined(Kind::Left, node, alike(&all, &ids)).computing(defaults), all));
                }
            }
            _ => {}
        }
        Ok((node, ids))
    }

    fn bind_join(&mut self, mut node: Node, domain: &Domain) -> Result<Bound> {
        let is_dependent = [0, 1].map(|side| !node.inputs[side].outer_columns().is_disjoint(&domain.columns));
        let Op::Join(join) = &mut node.op else { return internal_err!("a join was expected") };
        let sides = match (join.kind, is_dependent) {
            (Kind::Inner, [false, true]) => 1..2,
            (Kind::Full, _) | (_, [_, true]) => 0..2,
            _ => 0..1,
        };
        let mut copies = Vec::new();
        for input in &mut node.inputs[sides] {
            let (bound, ids) = self.bind(input.take(), domain)?;
            *input = bound;
            copies.push(ids);
        }
        if let [left, right] = &copies[..] {
            join.tests.extend(alike(left, right));
        }
        let kind = join.kind;
        localise(&mut node.op, domain, &copies[0]);
        if kind != Kind::Full {
            return Ok((node, copies.swap_remove(0)));
        }
        let either = |(left, right): (&Id, &Id)| (self.columns.like(*left), or_else(*left, column(*right)));
        let values: Vec<Value> = copies[0].iter().zip(&copies[1]).map(either).collect();
        let ids = values.iter().map(|value| value.0).collect();
        Ok((node.computing(values), ids))
    }

    fn bind_union(&mut self, mut node: Node, domain: &Domain) -> Result<Bound> {
        let Op::Union { columns, sources } = &mut node.op else { return internal_err!("a union was expected") };
        for (input, source) in node.inputs.iter_mut().zip(sources) {
            let (bound, ids) = self.bind(input.take(), domain)?;
            *input = bound;
            source.extend(ids);
        }
        let ids: Vec<Id> = domain.columns.iter().map(|id| self.columns.like(*id)).collect();
        columns.extend(&ids);
        Ok((node, ids))
    }

    fn bind_limit(&mut self, input: Node, skip: usize, fetch: Option<usize>, domain: &Domain) -> Result<Bound> {
        let is_sorted = matches!(input.op, Op::Sort(_));
        let (mut rows, ids) = self.bind(input, domain)?;
        let mut call = WindowFunction::new(row_number_udwf(), Vec::new());
        call.params.partition_by = ids.iter().copied().map(column).collect();
        if let (Op::Sort(keys), true) = (&rows.op, is_sorted) {
            call.params.order_by = keys.clone();
            rows = rows.inputs.remove(0);
        }
        let (number, call) = self.columns.define("row_number", call.into())?;
        let last = fetch.map(|fetch| column(number).lt_eq(lit((skip + fetch) as u64)));
        let tests = last.into_iter().chain([column(number).gt(lit(skip as u64))]).collect();
        Ok((rows.under(Op::Window(vec![(number, call)])).filtered(tests), ids))
    }

    fn values_of(&mut self, domain: &Domain) -> Result<Bound> {
        let (mut rows, mut renamed) = (domain.rows.clone(), HashMap::new());
        self.renumber(&mut rows, &mut renamed);
        if self.columns.count() > MOST_COLUMNS {
            return Err(too_large("too many correlated subqueries inside one another"));
        }
        let ids: Vec<Id> = domain.columns.iter().map(|id| renamed[id]).collect();
        Ok((rows.grouped(same_keys(ids.clone()), Vec::new()), ids))
    }
}

fn used_of(left: &Node, right: &Node) -> Ids {
    let used = right.outer_columns();
    if used.is_empty() { used } else { &used & &left.outputs() }
}

fn localise(op: &mut Op, domain: &Domain, ids: &[Id]) {
    op.replace_columns(|id| domain.columns.iter().position(|outer| *outer == id).map(|at| column(ids[at])));
}

fn alike(left: &[Id], right: &[Id]) -> Vec<Expr> {
    left.iter().zip(right).map(|(left, right)| is_same(*left, *right)).collect()
}
