//! The next version of one tablet of a table with a key.
//!
//! Invariant: a key is in at most one row that is not deleted.

use hydrofoil_cache::DecodedCache;
use hydrofoil_catalog::ColumnBounds;
use hydrofoil_conf::Result;
use roaring::RoaringBitmap;

use crate::key_file::KeyFile;
use crate::{Keys, NewFiles, Segment};

/// New keys are looked up about this many blocks at a time, which bounds the memory.
const BLOCKS_AT_ONCE: usize = 128;

/// By column id.
type Bounds = [(i32, ColumnBounds)];

/// Its methods block on the disk.
pub struct TabletDraft<'a> {
    key: &'a [i32],
    files: &'a NewFiles,
    cache: &'a DecodedCache,
    /// Oldest first.
    segments: Vec<Drafted>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub segment: u32,
    pub row: u32,
}

struct Drafted {
    segment: Segment,
    /// Read when first needed.
    deleted: Option<RoaringBitmap>,
}

impl<'a> TabletDraft<'a> {
    /// `key` is the ids of the table's key columns.
    pub fn new(key: &'a [i32], segments: Vec<Segment>, files: &'a NewFiles, cache: &'a DecodedCache) -> Self {
        let mut tablet = Self { key, files, cache, segments: Vec::new() };
        tablet.add(segments);
        tablet
    }

    /// As [`Address`] numbers them, and without the deletes of this draft.
    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().map(|drafted| &drafted.segment)
    }

    /// The caller deletes the rows that have their keys.
    pub fn add(&mut self, segments: impl IntoIterator<Item = Segment>) {
        self.segments.extend(segments.into_iter().map(|segment| Drafted { segment, deleted: None }));
    }

    /// Applies segments in turn. Each replaces the rows that have its keys, or with `true`, only deletes them.
    pub fn upsert(&mut self, incoming: &[(&Segment, bool)]) -> Result<()> {
        let open = |(segment, _): &(&Segment, bool)| KeyFile::open(segment, self.key, self.files, self.cache);
        let key_files = incoming.iter().map(open).collect::<Result<Vec<_>>>()?;
        let stored = self.candidates(&Vec::from_iter(incoming.iter().map(|(segment, _)| &segment.bounds[..])));
        let first_new = self.segments.len() as u32;
        self.add(incoming.iter().map(|(segment, _)| Segment::clone(segment)));

        // All the files are walked together, so that the cost does not grow with the square of their number.
        let mut starts: Vec<u64> = key_files.iter().flat_map(KeyFile::first_codes).collect();
        starts.sort_unstable();
        let mut starts: Vec<u64> = starts.into_iter().step_by(BLOCKS_AT_ONCE.max(2 * key_files.len())).collect();
        starts.dedup();
        for (slice, &start) in starts.iter().enumerate() {
            let codes = start..=starts.get(slice + 1).map_or(u64::MAX, |next| next - 1);
            let (mut keys, mut addresses) = (Keys::default(), Vec::new());
            for (file, segment) in key_files.iter().zip(first_new..) {
                file.for_each(&codes, |code, bytes, row| {
                    keys.push(code, bytes);
                    addresses.push(Address { segment, row });
                })?;
            }
            let (order, mut distinct, mut replaced) = (keys.order(), Vec::new(), Vec::new());
            for (last, earlier) in keys.groups(&order).filter_map(<[u32]>::split_last) {
                distinct.push(*last);
                replaced.extend(earlier.iter().map(|&key| addresses[key as usize]));
            }
            replaced.extend(self.find_among(&stored, &keys, &distinct)?.into_iter().flatten());
            self.delete(replaced)?;
        }

        let mut only_deletes = (0..first_new).map(|_| false).chain(incoming.iter().map(|(_, deletes)| *deletes));
        self.segments.retain(|_| only_deletes.next() == Some(false));
        Ok(())
    }

    /// The row of each of the `distinct` keys, which are in [`Keys::order`] and lie within `bounds`.
    pub fn find(&mut self, keys: &Keys, distinct: &[u32], bounds: &Bounds) -> Result<Vec<Option<Address>>> {
        self.find_among(&self.candidates(&[bounds]), keys, distinct)
    }

    pub fn delete(&mut self, mut rows: Vec<Address>) -> Result<()> {
        rows.sort_unstable();
        for rows in rows.chunk_by(|left, right| left.segment == right.segment) {
            *self.deleted(rows[0].segment)? |= RoaringBitmap::from_iter(rows.iter().map(|address| address.row));
        }
        Ok(())
    }

    /// Writes the delete vectors that have changed.
    pub fn finish(self) -> Result<Vec<Segment>> {
        let mut segments = Vec::new();
        for Drafted { mut segment, deleted } in self.segments {
            if let Some(deleted) = deleted.filter(|deleted| deleted.len() != segment.deleted_rows) {
                self.files.set_deleted_rows(&mut segment, &deleted)?;
            }
            segments.extend((segment.live_rows() > 0).then_some(segment));
        }
        Ok(segments)
    }

    /// The segments whose bounds let them share a key with one of `sources`. Recent rows change most, so those lead.
    fn candidates(&self, sources: &[&Bounds]) -> Vec<u32> {
        let is_below = |low: &Bounds, high: &Bounds, column: &i32| {
            let [low, high] = [low, high].map(|bounds| bounds.iter().find(|(id, _)| id == column));
            let Some(((_, low), (_, high))) = low.zip(high) else { return false };
            (low.no_nulls || high.no_nulls)
                && low.max.as_ref().zip(high.min.as_ref()).is_some_and(|(max, min)| max < min)
        };
        let is_candidate = |position: &u32| {
            let stored = &self.segments[*position as usize].segment.bounds;
            let is_apart = |source: &Bounds| {
                self.key.iter().any(|id| is_below(stored, source, id) || is_below(source, stored, id))
            };
            !sources.iter().all(|source| is_apart(source))
        };
        (0..self.segments.len() as u32).rev().filter(is_candidate).collect()
    }

    fn find_among(&mut self, segments: &[u32], keys: &Keys, distinct: &[u32]) -> Result<Vec<Option<Address>>> {
        let mut addresses = vec![None; distinct.len()];
        let mut wanted: Vec<(u64, u32)> = distinct.iter().map(|&key| (keys.code(key), key)).collect();
        // Of each wanted key, among `distinct`.
        let mut positions: Vec<usize> = (0..distinct.len()).collect();
        let mut unfound = distinct.len();
        for &segment in segments {
            if unfound == 0 {
                break;
            }
            let mut found = Vec::new();
            let file = KeyFile::open(&self.segments[segment as usize].segment, self.key, self.files, self.cache)?;
            file.find(keys, &wanted, |key, row| found.push((positions[key], row)))?;
            if found.is_empty() {
                continue;
            }
            let deleted = self.deleted(segment)?;
            for (position, row) in found.into_iter().filter(|(_, row)| !deleted.contains(*row)) {
                unfound -= usize::from(addresses[position].replace(Address { segment, row }).is_none());
            }
            if unfound < wanted.len() / 4 * 3 {
                let mut is_unfound = positions.iter().map(|&position| addresses[position].is_none());
                wanted.retain(|_| is_unfound.next() == Some(true));
                positions.retain(|&position| addresses[position].is_none());
            }
        }
        Ok(addresses)
    }

    fn deleted(&mut self, segment: u32) -> Result<&mut RoaringBitmap> {
        let Drafted { segment, deleted } = &mut self.segments[segment as usize];
        Ok(match deleted {
            Some(deleted) => deleted,
            unread => unread.insert(self.files.deleted_rows(segment)?),
        })
    }
}
