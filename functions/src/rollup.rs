//! How an aggregate of several groups follows from the value that a view stored for each.

use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::AggregateFunction;

use crate::aggregate::{self, Step, Summary};
use crate::scalar;

/// Stored with each state column. Raise it when a state's layout or meaning changes, and views are rebuilt.
pub const STATE_VERSION: u32 = 1;

pub struct Merge {
    pub aggregate: Expr,
    /// The aggregate is NULL over no groups, where the answer is 0.
    pub is_count: bool,
}

/// An aggregate that merges, to store beside one that does not.
pub struct State {
    pub call: AggregateFunction,
    /// Gives the other's value from this one's.
    pub read: fn(Expr) -> Expr,
}

/// `None` if the values of the parts do not determine the value of the whole.
pub fn merge(call: &AggregateFunction, stored: Expr) -> Option<Merge> {
    let function = match call.func.name() {
        "min" | "max" | "any_value" | "bool_and" | "bool_or" | "bit_and" | "bit_or" => call.func.clone(),
        "sum" | "count" if !call.params.distinct => aggregate::sum(),
        _ => match Summary::of(&call.func)? {
            // Only its capped form is stored.
            (summary, Step::Collect) if summary.is_unbounded() => return None,
            (summary, _) => summary.function(Step::Merge),
        },
    };
    Some(Merge { aggregate: function.call(vec![stored]), is_count: call.func.name() == "count" })
}

/// The state's function may still refuse the argument's type.
pub fn state_of(call: &AggregateFunction) -> Option<State> {
    let (summary, read): (_, fn(Expr) -> Expr) = match (call.func.name(), call.params.distinct) {
        ("count", true) => (Summary::ValueSet, |state| scalar::value_set_size().call(vec![state])),
        ("var_pop", false) => (Summary::Moments, |state| scalar::population_variance().call(vec![state])),
        ("var", false) => (Summary::Moments, |state| scalar::sample_variance().call(vec![state])),
        ("stddev_pop", false) => (Summary::Moments, |state| scalar::population_deviation().call(vec![state])),
        ("stddev", false) => (Summary::Moments, |state| scalar::sample_deviation().call(vec![state])),
        _ => match Summary::of(&call.func)? {
            (summary, Step::Collect) if summary.is_unbounded() => (summary, |state| state),
            _ => return None,
        },
    };
    let mut call = call.clone();
    call.func = summary.function(if summary.is_unbounded() { Step::CollectCapped } else { Step::Collect });
    call.params.distinct = false;
    Some(State { call, read })
}

/// Whether it is a state that is NULL for a group with too many values, and then says nothing.
pub fn is_capped(state: &Expr) -> bool {
    matches!(state, Expr::AggregateFunction(call) if matches!(Summary::of(&call.func), Some((_, Step::CollectCapped))))
}

/// The same state without its cap, for one that is not to be stored.
pub fn uncapped(mut state: Expr) -> Expr {
    if let Expr::AggregateFunction(call) = &mut state
        && let Some((summary, Step::CollectCapped)) = Summary::of(&call.func)
    {
        call.func = summary.function(Step::Collect);
    }
    state
}

/// Whether repeating a row changes nothing, so that it can be computed from a view's keys.
pub fn ignores_duplicates(call: &AggregateFunction) -> bool {
    call.params.distinct
        || matches!(call.func.name(), "min" | "max" | "any_value" | "bool_and" | "bool_or" | "bit_and" | "bit_or")
        || matches!(Summary::of(&call.func), Some((Summary::ValueSet | Summary::Hashes | Summary::Bitmap, _)))
}
