//! What each clause of ALTER TABLE makes of a definition, and whether the stored rows must follow.

use std::collections::HashSet;

use chrono::NaiveDateTime;
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result, TableName, TimeZone};
use hydrofoil_functions::types::is_lossless;
use hydrofoil_sql::{ColumnDefinition, ColumnPlace, DroppedPartitions, TableChange};
use hydrofoil_storage::{Aggregation, Column, ColumnDefault, ColumnType, Model, NativeTable, Partitioning, Snapshot};

use super::check::{check, columns};
use super::columns::{column, ids};
use super::create::{add_index, distribute, set_properties};
use super::expiry::{self, Clock};
use super::partitions;
use crate::Table;
use crate::definition::{default_values, fit_column, generating_column, position_of, same_name};

const ADDED_AUTO_INCREMENT: &str = "only CREATE TABLE can declare AUTO_INCREMENT; create another table, and SWAP";

pub(super) struct Altered {
    pub next: NativeTable,
    /// The values of the partitions whose rows go.
    pub dropped: Vec<Vec<Datum>>,
    pub needs_rewrite: bool,
}

pub(super) fn altered(table: &Table, changes: &[TableChange], snapshot: &Snapshot, clock: Clock) -> Result<Altered> {
    let (old, now) = (&*table.definition, clock.zone.wall_clock(clock.now));
    let (mut next, mut dropped) = (old.clone(), Vec::new());
    for change in changes {
        dropped.extend(change_of(&table.name, &mut next, change, snapshot, clock)?);
    }
    check(&next)?;
    next.tiers = old.tiers.following(&next.properties, snapshot)?;
    super::colocation::check_group(snapshot, &table.name.database, &next)?;
    let mut needs_rewrite = (old.model != Model::Duplicate && old.key != next.key)
        || (&old.sort_key, &old.distribution) != (&next.sort_key, &next.distribution)
        || next.bitmap_indexes.iter().any(|index| !old.bitmap_indexes.iter().any(|known| known.column == index.column))
        || next.bloom_filter_columns.iter().any(|column| !old.bloom_filter_columns.contains(column));
    for column in &mut next.columns {
        needs_rewrite |= match old.columns.iter().find(|known| known.id == column.id) {
            _ if column.is_generated() => !old.columns.iter().any(|known| {
                (known.id, &known.column_type, &known.default) == (column.id, &column.column_type, &column.default)
            }),
            Some(known) => {
                !holds_all_of(&column.column_type, &known.column_type) || column.is_not_null && !known.is_not_null
            }
            None => !give_initial_value(column, now)?,
        };
    }
    let reading = |table: &NativeTable| {
        Vec::from_iter(table.columns.iter().map(|c| (c.id, c.name.clone(), c.column_type.clone())))
    };
    next.schema_version += u64::from(reading(old) != reading(&next));
    if !needs_rewrite {
        let expired = expiry::advance(&mut next, snapshot, clock)?;
        forget(&mut next, &expired);
        dropped.extend(expired);
    } else if !(old.set_aside.is_empty() && next.set_aside.is_empty()) {
        return Err(Error::unsupported(
            "its rows cannot be rewritten while it has temporary partitions; drop those, or REPLACE PARTITION with them",
        ));
    } else if changes.iter().any(|change| matches!(change, TableChange::DropPartitions { .. })) {
        return Err(Error::unsupported(
            "dropping partitions while rows are rewritten is not supported; use two statements",
        ));
    } else {
        // Only to check the properties. What is due waits for the next round.
        expiry::advance(&mut next.clone(), snapshot, clock)?;
    }
    Ok(Altered { next, dropped, needs_rewrite })
}

/// Returns the values of the partitions that it drops.
fn change_of(
    name: &TableName,
    next: &mut NativeTable,
    change: &TableChange,
    snapshot: &Snapshot,
    clock: Clock,
) -> Result<Vec<Vec<Datum>>> {
    let so_far = || Table { name: name.clone(), definition: next.clone().into() };
    let gone = match change {
        TableChange::DropPartitions { which, if_exists } => chosen(&so_far(), which, *if_exists, snapshot, clock)?,
        TableChange::Temporary(change) => {
            *next = NativeTable::clone(&so_far().with_temporary_partitions()?.definition);
            let gone = change_of(name, next, change, snapshot, clock)?;
            next.switch_partitions();
            gone
        }
        TableChange::ReplacePartitions(written) => super::replacement::replace(next, written)?,
        other => apply(next, other, clock.zone).map(|()| Vec::new())?,
    };
    forget(next, &gone);
    Ok(gone)
}

pub(super) fn forget(table: &mut NativeTable, dropped: &[Vec<Datum>]) {
    if let Partitioning::Range { partitions, .. } | Partitioning::List { partitions, .. } = &mut table.partitioning {
        let dropped: HashSet<_> = dropped.iter().collect();
        partitions.retain(|partition| !dropped.contains(&partition.values()));
    }
}

fn chosen(
    table: &Table,
    which: &DroppedPartitions,
    if_exists: bool,
    snapshot: &Snapshot,
    clock: Clock,
) -> Result<Vec<Vec<Datum>>> {
    let definition = &table.definition;
    if definition.partitioning == Partitioning::None {
        return Err(Error::invalid("it has no PARTITION BY; empty it with TRUNCATE TABLE"));
    }
    let mut names = match which {
        DroppedPartitions::Where(condition) => return expiry::deciding(definition, snapshot, condition, true, clock),
        DroppedPartitions::Named(names) => names.clone(),
        DroppedPartitions::Series(series) => {
            let declared = definition.partitioning.declared().unwrap_or_default();
            let known = |holds| declared.iter().find(|known| known.holds == holds).map(|known| known.name.clone());
            partitions::series(definition, series)?
                .into_iter()
                .map(|(name, holds)| known(holds).unwrap_or(name))
                .collect()
        }
    };
    if if_exists {
        let known = table.partitions(snapshot)?;
        names.retain(|name| known.iter().any(|(known, _)| table.is_partition_called(known, name)));
    }
    table.partitions_named(snapshot, &names)
}

fn apply(table: &mut NativeTable, change: &TableChange, zone: &TimeZone) -> Result<()> {
    let some = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    match change {
        TableChange::Comment(comment) => table.comment = some(comment),
        TableChange::Properties(properties) => set_properties(table, properties)?,
        TableChange::AddColumn(written, place) => add_column(table, written, place.as_ref(), zone)?,
        TableChange::ModifyColumn(written, place) => modify_column(table, written, place.as_ref(), zone)?,
        TableChange::CommentColumn { name, comment } => {
            let position = position_of(&table.columns, name)?;
            table.columns[position].comment = some(comment);
        }
        TableChange::RenameColumn { from, to } => {
            let position = position_of(&table.columns, from)?;
            require_unread(table, position)?;
            table.columns[position].name.clone_from(to);
        }
        TableChange::DropColumn(name) => drop_column(table, name)?,
        TableChange::OrderBy(names) => {
            let order = ids("ORDER BY", names, &table.columns)?;
            if order.len() == table.columns.len() && table.model != Model::Primary {
                table.columns = columns(table, &order).cloned().collect();
                set_key(table, table.key.clone());
            } else {
                table.sort_key = order;
            }
        }
        TableChange::Distribute(written) => distribute(table, written)?,
        TableChange::AddIndex(written) => add_index(table, written)?,
        TableChange::DropIndex(name) => {
            let position = table.bitmap_indexes.iter().position(|index| same_name(&index.name, name));
            let unknown = || Error::invalid(format!("it has no index `{name}`; SHOW INDEX lists them"));
            table.bitmap_indexes.remove(position.ok_or_else(unknown)?);
        }
        TableChange::AddPartitions(written) => partitions::add(table, written)?,
        TableChange::RenamePartition { from, to } => partitions::rename(table, from, to)?,
        _ => return Err(Error::invalid("RENAME, SWAP WITH and COMPACT must each be a statement's only change")),
    }
    Ok(())
}

fn require_unread(table: &NativeTable, position: usize) -> Result<()> {
    let name = &table.columns[position].name;
    match generating_column(table, name)? {
        Some(reader) => {
            Err(Error::invalid(format!("generated column `{}` reads `{name}`; drop it first", reader.name)))
        }
        None => Ok(()),
    }
}

fn add_column(
    table: &mut NativeTable,
    written: &ColumnDefinition,
    place: Option<&ColumnPlace>,
    zone: &TimeZone,
) -> Result<()> {
    let (added, mut key) = (column(table.next_column_id, written, zone)?, table.key.clone());
    if added.is_auto_increment() {
        return Err(Error::unsupported(format!("column `{}`: {ADDED_AUTO_INCREMENT}", added.name)));
    }
    let last = table.columns.iter().filter(|column| added.is_generated() || !column.is_generated()).count();
    let position = position(table, place)?.unwrap_or(if written.is_key { key.len() } else { last });
    // A duplicate key promises nothing, so a column that is put inside it joins it.
    if written.is_key || table.model == Model::Duplicate && position < key.len() && added.column_type.can_be_key() {
        if table.model == Model::Primary {
            return Err(Error::unsupported(
                "a PRIMARY KEY cannot gain a column; create a table with that key, and SWAP",
            ));
        }
        key.push(added.id);
    }
    table.next_column_id += 1;
    table.columns.insert(position, added);
    set_key(table, key);
    Ok(())
}

fn modify_column(
    table: &mut NativeTable,
    written: &ColumnDefinition,
    place: Option<&ColumnPlace>,
    zone: &TimeZone,
) -> Result<()> {
    let at = position_of(&table.columns, &written.name)?;
    let given = column(table.columns[at].id, written, zone)?;
    if !holds_all_of(&given.column_type, &table.columns[at].column_type) {
        require_unread(table, at)?;
    }
    let (old, name) = (table.columns.remove(at), &written.name);
    let (is_key, is_retyped) =
        (table.key.contains(&old.id), given.column_type.to_arrow() != old.column_type.to_arrow());
    let refusal = if given.aggregation.is_some_and(|aggregation| Some(aggregation) != old.aggregation) {
        Some("the aggregate of a column cannot change; add another column")
    } else if given.is_auto_increment() && !old.is_auto_increment() {
        Some(ADDED_AUTO_INCREMENT)
    } else if written.default.is_some() && given.is_generated() != old.is_generated() {
        Some("a column cannot become generated, or cease to be; add another column")
    } else if given.is_generated() && given.default != old.default && table.partitioning.columns().contains(&old.id) {
        Some("the expression of a partition column cannot change; create another table, and SWAP")
    } else if written.is_key && !is_key {
        Some("a column cannot join the key; add another with KEY")
    } else if is_retyped && table.partitioning.columns().contains(&old.id) {
        Some("the type of a partition column cannot change; create another table, and SWAP")
    } else if is_retyped
        && is_key
        && needs_load_order(table)
        && !keeps_values_apart(&old.column_type, &given.column_type)
    {
        Some("that type could make two keys equal, and it is not known which row came last; use a wider type")
    } else {
        None
    };
    if let Some(refusal) = refusal {
        return Err(Error::unsupported(format!("column `{name}`: {refusal}")));
    }
    let mut column = Column {
        is_not_null: given.is_not_null
            || (is_key && table.model == Model::Primary || old.is_auto_increment() && written.default.is_none())
                && written.is_nullable.is_none(),
        default: if written.default.is_some() { given.default } else { old.default },
        comment: if written.comment.is_some() { given.comment } else { old.comment },
        column_type: given.column_type,
        ..old
    };
    if is_retyped {
        let initial =
            column.initial_value.take().and_then(|value| value.to_scalar(&old.column_type.to_arrow())?.to_array().ok());
        let initial = initial
            .and_then(|value| fit_column(&column, &value, Default::default()).and_then(|fitted| fitted.all()).ok());
        column.initial_value = initial.and_then(|value| Datum::from_array(&value, 0));
    }
    let position = position(table, place)?.unwrap_or(at);
    // A duplicate key promises nothing, so it may end before a column that can no longer be in it.
    let leaves_key = table.model == Model::Duplicate && !written.is_key && !column.column_type.can_be_key();
    let key = table.key.iter().copied().take_while(|id| !leaves_key || *id != column.id).collect();
    table.columns.insert(position, column);
    set_key(table, key);
    Ok(())
}

fn drop_column(table: &mut NativeTable, name: &str) -> Result<()> {
    let position = position_of(&table.columns, name)?;
    require_unread(table, position)?;
    let id = table.columns[position].id;
    let refusal = if table.partitioning.columns().contains(&id) {
        Some("the table is partitioned by it; create another table, and SWAP")
    } else if table.key.contains(&id) && needs_load_order(table) {
        Some("without it keys could be equal, and it is not known which row came last; create another table, and SWAP")
    } else if table.distribution.hash_key.contains(&id) {
        Some("the table is distributed by it; change DISTRIBUTED BY first")
    } else {
        None
    };
    if let Some(refusal) = refusal {
        return Err(Error::invalid(format!("column `{name}` cannot be dropped: {refusal}")));
    }
    table.columns.remove(position);
    table.bitmap_indexes.retain(|index| index.column != id);
    table.bloom_filter_columns.retain(|column| *column != id);
    set_key(table, table.key.clone());
    Ok(())
}

/// Puts the key in the order of the columns, and makes the sort key follow.
fn set_key(table: &mut NativeTable, members: Vec<i32>) {
    let ids: Vec<i32> = table.columns.iter().map(|column| column.id).collect();
    let key: Vec<i32> = ids.iter().copied().filter(|id| members.contains(id)).collect();
    table.sort_key = if table.sort_key == table.key { key.clone() } else { table.sort_key.clone() };
    table.sort_key.retain(|id| ids.contains(id));
    if table.sort_key.is_empty() || matches!(table.model, Model::Aggregate | Model::Unique) {
        let missing: Vec<_> = key.iter().filter(|id| !table.sort_key.contains(id)).collect();
        table.sort_key.extend(missing);
    }
    table.key = key;
}

fn position(table: &NativeTable, place: Option<&ColumnPlace>) -> Result<Option<usize>> {
    Ok(match place {
        None => None,
        Some(ColumnPlace::First) => Some(0),
        Some(ColumnPlace::After(name)) => Some(position_of(&table.columns, name)? + 1),
    })
}

/// Whether merging two stored rows would depend on which was written last.
fn needs_load_order(table: &NativeTable) -> bool {
    let replaces =
        |column: &Column| matches!(column.aggregation, Some(Aggregation::Replace | Aggregation::ReplaceIfNotNull));
    matches!(table.model, Model::Unique | Model::Primary) || table.columns.iter().any(replaces)
}

/// Whether rows whose keys differ in `old` still have different keys in `new`.
pub(crate) fn keeps_keys_apart(old: &NativeTable, new: &NativeTable) -> bool {
    let keeps = |from: &Column, to: &Column| {
        from.id == to.id
            && (from.column_type == to.column_type || keeps_values_apart(&from.column_type, &to.column_type))
    };
    columns(old, &old.key).all(|from| columns(new, &new.key).any(|to| keeps(from, to)))
}

/// Numbers and dates are converted exactly or not at all, but two texts can spell one value.
fn keeps_values_apart(from: &ColumnType, to: &ColumnType) -> bool {
    let (from, to) = (from.to_arrow(), to.to_arrow());
    is_lossless(&from, &to) || from.is_numeric() && to.is_numeric() || to == ColumnType::String.to_arrow()
}

/// Whether the stored values of `old` are values of `new` as they are.
fn holds_all_of(new: &ColumnType, old: &ColumnType) -> bool {
    use ColumnType::*;
    match (new, old) {
        (Char(new) | Varchar(new), Char(old) | Varchar(old)) | (Varbinary(new), Varbinary(old)) => new >= old,
        _ => new == old || matches!((new, old), (Binary, Varbinary(_))),
    }
}

/// Gives an added column its value in the rows that are there. False if no one value can stand for them all.
fn give_initial_value(column: &mut Column, now: NaiveDateTime) -> Result<bool> {
    let value = Datum::from_array(&default_values(column, 1, now)?, 0);
    let is_constant = value.is_some() && column.default != Some(ColumnDefault::Uuid);
    column.initial_value = value.filter(|value| is_constant && *value != Datum::Null);
    Ok(is_constant)
}
