//! Native tables: their definitions, and transactions that change their rows.
//!
//! It knows no protocol and no session.

mod ddl;
mod definition;
mod dml;
mod write;

use std::sync::Arc;

use hydrofoil_conf::Result;
use hydrofoil_engine::Engine;
use hydrofoil_mv::Views;
use hydrofoil_storage::Storage;

pub use ddl::{Clock, NewColumns, SchemaChange, UnfinishedTable};
pub use definition::{Fitted, Fitting, Generated, Loss, Misfit, Placed, Table, WithPartitions, generated_columns};
pub use dml::{Edit, InsertSettings, NewRows, QueryRows, WriteTime, read_writer};
pub use write::{Label, LabelState, Overwrite, StagedRows, Stager, Staging, Write, WriteOptions};

pub struct Tables {
    pub storage: Arc<Storage>,
    pub engine: Arc<Engine>,
    pub views: Arc<Views>,
    writes: write::Writes,
}

impl Tables {
    pub fn new(storage: Arc<Storage>, engine: Arc<Engine>, views: Arc<Views>) -> Arc<Self> {
        Arc::new(Self { storage, engine, views, writes: Default::default() })
    }

    /// For a new leader: ends what the last one left unfinished.
    pub async fn recover(self: &Arc<Self>) -> Result<()> {
        self.drop_unfinished().await?;
        self.tidy().await
    }
}
