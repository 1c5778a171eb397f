//! Functions of strings that go character by character, as Java's do.

use arrow::array::AsArray;
use arrow::datatypes::DataType::{self, Int32, Int64, Utf8View};
use arrow::datatypes::{Int32Type, Int64Type};
use datafusion::common::{exec_datafusion_err, exec_err};
use unicode_normalization::UnicodeNormalization;

use super::string::{check_length, parts};

// One character for one, as Unicode's simple mappings have it: ß stays, and a final Σ is σ.
function!(lower_each_character, |_| Utf8View, |args| {
    let texts = args.text(0)?;
    args.map_texts(|row, out| {
        if texts.at(row).is_ascii() {
            out.push_str(texts.at(row));
            out.make_ascii_lowercase();
        } else {
            out.extend(texts.at(row).chars().flat_map(|character| character.to_lowercase().take(1)));
        }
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
        if texts.at(row).is_ascii() {
            out.push_str(texts.at(row));
            out.make_ascii_uppercase();
        } else {
            out.extend(texts.at(row).chars().filter_map(upper));
        }
        Ok(true)
    })
});

// (text, whether at the start, whether at the end): without what Java takes for white space.
function!(trim_white_space, |_| Utf8View, |args| {
    let (texts, [at_start, at_end]) = (args.text(0)?, [1, 2].map(|index| args.arrays[index].as_boolean().value(0)));
    let is_space = |character: char| match character {
        '\u{1c}'..='\u{1f}' => true,
        '\u{85}' | '\u{a0}' | '\u{2007}' | '\u{202f}' => false,
        other => other.is_whitespace(),
    };
    args.map_slices(|row| {
        let text = if at_start { texts.at(row).trim_start_matches(is_space) } else { texts.at(row) };
        Some(if at_end { text.trim_end_matches(is_space) } else { text })
    })
});

// (text, needle, which): a negative one counts from the end. Occurrences may overlap.
function!(locate_occurrence, |_| Int64, |args| {
    let (texts, needles, counts) = (args.text(0)?, args.text(1)?, args.integers(2)?);
    args.map::<Int64Type>(|row| {
        let (text, needle, count) = (texts.at(row), needles.at(row), counts.at(row));
        let Some(skipped) = (count.unsigned_abs() as usize).checked_sub(1) else {
            return exec_err!("the occurrences of strpos count from 1, or back from -1");
        };
        let mut starts = text.char_indices().map(|(at, _)| at).filter(|&at| text[at..].starts_with(needle));
        let found = if count > 0 { starts.nth(skipped) } else { starts.nth_back(skipped) };
        let found = if needle.is_empty() { Some(0) } else { found };
        Ok(Some(found.map_or(0, |at| text[..at].chars().count() as i64 + 1)))
    })
});

// (text, old, new): an empty `old` is found around every character.
function!(replace_everywhere, |_| Utf8View, |args| {
    let (texts, olds, news) = (args.text(0)?, args.text(1)?, args.text(2)?);
    args.map_texts(|row, out| {
        for (index, part) in texts.at(row).split(olds.at(row)).enumerate() {
            out.extend([if index > 0 { news.at(row) } else { "" }, part]);
            check_length("replace", out.len())?;
        }
        Ok(true)
    })
});

// (text, delimiter, the most parts)
function!(split_at_most, |_| DataType::new_list(Utf8View, true), |args| {
    let (texts, delimiters, limits) = (args.text(0)?, args.text(1)?, args.integers(2)?);
    args.map_text_lists(|row, out| {
        if limits.at(row) < 1 || delimiters.at(row).is_empty() {
            return exec_err!("split takes a delimiter that is not empty, and a limit of 1 or more");
        }
        parts(texts.at(row), delimiters.at(row), limits.at(row) as usize).for_each(|part| out.append_value(part));
        Ok(true)
    })
});

// (pattern, escape or ''): the pattern of a LIKE, with the backslash as its escape.
function!(like_pattern, |_| Utf8View, |args| {
    let (patterns, escapes) = (args.text(0)?, args.text(1)?);
    args.map_texts(|row, out| {
        let (mut characters, escape) = (patterns.at(row).chars(), escapes.at(row).chars().next());
        if escapes.at(row).chars().count() > 1 {
            return exec_err!("the ESCAPE of LIKE must be one character");
        }
        while let Some(mut next) = characters.next() {
            let is_escaped = Some(next) == escape;
            if is_escaped {
                let escaped = characters.next().filter(|escaped| [next, '%', '_'].contains(escaped));
                next = escaped.ok_or_else(|| exec_datafusion_err!("%, _ or itself must follow the ESCAPE of LIKE"))?;
            }
            out.extend((next == '\\' || is_escaped && matches!(next, '%' | '_')).then_some('\\'));
            out.push(next);
        }
        Ok(true)
    })
});

function!(from_code_point, |_| Utf8View, |args| {
    let codes = args.integers(0)?;
    args.map_texts(|row, out| {
        let character = codes.at(row).try_into().ok().and_then(char::from_u32);
        out.push(character.ok_or_else(|| exec_datafusion_err!("{} is not a Unicode code point", codes.at(row)))?);
        Ok(true)
    })
});

function!(code_point, |_| Int32, |args| {
    let texts = args.text(0)?;
    args.map::<Int32Type>(|row| match texts.at(row).parse::<char>() {
        Ok(only) => Ok(Some(only as i32)),
        Err(_) => exec_err!("codepoint takes exactly one character"),
    })
});

function!(hamming_distance, |_| Int64, |args| {
    let (firsts, seconds) = (args.text(0)?, args.text(1)?);
    args.map::<Int64Type>(|row| match strsim::hamming(firsts.at(row), seconds.at(row)) {
        Ok(distance) => Ok(Some(distance as i64)),
        Err(_) => exec_err!("hamming_distance takes two strings of the same length"),
    })
});

function!(levenshtein_distance, |_| Int64, |args| {
    const MAX_STEPS: usize = 1_000_000;
    let (firsts, seconds) = (args.text(0)?, args.text(1)?);
    args.map::<Int64Type>(|row| {
        let (first, second) = (firsts.at(row), seconds.at(row));
        if first.chars().count() * second.chars().count().saturating_sub(1) > MAX_STEPS {
            return exec_err!(
                "the strings of levenshtein_distance are too long; their lengths multiply to over a million"
            );
        }
        Ok(Some(strsim::levenshtein(first, second) as i64))
    })
});

// (text, "nfc", "nfd", "nfkc" or "nfkd")
function!(normalize, |_| Utf8View, |args| {
    let (texts, forms) = (args.text(0)?, args.text(1)?);
    args.map_texts(|row, out| {
        match (texts.at(row), forms.at(row)) {
            (text, _) if text.is_ascii() => out.push_str(text),
            (text, "nfd") => out.extend(text.nfd()),
            (text, "nfkc") => out.extend(text.nfkc()),
            (text, "nfkd") => out.extend(text.nfkd()),
            (text, _) => out.extend(text.nfc()),
        }
        Ok(true)
    })
});

// (text, flags, width): as in a format, `-` pads on the right; for a number, `,` groups, `0` pads and `+` signs.
function!(justified, |_| Utf8View, |args| {
    let (texts, flags, width) = (args.text(0)?, args.text(1)?.at(0), args.integers(2)?.at(0) as usize);
    check_length("format", width)?;
    args.map_texts(|row, out| {
        let text = texts.at(row);
        let (sign, digits) = text.split_at(usize::from(text.starts_with('-')));
        let whole = digits.bytes().take_while(u8::is_ascii_digit).count();
        out.push_str(if flags.contains('+') && sign.is_empty() && whole > 0 { "+" } else { sign });
        let after_sign = out.len();
        for (index, digit) in digits[..whole].char_indices() {
            out.extend((flags.contains(',') && index > 0 && (whole - index) % 3 == 0).then_some(','));
            out.push(digit);
        }
        out.push_str(&digits[whole..]);
        let (at, filler) = match flags {
            _ if flags.contains('-') => (out.len(), " "),
            _ if flags.contains('0') && whole > 0 => (after_sign, "0"),
            _ => (0, " "),
        };
        if let Some(missing @ 1..) = width.checked_sub(out.chars().count()) {
            out.insert_str(at, &filler.repeat(missing));
        }
        Ok(true)
    })
});
