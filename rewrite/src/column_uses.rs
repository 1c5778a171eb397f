//! What becomes of each scanned column on its way up a plan: it stays a value, or only an aggregate of it is left.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};

/// A set of the flags below.
pub(crate) type Uses = u8;

/// It is returned, grouped by, filtered or joined on. Any aggregate can still be taken of it.
pub(crate) const VALUE: Uses = 1;
const MINIMUM: Uses = 2;
const MAXIMUM: Uses = 4;
const OTHER_AGGREGATE: Uses = 8;
/// It reaches an operator that is not followed.
pub(crate) const UNKNOWN: Uses = 16;
pub(crate) const KNOWN: [Uses; 4] = [VALUE, MINIMUM, MAXIMUM, OTHER_AGGREGATE];

/// Each scan, with the uses of its outputs. None if the plan has a subquery, which may refer to any column.
pub(crate) fn column_uses(plan: &LogicalPlan) -> Vec<(&TableScan, Vec<Uses>)> {
    let (mut scans, mut pending) = (Vec::new(), vec![(plan, vec![VALUE; plan.schema().fields().len()])]);
    while let Some((node, above)) = pending.pop() {
        if node.apply_subqueries(|_| Ok(TreeNodeRecursion::Stop)).ok() != Some(TreeNodeRecursion::Continue) {
            return Vec::new();
        }
        pending.extend(node.inputs().into_iter().map(|input| (input, of_input(node, &above, input))));
        if let LogicalPlan::TableScan(scan) = node {
            scans.push((scan, above));
        }
    }
    scans
}

fn of_input(node: &LogicalPlan, above: &[Uses], input: &LogicalPlan) -> Vec<Uses> {
    let schema = input.schema();
    let mut uses = vec![0; schema.fields().len()];
    let mut note = |expression: &Expr, how: Uses| {
        let positions = expression.column_refs().into_iter().filter_map(|column| schema.maybe_index_of_column(column));
        positions.for_each(|position| uses[position] |= how);
    };
    match node {
        LogicalPlan::SubqueryAlias(_) => return above.to_vec(),
        LogicalPlan::Projection(projection) => {
            projection.expr.iter().zip(above).for_each(|(output, how)| note(output, *how))
        }
        LogicalPlan::Aggregate(aggregate) => {
            aggregate.group_expr.iter().for_each(|key| note(key, VALUE));
            aggregate.aggr_expr.iter().for_each(|call| note(call, of_call(call)));
        }
        LogicalPlan::Filter(_) | LogicalPlan::Join(_) | LogicalPlan::Sort(_) | LogicalPlan::Limit(_) => {
            node.expressions().iter().for_each(|test| note(test, VALUE));
            node.schema().columns().into_iter().zip(above).for_each(|(kept, how)| note(&Expr::Column(kept), *how));
        }
        _ => uses.fill(UNKNOWN),
    }
    uses
}

fn of_call(call: &Expr) -> Uses {
    match call {
        Expr::Alias(alias) => of_call(&alias.expr),
        Expr::AggregateFunction(call) if call.func.name() == "min" => MINIMUM,
        Expr::AggregateFunction(call) if call.func.name() == "max" => MAXIMUM,
        Expr::AggregateFunction(_) => OTHER_AGGREGATE,
        _ => UNKNOWN,
    }
}
