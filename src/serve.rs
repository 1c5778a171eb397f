//! `hydrofoil serve`, and the opening and closing of an instance that the other commands share.

use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::FutureExt;
use hydrofoil_cluster::Token;
use hydrofoil_conf::Config;
use hydrofoil_server::Server;
use hydrofoil_session::Instance;
use tokio::signal::unix::{SignalKind, signal};

use crate::InstanceOptions;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    instance: InstanceOptions,
    /// The address of all ports; any but loopback needs a password for root [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    bind: Option<IpAddr>,
    #[command(flatten)]
    ports: PortOptions,
    /// The port for workers and other coordinators, which needs HYDROFOIL_CLUSTER_TOKEN; 0 takes a free one [default: off]
    #[arg(long, value_name = "PORT")]
    cluster_port: Option<u16>,
    /// The name or address by which other coordinators reach this one [default: that of --bind]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
}

#[derive(Args)]
pub struct PortOptions {
    /// The port for MySQL clients; 0 takes a free one [default: 9030]
    #[arg(long, value_name = "PORT")]
    mysql_port: Option<u16>,
    /// The HTTP port; 0 takes a free one [default: 8030]
    #[arg(long, value_name = "PORT")]
    http_port: Option<u16>,
    /// The port for Arrow Flight SQL; 0 takes a free one [default: 9408 if the MySQL port is 9030, else off]
    #[arg(long, value_name = "PORT")]
    flight_port: Option<u16>,
}

impl PortOptions {
    pub fn apply(&self, config: Config) -> Config {
        Config {
            mysql_port: self.mysql_port.unwrap_or(config.mysql_port),
            http_port: self.http_port.unwrap_or(config.http_port),
            flight_port: self.flight_port.or(config.flight_port),
            ..config
        }
    }
}

pub async fn run(options: Options) -> Result<()> {
    let mut config = options.ports.apply(options.instance.load()?);
    config.bind = options.bind.unwrap_or(config.bind);
    config.cluster_port = options.cluster_port.or(config.cluster_port);
    config.advertise = options.advertise.or(config.advertise);
    if config.metadata_url.is_some() {
        ensure!(
            config.cluster_port.is_some(),
            "coordinators pass writes to their leader through its cluster port; add --cluster-port"
        );
        ensure!(
            config.advertise.is_some() || !config.bind.is_unspecified(),
            "other coordinators cannot reach this one at {}; add --advertise HOST",
            config.bind
        );
    }
    let (mut is_retired, mut stop) = (false, None);
    let cluster = config.cluster_port.map(|port| Token::from_environment().map(|token| (port, token))).transpose()?;
    with_instance(&config, async |instance| {
        let server = Server::bind(instance.clone(), &config).await?;
        if let Some((port, token)) = &cluster {
            let address = instance.take_workers(*port, token).await?;
            tracing::info!("listening for workers on {address}");
            instance.stand_for_leader(server.mysql_address().port(), server.http_address().port()).await?;
        }
        let stop = stop.insert(Box::pin(stop_signal()?));
        instance.start_schedules();
        tracing::info!("listening for MySQL clients on {}", server.mysql_address());
        tracing::info!("listening for HTTP clients on {}", server.http_address());
        if let Some(address) = server.flight_address() {
            tracing::info!("listening for Flight SQL clients on {address}");
        }
        let stop_or_retire = async {
            tokio::select! {
                biased;
                () = stop => {}
                () = instance.retired() => is_retired = true,
            }
        };
        server.run(stop_or_retire).await;
        tracing::info!("connections are closed; stopping");
        Ok(())
    })
    .await?;
    // A signal may have come while it was closing.
    if is_retired && stop.and_then(FutureExt::now_or_never).is_none() { start_again() } else { Ok(()) }
}

/// In place of this process, so that nothing which a former leader began goes on in the follower.
fn start_again() -> Result<()> {
    tracing::info!("starting again, as a follower");
    let mut arguments = std::env::args_os();
    let program = arguments.next().unwrap_or_default();
    Err(std::process::Command::new(program).args(arguments).exec()).context("cannot start again; start the server anew")
}

/// Closes the instance whether or not `work` succeeds. A signal cuts the closing short, which loses no committed data.
pub async fn with_instance(config: &Config, work: impl AsyncFnOnce(&Arc<Instance>) -> Result<()>) -> Result<()> {
    let instance = Instance::open(config.clone()).await?;
    crate::allocator::keep_within(Arc::downgrade(instance.memory()));
    let result = work(&instance).await;
    tokio::select! {
        () = instance.close() => result,
        () = stop_signal()? => anyhow::bail!("interrupted while closing; an unfinished refresh must be run again"),
    }
}

/// Resolves at the first SIGINT or SIGTERM after this call. From then on they no longer end the process by themselves.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
