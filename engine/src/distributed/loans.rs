//! Files that a worker cannot reach by itself, and reads through the coordinator.

use std::sync::{Arc, Weak};

use hydrofoil_catalog::{FileAccess, StoreRecipe};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// How a worker reads a scan's files.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileSource {
    Stores(StoreRecipe),
    Lent { ticket: Uuid, may_be_cached: bool },
}

#[derive(Default)]
pub struct Loans(Mutex<Vec<(Uuid, Weak<dyn FileAccess>)>>);

impl Loans {
    /// For as long as `files` lives.
    pub(crate) fn lend(&self, files: &Arc<dyn FileAccess>) -> FileSource {
        let (mut loans, lent) = (self.0.lock(), Arc::downgrade(files));
        loans.retain(|(_, files)| files.strong_count() > 0);
        let known = loans.iter().find(|(_, known)| known.ptr_eq(&lent)).map(|(ticket, _)| *ticket);
        let ticket = known.unwrap_or_else(|| loans.push_mut((Uuid::new_v4(), lent)).0);
        FileSource::Lent { ticket, may_be_cached: files.may_be_cached() }
    }

    pub fn get(&self, ticket: Uuid) -> Option<Arc<dyn FileAccess>> {
        self.0.lock().iter().find(|(known, _)| *known == ticket)?.1.upgrade()
    }
}
