//! A Hudi file slice that has logs: what a scan must merge with the base file, and by which rule.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::FieldRef;
use hydrofoil_cache::FileKey;
use serde::{Deserialize, Serialize};

/// The column that records are merged by.
pub const HUDI_RECORD_KEY: &str = "_hoodie_record_key";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FileSlice {
    /// If so, the split's file is the Parquet base file. If not, it is the first log.
    pub has_base: bool,
    /// The committed blocks, oldest first.
    pub blocks: Vec<LogBlock>,
    /// `None` if the last write of a key always wins.
    pub event_time: Option<EventTime>,
    /// Whether a block names base rows by position too. That means the same as its keys, unless a key is repeated.
    pub has_positions: bool,
    /// The columns whose default is not NULL.
    pub defaulted: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LogBlock {
    pub file: FileKey,
    pub content: Range<u64>,
    pub kind: BlockKind,
    /// The only columns that its records set, if they are partial updates.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial: Option<Arc<[String]>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum BlockKind {
    /// The content is the records, each after its length. `schema` is where the file has their schema.
    Avro { schema: Range<u64>, records: u32 },
    /// The content is a whole Parquet file.
    Parquet,
    /// The content is an Avro list of keys, partitions and event times.
    Delete,
}

/// A write loses to an earlier one that has a greater value in `column`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct EventTime {
    pub column: FieldRef,
    /// Whether it is a timestamp that Hudi counts in milliseconds.
    pub is_in_millis: bool,
    pub reach: Reach,
}

/// Which writes are ordered by event time. Between the others, the later write wins.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Reach {
    /// `EVENT_TIME_ORDERING`: all, except deletes that carry no event time.
    Everything = 0,
    /// `DefaultHoodieRecordPayload` before Hudi 1.0: as `Logs`, and also an update against a base row.
    LogsAndUpdates = 1,
    /// `OverwriteWithLatestAvroPayload` before Hudi 1.0: any write against a row that is in the logs.
    Logs = 2,
}

impl LogBlock {
    /// Whether its records leave that column as other writes set it.
    pub fn omits(&self, column: &str) -> bool {
        self.partial.as_ref().is_some_and(|names| !names.iter().any(|name| name.eq_ignore_ascii_case(column)))
    }
}

impl FileSlice {
    /// Its part of [`Split::identity`](crate::Split::identity), so the recipe must not change.
    pub(crate) fn write_identity(&self, bytes: &mut Vec<u8>) {
        bytes.extend(b"hudi");
        for block in &self.blocks {
            bytes.extend(block.file.content_digest().to_be_bytes());
            bytes.extend(block.content.start.to_be_bytes());
        }
        if let Some(EventTime { column, is_in_millis, reach }) = &self.event_time {
            bytes.extend([*reach as u8, u8::from(*is_in_millis)]);
            bytes.extend(column.name().bytes());
        }
    }
}
