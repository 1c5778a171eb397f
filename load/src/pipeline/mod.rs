//! The one way from a source to a write: bytes, records, source columns, expressions and WHERE, and `fit`.
//!
//! A source is cut into pieces of about a megabyte. All cores convert them, and they reach the write in their order.

mod body;
mod changes;
mod convert;
mod csv;
mod debezium;
mod expression;
mod files;
mod json;
mod json_path;
mod mapping;
mod on_workers;
mod tally;
mod unread;

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::text::{CsvRows, JsonObjects};
use hydrofoil_engine::{BatchStream, Engine};
use hydrofoil_tables::{Table, Tables, Write};

pub use self::body::{Body, Codec, cut};
pub use self::changes::Envelope;
pub use self::files::{TextFile, cut_files};
pub use self::json::JsonOptions;
pub use self::mapping::{Fields, Mapping};
pub use self::on_workers::{Input, add_on_workers, read_writer};
pub use self::tally::{Counts, Tally};
use crate::options::{Format, Options};

pub const PIECE_BYTES: usize = 1 << 20;
const PIECE_VALUES: usize = 512 << 10;

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZeroUsize::get));

pub type Pieces = BoxStream<'static, Result<Piece>>;

pub struct Piece {
    pub origin: Arc<Origin>,
    pub content: Content,
}

#[derive(Default)]
pub struct Origin {
    /// A file or a partition. A request's body has no name.
    pub name: Option<String>,
    /// One for each of the options' `path_columns`, unless the content has them.
    pub path_values: Vec<Option<String>>,
}

pub enum Content {
    /// Whole rows, and the line of the first.
    CsvText(String, usize),
    /// With whether they are the first of their file.
    CsvRows(CsvRows, bool),
    Json(JsonObjects),
    /// Some of the objects at the root of one large document, with its line.
    JsonRows(Vec<(usize, String)>),
    /// Each after its offset.
    Messages(Vec<(i64, Bytes)>),
    /// The mapping's used fields.
    Typed(RecordBatch),
}

/// A line or an offset, and the text that is there.
type Record<'a> = (usize, &'a str);

/// The rows of a piece, before any expression.
#[derive(Default)]
struct Source<'a> {
    rows: usize,
    /// One for each used field of the file.
    columns: Vec<ArrayRef>,
    /// For each of those, where a JSON object lacks the key. Empty for other formats.
    absent: Vec<BooleanArray>,
    /// One for each row, or none if the file has no text.
    records: Vec<Record<'a>>,
    /// Those that made no row, and why.
    refused: Vec<(Record<'a>, String)>,
    /// How many change records were of other tables.
    unselected: usize,
}

impl Origin {
    fn blame(&self, error: Error) -> Error {
        self.name.iter().fold(error, Error::context)
    }
}

/// A short record still becomes a value in each of the table's columns.
pub fn most_piece_rows(table: &Table) -> usize {
    PIECE_VALUES / table.columns().len()
}

/// Adds a body of text to a write. The caller then checks the tally.
pub async fn add_body(
    tables: &Arc<Tables>,
    write: &mut Write,
    (table, options): (Table, Options),
    body: Body,
    tally: &Arc<Tally>,
) -> Result<()> {
    if options.format != Format::CsvWithNames {
        // First, so that a mistake in the options costs no upload.
        let mapping = Mapping::new(tables, table, options, Fields::Listed)?;
        let pieces = cut(body, (&mapping.table, &mapping.options), mapping.options.codec, Arc::default(), tally);
        return add(tables, write, mapping, pieces, tally).await;
    }
    let mut pieces = cut(body, (&table, &options), options.codec, Arc::default(), tally);
    let Some(mut first) = pieces.try_next().await? else { return Ok(()) };
    let Content::CsvRows(rows, _) = &mut first.content else { return Err(Error::internal("a header was not parsed")) };
    let names = csv::take_names(rows, &table, &options)?;
    let mapping = Mapping::new(tables, table, options, Fields::Named(names))?;
    add(tables, write, mapping, stream::iter([Ok(first)]).chain(pieces).boxed(), tally).await
}

pub async fn add(
    tables: &Arc<Tables>,
    write: &mut Write,
    mapping: Mapping,
    pieces: Pieces,
    tally: &Arc<Tally>,
) -> Result<()> {
    let mapping = Arc::new(mapping);
    let batches = converted(&tables.engine, Arc::clone(&mapping), pieces, tally);
    write.add(&mapping.table, batches, mapping.write.clone()).await.map(drop)
}

fn converted(engine: &Arc<Engine>, mapping: Arc<Mapping>, pieces: Pieces, tally: &Arc<Tally>) -> BatchStream {
    let (engine, tally) = (Arc::clone(engine), Arc::clone(tally));
    let converted = pieces.map_ok(move |piece| {
        let mapping = Arc::clone(&mapping);
        let work =
            engine.threads().spawn_blocking(move || mapping.convert(&piece).map_err(|error| piece.origin.blame(error)));
        async { work.await.map_err(Error::internal)? }
    });
    // A load that is sure to fail reads on, to count and list its rejected rows.
    let batches = converted.try_buffered(*CORES + 1).try_filter_map(move |converted| {
        tally.add(converted.counts, converted.rejections);
        future::ok(Some(converted.rows).filter(|rows| rows.num_rows() > 0 && !tally.is_doomed()))
    });
    batches.boxed()
}
