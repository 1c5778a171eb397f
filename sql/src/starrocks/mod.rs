//! What StarRocks means by a literal, an operator, a type or a function. Nothing here knows of tables or clauses.

pub mod aggregates;
mod arrays;
pub mod coercion;
pub mod composite;
mod encodings;
pub mod functions;
pub mod json;
pub mod literal;
pub mod operators;
pub mod time;
pub mod types;

pub use literal::parse_value;

/// NULL sorts before every value.
pub fn nulls_first(is_ascending: bool) -> bool {
    is_ascending
}
