//! The files added and removed between two versions.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Split;

/// Where a version stands in its table's history. Views store it, so its serialized form must not change.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HistoryMark {
    /// Tells apart the tables that have had one name in turn.
    pub(crate) table: Arc<str>,
    /// An Iceberg snapshot id or a Delta version.
    pub(crate) commit: Option<i64>,
}

/// As bags of rows, the later version is the earlier one, plus `added`, less `removed`.
///
/// A file whose deletes changed is in both, with its old and its new deletes. Where a compaction was left out, either
/// may hold files that neither version has. Reading a file that has since been cleaned away fails.
#[derive(Debug, Default)]
pub struct Changes {
    pub added: Vec<Arc<Split>>,
    pub removed: Vec<Arc<Split>>,
    /// How many commits were left out because they only moved rows.
    pub skipped_compactions: usize,
}

/// How many more times each split is added than removed, in the order in which they were first counted.
#[derive(Default)]
struct Balance {
    places: HashMap<u128, usize>,
    counts: Vec<(Arc<Split>, isize)>,
}

impl Changes {
    /// The plain difference of two lists.
    pub fn between(earlier: &[Arc<Split>], later: &[Arc<Split>]) -> Self {
        let mut balance = Balance::default();
        balance.count(later, 1);
        balance.count(earlier, -1);
        balance.into_changes(0)
    }
}

impl Balance {
    fn count(&mut self, splits: &[Arc<Split>], step: isize) {
        for split in splits {
            let place = *self.places.entry(split.identity()).or_insert(self.counts.len());
            match self.counts.get_mut(place) {
                Some((_, count)) => *count += step,
                None => self.counts.push((split.clone(), step)),
            }
        }
    }

    fn into_changes(self, skipped_compactions: usize) -> Changes {
        let mut changes = Changes { skipped_compactions, ..Changes::default() };
        for (split, count) in self.counts {
            let side = if count > 0 { &mut changes.added } else { &mut changes.removed };
            side.extend(std::iter::repeat_n(split, count.unsigned_abs()));
        }
        changes
    }
}
