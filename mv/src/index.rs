//! Finds the few views worth matching to a query, at a cost of some nanoseconds for each other view of its tables.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};

use hydrofoil_conf::{Result, TableName};
use hydrofoil_rewrite::Footprint;
use hydrofoil_storage::{NativeTable, Partition, Snapshot};

use crate::keys::KeyChecks;
use crate::{Build, MaterializedView, Verdict, ViewOptions, Views};

/// The views that are active and built, as of one generation of the metadata.
#[derive(Default)]
pub(crate) struct Index {
    generation: Option<i64>,
    /// By name.
    entries: Vec<Arc<Entry>>,
    /// Positions in `entries`, each with whether a query must read the table for the view to answer it.
    by_table: HashMap<TableName, Vec<(usize, bool)>>,
    /// For each entry, how many tables a query must read.
    required: Vec<usize>,
}

pub(crate) struct Entry {
    pub view: Arc<MaterializedView>,
    pub build: Arc<Build>,
    pub table: Arc<NativeTable>,
    pub keys: Option<Arc<KeyChecks>>,
    pub options: ViewOptions,
    pub rows: u64,
    /// The positions of the columns that hold no NULL.
    pub without_nulls: Vec<usize>,
    /// Set when the definition is first bound; to `None` if it is never matched. Whatever changes the footprint also
    /// makes the view stale, and its refresh makes a new entry.
    pub footprint: OnceLock<Option<Footprint>>,
}

impl Views {
    pub(crate) fn index(&self, snapshot: &Snapshot) -> Result<Arc<Index>> {
        let known = Arc::clone(&self.index.lock());
        if known.generation == Some(snapshot.plan_generation()) {
            return Ok(known);
        }
        let index = Arc::new(Index::new(snapshot, &known)?);
        let mut latest = self.index.lock();
        if latest.generation < index.generation {
            *latest = Arc::clone(&index);
        }
        Ok(index)
    }
}

impl Index {
    fn new(snapshot: &Snapshot, earlier: &Self) -> Result<Self> {
        let earlier: HashMap<u64, &Arc<Entry>> = earlier.entries.iter().map(|entry| (entry.view.id, entry)).collect();
        let mut index = Self { generation: Some(snapshot.plan_generation()), ..Self::default() };
        for view in MaterializedView::all(snapshot)? {
            let Ok(entry) = Entry::new(&view, snapshot, earlier.get(&view.id).copied())? else { continue };
            for table in &entry.build.tables {
                let listed = (index.entries.len(), !entry.may_omit(table));
                index.by_table.entry(table.clone()).or_default().push(listed);
            }
            index.required.push(entry.build.tables.iter().filter(|table| !entry.may_omit(table)).count());
            index.entries.push(entry);
        }
        Ok(index)
    }

    /// The views that a query of these tables could use, by name.
    pub fn over(&self, tables: &BTreeSet<TableName>) -> Vec<&Arc<Entry>> {
        let mut found = vec![None; self.entries.len()];
        for &(position, is_required) in tables.iter().filter_map(|table| self.by_table.get(table)).flatten() {
            *found[position].get_or_insert(0) += usize::from(is_required);
        }
        let is_covered = |position: &usize| found[*position] == Some(self.required[*position]);
        (0..found.len()).filter(is_covered).map(|position| &self.entries[position]).collect()
    }
}

impl Entry {
    /// `earlier` is kept if none of its records has changed.
    pub fn new(
        view: &Arc<MaterializedView>,
        snapshot: &Snapshot,
        earlier: Option<&Arc<Self>>,
    ) -> Result<Result<Arc<Self>, Verdict>> {
        if let Some(reason) = &view.inactive_reason {
            return Ok(Err(Verdict::Inactive(reason.clone())));
        }
        let Some(build) = view.build(snapshot)? else { return Ok(Err(Verdict::NotBuilt)) };
        let (table, keys) = (NativeTable::get(snapshot, view.id)?, KeyChecks::of(view, snapshot)?);
        let is_unchanged = |earlier: &&Arc<Self>| {
            Arc::ptr_eq(&earlier.view, view)
                && Arc::ptr_eq(&earlier.build, &build)
                && Arc::ptr_eq(&earlier.table, &table)
                && earlier.keys == keys
        };
        if let Some(earlier) = earlier.filter(is_unchanged) {
            return Ok(Ok(Arc::clone(earlier)));
        }
        let partitions: Vec<Arc<Partition>> =
            table.partitions(snapshot)?.into_iter().map(|(_, partition)| partition).collect();
        let has_no_nulls = |position: &usize| {
            let (id, mut segments) =
                (table.columns[*position].id, partitions.iter().flat_map(|partition| &partition.segments));
            segments.all(|segment| segment.bounds.iter().any(|(column, bounds)| *column == id && bounds.no_nulls))
        };
        Ok(Ok(Arc::new(Self {
            view: Arc::clone(view),
            options: ViewOptions::new(&view.properties)?,
            rows: partitions.iter().map(|partition| partition.rows()).sum(),
            without_nulls: (0..table.columns.len()).filter(has_no_nulls).collect(),
            footprint: OnceLock::new(),
            build,
            table,
            keys,
        })))
    }

    /// Whether the table has a verified unique key, so that a join to it may change nothing.
    pub fn may_omit(&self, table: &TableName) -> bool {
        self.keys
            .iter()
            .flat_map(|keys| &keys.checks)
            .any(|check| check.holds && check.unique_in.as_ref() == Some(table))
    }
}
