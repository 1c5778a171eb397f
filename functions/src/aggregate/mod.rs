//! Aggregates whose results can be aggregated again.

mod extreme;
mod sum;
pub(crate) mod summary;
#[cfg(test)]
mod tests;
mod total;

pub use datafusion::functions_aggregate::count::count_udaf as count;
pub use extreme::{max, min};
pub use sum::sum;
pub use summary::{Step, Summary};
