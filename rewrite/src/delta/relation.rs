//! Plans whose columns go by position. A delta scans one table many times, so every column gets a name of its own.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, JoinConstraint, JoinType, NullEquality, Result, internal_datafusion_err};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Aggregate, Expr, Filter, Join, LogicalPlan, Operator, Projection, Union, binary_expr, ident, lit,
};

#[derive(Clone)]
pub(super) struct Relation {
    pub plan: Arc<LogicalPlan>,
    /// Columns of the plan. Choosing among them takes no projection, which would keep joins from being reordered.
    pub columns: Vec<Expr>,
    /// A column of the plan, or a literal.
    pub sign: Expr,
    pub scans: usize,
}

/// What a join of two relations pairs rows by, over their columns.
pub(super) struct Condition {
    pub on: Vec<(Expr, Expr)>,
    pub filter: Option<Expr>,
    pub null_equality: NullEquality,
    pub null_aware: bool,
}

#[derive(Default)]
pub(super) struct Builder {
    names_used: Cell<usize>,
}

pub(super) fn plus() -> Expr {
    lit(1i8)
}

pub(super) fn minus() -> Expr {
    lit(-1i8)
}

/// `expression` is over the schemas, and each is given with the columns that now stand for its fields.
pub(super) fn rebind(expression: &Expr, inputs: &[(&DFSchema, &[Expr])]) -> Result<Expr> {
    let replace = |node: Expr| {
        let Expr::Column(column) = &node else { return Ok(Transformed::no(node)) };
        let found = inputs.iter().find_map(|(schema, columns)| columns.get(schema.maybe_index_of_column(column)?));
        found.cloned().map(Transformed::yes).ok_or_else(|| internal_datafusion_err!("{column} has no source"))
    };
    Ok(expression.clone().unalias_nested().data.transform_up(replace)?.data)
}

impl Relation {
    pub fn may_remove(&self) -> bool {
        self.sign != plus()
    }

    pub fn with_sign(self, sign: Expr) -> Self {
        Self { sign, ..self }
    }

    pub fn filter(self, predicate: Option<Expr>) -> Result<Self> {
        let Some(predicate) = predicate else { return Ok(self) };
        Ok(Self { plan: Arc::new(LogicalPlan::Filter(Filter::try_new(predicate, self.plan)?)), ..self })
    }

    /// Its columns under the names of `schema`, and then `last`.
    pub fn named_as(self, schema: &DFSchema, last: Option<Expr>) -> Result<LogicalPlan> {
        let named = self.columns.into_iter().zip(schema.fields()).map(|(column, field)| column.alias(field.name()));
        let outputs = named.chain(last.map(|last| last.alias("\u{1f}last"))).collect();
        Projection::try_new(outputs, self.plan).map(LogicalPlan::Projection)
    }

    pub fn into_plan(self) -> Result<LogicalPlan> {
        let outputs = self.columns.into_iter().enumerate().map(|(index, column)| column.alias(format!("c{index}")));
        Projection::try_new(outputs.collect(), self.plan).map(LogicalPlan::Projection)
    }
}

impl Condition {
    /// NULL equals NULL. It stays a filter until the engine has ordered the joins, and then becomes their keys.
    pub fn same_keys(left: &[Expr], right: &[Expr]) -> Self {
        let same =
            |(left, right): (&Expr, &Expr)| binary_expr(left.clone(), Operator::IsNotDistinctFrom, right.clone());
        let filter = conjunction(left.iter().zip(right).map(same)).unwrap_or(lit(true));
        Self { on: Vec::new(), filter: Some(filter), null_equality: NullEquality::NullEqualsNothing, null_aware: false }
    }
}

impl Builder {
    pub fn leaf(&self, plan: LogicalPlan) -> Result<Relation> {
        let columns = plan.schema().columns().into_iter().map(Expr::Column).collect();
        self.renamed(Relation { plan: Arc::new(plan), columns: Vec::new(), sign: plus(), scans: 1 }, columns)
    }

    pub fn project(&self, input: Relation, outputs: Vec<Expr>) -> Result<Relation> {
        match outputs.iter().all(|output| matches!(output, Expr::Column(_))) {
            true => Ok(Relation { columns: outputs, ..input }),
            false => self.renamed(input, outputs),
        }
    }

    /// Also returns a column for each of `values`.
    pub fn extend(&self, input: Relation, values: Vec<Expr>) -> Result<(Relation, Vec<Expr>)> {
        let (width, outputs) = (input.columns.len(), [input.columns.clone(), values].concat());
        let mut extended = self.project(input, outputs)?;
        let added = extended.columns.split_off(width);
        Ok((extended, added))
    }

    /// `None` if there are no parts.
    pub fn union(&self, mut parts: Vec<Relation>) -> Result<Option<Relation>> {
        if parts.len() < 2 {
            return Ok(parts.pop());
        }
        let names = self.names(parts[0].columns.len() + 1);
        let (may_remove, scans) = (parts.iter().any(Relation::may_remove), parts.iter().map(|part| part.scans).sum());
        let input = |part: Relation| {
            let outputs = part.columns.into_iter().chain([part.sign]).zip(&names);
            let outputs = outputs.map(|(output, name)| output.alias(name)).collect();
            Ok(Arc::new(LogicalPlan::Projection(Projection::try_new(outputs, part.plan)?)))
        };
        let union = Union::try_new_with_loose_types(parts.into_iter().map(input).collect::<Result<_>>()?)?;
        let mut columns: Vec<Expr> = names.iter().map(ident).collect();
        let sign = columns.pop().filter(|_| may_remove).unwrap_or_else(plus);
        Ok(Some(Relation { plan: Arc::new(LogicalPlan::Union(union)), columns, sign, scans }))
    }

    /// At most one of the sides that it returns may have signs.
    pub fn join(&self, left: Relation, right: Relation, kind: JoinType, condition: Condition) -> Result<Relation> {
        use JoinType::*;
        let Condition { on, filter, null_equality, null_aware } = condition;
        let join =
            Join::try_new(left.plan, right.plan, on, filter, kind, JoinConstraint::On, null_equality, null_aware)?;
        let (mut columns, sign) = match kind {
            LeftSemi | LeftAnti | LeftMark => (left.columns, left.sign),
            RightSemi | RightAnti | RightMark => (right.columns, right.sign),
            Inner | Left | Right | Full => {
                ([left.columns, right.columns].concat(), if left.sign == plus() { right.sign } else { left.sign })
            }
        };
        let mark = join.schema.columns().pop().filter(|_| matches!(kind, LeftMark | RightMark));
        columns.extend(mark.clone().map(Expr::Column));
        let plan = Arc::new(LogicalPlan::Join(join));
        let joined = Relation { plan, columns: columns.clone(), sign, scans: left.scans + right.scans };
        if mark.is_some() { self.renamed(joined, columns) } else { Ok(joined) }
    }

    /// The keys, and then the calls. Signs are ignored.
    pub fn aggregate(&self, input: Relation, keys: Vec<Expr>, calls: Vec<Expr>) -> Result<Relation> {
        let (key_names, call_names) = (self.names(keys.len()), self.names(calls.len()));
        let kept = input.plan.schema().columns().into_iter().map(Expr::Column);
        let outputs = kept.chain(keys.into_iter().zip(&key_names).map(|(key, name)| key.alias(name))).collect();
        let keyed = LogicalPlan::Projection(Projection::try_new(outputs, input.plan)?);
        let calls = calls.into_iter().zip(&call_names).map(|(call, name)| call.alias(name)).collect();
        let grouped = Aggregate::try_new(Arc::new(keyed), key_names.iter().map(ident).collect(), calls)?;
        let columns = key_names.iter().chain(&call_names).map(ident).collect();
        Ok(Relation { plan: Arc::new(LogicalPlan::Aggregate(grouped)), columns, sign: plus(), scans: input.scans })
    }

    /// The rows whose `keys` are the `other_keys` of some row of `other`. With no keys, all of them.
    pub fn among(&self, rows: Relation, keys: &[Expr], other: Relation, other_keys: Vec<Expr>) -> Result<Relation> {
        if keys.is_empty() {
            return Ok(rows);
        }
        // Repeated keys would make a hash table's chains, and so each probe, long.
        let distinct = self.aggregate(other, other_keys, Vec::new())?;
        let condition = Condition::same_keys(keys, &distinct.columns);
        self.join(rows, distinct, JoinType::LeftSemi, condition)
    }

    fn renamed(&self, input: Relation, outputs: Vec<Expr>) -> Result<Relation> {
        let names = self.names(outputs.len());
        let sign = matches!(input.sign, Expr::Column(_)).then(|| input.sign.clone());
        let outputs = outputs.into_iter().zip(&names).map(|(output, name)| output.alias(name)).chain(sign).collect();
        let plan = Arc::new(LogicalPlan::Projection(Projection::try_new(outputs, input.plan)?));
        Ok(Relation { plan, columns: names.iter().map(ident).collect(), ..input })
    }

    fn names(&self, count: usize) -> Vec<String> {
        let first = self.names_used.replace(self.names_used.get() + count);
        (first..first + count).map(|number| format!("#{number}")).collect()
    }
}
