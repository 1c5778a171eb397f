//! A materialized view's `PROPERTIES`, typed.

use std::time::Duration;

use hydrofoil_catalog::ReplicaSettings;
use hydrofoil_conf::{DEFAULT_WAREHOUSE, Properties, PropertyReader, Result};
use hydrofoil_storage::Tiers;

use crate::keys::{DeclaredKeys, parse_foreign, parse_unique};
use crate::retention::Policy;

/// These steer placement and batching in a StarRocks cluster. None can change an answer.
const WITHOUT_EFFECT: &[&str] = &[
    "colocate_with",
    "enable_async_write_back",
    "partition_refresh_number",
    "partition_refresh_strategy",
    "replicated_storage",
    "resource_group",
    "session.enable_spill",
    "session.spill_mode",
    "storage_cooldown_time",
    "storage_medium",
];

#[derive(Debug, Clone)]
pub struct ViewOptions {
    /// The property that turns rewriting off, if one does.
    pub rewrite_disabled_by: Option<&'static str>,
    pub(crate) must_be_matchable: bool,
    /// One hit in this many is checked against the base tables; none if it is 0.
    pub(crate) hits_per_check: u64,
    pub(crate) rewrites_external_tables: bool,
    /// How far behind its tables the view may be and still answer queries.
    pub(crate) staleness: Duration,
    pub(crate) strategy: Strategy,
    /// Whose workers compute its rows.
    pub(crate) warehouse: String,
    pub(crate) keys: DeclaredKeys,
    /// Whether the optional hidden columns are stored. `None` keeps a view that lacks them as it is.
    pub(crate) stores_rollup_state: Option<bool>,
    pub refresh_timeout: Duration,
    /// The file that a Hive table's writer leaves when it is done.
    pub(crate) refresh_marker: Option<String>,
    pub(crate) retention: Option<Policy>,
}

/// The property `refresh_mode`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Strategy {
    Cheapest,
    /// Whenever they can be had, whatever they cost.
    Deltas,
    Partitions,
    Full,
}

impl ViewOptions {
    pub fn new(properties: &Properties) -> Result<Self> {
        const REFRESH_TIMEOUT: Duration = Duration::from_secs(3600);
        let mut reader = PropertyReader::new(properties);
        let consistency = reader.choice("query_rewrite_consistency", &["checked", "loose", "disable"])?;
        let enabled = reader.choice("enable_query_rewrite", &["default", "true", "false"])?;
        let staleness = reader.duration("mv_rewrite_staleness_second")?.unwrap_or_default();
        let options = Self {
            rewrite_disabled_by: match (consistency, enabled) {
                (Some("disable"), _) => Some("query_rewrite_consistency"),
                (_, Some("false")) => Some("enable_query_rewrite"),
                _ => None,
            },
            must_be_matchable: enabled == Some("true"),
            hits_per_check: reader
                .parsed("consistency_check_every", "a number of hits, or 0 for no checks", |hits| hits.parse().ok())?
                .unwrap_or(0),
            rewrites_external_tables: reader.flag("force_external_table_query_rewrite")?.unwrap_or(true),
            staleness: if consistency == Some("loose") { Duration::MAX } else { staleness },
            strategy: match reader.choice("refresh_mode", &["auto", "incremental", "pct", "full"])? {
                Some("incremental") => Strategy::Deltas,
                Some("pct") => Strategy::Partitions,
                Some("full") => Strategy::Full,
                _ => Strategy::Cheapest,
            },
            warehouse: reader.text("warehouse").unwrap_or(DEFAULT_WAREHOUSE).to_owned(),
            keys: DeclaredKeys {
                unique: reader
                    .parsed("unique_constraints", "table.column, ...; ...", parse_unique)?
                    .unwrap_or_default(),
                foreign: reader
                    .parsed(
                        "foreign_key_constraints",
                        "table(column, ...) REFERENCES table(column, ...); ...",
                        parse_foreign,
                    )?
                    .unwrap_or_default(),
            },
            stores_rollup_state: reader.flag("store_rollup_state")?,
            refresh_timeout: reader.duration("session.query_timeout")?.unwrap_or(REFRESH_TIMEOUT),
            refresh_marker: reader
                .parsed("refresh_marker", "a file name such as _SUCCESS", |name| {
                    (!name.contains('/') && !matches!(name, "." | "..")).then(|| name.to_owned())
                })?
                .filter(|name| !name.is_empty()),
            retention: Policy::read(&mut reader)?,
        };
        for key in WITHOUT_EFFECT.iter().chain(&[Tiers::VOLUME, Tiers::CACHE, ReplicaSettings::COPIES]) {
            reader.text(key);
        }
        reader.finish().map(|()| options)
    }
}
