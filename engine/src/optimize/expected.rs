//! The optimiser's estimates of rows, carried over to the operators that were made of its plan.
//!
//! The two trees branch alike. Between branches, each operator that changes the number of rows is paired with the next
//! node of its kind, and any other has the rows of its input.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use hydrofoil_conf::Result;

use super::estimate::estimate;
use super::expression::scalars_of;
use super::tree::{Ids, Kind, Node, Op, Query};
use super::{Optimizer, WithSharedExec};

/// By the address of the operator.
#[derive(Default)]
pub(crate) struct ExpectedRows(HashMap<usize, f64>);

impl Optimizer<'_> {
    /// `root` was made of `query`.
    pub async fn expected_rows(&self, mut query: Query, root: &Arc<dyn ExecutionPlan>) -> Result<ExpectedRows> {
        // Planning has made no estimates, as it had nothing to choose.
        if query.parts.len() == 1 && query.nodes().all(|node| node.inputs.len() <= 1) {
            query.tables_mut().into_iter().for_each(|table| table.planned = None);
            self.plan_scans(&mut query, true).await?;
            estimate(&mut query, self.pins, false)?;
        }
        Ok(ExpectedRows::as_planned(&query, root))
    }
}

impl ExpectedRows {
    /// Only those that planning made.
    pub fn as_planned(query: &Query, root: &Arc<dyn ExecutionPlan>) -> Self {
        let mut expected = Self::default();
        expected.pair(query, root, &query.parts[0]);
        expected
    }

    pub fn of(&self, operator: &Arc<dyn ExecutionPlan>) -> Option<f64> {
        self.0.get(&Arc::as_ptr(operator).addr()).copied()
    }

    fn pair(&mut self, query: &Query, top: &Arc<dyn ExecutionPlan>, top_node: &Node) {
        let (mut operators, mut bottom) = (vec![top], top);
        while bottom.children().len() == 1 || bottom.is::<ScalarSubqueryExec>() || bottom.is::<WithSharedExec>() {
            for (position, other) in bottom.children()[1..].iter().enumerate() {
                let part = if bottom.is::<WithSharedExec>() { shared(query, position) } else { subquery(query, other) };
                part.into_iter().for_each(|part| self.pair(query, other, &query.parts[part]));
            }
            bottom = bottom.children()[0];
            operators.push(bottom);
        }
        let (mut nodes, mut bottom_node) = (Vec::new(), top_node);
        while let [input] = &bottom_node.inputs[..] {
            nodes.push(std::mem::replace(&mut bottom_node, input));
        }
        let mut inputs: Vec<&Node> = bottom_node.inputs.iter().collect();
        if bottom.children().len() != inputs.len() {
            return;
        }
        // Our own join builds its table of the subquery of a NOT IN.
        if let Op::Join(join) = &bottom_node.op
            && join.builds_right != (join.kind == Kind::NotIn && bottom.name() == "JoinExec")
        {
            inputs.reverse();
        }
        bottom.children().into_iter().zip(inputs).for_each(|(child, input)| self.pair(query, child, input));
        // A node that was added after the estimates has none.
        let rows_of = |node: &Node| Some(node.rows).filter(|rows| *rows > 0.0);
        let mut rows = rows_of(bottom_node);
        for operator in operators.into_iter().rev() {
            if let Some(at) = nodes.iter().rposition(|node| is_made_of(operator, node)) {
                rows = rows_of(nodes[at]);
                let grouping = operator.downcast_ref::<AggregateExec>();
                if grouping.is_none_or(|grouping| *grouping.mode() != AggregateMode::Partial) {
                    nodes.truncate(at);
                }
            }
            rows = rows.map(|rows| operator.fetch().map_or(rows, |most| rows.min(most as f64)));
            self.0.extend(rows.map(|rows| (Arc::as_ptr(operator).addr(), rows)));
        }
    }
}

fn is_made_of(operator: &Arc<dyn ExecutionPlan>, node: &Node) -> bool {
    matches!(
        (operator.name(), &node.op),
        ("FilterExec", Op::Filter(_)) | ("AggregateExec" | "GroupExec", Op::Aggregate(_))
    )
}

/// The part in that slot of the shared rows.
fn shared(query: &Query, slot: usize) -> Option<usize> {
    let read = |node: &Node| if let Op::Read { part, .. } = node.op { Some(part) } else { None };
    Ids::from_iter(query.nodes().filter_map(read)).into_iter().nth(slot)
}

/// The part that a subquery's operator computes. Its one column has the number of the value in its name.
fn subquery(query: &Query, operator: &Arc<dyn ExecutionPlan>) -> Option<usize> {
    let id: usize = operator.schema().fields().first()?.name().rsplit('#').next()?.parse().ok()?;
    let mut scalars = query.nodes().flat_map(|node| node.op.expressions()).flat_map(scalars_of);
    scalars.find(|scalar| scalar.1 == id).map(|scalar| scalar.0)
}
