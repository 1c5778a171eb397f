//! An open query, as its client's requests see it.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use hydrofoil_conf::Error;
use hydrofoil_session::{Control, Session};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;
use tokio_util::sync::CancellationToken;

use super::document::{Envelope, Part, Reply, Stats};
use super::error::Failure;
use super::headers::Client;

pub(super) struct Query {
    pub id: String,
    /// Only the client that started it knows this part of its pages' addresses.
    pub slug: String,
    pub user: String,
    pub control: Control,
    /// Cancelled once the last page is out, or the query was stopped.
    pub over: CancellationToken,
    /// How it ended.
    end: OnceLock<Result<(), Failure>>,
    client: Client,
    started: Instant,
    last_request: Mutex<Instant>,
    pages: tokio::sync::Mutex<Pages>,
}

struct Pages {
    parts: Receiver<Part>,
    next_number: u64,
    /// For a client that did not receive it, and asks again.
    last: Option<Reply>,
}

impl Query {
    pub fn new(id: String, session: &Session, client: Client, parts: Receiver<Part>) -> Self {
        Self {
            id,
            slug: format!("{:032x}", rand::random::<u128>()),
            user: session.user().to_owned(),
            control: session.control(),
            over: CancellationToken::new(),
            end: OnceLock::new(),
            client,
            started: Instant::now(),
            last_request: Instant::now().into(),
            pages: Pages { parts, next_number: 0, last: None }.into(),
        }
    }

    pub async fn first_page(&self, wait: Duration) -> Reply {
        let mut pages = self.pages.lock().await;
        let part = if self.client.reads_first_reply { self.next_part(&mut pages, wait).await } else { Part::default() };
        self.publish(&mut pages, part)
    }

    /// `None` for a page that is gone, or lies ahead.
    pub async fn page(&self, number: u64, wait: Duration) -> Option<Reply> {
        self.note_client();
        let mut pages = self.pages.lock().await;
        if number != pages.next_number || pages.last.as_ref().is_some_and(|last| !last.has_next) {
            return pages.last.clone().filter(|_| pages.next_number.checked_sub(1) == Some(number));
        }
        // Nothing is awaited between taking a part and keeping its reply, so a dropped request loses none.
        let part = self.next_part(&mut pages, wait).await;
        Some(self.publish(&mut pages, part))
    }

    /// Does nothing to a query that is over.
    pub fn stop(&self, reason: Failure) {
        self.end.get_or_init(|| Err(reason));
        self.control.cancel_statement();
        self.over.cancel();
    }

    pub fn note_client(&self) {
        *self.last_request.lock() = Instant::now();
    }

    /// Resolves once no request has come for that long.
    pub async fn abandoned(&self, patience: Duration) {
        loop {
            let idle = self.last_request.lock().elapsed();
            let Some(left) = patience.checked_sub(idle) else { return };
            tokio::time::sleep(left).await;
        }
    }

    /// Drops the pages that will not be fetched, and returns the size of the one that is kept.
    pub async fn release(&self) -> usize {
        let mut pages = self.pages.lock().await;
        pages.parts.close();
        while pages.parts.try_recv().is_ok() {}
        pages.last.as_ref().map_or(0, |last| last.body.len())
    }

    pub fn status(&self) -> Value {
        let stats = Stats::new(self.end.get().map(Result::is_ok), self.started.elapsed(), self.control.progress());
        json!({"queryId": self.id, "state": stats.state, "stats": stats})
    }

    async fn next_part(&self, pages: &mut Pages, wait: Duration) -> Part {
        let part = tokio::select! {
            biased;
            () = self.over.cancelled() => None,
            part = pages.parts.recv() => part,
            () = tokio::time::sleep(wait) => Some(Part::default()),
        };
        let reason = || self.end.get().cloned().and_then(Result::err);
        part.unwrap_or_else(|| Part::failed(reason().unwrap_or_else(|| Error::internal("the query panicked").into())))
    }

    fn publish(&self, pages: &mut Pages, part: Part) -> Reply {
        if let Some(end) = &part.end {
            self.end.get_or_init(|| end.clone());
            self.over.cancel();
        }
        pages.next_number += 1;
        let Self { id, slug, client: Client { site, .. }, .. } = self;
        let reply = part.into_reply(Envelope {
            id,
            info_uri: format!("{site}/v1/query/{id}"),
            next_uri: format!("{site}/v1/statement/executing/{id}/{slug}/{}", pages.next_number),
            elapsed: self.started.elapsed(),
            progress: self.control.progress(),
        });
        self.note_client();
        pages.last.insert(reply).clone()
    }
}
