//! Thrift's SASL transport, with the GSSAPI mechanism (RFC 4752).

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use async_trait::async_trait;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use hydrofoil_conf::{Error, PropertyReader, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::client::{PlainTcp, Stream, Transport};
use super::thrift::{LARGEST_MESSAGE_BYTES, malformed};
use crate::kerberos::{Context, Identity, Library};

const PRINCIPAL: &str = "hive.metastore.kerberos.principal";

const START: u8 = 1;
const OK: u8 = 2;
const BAD: u8 = 3;
const ERROR: u8 = 4;
const COMPLETE: u8 = 5;

const LARGEST_TOKEN_BYTES: u32 = 1 << 20;
/// More than the header, padding and checksum of any Kerberos cipher.
const WRAPPING_BYTES: usize = 128;
const READ_BYTES: usize = 16 << 10;

/// The transport that a catalog's properties ask for.
pub fn transport(properties: &mut PropertyReader) -> Result<Box<dyn Transport>> {
    let identity = Identity::from_properties(properties)?;
    let has_principal = properties.text(PRINCIPAL).is_some();
    if !properties.flag("hive.metastore.sasl.enabled")?.unwrap_or(has_principal) {
        return Ok(Box::new(PlainTcp));
    }
    let server_principal = properties.required(PRINCIPAL, "hive/_HOST@EXAMPLE.COM")?.trim().to_owned();
    Ok(Box::new(Sasl { identity, server_principal }))
}

#[derive(Debug)]
struct Sasl {
    identity: Arc<Identity>,
    server_principal: String,
}

/// Hadoop's `authentication`, `integrity` and `privacy`, as their bits in the negotiation.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Protection {
    None = 1,
    Integrity = 2,
    Privacy = 4,
}

#[async_trait]
impl Transport for Sasl {
    async fn connect(&self, address: &str) -> io::Result<Box<dyn Stream>> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let principal = self.server_principal.replace("/_HOST", &format!("/{host}"));
        let stream = PlainTcp.connect(address).await?;
        Ok(Box::new(self.identity.act(negotiate(stream, principal)).await.map_err(denied)??))
    }
}

async fn negotiate(mut stream: Box<dyn Stream>, principal: String) -> io::Result<Framed> {
    let refuse = |error: Error| denied(format_args!("Kerberos failed for {principal}: {error}; check \"{PRINCIPAL}\""));
    let mut context = Library::get().and_then(|library| library.context(&principal)).map_err(refuse)?;
    send(&mut stream, START, b"GSSAPI").await?;
    let mut challenge = Vec::new();
    loop {
        let (token, is_established) = context.step(&challenge).map_err(refuse)?;
        send(&mut stream, OK, &token).await?;
        challenge = receive(&mut stream, OK).await?.map_err(refuse)?;
        if is_established {
            break;
        }
    }
    let (offer, _) = context.unwrap(&mut challenge).map_err(refuse)?;
    let [offered, high, middle, low] = offer[..] else { return Err(malformed("is not a SASL offer")) };
    let protection = [Protection::Privacy, Protection::Integrity, Protection::None]
        .into_iter()
        .find(|protection| offered & *protection as u8 != 0)
        .ok_or_else(|| malformed("offers no known quality of protection"))?;
    let size = if protection == Protection::None { 0 } else { u8::MAX };
    let choice = context.wrap(&[protection as u8, size, size, size], false).map_err(refuse)?;
    send(&mut stream, COMPLETE, &choice).await?;
    receive(&mut stream, COMPLETE).await?.map_err(refuse)?;
    let frame_bytes = match protection {
        Protection::None => LARGEST_MESSAGE_BYTES,
        _ => (u32::from_be_bytes([0, high, middle, low]) as usize).saturating_sub(WRAPPING_BYTES).max(1),
    };
    let (received, readable, written, unsent) = Default::default();
    Ok(Framed { stream, context, protection, frame_bytes, received, readable, written, unsent })
}

async fn send(stream: &mut Box<dyn Stream>, status: u8, payload: &[u8]) -> io::Result<()> {
    stream.write_all(&[&[status], &(payload.len() as u32).to_be_bytes()[..], payload].concat()).await
}

/// The inner error is the server's refusal.
async fn receive(stream: &mut Box<dyn Stream>, expected: u8) -> io::Result<Result<Vec<u8>>> {
    let (status, length) = (stream.read_u8().await?, stream.read_u32().await?);
    if ![expected, BAD, ERROR].contains(&status) || length > LARGEST_TOKEN_BYTES {
        return Err(malformed("is not in Thrift's SASL protocol"));
    }
    let mut payload = vec![0; length as usize];
    stream.read_exact(&mut payload).await?;
    Ok(match status {
        BAD | ERROR => Err(Error::external(format!("the server answered \"{}\"", String::from_utf8_lossy(&payload)))),
        _ => Ok(payload),
    })
}

fn denied(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, cause.to_string())
}

/// After the negotiation, each frame is a length and that many bytes, protected as agreed.
struct Framed {
    stream: Box<dyn Stream>,
    context: Context,
    protection: Protection,
    frame_bytes: usize,
    received: BytesMut,
    readable: Bytes,
    written: Vec<u8>,
    unsent: BytesMut,
}

impl Framed {
    /// The content of the next frame, if all of it has arrived.
    fn open_frame(&mut self) -> io::Result<Option<Bytes>> {
        let Some(length) = self.received.first_chunk().map(|header| u32::from_be_bytes(*header) as usize) else {
            return Ok(None);
        };
        if length > LARGEST_MESSAGE_BYTES {
            return Err(malformed("is larger than 256 MiB"));
        }
        if self.received.len() < size_of::<u32>() + length {
            return Ok(None);
        }
        self.received.advance(size_of::<u32>());
        let mut frame = self.received.split_to(length);
        if self.protection == Protection::None {
            return Ok(Some(frame.freeze()));
        }
        match self.context.unwrap(&mut frame) {
            Ok((_, false)) if self.protection == Protection::Privacy => Err(malformed("is not encrypted")),
            Ok((content, _)) => Ok(Some(content.into())),
            Err(error) => Err(malformed(&format!("fails its integrity check: {error}"))),
        }
    }
}

impl AsyncRead for Framed {
    fn poll_read(self: Pin<&mut Self>, task: &mut task::Context, output: &mut ReadBuf) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.readable.is_empty() {
            if let Some(content) = this.open_frame()? {
                this.readable = content;
                continue;
            }
            let mut space = [0; READ_BYTES];
            let mut chunk = ReadBuf::new(&mut space);
            ready!(Pin::new(&mut this.stream).poll_read(task, &mut chunk))?;
            if chunk.filled().is_empty() {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            this.received.extend_from_slice(chunk.filled());
        }
        output.put_slice(&this.readable.split_to(this.readable.len().min(output.remaining())));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Framed {
    fn poll_write(self: Pin<&mut Self>, _: &mut task::Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().written.extend(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, task: &mut task::Context) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        for content in std::mem::take(&mut this.written).chunks(this.frame_bytes) {
            let frame = match this.protection {
                Protection::None => content.to_vec(),
                level => this.context.wrap(content, level == Protection::Privacy).map_err(io::Error::other)?,
            };
            this.unsent.put_u32(frame.len() as u32);
            this.unsent.put_slice(&frame);
        }
        while !this.unsent.is_empty() {
            match ready!(Pin::new(&mut this.stream).poll_write(task, &this.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => this.unsent.advance(sent),
            }
        }
        Pin::new(&mut this.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut task::Context) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(task))?;
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}

impl std::fmt::Debug for Framed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Framed").field(&self.stream).field(&self.protection).finish()
    }
}
