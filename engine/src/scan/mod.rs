//! The one scan, for lake files and tablets alike.
//!
//! Planning prunes splits. Each thread then takes morsels from a shared list, prunes row groups by their statistics
//! and rows by the sort-key index, filters on decoded columns, and loads the other columns only if rows are left.

mod analysis;
mod avro_values;
mod caching;
mod clustering;
mod conform;
mod deletes;
mod description;
mod exec;
mod filter;
mod hudi;
mod indexes;
mod join_filters;
mod leaves;
mod legacy_time;
mod like;
mod nanoseconds;
mod open_file;
mod orc;
mod own_ranges;
mod packed;
mod parquet_file;
mod parquet_pages;
mod planning;
mod progress;
mod pruning;
mod read_ahead;
mod reader;
mod remote;
mod resident;
mod row_number;
mod rows;
mod runs;
mod sampling;
mod selection;
mod sent;
mod shares;
mod sketch;
mod source;
mod stored_rows;
mod stripes;
mod uniqueness;

pub use analysis::Analysis;
pub use caching::CacheReport;
pub(crate) use conform::conform;
use description::ScanDescription;
pub(crate) use exec::ScanExec;
pub(crate) use packed::{Numbers, Packed, PackedRows, wide, with_offsets};
pub(crate) use parquet_file::BATCH_ROWS;
pub(crate) use planning::Scan;
pub use progress::{Meter, Progress};
pub(crate) use remote::with_remote_scans;
pub use row_number::row_number_field;
pub use rows::{pin_files, text};
pub(crate) use sent::SentScan;
pub(crate) use source::ScanRequest;
pub use source::ScanSource;
pub(crate) use stripes::Stripes;
