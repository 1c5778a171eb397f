//! How to read a file that stores whole rows: a Hive SerDe and its options, as plain data.

use std::collections::BTreeMap;

use arrow::datatypes::Field;
use hydrofoil_conf::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{RecordSyntax, unreadable};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct RowFormat {
    pub encoding: RowEncoding,
    /// The partition's columns, which stand for the table's by position. The table's later ones are NULL.
    pub stored: Vec<RowColumn>,
    /// The table's columns, less its partition keys.
    pub declared: Vec<RowColumn>,
    digest: u128,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RowColumn {
    pub field: Field,
    /// One for each type in the field that is not nested, depth first.
    pub limits: Vec<TextLimit>,
}

/// In characters. A SerDe cuts longer text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TextLimit {
    None,
    Varchar(usize),
    /// Spaces at the end are padding.
    Char(usize),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum RowEncoding {
    /// One row to a line, after the header lines and before the footer lines of each file.
    Text {
        syntax: LineSyntax,
        header_lines: usize,
        footer_lines: usize,
    },
    /// Container files. The table's schema, if it has one, gives defaults and aliases.
    Avro {
        schema: Option<String>,
    },
    Records(RecordSyntax),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum LineSyntax {
    Delimited(DelimitedSyntax),
    Csv(CsvSyntax),
    Json(JsonSyntax),
}

/// LazySimpleSerDe.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DelimitedSyntax {
    /// One for each level of nesting, from that between columns. A map takes two.
    pub separators: Vec<u8>,
    pub escape: Option<u8>,
    pub null: String,
    pub last_column_takes_rest: bool,
    /// In upper case. `None` is UTF-8.
    pub charset: Option<String>,
}

/// OpenCSVSerde.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct CsvSyntax {
    pub separator: char,
    pub quote: char,
    pub escape: char,
}

/// The default is Hive's own JsonSerDe. The other options are those of OpenX's.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JsonSyntax {
    pub is_openx: bool,
    pub ignores_malformed: bool,
    pub is_case_sensitive: bool,
    pub dots_are_underscores: bool,
    /// From the name of a column or struct member to its key.
    pub keys: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TextCodec {
    Gzip,
    Bzip2,
    Deflate,
    Zstd,
    Snappy,
    Lz4,
}

impl RowFormat {
    pub fn new(encoding: RowEncoding, stored: Vec<RowColumn>, declared: Vec<RowColumn>) -> Result<Self> {
        let described = serde_json::to_vec(&(&encoding, &stored, &declared)).map_err(Error::internal)?;
        Ok(Self { encoding, stored, declared, digest: xxhash_rust::xxh3::xxh3_128(&described) })
    }

    /// Of everything here. Views store it, as part of a split's identity.
    pub fn digest(&self) -> u128 {
        self.digest
    }
}

impl TextCodec {
    /// Hadoop goes by the end of a text file's name alone.
    pub fn of(path: &str) -> Result<Option<Self>> {
        Ok(Some(match path.rsplit_once('.').map_or("", |(_, extension)| extension) {
            "gz" => Self::Gzip,
            "bz2" => Self::Bzip2,
            "deflate" => Self::Deflate,
            "zst" => Self::Zstd,
            "snappy" => Self::Snappy,
            "lz4" => Self::Lz4,
            other @ ("lzo" | "lzo_deflate" | "xz" | "br" | "zip" | "gzip" | "zstd" | "GZ") => {
                return Err(unreadable(format_args!("text files compressed as .{other}")));
            }
            _ => return Ok(None),
        }))
    }
}
