//! A pool of connections to one server.
//!
//! No connection has a handler for `LOAD DATA LOCAL`, so a server that asks for a file gets none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::FutureExt;
use hydrofoil_conf::{Error, ErrorKind, PropertyReader, Result};
use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{Conn, DriverError, Pool, Row};

use super::settings::Settings;

pub struct MysqlServer {
    pub(super) settings: Settings,
    pool: Pool,
    /// Where TLS is only preferred: the pool without it, and whether the server has turned out to need that.
    fallback: Option<(Pool, AtomicBool)>,
}

/// A connection from the pool. It goes back only if its last exchange was completed.
pub(super) struct Lease {
    server: Arc<MysqlServer>,
    connection: Option<Conn>,
    pub is_busy: bool,
    /// Part of the text of the query that it runs, by which the server's process list shows it.
    pub marker: Option<String>,
}

impl MysqlServer {
    pub fn from_properties(properties: &mut PropertyReader) -> Result<Arc<Self>> {
        let settings = Settings::from_properties(properties)?;
        let pool = Pool::new(settings.options.clone().ssl_opts(settings.tls.clone()));
        let fallback = (settings.tls.is_some() && settings.allows_plain)
            .then(|| (Pool::new(settings.options.clone()), AtomicBool::new(false)));
        Ok(Arc::new(Self { settings, pool, fallback }))
    }

    /// Runs a query with a small answer.
    pub(super) async fn ask<T: FromRow>(self: &Arc<Self>, query: &str, arguments: &[&str]) -> Result<Vec<T>> {
        let mut lease = self.lease().await?;
        let answer = lease.begin()?.0.exec::<Row, _, _>(query, arguments.to_vec());
        let rows = self.within(Some(self.settings.connect_timeout), answer).await?;
        lease.is_busy = false;
        let read = |row| T::from_row_opt(row).map_err(|_| self.failure("its information_schema is not MySQL's"));
        rows.into_iter().map(read).collect()
    }

    pub(super) async fn lease(self: &Arc<Self>) -> Result<Lease> {
        let connection = self.within(Some(self.settings.connect_timeout), self.connect()).await?;
        Ok(Lease { server: Arc::clone(self), connection: Some(connection), is_busy: false, marker: None })
    }

    async fn connect(&self) -> mysql_async::Result<Conn> {
        let Some((plain, lacks_tls)) = &self.fallback else { return self.pool.get_conn().await };
        if !lacks_tls.load(Ordering::Relaxed) {
            match self.pool.get_conn().await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer)) => {
                    lacks_tls.store(true, Ordering::Relaxed);
                }
                outcome => return outcome,
            }
        }
        // The server may have been restarted with TLS, and now insist on it.
        plain.get_conn().await.inspect_err(|_| lacks_tls.store(false, Ordering::Relaxed))
    }

    pub(super) async fn within<T>(
        &self,
        limit: Option<Duration>,
        exchange: impl Future<Output = mysql_async::Result<T>>,
    ) -> Result<T> {
        let outcome = match limit {
            None => exchange.await,
            Some(limit) => tokio::time::timeout(limit, exchange).await.map_err(|_| {
                let message = format!(
                    "MySQL at {} gave no answer or no free connection within {limit:?}; check the server, or raise \
                     connection_pool_size, or connectTimeout or socketTimeout in \"jdbc_uri\"",
                    self.settings.address
                );
                Error::new(ErrorKind::TimedOut, message)
            })?,
        };
        outcome.map_err(|error| match error {
            mysql_async::Error::Server(error) => self.failure(format_args!("{} (error {})", error.message, error.code)),
            mysql_async::Error::Io(mysql_async::IoError::Io(error)) => self.failure(error),
            mysql_async::Error::Driver(DriverError::LocalInfile(_)) => {
                self.failure("it asked for a local file, and files are never sent")
            }
            mysql_async::Error::Driver(error) => self.failure(error),
            other => self.failure(other),
        })
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Error {
        let address = &self.settings.address;
        Error::external(format!("MySQL at {address} failed: {cause}; check the server and the catalog's properties"))
    }

    /// A server notices a closed connection only when it next writes. The marker is looked up first because, behind
    /// a load balancer, the same id may belong to someone else's query on another server.
    async fn kill_query(self: Arc<Self>, id: u32, marker: String) -> Result<()> {
        let running = "SELECT ID FROM information_schema.PROCESSLIST WHERE ID = ? AND INSTR(INFO, ?) > 0";
        let mut lease = self.lease().await?;
        let (connection, _) = lease.begin()?;
        let kill = async {
            match connection.exec_first::<Row, _, _>(running, (id, marker)).await? {
                Some(_) => connection.query_drop(format!("KILL QUERY {id}")).await,
                None => Ok(()),
            }
        };
        self.within(Some(self.settings.connect_timeout), kill).await?;
        lease.is_busy = false;
        Ok(())
    }
}

impl Lease {
    /// Starts an exchange. The caller clears `is_busy`, which is returned too, once that is complete.
    pub fn begin(&mut self) -> Result<(&mut Conn, &mut bool)> {
        self.is_busy = true;
        let connection = self.connection.as_mut().ok_or_else(|| Error::internal("a released connection was used"))?;
        Ok((connection, &mut self.is_busy))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(connection) = self.connection.take().filter(|_| self.is_busy) else { return };
        let id = connection.id();
        // The pool would read the rest of the result. One poll marks the connection closed, so it drops the socket.
        _ = connection.disconnect().now_or_never();
        if let (Some(marker), Ok(runtime)) = (self.marker.take(), tokio::runtime::Handle::try_current()) {
            let kill = Arc::clone(&self.server).kill_query(id, marker);
            runtime.spawn(kill.map(|outcome| outcome.map_err(|error| tracing::debug!(%error, "cannot end a query"))));
        }
    }
}

impl std::fmt::Debug for MysqlServer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "MysqlServer({})", self.settings.address)
    }
}
