//! `FOR VERSION AS OF` and `FOR TIMESTAMP AS OF`. Tables are pinned before binding, so only a literal may follow.

use chrono::{DateTime, Utc};
use datafusion::common::ScalarValue;
use datafusion::sql::sqlparser::ast::{Expr, TableVersion};
use hydrofoil_conf::{AsOf, DEFAULT_CATALOG, Error, Result, TableName, TimeZone};
use hydrofoil_functions::parse;
use hydrofoil_functions::scalar::instant_of;
use hydrofoil_functions::types::DATETIME;

use crate::bind::unsupported;
use crate::parser::tokens::byte_range;
use crate::starrocks::literal::{self, Prefix};
use crate::starrocks::types;
use crate::{Lexed, Literal};

/// The name under which that version of `table` is pinned.
pub fn name(table: &TableName, version: Option<&TableVersion>, lexed: &Lexed, zone: &TimeZone) -> Result<TableName> {
    let Some(version) = version else { return Ok(table.clone()) };
    if table.catalog == DEFAULT_CATALOG || table.database.eq_ignore_ascii_case("information_schema") {
        return Err(has_no_past(table));
    }
    let as_of = match version {
        TableVersion::VersionAsOf(written) => match literal_in(written, lexed) {
            Some(Literal::Number(text) | Literal::Text(text)) => AsOf::Version(text.clone()),
            _ => return Err(Error::invalid("VERSION AS OF takes a literal number, or a branch or tag in quotes")),
        },
        TableVersion::TimestampAsOf(written) | TableVersion::ForSystemTimeAsOf(written) => {
            let text = literal_in(written, lexed).filter(|literal| !matches!(literal, Literal::Number(_)));
            let time = match text.and_then(|text| literal::value(text, Prefix::DateTime)) {
                Some(ScalarValue::TimestampMicrosecond(Some(time), _)) => instant_of(time, zone.zone()),
                _ if let Some(Literal::Text(text)) = text => parse::written_time(text)
                    .and_then(|written| written.in_zone(&Utc))
                    .map(|at| at.and_utc().timestamp_micros()),
                _ => None,
            };
            AsOf::Time(time.and_then(DateTime::from_timestamp_micros).ok_or_else(|| {
                Error::invalid("TIMESTAMP AS OF takes a literal date and time, such as '2024-01-31 12:00:00'")
            })?)
        }
        _ => return Err(unsupported("AT, BEFORE or CHANGES after a table")),
    };
    Ok(table.as_of(&as_of))
}

pub fn has_no_past(name: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("`{name}` has no past versions; use AS OF on an Iceberg, Delta or Hudi table"))
}

pub fn literal_in<'a>(written: &Expr, lexed: &'a Lexed) -> Option<&'a Literal> {
    let value = match written {
        Expr::Value(value) => value,
        Expr::TypedString(typed) if types::data_type(&typed.data_type).is_ok_and(|to| to == DATETIME) => &typed.value,
        _ => return None,
    };
    lexed.literals().get(lexed.literal_at(byte_range(value.span).start)?)
}
