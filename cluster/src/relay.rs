//! Reads of a worker that the coordinator makes for it: of its own disk, or with credentials that were vended to it.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use axum::routing::post;
use axum::{Json, Router};
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hydrofoil_cache::FileKey;
use hydrofoil_catalog::{FileAccess, cut_into_ranges};
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::Loans;
use serde::{Deserialize, Serialize};
use url::Url;
use uuid::Uuid;

use crate::transport::{Reply, Transport};

const PATH: &str = "/files";
const UNKNOWN_TICKET: &str = "the query has ended";

/// The coordinator that gave a ticket. All are asked until one has known it.
pub(crate) struct Lender {
    pub transport: Arc<Transport>,
    pub coordinators: Arc<[Url]>,
    pub known: OnceLock<usize>,
}

pub(crate) struct Relayed {
    pub lender: Lender,
    pub ticket: Uuid,
    pub may_be_cached: bool,
}

#[derive(Serialize, Deserialize)]
struct Request {
    ticket: Uuid,
    file: FileKey,
    /// The answer is these, end to end. Without them, it is the file's size.
    ranges: Option<Vec<Range<u64>>>,
}

pub(crate) fn routes(loans: Arc<Loans>) -> Router {
    let answer = async move |Request { ticket, file, ranges }| {
        let files = loans.get(ticket).ok_or_else(unknown_ticket)?;
        Ok(match ranges {
            Some(ranges) => files.read(&file, &ranges).await?.concat(),
            None => files.size(&file).await?.to_le_bytes().to_vec(),
        })
    };
    Router::new().route(PATH, post(move |Json(request)| async move { Reply(answer(request).await) }))
}

pub(crate) fn unknown_ticket() -> Error {
    Error::external(UNKNOWN_TICKET)
}

impl Relayed {
    async fn ask(&self, file: &FileKey, ranges: Option<Vec<Range<u64>>>) -> Result<Bytes> {
        self.lender.ask(PATH, &Request { ticket: self.ticket, file: file.clone(), ranges }, Bytes::new()).await
    }
}

impl Lender {
    pub async fn ask(&self, path: &str, request: &(impl Serialize + Sync), bytes: Bytes) -> Result<Bytes> {
        let (asked, bytes) = (self.known.get().map_or(0..self.coordinators.len(), |&known| known..known + 1), &bytes);
        let ask = |index: usize| async move {
            (index, self.transport.send(&self.coordinators[index], path, request, bytes.clone()).await)
        };
        let (mut answers, mut failure) = (FuturesUnordered::from_iter(asked.map(ask)), unknown_ticket());
        while let Some((index, answer)) = answers.next().await {
            match answer {
                Ok(bytes) => {
                    _ = self.known.set(index);
                    return Ok(bytes);
                }
                Err(error) if error.message == UNKNOWN_TICKET => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

#[async_trait]
impl FileAccess for Relayed {
    async fn read(&self, file: &FileKey, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        cut_into_ranges(self.ask(file, Some(ranges.to_vec())).await?, ranges)
            .ok_or_else(|| Error::external(format!("{file} is shorter than its table says; run the statement again")))
    }

    fn may_be_cached(&self) -> bool {
        self.may_be_cached
    }

    async fn size(&self, file: &FileKey) -> Result<u64> {
        Ok(u64::from_le_bytes(self.ask(file, None).await?[..].try_into().map_err(Error::internal)?))
    }
}

impl std::fmt::Debug for Relayed {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Relayed")
    }
}
