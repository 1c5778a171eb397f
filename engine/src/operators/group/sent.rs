//! A grouping as it travels to another process.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::{Literal, lit};
use datafusion::physical_plan::ExecutionPlan;
use serde::{Deserialize, Serialize};

use super::{Aggregate, Formula, GroupExec, Grouping, KeyPart, Phase};
use crate::sending::{Receiver, Sender, SentMessage, is_own_aggregate, read_aggregate, unreadable};

#[derive(Serialize, Deserialize)]
pub(crate) struct SentGroup {
    /// Each with whether it may be computed in 64 bits.
    formulas: Vec<(SentMessage, bool)>,
    sets: Vec<Vec<SentKey>>,
    aggregates: Vec<SentAggregate>,
    uses_codes: bool,
    may_stream: bool,
    input_schema: SchemaRef,
    schema: SchemaRef,
    phase: Phase,
}

#[derive(Serialize, Deserialize)]
enum SentKey {
    Formula(usize),
    Constant(SentMessage),
}

#[derive(Serialize, Deserialize)]
struct SentAggregate {
    function: String,
    is_own: bool,
    alias: String,
    is_distinct: bool,
    ignores_nulls: bool,
    arguments: Vec<usize>,
    filter: Option<usize>,
}

impl SentGroup {
    pub fn of(exec: &GroupExec, sender: &Sender) -> Result<Self> {
        let Grouping { formulas, sets, key_types: _, aggregates, uses_codes, may_stream, input_schema, schema } =
            &*exec.grouping;
        let formula = |formula: &Formula| Ok((sender.expression(&formula.expression)?, formula.is_narrow()));
        let key = |part: &KeyPart| match part {
            KeyPart::Formula(formula) => Ok(SentKey::Formula(*formula)),
            KeyPart::Constant(value) => sender.expression(&lit(value.clone())).map(SentKey::Constant),
        };
        let aggregate = |Aggregate { function, arguments, filter, .. }: &Aggregate| SentAggregate {
            function: function.fun().name().to_owned(),
            is_own: is_own_aggregate(function.fun()),
            alias: function.name().to_owned(),
            is_distinct: function.is_distinct(),
            ignores_nulls: function.ignore_nulls(),
            arguments: arguments.clone(),
            filter: *filter,
        };
        Ok(Self {
            formulas: formulas.iter().map(formula).collect::<Result<_>>()?,
            sets: sets.iter().map(|set| set.iter().map(key).collect()).collect::<Result<_>>()?,
            aggregates: aggregates.iter().map(aggregate).collect(),
            uses_codes: *uses_codes,
            may_stream: *may_stream,
            input_schema: Arc::clone(input_schema),
            schema: Arc::clone(schema),
            phase: exec.phase,
        })
    }

    pub fn into_operator(self, input: Arc<dyn ExecutionPlan>, receiver: &Receiver) -> Result<GroupExec> {
        let Self { formulas, sets, aggregates, uses_codes, may_stream, input_schema: rows, schema, phase } = self;
        let formula = |(sent, is_narrow)| Formula::new(receiver.expression(&sent, &rows)?, &rows, is_narrow);
        let formulas = formulas.into_iter().map(formula).collect::<Result<Vec<_>>>()?;
        let key = |part| match part {
            SentKey::Formula(formula) => Ok(KeyPart::Formula(formula)),
            SentKey::Constant(value) => match receiver.expression(&value, &rows)?.downcast_ref::<Literal>() {
                Some(literal) => Ok(KeyPart::Constant(literal.value().clone())),
                None => Err(unreadable("a constant key is no literal")),
            },
        };
        let sets: Vec<Vec<_>> =
            sets.into_iter().map(|set| set.into_iter().map(key).collect()).collect::<Result<_>>()?;
        let aggregate = |sent: SentAggregate| {
            let arguments = sent.arguments.iter().map(|formula| Arc::clone(&formulas[*formula].expression));
            let call = AggregateExprBuilder::new(read_aggregate(&sent.function, sent.is_own)?, arguments.collect());
            let call = call.schema(Arc::clone(&rows)).alias(sent.alias).with_distinct(sent.is_distinct);
            let call = call.with_ignore_nulls(sent.ignores_nulls).build()?;
            Aggregate::new(Arc::new(call), &rows, sent.arguments, sent.filter)
        };
        let aggregates = aggregates.into_iter().map(aggregate).collect::<Result<_>>()?;
        let key_types = schema.fields()[..sets[0].len()].iter().map(|key| key.data_type().clone()).collect();
        let grouping =
            Grouping { formulas, sets, key_types, aggregates, uses_codes, may_stream, input_schema: rows, schema };
        Ok(GroupExec::new(Arc::new(grouping), phase, input))
    }
}
