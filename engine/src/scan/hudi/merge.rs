//! Which row of each key wins: first among the logs, and then against the base file.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::execution::memory_pool::MemoryConsumer;
use hydrofoil_catalog::{BlockKind, Datum, HUDI_RECORD_KEY, Reach};
use hydrofoil_conf::{Error, ErrorKind, Result};
use roaring::RoaringBitmap;

use super::{Parts, delete_block};
use crate::scan::parquet_file::{BATCH_ROWS, read_one};

/// A log record in which this is true deletes its key.
const IS_DELETED: &str = "_hoodie_is_deleted";
const MOST_PASSES: u64 = 64;
const RESERVED_AHEAD_BYTES: usize = 64 << 10;
/// A hash table has up to twice the slots that it fills.
const BYTES_PER_KEY: usize = 2 * size_of::<(Box<str>, (Write, bool))>();

/// For each partial update that won, the rows to ask for a column that it lacks, in order.
type Donors = HashMap<u32, VecDeque<u32>>;

pub(super) struct Outcome {
    /// The rows that are not in the snapshot.
    pub losers: Arc<RoaringBitmap>,
    pub donors: Donors,
}

/// One write of a key.
pub(super) struct Write {
    /// `None` for a delete.
    pub row: Option<u32>,
    /// `None` if only its commit orders it.
    pub time: Option<Datum>,
    pub is_partial: bool,
}

pub(super) struct Merge {
    /// `None` if the later write always wins.
    reach: Option<Reach>,
    has_positions: bool,
    /// The logs' last word on each key, and whether a base row has met it.
    latest: HashMap<Box<str>, (Write, bool)>,
    /// About what `latest` takes.
    bytes: usize,
    pub losers: RoaringBitmap,
    pub donors: Donors,
}

impl Outcome {
    pub fn bytes(&self) -> usize {
        let entry = |rows: &VecDeque<u32>| size_of::<(u32, VecDeque<u32>)>() + rows.capacity() * size_of::<u32>();
        self.losers.serialized_size() + self.donors.values().map(entry).sum::<usize>()
    }
}

impl Write {
    /// A partial update falls back on the row that it beat, and then on those that this row fell back on.
    fn beats(&self, loser: Option<u32>, losers: &mut RoaringBitmap, donors: &mut Donors) {
        let Some(loser) = loser else { return };
        losers.insert(loser);
        let inherited = donors.remove(&loser);
        if let Some(winner) = self.row.filter(|_| self.is_partial) {
            // Only one of the two has met other rows yet.
            let rows = donors.entry(winner).or_default();
            match inherited {
                Some(inherited) => {
                    *rows = inherited;
                    rows.push_front(loser);
                }
                None => rows.push_back(loser),
            }
        }
    }
}

impl Merge {
    pub fn new(reach: Option<Reach>, has_positions: bool) -> Self {
        Self {
            reach,
            has_positions,
            latest: HashMap::new(),
            bytes: 0,
            losers: RoaringBitmap::new(),
            donors: Donors::new(),
        }
    }

    /// In the order of the logs.
    pub fn add_logged(&mut self, key: &str, new: Write) {
        let Some((old, _)) = self.latest.get_mut(key) else {
            self.bytes += BYTES_PER_KEY + key.len();
            self.latest.insert(key.into(), (new, false));
            return;
        };
        let is_new_kept = match self.reach {
            // A delete without an event time outranks any that has one.
            Some(Reach::Everything) if old.time.is_none() => new.row.is_some(),
            Some(Reach::LogsAndUpdates | Reach::Logs) if old.row.is_none() => true,
            Some(_) => new.time.is_none() || new.time >= old.time,
            None => true,
        };
        let loser = if is_new_kept { std::mem::replace(old, new) } else { new };
        old.beats(loser.row, &mut self.losers, &mut self.donors);
    }

    /// After all logs. `time` is asked only of a row that has a rival.
    pub fn add_base(&mut self, key: &str, row: u32, time: impl FnOnce() -> Option<Datum>) -> Result<()> {
        let Some((logged, has_met_base)) = self.latest.get_mut(key) else { return Ok(()) };
        if std::mem::replace(has_met_base, true) {
            // By key, Hudi merges the first of such rows and keeps the others. By position it need not.
            return match self.has_positions {
                false => Ok(()),
                true => Err(Error::unsupported(
                    "Hudi logs that change a repeated record key by position are not supported; compact the table",
                )),
            };
        }
        let is_ordered = match self.reach {
            Some(Reach::Everything) => logged.time.is_some(),
            Some(Reach::LogsAndUpdates) => logged.row.is_some(),
            Some(Reach::Logs) | None => false,
        };
        if is_ordered && time() > logged.time {
            self.losers.extend(logged.row);
        } else {
            logged.beats(Some(row), &mut self.losers, &mut self.donors);
        }
        Ok(())
    }
}

/// Keys that do not fit the memory budget are merged a share at a time, each share in one more pass over the slice.
pub(super) async fn outcome(parts: &Parts) -> Result<Outcome> {
    let mut passes = 1;
    loop {
        match merge_in_passes(parts, passes).await {
            Err(error) if error.kind == ErrorKind::ResourceLimit && passes < MOST_PASSES => passes *= 4,
            outcome => return outcome,
        }
    }
}

async fn merge_in_passes(parts: &Parts, passes: u64) -> Result<Outcome> {
    let (slice, event_time) = (&parts.slice, parts.slice.event_time.as_ref());
    let mut merge = Merge::new(event_time.map(|time| time.reach), slice.has_positions);
    let reservation = MemoryConsumer::new("the merge of Hudi logs").register(&parts.memory);
    let hasher = RandomState::new();
    for pass in 0..passes {
        let add_logged = |merge: &mut Merge, key: &str, write: Write| {
            if passes == 1 || hasher.hash_one(key) % passes == pass {
                merge.add_logged(key, write);
            }
            if merge.bytes > reservation.size() {
                reservation.try_resize(merge.bytes + RESERVED_AHEAD_BYTES)?;
            }
            Ok::<_, Error>(())
        };
        for (block, groups) in slice.blocks.iter().zip(&parts.block_groups) {
            let blame = |error: Error| error.context(format_args!("log {}", block.file));
            if block.kind == BlockKind::Delete {
                let content = read_one(&*parts.files, &block.file, block.content.clone()).await?;
                for (key, time) in delete_block::decode(&block.file, &content, event_time)? {
                    add_logged(&mut merge, &key, Write { row: None, time, is_partial: false })?;
                }
            } else if let Some(time) = event_time.filter(|time| block.omits(time.column.name())) {
                return Err(blame(Error::unsupported(format!(
                    "partial updates without the ordering field `{}` are not supported; compact the table",
                    time.column.name()
                ))));
            }
            for group in groups.clone() {
                let add = |batch: &Batch, index: usize, row: u32| {
                    let (is_delete, is_partial) = (batch.is_deleted(index), block.partial.is_some());
                    if is_delete {
                        merge.losers.insert(row);
                    }
                    let write = Write { row: (!is_delete).then_some(row), time: batch.time(index), is_partial };
                    add_logged(&mut merge, batch.key(index)?, write)
                };
                for_each_row(parts, group, add).await.map_err(blame)?;
            }
        }
        for group in parts.base_groups.clone() {
            let add = |batch: &Batch, index: usize, row| merge.add_base(batch.key(index)?, row, || batch.time(index));
            for_each_row(parts, group, add).await?;
        }
        (merge.latest, merge.bytes) = (HashMap::new(), 0);
    }
    Ok(Outcome { losers: Arc::new(merge.losers), donors: merge.donors })
}

/// The columns that a merge needs, of some rows.
struct Batch(Vec<ArrayRef>);

impl Batch {
    fn key(&self, index: usize) -> Result<&str> {
        match self.0[0].as_string_view_opt().filter(|keys| keys.is_valid(index)) {
            Some(keys) => Ok(keys.value(index)),
            None => Err(Error::unsupported(format!(
                "merging Hudi rows without a {HUDI_RECORD_KEY} is not supported; compact the table"
            ))),
        }
    }

    fn is_deleted(&self, index: usize) -> bool {
        self.0[1].as_boolean_opt().is_some_and(|flags| flags.is_valid(index) && flags.value(index))
    }

    fn time(&self, index: usize) -> Option<Datum> {
        Datum::from_array(self.0.get(2)?, index)
    }
}

/// `visit` gets a row's place in its batch, and its number in the slice.
async fn for_each_row(
    parts: &Parts,
    group: usize,
    mut visit: impl FnMut(&Batch, usize, u32) -> Result<()>,
) -> Result<()> {
    let key = Arc::new(Field::new(HUDI_RECORD_KEY, DataType::Utf8View, true));
    let is_deleted = Arc::new(Field::new(IS_DELETED, DataType::Boolean, true));
    let mut fields = vec![&key, &is_deleted];
    fields.extend(parts.slice.event_time.as_ref().map(|time| &time.column));
    let chunks = parts.columns(group, &fields).await?;
    for (number, first_row) in parts.row_groups[group].rows.clone().step_by(BATCH_ROWS).enumerate() {
        let batch = Batch(chunks.iter().map(|chunk| chunk[number].clone().unpack()).collect::<Result<_>>()?);
        (0..batch.0[0].len()).try_for_each(|index| visit(&batch, index, (first_row + index) as u32))?;
        tokio::task::coop::consume_budget().await;
    }
    Ok(())
}
