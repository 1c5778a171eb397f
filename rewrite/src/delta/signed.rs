//! Each operator's change, from the changes of its inputs. `A` is an input now, `A'` earlier, and `dA` is `A - A'`.
//!
//! | Operator | Change |
//! |---|---|
//! | Filter, projection, UNION ALL | The operator on the changes |
//! | `A JOIN B` | `dA JOIN B + A' JOIN dB` |
//! | `A LEFT JOIN B`, semi, anti | `dA op B + R op B - R op B'`, where `R` is the rows of `A'` that `dB` matches |
//! | `A FULL JOIN B` | That of the left join, and that of the rows of `B` without a match |
//! | Aggregate | The touched groups now, less those groups earlier |
//!
//! The first term of an outer join holds because it treats each preserved row by itself. A row outside `R` has the
//! same matches in `B` and `B'`. All of this is on bags, so duplicates count.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, JoinType, ScalarValue, TableReference};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Aggregate, Expr, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder, TableScan, lit};

use super::relation::{Builder, Condition, Relation, minus, plus, rebind};
use super::{Obstacle, TableChanges};

const MAX_SCANS: usize = 256;

type Result<T> = std::result::Result<T, Obstacle>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Moment {
    Earlier,
    Now,
}

pub(super) struct Deriver<'a> {
    pub builder: Builder,
    changes: &'a TableChanges,
}

impl<'a> Deriver<'a> {
    pub fn new(changes: &'a TableChanges) -> Self {
        Self { builder: Builder::default(), changes }
    }

    /// The plan's rows at that moment. It refuses a plan that might give others if it ran again.
    pub fn state(&self, plan: &LogicalPlan, moment: Moment) -> Result<Relation> {
        check_expressions(plan)?;
        match plan {
            LogicalPlan::TableScan(scan) => {
                let change = self.changes.get(&scan.table_name).filter(|_| moment == Moment::Earlier);
                self.scan(scan, change.map_or(&scan.table_name, |change| &change.earlier))
            }
            LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => Ok(self.builder.leaf(plan.clone())?),
            LogicalPlan::Union(union) => {
                let parts = union.inputs.iter().map(|input| self.state(input, moment)).collect::<Result<_>>()?;
                self.builder.union(parts)?.ok_or(Obstacle::Operator("an empty UNION"))
            }
            LogicalPlan::Join(join) => {
                self.join(join, join.join_type, self.state(&join.left, moment)?, self.state(&join.right, moment)?)
            }
            LogicalPlan::Aggregate(aggregate) => {
                check_repeatable(aggregate)?;
                self.grouped(aggregate, self.state(&aggregate.input, moment)?)
            }
            _ => self.row_by_row(plan, self.state(only_input(plan)?, moment)?),
        }
    }

    /// `None` if none of the plan's tables has changed.
    pub fn change(&self, plan: &LogicalPlan) -> Result<Option<Relation>> {
        let parts = match plan {
            LogicalPlan::TableScan(scan) => {
                let Some(change) = self.changes.get(&scan.table_name) else { return Ok(None) };
                let parts = [(&change.added, plus()), (&change.removed, minus())].into_iter();
                let parts = parts.filter_map(|(name, sign)| Some((name.as_ref()?, sign)));
                parts.map(|(name, sign)| Ok(self.scan(scan, name)?.with_sign(sign))).collect::<Result<_>>()?
            }
            LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => Vec::new(),
            LogicalPlan::Union(union) => {
                union.inputs.iter().filter_map(|input| self.change(input).transpose()).collect::<Result<_>>()?
            }
            LogicalPlan::Join(join) => self.join_change(join)?,
            LogicalPlan::Aggregate(aggregate) => self.aggregate_change(aggregate)?,
            _ => return self.change(only_input(plan)?)?.map(|input| self.row_by_row(plan, input)).transpose(),
        };
        match self.builder.union(parts)? {
            Some(change) if change.scans > MAX_SCANS => Err(Obstacle::TooLarge(MAX_SCANS)),
            change => Ok(change),
        }
    }

    /// Applies a filter, projection or alias to `input`, which stands for its own.
    pub fn row_by_row(&self, plan: &LogicalPlan, input: Relation) -> Result<Relation> {
        let schema = only_input(plan)?.schema();
        Ok(match plan {
            LogicalPlan::Filter(filter) => {
                let predicate = rebind(&filter.predicate, &[(schema, &input.columns)])?;
                input.filter(Some(predicate))?
            }
            LogicalPlan::Projection(projection) => {
                let outputs = rebind_all(&projection.expr, schema, &input)?;
                self.builder.project(input, outputs)?
            }
            _ => input,
        })
    }

    pub fn grouped(&self, aggregate: &Aggregate, input: Relation) -> Result<Relation> {
        let keys = rebind_all(&aggregate.group_expr, aggregate.input.schema(), &input)?;
        let calls = rebind_all(&aggregate.aggr_expr, aggregate.input.schema(), &input)?;
        Ok(self.builder.aggregate(input, keys, calls)?)
    }

    /// The aggregate's input at that moment, and a column for each of its keys.
    pub fn keyed_input(&self, aggregate: &Aggregate, moment: Moment) -> Result<(Relation, Vec<Expr>)> {
        let input = self.state(&aggregate.input, moment)?;
        let keys = rebind_all(&aggregate.group_expr, aggregate.input.schema(), &input)?;
        Ok(self.builder.extend(input, keys)?)
    }

    fn scan(&self, scan: &TableScan, name: &TableReference) -> Result<Relation> {
        let mut rows = LogicalPlanBuilder::scan(name.clone(), scan.source.clone(), None)?;
        if let Some(filter) = conjunction(scan.filters.iter().cloned().map(unnormalize_col)) {
            rows = rows.filter(filter)?;
        }
        let mut rows = self.builder.leaf(rows.build()?)?;
        if let Some(projection) = &scan.projection {
            rows.columns = projection.iter().map(|&column| rows.columns[column].clone()).collect();
        }
        Ok(rows)
    }

    fn join(&self, join: &Join, kind: JoinType, left: Relation, right: Relation) -> Result<Relation> {
        let sides = [(&**join.left.schema(), &left.columns[..]), (&**join.right.schema(), &right.columns[..])];
        let key = |(left, right): &(Expr, Expr)| Ok((rebind(left, &sides[..1])?, rebind(right, &sides[1..])?));
        let condition = Condition {
            on: join.on.iter().map(key).collect::<Result<_>>()?,
            filter: join.filter.as_ref().map(|filter| rebind(filter, &sides)).transpose()?,
            null_equality: join.null_equality,
            null_aware: join.null_aware,
        };
        Ok(self.builder.join(left, right, kind, condition)?)
    }

    fn join_change(&self, join: &Join) -> Result<Vec<Relation>> {
        let (left, right) = (self.change(&join.left)?, self.change(&join.right)?);
        match join.join_type {
            JoinType::Inner => {
                let inner = |left, right| self.join(join, JoinType::Inner, left, right);
                let first = left.map(|left| inner(left, self.state(&join.right, Moment::Now)?));
                let second = right.map(|right| inner(self.state(&join.left, Moment::Earlier)?, right));
                first.into_iter().chain(second).collect()
            }
            JoinType::Full => {
                let mut parts = self.one_sided_change(join, JoinType::Left, left.clone(), right.clone())?;
                for unmatched in self.one_sided_change(join, JoinType::RightAnti, left, right)? {
                    let nulls = join.left.schema().fields().iter();
                    let nulls = nulls.map(|field| Ok(lit(ScalarValue::try_from(field.data_type())?)));
                    let outputs = nulls.chain(unmatched.columns.iter().cloned().map(Ok)).collect::<Result<_>>()?;
                    parts.push(self.builder.project(unmatched, outputs)?);
                }
                Ok(parts)
            }
            kind => self.one_sided_change(join, kind, left, right),
        }
    }

    /// Of a join that keeps, drops or pads the rows of one side according to their matches in the other.
    fn one_sided_change(
        &self,
        join: &Join,
        kind: JoinType,
        left: Option<Relation>,
        right: Option<Relation>,
    ) -> Result<Vec<Relation>> {
        use JoinType::*;
        let keeps_left = matches!(kind, Left | LeftSemi | LeftAnti | LeftMark);
        let ((kept, kept_change), (other, other_change), semi) = match keeps_left {
            true => ((&join.left, left), (&join.right, right), LeftSemi),
            false => ((&join.right, right), (&join.left, left), RightSemi),
        };
        let joined = |kind, kept, other| match keeps_left {
            true => self.join(join, kind, kept, other),
            false => self.join(join, kind, other, kept),
        };
        let mut parts = Vec::new();
        if let Some(change) = kept_change {
            parts.push(joined(kind, change, self.state(other, Moment::Now)?)?);
        }
        if let Some(change) = other_change {
            let earlier = self.state(kept, Moment::Earlier)?;
            // With NOT IN, one NULL reaches every row.
            let reached = if join.null_aware { earlier } else { joined(semi, earlier, change)? };
            parts.push(joined(kind, reached.clone(), self.state(other, Moment::Now)?)?);
            parts.push(joined(kind, reached, self.state(other, Moment::Earlier)?)?.with_sign(minus()));
        }
        Ok(parts)
    }

    fn aggregate_change(&self, aggregate: &Aggregate) -> Result<Vec<Relation>> {
        let Some(change) = self.change(&aggregate.input)? else { return Ok(Vec::new()) };
        let touched = rebind_all(&aggregate.group_expr, aggregate.input.schema(), &change)?;
        let groups = |(moment, sign)| {
            let (input, keys) = self.keyed_input(aggregate, moment)?;
            let input = self.builder.among(input, &keys, change.clone(), touched.clone())?;
            Ok(self.grouped(aggregate, input)?.with_sign(sign))
        };
        [(Moment::Now, plus()), (Moment::Earlier, minus())].into_iter().map(groups).collect()
    }
}

pub(super) fn rebind_all(expressions: &[Expr], schema: &DFSchema, input: &Relation) -> Result<Vec<Expr>> {
    expressions.iter().map(|expression| Ok(rebind(expression, &[(schema, &input.columns)])?)).collect()
}

/// Of an operator that treats each row by itself.
pub(super) fn only_input(plan: &LogicalPlan) -> Result<&LogicalPlan> {
    match plan {
        LogicalPlan::Filter(filter) => Ok(&filter.input),
        LogicalPlan::Projection(projection) => Ok(&projection.input),
        LogicalPlan::SubqueryAlias(alias) => Ok(&alias.input),
        LogicalPlan::Sort(sort) if sort.fetch.is_none() => Ok(&sort.input),
        LogicalPlan::Sort(_) | LogicalPlan::Limit(_) => Err(Obstacle::Operator("a LIMIT")),
        LogicalPlan::Window(_) => Err(Obstacle::Operator("a window function")),
        LogicalPlan::Unnest(_) => Err(Obstacle::Operator("UNNEST")),
        _ => Err(Obstacle::Operator("an operator other than a filter, projection, join, grouping or UNION")),
    }
}

pub(super) fn check_expressions(plan: &LogicalPlan) -> Result<()> {
    let mut found = None;
    let mut visit = |node: &Expr| {
        found = match node {
            Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_) | Expr::SetComparison(_) => {
                Some(Obstacle::Operator("a subquery that is not a join"))
            }
            Expr::GroupingSet(_) => Some(Obstacle::Operator("grouping sets")),
            _ if node.is_volatile_node() => Some(Obstacle::Unrepeatable(node.human_display().to_string())),
            _ => return Ok(TreeNodeRecursion::Continue),
        };
        Ok(TreeNodeRecursion::Stop)
    };
    plan.apply_expressions(|expression| expression.apply(&mut visit))?;
    found.map_or(Ok(()), Err)
}

/// Whether values that group together also join, and are the same in every respect.
pub(super) fn is_exact(expression: &Expr, schema: &DFSchema) -> bool {
    expression.get_type(schema).is_ok_and(|found| !found.is_floating() && !found.is_nested())
}

fn check_repeatable(aggregate: &Aggregate) -> Result<()> {
    let schema = aggregate.input.schema();
    if !aggregate.group_expr.iter().all(|key| is_exact(key, schema)) {
        return Err(Obstacle::KeyType);
    }
    let is_repeatable = |call: &Expr| match call {
        Expr::AggregateFunction(function) => {
            ["count", "sum", "min", "max"].contains(&function.func.name()) && is_exact(call, schema)
        }
        _ => false,
    };
    let mut calls = aggregate.aggr_expr.iter().map(|call| call.clone().unalias_nested().data);
    match calls.find(|call| !is_repeatable(call)) {
        Some(call) => Err(Obstacle::Unrepeatable(call.human_display().to_string())),
        None => Ok(()),
    }
}
