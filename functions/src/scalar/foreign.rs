//! For other engines' views: their meanings where those differ, and guards that fail where ours might.

use std::sync::Arc;

use arrow::datatypes::DataType::{Float64, Utf8View};
use arrow::datatypes::Float64Type;
use chrono::NaiveDate;
use datafusion::common::exec_err;

// One character for one, as Unicode's simple mappings have it: ß stays, and a final Σ is σ.
function!(lower_each_character, |_| Utf8View, |args| {
    let texts = args.text(0)?;
    args.map_texts(|row, out| {
        out.extend(texts.at(row).chars().flat_map(|character| character.to_lowercase().take(1)));
        Ok(true)
    })
});

function!(upper_each_character, |_| Utf8View, |args| {
    let upper = |character: char| match u32::from(character) {
        // Greek letters with an iota below, whose full mapping has two characters.
        code @ (0x1F80..=0x1F87 | 0x1F90..=0x1F97 | 0x1FA0..=0x1FA7) => char::from_u32(code + 8),
        code @ (0x1FB3 | 0x1FC3 | 0x1FF3) => char::from_u32(code + 9),
        _ if character.to_uppercase().len() > 1 => Some(character),
        _ => character.to_uppercase().next(),
    };
    let texts = args.text(0)?;
    args.map_texts(|row, out| {
        out.extend(texts.at(row).chars().filter_map(upper));
        Ok(true)
    })
});

function!(nonzero_divisor, |_| Float64, |args| {
    let divisors = args.doubles(0)?;
    args.map::<Float64Type>(|row| match divisors.at(row) {
        0.0 => exec_err!("a view divides a double by zero, which gives no number; use nullif(divisor, 0) in the view"),
        divisor => Ok(Some(divisor)),
    })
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
