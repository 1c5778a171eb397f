//! Files that store whole rows: text and Avro. They have no row groups, so one is made of every few megabytes.
//!
//! A group's rows are not known until it is read. So opening one decodes, in one pass, all that the scan will ask of it.

mod avro;
mod columns;
mod compressed;
mod csv;
mod delimited;
mod framing;
mod json;
mod nested;
mod records;
mod scalars;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Field, FieldRef};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use hydrofoil_cache::{DecodedKey, FileKey};
use hydrofoil_catalog::{RowEncoding, RowFormat, Split, TextCodec};
use hydrofoil_conf::{Error, Result};
use tokio::sync::Mutex;

use self::avro::AvroHeader;
use self::columns::Columns;
pub(super) use self::columns::limited;
use self::compressed::CompressedText;
use self::framing::{Source, without_mark};
use self::records::Records;
pub use self::records::pin_files;
use super::Scan;
use super::description::Morsel;
use super::open_file::RowGroups;
use super::parquet_file::{Chunk, RowGroup, memory_bytes};

/// The readers of text that `FILES()` and loads have in common.
pub mod text {
    pub use super::compressed::uncompressed;
    pub use super::json::{Object as JsonObject, excerpt};
    pub use super::records::{CsvParser, CsvRow, CsvRows, JsonObjects, JsonParser, USUAL_SEPARATORS, Window, at_line};
}

/// Of the file, or of its text once uncompressed.
const GROUP_BYTES: u64 = 4 << 20;

/// A morsel is one group, or else a whole file that can only be read from its start.
pub(super) fn morsel_bytes(format: &RowFormat, file: &FileKey) -> u64 {
    let is_compressed =
        matches!(format.encoding, RowEncoding::Text { .. }) && !matches!(TextCodec::of(&file.path), Ok(None));
    if is_compressed || matches!(format.encoding, RowEncoding::Records(_)) { file.size.max(1) } else { GROUP_BYTES }
}

pub(super) async fn open(scan: &Scan, morsel: &Morsel, format: &Arc<RowFormat>) -> Result<Arc<dyn RowGroups>> {
    let read_by_filters = scan.filters.iter().flat_map(|filter| filter.columns.iter());
    let mut columns: Vec<usize> = scan.description.projection.iter().chain(read_by_filters).copied().collect();
    columns.retain(|column| *column < format.stored.len().min(format.declared.len()));
    columns.sort_unstable();
    columns.dedup();
    let file = RowFile {
        scan: scan.clone(),
        split: Arc::clone(&morsel.split),
        format: Arc::clone(format),
        key: DecodedKey::new((&morsel.split.file, format.digest())),
        columns,
        compressed: Mutex::default(),
        records: Mutex::default(),
    };
    Ok(Arc::new(Arc::new(file).group(morsel.bytes.start / GROUP_BYTES).await?))
}

/// One morsel's reading of a file.
struct RowFile {
    scan: Scan,
    split: Arc<Split>,
    format: Arc<RowFormat>,
    key: DecodedKey,
    /// Those of the table that the scan reads and the file has, in order.
    columns: Vec<usize>,
    /// Started when a group is first missing from the cache.
    compressed: Mutex<Option<CompressedText>>,
    records: Mutex<Option<Records>>,
}

/// Cached beside a group's columns.
struct Extent {
    rows: usize,
    /// How much of the file is read by the end of the group.
    file_bytes: u64,
    /// Whether the same morsel has another group.
    is_continued: bool,
}

struct Group {
    file: Arc<RowFile>,
    number: u64,
    extent: Arc<Extent>,
    place: [RowGroup; 1],
    /// One for each of the file's `columns`.
    chunks: Vec<Chunk>,
}

impl RowFile {
    async fn group(self: Arc<Self>, number: u64) -> Result<Group> {
        let cache = &self.scan.cache;
        let extent_key = DecodedKey::new((self.key, number));
        let key = |index: usize| DecodedKey::new((extent_key, self.columns[index]));
        let mut chunks: Vec<Option<Chunk>> = (0..self.columns.len()).map(|index| cache.get(key(index))).collect();
        let missing: Vec<usize> = (0..chunks.len()).filter(|&index| chunks[index].is_none()).collect();
        let extent = match cache.get(extent_key).filter(|_| missing.is_empty()) {
            Some(extent) => extent,
            None => {
                let mut columns = Columns::new(&self.format, missing.iter().map(|&index| self.columns[index]));
                let extent = self.decode(number, &mut columns).await?;
                for (index, arrays) in missing.into_iter().zip(columns.finish()) {
                    let bytes = memory_bytes(&arrays);
                    chunks[index] = Some(cache.insert(key(index), arrays, bytes));
                }
                cache.insert(extent_key, extent, 0)
            }
        };
        let place = [RowGroup { first_byte: number * GROUP_BYTES, rows: 0..extent.rows }];
        Ok(Group { file: self, number, extent, place, chunks: chunks.into_iter().flatten().collect() })
    }

    async fn decode(&self, number: u64, columns: &mut Columns<'_>) -> Result<Extent> {
        let file = &self.split.file;
        let source = Source { file, files: self.scan.files.as_ref() };
        let blame = |error: Error| error.context(format_args!("file {file}"));
        let span = number * GROUP_BYTES..(number + 1) * GROUP_BYTES;
        let (mut file_bytes, mut is_continued) = (span.end.min(file.size), false);
        match &self.format.encoding {
            RowEncoding::Avro { schema } => {
                let header = self.remembered(AvroHeader::read(source), AvroHeader::memory_bytes).await?;
                let blocks = source.records(&header.body, span, |bytes, from| header.next_block(bytes, from)).await?;
                header.decode(&blocks, schema.as_deref(), columns).map_err(blame)?;
            }
            RowEncoding::Records(syntax) => {
                let mut started = self.records.lock().await;
                let records = match &mut *started {
                    Some(records) => records,
                    None => started.insert(Records::of_scan(syntax, file)?),
                };
                records.group(source, number).await?.decode(columns).map_err(blame)?;
                (file_bytes, is_continued) = (records.text().file_bytes(), !records.text().is_finished());
            }
            RowEncoding::Text { syntax, header_lines, footer_lines } => {
                let text = match TextCodec::of(&file.path).map_err(blame)? {
                    None => {
                        let body = self.remembered(source.body(*header_lines, *footer_lines), |_| 0).await?;
                        source.records(&body, span, framing::next_line).await?
                    }
                    Some(codec) => {
                        let mut started = self.compressed.lock().await;
                        let stream = match &mut *started {
                            Some(stream) => stream,
                            None => started.insert(CompressedText::new(
                                Some(codec),
                                *header_lines,
                                *footer_lines,
                                GROUP_BYTES as usize,
                            )?),
                        };
                        let text = stream.group(source, number).await?;
                        (file_bytes, is_continued) = (stream.file_bytes(), !stream.is_finished());
                        text
                    }
                };
                let is_first = number == 0 && *header_lines == 0;
                columns.add_lines(if is_first { without_mark(&text) } else { &text }, syntax).map_err(blame)?;
            }
        }
        Ok(Extent { rows: columns.rows(), file_bytes, is_continued })
    }

    /// What all the groups of the file share.
    async fn remembered<T: Send + Sync + 'static>(
        &self,
        read: impl Future<Output = Result<T>>,
        bytes: impl Fn(&T) -> usize,
    ) -> Result<Arc<T>> {
        if let Some(found) = self.scan.cache.get(self.key) {
            return Ok(found);
        }
        let value = read.await?;
        let bytes = bytes(&value);
        Ok(self.scan.cache.insert(self.key, value, bytes))
    }
}

#[async_trait]
impl RowGroups for Group {
    fn split(&self) -> &Arc<Split> {
        &self.file.split
    }

    fn row_groups(&self) -> &[RowGroup] {
        &self.place
    }

    fn position_of(&self, column: usize, _: &Field) -> Result<Option<usize>> {
        Ok(self.file.columns.binary_search(&column).ok())
    }

    async fn columns(&self, _: usize, wanted: &[(usize, &FieldRef)]) -> Result<Vec<Chunk>> {
        Ok(wanted.iter().map(|(position, _)| Arc::clone(&self.chunks[*position])).collect())
    }

    fn estimated_rows(&self) -> usize {
        (self.extent.rows as f64 * self.file.split.file.size as f64 / self.extent.file_bytes.max(1) as f64) as usize
    }

    fn later_parts(&self) -> Option<BoxStream<'static, Result<Arc<dyn RowGroups>>>> {
        let next = |group: &Group| group.extent.is_continued.then(|| (Arc::clone(&group.file), group.number + 1));
        let parts = stream::try_unfold(Some(next(self)?), move |start| async move {
            let Some((file, number)) = start else { return Ok(None) };
            // Cached groups whose rows are all rejected would otherwise never yield to a cancellation.
            tokio::task::coop::consume_budget().await;
            let group = file.group(number).await?;
            let after = next(&group);
            Ok(Some((Arc::new(group) as Arc<dyn RowGroups>, after)))
        });
        Some(parts.boxed())
    }
}
