//! Debezium's encodings of dates, times, decimals and bytes, as the text that a column reads.
//!
//! A record's schema names each encoding. Without one, the column's type and the options must leave no doubt.

use std::borrow::Cow;

use base64::prelude::*;
use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta};
use datafusion::arrow::datatypes::{Decimal256Type, DecimalType, i256};
use hydrofoil_conf::{PropertyReader, Result};
use hydrofoil_engine::text::excerpt;
use hydrofoil_storage::ColumnType;
use serde_json::Value;

use super::Mapping;
use super::changes::member;
use super::json::Cell;
use super::json_path::{object, text};

/// What stands for a large value that an update did not change: as text, as bytes and as a UUID.
const UNAVAILABLE: [&str; 3] = [
    "__debezium_unavailable_value",
    "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==",
    "b68a35a7-17ad-35b3-af2a-ae46edb4545a",
];
const MILLIS: i64 = 1_000_000;
const MICROS: i64 = 1000;
const NANOS: i64 = 1;

/// What the options say of records without a schema.
#[derive(Clone)]
pub struct Unschemed {
    unit_nanos: Option<i64>,
    has_binary_decimals: Option<bool>,
}

#[derive(Clone, Copy)]
enum Encoding {
    Plain,
    Days,
    /// These two count units of so many nanoseconds.
    Timestamp(i64),
    Time(i64),
    Zoned,
    /// With its scale.
    Decimal(i8),
    VariableDecimal,
    Bits,
    Bytes,
    Json,
}

pub(super) struct Decoder<'m, 'a> {
    mapping: &'m Mapping,
    unschemed: &'m Unschemed,
    /// Records repeat it.
    schema: Option<&'a str>,
    /// For each field, by the schema.
    encodings: Vec<Encoding>,
}

impl Unschemed {
    pub(super) fn read(properties: &mut PropertyReader) -> Result<Self> {
        let unit = properties.choice("debezium_time_unit", &["ms", "us", "ns"])?;
        let decimals = properties.choice("debezium_decimals", &["precise", "string"])?;
        let nanos = |unit| match unit {
            "ms" => MILLIS,
            "us" => MICROS,
            _ => NANOS,
        };
        Ok(Self { unit_nanos: unit.map(nanos), has_binary_decimals: decimals.map(|mode| mode == "precise") })
    }
}

impl<'m, 'a> Decoder<'m, 'a> {
    pub fn new(mapping: &'m Mapping, unschemed: &'m Unschemed) -> Self {
        Self { mapping, unschemed, schema: None, encodings: Vec::new() }
    }

    pub fn use_schema(&mut self, schema: Option<&'a str>) -> Result<(), String> {
        if let Some(text) = schema.filter(|_| schema != self.schema) {
            let parsed: Value =
                serde_json::from_str(text).map_err(|cause| format!("its schema is unreadable: {cause}"))?;
            let row = members(&parsed).find(|part| part["field"] == "after" || part["field"] == "before");
            let by_name = row
                .into_iter()
                .flat_map(members)
                .filter_map(|field| Some((field["field"].as_str()?.to_lowercase(), field)));
            let by_name: foldhash::HashMap<_, _> = by_name.collect();
            let encoding =
                |name: &str| by_name.get(&name.to_lowercase()).map_or(Encoding::Plain, |field| Encoding::of(field));
            self.encodings = self.mapping.record_fields().iter().map(|field| encoding(&field.name)).collect();
        }
        self.schema = schema;
        Ok(())
    }

    /// `plain` is what the value `json` would be in any other load.
    pub fn decode(&self, field: usize, json: &'a str, plain: Cow<'a, str>) -> Result<Cell<'a>, String> {
        if is_unavailable(json) {
            return Err("Debezium left the value out; set REPLICA IDENTITY FULL on the source table".to_owned());
        }
        let target = self.mapping.record_fields()[field].target.as_ref();
        let encoding = if self.schema.is_some() { self.encodings[field] } else { self.infer(target, json, &plain)? };
        let count = json.parse::<i64>().ok();
        let span = |unit_nanos: i64| {
            let nanos = i128::from(count?) * i128::from(unit_nanos);
            TimeDelta::new(nanos.div_euclid(1_000_000_000).try_into().ok()?, nanos.rem_euclid(1_000_000_000) as u32)
        };
        let moment = |unit_nanos| DateTime::UNIX_EPOCH.naive_utc().checked_add_signed(span(unit_nanos)?);
        let decoded = match encoding {
            Encoding::Plain => return Ok(Cell::Text(plain)),
            Encoding::Json => return text(json).map(Cell::Text),
            Encoding::Decimal(_) if !json.starts_with('"') => return Ok(Cell::Text(plain)),
            Encoding::Zoned if !matches!(target, None | Some(ColumnType::Datetime | ColumnType::Date)) => {
                return Ok(Cell::Text(plain));
            }
            Encoding::Bits if !matches!(target, Some(ColumnType::Binary | ColumnType::Varbinary(_))) => bits(&plain),
            Encoding::Bits | Encoding::Bytes => match (BASE64_STANDARD.decode(&*plain).ok(), target) {
                (
                    Some(bytes),
                    Some(ColumnType::Binary | ColumnType::Varbinary(_) | ColumnType::Bitmap | ColumnType::Hll),
                ) => {
                    return Ok(Cell::Bytes(bytes));
                }
                (bytes, _) => bytes.and_then(|bytes| String::from_utf8(bytes).ok()),
            },
            Encoding::Days => {
                count.and_then(|days| NaiveDate::from_epoch_days(days.try_into().ok()?)).map(|day| day.to_string())
            }
            Encoding::Timestamp(unit_nanos) => moment(unit_nanos).map(|moment| moment.to_string()),
            Encoding::Time(unit_nanos) => {
                let within_day = span(unit_nanos).filter(|span| (TimeDelta::zero()..TimeDelta::days(1)).contains(span));
                within_day.map(|span| (NaiveTime::MIN + span).to_string())
            }
            Encoding::Zoned => {
                let zone = self.mapping.options.variables.time_zone();
                DateTime::parse_from_rfc3339(&plain).ok().map(|instant| zone.wall_clock(instant.to_utc()).to_string())
            }
            Encoding::Decimal(scale) => decimal(&plain, scale),
            Encoding::VariableDecimal => {
                let parts = object(json)?;
                let (scale, value) =
                    (member(&parts, "scale").and_then(|scale| scale.parse().ok()), member(&parts, "value"));
                scale.zip(value.map(text).transpose()?).and_then(|(scale, value)| decimal(&value, scale))
            }
        };
        decoded
            .map(|text| Cell::Text(text.into()))
            .ok_or_else(|| format!("{} is malformed or out of range", excerpt(json)))
    }

    fn infer(&self, target: Option<&ColumnType>, json: &str, plain: &str) -> Result<Encoding, String> {
        let doubt =
            |what: &str, option: &str| format!("{json} may be {what}; send schemas with the records, or set {option}");
        let unit = || {
            let what = "milliseconds, microseconds or nanoseconds";
            self.unschemed.unit_nanos.ok_or_else(|| doubt(what, "\"debezium_time_unit\" to ms, us or ns"))
        };
        let is_count = json.parse::<i64>().is_ok();
        Ok(match target {
            Some(ColumnType::Date) if is_count => Encoding::Days,
            Some(ColumnType::Datetime) if is_count => Encoding::Timestamp(unit()?),
            Some(ColumnType::Time) if is_count => Encoding::Time(unit()?),
            Some(ColumnType::Datetime) if DateTime::parse_from_rfc3339(plain).is_ok() => Encoding::Zoned,
            Some(ColumnType::Decimal(..)) if json.starts_with('{') => Encoding::VariableDecimal,
            Some(ColumnType::Decimal(_, scale)) if json.starts_with('"') => match self.unschemed.has_binary_decimals {
                Some(true) => Encoding::Decimal(*scale),
                None if BASE64_STANDARD.decode(plain).is_ok() => {
                    return Err(doubt("a decimal in Base64", "\"debezium_decimals\" to precise or string"));
                }
                _ => Encoding::Plain,
            },
            Some(ColumnType::Binary | ColumnType::Varbinary(_)) => Encoding::Bytes,
            Some(ColumnType::Json) => Encoding::Json,
            _ => Encoding::Plain,
        })
    }
}

impl Encoding {
    fn of(field: &Value) -> Self {
        let name = field["name"].as_str().unwrap_or_default();
        match name.strip_prefix("io.debezium.").or(name.strip_prefix("org.apache.kafka.connect.")) {
            Some("time.Date" | "data.Date") => Self::Days,
            Some("time.Timestamp" | "data.Timestamp") => Self::Timestamp(MILLIS),
            Some("time.MicroTimestamp") => Self::Timestamp(MICROS),
            Some("time.NanoTimestamp") => Self::Timestamp(NANOS),
            Some("time.Time" | "data.Time") => Self::Time(MILLIS),
            Some("time.MicroTime") => Self::Time(MICROS),
            Some("time.NanoTime") => Self::Time(NANOS),
            Some("time.ZonedTimestamp") => Self::Zoned,
            Some("data.VariableScaleDecimal") => Self::VariableDecimal,
            Some("data.Bits") => Self::Bits,
            Some("data.Json") => Self::Json,
            Some("data.Decimal") if let Some(Ok(scale)) = field["parameters"]["scale"].as_str().map(str::parse) => {
                Self::Decimal(scale)
            }
            _ if field["type"] == "bytes" => Self::Bytes,
            _ => Self::Plain,
        }
    }
}

fn members(schema: &Value) -> impl Iterator<Item = &Value> {
    schema["fields"].as_array().into_iter().flatten()
}

/// An array or an hstore holds the placeholder as its only item, and an array of numbers holds its bytes.
fn is_unavailable(json: &str) -> bool {
    let words = || json.split(['"', '\\', '[', ']', '{', '}', ':', ',', ' ']).filter(|word| !word.is_empty());
    let bytes = UNAVAILABLE[0].bytes().map(|byte| Some(f64::from(byte)));
    words().all(|word| UNAVAILABLE.contains(&word)) && words().next().is_some()
        || json.starts_with('[') && words().map(|word| word.parse::<f64>().ok()).eq(bytes)
}

/// As a number. Its lowest byte is first.
fn bits(base64: &str) -> Option<String> {
    let (bytes, mut wide) = (BASE64_STANDARD.decode(base64).ok()?, [0; 16]);
    wide.get_mut(..bytes.len())?.copy_from_slice(&bytes);
    Some(u128::from_le_bytes(wide).to_string())
}

/// The unscaled number is in two's complement, with its highest byte first.
fn decimal(base64: &str, scale: i8) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(base64).ok()?;
    let mut wide = [if *bytes.first()? >= 0x80 { 0xff } else { 0 }; 32];
    wide[32_usize.checked_sub(bytes.len())?..].copy_from_slice(&bytes);
    Some(Decimal256Type::format_decimal(i256::from_be_bytes(wide), u8::MAX, scale))
}
