//! The rows of `tasks` and `task_runs` for submitted tasks. Those for refreshes come from `views`.

use hydrofoil_conf::{Result, TimeZone};
use hydrofoil_mv::RunState;
use hydrofoil_sql::Schedule;
use hydrofoil_storage::Snapshot;
use serde_json::json;

use super::loads::{in_capitals, shown};
use super::views;
use crate::listing::{Row, row};
use crate::show_create;
use crate::tasks::Task;

pub(super) fn tasks(snapshot: &Snapshot, zone: &TimeZone) -> Result<Vec<Row>> {
    let mut rows = views::tasks(snapshot, zone)?;
    for (name, task) in snapshot.list::<Task>("")? {
        let schedule = match &task.schedule {
            Schedule::Manual => "MANUAL".to_owned(),
            repeated => show_create::schedule(repeated).replacen("ASYNC", "PERIODICAL", 1),
        };
        let (created, expires) = (shown(zone, Some(task.created)), shown(zone, task.expires()));
        rows.push(row![name, created, schedule, task.scope.database.as_ref(), &task.shown, expires]);
    }
    Ok(rows)
}

pub(super) fn task_runs(snapshot: &Snapshot, zone: &TimeZone) -> Result<Vec<Row>> {
    let mut rows = views::task_runs(snapshot, zone)?;
    for (name, task) in snapshot.list::<Task>("")? {
        rows.extend(task.runs.iter().map(|run| {
            row![
                &run.query_id,
                name,
                zone.wall_clock(run.created),
                run.finished.map(|time| zone.wall_clock(time)),
                in_capitals(run.state),
                &task.scope.catalog,
                task.scope.database.as_ref(),
                &task.shown,
                shown(zone, task.expires()),
                u64::from(run.error.is_some()),
                run.error.as_ref(),
                if run.state == RunState::Success { "100%" } else { "0%" },
                "",
                json!(task.settings).to_string(),
                &run.query_id,
                run.started.map(|time| zone.wall_clock(time)),
            ]
        }));
    }
    Ok(rows)
}
