//! A view's definition as the blocks that its rows can stand for.
//!
//! ```sql
//! SELECT a, b, grouping(a, b) AS g, count(*) FROM t GROUP BY CUBE (a, b)  -- WHERE g = 1 leaves GROUP BY a
//! SELECT l.k, r.v FROM l FULL JOIN r ON ...                               -- WHERE l.k IS NOT NULL leaves a left join
//! ```

use std::collections::BTreeSet;

use datafusion::common::{JoinType, ScalarValue};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use crate::block::{Block, Slots, renumbered, replace_columns, slot_of};
use crate::facts::Facts;
use crate::flatten::{Flattener, Slice};
use crate::stored::{Columns, Level};
use crate::{Constraint, Footprint, Refusal, parts};

/// A second column gives a padded side another chance, if the first has NULLs.
const MARKERS_PER_SIDE: usize = 2;

#[derive(Debug)]
pub struct ViewShape {
    /// The whole view first, and then those with the fewest rows.
    pub(crate) variants: Vec<Variant>,
    pub(crate) names: Vec<String>,
    pub footprint: Footprint,
}

/// The rows of the view that pass some tests.
#[derive(Debug)]
pub(crate) struct Variant {
    pub block: Block,
    /// Sides that must not be padded, with the predicates that their rows pass.
    pub kept_sides: Vec<(Slots, Vec<Expr>)>,
    /// For one of several grouping sets: for each other set, the outputs whose value in this one it never has.
    pub level: Option<Vec<Vec<(usize, ScalarValue)>>>,
}

impl ViewShape {
    /// `definition` is normalized.
    pub fn new(definition: &LogicalPlan) -> Result<Self, Refusal> {
        let whole = Block::new(definition).map_err(Refusal::ViewShape)?;
        parts::check_leaves(&whole).map_err(Refusal::ViewShape)?;
        let has_parts = whole.leaves.iter().any(|leaf| leaf.table().is_none());
        let mut variants = vec![Variant { block: whole, kept_sides: Vec::new(), level: None }];
        for full_join in [None, Some(JoinType::Left), Some(JoinType::Right)].into_iter().filter(|_| has_parts) {
            variants.extend(slices(definition, full_join));
        }
        let names = definition.schema().fields().iter().map(|field| field.name().clone()).collect();
        Ok(Self { variants, names, footprint: Footprint::new(definition, &[]) })
    }

    /// If these hold, they tell the padded rows of the view's outer joins from the others.
    pub fn useful_constraints(&self) -> BTreeSet<Constraint> {
        let mut useful = BTreeSet::new();
        for Variant { block, kept_sides, .. } in &self.variants {
            let padded = block.side_joins.iter().filter(|join| join.kind == JoinType::Left);
            let sides = padded.map(|join| (&join.slots, &join.on));
            for (slots, premises) in sides.chain(kept_sides.iter().map(|(slots, premises)| (slots, premises))) {
                let facts = Facts::new(premises);
                let columns = block.select.outputs.iter().filter_map(Expr::try_as_col);
                let columns: Vec<_> = columns.filter(|column| slots.contains(&slot_of(column))).collect();
                let is_marked = columns.iter().any(|&column| {
                    block.is_required(column) || facts.imply(&Expr::Column(column.clone()).is_not_null())
                });
                let wanted = columns.into_iter().filter_map(|column| Constraint::not_null(block, column));
                useful.extend(wanted.take(if is_marked { 0 } else { MARKERS_PER_SIDE }));
            }
        }
        useful
    }
}

fn slices(definition: &LogicalPlan, full_join: Option<JoinType>) -> Vec<Variant> {
    // A window or a LIMIT saw the rows that the slice leaves out.
    let slice = |level| {
        Flattener::run(definition, Slice { full_join, level: Some(level) }).ok().filter(|flat| {
            let select = &flat.block.select;
            !select.has_windows && select.top.is_none() && full_join.is_some() != flat.kept_sides.is_empty()
        })
    };
    let Some(first) = slice(0) else { return Vec::new() };
    if first.levels == 0 {
        let variant = Variant { block: first.block, kept_sides: first.kept_sides, level: None };
        return full_join.map(|_| variant).into_iter().collect();
    }
    let Some(levels) = (0..first.levels).map(slice).collect::<Option<Vec<_>>>() else { return Vec::new() };
    let constants: Vec<Vec<_>> =
        levels.iter().map(|level| level.block.select.outputs.iter().map(constant).collect()).collect();
    let differences = |own: usize, other: usize| {
        let pairs = constants[own].iter().zip(&constants[other]).enumerate();
        let differing = pairs.filter_map(|(output, pair)| match pair {
            (Some(own), Some(other)) if own != other => Some((output, own.clone())),
            _ => None,
        });
        differing.collect()
    };
    let variant = |(own, level): (usize, Flattener)| Variant {
        block: level.block,
        kept_sides: level.kept_sides,
        level: Some((0..constants.len()).filter(|&other| other != own).map(|other| differences(own, other)).collect()),
    };
    let mut variants: Vec<Variant> = levels.into_iter().enumerate().map(variant).collect();
    variants.sort_by_key(|variant| variant.block.select.keys.as_ref().map(Vec::len));
    variants
}

fn constant(output: &Expr) -> Option<ScalarValue> {
    if output.any_column_refs() || Level::of(output) != Level::Row {
        return None;
    }
    let folded = ExprSimplifier::new(SimplifyContext::default()).simplify(output.clone()).ok()?;
    folded.as_literal().filter(|value| !value.is_null() && value.data_type().is_integer()).cloned()
}

impl Variant {
    /// The filters that leave only its grouping set.
    pub fn level_filters(&self, columns: &Columns) -> Result<Vec<Expr>, Refusal> {
        let mut filters = Vec::new();
        for differences in self.level.iter().flatten() {
            let test =
                |(output, value): &(usize, ScalarValue)| Some(columns.stored[*output].clone()?.eq(lit(value.clone())));
            let test = differences.iter().find_map(test).ok_or(Refusal::Levels)?;
            filters.extend((!filters.contains(&test)).then_some(test));
        }
        Ok(filters)
    }

    pub fn renumbered_kept_sides(&self, slots: &[usize]) -> Vec<(Slots, Vec<Expr>)> {
        let side = |(kept, premises): &(Slots, Vec<Expr>)| {
            let premises = premises.iter().map(|premise| replace_columns(premise, |column| renumbered(column, slots)));
            (kept.iter().map(|&slot| slots[slot]).collect(), premises.collect())
        };
        self.kept_sides.iter().map(side).collect()
    }
}
