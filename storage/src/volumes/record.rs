//! What CREATE STORAGE VOLUME stores. These forms are stored, so they may only gain optional fields.

use std::sync::Arc;
use std::time::SystemTime;

use hydrofoil_catalog::VolumeAddress;
use hydrofoil_conf::{Error, Result, did_you_mean};
use serde::{Deserialize, Serialize};

use crate::{Record, Snapshot, Transaction};

/// Never reused.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VolumeId(pub u64);

/// Keyed by its id. The data directory has no record.
#[derive(Clone, Serialize, Deserialize)]
pub struct StorageVolume {
    pub id: VolumeId,
    pub name: String,
    /// As TYPE gave it, in capitals.
    pub kind: String,
    pub address: VolumeAddress,
    /// Whether anything may begin to use it.
    pub is_enabled: bool,
    pub comment: Option<String>,
    /// The record of a dropped volume stays until its files are deleted, which takes its credentials.
    pub dropped: Option<SystemTime>,
}

/// There is at most one, with an empty key.
#[derive(Serialize, Deserialize)]
struct DefaultVolume {
    name: String,
}

impl Record for StorageVolume {
    const KIND: &'static str = "storage_volume";
}

impl Record for DefaultVolume {
    const KIND: &'static str = "default_volume";
}

impl VolumeId {
    /// The data directory.
    pub const BUILTIN: Self = Self(0);

    pub(crate) fn key(self) -> String {
        self.0.to_string()
    }

    pub fn name(self, snapshot: &Snapshot) -> Result<String> {
        if self == Self::BUILTIN {
            return Ok(StorageVolume::BUILTIN.to_owned());
        }
        let volume = snapshot.get::<StorageVolume>(&self.key())?.filter(|volume| volume.dropped.is_none());
        volume.map(|volume| volume.name.clone()).ok_or_else(dropped_meanwhile)
    }

    /// The commit fails if the volume is dropped first. A later DROP sees what the commit has stored.
    pub fn require(self, transaction: &mut Transaction) {
        if self != Self::BUILTIN {
            transaction.require(move |newest| self.name(newest).map(drop));
        }
    }
}

impl StorageVolume {
    /// StarRocks' name for the volume that a server starts with.
    pub const BUILTIN: &str = "builtin_storage_volume";

    /// All that were created and not dropped.
    pub fn all(snapshot: &Snapshot) -> Result<Vec<Arc<Self>>> {
        let records = snapshot.list::<Self>("")?.into_iter().map(|(_, volume)| volume);
        Ok(records.filter(|volume| volume.dropped.is_none()).collect())
    }

    /// In order, with the built-in one.
    pub fn names(snapshot: &Snapshot) -> Result<Vec<String>> {
        let mut names = Vec::from_iter(Self::all(snapshot)?.iter().map(|volume| volume.name.clone()));
        names.push(Self::BUILTIN.to_owned());
        names.sort_unstable();
        Ok(names)
    }

    pub fn exists(snapshot: &Snapshot, name: &str) -> Result<bool> {
        Ok(Self::names(snapshot)?.iter().any(|known| known == name))
    }

    /// `None` for the built-in one.
    pub fn named(snapshot: &Snapshot, name: &str) -> Result<Option<Arc<Self>>> {
        let found = Self::all(snapshot)?.into_iter().find(|volume| volume.name == name);
        if found.is_some() || name == Self::BUILTIN {
            return Ok(found);
        }
        let nearest = did_you_mean(name, Self::names(snapshot)?);
        let advice = if nearest.is_empty() { "; make it with CREATE STORAGE VOLUME" } else { &nearest };
        Err(Error::invalid(format!("unknown storage volume `{name}`{advice}")))
    }

    /// The id of a volume that is to be used. One that is disabled is refused, unless it is among `in_use`.
    pub fn usable(snapshot: &Snapshot, name: &str, in_use: &[VolumeId]) -> Result<VolumeId> {
        let volume = Self::named(snapshot, name)?;
        if snapshot.is_shared() && volume.as_ref().is_none_or(|volume| volume.is_local()) {
            return Err(Error::invalid(format!(
                "storage volume `{name}` is on one coordinator's disk, which the others cannot read; CREATE STORAGE \
                 VOLUME of TYPE = S3, HDFS or WORKERS, and SET it AS DEFAULT STORAGE VOLUME or name it in \"storage_volume\""
            )));
        }
        match volume {
            None => Ok(VolumeId::BUILTIN),
            Some(volume) if volume.is_enabled || in_use.contains(&volume.id) => Ok(volume.id),
            Some(_) => Err(Error::invalid(format!(
                "storage volume `{name}` is disabled; run ALTER STORAGE VOLUME {name} SET (\"enabled\" = \"true\")"
            ))),
        }
    }

    pub fn is_local(&self) -> bool {
        self.kind == "LOCAL"
    }

    pub fn default_name(snapshot: &Snapshot) -> Result<String> {
        Ok(snapshot.get::<DefaultVolume>("")?.map_or(Self::BUILTIN.to_owned(), |default| default.name.clone()))
    }

    pub fn set_default(transaction: &mut Transaction, name: &str) -> Result<()> {
        let own_name = name.to_owned();
        transaction.require(move |newest| Self::usable(newest, &own_name, &[]).map(drop));
        transaction.put("", &DefaultVolume { name: name.to_owned() })
    }

    pub fn save(&self, transaction: &mut Transaction) -> Result<()> {
        transaction.put(&self.id.key(), self)
    }
}

pub(super) fn dropped_meanwhile() -> Error {
    Error::invalid("the storage volume was dropped meanwhile; run the statement again")
}
