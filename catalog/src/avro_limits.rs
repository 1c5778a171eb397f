//! Bounds on what Avro data may grow to. The library builds whatever a count or a codec asks for.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::io::{self, Read};

use apache_avro::Schema;
use apache_avro::schema::ResolvedSchema;
use apache_avro::types::Value;

const DEEPEST_NESTING: usize = 256;
/// Of a metadata file, uncompressed.
const LARGEST_BLOCK_BYTES: usize = 128 << 20;
const LARGEST_FILE_BYTES: usize = 2 << 30;

#[derive(Clone, Copy)]
pub enum AvroCodec {
    Null,
    Deflate,
    Snappy,
    Zstandard,
    Bzip2,
}

impl AvroCodec {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "null" => Self::Null,
            "deflate" => Self::Deflate,
            "snappy" => Self::Snappy,
            "zstandard" => Self::Zstandard,
            "bzip2" => Self::Bzip2,
            _ => return None,
        })
    }

    /// `None` if the block is longer than `limit_bytes`.
    pub fn inflate(self, stored: &[u8], limit_bytes: usize) -> io::Result<Option<Vec<u8>>> {
        let reader: Box<dyn Read> = match self {
            Self::Null => Box::new(stored),
            Self::Deflate => Box::new(flate2::bufread::DeflateDecoder::new(stored)),
            Self::Zstandard => Box::new(zstd::Decoder::with_buffer(stored)?),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(stored)),
            Self::Snappy => {
                let (stored, checksum) = stored.split_last_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
                if snap::raw::decompress_len(stored)? > limit_bytes {
                    return Ok(None);
                }
                let block = snap::raw::Decoder::new().decompress_vec(stored)?;
                let is_intact = crc32fast::hash(&block) == u32::from_be_bytes(*checksum);
                return if is_intact { Ok(Some(block)) } else { Err(io::Error::other("a block's checksum differs")) };
            }
        };
        let mut block = Vec::new();
        reader.take(limit_bytes as u64 + 1).read_to_end(&mut block)?;
        Ok((block.len() <= limit_bytes).then_some(block))
    }
}

/// Takes one value off the front of `bytes`.
pub fn read_avro_value(schema: &Schema, bytes: &mut &[u8]) -> Result<Value, String> {
    check_value(schema, bytes)?;
    apache_avro::from_avro_datum(schema, bytes, None).map_err(|cause| cause.to_string())
}

/// A metadata file, to be checked before a reader without limits is given it.
pub(crate) struct AvroFile<'a> {
    pub schema: Schema,
    header: HashMap<String, Value>,
    codec: AvroCodec,
    blocks: &'a [u8],
}

impl<'a> AvroFile<'a> {
    pub fn check(file: &'a [u8]) -> Result<(), String> {
        Self::check_header(file)?.for_each_record(&[], |_, _| ())
    }

    pub fn check_header(file: &'a [u8]) -> Result<Self, String> {
        let mut rest = file.strip_prefix(b"Obj\x01").ok_or("it does not start as an Avro file does")?;
        let Value::Map(header) = read_avro_value(&Schema::map(Schema::Bytes), &mut rest)? else {
            return Err("it has no header".into());
        };
        let text = |key| header_text(&header, key);
        let codec = text("avro.codec").unwrap_or("null");
        let codec = AvroCodec::named(codec).ok_or_else(|| format!("the Avro codec {codec} is not supported"))?;
        let schema = Schema::parse_str(text("avro.schema").unwrap_or_default()).map_err(|cause| cause.to_string())?;
        Ok(Self { schema, header, codec, blocks: rest })
    }

    pub fn header(&self, key: &str) -> Option<&str> {
        header_text(&self.header, key)
    }

    /// `visit` gets the bytes of each record, and those of its field at `path`.
    pub fn for_each_record(&self, path: &[&str], mut visit: impl FnMut(&[u8], &[u8])) -> Result<(), String> {
        const MARKER_BYTES: usize = 16;
        let (Self { schema, codec, blocks, .. }, named) = (self, OnceCell::new());
        let (mut blocks, mut bytes_left) = (Walk::new(schema, &named, blocks), LARGEST_FILE_BYTES);
        let marker = blocks.bytes.split_off(..MARKER_BYTES).ok_or(CUT_SHORT)?;
        while !blocks.bytes.is_empty() {
            let (count, length) = (blocks.long()?, blocks.long()?);
            let stored = blocks.bytes.split_off(..length as usize).ok_or(CUT_SHORT)?;
            if blocks.bytes.split_off(..MARKER_BYTES).ok_or(CUT_SHORT)? != marker {
                return Err("a block does not end with the file's marker".into());
            }
            let block =
                codec.inflate(stored, bytes_left.min(LARGEST_BLOCK_BYTES)).map_err(|cause| cause.to_string())?;
            let block = block.ok_or_else(|| {
                let (block, file) = (LARGEST_BLOCK_BYTES >> 20, LARGEST_FILE_BYTES >> 20);
                format!("uncompressed, a block is over {block} MiB, or the file is over {file} MiB")
            })?;
            bytes_left -= block.len();
            let mut records = Walk::new(schema, &named, &block);
            for _ in 0..count as u64 {
                let start = records.bytes;
                let field = records.field(schema, path)?;
                visit(&start[..start.len() - records.bytes.len()], field);
            }
        }
        Ok(())
    }
}

fn header_text<'a>(header: &'a HashMap<String, Value>, key: &str) -> Option<&'a str> {
    if let Value::Bytes(bytes) = header.get(key)? { str::from_utf8(bytes).ok() } else { None }
}

/// Passes over the value that `bytes` start with, without building it.
fn check_value(schema: &Schema, bytes: &[u8]) -> Result<(), &'static str> {
    Walk::new(schema, &OnceCell::new(), bytes).value(schema, 0)
}

struct Walk<'a, 's> {
    root: &'s Schema,
    named: &'a OnceCell<Option<ResolvedSchema<'s>>>,
    bytes: &'a [u8],
    values_left: usize,
}

const CUT_SHORT: &str = "the data ends inside a value";

impl<'a, 's> Walk<'a, 's> {
    /// NULLs take no bytes, so the number of values needs a limit of its own.
    fn new(root: &'s Schema, named: &'a OnceCell<Option<ResolvedSchema<'s>>>, bytes: &'a [u8]) -> Self {
        Self { root, named, bytes, values_left: (1024 + 8 * bytes.len()).min((16 << 20) + bytes.len() / 4) }
    }

    /// Passes over a value. Returns the bytes of its field at `path`, or of the part beyond which `path` does not lead.
    fn field(&mut self, schema: &Schema, path: &[&str]) -> Result<&'a [u8], &'static str> {
        let (start, mut found) = (self.bytes, None);
        match (schema, path) {
            (Schema::Record(record), [name, rest @ ..]) if record.fields.iter().any(|field| field.name == *name) => {
                for field in &record.fields {
                    match found {
                        None if field.name == *name => found = Some(self.field(&field.schema, rest)?),
                        _ => self.value(&field.schema, 0)?,
                    }
                }
            }
            _ => self.value(schema, 0)?,
        }
        Ok(found.unwrap_or(&start[..start.len() - self.bytes.len()]))
    }

    fn value(&mut self, schema: &Schema, depth: usize) -> Result<(), &'static str> {
        self.values_left = self.values_left.checked_sub(1).ok_or("it counts too many values for its size")?;
        if depth > DEEPEST_NESTING {
            return Err("a value is nested too deeply");
        }
        match schema {
            Schema::Null => Ok(()),
            Schema::Boolean => self.skip(1),
            Schema::Float => self.skip(4),
            Schema::Double => self.skip(8),
            Schema::Duration => self.skip(12),
            Schema::Fixed(fixed) => self.skip(fixed.size as u64),
            Schema::Bytes | Schema::String | Schema::Uuid | Schema::BigDecimal => self.sized(),
            Schema::Decimal(decimal) => self.value(&decimal.inner, depth + 1),
            Schema::Record(record) => record.fields.iter().try_for_each(|field| self.value(&field.schema, depth + 1)),
            Schema::Array(array) => self.items(|walk| walk.value(&array.items, depth + 1)),
            Schema::Map(map) => self.items(|walk| walk.sized().and_then(|()| walk.value(&map.types, depth + 1))),
            Schema::Union(union) => {
                let branch = usize::try_from(self.long()?).ok().and_then(|number| union.variants().get(number));
                self.value(branch.ok_or("a value is of no type in its union")?, depth + 1)
            }
            Schema::Ref { name } => {
                let named = self.named.get_or_init(|| ResolvedSchema::try_from(self.root).ok());
                let defined = named.as_ref().and_then(|named| named.get_names().get(name));
                self.value(defined.ok_or("a type is not defined")?, depth + 1)
            }
            _ => self.long().map(drop),
        }
    }

    fn items(&mut self, item: impl Fn(&mut Self) -> Result<(), &'static str>) -> Result<(), &'static str> {
        loop {
            let count = self.long()?;
            match count {
                0 => return Ok(()),
                // A negative count is followed by the items' length.
                ..0 => _ = self.long()?,
                _ => {}
            }
            (0..count.unsigned_abs()).try_for_each(|_| item(self))?;
        }
    }

    fn long(&mut self) -> Result<i64, &'static str> {
        let last = self.bytes.iter().take(10).position(|byte| *byte < 0x80).ok_or(CUT_SHORT)?;
        let groups = self.bytes.split_off(..=last).ok_or(CUT_SHORT)?;
        let zigzag = groups.iter().rfold(0, |number, byte| number << 7 | u64::from(byte & 0x7F));
        Ok((zigzag >> 1) as i64 ^ -(zigzag as i64 & 1))
    }

    fn sized(&mut self) -> Result<(), &'static str> {
        self.long().and_then(|length| self.skip(length as u64))
    }

    fn skip(&mut self, length: u64) -> Result<(), &'static str> {
        self.bytes.split_off(..length as usize).map(drop).ok_or(CUT_SHORT)
    }
}

#[cfg(test)]
mod tests {
    use apache_avro::{Codec, to_avro_datum};

    use super::*;

    #[test]
    fn values_that_take_no_bytes_are_counted() {
        let empty_record = r#"{"type": "record", "name": "r", "fields": [{"name": "a", "type": "null"}]}"#;
        for items in [r#""null""#, empty_record, r#"{"type": "fixed", "name": "f", "size": 0}"#] {
            let schema = Schema::parse_str(&format!(r#"{{"type": "array", "items": {items}}}"#)).unwrap();
            let array = |count: i64| [to_avro_datum(&Schema::Long, count).unwrap(), vec![0]].concat();
            assert_eq!(check_value(&schema, &array(100)), Ok(()));
            assert!(check_value(&schema, &array(400_000_000)).unwrap_err().contains("too many values"));
        }
    }

    #[test]
    fn a_block_is_inflated_only_up_to_the_limit() {
        for name in ["null", "deflate", "snappy", "zstandard"] {
            let mut stored = vec![7; 1000];
            name.parse::<Codec>().unwrap().compress(&mut stored).unwrap();
            let inflate = |stored, limit| AvroCodec::named(name).unwrap().inflate(stored, limit);
            assert_eq!(inflate(&stored, 1000).unwrap(), Some(vec![7; 1000]), "{name}");
            assert_eq!(inflate(&stored, 999).unwrap(), None, "{name}");
        }
    }
}
