//! Takes a query apart into the pieces of SQL from which a view for it can be written.
//!
//! CTEs, derived tables and logical views are inlined, and every name is spelt out, so that two queries over the same
//! joins give the same text. An outline is only a proposal: the matcher alone decides what a view may answer.

mod expressions;
mod joins;
mod lifting;
mod selects;
mod writing;

use hydrofoil_conf::{Error, Result, Variables};

pub use self::writing::write_literal;
use crate::{Query, Relations, Scope};

#[derive(Debug, Default)]
pub struct Outline {
    pub parts: Vec<Part>,
    /// Each literal or `?` that a filter compares with, by its place among the literals, and what it is compared with.
    pub compared: Vec<(usize, String)>,
    /// Why some parts were left out.
    pub obstacles: Vec<&'static str>,
}

/// A select-project-join-group part that reads only tables.
#[derive(Debug, Clone)]
pub struct Part {
    pub source: Source,
    pub is_grouped: bool,
    /// What it groups by, or else the columns that it reads.
    pub keys: Vec<Term>,
    /// What its filters test. Those of the queries around it count too.
    pub filters: Vec<(Term, Test)>,
    pub aggregates: Vec<Aggregate>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    /// The FROM clause, without the keyword.
    pub joins: String,
    /// The filters that have no value to vary, such as `a < b`.
    pub conditions: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Term {
    pub text: String,
    /// For a column that stores it.
    pub name: String,
    /// Empty if it is itself a column.
    pub columns: Vec<Term>,
}

/// In the order in which they belong in a sort key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Test {
    Equality,
    List,
    Range,
    Other,
}

#[derive(Debug, Clone)]
pub struct Aggregate {
    pub call: Term,
    /// The arguments, if repeated values of them do not count.
    pub distinct: Vec<Term>,
}

/// `query` must bind under `scope` and `read_with`. The pieces are written for the `sql_mode` of `written_for`.
pub fn outline(
    query: &Query,
    scope: &Scope,
    read_with: &Variables,
    written_for: &Variables,
    relations: &dyn Relations,
) -> Result<Outline> {
    if query.dialect() != written_for.dialect() {
        return Err(Error::unsupported("a view is written in the dialect of its query; SET sql_dialect to that one"));
    }
    selects::Outliner::new(relations, read_with.time_zone(), written_for).run(query, scope)
}

impl Source {
    /// `FROM ...`, with `WHERE ...` if there are conditions.
    pub fn clauses(&self, more_conditions: &[String]) -> String {
        match [&self.conditions, more_conditions].concat().join(" AND ").as_str() {
            "" => format!("FROM {}", self.joins),
            conditions => format!("FROM {}\nWHERE {conditions}", self.joins),
        }
    }
}
