//! The rollups in `DESC table ALL` and `SHOW ALTER TABLE ROLLUP`.

use chrono::SubsecRound;
use datafusion::arrow::array::RecordBatch;
use hydrofoil_conf::{DEFAULT_CATALOG, Result};
use hydrofoil_mv::{Database, MaterializedView, RunState, ViewOptions};
use hydrofoil_sql::ObjectName;
use hydrofoil_storage::{Column, ColumnRole, Model, NativeTable, Snapshot};
use hydrofoil_tables::Table;

use crate::Session;
use crate::listing::{NUMBER, Row, TEXT, TIME, row, schema, table as listing};
use crate::show_tables::model_name;

/// In the columns of `DESC table ALL`. As in StarRocks, an empty row comes before each rollup.
pub(crate) fn column_rows(table: &Table, snapshot: &Snapshot) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (view, rollup) in MaterializedView::rollups_of(snapshot, Some(table.id()))? {
        let stored = NativeTable::get(snapshot, view.id)?;
        let is_grouped = stored.columns.iter().any(|column| column.role == ColumnRole::RowCount);
        let model = model_name(if is_grouped { Model::Aggregate } else { Model::Duplicate });
        rows.push(row!["", "", "", "", "", "", "", ""]);
        for (position, Column { id, name, column_type, .. }) in
            stored.columns[..stored.visible_count()].iter().enumerate()
        {
            let source = table.columns().iter().find(|column| !rollup.is_synchronous_view() && column.name == *name);
            rows.push(row![
                if position == 0 { rollup.name.as_str() } else { "" },
                if position == 0 { model } else { "" },
                name,
                source.map_or(column_type, |source| &source.column_type).to_string(),
                if source.is_some_and(|source| source.is_not_null) { "NO" } else { "YES" },
                stored.sort_key.contains(id).to_string(),
                None::<&str>,
                source.and_then(|source| source.aggregation).map_or("", |aggregation| aggregation.name()),
            ]);
        }
    }
    Ok(rows)
}

impl Session {
    /// One row for the first build of each rollup.
    pub(crate) fn rollup_jobs(&self, database: Option<&ObjectName>) -> Result<RecordBatch> {
        let (snapshot, (catalog, database)) =
            (self.instance.storage.metadata().snapshot(), self.scope.database(database)?);
        if catalog == DEFAULT_CATALOG {
            Database::require(&snapshot, &database)?;
        }
        let time = |at| self.variables.time_zone().wall_clock(at).trunc_subsecs(0);
        let mut rows = Vec::new();
        for (view, rollup) in MaterializedView::rollups_of(&snapshot, None)? {
            if view.name.catalog != catalog || view.name.database != database {
                continue;
            }
            let (runs, is_built) = (view.runs(&snapshot)?, view.build(&snapshot)?.is_some());
            let run = runs.iter().find(|run| run.state == RunState::Success).or(runs.last());
            let state = match run.map(|run| run.state) {
                _ if is_built => "FINISHED",
                Some(RunState::Failed) => "CANCELLED",
                Some(RunState::Running) => "RUNNING",
                _ => "PENDING",
            };
            let table = &rollup.table_name.table;
            rows.push(row![
                view.id,
                table,
                time(view.scheduled_since),
                run.and_then(|run| run.finished).map(time),
                table,
                &rollup.name,
                view.id,
                view.id,
                state,
                run.and_then(|run| run.error.as_deref()).filter(|_| !is_built).unwrap_or_default(),
                is_built.then_some("100%"),
                ViewOptions::new(&view.properties)?.refresh_timeout.as_secs(),
            ]);
        }
        let columns = [
            ("JobId", NUMBER),
            ("TableName", TEXT),
            ("CreateTime", TIME),
            ("FinishedTime", TIME),
            ("BaseIndexName", TEXT),
            ("RollupIndexName", TEXT),
            ("RollupId", NUMBER),
            ("TransactionId", NUMBER),
            ("State", TEXT),
            ("Msg", TEXT),
            ("Progress", TEXT),
            ("Timeout", NUMBER),
        ];
        listing(schema(&columns), &rows)
    }
}
