//! The one error type. Its kind says who must act; its message names the object, the cause and the next step.

use datafusion::arrow::error::ArrowError;
use datafusion::error::DataFusionError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ErrorKind {
    Syntax,
    UnknownCatalog,
    UnknownDatabase,
    UnknownTable,
    UnknownColumn,
    UnknownFunction,
    UnknownVariable,
    UnknownConnection,
    NoDatabase,
    AlreadyExists,
    /// Any other mistake in a statement, property or setting.
    Invalid,
    /// Valid elsewhere, and refused here by name.
    Unsupported,
    AccessDenied,
    /// A metastore, object store or file failed.
    External,
    /// Another writer committed first.
    Conflict,
    ResourceLimit,
    Cancelled,
    TimedOut,
    /// Our bug.
    Internal,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub fn external(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::External, message)
    }

    pub fn internal(message: impl std::fmt::Display) -> Self {
        Self::new(ErrorKind::Internal, format!("internal error: {message}; please report it with the statement"))
    }

    /// Puts what was being done, and to which object, before the cause.
    pub fn context(self, action: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format!("{action}: {}", self.message))
    }
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        let root = error.find_root();
        match root {
            DataFusionError::External(inner) => {
                inner.downcast_ref::<Self>().cloned().unwrap_or_else(|| Self::external(inner.to_string()))
            }
            DataFusionError::ResourcesExhausted(cause) => Self::new(
                ErrorKind::ResourceLimit,
                format!(
                    "the query ran out of memory; narrow it, or raise memory_limit (and query_memory, if set) in the \
                     config file: {cause}"
                ),
            ),
            DataFusionError::NotImplemented(feature) => Self::unsupported(format!("not supported: {feature}")),
            DataFusionError::Internal(cause) => Self::internal(cause),
            DataFusionError::IoError(_) | DataFusionError::ObjectStore(_) | DataFusionError::ParquetError(_) => {
                Self::external(root.message())
            }
            _ => Self::invalid(root.message()),
        }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

/// `; did you mean `x`?` for the candidate nearest to a mistyped name, or nothing.
pub fn did_you_mean(name: &str, candidates: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    const LONGEST_NAME_BYTES: usize = 256;
    if name.len() > LONGEST_NAME_BYTES {
        return String::new();
    }
    let name = name.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(&name, &candidate.as_ref().to_lowercase()), candidate))
        .filter(|(distance, _)| *distance <= (name.len() / 3).max(1))
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, nearest)| format!("; did you mean `{}`?", nearest.as_ref()))
        .unwrap_or_default()
}
