//! A table's properties. Those that choose file layouts elsewhere are kept, and change nothing.

use hydrofoil_conf::{Error, PropertyReader, Result, TimeZone};
use hydrofoil_functions::scalar::Unit;
use hydrofoil_storage::{ColumnType, NativeTable, Partitioning, Tiers};

use super::check::columns;

pub(super) const BLOOM_FILTER_COLUMNS: &str = "bloom_filter_columns";
const COOLDOWN_TTL: &str = "storage_cooldown_ttl";
const CACHE_DURATION: &str = "datacache.partition_duration";

const FLAGS: &[&str] = &[
    "in_memory",
    "enable_persistent_index",
    "replicated_storage",
    "fast_schema_evolution",
    Tiers::CACHE,
    "enable_async_write_back",
    "file_bundling",
    "cloud_native_fast_schema_evolution_v2",
    "enable_load_profile",
    "flat_json.enable",
];
const NUMBERS: &[&str] = &[
    "replication_num",
    "default.replication_num",
    "bucket_size",
    "mutable_bucket_num",
    "flat_json.column.max",
    "primary_index_cache_expire_sec",
    "dynamic_partition.buckets",
    "dynamic_partition.replication_num",
];
const TEXTS: &[&str] = &[
    "colocate_with",
    "storage_medium",
    "storage_cooldown_time",
    COOLDOWN_TTL,
    "storage_format",
    "storage_type",
    "base_compaction_forbidden_time_ranges",
    "flat_json.null.factor",
    "flat_json.sparsity.factor",
    "labels.location",
    Tiers::VOLUME,
    Tiers::COLD_VOLUME,
    "compression",
    "write_quorum",
    "persistent_index_type",
    "bloom_filter_fpp",
    CACHE_DURATION,
    "unique_constraints",
    "foreign_key_constraints",
    BLOOM_FILTER_COLUMNS,
];
const MAX_PERIODS: i64 = 500;

/// The properties that make, move and drop partitions as time passes.
#[derive(Debug, Default)]
pub(super) struct TableOptions {
    pub dynamic: Option<DynamicPartitions>,
    /// How many of the newest partitions to keep, besides those in the future.
    pub live_number: Option<usize>,
    pub time_to_live: Option<Unit>,
    pub retention_condition: Option<String>,
    /// How long after its end a partition moves to the cold volume, and is no longer cached.
    pub cools_after: Option<Unit>,
    pub cached_for: Option<Unit>,
}

#[derive(Debug)]
pub(super) struct DynamicPartitions {
    /// In lower case.
    pub unit: &'static str,
    /// In periods from the current one: the first that is kept, and the first and the last that are made.
    pub kept_from: Option<i64>,
    pub made: std::ops::RangeInclusive<i64>,
    /// The days by which a week starts after Monday, or a month after its first.
    pub shift_days: i64,
    pub prefix: String,
    pub time_zone: Option<TimeZone>,
}

impl TableOptions {
    pub fn new(table: &NativeTable) -> Result<Self> {
        let mut reader = PropertyReader::new(&table.properties);
        for key in FLAGS {
            reader.flag(key)?;
        }
        for key in NUMBERS {
            number(&mut reader, key, 0..=i64::MAX)?;
        }
        for key in TEXTS {
            reader.text(key);
        }
        let time_to_live = length(&mut reader, "partition_ttl")?;
        let live_number = reader.parsed("partition_live_number", "a number of partitions, or -1 for all", |text| {
            text.parse::<i32>().ok().filter(|number| *number == -1 || *number > 0)
        })?;
        let options = Self {
            dynamic: DynamicPartitions::new(&mut reader)?,
            live_number: live_number.and_then(|number| number.try_into().ok()),
            time_to_live,
            // Without a volume these have no effect, and are not checked.
            cools_after: if table.tiers.cold.is_some() { length(&mut reader, COOLDOWN_TTL)? } else { None },
            cached_for: if table.tiers.leaves_data_directory() { length(&mut reader, CACHE_DURATION)? } else { None },
            retention_condition: reader
                .text("partition_retention_condition")
                .filter(|text| !text.is_empty())
                .map(Into::into),
        };
        reader.finish()?;
        options.check(table).map(|()| options)
    }

    fn check(&self, table: &NativeTable) -> Result<()> {
        use ColumnType::*;
        const DATED: &str = "partitions by the range or the period of one DATE or DATETIME column";
        let types: Vec<_> = columns(table, &table.partitioning.columns()).map(|column| &column.column_type).collect();
        let is_range = matches!(table.partitioning, Partitioning::Range { .. });
        let is_list = matches!(table.partitioning, Partitioning::List { .. });
        let is_dated = matches!(types[..], [Date | Datetime]) && !is_list;
        let (property, needed) = match &self.dynamic {
            Some(_) if !is_range || !matches!(types[..], [Date | Datetime | Int | Bigint]) => {
                ("dynamic_partition.enable", "PARTITION BY RANGE of one DATE, DATETIME or INT column")
            }
            Some(dynamic) if dynamic.unit == "hour" && types != [&Datetime] => {
                ("dynamic_partition.time_unit", "a DATETIME column to be HOUR")
            }
            _ if self.live_number.is_some() && !(is_dated || is_range && types.len() == 1) => {
                ("partition_live_number", "partitions by the range or the period of one column")
            }
            _ if self.time_to_live.is_some() && !is_dated => ("partition_ttl", DATED),
            _ if self.cools_after.is_some() && !is_dated => (COOLDOWN_TTL, DATED),
            _ if self.cached_for.is_some() && !is_dated => (CACHE_DURATION, DATED),
            _ if table.tiers.cold.is_some() && self.cools_after.is_none() => {
                (Tiers::COLD_VOLUME, "\"storage_cooldown_ttl\", such as \"30 DAY\"")
            }
            _ if self.retention_condition.is_some() && types.is_empty() => {
                ("partition_retention_condition", "PARTITION BY")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("property \"{property}\" needs {needed}")))
    }
}

impl DynamicPartitions {
    fn new(reader: &mut PropertyReader) -> Result<Option<Self>> {
        let is_enabled = reader.flag("dynamic_partition.enable")?;
        let unit = reader.choice("dynamic_partition.time_unit", &["hour", "day", "week", "month", "year"])?;
        let start = number(reader, "dynamic_partition.start", i32::MIN.into()..=-1)?;
        let end = number(reader, "dynamic_partition.end", 0..=MAX_PERIODS)?;
        let history = number(reader, "dynamic_partition.history_partition_num", 0..=MAX_PERIODS)?.unwrap_or(0);
        let day_of_week = number(reader, "dynamic_partition.start_day_of_week", 1..=7)?;
        let day_of_month = number(reader, "dynamic_partition.start_day_of_month", 1..=28)?;
        let time_zone = reader.parsed("dynamic_partition.time_zone", "a time zone", |text| text.parse().ok())?;
        let prefix = reader.text("dynamic_partition.prefix").unwrap_or("p").to_owned();
        hydrofoil_mv::check_name(&prefix).map_err(|error| error.context("property \"dynamic_partition.prefix\""))?;
        if !is_enabled.unwrap_or(unit.is_some() || start.is_some() || end.is_some()) {
            return Ok(None);
        }
        let (Some(unit), Some(end)) = (unit, end) else {
            return Err(Error::invalid(
                "dynamic partitions need the properties \"dynamic_partition.time_unit\" and \"dynamic_partition.end\"",
            ));
        };
        let first_day = match unit {
            "week" => day_of_week,
            "month" => day_of_month,
            _ => None,
        };
        let made = (-history).max(start.unwrap_or(i64::MIN))..=end;
        Ok(Some(Self { unit, kept_from: start, made, shift_days: first_day.unwrap_or(1) - 1, prefix, time_zone }))
    }
}

/// `None` too for a count of 0.
fn length(reader: &mut PropertyReader, key: &'static str) -> Result<Option<Unit>> {
    let length = reader.parsed(key, "a count and a unit, such as \"30 DAY\"", |text| {
        let (count, unit) = text.split_once(' ').unwrap_or((text, "day"));
        let count: u16 = count.parse().ok().filter(|count| *count == 0 || text.contains(' '))?;
        let length = Unit::named(unit.trim().to_lowercase().trim_end_matches('s'))?.times(count.into())?;
        Some((count > 0).then_some(length))
    });
    Ok(length?.flatten())
}

fn number(
    reader: &mut PropertyReader,
    key: &'static str,
    allowed: std::ops::RangeInclusive<i64>,
) -> Result<Option<i64>> {
    let expected = match *allowed.end() {
        i64::MAX => "a whole number".to_owned(),
        -1 => "a whole number below 0".to_owned(),
        end => format!("a whole number from {} to {end}", allowed.start()),
    };
    reader.parsed(key, &expected, |text| text.parse().ok().filter(|number| allowed.contains(number)))
}
