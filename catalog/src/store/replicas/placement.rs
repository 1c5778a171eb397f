//! Which workers a file belongs on: those that score highest with its spot, by rendezvous hashing.
//!
//! The files of a tablet share a spot, and so do equal buckets of a colocation group. Names hold it, so it must not change.

use std::cmp::Reverse;
use std::time::Duration;

use hydrofoil_conf::{DEFAULT_WAREHOUSE, Properties, PropertyReader, Result};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Keeper;
use crate::Colocation;

const MOST_COPIES: usize = 9;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Spot(pub u64);

/// The properties of a volume on workers.
#[derive(Debug, Clone)]
pub struct ReplicaSettings {
    pub warehouse: String,
    /// For a table that does not say.
    pub copies: usize,
    /// How long a worker may be away before its copies are made again on others.
    pub repair_delay: Duration,
    /// The ids of the workers that are to give up their copies.
    pub decommissioned: Vec<u64>,
}

impl Spot {
    pub fn of_tablet(table: u64, partition_key: &[u8], bucket: u32) -> Self {
        Self(xxh3_64_with_seed(&[&table.to_le_bytes(), partition_key].concat(), bucket.into()))
    }

    pub fn of_group(colocation: &Colocation, bucket: u32) -> Self {
        Self(xxh3_64_with_seed(colocation.group.as_bytes(), bucket.into()))
    }

    pub fn in_name(path: &str) -> Option<Self> {
        u64::from_str_radix(path.rsplit_once('_')?.1.get(..16)?, 16).ok().map(Self)
    }

    pub fn of_file(path: &str) -> Self {
        Self::in_name(path).unwrap_or_else(|| Self(xxh3_64(path.as_bytes())))
    }

    /// Sorting workers by it puts the best first.
    pub fn rank(self, worker: u64) -> Reverse<u64> {
        Reverse(xxh3_64_with_seed(&self.0.to_le_bytes(), worker))
    }

    pub fn ranked(self, workers: &[u64]) -> Vec<u64> {
        let mut workers = workers.to_vec();
        workers.sort_by_cached_key(|worker| self.rank(*worker));
        workers
    }
}

/// As a part of a name.
impl std::fmt::Display for Spot {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "_{:016x}", self.0)
    }
}

impl ReplicaSettings {
    pub const COPIES: &str = "replication_num";

    pub fn new(properties: &Properties) -> Result<Self> {
        let mut reader = PropertyReader::new(properties);
        let ids = |text: &str| text.split(',').map(|id| id.trim().parse().ok()).collect();
        let settings = Self {
            warehouse: reader.text("warehouse").unwrap_or(DEFAULT_WAREHOUSE).to_owned(),
            copies: Self::read_copies(&mut reader)?.unwrap_or(3),
            repair_delay: reader.duration("repair_delay")?.unwrap_or(Duration::from_secs(60)),
            decommissioned: reader
                .parsed("decommissioned", "the ComputeNodeId of each worker, with commas", ids)?
                .unwrap_or_default(),
        };
        reader.finish().map(|()| settings)
    }

    pub fn read_copies(reader: &mut PropertyReader) -> Result<Option<usize>> {
        reader.parsed(Self::COPIES, &format!("a number of copies from 1 to {MOST_COPIES}"), |text| {
            text.parse().ok().filter(|copies| (1..=MOST_COPIES).contains(copies))
        })
    }

    /// Whether copies belong on it.
    pub fn takes(&self, keeper: &Keeper) -> bool {
        keeper.warehouse == self.warehouse && !self.decommissioned.contains(&keeper.id)
    }
}

pub fn majority(copies: usize) -> usize {
    copies / 2 + 1
}
