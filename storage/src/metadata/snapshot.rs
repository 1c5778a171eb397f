//! Every record as of one commit.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::{Arc, OnceLock};

use hydrofoil_conf::{Error, Result};
use serde::de::DeserializeOwned;

use super::changes::{Changed, Changes};
use super::{Record, Transaction};

#[derive(Clone, Default)]
pub struct Snapshot {
    revision: i64,
    generation: i64,
    plan_generation: i64,
    is_shared: bool,
    kinds: HashMap<String, Arc<BTreeMap<String, Arc<Entry>>>>,
}

struct Entry {
    revision: i64,
    body: String,
    /// Record types belong to the crates above, so a record is decoded when first asked for.
    decoded: OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl Snapshot {
    pub(super) fn new(revision: i64, rows: Vec<(String, String, i64, String)>, is_shared: bool) -> Self {
        let mut snapshot =
            Self { revision, generation: revision, plan_generation: revision, is_shared, ..Self::default() };
        for (kind, key, revision, body) in rows {
            snapshot.set(&kind, key, revision, Some(body));
        }
        snapshot
    }

    pub(super) fn after(&self, transaction: &Transaction, revision: i64) -> Self {
        let mut next = Self { revision, ..self.clone() };
        for ((kind, key), write) in &transaction.writes {
            next.set(kind, key.clone(), revision, write.clone());
        }
        if transaction.changes_plans {
            next.generation = revision;
        }
        if transaction.outdates_plans {
            next.plan_generation = revision;
        }
        next
    }

    /// The changes may start before this snapshot. A record that it has already keeps its identity, which caches compare.
    pub(super) fn with(&self, Changes { revision, records, .. }: Changes) -> Self {
        let mut next = Self { revision, ..self.clone() };
        for Changed { kind, key, stored, changes_plans, outdates_plans } in records {
            let (written, body) = stored.unzip();
            if written == self.entry(&kind, &key).map(|entry| entry.revision) {
                continue;
            }
            next.set(&kind, key, written.unwrap_or(revision), body);
            if changes_plans {
                next.generation = revision;
            }
            if outdates_plans {
                next.plan_generation = revision;
            }
        }
        next
    }

    /// The kind, key, revision and body of each record.
    pub(super) fn rows(&self) -> Vec<(&str, &str, i64, &str)> {
        let records = self.kinds.iter().flat_map(|(kind, records)| records.iter().map(move |record| (kind, record)));
        records.map(|(kind, (key, entry))| (&**kind, &**key, entry.revision, &*entry.body)).collect()
    }

    pub(crate) fn revision(&self) -> i64 {
        self.revision
    }

    /// Whether other coordinators may read the same records.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    fn set(&mut self, kind: &str, key: String, revision: i64, body: Option<String>) {
        let records = Arc::make_mut(self.kinds.entry(kind.to_owned()).or_default());
        match body {
            Some(body) => records.insert(key, Arc::new(Entry { revision, body, decoded: OnceLock::new() })),
            None => records.remove(&key),
        };
    }

    /// Changes with every commit that could change a plan.
    pub fn generation(&self) -> i64 {
        self.generation
    }

    /// As `generation`, but a commit of rows to a table keeps it.
    pub fn plan_generation(&self) -> i64 {
        self.plan_generation
    }

    /// An id that no committed object has had. Of two transactions that both take it, one conflicts.
    pub fn unused_id(&self) -> u64 {
        self.revision as u64 + 1
    }

    pub fn get<R: Record>(&self, key: &str) -> Result<Option<Arc<R>>> {
        self.entry(R::KIND, key).map(|entry| entry.record(key)).transpose()
    }

    /// The records whose keys start with `prefix`, in key order.
    pub fn list<R: Record>(&self, prefix: &str) -> Result<Vec<(&str, Arc<R>)>> {
        let records = self.kinds.get(R::KIND).into_iter();
        records
            .flat_map(|records| records.range::<str, _>((Bound::Included(prefix), Bound::Unbounded)))
            .take_while(|(key, _)| key.starts_with(prefix))
            .map(|(key, entry)| Ok((key.as_str(), entry.record(key)?)))
            .collect()
    }

    /// The commit that last wrote the record.
    pub fn revision_of<R: Record>(&self, key: &str) -> Option<i64> {
        self.entry(R::KIND, key).map(|entry| entry.revision)
    }

    fn entry(&self, kind: &str, key: &str) -> Option<&Arc<Entry>> {
        self.kinds.get(kind)?.get(key)
    }
}

impl Entry {
    fn record<R: Record>(&self, key: &str) -> Result<Arc<R>> {
        let decoded = match self.decoded.get() {
            Some(decoded) => decoded,
            None => {
                let record: R = decode(R::KIND, key, &self.body)?;
                self.decoded.get_or_init(|| Arc::new(record))
            }
        };
        Arc::clone(decoded).downcast().map_err(|_| Error::internal(format!("two record types are called {}", R::KIND)))
    }
}

pub(super) fn decode<T: DeserializeOwned>(kind: &str, key: &str, body: &str) -> Result<T> {
    serde_json::from_str(body).map_err(|cause| {
        Error::external(format!("metadata record {kind} {key:?} is damaged: {cause}; restore the data directory"))
    })
}

impl std::fmt::Debug for Snapshot {
    /// Records hold credentials.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Snapshot({})", self.revision)
    }
}
