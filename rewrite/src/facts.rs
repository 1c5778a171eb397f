//! What follows from a list of predicates being true. It may miss an implication, and never claims a false one.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::utils::{split_binary, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, Operator};

use crate::domain::Domain;

/// An OR of more arms than this is not reasoned about arm by arm.
const MAX_CASES: usize = 32;

#[derive(Clone, Default)]
pub(crate) struct Facts {
    /// For each column that equals others, the least of them.
    representatives: HashMap<Column, Column>,
    predicates: HashSet<Expr>,
    domains: HashMap<Expr, Domain>,
}

impl Facts {
    pub fn new<'a>(premises: impl IntoIterator<Item = &'a Expr> + Clone) -> Self {
        let mut facts = Self::default();
        for premise in premises.clone() {
            if let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = premise
                && let (Expr::Column(left), Expr::Column(right)) = (left.as_ref(), right.as_ref())
            {
                facts.equate(left, right);
            }
        }
        for premise in premises {
            facts.learn(facts.canonical(premise));
        }
        facts
    }

    /// One spelling for expressions that are equal wherever the premises hold.
    pub fn canonical(&self, expression: &Expr) -> Expr {
        let respell = |node: Expr| {
            Ok(Transformed::yes(match node {
                Expr::Column(column) => Expr::Column(self.representatives.get(&column).cloned().unwrap_or(column)),
                Expr::Literal(value, _) => Expr::Literal(value, None),
                Expr::Cast(cast) => Expr::Cast(Cast::new(cast.expr, cast.field.data_type().clone())),
                Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
                    match mirrored(op).filter(|_| rank(&left) > rank(&right)) {
                        Some(op) => Expr::BinaryExpr(BinaryExpr::new(right, op, left)),
                        None => Expr::BinaryExpr(BinaryExpr::new(left, op, right)),
                    }
                }
                Expr::ScalarFunction(mut call) if hydrofoil_functions::is_commutative(&call.func) => {
                    call.args.sort_by_cached_key(rank);
                    Expr::ScalarFunction(call)
                }
                other => other,
            }))
        };
        expression.clone().transform_up(respell).expect("the closure does not fail").data
    }

    pub fn imply(&self, conclusion: &Expr) -> bool {
        let conclusion = self.canonical(conclusion);
        let in_every_case = |premise: &Expr| {
            let arms = split_binary(premise, Operator::Or);
            (2..=MAX_CASES).contains(&arms.len())
                && arms.into_iter().all(|arm| {
                    let mut case = self.clone();
                    split_conjunction(arm).into_iter().for_each(|conjunct| case.learn(conjunct.clone()));
                    case.show(&conclusion)
                })
        };
        self.show(&conclusion) || self.predicates.iter().any(in_every_case)
    }

    /// Whether no row can pass all the premises.
    pub fn are_contradictory(&self) -> bool {
        let is_also_null = |subject: &Expr| self.predicates.contains(&subject.clone().is_null());
        self.domains.iter().any(|(subject, domain)| domain.is_empty() || is_also_null(subject))
    }

    fn show(&self, conclusion: &Expr) -> bool {
        let by_domain =
            |(subject, wanted)| self.domains.get(subject).is_some_and(|known: &Domain| known.is_within(&wanted));
        if self.predicates.contains(conclusion) || Domain::of(conclusion).is_some_and(by_domain) {
            return true;
        }
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = conclusion else { return false };
        match op {
            Operator::And => self.show(left) && self.show(right),
            Operator::Or => self.show(left) || self.show(right),
            _ => false,
        }
    }

    fn learn(&mut self, premise: Expr) {
        if let Some((subject, domain)) = Domain::of(&premise) {
            self.narrow(subject, &domain);
        } else if let Expr::BinaryExpr(BinaryExpr { left, op, right }) = &premise
            && matches!(
                op,
                Operator::Eq | Operator::NotEq | Operator::Lt | Operator::LtEq | Operator::Gt | Operator::GtEq
            )
        {
            self.narrow(left, &Domain::not_null());
            self.narrow(right, &Domain::not_null());
        }
        self.predicates.insert(premise);
    }

    fn narrow(&mut self, subject: &Expr, domain: &Domain) {
        let known = self.domains.entry(subject.clone()).or_insert_with(Domain::not_null);
        *known = known.intersect(domain);
        let operands = match subject {
            Expr::Cast(cast) => std::slice::from_ref(cast.expr.as_ref()),
            Expr::ScalarFunction(call) if hydrofoil_functions::is_strict(&call.func) => &call.args,
            _ => &[],
        };
        operands.iter().for_each(|operand| self.narrow(operand, &Domain::not_null()));
    }

    fn equate(&mut self, left: &Column, right: &Column) {
        let mut class_of =
            |column: &Column| self.representatives.entry(column.clone()).or_insert_with(|| column.clone()).clone();
        let (left, right) = (class_of(left), class_of(right));
        let (kept, merged) = if left < right { (left, right) } else { (right, left) };
        self.representatives.values_mut().filter(|class| **class == merged).for_each(|class| *class = kept.clone());
    }
}

/// Any fixed order will do, so long as constants go last.
fn rank(expression: &Expr) -> (bool, u64) {
    let is_constant = matches!(expression, Expr::Literal(..) | Expr::Placeholder(_));
    (is_constant, BuildHasherDefault::<DefaultHasher>::new().hash_one(expression))
}

fn mirrored(operator: Operator) -> Option<Operator> {
    use Operator::*;
    match operator {
        Lt | LtEq | Gt | GtEq => operator.swap(),
        Eq | NotEq | IsDistinctFrom | IsNotDistinctFrom | And | Or | Plus | Multiply => Some(operator),
        _ => None,
    }
}
