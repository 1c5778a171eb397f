//! A storage descriptor: how the files of a Hive table or partition are written.

use std::collections::BTreeMap;

use hydrofoil_conf::Result;

use super::thrift::Value;
use crate::unreadable;

/// A metastore updates these as rows are written, and they say nothing of how to read them.
const BOOKKEEPING: [&str; 8] = [
    "transient_lastDdlTime",
    "last_modified_",
    "numFiles",
    "numRows",
    "totalSize",
    "rawDataSize",
    "COLUMN_STATS_ACCURATE",
    "spark.sql.",
];

pub type Parameters = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SerDe {
    Parquet,
    Orc,
    LazySimple,
    OpenCsv,
    HiveJson,
    OpenxJson,
    Avro,
}

impl SerDe {
    pub fn named(input_format: &str, library: &str) -> Result<Self> {
        match (input_format.rsplit('.').next().unwrap_or_default(), library) {
            ("MapredParquetInputFormat" | "DeprecatedParquetInputFormat", _) => Ok(Self::Parquet),
            (class, _) if class.starts_with("Hoodie") => Err(unreadable("Hudi partitions in a Hive table")),
            ("OrcInputFormat", _) => Ok(Self::Orc),
            ("AvroContainerInputFormat", "org.apache.hadoop.hive.serde2.avro.AvroSerDe") => Ok(Self::Avro),
            ("TextInputFormat", "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe") => Ok(Self::LazySimple),
            ("TextInputFormat", "org.apache.hadoop.hive.serde2.OpenCSVSerde") => Ok(Self::OpenCsv),
            (
                "TextInputFormat",
                "org.apache.hive.hcatalog.data.JsonSerDe" | "org.apache.hadoop.hive.serde2.JsonSerDe",
            ) => Ok(Self::HiveJson),
            ("TextInputFormat", "org.openx.data.jsonserde.JsonSerDe") => Ok(Self::OpenxJson),
            ("TextInputFormat" | "AvroContainerInputFormat", _) => {
                Err(unreadable(format_args!("files with the SerDe \"{library}\"")))
            }
            _ => Err(unreadable(format_args!("files with the input format \"{input_format}\""))),
        }
    }
}

pub fn parameters(map: &Value) -> Parameters {
    let Value::Map(entries) = map else { return Parameters::new() };
    let kept = entries.iter().filter(|(key, _)| !BOOKKEEPING.iter().any(|prefix| key.text().starts_with(prefix)));
    kept.map(|(key, value)| (key.text().to_owned(), value.text().to_owned())).collect()
}
