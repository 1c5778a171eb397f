//! Writes literals back as SQL, and a query with other literals.

use hydrofoil_conf::{Dialect, Variables};

use crate::scanner::{Kind, Scanner};
use crate::{Literal, Query};

/// As it is read back under the `sql_mode` of `variables`.
pub fn write_literal(literal: &Literal, variables: &Variables) -> String {
    match literal {
        Literal::Null => "NULL".to_owned(),
        Literal::Bool(truth) => truth.to_string(),
        Literal::Number(digits) if digits.starts_with('-') => format!("({digits})"),
        Literal::Number(digits) => digits.clone(),
        Literal::Float(number) => format!("({number:e})"),
        Literal::Text(text) if variables.has_sql_mode("NO_BACKSLASH_ESCAPES") => {
            format!("'{}'", text.replace('\'', "''"))
        }
        Literal::Text(text) => format!("'{}'", text.replace('\\', "\\\\").replace('\'', "''")),
        Literal::Bytes(bytes) => format!("x'{}'", hex::encode(bytes)),
        Literal::Date(date) if variables.dialect() == Dialect::Trino => format!("DATE '{date}'"),
        Literal::DateTime(at) if variables.dialect() == Dialect::Trino => format!("TIMESTAMP '{at}'"),
        Literal::Date(date) => format!("'{date}'"),
        Literal::DateTime(at) => format!("'{at}'"),
    }
}

impl Query {
    /// Its text without comments, and with what `write` gives for each literal or `?`, by its place and value.
    pub fn with_literals(&self, mut write: impl FnMut(usize, &Literal) -> String) -> String {
        let (lexed, text) = (self.lexed(), self.text());
        let (mut written, mut end) = (String::with_capacity(text.len()), 0);
        for lexeme in Scanner::new(text, lexed.mode()) {
            let is_literal = matches!(lexeme.kind, Kind::Number | Kind::Text | Kind::Bytes | Kind::Placeholder);
            let index = lexed.literal_at(self.start() + lexeme.start).filter(|_| is_literal);
            if lexeme.start > end || is_literal {
                written.push(' ');
            }
            match index {
                Some(index) => written.extend([write(index, &lexed.literals()[index]).as_str(), " "]),
                None => written.push_str(lexeme.text(text)),
            }
            end = lexeme.end;
        }
        written
    }
}
