//! Every operator and expression passes through here on its way to a message, and back.
//!
//! A scalar subquery has run before its reader is sent, so it travels as its value.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr_with_converter;
use datafusion_proto::physical_plan::{
    PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalPlanNodeExt, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::physical_expr_node::ExprType;
use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
use datafusion_proto::protobuf::{
    PhysicalExprNode, PhysicalExtensionExprNode, PhysicalExtensionNode, PhysicalPlanNode,
};
use prost_plans::Message;
use recursive::recursive;

use super::{Node, unreadable};

/// Messages are read only 100 deep, and a level takes up to three. So after this many, the rest is packed as bytes.
pub(super) const LEVELS_PER_PACK: usize = 16;
/// No operator of ours starts with it.
const PACK_MARK: u8 = 0;

#[derive(Default)]
pub(super) struct Converter {
    depth: Cell<usize>,
}

impl Converter {
    /// `pack` makes a message that holds the bytes of another.
    fn one_level_down<M: Message>(&self, write: impl FnOnce() -> Result<M>, pack: fn(Vec<u8>) -> M) -> Result<M> {
        let depth = self.depth.get() + 1;
        self.depth.set(depth);
        let message = write()?;
        self.depth.set(depth - 1);
        Ok(if depth.is_multiple_of(LEVELS_PER_PACK) { pack(message.encode_to_vec()) } else { message })
    }
}

impl PhysicalProtoConverterExtension for Converter {
    #[recursive]
    fn proto_to_execution_plan(&self, sent: &PhysicalPlanNode, context: &PhysicalPlanDecodeContext) -> Result<Node> {
        if let Some(PhysicalPlanType::Extension(own)) = &sent.physical_plan_type
            && let [PACK_MARK, packed @ ..] = own.node.as_slice()
        {
            return self.proto_to_execution_plan(&Message::decode(packed).map_err(unreadable)?, context);
        }
        self.default_proto_to_execution_plan(sent, context)
    }

    #[recursive]
    fn proto_to_physical_expr(
        &self,
        sent: &PhysicalExprNode,
        input: &Schema,
        context: &PhysicalPlanDecodeContext,
    ) -> Result<PhysicalExprRef> {
        if let Some(ExprType::Extension(packed)) = &sent.expr_type {
            return self.proto_to_physical_expr(
                &Message::decode(&packed.expr[..]).map_err(unreadable)?,
                input,
                context,
            );
        }
        self.default_proto_to_physical_expr(sent, input, context)
    }

    #[recursive]
    fn execution_plan_to_proto(&self, plan: &Node, codec: &dyn PhysicalExtensionCodec) -> Result<PhysicalPlanNode> {
        let pack = |bytes: Vec<u8>| {
            let own = PhysicalExtensionNode { node: [vec![PACK_MARK], bytes].concat(), inputs: Vec::new() };
            PhysicalPlanNode { physical_plan_type: Some(PhysicalPlanType::Extension(own)) }
        };
        self.one_level_down(
            || PhysicalPlanNode::try_from_physical_plan_with_converter(Arc::clone(plan), codec, self),
            pack,
        )
    }

    #[recursive]
    fn physical_expr_to_proto(
        &self,
        expression: &PhysicalExprRef,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalExprNode> {
        if expression.is::<ScalarSubqueryExpr>()
            && let ColumnarValue::Scalar(value) =
                expression.evaluate(&RecordBatch::new_empty(Schema::empty().into()))?
        {
            return self.physical_expr_to_proto(&lit(value), codec);
        }
        let pack = |expr| PhysicalExprNode {
            expr_type: Some(ExprType::Extension(PhysicalExtensionExprNode { expr, inputs: Vec::new() })),
            ..Default::default()
        };
        self.one_level_down(|| serialize_physical_expr_with_converter(expression, codec, self), pack)
    }
}
