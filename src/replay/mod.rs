//! `hydrofoil replay`: the same queries against a Trino or Presto and against Hydrofoil, with answers and times compared.

mod client;
mod compare;
mod log;
mod report;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use futures::{StreamExt, stream};
use indicatif::ProgressBar;
use url::Url;

use self::client::{Attempt, Server, Settings};
use self::log::Logged;
use self::report::Report;
use crate::shell::PASSWORD_VARIABLE;

const BASELINE_PASSWORD_VARIABLE: &str = "TRINO_PASSWORD";
/// The servers take turns, so that neither slows the other and only one round's answers are in memory.
const QUERIES_PER_CLIENT_AND_ROUND: usize = 32;

#[derive(Args)]
pub struct Options {
    /// Statements that end with a semicolon, or JSON lines with "query", and perhaps "catalog" and "schema"
    log: PathBuf,
    /// The Trino or Presto to compare with; TRINO_PASSWORD has its password, if it needs one
    #[arg(long, value_name = "URL")]
    baseline: Url,
    /// The baseline is Presto, whose headers have other names
    #[arg(long)]
    presto: bool,
    /// The user on the baseline
    #[arg(long, value_name = "NAME", default_value = "replay")]
    baseline_user: String,
    /// Hydrofoil's HTTP port; HYDROFOIL_PASSWORD has its password, if it needs one
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8030")]
    server: Url,
    /// The user on Hydrofoil
    #[arg(long, short, value_name = "NAME", default_value = "root")]
    user: String,
    /// For the queries that name none in the log
    #[arg(long, value_name = "NAME")]
    catalog: Option<String>,
    /// For the queries that name none in the log
    #[arg(long, value_name = "NAME")]
    schema: Option<String>,
    /// The time zone of both sessions
    #[arg(long, value_name = "ZONE", default_value = "UTC")]
    time_zone: String,
    /// How many queries run at once
    #[arg(long, short, value_name = "N", default_value = "1")]
    concurrency: NonZeroUsize,
    /// A query that takes longer is cancelled, and counts as an error
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u64,
    /// Of a longer result, only the number of rows is compared
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    max_rows: usize,
}

pub async fn run(options: Options) -> Result<()> {
    let (queries, skipped) = log::read(&options.log, &options.catalog, &options.schema)?;
    ensure!(!queries.is_empty(), "{} holds no query; only SELECT, WITH and VALUES are replayed", options.log.display());
    let settings = Settings {
        is_presto: options.presto,
        time_zone: options.time_zone,
        timeout: Duration::from_secs(options.timeout),
        max_rows: options.max_rows,
    };
    let baseline =
        Server::connect(options.baseline, options.baseline_user, BASELINE_PASSWORD_VARIABLE, &settings).await?;
    let hydrofoil = Server::connect(options.server, options.user, PASSWORD_VARIABLE, &settings).await?;

    let concurrency = options.concurrency.get();
    let progress = ProgressBar::new(2 * queries.len() as u64);
    let mut report = Report::new(if options.presto { "Presto" } else { "Trino" }, skipped);
    for round in queries.chunks(concurrency.saturating_mul(QUERIES_PER_CLIENT_AND_ROUND)) {
        let expected = run_round(&baseline, round, concurrency, &progress).await;
        let found = run_round(&hydrofoil, round, concurrency, &progress).await;
        for ((query, expected), found) in round.iter().zip(expected).zip(found) {
            if let Some(finding) = report.add(query, expected, found) {
                progress.suspend(|| writeln!(io::stdout(), "{finding}"))?;
            }
        }
    }
    progress.finish_and_clear();
    write!(io::stdout(), "{report}")?;
    report.conclusion()
}

/// In the log's order. Each runs on its own task, so that reading one long answer delays no other.
async fn run_round(server: &Server, round: &[Logged], concurrency: usize, progress: &ProgressBar) -> Vec<Attempt> {
    let run = |(index, query): (usize, &Logged)| {
        let (server, query) = (server.clone(), query.clone());
        let task = tokio::spawn(async move { (index, server.run(&query).await) });
        async { task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())) }
    };
    let running = stream::iter(round.iter().enumerate()).map(run).buffer_unordered(concurrency);
    let mut attempts: Vec<_> = running.inspect(|_| progress.inc(1)).collect().await;
    attempts.sort_by_key(|(index, _)| *index);
    attempts.into_iter().map(|(_, attempt)| attempt).collect()
}
