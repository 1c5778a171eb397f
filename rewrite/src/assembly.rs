//! Builds the plan that a recipe describes. Inner joins are left as filtered products, for the optimiser to order.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, DFSchema, JoinConstraint, NullEquality, Result, internal_datafusion_err, plan_err};
use datafusion::logical_expr::utils::{conjunction, find_aggregate_exprs};
use datafusion::logical_expr::{
    Expr, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder, Projection, Sort, Union, cast, ident, lit,
};
use hydrofoil_functions::{aggregate, rollup};

use crate::block::{Block, Leaf, SideJoin, Slots, numbered, slot_qualifier, slots_of};
use crate::derivation::Recipe;
use crate::stored::{Columns, Level};

/// `scan` reads the view, and the plan gets the names and types of `wanted`.
pub(crate) fn assemble(
    recipe: &Recipe,
    scan: &LogicalPlan,
    columns: &Columns,
    wanted: &DFSchema,
) -> Result<LogicalPlan> {
    let mut rows = filtered(scan.clone().into(), &recipe.filters)?;
    if let Some(missing) = &recipe.missing_rows {
        rows = with_missing_rows(rows, missing, recipe, columns)?;
    }
    let all = (0..recipe.leaves.len()).collect();
    rows = joined(Some((&rows, &recipe.paired)), &recipe.leaves, &all, &recipe.side_joins, &recipe.predicates)?;
    if let Some(regrouping) = &recipe.regrouping {
        rows = rows.aggregate(regrouping.keys.clone(), regrouping.aggregates.clone())?;
    }
    rows = filtered(rows, &recipe.having)?;
    if let Some(top) = &recipe.top {
        let sorted = LogicalPlan::Sort(Sort { expr: top.order.clone(), input: Arc::new(rows.build()?), fetch: None });
        rows = LogicalPlanBuilder::from(sorted).limit(top.skip, Some(top.fetch))?;
    }
    let outputs = recipe.outputs.iter().zip(wanted.iter()).map(|(output, (qualifier, field))| {
        Ok(typed(output.clone(), rows.schema(), field.data_type())?.alias_qualified(qualifier.cloned(), field.name()))
    });
    let outputs = outputs.collect::<Result<_>>()?;
    project(rows, outputs)
}

impl Recipe {
    /// What it reads of the view after its first filters, and of the leaves that are joined to it.
    pub fn columns(&self) -> HashSet<&Column> {
        let joining = self.predicates.iter().chain(self.side_joins.iter().flat_map(|join| &join.on));
        let later: Vec<&Expr> = match &self.regrouping {
            Some(regrouping) => regrouping.keys.iter().chain(&regrouping.aggregates).collect(),
            None => self.having.iter().chain(&self.outputs).collect(),
        };
        joining.chain(later).flat_map(Expr::column_refs).collect()
    }
}

fn typed(value: Expr, schema: &DFSchema, wanted: &DataType) -> Result<Expr> {
    match value.get_type(schema)? {
        had if had == *wanted => Ok(value),
        // Stored lists and maps have plain names for their parts.
        had if had.is_nested() => Ok(cast(value, wanted.clone())),
        had => plan_err!("it gives {had} in place of {wanted}"),
    }
}

fn project(rows: LogicalPlanBuilder, outputs: Vec<Expr>) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Projection(Projection::try_new(outputs, Arc::new(rows.build()?))?))
}

/// Computes from the tables those of the view's columns that the recipe reads. A group may then have a row in each branch.
fn with_missing_rows(
    stored: LogicalPlanBuilder,
    missing: &Block,
    recipe: &Recipe,
    columns: &Columns,
) -> Result<LogicalPlanBuilder> {
    let read = recipe.columns();
    let outputs = columns.stored.iter().zip(&missing.select.outputs);
    let outputs = outputs.filter_map(|(column, output)| Some((column.as_ref()?.try_as_col()?, output.clone())));
    let (names, mut values): (Vec<&Column>, Vec<Expr>) = outputs.filter(|(column, _)| read.contains(column)).unzip();

    let mut rows = joined(None, &missing.leaves, &recipe.paired, &missing.side_joins, &missing.select.predicates)?;
    if missing.select.keys.is_some() {
        let row_count = aggregate::count().call(vec![lit(1i64)]);
        let (mut keys, mut aggregates) = (Vec::new(), vec![row_count.alias("rows")]);
        for (position, value) in values.iter_mut().enumerate() {
            let list = match Level::of(value) {
                Level::Row if !value.any_column_refs() => continue,
                Level::Row => &mut keys,
                Level::Group if find_aggregate_exprs([&*value]) == [value.clone()] => &mut aggregates,
                Level::Group => return plan_err!("{value} cannot be merged"),
            };
            list.push(rollup::uncapped(std::mem::replace(value, ident(numbered(position)))).alias(numbered(position)));
        }
        // Without keys there would be a row even if the view lacks none.
        rows = rows.aggregate(keys, aggregates)?.filter(ident("rows").gt(lit(0i64)))?;
    }
    let (mut from_view, mut from_tables) = (vec![lit(true).alias("__row")], vec![lit(true).alias("__row")]);
    for (name, value) in names.into_iter().zip(values) {
        let column = Expr::Column(name.clone());
        from_tables.push(typed(value, rows.schema(), &column.get_type(stored.schema())?)?.alias(&name.name));
        from_view.push(column.alias(&name.name));
    }
    let view = columns.schema.iter().find_map(|(view, _)| view.cloned());
    let view = view.ok_or_else(|| internal_datafusion_err!("the view has no name"))?;
    let branches = [project(stored, from_view)?, project(rows, from_tables)?];
    LogicalPlanBuilder::from(LogicalPlan::Union(Union::try_new(branches.map(Arc::new).into())?)).alias(view)
}

/// Joins `slots`. The rows of `view` stand for some of them.
fn joined(
    view: Option<(&LogicalPlanBuilder, &Slots)>,
    leaves: &[Leaf],
    slots: &Slots,
    side_joins: &[SideJoin],
    predicates: &[Expr],
) -> Result<LogicalPlanBuilder> {
    let inner = slots.iter().copied().filter(|slot| !side_joins.iter().any(|join| join.slots.contains(slot)));
    let mut rows: Option<LogicalPlanBuilder> = None;
    let mut unread_view = view.map(|(rows, _)| rows.clone());
    for slot in inner {
        let is_stored = view.is_some_and(|(_, stored)| stored.contains(&slot));
        let next = if is_stored { unread_view.take() } else { Some(leaf_rows(&leaves[slot], slot)?) };
        let Some(next) = next else { continue };
        rows = Some(match rows {
            Some(rows) => rows.cross_join(next.build()?)?,
            None => next,
        });
    }
    let rows = rows.ok_or_else(|| internal_datafusion_err!("a join has no inner leaf"))?;
    let is_ready =
        |predicate: &Expr| predicate.column_refs().into_iter().all(|column| rows.schema().has_column(column));
    let (early, late): (Vec<Expr>, Vec<Expr>) = predicates.iter().cloned().partition(is_ready);
    let mut rows = filtered(rows, &early)?;
    for join in side_joins {
        let is_own = |condition: &Expr| {
            let qualifiers: Vec<_> = join.slots.iter().map(|&slot| Some(slot_qualifier(slot))).collect();
            !slots_of(condition).is_empty()
                && condition.column_refs().iter().all(|column| qualifiers.contains(&column.relation))
        };
        let (own, on): (Vec<Expr>, Vec<Expr>) = join.on.iter().cloned().partition(is_own);
        let (left, right) = (rows.build()?, joined(view, leaves, &join.slots, &[], &own)?.build()?);
        let (on, nulls) = (all_of(&on).unwrap_or(lit(true)), NullEquality::NullEqualsNothing);
        let join = Join::try_new(
            left.into(),
            right.into(),
            Vec::new(),
            Some(on),
            join.kind,
            JoinConstraint::On,
            nulls,
            false,
        )?;
        rows = LogicalPlan::Join(join).into();
    }
    filtered(rows, &late)
}

/// Without the filters that its block lists, and with all of a table's columns.
fn leaf_rows(leaf: &Leaf, slot: usize) -> Result<LogicalPlanBuilder> {
    let rows = match leaf.0.as_ref() {
        LogicalPlan::TableScan(scan) => {
            LogicalPlanBuilder::scan(scan.table_name.clone(), Arc::clone(&scan.source), None)?
        }
        part => {
            let columns = part.schema().columns().into_iter().enumerate();
            project(
                part.clone().into(),
                columns.map(|(position, column)| Expr::Column(column).alias(numbered(position))).collect(),
            )?
            .into()
        }
    };
    rows.alias(slot_qualifier(slot))
}

fn filtered(rows: LogicalPlanBuilder, conjuncts: &[Expr]) -> Result<LogicalPlanBuilder> {
    // The builder does not check, and a missing column would fail the query instead of the rewrite.
    for column in conjuncts.iter().flat_map(Expr::column_refs) {
        rows.schema().index_of_column(column)?;
    }
    match all_of(conjuncts) {
        Some(predicate) => rows.filter(predicate),
        None => Ok(rows),
    }
}

/// An equality of floats comes out of its wrapping, so that it can be a join's key.
fn all_of(conjuncts: &[Expr]) -> Option<Expr> {
    conjunction(conjuncts.iter().map(|conjunct| match conjunct {
        Expr::IsTrue(test) if matches!(**test, Expr::BinaryExpr(_)) => Expr::clone(test),
        other => other.clone(),
    }))
}
