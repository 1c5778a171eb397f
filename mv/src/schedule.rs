//! Starts refreshes when they are due. All that it goes by is stored, so a schedule survives a restart, and the
//! runs that were missed meanwhile become one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, TimeZone, Utc};
use croner::Cron;
use hydrofoil_conf::{Error, Result};
use hydrofoil_sql::Schedule;

use crate::{MaterializedView, RefreshRequest, TaskRun, Views};

/// Bounds the delay after the system clock is set.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);

impl Views {
    /// Until [`Views::stop`].
    pub async fn follow_schedules(self: Arc<Self>) {
        tokio::spawn(Arc::clone(&self).follow_commits());
        tokio::spawn(Arc::clone(&self).keep_saving_usage());
        let mut changes = self.storage.metadata().changes();
        // A request that joins a waiting run leaves no record of its own.
        let mut requested = HashMap::new();
        loop {
            let pause = self.start_due_refreshes(&mut requested).await.unwrap_or_else(|error| {
                tracing::error!("cannot follow refresh schedules: {error}");
                LONGEST_SLEEP
            });
            tokio::select! {
                () = self.runs.stopping.cancelled() => return,
                () = tokio::time::sleep(pause) => {}
                _ = changes.changed() => {}
            }
        }
    }

    /// Returns the time until the next is due.
    async fn start_due_refreshes(self: &Arc<Self>, requested: &mut HashMap<u64, DateTime<Utc>>) -> Result<Duration> {
        let snapshot = self.storage.metadata().snapshot();
        let (mut pause, mut due_now) = (LONGEST_SLEEP, Vec::new());
        for view in MaterializedView::all(&snapshot)? {
            if view.schedule == Schedule::Manual || view.inactive_reason.is_some() {
                continue;
            }
            let runs = view.runs(&snapshot)?;
            let last_run = runs.iter().rfind(|run| run.is_scheduled).map(|run| run.created);
            let last_request = requested.get(&view.id).copied();
            let after = [last_run, last_request].into_iter().flatten().fold(view.scheduled_since, Ord::max);
            let retry = next_retry(&runs).filter(|retry| last_request < Some(*retry));
            let Some(due) = next_run(&view, after)?.into_iter().chain(retry).min() else { continue };
            match (due - Utc::now()).to_std() {
                Ok(wait) => pause = pause.min(wait),
                Err(_) => due_now.push((view.inputs(&snapshot)?.len(), view)),
            }
        }
        // A view has more inputs than any of its inputs has, and its run waits for theirs if those are queued first.
        due_now.sort_by_key(|(inputs, _)| *inputs);
        for (_, view) in due_now {
            requested.insert(view.id, Utc::now());
            pause = Duration::ZERO;
            if let Err(error) = self.start_refresh(&view.name, RefreshRequest::scheduled()).await {
                tracing::warn!("{error}");
            }
        }
        Ok(pause)
    }
}

/// `None` unless the last run failed. The wait starts at a second, and doubles with each failure in a row.
fn next_retry(runs: &[Arc<TaskRun>]) -> Option<DateTime<Utc>> {
    const LONGEST_WAIT_SECONDS: i64 = 300;
    let failures = runs.iter().rev().take_while(|run| run.may_be_retried).count().checked_sub(1)?;
    Some(runs.last()?.finished? + TimeDelta::seconds(LONGEST_WAIT_SECONDS.min(1 << failures.min(16))))
}

/// The first time after `after` at which the view is due. It also checks a new schedule.
pub(crate) fn next_run(view: &MaterializedView, after: DateTime<Utc>) -> Result<Option<DateTime<Utc>>> {
    next_time(&view.schedule, &view.query.time_zone, view.scheduled_since, after)
}

/// The first time after `after` on a schedule that was set at `since`.
pub fn next_time(
    schedule: &Schedule,
    time_zone: &hydrofoil_conf::TimeZone,
    since: DateTime<Utc>,
    after: DateTime<Utc>,
) -> Result<Option<DateTime<Utc>>> {
    let zone = time_zone.zone();
    match schedule {
        Schedule::Manual | Schedule::OnChange => Ok(None),
        Schedule::Every { start, seconds } => {
            const TEN_YEARS: u64 = 10 * 366 * 86_400;
            if !(1..=TEN_YEARS).contains(seconds) {
                return Err(Error::invalid("the refresh interval is out of range; use one second to ten years"));
            }
            let first = match start {
                None => since,
                Some(start) => {
                    zone.from_local_datetime(start).earliest().map(|start| start.to_utc()).ok_or_else(|| {
                        Error::invalid(format!(
                            "START '{start}' does not exist in time zone {time_zone}; choose another"
                        ))
                    })?
                }
            };
            let passed = if after < first { 0 } else { (after - first).num_seconds() / *seconds as i64 + 1 };
            Ok(first.checked_add_signed(TimeDelta::seconds(passed * *seconds as i64)))
        }
        Schedule::Cron(pattern) => {
            let next =
                pattern.parse::<Cron>().and_then(|cron| cron.find_next_occurrence(&after.with_timezone(&zone), false));
            next.map(|next| Some(next.to_utc())).map_err(|cause| {
                Error::invalid(format!(
                    "CRON '{pattern}' is not a schedule: {cause}; use five fields, such as '30 2 * * 1-5'"
                ))
            })
        }
    }
}
