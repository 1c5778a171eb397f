//! Routine Load: a stored job that follows a Kafka topic. Its offsets are in its record, which commits with its rows.

mod consume;
mod spec;

use std::sync::Arc;

use chrono::{DateTime, Utc};
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Properties, Result, TableName};
use hydrofoil_sql::{RoutineControl, RoutineSettings};
use hydrofoil_storage::{Record, Snapshot, Transaction};
use hydrofoil_tables::Table;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use self::spec::{OFFSETS, PARTITIONS, Spec};
use crate::kafka::Offsets;
use crate::pipeline::{Fields, Mapping};
use crate::{Counts, Loads};

const KEPT_ENDED_JOBS: usize = 100;
const DROPPED: &str = "its table was dropped";

/// Stored under its id. It holds credentials, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub struct RoutineLoad {
    pub id: u64,
    pub name: String,
    /// It follows its table through a rename or a swap.
    pub table_id: u64,
    /// As it was named at the start.
    pub table: String,
    pub database: String,
    pub options: Properties,
    pub kafka: Properties,
    pub state: RoutineState,
    /// Counts the statements that changed it. A batch commits only under the epoch in which it was read.
    pub epoch: u64,
    pub reason: Option<String>,
    pub created: DateTime<Utc>,
    /// When it was paused, or ended.
    pub halted: Option<DateTime<Utc>>,
    /// For each partition, the offset to read next. One that is missing is read from its beginning.
    pub offsets: Offsets,
    pub counts: Counts,
    pub batches: u64,
    /// Of the rows that `max_error_number` is counted over.
    pub window: Counts,
    /// The name of the latest list of rejected rows.
    pub rejected: Option<Uuid>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RoutineState {
    Running,
    Paused,
    Stopped,
    /// Its table was dropped.
    Cancelled,
}

/// What only this process knows of a job.
#[derive(Debug, Clone, Default)]
pub struct RoutineStatus {
    /// Why it is trying again.
    pub trouble: Option<String>,
    pub ends: Offsets,
}

impl Record for RoutineLoad {
    const KIND: &'static str = "routine_load";
    const IS_HISTORY: bool = true;
}

impl RoutineLoad {
    /// By id, with the present names of their tables.
    pub fn all(snapshot: &Snapshot) -> Result<Vec<Self>> {
        let current = |(_, stored): (_, Arc<Self>)| {
            let mut job = Self::clone(&stored);
            match job.table(snapshot)? {
                Some(table) => job.table = table.name.table,
                None if job.has_ended() => {}
                None => (job.state, job.reason) = (RoutineState::Cancelled, Some(DROPPED.to_owned())),
            }
            Ok(job)
        };
        snapshot.list::<Self>("")?.into_iter().map(current).collect()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, RoutineState::Stopped | RoutineState::Cancelled)
    }

    fn named(snapshot: &Snapshot, database: &str, name: &str) -> Result<Option<Self>> {
        Ok(Self::all(snapshot)?
            .into_iter()
            .find(|job| job.database == database && job.name == name && !job.has_ended()))
    }

    fn required(snapshot: &Snapshot, database: &str, name: &str) -> Result<Self> {
        Self::named(snapshot, database, name)?.ok_or_else(|| {
            Error::invalid(format!(
                "database `{database}` has no Routine Load `{name}`, or it has ended; SHOW ALL ROUTINE LOAD lists them"
            ))
        })
    }

    fn table(&self, snapshot: &Snapshot) -> Result<Option<Table>> {
        Table::with_id(snapshot, self.table_id)
    }

    fn key(&self) -> String {
        format!("{:020}", self.id)
    }

    fn enter(&mut self, state: RoutineState, reason: Option<String>) {
        (self.state, self.reason, self.epoch) = (state, reason, self.epoch + 1);
        (self.halted, self.window) = ((state != RoutineState::Running).then(Utc::now), Counts::default());
        if self.has_ended() {
            self.kafka = hydrofoil_catalog::masked(&self.kafka);
        }
    }

    /// Fails as cancelled if a statement has changed the job since `self` was read.
    fn change(&self, transaction: &mut Transaction, change: impl FnOnce(&mut Self)) -> Result<()> {
        let mut stored = Self::clone(&*self.stored(&transaction.snapshot())?);
        change(&mut stored);
        transaction.put(&self.key(), &stored)
    }

    fn stored(&self, snapshot: &Snapshot) -> Result<Arc<Self>> {
        let stored = snapshot.get::<Self>(&self.key())?.filter(|stored| stored.epoch == self.epoch);
        let changed = || {
            Error::new(ErrorKind::Cancelled, format!("Routine Load `{}` has changed meanwhile; try again", self.name))
        };
        stored.ok_or_else(changed)
    }
}

impl Loads {
    pub async fn create_routine(&self, table: &TableName, name: &str, settings: RoutineSettings) -> Result<()> {
        let (table, RoutineSettings { options, kafka }) = (self.tables.find(table)?, settings);
        let mut job = RoutineLoad {
            id: 0,
            name: name.to_owned(),
            table_id: table.id(),
            table: table.name.table.clone(),
            database: table.name.database.clone(),
            options,
            kafka,
            state: RoutineState::Running,
            epoch: 0,
            reason: None,
            created: Utc::now(),
            halted: None,
            offsets: Offsets::new(),
            counts: Counts::default(),
            batches: 0,
            window: Counts::default(),
            rejected: None,
        };
        let spec = self.checked_spec(&job, table)?;
        // "The end" means the end now, so that no later record is missed.
        job.offsets = spec.start.resolve(&spec.kafka).await?;
        let store = |transaction: &mut Transaction| {
            let snapshot = transaction.snapshot();
            if RoutineLoad::named(&snapshot, &job.database, name)?.is_some() {
                let message = format!("Routine Load `{name}` exists already; STOP it, or choose another name");
                return Err(Error::new(ErrorKind::AlreadyExists, message));
            }
            let ended = RoutineLoad::all(&snapshot)?.into_iter().rev().filter(RoutineLoad::has_ended);
            ended.skip(KEPT_ENDED_JOBS).for_each(|old| transaction.delete::<RoutineLoad>(&old.key()));
            job.id = snapshot.unused_id();
            transaction.put(&job.key(), &job)
        };
        self.update_routines(store).await
    }

    pub async fn alter_routine(&self, database: &str, name: &str, settings: RoutineSettings) -> Result<()> {
        let before = RoutineLoad::required(&self.tables.storage.metadata().snapshot(), database, name)?;
        if before.state != RoutineState::Paused {
            return Err(Error::invalid(format!("Routine Load `{name}` is running; PAUSE it first")));
        }
        if settings.kafka.get("kafka_topic").is_some_and(|topic| Some(topic) != before.kafka.get("kafka_topic")) {
            return Err(Error::unsupported(
                "a job's offsets belong to its topic; for another topic, create another job",
            ));
        }
        // Here these two move the offsets of some partitions, and do not choose which are read.
        let (moves, kafka): (Properties, Properties) =
            settings.kafka.into_iter().partition(|(key, _)| [PARTITIONS, OFFSETS].contains(&key.as_str()));
        let mut job = before.clone();
        job.options.extend(settings.options);
        job.kafka.extend(kafka);
        let spec =
            self.checked_spec(&job, self.tables.find(&TableName::new(DEFAULT_CATALOG, database, &job.table))?)?;
        if !moves.is_empty() {
            let moved = spec.start.moved(&moves)?;
            job.offsets.extend(moved.resolve(&spec.kafka).await?);
        }
        job.epoch += 1;
        self.update_routines(|transaction| before.change(transaction, |stored| stored.clone_from(&job))).await
    }

    /// No batch commits after a pause or a stop has returned.
    pub async fn control_routine(&self, database: &str, name: &str, control: RoutineControl) -> Result<()> {
        self.update_routines(|transaction| {
            let mut job = RoutineLoad::required(&transaction.snapshot(), database, name)?;
            let (state, reason) = match control {
                RoutineControl::Pause => (RoutineState::Paused, Some("PAUSE ROUTINE LOAD was run")),
                RoutineControl::Resume => (RoutineState::Running, None),
                RoutineControl::Stop => (RoutineState::Stopped, Some("STOP ROUTINE LOAD was run")),
            };
            if state == job.state {
                return Ok(());
            }
            job.enter(state, reason.map(str::to_owned));
            transaction.put(&job.key(), &job)
        })
        .await
    }

    pub fn routine_status(&self, job: &RoutineLoad) -> RoutineStatus {
        self.routine_statuses.lock().get(&job.id).cloned().unwrap_or_default()
    }

    fn checked_spec(&self, job: &RoutineLoad, table: Table) -> Result<Spec> {
        let spec = Spec::read(job, &self.time_zone)?;
        Mapping::new(&self.tables, table, spec.options.clone(), Fields::Listed).map(|_| spec)
    }

    async fn update_routines(&self, change: impl FnMut(&mut Transaction) -> Result<()>) -> Result<()> {
        self.tables.storage.metadata().update(change).await?;
        self.routines_changed.notify_one();
        Ok(())
    }
}
