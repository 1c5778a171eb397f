//! `ACCELERATE` and `SHOW MATERIALIZED VIEW RECOMMENDATIONS`.

use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use hydrofoil_conf::Result;
use hydrofoil_mv::Proposal;
use hydrofoil_sql::{ObjectName, Query};

use crate::listing::{FLOAT, NUMBER, Row, TEXT, lines, row, schema, table};
use crate::{Outcome, Session};

impl Session {
    pub(crate) async fn accelerate(&self, name: Option<&ObjectName>, query: &Query, explain: bool) -> Result<Outcome> {
        let (views, variables) = (&self.instance.views, self.variables_for(query)?);
        let accelerated = async {
            self.require_lasting_tables(query)?;
            let mut design = views.design_for(name, query, &self.scope, (&variables, &self.variables)).await?;
            if explain {
                let statements = design.views.iter().map(|view| view.statement.clone());
                return lines("Explain String", views.database_statement(&design.views).into_iter().chain(statements));
            }
            let (before, after) = views.accelerate(&mut design, &self.control.0.user).await?;
            let milliseconds = |time: Duration| rounded(time.as_secs_f64() * 1000.0);
            let line = |view: &Proposal| {
                let (name, speed_up) = (view.name.to_string(), rounded(before.div_duration_f64(after)));
                row![name, view.rows, view.bytes, milliseconds(before), milliseconds(after), speed_up, &view.statement]
            };
            let columns = [
                ("VIEW_NAME", TEXT),
                ("VIEW_ROWS", NUMBER),
                ("VIEW_BYTES", NUMBER),
                ("BEFORE_MS", FLOAT),
                ("AFTER_MS", FLOAT),
                ("SPEEDUP", FLOAT),
                ("DDL", TEXT),
            ];
            table(schema(&columns), &design.views.iter().map(line).collect::<Vec<_>>())
        };
        accelerated.await.map(Outcome::from).map_err(|error| error.context("cannot accelerate the query"))
    }

    pub(crate) async fn recommendations(&self) -> Result<RecordBatch> {
        let advice = self.instance.views.recommend(&self.variables, self.instance.config.advisor.retire_after).await?;
        let (none, database) = (None::<u64>, self.instance.views.database_statement(&advice.create));
        let mut rows: Vec<Row> = Vec::from_iter(database.map(|ddl| row![none, "PREPARE", none, none, none, none, ddl]));
        for view in &advice.create {
            let (name, saved) = (view.name.to_string(), rounded(view.benefit.as_secs_f64()));
            rows.push(row![name, "CREATE", view.runs, saved, view.rows, view.bytes, &view.statement]);
        }
        for unused in &advice.drop {
            rows.push(row![unused.view.name.to_string(), "DROP", 0, 0.0, unused.rows, unused.bytes, &unused.statement]);
        }
        let columns = [
            ("VIEW_NAME", TEXT),
            ("ACTION", TEXT),
            ("QUERIES", NUMBER),
            ("BENEFIT_SECONDS", FLOAT),
            ("VIEW_ROWS", NUMBER),
            ("VIEW_BYTES", NUMBER),
            ("DDL", TEXT),
        ];
        table(schema(&columns), &rows)
    }
}

pub(crate) fn rounded(number: f64) -> f64 {
    (number * 1000.0).round() / 1000.0
}
