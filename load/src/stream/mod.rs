//! Stream Load, and its transaction interface. A plain load is a transaction that is begun, fed and committed by one call.

mod reply;

use std::sync::Arc;
use std::time::Duration;

use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Properties, PropertyReader, Result, TableName};
use hydrofoil_tables::{LabelState, Table, Write};
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::reply::Reply;
use self::reply::{millis, state_name};
use crate::job::{Job, cancelled};
use crate::options::{Options, read_seconds};
use crate::{Body, LoadKind, LoadState, Loads, pipeline};

const FORMATS: [&str; 8] = ["csv", "json", "csv_with_names", "gzip", "bzip2", "deflate", "lz4", "zstd"];
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_PREPARED_TIMEOUT: Duration = Duration::from_secs(86_400);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    /// A whole load.
    Load,
    Begin,
    Add,
    Prepare,
    Commit,
    Rollback,
}

pub(crate) struct Open {
    key: (String, String),
    job: Arc<Job>,
    /// Whoever takes it decides the outcome.
    write: tokio::sync::Mutex<Option<Write>>,
    is_two_phase: bool,
    prepared_timeout: Duration,
    last_use: Mutex<Instant>,
}

struct Call<'a> {
    loads: &'a Arc<Loads>,
    user: &'a str,
    site: Option<&'a str>,
    database: String,
    reply: Reply,
}

impl Loads {
    /// `headers` are in lower case, and include `db` and `table`. `site` is the server as the client names it.
    pub async fn call(
        self: &Arc<Self>,
        verb: Verb,
        user: &str,
        site: Option<String>,
        headers: Properties,
        body: Body,
    ) -> Reply {
        let (loads, user) = (Arc::clone(self), user.to_owned());
        // In a task of its own, so that a client that leaves cannot stop a commit half way.
        let answer = self.background.spawn(async move {
            let (start, reply) = (Instant::now(), Reply { txn_id: -1, ..Reply::default() });
            let mut call = Call { loads: &loads, user: &user, site: site.as_deref(), database: String::new(), reply };
            let outcome = call.run(verb, &headers, body).await;
            finished(Reply { load_time_ms: millis(start.elapsed()), ..call.reply }, verb, outcome)
        });
        answer.await.unwrap_or_else(|cause| finished(Reply::default(), verb, Err(Error::internal(cause))))
    }

    /// As `get_load_state` names it.
    pub async fn label_state(&self, database: &str, label: &str) -> Result<&'static str> {
        Ok(state_name(self.tables.label_state(database, label).await?.map(|label| label.state)))
    }

    async fn abort(&self, open: &Open, why: Error) -> Result<()> {
        open.job.stop(why.clone());
        let mut slot = open.write.lock().await;
        let Some(write) = slot.take() else { return Ok(()) };
        self.open.lock().remove(&open.key);
        let aborted = write.abort().await;
        open.job.end(&Err(why));
        aborted
    }

    /// Aborts a transaction that its client has left.
    async fn watch(self: Arc<Self>, open: Arc<Open>, idle_timeout: Duration) {
        let idle = async {
            loop {
                let last_use = *open.last_use.lock();
                tokio::time::sleep_until(last_use + idle_timeout).await;
                drop(open.write.lock().await);
                if *open.last_use.lock() == last_use {
                    let seconds = idle_timeout.as_secs();
                    let message =
                        format!("the transaction was idle for {seconds} seconds; raise \"idle_transaction_timeout\"");
                    return Err::<(), _>(Error::new(ErrorKind::TimedOut, message));
                }
            }
        };
        if let Some(Err(why)) = open.job.settled.run_until_cancelled(open.job.guard(idle)).await
            && let Err(error) = self.abort(&open, why).await
        {
            tracing::warn!("{error}");
        }
    }
}

impl Call<'_> {
    async fn run(&mut self, verb: Verb, headers: &Properties, body: Body) -> Result<()> {
        let mut headers = PropertyReader::new(headers);
        self.database = headers.required("db", "shop")?.to_owned();
        // StarRocks merges such loads, and ignores their labels. Here each commits by itself.
        let is_merged = verb == Verb::Load && headers.flag("enable_merge_commit")?.unwrap_or(false);
        self.reply.label = match headers.text("label").filter(|label| !label.is_empty() && !is_merged) {
            Some(label) => label.to_owned(),
            None if verb == Verb::Load => uuid::Uuid::new_v4().to_string(),
            None => return Err(Error::invalid("the header \"label\" is missing; give each transaction its own")),
        };
        // Their errors wait, since any failure to add rows must abort the transaction.
        let timeout = read_seconds(&mut headers, "timeout").map(|timeout| timeout.unwrap_or(DEFAULT_TIMEOUT));
        let prepared_timeout = read_seconds(&mut headers, "prepared_timeout");
        let open = self.loads.open.lock().get(&(self.database.clone(), self.reply.label.clone())).cloned();
        match (verb, open) {
            (Verb::Load, _) => {
                let target = self.target(headers)?;
                let open = self.begin(prepared_timeout.and(timeout)?, None).await?;
                self.add(&open, Ok(target), body).await?;
                self.finish(&open, None).await
            }
            (Verb::Begin, _) => {
                let (timeout, prepared_timeout) = (timeout?, prepared_timeout?);
                let idle_timeout = read_seconds(&mut headers, "idle_transaction_timeout")?.unwrap_or(timeout);
                headers.text("table").map(|table| self.table(table)).transpose()?;
                let open = self.begin(timeout, Some(prepared_timeout.unwrap_or(DEFAULT_PREPARED_TIMEOUT))).await?;
                tokio::spawn(Arc::clone(self.loads).watch(open, idle_timeout));
                Ok(())
            }
            (Verb::Rollback, Some(open)) => {
                self.loads.abort(&open, cancelled()).await?;
                self.settle(verb).await
            }
            (Verb::Add, Some(open)) if open.is_two_phase => {
                let target = timeout.and(prepared_timeout).and_then(|_| self.target(headers));
                self.add(&open, target, body).await
            }
            (Verb::Prepare | Verb::Commit, Some(open)) if open.is_two_phase => {
                let prepared_timeout = timeout.and(prepared_timeout)?;
                self.finish(&open, (verb == Verb::Prepare).then(|| prepared_timeout.unwrap_or(open.prepared_timeout)))
                    .await
            }
            _ => self.settle(verb).await,
        }
    }

    fn table(&self, name: &str) -> Result<Table> {
        self.loads.tables.find(&TableName::new(DEFAULT_CATALOG, &self.database, name))
    }

    fn target(&self, mut headers: PropertyReader) -> Result<(Table, Options)> {
        let table = self.table(headers.required("table", "orders")?)?;
        let mut options = Options::read(&mut headers, &FORMATS, &self.loads.time_zone)?;
        options.read_codec(&mut headers)?;
        options.is_negative = headers.flag("negative")?.unwrap_or(false);
        headers.refuse_misspelt().map(|()| (table, options))
    }

    /// Only a transaction of several calls has a `prepared_timeout`.
    async fn begin(&mut self, timeout: Duration, prepared_timeout: Option<Duration>) -> Result<Arc<Open>> {
        let (start, tables, label) = (Instant::now(), &self.loads.tables, self.reply.label.clone());
        let write = match tables.begin(&self.database, Some(&label)).await {
            Err(error) if error.kind == ErrorKind::AlreadyExists => {
                let is_committed = tables
                    .label_state(&self.database, &label)
                    .await?
                    .is_some_and(|used| used.state == LabelState::Committed);
                self.reply.existing_job_status = Some(if is_committed { "FINISHED" } else { "RUNNING" }.to_owned());
                return Err(error);
            }
            begun => begun?,
        };
        (self.reply.txn_id, self.reply.begin_txn_time_ms) = (write.id() as i64, millis(start.elapsed()));
        let open = Arc::new(Open {
            key: (self.database.clone(), label),
            job: self.loads.new_job(LoadKind::Stream, &write, &self.database, self.user, timeout),
            write: Some(write).into(),
            is_two_phase: prepared_timeout.is_some(),
            prepared_timeout: prepared_timeout.unwrap_or_default(),
            last_use: Instant::now().into(),
        });
        self.loads.open.lock().insert(open.key.clone(), Arc::clone(&open));
        Ok(open)
    }

    /// A failure aborts the transaction, so that it cannot commit without these rows.
    async fn add(&mut self, open: &Open, target: Result<(Table, Options)>, body: Body) -> Result<()> {
        let (start, loads, mut slot) = (Instant::now(), self.loads, open.write.lock().await);
        let Some(write) = slot.as_mut() else { return self.settle(Verb::Add).await };
        self.reply.txn_id = write.id() as i64;
        let outcome = async {
            let (table, options) = target?;
            if !open.job.report.lock().tables.contains(&table.name.table) {
                open.job.report.lock().tables.push(table.name.table.clone());
            }
            let ratio = options.max_filter_ratio.unwrap_or(0.0);
            let work =
                |tally| async move { pipeline::add_body(&loads.tables, write, (table, options), body, &tally).await };
            let (outcome, counts, rejected) = loads.tallied(&open.job, ratio, work).await;
            self.reply.count(counts);
            self.reply.error_url = rejected.map(|name| loads.rejected_address(name, self.site));
            outcome
        };
        let outcome = outcome.await;
        (self.reply.read_data_time_ms, self.reply.write_data_time_ms) =
            (millis(start.elapsed()), millis(start.elapsed()));
        *open.last_use.lock() = Instant::now();
        if let Err(error) = &outcome {
            open.job.stop(error.clone());
            drop(slot);
            loads.abort(open, error.clone()).await?;
        }
        outcome
    }

    /// Prepares if there is a `prepared_timeout`, and else commits.
    async fn finish(&mut self, open: &Open, prepared_timeout: Option<Duration>) -> Result<()> {
        let (start, mut slot) = (Instant::now(), open.write.lock().await);
        let Some(write) = slot.take() else {
            return self.settle(if prepared_timeout.is_some() { Verb::Prepare } else { Verb::Commit }).await;
        };
        self.reply.txn_id = write.id() as i64;
        self.reply.count(open.job.report().counts);
        let outcome = match (open.job.guard(async { Ok(()) }).await, prepared_timeout) {
            (Err(stopped), _) => write.abort().await.and(Err(stopped)),
            (Ok(()), Some(timeout)) => write.prepare(timeout).await,
            (Ok(()), None) => write.commit(|_| Ok(())).await,
        };
        self.loads.open.lock().retain(|_, other| !std::ptr::eq(&**other, open));
        if outcome.is_ok() && prepared_timeout.is_some() {
            open.job.report.lock().state = LoadState::Prepared;
            open.job.settled.cancel();
        } else {
            open.job.end(&outcome);
        }
        self.reply.commit_and_publish_time_ms = millis(start.elapsed());
        outcome
    }

    /// For a label that takes no more data. Every verb can be repeated.
    async fn settle(&mut self, verb: Verb) -> Result<()> {
        let (tables, label) = (&self.loads.tables, self.reply.label.as_str());
        let mut failure = None;
        if matches!(verb, Verb::Commit | Verb::Rollback)
            && let Some(write) = tables.prepared(&self.database, label)?
        {
            let job = self.loads.jobs.lock().get(&write.id()).cloned();
            let (ended, outcome) = match verb {
                Verb::Commit => (write.commit(|_| Ok(())).await, Ok(())),
                _ => (write.abort().await, Err(cancelled())),
            };
            job.filter(|_| ended.is_ok()).inspect(|job| job.end(&outcome));
            failure = ended.err();
        }
        let Some(found) = tables.label_state(&self.database, label).await? else {
            self.reply.status = "TXN_NOT_EXISTS".to_owned();
            return Err(Error::invalid(format!(
                "database `{}` has no transaction `{label}`; begin one",
                self.database
            )));
        };
        self.reply.txn_id = found.id as i64;
        let advice = match (verb, found.state) {
            (Verb::Prepare, LabelState::Prepared)
            | (Verb::Prepare | Verb::Commit, LabelState::Committed)
            | (Verb::Rollback, LabelState::Aborted) => return Ok(()),
            (_, LabelState::Open) => "belongs to another load; wait for that to end",
            (_, LabelState::Prepared) => "is prepared; commit it or roll it back",
            (_, LabelState::Committed) => "is committed; begin another",
            (_, LabelState::Aborted) => "was aborted; begin it again",
        };
        let why = self.loads.jobs.lock().get(&found.id).and_then(|job| job.report().error);
        let why = why.map(|why| format!(" ({why})")).unwrap_or_default();
        Err(failure.unwrap_or_else(|| Error::invalid(format!("transaction `{label}` {advice}{why}"))))
    }
}

fn finished(reply: Reply, verb: Verb, outcome: Result<()>) -> Reply {
    let status = match (verb, &outcome, &reply.existing_job_status) {
        _ if !reply.status.is_empty() => &reply.status,
        (Verb::Load, Ok(()), _) => "Success",
        (Verb::Load, _, Some(_)) => "Label Already Exists",
        (Verb::Load, ..) => "Fail",
        (_, Ok(()), _) => "OK",
        (_, _, Some(_)) => "LABEL_ALREADY_EXISTS",
        _ => "FAILED",
    };
    Reply {
        status: status.to_owned(),
        message: outcome.map_or_else(|error| error.message, |()| "OK".to_owned()),
        ..reply
    }
}
