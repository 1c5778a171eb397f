//! For other engines' views: their meanings where those differ, and guards that fail where ours might.

use std::sync::Arc;

use arrow::datatypes::DataType::{Float64, Utf8View};
use arrow::datatypes::{Float64Type, TimestampMicrosecondType};
use chrono::NaiveDate;
use datafusion::common::exec_err;

use crate::types::{DATETIME, overflow};

function!(strict_divide, |_| Float64, |args| {
    let (dividends, divisors) = (args.doubles(0)?, args.doubles(1)?);
    args.map::<Float64Type>(|row| match (dividends.at(row), divisors.at(row)) {
        (_, 0.0) => exec_err!("a view divides a double by zero; use nullif(divisor, 0) in the view"),
        (a, b) if (a / b).is_infinite() && a.is_finite() => Err(overflow("division", &Float64)),
        (a, b) => Ok(Some(a / b + 0.0)),
    })
});

// (timestamp, column): the timestamp, if every precision that Trino or Presto may read it in gives the same value.
function!(whole_milliseconds, |_| DATETIME, |args| {
    let (moments, columns) = (args.moments(0)?, args.text(1)?);
    args.map::<TimestampMicrosecondType>(|row| match moments.at(row) {
        moment if moment % 1000 == 0 => Ok(Some(moment)),
        _ => exec_err!(
            "a Trino view reads a timestamp finer than a millisecond from column `{}`, which Trino rounds or keeps \
             by a setting that the view does not record; define the view again with CREATE VIEW",
            columns.at(row)
        ),
    })
});

// The text, if Java has one `char` for each of its characters.
function!(without_surrogates, |_| Utf8View, |args| {
    let texts = args.text(0)?;
    let has_surrogates = |row: usize| args.is_valid(row) && texts.at(row).chars().any(|one| one.len_utf16() > 1);
    if (0..args.rows).any(has_surrogates) {
        return exec_err!(
            "a Hive view takes a substring of text with a character beyond U+FFFF, which Hive may count as two; \
             define the view again with CREATE VIEW"
        );
    }
    Ok(Arc::clone(&args.arrays[0]))
});

// (text, type): the text, if it spells an "integer" or a "date" in the one way that every engine reads alike.
function!(plainly_spelt, |_| Utf8View, |args| {
    let (texts, kinds) = (args.text(0)?, args.text(1)?);
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    for row in (0..args.rows).filter(|row| args.is_valid(*row)) {
        let (text, kind) = (texts.at(row), kinds.at(row));
        let is_plain = match kind {
            "date" => text.len() == 10 && text.parse::<NaiveDate>().is_ok_and(|date| date.to_string() == text),
            _ => is_digits(text.strip_prefix('-').unwrap_or(text)),
        };
        if !is_plain {
            return exec_err!(
                "a view casts '{text:.40}' to {kind}, and engines differ on such text; define the view again with CREATE VIEW"
            );
        }
    }
    Ok(Arc::clone(&args.arrays[0]))
});
