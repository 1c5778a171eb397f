//! Names a view's partitions: for people, from a `PARTITION` clause, and as a filter.

use std::collections::BTreeMap;

use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, lit};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::rules::any_of;
use hydrofoil_sql::{PartitionChoice, parse_value};
use hydrofoil_storage::{NativeTable, partition_key};

use crate::MaterializedView;

impl MaterializedView {
    /// The only partition of an unpartitioned view has the view's name.
    pub fn partition_name(&self, table: &NativeTable, values: &[Datum]) -> String {
        if values.is_empty() { self.name.table.clone() } else { table.partition_name(values) }
    }
}

/// Tells, from its key, whether a partition is one of those named in `REFRESH ... PARTITION`.
pub(crate) fn chosen(choice: &PartitionChoice, table: &NativeTable) -> Result<impl Fn(&str) -> bool + use<>> {
    let key = |texts: &[String], width: usize| {
        if texts.len() != width || table.partition_types.is_empty() {
            let count = table.partition_types.len();
            return Err(Error::invalid(format!(
                "the view has {count} partition expressions; give a value for each, or leave out PARTITION"
            )));
        }
        let value = |(text, column_type): (&String, &hydrofoil_storage::ColumnType)| {
            let data_type = column_type.to_arrow();
            let value = parse_value(text, &data_type)
                .as_ref()
                .and_then(Datum::from_scalar)
                .filter(|value| *value != Datum::Null);
            value.ok_or_else(|| {
                Error::invalid(format!(
                    "'{text}' is not a partition value; give a {}",
                    hydrofoil_functions::type_name(&data_type)
                ))
            })
        };
        Ok(partition_key(&texts.iter().zip(&table.partition_types).map(value).collect::<Result<Vec<_>>>()?))
    };
    let ranges = match choice {
        PartitionChoice::All => vec![String::new().."~".to_owned()],
        PartitionChoice::Range { start, end } => {
            vec![key(std::slice::from_ref(start), 1)?..key(std::slice::from_ref(end), 1)?]
        }
        PartitionChoice::List(listed) => {
            let keys = listed.iter().map(|texts| key(texts, table.partition_types.len()));
            keys.map(|key| key.map(|key| key.clone()..key + "~")).collect::<Result<_>>()?
        }
    };
    Ok(move |key: &str| ranges.iter().any(|range| range.start.as_str() <= key && key < range.end.as_str()))
}

pub(crate) fn in_partitions<'a>(
    key: &[Expr],
    table: &NativeTable,
    partitions: impl Iterator<Item = &'a Vec<Datum>>,
) -> Result<Expr> {
    let literal = |part: usize, value: &Datum| {
        let scalar = value.to_scalar(&table.partition_types[part].to_arrow());
        scalar.map(lit).ok_or_else(|| Error::internal("a partition value has another type than its key"))
    };
    // Partitions that differ only in their last value share an IN list, which keeps the expression shallow.
    let mut lists: BTreeMap<&[Datum], Vec<&Datum>> = BTreeMap::new();
    for (last, leading) in partitions.filter_map(|values| values.split_last()) {
        lists.entry(leading).or_default().push(last);
    }
    let among = |part: usize, values: Vec<&Datum>| {
        let listed = values
            .iter()
            .filter(|value| ***value != Datum::Null)
            .map(|value| literal(part, value))
            .collect::<Result<Vec<_>>>()?;
        let tests = [
            (!listed.is_empty()).then(|| key[part].clone().in_list(listed, false)),
            values.contains(&&Datum::Null).then(|| key[part].clone().is_null()),
        ];
        Ok(any_of(tests.into_iter().flatten().collect()))
    };
    let mut cases = Vec::new();
    for (leading, last) in lists {
        let parts = leading.iter().map(|value| vec![value]).chain([last]).enumerate();
        cases.extend(conjunction(parts.map(|(part, values)| among(part, values)).collect::<Result<Vec<_>>>()?));
    }
    Ok(any_of(cases))
}
