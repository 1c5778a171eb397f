//! What the routes read from a request: who sent it, where to, and its statement.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{ConnectInfo, FromRef, FromRequestParts};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::*;
use futures::StreamExt;
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_session::{Instance, Proof, Session};
use tokio::time::timeout;

use super::connection::Encrypted;

pub(crate) const CHALLENGE: (header::HeaderName, &str) = (header::WWW_AUTHENTICATE, "Basic realm=\"Hydrofoil\"");
const MOST_STATEMENT_BYTES: usize = 16 << 20;
/// What is read of a longer one, so that its sender gets to read the refusal.
const MOST_DRAINED_BYTES: usize = 64 << 20;
const BODY_PATIENCE: Duration = Duration::from_secs(60);

/// A request without credentials is root's, for as long as root has no password. A name in any other header is not read.
pub(crate) struct LoggedIn(pub Session);

impl<S: Sync> FromRequestParts<S> for LoggedIn
where
    Arc<Instance>: FromRef<S>,
{
    type Rejection = Response;

    async fn from_request_parts(head: &mut Parts, state: &S) -> Result<Self, Response> {
        let instance = Arc::<Instance>::from_ref(state);
        let session = match head.headers.contains_key(header::AUTHORIZATION) {
            true => login(&instance, head).await,
            false => login_as(&instance, head, "root", "")
                .await
                .map_err(|error| if error.kind == ErrorKind::AccessDenied { no_credentials() } else { error }),
        };
        // The body is not read, so the connection cannot serve another request.
        let headers = [CHALLENGE, (header::CONNECTION, "close")];
        session.map(Self).map_err(|error| (headers, refusal(status_of_login(&error), error)).into_response())
    }
}

/// A client must not be told that its password is wrong when the metadata database is down.
pub(crate) fn status_of_login(error: &Error) -> StatusCode {
    if error.kind == ErrorKind::External { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::UNAUTHORIZED }
}

/// By HTTP's Basic scheme.
pub(crate) async fn login(instance: &Arc<Instance>, head: &Parts) -> Result<Session> {
    let credentials = head.headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
        String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?)
            .ok()
            .filter(|_| scheme.eq_ignore_ascii_case("Basic"))
    });
    let (user, password) = credentials.as_ref().and_then(|both| both.split_once(':')).ok_or_else(no_credentials)?;
    login_as(instance, head, user, password).await
}

async fn login_as(instance: &Arc<Instance>, head: &Parts, user: &str, password: &str) -> Result<Session> {
    let peer = head.extensions.get::<ConnectInfo<SocketAddr>>().map(|peer| peer.0.to_string()).unwrap_or_default();
    instance.login(instance.next_connection_id(), user, Proof::Password(password), &peer).await
}

/// The same request, for another server that has the same TLS settings.
pub(crate) fn url_at(head: &Parts, host: &str, port: u16) -> String {
    let scheme = if head.extensions.get::<Encrypted>().is_some() { "https" } else { "http" };
    format!("{scheme}://{host}:{port}{}", head.uri.path_and_query().map_or("/", |path| path.as_str()))
}

fn no_credentials() -> Error {
    Error::new(ErrorKind::AccessDenied, "the request needs a user and a password, as with curl -u root:")
}

/// The scheme and host that the sender used, perhaps through a proxy. It is only ever told back to the sender.
pub(crate) fn site(head: &Parts) -> String {
    let first = |name| head.headers.get(name)?.to_str().ok()?.split(',').next().map(str::trim);
    let is_encrypted = head.extensions.get::<Encrypted>().is_some();
    let is_encrypted = first("x-forwarded-proto").map_or(is_encrypted, |scheme| scheme.eq_ignore_ascii_case("https"));
    let host = first("x-forwarded-host").filter(|host| host.parse::<Authority>().is_ok()).or(first("host"));
    format!("{}://{}", if is_encrypted { "https" } else { "http" }, host.unwrap_or_default())
}

pub(crate) async fn statement_text(body: Body) -> Result<String, Response> {
    let (mut chunks, mut text, mut length) = (body.into_data_stream(), Vec::new(), 0);
    let stalled = |_| refusal(StatusCode::REQUEST_TIMEOUT, "the statement stopped arriving; send it again");
    while length <= MOST_DRAINED_BYTES
        && let Some(chunk) = timeout(BODY_PATIENCE, chunks.next()).await.map_err(stalled)?
    {
        let chunk = chunk.map_err(|_| refusal(StatusCode::BAD_REQUEST, "the statement broke off; send it again"))?;
        length += chunk.len();
        text.extend_from_slice(if length <= MOST_STATEMENT_BYTES { &chunk } else { &[] });
    }
    if length > MOST_STATEMENT_BYTES {
        let cause = format!("the statement has more than {MOST_STATEMENT_BYTES} bytes; simplify or split it");
        return Err(refusal(StatusCode::PAYLOAD_TOO_LARGE, cause));
    }
    match String::from_utf8(text) {
        Ok(text) if !text.trim().is_empty() => Ok(text),
        Ok(_) => Err(refusal(StatusCode::BAD_REQUEST, "the request is empty; send the statement as its body")),
        Err(_) => Err(refusal(StatusCode::BAD_REQUEST, "the statement is not UTF-8; convert it")),
    }
}

/// As plain text, which no browser may take for a page.
pub(crate) fn refusal(status: StatusCode, cause: impl Display) -> Response {
    (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], format!("{cause}\n")).into_response()
}
