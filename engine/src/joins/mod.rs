//! What DataFusion's join operators need around them.

mod safeguards;

pub(crate) use safeguards::{FenceAmbiguousNames, with_safeguards, without_false_constants};
