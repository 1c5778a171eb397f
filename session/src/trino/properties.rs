//! Session properties: our variables by their own names, and those of Trino's that a team is likely to have set.

use hydrofoil_conf::{Error, ErrorKind, Result, Variables};

pub(super) const TIME_ZONE: &str = "time_zone_id";

/// They steer Trino's or Presto's planner and scheduler and cannot change an answer. Nothing here reads them.
const TUNING_HINTS: &[&str] = &[
    "colocated_join",
    "dictionary_aggregation",
    "distributed_sort",
    "enable_dynamic_filtering",
    "enable_large_dynamic_filters",
    "exchange_compression",
    "execution_policy",
    "hash_partition_count",
    "join_distribution_type",
    "join_max_broadcast_table_size",
    "join_reordering_strategy",
    "mark_distinct_strategy",
    "max_hash_partition_count",
    "optimize_hash_generation",
    "optimize_mixed_distinct_aggregations",
    "push_aggregation_through_outer_join",
    "push_partial_aggregation_through_join",
    "query_priority",
    "redistribute_writes",
    "resource_overcommit",
    "scale_writers",
    "spill_enabled",
    "task_concurrency",
    "task_writer_count",
    "use_mark_distinct",
];

/// `None` restores the default.
pub(super) fn set(variables: &mut Variables, name: &str, value: Option<&str>) -> Result<()> {
    let outcome = match name {
        TIME_ZONE => variables.set("time_zone", value),
        "query_max_run_time" | "query_max_execution_time" => {
            value.map(seconds).transpose().and_then(|seconds| variables.set("query_timeout", seconds.as_deref()))
        }
        _ if TUNING_HINTS.contains(&name) => Ok(()),
        _ => variables.set(name, value),
    };
    outcome.map_err(|error| {
        let cause = error.message.replace("SHOW VARIABLES", "SHOW SESSION");
        Error::new(ErrorKind::UnknownVariable, format!("cannot set session property `{name}`: {cause}"))
    })
}

/// Trino's durations are a number, which may have a fraction, and a unit. Zero would mean no limit here.
fn seconds(duration: &str) -> Result<String> {
    let units = [("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86_400.0)];
    let read = |(unit, seconds): (&str, f64)| Some(duration.strip_suffix(unit)?.trim().parse::<f64>().ok()? * seconds);
    let seconds = units.into_iter().find_map(read).filter(|seconds| *seconds >= 0.0);
    let seconds = seconds.ok_or_else(|| Error::invalid("use a duration such as '30s' or '10m'"))?;
    Ok((seconds.ceil() as u64).max(1).to_string())
}
