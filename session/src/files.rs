//! `FILES()`: each call is listed and pinned for its statement alone.

use std::sync::Arc;

use hydrofoil_catalog::{FileSet, TableVersion};
use hydrofoil_conf::Result;
use hydrofoil_engine::{ScanSource, pin_files};
use hydrofoil_mv::Resolved;
use hydrofoil_sql::{FilesCall, Query};

use crate::Instance;

/// What a query's rows are for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Read,
    /// They will be stored, so nothing may be cut from them unasked.
    Write,
}

impl Instance {
    pub(crate) async fn resolve_files(&self, query: &Query, purpose: Purpose, resolved: &mut Resolved) -> Result<()> {
        for mut call in query.files_calls()? {
            if purpose == Purpose::Write && !call.properties.keys().any(|key| key.eq_ignore_ascii_case("nanoseconds")) {
                call.properties.insert("nanoseconds".to_owned(), "refuse".to_owned());
            }
            let version = Box::pin(self.pin_files(&call)).await?;
            resolved.add_table(call.name.clone(), ScanSource::table(Arc::clone(&version.info().schema)));
            resolved.pins.insert(call.name, version);
        }
        Ok(())
    }

    pub(crate) async fn pin_files(&self, call: &FilesCall) -> Result<Arc<dyn TableVersion>> {
        let pin = async {
            let files = FileSet::list(&call.properties, self.catalogs.byte_cache(), &self.config.data_dir).await?;
            pin_files(&files, &call.name).await
        };
        pin.await.map_err(|error| error.context("FILES()"))
    }
}
