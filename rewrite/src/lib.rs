//! Answers parts of a query from materialized views, by matching normal forms rather than text.
//!
//! Pure: plans in, plans or reasons out. It does no I/O and does not know whether a view is fresh.
//! The method follows Goldstein and Larson, "Optimizing queries using materialized views" (SIGMOD 2001).

mod aggregates;
mod assembly;
mod block;
mod column_uses;
mod constraint;
pub mod delta;
mod derivation;
mod domain;
mod facts;
mod flatten;
mod footprint;
mod hidden_columns;
mod joins;
mod lineage;
mod matching;
mod normalize;
mod padded;
mod parts;
mod periods;
mod prover;
mod refusal;
mod rewriter;
mod shape;
mod stored;

pub use block::scanned_tables;
pub use constraint::{Constraint, Key};
pub use footprint::{Fit, Footprint};
pub use hidden_columns::{HiddenColumn, HiddenKind, with_hidden_columns};
pub use lineage::{KeySource, key_sources};
pub use normalize::{DEPENDENT_SUBQUERY, normalize};
pub use prover::Guard;
pub use refusal::Refusal;
pub use rewriter::{Candidate, Rewritten, Settings, Usage, rewrite};
pub use shape::ViewShape;
