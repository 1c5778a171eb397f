//! The change in a view's rows, as plans over the rows that its tables gained and lost.
//!
//! Rows carry a sign, as in DBSP (Budiu et al., VLDB 2023). A lake keeps the earlier and the current version of each
//! table, so no operator needs a state of its own. Where a plan's result feeds the next, the caller runs it and hands
//! it back as [`Known`] rows, whose bounds then prune the next plan's scans.

mod bounds;
mod cost;
mod groups;
mod merging;
mod relation;
mod signed;

use std::collections::HashMap;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, TableReference};
use datafusion::logical_expr::{Expr, LogicalPlan};
use hydrofoil_functions::rules::has_dependent_subquery;

pub use cost::{TableSize, Work, work};
pub use groups::GroupDelta;
use relation::Builder;
use signed::{Deriver, Moment};

/// The names under which a changed table's parts are scanned. Its own name stands for its current version.
#[derive(Debug, Clone)]
pub struct TableChange {
    pub earlier: TableReference,
    pub added: Option<TableReference>,
    pub removed: Option<TableReference>,
}

pub type TableChanges = HashMap<TableReference, TableChange>;

pub enum Delta {
    /// Rows to add to the view.
    Additions(Box<LogicalPlan>),
    /// The view's columns, then a TINYINT: 1 for a row to add, and -1 for one to take away. Rows may cancel out.
    Signed(Box<LogicalPlan>),
    Groups(Box<GroupDelta>),
}

impl Delta {
    /// The one that reads the changed rows.
    pub fn first_plan(&self) -> &LogicalPlan {
        match self {
            Self::Additions(plan) | Self::Signed(plan) => plan,
            Self::Groups(groups) => &groups.changes,
        }
    }
}

/// The result of an earlier plan.
pub struct Known<'a> {
    pub scan: LogicalPlan,
    pub batches: &'a [RecordBatch],
}

/// Why a definition has no delta.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Obstacle {
    #[error("its definition has {0}")]
    Operator(&'static str),
    #[error("its definition computes with {0}, which may give another value for the same rows")]
    Unrepeatable(String),
    #[error("its definition groups by a floating-point or nested value")]
    KeyType,
    #[error("its definition nests so many joins and groupings that the delta would have over {0} scans")]
    TooLarge(usize),
    #[error("no delta plan could be built: {0}")]
    Unplannable(String),
}

impl From<DataFusionError> for Obstacle {
    fn from(error: DataFusionError) -> Self {
        Self::Unplannable(error.message().into_owned())
    }
}

/// `definition` is normalized, and its outputs are the stored columns. `None` if it reads no table of `changes`.
pub fn delta(definition: &LogicalPlan, changes: &TableChanges) -> Result<Option<Delta>, Obstacle> {
    if has_dependent_subquery(definition) {
        return Err(Obstacle::Operator(crate::DEPENDENT_SUBQUERY));
    }
    if let Some(grouping) = groups::Grouping::of(definition) {
        return Ok(GroupDelta::new(definition, grouping, changes)?.map(|groups| Delta::Groups(Box::new(groups))));
    }
    let deriver = Deriver::new(changes);
    // A row is taken away by computing it again, so even the parts that have not changed must be repeatable.
    deriver.state(definition, Moment::Now)?;
    let Some(change) = deriver.change(definition)? else { return Ok(None) };
    let sign = change.sign.clone();
    Ok(Some(match change.may_remove() {
        true => Delta::Signed(change.named_as(definition.schema(), Some(sign))?.into()),
        false => Delta::Additions(change.named_as(definition.schema(), None)?.into()),
    }))
}

/// Those rows of `stored` that agree with a row of `wanted` in the `columns` at those positions of both.
pub fn candidates(stored: LogicalPlan, wanted: Known, columns: &[usize]) -> Result<LogicalPlan, Obstacle> {
    let (builder, schema) = (Builder::default(), stored.schema().clone());
    let (stored, keys) = (builder.leaf(stored)?, builder.leaf(wanted.scan)?);
    let pick = |all: &[Expr]| columns.iter().map(|&column| all[column].clone()).collect::<Vec<_>>();
    let (own, other) = (pick(&stored.columns), pick(&keys.columns));
    let stored = stored.filter(bounds::within(&own, wanted.batches, columns)?)?;
    Ok(builder.among(stored, &own, keys, other)?.named_as(&schema, None)?)
}
