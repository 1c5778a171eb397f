//! The query that a scan sends.
//!
//! Invariant: the server returns every row that the predicate admits. It may return more, as the scan filters again,
//! so a condition that MySQL might judge otherwise is loosened or left out.

use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::ops::RangeInclusive;

use arrow::datatypes::{Decimal128Type, DecimalType};
use chrono::{DateTime, Datelike, Timelike};
use hydrofoil_conf::{Error, Result, TableName, quote_identifier};
use mysql_async::Value;
use serde::{Deserialize, Serialize};

use super::columns::{Column, Kind};
use crate::{Datum, Predicate};

/// The protocol allows 65,535.
const MOST_ARGUMENTS: usize = 10_000;
/// Well within any server's `max_allowed_packet`.
const MOST_ARGUMENT_BYTES: usize = 512 << 10;

const SECOND: i128 = 1_000_000;
const DAY: i128 = 86_400 * SECOND;
/// In days: 1000-01-01 to 9999-12-31, and for `TIMESTAMP` 1970-01-02 to 2038-01-18.
const DATETIME_DAYS: RangeInclusive<i128> = -354_285..=2_932_896;
const TIMESTAMP_DAYS: RangeInclusive<i128> = 1..=24_854;

/// The split of a remote table. Columns are numbered by their position in the table's schema.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RemoteQuery {
    pub projection: Vec<usize>,
    /// Rows that do not match may be returned too.
    pub predicate: Predicate,
    /// Only for a scan that has no filter.
    pub limit: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub struct Sql {
    pub text: String,
    pub arguments: Vec<Value>,
}

pub fn select(table: &TableName, columns: &[Column], query: &RemoteQuery) -> Result<Sql> {
    let selected = query.projection.iter().map(|&index| &columns[index]).map(|column| match &column.kind {
        Kind::Refused(type_name) => Err(Error::unsupported(format!(
            "column `{}` has the type {type_name}, which is not supported; leave it out, or convert it in a MySQL view",
            column.field.name()
        ))),
        _ => Ok(subject(column)),
    });
    let selected = selected.collect::<Result<Vec<_>>>()?.join(", ");
    let selected = if selected.is_empty() { "1" } else { &selected };
    let (database, table) = (quote_identifier(&table.database), quote_identifier(&table.table));
    let mut sql = Sql { text: format!("SELECT {selected} FROM {database}.{table}"), arguments: Vec::new() };
    if let Some(condition) = condition(columns, &query.predicate) {
        sql = Sql { text: format!("{} WHERE {}", sql.text, condition.text), ..condition };
    }
    sql.text.extend(query.limit.map(|limit| format!(" LIMIT {limit}")));
    Ok(sql)
}

/// `None` admits every row.
fn condition(columns: &[Column], predicate: &Predicate) -> Option<Sql> {
    let sql = match predicate {
        Predicate::Always => None,
        Predicate::And(operands) => joined(operands.iter().filter_map(|operand| condition(columns, operand)), "AND"),
        Predicate::Or(operands) if operands.is_empty() => Some(plain("FALSE".to_owned())),
        Predicate::Or(operands) => {
            joined(operands.iter().map(|operand| condition(columns, operand)).collect::<Option<Vec<_>>>()?, "OR")
        }
        Predicate::IsNull(column) if columns[*column].kind.has_zero_dates() => None,
        Predicate::IsNull(column) => Some(plain(format!("{} IS NULL", subject(&columns[*column])))),
        Predicate::In { values, .. } if values.is_empty() => Some(plain("FALSE".to_owned())),
        Predicate::In { column, values } => among(&columns[*column], values),
        Predicate::Range { column, low, high } => {
            let column = &columns[*column];
            joined(beyond(column, low, true).into_iter().chain(beyond(column, high, false)), "AND")
        }
    }?;
    let bytes = |value: &Value| if let Value::Bytes(bytes) = value { bytes.len() } else { 0 };
    let fits = sql.arguments.len() <= MOST_ARGUMENTS;
    (fits && sql.arguments.iter().map(bytes).sum::<usize>() <= MOST_ARGUMENT_BYTES).then_some(sql)
}

fn among(column: &Column, values: &[Datum]) -> Option<Sql> {
    // Equal bytes are equal in every collation, so an index can serve. But a value that the column's character set
    // lacks would be an error.
    let is_held = |value: &Datum| match (&column.kind, value) {
        (Kind::Text { character_set }, Datum::Text(text)) => match character_set.as_deref() {
            Some("utf8mb4") => true,
            Some("utf8" | "utf8mb3") => text.chars().all(|character| character.len_utf8() < 4),
            Some("latin1" | "ascii") => text.is_ascii(),
            _ => false,
        },
        _ => true,
    };
    let is_direct = values.iter().all(is_held);
    let argument = |value: &Datum| match value {
        Datum::Text(text) if is_direct => Some(Sql { text: "?".to_owned(), arguments: vec![text.as_ref().into()] }),
        other => argument(column, other),
    };
    let (texts, arguments): (Vec<_>, Vec<_>) =
        values.iter().map(|value| argument(value).map(|sql| (sql.text, sql.arguments))).collect::<Option<_>>()?;
    let subject = if is_direct { subject(column) } else { ordered_subject(column) };
    Some(Sql { text: format!("{subject} IN ({})", texts.join(", ")), arguments: arguments.concat() })
}

fn beyond(column: &Column, bound: &Bound<Datum>, is_low: bool) -> Option<Sql> {
    let bound = match (bound, &column.kind) {
        // The server may round a fraction to the digits that the column has.
        (Included(Datum::Int(micros)) | Excluded(Datum::Int(micros)), Kind::DateTime | Kind::Timestamp)
            if micros % SECOND != 0 =>
        {
            Included(Datum::Int((micros.div_euclid(SECOND) + i128::from(!is_low)) * SECOND))
        }
        _ => bound.clone(),
    };
    let (operator, value) = match (&bound, is_low) {
        (Unbounded, _) => return None,
        (Included(value), true) => (">=", value),
        (Excluded(value), true) => (">", value),
        (Included(value), false) => ("<=", value),
        (Excluded(value), false) => ("<", value),
    };
    let value = argument(column, value)?;
    Some(Sql { text: format!("{} {operator} {}", ordered_subject(column), value.text), ..value })
}

fn subject(column: &Column) -> String {
    let name = quote_identifier(column.field.name());
    if column.kind == Kind::CastInteger { format!("CAST({name} AS UNSIGNED)") } else { name }
}

/// The column in a form that MySQL orders as we do: strings by their bytes in UTF-8.
fn ordered_subject(column: &Column) -> String {
    match column.kind {
        Kind::Text { .. } => format!("CAST(CONVERT({} USING utf8mb4) AS BINARY)", subject(column)),
        Kind::Bytes => format!("CAST({} AS BINARY)", subject(column)),
        _ => subject(column),
    }
}

/// What [`ordered_subject`] is compared with. `None` if the server cannot be given the value exactly.
fn argument(column: &Column, value: &Datum) -> Option<Sql> {
    let (text, argument) = match (&column.kind, value) {
        (Kind::Integer | Kind::CastInteger, Datum::Int(number)) => {
            let signed = i64::try_from(*number).map(Value::Int);
            ("?".to_owned(), signed.or_else(|_| u64::try_from(*number).map(Value::UInt)).ok()?)
        }
        // Without the cast, the text would be compared as a double.
        (Kind::Decimal { scale }, Datum::Int(unscaled)) => {
            (format!("CAST(? AS DECIMAL(65, {scale}))"), Decimal128Type::format_decimal(*unscaled, 38, *scale).into())
        }
        (Kind::Date, Datum::Int(days)) => ("?".to_owned(), moment(days.checked_mul(DAY)?, DATETIME_DAYS)?),
        (Kind::DateTime, Datum::Int(micros)) => ("?".to_owned(), moment(*micros, DATETIME_DAYS)?),
        (Kind::Timestamp, Datum::Int(micros)) => ("?".to_owned(), moment(*micros, TIMESTAMP_DAYS)?),
        (Kind::Text { .. }, Datum::Text(text)) => ("UNHEX(?)".to_owned(), hex::encode(text.as_bytes()).into()),
        (Kind::Bytes, Datum::Bytes(bytes)) => ("UNHEX(?)".to_owned(), hex::encode(bytes).into()),
        _ => return None,
    };
    Some(Sql { text, arguments: vec![argument] })
}

fn moment(micros: i128, days: RangeInclusive<i128>) -> Option<Value> {
    let at = DateTime::from_timestamp_micros(micros.try_into().ok()?)?;
    let [month, day, hour, minute, second] =
        [at.month(), at.day(), at.hour(), at.minute(), at.second()].map(|n| n as u8);
    let value = Value::Date(at.year() as u16, month, day, hour, minute, second, at.timestamp_subsec_micros());
    days.contains(&micros.div_euclid(DAY)).then_some(value)
}

fn plain(text: String) -> Sql {
    Sql { text, arguments: Vec::new() }
}

/// `None` if there are no operands.
fn joined(operands: impl IntoIterator<Item = Sql>, operator: &str) -> Option<Sql> {
    let (mut texts, arguments): (Vec<_>, Vec<_>) = operands.into_iter().map(|sql| (sql.text, sql.arguments)).unzip();
    let text = if texts.len() > 1 { format!("({})", texts.join(&format!(" {operator} "))) } else { texts.pop()? };
    Some(Sql { text, arguments: arguments.concat() })
}
