//! Trino's and Presto's client protocol: a statement is posted, and its pages are fetched one by one.

mod document;
mod error;
mod headers;
mod queries;
mod query;
mod run;
mod signature;
mod values;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{FromRef, Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Json, Response};
use axum::routing::{delete, get, post};
use hydrofoil_session::Instance;
use serde_json::json;

use self::error::Failure;
use self::headers::Client;
pub(crate) use self::queries::Queries;
use self::query::Query;
use crate::http::{LoggedIn, refusal, statement_text};

/// The release whose behaviour is followed. Drivers choose their features by it.
const TRINO_VERSION: &str = "434";
/// A client learns where to cancel only from its first reply.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const WAIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Shared {
    instance: Arc<Instance>,
    queries: Arc<Queries>,
}

type PagePath = Path<(String, String, u64)>;

pub(crate) fn routes(instance: Arc<Instance>, queries: Arc<Queries>) -> Router {
    Router::new()
        .route("/v1/info", get(info))
        .route("/v1/statement", post(submit))
        .route("/v1/statement/", post(submit))
        .route("/v1/statement/executing/{id}/{slug}/{page}", get(page).head(heartbeat).delete(cancel_at_page))
        .route("/v1/query/{id}", delete(cancel).get(status))
        .with_state(Shared { instance, queries })
}

async fn info(State(shared): State<Shared>) -> Response {
    let uptime = format!("{:.2}s", shared.queries.uptime().as_secs_f64());
    let version = json!({"version": TRINO_VERSION});
    Json(json!({"nodeVersion": version, "environment": "hydrofoil", "coordinator": true, "starting": false, "uptime": uptime}))
        .into_response()
}

async fn submit(
    State(shared): State<Shared>,
    LoggedIn(session): LoggedIn,
    request: Request,
) -> Result<Response, Response> {
    let (head, body) = request.into_parts();
    let sql = statement_text(body).await?;
    let (client, state) = Client::read(&head).map_err(|cause| refusal(StatusCode::BAD_REQUEST, cause))?;
    let query = shared.queries.start(session, client, state, sql);
    let mut unheard = Unheard { query: &query, queries: &shared.queries, is_needed: false };
    let reply = query.first_page(FIRST_WAIT).await;
    unheard.is_needed = reply.has_next;
    Ok(reply.into_response())
}

/// Forgets a query whose client hung up before it had an address to come back to, or needs none.
struct Unheard<'a> {
    query: &'a Query,
    queries: &'a Queries,
    is_needed: bool,
}

impl Drop for Unheard<'_> {
    fn drop(&mut self) {
        if !self.is_needed {
            self.queries.forget(self.query);
        }
    }
}

async fn page(
    State(shared): State<Shared>,
    login: LoggedIn,
    Path((id, slug, number)): PagePath,
) -> Result<Response, Response> {
    let query = shared.find(&id, Some(&slug), login)?;
    let gone = || {
        refusal(StatusCode::GONE, format!("page {number} is neither the next nor the last one sent; follow nextUri"))
    };
    Ok(query.page(number, WAIT).await.ok_or_else(gone)?.into_response())
}

async fn heartbeat(
    State(shared): State<Shared>,
    login: LoggedIn,
    Path((id, slug, _)): PagePath,
) -> Result<HeaderMap, Response> {
    shared.find(&id, Some(&slug), login)?.note_client();
    Ok(HeaderMap::new())
}

async fn cancel_at_page(
    State(shared): State<Shared>,
    login: LoggedIn,
    Path((id, slug, _)): PagePath,
) -> Result<StatusCode, Response> {
    // One that is no longer known has nothing left to cancel.
    shared.find(&id, Some(&slug), login).iter().for_each(|query| query.stop(Failure::cancelled()));
    Ok(StatusCode::NO_CONTENT)
}

async fn cancel(State(shared): State<Shared>, login: LoggedIn, Path(id): Path<String>) -> StatusCode {
    shared.find(&id, None, login).iter().for_each(|query| query.stop(Failure::cancelled()));
    StatusCode::NO_CONTENT
}

async fn status(State(shared): State<Shared>, login: LoggedIn, Path(id): Path<String>) -> Result<Response, Response> {
    Ok(Json(shared.find(&id, None, login)?.status()).into_response())
}

impl Shared {
    fn find(&self, id: &str, slug: Option<&str>, LoggedIn(session): LoggedIn) -> Result<Arc<Query>, Response> {
        let found = self.queries.find(id, session.user()).filter(|query| slug.is_none_or(|slug| slug == query.slug));
        found
            .ok_or_else(|| refusal(StatusCode::NOT_FOUND, "no such query, or it ended over a minute ago; run it again"))
    }
}

impl FromRef<Shared> for Arc<Instance> {
    fn from_ref(shared: &Shared) -> Self {
        Arc::clone(&shared.instance)
    }
}
