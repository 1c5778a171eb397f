//! Merges two subplans into one from which both can be read (Bruno et al., "Computation Reuse via Fusion in Amazon
//! Athena"). They may differ in their columns and in their filters.

use std::collections::HashMap;

use datafusion::logical_expr::Expr;
use datafusion::logical_expr::utils::split_conjunction_owned;
use hydrofoil_functions::rules::any_of;

use super::expression::{Columns, all_of, as_column, column, ids_of, renamed, replaced};
use super::facts::{follows_from, is_summable, may_fail};
use super::filters::keeps_partitions;
use super::tree::{Aggregate, Id, Join, Kind, Node, Op, Table, Value};
use crate::ScanSource;

/// Has the first plan's columns under their own numbers.
pub struct Fused {
    pub node: Node,
    /// For each of the two, the tests that pick out its rows.
    pub rests: [Vec<Expr>; 2],
}

/// Also returns where the second plan's columns are, for those that have changed their numbers.
pub fn fuse(first: &Node, second: &Node, columns: &Columns, merges_totals: bool) -> Option<(Fused, HashMap<Id, Id>)> {
    let mut fuser = Fuser { columns, merges_totals, same: HashMap::new() };
    Some((fuser.fuse(first, second)?, fuser.same))
}

struct Fuser<'a> {
    columns: &'a Columns,
    merges_totals: bool,
    same: HashMap<Id, Id>,
}

impl Fused {
    fn is_exact(&self) -> bool {
        self.rests.iter().all(Vec::is_empty)
    }

    fn under(self, op: Op) -> Self {
        Self { node: self.node.under(op), rests: self.rests }
    }

    /// Passes the rows that either plan needs. `None` if one needs them all.
    fn either(&self) -> Option<Expr> {
        let is_useful = self.rests.iter().all(|rest| !rest.is_empty());
        is_useful.then(|| any_of(self.rests.iter().cloned().map(all_of).collect()))
    }
}

impl Fuser<'_> {
    fn fuse(&mut self, first: &Node, second: &Node) -> Option<Fused> {
        let both = [first, second];
        if both.iter().any(|node| matches!(node.op, Op::Filter(_))) {
            let [(own, first), (other, second)] = both.map(|node| {
                if let Op::Filter(tests) = &node.op { (&tests[..], &node.inputs[0]) } else { (&[][..], node) }
            });
            let mut fused = self.fuse(first, second)?;
            let tests = self.tests(own, other, &mut fused)?;
            return Some(Fused { node: fused.node.filtered(tests), rests: fused.rests });
        }
        if both.iter().any(|node| matches!(node.op, Op::Compute(_))) {
            let [(own, first), (other, second)] = both.map(|node| {
                if let Op::Compute(values) = &node.op { (&values[..], &node.inputs[0]) } else { (&[][..], node) }
            });
            let fused = self.fuse(first, second)?;
            let values = self.values(own, other, &fused)?;
            return Some(fused.under(Op::Compute(values)));
        }
        if std::mem::discriminant(&first.op) != std::mem::discriminant(&second.op)
            || first.inputs.len() != second.inputs.len()
        {
            return None;
        }
        let inputs = first.inputs.iter().zip(&second.inputs).map(|(first, second)| self.fuse(first, second));
        let mut inputs: Vec<Fused> = inputs.collect::<Option<_>>()?;
        match (&first.op, &second.op) {
            (Op::Scan(own), Op::Scan(other)) => self.scan(own, other),
            (Op::Join(own), Op::Join(other)) => self.join(own, other, inputs.remove(0), inputs.remove(0)),
            (Op::Aggregate(own), Op::Aggregate(other)) => self.aggregate(own, other, inputs.remove(0)),
            (Op::Window(own), Op::Window(other)) => {
                // One step has one order, so the two must have a call in common.
                let calls =
                    self.values(own, other, &inputs[0]).filter(|calls| calls.len() < own.len() + other.len())?;
                let keeps_whole = inputs[0].rests.iter().flatten().all(|test| keeps_partitions(test, &calls));
                keeps_whole.then(|| inputs.remove(0).under(Op::Window(calls)))
            }
            (Op::Sort(own), Op::Sort(other)) => {
                let other = other.iter().map(|key| key.with_expr(renamed(&key.expr, &self.same)));
                other.eq(own.iter().cloned()).then(|| inputs.remove(0).under(first.op.clone()))
            }
            (Op::Limit { skip, fetch }, Op::Limit { skip: other_skip, fetch: other_fetch }) => {
                let is_same = (skip, fetch) == (other_skip, other_fetch) && inputs[0].is_exact();
                is_same.then(|| inputs.remove(0).under(first.op.clone()))
            }
            (Op::Read { part, columns }, Op::Read { part: other_part, columns: other }) if part == other_part => {
                let mut columns = columns.clone();
                for &(id, source) in other {
                    match columns.iter().find(|own| own.1 == source) {
                        Some(own) => _ = self.same.insert(id, own.0),
                        None => columns.push((id, source)),
                    }
                }
                Some(Fused {
                    node: Node::new(Op::Read { part: *part, columns }, Vec::new()),
                    rests: Default::default(),
                })
            }
            (Op::Union { columns, sources }, Op::Union { columns: other, sources: other_sources }) => {
                let (mut columns, mut sources) = (columns.clone(), sources.clone());
                for (position, id) in other.iter().enumerate() {
                    let from: Vec<Id> = other_sources.iter().map(|ids| self.id(ids[position])).collect();
                    match (0..columns.len()).find(|at| sources.iter().map(|ids| ids[*at]).eq(from.iter().copied())) {
                        Some(at) => _ = self.same.insert(*id, columns[at]),
                        None => {
                            columns.push(*id);
                            sources.iter_mut().zip(from).for_each(|(ids, source)| ids.push(source));
                        }
                    }
                }
                let inputs =
                    inputs.into_iter().map(|input| input.is_exact().then_some(input.node)).collect::<Option<_>>()?;
                Some(Fused { node: Node::new(Op::Union { columns, sources }, inputs), rests: Default::default() })
            }
            _ => None,
        }
    }

    fn id(&self, id: Id) -> Id {
        self.same.get(&id).copied().unwrap_or(id)
    }

    /// The tests to apply to the fused rows. Those that only one plan has are added to its rest.
    fn tests(&self, own: &[Expr], other: &[Expr], fused: &mut Fused) -> Option<Vec<Expr>> {
        let mut other: Vec<Expr> = other.iter().map(|test| renamed(test, &self.same)).collect();
        let (mut common, own): (Vec<Expr>, Vec<Expr>) = own.iter().cloned().partition(|test| other.contains(test));
        other.retain(|test| !common.contains(test));
        if own.iter().chain(&other).any(|test| may_fail(test, self.columns)) {
            return None;
        }
        if !own.is_empty() || !other.is_empty() {
            fused.rests[0].extend(own);
            fused.rests[1].extend(other);
            common.extend(fused.either());
        }
        Some(common)
    }

    /// Those of both. What only one plan computes will now be computed for the other's rows too.
    fn values(&mut self, own: &[Value], other: &[Value], input: &Fused) -> Option<Vec<Value>> {
        let (mut values, mut common) = (own.to_vec(), Vec::new());
        for (id, value) in other {
            let value = renamed(value, &self.same);
            match own.iter().find(|own| own.1 == value) {
                Some(own) => {
                    self.same.insert(*id, own.0);
                    common.push(own.0);
                }
                None => {
                    // The number may have stood for another column below, as the padding of an anti join does.
                    self.same.remove(id);
                    values.push((*id, value));
                }
            }
        }
        let may_fail = |value: &Expr| match value {
            Expr::AggregateFunction(call) if call.func.name() == "sum" => {
                may_fail(value, self.columns) || !is_summable(&call.params.args[0], self.columns)
            }
            Expr::WindowFunction(_) => true,
            _ => may_fail(value, self.columns),
        };
        let is_safe = |(id, value): &Value| common.contains(id) || !may_fail(value);
        (input.is_exact() || values.iter().all(is_safe)).then_some(values)
    }

    fn scan(&mut self, own: &Table, other: &Table) -> Option<Fused> {
        let schema = own.scan.source.schema();
        if own.scan.table_name != other.scan.table_name
            || !own.scan.source.is::<ScanSource>()
            || schema != other.scan.source.schema()
        {
            return None;
        }
        self.same.extend((0..schema.fields().len()).map(|position| (other.first + position, own.first + position)));
        let mut fused = Fused { node: Node::one_row(), rests: Default::default() };
        let tests = self.tests(&own.tests, &other.tests, &mut fused)?;
        let mut outputs = own.outputs.clone();
        outputs
            .extend(other.outputs.iter().map(|id| self.id(*id)).chain(fused.rests.iter().flatten().flat_map(ids_of)));
        let planned = own.planned.clone().filter(|_| outputs == own.outputs && tests == own.tests);
        fused.node.op = Op::Scan(Box::new(Table { scan: own.scan.clone(), first: own.first, outputs, tests, planned }));
        Some(fused)
    }

    fn join(&mut self, own: &Join, other: &Join, left: Fused, right: Fused) -> Option<Fused> {
        let is_alike = match (own.kind, other.kind) {
            (Kind::Mark(mark), Kind::Mark(other)) => {
                self.same.insert(other, mark);
                true
            }
            (kind, other) => kind == other,
        };
        let tests: Vec<Expr> = other.tests.iter().map(|test| renamed(test, &self.same)).collect();
        let has_same_tests =
            tests.iter().all(|test| own.tests.contains(test)) && own.tests.iter().all(|test| tests.contains(test));
        // Each side may hold the other plan's rows, and then some pairs belong to neither.
        let has_strays = !left.is_exact() && !right.is_exact();
        let keeps_matches = match own.kind {
            Kind::Inner => !has_strays || !tests.iter().any(|test| may_fail(test, self.columns)),
            Kind::Full => left.is_exact() && right.is_exact(),
            _ => right.is_exact(),
        };
        if !is_alike || !has_same_tests || !keeps_matches {
            return None;
        }
        let rests = [0, 1].map(|plan| [&left.rests[plan][..], &right.rests[plan]].concat());
        let fused = Fused { node: left.node.joined(own.kind, right.node, own.tests.clone()), rests };
        let either = Vec::from_iter(fused.either().filter(|_| has_strays));
        Some(Fused { node: fused.node.filtered(either), rests: fused.rests })
    }

    fn aggregate(&mut self, own: &Aggregate, other: &Aggregate, input: Fused) -> Option<Fused> {
        let members = |aggregate: &Aggregate| aggregate.sets.as_ref().map(|sets| sets.members.clone());
        let keys: Vec<Expr> = other.keys.iter().map(|key| renamed(&key.1, &self.same)).collect();
        if !keys.iter().eq(own.keys.iter().map(|key| &key.1)) || members(own) != members(other) {
            return None;
        }
        if self.merges_totals && !input.is_exact() && own.keys.is_empty() && own.sets.is_none() {
            return self.totals(own, other, input);
        }
        // A rest must keep or drop whole groups.
        let key_of = |id| own.keys.iter().find(|key| as_column(&key.1) == Some(id) && self.columns.is_exact(id));
        let is_on_keys = |test: &Expr| ids_of(test).into_iter().all(|id| key_of(id).is_some());
        if !input.is_exact()
            && (own.sets.is_some() || own.keys.is_empty() || !input.rests.iter().flatten().all(is_on_keys))
        {
            return None;
        }
        let above = |test: &Expr| replaced(test.clone(), |id| key_of(id).map(|key| column(key.0)));
        let rests = input.rests.each_ref().map(|rest| rest.iter().map(above).collect());
        let calls = self.values(&own.calls, &other.calls, &input)?;
        self.same.extend(other.keys.iter().zip(&own.keys).map(|(other, own)| (other.0, own.0)));
        self.same.extend(other.sets.iter().zip(&own.sets).map(|(other, own)| (other.id, own.id)));
        let aggregate = Aggregate { keys: own.keys.clone(), sets: own.sets.clone(), calls };
        Some(Fused { node: input.node.under(Op::Aggregate(aggregate)), rests })
    }

    /// Each call picks out its own plan's rows, but its arguments are computed for all.
    fn totals(&self, own: &Aggregate, other: &Aggregate, input: Fused) -> Option<Fused> {
        let mut calls = Vec::new();
        let other = other.calls.iter().map(|(id, call)| (*id, renamed(call, &self.same))).collect();
        for (of_plan, rest) in [own.calls.clone(), other].into_iter().zip(&input.rests) {
            for (id, call) in of_plan {
                let is_safe = !may_fail(&call, self.columns);
                let (Expr::AggregateFunction(mut call), true) = (call, is_safe) else { return None };
                let mut tests = call.params.filter.take().map_or(Vec::new(), |test| split_conjunction_owned(*test));
                tests.extend(Vec::from_iter(rest.iter().filter(|test| !follows_from(test, &tests)).cloned()));
                call.params.filter = (!tests.is_empty()).then(|| Box::new(all_of(tests)));
                calls.push((id, Expr::AggregateFunction(call)));
            }
        }
        Some(Fused { node: input.node.grouped(Vec::new(), calls), rests: Default::default() })
    }
}
