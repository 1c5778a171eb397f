//! The HTTP port. Every route sits behind one check of `Host` and `Origin`.

mod connection;
mod request;

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hydrofoil_session::Instance;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::connection::{Connection, Encrypted};
pub(crate) use self::request::{CHALLENGE, LoggedIn, login, refusal, site, statement_text, status_of_login, url_at};
use crate::{GRACE_PERIOD, Port, export, stream_load, trino};

const HEALTH: &str = "/api/health";

#[derive(Clone, Copy)]
struct Rules {
    bound: IpAddr,
    requires_tls: bool,
}

pub(crate) async fn serve(port: Port, instance: Arc<Instance>, shutdown: &CancellationToken) {
    let tasks = TaskTracker::new();
    let rules = Rules { bound: port.address.ip(), requires_tls: port.tls.as_ref().is_some_and(|tls| tls.is_required) };
    let routes = Router::new()
        .route(HEALTH, get(health).with_state(Arc::clone(&instance)))
        .merge(trino::routes(Arc::clone(&instance), trino::Queries::new(tasks.clone(), shutdown.clone())))
        .merge(stream_load::routes(&instance).merge(export::routes()).with_state(instance))
        .fallback(|| async { (StatusCode::NOT_FOUND, "no such route; try /api/health\n") })
        .layer(middleware::from_fn_with_state(rules, guard))
        // Builds each route's service now, and not once for each request.
        .with_state(());
    while let Some((socket, peer)) = port.accept(shutdown).await {
        let connection = Connection { peer, routes: routes.clone(), shutdown: shutdown.clone() };
        tasks.spawn(connection.serve(socket, port.tls.as_ref().map(|tls| tls.acceptor.clone())));
    }
    drop(port);
    tasks.close();
    _ = tokio::time::timeout(GRACE_PERIOD, tasks.wait()).await;
}

/// It needs no login, so it does not say why.
async fn health(State(instance): State<Arc<Instance>>) -> Response {
    let (status, text) = match instance.catch_up(std::time::Instant::now()).await {
        Ok(()) => (StatusCode::OK, "{\"status\":\"OK\"}\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "{\"status\":\"FAILED\"}\n"),
    };
    (status, [(header::CONTENT_TYPE, "application/json")], text).into_response()
}

async fn guard(State(rules): State<Rules>, request: Request, next: Next) -> Response {
    if rules.requires_tls && request.extensions().get::<Encrypted>().is_none() && request.uri().path() != HEALTH {
        return refusal(StatusCode::FORBIDDEN, "this server requires TLS; use https://");
    }
    match check_sender(rules.bound, request.headers()) {
        Ok(()) => next.run(request).await,
        Err(reason) => refusal(StatusCode::FORBIDDEN, reason),
    }
}

/// A web page can reach loopback by pointing its own name there, which shows in `Host`, or by a cross-site request,
/// which shows in `Origin`. On another address the server has a password, and goes by names that it cannot know.
fn check_sender(bound: IpAddr, headers: &HeaderMap) -> Result<(), &'static str> {
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let host = host.ok_or("the request needs a valid Host header")?;
    if bound.is_loopback() && !names_loopback(host.host()) {
        return Err("the Host header names another site; use localhost or 127.0.0.1");
    }
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(()) };
    match origin.to_str().ok().and_then(|origin| origin.split_once("://")) {
        Some(("http" | "https", site)) if host == site => Ok(()),
        _ => Err("the Origin header names another site; cross-site requests are refused"),
    }
}

fn names_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_allowed(bound: &str, host: &str, origin: Option<&str>) -> bool {
        let mut headers = HeaderMap::new();
        headers.insert(header::HOST, host.parse().unwrap());
        headers.extend(origin.map(|origin| (header::ORIGIN, origin.parse().unwrap())));
        check_sender(bound.parse().unwrap(), &headers).is_ok()
    }

    #[test]
    fn loopback_answers_only_to_loopback_names() {
        for host in ["localhost:8030", "LOCALHOST", "127.0.0.1:8030", "[::1]:8030"] {
            assert!(is_allowed("127.0.0.1", host, None), "{host}");
        }
        for host in ["site.example:8030", "localhost.site.example", "127.0.0.1.site.example", ""] {
            assert!(!is_allowed("127.0.0.1", host, None), "{host}");
        }
        assert!(is_allowed("0.0.0.0", "site.example:8030", None));
    }

    #[test]
    fn an_origin_must_be_the_host_itself() {
        assert!(is_allowed("127.0.0.1", "localhost:8030", Some("http://localhost:8030")));
        for origin in ["http://localhost:3000", "http://site.example", "null"] {
            assert!(!is_allowed("127.0.0.1", "localhost:8030", Some(origin)), "{origin}");
            assert!(!is_allowed("0.0.0.0", "localhost:8030", Some(origin)), "{origin}");
        }
    }
}
