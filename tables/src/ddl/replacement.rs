//! REPLACE PARTITION. A temporary partition keeps its id as it takes its place, so no row moves.

use std::collections::BTreeSet;

use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result};
use hydrofoil_sql::PartitionReplacement;
use hydrofoil_storage::{DeclaredPartition, Holds, NativeTable, Partitioning};

use super::partitions::insert;
use crate::definition::same_name;

/// Ranges with no gap between them as one, and all listed values.
type Held<'a> = (Vec<(&'a [Datum], Option<&'a [Datum]>)>, BTreeSet<&'a Vec<Datum>>);

/// Returns the values of the partitions that go.
pub(super) fn replace(table: &mut NativeTable, written: &PartitionReplacement) -> Result<Vec<Vec<Datum>>> {
    let (Partitioning::Range { partitions, .. } | Partitioning::List { partitions, .. }) = &mut table.partitioning
    else {
        return Err(Error::invalid("only partitions by RANGE or LIST can be replaced; use INSERT OVERWRITE"));
    };
    let old = take(partitions, &written.replaced, "partition")?;
    let mut new = take(&mut table.set_aside, &written.temporary, "temporary partition")?;
    if written.is_strict && held(&old) != held(&new) {
        return Err(Error::invalid(
            "the temporary partitions are for other values than those they replace; \
             correct them, or set \"strict_range\" to false",
        ));
    }
    if !written.keeps_temporary_names && old.len() == new.len() {
        new.iter_mut().zip(&old).for_each(|(new, old)| new.name.clone_from(&old.name));
    }
    new.into_iter().try_for_each(|partition| insert(partitions, partition))?;
    Ok(old.iter().map(DeclaredPartition::values).collect())
}

fn take(partitions: &mut Vec<DeclaredPartition>, names: &[String], kind: &str) -> Result<Vec<DeclaredPartition>> {
    let take = |name: &String| {
        let position = partitions.iter().position(|partition| same_name(&partition.name, name));
        let unknown = || Error::invalid(format!("it has no {kind} `{name}`; SHOW {}S lists them", kind.to_uppercase()));
        Ok(partitions.remove(position.ok_or_else(unknown)?))
    };
    names.iter().map(take).collect()
}

fn held(partitions: &[DeclaredPartition]) -> Held<'_> {
    let (mut ranges, mut listed) = Held::default();
    for partition in partitions {
        match &partition.holds {
            Holds::Range { lower, upper } => ranges.push((lower.as_slice(), upper.as_deref())),
            Holds::List(tuples) => listed.extend(tuples),
        }
    }
    ranges.sort();
    ranges.dedup_by(|next, earlier| {
        let is_joined = earlier.1 == Some(next.0);
        earlier.1 = if is_joined { next.1 } else { earlier.1 };
        is_joined
    });
    (ranges, listed)
}
