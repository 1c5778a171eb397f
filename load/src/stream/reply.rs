//! Stream Load's JSON reply, with StarRocks' names.

use std::time::Duration;

use hydrofoil_tables::LabelState;
use serde::{Deserialize, Serialize};

use crate::Counts;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Reply {
    /// -1 if none was begun.
    pub txn_id: i64,
    pub label: String,
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub existing_job_status: Option<String>,
    pub message: String,
    pub number_total_rows: u64,
    pub number_loaded_rows: u64,
    pub number_filtered_rows: u64,
    pub number_unselected_rows: u64,
    pub load_bytes: u64,
    pub load_time_ms: u64,
    pub begin_txn_time_ms: u64,
    pub stream_load_plan_time_ms: u64,
    /// Reading and writing overlap, so these two are equal.
    pub read_data_time_ms: u64,
    pub write_data_time_ms: u64,
    pub commit_and_publish_time_ms: u64,
    #[serde(rename = "ErrorURL", skip_serializing_if = "Option::is_none")]
    pub error_url: Option<String>,
}

impl Reply {
    pub fn is_success(&self) -> bool {
        matches!(self.status.as_str(), "Success" | "OK")
    }

    pub(super) fn count(&mut self, counts: Counts) {
        self.number_total_rows = counts.total();
        self.number_loaded_rows = counts.loaded;
        self.number_filtered_rows = counts.rejected;
        self.number_unselected_rows = counts.unselected;
        self.load_bytes = counts.bytes;
    }
}

pub(super) fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

pub(super) fn state_name(state: Option<LabelState>) -> &'static str {
    match state {
        None => "UNKNOWN",
        Some(LabelState::Open) => "PREPARE",
        Some(LabelState::Prepared) => "PREPARED",
        Some(LabelState::Committed) => "VISIBLE",
        Some(LabelState::Aborted) => "ABORTED",
    }
}
