//! Stream Load's routes. A load that fails is a 200 with a JSON reply, as clients read no other body.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::BodyDataStream;
use axum::extract::{FromRequestParts, Path, Query, Request, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use futures::{StreamExt, stream};
use hydrofoil_conf::{Error, Properties};
use hydrofoil_session::{Instance, LoadVerb, Session};
use serde::Serialize;
use serde_json::json;
use tokio::sync::Mutex;

use crate::http::{CHALLENGE, login, site, status_of_login, url_at};

/// For the next bytes of a body that is read only so that its sender can read the reply.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);

type Parameters = Query<HashMap<String, String>>;

struct LoggedIn(Session);

pub(crate) fn routes(instance: &Arc<Instance>) -> Router<Arc<Instance>> {
    Router::new()
        .route("/api/{db}/{table}/_stream_load", put(stream_load))
        .route("/api/{db}/{table}/_cancel", post(cancel))
        .route("/api/{db}/get_load_state", get(load_state))
        .route("/api/transaction/{verb}", post(transaction).put(transaction))
        .route_layer(middleware::from_fn_with_state(Arc::clone(instance), redirect_to_leader))
        .route("/api/_load_error_log", get(rejected_rows))
}

/// Stream Load's clients follow a 307, as StarRocks sends one for every load.
async fn redirect_to_leader(State(instance): State<Arc<Instance>>, request: Request, next: Next) -> Response {
    if !instance.has_peers() {
        return next.run(request).await;
    }
    let (mut head, body) = request.into_parts();
    // The login also shows a former leader that it is one.
    if let Err(refusal) = LoggedIn::from_request_parts(&mut head, &instance).await {
        return refusal;
    }
    let response = match instance.other_leader().await {
        Ok(None) => return next.run(Request::from_parts(head, body)).await,
        Ok(Some(leader)) => {
            let location = url_at(&head, &leader.host, leader.http_port);
            (StatusCode::TEMPORARY_REDIRECT, [(header::LOCATION, location)]).into_response()
        }
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, failure(&error)).into_response(),
    };
    if !head.headers.contains_key(header::EXPECT) {
        drain(&mut body.into_data_stream()).await;
    }
    response
}

async fn stream_load(LoggedIn(session): LoggedIn, Path(place): Path<Properties>, request: Request) -> Response {
    call(&session, LoadVerb::Load, place, request).await
}

async fn transaction(LoggedIn(session): LoggedIn, Path(verb): Path<String>, request: Request) -> Response {
    let verb = match verb.as_str() {
        "begin" => LoadVerb::Begin,
        "load" => LoadVerb::Add,
        "prepare" => LoadVerb::Prepare,
        "commit" => LoadVerb::Commit,
        "rollback" => LoadVerb::Rollback,
        _ => {
            return (StatusCode::NOT_FOUND, "no such call; use begin, load, prepare, commit or rollback\n")
                .into_response();
        }
    };
    call(&session, verb, Properties::new(), request).await
}

async fn cancel(
    LoggedIn(session): LoggedIn,
    Path(mut headers): Path<Properties>,
    Query(query): Parameters,
) -> Response {
    headers.extend(query.into_iter().filter(|(key, _)| key == "label"));
    let reply = session.load(LoadVerb::Rollback, None, headers, stream::empty().boxed()).await;
    as_json(&json!({"status": if reply.is_success() { "OK" } else { "FAILED" }, "msg": reply.message}))
}

async fn load_state(LoggedIn(session): LoggedIn, Path(database): Path<String>, Query(query): Parameters) -> Response {
    let state = match query.get("label") {
        Some(label) => session.label_state(&database, label).await,
        None => Err(Error::invalid("the label is missing; add ?label=")),
    };
    as_json(&match state {
        Ok(state) => json!({"state": state, "status": "OK", "msg": "Success"}),
        Err(error) => json!({"status": "FAILED", "msg": error.message}),
    })
}

/// The name of the list is its credential.
async fn rejected_rows(State(instance): State<Arc<Instance>>, Query(query): Parameters) -> Response {
    match instance.rejected_rows(query.get("file").map_or("", String::as_str)).await {
        // The rows are a stranger's text, which no browser may take for a page.
        Some(rows) => {
            ([(header::X_CONTENT_TYPE_OPTIONS, "nosniff"), (header::CACHE_CONTROL, "no-store")], rows).into_response()
        }
        None => (StatusCode::NOT_FOUND, "no such list of rejected rows; one is kept for three days\n").into_response(),
    }
}

async fn call(session: &Session, verb: LoadVerb, place: Properties, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let mut headers = Properties::new();
    for (name, value) in head.headers.iter().filter(|(name, _)| **name != header::AUTHORIZATION) {
        // Java's clients write ISO 8859-1.
        let latin1 = |_| value.as_bytes().iter().copied().map(char::from).collect();
        headers.insert(name.as_str().to_owned(), str::from_utf8(value.as_bytes()).map_or_else(latin1, str::to_owned));
    }
    headers.extend(place);
    let site = Some(site(&head));

    let body = Arc::new(Mutex::new(body.into_data_stream()));
    let next = |body: Arc<Mutex<BodyDataStream>>| async move {
        let bytes = body.lock().await.next().await?;
        let broken =
            |cause| Error::external(format!("the body broke off: {cause}; nothing was loaded, so send it again"));
        Some((bytes.map_err(broken), body))
    };
    let reply = session.load(verb, site, headers, stream::unfold(Arc::clone(&body), next).boxed()).await;
    // A client that waits to be asked for its body has sent none. Any other reads nothing until it has sent all.
    if reply.load_bytes > 0 || !head.headers.contains_key(header::EXPECT) {
        drain(&mut *body.lock().await).await;
    }
    as_json(&reply)
}

async fn drain(body: &mut BodyDataStream) {
    while let Ok(Some(Ok(_))) = tokio::time::timeout(DRAIN_PATIENCE, body.next()).await {}
}

fn failure(error: &Error) -> Response {
    as_json(&json!({"Status": "Fail", "Message": error.message}))
}

fn as_json(reply: &impl Serialize) -> Response {
    let text = serde_json::to_string_pretty(reply).unwrap_or_default() + "\n";
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}

impl FromRequestParts<Arc<Instance>> for LoggedIn {
    type Rejection = Response;

    async fn from_request_parts(head: &mut Parts, instance: &Arc<Instance>) -> Result<Self, Response> {
        let session = login(instance, head).await;
        session.map(Self).map_err(|error| (status_of_login(&error), [CHALLENGE], failure(&error)).into_response())
    }
}
