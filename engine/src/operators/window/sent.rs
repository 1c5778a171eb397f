//! Windows as they travel to another process.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_plan::ExecutionPlan;
use serde::{Deserialize, Serialize};

use super::{WindowExec, Windows};
use crate::operators::leaders::RankLimit;
use crate::sending::{Receiver, Sender, SentMessage, unreadable};

#[derive(Serialize, Deserialize)]
pub(crate) struct SentWindow {
    functions: Vec<SentMessage>,
    schema: SchemaRef,
    rank_limit: Option<RankLimit>,
}

impl SentWindow {
    pub fn of(exec: &WindowExec, sender: &Sender) -> Result<Self> {
        let functions = exec.windows.functions.iter().map(|function| sender.window(function));
        Ok(Self {
            functions: functions.collect::<Result<_>>()?,
            schema: exec.schema(),
            rank_limit: exec.windows.rank_limit,
        })
    }

    pub fn into_operator(self, input: Arc<dyn ExecutionPlan>, receiver: &Receiver) -> Result<WindowExec> {
        let functions = self.functions.iter().map(|function| receiver.window(function, &input.schema()));
        let windows = Windows::new(&functions.collect::<Result<Vec<_>>>()?, input.schema(), self.schema)?;
        let windows = windows.ok_or_else(|| unreadable("its windows differ in their keys"))?;
        Ok(WindowExec::new(Arc::new(Windows { rank_limit: self.rank_limit, ..windows }), input))
    }
}
