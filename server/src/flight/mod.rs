//! Arrow Flight SQL, over gRPC.

mod client;
mod door;
mod metadata;
mod parameter;
mod result;
mod service;

use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightServiceServer;
use hydrofoil_conf::{Error, ErrorKind};
use hydrofoil_session::Instance;
use tokio_util::sync::CancellationToken;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Server, ServerTlsConfig};
use tonic::{Code, Status};

use self::door::Door;
use self::service::Service;
use crate::{GRACE_PERIOD, Port};

/// Of one message, and of all the parameters of one call.
const MAX_REQUEST_BYTES: usize = 64 << 20;
const MAX_CALLS_PER_CONNECTION: u32 = 256;
const TLS_TIMEOUT: Duration = Duration::from_secs(10);
/// How soon a client that vanished without closing its socket is noticed.
const KEEPALIVE: Duration = Duration::from_secs(60);

pub(crate) async fn serve(port: Port, instance: Arc<Instance>, shutdown: &CancellationToken) {
    let door = Arc::new(Door::new(instance, shutdown.clone()));
    let service = FlightServiceServer::new(Service { door: Arc::clone(&door) });
    let service = service.max_decoding_message_size(MAX_REQUEST_BYTES);
    let service = InterceptedService::new(service, move |request: tonic::Request<()>| door.admit(request));
    let incoming = TcpIncoming::from(port.listener).with_nodelay(Some(true)).with_keepalive(Some(KEEPALIVE));
    let serving = async {
        let mut server = Server::builder().max_concurrent_streams(MAX_CALLS_PER_CONNECTION);
        if let Some(tls) = port.tls {
            server = server.tls_config(ServerTlsConfig::new().identity(tls.identity).timeout(TLS_TIMEOUT))?;
        }
        server.serve_with_incoming_shutdown(service, incoming, shutdown.cancelled()).await
    };
    let out_of_patience = async {
        shutdown.cancelled().await;
        tokio::time::sleep(GRACE_PERIOD).await;
    };
    tokio::select! {
        served = serving => served.unwrap_or_else(|error| tracing::error!("the Flight SQL port failed: {error:?}")),
        () = out_of_patience => {}
    }
}

/// Drivers choose their exception classes by the code.
fn status(error: impl Into<Error>) -> Status {
    use ErrorKind::*;
    // The message travels in a header, and clients drop the connection over a long one.
    const LONGEST_MESSAGE_BYTES: usize = 2000;
    let Error { kind, message } = error.into();
    let code = match kind {
        Syntax | Invalid | NoDatabase | UnknownColumn | UnknownFunction | UnknownVariable => Code::InvalidArgument,
        UnknownCatalog | UnknownDatabase | UnknownTable | UnknownConnection => Code::NotFound,
        AlreadyExists => Code::AlreadyExists,
        Unsupported => Code::Unimplemented,
        AccessDenied => Code::Unauthenticated,
        External => Code::Unavailable,
        Conflict => Code::Aborted,
        ResourceLimit => Code::ResourceExhausted,
        Cancelled => Code::Cancelled,
        TimedOut => Code::DeadlineExceeded,
        Internal => Code::Internal,
    };
    Status::new(code, &message[..message.floor_char_boundary(LONGEST_MESSAGE_BYTES)])
}
