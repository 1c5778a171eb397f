//! An Avro data block, as one row group behind the decoded cache.

use std::ops::Range;

use apache_avro::Schema;
use apache_avro::types::Value;
use datafusion::arrow::datatypes::FieldRef;
use hydrofoil_cache::{DecodedKey, FileKey};
use hydrofoil_catalog::LogBlock;
use hydrofoil_conf::{Error, Result};

use super::{Parts, damaged};
use crate::scan::avro_values::{AvroColumns, read_value};
use crate::scan::packed::Packed;
use crate::scan::parquet_file::{BATCH_ROWS, Chunk, memory_bytes};

pub(super) struct AvroBlock {
    file: FileKey,
    schema: Range<u64>,
    content: Range<u64>,
    records: usize,
    is_partial: bool,
}

impl AvroBlock {
    pub fn new(block: &LogBlock, schema: Range<u64>, records: usize) -> Self {
        Self {
            file: block.file.clone(),
            schema,
            content: block.content.clone(),
            records,
            is_partial: block.partial.is_some(),
        }
    }

    /// All that are not cached come from one pass over the records.
    pub async fn columns(&self, fields: &[&FieldRef], parts: &Parts) -> Result<Vec<Chunk>> {
        let key = |field: &FieldRef| {
            let has_default = parts.slice.defaulted.contains(field.name());
            DecodedKey::new((&self.file, self.content.start, field.name(), field.data_type(), has_default))
        };
        let mut chunks: Vec<Option<Chunk>> = fields.iter().map(|field| parts.cache.get(key(field))).collect();
        let missing: Vec<usize> = (0..fields.len()).filter(|&index| chunks[index].is_none()).collect();
        if !missing.is_empty() {
            let decoded = self.decode(&missing.iter().map(|&index| fields[index]).collect::<Vec<_>>(), parts).await?;
            for (index, arrays) in missing.into_iter().zip(decoded) {
                let bytes = memory_bytes(&arrays);
                chunks[index] = Some(parts.cache.insert(key(fields[index]), arrays, bytes));
            }
        }
        Ok(chunks.into_iter().flatten().collect())
    }

    async fn decode(&self, fields: &[&FieldRef], parts: &Parts) -> Result<Vec<Vec<Packed>>> {
        let buffers = parts.files.read(&self.file, &[self.schema.clone(), self.content.clone()]).await?;
        let [schema, content] = &buffers[..] else { return Err(Error::internal("a read returned too few buffers")) };
        let schema = Schema::parse_str(&String::from_utf8_lossy(schema)).map_err(|cause| damaged(&self.file, cause))?;
        let blame = |error: Error| error.context(format_args!("file {}", self.file));
        if !self.is_partial {
            require_no_default(&schema, fields, &parts.slice.defaulted).map_err(blame)?;
        }
        let converter = AvroColumns::new(&schema).map_err(blame)?;

        let (mut columns, mut rest) = (vec![Vec::new(); fields.len()], &content[..]);
        for first in (0..self.records).step_by(BATCH_ROWS) {
            let records = (first..self.records.min(first + BATCH_ROWS)).map(|_| self.next_record(&schema, &mut rest));
            let records = records.collect::<Result<Vec<_>>>()?;
            for (arrays, field) in columns.iter_mut().zip(fields) {
                let array = converter.column(&records.iter().collect::<Vec<_>>(), field).map_err(blame)?;
                arrays.push(Packed::new(array));
            }
            tokio::task::coop::consume_budget().await;
        }
        if !rest.is_empty() {
            return Err(damaged(&self.file, "a block has more records than it counts"));
        }
        Ok(columns)
    }

    fn next_record(&self, schema: &Schema, rest: &mut &[u8]) -> Result<Value> {
        let framed = rest
            .split_first_chunk()
            .and_then(|(length, after)| after.split_at_checked(u32::from_be_bytes(*length) as usize));
        let (mut bytes, after) = framed.ok_or_else(|| damaged(&self.file, "a block ends inside a record"))?;
        *rest = after;
        let record = read_value(schema, &mut bytes).map_err(|cause| damaged(&self.file, cause))?;
        if bytes.is_empty() { Ok(record) } else { Err(damaged(&self.file, "a record does not fit its block's schema")) }
    }
}

/// Hudi gives a column that a block lacks its default, where an older base file gives NULL.
fn require_no_default(writer: &Schema, fields: &[&FieldRef], defaulted: &[String]) -> Result<()> {
    let is_written = |name: &String| matches!(writer, Schema::Record(record) if record.lookup.contains_key(name));
    match fields.iter().map(|field| field.name()).find(|name| defaulted.contains(name) && !is_written(name)) {
        Some(name) => Err(Error::unsupported(format!(
            "column `{name}` was added with a default, which is not supported for older Hudi logs; compact the table"
        ))),
        None => Ok(()),
    }
}
