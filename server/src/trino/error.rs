//! Errors as Trino names and numbers them. Clients choose their exception classes by these.

use hydrofoil_conf::{Error, ErrorKind};
use serde_json::{Value, json};

type Code = (&'static str, u32);

/// The first code of each type after `USER_ERROR`.
const INTERNAL: u32 = 0x1_0000;
const RESOURCES: u32 = 0x2_0000;
const EXTERNAL: u32 = 0x100_0000;

const USER_CANCELED: Code = ("USER_CANCELED", 3);

/// Trino tells these mistakes apart, which are all of one kind here.
const BY_PHRASE: [(&str, Code); 8] = [
    ("division by zero", ("DIVISION_BY_ZERO", 8)),
    ("cannot cast", ("INVALID_CAST_ARGUMENT", 9)),
    ("overflows", ("NUMERIC_VALUE_OUT_OF_RANGE", 19)),
    ("was not found; PREPARE", ("NOT_FOUND", 5)),
    ("no transaction is in progress", ("NOT_IN_TRANSACTION", 21)),
    ("an argument of EXECUTE", ("EXPRESSION_NOT_CONSTANT", 75)),
    ("the statement takes", ("INVALID_PARAMETER_USAGE", 80)),
    ("using autocommit", ("AUTOCOMMIT_WRITE_CONFLICT", 25)),
];

#[derive(Clone)]
pub(super) struct Failure {
    code: Code,
    message: String,
}

impl Failure {
    pub fn cancelled() -> Self {
        Self { code: USER_CANCELED, message: "the query was cancelled".to_owned() }
    }

    pub fn abandoned(seconds: u64) -> Self {
        let message =
            format!("the client asked for no page in {seconds} seconds; fetch sooner, or raise net_write_timeout");
        Self { code: ("ABANDONED_QUERY", 2), message }
    }

    pub fn shutting_down() -> Self {
        Self { code: ("SERVER_SHUTTING_DOWN", INTERNAL + 9), message: "the server is stopping".to_owned() }
    }

    pub fn too_many(most: usize) -> Self {
        let message = format!("{most} queries are open over this protocol; read or cancel some, and try again");
        Self { code: ("QUERY_QUEUE_FULL", RESOURCES + 2), message }
    }

    pub fn to_json(&self) -> Value {
        let ((name, number), message) = (self.code, &self.message);
        let kind = match number {
            ..INTERNAL => "USER_ERROR",
            INTERNAL..RESOURCES => "INTERNAL_ERROR",
            RESOURCES..EXTERNAL => "INSUFFICIENT_RESOURCES",
            EXTERNAL.. => "EXTERNAL",
        };
        let info = json!({"type": "io.trino.spi.TrinoException", "message": message, "suppressed": [], "stack": []});
        let mut error =
            json!({"message": message, "errorCode": number, "errorName": name, "errorType": kind, "failureInfo": info});
        if let Some((line, column)) = location(message) {
            error["errorLocation"] = json!({"lineNumber": line, "columnNumber": column});
        }
        error
    }
}

impl From<Error> for Failure {
    fn from(Error { kind, message }: Error) -> Self {
        let by_phrase = || BY_PHRASE.iter().find(|(phrase, _)| message.contains(phrase)).map(|(_, code)| *code);
        let code = match kind {
            ErrorKind::Syntax => ("SYNTAX_ERROR", 1),
            ErrorKind::UnknownCatalog => ("CATALOG_NOT_FOUND", 44),
            ErrorKind::UnknownDatabase => ("SCHEMA_NOT_FOUND", 45),
            ErrorKind::UnknownTable => ("TABLE_NOT_FOUND", 46),
            ErrorKind::UnknownColumn => ("COLUMN_NOT_FOUND", 47),
            ErrorKind::UnknownFunction => ("FUNCTION_NOT_FOUND", 6),
            ErrorKind::UnknownVariable => ("INVALID_SESSION_PROPERTY", 14),
            ErrorKind::UnknownConnection => ("NOT_FOUND", 5),
            ErrorKind::NoDatabase => ("MISSING_SCHEMA_NAME", 57),
            ErrorKind::AlreadyExists => ("ALREADY_EXISTS", 12),
            ErrorKind::Invalid => by_phrase().unwrap_or(("GENERIC_USER_ERROR", 0)),
            ErrorKind::Unsupported => by_phrase().unwrap_or(("NOT_SUPPORTED", 13)),
            ErrorKind::AccessDenied => ("PERMISSION_DENIED", 4),
            // Each of Trino's connectors has its own codes for this.
            ErrorKind::External => ("EXTERNAL_ERROR", EXTERNAL),
            ErrorKind::Conflict => ("TRANSACTION_CONFLICT", 17),
            ErrorKind::ResourceLimit => ("GENERIC_INSUFFICIENT_RESOURCES", RESOURCES),
            ErrorKind::Cancelled => USER_CANCELED,
            ErrorKind::TimedOut => ("EXCEEDED_TIME_LIMIT", RESOURCES + 3),
            ErrorKind::Internal => ("GENERIC_INTERNAL_ERROR", INTERNAL),
        };
        Self { code, message: message.replace("SET query_timeout", "SET SESSION query_timeout") }
    }
}

fn location(message: &str) -> Option<(u32, u32)> {
    let (place, _) = message.strip_prefix("syntax error at line ")?.split_once(':')?;
    let (line, column) = place.split_once(", column ")?;
    line.parse().ok().zip(column.parse().ok())
}
