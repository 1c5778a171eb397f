//! Which partitions a view keeps.
//!
//! The condition in force is committed with the rows, and is a filter in the view's definition. So a query is never
//! answered from a view that has dropped rows which it needs.

use std::collections::BTreeSet;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, ident, lit};
use hydrofoil_catalog::Datum;
use hydrofoil_conf::{Error, PropertyReader, Result};
use hydrofoil_engine::evaluate;
use hydrofoil_sql::{Context, bind_expression};
use serde::{Deserialize, Serialize};

use crate::definition::{Definition, in_context_of};
use crate::sources::{Sources, WHOLE};
use crate::{MaterializedView, Resolved, ViewOptions};

/// As the view's properties ask.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Policy {
    /// A count and a unit.
    period: Option<(u32, String)>,
    count: Option<usize>,
    condition: Option<String>,
}

/// A policy, as a refresh applied it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    policy: Policy,
    at: DateTime<Utc>,
    /// The least first value among the newest partitions, if there were more than the policy's count.
    least: Option<Datum>,
}

#[derive(PartialEq)]
pub(crate) struct BoundRetention {
    /// Over the stored columns.
    pub filter: Expr,
    /// Over a partition's values, which are named by position.
    on_values: Expr,
    types: Vec<DataType>,
}

impl Policy {
    /// `None` if every partition is kept.
    pub fn read(reader: &mut PropertyReader) -> Result<Option<Self>> {
        let period = |text: &str| {
            let Some((count, unit)) = text.split_once(' ') else { return text.is_empty().then_some(None) };
            let unit = unit.trim().to_uppercase().trim_end_matches('S').to_owned();
            let is_unit = ["YEAR", "MONTH", "WEEK", "DAY", "HOUR", "MINUTE"].contains(&unit.as_str());
            Some(Some((count.parse().ok().filter(|count| is_unit && *count > 0)?, unit)))
        };
        let count = |text: &str| if text == "-1" { Some(None) } else { text.parse().ok().filter(|n| *n > 0).map(Some) };
        let policy = Self {
            period: reader.parsed("partition_ttl", "a period such as 2 MONTH or 30 DAY", period)?.flatten(),
            count: reader.parsed("partition_ttl_number", "1 or more, or -1 for all", count)?.flatten(),
            condition: reader.text("partition_retention_condition").filter(|text| !text.is_empty()).map(str::to_owned),
        };
        Ok((policy != Self::default()).then_some(policy))
    }

    /// Refuses a policy that does not suit the view's partitions.
    pub fn check(&self, view: &MaterializedView, definition: &Definition) -> Result<()> {
        let retention = Retention { policy: self.clone(), at: Utc::now(), least: None };
        retention.bind(view, &definition.plan, &definition.partition_by).map(drop)
    }
}

impl Retention {
    /// What a refresh should apply now. It stays as it is until a partition's fate changes, since a delta holds only
    /// under the condition that the stored rows were computed with.
    pub(crate) async fn next(
        view: &MaterializedView,
        definition: &Definition,
        resolved: &Resolved,
    ) -> Result<Option<Self>> {
        let Some(policy) = ViewOptions::new(&view.properties)?.retention else { return Ok(None) };
        let units = Sources::unretained(definition, resolved).await?.units;
        let partitions = Vec::from_iter(units.values().map(|unit| unit.values.as_slice()));
        if policy.count.is_some() && units.contains_key(WHOLE) {
            return Err(Error::unsupported(
                "\"partition_ttl_number\" needs base files that can be assigned to partitions; use \"partition_ttl\"",
            ));
        }
        let firsts: BTreeSet<&Datum> = partitions.iter().filter_map(|values| values.first()).collect();
        let least =
            policy.count.filter(|count| *count < firsts.len()).and_then(|count| firsts.iter().nth_back(count - 1));
        let next = Self { policy, at: Utc::now(), least: least.map(|least| Datum::clone(least)) };

        let bound = next.bind(view, &definition.plan, &definition.partition_by)?;
        let keeps_the_same = match (&definition.retention, &bound) {
            (Some(old), Some(new)) if !units.contains_key(WHOLE) => {
                old.keeps(&partitions)? == new.keeps(&partitions)?
            }
            (old, new) => old == new,
        };
        Ok(Some(view.retention.clone().filter(|old| old.policy == next.policy && keeps_the_same).unwrap_or(next)))
    }

    /// `keys` are the view's partition expressions, over `plan`. `None` if it keeps everything so far.
    pub(crate) fn bind(
        &self,
        view: &MaterializedView,
        plan: &LogicalPlan,
        keys: &[Expr],
    ) -> Result<Option<BoundRetention>> {
        let types = keys.iter().map(|key| key.get_type(plan.schema())).collect::<Result<Vec<_>, _>>()?;
        let Some(first_type) = types.first() else {
            return Err(Error::invalid("only a partitioned view has a partition TTL or retention; add PARTITION BY"));
        };
        if self.policy.period.is_some() && !matches!(first_type, DataType::Date32 | DataType::Timestamp(..)) {
            return Err(Error::invalid(
                "\"partition_ttl\" needs a date or time as the first partition expression; use \"partition_ttl_number\"",
            ));
        }
        let period =
            self.policy.period.as_ref().map(|(count, unit)| within_period(&view.partition_by[0], *count, unit));
        let bind = |text: &String| {
            let schema = plan.schema().as_arrow();
            in_context_of(&view.query, |context| bind_expression(text, schema, &Context { now: self.at, ..*context }))
        };
        let mut tests = period.iter().chain(&self.policy.condition).map(bind).collect::<Result<Vec<_>>>()?;
        let least = self.least.as_ref().and_then(|least| least.to_scalar(first_type));
        tests.extend(least.map(|least| keys[0].clone().gt_eq(lit(least))));
        let Some(filter) = conjunction(tests) else { return Ok(None) };

        let by_position = |node: Expr| match keys.iter().position(|key| *key == node) {
            Some(position) => Ok(Transformed::yes(ident(value_name(position)))),
            None => Ok(Transformed::no(node)),
        };
        let on_values = filter.clone().transform_down(by_position)?.data;
        let is_on_values =
            on_values.column_refs().iter().all(|column| (0..keys.len()).any(|key| column.name == value_name(key)));
        if !is_on_values || filter.is_volatile() || filter.get_type(plan.schema())? != DataType::Boolean {
            return Err(Error::invalid(format!(
                "\"partition_retention_condition\" must be a condition on the partition expressions alone; write it in terms of {}",
                view.partition_by.join(", ")
            )));
        }
        Ok(Some(BoundRetention { filter, on_values, types }))
    }
}

impl BoundRetention {
    /// For each partition, given by its values.
    pub fn keeps(&self, partitions: &[&[Datum]]) -> Result<Vec<bool>> {
        if partitions.is_empty() {
            return Ok(Vec::new());
        }
        let column = |(position, data_type): (usize, &DataType)| {
            let values: Option<Vec<_>> =
                partitions.iter().map(|values| values[position].to_scalar(data_type)).collect();
            let values = values.ok_or_else(|| Error::internal("a partition value has another type than its key"))?;
            Ok((value_name(position), ScalarValue::iter_to_array(values)?, true))
        };
        let columns = self.types.iter().enumerate().map(column).collect::<Result<Vec<_>>>()?;
        let verdicts: Arc<dyn Array> = evaluate(&self.on_values, &RecordBatch::try_from_iter_with_nullable(columns)?)?;
        Ok(verdicts.as_boolean().iter().map(|verdict| verdict == Some(true)).collect())
    }
}

fn value_name(position: usize) -> String {
    format!("\u{1f}{position}")
}

/// The partition in which the period starts is kept whole.
fn within_period(key: &str, count: u32, unit: &str) -> String {
    let now = if matches!(unit, "HOUR" | "MINUTE") { "now()" } else { "current_date()" };
    let start = format!("{now} - INTERVAL {count} {unit}");
    match key.split_once(',').filter(|(call, _)| call.to_lowercase().starts_with("date_trunc")) {
        Some((call, _)) => format!("({key}) >= {call}, {start})"),
        None => format!("({key}) >= {start}"),
    }
}
