//! The properties that stores were made of, from which a worker makes its own.

use std::sync::Arc;

use hydrofoil_cache::ByteCache;
use hydrofoil_conf::{Properties, PropertyReader, Result};
use serde::{Deserialize, Serialize};

use super::Stores;
use crate::FileAccess;

/// It holds credentials.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StoreRecipe {
    pub(super) properties: Properties,
    pub(super) is_cached: bool,
}

impl StoreRecipe {
    pub fn open(&self, cache: &Arc<ByteCache>) -> Result<Arc<dyn FileAccess>> {
        let cache = if self.is_cached { Arc::clone(cache) } else { ByteCache::off() };
        Ok(Arc::new(Stores::from_properties(&mut PropertyReader::new(&self.properties), cache)?))
    }
}

impl std::fmt::Debug for StoreRecipe {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("StoreRecipe")
    }
}
