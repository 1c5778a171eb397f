//! The MySQL client/server protocol, version 4.1.

mod column;
mod command;
mod connection;
mod cursor;
mod error;
mod login;
mod packet;
mod parameter;
mod reply;
mod row;
mod statement;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use hydrofoil_session::Instance;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::{Port, Tls};

/// What all connections have in common.
struct Shared {
    instance: Arc<Instance>,
    tls: Option<Tls>,
    connections: TaskTracker,
}

pub(crate) async fn serve(port: Port, instance: Arc<Instance>, shutdown: &CancellationToken) {
    let shared = Arc::new(Shared { instance, tls: port.tls.clone(), connections: TaskTracker::new() });
    while let Some(accepted) = shutdown.run_until_cancelled(port.listener.accept()).await {
        match accepted {
            Ok((socket, peer)) => {
                shared.connections.spawn(connection::serve(socket, peer, shared.clone(), shutdown.child_token()));
            }
            Err(error) => {
                tracing::warn!("cannot accept a MySQL connection: {error}");
                // Usually the process is out of file descriptors, and would spin.
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    }
    drop(port);
    shared.connections.close();
    shared.connections.wait().await;
}
