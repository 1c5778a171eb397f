//! The headers of a log file's blocks, and from them the blocks that count. The contents are left to the scan.
//!
//! A block is `#HUDI#`, the length of the rest, a format version, a type, a header, the content after its length, a
//! footer, and the length of all that. Numbers are big-endian.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_conf::{Error, Result};

use super::config::unmergeable;
use super::timeline::Timeline;
use crate::format::damaged;
use crate::store::Location;
use crate::{BlockKind, FileAccess, LogBlock};

const MAGIC: &[u8] = b"#HUDI#";
const READ_AHEAD_BYTES: u64 = 64 << 10;

const COMMAND_BLOCK: u64 = 0;
const DELETE_BLOCK: u64 = 1;
const AVRO_BLOCK: u64 = 3;
const HFILE_BLOCK: u64 = 4;
const PARQUET_BLOCK: u64 = 5;

const INSTANT: u64 = 0;
const TARGET_INSTANT: u64 = 1;
const SCHEMA: u64 = 2;
const COMMAND: u64 = 3;
const COMPACTED_INSTANTS: u64 = 4;
const RECORD_POSITIONS: u64 = 5;
const IS_PARTIAL: u64 = 7;

const ROLLBACK_COMMAND: &str = "0";
/// Earlier delete blocks are Java objects, serialised by Kryo.
const AVRO_DELETES_VERSION: u64 = 3;

pub struct Log {
    file: FileKey,
    blocks: Vec<Block>,
    /// Whether some bytes belong to no whole block, as a writer leaves them that died or is still at work.
    is_torn: bool,
}

struct Block {
    instant: String,
    bytes: Range<u64>,
    has_positions: bool,
    partial: Option<Arc<[String]>>,
    meaning: Meaning,
}

enum Meaning {
    Records(BlockKind, Range<u64>),
    /// Cancels the blocks of this instant that came before.
    Rollback(String),
    /// Repeats what the blocks of these instants say.
    Compacted(Vec<String>),
    /// A feature that is refused if the block counts.
    Unreadable(String),
}

impl Log {
    pub async fn read(files: &dyn FileAccess, listed: &FileKey) -> Result<Self> {
        let file = pinned(listed, listed.size, "");
        let mut cursor = Cursor { files, file: &file, position: 0, end: 0, buffer: Bytes::new(), buffer_start: 0 };
        let (mut blocks, mut is_torn, mut start) = (Vec::new(), false, 0);
        while start < file.size {
            start = match cursor.whole_block_end(start).await? {
                Some(end) => {
                    blocks.push(cursor.block(start..end).await?);
                    end
                }
                None => {
                    is_torn = true;
                    cursor.next_magic(start + 1).await?
                }
            };
        }
        Ok(Self { file: listed.clone(), blocks, is_torn })
    }

    /// Hudi skips a torn block. That is right for a write that failed, but not for one that was committed.
    pub fn require_write(&self, instant: &str, bytes: u64) -> Result<()> {
        let blocks = self.blocks.iter().filter(|block| block.instant == instant);
        let found: u64 = blocks.map(|block| block.bytes.end - block.bytes.start).sum();
        if found < bytes && (self.is_torn || found == 0) {
            return Err(damaged(&self.file, "a Hudi log", format_args!("it lacks blocks that commit {instant} wrote")));
        }
        Ok(())
    }
}

/// The blocks to merge from a slice's logs, in order, and whether any of them has positions.
pub fn committed_blocks(logs: &[&Log], timeline: &Timeline) -> Result<(Vec<LogBlock>, bool)> {
    let mut live: Vec<(&FileKey, &Block)> = Vec::new();
    for log in logs {
        for block in &log.blocks {
            match &block.meaning {
                Meaning::Rollback(target) => live.retain(|(_, earlier)| earlier.instant != *target),
                _ if timeline.is_committed(&block.instant) => live.push((&log.file, block)),
                _ => {}
            }
        }
    }
    let mut blocks = Vec::new();
    for (file, block) in &live {
        let is_live = |instant: &String| live.iter().any(|(_, other)| other.instant == *instant);
        match &block.meaning {
            Meaning::Records(kind, content) => {
                let file = pinned(file, block.bytes.end, &block.instant);
                blocks.push(LogBlock {
                    file,
                    content: content.clone(),
                    kind: kind.clone(),
                    partial: block.partial.clone(),
                });
            }
            Meaning::Compacted(originals) if originals.iter().all(is_live) => {}
            Meaning::Compacted(_) | Meaning::Rollback(_) => {
                return Err(unmergeable("compacted blocks whose originals are gone").context(file));
            }
            Meaning::Unreadable(feature) => return Err(unmergeable(feature).context(file)),
        }
    }
    Ok((blocks, live.iter().any(|(_, block)| block.has_positions)))
}

fn field_names(schema: &str) -> Option<Arc<[String]>> {
    let schema: serde_json::Value = serde_json::from_str(schema).ok()?;
    schema["fields"].as_array()?.iter().map(|field| Some(field["name"].as_str()?.to_owned())).collect()
}

/// A local log can grow while it is read. An object cannot, so it keeps the key that it was listed with.
fn pinned(listed: &FileKey, length: u64, instant: &str) -> FileKey {
    if Location::of(listed).is_local() {
        FileKey { size: length, tag: FileTag::Prefix(instant.into()), ..listed.clone() }
    } else {
        listed.clone()
    }
}

struct Cursor<'a> {
    files: &'a dyn FileAccess,
    file: &'a FileKey,
    position: u64,
    /// Nothing is read past here.
    end: u64,
    buffer: Bytes,
    buffer_start: u64,
}

impl Cursor<'_> {
    /// `None` unless a block starts here and its two lengths agree.
    async fn whole_block_end(&mut self, start: u64) -> Result<Option<u64>> {
        const LEAST_LENGTH: u64 = 32;
        let magic_length = MAGIC.len() as u64;
        (self.position, self.end) = (start, self.file.size);
        if self.end - start < magic_length + 8 || self.bytes(magic_length).await? != MAGIC {
            return Ok(None);
        }
        let length = self.number(8).await?;
        if !(LEAST_LENGTH..=self.end - self.position).contains(&length) {
            return Ok(None);
        }
        self.position += length - 8;
        Ok((self.number(8).await? == length + magic_length).then_some(self.position))
    }

    /// The file's size if there is none.
    async fn next_magic(&mut self, mut from: u64) -> Result<u64> {
        while self.file.size - from >= MAGIC.len() as u64 {
            (self.position, self.end) = (from, self.file.size);
            let window = self.bytes(READ_AHEAD_BYTES.min(self.end - from)).await?;
            match window.windows(MAGIC.len()).position(|bytes| bytes == MAGIC) {
                Some(offset) => return Ok(from + offset as u64),
                None => from += (window.len() + 1 - MAGIC.len()) as u64,
            }
        }
        Ok(self.file.size)
    }

    async fn block(&mut self, bytes: Range<u64>) -> Result<Block> {
        (self.position, self.end) = (bytes.start + MAGIC.len() as u64 + 8, bytes.end);
        let format = self.number(4).await?;
        if format != 1 {
            return Err(unmergeable(format_args!("the log format version {format}")).context(self.file));
        }
        let block_type = self.number(4).await?;
        let mut header = Vec::new();
        for _ in 0..self.number(4).await? {
            let (key, length, start) = (self.number(4).await?, self.number(4).await?, self.position);
            header.push((key, String::from_utf8_lossy(&self.bytes(length).await?).into_owned(), start..self.position));
        }
        let entry = |wanted| header.iter().find(|(key, ..)| *key == wanted);
        let text = |wanted| entry(wanted).map(|(_, text, _)| text.as_str());
        let length = self.number(8).await?;
        self.end = self.end_of(length)?;

        let is_partial = text(IS_PARTIAL).is_some_and(|flag| flag.eq_ignore_ascii_case("true"));
        let partial = text(SCHEMA).filter(|_| is_partial).and_then(field_names);
        let unreadable = |feature: &str| Meaning::Unreadable(feature.to_owned());
        let meaning = match (block_type, text(COMPACTED_INSTANTS)) {
            (COMMAND_BLOCK, _) => match (text(COMMAND), text(TARGET_INSTANT)) {
                (Some(ROLLBACK_COMMAND), Some(target)) => Meaning::Rollback(target.to_owned()),
                _ => unreadable("commands other than rollback"),
            },
            (_, Some(instants)) => Meaning::Compacted(instants.split(',').map(str::to_owned).collect()),
            (AVRO_BLOCK | PARQUET_BLOCK, _) if is_partial && partial.is_none() => {
                unreadable("partial updates that do not name their columns")
            }
            _ if text(SCHEMA).is_some_and(|schema| schema.contains("\"_hoodie_operation\"")) => {
                unreadable("a changelog (_hoodie_operation)")
            }
            (AVRO_BLOCK, _) => self.avro_records(entry(SCHEMA).map(|(.., place)| place.clone())).await?,
            (PARQUET_BLOCK, _) => Meaning::Records(BlockKind::Parquet, self.position..self.end),
            (DELETE_BLOCK, _) => self.deletes().await?,
            (HFILE_BLOCK, _) => unreadable("HFile blocks"),
            (other, _) => Meaning::Unreadable(format!("blocks of type {other}")),
        };
        let instant = text(INSTANT).ok_or_else(|| self.failure("a block has no instant"))?.to_owned();
        Ok(Block { instant, bytes, has_positions: entry(RECORD_POSITIONS).is_some(), partial, meaning })
    }

    async fn avro_records(&mut self, schema: Option<Range<u64>>) -> Result<Meaning> {
        let schema = schema.ok_or_else(|| self.failure("a block has no schema"))?;
        let (version, records) = (self.number(4).await?, self.number(4).await?);
        if !(1..=3).contains(&version) {
            return Ok(Meaning::Unreadable(format!("Avro blocks of version {version}")));
        }
        // Each record has at least its length.
        self.end_of(records * 4)?;
        Ok(Meaning::Records(BlockKind::Avro { schema, records: records as u32 }, self.position..self.end))
    }

    async fn deletes(&mut self) -> Result<Meaning> {
        let (version, length) = (self.number(4).await?, self.number(4).await?);
        Ok(match version {
            AVRO_DELETES_VERSION => Meaning::Records(BlockKind::Delete, self.position..self.end_of(length)?),
            ..AVRO_DELETES_VERSION => Meaning::Unreadable("the Kryo delete blocks of Hudi before 0.14".to_owned()),
            _ => Meaning::Unreadable(format!("delete blocks of version {version}")),
        })
    }

    async fn number(&mut self, width: u64) -> Result<u64> {
        Ok(self.bytes(width).await?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    async fn bytes(&mut self, length: u64) -> Result<Bytes> {
        let (start, end) = (self.position, self.end_of(length)?);
        if start < self.buffer_start || end > self.buffer_start + self.buffer.len() as u64 {
            let range = start..end.max(start + READ_AHEAD_BYTES).min(self.file.size);
            self.buffer = self.files.read(self.file, &[range]).await?.concat().into();
            self.buffer_start = start;
        }
        self.position = end;
        Ok(self.buffer.slice((start - self.buffer_start) as usize..(end - self.buffer_start) as usize))
    }

    fn end_of(&self, length: u64) -> Result<u64> {
        let end = self.position.checked_add(length).filter(|end| *end <= self.end);
        end.ok_or_else(|| self.failure("a block is shorter than its parts"))
    }

    fn failure(&self, cause: &str) -> Error {
        damaged(self.file, "a Hudi log", cause)
    }
}
