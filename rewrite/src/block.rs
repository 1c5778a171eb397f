//! The normal form: a plan as flat lists of expressions over the columns of its leaves.
//!
//! ```sql
//! SELECT outputs FROM inner leaves, then side joins WHERE predicates
//! GROUP BY keys HAVING having QUALIFY qualify ORDER BY order LIMIT fetch
//! ```
//!
//! Aliases, join order and the nesting of subqueries are gone. A column is qualified by its leaf's slot, so a table
//! can appear twice. Keys, aggregates and window functions are written out in full wherever they are used.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType, TableReference};
use datafusion::logical_expr::{Expr, LogicalPlan, SortExpr};

use crate::Refusal;

pub(crate) type Slots = BTreeSet<usize>;

#[derive(Debug, Clone, Default)]
pub(crate) struct Block {
    /// By slot.
    pub leaves: Vec<Leaf>,
    pub side_joins: Vec<SideJoin>,
    pub select: Select,
}

/// A table's scan, or a part that cannot be flattened into its block. A part's columns are named by position.
#[derive(Debug, Clone)]
pub(crate) struct Leaf(pub Arc<LogicalPlan>);

#[derive(Debug, Clone, Default)]
pub(crate) struct Select {
    pub predicates: Vec<Expr>,
    /// `None` if not grouped; empty for an aggregate without GROUP BY.
    pub keys: Option<Vec<Expr>>,
    /// Grouping sets, as positions in `keys`. The outputs are then the keys, the grouping id and the aggregates.
    pub sets: Option<Vec<Vec<usize>>>,
    pub having: Vec<Expr>,
    pub has_windows: bool,
    /// The filters above the windows.
    pub qualify: Vec<Expr>,
    pub top: Option<Top>,
    pub outputs: Vec<Expr>,
}

#[derive(Debug, Clone)]
pub(crate) struct Top {
    pub order: Vec<SortExpr>,
    pub skip: usize,
    pub fetch: usize,
}

/// A left, semi or anti join of the rest with an inner join of `slots`. It commutes with inner joins and with
/// filters on the rest, which is why those can all be listed apart from it.
#[derive(Debug, Clone)]
pub(crate) struct SideJoin {
    pub kind: JoinType,
    pub slots: Slots,
    pub on: Vec<Expr>,
}

impl Block {
    pub fn schema(&self) -> Result<DFSchema, Refusal> {
        let fields =
            self.leaves.iter().enumerate().flat_map(|(slot, leaf)| {
                leaf.fields().into_iter().map(move |field| (Some(slot_qualifier(slot)), field))
            });
        Ok(DFSchema::new_with_metadata(fields.collect(), Default::default())?)
    }

    pub fn is_inner(&self, slot: usize) -> bool {
        !self.side_joins.iter().any(|join| join.slots.contains(&slot))
    }

    /// Whether the table's schema says that the column has no NULL. Padding may still add some.
    pub fn is_required(&self, column: &Column) -> bool {
        let LogicalPlan::TableScan(scan) = self.leaves[slot_of(column)].0.as_ref() else { return false };
        scan.source.schema().field_with_name(&column.name).is_ok_and(|field| !field.is_nullable())
    }

    pub fn replace_columns(&mut self, replacement: impl Fn(&Column) -> Expr) {
        let Select { predicates, keys, having, qualify, top, outputs, .. } = &mut self.select;
        let lists = [predicates, having, qualify, outputs].into_iter().chain(keys);
        let lists = lists.chain(self.side_joins.iter_mut().map(|join| &mut join.on));
        let order = top.iter_mut().flat_map(|top| &mut top.order).map(|key| &mut key.expr);
        for expression in lists.flatten().chain(order) {
            *expression = replace_columns(expression, &replacement);
        }
    }

    /// The same block with slot `i` called `slots[i]`, among `leaves`.
    pub fn renumbered(&self, slots: &[usize], leaves: Vec<Leaf>) -> Self {
        let mut block = Self { leaves, side_joins: self.side_joins.clone(), select: self.select.clone() };
        block.replace_columns(|column| renumbered(column, slots));
        for join in &mut block.side_joins {
            join.slots = join.slots.iter().map(|&slot| slots[slot]).collect();
        }
        block
    }

    /// For people: with table names in place of slots.
    pub fn describe(&self, expression: &Expr) -> String {
        let named = |column: &Column| {
            let leaf = &self.leaves[slot_of(column)];
            let position = position_of(column).filter(|_| leaf.table().is_none());
            let name = position.map_or(&column.name, |position| leaf.0.schema().field(position).name());
            Expr::Column(Column::new(leaf.table().map(|table| TableReference::bare(table.table())), name))
        };
        replace_columns(expression, named).human_display().to_string()
    }
}

impl Leaf {
    pub fn table(&self) -> Option<&TableReference> {
        match self.0.as_ref() {
            LogicalPlan::TableScan(scan) => Some(&scan.table_name),
            _ => None,
        }
    }

    /// One for each scan.
    pub fn tables(&self) -> Vec<TableReference> {
        let mut tables = scanned_tables(&self.0);
        tables.sort();
        tables
    }

    /// All of a table's columns, whichever the plan reads.
    pub fn fields(&self) -> Vec<FieldRef> {
        match self.0.as_ref() {
            LogicalPlan::TableScan(scan) => scan.source.schema().fields().to_vec(),
            part => numbered_fields(part),
        }
    }
}

/// One for each scan, in subqueries too.
pub fn scanned_tables(plan: &LogicalPlan) -> Vec<TableReference> {
    let mut tables = Vec::new();
    _ = plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            tables.push(scan.table_name.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    });
    tables
}

pub(crate) fn numbered_fields(plan: &LogicalPlan) -> Vec<FieldRef> {
    let fields = plan.schema().fields().iter().enumerate();
    fields.map(|(position, field)| Arc::new(field.as_ref().clone().with_name(numbered(position)))).collect()
}

pub(crate) fn numbered(position: usize) -> String {
    format!("c{position}")
}

pub(crate) fn position_of(column: &Column) -> Option<usize> {
    column.name.strip_prefix('c')?.parse().ok()
}

pub(crate) fn slot_qualifier(slot: usize) -> TableReference {
    TableReference::bare(slot.to_string())
}

pub(crate) fn slot_column(slot: usize, name: &str) -> Column {
    Column::new(Some(slot_qualifier(slot)), name)
}

pub(crate) fn slot_of(column: &Column) -> usize {
    column.relation.as_ref().and_then(|slot| slot.table().parse().ok()).unwrap_or_default()
}

pub(crate) fn renumbered(column: &Column, slots: &[usize]) -> Expr {
    Expr::Column(slot_column(slots[slot_of(column)], &column.name))
}

pub(crate) fn slots_of(expression: &Expr) -> Slots {
    expression.column_refs().into_iter().map(slot_of).collect()
}

pub(crate) fn replace_columns(expression: &Expr, replacement: impl Fn(&Column) -> Expr) -> Expr {
    let replace = |node: Expr| match &node {
        Expr::Column(column) => Ok(Transformed::yes(replacement(column))),
        _ => Ok(Transformed::no(node)),
    };
    expression.clone().transform_up(replace).expect("the closure does not fail").data
}

pub(crate) fn contains(expression: &Expr, test: impl Fn(&Expr) -> bool) -> bool {
    expression.exists(|node| Ok(test(node))).expect("the closure does not fail")
}

/// Such an expression can be computed after an outer join, since padding makes it NULL either way.
pub(crate) fn is_null_with_its_columns(expression: &Expr) -> bool {
    match expression {
        Expr::Column(_) => true,
        Expr::Cast(cast) => is_null_with_its_columns(&cast.expr),
        Expr::ScalarFunction(call) => {
            hydrofoil_functions::is_strict(&call.func) && call.args.iter().any(is_null_with_its_columns)
        }
        _ => false,
    }
}

/// The binder uses DataFusion's own cast only where no two values become one.
pub(crate) fn without_casts(expression: &Expr) -> &Expr {
    match expression {
        Expr::Cast(cast) => without_casts(&cast.expr),
        other => other,
    }
}
