//! Walks a query from the top, and replaces each largest block that a view can answer, by the cheapest such view.
//!
//! The cost is in rows read. A table's row counts twice, as it is remote and unsorted; a union is taken to spare half
//! of them; and a filter on the view's sort key cuts the rows read of the view.

use std::collections::{BTreeSet, HashMap};

use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, Result, ScalarValue, TableReference};
use datafusion::logical_expr::{Expr, LogicalPlan, Operator};
use hydrofoil_functions::rollup;

use crate::assembly::assemble;
use crate::block::Block;
use crate::derivation::Recipe;
use crate::matching::{Goal, answer};
use crate::prover::Prover;
use crate::stored::Columns;
use crate::{Constraint, Guard, Refusal, ViewShape};

/// The share of a view that is read, for each leading sort column that is fixed, and for a last one that is bounded.
const FIXED_SHARE: f64 = 0.1;
const BOUNDED_SHARE: f64 = 0.3;

pub struct Candidate<'a> {
    pub shape: &'a ViewShape,
    /// Reads the view's stored columns, which have the names of its definition's outputs. It may lack some.
    pub scan: &'a LogicalPlan,
    pub rows: u64,
    /// Positions in `scan`.
    pub sort_key: &'a [usize],
    /// The columns that hold no NULL. A capped state is whole only in those.
    pub without_nulls: &'a [usize],
    pub constraints: &'a [Constraint],
}

pub struct Settings<'a> {
    pub arguments: &'a [ScalarValue],
    pub allows_union: bool,
    /// Use a view even if the tables would be cheaper.
    pub is_forced: bool,
    pub table_rows: &'a HashMap<TableReference, u64>,
}

pub struct Rewritten {
    pub plan: LogicalPlan,
    /// For each candidate: how it was used, or why not.
    pub outcomes: Vec<Result<Usage, Refusal>>,
    /// The plan is right for any arguments for which all of these hold.
    pub guards: Vec<Guard>,
    /// Tables whose row counts a choice needed and was not given.
    pub unsized_tables: BTreeSet<TableReference>,
}

#[derive(Debug, Clone, Default)]
pub struct Usage {
    /// The plan is right only if these hold.
    pub constraints: BTreeSet<Constraint>,
    pub has_union: bool,
    pub reads_capped_state: bool,
}

struct Answer {
    candidate: usize,
    recipe: Recipe,
    columns: Columns,
    guards: Vec<Guard>,
    usage: Usage,
}

/// `query` is normalized. Of `candidates` that cost the same, the first is chosen.
pub fn rewrite(query: LogicalPlan, candidates: &[Candidate], settings: &Settings) -> Result<Rewritten> {
    let mut outcomes = vec![Err(Refusal::Tables); candidates.len()];
    let (mut guards, mut unsized_tables) = (Vec::new(), BTreeSet::new());
    let rewritten = query.transform_down_with_subqueries(|node| {
        let Ok(block) = Block::new(&node) else { return Ok(Transformed::no(node)) };
        let mut answers = Vec::new();
        for (position, candidate) in candidates.iter().enumerate() {
            match answer_from(&block, position, candidate, settings) {
                Ok(answer) => answers.push(answer),
                Err(refusal) => refuse(&mut outcomes[position], refusal),
            }
        }

        // Views that each spare every table need no more than their own sizes to be compared.
        let compares_with_tables = answers.iter().any(|answer| answer.recipe.reads_tables());
        let mut costed = Vec::new();
        for answer in answers {
            let spared = answer.recipe.paired.iter().flat_map(|&slot| answer.recipe.leaves[slot].tables());
            let mut table_rows = |table: TableReference| {
                let rows = settings.table_rows.get(&table).copied();
                unsized_tables.extend(rows.is_none().then_some(table));
                rows.unwrap_or(u64::MAX) as f64
            };
            let spared: f64 = spared.filter(|_| compares_with_tables).map(&mut table_rows).sum();
            let read = rows_read(&answer.recipe, &candidates[answer.candidate]);
            if answer.recipe.reads_tables() && read > spared && !settings.is_forced {
                refuse(&mut outcomes[answer.candidate], Refusal::Cost);
            } else {
                costed.push((read - spared * if answer.usage.has_union { 1.0 } else { 2.0 }, answer));
            }
        }
        costed.sort_by(|(left, _), (right, _)| left.total_cmp(right));

        let mut chosen = None;
        for (_, answer) in costed {
            let outcome = &mut outcomes[answer.candidate];
            if chosen.is_some() {
                refuse(outcome, Refusal::NotChosen);
                continue;
            }
            match assemble(&answer.recipe, candidates[answer.candidate].scan, &answer.columns, node.schema()) {
                Ok(plan) => {
                    *outcome = Ok(answer.usage.and(outcome.clone().unwrap_or_default()));
                    guards.extend(answer.guards);
                    chosen = Some(plan);
                }
                Err(error) => refuse(outcome, error.into()),
            }
        }
        Ok(chosen.map_or(Transformed::no(node), |plan| Transformed::new(plan, true, TreeNodeRecursion::Jump)))
    })?;
    Ok(Rewritten { plan: rewritten.data, outcomes, guards, unsized_tables })
}

impl Usage {
    fn and(mut self, other: Self) -> Self {
        self.constraints.extend(other.constraints);
        self.has_union |= other.has_union;
        self.reads_capped_state |= other.reads_capped_state;
        self
    }
}

/// Of equally telling reasons, the one from the largest block stays.
fn refuse(outcome: &mut Result<Usage, Refusal>, refusal: Refusal) {
    if let Err(earlier) = outcome {
        *earlier = earlier.clone().or_more_telling(refusal);
    }
}

fn answer_from(query: &Block, position: usize, candidate: &Candidate, settings: &Settings) -> Result<Answer, Refusal> {
    let schema = candidate.scan.schema();
    let mut refusal = Refusal::Tables;
    let budget = Prover::budget();
    for variant in &candidate.shape.variants {
        let outputs = &variant.block.select.outputs;
        let column = |(name, output): (&String, &Expr)| {
            let position = schema.index_of_column_by_name(None, name)?;
            let is_whole = !rollup::is_capped(output) || candidate.without_nulls.contains(&position);
            is_whole.then(|| Expr::Column(Column::from(schema.qualified_field(position))))
        };
        let stored = candidate.shape.names.iter().zip(outputs).map(column).collect();
        let columns = Columns { stored, schema: DFSchema::clone(schema) };
        let prover = Prover::new(settings.arguments, candidate.constraints, &budget);
        match answer(query, variant, &columns, if settings.allows_union { Goal::Union } else { Goal::Block }, &prover) {
            Ok(recipe) => {
                let read = recipe.columns();
                let is_read = |column: &Option<Expr>| {
                    column.as_ref().and_then(Expr::try_as_col).is_some_and(|column| read.contains(column))
                };
                let usage = Usage {
                    constraints: prover.relied_on.take(),
                    has_union: recipe.missing_rows.is_some(),
                    reads_capped_state: columns
                        .stored
                        .iter()
                        .zip(outputs)
                        .any(|(column, output)| is_read(column) && rollup::is_capped(output)),
                };
                return Ok(Answer { candidate: position, recipe, columns, guards: prover.guards.take(), usage });
            }
            Err(reason) => refusal = refusal.or_more_telling(reason),
        }
    }
    Err(refusal)
}

fn rows_read(recipe: &Recipe, candidate: &Candidate) -> f64 {
    let mut rows = candidate.rows as f64;
    for &position in candidate.sort_key {
        let key = Expr::Column(Column::from(candidate.scan.schema().qualified_field(position)));
        let share = |filter: &Expr| match filter {
            Expr::InList(list) if *list.expr == key && !list.negated => Some(FIXED_SHARE),
            Expr::BinaryExpr(test) if *test.left == key && !test.right.any_column_refs() => match test.op {
                Operator::Eq => Some(FIXED_SHARE),
                Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq => Some(BOUNDED_SHARE),
                _ => None,
            },
            _ => None,
        };
        let share = recipe.filters.iter().filter_map(share).fold(1.0, f64::min);
        rows *= share;
        if share > FIXED_SHARE {
            break;
        }
    }
    rows
}
