//! A named group of workers.

use hydrofoil_conf::{DEFAULT_WAREHOUSE, Error, Result, did_you_mean};
use hydrofoil_storage::{Record, Snapshot};
use serde::{Deserialize, Serialize};

/// Keyed by its name. The default one has no record.
#[derive(Serialize, Deserialize)]
pub struct Warehouse {
    pub comment: Option<String>,
}

impl Record for Warehouse {
    const KIND: &'static str = "warehouse";
}

impl Warehouse {
    pub fn exists(snapshot: &Snapshot, name: &str) -> bool {
        name == DEFAULT_WAREHOUSE || snapshot.revision_of::<Self>(name).is_some()
    }

    pub fn require(snapshot: &Snapshot, name: &str) -> Result<()> {
        if Self::exists(snapshot, name) {
            return Ok(());
        }
        let known = snapshot.list::<Self>("")?;
        let nearest = did_you_mean(name, known.iter().map(|(name, _)| *name).chain([DEFAULT_WAREHOUSE]));
        let advice = if nearest.is_empty() { "; make it with CREATE WAREHOUSE" } else { &nearest };
        Err(Error::invalid(format!("unknown warehouse `{name}`{advice}")))
    }
}
