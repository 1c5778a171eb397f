//! The rules that every definition keeps, whether CREATE or ALTER made it.

use hydrofoil_conf::{Error, Result};
use hydrofoil_mv::check_name;
use hydrofoil_storage::{Aggregation, Column, ColumnDefault, ColumnType, Model, NativeTable, Partitioning};

use super::columns::{check_type, repeated};
use super::options::TableOptions;
use crate::definition::{fit_text, generated_columns};

const MAX_COLUMNS: usize = 4_000;
const MAX_BUCKETS: u32 = 1024;
const UUID_BYTES: u32 = 36;

pub(super) fn check(table: &NativeTable) -> Result<()> {
    if !(1..=MAX_COLUMNS).contains(&table.columns.len()) {
        return Err(Error::invalid(format!("a table must have 1 to {MAX_COLUMNS} columns")));
    }
    if let Some(name) = repeated(table.columns.iter().map(|column| column.name.as_str())) {
        return Err(Error::invalid(format!("there are two columns called `{name}`; rename one")));
    }
    for column in &table.columns {
        check_column(table, column).map_err(|error| error.context(format_args!("column `{}`", column.name)))?;
        if let (Some(ColumnDefault::Text(text)), false) = (&column.default, is_set(column)) {
            fit_text(column, text, Default::default()).map_err(|error| error.context("a DEFAULT does not fit"))?;
        }
    }
    check_keys(table)?;
    check_computed(table)?;
    super::partitions::check_distinct(table)?;
    if table.declared_buckets.is_some_and(|buckets| buckets > MAX_BUCKETS) {
        return Err(Error::invalid(format!("BUCKETS is too large; use 1 to {MAX_BUCKETS}")));
    }
    if let Some(name) = repeated(table.bitmap_indexes.iter().map(|index| index.name.as_str())) {
        return Err(Error::invalid(format!("there are two indexes called `{name}`; rename one")));
    }
    let indexed = table.bitmap_indexes.iter().flat_map(|index| columns(table, &[index.column]));
    if let Some(name) = repeated(indexed.map(|column| column.name.as_str())) {
        return Err(Error::invalid(format!("column `{name}` has two bitmap indexes; keep one")));
    }
    TableOptions::new(table).map(drop)
}

fn is_set(column: &Column) -> bool {
    matches!(column.column_type, ColumnType::Bitmap | ColumnType::Hll)
}

fn check_column(table: &NativeTable, column: &Column) -> Result<()> {
    use ColumnType::*;
    check_name(&column.name)?;
    check_type(&column.column_type, 0)?;
    if column.name.eq_ignore_ascii_case("__op") {
        return Err(Error::invalid("loads use that name to mark deletes; choose another"));
    }
    let column_type = &column.column_type;
    let wanted = match (&column.default, column_type) {
        (Some(ColumnDefault::CurrentTimestamp(7..)), _) => Some("CURRENT_TIMESTAMP takes 0 to 6 digits"),
        (Some(ColumnDefault::CurrentTimestamp(_)), Datetime) | (Some(ColumnDefault::Uuid), Varchar(UUID_BYTES..)) => {
            None
        }
        (Some(ColumnDefault::CurrentTimestamp(_)), _) => Some("DEFAULT CURRENT_TIMESTAMP needs the type DATETIME"),
        (Some(ColumnDefault::AutoIncrement), _) if *column_type != Bigint || !column.is_not_null => {
            Some("AUTO_INCREMENT needs the type BIGINT NOT NULL")
        }
        (Some(ColumnDefault::AutoIncrement), _) if column.aggregation.is_some() => {
            Some("AUTO_INCREMENT cannot be aggregated; make it part of the key")
        }
        (Some(ColumnDefault::Generated { .. }), _) if column.is_not_null || table.key.contains(&column.id) => {
            Some("a generated column cannot be NOT NULL, or in the key")
        }
        (Some(ColumnDefault::Generated { .. }), _) if table.model == Model::Aggregate => {
            Some("an AGGREGATE KEY table cannot have a generated column; compute it when you load")
        }
        (Some(ColumnDefault::Uuid), _) => Some("DEFAULT (uuid()) needs the type VARCHAR(36), or a longer one"),
        (Some(ColumnDefault::Text(text)), Bitmap | Hll) if !text.is_empty() => Some("its only default is \"\""),
        _ => None,
    };
    if let Some(wanted) = wanted {
        return Err(Error::invalid(wanted));
    }
    let is_merged = table.model == Model::Aggregate && !table.key.contains(&column.id);
    let Some(aggregation) = column.aggregation else {
        let advice = "give it an aggregate such as SUM or REPLACE, or make it part of the key";
        return if is_merged { Err(Error::invalid(format!("in an AGGREGATE KEY table, {advice}"))) } else { Ok(()) };
    };
    let suits = match aggregation {
        Aggregation::Sum => column_type.to_arrow().is_numeric(),
        Aggregation::Min | Aggregation::Max => column_type.can_be_key() || matches!(column_type, Float | Double),
        Aggregation::Replace | Aggregation::ReplaceIfNotNull => true,
        Aggregation::BitmapUnion => *column_type == Bitmap,
        Aggregation::HllUnion => *column_type == Hll,
    };
    let name = aggregation.name();
    match (is_merged, suits) {
        (false, _) => {
            Err(Error::invalid(format!("{name} is for the value columns of an AGGREGATE KEY table; remove it")))
        }
        (_, false) => {
            Err(Error::invalid(format!("{name} cannot merge values of {column_type}; use another aggregate")))
        }
        _ => Ok(()),
    }
}

fn check_computed(table: &NativeTable) -> Result<()> {
    if let Some(Column { name, .. }) = table.columns.iter().filter(|column| column.is_auto_increment()).nth(1) {
        return Err(Error::invalid(format!("`{name}` is a second AUTO_INCREMENT column; keep one")));
    }
    let mut from_first_generated = table.columns.iter().skip_while(|column| !column.is_generated());
    if let Some(Column { name, .. }) = from_first_generated.find(|column| !column.is_generated()) {
        return Err(Error::invalid(format!("`{name}` follows a generated column; put those last")));
    }
    // A load must know each row's partition before the write computes these.
    let is_declared = table.partitioning.declared().is_some();
    if let Some(Column { name, .. }) =
        columns(table, &table.partitioning.columns()).find(|column| is_declared && column.is_computed())
    {
        return Err(Error::unsupported(format!(
            "`{name}` is generated or AUTO_INCREMENT, so RANGE and LIST cannot use it; write PARTITION BY ({name})"
        )));
    }
    generated_columns(table).map(drop)
}

fn check_keys(table: &NativeTable) -> Result<()> {
    let model = format!("{} KEY", table.model.name());
    if !table.columns.iter().map(|column| column.id).take(table.key.len()).eq(table.key.iter().copied()) {
        return Err(Error::invalid(format!(
            "the columns of the {model} must be the table's first, in the key's order"
        )));
    }
    let (partitioned_by, hashed_by) = (table.partitioning.columns(), &table.distribution.hash_key);
    let indexed: Vec<_> = table.bitmap_indexes.iter().map(|index| index.column).collect();
    for (clause, ids) in [
        (model.as_str(), &table.key),
        ("PARTITION BY", &partitioned_by),
        ("DISTRIBUTED BY", hashed_by),
        ("ORDER BY", &table.sort_key),
        ("INDEX", &indexed),
        ("\"bloom_filter_columns\"", &table.bloom_filter_columns),
    ] {
        if let Some(Column { name, column_type, .. }) =
            columns(table, ids).find(|column| !column.column_type.can_be_key())
        {
            return Err(Error::invalid(format!(
                "{clause} cannot use `{name}`, which is {column_type}; use an integer, decimal, string, date or boolean"
            )));
        }
    }
    check_partition_types(table)?;
    if table.model == Model::Duplicate {
        return Ok(());
    }
    if table.key.is_empty() || hashed_by.is_empty() {
        return Err(Error::invalid(format!(
            "a table with a {model} needs key columns, and DISTRIBUTED BY HASH of some"
        )));
    }
    let sorted_by = if table.model == Model::Primary { &table.key } else { &table.sort_key };
    for (clause, ids) in [("PARTITION BY", &partitioned_by), ("DISTRIBUTED BY", hashed_by), ("ORDER BY", sorted_by)] {
        if let Some(Column { name, .. }) = columns(table, ids).find(|column| !table.key.contains(&column.id)) {
            return Err(Error::invalid(format!("{clause} names `{name}`, which is not in the {model}; add it there")));
        }
    }
    if sorted_by.len() < table.key.len() {
        return Err(Error::invalid(format!("ORDER BY must name every column of the {model}, in any order")));
    }
    match columns(table, &table.key).find(|column| table.model == Model::Primary && !column.is_not_null) {
        Some(Column { name, .. }) => Err(Error::invalid(format!("`{name}` is in the {model}; make it NOT NULL"))),
        None => Ok(()),
    }
}

fn check_partition_types(table: &NativeTable) -> Result<()> {
    let Partitioning::Expressions(expressions) = &table.partitioning else { return Ok(()) };
    for (expression, column) in expressions.iter().zip(columns(table, &table.partitioning.columns())) {
        let Some(period) = &expression.period else { continue };
        let units: &[&str] = match column.column_type {
            ColumnType::Date => &["year", "quarter", "month", "week", "day"],
            ColumnType::Datetime => &["year", "quarter", "month", "week", "day", "hour", "minute", "second"],
            _ => {
                return Err(Error::invalid(format!(
                    "to be partitioned by period, `{}` must be a DATE or DATETIME",
                    column.name
                )));
            }
        };
        if !units.contains(&period.unit.as_str()) {
            let (name, unit, units) = (&column.name, &period.unit, units.join(", "));
            return Err(Error::invalid(format!("`{name}` cannot be partitioned by '{unit}'; use one of {units}")));
        }
        if period.count.is_some_and(|count| count > 9_999) {
            return Err(Error::invalid("the interval of time_slice is too long; use at most 9999 units"));
        }
    }
    Ok(())
}

pub(crate) fn columns<'a>(table: &'a NativeTable, ids: &[i32]) -> impl Iterator<Item = &'a Column> + use<'a> {
    table.positions(ids).into_iter().map(|position| &table.columns[position])
}
