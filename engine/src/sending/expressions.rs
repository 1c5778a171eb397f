//! The expressions inside an operator travel as DataFusion's own messages.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::physical_expr::{PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::WindowExpr;
use datafusion_proto::physical_plan::from_proto::{parse_physical_sort_expr, parse_physical_window_expr};
use datafusion_proto::physical_plan::to_proto::{serialize_physical_sort_expr, serialize_physical_window_expr};
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalProtoConverterExtension,
};
use prost_plans::Message;
use serde::{Deserialize, Serialize};

use super::unreadable;

#[derive(Serialize, Deserialize)]
pub(crate) struct SentMessage(String);

pub(crate) struct Sender<'a> {
    pub codec: &'a dyn PhysicalExtensionCodec,
    pub converter: &'a dyn PhysicalProtoConverterExtension,
}

pub(crate) struct Receiver<'a> {
    pub context: PhysicalPlanDecodeContext<'a>,
    pub converter: &'a dyn PhysicalProtoConverterExtension,
}

impl SentMessage {
    pub(super) fn of(message: impl Message) -> Self {
        Self(BASE64_STANDARD.encode(message.encode_to_vec()))
    }

    pub(super) fn read<M: Message + Default>(&self) -> Result<M> {
        M::decode(BASE64_STANDARD.decode(&self.0).map_err(unreadable)?.as_slice()).map_err(unreadable)
    }
}

impl Sender<'_> {
    pub fn expression(&self, expression: &PhysicalExprRef) -> Result<SentMessage> {
        self.converter.physical_expr_to_proto(expression, self.codec).map(SentMessage::of)
    }

    pub fn sort_key(&self, key: &PhysicalSortExpr) -> Result<SentMessage> {
        serialize_physical_sort_expr(key.clone(), self.codec, self.converter).map(SentMessage::of)
    }

    pub fn window(&self, function: &Arc<dyn WindowExpr>) -> Result<SentMessage> {
        serialize_physical_window_expr(function, self.codec, self.converter).map(SentMessage::of)
    }
}

impl Receiver<'_> {
    pub fn expression(&self, sent: &SentMessage, input: &Schema) -> Result<PhysicalExprRef> {
        self.converter.proto_to_physical_expr(&sent.read()?, input, &self.context)
    }

    pub fn sort_key(&self, sent: &SentMessage, input: &Schema) -> Result<PhysicalSortExpr> {
        parse_physical_sort_expr(&sent.read()?, &self.context, input, self.converter)
    }

    pub fn window(&self, sent: &SentMessage, input: &Schema) -> Result<Arc<dyn WindowExpr>> {
        parse_physical_window_expr(&sent.read()?, &self.context, input, self.converter)
    }
}
