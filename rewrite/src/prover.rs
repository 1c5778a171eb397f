//! Proves what one attempt at a rewrite needs, and notes what that rested on: a call's arguments, and verified keys.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use hydrofoil_functions::parameters;

use crate::Constraint;
use crate::facts::Facts;
use crate::periods::Bound;

/// Bounds the search when tables are joined many times, in parts within parts.
const MAX_PAIRINGS: usize = 720;

/// Something that a rewrite relied on, and that other arguments might break.
#[derive(Debug, Clone)]
pub struct Guard(Claim);

#[derive(Debug, Clone)]
enum Claim {
    /// With `is_implied` false, it only keeps a plan from the calls for which there is a better one.
    Implication {
        premises: Vec<Expr>,
        conclusion: Expr,
        is_implied: bool,
    },
    BetweenPeriods(Bound),
}

pub(crate) struct Prover<'a> {
    arguments: &'a [ScalarValue],
    pub constraints: &'a [Constraint],
    pub guards: RefCell<Vec<Guard>>,
    pub relied_on: RefCell<BTreeSet<Constraint>>,
    pairings_left: &'a Cell<usize>,
}

impl Guard {
    pub fn holds(&self, arguments: &[ScalarValue]) -> bool {
        match &self.0 {
            Claim::Implication { premises, conclusion, is_implied } => {
                let filled = |expression: &Expr| parameters::substitute(expression.clone(), arguments);
                let premises: Result<Vec<Expr>, _> = premises.iter().map(filled).collect();
                matches!((premises, filled(conclusion)), (Ok(premises), Ok(conclusion))
                    if Facts::new(&premises).imply(&conclusion) == *is_implied)
            }
            Claim::BetweenPeriods(bound) => bound.is_between_periods(arguments),
        }
    }
}

impl<'a> Prover<'a> {
    pub fn budget() -> Cell<usize> {
        Cell::new(MAX_PAIRINGS)
    }

    pub fn new(arguments: &'a [ScalarValue], constraints: &'a [Constraint], pairings_left: &'a Cell<usize>) -> Self {
        Self { arguments, constraints, guards: RefCell::default(), relied_on: RefCell::default(), pairings_left }
    }

    pub fn arguments(&self) -> &[ScalarValue] {
        self.arguments
    }

    /// One for the next pairing, unless too many have been tried. What it notes counts once it is adopted.
    pub fn branch(&self) -> Option<Self> {
        self.pairings_left.set(self.pairings_left.get().checked_sub(1)?);
        Some(Self::new(self.arguments, self.constraints, self.pairings_left))
    }

    pub fn adopt(&self, branch: Self) {
        self.guards.borrow_mut().extend(branch.guards.into_inner());
        self.relied_on.borrow_mut().extend(branch.relied_on.into_inner());
    }

    pub fn proves(&self, premises: &[Expr], conclusions: &[Expr]) -> bool {
        self.unproven(premises, conclusions).is_empty()
    }

    /// Those of `conclusions` that do not follow.
    pub fn unproven(&self, premises: &[Expr], conclusions: &[Expr]) -> Vec<Expr> {
        if conclusions.is_empty() {
            return Vec::new();
        }
        let facts = Facts::new(premises);
        let follows = |conclusion: &Expr| facts.imply(conclusion) || self.guard_implication(premises, conclusion, true);
        conclusions.iter().filter(|conclusion| !follows(conclusion)).cloned().collect()
    }

    /// Whether the claim is true for this call's arguments, in which case later calls must show it too.
    pub fn guard_implication(&self, premises: &[Expr], conclusion: &Expr, is_implied: bool) -> bool {
        !self.arguments.is_empty()
            && self.guard(Claim::Implication {
                premises: premises.to_vec(),
                conclusion: conclusion.clone(),
                is_implied,
            })
    }

    pub fn is_between_periods(&self, bound: Bound) -> bool {
        bound.is_between_periods(&[]) || self.guard(Claim::BetweenPeriods(bound))
    }

    /// Whether no row passes all of `predicates` in this call. No answer may depend on it, so it leaves no guard.
    pub fn contradict(&self, predicates: &[Expr]) -> bool {
        let filled =
            predicates.iter().filter_map(|predicate| parameters::substitute(predicate.clone(), self.arguments).ok());
        Facts::new(&filled.collect::<Vec<_>>()).are_contradictory()
    }

    /// Whether some verified constraint passes the test.
    pub fn rely_on(&self, test: impl Fn(&Constraint) -> bool) -> Option<&'a Constraint> {
        let found = self.constraints.iter().find(|constraint| test(constraint))?;
        self.relied_on.borrow_mut().insert(found.clone());
        Some(found)
    }

    fn guard(&self, claim: Claim) -> bool {
        let guard = Guard(claim);
        let holds = guard.holds(self.arguments);
        self.guards.borrow_mut().extend(holds.then_some(guard));
        holds
    }
}
