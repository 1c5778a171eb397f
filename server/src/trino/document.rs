//! One reply of a query: its JSON document and its headers.

use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hydrofoil_session::Progress;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::error::Failure;
use super::values::close;

/// Rows are written behind this, so that they never move.
pub(super) const DATA_OPENING: &[u8] = b"{\"data\":[";

/// What a running statement hands to the next request.
#[derive(Default)]
pub(super) struct Part {
    pub columns: Option<Arc<RawValue>>,
    /// Empty, or [`DATA_OPENING`] and rows that each end in a comma.
    pub rows: Vec<u8>,
    pub update_type: Option<String>,
    pub update_count: Option<u64>,
    pub headers: HeaderMap,
    /// Set in the last part.
    pub end: Option<Result<(), Failure>>,
}

#[derive(Clone)]
pub(super) struct Reply {
    pub body: Bytes,
    pub has_next: bool,
    headers: HeaderMap,
}

pub(super) struct Envelope<'a> {
    pub id: &'a str,
    pub info_uri: String,
    pub next_uri: String,
    pub elapsed: Duration,
    pub progress: Progress,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Document<'a> {
    id: &'a str,
    info_uri: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    next_uri: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    columns: Option<&'a RawValue>,
    stats: Stats,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Value>,
    warnings: [(); 0],
    #[serde(skip_serializing_if = "Option::is_none")]
    update_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    update_count: Option<u64>,
}

/// Clients need every field. Those that nothing here measures stay 0.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Stats {
    pub state: &'static str,
    queued: bool,
    scheduled: bool,
    progress_percentage: f64,
    running_percentage: f64,
    nodes: u8,
    total_splits: usize,
    queued_splits: usize,
    running_splits: usize,
    completed_splits: usize,
    cpu_time_millis: u64,
    wall_time_millis: u64,
    queued_time_millis: u64,
    elapsed_time_millis: u64,
    processed_rows: usize,
    processed_bytes: u64,
    physical_input_bytes: u64,
    peak_memory_bytes: u64,
    spilled_bytes: u64,
}

impl Part {
    pub fn failed(failure: impl Into<Failure>) -> Self {
        Self { end: Some(Err(failure.into())), ..Self::default() }
    }

    pub fn into_reply(self, Envelope { id, info_uri, next_uri, elapsed, progress }: Envelope) -> Reply {
        let Self { columns, rows: mut body, update_type, update_count, headers, end } = self;
        let document = Document {
            id,
            info_uri,
            next_uri: end.is_none().then_some(next_uri),
            columns: columns.as_deref(),
            stats: Stats::new(end.as_ref().map(Result::is_ok), elapsed, progress),
            error: end.as_ref().and_then(|end| end.as_ref().err()).map(Failure::to_json),
            warnings: [],
            update_type,
            update_count,
        };
        let has_rows = !body.is_empty();
        if has_rows {
            close(b']', &mut body);
        }
        let start = body.len();
        serde_json::to_writer(&mut body, &document).expect("a vector takes every write");
        if has_rows {
            body[start] = b',';
        }
        Reply { body: body.into(), has_next: end.is_none(), headers }
    }
}

impl Stats {
    /// `has_succeeded` is `None` until the query ends.
    pub fn new(has_succeeded: Option<bool>, elapsed: Duration, progress: Progress) -> Self {
        let total_splits = progress.morsels.max(1);
        // The last one that was started may still be running.
        let completed_splits =
            if has_succeeded == Some(true) { total_splits } else { progress.morsels_started.saturating_sub(1) };
        let running_splits = usize::from(has_succeeded.is_none());
        let percentage = |splits: usize| 100.0 * splits as f64 / total_splits as f64;
        Self {
            state: has_succeeded.map_or("RUNNING", |has_succeeded| if has_succeeded { "FINISHED" } else { "FAILED" }),
            scheduled: true,
            progress_percentage: percentage(completed_splits),
            running_percentage: percentage(running_splits),
            nodes: 1,
            total_splits,
            queued_splits: total_splits - completed_splits - running_splits,
            running_splits,
            completed_splits,
            wall_time_millis: elapsed.as_millis() as u64,
            elapsed_time_millis: elapsed.as_millis() as u64,
            processed_rows: progress.rows_read,
            ..Self::default()
        }
    }
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        let own = [(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")];
        (self.headers, own, self.body).into_response()
    }
}
