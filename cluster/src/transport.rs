//! HTTP/2 between nodes: the engine's gRPC and our own calls, behind one token and one certificate.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use bytes::Bytes;
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use futures::StreamExt;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, StatusCode};
use hydrofoil_conf::{Config, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_rustls::rustls;
use tonic::body::Body;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};
use tower::ServiceExt;
use url::Url;

use crate::token::{self, SERVER_NAME, Token};

/// A peer that has not answered for this long is lost.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);
const PING_INTERVAL: Duration = Duration::from_secs(1);
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// The most there is, so that streams which wait for their readers hold up no other.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
const FRAME_BYTES: u32 = 256 << 10;
/// A cancelled query resets all its streams at once, which the server must not take for an attack.
const MOST_RESETS: usize = 1 << 16;
const MOST_PEERS: usize = 4096;

pub(crate) struct Transport {
    password: HeaderValue,
    /// The certificate and its key, unless TLS is off.
    identity: Option<(String, String)>,
    channels: quick_cache::sync::Cache<Url, BoxCloneSyncChannel>,
    /// It serves the connections, which threads that compute would hold up.
    io: Handle,
}

/// What one of our own calls gives.
pub(crate) struct Reply<T>(pub Result<T>);

impl Transport {
    /// With the port that it is to serve on.
    pub async fn bind(address: SocketAddr, token: &Token, config: &Config) -> Result<(Arc<Self>, TcpListener)> {
        if !address.ip().is_loopback() {
            token.require_strength()?;
        }
        let mut password = HeaderValue::try_from(format!("Bearer {}", token.password())).map_err(Error::internal)?;
        password.set_sensitive(true);
        let identity = config.cluster_tls.then(|| token.identity()).transpose()?;
        let listener = TcpListener::bind(address).await.map_err(|cause| {
            Error::invalid(format!(
                "cannot listen for the cluster on {address}: {cause}; choose another port or address"
            ))
        })?;
        let channels = quick_cache::sync::Cache::new(MOST_PEERS);
        Ok((Arc::new(Self { password, identity, channels, io: Handle::current() }), listener))
    }

    /// `address` is a host and a port.
    pub fn url(&self, address: &str) -> Result<Url> {
        let scheme = if self.identity.is_some() { "https" } else { "http" };
        let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let url = Url::parse(&format!("{scheme}://{address}")).ok().filter(|url| has_port && url.path() == "/");
        url.ok_or_else(|| Error::invalid(format!("`{address}` is not an address; write HOST:PORT")))
    }

    pub fn channel(&self, peer: &Url) -> Result<BoxCloneSyncChannel> {
        self.channels.get_or_insert_with(peer, || {
            let mut endpoint = Endpoint::from_shared(peer.to_string())
                .map_err(Error::internal)?
                .connect_timeout(PATIENCE)
                .http2_keep_alive_interval(PING_INTERVAL)
                .keep_alive_timeout(PATIENCE)
                .initial_stream_window_size(STREAM_WINDOW_BYTES)
                .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
                .max_frame_size(FRAME_BYTES)
                .http2_max_local_error_reset_streams(MOST_RESETS);
            if let Some((certificate, _)) = &self.identity {
                let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(certificate));
                endpoint =
                    endpoint.tls_config(tls.domain_name(SERVER_NAME).timeout(PATIENCE)).map_err(Error::internal)?;
            }
            let (_entered, password) = (self.io.enter(), self.password.clone());
            Ok(BoxCloneSyncChannel::new(endpoint.connect_lazy().map_request(
                move |mut request: http::Request<Body>| {
                    request.headers_mut().insert(AUTHORIZATION, password.clone());
                    request
                },
            )))
        })
    }

    /// A peer that cannot be reached gives an error of the kind `External`.
    pub async fn call(&self, peer: &Url, path: &str, message: &impl Serialize) -> Result<Bytes> {
        self.send(peer, path, message, Bytes::new()).await
    }

    /// The message is a line of JSON, and the bytes follow it.
    pub async fn send(&self, peer: &Url, path: &str, message: &impl Serialize, bytes: Bytes) -> Result<Bytes> {
        let mut line = serde_json::to_vec(message).map_err(Error::internal)?;
        line.push(b'\n');
        let body = match bytes.is_empty() {
            true => axum::body::Body::from(line),
            false => axum::body::Body::from_stream(futures::stream::iter([line.into(), bytes].map(Ok::<_, Error>))),
        };
        let request = http::Request::post(path).header(CONTENT_TYPE, "application/json").body(Body::new(body));
        let response = self.channel(peer)?.oneshot(request.map_err(Error::internal)?).await;
        let (head, body) = response.map_err(|cause| unreachable(peer, &cause))?.into_parts();
        let body = axum::body::to_bytes(axum::body::Body::new(body), usize::MAX).await;
        let body = body.map_err(|cause| unreachable(peer, &cause))?;
        match head.status {
            StatusCode::OK => Ok(body),
            StatusCode::UNAUTHORIZED => Err(token::differs(peer.authority())),
            status => Err(serde_json::from_slice(&body).unwrap_or_else(|_| {
                Error::invalid(format!("{} answered {status}; give the address of a cluster port", peer.authority()))
            })),
        }
    }

    pub fn serve(
        &self,
        listener: TcpListener,
        routes: Router,
        stop: impl Future<Output = ()> + Send + 'static,
    ) -> Result<tokio::task::JoinHandle<()>> {
        let password = self.password.clone();
        let admit = move |request: Request, next: Next| {
            let given = request.headers().get(AUTHORIZATION);
            let is_known = given.is_some_and(|given| given.as_bytes().ct_eq(password.as_bytes()).into());
            async move { if is_known { next.run(request).await } else { StatusCode::UNAUTHORIZED.into_response() } }
        };
        let mut server = Server::builder()
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(2 * PATIENCE))
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .http2_max_pending_accept_reset_streams(Some(MOST_RESETS))
            .http2_max_local_error_reset_streams(Some(MOST_RESETS));
        if let Some((certificate, key)) = &self.identity {
            let tls = ServerTlsConfig::new().identity(Identity::from_pem(certificate, key)).timeout(PATIENCE);
            server = server.tls_config(tls).map_err(Error::internal)?;
        }
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        Ok(tokio::spawn(async move {
            let served = server.serve_with_incoming_shutdown(routes.layer(from_fn(admit)), incoming, stop).await;
            served.unwrap_or_else(|error| tracing::error!("the cluster port failed: {error:?}"));
        }))
    }
}

/// Answers what [`Transport::send`] sends.
pub(crate) fn with_bytes<M: DeserializeOwned, F: Future<Output = Result<Bytes>> + Send + 'static>(
    answer: impl Fn(M, Bytes) -> F + Clone + Send + Sync + 'static,
) -> MethodRouter {
    post(move |body: axum::body::Body| async move {
        let answering = async {
            let (mut body, _turn) = received(body).await?;
            let line = body.split_to(body.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1));
            let answered = answer(serde_json::from_slice(&line).map_err(Error::internal)?, body);
            answered.await
        };
        Reply(answering.await)
    })
}

/// Every thread of every worker may send a segment at once, so only a few large bodies are held at a time.
async fn received(body: axum::body::Body) -> Result<(Bytes, Option<SemaphorePermit<'static>>)> {
    const LARGE_BYTES: usize = 1 << 20;
    static LARGE_BODIES: Semaphore = Semaphore::const_new(8);
    let (mut parts, mut bytes, mut turn) = (body.into_data_stream(), Vec::new(), None);
    while let Some(part) = parts.next().await {
        bytes.extend_from_slice(&part.map_err(|cause| Error::external(format!("a call was cut short: {cause}")))?);
        if bytes.len() > LARGE_BYTES && turn.is_none() {
            turn = LARGE_BODIES.acquire().await.ok();
        }
    }
    Ok((bytes.into(), turn))
}

fn unreachable(peer: &Url, error: &(dyn std::error::Error + 'static)) -> Error {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    let of_tls = cause.downcast_ref::<std::io::Error>().and_then(|cause| cause.get_ref()?.downcast_ref());
    match of_tls {
        Some(rustls::Error::InvalidCertificate(_)) => token::differs(peer.authority()),
        _ => Error::external(format!(
            "cannot reach {}: {cause}; check the address, and that cluster_tls is the same on both nodes",
            peer.authority()
        )),
    }
}

impl<T: IntoResponse> IntoResponse for Reply<T> {
    fn into_response(self) -> Response {
        self.0.map_err(|error| (StatusCode::BAD_REQUEST, axum::Json(error))).into_response()
    }
}
