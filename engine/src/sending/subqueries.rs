//! Lets the expressions inside our operators read the values of scalar subqueries.
//!
//! DataFusion knows where those values will be while it decodes a plan, but does not tell a codec.

use datafusion::arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::logical_expr::physical_planning_context::ScalarSubqueryResults;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion_proto::physical_plan::{
    DefaultPhysicalProtoConverter, PhysicalExtensionCodec, PhysicalPlanDecodeContext, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::{PhysicalExprNode, PhysicalPlanNode};

use super::Node;

/// With the values that the operator being decoded can read.
#[derive(Default)]
pub(super) struct InScope(Option<ScalarSubqueryResults>);

impl PhysicalProtoConverterExtension for InScope {
    fn proto_to_execution_plan(&self, sent: &PhysicalPlanNode, context: &PhysicalPlanDecodeContext) -> Result<Node> {
        Self(context.scalar_subquery_results().cloned()).default_proto_to_execution_plan(sent, context)
    }

    fn proto_to_physical_expr(
        &self,
        sent: &PhysicalExprNode,
        input: &Schema,
        context: &PhysicalPlanDecodeContext,
    ) -> Result<PhysicalExprRef> {
        let scoped = self.0.clone().map(|values| context.with_scalar_subquery_results(values));
        self.default_proto_to_physical_expr(sent, input, scoped.as_ref().unwrap_or(context))
    }

    fn execution_plan_to_proto(&self, plan: &Node, codec: &dyn PhysicalExtensionCodec) -> Result<PhysicalPlanNode> {
        DefaultPhysicalProtoConverter {}.execution_plan_to_proto(plan, codec)
    }

    fn physical_expr_to_proto(
        &self,
        expression: &PhysicalExprRef,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalExprNode> {
        DefaultPhysicalProtoConverter {}.physical_expr_to_proto(expression, codec)
    }
}
