//! A native table as a list of rows in memory, changed one row at a time by the rules in `docs/writes.md`.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, StringViewArray};
use futures::{StreamExt, stream};
use hydrofoil_conf::{DEFAULT_CATALOG, Result, TableName};
use hydrofoil_storage::Model;
use hydrofoil_tables::{Overwrite, Table, Tables, Write, WriteOptions};

use crate::harness::Harness;

/// Columns `b` and `d` hold their numbers as [`text`].
pub type Row = [Option<i64>; 6];

pub const COLUMNS: &str = "a, b, c, d, e, f";
const DEFAULTS: Row = [None, None, Some(7), None, None, None];

#[derive(Clone)]
pub struct TableModel {
    pub name: &'static str,
    pub model: Model,
    /// 1 or 2.
    pub key_width: usize,
    /// Each list has one row, unless the table keeps duplicates.
    rows: BTreeMap<Vec<Option<i64>>, Vec<Row>>,
}

/// One call of `Write::add`.
#[derive(Clone, Default)]
pub struct Load {
    /// With whether each is a delete.
    pub rows: Vec<(Row, bool)>,
    pub options: WriteOptions,
}

/// Empty, short enough to lie in a view, or long.
pub fn text(number: i64) -> String {
    if number == 0 { String::new() } else { format!("{number:0width$}", width = if number % 2 == 0 { 3 } else { 30 }) }
}

impl TableModel {
    pub async fn create(
        harness: &mut Harness,
        name: &'static str,
        model: Model,
        key_width: usize,
        clauses: &str,
    ) -> Self {
        let merged =
            |column, aggregation| if model == Model::Aggregate && column >= key_width { aggregation } else { "" };
        let [b, c, d, e, f] = [(1, "REPLACE"), (2, "SUM"), (3, "REPLACE_IF_NOT_NULL"), (4, "MAX"), (5, "MIN")]
            .map(|(at, kind)| merged(at, kind));
        let columns =
            format!("a BIGINT, b STRING {b}, c BIGINT {c} DEFAULT '7', d STRING {d}, e BIGINT {e}, f BIGINT {f}");
        let key = ["a", "b"][..key_width].join(", ");
        harness
            .rows(&format!(
                "CREATE TABLE {DEFAULT_CATALOG}.db.{name} ({columns}) {} KEY ({key}) {clauses}",
                model.name()
            ))
            .await;
        Self { name, model, key_width, rows: BTreeMap::new() }
    }

    pub fn find(&self, tables: &Tables) -> Table {
        tables.find(&TableName::new(DEFAULT_CATALOG, "db", self.name)).unwrap()
    }

    pub fn apply(&mut self, load: &Load) {
        if load.options.overwrite == Overwrite::All {
            self.rows.clear();
        }
        let is_given = |column: &usize| load.options.columns.as_ref().is_none_or(|given| given.contains(column));
        for &(row, is_delete) in &load.rows {
            let stored = self.rows.entry(row[..self.key_width].to_vec()).or_default();
            match stored.first_mut() {
                _ if is_delete => stored.clear(),
                Some(old) if self.model != Model::Duplicate => {
                    if load.options.merge_condition.is_some_and(|column| row[column] < old[column]) {
                        continue;
                    }
                    for column in (0..row.len()).filter(is_given) {
                        let both = old[column].into_iter().chain(row[column]);
                        old[column] = match (self.model, column) {
                            (Model::Aggregate, 2) => both.reduce(|old, new| old + new),
                            (Model::Aggregate, 3) => both.last(),
                            (Model::Aggregate, 4) => both.max(),
                            (Model::Aggregate, 5) => both.min(),
                            _ => row[column],
                        };
                    }
                }
                _ => stored
                    .push(std::array::from_fn(|column| if is_given(&column) { row[column] } else { DEFAULTS[column] })),
            }
        }
    }

    /// `change` gives false for a row that goes. It leaves the key alone.
    pub fn edit(&mut self, mut change: impl FnMut(&mut Row) -> bool) {
        self.rows.values_mut().for_each(|rows| rows.retain_mut(&mut change));
    }

    /// As [`Self::stored`] gives them.
    pub fn expected(&self) -> Vec<Vec<String>> {
        let value = |(column, value): (usize, &Option<i64>)| match value {
            None => "NULL".to_owned(),
            Some(number) if is_text(column) => text(*number),
            Some(number) => number.to_string(),
        };
        let mut rows =
            Vec::from_iter(self.rows.values().flatten().map(|row| row.iter().enumerate().map(value).collect()));
        rows.sort();
        rows
    }

    pub async fn stored(&self, harness: &mut Harness) -> Vec<Vec<String>> {
        harness.answer(&format!("SELECT {COLUMNS} FROM {DEFAULT_CATALOG}.db.{}", self.name)).await.1
    }

    pub async fn check(&self, harness: &mut Harness, context: &str) {
        let (stored, expected) = (self.stored(harness).await, self.expected());
        let difference = stored.iter().zip(&expected).find(|(stored, expected)| stored != expected);
        assert_eq!((stored.len(), difference), (expected.len(), None), "{context}");
    }
}

impl Load {
    /// Columns that the table has gained since it was created get their defaults.
    pub async fn add_to(&self, write: &mut Write, table: &Table) -> Result<()> {
        const BATCH_ROWS: usize = 500;
        let given = self.options.columns.clone().unwrap_or_else(|| (0..table.columns().len()).collect());
        let batch = |rows: &[(Row, bool)]| {
            let column = |&column: &usize| {
                let values = rows.iter().map(|(row, _)| row[column]);
                let values: ArrayRef = match column {
                    6.. => return table.omitted(column, rows.len(), Default::default()).unwrap(),
                    _ if is_text(column) => Arc::new(StringViewArray::from_iter(values.map(|value| value.map(text)))),
                    _ => Arc::new(Int64Array::from_iter(values)),
                };
                table.fit(column, &values, Default::default()).unwrap().values
            };
            let deletes: ArrayRef = Arc::new(BooleanArray::from_iter(rows.iter().map(|(_, is_delete)| *is_delete)));
            Ok(RecordBatch::try_from_iter(given.iter().map(column).chain([deletes]).map(|column| ("", column)))?)
        };
        let batches = Vec::from_iter(self.rows.chunks(BATCH_ROWS).map(batch));
        let count = write.add(table, stream::iter(batches).boxed(), self.options.clone()).await?;
        assert_eq!(count, self.rows.len() as u64);
        Ok(())
    }

    pub async fn commit(&self, tables: &Arc<Tables>, table: &Table, label: Option<&str>) -> Result<()> {
        let mut write = tables.begin("db", label).await?;
        self.add_to(&mut write, table).await?;
        write.commit(|_| Ok(())).await
    }

    /// Rows with these keys, whose other numbers are `value`.
    pub fn of(keys: impl IntoIterator<Item = i64>, value: i64) -> Self {
        let row = |key| (std::array::from_fn(|column| Some(if column < 2 { key } else { value })), false);
        Self { rows: keys.into_iter().map(row).collect(), ..Self::default() }
    }

    pub fn deleting(mut self, keys: impl IntoIterator<Item = i64>) -> Self {
        self.rows.extend(Self::of(keys, 0).rows.into_iter().map(|(row, _)| (row, true)));
        self
    }
}

fn is_text(column: usize) -> bool {
    column == 1 || column == 3
}
