//! A text file that is compressed or cannot be split, read from its start one group of lines at a time.

use std::io::{self, BufRead, ErrorKind, Read};

use bytes::Bytes;
use bzip2::bufread::MultiBzDecoder;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use hydrofoil_catalog::TextCodec;
use hydrofoil_conf::{Error, Result};

use super::framing::{LONGEST_RECORD_BYTES, Source, line_starts, start_of_last, too_long};

const FETCHED_BYTES: u64 = 4 << 20;

pub(super) struct CompressedText {
    decoder: Decoder,
    fetched: u64,
    /// Uncompressed, and in no group yet. It starts with a line.
    text: Vec<u8>,
    is_at_end: bool,
    header_lines: usize,
    footer_lines: usize,
    group_bytes: usize,
    next_group: u64,
}

/// The bytes fetched so far. When they run out it would block, and each decoder goes on from there when read again.
#[derive(Default)]
struct Feed {
    bytes: Vec<u8>,
    position: usize,
    is_complete: bool,
}

enum Decoder {
    Plain(Feed),
    Bzip2(MultiBzDecoder<Feed>),
    Gzip(Box<MultiGzDecoder<Feed>>),
    Deflate(ZlibDecoder<Feed>),
    Zstd(zstd::Decoder<'static, Feed>),
    Blocks(HadoopBlocks),
}

/// Hadoop's framing of Snappy and LZ4: a block's uncompressed length, then chunks, each after its compressed length.
struct HadoopBlocks {
    feed: Feed,
    uncompress: fn(&[u8], &mut [u8]) -> io::Result<usize>,
    block: Vec<u8>,
    filled: usize,
    given: usize,
}

impl CompressedText {
    pub fn new(codec: Option<TextCodec>, header_lines: usize, footer_lines: usize, group_bytes: usize) -> Result<Self> {
        Ok(Self {
            decoder: Decoder::new(codec)?,
            fetched: 0,
            text: Vec::new(),
            is_at_end: false,
            header_lines,
            footer_lines,
            group_bytes,
            next_group: 0,
        })
    }

    /// Groups are asked for in order. The ones between are uncompressed and dropped.
    pub async fn group(&mut self, source: Source<'_>, number: u64) -> Result<Bytes> {
        loop {
            let text = self.next(source).await?;
            self.next_group += 1;
            if self.next_group > number {
                return Ok(text);
            }
            tokio::task::yield_now().await;
        }
    }

    /// For a reader that makes its own groups: at least `length` bytes, or else all that are left, and `true`.
    pub async fn peek(&mut self, source: Source<'_>, length: usize) -> Result<(&[u8], bool)> {
        self.fill(source, length).await?;
        Ok((&self.text, self.is_at_end))
    }

    pub fn consume(&mut self, length: usize) {
        self.text.drain(..length);
    }

    pub fn file_bytes(&mut self) -> u64 {
        self.fetched - self.decoder.feed().unread().len() as u64
    }

    pub fn is_finished(&self) -> bool {
        self.is_at_end && self.text.is_empty()
    }

    /// The cuts depend on the text alone, so that cached columns of one group always line up.
    async fn next(&mut self, source: Source<'_>) -> Result<Bytes> {
        let mut wanted = self.group_bytes;
        loop {
            self.fill(source, wanted).await?;
            let start = match self.header_lines {
                0 => Some(0),
                count => line_starts(&self.text).nth(count - 1),
            };
            // Before the end, the last line may be unfinished, and the ones before it may prove to be the footer.
            let end = start_of_last(&self.text, self.footer_lines + usize::from(!self.is_at_end));
            let lines = start.zip(end).map(|(start, end)| start..end).filter(|lines| !lines.is_empty());
            if self.is_at_end {
                return Ok(Bytes::from(std::mem::take(&mut self.text)).slice(lines.unwrap_or_default()));
            }
            if let Some(lines) = lines {
                self.header_lines = 0;
                let rest = self.text.split_off(lines.end);
                return Ok(Bytes::from(std::mem::replace(&mut self.text, rest)).slice(lines));
            }
            wanted = 2 * self.text.len();
            if self.text.len() >= LONGEST_RECORD_BYTES {
                return Err(too_long(source.file));
            }
        }
    }

    async fn fill(&mut self, source: Source<'_>, length: usize) -> Result<()> {
        while !self.is_at_end && self.text.len() < length {
            let missing = (length - self.text.len()) as u64;
            match (&mut self.decoder).take(missing).read_to_end(&mut self.text) {
                Ok(_) => self.is_at_end = self.text.len() < length,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    let end = source.file.size.min(self.fetched + FETCHED_BYTES);
                    let bytes = source.read(self.fetched..end).await?;
                    self.decoder.feed().push(&bytes, end == source.file.size);
                    self.fetched = end;
                }
                Err(cause) => {
                    return Err(Error::external(format!(
                        "file {} is damaged, or is not compressed as its name says: {cause}; restore it, or remove it \
                         from the table",
                        source.file
                    )));
                }
            }
        }
        Ok(())
    }
}

/// For a source that may block.
pub fn uncompressed(codec: TextCodec, source: impl BufRead) -> Result<impl Read> {
    struct Fed<S>(Decoder, S);

    impl<S: BufRead> Read for Fed<S> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            loop {
                match self.0.read(buffer) {
                    Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                    outcome => return outcome,
                }
                let bytes = self.1.fill_buf()?;
                let length = bytes.len();
                self.0.feed().push(bytes, length == 0);
                self.1.consume(length);
            }
        }
    }

    Ok(Fed(Decoder::new(Some(codec))?, source))
}

impl Decoder {
    fn new(codec: Option<TextCodec>) -> Result<Self> {
        let feed = Feed::default();
        let blocks = |feed, uncompress| {
            Decoder::Blocks(HadoopBlocks { feed, uncompress, block: Vec::new(), filled: 0, given: 0 })
        };
        Ok(match codec {
            None => Decoder::Plain(feed),
            Some(TextCodec::Bzip2) => Decoder::Bzip2(MultiBzDecoder::new(feed)),
            Some(TextCodec::Gzip) => Decoder::Gzip(Box::new(MultiGzDecoder::new(feed))),
            Some(TextCodec::Deflate) => Decoder::Deflate(ZlibDecoder::new(feed)),
            Some(TextCodec::Zstd) => Decoder::Zstd(zstd::Decoder::with_buffer(feed).map_err(Error::internal)?),
            Some(TextCodec::Snappy) => {
                blocks(feed, |chunk, block| Ok(snap::raw::Decoder::new().decompress(chunk, block)?))
            }
            Some(TextCodec::Lz4) => {
                blocks(feed, |chunk, block| lz4_flex::block::decompress_into(chunk, block).map_err(io::Error::other))
            }
        })
    }

    fn feed(&mut self) -> &mut Feed {
        match self {
            Self::Plain(feed) => feed,
            Self::Bzip2(decoder) => decoder.get_mut(),
            Self::Gzip(decoder) => decoder.get_mut(),
            Self::Deflate(decoder) => decoder.get_mut(),
            Self::Zstd(decoder) => decoder.get_mut(),
            Self::Blocks(decoder) => &mut decoder.feed,
        }
    }
}

impl Read for Decoder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(feed) => feed.read(buffer),
            Self::Bzip2(decoder) => decoder.read(buffer),
            Self::Gzip(decoder) => decoder.read(buffer),
            Self::Zstd(decoder) => decoder.read(buffer),
            Self::Blocks(decoder) => decoder.read(buffer),
            // Hadoop reads on into a stream that follows the first.
            Self::Deflate(decoder) => loop {
                let length = decoder.read(buffer)?;
                if length > 0 || buffer.is_empty() || decoder.get_mut().fill_buf()?.is_empty() {
                    return Ok(length);
                }
                let feed = std::mem::take(decoder.get_mut());
                decoder.reset(feed);
            },
        }
    }
}

impl Read for HadoopBlocks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.given == self.filled {
            let is_between_blocks = self.filled == self.block.len();
            if is_between_blocks && self.feed.fill_buf()?.is_empty() {
                return Ok(0);
            }
            let length = self.feed.peek(4)?.iter().fold(0, |length, byte| length << 8 | usize::from(*byte));
            if length > LONGEST_RECORD_BYTES {
                return Err(io::Error::other("it lacks Hadoop's block framing"));
            }
            if is_between_blocks {
                (self.block, self.filled, self.given) = (vec![0; length], 0, 0);
                self.feed.consume(4);
            } else {
                self.filled += (self.uncompress)(&self.feed.peek(4 + length)?[4..], &mut self.block[self.filled..])?;
                self.feed.consume(4 + length);
            }
        }
        let length = (&self.block[self.given..self.filled]).read(buffer)?;
        self.given += length;
        Ok(length)
    }
}

impl Feed {
    fn push(&mut self, bytes: &[u8], is_last: bool) {
        self.bytes.drain(..std::mem::take(&mut self.position));
        self.bytes.extend_from_slice(bytes);
        self.is_complete = is_last;
    }

    fn unread(&self) -> &[u8] {
        &self.bytes[self.position..]
    }

    fn peek(&self, length: usize) -> io::Result<&[u8]> {
        let lack = if self.is_complete { ErrorKind::UnexpectedEof } else { ErrorKind::WouldBlock };
        self.unread().get(..length).ok_or(lack.into())
    }
}

impl Read for Feed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

impl BufRead for Feed {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread().is_empty() && !self.is_complete {
            Err(ErrorKind::WouldBlock.into())
        } else {
            Ok(self.unread())
        }
    }

    fn consume(&mut self, length: usize) {
        self.position += length;
    }
}
