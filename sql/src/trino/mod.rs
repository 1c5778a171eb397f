//! What Trino means by a literal, an operator, a type or a function. Nothing here knows of tables or clauses.
//!
//! Invariant: each value and each type is the one that Trino 434 gives, or an error. Where the meaning is StarRocks',
//! so is the expression, and a view made in one dialect then serves the other.

pub mod aggregates;
pub mod casts;
mod collections;
mod format;
pub mod functions;
pub mod json;
pub mod literal;
mod numbers;
pub mod operators;
mod signature;
mod strings;
pub mod time;
mod types;

use std::sync::Arc;

use datafusion::logical_expr::{Expr, ScalarUDF};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar;

pub use self::types::Type;
use crate::typed::Typed;

/// The rules that depend on the session.
#[derive(Clone, Copy)]
pub struct Trino<'a> {
    /// The zone of a timestamp that has none.
    pub zone: &'a str,
}

impl<'a> Trino<'a> {
    pub fn of(context: &crate::Context<'a>) -> Self {
        Self { zone: time::canonical_zone(context.variables.time_zone().name()) }
    }
}

/// Each overload's name, its parameters, and whether it is an aggregate or a window function.
pub fn overloads() -> impl Iterator<Item = (&'static str, &'static str, bool)> {
    let scalars = functions::all().map(|(names, parameters, _)| (names, *parameters, false));
    let all = scalars.chain(aggregates::FUNCTIONS.iter().map(|(names, parameters, _)| (names, *parameters, true)));
    all.flat_map(|(names, parameters, is_of_rows)| names.split(' ').map(move |name| (name, parameters, is_of_rows)))
}

fn call<const N: usize>(function: Arc<ScalarUDF>, args: [Typed; N]) -> Result<Typed> {
    Typed::call(function, args.into())
}

fn integer(number: i64) -> Typed {
    Typed::literal(number)
}

/// The value, and an error for a row in which it `is_wrong`.
fn unless(is_wrong: Expr, message: &str, value: Typed) -> Result<Typed> {
    let declared = value.sql_type();
    Ok(call(scalar::unless(), [Typed::text(message), Typed::boolean(is_wrong), value])?.declared_as(declared))
}

pub fn refusal(construct: impl std::fmt::Display) -> Error {
    let construct = construct.to_string();
    Error::unsupported(format!("{construct:.120} is not supported in Trino's dialect; docs/trino-sql.md lists what is"))
}
