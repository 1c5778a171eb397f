//! The table trait, and the lake formats, metastores and stores behind it.
//!
//! A format only plans: it turns a version into splits. It never scans, and it knows nothing of SQL.

mod avro_limits;
mod binding;
mod catalog;
mod changes;
mod cloud;
mod datum;
mod deletes;
mod file_slice;
mod format;
mod freshness;
mod kerberos;
mod lake_table;
mod metastore;
mod mysql;
mod orc;
mod predicate;
mod record_syntax;
mod row_format;
mod split;
mod store;
mod table;
mod tablets;
mod writer_clock;

use std::time::Duration;

use hydrofoil_conf::{Error, PropertyReader, Result, parse_duration};

pub use avro_limits::{AvroCodec, read_avro_value};
pub use binding::{ColumnBinding, FieldMapping, InitialDefault};
pub use catalog::{Catalog, Presence, masked};
pub use changes::{Changes, Compaction, HistoryMark, Move};
pub use datum::Datum;
pub use deletes::{DeleteFiles, Deletes, RecordedPath};
pub use file_slice::{BlockKind, EventTime, FileSlice, HUDI_RECORD_KEY, LogBlock, Reach};
pub use format::files::{FileSet, OutputFiles, TextSample};
pub use format::parquet_split;
pub use mysql::{RemoteQuery, RemoteRows, RemoteSnapshot, RemoteTable};
pub use orc::{HiveOrc, OrcCodec, OrcColumn, OrcStripe, OrcTail, damaged_orc};
pub use predicate::{ColumnBounds, Predicate};
pub use record_syntax::{CsvDialect, RecordSyntax, RowEnd};
pub use row_format::{
    CsvSyntax, DelimitedSyntax, JsonSyntax, LineSyntax, RowColumn, RowEncoding, RowFormat, TextCodec, TextLimit,
};
pub use split::{FileFormat, REPAIR_SEGMENT, SegmentIndexFile, Split};
pub use store::replicas::{
    DiskRequest, Disks, Keeper, Listing, ReplicaSettings, Replicas, Spot, Stamp, WorkerDisks, majority,
};
pub use store::{LocalFiles, StoreRecipe, VolumeAddress, VolumeFiles, VolumeStore};
pub use table::EITHER_TIME_ZONE;
pub use table::{
    FileAccess, Table, TableFormat, TableInfo, TableVersion, VersionId, cut_into_ranges, field_id, with_field_id,
};
pub use tablets::{Colocation, Pruned};
pub use writer_clock::WriterClock;

/// Keeps disk access and parsing off the threads that run queries. A parser that panics fails the statement only.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

/// Refuses a table for what it holds. `features` is a plural.
fn unreadable(features: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("{features} are not supported; copy the rows into a table that does without them"))
}

/// Whether the other side ended a connection that it had accepted.
fn was_dropped(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
}

fn read_timeout(properties: &mut PropertyReader, key: &'static str) -> Result<Option<Duration>> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(3600);
    properties.parsed(key, "seconds, or a duration from 1ms to 1h", |text| {
        parse_duration(text).filter(|timeout| allowed.contains(timeout))
    })
}

#[cfg(test)]
mod tests;
