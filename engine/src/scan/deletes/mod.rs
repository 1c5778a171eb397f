//! Turns every form of delete into row numbers of the data file, so that no filter, limit or morsel can shift them.

mod complement;
mod equality;
mod positions;
mod vector;

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanBufferBuilder};
use datafusion::arrow::datatypes::FieldRef;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use hydrofoil_cache::{DecodedCache, DecodedKey};
use hydrofoil_catalog::{ColumnBinding, DeleteFiles, Deletes, FileAccess, Split};
use hydrofoil_conf::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use roaring::RoaringBitmap;

use self::equality::DeletedKeys;
use self::positions::DeletedPositions;
use super::open_file::OpenFile;
use super::selection::Selection;

const CONCURRENT_FILES: usize = 8;
const HELD_ENTRIES: usize = 8;
/// The deletes of one partition may always take this much, or else the decoded cache's capacity.
const LEAST_ALLOWED_BYTES: u64 = 256 << 20;

pub(super) struct DeleteReader {
    source: Source,
    /// What was loaded last. The next row group needs it too, and the cache may be too small to keep it.
    held: Mutex<VecDeque<(DecodedKey, Arc<dyn Any + Send + Sync>)>>,
}

#[derive(Clone)]
struct Source {
    files: Arc<dyn FileAccess>,
    cache: Arc<DecodedCache>,
}

impl DeleteReader {
    pub fn new(files: &Arc<dyn FileAccess>, cache: &Arc<DecodedCache>) -> Self {
        Self { source: Source { files: Arc::clone(files), cache: Arc::clone(cache) }, held: Mutex::default() }
    }

    /// Together they hold every deleted row of that row group, numbered from the start of the file.
    pub async fn rows(&self, file: &OpenFile, group: usize) -> Result<Vec<Arc<RoaringBitmap>>> {
        self.rows_by(&file.split().deletes, file, group).await
    }

    async fn rows_by(&self, deletes: &[Deletes], file: &OpenFile, group: usize) -> Result<Vec<Arc<RoaringBitmap>>> {
        let Split { file: data_file, binding, .. } = &**file.split();
        if !deletes.is_empty() && u32::try_from(file.estimated_rows()).is_err() {
            return Err(Error::unsupported(format!(
                "file {data_file} has deletes and over {} rows, which is not supported; rewrite it as smaller files",
                u32::MAX
            )));
        }
        let mut deleted = Vec::with_capacity(deletes.len());
        for deletes in deletes {
            let group = matches!(deletes, Deletes::Equality { .. } | Deletes::AllBut(_)).then_some(group);
            let key = DecodedKey::new((data_file, deletes.digest(), binding, group));
            deleted.push(match self.known(key) {
                Some(rows) => rows,
                // Boxed, to keep the future of a scan without deletes small.
                None => Box::pin(self.load(key, deletes, file, group.unwrap_or_default())).await?,
            });
        }
        Ok(deleted)
    }

    async fn load(
        &self,
        key: DecodedKey,
        deletes: &Deletes,
        file: &OpenFile,
        group: usize,
    ) -> Result<Arc<RoaringBitmap>> {
        let Source { files: access, cache } = self.source.clone();
        let keep = |rows: RoaringBitmap| {
            let bytes = rows.serialized_size();
            cache.insert(key, rows, bytes)
        };
        match deletes {
            Deletes::Bitmap(file) => self.shared(key, vector::read_bitmap(access, file.clone())).await,
            Deletes::AllBut(spared) => Ok(keep(self.alive(spared, file, group).await?)),
            Deletes::Vector { file, bytes, cardinality } => {
                self.shared(key, vector::read(access, file.clone(), bytes.clone(), *cardinality)).await
            }
            Deletes::InlineVector { bytes, cardinality } => {
                let rows = vector::decode(bytes, *cardinality);
                let rows = rows.map_err(|cause| damaged(format_args!("the log entry of {}", file.split().file), cause));
                Ok(self.hold(key, keep(rows?)))
            }
            Deletes::Positions { files, data_file } => {
                let load = DeletedPositions::read(self.source.clone(), files.clone());
                let positions = self.shared(DecodedKey::new(files.list_identity()), load).await?;
                Ok(self.hold(key, keep(positions.of(data_file, files.first()))))
            }
            Deletes::Equality { files, keys, constants } => {
                let binding = &file.split().binding;
                let load = DeletedKeys::read(self.source.clone(), files.clone(), Arc::clone(keys), binding.clone());
                let deleted = self.shared(DecodedKey::new((files.list_identity(), keys, binding)), load).await?;
                Ok(keep(deleted.rows_of(file, group, constants, files.first()).await?))
            }
        }
    }

    /// Threads and statements that want the same entry wait for one load.
    async fn shared<T: Any + Send + Sync>(
        &self,
        key: DecodedKey,
        load: impl Future<Output = Result<(T, usize)>> + Send + 'static,
    ) -> Result<Arc<T>> {
        if let Some(value) = self.known(key) {
            return Ok(value);
        }
        // In a task of its own, or a client that stops reading would hold up the others.
        let cache = Arc::clone(&self.source.cache);
        let value =
            tokio::spawn(async move { cache.get_or_load(key, load).await }).await.map_err(Error::internal)??;
        Ok(self.hold(key, value))
    }

    fn known<T: Any + Send + Sync>(&self, key: DecodedKey) -> Option<Arc<T>> {
        let mut held = self.held.lock();
        let Some(position) = held.iter().position(|(other, _)| *other == key) else {
            return self.source.cache.get(key);
        };
        let entry = held.remove(position)?;
        held.push_front(entry.clone());
        entry.1.downcast().ok()
    }

    fn hold<T: Any + Send + Sync>(&self, key: DecodedKey, value: Arc<T>) -> Arc<T> {
        let mut held = self.held.lock();
        held.push_front((key, Arc::clone(&value) as _));
        held.truncate(HELD_ENTRIES);
        value
    }
}

impl Source {
    /// For each row group of each file of the whole list, in order: the file's number, and batches of `fields`.
    /// Columns come through the cache, so a list that a commit lengthens decodes only its new files.
    fn row_groups<'a>(
        &'a self,
        files: &'a DeleteFiles,
        fields: &'a [FieldRef],
        binding: &'a ColumnBinding,
    ) -> impl Stream<Item = Result<(usize, Vec<Vec<ArrayRef>>)>> + 'a {
        let open = move |number: usize| async move {
            let split = Arc::new(Split { binding: binding.clone(), ..files.split(number) });
            let file = OpenFile::columnar(&split, &self.files, &self.cache).await?;
            let groups = (0..file.row_groups().len()).map(move |group| Ok((number, file.clone(), group)));
            Ok::<_, Error>(stream::iter(groups))
        };
        let read = move |(number, file, group): (usize, OpenFile, usize)| async move {
            Ok((number, batches(&file, group, fields).await?))
        };
        let groups = stream::iter(0..files.list().len()).map(open).buffered(CONCURRENT_FILES).try_flatten();
        groups.map_ok(read).try_buffered(CONCURRENT_FILES)
    }

    fn require_room_for(&self, bytes: usize) -> Result<()> {
        let allowed = self.cache.statistics().capacity_bytes.max(LEAST_ALLOWED_BYTES);
        if bytes as u64 <= allowed {
            return Ok(());
        }
        let message = format!(
            "the delete files of one partition need over {} MiB of memory; compact the table, \
             or raise memory_limit (and cache.decoded_capacity, if set)",
            allowed >> 20
        );
        Err(Error::new(ErrorKind::ResourceLimit, message))
    }
}

async fn batches(file: &OpenFile, group: usize, fields: &[FieldRef]) -> Result<Vec<Vec<ArrayRef>>> {
    let mut wanted = Vec::new();
    for field in fields {
        let missing = || damaged(&file.split().file, format_args!("it has no column `{}`", field.name()));
        wanted.push((file.position_of_field(field)?.ok_or_else(missing)?, field));
    }
    let chunks = file.columns(group, &wanted).await?;
    let batch = |batch: usize| chunks.iter().map(|chunk| chunk[batch].clone().unpack()).collect();
    (0..chunks.first().map_or(0, |chunk| chunk.len())).map(batch).collect()
}

pub(super) fn surviving(deleted: &[Arc<RoaringBitmap>], first_row: usize, rows: usize) -> Selection {
    if deleted.is_empty() {
        return Selection::All(rows);
    }
    let mut alive = BooleanBufferBuilder::new(rows);
    alive.append_n(rows, true);
    for bitmap in deleted {
        let gone = bitmap.range(first_row as u32..(first_row + rows) as u32);
        gone.for_each(|row| alive.set_bit(row as usize - first_row, false));
    }
    Selection::of(alive.finish())
}

fn damaged(place: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    Error::external(format!("cannot read the deletes in {place}: {cause}; restore the file, or rewrite the table"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_survive_that_no_bitmap_holds() {
        let deleted = [[9, 10, 12].into(), [12, 15, 16].into()].map(Arc::new);
        let Selection::Mask(alive) = surviving(&deleted, 10, 6) else { panic!("no row was deleted") };
        assert_eq!(alive.set_indices().collect::<Vec<_>>(), [1, 3, 4]);
        assert!(matches!(surviving(&deleted, 13, 2), Selection::All(2)));
        assert_eq!(surviving(&deleted, 9, 2).count(), 0);
    }
}
