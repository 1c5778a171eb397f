//! Grouping and aggregation, in one operator.
//!
//! Each thread groups its input in a table of its own. Groups that outgrow the processor's cache or the budget are
//! evicted to buckets, and each bucket is then merged on its own, by the same means.

mod accumulators;
mod codes;
mod evicted;
mod exec;
mod formula;
mod index;
mod merging;
mod narrow;
mod sent;
mod streaming;
mod table;

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, new_null_array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_expr::{GroupsAccumulatorAdapter, PhysicalExprRef};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy, evaluate_group_by};
use datafusion::physical_plan::projection::ProjectionExec;
use hydrofoil_conf::{Optimization, Optimizations};
use hydrofoil_functions::aggregate::{count, sum};
use serde::{Deserialize, Serialize};

use super::key::Key;
use crate::scan::{Packed, ScanExec};
use accumulators::own_accumulator;
pub(crate) use exec::GroupExec;
use formula::Formula;
pub(crate) use sent::SentGroup;

/// What an aggregation does, apart from its input.
#[derive(Debug)]
pub(super) struct Grouping {
    /// Each is computed once for a batch. The other fields refer to them by position.
    pub formulas: Vec<Formula>,
    /// The keys of each grouping set.
    pub sets: Vec<Vec<KeyPart>>,
    key_types: Vec<DataType>,
    aggregates: Vec<Aggregate>,
    uses_codes: bool,
    may_stream: bool,
    /// Of the rows that the formulas read.
    input_schema: SchemaRef,
    schema: SchemaRef,
}

/// Across workers, a grouping is done in two halves.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Phase {
    Whole,
    /// It gives keys and states, and may give a key more than once.
    Partial,
    /// It merges those.
    Final,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum KeyPart {
    Formula(usize),
    /// The NULL of a key that the set leaves out, or the set's number.
    Constant(ScalarValue),
}

#[derive(Debug)]
struct Aggregate {
    function: Arc<AggregateFunctionExpr>,
    arguments: Vec<usize>,
    argument_types: Vec<DataType>,
    filter: Option<usize>,
    state_types: Vec<DataType>,
    shortcut: Option<Shortcut>,
}

/// Aggregates that can be totalled by code.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Shortcut {
    Count,
    Sum,
}

impl Grouping {
    /// With its input. It stands for both halves of a stock aggregation, of which `last` is the upper, if it can.
    pub fn of(last: &AggregateExec, enabled: Optimizations) -> Result<Option<(Self, Arc<dyn ExecutionPlan>)>> {
        let Some(first) = last.input().downcast_ref::<AggregateExec>() else { return Ok(None) };
        let (by, schema) = (first.group_expr(), last.schema());
        let key_types: Vec<_> =
            schema.fields()[..by.num_group_exprs()].iter().map(|key| key.data_type().clone()).collect();
        if *first.mode() != AggregateMode::Partial
            || last.limit_options().is_some()
            || !key_types.iter().all(Key::supports)
            || first.aggr_expr().iter().any(|function| !function.order_bys().is_empty())
        {
            return Ok(None);
        }

        let (input, inlined) = past_projection(first.input());
        let mut formulas: Vec<Formula> = Vec::new();
        let mut formula = |expression: &PhysicalExprRef| -> Result<usize> {
            let expression = inlined.map_or_else(|| Ok(Arc::clone(expression)), |below| inline(expression, below))?;
            let is_known = |known: &Formula| known.expression.eq(&expression) && !is_volatile(&expression);
            if let Some(position) = formulas.iter().position(is_known) {
                return Ok(position);
            }
            formulas.push(Formula::new(expression, &input.schema(), enabled.has(Optimization::NarrowArithmetic))?);
            Ok(formulas.len() - 1)
        };
        let keys = by.expr().iter().map(|(key, _)| formula(key)).collect::<Result<Vec<_>>>()?;
        let mut aggregates = Vec::new();
        for (function, filter) in first.aggr_expr().iter().zip(first.filter_expr()) {
            let arguments = function.expressions().iter().map(&mut formula).collect::<Result<Vec<_>>>()?;
            let filter = filter.as_ref().map(&mut formula).transpose()?;
            aggregates.push(Aggregate::new(Arc::clone(function), &first.input().schema(), arguments, filter)?);
        }
        // Without keys, the stock operator is as fast, unless the values can be totalled in 64 bits.
        let is_totalled = aggregates.iter().all(|aggregate| aggregate.shortcut.is_some());
        if key_types.is_empty() && (!is_totalled || aggregates.is_empty()) {
            return Ok(None);
        }
        let (sets, uses_codes) = (grouping_sets(by, &keys, &key_types)?, enabled.has(Optimization::GroupingOnCodes));
        let may_stream = enabled.has(Optimization::StreamingGroups);
        Ok(Some((
            Self {
                formulas,
                sets,
                key_types,
                aggregates,
                uses_codes,
                may_stream,
                input_schema: input.schema(),
                schema,
            },
            Arc::clone(input),
        )))
    }

    fn schema_of(&self, phase: Phase) -> SchemaRef {
        if phase != Phase::Partial {
            return Arc::clone(&self.schema);
        }
        let keys = self.schema.fields()[..self.key_types.len()].iter().cloned();
        let states = self.aggregates.iter().flat_map(|aggregate| &aggregate.state_types).enumerate();
        let states = states.map(|(at, state)| Arc::new(Field::new(format!("state {at}"), state.clone(), true)));
        Arc::new(Schema::new(Vec::from_iter(keys.chain(states))))
    }

    fn accumulators(&self) -> Result<Vec<Box<dyn GroupsAccumulator>>> {
        let create = |Aggregate { function, argument_types, .. }: &Aggregate| {
            if let Some(own) = own_accumulator(function, argument_types) {
                return Ok(own);
            }
            if function.groups_accumulator_supported() {
                return function.create_groups_accumulator();
            }
            let function = Arc::clone(function);
            Ok(Box::new(GroupsAccumulatorAdapter::new(move || function.create_accumulator())) as _)
        };
        self.aggregates.iter().map(create).collect()
    }

    /// `values` are those of the formulas.
    fn keys_of(&self, set: usize, values: &[Packed], rows: usize) -> Result<Vec<Packed>> {
        let key = |part: &KeyPart| match part {
            KeyPart::Formula(formula) => Ok(values[*formula].clone()),
            KeyPart::Constant(value) => Ok(Packed::constant(value.to_array()?, rows)),
        };
        self.sets[set].iter().map(key).collect()
    }
}

impl Aggregate {
    /// `function` reads rows of `input`.
    fn new(
        function: Arc<AggregateFunctionExpr>,
        input: &Schema,
        arguments: Vec<usize>,
        filter: Option<usize>,
    ) -> Result<Self> {
        let shortcuts = [(count(), Shortcut::Count), (sum(), Shortcut::Sum)];
        let shortcut = shortcuts.into_iter().find(|(known, _)| **known == *function.fun()).map(|(_, found)| found);
        let types = function.expressions().into_iter().map(|argument| argument.data_type(input));
        let argument_types = types.collect::<Result<Vec<_>>>()?;
        let state_types = match own_accumulator(&function, &argument_types) {
            Some(mut own) => own.state(EmitTo::All)?.iter().map(|state| state.data_type().clone()).collect(),
            None => function.state_fields()?.iter().map(|state| state.data_type().clone()).collect(),
        };
        Ok(Self {
            state_types,
            shortcut: shortcut.filter(|_| !function.is_distinct() && arguments.len() == 1),
            function,
            arguments,
            argument_types,
            filter,
        })
    }
}

/// A projection of a scan that only does cheap arithmetic is taken over, so that the columns arrive packed.
fn past_projection(input: &Arc<dyn ExecutionPlan>) -> (&Arc<dyn ExecutionPlan>, Option<&ProjectionExec>) {
    let is_cheap = |projection: &&ProjectionExec| {
        let below = projection.input();
        below.is::<ScanExec>() && projection.expr().iter().all(|each| Formula::is_cheap(&each.expr, &below.schema()))
    };
    input.downcast_ref::<ProjectionExec>().filter(is_cheap).map_or((input, None), |found| (found.input(), Some(found)))
}

fn inline(expression: &PhysicalExprRef, projection: &ProjectionExec) -> Result<PhysicalExprRef> {
    let inlined = Arc::clone(expression).transform_up(|node| {
        Ok(match node.downcast_ref::<Column>() {
            Some(column) => Transformed::yes(Arc::clone(&projection.expr()[column.index()].expr)),
            None => Transformed::no(node),
        })
    })?;
    Ok(inlined.data)
}

fn grouping_sets(by: &PhysicalGroupBy, keys: &[usize], types: &[DataType]) -> Result<Vec<Vec<KeyPart>>> {
    if !by.has_grouping_set() {
        return Ok(vec![keys.iter().copied().map(KeyPart::Formula).collect()]);
    }
    // DataFusion numbers the sets, for `grouping()` to read.
    let null: PhysicalExprRef = Arc::new(Literal::new(ScalarValue::Null));
    let nulls = vec![(null, String::new()); keys.len()];
    let schema = Arc::new(Schema::new(vec![Field::new("", DataType::Null, true)]));
    let one_row = RecordBatch::try_new(schema, vec![new_null_array(&DataType::Null, 1)])?;
    let numbered =
        evaluate_group_by(&PhysicalGroupBy::new(nulls.clone(), nulls, by.groups().to_vec(), true), &one_row)?;
    let set = |(left_out, evaluated): (&Vec<bool>, Vec<_>)| {
        let part = |position: usize| match left_out.get(position) {
            Some(false) => Ok(KeyPart::Formula(keys[position])),
            Some(true) => ScalarValue::try_new_null(&types[position]).map(KeyPart::Constant),
            None => ScalarValue::try_from_array(&evaluated[position], 0).map(KeyPart::Constant),
        };
        (0..types.len()).map(part).collect()
    };
    by.groups().iter().zip(numbered).map(set).collect()
}
