//! Strings. Positions count characters from 1, and a negative one counts from the end.

use std::fmt::Write;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType::{self, Int32, Utf8View};
use arrow::datatypes::Int32Type;
use datafusion::common::Result;

use super::kernel::Arguments;
use crate::cast::cast_array;
use crate::types::past_limit;

/// No function makes a string longer than this out of shorter ones.
const MAX_STRING_BYTES: usize = 1 << 20;

pub(super) fn check_length(function: &str, bytes: usize) -> Result<bool> {
    if bytes > MAX_STRING_BYTES {
        let message = format!("the result of {function} is longer than the limit of 1 MiB; use shorter arguments");
        return Err(past_limit(message));
    }
    Ok(true)
}

function!(concat, |_| Utf8View, |args| {
    let parts = (0..args.arrays.len()).map(|index| args.text(index)).collect::<Result<Vec<_>>>()?;
    args.map_texts(|row, out| {
        check_length("concat", parts.iter().map(|part| part.at(row).len()).sum())?;
        out.extend(parts.iter().map(|part| part.at(row)));
        Ok(true)
    })
});

// Of text or bytes.
function!(byte_length, |_| Int32, |args| {
    let bytes = cast_array(&args.arrays[0], &DataType::BinaryView)?;
    let views = bytes.as_binary_view().views();
    args.map::<Int32Type>(|row| Ok(Some(views[row] as i32)))
});

function!(first_byte, |_| Int32, |args| {
    let texts = args.text(0)?;
    args.map::<Int32Type>(|row| Ok(Some(texts.at(row).bytes().next().map_or(0, i32::from))))
});

// (text, position [, length]): a position of 0 or outside the text gives the empty string.
function!(substring, |_| Utf8View, |args| {
    let (texts, positions) = (args.text(0)?, args.integers(1)?);
    let lengths = (args.arrays.len() > 2).then(|| args.integers(2)).transpose()?;
    args.map_slices(|row| {
        let rest = from_position(texts.at(row), positions.at(row)).unwrap_or_default();
        Some(lengths.as_ref().map_or(rest, |lengths| first_characters(rest, lengths.at(row))))
    })
});

// (text, count)
function!(suffix, |_| Utf8View, |args| {
    let (texts, counts) = (args.text(0)?, args.integers(1)?);
    args.map_slices(|row| match counts.at(row) {
        ..=0 => Some(""),
        count => from_position(texts.at(row), -count).or(Some(texts.at(row))),
    })
});

// (needle, text [, position to start at]): 0 if it is absent.
function!(locate, |_| Int32, |args| {
    let (needles, texts) = (args.text(0)?, args.text(1)?);
    let starts = (args.arrays.len() > 2).then(|| args.integers(2)).transpose()?;
    args.map::<Int32Type>(|row| {
        let start = starts.as_ref().map_or(1, |starts| starts.at(row));
        let rest = if start == 1 { Some(texts.at(row)) } else { from_position(texts.at(row), start.max(0)) };
        let found = rest.and_then(|rest| Some(rest[..find(rest, needles.at(row))?].chars().count()));
        Ok(Some(found.map_or(0, |skipped| start as i32 + skipped as i32)))
    })
});

// (text, length, padding): a longer text is cut, and a negative length gives NULL.
function!(pad_left, |_| Utf8View, |args| pad(args, true));
function!(pad_right, |_| Utf8View, |args| pad(args, false));

function!(repeat, |_| Utf8View, |args| {
    let (texts, counts) = (args.text(0)?, args.integers(1)?);
    args.map_texts(|row, out| {
        let text = texts.at(row);
        let count = if text.is_empty() { 0 } else { counts.at(row).max(0) as usize };
        check_length("repeat", text.len().saturating_mul(count))?;
        out.extend(std::iter::repeat_n(text, count));
        Ok(true)
    })
});

// (text, old, new): an empty `old` changes nothing.
function!(replace, |_| Utf8View, |args| {
    let (texts, olds, news) = (args.text(0)?, args.text(1)?, args.text(2)?);
    args.map_texts(|row, out| {
        let (text, old) = (texts.at(row), olds.at(row));
        for (index, part) in parts(text, old, if old.is_empty() { 1 } else { usize::MAX }).enumerate() {
            if index > 0 {
                out.push_str(news.at(row));
                check_length("replace", out.len())?;
            }
            out.push_str(part);
        }
        Ok(true)
    })
});

// (text, delimiter, position): NULL if there is no such part.
function!(split_part, |_| Utf8View, |args| {
    let (texts, delimiters, positions) = (args.text(0)?, args.text(1)?, args.integers(2)?);
    args.map_slices(|row| {
        let (text, delimiter, position) = (texts.at(row), delimiters.at(row), positions.at(row));
        let index = (position.unsigned_abs() as usize).checked_sub(1)?;
        match (delimiter.is_empty(), position > 0) {
            (true, _) => from_position(text, position).map(|rest| first_characters(rest, 1)),
            (false, true) => parts(text, delimiter, usize::MAX).nth(index),
            (false, false) => text.rsplit(delimiter).nth(index),
        }
    })
});

// (text, delimiter): an empty delimiter gives the characters.
function!(split, |_| DataType::new_list(Utf8View, true), |args| {
    let (texts, delimiters) = (args.text(0)?, args.text(1)?);
    args.map_text_lists(|row, out| {
        match delimiters.at(row) {
            "" => texts.at(row).split_inclusive(|_| true).for_each(|character| out.append_value(character)),
            delimiter => parts(texts.at(row), delimiter, usize::MAX).for_each(|part| out.append_value(part)),
        }
        Ok(true)
    })
});

// Of a BIGINT, text or bytes, in upper case.
function!(hex, |_| Utf8View, |args| {
    if args.arrays[0].data_type().is_integer() {
        let numbers = args.integers(0)?;
        return args.map_texts(|row, out| Ok(write!(out, "{:X}", numbers.at(row)).is_ok()));
    }
    let bytes = cast_array(&args.arrays[0], &DataType::BinaryView)?;
    args.map_texts(|row, out| {
        let bytes = bytes.as_binary_view().value(row);
        check_length("hex", bytes.len() * 2)?;
        let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
        out.extend(digits.map(|digit| char::from(b"0123456789ABCDEF"[usize::from(digit)])));
        Ok(true)
    })
});

/// `str::find` takes longer to prepare a search than a short text takes to search.
fn find(text: &str, needle: &str) -> Option<usize> {
    let Some((&first, rest)) = needle.as_bytes().split_first() else { return Some(0) };
    match text.len() {
        ..64 => text.as_bytes().windows(needle.len()).position(|at| at[0] == first && at[1..].iter().eq(rest)),
        _ => memchr::memmem::find(text.as_bytes(), needle.as_bytes()),
    }
}

/// As `str::splitn`. The delimiter may be empty only if `most` is 1.
pub(super) fn parts<'a>(text: &'a str, delimiter: &'a str, mut most: usize) -> impl Iterator<Item = &'a str> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        most -= 1;
        let Some(end) = (most > 0).then(|| find(text, delimiter)).flatten() else { return Some(text) };
        rest = Some(&text[end + delimiter.len()..]);
        Some(&text[..end])
    })
}

fn from_position(text: &str, position: i64) -> Option<&str> {
    let index = (position.unsigned_abs() as usize).checked_sub(1)?;
    let (start, _) = if position > 0 { text.char_indices().nth(index) } else { text.char_indices().nth_back(index) }?;
    Some(&text[start..])
}

fn first_characters(text: &str, count: i64) -> &str {
    text.char_indices().nth(count.max(0) as usize).map_or(text, |(end, _)| &text[..end])
}

fn pad(args: &Arguments, on_left: bool) -> Result<ArrayRef> {
    let (texts, lengths, paddings) = (args.text(0)?, args.integers(1)?, args.text(2)?);
    args.map_texts(|row, out| {
        let Ok(length) = usize::try_from(lengths.at(row)) else { return Ok(false) };
        check_length("padding", length)?;
        let text = first_characters(texts.at(row), lengths.at(row));
        let (before, after) = if on_left { ("", text) } else { (text, "") };
        out.push_str(before);
        out.extend(paddings.at(row).chars().cycle().take(length - text.chars().count()));
        out.push_str(after);
        Ok(true)
    })
}
