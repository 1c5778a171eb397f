//! Reads row groups: prunes, filters, and only then loads the columns to return.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::{Field, FieldRef};
use datafusion::physical_expr::{PhysicalExpr, split_conjunction};
use datafusion::physical_expr_common::physical_expr::snapshot_physical_expr;
use datafusion::physical_plan::metrics::Count;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use hydrofoil_cache::DecodedKey;
use hydrofoil_catalog::{ColumnBounds, Predicate};
use hydrofoil_conf::{Optimization, Result};

use super::Scan;
use super::conform::absent;
use super::deletes::{DeleteReader, surviving};
use super::description::Morsel;
use super::filter::{Filter, repeated};
use super::indexes::{Skipped, both};
use super::join_filters::JoinFilters;
use super::open_file::{OpenFile, RowGroups};
use super::packed::{Packed, PackedRows};
use super::parquet_file::{BATCH_ROWS, Chunk};
use super::row_number::{is_row_number, row_numbers};
use super::selection::Selection;
use super::stripes::OwnStripes;

pub(super) struct Reader {
    scan: Scan,
    join_filters: JoinFilters,
    /// From a top-N above. They only save work, so one that rejects little is skipped.
    runtime_filters: Vec<RuntimeFilter>,
    deletes: DeleteReader,
    counters: Counters,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Counters {
    pub files_read: Count,
    pub row_groups_read: Count,
    pub rows_read: Count,
    pub skipped: Arc<Skipped>,
}

struct RuntimeFilter {
    expression: Arc<dyn PhysicalExpr>,
    row_groups_to_skip: AtomicUsize,
}

/// `rows` are ordered, and counted from the start of the row group.
#[derive(Clone)]
pub(super) struct RowGroupTask {
    file: OpenFile,
    group: usize,
    rows: Vec<Range<usize>>,
}

#[derive(Default)]
pub(super) struct Tasks {
    pub first: Vec<RowGroupTask>,
    later: Option<BoxStream<'static, Result<Arc<dyn RowGroups>>>>,
}

/// Rows that lie in one of the row group's cached arrays.
struct Piece {
    rows: Range<usize>,
    selection: Selection,
}

enum Loaded {
    Stored(Chunk),
    /// A partition value, a default or NULL, as long as the longest piece.
    Repeated(Packed),
}

impl Reader {
    pub fn new(scan: Scan, runtime_filters: Vec<Arc<dyn PhysicalExpr>>, counters: &Counters) -> Self {
        let runtime_filter = |expression| RuntimeFilter { expression, row_groups_to_skip: 0.into() };
        Self {
            deletes: DeleteReader::new(&scan.files, &scan.cache),
            scan,
            join_filters: JoinFilters::default(),
            runtime_filters: runtime_filters.into_iter().map(runtime_filter).collect(),
            counters: counters.clone(),
        }
    }

    pub fn with_join_filters(self, join_filters: JoinFilters) -> Self {
        Self { join_filters, ..self }
    }

    pub fn scan(&self) -> &Scan {
        &self.scan
    }

    /// The morsel's row groups that statistics and the sort-key index cannot rule out.
    pub async fn open(&self, morsel: Morsel) -> Result<Tasks> {
        let description = &self.scan.description;
        let runtime = self.runtime_filters.iter().map(|filter| self.current(filter)).collect::<Result<Vec<_>>>()?;
        let runtime = Predicate::And(runtime.iter().flatten().map(Filter::predicate).collect());
        let joined = self.join_filters.predicate();
        let (skipped, uses_bounds) = (&self.counters.skipped, self.scan.request.enabled.has(Optimization::ZoneMaps));
        if uses_bounds && !(morsel.split.may_match(&runtime) && morsel.split.may_match(joined)) {
            let rows = morsel.split.row_count.filter(|_| morsel.bytes.start == 0);
            skipped.add(Optimization::ZoneMaps, rows.unwrap_or(0) as usize);
            return Ok(Tasks::default());
        }
        let file = OpenFile::open(&self.scan, &morsel).await?;
        self.counters.files_read.add(usize::from(morsel.bytes.start == 0));

        let matching = self.scan.sorted_rows(&file);
        let mut tasks = Vec::new();
        for (group, place) in
            file.row_groups().iter().enumerate().filter(|(_, place)| morsel.bytes.contains(&place.first_byte))
        {
            let within = |range: &Range<usize>| {
                let clamp = |row: usize| row.clamp(place.rows.start, place.rows.end) - place.rows.start;
                Some(clamp(range.start)..clamp(range.end)).filter(|rows| !rows.is_empty())
            };
            let rows: Vec<_> = matching.iter().filter_map(within).collect();
            let bounds = |column| match morsel.split.constant(column) {
                Some(_) => morsel.split.column_bounds(column),
                None => file.bounds(group, description.table_schema.field(column)),
            };
            if self
                .stripes()
                .is_some_and(|own| !own.takes(&bounds(own.column), &morsel.split.column_bounds(own.column)))
            {
                continue;
            }
            let (count, tests) = (rows.iter().map(Range::len).sum(), [&description.predicate, &runtime, joined]);
            skipped.add(Optimization::PrefixIndex, place.rows.len() - count);
            if count > 0 && (!uses_bounds || tests.iter().all(|each| each.may_match(&bounds))) {
                tasks.push(RowGroupTask { file: file.clone(), group, rows });
            } else {
                skipped.add(Optimization::ZoneMaps, count);
            }
        }
        let later = if let OpenFile::Other(file) = &file { file.later_parts() } else { None };
        Ok(Tasks { first: tasks, later })
    }

    /// Rows are unpacked as the batches are asked for, so that they are still in the processor's cache when used.
    pub async fn read(&self, task: RowGroupTask) -> Result<impl Iterator<Item = Result<PackedRows>> + use<>> {
        let mut loaded = HashMap::new();
        let mut pieces = self.select(&task, &mut loaded).await?;
        for filter in &self.runtime_filters {
            self.apply_runtime_filter(filter, &task, &mut loaded, &mut pieces).await?;
        }
        if !pieces.is_empty() {
            self.load(&task, &self.scan.description.projection, &mut loaded).await?;
        }

        let (request, mut pieces) = (Arc::clone(&self.scan.request), pieces.into_iter());
        let mut next_batch = move || {
            let (mut small, mut rows) = (Vec::new(), 0);
            while rows < BATCH_ROWS / 16
                && let Some(piece) = pieces.next()
            {
                let columns = piece.selection.apply(piece.columns(&loaded, &request.projection))?;
                small.push(PackedRows { columns, count: piece.selection.count() });
                rows += piece.selection.count();
            }
            if small.len() < 2 {
                return Ok(small.pop());
            }
            let batches = small.into_iter().map(|rows| rows.unpack(&request.output_schema));
            Ok(Some(concat_batches(&request.output_schema, &batches.collect::<Result<Vec<_>>>()?)?.into()))
        };
        Ok(std::iter::from_fn(move || next_batch().transpose()))
    }

    /// The pieces that have rows left after deletes and the scan's own filters.
    async fn select(&self, task: &RowGroupTask, loaded: &mut HashMap<usize, Loaded>) -> Result<Vec<Piece>> {
        let mut indexed = None;
        if matches!(&task.file, OpenFile::Parquet(file) if file.has_index_blocks()) {
            let rows = self.scan.indexed_rows((&task.file, task.group), &task.rows, &self.counters.skipped);
            indexed = Box::pin(rows).await?;
        }
        if let Some(own) = self.stripes() {
            indexed = both(indexed, Box::pin(self.own_rows(own, task, loaded)).await?);
        }
        let wanted = |rows: Range<usize>| {
            let wanted = indexed.as_ref().map(|wanted| wanted.slice(rows.start, rows.len()));
            let count = wanted.as_ref().map_or(rows.len(), BooleanBuffer::count_set_bits);
            self.counters.rows_read.add(count);
            (count > 0).then_some((rows, wanted))
        };
        let wanted: Vec<_> = task.rows.iter().flat_map(cut_at_batches).filter_map(wanted).collect();
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        self.counters.row_groups_read.add(1);

        let deleted = task.file.deleted_rows(task.group, &self.deletes).await?;
        let Range { start: first_row, end } = task.file.row_groups()[task.group].rows;
        if deleted.iter().any(|rows| rows.contains_range(first_row as u32..end as u32)) {
            return Ok(Vec::new());
        }
        let piece = |(rows, wanted): (Range<usize>, Option<BooleanBuffer>)| {
            let alive = surviving(&deleted, first_row + rows.start, rows.len());
            Piece { selection: wanted.iter().fold(alive, Selection::and), rows }
        };
        let pieces: Vec<Piece> = wanted.into_iter().map(piece).collect();

        let filters = self.scan.filters.iter().filter(|filter| !filter.is_decided_by(task.file.split()));
        let (dear, cheap): (Vec<_>, Vec<_>) = filters.partition(|filter| filter.is_dear);
        let mut pieces = self.apply(&cheap, task, loaded, pieces).await?;
        for filter in self.join_filters.worth_applying() {
            let before = selected_rows(&pieces);
            if before > 0 {
                self.load(task, &[filter.column], loaded).await?;
                pieces = narrow(pieces, |piece| {
                    let column = piece.columns(loaded, &[filter.column]).swap_remove(0);
                    filter.refine(piece.selection, column)
                })?;
                filter.note(before, selected_rows(&pieces));
            }
        }
        self.apply(&dear, task, loaded, pieces).await
    }

    fn stripes(&self) -> Option<&OwnStripes> {
        self.scan.description.share.as_ref()?.stripes.as_ref()
    }

    /// A bit for each row of the group, unless all are this worker's.
    async fn own_rows(
        &self,
        own: &OwnStripes,
        task: &RowGroupTask,
        loaded: &mut HashMap<usize, Loaded>,
    ) -> Result<Option<BooleanBuffer>> {
        if own.takes_all(&task.bounds(self.scan.description.table_schema.field(own.column))) {
            return Ok(None);
        }
        self.load(task, &[own.column], loaded).await?;
        Ok(Some(match &loaded[&own.column] {
            Loaded::Stored(arrays) => own.rows(arrays.iter().cloned())?,
            Loaded::Repeated(value) => {
                let is_own = own.rows([value.clone()])?.value(0);
                BooleanBuffer::collect_bool(task.file.row_groups()[task.group].rows.len(), |_| is_own)
            }
        }))
    }

    async fn apply(
        &self,
        filters: &[&Filter],
        task: &RowGroupTask,
        loaded: &mut HashMap<usize, Loaded>,
        pieces: Vec<Piece>,
    ) -> Result<Vec<Piece>> {
        if filters.is_empty() || pieces.is_empty() {
            return Ok(pieces);
        }
        let columns: Vec<usize> = filters.iter().flat_map(|filter| filter.columns.iter().copied()).collect();
        self.load(task, &columns, loaded).await?;
        let are_packed = self.scan.request.enabled.has(Optimization::PackedFilters);
        filters.iter().try_fold(pieces, |pieces, filter| match are_packed {
            true => refine(pieces, filter, loaded),
            false => narrow(pieces, |piece| {
                let columns = piece.columns(loaded, &filter.columns);
                filter.refine_unpacked(piece.selection, columns)
            }),
        })
    }

    async fn apply_runtime_filter(
        &self,
        filter: &RuntimeFilter,
        task: &RowGroupTask,
        loaded: &mut HashMap<usize, Loaded>,
        pieces: &mut Vec<Piece>,
    ) -> Result<()> {
        // A top-N filter tightens as the query runs, so a weak filter is tried again.
        const ROW_GROUPS_BETWEEN_TRIES: usize = 16;
        let skip = |left: usize| left.checked_sub(1);
        if pieces.is_empty()
            || filter.row_groups_to_skip.fetch_update(Ordering::Relaxed, Ordering::Relaxed, skip).is_ok()
        {
            return Ok(());
        }
        let before = selected_rows(pieces);
        if let Some(conjunct) = self.current(filter)?.pop().filter(|conjunct| !conjunct.reads_floats()) {
            self.load(task, &conjunct.columns, loaded).await?;
            *pieces = refine(std::mem::take(pieces), &conjunct, loaded)?;
        }
        if selected_rows(pieces) > before / 2 {
            filter.row_groups_to_skip.store(ROW_GROUPS_BETWEEN_TRIES, Ordering::Relaxed);
        }
        Ok(())
    }

    fn current(&self, filter: &RuntimeFilter) -> Result<Vec<Filter>> {
        let (output, projection) = (&self.scan.request.output_schema, &self.scan.description.projection);
        let expression = snapshot_physical_expr(Arc::clone(&filter.expression))?;
        split_conjunction(&expression)
            .into_iter()
            .map(|conjunct| Filter::over_output(Arc::clone(conjunct), output, projection))
            .collect()
    }

    async fn load(&self, task: &RowGroupTask, columns: &[usize], loaded: &mut HashMap<usize, Loaded>) -> Result<()> {
        let longest_piece = task.rows.iter().map(Range::len).max().unwrap_or(0).min(BATCH_ROWS);
        let (mut stored_columns, mut wanted) = (Vec::new(), Vec::new());
        for &column in columns {
            if loaded.contains_key(&column) || stored_columns.contains(&column) {
                continue;
            }
            let field = &self.scan.description.table_schema.fields()[column];
            if let Some(value) = task.file.split().constant(column) {
                loaded.insert(column, Loaded::Repeated(Packed::new(repeated(value, field, longest_piece)?)));
            } else if is_row_number(field) {
                loaded.insert(column, Loaded::Stored(row_numbers(&task.file.row_groups()[task.group].rows)));
            } else if let Some(position) = task.file.position_of(column, field)? {
                stored_columns.push(column);
                wanted.push((position, field));
            } else {
                let values = absent(field, &task.file.split().binding, longest_piece)?;
                loaded.insert(column, Loaded::Repeated(Packed::plain(values)));
            }
        }
        let chunks = task.file.columns(task.group, &wanted).await?;
        loaded.extend(stored_columns.into_iter().zip(chunks.into_iter().map(Loaded::Stored)));
        Ok(())
    }
}

impl RowGroupTask {
    pub fn row_count(&self) -> usize {
        self.rows.iter().map(Range::len).sum()
    }

    /// In all the row groups that were opened with it.
    pub fn file_rows(&self) -> usize {
        self.file.row_groups().iter().map(|group| group.rows.len()).sum()
    }

    pub fn bounds(&self, field: &Field) -> ColumnBounds {
        self.file.bounds(self.group, field)
    }

    /// Equal identities mean equal rows.
    pub fn identity(&self) -> DecodedKey {
        let (split, group) = (self.file.split(), &self.file.row_groups()[self.group]);
        DecodedKey::new((&split.file, split.identity(), group.first_byte, &group.rows, &self.rows))
    }

    /// An estimate. Columns are decoded whole, however few rows are wanted.
    pub fn decoded_bytes(&self, columns: &[FieldRef]) -> usize {
        const BYTES_FOR_A_VALUE: usize = 16;
        let least = self.file.row_groups()[self.group].rows.len().saturating_mul(BYTES_FOR_A_VALUE);
        let bytes = |field: &FieldRef| match &self.file {
            OpenFile::Parquet(file) => file.uncompressed_bytes(self.group, field).max(least),
            OpenFile::Other(_) => least,
        };
        columns.iter().map(bytes).fold(0, usize::saturating_add)
    }
}

impl Tasks {
    pub fn into_stream(self) -> impl Stream<Item = Result<RowGroupTask>> {
        let whole = |part: Arc<dyn RowGroups>| {
            let rows = part.row_groups().iter().map(|group| 0..group.rows.len()).collect();
            RowGroupTask { file: OpenFile::Other(part), group: 0, rows }
        };
        let later = self.later.map(|parts| parts.map_ok(whole).boxed());
        stream::iter(self.first).map(Ok).chain(stream::iter(later).flatten())
    }
}

impl Piece {
    fn columns(&self, loaded: &HashMap<usize, Loaded>, columns: &[usize]) -> Vec<Packed> {
        let slice = |column| {
            let (array, offset) = match &loaded[column] {
                Loaded::Stored(arrays) => (&arrays[self.rows.start / BATCH_ROWS], self.rows.start % BATCH_ROWS),
                Loaded::Repeated(array) => (array, 0),
            };
            let is_whole = array.stored.len() == self.rows.len();
            if is_whole { array.clone() } else { array.with_stored(array.stored.slice(offset, self.rows.len())) }
        };
        columns.iter().map(slice).collect()
    }
}

fn cut_at_batches(rows: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let Range { start, end } = *rows;
    let batches = (start / BATCH_ROWS..end.div_ceil(BATCH_ROWS)).map(|batch| batch * BATCH_ROWS);
    batches.map(move |first| first.max(start)..end.min(first + BATCH_ROWS)).filter(|rows| !rows.is_empty())
}

fn refine(pieces: Vec<Piece>, filter: &Filter, loaded: &HashMap<usize, Loaded>) -> Result<Vec<Piece>> {
    narrow(pieces, |piece| {
        let columns = piece.columns(loaded, &filter.columns);
        filter.refine(piece.selection, columns)
    })
}

/// Drops the pieces that are left with no rows.
fn narrow(pieces: Vec<Piece>, mut select: impl FnMut(Piece) -> Result<Selection>) -> Result<Vec<Piece>> {
    let mut left = Vec::with_capacity(pieces.len());
    for piece in pieces {
        let (rows, selection) = (piece.rows.clone(), select(piece)?);
        if selection.count() > 0 {
            left.push(Piece { rows, selection });
        }
    }
    Ok(left)
}

fn selected_rows(pieces: &[Piece]) -> usize {
    pieces.iter().map(|piece| piece.selection.count()).sum()
}
