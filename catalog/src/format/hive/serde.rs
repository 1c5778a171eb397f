//! From a SerDe and its properties to a [`FileFormat`].

use std::sync::Arc;

use arrow::datatypes::DataType;
use hydrofoil_conf::{Error, Result};

use super::{avro_schema, type_name};
use crate::format::types;
use crate::metastore::{HiveColumn, HivePartition, HiveTable, Parameters, SerDe};
use crate::{
    CsvSyntax, DelimitedSyntax, FileFormat, HiveOrc, JsonSyntax, LineSyntax, RowColumn, RowEncoding, RowFormat,
    unreadable,
};

/// Those in which every byte of a line break means one, and which the decoder maps as Java does.
const CHARSETS: [&str; 12] = [
    "ISO-8859-1",
    "ISO-8859-2",
    "ISO-8859-5",
    "ISO-8859-15",
    "WINDOWS-1250",
    "WINDOWS-1251",
    "WINDOWS-1252",
    "KOI8-R",
    "GBK",
    "GB2312",
    "GB18030",
    "EUC-KR",
];

/// The first that has a key gives its value.
pub struct Properties<'a>(Vec<&'a Parameters>);

impl<'a> Properties<'a> {
    pub fn of(table: &'a HiveTable, partition: Option<&'a HivePartition>) -> Self {
        let of_partition = partition.map(|partition| &partition.serde_parameters);
        Self([Some(&table.parameters), of_partition, Some(&table.serde_parameters)].into_iter().flatten().collect())
    }

    pub fn get(&self, key: &str) -> Option<&'a str> {
        self.0.iter().find_map(|parameters| parameters.get(key)).map(String::as_str)
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.get(key).map(|value| value.eq_ignore_ascii_case("true"))
    }

    fn line_count(&self, key: &str) -> Result<usize> {
        let text = self.get(key).unwrap_or("0");
        text.parse::<u32>().map(|count| count as usize).map_err(|_| wrong(key, text, "a number of lines"))
    }

    /// A number from -128 to 127 is a byte. Of other text, Hive takes the low byte of the first character.
    fn byte(&self, keys: &[&str], default: u8) -> u8 {
        let text = keys.iter().find_map(|key| self.get(key)).unwrap_or_default();
        let first = || text.encode_utf16().next().map_or(default, |unit| unit as u8);
        text.parse::<i8>().map_or_else(|_| first(), |number| number as u8)
    }

    fn character(&self, key: &str, default: char) -> Result<char> {
        self.get(key).map_or(Ok(default), |text| text.chars().next().ok_or_else(|| wrong(key, text, "a character")))
    }
}

/// The table's columns as its SerDe gives them, which are not always those in the metastore.
pub fn table_columns(table: &HiveTable) -> Result<Vec<RowColumn>> {
    columns(table.serde, &table.columns, &Properties::of(table, None))
}

pub fn file_format(table: &HiveTable, partition: Option<&HivePartition>) -> Result<FileFormat> {
    let (serde, listed) = partition.map_or((table.serde, &table.columns), |found| (found.serde, &found.columns));
    // Glue lets a partition leave out its columns.
    let listed = if listed.is_empty() { &table.columns } else { listed };
    let properties = Properties::of(table, partition);
    let syntax = match serde {
        SerDe::Parquet => return Ok(FileFormat::Parquet),
        SerDe::Orc => {
            let is_positional = properties.flag("orc.force.positional.evolution").unwrap_or(false);
            return Ok(FileFormat::Orc(Some(Arc::new(HiveOrc::new(table_columns(table)?, is_positional)?))));
        }
        SerDe::Avro => {
            // Avro fields are found by name, so a partition's own columns do not matter.
            let schema = avro_schema::literal(&Properties::of(table, None)).map(str::to_owned);
            let columns = table_columns(table)?;
            return Ok(FileFormat::Rows(Arc::new(RowFormat::new(
                RowEncoding::Avro { schema },
                columns.clone(),
                columns,
            )?)));
        }
        SerDe::LazySimple => LineSyntax::Delimited(delimited(&properties)?),
        SerDe::OpenCsv => LineSyntax::Csv(csv(&properties)?),
        SerDe::HiveJson => LineSyntax::Json(JsonSyntax::default()),
        SerDe::OpenxJson => LineSyntax::Json(openx(&properties)),
    };
    let stored = columns(serde, listed, &properties)?;
    require_readable(&syntax, &stored, &properties)?;
    let header_lines = properties.line_count("skip.header.line.count")?;
    let encoding =
        RowEncoding::Text { syntax, header_lines, footer_lines: properties.line_count("skip.footer.line.count")? };
    Ok(FileFormat::Rows(Arc::new(RowFormat::new(encoding, stored, table_columns(table)?)?)))
}

fn columns(serde: SerDe, listed: &[HiveColumn], properties: &Properties) -> Result<Vec<RowColumn>> {
    match (serde, avro_schema::literal(properties)) {
        (SerDe::Avro, Some(schema)) => avro_schema::columns(schema),
        (SerDe::OpenCsv, _) => listed.iter().map(|column| type_name::column(&column.name, "string")).collect(),
        _ => listed.iter().map(|column| type_name::column(&column.name, &column.type_name)).collect(),
    }
}

fn delimited(properties: &Properties) -> Result<DelimitedSyntax> {
    let chosen = [
        properties.byte(&["field.delim", "serialization.format"], 1),
        // Hive 2 has the second spelling.
        properties.byte(&["collection.delim", "colelction.delim"], 2),
        properties.byte(&["mapkey.delim"], 3),
    ];
    let fixed = (4..=8).chain([11]).chain(14..=26).chain(28..=31).chain(128..=255);
    let charset = charset(properties);
    if let Some(other) = charset.as_deref().filter(|charset| !CHARSETS.contains(charset)) {
        return Err(unreadable(format_args!("text files with the serialization.encoding {other}")));
    }
    Ok(DelimitedSyntax {
        separators: chosen.into_iter().chain(fixed).collect(),
        escape: properties.get("escape.delim").map(|_| properties.byte(&["escape.delim"], b'\\')),
        null: properties.get("serialization.null.format").unwrap_or("\\N").to_owned(),
        last_column_takes_rest: properties.flag("serialization.last.column.takes.rest").unwrap_or(false),
        charset,
    })
}

fn charset(properties: &Properties) -> Option<String> {
    let name = properties.get("serialization.encoding")?.to_ascii_uppercase();
    match name.as_str() {
        "UTF-8" | "UTF8" => None,
        "LATIN1" | "ISO8859_1" => Some("ISO-8859-1".to_owned()),
        _ => Some(name),
    }
}

fn csv(properties: &Properties) -> Result<CsvSyntax> {
    let (separator, quote) = (properties.character("separatorChar", ',')?, properties.character("quoteChar", '"')?);
    // The SerDe takes a double quote to mean the default.
    let escape = Some(properties.character("escapeChar", '"')?).filter(|escape| *escape != '"').unwrap_or('\\');
    if separator == quote || separator == escape || (quote == escape && quote != '\0') {
        return Err(Error::invalid(format!(
            "its separatorChar {separator:?}, quoteChar {quote:?} and escapeChar {escape:?} must all differ; \
             correct the SerDe's properties"
        )));
    }
    Ok(CsvSyntax { separator, quote, escape })
}

fn openx(properties: &Properties) -> JsonSyntax {
    let entries = properties.0.iter().rev().copied().flatten();
    let keys = entries.filter_map(|(name, key)| Some((name.strip_prefix("mapping.")?.to_lowercase(), key.clone())));
    JsonSyntax {
        is_openx: true,
        ignores_malformed: properties.flag("ignore.malformed.json").unwrap_or(false),
        is_case_sensitive: properties.flag("case.insensitive") == Some(false),
        dots_are_underscores: properties.flag("dots.in.keys").unwrap_or(false),
        keys: keys.collect(),
    }
}

fn require_readable(syntax: &LineSyntax, columns: &[RowColumn], properties: &Properties) -> Result<()> {
    let has = |wanted: DataType| columns.iter().any(|column| holds(column.field.data_type(), &wanted));
    let is_set = |key| properties.get(key).is_some_and(|value| !value.is_empty());
    let refused = match syntax {
        _ if properties.get("line.delim").is_some_and(|value| !["\n", "10"].contains(&value)) => {
            "text tables with a line.delim other than a newline"
        }
        _ if is_set("textinputformat.record.delimiter") => "text tables with textinputformat.record.delimiter",
        _ if is_set("timestamp.formats") && has(types::either_time()) => "text tables with timestamp.formats",
        _ if has(types::instant()) => "text tables with a timestamp with local time zone",
        LineSyntax::Csv(_) | LineSyntax::Json(_) if charset(properties).is_some() => {
            "CSV and JSON tables with a serialization.encoding other than UTF-8"
        }
        LineSyntax::Delimited(_)
            if properties.flag("hive.serialization.decode.binary.as.base64") == Some(false)
                && has(DataType::BinaryView) =>
        {
            "text tables that turn off hive.serialization.decode.binary.as.base64"
        }
        // Its versions disagree on whether they are Base64.
        LineSyntax::Json(_) if has(DataType::BinaryView) => "JSON tables with binary columns",
        _ => return Ok(()),
    };
    Err(unreadable(refused))
}

fn holds(data_type: &DataType, wanted: &DataType) -> bool {
    match data_type {
        DataType::List(child) | DataType::Map(child, _) => holds(child.data_type(), wanted),
        DataType::Struct(members) => members.iter().any(|member| holds(member.data_type(), wanted)),
        _ => data_type == wanted,
    }
}

fn wrong(key: &str, value: &str, expected: &str) -> Error {
    Error::invalid(format!("its property {key} is \"{value}\"; set it to {expected} with ALTER TABLE in Hive"))
}
