//! The cases of `rewrite_cases.toml`: each query gives the base tables' answer, and uses a view where it should.

use crate::harness::{Harness, Table, block_on};

#[test]
fn every_case_keeps_its_answer() {
    check(include_str!("rewrite_cases.toml"));
}

#[test]
fn every_trap_and_further_case_keeps_its_answer() {
    check(include_str!("rewrite_traps.toml"));
}

fn check(cases: &str) {
    let cases: toml::Table = cases.parse().unwrap();
    let failures = block_on(async move {
        let mut harness = Harness::with_tpch().await;
        let mut failures = Vec::new();
        for case in cases["case"].as_array().unwrap() {
            let text = |key: &str| case[key].as_str().unwrap();
            let list = |key: &str| {
                case.get(key).into_iter().flat_map(|list| list.as_array().unwrap()).map(|item| item.as_str().unwrap())
            };
            for statement in list("setup") {
                harness.rows(statement).await;
            }
            let properties = key_properties(list("constraints"));
            for (position, view) in list("views").enumerate() {
                let definition = view.replace("FROM mv", "FROM default_catalog.db.mv");
                harness.materialize(&format!("mv{position}"), &properties, &definition).await;
            }
            let (name, query) = (text("name"), text("query"));
            let (expected, actual) = (harness.answer_without_views(query).await, harness.answer(query).await);
            if rounded(actual) != rounded(expected) {
                failures.push(format!("{name}: another answer"));
            }
            let trace = harness.rows(&format!("TRACE REASON MV {query}")).await.concat().join("\n");
            let is_as_expected = match text("expect") {
                "rewrite" => harness.uses_a_view(query).await,
                "same-result" => true,
                _ => trace.contains(text("expect")),
            };
            if !is_as_expected {
                failures.push(format!("{name}: {trace}"));
            }
            harness.rows("DROP DATABASE default_catalog.db").await;
            harness.rows("CREATE DATABASE default_catalog.db").await;
        }
        failures
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// A constraint is `table(columns) unique` or `table(columns) references table(columns)`.
fn key_properties<'a>(constraints: impl Iterator<Item = &'a str>) -> String {
    let (unique, foreign): (Vec<&str>, Vec<&str>) = constraints.partition(|constraint| constraint.ends_with("unique"));
    let unique: Vec<String> = unique.iter().map(|key| key.replace(") unique", "").replace('(', ".")).collect();
    format!(
        "PROPERTIES ('unique_constraints' = '{}', 'foreign_key_constraints' = '{}')",
        unique.join(";"),
        foreign.join(";")
    )
}

/// Floating-point sums depend on their order, in the last of their 17 digits.
fn rounded((columns, mut rows): (Vec<String>, Table)) -> (Vec<String>, Table) {
    for (value, column) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(&columns)) {
        if let (Ok(number), true) = (value.parse::<f64>(), column.ends_with("Float64")) {
            *value = format!("{number:.9e}");
        }
    }
    (columns, rows)
}
