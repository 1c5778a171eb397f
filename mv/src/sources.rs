//! Which base files each partition of a view depends on, at a statement's pinned versions.
//!
//! Files are mapped one by one, from their partition values and column bounds, so it does not matter how, or
//! whether, the base table is partitioned. If some file cannot be mapped, the view is one unit, called [`WHOLE`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::Expr;
use hydrofoil_catalog::{ColumnBounds, Datum, Predicate, Split};
use hydrofoil_conf::{Result, TableName};
use hydrofoil_engine::evaluate;
use hydrofoil_storage::partition_key;

use crate::Resolved;
use crate::definition::Definition;

/// Unlike every partition key, it is not hexadecimal.
pub(crate) const WHOLE: &str = "*";
/// A file whose bounds allow more values than this is not mapped.
const MAX_VALUES_PER_FILE: usize = 200_000;
const MAX_FILE_AND_PARTITION_PAIRS: usize = 2_000_000;

pub(crate) type Files = BTreeMap<TableName, Vec<Arc<Split>>>;

pub(crate) struct Sources {
    /// The files that every unit depends on.
    pub common: Files,
    /// By partition key. A partition that no file maps to has no rows, and is not here.
    pub units: BTreeMap<String, Unit>,
    meaning: u128,
}

#[derive(Default)]
pub(crate) struct Unit {
    pub values: Vec<Datum>,
    pub files: Files,
}

impl Sources {
    pub async fn new(definition: &Definition, resolved: &Resolved) -> Result<Self> {
        let mut sources = Self::unretained(definition, resolved).await?;
        if let Some(retention) = definition.retention.as_ref().filter(|_| !sources.units.contains_key(WHOLE)) {
            let partitions = Vec::from_iter(sources.units.values().map(|unit| unit.values.as_slice()));
            let mut is_kept = retention.keeps(&partitions)?.into_iter();
            sources.units.retain(|_, _| is_kept.next() == Some(true));
        }
        Ok(sources)
    }

    /// With the partitions that the view's retention drops.
    pub async fn unretained(definition: &Definition, resolved: &Resolved) -> Result<Self> {
        let mut common = Files::new();
        for table in definition.scans.keys() {
            let version = resolved.version(table)?;
            let files =
                if version.info().has_versions() { version.splits(&Predicate::Always).await? } else { Vec::new() };
            common.insert(table.clone(), files);
        }
        let Some(units) = map_to_partitions(definition, resolved, &common) else {
            return Ok(Self {
                common,
                units: [(WHOLE.to_owned(), Unit::default())].into(),
                meaning: definition.meaning,
            });
        };
        let traced = |table: &TableName| {
            definition.key_sources.iter().filter(|source| source.table == table.to_reference()).count()
        };
        common.retain(|table, _| traced(table) < definition.scans[table]);
        Ok(Self { common, units, meaning: definition.meaning })
    }

    /// Views store these, so the recipe must not change.
    pub fn digests(&self) -> BTreeMap<String, String> {
        let common = digest(self.meaning, &self.common);
        self.units.iter().map(|(key, unit)| (key.clone(), format!("{:032x}", digest(common, &unit.files)))).collect()
    }
}

fn digest(seed: u128, files: &Files) -> u128 {
    let mut bytes = seed.to_be_bytes().to_vec();
    for (table, splits) in files {
        let mut identities: Vec<u128> = splits.iter().map(|split| split.identity()).collect();
        identities.sort_unstable();
        bytes.extend(format!("{table}\0{}\0", identities.len()).bytes());
        bytes.extend(identities.into_iter().flat_map(u128::to_be_bytes));
    }
    xxhash_rust::xxh3::xxh3_128(&bytes)
}

fn map_to_partitions(definition: &Definition, resolved: &Resolved, files: &Files) -> Option<BTreeMap<String, Unit>> {
    let mut units: BTreeMap<String, Unit> = BTreeMap::new();
    let mut pairs = 0;
    definition.key_sources.first()?;
    for source in &definition.key_sources {
        let table = TableName::from_reference(&source.table);
        let schema = &resolved.version(&table).ok()?.info().schema;
        let names = source.key.iter().flat_map(Expr::column_refs);
        let columns: BTreeSet<usize> = names.map(|column| schema.index_of(&column.name).ok()).collect::<Option<_>>()?;
        let schema = Arc::new(schema.project(&Vec::from_iter(columns.iter().copied())).ok()?);
        let mut known = HashMap::new();
        for split in &files[&table] {
            let bounds: Vec<ColumnBounds> = columns.iter().map(|&column| split.column_bounds(column)).collect();
            let span: Vec<_> = bounds
                .iter()
                .map(|bounds| (bounds.min.clone(), bounds.max.clone(), bounds.no_nulls, bounds.only_nulls))
                .collect();
            if !known.contains_key(&span) {
                known.insert(span.clone(), possible_keys(&source.key, &schema, &bounds)?);
            }
            pairs += known[&span].len();
            if pairs > MAX_FILE_AND_PARTITION_PAIRS {
                return None;
            }
            for values in &known[&span] {
                let unit = units
                    .entry(partition_key(values))
                    .or_insert_with(|| Unit { values: values.clone(), ..Unit::default() });
                unit.files.entry(table.clone()).or_default().push(Arc::clone(split));
            }
        }
    }
    Some(units)
}

/// Every value of `key` that a row within `bounds` can have, by computing it on all that the bounds allow.
fn possible_keys(key: &[Expr], schema: &Arc<Schema>, bounds: &[ColumnBounds]) -> Option<BTreeSet<Vec<Datum>>> {
    let mut lists = Vec::new();
    for (field, bounds) in schema.fields().iter().zip(bounds) {
        let step = match field.data_type() {
            DataType::Timestamp(..) => coarsest_step_micros(key, field.name()),
            _ => 1,
        };
        let scalars: Option<Vec<_>> =
            values_within(bounds, step)?.iter().map(|value| value.to_scalar(field.data_type())).collect();
        lists.push(ScalarValue::iter_to_array(scalars?).ok()?);
    }
    let rows = lists
        .iter()
        .try_fold(1usize, |rows, list| rows.checked_mul(list.len()))
        .filter(|rows| *rows <= MAX_VALUES_PER_FILE)?;
    let mut period = 1;
    let mut combinations = Vec::new();
    for list in lists {
        let picks = UInt32Array::from_iter_values((0..rows).map(|row| (row / period % list.len()) as u32));
        combinations.push(take(&list, &picks, None).ok()?);
        period *= list.len();
    }
    let batch = RecordBatch::try_new(Arc::clone(schema), combinations).ok()?;
    let parts = key.iter().map(|part| evaluate(part, &batch).ok()).collect::<Option<Vec<_>>>()?;
    (0..rows).map(|row| parts.iter().map(|part| Datum::from_array(part, row)).collect()).collect()
}

/// Both ends, and whole numbers `step` apart between them.
fn values_within(bounds: &ColumnBounds, step: i128) -> Option<Vec<Datum>> {
    let mut values = match (&bounds.min, &bounds.max) {
        _ if bounds.only_nulls => Vec::new(),
        (Some(min), Some(max)) if min == max => vec![min.clone()],
        (Some(Datum::Int(min)), Some(Datum::Int(max)))
            if max.checked_sub(*min)? / step < MAX_VALUES_PER_FILE as i128 =>
        {
            (0..=(max - min) / step).map(|count| min + count * step).chain([*max]).map(Datum::Int).collect()
        }
        _ => return None,
    };
    values.extend((!bounds.no_nulls).then_some(Datum::Null));
    Some(values)
}

/// A step so short that, stepping through the timestamp `column`, no value of `key` is skipped.
fn coarsest_step_micros(key: &[Expr], column: &str) -> i128 {
    const MINUTE: i128 = 60_000_000;
    fn is_column(expression: &Expr, name: &str) -> bool {
        match expression {
            Expr::Column(column) => column.name == name,
            Expr::Cast(cast) => {
                matches!(cast.field.data_type(), DataType::Timestamp(..)) && is_column(&cast.expr, name)
            }
            Expr::ScalarFunction(call) => call.name() == "to_wall_clock" && is_column(&call.args[0], name),
            _ => false,
        }
    }
    let mut step = 12 * 60 * MINUTE;
    let mut visit = |node: &Expr| {
        step = step.min(match node {
            Expr::Cast(cast) if *cast.field.data_type() == DataType::Date32 && is_column(&cast.expr, column) => step,
            Expr::ScalarFunction(call) if call.name() == "date_trunc" && is_column(&call.args[1], column) => {
                match call.args[0].as_literal().and_then(|unit| unit.try_as_str()?) {
                    Some("year" | "quarter" | "month" | "week" | "day") => step,
                    Some("hour") => 15 * MINUTE,
                    Some("minute") => MINUTE,
                    _ => 1,
                }
            }
            Expr::Column(other) if other.name == column => 1,
            _ => return Ok(TreeNodeRecursion::Continue),
        });
        Ok(TreeNodeRecursion::Jump)
    };
    key.iter().for_each(|part| drop(part.apply(&mut visit)));
    step
}
