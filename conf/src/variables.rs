//! Session variables. Each one is a row of [`DEFINITIONS`] or [`TUNING_HINTS`]; values are kept in canonical text.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{
    DEFAULT_WAREHOUSE, Error, ErrorKind, Optimization, Optimizations, Result, TimeZone, did_you_mean, parse_bool,
    parse_duration,
};

/// Clients choose their SQL by this number, and need at least 8.0.3.
pub const MYSQL_VERSION: &str = "8.0.33";

#[derive(Debug, Clone, PartialEq)]
pub struct Variables {
    changed: BTreeMap<&'static str, String>,
    time_zone: TimeZone,
    server_time_zone: TimeZone,
    server_offers_tls: bool,
}

/// The key in a result column's metadata whose value is its type in Trino's dialect.
pub const TRINO_TYPE: &str = "hydrofoil.trino_type";

/// Views store it, so the serialized form must not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    StarRocks,
    Trino,
}

/// A value as `SELECT @@name` returns it.
#[derive(Debug, Clone, PartialEq)]
pub enum Setting {
    Flag(bool),
    Number(i64),
    Text(String),
}

#[derive(Clone, Copy)]
enum Kind {
    Flag,
    Number,
    Text,
    Duration,
    Choice(&'static [&'static str]),
    /// Text on the wire is always UTF-8.
    CharacterSet,
    /// Any of these, separated by commas.
    Set(&'static [&'static str]),
    TimeZone,
    ReadOnlyNumber,
    ReadOnlyText,
}

const NO_LIMIT: &str = "9223372036854775807";
const ISOLATION_LEVELS: &[&str] = &["READ-UNCOMMITTED", "READ-COMMITTED", "REPEATABLE-READ", "SERIALIZABLE"];

/// The first three change how statements are read, and hold in Trino's dialect. The others hold already, or concern writes.
const SQL_MODES: &[&str] = &[
    "ANSI_QUOTES",
    "NO_BACKSLASH_ESCAPES",
    "PIPES_AS_CONCAT",
    "ERROR_IF_OVERFLOW",
    "NO_ENGINE_SUBSTITUTION",
    "NO_ZERO_DATE",
    "NO_ZERO_IN_DATE",
    "ONLY_FULL_GROUP_BY",
    "STRICT_ALL_TABLES",
    "STRICT_TRANS_TABLES",
];

const DEFINITIONS: &[(&str, Kind, &str)] = &[
    ("auto_increment_increment", Kind::Number, "1"),
    ("auto_increment_offset", Kind::Number, "1"),
    ("autocommit", Kind::Flag, "true"),
    ("character_set_client", Kind::CharacterSet, "utf8mb4"),
    ("character_set_connection", Kind::CharacterSet, "utf8mb4"),
    ("character_set_database", Kind::ReadOnlyText, "utf8mb4"),
    ("character_set_filesystem", Kind::ReadOnlyText, "binary"),
    ("character_set_results", Kind::CharacterSet, "utf8mb4"),
    ("character_set_server", Kind::ReadOnlyText, "utf8mb4"),
    ("character_set_system", Kind::ReadOnlyText, "utf8mb4"),
    ("collation_connection", Kind::Text, "utf8mb4_bin"),
    ("collation_database", Kind::ReadOnlyText, "utf8mb4_bin"),
    ("collation_server", Kind::ReadOnlyText, "utf8mb4_bin"),
    ("disabled_optimizations", Kind::Set(Optimization::NAMES), ""),
    ("distributed_scan_rows", Kind::Number, "500000"),
    ("dynamic_overwrite", Kind::Flag, "false"),
    ("enable_insert_strict", Kind::Choice(&["true", "on", "1"]), "true"),
    ("enable_materialized_view_plan_cache", Kind::Flag, "true"),
    ("enable_materialized_view_rewrite", Kind::Flag, "true"),
    ("enable_materialized_view_transparent_union_rewrite", Kind::Flag, "true"),
    ("enable_materialized_view_union_rewrite", Kind::Flag, "true"),
    ("enable_materialized_view_view_delta_rewrite", Kind::Flag, "true"),
    ("enable_sync_materialized_view_rewrite", Kind::Flag, "true"),
    ("foreign_key_checks", Kind::Flag, "true"),
    ("have_ssl", Kind::ReadOnlyText, "DISABLED"),
    ("information_schema_stats_expiry", Kind::Number, "0"),
    ("init_connect", Kind::ReadOnlyText, ""),
    ("insert_timeout", Kind::Number, "14400"),
    ("interactive_timeout", Kind::Number, "28800"),
    ("license", Kind::ReadOnlyText, "Apache-2.0"),
    ("lower_case_table_names", Kind::ReadOnlyNumber, "0"),
    (
        "materialized_view_rewrite_mode",
        Kind::Choice(&["default", "disable", "default_or_error", "force", "force_or_error"]),
        "default",
    ),
    ("max_allowed_packet", Kind::ReadOnlyNumber, "67108864"),
    ("metadata_staleness", Kind::Duration, ""),
    ("net_buffer_length", Kind::ReadOnlyNumber, "16384"),
    ("net_read_timeout", Kind::Number, "60"),
    ("net_write_timeout", Kind::Number, "60"),
    ("performance_schema", Kind::ReadOnlyNumber, "0"),
    ("protocol_version", Kind::ReadOnlyNumber, "10"),
    ("query_cache_size", Kind::ReadOnlyNumber, "0"),
    ("query_cache_type", Kind::ReadOnlyText, "OFF"),
    ("query_excluding_mv_names", Kind::Text, ""),
    ("query_including_mv_names", Kind::Text, ""),
    ("query_timeout", Kind::Number, "300"),
    ("read_only", Kind::ReadOnlyNumber, "0"),
    ("session_track_schema", Kind::Flag, "false"),
    ("session_track_state_change", Kind::Flag, "false"),
    ("session_track_system_variables", Kind::Text, ""),
    ("socket", Kind::ReadOnlyText, ""),
    ("sql_auto_is_null", Kind::Flag, "false"),
    ("sql_dialect", Kind::Choice(&["starrocks", "trino"]), "starrocks"),
    ("sql_mode", Kind::Set(SQL_MODES), "ONLY_FULL_GROUP_BY"),
    ("sql_notes", Kind::Flag, "true"),
    ("sql_quote_show_create", Kind::Flag, "true"),
    ("sql_safe_updates", Kind::Flag, "false"),
    ("sql_select_limit", Kind::Number, NO_LIMIT),
    ("sql_warnings", Kind::Flag, "false"),
    ("system_time_zone", Kind::ReadOnlyText, ""),
    ("time_zone", Kind::TimeZone, ""),
    ("transaction_isolation", Kind::Choice(ISOLATION_LEVELS), "REPEATABLE-READ"),
    ("transaction_read_only", Kind::Flag, "false"),
    ("unique_checks", Kind::Flag, "true"),
    ("version", Kind::ReadOnlyText, MYSQL_VERSION),
    ("version_comment", Kind::ReadOnlyText, concat!("Hydrofoil ", env!("CARGO_PKG_VERSION"))),
    ("wait_timeout", Kind::Number, "28800"),
    ("warehouse", Kind::Text, DEFAULT_WAREHOUSE),
];

/// StarRocks' tuning switches. None can change an answer, so scripts may set them; nothing here reads them.
const TUNING_HINTS: &[(&str, Kind, &str)] = &[
    ("batch_size", Kind::Number, "4096"),
    ("cbo_cte_reuse", Kind::Flag, "true"),
    ("chunk_size", Kind::Number, "4096"),
    ("enable_materialized_view_agg_pushdown_rewrite", Kind::Flag, "false"),
    ("enable_materialized_view_text_match_rewrite", Kind::Flag, "true"),
    ("enable_pipeline_engine", Kind::Flag, "true"),
    ("enable_populate_datacache", Kind::Flag, "true"),
    ("enable_profile", Kind::Flag, "false"),
    ("enable_query_cache", Kind::Flag, "false"),
    ("enable_scan_datacache", Kind::Flag, "true"),
    ("enable_spill", Kind::Flag, "false"),
    ("enable_view_based_mv_rewrite", Kind::Flag, "false"),
    ("exec_mem_limit", Kind::Number, "0"),
    ("nested_mv_rewrite_max_level", Kind::Number, "3"),
    ("new_planner_optimize_timeout", Kind::Number, "3000"),
    ("optimizer_materialized_view_timelimit", Kind::Number, "1000"),
    ("parallel_fragment_exec_instance_num", Kind::Number, "1"),
    ("pipeline_dop", Kind::Number, "0"),
    ("query_mem_limit", Kind::Number, "0"),
    ("spill_mode", Kind::Choice(&["auto", "force"]), "auto"),
];

impl Variables {
    pub fn new(server_time_zone: TimeZone) -> Self {
        Self {
            changed: BTreeMap::new(),
            time_zone: server_time_zone.clone(),
            server_time_zone,
            server_offers_tls: false,
        }
    }

    /// As a new session has them.
    pub fn of_server(config: &crate::Config) -> Self {
        Self { server_offers_tls: config.offers_tls(), ..Self::new(config.time_zone.clone()) }
    }

    /// `None` restores the default.
    pub fn set(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        let (name, kind, default) = definition(name)?;
        let value = value.map(str::trim);
        match kind {
            Kind::ReadOnlyNumber | Kind::ReadOnlyText => {
                return Err(Error::invalid(format!("variable `{name}` is read-only")));
            }
            Kind::TimeZone => {
                let zone = value.filter(|zone| !zone.eq_ignore_ascii_case("system"));
                self.time_zone = zone.map_or_else(|| Ok(self.server_time_zone.clone()), str::parse)?;
            }
            _ => match value.map(|value| canonical(name, kind, value)).transpose()? {
                Some(value) if value != default => drop(self.changed.insert(name, value)),
                _ => drop(self.changed.remove(name)),
            },
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<Setting> {
        let (name, kind, _) = definition(name)?;
        Ok(match kind {
            Kind::Flag => Setting::Flag(self.flag(name)),
            Kind::Number | Kind::ReadOnlyNumber => Setting::Number(self.number(name)),
            _ if name == "sql_mode" => Setting::Text(self.sql_modes()),
            _ => Setting::Text(self.text(name).to_owned()),
        })
    }

    /// Connector/J escapes by this text, so it includes the modes that the dialect implies.
    fn sql_modes(&self) -> String {
        let mut modes: Vec<_> = SQL_MODES.iter().copied().filter(|mode| self.has_sql_mode(mode)).collect();
        modes.sort_unstable();
        modes.join(",")
    }

    /// Every variable with its value, by name.
    pub fn list(&self) -> impl Iterator<Item = (&'static str, String)> {
        names().map(|name| (name, if name == "sql_mode" { self.sql_modes() } else { self.text(name).to_owned() }))
    }

    /// The variables that differ from their defaults, apart from the time zone.
    pub fn changed(&self) -> &BTreeMap<&'static str, String> {
        &self.changed
    }

    /// The value of a variable that the code names; empty for an unknown one.
    pub fn text(&self, name: &str) -> &str {
        match name {
            "time_zone" => self.time_zone.name(),
            "have_ssl" if self.server_offers_tls => "YES",
            "system_time_zone" => self.server_time_zone.name(),
            _ => self.changed.get(name).map_or_else(|| find(name).map_or("", |found| found.2), String::as_str),
        }
    }

    pub fn flag(&self, name: &str) -> bool {
        self.text(name) == "true"
    }

    pub fn number(&self, name: &str) -> i64 {
        self.text(name).parse().unwrap_or_default()
    }

    pub fn time_zone(&self) -> &TimeZone {
        &self.time_zone
    }

    pub fn has_sql_mode(&self, mode: &str) -> bool {
        self.text("sql_mode").split(',').any(|set| set == mode)
            || self.dialect() == Dialect::Trino && SQL_MODES[..3].contains(&mode)
    }

    pub fn dialect(&self) -> Dialect {
        if self.changed.contains_key("sql_dialect") { Dialect::Trino } else { Dialect::StarRocks }
    }

    /// `None` leaves the bound to each catalog.
    pub fn metadata_staleness(&self) -> Option<Duration> {
        self.changed.get("metadata_staleness").and_then(|bound| parse_duration(bound))
    }

    pub fn optimizations(&self) -> Optimizations {
        self.changed.get("disabled_optimizations").map_or_else(Default::default, |names| Optimizations::all_but(names))
    }

    pub fn select_limit(&self) -> Option<usize> {
        self.changed.get("sql_select_limit").and_then(|limit| limit.parse().ok())
    }
}

fn find(name: &str) -> Option<(&'static str, Kind, &'static str)> {
    [DEFINITIONS, TUNING_HINTS]
        .into_iter()
        .find_map(|table| table.binary_search_by(|definition| definition.0.cmp(name)).ok().map(|index| table[index]))
}

fn names() -> impl Iterator<Item = &'static str> {
    let mut names: Vec<_> = DEFINITIONS.iter().chain(TUNING_HINTS).map(|definition| definition.0).collect();
    names.sort_unstable();
    names.into_iter()
}

fn definition(name: &str) -> Result<(&'static str, Kind, &'static str)> {
    let lower = name.to_ascii_lowercase();
    let current = lower.strip_prefix("tx_").map_or_else(|| lower.clone(), |rest| format!("transaction_{rest}"));
    find(&current).ok_or_else(|| {
        let nearest = did_you_mean(name, names());
        let advice = if nearest.is_empty() { "; SHOW VARIABLES lists them".to_owned() } else { nearest };
        Error::new(ErrorKind::UnknownVariable, format!("unknown variable `{name}`{advice}"))
    })
}

fn canonical(name: &str, kind: Kind, value: &str) -> Result<String> {
    let refuse = |expected: &str| Error::invalid(format!("variable `{name}` cannot be '{value}'; use {expected}"));
    let choose = |choices: &[&'static str], value: &str| {
        let found = choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(value));
        found.ok_or_else(|| refuse(&choices.join(", ")))
    };
    match kind {
        Kind::Flag => parse_bool(value).map(|flag| flag.to_string()).ok_or_else(|| refuse("true or false")),
        Kind::Number => match value.parse::<u64>() {
            Ok(number) => Ok(i64::try_from(number).unwrap_or(i64::MAX).to_string()),
            Err(_) => Err(refuse("a whole number, 0 or more")),
        },
        Kind::Duration if !value.is_empty() && parse_duration(value).is_none() => {
            Err(refuse("seconds, or a duration such as '500ms', '1s' or '5m'"))
        }
        Kind::Choice(choices) => choose(choices, value).map(str::to_owned),
        Kind::CharacterSet => choose(&["utf8mb4", "utf8mb3", "utf8", "ascii", "binary"], value).map(str::to_owned),
        Kind::Set(choices) => {
            let given = value.split(',').map(str::trim).filter(|member| !member.is_empty());
            let mut members = given.map(|member| choose(choices, member)).collect::<Result<Vec<_>>>()?;
            members.sort_unstable();
            members.dedup();
            Ok(members.join(","))
        }
        _ => Ok(value.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn definitions_are_sorted_for_lookup() {
        assert!(DEFINITIONS.is_sorted_by_key(|definition| definition.0));
        assert!(TUNING_HINTS.is_sorted_by_key(|definition| definition.0));
    }

    #[test]
    fn the_manual_names_every_variable() {
        let manual = include_str!("../../docs/clients.md");
        let missing: Vec<_> = names().filter(|name| !manual.contains(&format!("`{name}`"))).collect();
        assert!(missing.is_empty(), "docs/clients.md leaves out {missing:?}");
    }

    #[test]
    fn a_value_set_back_to_its_default_is_no_change() {
        let mut variables = Variables::new(TimeZone::default());
        variables.set("AUTOCOMMIT", Some("0")).unwrap();
        assert_eq!(variables.get("autocommit").unwrap(), Setting::Flag(false));
        variables.set("autocommit", Some("ON")).unwrap();
        assert!(variables.changed().is_empty());
    }
}
