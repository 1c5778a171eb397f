//! Queries: WITH, set operations, VALUES and LIMIT.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, JoinConstraint, JoinType, NullEquality, ScalarValue};
use datafusion::logical_expr::{Distinct, Expr, Join, Limit, LogicalPlan, Union, Values, lit};
use datafusion::sql::sqlparser::ast::{self, SetExpr, SetOperator, SetQuantifier};
use hydrofoil_conf::{Error, Result};

use super::from::one_row;
use super::names::{Block, Clause, Columns, Ctes, Item, Site};
use super::select::{Ending, project};
use super::{Binder, Level, Rows, check_height, outputs, refuse_present, unsupported};
use crate::limits;
use crate::starrocks::coercion::common_type_of;
use crate::starrocks::literal::exactly_as;
use crate::typed::Typed;

impl Binder<'_> {
    pub(super) fn query(&self, query: &ast::Query, block: Block) -> Result<Rows> {
        let _level = Level::enter(&self.shared.query_depth, &limits::QUERY_NESTING)?;
        check_clauses(query)?;
        let definitions = query.with.as_ref().map_or(&[][..], |with| &with.cte_tables);
        let ctes = Ctes { definitions, parent: block.ctes };
        let block = Block { ctes: Some(&ctes), ..block };
        let ending = self.ending(query, block)?;
        let rows = match query.body.as_ref() {
            SetExpr::Select(select) => self.select(select, &ending, block)?,
            body => self.end_set(self.set(body, block)?, &ending, block)?,
        };
        check_height(&rows.plan).map(|()| rows)
    }

    fn ending<'q>(&self, query: &'q ast::Query, block: Block) -> Result<Ending<'q>> {
        let order_by = match &query.order_by {
            None => &[][..],
            Some(ast::OrderBy { kind: ast::OrderByKind::Expressions(keys), interpolate: None }) => keys,
            Some(_) => return Err(unsupported("this form of ORDER BY")),
        };
        let (skip, fetch) = match &query.limit_clause {
            None => (None, None),
            Some(ast::LimitClause::OffsetCommaLimit { offset, limit }) => (Some(offset), Some(limit)),
            Some(ast::LimitClause::LimitOffset { limit, offset, .. }) => {
                (offset.as_ref().map(|offset| &offset.value), limit.as_ref())
            }
        };
        let one = ast::Expr::value(ast::Value::Boolean(true));
        let fetch = match &query.fetch {
            None => fetch,
            Some(first) if first.percent || first.with_ties || fetch.is_some() => {
                return Err(unsupported("FETCH with PERCENT, WITH TIES or LIMIT"));
            }
            Some(first) => first.quantity.as_ref().or(Some(&one)),
        };
        let count = |written: Option<&ast::Expr>| written.map_or(Ok(None), |written| self.row_count(written, block));
        Ok(Ending { order_by, skip: count(skip)?, fetch: count(fetch)? })
    }

    /// NULL, which stands for `?` when a statement is prepared, sets no bound.
    fn row_count(&self, written: &ast::Expr, block: Block) -> Result<Option<i64>> {
        // Half the range, so that an offset and a limit can be added. MySQL's idiom for "all" is 2^64 - 1.
        const MOST_ROWS: i128 = i64::MAX as i128 / 2;
        let count = self.expr(written, &Site::new(block, &Columns::default(), Clause::Standalone))?;
        match count.value().map(|count| (count.is_null(), exactly_as(count, &DataType::Decimal128(38, 0)))) {
            Some((true, _)) => Ok(None),
            Some((_, Some(ScalarValue::Decimal128(Some(count @ 0..), ..)))) => Ok(Some(count.min(MOST_ROWS) as i64)),
            _ => Err(Error::invalid("LIMIT and OFFSET take a constant whole number, 0 or more")),
        }
    }

    fn end_set(&self, rows: Rows, ending: &Ending, block: Block) -> Result<Rows> {
        if ending.order_by.is_empty() {
            return Ok(Rows { plan: limit(rows.plan, ending), ..rows });
        }
        let items: Vec<_> =
            rows.names.iter().cloned().zip(rows.columns()).map(|(name, value)| Item { name, value }).collect();
        let (columns, values) = (Columns::default(), items.iter().map(|item| item.value.clone()).collect::<Vec<_>>());
        let keys = self.sort_keys(
            ending.order_by,
            &values,
            &Site { items: &items, ..Site::new(block, &columns, Clause::OrderBy) },
        )?;
        keys.iter().try_for_each(|key| Clause::Standalone.check(&key.expr))?;
        ending.finish(rows.plan, items, keys, false)
    }

    fn set(&self, body: &SetExpr, block: Block) -> Result<Rows> {
        match body {
            SetExpr::Select(select) => self.select(select, &Ending::default(), block),
            SetExpr::Query(query) => self.query(query, block),
            SetExpr::Values(values) => self.values(values, block),
            SetExpr::SetOperation { .. } => self.set_operations(body, block),
            _ => Err(unsupported("a statement other than SELECT or VALUES in a query")),
        }
    }

    /// Walks the chain in a loop, and makes one node of each run of unions.
    fn set_operations(&self, mut first: &SetExpr, block: Block) -> Result<Rows> {
        let mut steps = Vec::new();
        while let SetExpr::SetOperation { left, op, set_quantifier, right } = first {
            match (op, set_quantifier) {
                (SetOperator::Union, SetQuantifier::All) | (_, SetQuantifier::Distinct | SetQuantifier::None) => {}
                _ => return Err(unsupported(&format!("{op} {set_quantifier}"))),
            }
            steps.push((*op, *set_quantifier == SetQuantifier::All, right));
            first = left;
        }
        steps.reverse();
        let sides = [first].into_iter().chain(steps.iter().map(|step| step.2.as_ref()));
        let mut sides = self.unify_sides(sides.map(|side| self.set(side, block)).collect::<Result<_>>()?)?;
        let Rows { plan, names, declared } = sides.remove(0);
        let mut schemas = vec![Arc::clone(plan.schema())];
        // The first `distinct_count` of the inputs lose their duplicates together.
        let (mut inputs, mut distinct_count) = (vec![plan], 0);
        for ((operator, keeps_duplicates, _), right) in steps.into_iter().zip(sides) {
            if right.names.len() != names.len() {
                let counts = format!("{} and {} columns", names.len(), right.names.len());
                return Err(Error::invalid(format!(
                    "the two sides of {operator} have {counts}; give them the same number"
                )));
            }
            schemas.push(Arc::clone(right.plan.schema()));
            if operator == SetOperator::Union {
                inputs.push(right.plan);
                distinct_count = if keeps_duplicates { distinct_count } else { inputs.len() };
            } else {
                let join_type =
                    if operator == SetOperator::Intersect { JoinType::LeftSemi } else { JoinType::LeftAnti };
                let left = union(inputs, distinct_count, &names)?;
                (inputs, distinct_count) = (vec![self.match_rows(left, right.plan, join_type, &names)?], 0);
            }
        }
        for index in 0..names.len() {
            self.check_alike(schemas.iter().map(|schema| schema.field(index).data_type()))?;
        }
        Ok(Rows { plan: union(inputs, distinct_count, &names)?, names, declared })
    }

    fn match_rows(
        &self,
        left: LogicalPlan,
        right: LogicalPlan,
        join_type: JoinType,
        names: &[String],
    ) -> Result<LogicalPlan> {
        let mut sides = align(vec![left, right], names)?;
        let (left, right) = (self.qualify(distinct(sides.remove(0)), "left")?, self.qualify(sides.remove(0), "right")?);
        let keys = outputs(&left).zip(outputs(&right)).map(|(left, right)| (left.expr, right.expr)).collect();
        let (left, right, nulls) = (Arc::new(left), Arc::new(right), NullEquality::NullEqualsNull);
        let plan =
            LogicalPlan::Join(Join::try_new(left, right, keys, None, join_type, JoinConstraint::On, nulls, false)?);
        check_height(&plan).map(|()| plan)
    }

    fn values(&self, values: &ast::Values, block: Block) -> Result<Rows> {
        let columns = Columns::default();
        let site = Site::new(block, &columns, Clause::Standalone);
        let rows = values.rows.iter().map(|row| row.content.iter().map(|value| self.expr(value, &site)).collect());
        let mut rows: Vec<Vec<Typed>> = rows.collect::<Result<_>>()?;
        let width = rows.first().map_or(0, Vec::len);
        if width == 0 || rows.iter().any(|row| row.len() != width) {
            return Err(Error::invalid("every row of VALUES needs the same number of values, and at least one"));
        }
        limits::COLUMNS.check(width)?;
        let prefix = if self.trino().is_some() { "_col" } else { "column_" };
        let names: Vec<_> = (0..width).map(|index| format!("{prefix}{index}")).collect();
        let declared = self.unify_values(&mut rows)?;
        if rows.iter().flatten().any(|value| value.value().is_none()) {
            let select = |row: Vec<Typed>| {
                self.shared.count_query()?;
                project(one_row(), names.iter().map(String::as_str).zip(row.into_iter().map(|value| value.expr)))
            };
            return Ok(Rows {
                plan: union(rows.into_iter().map(select).collect::<Result<_>>()?, 0, &names)?,
                names,
                declared,
            });
        }
        let types = (0..width).map(|index| common_type_of(rows.iter().map(|row| &row[index].data_type)));
        let types = types.collect::<Result<Vec<_>>>()?;
        let fields = names.iter().zip(&types).map(|(name, data_type)| Field::new(name, data_type.clone(), true));
        let schema = Arc::new(DFSchema::from_unqualified_fields(fields.collect(), Default::default())?);
        let convert = |row: Vec<Typed>| row.into_iter().zip(&types).map(|(value, to)| value.cast(to).expr).collect();
        Ok(Rows {
            plan: LogicalPlan::Values(Values { schema, values: rows.into_iter().map(convert).collect() }),
            names,
            declared,
        })
    }
}

pub(super) fn check_clauses(query: &ast::Query) -> Result<()> {
    let mut names = HashSet::new();
    if let Some(repeated) =
        query.with.iter().flat_map(|with| &with.cte_tables).find(|cte| !names.insert(&cte.alias.name.value))
    {
        return Err(Error::invalid(format!("WITH defines `{}` twice; rename one", repeated.alias.name.value)));
    }
    refuse_present(&[
        ("WITH RECURSIVE", query.with.as_ref().is_some_and(|with| with.recursive)),
        ("FOR UPDATE or FOR SHARE", !query.locks.is_empty()),
        ("FOR XML, JSON or BROWSE", query.for_clause.is_some()),
        ("FROM after a CTE", query.with.iter().flat_map(|with| &with.cte_tables).any(|cte| cte.from.is_some())),
    ])
}

/// Gives every input the same column names and types.
fn align(inputs: Vec<LogicalPlan>, names: &[String]) -> Result<Vec<LogicalPlan>> {
    let types = (0..names.len())
        .map(|index| common_type_of(inputs.iter().map(|input| input.schema().field(index).data_type())));
    let types = types.collect::<Result<Vec<_>>>()?;
    let convert = |input: LogicalPlan| {
        let values: Vec<Expr> = outputs(&input).zip(&types).map(|(value, to)| value.cast(to).expr).collect();
        project(input, names.iter().map(String::as_str).zip(values))
    };
    inputs.into_iter().map(convert).collect()
}

fn union(mut inputs: Vec<LogicalPlan>, distinct_count: usize, names: &[String]) -> Result<LogicalPlan> {
    let concatenate = |mut inputs: Vec<LogicalPlan>| match inputs.len() {
        1 => Ok::<_, Error>(inputs.remove(0)),
        _ => Ok(LogicalPlan::Union(Union::try_new(align(inputs, names)?.into_iter().map(Arc::new).collect())?)),
    };
    if distinct_count > 0 {
        let merged = distinct(concatenate(inputs.drain(..distinct_count).collect())?);
        inputs.insert(0, merged);
    }
    concatenate(inputs)
}

pub fn distinct(plan: LogicalPlan) -> LogicalPlan {
    LogicalPlan::Distinct(Distinct::All(Arc::new(plan)))
}

pub fn limit(plan: LogicalPlan, ending: &Ending) -> LogicalPlan {
    let bound = |count: Option<i64>| count.map(|count| Box::new(lit(count)));
    match (ending.skip, ending.fetch) {
        (None, None) => plan,
        (skip, fetch) => LogicalPlan::Limit(Limit { skip: bound(skip), fetch: bound(fetch), input: Arc::new(plan) }),
    }
}
