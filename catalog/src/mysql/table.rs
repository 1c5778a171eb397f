//! A MySQL table. A pin holds only its columns; the rows are those that the server has when a scan starts.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use hydrofoil_conf::{Error, Result};
use mysql_async::prelude::Queryable;
use mysql_async::{BinaryProtocol, QueryResult, Value};
use uuid::Uuid;

use super::server::Lease;
use super::{MysqlServer, MysqlTable, RemoteQuery, statement, values};
use crate::table::NoFiles;
use crate::{FileAccess, Predicate, Split, TableInfo, TableVersion, VersionId};

const BATCH_ROWS: usize = 8192;
const BATCH_BYTES: usize = 4 << 20;

#[derive(Debug, Clone)]
pub struct RemoteTable {
    info: Arc<TableInfo>,
    table: Arc<MysqlTable>,
}

/// A read-only transaction: all its queries see the same rows, if the table's storage engine has transactions.
pub struct RemoteSnapshot {
    table: RemoteTable,
    lease: Lease,
}

/// Dropping it before its end stops the query.
pub struct RemoteRows<'a> {
    server: &'a MysqlServer,
    schema: SchemaRef,
    result: QueryResult<'a, 'static, BinaryProtocol>,
    is_busy: &'a mut bool,
}

#[async_trait]
impl TableVersion for RemoteTable {
    fn info(&self) -> &Arc<TableInfo> {
        &self.info
    }

    /// Never the same twice, since nothing shows that the rows are.
    async fn id(&self) -> Result<VersionId> {
        Ok(VersionId(Uuid::new_v4().as_u128()))
    }

    async fn splits(&self, _: &Predicate) -> Result<Vec<Arc<Split>>> {
        Err(Error::unsupported(format!("`{}` is in MySQL, and has no files or partitions to list", self.info.name)))
    }

    fn files(&self) -> Arc<dyn FileAccess> {
        Arc::new(NoFiles)
    }

    fn remote(&self) -> Option<&RemoteTable> {
        Some(self)
    }
}

impl RemoteTable {
    pub(crate) fn new(info: Arc<TableInfo>, table: Arc<MysqlTable>) -> Self {
        Self { info, table }
    }

    /// The server's own estimate, before any filter.
    pub fn estimated_rows(&self) -> u64 {
        self.table.estimated_rows
    }

    /// The text that is sent, with `?` for each value. It fails if a column cannot be read.
    pub fn query_text(&self, query: &RemoteQuery) -> Result<String> {
        Ok(statement::select(&self.info.name, &self.table.columns, query)?.text)
    }

    pub async fn snapshot(&self) -> Result<RemoteSnapshot> {
        let server = &self.table.server;
        let mut lease = server.lease().await?;
        // The pool ends it when it resets the connection.
        let start = lease.begin()?.0.query_drop("START TRANSACTION READ ONLY");
        server.within(Some(server.settings.connect_timeout), start).await?;
        lease.is_busy = false;
        Ok(RemoteSnapshot { table: self.clone(), lease })
    }
}

impl RemoteSnapshot {
    pub async fn query(&mut self, query: &RemoteQuery) -> Result<RemoteRows<'_>> {
        let (info, MysqlTable { columns, server, .. }) = (&self.table.info, self.table.table.as_ref());
        let (sql, marker) = (statement::select(&info.name, columns, query)?, Uuid::new_v4().simple().to_string());
        let text = format!("/* hydrofoil {marker} */ {}", sql.text);
        self.lease.marker = Some(marker);
        let (connection, is_busy) = self.lease.begin()?;
        let result = server.within(server.settings.read_timeout, connection.exec_iter(text, sql.arguments)).await?;
        Ok(RemoteRows { server, schema: Arc::new(info.schema.project(&query.projection)?), result, is_busy })
    }
}

impl RemoteRows<'_> {
    /// `None` only once the server has said that the result is complete.
    pub async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let settings = &self.server.settings;
        let mut columns = vec![Vec::new(); self.schema.fields().len()];
        let (mut rows, mut bytes) = (0, 0);
        while *self.is_busy && rows < BATCH_ROWS && bytes < BATCH_BYTES {
            let Some(row) = self.server.within(settings.read_timeout, self.result.next()).await? else {
                *self.is_busy = false;
                break;
            };
            for (column, value) in columns.iter_mut().zip(row.unwrap()) {
                bytes += size_of::<Value>() + if let Value::Bytes(held) = &value { held.len() } else { 0 };
                column.push(value);
            }
            rows += 1;
        }
        if rows == 0 {
            return Ok(None);
        }
        let arrays = (self.schema.fields().iter().zip(&columns))
            .map(|(field, column)| values::array(field, column, settings.reads_zero_dates_as_null));
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(Some(RecordBatch::try_new_with_options(Arc::clone(&self.schema), arrays.collect::<Result<_>>()?, &options)?))
    }
}
