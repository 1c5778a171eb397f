//! The groups that one thread has met, with their aggregates so far.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Int64Array, UInt32Array, new_null_array,
};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Result, resources_err};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use hydrofoil_functions::vectorised;

use super::codes::{Codes, MOST_CODES};
use super::evicted::Evicted;
use super::formula::Inputs;
use super::index::GroupIndex;
use super::{Aggregate, Grouping, Shortcut};
use crate::operators::budget::{Budget, Resources};
use crate::operators::columns::{Columns, compacted};
use crate::operators::key::Key;
use crate::operators::key_table::MOST_KEYS;
use crate::operators::mapped;
use crate::scan::{Packed, PackedRows};

/// About what the processor's cache holds.
pub(super) const CACHED_GROUPS: usize = 1 << 17;
const MOST_LEVELS: u32 = 6;

pub(super) struct GroupTable {
    grouping: Arc<Grouping>,
    index: GroupIndex,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
    /// Rows whose key was not that of the row before.
    lookups: usize,
    /// 0 for a table of input rows, and one more than a bucket's for a table that merges it.
    level: u32,
    /// The keys and states of groups that had to leave.
    pub evicted: Option<Evicted>,
    budget: Budget,
    resources: Resources,
}

impl GroupTable {
    pub fn new(grouping: &Arc<Grouping>, level: u32, resources: &Resources) -> Result<Self> {
        Ok(Self {
            index: GroupIndex::new(&grouping.key_types),
            accumulators: grouping.accumulators()?,
            grouping: Arc::clone(grouping),
            lookups: 0,
            level,
            evicted: None,
            budget: resources.budget(),
            resources: resources.clone(),
        })
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn is_direct(&self) -> bool {
        matches!(self.index, GroupIndex::Direct(_))
    }

    pub fn add_rows(&mut self, rows: &PackedRows) -> Result<()> {
        let grouping = Arc::clone(&self.grouping);
        let inputs = Inputs::new(rows);
        let values = grouping.formulas.iter().map(|formula| formula.evaluate(&inputs)).collect::<Result<Vec<_>>>()?;
        for set in 0..grouping.sets.len() {
            self.add(&grouping.keys_of(set, &values, rows.count)?, &values, rows.count)?;
            self.stay_in_bounds()?;
        }
        Ok(())
    }

    /// Adds a group that no row counts in.
    pub fn add_empty(&mut self, keys: &Columns) -> Result<()> {
        let groups = self.groups_of(keys, 1)?;
        let nothing = BooleanArray::from(vec![false]);
        for (accumulator, aggregate) in self.accumulators.iter_mut().zip(&self.grouping.aggregates) {
            let arguments: Vec<_> = aggregate.argument_types.iter().map(|each| new_null_array(each, 1)).collect();
            accumulator.update_batch(&arguments, &groups, Some(&nothing), self.index.len())?;
        }
        Ok(())
    }

    /// `columns` are keys and states, as another table gave them.
    pub fn merge(&mut self, columns: &Columns) -> Result<()> {
        let (keys, mut states) = columns.split_at(self.grouping.key_types.len());
        let groups = self.groups_of(keys, columns[0].len())?;
        for (accumulator, aggregate) in self.accumulators.iter_mut().zip(&self.grouping.aggregates) {
            let own;
            (own, states) = states.split_at(aggregate.state_types.len());
            accumulator.merge_batch(
                &own.iter().cloned().map(fit_to_keep).collect::<Result<Columns>>()?,
                &groups,
                self.index.len(),
            )?;
        }
        self.stay_in_bounds()
    }

    pub fn take_states(&mut self) -> Result<Columns> {
        let (mut columns, accumulators) = self.take()?;
        accumulators.into_iter().try_for_each(|mut each| each.state(EmitTo::All).map(|state| columns.extend(state)))?;
        Ok(columns)
    }

    pub fn take_results(&mut self) -> Result<Columns> {
        let (mut columns, accumulators) = self.take()?;
        accumulators
            .into_iter()
            .try_for_each(|mut each| each.evaluate(EmitTo::All).map(|result| columns.push(result)))?;
        Ok(columns)
    }

    pub fn evict(&mut self) -> Result<()> {
        if self.len() == 0 {
            return Ok(());
        }
        let states = self.take_states()?;
        self.budget.hold(0);
        let keys = self.grouping.key_types.len();
        self.evicted.get_or_insert_with(|| Evicted::new(keys, self.level, &self.resources)).add(&states)
    }

    fn take(&mut self) -> Result<(Columns, Vec<Box<dyn GroupsAccumulator>>)> {
        let types = &self.grouping.key_types;
        let keys = std::mem::replace(&mut self.index, GroupIndex::new(types)).finish(types)?;
        self.lookups = 0;
        Ok((keys, std::mem::replace(&mut self.accumulators, self.grouping.accumulators()?)))
    }

    fn add(&mut self, keys: &[Packed], values: &[Packed], rows: usize) -> Result<()> {
        let codes = if self.grouping.uses_codes { Codes::of(keys, rows) } else { None };
        let examples = codes.as_ref().map(|codes| UInt32Array::from(codes.examples.clone()));
        let distinct =
            |key: &Packed| examples.as_ref().map_or_else(|| Ok(key.clone()), |rows| key.take(rows))?.unpack();
        let keys = keys.iter().map(distinct).collect::<hydrofoil_conf::Result<Columns>>()?;
        let groups = self.groups_of(&keys, examples.as_ref().map_or(rows, Array::len))?;
        // Counting rows by code takes a pass, which several totals repay.
        let totals = self.grouping.aggregates.iter().filter(|aggregate| aggregate.shortcut.is_some()).count();
        let recodes = self.grouping.uses_codes && codes.is_none() && totals > 1 && self.len() <= MOST_CODES;
        let (codes, groups) = match recodes.then(|| Codes::of_groups(&groups, self.len())).flatten() {
            Some((codes, groups)) => (Some(codes), groups),
            None => (codes, groups),
        };

        let (mut spread, mut unpacked) = (None, vec![None; values.len()]);
        let mut unpack = |formula: usize| -> Result<ArrayRef> {
            let array = unpacked[formula].take().map_or_else(|| fit_to_keep(values[formula].clone().unpack()?), Ok)?;
            Ok(Arc::clone(unpacked[formula].insert(array)))
        };
        for (accumulator, aggregate) in self.accumulators.iter_mut().zip(&self.grouping.aggregates) {
            let filter = aggregate.filter.map(&mut unpack).transpose()?;
            let filter = filter.as_ref().map(|filter| filter.as_boolean());
            if let Some(states) = codes.as_ref().and_then(|codes| states_by_code(aggregate, codes, values, filter)) {
                accumulator.merge_batch(&states, &groups, self.index.len())?;
                continue;
            }
            let groups = codes.as_ref().map_or(&groups, |codes| spread.get_or_insert_with(|| codes.spread(&groups)));
            let arguments = aggregate.arguments.iter().map(|&formula| unpack(formula)).collect::<Result<Vec<_>>>()?;
            accumulator.update_batch(&arguments, groups, filter, self.index.len())?;
        }
        Ok(())
    }

    fn groups_of(&mut self, keys: &[ArrayRef], rows: usize) -> Result<Vec<usize>> {
        let keys = Key::all(keys);
        // Starting afresh costs less than hashing all that it holds.
        if self.level == 0 && self.len() >= CACHED_GROUPS && self.is_direct() && !self.index.has_room_for(&keys, rows) {
            self.evict()?;
        }
        let ids = self.index.intern(&keys, rows);
        let pairs = ids.iter().zip(&ids[1..]);
        self.lookups += 1 + vectorised!(pairs.map(|(a, b)| u32::from(a != b)).sum::<u32>()) as usize;
        Ok(mapped(&ids, |id| id as usize))
    }

    /// A table that has outgrown the processor's cache stays only if its keys come again.
    fn stay_in_bounds(&mut self) -> Result<()> {
        const MOST_INPUT_GROUPS: usize = 1 << 22;
        let groups = self.len();
        let is_futile = groups >= CACHED_GROUPS
            && self.lookups < groups + groups / 50
            && (!self.is_direct() || self.index.is_ascending());
        let is_full = if self.level == 0 { is_futile || groups > MOST_INPUT_GROUPS } else { groups > MOST_KEYS / 2 };
        let bytes = self.index.bytes() + self.accumulators.iter().map(|each| each.size()).sum::<usize>();
        if !is_full && self.budget.try_hold(bytes) {
            return Ok(());
        }
        if self.level >= MOST_LEVELS || self.grouping.key_types.is_empty() {
            return resources_err!("the aggregates of one group do not fit");
        }
        self.evict()
    }
}

/// Accumulators keep slices of nested values, each with its own list of all their buffers.
fn fit_to_keep(values: ArrayRef) -> Result<ArrayRef> {
    if values.data_type().is_nested() { compacted(&values) } else { Ok(values) }
}

/// For each code that occurs, the state of a sum or a count over its rows.
fn states_by_code(
    aggregate: &Aggregate,
    codes: &Codes,
    values: &[Packed],
    filter: Option<&BooleanArray>,
) -> Option<Columns> {
    let shortcut = aggregate.shortcut?;
    let argument = aggregate.arguments.first().map(|&formula| &values[formula]);
    let passed = filter.map(|filter| NullBuffer::union(filter.nulls(), Some(&filter.values().clone().into())));
    let counted = NullBuffer::union(
        passed.flatten().as_ref(),
        argument.and_then(|values| values.stored.logical_nulls()).as_ref(),
    );
    let counted = counted.as_ref().filter(|counted| counted.null_count() > 0);
    let counts = codes.counts(counted);
    if shortcut == Shortcut::Count {
        return Some(vec![Arc::new(Int64Array::from(counts))]);
    }
    let sums = codes.sums(argument?, counted, &counts)?;
    let nulls = counted.map(|_| counts.iter().map(|&count| count > 0).collect());
    let carries: ArrayRef = Arc::new(Int64Array::from(vec![0; sums.len()]));
    let sums: ArrayRef = match aggregate.function.field().data_type() {
        DataType::Int64 => Arc::new(Int64Array::new(sums.into(), nulls)),
        decimal => {
            Arc::new(Decimal128Array::new(mapped(&sums, i128::from).into(), nulls).with_data_type(decimal.clone()))
        }
    };
    Some(vec![sums, carries])
}
