//! The views of Hive, Spark and Trino.
//!
//! Trino's are bound by its own front end. The text of the others goes through the StarRocks parser and binder, under
//! rules that admit only the forms that mean the same in both dialects or can be translated exactly. Each rule is an
//! allow-list: a form that no rule names is refused.
//!
//! Invariant: each value is the one that the engine gives, or an error. What is an error there is one here.

mod functions;
mod operators;
mod syntax;
mod text;
mod types;

use std::fmt::Display;

use arrow::datatypes::{DataType, Schema};
use hydrofoil_conf::{Error, ForeignView, PADDED_COLUMN, Result, TableName, TimeZone, Variables, ViewEngine};
use hydrofoil_functions::scalar;
use hydrofoil_functions::types::children;

pub use self::syntax::has_wildcard;
use crate::typed::Typed;
use crate::{Query, Scope, Statement, lex};

/// Every table or view that it names, once each.
pub fn foreign_tables(view: &ForeignView) -> Result<Vec<TableName>> {
    let tables = parse(view).and_then(|query| query.tables(&scope(view), &TimeZone::default()));
    tables.map_err(|error| error.context(format_args!("in view `{}`", view.name)))
}

/// The names in the result are in lower case, and have no catalog.
pub fn parse(view: &ForeignView) -> Result<Query> {
    let lexed = match view.engine {
        ViewEngine::Trino => lex(&view.text, &settings("sql_dialect", "trino")?),
        engine => lex(&text::respelled(&view.text, engine)?, &settings("sql_mode", text::SQL_MODE)?),
    };
    let parsed = lexed.and_then(|lexed| lexed.parse()).map_err(|error| {
        let (engine, cause) = (view.engine, error.message);
        Error::unsupported(format!("this {engine:?} SQL is not supported ({cause}); {ADVICE}"))
    });
    match parsed? {
        Statement::Query(query) => query.rewritten(|query| syntax::admit(query, view)),
        _ => Err(refusal(view.engine, "a statement that is not a query")),
    }
}

pub fn scope(view: &ForeignView) -> Scope {
    Scope::new(&view.name.catalog, view.default_database.as_deref().map(str::to_lowercase).as_deref())
}

/// What the expressions of one view mean, for a reader in `zone`.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub view: &'a ForeignView,
    pub zone: &'a TimeZone,
}

impl Rules<'_> {
    pub fn is(&self, engine: ViewEngine) -> bool {
        self.view.engine == engine
    }

    pub fn refuse<T>(&self, construct: impl Display) -> Result<T> {
        Err(refusal(self.view.engine, construct))
    }

    /// Where NULL sorts if a key does not say.
    pub fn nulls_first(&self, is_ascending: bool) -> Result<bool> {
        // Hive 4 reversed it.
        if self.is(ViewEngine::Hive) {
            self.refuse("ORDER BY without NULLS FIRST or NULLS LAST")
        } else {
            Ok(is_ascending)
        }
    }

    /// A column that Trino reads in a precision that its settings choose. `query` is the view's own.
    pub fn in_any_precision(&self, query: &Query, name: &str, column: Typed) -> Result<Typed> {
        fn has_timestamps(data_type: &DataType) -> bool {
            matches!(data_type, DataType::Timestamp(..))
                || children(data_type).iter().any(|child| has_timestamps(child.data_type()))
        }
        match &column.data_type {
            DataType::Timestamp(..) => {
                let declared = column.sql_type().with_digits(3);
                Ok(Typed::call(scalar::whole_milliseconds(), vec![column, Typed::text(name)])?.declared_as(declared))
            }
            nested if has_timestamps(nested) && syntax::may_read(query, name) => {
                self.refuse(format_args!("a timestamp inside the column `{name}`"))
            }
            _ => Ok(column),
        }
    }

    /// Instants are read on the reader's clock, so `construct` is right only if that is the view's.
    pub fn require_own_zone(&self, construct: impl Display) -> Result<()> {
        let is_utc = |name: &str| ["UTC", "Etc/UTC", "GMT", "Z", "+00:00"].contains(&name);
        match &self.view.time_zone {
            Some(own) if own != self.zone.name() && !(is_utc(own) && is_utc(self.zone.name())) => {
                Err(Error::unsupported(format!(
                    "{construct} depends on the view's time zone, and this session is in {}; run SET time_zone = '{own}'",
                    self.zone
                )))
            }
            _ => Ok(()),
        }
    }
}

/// Each engine pads and compares CHAR(n) in its own way.
pub fn refuse_padded_columns(query: &Query, table: &Schema) -> Result<()> {
    let mut padded = table.fields().iter().filter(|field| field.metadata().contains_key(PADDED_COLUMN));
    match padded.find(|field| syntax::may_read(query, field.name())) {
        Some(field) => Err(Error::unsupported(format!(
            "the CHAR column `{}` is not supported in a view of Hive's or Spark's; define the view again with CREATE VIEW",
            field.name()
        ))),
        None => Ok(()),
    }
}

const ADVICE: &str = "keep to what docs/metastore-views.md lists, or define the view again with CREATE VIEW";

fn refusal(engine: ViewEngine, construct: impl Display) -> Error {
    let construct = construct.to_string();
    Error::unsupported(format!("{construct:.120} is not supported in a {engine:?} view; {ADVICE}"))
}

fn settings(name: &str, value: &str) -> Result<Variables> {
    let mut variables = Variables::new(TimeZone::default());
    variables.set(name, Some(value))?;
    Ok(variables)
}
