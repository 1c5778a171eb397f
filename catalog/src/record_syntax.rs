//! How `FILES()` and loads read text. Unlike a Hive row, a record may span lines, and a value that does not fit is an error.

use hydrofoil_conf::{PropertyReader, Result};
use serde::{Deserialize, Serialize};

const LONGEST_SEPARATOR_BYTES: usize = 50;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RecordSyntax {
    Csv(CsvDialect),
    /// Objects, one after another or in an array.
    Json,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CsvDialect {
    pub separator: String,
    pub row_end: RowEnd,
    pub enclose: Option<u8>,
    /// False if `csv.enclose` was left out, and not set to nothing.
    pub is_enclose_chosen: bool,
    pub escape: Option<u8>,
    pub header_rows: usize,
    pub trims_spaces: bool,
    pub detects_types: bool,
    /// Whether a row may lack its last fields.
    pub fills_short_rows: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RowEnd {
    /// LF, CR LF or CR.
    AnyBreak,
    /// LF or CR LF.
    LineFeed,
    Text(String),
}

impl Default for CsvDialect {
    fn default() -> Self {
        Self {
            separator: "\t".to_owned(),
            row_end: RowEnd::LineFeed,
            enclose: None,
            is_enclose_chosen: false,
            escape: None,
            header_rows: 0,
            trims_spaces: false,
            detects_types: true,
            fills_short_rows: false,
        }
    }
}

impl CsvDialect {
    pub(crate) fn from_properties(properties: &mut PropertyReader, fills_short_rows: bool) -> Result<Self> {
        let keys = ["csv.column_separator", "csv.enclose", "csv.escape", "csv.skip_header", "csv.trim_space"];
        spelt(properties, "csv.row_delimiter", r"\n, \r\n or \r", |text| ["\n", "\r\n", "\r"].contains(&text))?;
        Ok(Self {
            detects_types: properties.flag("auto_detect_types")?.unwrap_or(true),
            fills_short_rows,
            ..Self::read(properties, keys, RowEnd::AnyBreak)?
        })
    }

    /// The separator and the quote of `INSERT INTO FILES()`.
    pub fn marks_to_write(properties: &mut PropertyReader) -> Result<(String, Option<u8>)> {
        let keys = ["csv.column_separator", "csv.enclose"].into_iter();
        let given = keys.filter_map(|key| Some((key.to_owned(), properties.text(key)?.to_owned()))).collect();
        let Self { separator, enclose, .. } = Self::from_properties(&mut PropertyReader::new(&given), false)?;
        Ok((separator, enclose))
    }

    pub fn of_load(properties: &mut PropertyReader) -> Result<Self> {
        let is_allowed = |text: &str| (1..=LONGEST_SEPARATOR_BYTES).contains(&text.len());
        let delimiter = spelt(properties, "row_delimiter", "1 to 50 bytes", is_allowed)?;
        let row_end = delimiter.filter(|text| text != "\n").map_or(RowEnd::LineFeed, RowEnd::Text);
        Self::read(properties, ["column_separator", "enclose", "escape", "skip_header", "trim_space"], row_end)
    }

    fn read(properties: &mut PropertyReader, keys: [&'static str; 5], row_end: RowEnd) -> Result<Self> {
        let [separator, enclose, escape, skip_header, trim_space] = keys;
        let delimiter = if let RowEnd::Text(text) = &row_end { text.as_str() } else { "\n" };
        let is_separator = |text: &str| {
            (1..=LONGEST_SEPARATOR_BYTES).contains(&text.len())
                && !text.contains(['\r', '\n'])
                && !text.contains(delimiter)
        };
        let expected = "1 to 50 bytes without a line break or the row delimiter";
        let separator = spelt(properties, separator, expected, is_separator)?.unwrap_or("\t".to_owned());

        // An HTTP header cannot easily be empty.
        let is_nothing = |text: &str| text.eq_ignore_ascii_case("none");
        let taken = format!("\r\n {separator}{delimiter}");
        let is_mark = |text: &str| is_nothing(text) || text.len() <= 1 && !text.contains(|mark| taken.contains(mark));
        let expected = "one ASCII character that is not in the separator, or nothing";
        let mut mark = |key| {
            let text = spelt(properties, key, expected, is_mark)?;
            Ok::<_, hydrofoil_conf::Error>(text.map(|text| text.bytes().next().filter(|_| !is_nothing(&text))))
        };
        let (enclose, escape) = (mark(enclose)?, mark(escape)?.flatten());
        Ok(Self {
            enclose: enclose.flatten(),
            is_enclose_chosen: enclose.is_some(),
            // A quote escapes itself in any case.
            escape: escape.filter(|escape| Some(*escape) != enclose.flatten()),
            header_rows: properties.parsed(skip_header, "a number of rows", |text| text.parse().ok())?.unwrap_or(0),
            trims_spaces: properties.flag(trim_space)?.unwrap_or(false),
            separator,
            row_end,
            ..Self::default()
        })
    }
}

/// Characters as they are, or spelt as `\t` or `\x01`.
fn spelt(
    properties: &mut PropertyReader,
    key: &'static str,
    expected: &str,
    is_allowed: impl Fn(&str) -> bool,
) -> Result<Option<String>> {
    // Taken first, since `parsed` trims a tab away.
    let written = properties.text(key).unwrap_or_default();
    let text = match written.strip_prefix("\\x").or(written.strip_prefix("0x")) {
        Some(digits) => hex::decode(digits.replace("\\x", "")).ok().and_then(|bytes| String::from_utf8(bytes).ok()),
        None => Some(written.replace("\\t", "\t").replace("\\r", "\r").replace("\\n", "\n")),
    };
    properties.parsed(key, expected, |_| text.filter(|text| is_allowed(text)))
}
