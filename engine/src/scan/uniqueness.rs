//! Whether a column of a scan's files is a key. The verdict stays in the decoded cache, under the files' identities.

use std::sync::Arc;

use datafusion::execution::memory_pool::MemoryConsumer;
use futures::TryStreamExt;
use hydrofoil_cache::DecodedKey;
use hydrofoil_catalog::Predicate;
use hydrofoil_conf::Result;

use super::Scan;
use super::read_ahead::read_locally;
use crate::Threads;
use crate::operators::{Key, hashes};

const MOST_ROWS: u64 = 1 << 22;

struct IsUnique(bool);

impl Scan {
    /// Before any filter. A column with a NULL is not, nor one that would take too much to check.
    pub async fn is_unique(&self, column: usize) -> Result<bool> {
        let field = self.description.table_schema.field(column);
        if self.rows_to_read > MOST_ROWS || !Key::supports(field.data_type()) {
            return Ok(false);
        }
        let key = DecodedKey::new((self.identity_of_files(), column, field));
        if let Some(known) = self.cache.get_again::<IsUnique>(key) {
            return Ok(known.0);
        }
        let reader = Arc::new(self.reading(&[column], None, Predicate::Always)?);
        let mut batches = read_locally(reader, self.description.morsels().into_iter());
        let memory = MemoryConsumer::new("check of a key").register(&self.memory);
        let check = async move {
            let mut all: Vec<u64> = Vec::new();
            while let Some(mut rows) = batches.try_next().await? {
                let key = Key::of(&rows.columns.swap_remove(0).unpack()?);
                if key.nulls.is_some() || (all.len() + rows.count) as u64 > MOST_ROWS {
                    return Ok(Some(false));
                }
                // With room for the vector to grow.
                if memory.try_grow(2 * size_of::<u64>() * rows.count).is_err() {
                    return Ok(None);
                }
                // Integers often come in order, and then sort at once. Values whose hashes differ are not the same.
                match key.words() {
                    Some(words) => all.extend(words.iter().map(|word| *word as u64)),
                    None => all.extend(hashes(&[key], rows.count)),
                }
            }
            all.sort();
            Ok(Some(all.windows(2).all(|pair| pair[0] != pair[1])))
        };
        let verdict = Threads::in_parallel(check).await.map_err(|error| self.failure(error))?;
        Ok(verdict.is_some_and(|is_unique| self.cache.insert(key, IsUnique(is_unique), 0).0))
    }

    /// The positions in its output of the columns that have been found unique.
    pub fn unique_outputs(&self) -> Vec<usize> {
        let Some(files) = (self.rows_to_read <= MOST_ROWS).then(|| self.identity_of_files()) else { return Vec::new() };
        let (projection, schema) = (&self.request.projection, &self.description.table_schema);
        let verdict = |column: usize| self.cache.get_again(DecodedKey::new((files, column, schema.field(column))));
        (0..projection.len())
            .filter(|at| verdict(projection[*at]).is_some_and(|known: Arc<IsUnique>| known.0))
            .collect()
    }

    fn identity_of_files(&self) -> DecodedKey {
        DecodedKey::new(Vec::from_iter(self.description.splits.iter().map(|split| (&split.file, split.identity()))))
    }
}
