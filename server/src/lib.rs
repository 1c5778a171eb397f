//! The MySQL protocol and the HTTP port: sockets, packets and logins.
//!
//! It holds no SQL logic. Every statement goes to a [`hydrofoil_session::Session`] as the client sent it.

mod http;
mod mysql;
mod script;
mod stream_load;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hydrofoil_conf::{Config, Error, Result};
use hydrofoil_session::Instance;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use script::Script;

/// How long cancelled work may take to unwind before its connection is dropped.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

/// Both ports, bound but not yet answering.
pub struct Server {
    instance: Arc<Instance>,
    mysql: Port,
    http: Port,
}

impl Server {
    pub async fn bind(instance: Arc<Instance>, config: &Config) -> Result<Self> {
        if !config.bind.is_loopback() && !instance.root_has_password() {
            return Err(Error::invalid(format!(
                "refusing to listen on {}, because root has no password; set one with \
                 `hydrofoil sql --data-dir {} -e \"SET PASSWORD = '...'\"` and start again",
                config.bind,
                config.data_dir.display()
            )));
        }
        let mysql = Port::bind((config.bind, config.mysql_port).into(), "MySQL", "--mysql-port").await?;
        let http = Port::bind((config.bind, config.http_port).into(), "HTTP", "--http-port").await?;
        instance.set_site(format!("http://{}", http.address));
        Ok(Self { instance, mysql, http })
    }

    pub fn mysql_address(&self) -> SocketAddr {
        self.mysql.address
    }

    pub fn http_address(&self) -> SocketAddr {
        self.http.address
    }

    /// Serves until `stop` resolves, then cancels running statements and closes every connection.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let shutdown = CancellationToken::new();
        let http = http::serve(self.http, Arc::clone(&self.instance), &shutdown);
        tokio::join!(mysql::serve(self.mysql, self.instance, &shutdown), http, async {
            stop.await;
            shutdown.cancel();
        });
    }
}

struct Port {
    listener: TcpListener,
    /// Differs from the address asked for when that had port 0.
    address: SocketAddr,
}

impl Port {
    async fn bind(address: SocketAddr, protocol: &str, port_flag: &str) -> Result<Self> {
        let refuse = |error: io::Error| {
            let advice = match error.kind() {
                io::ErrorKind::AddrNotAvailable => "give --bind an address of this machine".to_owned(),
                _ => format!("choose another port with {port_flag}"),
            };
            Error::invalid(format!("cannot listen for {protocol} clients on {address}: {error}; {advice}"))
        };
        let listener = TcpListener::bind(address).await.map_err(refuse)?;
        Ok(Self { address: listener.local_addr().map_err(refuse)?, listener })
    }
}
