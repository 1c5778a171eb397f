//! Moves each condition as near to the tables as it can go, and drops what then has no rows.

use std::collections::HashSet;

use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown};
use hydrofoil_conf::{Optimization, Optimizations};

use super::expression::{Columns, as_column, collect, column, ids_of, inlined, replaced, scalars_of, value_of};
use super::facts::rejects_nulls;
use super::implied::{on_equal_columns, on_these_columns};
use super::tree::{Ids, Join, Kind, Node, Op, Query, Table, Value};
use crate::ScanSource;

/// A condition does not grow past this many terms by taking in the expressions of the columns that it uses.
const MOST_TERMS: usize = 2000;

pub fn push_filters(query: &mut Query, enabled: Optimizations) -> Result<()> {
    let derives = enabled.has(Optimization::ImpliedFilters);
    let enters_files = enabled.has(Optimization::FiltersInScans);
    query.rewrite(|query, node| Pusher { columns: &query.columns, derives, enters_files }.push(node, Vec::new(), &[]))
}

struct Pusher<'a> {
    columns: &'a Columns,
    derives: bool,
    enters_files: bool,
}

impl Pusher<'_> {
    /// The node's rows that pass `tests`. Joins above will apply `later`, so rows that cannot pass those may go too.
    fn push(&self, mut node: Node, mut tests: Vec<Expr>, later: &[&Expr]) -> Result<Node> {
        match &mut node.op {
            Op::Filter(own) => {
                let (volatile, mut own): (Vec<_>, Vec<_>) = own.drain(..).partition(Expr::is_volatile);
                own.append(&mut tests);
                return Ok(finished(self.push(node.inputs.remove(0), own, later)?.filtered(volatile)));
            }
            Op::Join(_) => {}
            _ if self.derives && !later.is_empty() => {
                let outputs = node.outputs();
                tests.extend(later.iter().filter_map(|test| on_these_columns(test, &outputs, self.columns)));
            }
            _ => {}
        }
        let Some(tests) = undecided(tests) else { return Ok(Node::empty(node.outputs())) };
        let (below, above) = match &mut node.op {
            Op::Scan(table) if self.enters_files || !table.scan.source.is::<ScanSource>() => {
                (Vec::new(), give_to(table, tests)?)
            }
            Op::Join(_) => return self.through_join(node, tests, later),
            Op::Union { .. } => return self.through_union(node, &tests),
            Op::Compute(values) => self.inline(tests, values, |_| true)?,
            Op::Aggregate(aggregate) if aggregate.sets.is_none() && !aggregate.keys.is_empty() => {
                self.inline(tests, &aggregate.keys, |id| value_of(&aggregate.keys, id).is_some())?
            }
            Op::Window(calls) => tests.into_iter().partition(|test| keeps_partitions(test, calls)),
            Op::Unnest((item, _)) => {
                tests.into_iter().partition(|test| !ids_of(test).contains(item) && !test.is_volatile())
            }
            Op::Sort(_) => (tests, Vec::new()),
            _ => (Vec::new(), tests),
        };
        if let Some(input) = node.inputs.pop() {
            node.inputs.push(self.push(input, below, &[])?);
        }
        Ok(finished(finished(node).filtered(above)))
    }

    /// The tests that can be put in terms of the input, so put, and the others.
    fn inline(
        &self,
        tests: Vec<Expr>,
        values: &[Value],
        passes: impl Fn(usize) -> bool,
    ) -> Result<(Vec<Expr>, Vec<Expr>)> {
        let (mut below, mut above) = (Vec::new(), Vec::new());
        for test in tests {
            let ids = collect(&test, as_column);
            let used: Vec<&Expr> = ids.iter().filter_map(|id| value_of(values, *id)).collect();
            let terms: usize = used.iter().map(|value| collect(value, Some).len() - 1).sum();
            if !ids.into_iter().all(&passes) || terms > MOST_TERMS || used.iter().any(|value| value.is_volatile()) {
                above.push(test);
            } else if used.iter().all(|value| as_column(value).is_some()) {
                below.push(inlined(test, values));
            } else if collect(&test, Some).len() > MOST_TERMS && terms > 0 {
                above.push(test);
            } else {
                below.extend(self.columns.tests(inlined(test, values))?);
            }
        }
        Ok((below, above))
    }

    fn through_union(&self, node: Node, tests: &[Expr]) -> Result<Node> {
        let Op::Union { columns, sources } = node.op else { return Ok(node) };
        let (mut inputs, mut kept) = (Vec::new(), Vec::new());
        for (input, source) in node.inputs.into_iter().zip(sources) {
            let own = |id| columns.iter().position(|known| *known == id).map(|at| column(source[at]));
            let input = self.push(input, tests.iter().map(|test| replaced(test.clone(), own)).collect(), &[])?;
            if !input.is_empty() {
                inputs.push(input);
                kept.push(source);
            }
        }
        Ok(match &kept[..] {
            [] => Node::empty(columns),
            [only] => inputs.remove(0).computing(columns.into_iter().zip(only.iter().copied().map(column)).collect()),
            _ => Node::new(Op::Union { columns, sources: kept }, inputs),
        })
    }

    fn through_join(&self, mut node: Node, mut tests: Vec<Expr>, later: &[&Expr]) -> Result<Node> {
        let mut sides = [0, 1].map(|side| node.inputs[side].outputs());
        let Op::Join(join) = &mut node.op else { return Ok(node) };
        let drops_padding = |ids: &Ids| tests.iter().chain(later.iter().copied()).any(|test| rejects_nulls(test, ids));
        if join.kind == Kind::Full && sides.iter().any(drops_padding) {
            if !drops_padding(&sides[0]) {
                node.inputs.swap(0, 1);
                sides.swap(0, 1);
            }
            join.kind = Kind::Left;
        }
        if join.kind == Kind::Left && drops_padding(&sides[1]) {
            join.kind = Kind::Inner;
        }
        if join.kind == Kind::Left && tests.iter().any(|test| keeps_only_padding(test, join, &sides[1])) {
            join.kind = Kind::Anti;
            let nulls = sides[1].iter().map(|id| Ok((*id, self.columns.null(*id)?))).collect::<Result<_>>()?;
            return self.push(node.computing(nulls), tests, &[]);
        }

        let within = |side: usize| {
            let ids = &sides[side];
            move |test: &mut Expr| ids_of(test).is_subset(ids) && !test.is_volatile()
        };
        if matches!(join.kind, Kind::Inner | Kind::Semi) {
            join.tests.append(&mut tests);
        }
        let mut below: [Vec<Expr>; 2] = Default::default();
        if join.kind != Kind::Full {
            below[0].extend(tests.extract_if(.., within(0)));
        }
        if !matches!(join.kind, Kind::Full | Kind::NotIn) {
            let facts: Vec<&Expr> = join.tests.iter().chain(&below[0]).collect();
            let mut derived = if self.derives { on_equal_columns(&facts, self.columns) } else { Vec::new() };
            if matches!(join.kind, Kind::Inner | Kind::Semi) {
                below[0].extend(join.tests.extract_if(.., within(0)).chain(derived.extract_if(.., within(0))));
            }
            below[1].extend(join.tests.extract_if(.., within(1)).chain(derived.extract_if(.., within(1))));
        }

        let (own, above) = (join.tests.iter(), tests.iter().chain(later.iter().copied()));
        let later: [Vec<&Expr>; 2] = match join.kind {
            Kind::Inner => [(); 2].map(|()| own.clone().chain(above.clone()).collect()),
            Kind::Semi => [own.clone().chain(above).collect(), own.collect()],
            Kind::Left | Kind::Anti | Kind::Mark(_) => [above.collect(), own.collect()],
            Kind::NotIn => [above.collect(), Vec::new()],
            Kind::Full => Default::default(),
        };
        for ((input, tests), later) in node.inputs.iter_mut().zip(below).zip(later) {
            *input = self.push(input.take(), tests, &later)?;
        }
        Ok(finished(finished(node).filtered(tests)))
    }
}

/// Without those that are true or repeated. `None` if one is never true.
fn undecided(mut tests: Vec<Expr>) -> Option<Vec<Expr>> {
    tests.retain(|test| !matches!(test, Expr::Literal(ScalarValue::Boolean(Some(true)), _)));
    if tests.iter().any(|test| test.as_literal().is_some()) {
        return None;
    }
    let mut seen = HashSet::new();
    let mut is_first = tests.iter().map(|test| seen.insert(test)).collect::<Vec<_>>().into_iter();
    tests.retain(|_| is_first.next() == Some(true));
    Some(tests)
}

/// Returns the tests that are still to be applied.
fn give_to(table: &mut Table, tests: Vec<Expr>) -> Result<Vec<Expr>> {
    let support = table.scan.source.supports_filters_pushdown(&Vec::from_iter(&tests))?;
    let mut left = Vec::new();
    for (test, support) in tests.into_iter().zip(support) {
        match support {
            TableProviderFilterPushDown::Unsupported => left.push(test),
            _ if !scalars_of(&test).is_empty() => left.push(test),
            TableProviderFilterPushDown::Exact => table.tests.push(test),
            TableProviderFilterPushDown::Inexact => {
                table.tests.push(test.clone());
                left.push(test);
            }
        }
    }
    Ok(left)
}

pub fn keeps_partitions(test: &Expr, calls: &[Value]) -> bool {
    let is_key = |id, call: &Value| matches!(&call.1, Expr::WindowFunction(call) if call.params.partition_by.contains(&column(id)));
    ids_of(test).into_iter().all(|id| calls.iter().all(|call| is_key(id, call)))
}

/// Whether it is `right.key IS NULL`, which no row with a match passes.
fn keeps_only_padding(test: &Expr, join: &Join, right: &Ids) -> bool {
    let Expr::IsNull(value) = test else { return false };
    let key = as_column(value).filter(|id| right.contains(id));
    key.is_some_and(|key| join.tests.iter().any(|test| rejects_nulls(test, &Ids::from([key]))))
}

/// Empty, if its inputs leave it no rows.
fn finished(node: Node) -> Node {
    let is_empty = match &node.op {
        Op::Aggregate(aggregate) if aggregate.has_grand_total() => false,
        Op::Limit { fetch: Some(0), .. } => true,
        Op::Join(Join { kind: Kind::Inner | Kind::Semi, .. }) => node.inputs.iter().any(Node::is_empty),
        Op::Join(Join { kind: Kind::Full, .. }) => node.inputs.iter().all(Node::is_empty),
        _ => node.inputs.first().is_some_and(Node::is_empty),
    };
    if is_empty { Node::empty(node.outputs()) } else { node }
}
