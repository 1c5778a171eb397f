//! GROUP BY, grouping sets, and moving aggregates out of the clauses that use them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::DFSchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::functions_aggregate::grouping::grouping_udaf;
use datafusion::logical_expr::{Aggregate, Expr, GroupingSet, LogicalPlan, Operator, binary_expr, cast, col, lit};
use datafusion::sql::sqlparser::ast::{self, Expr as Written, GroupByWithModifier};
use hydrofoil_conf::{Error, Result};

use super::names::Site;
use super::{Binder, contains, outputs, subquery_of, unsupported};
use crate::limits;
use crate::starrocks::aggregates::count_rows;
use crate::typed::{Typed, balanced};

/// Indexes into the keys.
type Set = Vec<usize>;

pub struct Grouping {
    pub keys: Vec<Typed>,
    /// Empty without GROUP BY.
    sets: Vec<Set>,
}

impl Binder<'_> {
    pub(super) fn grouping(&self, written: &ast::GroupByExpr, items: &[Typed], site: &Site) -> Result<Grouping> {
        let ast::GroupByExpr::Expressions(elements, modifiers) = written else {
            return Err(unsupported("GROUP BY ALL"));
        };
        let mut keys = Vec::new();
        let mut key_set = |written: &[Written]| -> Result<Set> {
            let index_of = |key| {
                let key = self.expr_or_position(key, items, site)?;
                let index = keys.iter().position(|known| *known == key).unwrap_or(keys.len());
                keys.extend((index == keys.len()).then_some(key));
                limits::COLUMNS.check(keys.len()).map(|()| index)
            };
            written.iter().map(index_of).collect()
        };
        let mut sets = vec![Set::new(); usize::from(!elements.is_empty())];
        for element in elements {
            let mut key_sets =
                |groups: &[Vec<Written>]| groups.iter().map(|group| key_set(group)).collect::<Result<Vec<_>>>();
            let choices = match element {
                Written::GroupingSets(groups) => key_sets(groups)?,
                Written::Rollup(groups) => rollup(&key_sets(groups)?)?,
                Written::Cube(groups) => cube(&key_sets(groups)?)?,
                Written::Tuple(group) => vec![key_set(group)?],
                key => vec![key_set(std::slice::from_ref(key))?],
            };
            sets = product(&sets, &choices)?;
        }
        let each_key = || (0..keys.len()).map(|index| vec![index]).collect::<Vec<_>>();
        sets = match modifiers.as_slice() {
            [] => sets,
            [GroupByWithModifier::Rollup] if sets.len() == 1 => rollup(&each_key())?,
            [GroupByWithModifier::Cube] if sets.len() == 1 => cube(&each_key())?,
            [.., last] => return Err(unsupported(&format!("GROUP BY ... {last} in this form"))),
        };
        if sets.len() > 1 {
            limits::GROUPING_SET_KEYS.check(keys.len())?;
        }
        Ok(Grouping { keys, sets })
    }
}

fn product(sets: &[Set], choices: &[Set]) -> Result<Vec<Set>> {
    limits::GROUPING_SETS.check(sets.len() * choices.len())?;
    let merge = |set: &Set, choice: &Set| {
        let mut merged = [set.as_slice(), choice].concat();
        merged.sort();
        merged.dedup();
        merged
    };
    Ok(sets.iter().flat_map(|set| choices.iter().map(move |choice| merge(set, choice))).collect())
}

fn rollup(groups: &[Set]) -> Result<Vec<Set>> {
    limits::GROUPING_SET_KEYS.check(groups.len())?;
    Ok((0..=groups.len()).rev().map(|length| groups[..length].concat()).collect())
}

fn cube(groups: &[Set]) -> Result<Vec<Set>> {
    groups.iter().try_fold(vec![Set::new()], |sets, group| product(&sets, &[group.clone(), Set::new()]))
}

/// Marks `grouping(keys)`, which [`Grouping::compute`] then reads off the grouping id.
pub fn grouping_call(keys: Vec<Typed>) -> Result<Typed> {
    if !(1..=limits::GROUPING_SET_KEYS.most).contains(&keys.len()) {
        return Err(Error::invalid(format!("grouping takes 1 to {} arguments", limits::GROUPING_SET_KEYS.most)));
    }
    Ok(Typed::new(grouping_udaf().call(keys.into_iter().map(|key| key.expr).collect()), DataType::Int64))
}

fn grouping_arguments(expr: &Expr) -> Option<&[Expr]> {
    match expr {
        Expr::AggregateFunction(call) if call.func == grouping_udaf() => Some(&call.params.args),
        _ => None,
    }
}

/// The distinct parts of `exprs` that pass the test, in order.
pub fn collect_parts(exprs: &[&mut Expr], test: impl Fn(&Expr) -> bool) -> Result<Vec<Expr>> {
    let (mut seen, mut parts) = (HashSet::new(), Vec::new());
    for expr in exprs {
        expr.apply(|part| {
            if test(part) && seen.insert(part) {
                parts.push(part.clone());
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    limits::COLUMNS.check(parts.len()).map(|()| parts)
}

impl Grouping {
    pub fn has_comparison(&self) -> bool {
        self.keys.iter().any(|key| contains(&key.expr, |part| matches!(part, Expr::BinaryExpr(_) | Expr::InList(_))))
    }

    /// Aggregates the plan if the query does, and makes `results` read from that.
    pub fn compute(&self, plan: LogicalPlan, results: Vec<&mut Expr>) -> Result<LogicalPlan> {
        let mut aggregates = collect_parts(&results, |part| matches!(part, Expr::AggregateFunction(_)))?;
        if aggregates.is_empty() && self.sets.is_empty() {
            return Ok(plan);
        }
        let input = Arc::clone(plan.schema());
        aggregates.retain(|call| grouping_arguments(call).is_none());
        if aggregates.is_empty() && (self.keys.is_empty() || self.sets.len() > 1) {
            aggregates.push(count_rows());
        }
        // DataFusion orders the keys of grouping sets by their first appearance.
        let mut seen = HashSet::new();
        let order: Vec<usize> = self.sets.iter().flatten().copied().filter(|index| seen.insert(*index)).collect();
        let keys: Vec<_> = order.iter().map(|&index| self.keys[index].expr.clone()).collect();

        let mut names = HashSet::new();
        let named_keys: Vec<_> = self.keys.iter().map(|key| uniquely_named(&key.expr, &mut names)).collect();
        let named_aggregates = aggregates.iter().map(|call| uniquely_named(call, &mut names)).collect();
        let members = |set: &Set| set.iter().map(|&index| named_keys[index].clone()).collect();
        let has_sets = self.sets.len() > 1;
        let group_by = match has_sets {
            true => vec![Expr::GroupingSet(GroupingSet::GroupingSets(self.sets.iter().map(members).collect()))],
            false => members(&order),
        };
        let plan = LogicalPlan::Aggregate(Aggregate::try_new(Arc::new(plan), group_by, named_aggregates)?);

        let mut columns: Vec<_> = outputs(&plan).map(|column| column.expr).collect();
        if has_sets {
            columns.remove(keys.len());
        }
        let groups =
            Groups { columns: keys.iter().cloned().chain(aggregates).zip(columns).collect(), keys, has_sets, input };
        for result in results {
            *result = groups.read(std::mem::take(result))?;
        }
        Ok(plan)
    }
}

/// DataFusion names a field after its expression, but leaves out casts, so that two may clash.
fn uniquely_named(expr: &Expr, names: &mut HashSet<String>) -> Expr {
    if !matches!(expr, Expr::Cast(_)) && names.insert(expr.schema_name().to_string()) {
        return expr.clone();
    }
    let name = format!("__grouped_{}", names.len());
    names.insert(name.clone());
    expr.clone().alias(name)
}

/// The output of an aggregation.
struct Groups {
    /// The column for each key and aggregate.
    columns: HashMap<Expr, Expr>,
    keys: Vec<Expr>,
    has_sets: bool,
    input: DFSchemaRef,
}

impl Groups {
    fn read(&self, expr: Expr) -> Result<Expr> {
        if let Some(column) = self.columns.get(&expr) {
            return Ok(column.clone());
        }
        let replaced = expr.transform_down(|part| {
            let replacement = match (self.columns.get(&part), grouping_arguments(&part)) {
                // Functions need their constants, even if one is also a key.
                (Some(column), _) if !matches!(part, Expr::Literal(..)) => column.clone(),
                (_, Some(arguments)) => self.grouping_bits(arguments)?,
                _ => return Ok(self.check_grouped(&part).map(|()| Transformed::no(part))?),
            };
            Ok(Transformed::new(replacement, true, TreeNodeRecursion::Jump))
        })?;
        Ok(replaced.data)
    }

    fn check_grouped(&self, part: &Expr) -> Result<()> {
        let used = match part {
            Expr::Column(_) => std::slice::from_ref(part),
            _ => subquery_of(part).map_or(&[][..], |inner| &inner.outer_ref_columns),
        };
        for used in used {
            if let Expr::Column(column) | Expr::OuterReferenceColumn(_, column) = used
                && self.input.has_column(column)
                && !self.columns.contains_key(&Expr::Column(column.clone()))
            {
                let advice = "add it to GROUP BY, or use an aggregate such as any_value";
                return Err(Error::invalid(format!(
                    "column `{}` has several values in a group; {advice}",
                    column.name
                )));
            }
        }
        Ok(())
    }

    /// A bit for each argument, set if the row's grouping set leaves it out. The first is the highest.
    fn grouping_bits(&self, arguments: &[Expr]) -> Result<Expr> {
        let bits = arguments.iter().rev().zip(0_i64..).map(|(argument, place)| {
            let from_end = self.keys.iter().rev().position(|key| key == argument);
            let from_end = from_end.ok_or_else(|| Error::invalid("each argument of grouping must be in GROUP BY"))?;
            let id =
                if self.has_sets { cast(col(Aggregate::INTERNAL_GROUPING_ID), DataType::Int64) } else { lit(0_i64) };
            let bit = binary_expr(
                binary_expr(id, Operator::BitwiseShiftRight, lit(from_end as i64)),
                Operator::BitwiseAnd,
                lit(1_i64),
            );
            Ok(binary_expr(bit, Operator::BitwiseShiftLeft, lit(place)))
        });
        Ok(balanced(bits.collect::<Result<_>>()?, Operator::BitwiseOr))
    }
}
