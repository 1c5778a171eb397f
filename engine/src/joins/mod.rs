//! What DataFusion's join operators need around them.

mod safeguards;

pub(crate) use safeguards::{FenceAmbiguousNames, FenceExec, with_safeguards, without_false_constants};
