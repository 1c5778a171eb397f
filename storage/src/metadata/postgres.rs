//! Where the PostgreSQL database is, and how it is connected to.

use std::io;
use std::time::Duration;

use hydrofoil_conf::{Error, Result};
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, PgConnection, query};
use url::Url;

/// A database that is silent for this long is taken to be down.
pub(super) const PATIENCE: Duration = Duration::from_secs(4);
/// The driver would pass over any other, and so over a mistyped `sslmode`.
const PARAMETERS: [&str; 6] = ["sslmode", "sslrootcert", "sslcert", "sslkey", "host", "options"];

/// A leader that is paused within a commit holds a lock which its successor needs, so PostgreSQL ends such a session
/// before the lease lapses. Each statement of ours is best served by an index, however few rows the planner has seen.
const SETTINGS: &str = "SELECT
    set_config('idle_in_transaction_session_timeout', '3s', false),
    set_config('lock_timeout', '3500ms', false),
    set_config('default_transaction_isolation', 'read committed', false),
    set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false),
    set_config('client_min_messages', 'error', false),
    set_config('enable_seqscan', 'off', false),
    set_config('jit', 'off', false)";

/// The URL holds no password, so it may be shown. The driver reads one from `PGPASSWORD` or `.pgpass`.
#[derive(Clone)]
pub struct PostgresUrl {
    shown: String,
    options: PgConnectOptions,
}

impl PostgresUrl {
    /// Its errors repeat nothing of the text.
    pub fn parse(text: &str) -> Result<Self> {
        let refuse = |cause: &str| Error::invalid(format!("the metadata URL {cause}"));
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "postgres" | "postgresql"));
        // A password with `/`, `#` or `?` in it moves the `@` out of the authority.
        let url = url.filter(|url| url.fragment().is_none() && !url.path().contains('@'));
        let url = url.ok_or_else(|| refuse("cannot be read; write postgres://USER@HOST:PORT/DATABASE"))?;
        if url.password().is_some() || url.query_pairs().any(|(key, _)| key == "password") {
            return Err(refuse("holds a password, which others could read there; put that in PGPASSWORD or ~/.pgpass"));
        }
        if url.query_pairs().any(|(key, _)| !PARAMETERS.contains(&&*key)) {
            return Err(refuse(&format!("has an unknown parameter; use {}", PARAMETERS.join(", "))));
        }
        let options = PgConnectOptions::from_url(&url)
            .map_err(|_| refuse("has an unknown sslmode; use disable, prefer, require, verify-ca or verify-full"))?;
        let shown = url[..url::Position::AfterPath].to_owned();
        Ok(Self { shown, options: options.application_name("hydrofoil").disable_statement_logging() })
    }

    pub(super) async fn connect(&self) -> sqlx::Result<PgConnection> {
        let connecting = async {
            let mut connection = self.options.connect().await?;
            query(SETTINGS).execute(&mut connection).await?;
            Ok(connection)
        };
        patiently(PATIENCE, connecting).await
    }

    pub(super) fn failed(&self, cause: &sqlx::Error) -> Error {
        Error::external(format!(
            "metadata database {self} failed: {cause}; check that PostgreSQL is running, and the URL and PGPASSWORD"
        ))
    }
}

impl std::fmt::Display for PostgresUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.shown)
    }
}

pub(super) async fn patiently<T>(patience: Duration, work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    let silent = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer for {} seconds", patience.as_secs()));
    tokio::time::timeout(patience, work).await.map_err(silent)?
}
