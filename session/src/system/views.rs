//! `materialized_views`, `tasks` and `task_runs`, with StarRocks' columns.

use chrono::{DateTime, NaiveDateTime, SubsecRound, Utc};
use hydrofoil_conf::{Result, TimeZone, quote_identifier};
use hydrofoil_mv::{MaterializedView, RefreshMode, RunState, TaskRun, ViewOptions};
use hydrofoil_sql::Schedule;
use hydrofoil_storage::{NativeTable, Snapshot};
use serde_json::json;

use super::Columns;
use crate::listing::{NUMBER, Row, TEXT, TIME, row};
use crate::show_create;

pub(crate) const MATERIALIZED_VIEWS: Columns = &[
    ("MATERIALIZED_VIEW_ID", NUMBER),
    ("TABLE_SCHEMA", TEXT),
    ("TABLE_NAME", TEXT),
    ("REFRESH_TYPE", TEXT),
    ("IS_ACTIVE", TEXT),
    ("INACTIVE_REASON", TEXT),
    ("PARTITION_TYPE", TEXT),
    ("TASK_ID", NUMBER),
    ("TASK_NAME", TEXT),
    ("LAST_REFRESH_START_TIME", TIME),
    ("LAST_REFRESH_FINISHED_TIME", TIME),
    ("LAST_REFRESH_DURATION", TEXT),
    ("LAST_REFRESH_STATE", TEXT),
    ("LAST_REFRESH_FORCE_REFRESH", TEXT),
    ("LAST_REFRESH_START_PARTITION", TEXT),
    ("LAST_REFRESH_END_PARTITION", TEXT),
    ("LAST_REFRESH_BASE_REFRESH_PARTITIONS", TEXT),
    ("LAST_REFRESH_MV_REFRESH_PARTITIONS", TEXT),
    ("LAST_REFRESH_ERROR_CODE", NUMBER),
    ("LAST_REFRESH_ERROR_MESSAGE", TEXT),
    ("TABLE_ROWS", NUMBER),
    ("MATERIALIZED_VIEW_DEFINITION", TEXT),
    ("EXTRA_MESSAGE", TEXT),
    ("QUERY_REWRITE_STATUS", TEXT),
    ("CREATOR", TEXT),
    ("REFRESH_POLICY", TEXT),
    ("LAST_EXECUTED_REFRESH_MODE", TEXT),
    ("LAST_EXECUTED_REFRESH_MODE_REASON", TEXT),
];

pub(super) const TASKS: Columns = &[
    ("TASK_NAME", TEXT),
    ("CREATE_TIME", TIME),
    ("SCHEDULE", TEXT),
    ("DATABASE", TEXT),
    ("DEFINITION", TEXT),
    ("EXPIRE_TIME", TIME),
];

pub(super) const TASK_RUNS: Columns = &[
    ("QUERY_ID", TEXT),
    ("TASK_NAME", TEXT),
    ("CREATE_TIME", TIME),
    ("FINISH_TIME", TIME),
    ("STATE", TEXT),
    ("CATALOG", TEXT),
    ("DATABASE", TEXT),
    ("DEFINITION", TEXT),
    ("EXPIRE_TIME", TIME),
    ("ERROR_CODE", NUMBER),
    ("ERROR_MESSAGE", TEXT),
    ("PROGRESS", TEXT),
    ("EXTRA_MESSAGE", TEXT),
    ("PROPERTIES", TEXT),
    ("JOB_ID", TEXT),
    ("PROCESS_TIME", TIME),
];

pub(super) fn materialized_views(snapshot: &Snapshot, zone: &TimeZone) -> Result<Vec<Row>> {
    MaterializedView::all(snapshot)?.iter().map(|view| materialized_view(snapshot, view, zone)).collect()
}

pub(crate) fn materialized_view(snapshot: &Snapshot, view: &MaterializedView, zone: &TimeZone) -> Result<Row> {
    let runs = view.runs(snapshot)?;
    let run = runs.iter().find(|run| !run.is_finished()).or(runs.last()).map(AsRef::as_ref);
    let range = run.and_then(|run| run.range.as_ref());
    let duration = run.and_then(|run| (run.finished? - run.started?).to_std().ok());
    let rows: u64 =
        NativeTable::get(snapshot, view.id)?.partitions(snapshot)?.iter().map(|(_, partition)| partition.rows()).sum();
    let rewrite_status = match (ViewOptions::new(&view.properties)?.rewrite_disabled_by, &view.unmatchable_reason) {
        (Some(property), _) => format!("INVALID: {property} turns rewriting off"),
        (None, Some(reason)) => format!("INVALID: {reason}"),
        (None, None) => "VALID".to_owned(),
    };
    let inactive_reason = view.why_inactive(snapshot)?;
    Ok(row![
        view.id,
        &view.name.database,
        &view.name.table,
        match view.schedule {
            _ if view.rollup.is_some() => "ROLLUP",
            Schedule::Manual => "MANUAL",
            _ => "ASYNC",
        },
        inactive_reason.is_none().to_string(),
        inactive_reason.as_deref().unwrap_or_default(),
        if view.partition_by.is_empty() { "UNPARTITIONED" } else { "LIST" },
        view.id,
        task_name(view),
        wall_clock(zone, run.and_then(|run| run.started)),
        wall_clock(zone, run.and_then(|run| run.finished)),
        duration.map(|duration| format!("{:.3}", duration.as_secs_f64())),
        run.map(state),
        run.map(|run| run.force.to_string()),
        range.map(|range| &range.0),
        range.map(|range| &range.1),
        run.map(|run| json!(run.base_partitions).to_string()),
        run.map(|run| run.view_partitions.join(",")),
        run.map(error_code),
        run.map(|run| run.error.as_deref().unwrap_or_default()),
        rows,
        show_create::materialized_view(view),
        run.map(extra_message),
        rewrite_status,
        &view.creator,
        show_create::schedule(&view.schedule),
        view.build(snapshot)?.map(|build| build.mode.name()),
        runs.iter().rev().find_map(|run| run.reason.as_ref()),
    ])
}

pub(super) fn tasks(snapshot: &Snapshot, zone: &TimeZone) -> Result<Vec<Row>> {
    let task = |view: &MaterializedView| {
        let (since, schedule) = (wall_clock(zone, Some(view.scheduled_since)), show_create::schedule(&view.schedule));
        row![task_name(view), since, schedule, &view.name.database, refresh_statement(view), None::<&str>]
    };
    Ok(MaterializedView::all(snapshot)?.iter().map(|view| task(view)).collect())
}

/// Times keep their microseconds here, so that runs within one second can be ordered.
pub(super) fn task_runs(snapshot: &Snapshot, zone: &TimeZone) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for view in MaterializedView::all(snapshot)? {
        for run in view.runs(snapshot)? {
            rows.push(row![
                &run.query_id,
                task_name(&view),
                zone.wall_clock(run.created),
                run.finished.map(|time| zone.wall_clock(time)),
                state(&run),
                &view.name.catalog,
                &view.name.database,
                refresh_statement(&view),
                None::<&str>,
                error_code(&run),
                run.error.as_ref(),
                if run.state == RunState::Success { "100%" } else { "0%" },
                extra_message(&run),
                json!(view.properties).to_string(),
                &run.query_id,
                run.started.map(|time| zone.wall_clock(time)),
            ]);
        }
    }
    Ok(rows)
}

fn wall_clock(zone: &TimeZone, time: Option<DateTime<Utc>>) -> Option<NaiveDateTime> {
    time.map(|time| zone.wall_clock(time.trunc_subsecs(0)))
}

fn task_name(view: &MaterializedView) -> String {
    format!("mv-{}", view.id)
}

fn refresh_statement(view: &MaterializedView) -> String {
    format!(
        "REFRESH MATERIALIZED VIEW {}.{}",
        quote_identifier(&view.name.database),
        quote_identifier(&view.name.table)
    )
}

fn state(run: &TaskRun) -> &'static str {
    match run.state {
        RunState::Pending => "PENDING",
        RunState::Running => "RUNNING",
        RunState::Success => "SUCCESS",
        RunState::Failed => "FAILED",
    }
}

fn error_code(run: &TaskRun) -> u64 {
    u64::from(run.error.is_some())
}

fn extra_message(run: &TaskRun) -> String {
    let message = json!({
        "forceRefresh": run.force,
        "scheduled": run.is_scheduled,
        "refreshMode": run.mode.map(RefreshMode::name),
        "refreshReason": run.reason,
        "mvPartitionsToRefresh": run.view_partitions,
        "refBasePartitionsToRefreshMap": run.base_partitions,
    });
    message.to_string()
}
