//! Which volume each partition of a table belongs in, and whether the byte cache keeps it.
//!
//! Both follow from the table's record alone. Whoever has a clock moves the record's bounds as partitions age.

use hydrofoil_catalog::{Datum, ReplicaSettings, Spot};
use hydrofoil_conf::{Properties, PropertyReader, Result};
use serde::{Deserialize, Serialize};

use super::{StorageVolume, VolumeId};
use crate::{Holds, NativeTable, Partitioning, Snapshot};

/// It is stored, so it may only gain optional fields.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tiers {
    pub home: VolumeId,
    pub cold: Option<VolumeId>,
    pub is_uncached: bool,
    /// Values of the partition column. A partition that lies wholly below one is cold, or is not cached.
    pub cold_before: Option<i64>,
    pub uncached_before: Option<i64>,
    /// Of each file on workers' disks. Set once one of its volumes is there, and kept for the files that have yet to move away.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copies: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tier {
    pub volume: VolumeId,
    pub is_cached: bool,
}

impl Tiers {
    pub const VOLUME: &str = "storage_volume";
    pub const COLD_VOLUME: &str = "storage_cooldown_volume";
    pub const CACHE: &str = "datacache.enable";

    /// For a new table or view. Its properties then name its volume, unless that is the data directory.
    pub fn inherit(properties: &mut Properties, volume: String) {
        if volume != StorageVolume::BUILTIN {
            properties.entry(Self::VOLUME.to_owned()).or_insert(volume);
        }
    }

    /// These, as the properties of their table or view now ask.
    pub fn following(self, properties: &Properties, snapshot: &Snapshot) -> Result<Self> {
        let (mut reader, in_use) = (PropertyReader::new(properties), Vec::from_iter(self.volumes()));
        let id = |name| StorageVolume::usable(snapshot, name, &in_use);
        let home = id(reader.text(Self::VOLUME).unwrap_or(StorageVolume::BUILTIN))?;
        let cold = reader.text(Self::COLD_VOLUME).filter(|name| !name.is_empty()).map(id).transpose()?;
        let mut next = Self { home, cold, ..self };
        for volume in next.volumes() {
            let record = snapshot.get::<StorageVolume>(&volume.key())?;
            if let Some(settings) = record.map(|record| record.address.replica_settings()).transpose()?.flatten() {
                next.copies = ReplicaSettings::read_copies(&mut reader)?.or(self.copies).or(Some(settings.copies));
            }
        }
        Ok(Self { is_uncached: next.leaves_data_directory() && reader.flag(Self::CACHE)? == Some(false), ..next })
    }

    pub fn volumes(&self) -> impl Iterator<Item = VolumeId> + use<> {
        [self.home].into_iter().chain(self.cold)
    }

    pub fn leaves_data_directory(&self) -> bool {
        self.home != VolumeId::BUILTIN || self.cold.is_some()
    }

    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl NativeTable {
    pub fn tier_of(&self, partition: &[Datum]) -> Tier {
        let Tiers { home, cold, is_uncached, cold_before, uncached_before, .. } = self.tiers;
        let is_before = |bound: Option<i64>| bound.is_some_and(|bound| self.lies_below(partition, bound.into()));
        Tier {
            volume: cold.filter(|_| is_before(cold_before)).unwrap_or(home),
            is_cached: !is_uncached && !is_before(uncached_before),
        }
    }

    /// What decides the workers that a tablet is on, if it may be on any.
    pub(crate) fn spot_of(&self, partition: &[Datum], bucket: u32) -> Option<Spot> {
        self.tiers.copies.map(|_| match self.colocation() {
            Some(colocation) => Spot::of_group(&colocation, bucket),
            None => Spot::of_tablet(self.id, &Datum::key(partition), bucket),
        })
    }

    /// Whether a segment is in another volume than its partition belongs in.
    pub fn has_rows_to_move(&self, snapshot: &Snapshot) -> Result<bool> {
        Ok(self.all_partitions(snapshot)?.iter().any(|(_, partition)| {
            let volume = self.tier_of(&partition.values).volume;
            partition.segments.iter().any(|segment| segment.volume() != volume)
        }))
    }

    /// With partitions by periods, `bound` is the start of one.
    fn lies_below(&self, partition: &[Datum], bound: i128) -> bool {
        if let Partitioning::Expressions(_) = self.partitioning {
            return matches!(partition, [Datum::Int(start)] if *start < bound);
        }
        let set_aside = || self.set_aside.iter().find(|aside| aside.values() == partition);
        match self.partitioning.declared_with(partition).or_else(set_aside).map(|declared| &declared.holds) {
            Some(Holds::Range { upper: Some(upper), .. }) => matches!(upper[..], [Datum::Int(end)] if end <= bound),
            _ => false,
        }
    }
}
