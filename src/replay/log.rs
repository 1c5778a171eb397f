//! Reads a query log. Only queries are kept, since the baseline is likely to be in production.

use std::path::Path;

use anyhow::{Context, Result};
use hydrofoil_conf::{TimeZone, Variables};
use hydrofoil_server::Script;
use hydrofoil_session::lex;
use serde_json::Value;

#[derive(Clone)]
pub struct Logged {
    pub line: usize,
    pub text: String,
    pub catalog: Option<String>,
    pub schema: Option<String>,
    pub is_ordered: bool,
}

/// The queries, and the number of other statements.
pub fn read(path: &Path, catalog: &Option<String>, schema: &Option<String>) -> Result<(Vec<Logged>, usize)> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = text.trim_start_matches('\u{feff}');
    let mut variables = Variables::new(TimeZone::default());
    variables.set("sql_dialect", Some("trino"))?;
    let statements = if text.trim_start().starts_with('{') { json_lines(text)? } else { script(text, &variables) };

    let (count, mut queries) = (statements.len(), Vec::new());
    let (mut catalog, mut schema) = (catalog.clone(), schema.clone());
    for statement in statements {
        let Ok(lexed) = lex(&statement.text, &variables) else { continue };
        if let Ok(Some(hydrofoil_session::TrinoCommand::Use(mut name))) = lexed.trino_command() {
            schema = name.pop();
            catalog = name.pop().or(catalog);
        }
        let words: Vec<_> = lexed.outer_words().map(str::to_uppercase).collect();
        let has = |wanted: &[&str]| words.iter().any(|word| wanted.contains(&word.as_str()));
        // A query may start with a bracket, and then has these or no words outside.
        let starts = ["SELECT", "WITH", "VALUES", "TABLE", "UNION", "INTERSECT", "EXCEPT", "ORDER", "LIMIT", "OFFSET"];
        if words.first().is_none_or(|first| starts.contains(&first.as_str())) && !has(&["INSERT", "UPDATE", "DELETE"]) {
            queries.push(Logged {
                catalog: statement.catalog.or_else(|| catalog.clone()),
                schema: statement.schema.or_else(|| schema.clone()),
                is_ordered: has(&["ORDER"]),
                ..statement
            });
        }
    }
    let skipped = count - queries.len();
    Ok((queries, skipped))
}

fn script(text: &str, variables: &Variables) -> Vec<Logged> {
    let (mut script, mut statements) = (Script::new(text), Vec::new());
    let (mut line, mut counted) = (1, 0);
    while let Some(statement) = script.next(variables) {
        let start = statement.as_ptr().addr() - text.as_ptr().addr();
        (line, counted) = (line + text[counted..start].matches('\n').count(), start);
        statements.push(Logged { line, text: statement.to_owned(), catalog: None, schema: None, is_ordered: false });
    }
    statements
}

/// A line may also be an event of Trino's listeners, which nest the same fields.
fn json_lines(text: &str) -> Result<Vec<Logged>> {
    let read = |(text, line): (&str, usize)| {
        let record: Value =
            serde_json::from_str(text).with_context(|| format!("line {line} of the log is not JSON"))?;
        let field = |group: &str, name: &str| record[name].as_str().or(record[group][name].as_str()).map(str::to_owned);
        let text = field("metadata", "query").with_context(|| format!("line {line} of the log has no \"query\""))?;
        let text = text.trim_end().trim_end_matches(';').to_owned();
        Ok(Logged {
            line,
            text,
            catalog: field("context", "catalog"),
            schema: field("context", "schema"),
            is_ordered: false,
        })
    };
    text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()).map(read).collect()
}
