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
pub use dml::{Edit, InsertSettings, NewRows, WriteTime};
pub use write::{Label, LabelState, Overwrite, Write, WriteOptions};

pub struct Tables {
    pub storage: Arc<Storage>,
    pub engine: Arc<Engine>,
    pub views: Arc<Views>,
    writes: write::Writes,
}

impl Tables {
    pub async fn open(storage: Arc<Storage>, engine: Arc<Engine>, views: Arc<Views>) -> Result<Arc<Self>> {
        let tables = Arc::new(Self { storage, engine, views, writes: Default::default() });
        tables.drop_unfinished().await?;
        tables.tidy().await?;
        Ok(tables)
    }
}
