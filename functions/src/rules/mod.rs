//! Stand-ins for those of DataFusion's optimiser rules that can change an answer.

mod dependent;
mod equijoin;
mod filters;
mod simplify;

use std::sync::Arc;

use datafusion::logical_expr::{Expr, lit};
use datafusion::optimizer::{Optimizer, OptimizerRule};

pub use dependent::{has_dependent_subquery, marked_dependent};
pub use simplify::simplified;

/// Every optimiser that runs on a user's plan is made through this.
pub fn sound_optimizer(mut rules: Vec<Arc<dyn OptimizerRule + Send + Sync>>) -> Optimizer {
    let stand_ins: [Arc<dyn OptimizerRule + Send + Sync>; 3] =
        [Arc::new(simplify::Simplify), Arc::new(equijoin::ExtractPlainKeys), Arc::new(filters::PushDownSafeFilters)];
    for stand_in in stand_ins {
        rules.iter_mut().filter(|rule| rule.name() == stand_in.name()).for_each(|rule| *rule = Arc::clone(&stand_in));
    }
    Optimizer::with_rules(rules)
}

/// An OR as a balanced tree, since rules recurse through it.
pub fn any_of(mut cases: Vec<Expr>) -> Expr {
    match cases.len() {
        0 | 1 => cases.pop().unwrap_or(lit(false)),
        count => {
            let later = cases.split_off(count / 2);
            any_of(cases).or(any_of(later))
        }
    }
}
