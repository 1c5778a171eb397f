//! The options that every kind of load takes, under the names of Stream Load's headers.

use std::time::Duration;

use hydrofoil_catalog::{CsvDialect, TextCodec};
use hydrofoil_conf::{Error, Properties, PropertyReader, Result, TimeZone, Variables};
use hydrofoil_sql::LoadColumn;
use serde::{Deserialize, Serialize};

use crate::pipeline::{Codec, Envelope, JsonOptions};

pub const FILE_FORMATS: [&str; 4] = ["csv", "json", "parquet", "orc"];
const CODECS: [(&str, Option<Codec>); 8] = [
    ("gzip", Some(Codec::Text(TextCodec::Gzip))),
    ("bzip2", Some(Codec::Text(TextCodec::Bzip2))),
    ("deflate", Some(Codec::Text(TextCodec::Deflate))),
    ("zstd", Some(Codec::Text(TextCodec::Zstd))),
    ("lz4", Some(Codec::Lz4Frame)),
    ("lz4_frame", Some(Codec::Lz4Frame)),
    ("identity", None),
    ("none", None),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Csv,
    /// Its first row names its fields.
    CsvWithNames,
    Json,
    Parquet,
    Orc,
}

#[derive(Clone)]
pub struct Options {
    pub format: Format,
    pub codec: Option<Codec>,
    pub csv: CsvDialect,
    pub is_row_end_chosen: bool,
    pub is_trimming_chosen: bool,
    pub json: JsonOptions,
    pub columns: Vec<LoadColumn>,
    /// Fields that follow those of the file.
    pub path_columns: Vec<String>,
    pub condition: Option<String>,
    pub partitions: Option<Vec<String>>,
    pub are_partitions_temporary: bool,
    pub is_strict: bool,
    pub is_partial: bool,
    pub is_negative: bool,
    pub merge_condition: Option<String>,
    pub max_filter_ratio: Option<f64>,
    pub variables: Variables,
}

/// What the options of a Broker Load are made of. Unlike them, it can be sent to a worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct GivenOptions {
    pub properties: Properties,
    pub zone: TimeZone,
    /// In place of the properties', if the files turned out to be of another.
    pub format: Option<Format>,
    pub path_columns: Vec<String>,
    pub is_negative: bool,
}

impl GivenOptions {
    pub fn read(&self) -> Result<Options> {
        let mut properties = PropertyReader::new(&self.properties);
        properties.text("timeout");
        // Loads start in the order in which they come.
        properties.choice("priority", &["LOWEST", "LOW", "NORMAL", "HIGH", "HIGHEST"])?;
        let options = Options::read(&mut properties, &FILE_FORMATS, &self.zone)?;
        properties.finish()?;
        let (format, path_columns) = (self.format.unwrap_or(options.format), self.path_columns.clone());
        Ok(Options { format, path_columns, is_negative: self.is_negative, ..options })
    }
}

impl Format {
    pub fn named(name: &str) -> Self {
        match name {
            "json" => Self::Json,
            "csv_with_names" => Self::CsvWithNames,
            "parquet" => Self::Parquet,
            "orc" => Self::Orc,
            _ => Self::Csv,
        }
    }
}

impl Options {
    /// `formats` are those that the caller reads, and the first is the default.
    pub fn read(properties: &mut PropertyReader, formats: &[&'static str], zone: &TimeZone) -> Result<Self> {
        let mut variables = Variables::new(properties.text("timezone").map_or(Ok(zone.clone()), str::parse)?);
        variables.set("sql_mode", properties.text("sql_mode"))?;
        let (partitions, temporary) = (properties.text("partitions"), properties.text("temporary_partitions"));
        if partitions.is_some() && temporary.is_some() {
            return Err(Error::invalid("a load fills \"partitions\" or \"temporary_partitions\"; remove one"));
        }
        // Neither can change what is loaded.
        properties.choice("partial_update_mode", &["row", "column", "auto"])?;
        for key in ["load_mem_limit", "exec_mem_limit", "load_dop", "log_rejected_record_num"] {
            properties.parsed(key, "a whole number", |text| text.parse::<i64>().ok())?;
        }

        let format = properties.choice("format", formats)?.unwrap_or(formats[0]);
        let columns = properties.text("columns").map(|text| LoadColumn::parse_list(text, &variables));
        let names = |text: &str| text.split(',').map(|name| unquoted(name).to_owned()).collect();
        let ratio = |text: &str| text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
        let options = Self {
            format: Format::named(format),
            // As a format, a codec means CSV.
            codec: codec_named(format),
            is_row_end_chosen: properties.text("row_delimiter").is_some(),
            is_trimming_chosen: properties.text("trim_space").is_some(),
            csv: CsvDialect::of_load(properties)?,
            json: JsonOptions::read(properties)?,
            columns: columns.transpose().map_err(|error| error.context("in \"columns\""))?.unwrap_or_default(),
            path_columns: Vec::new(),
            condition: properties.text("where").map(str::to_owned),
            partitions: partitions.or(temporary).map(names),
            are_partitions_temporary: temporary.is_some(),
            is_strict: properties.flag("strict_mode")?.unwrap_or(true),
            is_partial: properties.flag("partial_update")?.unwrap_or(false),
            is_negative: false,
            merge_condition: properties.text("merge_condition").map(|name| unquoted(name).to_owned()),
            max_filter_ratio: properties.parsed("max_filter_ratio", "a number from 0 to 1", ratio)?,
            variables,
        };
        let JsonOptions { paths, root, envelope } = &options.json;
        if options.format != Format::Json && (paths.is_some() || root.is_some() || envelope.is_some()) {
            return Err(Error::invalid(
                "\"jsonpaths\", \"json_root\" and \"envelope\" are for JSON; set \"format\" to json",
            ));
        }
        Ok(options)
    }

    pub fn read_codec(&mut self, properties: &mut PropertyReader) -> Result<()> {
        for key in ["compression", "content-encoding"] {
            let named = properties.choice(key, &CODECS.map(|(name, _)| name))?;
            self.codec = named.and_then(codec_named).or(self.codec);
        }
        Ok(())
    }

    pub fn envelope(&self) -> Option<&Envelope> {
        self.json.envelope.as_ref()
    }
}

pub fn read_seconds(properties: &mut PropertyReader, key: &'static str) -> Result<Option<Duration>> {
    const TEN_YEARS: u64 = 10 * 366 * 86_400;
    let seconds = |text: &str| text.parse().ok().filter(|seconds| (1..=TEN_YEARS).contains(seconds));
    Ok(properties.parsed(key, "whole seconds, from 1", seconds)?.map(Duration::from_secs))
}

fn codec_named(name: &str) -> Option<Codec> {
    CODECS.iter().find(|(known, _)| *known == name)?.1
}

fn unquoted(name: &str) -> &str {
    name.trim().trim_matches('`')
}
