//! Conditions on one table that follow from conditions on several.

use std::collections::{BTreeMap, HashSet};

use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use super::expression::{Columns, as_column, as_equality, column, ids_of, replaced};
use super::facts::may_fail;
use super::tree::{Id, Ids};

/// At one join. Each of many equal columns would otherwise get the conditions of all the others.
const MOST_COPIES: usize = 500;

/// `a = b AND a > 5` gives `b > 5`. Only new conditions are returned.
pub fn on_equal_columns(tests: &[&Expr], columns: &Columns) -> Vec<Expr> {
    let mut equals: BTreeMap<Id, Vec<Id>> = BTreeMap::new();
    for (left, _, right) in tests.iter().filter_map(|test| as_equality(test)) {
        if let (Some(left), Some(right)) = (as_column(left).filter(|id| columns.is_exact(*id)), as_column(right)) {
            equals.entry(left).or_default().push(right);
            equals.entry(right).or_default().push(left);
        }
    }
    if equals.is_empty() {
        return Vec::new();
    }
    let (known, mut derived): (HashSet<&Expr>, _) = (tests.iter().copied().collect(), Vec::new());
    let mut copied = HashSet::new();
    for test in tests {
        let [id] = Vec::from_iter(ids_of(test))[..] else { continue };
        if copied.len() > MOST_COPIES {
            break;
        }
        if !equals.contains_key(&id) || test.is_volatile() || copied.contains(*test) {
            continue;
        }
        let (mut class, mut pending) = (Ids::new(), vec![id]);
        while let Some(next) = pending.pop() {
            if class.insert(next) {
                pending.extend(&equals[&next]);
            }
        }
        let copies = class.into_iter().map(|other| replaced((*test).clone(), |_| Some(column(other))));
        let copies = copies.filter(|copy| copied.insert(copy.clone()));
        derived.extend(copies.filter(|copy| !known.contains(copy) && !may_fail(copy, columns)));
    }
    derived
}

/// `(a = 1 AND b = 2) OR (a = 3 AND b = 4)` gives `a = 1 OR a = 3`.
pub fn on_these_columns(test: &Expr, ids: &Ids, columns: &Columns) -> Option<Expr> {
    fn part(test: &Expr, ids: &Ids, columns: &Columns) -> Option<Expr> {
        match test {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
                Some(part(left, ids, columns)?.or(part(right, ids, columns)?))
            }
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
                [left, right].into_iter().filter_map(|side| part(side, ids, columns)).reduce(Expr::and)
            }
            _ => {
                let used = ids_of(test);
                (!used.is_empty() && used.is_subset(ids) && !may_fail(test, columns)).then(|| test.clone())
            }
        }
    }
    let is_alternative = matches!(test, Expr::BinaryExpr(BinaryExpr { op: Operator::Or, .. }));
    is_alternative.then(|| part(test, ids, columns)).flatten()
}
