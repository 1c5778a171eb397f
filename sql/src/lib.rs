//! The dialects of StarRocks and Trino: text to statements, and queries to logical plans.
//!
//! `bind` builds the structure of a plan, and asks `starrocks` or `trino` what each literal, operator and function means.
//! The crate does no I/O and runs nothing: its caller supplies every table, already pinned.

mod bind;
mod call;
mod files;
mod foreign;
mod lexed;
mod limits;
mod load;
mod nested;
pub mod outline;
mod parser;
mod past;
mod query;
mod rollup;
mod scanner;
mod starrocks;
pub mod statement;
mod table_statement;
#[cfg(test)]
mod tests;
mod trino;
mod typed;
mod volume;

pub use bind::{Bound, Context, InsertedValue, Parameter, Relation, Relations, bind, bind_expression, bind_values};
pub use files::FilesCall;
pub use foreign::foreign_tables;
pub use lexed::{Lexed, Literal, SentStatement, lex, refuse_signs_as_comment, split_statements};
pub use load::*;
pub use parser::{Argument, ExecutedStatement, TrinoCommand, TrinoListing};
pub use query::{Query, Scope, StoredQuery};
pub use rollup::{RollupClause, RollupStatement};
pub use starrocks::parse_value;
pub use statement::*;
pub use table_statement::*;
pub use trino::{Type as TrinoType, overloads as trino_overloads};
pub use volume::{CreateVolume, VolumeAction, VolumeStatement};
