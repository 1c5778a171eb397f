//! Aggregates that are cheaper in two steps.

use std::collections::{BTreeMap, HashMap};

use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Expr, lit};
use hydrofoil_functions::rollup::{ignores_duplicates, merge};

use super::estimate::{Spread, grouping_cost, groups, spread_of};
use super::expression::{Columns, as_column, collect, column, ids_of, inlined, or_else};
use super::facts::{is_null_with, is_summable, may_fail};
use super::tree::{Aggregate, Id, Ids, Kind, Node, Op, Query, Value, same_keys};

/// What the choices below are made by.
pub struct Guide {
    pub spreads: HashMap<Id, Spread>,
    /// In nanoseconds. A smaller gain does not repay the planning.
    pub least_gain: f64,
}

/// An aggregate takes in the expressions below it that it uses once, as it can compute them on packed columns.
/// Constant keys move above it.
pub fn absorb_computed(node: Node) -> Result<Node> {
    let mut node = node.map_inputs(absorb_computed)?;
    while let (Op::Aggregate(_), Some(Node { op: Op::Compute(values), .. })) = (&node.op, node.inputs.first()) {
        let uses: Vec<Id> = node.op.expressions().into_iter().flat_map(|part| collect(part, as_column)).collect();
        let is_absorbed = |(id, value): &Value| {
            as_column(value).is_some() || !value.is_volatile() && uses.iter().filter(|used| *used == id).count() == 1
        };
        // Expressions that are stacked on each other stay so, as they could grow too deep.
        if !values.iter().all(is_absorbed) || matches!(node.inputs[0].inputs[0].op, Op::Compute(_)) {
            break;
        }
        let values = values.clone();
        node.op.replace_columns(|id| Some(inlined(column(id), &values)));
        node.inputs = node.inputs.remove(0).inputs;
    }
    match &mut node.op {
        Op::Aggregate(Aggregate { keys, sets: None, .. }) if keys.iter().any(|key| key.1.as_literal().is_none()) => {
            let constants = keys.extract_if(.., |key| key.1.as_literal().is_some()).collect();
            Ok(node.computing(constants))
        }
        _ => Ok(node),
    }
}

/// `count(DISTINCT x) GROUP BY k` counts the groups of `k, x`.
pub fn group_distinct(query: &mut Query, node: Node, spreads: &HashMap<Id, Spread>) -> Result<Node> {
    let mut node = node.map_inputs(|input| group_distinct(query, input, spreads))?;
    let Op::Aggregate(aggregate @ Aggregate { sets: None, .. }) = &node.op else { return Ok(node) };
    let is_distinct = |call: &Value| as_call(call).is_some_and(|call| call.params.distinct);
    let (distinct, plain): (Vec<Value>, Vec<Value>) = aggregate.calls.iter().cloned().partition(is_distinct);
    let Some([value]) = distinct.first().and_then(as_call).map(|call| &call.params.args[..]) else { return Ok(node) };
    let is_alike = |call: &Value| {
        as_call(call).is_some_and(|call| {
            call.params.args == [value.clone()] && call.params.filter.is_none() && call.params.order_by.is_empty()
        })
    };
    if !distinct.iter().all(is_alike) || !plain.iter().all(|call| is_divisible(call, &query.columns)) {
        return Ok(node);
    }
    let finest_keys = aggregate.keys.iter().map(|key| &key.1).chain([value]);
    let known: Option<Vec<Spread>> = finest_keys.map(|key| spreads.get(&as_column(key)?).copied()).collect();
    let finest_rows = known.map_or(0.0, |keys| groups(&keys, node.inputs[0].rows));
    let value = query.columns.define("value", value.clone())?;
    let mut steps = Steps::of(&plain, &mut query.columns)?;
    for (id, mut call) in distinct {
        if let Expr::AggregateFunction(call) = &mut call {
            (call.params.distinct, call.params.args) = (false, vec![column(value.0)]);
        }
        steps.merges.push((id, call));
    }
    let (keys, rows) = (aggregate.keys.clone(), node.rows);
    let finest = node.inputs.remove(0).grouped(keys.iter().cloned().chain([value]).collect(), steps.partials);
    let merged = Node { rows: finest_rows, ..finest }.grouped(same_keys(keys.iter().map(|key| key.0)), steps.merges);
    Ok(Node { rows, ..merged }.computing(steps.counts))
}

/// Computes each grouping set from the smallest one before it that has its keys, and only the first from the rows.
pub fn cascade_sets(query: &mut Query, node: Node, guide: &Guide) -> Result<Node> {
    const MOST_SETS: usize = 32;
    let mut node = node.map_inputs(|input| cascade_sets(query, input, guide))?;
    let Op::Aggregate(Aggregate { keys, sets: Some(sets), calls }) = node.op.clone() else { return Ok(node) };
    let mut levels: Vec<Ids> = sets.members.iter().map(|set| set.iter().copied().collect()).collect();
    levels.sort_by(|one, other| other.len().cmp(&one.len()).then(one.cmp(other)));
    // The finest level is part of the answer, so its sums overflow only if the answer does.
    let is_nested = levels[0].len() == keys.len() && levels.windows(2).all(|pair| pair[0] != pair[1]);
    let gain = node.inputs[0].rows * 10.0 * (levels.len() - 1) as f64;
    let merges = calls.iter().all(|call| is_divisible(call, &query.columns) || is_plain_sum(call));
    if !is_nested || !merges || !(2..=MOST_SETS).contains(&levels.len()) || gain < 2.0 * guide.least_gain {
        return Ok(node);
    }

    let columns: Vec<Id> = keys.iter().chain(&calls).map(|value| value.0).chain([sets.id]).collect();
    // Each level's part, and its columns by their positions among the keys and then the calls.
    let mut computed: Vec<(usize, BTreeMap<usize, Id>)> = Vec::new();
    let (mut inputs, mut sources) = (Vec::new(), Vec::new());
    for (position, level) in levels.iter().enumerate() {
        let (rows, own) = match levels[..position].iter().rposition(|finer| level.is_subset(finer)) {
            None => {
                let own = columns[..columns.len() - 1].iter().copied().enumerate().collect();
                (node.inputs.remove(0).grouped(keys.clone(), calls.clone()), own)
            }
            Some(finer) => coarser(query, &computed[finer], level, keys.len(), &calls)?,
        };
        let part = query.add_part(rows);
        let (rows, renamed) = query.read(part, own.values().copied());
        let left_out = (0..keys.len()).filter(|key| !level.contains(key));
        let id = ScalarValue::from(left_out.fold(0_u64, |id, key| id | 1 << (keys.len() - 1 - key)));
        let (mut padding, mut source) = (Vec::new(), Vec::new());
        for (position, output) in columns.iter().enumerate() {
            let value = match own.get(&position) {
                Some(id) => column(renamed[id]),
                None if *output == sets.id => lit(id.cast_to(query.columns.field(sets.id).data_type())?),
                None => query.columns.null(*output)?,
            };
            source.push(query.columns.like(*output));
            padding.push((source[position], value));
        }
        inputs.push(rows.computing(padding));
        sources.push(source);
        computed.push((part, own));
    }
    Ok(Node { op: Op::Union { columns, sources }, inputs, rows: node.rows })
}

fn coarser(
    query: &mut Query,
    (part, finer): &(usize, BTreeMap<usize, Id>),
    level: &Ids,
    key_count: usize,
    calls: &[Value],
) -> Result<(Node, BTreeMap<usize, Id>)> {
    let (rows, renamed) = query.read(*part, finer.values().copied());
    let mut own: BTreeMap<usize, Id> = level.iter().map(|key| (*key, renamed[&finer[key]])).collect();
    let (keys, mut steps) = (same_keys(own.values().copied()), Steps::default());
    for (position, call) in (key_count..).zip(calls) {
        own.insert(position, query.columns.like(call.0));
        steps.merge(own[&position], call, renamed[&finer[&position]], &mut query.columns)?;
    }
    Ok((rows.grouped(keys, steps.merges).computing(steps.counts), own))
}

/// Groups the larger side of the joins below an aggregate by the columns that they and its keys need, if that leaves
/// far fewer rows. A group that joins twice is merged twice, as each of its rows would have been.
pub fn group_below_joins(query: &mut Query, node: Node, guide: &Guide) -> Result<Node> {
    let mut node = node.map_inputs(|input| group_below_joins(query, input, guide))?;
    let Op::Aggregate(aggregate) = &mut node.op else { return Ok(node) };
    let Some(Place { path, keys, calls, shrinks_to }) =
        best_place(aggregate, (&node.inputs[0], node.rows), guide, &query.columns)
    else {
        return Ok(node);
    };
    let Steps { partials, merges, counts } = Steps::of(&calls, &mut query.columns)?;
    aggregate.calls.retain(|call| !calls.contains(call));
    aggregate.calls.extend(merges);
    let side = path.into_iter().fold(&mut node.inputs[0], |node, side| &mut node.inputs[side]);
    *side = Node { rows: side.rows * shrinks_to, ..side.take().grouped(same_keys(keys), partials) };
    Ok(node.computing(counts))
}

struct Place {
    path: Vec<usize>,
    keys: Ids,
    /// Those that are started there.
    calls: Vec<Value>,
    /// Groups for each row.
    shrinks_to: f64,
}

fn best_place(
    aggregate: &Aggregate,
    (mut node, top_groups): (&Node, f64),
    guide: &Guide,
    columns: &Columns,
) -> Option<Place> {
    const JOIN_COST: f64 = 6.0;
    let key_ids = aggregate.keys.iter().map(|key| key.0);
    let top_cost = node.rows * grouping_cost(key_ids, aggregate.calls.len(), top_groups, columns);
    let mut needed: Ids = aggregate.keys.iter().flat_map(|key| ids_of(&key.1)).collect();
    let (mut path, mut share, mut is_padded, mut best) = (Vec::new(), 1.0, false, (guide.least_gain, None));
    while let Op::Join(join) = &node.op {
        let side = usize::from(join.kind.gives_pairs() && node.inputs[1].rows > node.inputs[0].rows);
        if join.kind == Kind::Full || node.op.expressions().into_iter().any(Expr::is_volatile) {
            break;
        }
        let is_filtered = matches!(join.kind, Kind::Inner | Kind::Semi) && join.builds_right == (side == 0);
        share *= if is_filtered { (node.rows / node.inputs[side].rows).min(1.0) } else { 1.0 };
        is_padded |= side == 1 && join.kind == Kind::Left;
        needed.extend(join.tests.iter().flat_map(ids_of));
        path.push(side);
        node = &node.inputs[side];

        let outputs = node.outputs();
        let starts_here = |call: &Value| {
            let skips_padding =
                || as_call(call).is_some_and(|call| call.params.args.iter().any(|value| is_null_with(value, &outputs)));
            ids_of(&call.1).is_subset(&outputs)
                && is_divisible(call, columns)
                && !may_fail(&call.1, columns)
                && (!is_padded || skips_padding())
        };
        let (calls, others): (Vec<Value>, Vec<Value>) = aggregate.calls.iter().cloned().partition(starts_here);
        let used = needed.iter().copied().chain(others.iter().flat_map(|call| ids_of(&call.1)));
        let keys: Ids = used.filter(|id| outputs.contains(id)).collect();
        let is_repeatable = !aggregate.keys.iter().chain(&others).any(|value| value.1.is_volatile());
        if keys.is_empty()
            || !keys.iter().all(|id| columns.is_exact(*id))
            || !is_repeatable
            || !others.iter().filter_map(as_call).all(ignores_duplicates)
        {
            continue;
        }
        let spreads: Vec<Spread> = keys.iter().map(|id| spread_of(&guide.spreads, &column(*id), node.rows)).collect();
        // The spreads are of the values that survive the joins, so they go with the rows that the joins' filters leave.
        let rows = node.rows * share;
        let groups = groups(&spreads, rows);
        let saved = (1.0 - groups / rows) * (top_cost + rows * JOIN_COST * path.len() as f64);
        let gain = saved - rows * grouping_cost(keys.iter().copied(), calls.len(), groups, columns);
        if gain > best.0 && groups < rows / 5.0 {
            best = (gain, Some(Place { path: path.clone(), keys, calls, shrinks_to: groups / rows }));
        }
    }
    best.1
}

/// Aggregates as a first step over some of the rows, and a merge of those results.
#[derive(Default)]
struct Steps {
    partials: Vec<Value>,
    merges: Vec<Value>,
    /// A merged count is NULL for no rows, and these make it 0.
    counts: Vec<Value>,
}

impl Steps {
    fn of(calls: &[Value], columns: &mut Columns) -> Result<Self> {
        let mut steps = Self::default();
        for call in calls {
            let partial = columns.like(call.0);
            steps.partials.push((partial, call.1.clone()));
            steps.merge(call.0, call, partial, columns)?;
        }
        Ok(steps)
    }

    fn merge(&mut self, result: Id, call: &Value, partial: Id, columns: &mut Columns) -> Result<()> {
        let Some(merge) = as_call(call).and_then(|call| merge(call, column(partial))) else {
            return internal_err!("{} does not merge", call.1);
        };
        let merged = if merge.is_count { columns.like(result) } else { result };
        self.merges.push((merged, merge.aggregate));
        self.counts.extend(merge.is_count.then(|| (result, or_else(merged, lit(0_i64)))));
        Ok(())
    }
}

fn as_call(value: &Value) -> Option<&AggregateFunction> {
    if let Expr::AggregateFunction(call) = &value.1 { Some(call) } else { None }
}

fn is_plain_sum(call: &Value) -> bool {
    as_call(call).is_some_and(|call| call.func.name() == "sum" && !call.params.distinct)
}

/// Whether it can be merged from parts of the rows. Only a whole sum has to fit, so no part may be able to overflow.
fn is_divisible(call: &Value, columns: &Columns) -> bool {
    as_call(call).is_some_and(|function| {
        let parameters = &function.params;
        !parameters.distinct
            && parameters.order_by.is_empty()
            && merge(function, column(call.0)).is_some()
            && (!is_plain_sum(call) || is_summable(&parameters.args[0], columns))
    })
}
