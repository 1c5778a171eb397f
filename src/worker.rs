//! `hydrofoil worker`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use hydrofoil_cluster::{Token, Worker, WorkerOptions};
use hydrofoil_conf::{Config, DEFAULT_WAREHOUSE};
use tokio_util::sync::CancellationToken;

use crate::InstanceOptions;
use crate::serve::stop_signal;

#[derive(Args)]
#[command(after_help = "HYDROFOIL_CLUSTER_TOKEN must be set, to the same secret as the server's.")]
pub struct Options {
    /// The server's cluster port; with several coordinators, those of all, separated by commas
    #[arg(long = "coordinator", value_name = "HOST:PORT", required = true, value_delimiter = ',')]
    coordinators: Vec<String>,
    /// The group of workers to join
    #[arg(long, value_name = "NAME", default_value = DEFAULT_WAREHOUSE)]
    warehouse: String,
    /// The port for other nodes; 0 takes a free one
    #[arg(long, value_name = "PORT", default_value_t = 0)]
    port: u16,
    /// The address of that port [default: the one from which the coordinator is reached]
    #[arg(long, value_name = "ADDRESS")]
    bind: Option<IpAddr>,
    /// The name or address by which other nodes reach this one, if it is another
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
    /// Where replicas, the disk cache and spilled rows are kept [default: a temporary folder, for spilled rows only]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// A TOML file of settings; flags win over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub async fn run(options: Options) -> Result<()> {
    let Options { coordinators, warehouse, port, bind, advertise, data_dir, config } = options;
    let (token, has_flag) = (Token::from_environment()?, data_dir.is_some());
    let mut config = InstanceOptions { data_dir, config, metadata_url: None }.load()?;
    let temporary = (!has_flag && config.data_dir == Config::default().data_dir).then(tempfile::tempdir).transpose()?;
    if let Some(folder) = &temporary {
        config.data_dir = folder.path().to_owned();
        if config.cache.disk_dir.is_none() {
            config.cache.disk_capacity.0 = 0;
        }
    }
    let (keeps_files, read_writer) = (temporary.is_none(), hydrofoil_session::read_writer);
    let options = WorkerOptions { coordinators, warehouse, bind, port, advertise, keeps_files, read_writer };
    let worker = Worker::start(config, options, &token).await?;
    crate::allocator::keep_within(Arc::downgrade(worker.memory()));
    let (first_signal, drain) = (stop_signal()?, CancellationToken::new());
    tracing::info!("listening for tasks on {}", worker.address());
    let signals = async {
        first_signal.await;
        let second_signal = stop_signal()?;
        drain.cancel();
        second_signal.await;
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = worker.run(&drain) => outcome.map_err(Into::into),
        outcome = signals => outcome,
    };
    worker.close().await;
    outcome
}
