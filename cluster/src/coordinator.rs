//! The coordinator's list of workers. It is kept nowhere: after a restart, the next heartbeats fill it again.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::routing::post;
use chrono::{DateTime, Utc};
use datafusion_distributed::grpc::BoxCloneSyncChannel;
use hydrofoil_catalog::Keeper;
use hydrofoil_conf::{Config, Error, ErrorKind, Result};
use hydrofoil_engine::{Cluster, Engine, Links, Loans, Member, Work};
use hydrofoil_storage::Metadata;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use url::Url;

use crate::heartbeat::{self, Answer};
use crate::transport::{PATIENCE, Reply, Transport};
use crate::{Heartbeat, Leader, Token, Warehouse, leader, principal, relay};

const LISTED_AFTER_DEATH: Duration = Duration::from_secs(600);

pub struct Coordinator {
    address: SocketAddr,
    pub(crate) transport: Arc<Transport>,
    metadata: Arc<Metadata>,
    loans: Arc<Loans>,
    /// By id.
    nodes: Mutex<BTreeMap<u64, Node>>,
}

struct Node {
    member: Arc<Member>,
    heartbeat: Heartbeat,
    heard: Instant,
    is_suspected: bool,
}

pub struct NodeStatus {
    /// The last one.
    pub heartbeat: Heartbeat,
    pub is_alive: bool,
    pub heard_at: DateTime<Utc>,
    pub work: Work,
}

impl Coordinator {
    pub async fn listen(
        address: SocketAddr,
        (token, config): (&Token, &Config),
        metadata: Arc<Metadata>,
        leader: Option<Arc<dyn Leader>>,
        stop: CancellationToken,
    ) -> Result<Arc<Self>> {
        let (transport, listener) = Transport::bind(address, token, config).await?;
        let address = listener.local_addr().map_err(Error::internal)?;
        let coordinator =
            Arc::new(Self { address, transport, metadata, loans: Arc::default(), nodes: Mutex::default() });
        let hearer = Arc::clone(&coordinator);
        let hear = move |Json(message)| async move { Reply(hearer.hear(message).await.map(Json)) };
        let routes = relay::routes(Arc::clone(&coordinator.loans)).route(heartbeat::PATH, post(hear));
        let routes = routes.merge(principal::routes(Arc::clone(&coordinator.loans)));
        let routes = leader.map(leader::routes).into_iter().fold(routes, axum::Router::merge);
        coordinator.transport.serve(listener, routes, stop.cancelled_owned())?;
        Ok(coordinator)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn take_queries_of(self: &Arc<Self>, engine: &Engine) {
        engine.coordinate(Arc::clone(self) as _, Arc::clone(&self.loans));
    }

    pub fn nodes(&self) -> Vec<NodeStatus> {
        let status = |node: &Node| NodeStatus {
            heartbeat: node.heartbeat.clone(),
            is_alive: node.is_alive(),
            heard_at: Utc::now() - node.heard.elapsed(),
            work: *node.member.work.lock(),
        };
        self.nodes.lock().values().filter(|node| node.is_listed()).map(status).collect()
    }

    pub(crate) fn roster(&self) -> Vec<Keeper> {
        let keeper = |node: &Node| {
            let Heartbeat { id, url, warehouse, is_draining, .. } = &node.heartbeat;
            Keeper {
                id: *id,
                url: url.clone(),
                warehouse: warehouse.clone(),
                is_alive: node.is_alive() && !is_draining,
            }
        };
        self.nodes.lock().values().filter(|node| node.is_listed() && node.heartbeat.keeps_files).map(keeper).collect()
    }

    async fn hear(&self, message: serde_json::Value) -> Result<Answer> {
        let heartbeat = Heartbeat::read(message)?;
        if !Warehouse::exists(&self.metadata.snapshot(), &heartbeat.warehouse) {
            self.metadata.catch_up(Instant::now()).await?;
        }
        Warehouse::require(&self.metadata.snapshot(), &heartbeat.warehouse)?;
        let Heartbeat { id, ref url, cores, query_bytes, is_draining, .. } = heartbeat;
        let known = self.nodes.lock().get(&id).filter(|node| node.is_alive()).map(|node| node.member.url.clone());
        let was_alive = known.is_some();
        match known {
            Some(known) if known == *url => {}
            Some(known) => {
                let message = format!("worker {} has the same id; give each its own --data-dir", known.authority());
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            None => {
                let answer = self.transport.call(url, heartbeat::CALLBACK_PATH, &()).await;
                answer.map_err(|error| error.context("the coordinator cannot call back, so set --advertise"))?;
                tracing::info!("worker {} joined warehouse `{}`", url.authority(), heartbeat.warehouse);
            }
        }

        let mut nodes = self.nodes.lock();
        nodes.retain(|known, node| node.is_listed() && (*known == id || node.member.url != *url));
        let is_unchanged =
            |member: &Arc<Member>| (&member.url, member.cores, member.query_bytes) == (url, cores, query_bytes);
        let earlier = nodes.remove(&id);
        let is_suspected = was_alive && earlier.as_ref().is_some_and(|node| node.is_suspected);
        let member = earlier.map(|node| node.member).filter(is_unchanged);
        let member = member
            .unwrap_or_else(|| Member { id, url: url.clone(), cores, query_bytes, work: Mutex::default() }.into());
        let is_released = is_draining && Arc::strong_count(&member) == 1;
        if is_released {
            tracing::info!("worker {} left", url.authority());
        } else {
            nodes.insert(id, Node { member, heartbeat, heard: Instant::now(), is_suspected });
        }
        drop(nodes);
        Ok(Answer { is_released, keepers: self.roster() })
    }
}

impl Node {
    fn is_alive(&self) -> bool {
        self.heard.elapsed() < PATIENCE && !self.is_suspected
    }

    fn is_listed(&self) -> bool {
        self.heard.elapsed() < LISTED_AFTER_DEATH
    }
}

impl Links for Coordinator {
    fn channel(&self, worker: &Url) -> Result<BoxCloneSyncChannel> {
        self.transport.channel(worker)
    }
}

impl Cluster for Coordinator {
    fn members(&self, warehouse: &str) -> Vec<Arc<Member>> {
        let takes_work = |node: &&Node| node.is_alive() && !node.heartbeat.is_draining;
        let nodes = self.nodes.lock();
        let own = nodes.values().filter(takes_work).filter(|node| node.heartbeat.warehouse == warehouse);
        own.map(|node| Arc::clone(&node.member)).collect()
    }

    fn suspect(&self, worker: &Url) {
        self.nodes.lock().values_mut().for_each(|node| node.is_suspected |= node.member.url == *worker);
    }
}

#[cfg(test)]
mod tests {
    use hydrofoil_storage::Storage;
    use serde_json::json;

    use super::*;

    async fn refusal(own: &str, given: &str, cluster_tls: bool, path: &str, message: serde_json::Value) -> String {
        let (folder, config) = (tempfile::tempdir().unwrap(), Config { cluster_tls, ..Config::default() });
        let (metadata, address) =
            (Storage::open(folder.path()).await.unwrap().metadata().clone(), ([127, 0, 0, 1], 0).into());
        let stop = CancellationToken::new();
        let coordinator =
            Coordinator::listen(address, (&Token::new(own).unwrap(), &config), metadata, None, stop).await.unwrap();
        let (caller, _) = Transport::bind(address, &Token::new(given).unwrap(), &config).await.unwrap();
        let error = caller.call(&caller.url(&coordinator.address().to_string()).unwrap(), path, &message).await;
        assert!(coordinator.nodes().is_empty());
        error.unwrap_err().message
    }

    #[tokio::test]
    async fn every_call_needs_the_token() {
        for (cluster_tls, path) in [(true, "/heartbeat"), (false, "/heartbeat"), (false, "/files"), (false, "/other")] {
            let message = refusal("ours", "theirs", cluster_tls, path, json!({})).await;
            assert!(message.contains("has another cluster token"), "{message}");
        }
    }

    #[tokio::test]
    async fn a_worker_of_another_release_is_told_so() {
        let message = refusal("ours", "ours", true, "/heartbeat", json!({"release": "0.0.1+7", "novel": 1})).await;
        assert!(message.starts_with("the worker is of release 0.0.1+7, and the coordinator of "), "{message}");
    }
}
