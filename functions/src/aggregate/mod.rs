//! Aggregates whose results can be aggregated again.

mod sum;
pub(crate) mod summary;
#[cfg(test)]
mod tests;
mod total;

pub use datafusion::functions_aggregate::count::count_udaf as count;
pub use datafusion::functions_aggregate::min_max::{max_udaf as max, min_udaf as min};
pub use sum::sum;
pub use summary::{Step, Summary};
