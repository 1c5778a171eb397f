//! `CACHE SELECT` and `ANALYZE TABLE`, which read rows only to speed up later queries.

use bytesize::ByteSize;
use futures::TryStreamExt;
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_engine::Settings;
use hydrofoil_sql::{Query, bind};

use crate::connections::Running;
use crate::listing::{row, text_table};
use crate::session::timeout;
use crate::{Outcome, Session};

impl Session {
    pub(crate) async fn analyze_table(&self, table: &TableName, running: &Running) -> Result<Outcome> {
        let (snapshot, staleness) = (self.instance.storage.metadata().snapshot(), self.variables.metadata_staleness());
        let resolved =
            self.instance.views.resolve(snapshot, [table.clone()].into(), running.arrival, staleness).await?;
        let analysis = self.instance.engine.analyze(table, &resolved.pins).await?;
        let key = [&*table.catalog, &table.database, &table.table].join("\u{1f}");
        self.instance.storage.metadata().update(|change| change.put(&key, &analysis)).await?;
        self.instance.engine.keep_analysis(analysis.into());
        let done = row![table.to_string(), "analyze", "status", "OK"];
        Ok(text_table(&["Table", "Op", "Msg_type", "Msg_text"], &[done])?.into())
    }

    /// No view answers it, as it is the tables that are to be cached.
    pub(crate) async fn cache_select(&self, query: &Query, running: &Running) -> Result<Outcome> {
        let variables = self.variables_for(query)?;
        let warm = async {
            let resolved = self.resolve(query, &variables, running).await?;
            if let Some((table, _)) = resolved.pins.iter().find(|(_, version)| !version.files().may_be_cached()) {
                return Err(Error::invalid(format!(
                    "table {table} is never cached; use a lake catalog without \"datacache.enable\" = \"false\""
                )));
            }
            let bound = bind(query, &self.context(&variables, false), &resolved)?;
            let settings = Settings::of_session(&variables);
            let plan = self.instance.engine.plan_with(&bound.plan, &resolved.pins, &[], settings).await?;
            plan.cache_all();
            plan.execute()?.try_for_each(|_| async { Ok(()) }).await?;
            Ok(plan.cache_report())
        };
        let report = running.guard(timeout(&variables), warm).await?;
        let found = ByteSize(report.decoded_hit_bytes + report.cache_hit_bytes).to_string();
        let fetched = ByteSize(report.cache_miss_bytes).to_string();
        Ok(text_table(&["READ_CACHE_SIZE", "WRITE_CACHE_SIZE"], &[row![found, fetched]])?.into())
    }
}
