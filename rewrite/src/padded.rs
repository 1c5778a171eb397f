//! Puts a grouped view on the padded side of a query's left join.
//!
//! ```sql
//! -- view:   SELECT shop, sum(qty) AS qty, count(*) AS n FROM sales GROUP BY shop
//! -- query:  SELECT city, sum(qty), count(*) FROM shops LEFT JOIN sales USING (shop) GROUP BY city
//! -- answer: SELECT city, sum(qty), sum(coalesce(n, 1)) FROM shops LEFT JOIN view USING (shop) GROUP BY city
//! ```
//!
//! A padded row stands for one base row of NULLs. So above the join a stored column serves only if NULL is what it
//! would hold for such a row, and the row count is 1 there.

use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::utils::find_aggregate_exprs;
use datafusion::logical_expr::{Expr, lit, when};
use hydrofoil_functions::{aggregate, rollup};

use crate::Refusal;
use crate::aggregates::regroup;
use crate::block::{Block, Select, SideJoin, Slots, is_null_with_its_columns, slots_of};
use crate::derivation::{Recipe, derive};
use crate::matching::Goal;
use crate::stored::{Columns, Level, Pair, Stored};

/// The padded side as a query of its own, if it is exactly the `paired` slots and both are grouped.
pub(crate) fn side_of(query: &Block, view: &Block, paired: &Slots) -> Option<Block> {
    let join = query.side_joins.iter().find(|join| join.kind == JoinType::Left && join.slots == *paired)?;
    let is_plain = |select: &Select| select.keys.is_some() && !select.has_windows && select.top.is_none();
    let has_groups = view.select.sets.is_none() && view.select.keys.as_ref().is_some_and(|keys| !keys.is_empty());
    let predicates = join.on.iter().filter(|condition| slots_of(condition).is_subset(paired)).cloned().collect();
    (is_plain(&query.select) && is_plain(&view.select) && has_groups).then(|| Block {
        leaves: query.leaves.clone(),
        side_joins: Vec::new(),
        select: Select { predicates, keys: Some(Vec::new()), outputs: vec![row_count()], ..Select::default() },
    })
}

/// `side` pairs the view with [`side_of`] the query.
pub(crate) fn derive_padded(query: &Block, side: Pair, filters: Vec<Expr>) -> Result<Recipe, Refusal> {
    let mut recipe = derive(side, filters, Goal::Block)?;
    let own = &side.query.select.predicates;
    let before_padding = Stored::new(side, &[own.as_slice(), &side.view.select.predicates].concat());
    let (view, columns) = after_padding(query, side)?;
    let padded = Pair { query, view: &view, columns: &columns, ..side };
    let unfiltered = Stored::new(padded, &[]);

    for join in &query.side_joins {
        let on = match join.slots == *side.paired {
            true => before_padding
                .all(&Vec::from_iter(join.on.iter().filter(|on| !own.contains(on)).cloned()), Level::Row)?,
            false => unfiltered.all(&join.on, Level::Row)?,
        };
        recipe.side_joins.push(SideJoin { on, ..join.clone() });
    }
    recipe.predicates = unfiltered.all(&query.select.predicates, Level::Row)?;
    let (regrouping, having, outputs) = regroup(&unfiltered)?;
    Ok(Recipe { regrouping: Some(regrouping), having, outputs, ..recipe })
}

fn row_count() -> Expr {
    aggregate::count().call(vec![lit(1i64)])
}

/// The outputs that keep their meaning in a padded row, and their columns.
fn after_padding(query: &Block, side: Pair) -> Result<(Block, Columns), Refusal> {
    let (mut outputs, mut stored) = (Vec::new(), Vec::new());
    for (output, column) in side.view.select.outputs.iter().zip(&side.columns.stored) {
        let Some(column) = column else { continue };
        if *output == row_count() {
            outputs.push(row_count());
            stored.push(Some(when(column.clone().is_null(), lit(1i64)).otherwise(column.clone())?));
            // A column without NULLs counts the rows that are not padded.
            for call in find_aggregate_exprs(query.select.outputs.iter().chain(&query.select.having)) {
                let counts_rows = |counted: &&Column| {
                    query.is_required(counted)
                        && call == aggregate::count().call(vec![Expr::Column((*counted).clone())])
                };
                if slots_of(&call).is_subset(side.paired) && call.column_refs().iter().any(counts_rows) {
                    outputs.push(call);
                    stored.push(Some(column.clone()));
                }
            }
        } else if skips_padding(output) {
            outputs.push(output.clone());
            stored.push(Some(column.clone()));
        }
    }
    let view = Block { select: Select { outputs, ..side.view.select.clone() }, ..side.view.clone() };
    Ok((view, Columns { stored, schema: side.columns.schema.clone() }))
}

/// Every aggregate that merges ignores NULL, but a capped state takes a NULL for one that was too large.
fn skips_padding(output: &Expr) -> bool {
    match output {
        Expr::AggregateFunction(call) => {
            rollup::merge(call, lit(0)).is_some()
                && !rollup::is_capped(output)
                && call.params.args.iter().all(is_null_with_its_columns)
        }
        _ => Level::of(output) == Level::Row && is_null_with_its_columns(output),
    }
}
