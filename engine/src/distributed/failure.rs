//! An error on its way through the stages. The library would keep only the text of one of ours.

use datafusion::common::DataFusionError;
use hydrofoil_conf::{Error, ErrorKind};
use serde::{Deserialize, Serialize};
use url::Url;

const MARK: &str = "\u{1f}failure";
/// It travels in a header, and a long one would close the connection.
const LONGEST_MESSAGE_BYTES: usize = 1500;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Failure {
    pub error: Error,
    /// The worker that the query might succeed without.
    pub lost: Option<Url>,
}

impl Failure {
    pub fn lost(worker: &Url, cause: &str) -> Self {
        let message = format!("the query lost worker {}: {cause}; run it again", worker.authority());
        Self { error: Error::external(message), lost: Some(worker.clone()) }
    }

    /// `worker` is where it happened, unless it is only passing through.
    pub fn of(error: DataFusionError, worker: Option<&Url>) -> Self {
        let mut error = Error::from(error);
        if let Some(passing) = error.message.strip_prefix(MARK).and_then(|text| serde_json::from_str(text).ok()) {
            return passing;
        }
        if let (Some(worker), ErrorKind::External | ErrorKind::ResourceLimit | ErrorKind::Internal) =
            (worker, error.kind)
        {
            error = error.context(format_args!("worker {}", worker.authority()));
        }
        Self { error, lost: None }
    }

    /// Of a call to `worker`.
    pub fn of_call(error: DataFusionError, worker: &Url) -> Self {
        match error.find_root() {
            DataFusionError::External(cause) if let Some(status) = cause.downcast_ref::<tonic::Status>() => {
                let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
                Self::lost(worker, &causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string))
            }
            _ => Self::of(error, Some(worker)),
        }
    }
}

impl From<Failure> for DataFusionError {
    fn from(mut failure: Failure) -> Self {
        let message = &mut failure.error.message;
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE_BYTES));
        Self::Execution(format!("{MARK}{}", serde_json::to_string(&failure).unwrap_or_default()))
    }
}
