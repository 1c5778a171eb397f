//! A join as it travels to another process.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExprRef;
use serde::{Deserialize, Serialize};

use super::{BuildSide, Inputs, Join, JoinExec, Origin, Residual};
use crate::sending::{Receiver, Sender, SentMessage};

#[derive(Serialize, Deserialize)]
pub(crate) struct SentJoin {
    join_type: String,
    keys: usize,
    sides: [Vec<SentMessage>; 2],
    null_matches: bool,
    is_not_in: bool,
    filter: Option<(SentMessage, SchemaRef, Vec<Origin>)>,
    schema: SchemaRef,
    columns: Vec<Origin>,
    build_side: BuildSide,
}

impl SentJoin {
    pub fn of(exec: &JoinExec, sender: &Sender) -> Result<Self> {
        let Join {
            join_type,
            keys,
            build,
            probe,
            build_types: _,
            null_matches,
            is_not_in,
            filter,
            schema,
            columns,
            build_side,
        } = Join::clone(&exec.join);
        let side = |side: Vec<PhysicalExprRef>| side.iter().map(|each| sender.expression(each)).collect::<Result<_>>();
        let residual = |Residual { expression, schema, columns }| {
            sender.expression(&expression).map(|expression| (expression, schema, columns))
        };
        let (sides, filter) = ([side(build)?, side(probe)?], filter.map(residual).transpose()?);
        Ok(Self {
            join_type: join_type.to_string(),
            keys,
            sides,
            null_matches,
            is_not_in,
            filter,
            schema,
            columns,
            build_side,
        })
    }

    pub fn into_operator(self, inputs: Inputs, receiver: &Receiver) -> Result<JoinExec> {
        let Self { join_type, keys, sides, null_matches, is_not_in, filter, schema, columns, build_side } = self;
        let side = |side: usize| {
            let expressions = sides[side].iter().map(|each| receiver.expression(each, &inputs[side].schema()));
            expressions.collect::<Result<Vec<_>>>()
        };
        let residual = |(expression, schema, columns): (_, SchemaRef, _)| {
            receiver.expression(&expression, &schema).map(|expression| Residual { expression, schema, columns })
        };
        let (build, probe, filter) = (side(0)?, side(1)?, filter.map(residual).transpose()?);
        let build_types = build.iter().map(|each| each.data_type(&inputs[0].schema())).collect::<Result<_>>()?;
        let join_type = join_type.parse()?;
        let join = Join {
            join_type,
            keys,
            build,
            probe,
            build_types,
            null_matches,
            is_not_in,
            filter,
            schema,
            columns,
            build_side,
        };
        Ok(JoinExec::new(Arc::new(join), inputs, Vec::new()))
    }
}
