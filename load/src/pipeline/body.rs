//! Uncompresses a stream of text and cuts it between records, on a thread of its own.

use std::io::{self, BufRead, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use hydrofoil_catalog::{RowEnd, TextCodec};
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::text::{CsvParser, CsvRows, JsonParser, Window, uncompressed};
use hydrofoil_tables::Table;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::json_path::Step;
use super::{Content, Origin, PIECE_BYTES, Piece, Pieces, Tally, json, most_piece_rows};
use crate::options::{Format, Options};

/// It must end with an error unless it is whole.
pub type Body = BoxStream<'static, Result<Bytes>>;

#[derive(Debug, Clone, Copy)]
pub enum Codec {
    Text(TextCodec),
    Lz4Frame,
}

/// `None` marks the end, so that a thread that dies is not taken for the end of the text.
type Sender = mpsc::Sender<Result<Option<Content>>>;

enum Cutter {
    Csv { parser: CsvParser, is_first: bool, may_end_rows_with_cr: bool },
    Json { parser: JsonParser, root: Option<Vec<Step>> },
}

pub fn cut(
    body: Body,
    (table, options): (&Table, &Options),
    codec: Option<Codec>,
    origin: Arc<Origin>,
    tally: &Arc<Tally>,
) -> Pieces {
    let cutter = match options.format {
        Format::Json => {
            Cutter::Json { parser: JsonParser::new(options.envelope().is_some()), root: options.json.root.clone() }
        }
        _ => Cutter::Csv {
            parser: CsvParser { width: has_one_field(table, options).then_some(1), ..CsvParser::new(&options.csv) },
            is_first: true,
            may_end_rows_with_cr: !options.is_row_end_chosen,
        },
    };
    let ((sender, receiver), rows) = (mpsc::channel(1), most_piece_rows(table));
    let (runtime, tally) = (Handle::current(), Arc::clone(tally));
    let source = Blocking { body: body.fuse().boxed(), unread: Bytes::new(), runtime, sender: sender.clone(), tally };
    // Not one of the runtime's blocking threads, which slow clients could use up.
    let thread = std::thread::Builder::new().name("load".to_owned()).spawn(move || {
        let outcome = match codec {
            None => cutter.run(source, rows, &sender),
            Some(Codec::Text(codec)) => uncompressed(codec, source).and_then(|text| cutter.run(text, rows, &sender)),
            Some(Codec::Lz4Frame) => cutter.run(Lz4Frames { between: Some(source), within: None }, rows, &sender),
        };
        _ = sender.blocking_send(outcome.map(|()| None));
    });
    if let Err(cause) = thread {
        return stream::iter([Err(Error::external(format!("cannot start a thread: {cause}; try again")))]).boxed();
    }
    let next = |(mut receiver, origin): (mpsc::Receiver<Result<Option<Content>>>, Arc<Origin>)| async move {
        let content = receiver.recv().await.ok_or_else(|| Error::internal("the reader of a load died"))?;
        let content = content.map_err(|error| origin.blame(error))?;
        Ok(content.map(|content| (Piece { origin: Arc::clone(&origin), content }, (receiver, origin))))
    };
    stream::try_unfold((receiver, origin), next).fuse().boxed()
}

/// As far as is known before any row is read.
fn has_one_field(table: &Table, options: &Options) -> bool {
    let listed = options.columns.iter().filter(|item| item.expression.is_none()).count();
    options.format == Format::Csv && (listed == 1 || listed == 0 && table.writable_columns().count() == 1)
}

impl Cutter {
    fn run(mut self, mut source: impl Read, most_rows: usize, sender: &Sender) -> Result<()> {
        let (mut buffer, mut taken, mut line, mut is_start) = (Vec::new(), 0, 1, true);
        let (mut wanted, mut most_marks) = (PIECE_BYTES, most_rows);
        loop {
            let missing = wanted.saturating_sub(buffer.len() - taken);
            if missing > 0 {
                buffer.drain(..std::mem::take(&mut taken));
                buffer.reserve(missing);
            }
            let has_ended = (&mut source).take(missing as u64).read_to_end(&mut buffer).map_err(unreadable)? < missing;
            if std::mem::take(&mut is_start) {
                taken = Window::mark_bytes(&buffer);
            }
            let text = &buffer[taken..];
            let end = self.record_marks(text).nth(most_marks).unwrap_or(text.len());
            let is_last = has_ended && end == text.len();
            let (content, length, next_line) = self.cut(&Window::new(&text[..end], is_last, line)?)?;
            let send = |content| sender.blocking_send(Ok(Some(content))).is_ok();
            let is_sent = match (content, &self) {
                (Some(Content::Json(documents)), Self::Json { root: Some(root), .. }) if most_marks > most_rows => {
                    let is_sent = json::divided(&documents, root, most_rows).map(|mut parts| parts.all(send));
                    is_sent.unwrap_or_else(|| send(Content::Json(documents)))
                }
                (content, _) => content.is_none_or(send),
            };
            if !is_sent || is_last {
                return Ok(());
            }
            (wanted, most_marks) = match length {
                0 if end < text.len() => (wanted, 2 * most_marks),
                0 => (Window::widened(text.len(), line)?, most_marks),
                _ => (PIECE_BYTES, most_rows),
            };
            (taken, line) = (taken + length, next_line);
        }
    }

    /// The offsets of bytes of which each record has at least one.
    fn record_marks<'a>(&self, text: &'a [u8]) -> impl Iterator<Item = usize> + use<'a> {
        let (first, second) = match self {
            Self::Json { .. } => (b'{', b'{'),
            Self::Csv { parser, .. } => match &parser.dialect.row_end {
                RowEnd::Text(end) => (end.as_bytes()[0], end.as_bytes()[0]),
                _ => (b'\r', b'\n'),
            },
        };
        memchr::memchr2_iter(first, second, text)
    }

    /// With the length of the text that it takes up, and the line that follows.
    fn cut(&mut self, window: &Window) -> Result<(Option<Content>, usize, usize)> {
        match self {
            Self::Json { parser, .. } => {
                let (objects, length) = parser.parse(window)?;
                Ok((Some(Content::Json(objects)), length, window.line_at(length)))
            }
            Self::Csv { parser, is_first, may_end_rows_with_cr } => {
                if std::mem::take(may_end_rows_with_cr) && !window.text.contains('\n') && window.text.contains('\r') {
                    parser.dialect.row_end = RowEnd::AnyBreak;
                }
                if !*is_first && let Some((length, line)) = parser.skip(window) {
                    let content = Content::CsvText(window.text[..length].to_owned(), window.first_line);
                    return Ok((Some(content), length, line));
                }
                let mut rows = CsvRows::default();
                let (length, line) = parser.parse(window, &mut rows)?;
                Ok(((!rows.rows.is_empty()).then(|| Content::CsvRows(rows, std::mem::take(is_first))), length, line))
            }
        }
    }
}

fn unreadable(cause: io::Error) -> Error {
    cause.downcast::<Error>().unwrap_or_else(|cause| {
        Error::invalid(format!("cannot uncompress the data: {cause}; check that it is whole, and its \"compression\""))
    })
}

struct Blocking {
    body: Body,
    unread: Bytes,
    runtime: Handle,
    sender: Sender,
    tally: Arc<Tally>,
}

impl BufRead for Blocking {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() {
            let next = self.runtime.block_on(async {
                tokio::select! {
                    next = self.body.next() => next,
                    () = self.sender.closed() => Some(Err(Error::internal("the load has ended"))),
                }
            });
            let Some(bytes) = next else { break };
            self.unread = bytes.map_err(io::Error::other)?;
            self.tally.add_bytes(self.unread.len() as u64);
        }
        Ok(&self.unread)
    }

    fn consume(&mut self, length: usize) {
        self.unread.advance(length);
    }
}

impl Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// The library's reader ends quietly after one frame, and also within a frame that is cut short.
struct Lz4Frames {
    between: Option<Blocking>,
    within: Option<lz4::Decoder<Blocking>>,
}

impl Read for Lz4Frames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(mut source) = self.between.take()
                && !source.fill_buf()?.is_empty()
            {
                self.within = Some(lz4::Decoder::new(source)?);
            }
            let Some(mut frame) = self.within.take() else { return Ok(0) };
            let length = frame.read(buffer)?;
            if length > 0 || buffer.is_empty() {
                self.within = Some(frame);
                return Ok(length);
            }
            let (source, outcome) = frame.finish();
            outcome.map_err(|_| io::ErrorKind::UnexpectedEof)?;
            self.between = Some(source);
        }
    }
}
