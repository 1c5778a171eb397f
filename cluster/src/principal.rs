//! The calls of a worker to the coordinator that it writes files for.

use std::sync::Arc;

use async_trait::async_trait;
use axum::Router;
use bytes::Bytes;
use hydrofoil_catalog::{VolumeAddress, VolumeStore};
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::Loans;
use hydrofoil_storage::Principal;
use serde::{Deserialize, Serialize};

use crate::relay::{Lender, unknown_ticket};
use crate::transport::with_bytes;
use crate::worker::Stores;

const PATH: &str = "/written";

pub(crate) struct Delegator {
    pub lender: Lender,
    pub writer: String,
    pub stores: Arc<Stores>,
}

#[derive(Serialize, Deserialize)]
enum Request {
    Announce(Vec<String>),
    HandIn(String),
}

pub(crate) fn routes(loans: Arc<Loans>) -> Router {
    let answer = move |(writer, request): (String, Request), bytes: Bytes| {
        let files = loans.writer(&writer).ok_or_else(unknown_ticket);
        let work = move || match request {
            Request::Announce(paths) => files.and_then(|files| paths.iter().try_for_each(|path| files.expect(path))),
            Request::HandIn(path) => files?.take(&path, &bytes),
        };
        async move { tokio::task::spawn_blocking(work).await.map_err(Error::internal)?.map(|()| Bytes::new()) }
    };
    Router::new().route(PATH, with_bytes(answer))
}

#[async_trait]
impl Principal for Delegator {
    fn store(&self, address: &VolumeAddress) -> Result<Arc<VolumeStore>> {
        self.stores.volume(address)
    }

    async fn announce(&self, paths: Vec<String>) -> Result<()> {
        self.lender.ask(PATH, &(&self.writer, Request::Announce(paths)), Bytes::new()).await.map(drop)
    }

    async fn hand_in(&self, path: &str, bytes: Bytes) -> Result<()> {
        self.lender.ask(PATH, &(&self.writer, Request::HandIn(path.to_owned())), bytes).await.map(drop)
    }
}
