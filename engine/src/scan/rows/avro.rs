//! Avro container files: a header, then blocks of records, with the same 16 bytes before and after each block.

use std::collections::HashMap;
use std::ops::Range;

use apache_avro::schema::Name;
use apache_avro::types::Value;
use apache_avro::{Schema, to_avro_datum};
use bytes::Bytes;
use hydrofoil_catalog::{AvroCodec, WriterClock};
use hydrofoil_conf::{Error, Result};

use super::columns::Columns;
use super::framing::{LONGEST_RECORD_BYTES, Source};
use crate::scan::avro_values::{AvroColumns, read_value};
use crate::scan::parquet_file::BATCH_ROWS;

const MAGIC: &[u8] = b"Obj\x01";
const MARKER_BYTES: usize = 16;
/// Uncompressed.
const LARGEST_GROUP_BYTES: usize = 1 << 30;

pub(super) struct AvroHeader {
    /// From the marker before the first block to the last marker, which it leaves out.
    pub body: Range<u64>,
    marker: Bytes,
    schema: Schema,
    codec: AvroCodec,
    clock: WriterClock,
    length: usize,
}

impl AvroHeader {
    pub async fn read(source: Source<'_>) -> Result<Self> {
        let size = source.file.size;
        let blame = |error: Error| error.context(format_args!("file {}", source.file));
        let parse = |bytes: Bytes, _| match bytes.strip_prefix(MAGIC) {
            Some(mut rest) => {
                let metadata = metadata(&mut rest)?;
                let start = (bytes.len() - rest.len()) as u64;
                Some(Self::new(&metadata, start..size - MARKER_BYTES as u64, rest.get(..MARKER_BYTES)?))
            }
            None => Some(Err(damaged("it does not start as an Avro file does"))),
        };
        if size < (MAGIC.len() + MARKER_BYTES) as u64 {
            return Err(blame(damaged("it is too short")));
        }
        let header = source.search(|length| 0..size.min(length), parse).await?;
        let header = header.unwrap_or_else(|| Err(damaged("its header is cut short"))).map_err(blame)?;
        if source.read(header.body.end..size).await? != header.marker {
            return Err(blame(damaged("its last block is cut short")));
        }
        Ok(header)
    }

    fn new(metadata: &HashMap<&[u8], &[u8]>, body: Range<u64>, marker: &[u8]) -> Result<Self> {
        let get = |key: &str| str::from_utf8(metadata.get(key.as_bytes())?).ok();
        let codec = get("avro.codec").unwrap_or("null");
        let codec = AvroCodec::named(codec).ok_or_else(|| {
            Error::unsupported(format!(
                "the Avro codec {codec} is not supported; use deflate, snappy, zstandard or bzip2"
            ))
        })?;
        let schema = Schema::parse_str(get("avro.schema").unwrap_or_default()).map_err(damaged)?;
        if is_recursive(&schema, &[]) {
            return Err(Error::unsupported("recursive Avro types are not supported; rewrite the file without them"));
        }
        let (marker, length) = (Bytes::copy_from_slice(marker), body.start as usize);
        Ok(Self { body, marker, schema, codec, clock: WriterClock::of_avro(&get), length })
    }

    pub fn memory_bytes(&self) -> usize {
        const PARSED_BYTES_PER_BYTE: usize = 10;
        PARSED_BYTES_PER_BYTE * self.length
    }

    pub fn next_block(&self, bytes: &[u8], from: usize) -> Option<usize> {
        Some(from + memchr::memmem::find(bytes.get(from..)?, &self.marker)?)
    }

    /// `blocks` each start with the marker. `declared` is the table's own schema.
    pub fn decode(&self, mut blocks: &[u8], declared: Option<&str>, columns: &mut Columns) -> Result<()> {
        let declared = declared.map(Schema::parse_str).transpose();
        let declared =
            declared.map_err(|cause| Error::invalid(format!("the table's Avro schema is not valid: {cause}")))?;
        let decoder = AvroColumns::new(&self.schema)?.read_with(declared.as_ref(), self.clock.clone())?;
        let mut flush = |records: &mut Vec<Value>| {
            let borrowed: Vec<&Value> = records.iter().collect();
            let arrays = columns.wanted.iter().map(|(_, field)| decoder.column(&borrowed, field));
            columns.add(arrays.collect::<Result<_>>()?, records.len())?;
            records.clear();
            Ok::<_, Error>(())
        };
        let block_schema = Schema::array(self.schema.clone());
        let (mut records, mut bytes_left) = (Vec::new(), LARGEST_GROUP_BYTES);
        while !blocks.is_empty() {
            let (count, data) = self.block(&mut blocks, bytes_left.min(LONGEST_RECORD_BYTES))?;
            bytes_left -= data.len();
            for record in read_records(&block_schema, count, &data)? {
                records.push(record);
                if records.len() == BATCH_ROWS {
                    flush(&mut records)?;
                }
            }
        }
        if records.is_empty() { Ok(()) } else { flush(&mut records) }
    }

    /// The number of records, and their bytes.
    fn block(&self, blocks: &mut &[u8], limit_bytes: usize) -> Result<(usize, Vec<u8>)> {
        let mut framed = || {
            *blocks = blocks.strip_prefix(&self.marker[..])?;
            Some((usize::try_from(long(blocks)?).ok()?, sized(blocks)?))
        };
        let (count, stored) = framed().ok_or_else(|| damaged("a block has a wrong length"))?;
        let data = self.codec.inflate(stored, limit_bytes).map_err(damaged)?.ok_or_else(|| {
            Error::unsupported(format!(
                "uncompressed, a block is over {} MiB, or 4 MiB of blocks are over {} MiB, which is not supported; \
                 rewrite it with smaller blocks or without compression",
                LONGEST_RECORD_BYTES >> 20,
                LARGEST_GROUP_BYTES >> 20
            ))
        })?;
        if count > data.len() {
            return Err(damaged("a block counts more records than it holds"));
        }
        Ok((count, data))
    }
}

/// The library resolves a schema's names on each call, so a block is read as one array.
fn read_records(block_schema: &Schema, count: usize, data: &[u8]) -> Result<Vec<Value>> {
    let start = to_avro_datum(&Schema::Long, count as i64).map_err(Error::internal)?;
    let end: &[u8] = if count == 0 { &[] } else { &[0] };
    let array = [&start, data, end].concat();
    let mut rest = &array[..];
    match read_value(block_schema, &mut rest).map_err(damaged)? {
        Value::Array(records) if rest.is_empty() && records.len() == count => Ok(records),
        _ => Err(damaged("a block does not hold the records that it counts")),
    }
}

/// The library would follow such a type as deep as the data goes. `open` are the records that `schema` is inside.
fn is_recursive(schema: &Schema, open: &[&Name]) -> bool {
    match schema {
        Schema::Ref { name } => open.contains(&name),
        Schema::Array(array) => is_recursive(&array.items, open),
        Schema::Map(map) => is_recursive(&map.types, open),
        Schema::Union(union) => union.variants().iter().any(|branch| is_recursive(branch, open)),
        Schema::Record(record) => {
            let open = [open, &[&record.name]].concat();
            record.fields.iter().any(|field| is_recursive(&field.schema, &open))
        }
        _ => false,
    }
}

fn metadata<'a>(bytes: &mut &'a [u8]) -> Option<HashMap<&'a [u8], &'a [u8]>> {
    let mut entries = HashMap::new();
    loop {
        let count = long(bytes)?;
        match count {
            0 => return Some(entries),
            // A negative count is followed by the entries' length.
            ..0 => _ = long(bytes)?,
            _ => {}
        }
        for _ in 0..count.unsigned_abs() {
            entries.insert(sized(bytes)?, sized(bytes)?);
        }
    }
}

fn long(bytes: &mut &[u8]) -> Option<i64> {
    if let Value::Long(number) = read_value(&Schema::Long, bytes).ok()? { Some(number) } else { None }
}

fn sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(long(bytes)?).ok()?;
    bytes.split_off(..length)
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::external(format!("it is damaged or is not Avro: {cause}; restore it, or remove it from the table"))
}
