//! How many rows each operator gives, and about how many nanoseconds it takes.

use std::collections::{BTreeMap, HashMap};

use datafusion::common::Result;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use hydrofoil_conf::TableName;

use super::expression::{Columns, as_column, as_equality, ids_of};
use super::tree::{Aggregate, Id, Ids, Node, Op, Query, Table};
use crate::scan::Scan;
use crate::{Held, Pins};

/// The share of rows that pass a condition of which nothing is known.
const UNKNOWN_SHARE: f64 = 0.3;
const UNKNOWN_ROWS: f64 = 1000.0;
/// Values that seem further apart than this probably have a stand-in among them, such as -1.
const WIDEST_GAP: f64 = 32.0;

#[derive(Debug, Clone, Copy, Default)]
pub struct Cost {
    pub rows: f64,
    pub fixed: f64,
    /// The work that shrinks with the rows, if a join above sends a run-time filter down.
    pub flowing: f64,
}

/// The values of a column.
#[derive(Debug, Clone, Copy)]
pub struct Spread {
    /// How many there are before any filter, and after.
    pub domain: f64,
    pub distinct: f64,
    /// How many there could be between the least and the greatest, such as the days of a column that has only Mondays.
    pub span: f64,
    /// Tells apart the tables that columns come from.
    pub table: Id,
    pub table_rows: f64,
    /// Whether a run-time filter on it would reach a scan.
    pub is_filterable: bool,
}

pub struct Estimator<'a> {
    pub columns: &'a Columns,
    pins: &'a Pins,
    pub reorders: bool,
    /// As of the last operator that was estimated.
    pub spreads: HashMap<Id, Spread>,
    /// By part.
    parts: HashMap<usize, (f64, HashMap<Id, Spread>)>,
}

/// Orders the joins and notes the rows of each operator. Returns the whole cost, and what is known of each column.
pub fn estimate(query: &mut Query, pins: &Pins, reorders: bool) -> Result<(f64, HashMap<Id, Spread>)> {
    let order = query.parts_in_order();
    let mut estimator =
        Estimator { columns: &query.columns, pins, reorders, spreads: HashMap::new(), parts: HashMap::new() };
    let mut total = 0.0;
    for part in order {
        let (node, cost) = estimator.plan(query.parts[part].take())?;
        let spreads = node.outputs().into_iter().filter_map(|id| Some((id, *estimator.spreads.get(&id)?)));
        estimator.parts.insert(part, (cost.rows, spreads.collect()));
        total += cost.total() + if part == 0 { 0.0 } else { cost.rows * 5.0 };
        query.parts[part] = node;
    }
    Ok((total, estimator.spreads))
}

impl Cost {
    pub fn total(&self) -> f64 {
        self.fixed + self.flowing
    }

    /// Of an operator over it that takes `per_row` for each of its rows.
    fn then(self, per_row: f64, rows: f64) -> Self {
        Self { rows: rows.max(1.0), flowing: self.flowing + self.rows * per_row, ..self }
    }
}

impl Estimator<'_> {
    pub fn plan(&mut self, mut node: Node) -> Result<(Node, Cost)> {
        if node.starts_join_graph() {
            return self.order_joins(node);
        }
        let mut inputs = Vec::new();
        for input in &mut node.inputs {
            let (planned, cost) = self.plan(input.take())?;
            *input = planned;
            inputs.push(cost);
        }
        let cost = self.cost(&node, &inputs);
        Ok((Node { rows: cost.rows, ..node }, cost))
    }

    fn cost(&mut self, node: &Node, inputs: &[Cost]) -> Cost {
        let input = inputs.first().copied().unwrap_or_default();
        match &node.op {
            Op::Scan(table) => self.scan(table),
            Op::Values { rows, .. } => Cost { rows: rows.len().max(1) as f64, ..input },
            Op::Read { part, columns } => {
                let (rows, spreads) = &self.parts[part];
                let known = columns.iter().filter_map(|(id, source)| Some((*id, *spreads.get(source)?)));
                self.spreads.extend(known.map(|(id, spread)| (id, Spread { is_filterable: false, ..spread })));
                Cost { rows: *rows, fixed: *rows, flowing: 0.0 }
            }
            Op::Filter(tests) => {
                input.then(2.0, input.rows * tests.iter().map(|test| self.share(test, input.rows)).product::<f64>())
            }
            Op::Compute(values) => {
                for (id, value) in values {
                    self.spreads.insert(*id, self.spread(value, input.rows));
                }
                let computed = values.iter().filter(|value| as_column(&value.1).is_none());
                input.then(3.0 * computed.count() as f64, input.rows)
            }
            Op::Aggregate(aggregate) => self.aggregate(aggregate, input),
            Op::Unnest(_) => input.then(30.0, 5.0 * input.rows),
            Op::Sort(_) => input.then(40.0, input.rows),
            Op::Window(_) => self.closed(node, input.then(100.0, input.rows)),
            Op::Limit { fetch, .. } => {
                self.closed(node, input.then(0.0, input.rows.min(fetch.unwrap_or(usize::MAX) as f64)))
            }
            Op::Union { columns, sources } => {
                let sum = |part: fn(&Cost) -> f64| inputs.iter().map(part).sum::<f64>();
                let rows = sum(|cost| cost.rows);
                for (position, id) in columns.iter().enumerate() {
                    let known = sources.iter().filter_map(|ids| self.spreads.get(&ids[position]).copied());
                    if let Some(widest) = known.max_by(|one, other| one.distinct.total_cmp(&other.distinct)) {
                        self.spreads.insert(*id, Spread { table: columns[0], table_rows: rows, ..widest });
                    }
                }
                Cost { rows, fixed: sum(|cost| cost.fixed), flowing: sum(|cost| cost.flowing) }
            }
            Op::Join(_) => input,
        }
    }

    /// No run-time filter gets through it.
    fn closed(&mut self, node: &Node, cost: Cost) -> Cost {
        self.close(node.outputs());
        Cost { fixed: cost.total(), flowing: 0.0, ..cost }
    }

    pub fn close(&mut self, ids: impl IntoIterator<Item = Id>) {
        for id in ids {
            self.spreads.entry(id).and_modify(|spread| spread.is_filterable = false);
        }
    }

    fn scan(&mut self, table: &Table) -> Cost {
        let Some(sampled) = table.planned.as_ref().and_then(|scan| scan.estimate.as_ref()) else {
            let name = TableName::from_reference(&table.scan.table_name);
            let remote = self.pins.get(&name).and_then(|version| version.remote()).map(|table| table.estimated_rows());
            let all = remote.or(Held::rows_behind(&table.scan)).map_or(UNKNOWN_ROWS, |rows| rows as f64);
            let rows = (all * UNKNOWN_SHARE.powi(table.tests.len().min(2) as i32)).max(1.0);
            return Cost { rows, fixed: all * if remote.is_some() { 500.0 } else { 1.0 }, flowing: 0.0 };
        };
        let (rows, table_rows) = (sampled.rows, sampled.table_rows);
        let (share, tested): (f64, Ids) = ((rows / table_rows).min(1.0), table.tests.iter().flat_map(ids_of).collect());
        for &(position, domain) in &sampled.distinct {
            let id = table.first + position;
            let left = if tested.contains(&id) { share } else { 1.0 - (1.0 - share).powf(table_rows / domain) };
            let distinct = (domain * left).clamp(1.0, rows.max(1.0));
            let span = sampled.spans.iter().find(|span| span.0 == position).map(|span| span.1.max(domain));
            let span = span.filter(|span| *span <= WIDEST_GAP * domain).unwrap_or(domain);
            self.spreads
                .insert(id, Spread { domain, distinct, span, table: table.first, table_rows, is_filterable: true });
        }
        Cost { rows, fixed: scanning_cost(table), flowing: rows * (1.0 + table.outputs.len() as f64) }
    }

    fn aggregate(&mut self, aggregate: &Aggregate, input: Cost) -> Cost {
        let keys: Vec<Spread> = aggregate.keys.iter().map(|key| self.spread(&key.1, input.rows)).collect();
        let groups = groups(&keys, input.rows);
        for ((id, _), spread) in aggregate.keys.iter().zip(keys) {
            self.spreads
                .insert(*id, Spread { is_filterable: spread.is_filterable && aggregate.sets.is_none(), ..spread });
        }
        let sets = aggregate.sets.as_ref().map_or(1.0, |sets| sets.members.len() as f64);
        let per_row =
            grouping_cost(aggregate.keys.iter().map(|key| key.0), aggregate.calls.len(), groups, self.columns);
        let per_row = per_row + aggregate.calls.iter().map(|call| filtering_cost(&call.1)).sum::<f64>();
        let cost = input.then(per_row * sets, groups * sets.sqrt());
        if aggregate.keys.is_empty() { Cost { fixed: cost.total(), flowing: 0.0, ..cost } } else { cost }
    }

    pub fn spread(&self, value: &Expr, rows: f64) -> Spread {
        spread_of(&self.spreads, value, rows)
    }

    /// Of the rows that pass.
    pub fn share(&self, test: &Expr, rows: f64) -> f64 {
        let distinct = |value: &Expr| self.spread(value, rows).distinct;
        if let Some((left, _, right)) = as_equality(test) {
            return 1.0 / distinct(left).max(distinct(right));
        }
        match test {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
                Operator::And => self.share(left, rows) * self.share(right, rows),
                Operator::Or => (self.share(left, rows) + self.share(right, rows)).min(1.0),
                Operator::Eq => 1.0 / distinct(left).max(distinct(right)),
                Operator::NotEq => 0.9,
                _ => UNKNOWN_SHARE,
            },
            Expr::InList(list) if !list.negated => (list.list.len() as f64 / distinct(&list.expr)).min(1.0),
            Expr::IsNotNull(_) => 0.9,
            _ => UNKNOWN_SHARE,
        }
    }
}

/// Of reading and filtering planned files.
pub fn scanning_cost(table: &Table) -> f64 {
    let per_row = |scan: &Scan| 0.7 + table.tests.len() as f64 * 0.7 + 4.0 * scan.columns_decoded_each_time() as f64;
    table.planned.as_ref().map_or(0.0, |scan| scan.rows_to_read() as f64 * per_row(scan))
}

/// Over `rows` rows. A column of which nothing is known is taken to be unique.
pub fn spread_of(spreads: &HashMap<Id, Spread>, value: &Expr, rows: f64) -> Spread {
    let unique =
        |table| Spread { domain: rows, distinct: rows, span: rows, table, table_rows: rows, is_filterable: false };
    let known = ids_of(value).into_iter().map(|id| spreads.get(&id).copied().unwrap_or(unique(id)));
    let Some(widest) = known.max_by(|one, other| one.distinct.total_cmp(&other.distinct)) else {
        return Spread { domain: 1.0, distinct: 1.0, span: 1.0, ..unique(Id::MAX) };
    };
    let is_plain = as_column(if let Expr::Cast(cast) = value { &cast.expr } else { value }).is_some();
    Spread { distinct: widest.distinct.min(rows).max(1.0), is_filterable: widest.is_filterable && is_plain, ..widest }
}

/// The columns of one table have no more combinations than it has rows.
pub fn groups(keys: &[Spread], rows: f64) -> f64 {
    let mut by_table: BTreeMap<Id, f64> = BTreeMap::new();
    for key in keys {
        let combinations = by_table.entry(key.table).or_insert(1.0);
        *combinations = (*combinations * key.distinct).min(key.table_rows.max(1.0));
    }
    let combinations = by_table.values().product::<f64>().min(1e18);
    // A key that is unique already is not drawn at random.
    let drawn = combinations * -(-rows / combinations).exp_m1();
    keys.iter().map(|key| key.distinct).fold(drawn, f64::max).min(rows).max(1.0)
}

/// For each row. Distinct values under a filter cannot be counted as groups.
fn filtering_cost(call: &Expr) -> f64 {
    let Expr::AggregateFunction(call) = call else { return 0.0 };
    let own = |test: &Expr| ids_of(test).len() as f64 + if call.params.distinct { 5.0 } else { 0.0 };
    call.params.filter.as_deref().map_or(0.0, own)
}

/// For each row.
pub fn grouping_cost(keys: impl Iterator<Item = Id>, calls: usize, groups: f64, columns: &Columns) -> f64 {
    const GROUPS_IN_CACHE: f64 = 30_000.0;
    let hashing: f64 = keys.map(|key| if columns.field(key).data_type().is_primitive() { 2.0 } else { 8.0 }).sum();
    (1.0 + hashing + 1.5 * calls as f64) * if groups > GROUPS_IN_CACHE { 2.0 } else { 1.0 }
}
