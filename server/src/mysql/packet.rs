//! Framing, and the fields inside a packet. A payload travels in numbered chunks of at most 16 MB.

use std::time::Duration;

use bytes::BytesMut;
use hydrofoil_session::Encryption;
use mysql_common::io::ParseBuf;
use mysql_common::proto::codec::{ChunkDecoder, ChunkInfo, packet_to_chunks};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;

use super::error::{Code, Fault, Result};

const READ_BYTES: usize = 8 << 10;
/// A reply below this size leaves in one write. A longer one is sent whenever this much is waiting.
const FLUSH_BYTES: usize = 64 << 10;
/// A buffer that one huge packet stretched past this size is given back.
const KEPT_BUFFER_BYTES: usize = 1 << 20;

/// The two directions of a socket, with or without TLS.
pub(super) type Input = Box<dyn AsyncRead + Send + Sync + Unpin>;
pub(super) type Output = Box<dyn AsyncWrite + Send + Sync + Unpin>;

/// Shakes hands, and from then on encrypts both directions. After a failure, neither reaches the client.
pub(super) async fn start_tls(
    reader: &mut PacketReader<Input>,
    writer: &mut PacketWriter<Output>,
    acceptor: &TlsAcceptor,
) -> Result<Encryption> {
    // What arrived behind the request for TLS is the start of the handshake, and is never read as a packet.
    let early = std::io::Cursor::new(reader.received.split());
    let input = early.chain(std::mem::replace(&mut reader.socket, Box::new(tokio::io::empty())));
    let output = std::mem::replace(&mut writer.socket, Box::new(tokio::io::sink()));
    let stream = acceptor.accept(tokio::io::join(input, output)).await?;
    let agreed = stream.get_ref().1;
    let encryption = Encryption {
        version: agreed.protocol_version().and_then(|version| version.as_str()).unwrap_or_default().replace('_', "."),
        cipher: agreed
            .negotiated_cipher_suite()
            .and_then(|suite| suite.suite().as_str())
            .unwrap_or_default()
            .replace("TLS13", "TLS"),
    };
    let (input, output) = tokio::io::split(stream);
    reader.socket = Box::new(input);
    writer.socket = Box::new(output);
    Ok(encryption)
}

pub(super) struct PacketReader<R> {
    socket: R,
    received: BytesMut,
}

impl<R: AsyncRead + Unpin> PacketReader<R> {
    pub fn new(socket: R) -> Self {
        Self { socket, received: BytesMut::new() }
    }

    /// The next payload. `sequence` is the number that it must start with, and becomes the number of the reply.
    pub async fn read(&mut self, sequence: &mut u8, limit_bytes: usize) -> Result<Vec<u8>> {
        let too_large = || {
            Code::PACKET_TOO_LARGE.because(format!("the packet is over the limit of {limit_bytes} bytes; send less"))
        };
        let mut decoder = ChunkDecoder::default();
        let mut payload = Vec::new();
        let mut has_overflowed = false;
        loop {
            let (number, is_last) = match decoder.decode(&mut self.received, &mut payload, limit_bytes) {
                Ok(Some(ChunkInfo::Middle(number))) => (number, false),
                Ok(Some(ChunkInfo::Last(number))) => (number, true),
                Ok(None) => {
                    self.receive().await?;
                    continue;
                }
                Err(_) if payload.is_empty() => {
                    *sequence = sequence.wrapping_add(1);
                    return Err(too_large());
                }
                // A client hears nothing until it has finished sending, so the rest is read and thrown away.
                Err(_) => {
                    has_overflowed = true;
                    payload.clear();
                    continue;
                }
            };
            if std::mem::replace(sequence, number.wrapping_add(1)) != number {
                return Err(Code::PACKETS_OUT_OF_ORDER.because("packets arrived out of order"));
            }
            if is_last {
                break;
            }
        }
        if payload.len() > KEPT_BUFFER_BYTES {
            self.received = BytesMut::from(&self.received[..]);
        }
        if has_overflowed { Err(too_large()) } else { Ok(payload) }
    }

    /// Resolves when the client hangs up. Commands that it sends ahead are kept for [`read`](Self::read).
    pub async fn closed(&mut self) {
        while self.received.len() < KEPT_BUFFER_BYTES {
            if self.receive().await.is_err() {
                return;
            }
        }
        std::future::pending().await
    }

    async fn receive(&mut self) -> Result<()> {
        self.received.reserve(READ_BYTES);
        match self.socket.read_buf(&mut self.received).await? {
            0 => Err(Fault::Disconnected),
            _ => Ok(()),
        }
    }
}

/// Queues whole packets only, so an error packet can follow a failure at any point.
pub(super) struct PacketWriter<W> {
    socket: W,
    payload: Vec<u8>,
    queued: BytesMut,
    pub sequence: u8,
    /// How long the client may accept no bytes at all.
    pub patience: Duration,
}

impl<W: AsyncWrite + Unpin> PacketWriter<W> {
    pub fn new(socket: W, patience: Duration) -> Self {
        Self { socket, payload: Vec::new(), queued: BytesMut::new(), sequence: 0, patience }
    }

    pub fn queue(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        write(self.start_packet());
        self.finish_packet();
    }

    /// An empty payload to fill. It is abandoned unless [`finish_packet`](Self::finish_packet) comes next.
    pub fn start_packet(&mut self) -> &mut Vec<u8> {
        self.payload.clear();
        &mut self.payload
    }

    pub fn finish_packet(&mut self) {
        self.sequence = packet_to_chunks(self.sequence, &mut self.payload.as_slice(), &mut self.queued);
    }

    pub fn is_full(&self) -> bool {
        self.queued.len() >= FLUSH_BYTES
    }

    pub async fn flush(&mut self) -> Result<()> {
        let is_stretched = self.queued.len() > KEPT_BUFFER_BYTES;
        while !self.queued.is_empty() {
            let written = tokio::time::timeout(self.patience, self.socket.write_buf(&mut self.queued)).await;
            if !matches!(written, Ok(Ok(1..))) {
                return Err(Fault::Disconnected);
            }
        }
        // TLS may still hold some of it.
        tokio::time::timeout(self.patience, self.socket.flush()).await.map_err(|_| Fault::Disconnected)??;
        if is_stretched {
            (self.payload, self.queued) = Default::default();
        }
        Ok(())
    }
}

/// Reads a payload from the front. Running out of bytes is an error.
pub(super) struct Fields<'a>(ParseBuf<'a>);

impl<'a> Fields<'a> {
    pub fn new(payload: &'a [u8]) -> Self {
        Self(ParseBuf(payload))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.checked_eat(count).ok_or_else(cut_short)
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.bytes(N)?.try_into().map_err(|_| cut_short())
    }

    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// Bytes after a one-byte length.
    pub fn short_string(&mut self) -> Result<&'a [u8]> {
        self.0.checked_eat_u8_str().ok_or_else(cut_short)
    }

    /// Bytes after a length-encoded integer.
    pub fn string(&mut self) -> Result<&'a [u8]> {
        self.0.checked_eat_lenenc_str().ok_or_else(cut_short)
    }

    /// Bytes up to a zero byte or the end.
    pub fn terminated_string(&mut self) -> &'a [u8] {
        self.0.eat_null_str()
    }

    pub fn rest(&mut self) -> &'a [u8] {
        self.0.eat_all()
    }
}

fn cut_short() -> Fault {
    Code::MALFORMED_PACKET.because("malformed packet: it ends in the middle of a field")
}

pub(super) fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|error| {
        Code::INVALID_CHARACTERS.because(format!(
            "the text is not UTF-8 at byte {}; set the client's character set to utf8mb4, and write bytes as X'00ff'",
            error.valid_up_to() + 1
        ))
    })
}
