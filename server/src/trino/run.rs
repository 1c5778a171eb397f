//! Runs one statement and cuts its rows into pages. It waits while a page is not fetched, and so does the query.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_session::{Outcome, Rows, Session, TrinoEffect, TrinoReply, TrinoSession, TrinoType, trino_type};
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::mpsc::Sender;
use tokio::time::{Instant, timeout_at};

use super::Queries;
use super::document::{DATA_OPENING, Part};
use super::error::Failure;
use super::headers::Client;
use super::signature::Signature;
use super::values::RowEncoder;

const PAGE_BYTES: usize = 1 << 20;
/// Rows wait this long for others to fill their page.
const FILLING_TIME: Duration = Duration::from_millis(200);

pub(super) struct Run {
    pub session: Session,
    pub state: TrinoSession,
    pub client: Client,
    pub sql: String,
    pub queries: Arc<Queries>,
    pub parts: Sender<Part>,
}

impl Run {
    pub async fn finish(mut self) {
        let last = self.execute().await.unwrap_or_else(Part::failed);
        drop(self.session);
        // Nobody listens to a query that was stopped.
        _ = self.parts.send(last).await;
    }

    /// Returns the last part.
    async fn execute(&mut self) -> Result<Part> {
        let TrinoReply { outcome, update_type, effect } =
            self.session.execute_for_trino(&self.sql, &self.state).await?;
        let mut last = Part { update_type, end: Some(Ok(())), ..Part::default() };
        match outcome {
            Outcome::Rows(rows) => return self.send_rows(rows).await,
            Outcome::Changed(count) => {
                last.columns = Some(self.describe([("rows", &Signature::new(&TrinoType::Bigint, &self.client))])?);
                (last.rows, last.update_count) =
                    ([DATA_OPENING, format!("[{count}],").as_bytes()].concat(), Some(count));
            }
            Outcome::Done => last.columns = Some(self.describe([])?),
        }
        if let Some(TrinoEffect::KillQuery(id)) = &effect {
            let unknown =
                || Error::new(ErrorKind::UnknownConnection, format!("query {id} is not running; check its id"));
            self.queries.find(id, self.session.user()).ok_or_else(unknown)?.stop(Failure::cancelled());
        }
        if let Some(effect) = effect {
            let unfit = || Error::invalid("the name has a control character, which no header can carry; rename it");
            last.headers = self.client.headers(effect).ok_or_else(unfit)?;
        }
        Ok(last)
    }

    async fn send_rows(&mut self, Rows { columns, mut batches }: Rows) -> Result<Part> {
        let fields = columns.fields();
        let signatures = fields.iter().map(|field| Ok(Signature::new(&trino_type(field)?, &self.client)));
        let signatures = signatures.collect::<Result<Vec<_>>>()?;
        let columns = self.describe(fields.iter().map(|field| field.name().as_str()).zip(&signatures))?;
        let part = |rows, end| Part { columns: Some(Arc::clone(&columns)), rows, end, ..Part::default() };
        let (mut encoder, mut page, mut due) = (RowEncoder::new(signatures), Vec::new(), Instant::now());
        loop {
            let next =
                if page.is_empty() { Ok(batches.try_next().await) } else { timeout_at(due, batches.try_next()).await };
            let Ok(next) = next else {
                send(&self.parts, part(std::mem::take(&mut page), None)).await?;
                continue;
            };
            let Some(batch) = next? else { return Ok(part(page, Some(Ok(())))) };
            let mut cursor = encoder.open(&batch)?;
            while cursor.has_rows() {
                if page.len() >= PAGE_BYTES {
                    let full = std::mem::replace(&mut page, Vec::with_capacity(PAGE_BYTES + PAGE_BYTES / 4));
                    send(&self.parts, part(full, None)).await?;
                }
                if page.is_empty() {
                    page.extend_from_slice(DATA_OPENING);
                    due = Instant::now() + FILLING_TIME;
                }
                encoder.write_some(&mut cursor, &mut page);
            }
        }
    }

    fn describe<'a>(&self, columns: impl IntoIterator<Item = (&'a str, &'a Signature)>) -> Result<Arc<RawValue>> {
        let columns: Vec<_> =
            columns.into_iter().map(|(name, signature)| signature.column(name, &self.client)).collect();
        to_raw_value(&columns).map(Arc::from).map_err(Error::internal)
    }
}

async fn send(parts: &Sender<Part>, part: Part) -> Result<()> {
    parts.send(part).await.map_err(|_| Error::new(ErrorKind::Cancelled, "the query was cancelled"))?;
    // A fast client never makes this task wait, and connections share its thread.
    tokio::task::yield_now().await;
    Ok(())
}
