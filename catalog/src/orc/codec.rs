//! ORC's compression: chunks of at most a block, each after a three-byte header.

use bytes::Bytes;
use flate2::{Decompress, FlushDecompress, Status};
use hydrofoil_conf::{Error, ErrorKind, Result};
use orc_rust::proto::PostScript;

use super::{damaged_orc, lzo};
use crate::unreadable;

const DEFAULT_BLOCK_BYTES: u64 = 256 << 10;
const LARGEST_BLOCK_BYTES: u64 = 64 << 20;
const LARGEST_STREAM_BYTES: usize = i32::MAX as usize;
const LARGEST_MESSAGE_BYTES: usize = 256 << 20;

#[derive(Clone, Copy)]
pub struct OrcCodec {
    /// `None` in a file without chunks.
    inflate_block: Option<InflateBlock>,
    block_bytes: usize,
}

/// Fills the start of its second argument, and says how much. `None` if the chunk is damaged or does not fit.
type InflateBlock = fn(&[u8], &mut [u8]) -> Option<usize>;

impl OrcCodec {
    pub(super) fn new(script: &PostScript) -> Result<Self> {
        // By number, since the generated enumeration takes one that it does not know for no compression.
        let inflate_block: InflateBlock = match script.compression.unwrap_or_default() {
            0 => return Ok(Self { inflate_block: None, block_bytes: 0 }),
            1 => deflate,
            2 => |chunk, block| snap::raw::Decoder::new().decompress(chunk, block).ok(),
            3 => lzo::inflate,
            4 => |chunk, block| lz4_flex::block::decompress_into(chunk, block).ok(),
            5 => |chunk, block| zstd::bulk::decompress_to_buffer(chunk, block).ok(),
            6 => return Err(unreadable("ORC files compressed with Brotli")),
            other => return Err(unreadable(format_args!("ORC files with the codec number {other}"))),
        };
        match script.compression_block_size.unwrap_or(DEFAULT_BLOCK_BYTES) {
            bytes @ 1..=LARGEST_BLOCK_BYTES => {
                Ok(Self { inflate_block: Some(inflate_block), block_bytes: bytes as usize })
            }
            bytes => Err(damaged_orc(format_args!("it claims blocks of {bytes} bytes"))),
        }
    }

    /// The result shares no memory with `stored`, which may be part of a far larger read.
    pub fn stream(&self, stored: &[u8]) -> Result<Bytes> {
        self.inflate(stored, LARGEST_STREAM_BYTES).map(|bytes| bytes.into_boxed_slice().into())
    }

    pub fn message<M: prost::Message + Default>(&self, stored: &[u8]) -> Result<M> {
        M::decode(&self.inflate(stored, LARGEST_MESSAGE_BYTES)?[..]).map_err(damaged_orc)
    }

    fn inflate(&self, mut stored: &[u8], limit_bytes: usize) -> Result<Vec<u8>> {
        let too_large = || {
            let message = format!("part of it is over {} MiB; rewrite it with smaller stripes", limit_bytes >> 20);
            Error::new(ErrorKind::ResourceLimit, message)
        };
        let Some(inflate_block) = self.inflate_block else {
            return if stored.len() > limit_bytes { Err(too_large()) } else { Ok(stored.to_vec()) };
        };
        let (mut bytes, mut block, stored_bytes) = (Vec::new(), Vec::new(), stored.len());
        while !stored.is_empty() {
            let (is_plain, chunk) = next_chunk(&mut stored).ok_or_else(|| damaged_orc("a chunk is cut short"))?;
            let plain = if is_plain {
                chunk
            } else {
                block.resize(self.block_bytes, 0);
                let length = inflate_block(chunk, &mut block);
                &block[..length.ok_or_else(|| damaged_orc("a chunk does not decompress"))?]
            };
            if bytes.len() + plain.len() > limit_bytes {
                return Err(too_large());
            }
            if bytes.is_empty() {
                // The first chunk's ratio spares most of the copying that growth would take.
                const HIGHEST_TRUSTED_RATIO: usize = 16;
                let ratio = plain.len().div_ceil(chunk.len().max(1)).min(HIGHEST_TRUSTED_RATIO);
                bytes.reserve((ratio * stored_bytes).min(limit_bytes));
            }
            bytes.extend_from_slice(plain);
        }
        Ok(bytes)
    }
}

fn next_chunk<'a>(stored: &mut &'a [u8]) -> Option<(bool, &'a [u8])> {
    let &[low, middle, high] = stored.split_off(..3)? else { return None };
    let header = u32::from_le_bytes([low, middle, high, 0]);
    Some((header & 1 == 1, stored.split_off(..header as usize / 2)?))
}

fn deflate(chunk: &[u8], block: &mut [u8]) -> Option<usize> {
    let mut inflater = Decompress::new(false);
    let status = inflater.decompress(chunk, block, FlushDecompress::Finish).ok()?;
    (status == Status::StreamEnd).then(|| inflater.total_out() as usize)
}
