//! `POST /api/export`: a query's rows as a CSV download, sent as they are computed.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Query, Request};
use axum::http::{StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use futures::{TryStreamExt, stream};
use hydrofoil_conf::{Error, ErrorKind, Properties, Result};
use hydrofoil_session::{CsvWriter, Instance, Rows, Session};
use tokio::sync::mpsc;

use crate::http::{LoggedIn, refusal, statement_text};

/// `None` says that all rows were sent.
type Chunk = Option<Vec<u8>>;

pub(crate) fn routes() -> Router<Arc<Instance>> {
    Router::new().route("/api/export", post(export))
}

async fn export(
    LoggedIn(session): LoggedIn,
    Query(options): Query<Properties>,
    request: Request,
) -> Result<Response, Response> {
    let (version, sql) = (request.version(), statement_text(request.into_body()).await?);
    if version < Version::HTTP_11 {
        let cause = "HTTP/1.0 cannot show that a download broke off; use HTTP/1.1 (in nginx, proxy_http_version 1.1)";
        return Err(refusal(StatusCode::HTTP_VERSION_NOT_SUPPORTED, Error::invalid(cause)));
    }
    let body = download(session, &options, &sql).await.map_err(|error| refusal(status(error.kind), error))?;
    let headers = [
        (header::CONTENT_TYPE, "text/csv; charset=utf-8"),
        (header::CONTENT_DISPOSITION, "attachment; filename=\"export.csv\""),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    Ok((headers, body).into_response())
}

/// An error after the first rows breaks off the reply, so no client takes a part for the whole.
async fn download(mut session: Session, options: &Properties, sql: &str) -> Result<Body> {
    let mut opening = Vec::new();
    for (name, value) in options {
        match name.as_str() {
            "database" => session.use_database(value).await?,
            "bom" => match hydrofoil_conf::parse_bool(value) {
                Some(is_wanted) => opening.extend_from_slice(if is_wanted { "\u{feff}".as_bytes() } else { &[] }),
                None => return Err(Error::invalid("bom is true or false")),
            },
            variable => session.set_variable(variable, value)?,
        }
    }
    let mut rows = session.execute_query(sql).await?.in_pieces();
    let writer = CsvWriter::for_download();
    writer.write_header(&rows.columns, &mut opening)?;
    if let Some(first) = rows.batches.try_next().await? {
        writer.write_rows(&first, &mut opening)?;
    }
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let patience = crate::seconds(session.variables(), "net_write_timeout");
        tokio::select! {
            outcome = send_rows(opening, rows, &writer, &sender, patience) => {
                outcome.unwrap_or_else(|error| tracing::warn!("an export broke off: {error}"));
            }
            () = sender.closed() => {}
        }
    });
    let next = async |mut receiver: mpsc::Receiver<Chunk>| match receiver.recv().await {
        Some(chunk) => Ok(chunk.map(|bytes| (bytes, receiver))),
        None => Err(Error::external("the export broke off")),
    };
    Ok(Body::from_stream(stream::try_unfold(receiver, next)))
}

async fn send_rows(
    opening: Vec<u8>,
    mut rows: Rows,
    writer: &CsvWriter,
    sender: &mpsc::Sender<Chunk>,
    patience: Duration,
) -> Result<()> {
    let unread = |_| Error::external("the client stopped reading");
    sender.send_timeout(Some(opening), patience).await.map_err(unread)?;
    while let Some(batch) = rows.batches.try_next().await? {
        let mut bytes = Vec::new();
        writer.write_rows(&batch, &mut bytes)?;
        sender.send_timeout(Some(bytes), patience).await.map_err(unread)?;
        // A fast client never makes this task wait, and connections share its thread.
        tokio::task::yield_now().await;
    }
    sender.send_timeout(None, patience).await.map_err(unread)
}

fn status(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::AccessDenied => StatusCode::FORBIDDEN,
        ErrorKind::External => StatusCode::BAD_GATEWAY,
        ErrorKind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
        ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    }
}
