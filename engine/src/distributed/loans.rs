//! What a coordinator lends to workers: files that they cannot reach by themselves, and writers to write for.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use hydrofoil_catalog::{FileAccess, StoreRecipe};
use hydrofoil_storage::NewFiles;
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
pub struct Loans {
    files: Mutex<Vec<(Uuid, Weak<dyn FileAccess>)>>,
    writers: Mutex<HashMap<String, Weak<NewFiles>>>,
}

impl Loans {
    /// It lasts for as long as `files` lives. A local path would be another file on a worker's disk.
    pub(crate) fn source(&self, files: &Arc<dyn FileAccess>, is_remote: bool) -> FileSource {
        if let Some(recipe) = files.recipe().filter(|_| is_remote) {
            return FileSource::Stores(recipe.clone());
        }
        let (mut loans, lent) = (self.files.lock(), Arc::downgrade(files));
        loans.retain(|(_, files)| files.strong_count() > 0);
        let known = loans.iter().find(|(_, known)| known.ptr_eq(&lent)).map(|(ticket, _)| *ticket);
        let ticket = known.unwrap_or_else(|| loans.push_mut((Uuid::new_v4(), lent)).0);
        FileSource::Lent { ticket, may_be_cached: files.may_be_cached() }
    }

    pub fn get(&self, ticket: Uuid) -> Option<Arc<dyn FileAccess>> {
        self.files.lock().iter().find(|(known, _)| *known == ticket)?.1.upgrade()
    }

    pub(crate) fn lend_writer(&self, files: &Arc<NewFiles>) {
        let mut writers = self.writers.lock();
        writers.retain(|_, files| files.strong_count() > 0);
        writers.insert(files.writer().to_owned(), Arc::downgrade(files));
    }

    pub fn writer(&self, name: &str) -> Option<Arc<NewFiles>> {
        self.writers.lock().get(name)?.upgrade()
    }
}
