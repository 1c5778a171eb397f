//! A scalar subquery has run before its reader is sent, so it travels as its value.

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
    DefaultPhysicalProtoConverter, PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalPlanNodeExt,
    PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::{PhysicalExprNode, PhysicalPlanNode};

use super::Node;

pub(super) struct WithKnownValues;

impl PhysicalProtoConverterExtension for WithKnownValues {
    fn proto_to_execution_plan(&self, sent: &PhysicalPlanNode, context: &PhysicalPlanDecodeContext) -> Result<Node> {
        DefaultPhysicalProtoConverter {}.proto_to_execution_plan(sent, context)
    }

    fn proto_to_physical_expr(
        &self,
        sent: &PhysicalExprNode,
        input: &Schema,
        context: &PhysicalPlanDecodeContext,
    ) -> Result<PhysicalExprRef> {
        DefaultPhysicalProtoConverter {}.proto_to_physical_expr(sent, input, context)
    }

    fn execution_plan_to_proto(&self, plan: &Node, codec: &dyn PhysicalExtensionCodec) -> Result<PhysicalPlanNode> {
        PhysicalPlanNode::try_from_physical_plan_with_converter(Arc::clone(plan), codec, self)
    }

    fn physical_expr_to_proto(
        &self,
        expression: &PhysicalExprRef,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalExprNode> {
        if expression.is::<ScalarSubqueryExpr>()
            && let ColumnarValue::Scalar(value) =
                expression.evaluate(&RecordBatch::new_empty(Schema::empty().into()))?
        {
            return serialize_physical_expr_with_converter(&lit(value), codec, self);
        }
        serialize_physical_expr_with_converter(expression, codec, self)
    }
}
