//! The files added and removed between two versions.
//!
//! The plain difference of two lists is always right. A compaction says that some splits hold the same rows as some
//! others, so adding the first and removing the second keeps it right, whichever compactions are found and used.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use hydrofoil_conf::Result;
use serde::{Deserialize, Serialize};

use crate::{Deletes, Split};

/// Where a version stands in its table's history. Views store it, so its serialized form must not change.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HistoryMark {
    /// Tells apart the tables that have had one name in turn.
    pub(crate) table: Arc<str>,
    /// An Iceberg snapshot id, a Delta version or a Hudi instant.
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

/// What a commit did that changed no row.
pub type Compaction = Vec<Move>;

/// Two lists of splits that hold the same rows, by their writer's word.
pub struct Move {
    before: Vec<Arc<Split>>,
    after: Vec<Arc<Split>>,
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

    /// The mark, unless no compaction could make this difference smaller.
    pub(crate) fn worth_explaining<'a>(&self, mark: Option<&'a HistoryMark>) -> Option<&'a HistoryMark> {
        mark.filter(|_| !self.removed.is_empty())
    }

    /// `compactions` are oldest first. One that took only files that came and went is ignored: those files are no
    /// cheaper to read than the ones that it wrote, and they are cleaned away sooner.
    pub fn without(self, compactions: Result<Vec<Compaction>>) -> Self {
        let compactions = compactions.unwrap_or_else(|error| {
            tracing::debug!(%error, "a table's history cannot be read, so its compactions count as changes");
            Vec::new()
        });
        let mut balance = Balance::default();
        balance.count(&self.added, 1);
        balance.count(&self.removed, -1);
        let mut removed_files: HashSet<_> = self.removed.iter().map(|split| split.file.path.clone()).collect();
        let mut skipped = 0;
        for compaction in compactions {
            let mut is_used = false;
            for Move { before, after } in compaction.into_iter().filter(Move::is_plausible) {
                let has_new_deletes =
                    |split: &Split| !split.deletes.is_empty() && removed_files.contains(&split.file.path);
                if before.iter().any(|split| balance.is_removed(split) || has_new_deletes(split)) {
                    balance.count(&before, 1);
                    balance.count(&after, -1);
                    removed_files.extend(after.iter().map(|split| split.file.path.clone()));
                    is_used = true;
                }
            }
            skipped += usize::from(is_used);
        }
        balance.into_changes(skipped)
    }
}

impl Move {
    pub fn new(before: &[Arc<Split>], after: &[Arc<Split>]) -> Self {
        let Changes { added, removed, .. } = Changes::between(before, after);
        Self { before: removed, after: added }
    }

    /// A user can label any commit as a compaction. Where the metadata counts the rows, it must agree.
    /// Where it does not, one that wrote nothing has dropped rows for all that is known.
    fn is_plausible(&self) -> bool {
        let rows = |splits: &[Arc<Split>]| splits.iter().map(|split| live_rows(split)).sum::<Option<i128>>();
        rows(&self.before).zip(rows(&self.after)).map_or(!self.after.is_empty(), |(before, after)| before == after)
    }
}

fn live_rows(split: &Split) -> Option<i128> {
    let deleted = match split.deletes[..] {
        [] => 0,
        [Deletes::Vector { cardinality, .. } | Deletes::InlineVector { cardinality, .. }] => cardinality,
        _ => return None,
    };
    Some(i128::from(split.row_count?) - i128::from(deleted))
}

impl Balance {
    fn is_removed(&self, split: &Split) -> bool {
        self.places.get(&split.identity()).is_some_and(|place| self.counts[*place].1 < 0)
    }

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

#[cfg(test)]
mod tests;
