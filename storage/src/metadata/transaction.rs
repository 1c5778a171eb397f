//! Changes to records, made against one snapshot and committed together or not at all.

use std::collections::BTreeMap;
use std::sync::Arc;

use hydrofoil_conf::{Error, Result};
use serde::Serialize;

use super::labels::LabelWrite;
use super::{EndedWrite, Record, Snapshot};
use crate::NewFiles;

type RecordId = (&'static str, String);
type Condition = Box<dyn Fn(&Snapshot) -> Result<()> + Send + Sync>;

pub struct Transaction {
    snapshot: Arc<Snapshot>,
    /// The revision that each record must still have; `None` if it must still be absent.
    pub(super) expected: BTreeMap<RecordId, Option<i64>>,
    pub(super) conditions: Vec<Condition>,
    pub(super) writes: BTreeMap<RecordId, Option<String>>,
    pub(super) documents: Vec<DocumentWrite>,
    pub(super) changes_plans: bool,
    pub(super) outdates_plans: bool,
    pub(super) labels: Vec<LabelWrite>,
    pub(super) files: Vec<Arc<NewFiles>>,
}

pub(super) enum DocumentWrite {
    Put { owner: u64, key: String, body: String },
    Delete { owner: u64, key: String },
    DeleteAll { owner: u64 },
}

impl Transaction {
    pub fn new(snapshot: Arc<Snapshot>) -> Self {
        Self {
            snapshot,
            expected: BTreeMap::new(),
            conditions: Vec::new(),
            writes: BTreeMap::new(),
            documents: Vec::new(),
            changes_plans: false,
            outdates_plans: false,
            labels: Vec::new(),
            files: Vec::new(),
        }
    }

    /// What the transaction started from. It does not show the transaction's own writes.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        Arc::clone(&self.snapshot)
    }

    pub fn put<R: Record>(&mut self, key: &str, record: &R) -> Result<()> {
        self.write::<R>(key, Some(serde_json::to_string(record).map_err(Error::internal)?));
        Ok(())
    }

    pub fn delete<R: Record>(&mut self, key: &str) {
        self.write::<R>(key, None);
    }

    pub fn require_unchanged<R: Record>(&mut self, key: &str) {
        self.expected.insert((R::KIND, key.to_owned()), self.snapshot.revision_of::<R>(key));
    }

    /// The commit fails as `condition` does on the newest snapshot. No other commit comes between the two.
    pub fn require(&mut self, condition: impl Fn(&Snapshot) -> Result<()> + Send + Sync + 'static) {
        self.conditions.push(Box::new(condition));
    }

    /// A document belongs to the table `owner`, and goes when that is dropped.
    pub fn put_document(&mut self, owner: u64, key: &str, document: &impl Serialize) -> Result<()> {
        let body = serde_json::to_string(document).map_err(Error::internal)?;
        self.documents.push(DocumentWrite::Put { owner, key: key.to_owned(), body });
        Ok(())
    }

    pub fn delete_document(&mut self, owner: u64, key: &str) {
        self.documents.push(DocumentWrite::Delete { owner, key: key.to_owned() });
    }

    pub(crate) fn delete_documents(&mut self, owner: u64) {
        self.documents.push(DocumentWrite::DeleteAll { owner });
    }

    /// The commit fails with `AlreadyExists` if a write with that label has been committed and has not expired.
    pub fn put_label(&mut self, database: &str, label: &str, write: EndedWrite) {
        self.labels.push(LabelWrite::Put { database: database.to_owned(), label: label.to_owned(), write });
    }

    pub fn delete_labels(&mut self, database: &str) {
        self.labels.push(LabelWrite::DeleteAll { database: database.to_owned() });
    }

    /// The files are synced before the commit, and kept from the collector until it has an outcome.
    pub fn keep(&mut self, files: Arc<NewFiles>) {
        files.volumes_written().into_iter().for_each(|volume| volume.require(self));
        self.files.push(files);
    }

    pub(crate) fn written<R: Record>(&self) -> Result<Vec<R>> {
        let bodies = self.writes.iter().filter(|((kind, _), _)| *kind == R::KIND).filter_map(|(_, body)| body.as_ref());
        bodies.map(|body| serde_json::from_str(body).map_err(Error::internal)).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.writes.is_empty() && self.documents.is_empty() && self.labels.is_empty()
    }

    fn write<R: Record>(&mut self, key: &str, body: Option<String>) {
        self.require_unchanged::<R>(key);
        self.writes.insert((R::KIND, key.to_owned()), body);
        self.changes_plans |= !R::IS_HISTORY;
        self.outdates_plans |= R::OUTDATES_PLANS;
    }
}
