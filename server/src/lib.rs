//! The MySQL protocol, Flight SQL and the HTTP port: sockets, packets and logins.
//!
//! It holds no SQL logic. Every statement goes to a [`hydrofoil_session::Session`] as the client sent it.

// Proving that a statement's future is `Send` walks every call below it.
#![recursion_limit = "256"]

mod export;
mod flight;
mod http;
mod mysql;
mod script;
mod stream_load;
mod tls;
mod trino;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use hydrofoil_conf::{Config, Error, Result, Variables};
use hydrofoil_session::Instance;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

pub use self::script::Script;
use self::tls::Tls;

/// How long cancelled work may take to unwind before its connection is dropped.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

/// The ports, bound but not yet answering.
pub struct Server {
    instance: Arc<Instance>,
    mysql: Port,
    http: Port,
    flight: Option<Port>,
}

impl Server {
    pub async fn bind(instance: Arc<Instance>, config: &Config) -> Result<Self> {
        if !config.bind.is_loopback() && !instance.root_has_password() {
            return Err(Error::invalid(format!(
                "refusing to listen on {}, because root has no password; set one with \
                 `hydrofoil sql --data-dir {}{} -e \"SET PASSWORD = '...'\"` and start again",
                config.bind,
                config.data_dir.display(),
                if instance.has_peers() { " --metadata-url URL" } else { "" }
            )));
        }
        let tls = Tls::from_config(config)?;
        let bind = |port, protocol, flag| Port::bind((config.bind, port).into(), tls.clone(), protocol, flag);
        let mysql = bind(config.mysql_port, "MySQL", "--mysql-port").await?;
        let http = bind(config.http_port, "HTTP", "--http-port").await?;
        let flight = match config.effective_flight_port() {
            Some(port) => Some(bind(port, "Flight SQL", "--flight-port").await?),
            None => None,
        };
        instance.set_site(format!("http://{}", http.address));
        Ok(Self { instance, mysql, http, flight })
    }

    pub fn mysql_address(&self) -> SocketAddr {
        self.mysql.address
    }

    pub fn http_address(&self) -> SocketAddr {
        self.http.address
    }

    pub fn flight_address(&self) -> Option<SocketAddr> {
        self.flight.as_ref().map(|port| port.address)
    }

    /// Serves until `stop` resolves, then cancels running statements and closes every connection.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let shutdown = CancellationToken::new();
        let http = http::serve(self.http, Arc::clone(&self.instance), &shutdown);
        let flight =
            OptionFuture::from(self.flight.map(|port| flight::serve(port, Arc::clone(&self.instance), &shutdown)));
        tokio::join!(mysql::serve(self.mysql, self.instance, &shutdown), http, flight, async {
            stop.await;
            shutdown.cancel();
        });
    }
}

struct Port {
    listener: TcpListener,
    /// Differs from the address asked for when that had port 0.
    address: SocketAddr,
    tls: Option<Tls>,
}

impl Port {
    async fn bind(address: SocketAddr, tls: Option<Tls>, protocol: &str, port_flag: &str) -> Result<Self> {
        let refuse = |error: io::Error| {
            let advice = match error.kind() {
                io::ErrorKind::AddrNotAvailable => "give --bind an address of this machine".to_owned(),
                _ => format!("choose another port with {port_flag}"),
            };
            Error::invalid(format!("cannot listen for {protocol} clients on {address}: {error}; {advice}"))
        };
        let listener = TcpListener::bind(address).await.map_err(refuse)?;
        Ok(Self { address: listener.local_addr().map_err(refuse)?, listener, tls })
    }

    /// `None` once the server is stopping.
    async fn accept(&self, shutdown: &CancellationToken) -> Option<(TcpStream, SocketAddr)> {
        loop {
            match shutdown.run_until_cancelled(self.listener.accept()).await? {
                Ok(accepted) => return Some(accepted),
                Err(error) => tracing::warn!("cannot accept a connection on {}: {error}", self.address),
            }
            // Usually the process is out of file descriptors, and would spin.
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

/// A timeout variable. As in MySQL, the shortest is one second.
fn seconds(variables: &Variables, name: &str) -> Duration {
    Duration::from_secs(variables.number(name).max(1).unsigned_abs())
}
