//! The tail of an ORC file: its types, stripes and codec. Planning takes columns from it, and the scan the rest.

mod codec;
mod lzo;
mod schema;

use std::ops::Range;

use arrow::datatypes::Fields;
use bytes::Bytes;
use hydrofoil_cache::FileKey;
use hydrofoil_conf::{Error, Result};
use orc_rust::proto::{self, CalendarKind, PostScript};
use prost::Message;
use serde::{Deserialize, Serialize};

pub use self::codec::OrcCodec;
pub use self::schema::OrcColumn;
use crate::{FileAccess, RowColumn, field_id, unreadable};

pub(crate) const ORC_MAGIC: &[u8] = b"ORC";
const LARGEST_TAIL_BYTES: u64 = 256 << 20;
const ACID_COLUMNS: [&str; 6] = ["operation", "originaltransaction", "bucket", "rowid", "currenttransaction", "row"];

/// What a metastore says of a table's ORC files.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct HiveOrc {
    /// The table's columns, less its partition keys.
    pub declared: Vec<RowColumn>,
    /// Whether columns bind by position even in files that name them.
    pub is_positional: bool,
    digest: u128,
}

pub struct OrcTail {
    /// With the size that it really has.
    pub file: FileKey,
    pub codec: OrcCodec,
    pub columns: Vec<OrcColumn>,
    pub fields: Fields,
    pub stripes: Vec<OrcStripe>,
    /// A `proto::Metadata`, still compressed, since most openings need no statistics.
    pub statistics: Bytes,
    /// For the Java library, the number of the last bug that it had fixed. `None` for other writers.
    pub java_version: Option<u32>,
    /// Days before 15 October 1582 are counted in the Julian calendar.
    pub is_julian: bool,
}

pub struct OrcStripe {
    /// Of its indexes and data.
    pub streams: Range<u64>,
    pub footer: Range<u64>,
    pub rows: u32,
}

/// `proto::Footer` without its statistics, whose text need not be UTF-8.
#[derive(Message)]
struct Footer {
    #[prost(message, repeated, tag = "3")]
    stripes: Vec<proto::StripeInformation>,
    #[prost(message, repeated, tag = "4")]
    types: Vec<proto::Type>,
    #[prost(uint64, optional, tag = "6")]
    rows: Option<u64>,
    #[prost(uint32, tag = "9")]
    writer: u32,
    #[prost(message, optional, tag = "10")]
    encryption: Option<proto::Encryption>,
    #[prost(enumeration = "CalendarKind", tag = "11")]
    calendar: i32,
}

impl HiveOrc {
    pub(crate) fn new(declared: Vec<RowColumn>, is_positional: bool) -> Result<Self> {
        let described = serde_json::to_vec(&(&declared, is_positional)).map_err(Error::internal)?;
        Ok(Self { declared, is_positional, digest: xxhash_rust::xxh3::xxh3_128(&described) })
    }

    /// Of everything here. Views store it, as part of a split's identity.
    pub fn digest(&self) -> u128 {
        self.digest
    }
}

impl OrcTail {
    pub async fn read(files: &dyn FileAccess, file: FileKey) -> Result<Self> {
        const FIRST_GUESS_BYTES: u64 = 64 << 10;
        let blame = |error: Error| error.context(format_args!("file {file}"));
        let last = async |bytes: u64| {
            let mut buffers = files.read(&file, std::slice::from_ref(&(file.size - bytes..file.size))).await?;
            buffers.pop().ok_or_else(|| Error::internal("a read returned no buffer"))
        };
        let mut bytes = last(FIRST_GUESS_BYTES.min(file.size)).await?;
        let (script, script_bytes) = post_script(&bytes).map_err(blame)?;
        let length = script.footer_length().saturating_add(script.metadata_length()).saturating_add(script_bytes);
        if length > file.size.min(LARGEST_TAIL_BYTES) {
            return Err(blame(damaged_orc(format_args!("its footer claims {length} bytes"))));
        }
        if length > bytes.len() as u64 {
            bytes = last(length).await?;
        }
        let (statistics, rest) = bytes[bytes.len() - length as usize..].split_at(script.metadata_length() as usize);
        Self::new(&file, &script, statistics, &rest[..script.footer_length() as usize]).map_err(blame)
    }

    pub fn row_count(&self) -> u64 {
        self.stripes.iter().map(|stripe| u64::from(stripe.rows)).sum()
    }

    fn new(file: &FileKey, script: &PostScript, statistics: &[u8], footer: &[u8]) -> Result<Self> {
        const JAVA_WRITER: u32 = 0;
        if let [major @ (1..), minor, ..] = script.version[..] {
            return Err(unreadable(format_args!("ORC files of version {major}.{minor}")));
        }
        let codec = OrcCodec::new(script)?;
        let footer: Footer = codec.message(footer)?;
        if footer.encryption.as_ref().is_some_and(|encryption| !encryption.variants.is_empty()) {
            return Err(unreadable("ORC files with encrypted columns"));
        }
        let columns = schema::columns(&footer.types)?;
        let fields: Fields = columns.iter().map(|column| column.field.clone()).collect();
        if fields.iter().map(|field| field.name().to_lowercase()).eq(ACID_COLUMNS) {
            return Err(unreadable("transactional (ACID) Hive tables"));
        }
        let stripes = footer.stripes.iter().map(|stripe| OrcStripe::new(stripe, file.size)).collect::<Option<_>>();
        // Iceberg stores Gregorian days, and leaves the library to call them Julian.
        let is_icebergs = fields.iter().any(|field| field_id(field).is_some());
        let tail = Self {
            file: file.clone(),
            codec,
            columns,
            fields,
            stripes: stripes.ok_or_else(|| damaged_orc("its footer points outside the file"))?,
            statistics: Bytes::copy_from_slice(statistics),
            java_version: (footer.writer == JAVA_WRITER).then(|| script.writer_version()),
            is_julian: match footer.calendar() {
                CalendarKind::UnknownCalendar => footer.writer == JAVA_WRITER && !is_icebergs,
                CalendarKind::JulianGregorian => !is_icebergs,
                CalendarKind::ProlepticGregorian => false,
            },
        };
        if footer.rows.is_some_and(|rows| rows != tail.row_count()) {
            return Err(damaged_orc("its stripes do not have the rows that its footer counts"));
        }
        Ok(tail)
    }
}

impl OrcStripe {
    fn new(stripe: &proto::StripeInformation, file_bytes: u64) -> Option<Self> {
        let middle = stripe.offset().checked_add(stripe.index_length())?.checked_add(stripe.data_length())?;
        let end = middle.checked_add(stripe.footer_length()).filter(|end| *end <= file_bytes)?;
        let rows = stripe.number_of_rows().try_into().ok()?;
        Some(Self { streams: stripe.offset()..middle, footer: middle..end, rows })
    }
}

/// With its length, which counts the file's last byte.
fn post_script(tail: &[u8]) -> Result<(PostScript, u64)> {
    let parse = || {
        let (length, before) = tail.split_last()?;
        let script = PostScript::decode(&before[before.len().checked_sub((*length).into())?..]).ok()?;
        // Hive 0.11 wrote no magic here.
        let is_orc = script.magic.as_ref().is_none_or(|magic| magic.as_bytes() == ORC_MAGIC);
        (is_orc && script.footer_length() > 0).then_some((script, u64::from(*length) + 1))
    };
    parse().ok_or_else(|| damaged_orc("it does not end as an ORC file does"))
}

/// The caller names the file.
pub fn damaged_orc(cause: impl std::fmt::Display) -> Error {
    Error::external(format!("it is damaged or is not ORC: {cause}; restore it, or remove it from the table"))
}
