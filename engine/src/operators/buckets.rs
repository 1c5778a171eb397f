//! Rows divided by the hash of their keys, in memory while the budget allows and otherwise in a temporary file.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::ipc::reader::StreamDecoder;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SpillFile, SpillWriter};
use hydrofoil_conf::{Error, ErrorKind};

use super::budget::{Budget, Resources};
use super::columns::{Columns, bytes_of, compacted, joined, sliced, taken, used_bytes};
use super::key::{Key, hashes, mix};
use super::{BATCH_ROWS, mapped};

pub(super) const BUCKETS: usize = 128;

pub(super) struct Buckets {
    /// Each level divides the rows of one bucket of the level before it.
    level: u32,
    held: Vec<Vec<Columns>>,
    held_bytes: usize,
    written: Vec<Vec<Piece>>,
    output: Option<Output>,
    budget: Budget,
    resources: Resources,
}

/// Some rows of one bucket.
#[derive(Clone)]
pub(super) enum Piece {
    Held { columns: Columns, _budget: Arc<Budget> },
    Written { file: Arc<Source>, bytes: Range<u64>, rows: usize },
}

pub(super) struct Source {
    reader: File,
    /// Deletes the file when dropped.
    _file: Arc<dyn SpillFile>,
}

struct Output {
    source: Arc<Source>,
    writer: Box<dyn SpillWriter>,
    length: u64,
}

impl Buckets {
    pub fn new(level: u32, resources: &Resources) -> Self {
        Self {
            level,
            held: vec![Vec::new(); BUCKETS],
            held_bytes: 0,
            written: vec![Vec::new(); BUCKETS],
            output: None,
            budget: resources.budget(),
            resources: resources.clone(),
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// The first `keys` of the columns are the keys.
    pub fn add(&mut self, columns: &Columns, keys: usize) -> Result<()> {
        // Few enough that reordering them stays in the processor's cache.
        const ROWS_AT_ONCE: usize = 1 << 16;
        for start in (0..columns[0].len()).step_by(ROWS_AT_ONCE) {
            let part = sliced(columns, start, ROWS_AT_ONCE.min(columns[0].len() - start));
            let hashes = hashes(&Key::all(&part[..keys]), part[0].len());
            let buckets = mapped(&hashes, |hash| (mix(hash, (self.level + 2).into()) >> (64 - BUCKETS.ilog2())) as u32);
            let (starts, order) = super::sorted_by_id(&buckets, BUCKETS, 0..buckets.len() as u32);
            let sorted = taken(&part, &UInt32Array::from(order))?.iter().map(compacted).collect::<Result<Columns>>()?;
            self.held_bytes += bytes_of(&sorted);
            for (held, ends) in self.held.iter_mut().zip(starts.windows(2)).filter(|(_, ends)| ends[0] < ends[1]) {
                held.push(sliced(&sorted, ends[0] as usize, (ends[1] - ends[0]) as usize));
            }
        }
        if self.budget.try_hold(self.held_bytes) { Ok(()) } else { self.spill() }
    }

    pub fn spill(&mut self) -> Result<()> {
        for bucket in 0..BUCKETS {
            let mut parts = &std::mem::take(&mut self.held[bucket])[..];
            while !parts.is_empty() {
                let mut rows = 0;
                let is_needed = |part: &&Columns| {
                    rows += part[0].len();
                    rows - part[0].len() < BATCH_ROWS
                };
                let (now, later) = parts.split_at(parts.iter().take_while(is_needed).count());
                let piece = self.write(&joined(now)?)?;
                self.written[bucket].push(piece);
                parts = later;
            }
        }
        self.held_bytes = 0;
        self.budget.hold(0);
        Ok(())
    }

    /// The pieces of each bucket, from all of `parts`.
    pub fn merge(parts: impl IntoIterator<Item = Self>) -> Result<Vec<Vec<Piece>>> {
        let mut merged = vec![Vec::new(); BUCKETS];
        for Self { held, written, output, budget, .. } in parts {
            output.map(|mut output| output.writer.finish()).transpose()?;
            let budget = Arc::new(budget);
            for ((pieces, held), written) in merged.iter_mut().zip(held).zip(written) {
                pieces.extend(written);
                pieces.extend(held.into_iter().map(|columns| Piece::held(columns, &budget)));
            }
        }
        Ok(merged)
    }

    fn write(&mut self, columns: &Columns) -> Result<Piece> {
        let named = columns.iter().map(|column| Ok(("", compacted(column)?, true)));
        let batch = RecordBatch::try_from_iter_with_nullable(named.collect::<Result<Vec<_>>>()?)?;
        let mut encoder = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
        encoder.write(&batch)?;
        let encoded = encoder.into_inner()?;

        let output = match &mut self.output {
            Some(output) => output,
            none => none.insert(Output::create(&self.resources).map_err(cannot_spill)?),
        };
        output.writer.write_all(&encoded).map_err(cannot_spill)?;
        self.resources.spilled_bytes.add(encoded.len());
        let bytes = output.length..output.length + encoded.len() as u64;
        output.length = bytes.end;
        Ok(Piece::Written { file: Arc::clone(&output.source), bytes, rows: batch.num_rows() })
    }
}

impl Output {
    fn create(resources: &Resources) -> Result<Self> {
        let file = resources.task.runtime_env().disk_manager.create_tmp_file("spilling rows")?;
        let writer = file.open_writer()?;
        let reader = File::open(file.path().ok_or_else(|| internal_datafusion_err!("a spill file has no path"))?)?;
        Ok(Self { source: Arc::new(Source { reader, _file: file }), writer, length: 0 })
    }
}

fn cannot_spill(cause: impl std::fmt::Display) -> Error {
    let advice = "free some disk space, narrow the query, or raise query_memory in the config file";
    Error::new(
        ErrorKind::ResourceLimit,
        format!("cannot write to the data directory's spill folder; {advice}: {cause}"),
    )
}

impl Piece {
    pub fn held(columns: Columns, budget: &Arc<Budget>) -> Self {
        Self::Held { columns, _budget: Arc::clone(budget) }
    }

    /// Of its own rows, whatever they share memory with.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Held { columns, .. } => columns.iter().map(used_bytes).sum(),
            Self::Written { bytes, .. } => (bytes.end - bytes.start) as usize,
        }
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::Held { columns, .. } => columns[0].len(),
            Self::Written { rows, .. } => *rows,
        }
    }

    pub fn read(&self) -> Result<Columns> {
        match self {
            Self::Held { columns, .. } => Ok(columns.clone()),
            Self::Written { file, bytes, .. } => {
                let mut encoded = vec![0; (bytes.end - bytes.start) as usize];
                file.reader.read_exact_at(&mut encoded, bytes.start)?;
                let batch = StreamDecoder::new().decode(&mut Buffer::from_vec(encoded))?;
                let batch = batch.ok_or_else(|| internal_datafusion_err!("a spill file is cut short"))?;
                // Each column keeps the buffer of them all.
                batch.columns().iter().map(compacted).collect()
            }
        }
    }
}
