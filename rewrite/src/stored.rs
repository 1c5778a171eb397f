//! Writes a query's expressions over the columns that a view stores.

use std::collections::HashMap;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema};
use datafusion::logical_expr::{Expr, ExprSchemable};

use crate::Refusal;
use crate::block::{Block, Slots, contains, slot_of};
use crate::facts::Facts;
use crate::periods::Periods;
use crate::prover::Prover;

pub(crate) struct Columns {
    /// For each of the view's outputs, the column that holds it, if one does.
    pub stored: Vec<Option<Expr>>,
    pub schema: DFSchema,
}

/// A query and a view whose joins agree.
#[derive(Clone, Copy)]
pub(crate) struct Pair<'a> {
    pub query: &'a Block,
    pub view: &'a Block,
    /// The slots that the view stands for. The query's others are joined to it, so their columns need no storing.
    pub paired: &'a Slots,
    pub columns: &'a Columns,
    pub prover: &'a Prover<'a>,
}

/// The view's columns, by the canonical form of what they hold.
pub(crate) struct Stored<'a> {
    pub pair: Pair<'a>,
    pub facts: Facts,
    columns: HashMap<Expr, (Expr, Level)>,
    pub periods: Vec<Periods>,
    /// A group with one of these keys may mix 0 and -0, which a function can tell apart.
    float_keys: Vec<Column>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Level {
    /// Every base row behind a stored row has this value.
    Row,
    /// It involves an aggregate or a window function.
    Group,
}

impl Level {
    pub fn of(expression: &Expr) -> Self {
        let spans_rows = |node: &Expr| matches!(node, Expr::AggregateFunction(_) | Expr::WindowFunction(_));
        if contains(expression, spans_rows) { Self::Group } else { Self::Row }
    }
}

impl<'a> Stored<'a> {
    /// `premises` hold in the rows on which the expressions will run.
    pub fn new(pair: Pair<'a>, premises: &[Expr]) -> Self {
        let facts = Facts::new(premises);
        let (mut columns, mut periods, mut float_keys) = (HashMap::new(), Vec::new(), Vec::new());
        let outputs = pair.view.select.outputs.iter().zip(&pair.columns.stored);
        for (output, column) in outputs.filter_map(|(output, column)| Some((output, column.as_ref()?))) {
            if matches!(output, Expr::Literal(..)) {
                continue;
            }
            let (output, level) = (facts.canonical(output), Level::of(output));
            if level == Level::Row {
                periods.extend(Periods::new(&output, column, || pair.view.schema().ok()));
                let is_float = column.get_type(&pair.columns.schema).is_ok_and(|key| key.is_floating());
                float_keys.extend(column.try_as_col().filter(|_| is_float && pair.view.select.keys.is_some()).cloned());
            }
            // The first of equal columns wins: it is the likelier to be in the sort key.
            columns.entry(output).or_insert((column.clone(), level));
        }
        Self { pair, facts, columns, periods, float_keys }
    }

    /// The column that holds exactly this.
    pub fn column(&self, expression: &Expr) -> Option<Expr> {
        self.columns.get(&self.facts.canonical(expression)).map(|(column, _)| column.clone())
    }

    pub fn all(&self, expressions: &[Expr], level: Level) -> Result<Vec<Expr>, Refusal> {
        expressions.iter().map(|expression| self.express(expression, level)).collect()
    }

    /// At [`Level::Row`] an aggregate stays one, over stored rows.
    pub fn express(&self, expression: &Expr, level: Level) -> Result<Expr, Refusal> {
        let lookup = |node: &Expr, canonical: &Expr| match self.columns.get(canonical) {
            Some((column, stored)) if *stored <= level => Some(column.clone()),
            _ if matches!(node, Expr::Column(column) if !self.pair.paired.contains(&slot_of(column))) => {
                Some(node.clone())
            }
            _ => self.periods.iter().find_map(|periods| self.on_period_start(canonical, periods)),
        };
        let expressed = self.substitute(expression, lookup)?;
        let calls_on_float_key = |node: &Expr| {
            matches!(node, Expr::ScalarFunction(_))
                && node.column_refs().iter().any(|column| self.float_keys.contains(column))
        };
        if !self.float_keys.is_empty() && contains(&expressed, calls_on_float_key) {
            return Err(Refusal::MissingColumn(self.pair.query.describe(expression)));
        }
        if level == Level::Group && Level::of(&expressed) == Level::Group {
            return Err(Refusal::Aggregate(self.pair.query.describe(expression)));
        }
        Ok(expressed)
    }

    /// Replaces the largest subexpressions that `lookup` knows, by themselves or by their canonical form. No other
    /// column of the query may be left.
    pub fn substitute(
        &self,
        expression: &Expr,
        lookup: impl Fn(&Expr, &Expr) -> Option<Expr>,
    ) -> Result<Expr, Refusal> {
        let mut missing = None;
        let substituted = expression.clone().transform_down(|node| {
            if let Some(found) = lookup(&node, &self.facts.canonical(&node)) {
                return Ok(Transformed::new(found, true, TreeNodeRecursion::Jump));
            }
            if matches!(node, Expr::Column(_)) {
                missing.get_or_insert_with(|| self.pair.query.describe(&node));
            }
            Ok(Transformed::no(node))
        })?;
        missing.map_or(Ok(substituted.data), |column| Err(Refusal::MissingColumn(column)))
    }

    fn on_period_start(&self, node: &Expr, periods: &Periods) -> Option<Expr> {
        if !periods.determine(node)
            && !periods.bound(node).is_some_and(|bound| self.pair.prover.is_between_periods(bound))
        {
            return None;
        }
        let start = |part: Expr| match part == periods.moment {
            true => Ok(Transformed::new(periods.start.clone(), true, TreeNodeRecursion::Jump)),
            false => Ok(Transformed::no(part)),
        };
        node.clone().transform_down(start).ok().map(|on_start| on_start.data)
    }
}
