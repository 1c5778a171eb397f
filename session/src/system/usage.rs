//! `materialized_view_usage`: what each view has been worth.

use chrono::SubsecRound;
use hydrofoil_conf::{Result, TimeZone};
use hydrofoil_mv::{MaterializedView, Views};
use hydrofoil_storage::Snapshot;

use super::Columns;
use crate::advice::rounded;
use crate::listing::{FLOAT, NUMBER, Row, TEXT, TIME, row};

pub(super) const COLUMNS: Columns = &[
    ("TABLE_SCHEMA", TEXT),
    ("TABLE_NAME", TEXT),
    ("STORAGE_BYTES", NUMBER),
    ("HITS", NUMBER),
    ("MEASURED_HITS", NUMBER),
    ("TIME_SAVED_SECONDS", FLOAT),
    ("READS_BY_NAME", NUMBER),
    ("LAST_USED_TIME", TIME),
    ("CHECKS", NUMBER),
    ("INCONSISTENT_CHECKS", NUMBER),
    ("UNDECIDED_CHECKS", NUMBER),
    ("CONSISTENCY_RATIO", FLOAT),
];

pub(super) fn rows(views: &Views, snapshot: &Snapshot, zone: &TimeZone) -> Result<Vec<Row>> {
    let line = |view: &MaterializedView| {
        let usage = views.usage_of(view);
        let checks = usage.consistent_checks + usage.inconsistent_checks;
        Ok(row![
            &view.name.database,
            &view.name.table,
            view.size(snapshot)?.1,
            usage.hits,
            usage.measured_hits,
            rounded(usage.seconds_saved()),
            usage.reads_by_name,
            usage.last_used.map(|used| zone.wall_clock(used.trunc_subsecs(0))),
            checks,
            usage.inconsistent_checks,
            usage.undecided_checks,
            (checks > 0).then(|| usage.consistent_checks as f64 / checks as f64),
        ])
    };
    MaterializedView::all(snapshot)?.iter().map(|view| line(view)).collect()
}
