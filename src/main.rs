//! The `hydrofoil` command line. It starts servers and shows results, and holds no SQL or protocol logic.

mod allocator;
mod demo;
mod destination;
mod load;
mod migrate;
mod replay;
mod serve;
mod shell;
mod worker;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use hydrofoil_conf::Config;
use tracing_subscriber::EnvFilter;

/// Parsing and planning recurse over a statement's expressions.
const THREAD_STACK_BYTES: usize = 16 << 20;
/// What a shell reports for a program that SIGPIPE ended.
const CLOSED_PIPE_STATUS: u8 = 141;

#[derive(Parser)]
#[command(version, about, long_about = None)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server
    Serve(serve::Options),
    /// Run a worker, which takes a share of a server's large queries
    Worker(worker::Options),
    /// Run SQL, in this process or on a server
    Sql(shell::Options),
    /// Load CSV or JSON files into a table, in this process or on a server
    Load(load::Options),
    /// Move a stopped server's metadata to PostgreSQL, where several coordinators can share it
    MigrateMetadata(migrate::Options),
    /// Run a log of queries on a Trino or Presto and on Hydrofoil, and compare their answers and times
    Replay(Box<replay::Options>),
    /// Generate a TPC-H lake, speed up a query with a materialized view, and serve the result
    Demo(demo::Options),
}

#[derive(Args)]
struct InstanceOptions {
    /// Where catalogs, views and the cache are kept [default: hydrofoil-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A TOML file of settings; flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A PostgreSQL database for the metadata, as postgres://USER@HOST/DATABASE; PGPASSWORD has its password
    #[arg(long, value_name = "URL")]
    metadata_url: Option<String>,
}

impl InstanceOptions {
    fn load(self) -> Result<Config> {
        let config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        let (data_dir, metadata_url) =
            (self.data_dir.unwrap_or(config.data_dir), self.metadata_url.or(config.metadata_url));
        Ok(Config { data_dir, metadata_url, ..config })
    }
}

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    allocator::start_on_small_pages();
    let command = Cli::parse().command;
    start_logging(if matches!(command, Command::Serve(_) | Command::Worker(_)) {
        "warn,hydrofoil=info"
    } else {
        "warn"
    });
    match run_on_large_stacks(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_closed_pipe(&error) => CLOSED_PIPE_STATUS.into(),
        Err(error) => {
            shell::report(&error);
            ExitCode::FAILURE
        }
    }
}

fn start_logging(default_filter: &str) {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| default_filter.into());
    // Their debug lines hold access tokens, and a warning about `.pgpass` can repeat a line of it.
    let quiet = ["hdfs_native=warn", "hadoop_native=warn", "sqlx_postgres::options=off"]
        .map(|text| text.parse().expect("a valid directive"));
    let filter = quiet.into_iter().fold(filter, EnvFilter::add_directive);
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .init();
}

fn run_on_large_stacks(command: Command) -> Result<()> {
    let thread = std::thread::Builder::new().stack_size(THREAD_STACK_BYTES).spawn(|| {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(THREAD_STACK_BYTES).build()?;
        let result = runtime.block_on(async {
            match command {
                Command::Serve(options) => serve::run(options).await,
                Command::Worker(options) => worker::run(options).await,
                Command::Sql(options) => shell::run(options).await,
                Command::Load(options) => load::run(options).await,
                Command::MigrateMetadata(options) => migrate::run(options).await,
                Command::Replay(options) => replay::run(*options).await,
                Command::Demo(options) => demo::run(options).await,
            }
        });
        // The instance is closed by now. What still runs was cancelled, and is not worth waiting for.
        runtime.shutdown_background();
        result
    })?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
