//! INSERT, UPDATE, DELETE and TRUNCATE, as parts of a write. The caller plans their queries, and commits.

pub(crate) mod assign;
mod edit;
mod insert;
mod on_workers;

use std::sync::Arc;

use futures::StreamExt;
use hydrofoil_conf::{Result, TableName};

pub use self::assign::WriteTime;
pub use self::edit::Edit;
pub use self::insert::{InsertSettings, NewRows};
pub use self::on_workers::{QueryRows, read_writer};
use crate::{Overwrite, Tables, WriteOptions};

impl Tables {
    /// With no `partitions`, the whole table.
    pub async fn truncate(self: &Arc<Self>, name: &TableName, partitions: &[String]) -> Result<()> {
        let table = self.find(name)?;
        let named = table.partitions_named(&self.storage.metadata().snapshot(), partitions)?;
        let partitions = Some(named).filter(|named| !named.is_empty());
        let options = WriteOptions { overwrite: Overwrite::All, partitions, ..WriteOptions::default() };
        let mut write = self.begin(&name.database, None).await?;
        write.add(&table, futures::stream::empty().boxed(), options).await?;
        write.commit(|_| Ok(())).await
    }
}
