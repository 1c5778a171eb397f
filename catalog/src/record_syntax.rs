//! How `FILES()` reads text. Unlike a Hive row, a record may span lines, and a value that does not fit is an error.

use hydrofoil_conf::{PropertyReader, Result};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum RecordSyntax {
    Csv(CsvDialect),
    /// Objects, one after another or in an array.
    Json,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CsvDialect {
    pub separator: String,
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

impl CsvDialect {
    pub(crate) fn from_properties(properties: &mut PropertyReader, fills_short_rows: bool) -> Result<Self> {
        const LONGEST_SEPARATOR_BYTES: usize = 50;
        let is_separator =
            |text: &str| (1..=LONGEST_SEPARATOR_BYTES).contains(&text.len()) && !text.contains(['\r', '\n']);
        let expected = "1 to 50 bytes without a line break";
        let separator = spelt(properties, "csv.column_separator", expected, is_separator)?.unwrap_or("\t".to_owned());
        spelt(properties, "csv.row_delimiter", r"\n, \r\n or \r", |text| ["\n", "\r\n", "\r"].contains(&text))?;

        let is_mark =
            |text: &str| text.len() <= 1 && !text.contains(|mark| "\r\n ".contains(mark) || separator.contains(mark));
        let expected = "one ASCII character that is not in the separator, or nothing";
        let mut mark = |key| {
            Ok::<_, hydrofoil_conf::Error>(spelt(properties, key, expected, is_mark)?.map(|text| text.bytes().next()))
        };
        let (enclose, escape) = (mark("csv.enclose")?, mark("csv.escape")?.flatten());
        Ok(Self {
            enclose: enclose.flatten(),
            is_enclose_chosen: enclose.is_some(),
            // A quote escapes itself in any case.
            escape: escape.filter(|escape| Some(*escape) != enclose.flatten()),
            header_rows: properties
                .parsed("csv.skip_header", "a number of rows", |text| text.parse().ok())?
                .unwrap_or(0),
            trims_spaces: properties.flag("csv.trim_space")?.unwrap_or(false),
            detects_types: properties.flag("auto_detect_types")?.unwrap_or(true),
            fills_short_rows,
            separator,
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
