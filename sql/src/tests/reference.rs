//! Writes docs/functions.md from the tables of functions.

use std::fmt::Write;

use crate::starrocks::{aggregates, functions};
use crate::trino;

const INTRODUCTION: &str = "# Functions

This page is generated from the tables in `sql/src`. [SQL](sql.md#functions) and [Trino's dialect](trino-sql.md#functions)
say what the functions mean. An argument with `?` may be left out, and one with `...` may be repeated.
A `moment` is a date or a timestamp. `CAST`, `TRY_CAST`, `EXTRACT`, `POSITION`, `GROUPING`, `UNNEST` and `json_each` are syntax, and are not listed.
";

fn section(page: &mut String, title: &str, functions: impl Iterator<Item = (&'static str, String)>) {
    _ = write!(page, "\n### {title}\n\n| Names | Arguments |\n|---|---|\n");
    let mut rows: Vec<(&str, Vec<String>)> = Vec::new();
    for (names, arguments) in functions {
        match rows.last_mut().filter(|row| row.0 == names) {
            Some(row) => row.1.push(format!("`({arguments})`")),
            None => rows.push((names, vec![format!("`({arguments})`")])),
        }
    }
    for (names, overloads) in rows {
        _ = writeln!(page, "| `{}` | {} |", names.replace(' ', "`, `"), overloads.join(", "));
    }
}

#[test]
fn the_function_reference_is_current() {
    let mut page = format!("{INTRODUCTION}\n## StarRocks' dialect\n");
    section(
        &mut page,
        "Aggregates and windows",
        aggregates::signatures().map(|(names, takes)| (names, takes.to_string())),
    );
    for (title, group) in functions::GROUPS {
        section(&mut page, title, group.iter().map(|(names, takes, _)| (*names, takes.to_string())));
    }
    page += "\n## Trino's dialect\n";
    section(&mut page, "Aggregates and windows", trino::aggregates::FUNCTIONS.iter().map(|row| (row.0, row.1.into())));
    for (title, group) in trino::functions::GROUPS {
        section(&mut page, title, group.iter().map(|row| (row.0, row.1.into())));
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/functions.md");
    if std::env::var_os("HYDROFOIL_WRITE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "run this test again with HYDROFOIL_WRITE_DOCS=1");
}
