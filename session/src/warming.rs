//! `CACHE SELECT`: runs a query for the sake of what it leaves in the caches.

use bytesize::ByteSize;
use futures::TryStreamExt;
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::CacheReport;
use hydrofoil_sql::{Query, bind};

use crate::connections::Running;
use crate::listing::{row, text_table};
use crate::session::timeout;
use crate::{Outcome, Session};

impl Session {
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
            let plan = self.instance.engine.plan(&bound.plan, &resolved.pins, &[]).await?;
            plan.cache_all();
            plan.execute()?.try_for_each(|_| async { Ok(()) }).await?;
            Ok(plan.cache_reports())
        };
        let reports = running.guard(timeout(&variables), warm).await?;
        let total = |bytes: fn(&CacheReport) -> u64| ByteSize(reports.iter().map(bytes).sum()).to_string();
        let found = total(|scan| scan.decoded_hit_bytes + scan.cache_hit_bytes);
        let fetched = total(|scan| scan.cache_miss_bytes);
        Ok(text_table(&["READ_CACHE_SIZE", "WRITE_CACHE_SIZE"], &[row![found, fetched]])?.into())
    }
}
