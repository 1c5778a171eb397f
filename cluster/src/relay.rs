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
use hydrofoil_catalog::FileAccess;
use hydrofoil_conf::{Error, Result};
use hydrofoil_engine::Loans;
use serde::{Deserialize, Serialize};
use url::Url;
use uuid::Uuid;

use crate::transport::{Reply, Transport};

const PATH: &str = "/files";
const UNKNOWN_TICKET: &str = "the query has ended";

pub(crate) struct Relayed {
    pub transport: Arc<Transport>,
    pub coordinators: Arc<[Url]>,
    /// Which of them gave the ticket, once it has answered.
    pub lender: OnceLock<usize>,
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
        let files = loans.get(ticket).ok_or_else(|| Error::external(UNKNOWN_TICKET))?;
        Ok(match ranges {
            Some(ranges) => files.read(&file, &ranges).await?.concat(),
            None => files.size(&file).await?.to_le_bytes().to_vec(),
        })
    };
    Router::new().route(PATH, post(move |Json(request)| async move { Reply(answer(request).await) }))
}

impl Relayed {
    async fn ask(&self, file: &FileKey, ranges: Option<Vec<Range<u64>>>) -> Result<Bytes> {
        let request = &Request { ticket: self.ticket, file: file.clone(), ranges };
        let asked = self.lender.get().map_or(0..self.coordinators.len(), |&lender| lender..lender + 1);
        let ask =
            |index: usize| async move { (index, self.transport.call(&self.coordinators[index], PATH, request).await) };
        let (mut answers, mut failure) = (FuturesUnordered::from_iter(asked.map(ask)), Error::external(UNKNOWN_TICKET));
        while let Some((index, answer)) = answers.next().await {
            match answer {
                Ok(bytes) => {
                    _ = self.lender.set(index);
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
        let mut bytes = self.ask(file, Some(ranges.to_vec())).await?;
        let lengths = ranges.iter().map(|range| range.end.saturating_sub(range.start) as usize);
        if lengths.clone().sum::<usize>() != bytes.len() {
            return Err(Error::external(format!("{file} is shorter than its table says; run the statement again")));
        }
        Ok(lengths.map(|length| bytes.split_to(length)).collect())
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
