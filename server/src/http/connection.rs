//! One connection to the HTTP port, with or without TLS.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

/// Trino's clients send each prepared statement in a header.
const MOST_HEADER_BYTES: usize = 2 << 20;
const MOST_HEADERS: usize = 1024;
/// For a request's head, so also for an idle connection. Java's clients keep one for five minutes.
const PATIENCE: Duration = Duration::from_secs(600);
const TLS_HANDSHAKE: u8 = 0x16;

/// An extension of the requests that came over TLS.
#[derive(Clone, Copy)]
pub(super) struct Encrypted;

pub(super) struct Connection {
    pub peer: SocketAddr,
    pub routes: Router,
    pub shutdown: CancellationToken,
}

impl Connection {
    /// A client that hangs up or speaks nonsense needs no report.
    pub async fn serve(self, socket: TcpStream, tls: Option<TlsAcceptor>) -> Option<()> {
        // Else a reply that follows "100 Continue" waits for the client's delayed acknowledgement.
        _ = socket.set_nodelay(true);
        let mut first = [0];
        self.in_time(socket.peek(&mut first)).await?.ok()?;
        match tls.filter(|_| first == [TLS_HANDSHAKE]) {
            Some(tls) => self.answer(self.in_time(tls.accept(socket)).await?.ok()?, Some(Encrypted)).await,
            None => self.answer(socket, None).await,
        }
    }

    async fn answer(&self, stream: impl AsyncRead + AsyncWrite + Unpin, encrypted: Option<Encrypted>) -> Option<()> {
        let routes = TowerToHyperService::new(self.routes.clone());
        let service = service_fn(|mut request: Request<Incoming>| {
            request.extensions_mut().insert(ConnectInfo(self.peer));
            if let Some(encrypted) = encrypted {
                request.extensions_mut().insert(encrypted);
            }
            routes.call(request)
        });
        let mut settings = http1::Builder::new();
        settings.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
        settings.max_buf_size(MOST_HEADER_BYTES).max_headers(MOST_HEADERS);
        let mut connection = pin!(settings.serve_connection(TokioIo::new(stream), service));
        if self.shutdown.run_until_cancelled(connection.as_mut()).await.is_some() {
            return Some(());
        }
        connection.as_mut().graceful_shutdown();
        connection.await.ok()
    }

    async fn in_time<T>(&self, step: impl Future<Output = T>) -> Option<T> {
        self.shutdown.run_until_cancelled(timeout(PATIENCE, step)).await?.ok()
    }
}
