//! A table's definition, and what it asks of the rows that are written to it.

mod fit;
mod fit_nested;
mod generated;
mod membership;
mod placement;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use chrono::{NaiveDateTime, SubsecRound};
use datafusion::arrow::array::{ArrayRef, BinaryViewArray, StringViewArray, new_null_array};
use datafusion::common::ScalarValue;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Result, TableName, did_you_mean};
use hydrofoil_mv::{Database, Object};
use hydrofoil_storage::{Column, ColumnDefault, ColumnType, NativeTable, Snapshot};

pub use self::fit::{Fitted, Fitting, Loss, Misfit};
pub(crate) use self::fit::{fit_column, fit_text};
pub(crate) use self::generated::generating_column;
pub use self::generated::{Generated, generated_columns};
pub use self::membership::WithPartitions;
pub use self::placement::Placed;
pub(crate) use self::placement::{period_end, period_length};
use crate::Tables;

/// As of one snapshot. Its columns go by their position in `definition.columns`.
#[derive(Debug, Clone)]
pub struct Table {
    pub name: TableName,
    pub definition: Arc<NativeTable>,
}

impl Tables {
    pub fn find(&self, name: &TableName) -> Result<Table> {
        Table::named(&self.storage.metadata().snapshot(), name)
    }
}

impl Table {
    pub fn named(snapshot: &Snapshot, name: &TableName) -> Result<Self> {
        require_own_catalog(name)?;
        match Object::require(snapshot, name)?.as_ref() {
            Object::Table(id) => Ok(Self { name: name.clone(), definition: NativeTable::get(snapshot, *id)? }),
            Object::View(_) => Err(Error::invalid(format!("`{name}` is a view; name a table"))),
            Object::Materialized(_) => Err(Error::invalid(format!("`{name}` is a materialized view; name a table"))),
        }
    }

    /// `None` if the name is free, or another kind of object's.
    pub fn if_named(snapshot: &Snapshot, name: &TableName) -> Result<Option<Self>> {
        let is_table = matches!(Object::find(snapshot, name)?.as_deref(), Some(Object::Table(_)));
        is_table.then(|| Self::named(snapshot, name)).transpose()
    }

    /// Under the name that it has in `snapshot`; `None` if it has been dropped.
    pub fn with_id(snapshot: &Snapshot, id: u64) -> Result<Option<Self>> {
        Ok(Self::all(snapshot)?.into_iter().find(|table| table.id() == id))
    }

    /// By name.
    pub fn all(snapshot: &Snapshot) -> Result<Vec<Self>> {
        let mut tables = Vec::new();
        for database in Database::names(snapshot)? {
            for (name, _) in Object::list(snapshot, &database)? {
                tables.extend(Self::if_named(snapshot, &TableName::new(DEFAULT_CATALOG, &database, name))?);
            }
        }
        Ok(tables)
    }

    pub fn id(&self) -> u64 {
        self.definition.id
    }

    pub fn columns(&self) -> &[Column] {
        &self.definition.columns
    }

    /// The positions of the columns that a write may give.
    pub fn writable_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.columns().len()).filter(|position| !self.columns()[*position].is_generated())
    }

    /// As [`Self::column`], but it refuses a generated one.
    pub fn writable_column(&self, name: &str) -> Result<usize> {
        match position_of(self.columns(), name)? {
            position if self.columns()[position].is_generated() => {
                Err(Error::invalid(format!("column `{name}` is generated, so it takes no value; leave it out")))
            }
            position => Ok(position),
        }
    }

    /// The same table, with its temporary partitions in place of the others.
    pub fn with_temporary_partitions(&self) -> Result<Self> {
        if self.definition.partitioning.declared().is_none() {
            return Err(Error::invalid(format!(
                "`{}` is not partitioned by RANGE or LIST, so it has no temporary partitions; use INSERT OVERWRITE",
                self.name
            )));
        }
        let mut table = self.clone();
        Arc::make_mut(&mut table.definition).switch_partitions();
        Ok(table)
    }

    /// The position of the column that has this name, in any letter case.
    pub fn column(&self, name: &str) -> Result<usize> {
        position_of(self.columns(), name).map_err(|error| error.context(format_args!("in table `{}`", self.name)))
    }

    /// Checks and converts values, text or typed, for a column. It fails only if no value of their type could fit.
    pub fn fit(&self, column: usize, source: &ArrayRef, how: Fitting) -> Result<Fitted> {
        fit_column(&self.columns()[column], source, how)
    }

    /// The values of a column that a write leaves out. `now` is the write's wall-clock time.
    pub fn omitted(&self, column: usize, rows: usize, now: NaiveDateTime) -> Result<ArrayRef> {
        default_values(&self.columns()[column], rows, now)
    }
}

pub(crate) fn require_own_catalog(name: &TableName) -> Result<()> {
    if name.database.eq_ignore_ascii_case("information_schema") {
        return Err(Error::invalid(
            "information_schema holds no native tables, and cannot be changed; name another database",
        ));
    }
    match name.catalog == DEFAULT_CATALOG {
        true => Ok(()),
        false => Err(Error::unsupported(format!(
            "catalog `{}` is read-only; for a native table, name it {DEFAULT_CATALOG}.database.{}",
            name.catalog, name.table
        ))),
    }
}

pub(crate) fn same_name(left: &str, right: &str) -> bool {
    left.eq_ignore_ascii_case(right)
        || !(left.is_ascii() && right.is_ascii()) && left.to_lowercase() == right.to_lowercase()
}

pub(crate) fn position_of(columns: &[Column], name: &str) -> Result<usize> {
    columns.iter().position(|column| same_name(&column.name, name)).ok_or_else(|| {
        let nearest = did_you_mean(name, columns.iter().map(|column| &column.name));
        Error::new(ErrorKind::UnknownColumn, format!("unknown column `{name}`{nearest}"))
    })
}

pub(crate) fn default_values(column: &Column, rows: usize, now: NaiveDateTime) -> Result<ArrayRef> {
    let text = match &column.default {
        Some(ColumnDefault::AutoIncrement | ColumnDefault::Generated { .. }) => {
            return Ok(new_null_array(&column.column_type.to_arrow(), rows));
        }
        // No bytes are the empty set.
        _ if matches!(column.column_type, ColumnType::Bitmap | ColumnType::Hll) => {
            return Ok(Arc::new(BinaryViewArray::from_iter_values(std::iter::repeat_n(b"", rows))));
        }
        None if column.is_not_null => {
            let name = &column.name;
            return Err(Error::invalid(format!("column `{name}` is NOT NULL and has no default; give it a value")));
        }
        None => return Ok(new_null_array(&column.column_type.to_arrow(), rows)),
        Some(ColumnDefault::Uuid) => {
            let uuids = (0..rows).map(|_| uuid::Uuid::new_v4().to_string());
            return Ok(Arc::new(StringViewArray::from_iter_values(uuids)));
        }
        Some(ColumnDefault::Text(text)) => text.clone(),
        Some(ColumnDefault::CurrentTimestamp(digits)) => now.trunc_subsecs((*digits).into()).to_string(),
    };
    // A stored definition may have such a time, though a new one cannot.
    let how = Fitting { zone: "+00:00".parse().ok(), loss: Loss::FloatsAndTimes };
    Ok(ScalarValue::try_from_array(&fit_text(column, &text, how)?, 0)?.to_array_of_size(rows)?)
}
