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
    while let Some((socket, peer)) = port.accept(shutdown).await {
        shared.connections.spawn(connection::serve(socket, peer, shared.clone(), shutdown.child_token()));
    }
    drop(port);
    shared.connections.close();
    shared.connections.wait().await;
}
