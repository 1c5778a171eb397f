//! What is known of which worker has which rows.

use datafusion::physical_expr::PhysicalExprRef;

use super::Node;
use super::placing::as_column;
use crate::operators::{JoinExec, column_below};
use crate::scan::Stripes;

/// Rows that agree in these columns are on the same worker.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Layout {
    pub columns: Vec<usize>,
    pub rule: Rule,
}

/// Which worker that is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rule {
    Shuffle,
    Stripes(Stripes),
    Unknown,
}

impl Layout {
    /// Of the rows that `node` makes of those of `input`, if it keeps the columns.
    pub fn above(&self, node: &Node, input: &Node) -> Vec<Self> {
        let (above, below) = (node.schema(), input.schema());
        let kept = |&column: &usize| {
            // A shuffle hashes an integer by its width.
            let fits = |at: &usize| {
                self.rule != Rule::Shuffle || above.field(*at).data_type() == below.field(column).data_type()
            };
            (0..above.fields().len()).filter(fits).filter(|at| column_below(node, input, *at) == Some(column)).collect()
        };
        self.moved_to(self.columns.iter().map(kept).collect())
    }

    /// With positions among `values` for columns, if it has them all.
    pub fn among(&self, values: &[PhysicalExprRef]) -> Option<Self> {
        let position = |column: &usize| values.iter().position(|value| as_column(value) == Some(*column));
        Some(Self { columns: self.columns.iter().map(position).collect::<Option<_>>()?, rule: self.rule.clone() })
    }

    /// Of a join's rows. This one is [`among`](Self::among) what the join computes of a side whose rows stay in place.
    pub fn after(&self, join: &JoinExec, side: usize) -> Vec<Self> {
        self.moved_to(self.columns.iter().map(|position| join.outputs_of(side, *position)).collect())
    }

    /// `outputs` has, for each column, all that equal it.
    fn moved_to(&self, outputs: Vec<Vec<usize>>) -> Vec<Self> {
        let choices = match &outputs[..] {
            [equal] => equal.iter().map(|column| vec![*column]).collect(),
            _ => Vec::from_iter(outputs.iter().map(|equal| equal.first().copied()).collect::<Option<Vec<_>>>()),
        };
        choices.into_iter().map(|columns| Self { columns, rule: self.rule.clone() }).collect()
    }
}
