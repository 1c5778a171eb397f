//! The texts that stand for one partition value. A metastore matches names as text, and `month=01` is the integer 1.

use chrono::{Datelike, NaiveDate};

use crate::Datum;

/// With leading zeros. The longest BIGINT has 19.
const MOST_DIGITS: usize = 20;

/// `None` if they cannot be listed for a key of this type, or for this value.
pub fn spellings(value: &Datum, type_name: &str) -> Option<Vec<String>> {
    match value {
        Datum::Text(text) if type_name == "string" && is_plain(text) => Some(vec![text.to_string()]),
        Datum::Int(number) if is_integer(type_name) => Some(of_integer(*number)),
        Datum::Int(days) if type_name == "date" => of_date(NaiveDate::from_epoch_days((*days).try_into().ok()?)?),
        _ => None,
    }
}

/// Whether a statement that asks for `value` by its spellings finds the partition that spells it `text`.
pub fn is_found(text: &str, value: &Datum, type_name: &str) -> bool {
    match value {
        Datum::Int(_) if is_integer(type_name) => text.trim_start_matches(['+', '-']).len() <= MOST_DIGITS,
        Datum::Int(_) if type_name == "date" => {
            let is_usual =
                text.len() == "2024-01-01".len() && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'-'));
            is_usual || spellings(value, type_name).is_none_or(|all| all.iter().any(|one| one == text))
        }
        _ => true,
    }
}

/// Hive does not escape it in a name, and as a regular expression it matches itself.
pub fn is_plain(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

fn is_integer(type_name: &str) -> bool {
    matches!(type_name, "tinyint" | "smallint" | "int" | "bigint")
}

fn of_integer(number: i128) -> Vec<String> {
    let signs: &[&str] = match number {
        ..0 => &["-"],
        0 => &["", "+", "-"],
        1.. => &["", "+"],
    };
    let digits = &number.unsigned_abs().to_string();
    let padded = |sign| (digits.len()..=MOST_DIGITS).map(move |width| format!("{sign}{digits:0>width$}"));
    signs.iter().flat_map(padded).collect()
}

fn of_date(date: NaiveDate) -> Option<Vec<String>> {
    let year = Some(date.year()).filter(|year| (1000..=9999).contains(year))?;
    let forms = |number: u32| (if number < 10 { 1 } else { 2 }..=2).map(move |width| format!("{number:0width$}"));
    let with_month = |month: String| forms(date.day()).map(move |day| format!("{year}-{month}-{day}"));
    Some(forms(date.month()).flat_map(with_month).collect())
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::DataType;

    use super::*;
    use crate::format::types::parse_value;

    #[test]
    fn every_text_that_is_read_as_a_value_is_asked_for_or_refused() {
        let (longest, too_long) = (format!("+{:020}", 7), format!("{:021}", 7));
        let integers = (["7", "07", "+7", "-007", "-0", &longest], [too_long.as_str()]);
        let dates = (["2024-01-05", "2024-1-05", "2024-01-5", "2024-1-5", "2024-11-15", "987-1-1"], ["+2024-1-05"]);
        for ((found, refused), type_name, data_type) in
            [(integers, "int", DataType::Int32), (dates, "date", DataType::Date32)]
        {
            for text in found.into_iter().chain(refused) {
                let value = parse_value(text, &data_type).unwrap();
                let is_asked_for = spellings(&value, type_name).is_none_or(|all| all.contains(&text.to_owned()));
                assert_eq!([is_asked_for, is_found(text, &value, type_name)], [found.contains(&text); 2], "{text}");
            }
        }
    }
}
