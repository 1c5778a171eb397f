//! Where the copies of a volume's files are, as the workers list them, and where they belong.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures::future::join_all;
use hydrofoil_catalog::{DiskRequest, Keeper, Listing, Replicas, Spot, Stamp};
use hydrofoil_conf::{Error, Result};

use super::{Folder, Volume, VolumeId, Volumes};
use crate::garbage::{add_named_files, named_by};
use crate::{NativeTable, NewFiles, Snapshot, Transaction};

/// The workers that answered, by id, and what they have.
pub(super) struct Census {
    pub keepers: BTreeMap<u64, (Keeper, Stamp)>,
    /// By path.
    pub found: HashMap<String, Found>,
}

/// The ids of workers.
#[derive(Debug, Clone, Default)]
pub struct Found {
    pub sound: Vec<u64>,
    pub damaged: Vec<u64>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Wanted {
    pub table: u64,
    pub spot: Spot,
    pub copies: usize,
}

/// The state of one volume, for people.
pub struct VolumeCopies {
    pub name: String,
    /// Those that answered.
    pub keepers: Vec<Keeper>,
    /// By path.
    pub files: BTreeMap<String, FileCopies>,
}

pub struct FileCopies {
    pub table: u64,
    pub copies: usize,
    /// Among the workers that answered.
    pub belongs_on: Vec<u64>,
    pub found: Found,
}

impl Census {
    /// Also gives the time that the slowest answer took.
    pub async fn take(replicas: &Replicas) -> Result<(Self, std::time::Duration)> {
        let (began, mut slowest) = (std::time::Instant::now(), Default::default());
        let list = |keeper: Keeper| async move {
            let listing = replicas.ask(&keeper, DiskRequest::List).await?;
            Ok::<_, Error>((
                keeper,
                serde_json::from_slice::<Listing>(&listing).map_err(Error::internal)?,
                began.elapsed(),
            ))
        };
        let mut census = Self { keepers: BTreeMap::new(), found: HashMap::new() };
        for answer in join_all(replicas.keepers()?.into_iter().filter(|keeper| keeper.is_alive).map(list)).await {
            let answer = answer.inspect_err(|error| tracing::warn!("cannot list copies: {error}"));
            let Ok((keeper, Listing { stamp, paths, damaged }, took)) = answer else { continue };
            paths.into_iter().for_each(|path| census.found.entry(path).or_default().sound.push(keeper.id));
            damaged.into_iter().for_each(|path| census.found.entry(path).or_default().damaged.push(keeper.id));
            census.keepers.insert(keeper.id, (keeper, stamp));
            slowest = took.max(slowest);
        }
        Ok((census, slowest))
    }

    /// Those that copies belong on.
    pub fn takers(&self, replicas: &Replicas) -> Vec<u64> {
        self.keepers
            .values()
            .filter(|(keeper, _)| replicas.settings.takes(keeper))
            .map(|(keeper, _)| keeper.id)
            .collect()
    }
}

impl Found {
    pub fn all(&self) -> impl Iterator<Item = u64> {
        self.sound.iter().chain(&self.damaged).copied()
    }
}

/// The files in the volume that the snapshot names, by path.
pub(super) fn wanted_files(
    snapshot: &Snapshot,
    volume: VolumeId,
    replicas: &Replicas,
) -> Result<BTreeMap<String, Wanted>> {
    let (mut named, mut wanted) = (HashSet::new(), BTreeMap::new());
    add_named_files(snapshot, &mut named)?;
    for path in named {
        let Some(Folder { table, .. }) = Folder::of(&path).filter(|folder| folder.volume == volume) else { continue };
        let (spot, copies) = (Spot::of_file(&path), copies_of(snapshot, table)?.unwrap_or(replicas.settings.copies));
        wanted.insert(path, Wanted { table, spot, copies });
    }
    // A table may have joined its group after its files were named.
    for (_, table) in snapshot.list::<NativeTable>("")? {
        let Some(colocation) = table.colocation() else { continue };
        for segment in table.all_partitions(snapshot)?.iter().flat_map(|(_, partition)| &partition.segments) {
            for path in segment.paths() {
                wanted.entry(path).and_modify(|wanted| wanted.spot = Spot::of_group(&colocation, segment.bucket));
            }
        }
    }
    Ok(wanted)
}

pub(super) fn copies_of(snapshot: &Snapshot, table: u64) -> Result<Option<usize>> {
    Ok(snapshot.get::<NativeTable>(&table.to_string())?.and_then(|table| table.tiers.copies))
}

impl Volumes {
    /// Nothing repairs a file until a record names it, and a long write may outlast the workers that took its first ones.
    pub(crate) async fn confirm_copies(&self, files: &NewFiles, transaction: &Transaction) -> Result<()> {
        for id in files.volumes_written() {
            let (opened, snapshot) = (self.opened()?, self.metadata.snapshot());
            let Volume { record, store, .. } = opened.writable(id)?;
            let Some(replicas) = store.replicas() else { continue };
            let mut own = Vec::new();
            for path in named_by(transaction)?.into_iter().filter(|path| path.contains(files.writer())) {
                if let Some(Folder { table, .. }) = Folder::of(&path).filter(|folder| folder.volume == id) {
                    own.push((path, copies_of(&snapshot, table)?.unwrap_or(1)));
                }
            }
            if !own.is_empty() {
                let confirmed = replicas.confirm(&own).await;
                confirmed.map_err(|error| error.context(format_args!("storage volume `{}`", record.name)))?;
            }
        }
        Ok(())
    }

    /// Asks the workers for each volume that is on them.
    pub async fn copies(&self, snapshot: &Snapshot) -> Result<Vec<VolumeCopies>> {
        let (opened, mut all) = (self.opened()?, Vec::new());
        for volume in opened.volumes.values() {
            let (Some(replicas), None) = (volume.store.replicas(), volume.record.dropped) else { continue };
            let (mut census, _) = Census::take(replicas).await?;
            let takers = census.takers(replicas);
            let file = |(path, Wanted { table, spot, copies }): (String, _)| {
                let belongs_on = spot.ranked(&takers).into_iter().take(copies).collect();
                let found = census.found.remove(&path).unwrap_or_default();
                (path, FileCopies { table, copies, belongs_on, found })
            };
            let files = wanted_files(snapshot, volume.record.id, replicas)?.into_iter().map(file).collect();
            let keepers = census.keepers.into_values().map(|(keeper, _)| keeper).collect();
            all.push(VolumeCopies { name: volume.record.name.clone(), keepers, files });
        }
        Ok(all)
    }
}
