//! Answers parts of a query from materialized views, by matching normal forms rather than text.
//!
//! Pure: plans in, plans or reasons out. It does no I/O and does not know whether a view is fresh.
//! The method follows Goldstein and Larson, "Optimizing queries using materialized views" (SIGMOD 2001).

mod block;
mod containment;
pub mod delta;
mod derivation;
mod domain;
mod facts;
mod hidden_columns;
mod lineage;
mod normalize;
mod refusal;
mod rewriter;

pub use containment::Guard;
pub use hidden_columns::{HiddenColumn, HiddenKind, with_hidden_columns};
pub use lineage::{KeySource, key_sources};
pub use normalize::normalize;
pub use refusal::Refusal;
pub use rewriter::{Candidate, Rewritten, ViewShape, rewrite};
