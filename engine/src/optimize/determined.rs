//! Drops the group keys that another key determines, such as a customer's name and address beside their number.
//!
//! Nothing declares the keys of a lake table, so a column that samples show as unique is checked in the pinned files.

use std::collections::BTreeMap;

use datafusion::functions_aggregate::any_value::any_value_udaf;
use datafusion::logical_expr::{Expr, Operator};
use hydrofoil_conf::Result;

use super::aggregates::Guide;
use super::expression::{Columns, as_column, as_equality, column, ids_of};
use super::tree::{Aggregate, Id, Ids, Kind, Node, Op, Query, Table};
use crate::scan::Scan;

/// In nanoseconds for each row: to group on a text, and to check a column once.
const TEXT_KEY_COST: f64 = 8.0;
const CHECK_COST: f64 = 5.0;
/// Fewer are grouped on their codes.
const LEAST_GROUPS: f64 = 1000.0;

pub async fn drop_determined_keys(query: &mut Query, guide: &Guide) -> Result<()> {
    let joins = query.nodes().filter(|node| matches!(node.op, Op::Join(_)));
    let joined: Ids = joins.flat_map(|node| node.op.expressions()).flat_map(ids_of).collect();
    let seems_unique = |id: Id| guide.spreads.get(&id).is_some_and(|it| it.domain >= 0.85 * it.table_rows);
    let mut unique = Ids::new();
    let hopes = Finder { is_unique: &seems_unique, joined: &joined, least_gain: guide.least_gain };
    let claims =
        BTreeMap::from_iter(query.nodes().filter_map(|node| hopes.find(node, &query.columns)).flat_map(|it| it.claims));
    for (id, (scan, position)) in claims {
        unique.extend(scan.is_unique(position).await?.then_some(id));
    }
    if !unique.is_empty() {
        let finder = Finder { is_unique: &|id| unique.contains(&id), joined: &joined, least_gain: guide.least_gain };
        query.rewrite(|query, node| finder.rewrite(node, &mut query.columns))?;
    }
    Ok(())
}

struct Finder<'a> {
    is_unique: &'a (dyn Fn(Id) -> bool + Sync),
    /// These stay keys, so that run-time filters still pass.
    joined: &'a Ids,
    least_gain: f64,
}

#[derive(Default)]
struct Found {
    /// Columns of the input.
    determined: Ids,
    /// The columns that have to be unique, each with its scan and its position in the table.
    claims: BTreeMap<Id, (Scan, usize)>,
}

/// The scans whose rows reach an operator, and the columns that inner joins on the way make equal.
#[derive(Default)]
struct Sources<'a> {
    tables: Vec<&'a Table>,
    equal: Vec<[Id; 2]>,
}

impl Finder<'_> {
    fn rewrite(&self, node: Node, columns: &mut Columns) -> datafusion::common::Result<Node> {
        let found = self.find(&node, columns).unwrap_or_default();
        let mut node = node.map_inputs(|input| self.rewrite(input, columns))?;
        let mut restored = Vec::new();
        if let Op::Aggregate(Aggregate { keys, calls, .. }) = &mut node.op {
            for (id, value) in
                keys.extract_if(.., |key| as_column(&key.1).is_some_and(|id| found.determined.contains(&id)))
            {
                let any = columns.like(id);
                calls.push((any, any_value_udaf().call(vec![value])));
                restored.push((id, column(any)));
            }
        }
        Ok(node.computing(restored))
    }

    fn find(&self, node: &Node, columns: &Columns) -> Option<Found> {
        let Op::Aggregate(Aggregate { keys, sets: None, .. }) = &node.op else { return None };
        let is_text = |id: &Id| !columns.field(*id).data_type().is_primitive();
        let gain = |ids: &Ids| node.inputs[0].rows * TEXT_KEY_COST * ids.iter().filter(|id| is_text(id)).count() as f64;
        let plain: Ids = keys.iter().filter_map(|key| as_column(&key.1)).filter(|id| columns.is_exact(*id)).collect();
        if keys.len() < 2 || gain(&plain) <= self.least_gain || self.least_gain > 0.0 && node.rows < LEAST_GROUPS {
            return None;
        }
        let mut sources = Sources::default();
        sources.add(&node.inputs[0], columns);
        let is_cheap = |scan: &Scan| scan.rows_to_read() as f64 * CHECK_COST <= gain(&plain);
        sources.tables.retain(|table| table.planned.as_ref().is_some_and(is_cheap));

        let all: Ids = keys.iter().filter_map(|key| as_column(&key.1)).collect();
        let (texts, numbers): (Vec<Id>, Vec<Id>) = plain.iter().copied().partition(is_text);
        let (mut found, mut kept) = (Found::default(), Ids::new());
        for key in numbers.into_iter().chain(texts) {
            if found.determined.contains(&key) {
                continue;
            }
            let mut own = self.determined_by(key, &sources);
            own.determined
                .retain(|id| *id != key && all.contains(id) && !kept.contains(id) && !self.joined.contains(id));
            if !own.determined.is_subset(&found.determined) {
                kept.insert(key);
                found.determined.append(&mut own.determined);
                found.claims.append(&mut own.claims);
            }
        }
        (gain(&found.determined) > self.least_gain).then_some(found)
    }

    /// An outer join pads all of them at once, and a unique column has no NULL of its own.
    fn determined_by(&self, key: Id, sources: &Sources) -> Found {
        let (mut found, mut pending) = (Found::default(), vec![key]);
        while let Some(id) = pending.pop() {
            if !found.determined.insert(id) {
                continue;
            }
            pending.extend(sources.equal.iter().filter(|pair| pair.contains(&id)).flatten());
            let table = sources.tables.iter().find(|table| table.outputs.contains(&id) && (self.is_unique)(id));
            if let Some(Table { first, outputs, planned: Some(scan), .. }) = table
                && !outputs.iter().any(|own| found.claims.contains_key(own))
            {
                found.claims.insert(id, (scan.clone(), id - first));
                pending.extend(outputs);
            }
        }
        found
    }
}

impl<'a> Sources<'a> {
    fn add(&mut self, node: &'a Node, columns: &Columns) {
        let equal = |test: &Expr| {
            let (left, Operator::Eq, right) = as_equality(test)? else { return None };
            Some([as_column(left)?, as_column(right)?]).filter(|pair| pair.iter().all(|id| columns.is_exact(*id)))
        };
        let inputs = match &node.op {
            Op::Scan(table) => return self.tables.push(table),
            Op::Aggregate(Aggregate { sets: Some(_), .. }) | Op::Union { .. } => return,
            Op::Join(join) if !join.kind.gives_pairs() => &node.inputs[..1],
            Op::Join(join) if join.kind == Kind::Inner => {
                self.equal.extend(join.tests.iter().filter_map(equal));
                &node.inputs
            }
            _ => &node.inputs,
        };
        inputs.iter().for_each(|input| self.add(input, columns));
    }
}
