//! One ORC file behind the decoded cache. Its stripes are row groups.
//!
//! `orc-rust` gives the format's messages, but not its decoders: those read a byte at a time, panic on damaged input,
//! and fail on a timestamp that has nanoseconds.

mod bounds;
mod column;
mod runs;
mod stripe;
#[cfg(test)]
mod tests;
mod text;
mod time;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::{Field, FieldRef};
use hydrofoil_cache::{DecodedCache, DecodedKey};
use hydrofoil_catalog::{
    ColumnBinding, ColumnBounds, FileAccess, FileFormat, HiveOrc, OrcTail, Split, TextLimit, damaged_orc,
};
use hydrofoil_conf::{Error, Result};
use orc_rust::proto::Metadata;
use prost::Message;

use self::column::Decoder;
use self::stripe::{Layout, Streams};
use super::conform::conform;
use super::open_file::RowGroups;
use super::packed::Packed;
use super::parquet_file::{BATCH_ROWS, Chunk, RowGroup, memory_bytes, read_one, with_real_size};
use super::rows::limited;

pub(super) struct OrcFile {
    split: Arc<Split>,
    key: DecodedKey,
    footer: Arc<Footer>,
    /// The cache may be too small to keep them from one column to the next.
    statistics: std::sync::OnceLock<Arc<Metadata>>,
    files: Arc<dyn FileAccess>,
    cache: Arc<DecodedCache>,
}

struct Footer {
    tail: OrcTail,
    row_groups: Vec<RowGroup>,
    /// Hive before 2.0 called the columns `_col0`, `_col1` and so on.
    is_unnamed: bool,
}

impl OrcFile {
    pub async fn open(split: &Arc<Split>, files: &Arc<dyn FileAccess>, cache: &Arc<DecodedCache>) -> Result<Self> {
        const BYTES_PER_PART: usize = 256;
        let key = DecodedKey::new(&split.file);
        let footer = match cache.get(key) {
            Some(footer) => footer,
            None => {
                let tail = with_real_size(&split.file, &**files, |file| OrcTail::read(&**files, file)).await?;
                if tail.file.size != split.file.size && split.row_count.is_some_and(|rows| rows != tail.row_count()) {
                    let error = damaged_orc("it has neither the size nor the rows that its table's metadata records");
                    return Err(error.context(format_args!("file {}", split.file)));
                }
                let parts = tail.stripes.len() + tail.columns.last().map_or(0, |column| column.ids.end);
                let bytes = tail.statistics.len() + BYTES_PER_PART * parts;
                cache.insert(key, Footer::new(tail), bytes)
            }
        };
        let (split, files, cache) = (Arc::clone(split), Arc::clone(files), Arc::clone(cache));
        Ok(Self { split, key, footer, statistics: Default::default(), files, cache })
    }

    fn hive(&self) -> Option<&HiveOrc> {
        if let FileFormat::Orc(hive) = &self.split.format { hive.as_deref() } else { None }
    }

    fn find(&self, field: &Field) -> Result<Option<usize>> {
        let fields = &self.footer.tail.fields;
        match self.hive().filter(|hive| hive.is_positional || self.footer.is_unnamed) {
            Some(hive) => Ok(hive.declared.iter().take(fields.len()).position(|own| own.field.name() == field.name())),
            None => self.split.binding.find(fields, field).map_err(|error| self.blame(error)),
        }
    }

    fn limits(&self, field: &Field) -> &[TextLimit] {
        let declared = self.hive().and_then(|hive| hive.declared.iter().find(|own| own.field.name() == field.name()));
        declared.map_or(&[], |column| &column.limits)
    }

    /// Those that do not parse prune nothing.
    fn statistics(&self) -> &Metadata {
        const PARSED_BYTES_PER_BYTE: usize = 16;
        let parse = || {
            let parsed: Metadata = self.footer.tail.codec.message(&self.footer.tail.statistics).unwrap_or_default();
            let bytes = PARSED_BYTES_PER_BYTE * parsed.encoded_len();
            self.cache.insert(self.key, parsed, bytes)
        };
        self.statistics.get_or_init(|| self.cache.get(self.key).unwrap_or_else(parse))
    }

    async fn layout(&self, group: usize) -> Result<Arc<Layout>> {
        let (tail, key) = (&self.footer.tail, DecodedKey::new((self.key, group)));
        if let Some(layout) = self.cache.get(key) {
            return Ok(layout);
        }
        let stored = read_one(&*self.files, &tail.file, tail.stripes[group].footer.clone()).await?;
        let layout = tail.codec.message(&stored).and_then(|footer| Layout::new(footer, &tail.stripes[group]));
        let layout = layout.map_err(|error| self.blame(error))?;
        let bytes = layout.memory_bytes();
        Ok(self.cache.insert(key, layout, bytes))
    }

    fn decode(&self, streams: &Streams, rows: usize, position: usize, field: &Field) -> Result<Vec<Packed>> {
        let mut decoder = Decoder::new(&self.footer.tail.columns[position], streams)?;
        let limits = self.limits(field);
        let as_declared = |array: &ArrayRef| limited(&conform(array, field, &self.split.binding)?, limits);
        let batches = (0..rows).step_by(BATCH_ROWS).map(|start| BATCH_ROWS.min(rows - start));
        if let Some(values) = decoder.small_dictionary() {
            let values = as_declared(&values)?;
            return batches.map(|rows| Ok(Packed::coded(decoder.codes(rows)?, Arc::clone(&values)))).collect();
        }
        batches.map(|rows| Ok(Packed::new(as_declared(&decoder.next(rows)?)?))).collect()
    }

    fn blame(&self, error: Error) -> Error {
        error.context(format_args!("file {}", self.split.file))
    }
}

#[async_trait]
impl RowGroups for OrcFile {
    fn split(&self) -> &Arc<Split> {
        &self.split
    }

    fn row_groups(&self) -> &[RowGroup] {
        &self.footer.row_groups
    }

    fn position_of(&self, _: usize, field: &Field) -> Result<Option<usize>> {
        self.find(field)
    }

    fn bounds(&self, group: usize, field: &Field) -> ColumnBounds {
        let (tail, stripes) = (&self.footer.tail, &self.statistics().stripe_stats);
        let known = || {
            let column = &tail.columns[self.find(field).ok()??];
            let stripe = stripes.get(group).filter(|_| stripes.len() == tail.stripes.len())?;
            let limit = self.limits(field).first().copied().unwrap_or(TextLimit::None);
            Some(bounds::of_stripe(stripe.col_stats.get(column.ids.start)?, tail, group, column, field, limit))
        };
        known().unwrap_or_default()
    }

    /// All that are not cached come in one read.
    async fn columns(&self, group: usize, wanted: &[(usize, &FieldRef)]) -> Result<Vec<Chunk>> {
        let key = |(position, field): &(usize, &FieldRef)| {
            DecodedKey::new((self.key, group, position, field.data_type(), &self.split.binding, self.limits(field)))
        };
        let mut chunks: Vec<Option<Chunk>> = wanted.iter().map(|column| self.cache.get(key(column))).collect();
        let missing: Vec<usize> = (0..wanted.len()).filter(|&index| chunks[index].is_none()).collect();
        if !missing.is_empty() {
            let (tail, layout) = (&self.footer.tail, self.layout(group).await?);
            let columns = missing.iter().map(|&index| &tail.columns[wanted[index].0]);
            let mut streams = layout.fetch(columns, tail, &*self.files).await?;
            streams.refuses_nanoseconds = self.split.binding == ColumnBinding::NameUncut;
            for index in missing {
                // Another reader, such as another sample for a join, may have decoded it during the fetch.
                if let Some(chunk) = self.cache.get_again(key(&wanted[index])) {
                    chunks[index] = Some(chunk);
                    continue;
                }
                let (position, field) = wanted[index];
                let arrays = self.decode(&streams, self.footer.row_groups[group].rows.len(), position, field);
                let arrays =
                    arrays.map_err(|error| self.blame(error.context(format_args!("column `{}`", field.name()))))?;
                let bytes = memory_bytes(&arrays);
                chunks[index] = Some(self.cache.offer(key(&wanted[index]), arrays, bytes));
            }
        }
        Ok(chunks.into_iter().flatten().collect())
    }
}

impl Footer {
    fn new(tail: OrcTail) -> Self {
        let mut row_groups: Vec<RowGroup> = Vec::with_capacity(tail.stripes.len());
        for stripe in &tail.stripes {
            let first_row = row_groups.last().map_or(0, |previous| previous.rows.end);
            let rows = first_row..first_row + stripe.rows as usize;
            row_groups.push(RowGroup { first_byte: stripe.streams.start, rows });
        }
        let is_numbered = |name: &str| name.strip_prefix("_col").is_some_and(|number| number.parse::<u32>().is_ok());
        Self { is_unnamed: tail.fields.iter().all(|field| is_numbered(field.name())), tail, row_groups }
    }
}
