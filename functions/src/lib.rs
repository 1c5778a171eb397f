//! Dialect-neutral types, casts, scalar functions and aggregates.
//!
//! Each function has one meaning, and overflow is always an error. The crate knows no SQL text, dialect or session:
//! a dialect chooses among these functions and gives them arguments of the types that they state.

#[macro_use]
pub mod simd;

pub mod aggregate;
mod cast;
pub mod origin;
pub mod parameters;
pub mod parse;
pub mod recipe;
pub mod rollup;
pub mod rules;
pub mod scalar;
pub mod sets;
pub mod text;
pub mod types;

use datafusion::logical_expr::ScalarUDF;

pub use cast::{cast, cast_array, cast_exactly, cast_target, cast_value, reads_times, with_casts_in_zone};
pub use types::type_name;

/// Whether swapping the two arguments never changes the result or its type.
pub fn is_commutative(function: &ScalarUDF) -> bool {
    use scalar::Arithmetic::{Add, Multiply};
    [Add, Multiply].iter().any(|operation| *operation.function() == *function)
}

/// Whether any NULL argument makes the result NULL.
pub fn is_strict(function: &ScalarUDF) -> bool {
    function.inner().is_strict()
}
