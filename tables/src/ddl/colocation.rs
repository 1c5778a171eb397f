//! The tables of a database that have the same `"colocate_with"` must put equal keys in buckets of the same number.

use std::sync::Arc;

use hydrofoil_conf::{Error, Result};
use hydrofoil_mv::Object;
use hydrofoil_storage::{ColumnType, NativeTable, Snapshot};

use super::check::columns;

/// A new table without BUCKETS takes its group's count.
pub(super) fn join_group(snapshot: &Snapshot, database: &str, table: &mut NativeTable) -> Result<()> {
    if let (None, Some((_, member))) = (table.declared_buckets, other_member(snapshot, database, table)?) {
        (table.distribution.buckets, table.declared_buckets) =
            (member.distribution.buckets, Some(member.distribution.buckets));
    }
    check_group(snapshot, database, table)
}

pub(super) fn check_group(snapshot: &Snapshot, database: &str, table: &NativeTable) -> Result<()> {
    let Some(group) = table.properties.get("colocate_with").filter(|group| !group.is_empty()) else { return Ok(()) };
    if table.distribution.hash_key.is_empty() {
        return Err(Error::invalid("\"colocate_with\" needs DISTRIBUTED BY HASH; add that, or remove the property"));
    }
    let Some((name, member)) = other_member(snapshot, database, table)? else { return Ok(()) };
    let layout =
        |table: &NativeTable| (Vec::from_iter(key_types(table).map(ColumnType::to_arrow)), table.distribution.buckets);
    if layout(table) == layout(&member) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "`{name}` in colocation group \"{group}\" has {} buckets by a key of ({}); give it the same, or another group",
        member.distribution.buckets,
        Vec::from_iter(key_types(&member).map(ToString::to_string)).join(", ")
    )))
}

fn other_member(
    snapshot: &Snapshot,
    database: &str,
    table: &NativeTable,
) -> Result<Option<(String, Arc<NativeTable>)>> {
    let Some(own) = table.colocation() else { return Ok(None) };
    for (name, object) in Object::list(snapshot, database)? {
        if let Object::Table(id) = *object
            && let other = NativeTable::get(snapshot, id)?
            && id != table.id
            && other.colocation().is_some_and(|other| other.group == own.group)
        {
            return Ok(Some((name, other)));
        }
    }
    Ok(None)
}

fn key_types(table: &NativeTable) -> impl Iterator<Item = &ColumnType> {
    columns(table, &table.distribution.hash_key).map(|column| &column.column_type)
}
