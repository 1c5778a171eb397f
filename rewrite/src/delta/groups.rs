//! The delta of a grouped view that stores its keys: each touched group's row is replaced.
//!
//! 1. [`GroupDelta::changes`] groups the change in the aggregate's input.
//! 2. [`GroupDelta::merged`] finds each group's stored row, and merges the two where that gives the new value.
//! 3. [`GroupDelta::rows`] recomputes the other groups from the tables, and applies HAVING and the select list.
//!
//! A stored value is never computed a second time, so the aggregates need not be repeatable.

use datafusion::arrow::array::{Int8Array, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::compute::kernels::cmp::eq;
use datafusion::common::{DataFusionError, JoinType};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, LogicalPlan, lit, when};
use hydrofoil_functions::aggregate::count;
use hydrofoil_functions::rules::any_of;

use super::bounds::within;
use super::merging::{Merge, Presence, counts_rows};
use super::relation::{Builder, Condition, Relation};
use super::signed::{Deriver, Moment, check_expressions, is_exact, only_input, rebind_all};
use super::{Known, Obstacle, TableChanges};

type Result<T> = std::result::Result<T, Obstacle>;

/// What becomes of a touched group.
const GONE: i8 = 0;
const MERGED: i8 = 1;
const RECOMPUTED: i8 = 2;
/// In the result of the second step: the two columns of the stored row's address, the fate, the keys, the values.
const FATE_COLUMN: usize = 2;

/// The aggregate at the top of a definition.
pub(super) struct Grouping {
    pub aggregate: Aggregate,
    /// The operators above it, lowest first.
    above: Vec<LogicalPlan>,
    /// For each of its keys and then calls, the stored column that holds it.
    stored: Vec<Option<usize>>,
}

pub struct GroupDelta {
    /// The keys, and what each aggregate needs to know of the change.
    pub changes: LogicalPlan,
    definition: LogicalPlan,
    grouping: Grouping,
    /// For each call. `None` if every touched group is recomputed.
    merges: Option<Vec<CallMerge>>,
    row_count: Option<usize>,
    removes: bool,
}

struct CallMerge {
    merge: Merge,
    presence: Presence,
    stored: usize,
    /// Columns of the changes.
    parts: std::ops::Range<usize>,
}

impl Grouping {
    /// `None` unless the view stores every key, exactly.
    pub fn of(definition: &LogicalPlan) -> Option<Self> {
        let (mut node, mut above) = (definition, Vec::new());
        // For each stored column, the column of `node` that it copies.
        let mut sources: Vec<Option<usize>> = (0..definition.schema().fields().len()).map(Some).collect();
        while let Ok(input) = only_input(node) {
            if let LogicalPlan::Projection(projection) = node {
                let source = |position: usize| {
                    input
                        .schema()
                        .maybe_index_of_column(projection.expr[position].clone().unalias_nested().data.try_as_col()?)
                };
                sources = sources.into_iter().map(|position| source(position?)).collect();
            }
            above.insert(0, node.clone());
            node = input;
        }
        let LogicalPlan::Aggregate(aggregate) = node else { return None };
        let place = |column| sources.iter().position(|source| *source == Some(column));
        let stored: Vec<_> = (0..aggregate.schema.fields().len()).map(place).collect();
        let is_kept = |(key, place): (&Expr, &Option<usize>)| {
            place.is_some() && !matches!(key, Expr::GroupingSet(_)) && is_exact(key, aggregate.input.schema())
        };
        aggregate.group_expr.iter().zip(&stored).all(is_kept).then(|| Self {
            aggregate: aggregate.clone(),
            above,
            stored,
        })
    }

    fn has_having(&self) -> bool {
        self.above.iter().any(|node| matches!(node, LogicalPlan::Filter(_)))
    }
}

impl GroupDelta {
    pub(super) fn new(definition: &LogicalPlan, grouping: Grouping, tables: &TableChanges) -> Result<Option<Self>> {
        let (deriver, aggregate) = (Deriver::new(tables), &grouping.aggregate);
        grouping.above.iter().chain([&LogicalPlan::Aggregate(aggregate.clone())]).try_for_each(check_expressions)?;
        deriver.state(&aggregate.input, Moment::Now)?;
        let Some(change) = deriver.change(&aggregate.input)? else { return Ok(None) };

        let keys = rebind_all(&aggregate.group_expr, aggregate.input.schema(), &change)?;
        let as_call = |call| match call {
            Expr::AggregateFunction(call) => Ok(call),
            _ => Err(Obstacle::Operator("an aggregate that is not a plain call")),
        };
        let calls = rebind_all(&aggregate.aggr_expr, aggregate.input.schema(), &change)?;
        let calls: Vec<AggregateFunction> = calls.into_iter().map(as_call).collect::<Result<_>>()?;
        // Only the whole input tells whether an argument can be NULL: the change may come from one part of a UNION.
        let written = aggregate.aggr_expr.iter().map(|call| as_call(call.clone().unalias_nested().data));
        let written: Vec<AggregateFunction> = written.collect::<Result<_>>()?;
        let (removes, row_count) = (change.may_remove(), calls.iter().position(counts_rows));

        let (mut parts, mut merges) = (Vec::new(), Vec::new());
        for (position, (call, as_written)) in (keys.len()..).zip(calls.iter().zip(&written)) {
            let merge = Merge::of(call, aggregate.schema.field(position).data_type());
            let Some((merge, stored)) = merge.zip(grouping.stored[position]) else { break };
            let (presence, first) =
                (Presence::of(as_written, &written, aggregate.input.schema()), keys.len() + parts.len());
            parts.extend(merge.parts(call, presence, removes.then_some(&change.sign))?);
            merges.push(CallMerge { merge, presence, stored, parts: first..keys.len() + parts.len() });
        }
        // Without a count of its rows, a group that lost some may or may not be gone.
        let merges = Some(merges).filter(|merges| merges.len() == calls.len() && (row_count.is_some() || !removes));
        if merges.is_none() {
            parts = Vec::from_iter(keys.is_empty().then(|| count().call(vec![lit(1i64)])));
        }

        let key_count = keys.len();
        let mut changes = deriver.builder.aggregate(change, keys, parts)?;
        // A file that was rewritten for a few rows leaves most of its groups as they were.
        if removes && merges.as_ref().is_some_and(|merges| merges.iter().all(|call| call.merge.can_subtract())) {
            let differs = changes.columns[key_count..].iter().map(|part| part.clone().not_eq(lit(0i8))).collect();
            changes = changes.filter(Some(any_of(differs)))?;
        }
        let (changes, definition) = (changes.into_plan()?, definition.clone());
        Ok(Some(Self { changes, definition, grouping, merges, row_count, removes }))
    }

    /// How likely it is that the last step reads the tables, from 0 to 1.
    pub fn chance_of_recomputing(&self) -> f64 {
        let Some(merges) = &self.merges else { return 1.0 };
        let may_lose_a_value = self.removes && merges.iter().any(|call| !call.merge.can_subtract());
        if may_lose_a_value || self.grouping.has_having() { 0.5 } else { 0.0 }
    }

    /// `stored` has the view's columns, and then two that address each row. Those two come first in the result, and
    /// name the rows to delete unless they are NULL.
    pub fn merged(&self, changes: Known, stored: LogicalPlan) -> Result<LogicalPlan> {
        let builder = Builder::default();
        let (changed, stored) = (builder.leaf(changes.scan)?, builder.leaf(stored)?);
        let (parts, old) = (changed.columns.clone(), stored.columns.clone());
        let keys = &parts[..self.grouping.aggregate.group_expr.len()];
        let old_keys: Vec<Expr> =
            self.grouping.stored[..keys.len()].iter().flatten().map(|&column| old[column].clone()).collect();
        let stored = stored.filter(within(&old_keys, changes.batches, &Vec::from_iter(0..keys.len()))?)?;
        let joined = builder.join(changed, stored, JoinType::Left, Condition::same_keys(keys, &old_keys))?;

        let address = &old[old.len() - 2..];
        let (fate, values) = match &self.merges {
            Some(merges) => self.merge(merges, &old, &parts, &joined)?,
            None => (lit(RECOMPUTED), Vec::new()),
        };
        Ok(builder.project(joined, [address, &[fate], keys, &values].concat())?.into_plan()?)
    }

    /// The rows to add to the view. `None` if every touched group is gone.
    pub fn rows(&self, merged: Known) -> Result<Option<LogicalPlan>> {
        let no_changes = TableChanges::new();
        let (deriver, aggregate) = (Deriver::new(&no_changes), &self.grouping.aggregate);
        let with_fate = |fate: i8| {
            let mut groups = deriver.builder.leaf(merged.scan.clone())?;
            let has_fate = groups.columns[FATE_COLUMN].clone().eq(lit(fate));
            groups.columns.drain(..=FATE_COLUMN);
            groups.filter(Some(has_fate))
        };
        let mut parts = Vec::from_iter(self.merges.is_some().then(|| with_fate(MERGED)).transpose()?);

        let recomputed = to_recompute(merged.batches)?;
        if recomputed.iter().any(|batch| batch.num_rows() > 0) {
            let (input, keys) = deriver.keyed_input(aggregate, Moment::Now)?;
            let key_columns = Vec::from_iter((FATE_COLUMN + 1..).take(keys.len()));
            let (input, wanted) = (input.filter(within(&keys, &recomputed, &key_columns)?)?, with_fate(RECOMPUTED)?);
            let wanted_keys = wanted.columns[..keys.len()].to_vec();
            parts.push(deriver.grouped(aggregate, deriver.builder.among(input, &keys, wanted, wanted_keys)?)?);
        }
        let Some(groups) = deriver.builder.union(parts)? else { return Ok(None) };
        let rows = self.grouping.above.iter().try_fold(groups, |rows, node| deriver.row_by_row(node, rows))?;
        Ok(Some(rows.named_as(self.definition.schema(), None)?))
    }

    /// A group's fate, and its values if that is to be merged.
    fn merge(&self, calls: &[CallMerge], old: &[Expr], parts: &[Expr], joined: &Relation) -> Result<(Expr, Vec<Expr>)> {
        let aggregate = &self.grouping.aggregate;
        let apply = |call: &CallMerge, values_left| {
            call.merge.apply(old[call.stored].clone(), &parts[call.parts.clone()], values_left)
        };
        let (mut values, mut unknown) = (Vec::new(), Vec::new());
        for (call, field) in calls.iter().zip(&aggregate.schema.fields()[aggregate.group_expr.len()..]) {
            let values_left = match call.presence {
                Presence::CountedBy(count) if self.removes => Some(apply(&calls[count], None)?.value),
                _ => None,
            };
            let merged = apply(call, values_left)?;
            values.push(merged.value.cast_to(field.data_type(), joined.plan.schema())?);
            unknown.extend(merged.is_unknown);
        }
        let is_gone = match self.row_count {
            Some(count) if self.removes && !aggregate.group_expr.is_empty() => values[count].clone().eq(lit(0i64)),
            _ => lit(false),
        };
        // HAVING may have dropped the group's row, and with it all that was known.
        let is_hidden = lit(self.grouping.has_having()).and(old[old.len() - 1].clone().is_null());
        let fate = when(is_hidden, lit(RECOMPUTED))
            .when(is_gone, lit(GONE))
            .when(any_of(unknown), lit(RECOMPUTED))
            .otherwise(lit(MERGED))?;
        Ok((fate, values))
    }
}

fn to_recompute(merged: &[RecordBatch]) -> std::result::Result<Vec<RecordBatch>, DataFusionError> {
    let wanted = Int8Array::new_scalar(RECOMPUTED);
    merged.iter().map(|batch| Ok(filter_record_batch(batch, &eq(batch.column(FATE_COLUMN), &wanted)?)?)).collect()
}
