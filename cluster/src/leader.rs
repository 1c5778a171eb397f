//! The calls of a follower to its leader. What a statement looks like on its way is the session's matter.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::extract::DefaultBodyLimit;
use axum::routing::post;
use axum::{Json, Router};
use bytes::Bytes;
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::PeerAddress;
use serde::Serialize;

use crate::Coordinator;
use crate::heartbeat::RELEASE;
use crate::transport::Reply;

const READY_PATH: &str = "/leader";
const STATEMENT_PATH: &str = "/statement";
/// A follower that asks a paused leader should soon look for its successor.
const READY_PATIENCE: Duration = Duration::from_secs(2);

/// What a coordinator does for the others while it leads.
#[async_trait]
pub trait Leader: Send + Sync {
    async fn is_ready(&self) -> bool;

    /// Both are JSON. The future is dropped if the follower gives up.
    async fn carry_out(&self, statement: Bytes) -> Result<Vec<u8>>;
}

pub(crate) fn routes(leader: Arc<dyn Leader>) -> Router {
    let asked = Arc::clone(&leader);
    let ready = move |Json(release): Json<String>| async move {
        Reply(match release == RELEASE {
            true if asked.is_ready().await => Ok(()),
            true => Err(Error::external("it is starting or stopping")),
            false => Err(Error::invalid(format!(
                "this coordinator is of release {release}, and the leader of {RELEASE}; run the same on every node"
            ))),
        })
    };
    let carry_out = move |statement: Bytes| async move { Reply(leader.carry_out(statement).await) };
    Router::new()
        .route(READY_PATH, post(ready))
        .route(STATEMENT_PATH, post(carry_out).layer(DefaultBodyLimit::disable()))
}

impl Coordinator {
    /// An error of the kind `External` may pass.
    pub async fn require_ready(&self, leader: &PeerAddress) -> Result<()> {
        let answer = tokio::time::timeout(READY_PATIENCE, self.call(leader, READY_PATH, &RELEASE)).await;
        answer.unwrap_or_else(|_| Err(Error::external("it does not answer"))).map(drop)
    }

    pub async fn send_statement(&self, leader: &PeerAddress, statement: &impl Serialize) -> Result<Bytes> {
        self.call(leader, STATEMENT_PATH, statement).await
    }

    async fn call(&self, peer: &PeerAddress, path: &str, message: &impl Serialize) -> Result<Bytes> {
        self.transport.call(&self.transport.url(&format!("{}:{}", peer.host, peer.cluster_port))?, path, message).await
    }
}
