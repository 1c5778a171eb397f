//! Makes a view's joins the query's, once their leaves are paired.
//!
//! | View | Query | Holds if |
//! |---|---|---|
//! | left, semi, anti | the same | the conditions are equivalent on the rows that the query keeps |
//! | left | inner, anti | a stored column is NULL in the padded rows and in no other that the query wants |
//! | inner | semi | the join is on a unique key, or the query ignores repeated rows |
//! | inner | left, or none | it follows a foreign key to a unique key, and has no other condition |
//! | left | none | it is on a unique key |

use std::collections::HashMap;

use datafusion::common::{Column, JoinType};
use datafusion::logical_expr::utils::find_aggregate_exprs;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use hydrofoil_functions::rollup;

use crate::block::{Block, SideJoin, Slots, is_null_with_its_columns, slot_column, slot_of, slots_of, without_casts};
use crate::facts::Facts;
use crate::prover::Prover;
use crate::stored::{Columns, Level};
use crate::{Constraint, Key, Refusal};

pub(crate) struct Joins<'a> {
    pub query: &'a mut Block,
    /// Renumbered to the query's slots. Its leaves that the query lacks come after those.
    pub view: &'a mut Block,
    pub paired: &'a Slots,
    pub columns: &'a Columns,
    pub prover: &'a Prover<'a>,
}

impl Joins<'_> {
    /// Afterwards the view joins exactly the paired slots, as the query does, in the rows that pass the filters
    /// returned.
    pub fn align(&mut self) -> Result<Vec<Expr>, Refusal> {
        let mut filters = Vec::new();
        let mut compared = Vec::new();
        for mut join in std::mem::take(&mut self.view.side_joins) {
            let wanted = self.query.side_joins.iter().find(|wanted| wanted.slots == join.slots).map(|join| join.kind);
            let is_wanted_inner = join.slots.iter().all(|&slot| self.query.is_inner(slot));
            match (join.kind, wanted) {
                _ if join.slots.is_disjoint(self.paired) => {}
                (stored, Some(wanted)) if stored == wanted => compared.push(join.clone()),
                (JoinType::Left, Some(JoinType::LeftAnti)) => {
                    filters.push(self.marker(&join.slots, &join.on)?.is_null());
                    join.kind = JoinType::LeftAnti;
                    compared.push(join.clone());
                }
                (JoinType::Left, _) if is_wanted_inner || wanted == Some(JoinType::LeftSemi) => {
                    filters.push(self.presence(&join.slots, &join.on)?);
                    self.view.select.predicates.extend(join.on);
                    continue;
                }
                _ => return Err(Refusal::Joins),
            }
            self.view.side_joins.push(join);
        }

        for join in std::mem::take(&mut self.query.side_joins) {
            if join.slots.is_disjoint(self.paired) || compared.iter().any(|stored| stored.slots == join.slots) {
                self.query.side_joins.push(join);
            } else if join.slots.iter().all(|&slot| self.view.is_inner(slot)) && self.acts_as_inner(&join) {
                self.query.select.predicates.extend(join.on);
            } else {
                return Err(Refusal::Joins);
            }
        }
        self.drop_extra_leaves()?;
        self.compare_conditions().map(|()| filters)
    }

    /// A filter that drops the rows in which `slots` are padded, and no other that the query wants.
    pub fn presence(&self, slots: &Slots, premises: &[Expr]) -> Result<Expr, Refusal> {
        Ok(self.marker(slots, &[premises, &self.query.select.predicates].concat())?.is_not_null())
    }

    /// A stored column that is NULL where `slots` are padded, and is not where they pass `premises`.
    fn marker(&self, slots: &Slots, premises: &[Expr]) -> Result<Expr, Refusal> {
        let facts = Facts::new(premises);
        let stored = self.view.select.outputs.iter().zip(&self.columns.stored);
        let mut candidates =
            stored.filter_map(|(output, column)| Some((output, column.as_ref()?))).filter(|(output, _)| {
                is_null_with_its_columns(output) && Level::of(output) == Level::Row && slots_of(output).is_subset(slots)
            });
        let is_known = |output: &Expr| {
            output.try_as_col().is_some_and(|column| self.view.is_required(column))
                || facts.imply(&output.clone().is_not_null())
        };
        let is_verified = |output: &Expr| {
            let wanted = output.try_as_col().and_then(|column| Constraint::not_null(self.view, column));
            self.prover.rely_on(|known| Some(known) == wanted.as_ref()).is_some()
        };
        let known = candidates.clone().find(|(output, _)| is_known(output));
        let found = known.or_else(|| candidates.find(|(output, _)| is_verified(output)));
        found.map(|(_, column)| column.clone()).ok_or(Refusal::PaddedRows)
    }

    /// Two join conditions need agree only on the rows that the query keeps.
    fn compare_conditions(&self) -> Result<(), Refusal> {
        let on_inner_leaves = |predicate: &&Expr| slots_of(predicate).into_iter().all(|slot| self.query.is_inner(slot));
        let kept: Vec<Expr> = self.query.select.predicates.iter().filter(on_inner_leaves).cloned().collect();
        let implies = |given: &[Expr], needed: &[Expr]| self.prover.proves(&[&kept, given].concat(), needed);
        let agrees = |stored: &SideJoin| {
            let wanted = self.query.side_joins.iter().find(|wanted| wanted.slots == stored.slots);
            wanted.is_some_and(|wanted| {
                wanted.on.iter().all(|condition| slots_of(condition).is_subset(self.paired))
                    && implies(&stored.on, &wanted.on)
                    && implies(&wanted.on, &stored.on)
            })
        };
        if self.view.side_joins.iter().all(agrees) { Ok(()) } else { Err(Refusal::Joins) }
    }

    /// Whether the query gives the same answer with an inner join in place of this one.
    fn acts_as_inner(&self, join: &SideJoin) -> bool {
        let select = &self.query.select;
        let order = select.top.iter().flat_map(|top| &top.order).map(|key| &key.expr);
        let results = select.outputs.iter().chain(&select.having).chain(&select.qualify).chain(order);
        let ignores_duplicates =
            |call: &Expr| matches!(call, Expr::AggregateFunction(call) if rollup::ignores_duplicates(call));
        match join.kind {
            JoinType::LeftSemi => {
                select.keys.is_some() && find_aggregate_exprs(results).iter().all(ignores_duplicates)
                    || self.is_on_unique_key(self.query, join)
            }
            JoinType::Left => only(&join.slots).is_some_and(|slot| {
                let replaced = self.referrer(self.query, slot, &join.on);
                replaced.is_some_and(|replaced| join.on.iter().all(|condition| is_key_equality(condition, &replaced)))
            }),
            _ => false,
        }
    }

    fn is_on_unique_key(&self, block: &Block, join: &SideJoin) -> bool {
        let Some(slot) = only(&join.slots) else { return false };
        let fixes = |condition: &Expr, name: &str| {
            let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return false };
            [(left, right), (right, left)].into_iter().any(|(key, value)| {
                without_casts(key).try_as_col() == Some(&slot_column(slot, name)) && !slots_of(value).contains(&slot)
            })
        };
        let is_fixed = |known: &Constraint| {
            matches!(known, Constraint::Unique(key) if Some(&key.table) == block.leaves[slot].table()
                && key.columns.iter().all(|name| join.on.iter().any(|condition| fixes(condition, name))))
        };
        self.prover.rely_on(is_fixed).is_some()
    }

    /// For each key column of `slot`, the column of a foreign key that `conditions` equate it with.
    fn referrer(&self, block: &Block, slot: usize, conditions: &[Expr]) -> Option<HashMap<Column, Column>> {
        let facts = Facts::new(conditions);
        let canonical = |column: &Column| facts.canonical(&Expr::Column(column.clone()));
        let columns = |slot, key: &Key| key.columns.iter().map(|name| slot_column(slot, name)).collect::<Vec<_>>();
        // A padded row has a NULL key, and so no partner.
        let children = (0..block.leaves.len()).filter(|&child| child != slot && block.is_inner(child));
        children.into_iter().find_map(|child_slot| {
            let pairs = |child, parent| columns(slot, parent).into_iter().zip(columns(child_slot, child));
            let is_followed = |known: &Constraint| {
                matches!(known, Constraint::Foreign { child, parent }
                    if Some(&parent.table) == block.leaves[slot].table()
                        && Some(&child.table) == block.leaves[child_slot].table()
                        && columns(slot, parent).iter().map(canonical).eq(columns(child_slot, child).iter().map(canonical)))
            };
            match self.prover.rely_on(is_followed)? {
                Constraint::Foreign { child, parent } => Some(pairs(child, parent).collect()),
                _ => None,
            }
        })
    }

    /// Leaf first: a table can go once no remaining condition reads it.
    fn drop_extra_leaves(&mut self) -> Result<(), Refusal> {
        let mut extra: Vec<usize> = (self.query.leaves.len()..self.view.leaves.len()).collect();
        while let Some(&first) = extra.first() {
            let Some(position) = extra.iter().position(|&slot| self.drop_left_join(slot) || self.drop_parent(slot))
            else {
                let table = self.view.leaves[first].table().map(ToString::to_string);
                return Err(Refusal::ExtraTable(table.unwrap_or_default()));
            };
            extra.remove(position);
        }
        Ok(())
    }

    fn drop_left_join(&mut self, slot: usize) -> bool {
        let Block { side_joins, select, .. } = &*self.view;
        let Some(position) = side_joins.iter().position(|join| join.slots.contains(&slot)) else { return false };
        let join = &side_joins[position];
        let others = side_joins.iter().filter(|other| other.slots != join.slots).flat_map(|other| &other.on);
        let is_read = others.chain(&select.predicates).any(|condition| slots_of(condition).contains(&slot));
        let can_go = !is_read && join.kind == JoinType::Left && self.is_on_unique_key(self.view, join);
        if can_go {
            self.view.side_joins.remove(position);
        }
        can_go
    }

    fn drop_parent(&mut self, slot: usize) -> bool {
        let Some(replaced) = self.referrer(self.view, slot, &self.view.select.predicates) else { return false };
        let is_key = |known: &Constraint| {
            matches!(known, Constraint::Unique(key) if Some(&key.table) == self.view.leaves[slot].table()
                && key.columns.iter().all(|name| replaced.contains_key(&slot_column(slot, name))))
        };
        if !self.view.is_inner(slot) || self.prover.rely_on(is_key).is_none() {
            return false;
        }
        let mut view = self.view.clone();
        view.select.predicates.retain(|predicate| !is_key_equality(predicate, &replaced));
        view.replace_columns(|column| Expr::Column(replaced.get(column).unwrap_or(column).clone()));
        let mut conditions = view.select.predicates.iter().chain(view.side_joins.iter().flat_map(|join| &join.on));
        let is_filtered =
            conditions.any(|condition| condition.column_refs().into_iter().any(|column| slot_of(column) == slot));
        if !is_filtered {
            *self.view = view;
        }
        !is_filtered
    }
}

fn only(slots: &Slots) -> Option<usize> {
    slots.first().copied().filter(|_| slots.len() == 1)
}

fn is_key_equality(condition: &Expr, referrers: &HashMap<Column, Column>) -> bool {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else { return false };
    let (Some(left), Some(right)) = (left.try_as_col(), right.try_as_col()) else { return false };
    referrers.get(left) == Some(right) || referrers.get(right) == Some(left)
}
