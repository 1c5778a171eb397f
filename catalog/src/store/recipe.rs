//! The properties that stores were made of, from which a worker makes its own.

use std::sync::Arc;

use hydrofoil_cache::ByteCache;
use hydrofoil_conf::{Properties, PropertyReader, Result};
use serde::{Deserialize, Serialize};

use super::{Stores, VolumeAddress, VolumeFiles, VolumeStore};
use crate::{Disks, FileAccess};

/// It holds credentials.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StoreRecipe(pub(super) Ingredients);

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Ingredients {
    Catalog { properties: Properties, is_cached: bool },
    Volumes(Vec<VolumeAddress>),
}

impl StoreRecipe {
    pub fn open(&self, cache: &Arc<ByteCache>, disks: &Disks) -> Result<Arc<dyn FileAccess>> {
        match &self.0 {
            Ingredients::Catalog { properties, is_cached } => {
                let cache = if *is_cached { Arc::clone(cache) } else { ByteCache::off() };
                Ok(Arc::new(Stores::from_properties(&mut PropertyReader::new(properties), cache)?))
            }
            Ingredients::Volumes(addresses) => {
                let volumes = addresses.iter().map(|address| VolumeStore::open(address, cache, disks).map(Arc::new));
                Ok(Arc::new(VolumeFiles::new(volumes.collect::<Result<Vec<_>>>()?.into_iter())))
            }
        }
    }
}

impl std::fmt::Debug for StoreRecipe {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("StoreRecipe")
    }
}
