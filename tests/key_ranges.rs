//! Workers join and group sorted files where they read them, and give what loops over the rows give.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, Int64Array, RecordBatch};
use hydrofoil_conf::Config;

use crate::harness::{Harness, Table, block_on};

const KEYS: i64 = 12_000;

type Row = (Option<i64>, i64);

/// Some keys are negative, repeated across files, missing or NULL.
fn lines() -> Vec<Row> {
    let key = |row: i64| Some(row / 3 - 500).filter(|_| row % 5003 != 150);
    (0..3 * KEYS).filter(|row| row / 3 % 7 != 0).map(|row| (key(row), row % 10)).collect()
}

fn orders() -> Vec<Row> {
    (0..KEYS).filter(|row| row % 5 != 0).map(|row| (Some(row - 700).filter(|_| row % 4001 != 9), row % 4)).collect()
}

fn scattered() -> Vec<Row> {
    (0..300).map(|row| (Some(row * 7919 % (KEYS + 900) - 800).filter(|_| row != 3), row % 4)).collect()
}

fn write(harness: &Harness, table: &str, rows: &[Row], files: usize) {
    for (file, rows) in rows.chunks(rows.len().div_ceil(files)).enumerate() {
        let keys: ArrayRef = match table {
            "orders" => Arc::new(Int32Array::from_iter(rows.iter().map(|row| Some(row.0? as i32)))),
            _ => Arc::new(Int64Array::from_iter(rows.iter().map(|row| row.0))),
        };
        let values: ArrayRef = Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.1)));
        let batch = RecordBatch::try_from_iter_with_nullable([("k", keys, true), ("v", values, true)]).unwrap();
        harness.write(&format!("{table}/{file:03}.parquet"), &batch);
    }
}

fn totals(rows: impl Iterator<Item = Row>) -> Table {
    let mut groups: BTreeMap<_, i64> = BTreeMap::new();
    rows.for_each(|(key, value)| *groups.entry(key).or_default() += value);
    let row =
        |(key, sum): (Option<i64>, i64)| vec![key.map_or("NULL".to_owned(), |key| key.to_string()), sum.to_string()];
    groups.into_iter().map(row).collect()
}

/// With `None` for the side that a row has no match in.
fn pairs(left: &[Row], right: &[Row], null_matches: bool) -> Vec<[Option<Row>; 2]> {
    let by_key = |rows: &[Row]| {
        let mut index: BTreeMap<_, Vec<Row>> = BTreeMap::new();
        rows.iter()
            .filter(|row| null_matches || row.0.is_some())
            .for_each(|row| index.entry(row.0).or_default().push(*row));
        index
    };
    let (of_left, of_right, mut pairs) = (by_key(left), by_key(right), Vec::new());
    for row in left {
        match of_right.get(&row.0) {
            Some(matches) => pairs.extend(matches.iter().map(|other| [Some(*row), Some(*other)])),
            None => pairs.push([Some(*row), None]),
        }
    }
    pairs.extend(right.iter().filter(|row| !of_left.contains_key(&row.0)).map(|row| [None, Some(*row)]));
    pairs
}

/// Returns the kinds of the plan's exchanges.
async fn check(harness: &mut Harness, query: &str, mut expected: Table) -> Vec<String> {
    let mut rows = harness.rows(query).await;
    rows.sort();
    expected.sort();
    assert!(rows == expected, "{query}: {} rows for {}", rows.len(), expected.len());
    let plan = harness.rows(&format!("EXPLAIN {query}")).await.concat();
    plan.iter().filter_map(|line| Some(line.split_once("Exchange: ")?.1.split_once(',')?.0.to_owned())).collect()
}

async fn check_joins(harness: &mut Harness, (name, left): (&str, &[Row]), right: &[Row]) {
    let joins = [("", [true; 2]), ("LEFT", [true, false]), ("RIGHT", [false, true]), ("FULL", [false; 2])];
    for (equals, null_matches) in [("=", false), ("<=>", true)] {
        let pairs = pairs(left, right, null_matches);
        for ((join, needs), side) in joins.into_iter().flat_map(|join| [(join, 0), (join, 1)]) {
            let kept = pairs.iter().filter(|pair| (0..2).all(|side| !needs[side] || pair[side].is_some()));
            let sum = |pair: &[Option<Row>; 2]| pair.iter().map(|row| row.map_or(100, |row| row.1)).sum();
            let expected = totals(kept.map(|pair| (pair[side].and_then(|row| row.0), sum(pair))));
            let query = format!(
                "SELECT {}.k, sum(ifnull(a.v, 100) + ifnull(b.v, 100)) FROM {name} a {join} JOIN lines b ON a.k {equals} b.k GROUP BY 1",
                ["a", "b"][side]
            );
            let exchanges = check(harness, &query, expected).await;
            assert!(!needs[side] || exchanges == ["gather"], "{query}: {exchanges:?}");
        }
    }
    for (test, wanted) in [("EXISTS", true), ("NOT EXISTS", false)] {
        let query =
            format!("SELECT k, sum(v) FROM {name} a WHERE {test} (SELECT 1 FROM lines b WHERE a.k = b.k) GROUP BY 1");
        let keys = BTreeMap::from_iter(right.iter().copied());
        let kept = left.iter().filter(|row| (row.0.is_some() && keys.contains_key(&row.0)) == wanted);
        assert_eq!(check(harness, &query, totals(kept.copied())).await, ["gather"], "{query}");
    }
    let query = format!("SELECT k, sum(v) FROM {name} WHERE k NOT IN (SELECT k FROM lines) GROUP BY 1");
    check(harness, &query, Vec::new()).await;
}

#[test]
fn sorted_files_are_joined_and_grouped_where_they_are_read() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await.with_workers(3, 1000, &Config::default()).await;
        let (lines, orders, scattered) = (lines(), orders(), scattered());
        write(&harness, "lines", &lines, 199);
        write(&harness, "orders", &orders, 41);
        write(&harness, "scattered", &scattered, 1);
        let grouped = "SELECT k, sum(v) FROM lines GROUP BY 1";
        assert_eq!(check(&mut harness, grouped, totals(lines.iter().copied())).await, ["gather"]);
        let by_value = totals(lines.iter().map(|row| (Some(row.1), 1)));
        check(&mut harness, "SELECT v, count(*) FROM lines GROUP BY 1", by_value).await;
        let window = "SELECT DISTINCT k, sum(v) OVER (PARTITION BY k) FROM lines";
        assert_eq!(check(&mut harness, window, totals(lines.iter().copied())).await, ["gather"]);
        check_joins(&mut harness, ("orders", &orders), &lines).await;
        let kept =
            pairs(&scattered, &lines, false).into_iter().filter_map(|[a, b]| Some((a?.0, b.map_or(100, |b| b.1))));
        let outer = "SELECT a.k, sum(ifnull(b.v, 100)) FROM scattered a LEFT JOIN lines b ON a.k = b.k GROUP BY 1";
        assert_eq!(check(&mut harness, outer, totals(kept)).await, ["gather"]);

        harness.rows("SET disabled_optimizations = 'key_ranges'").await;
        assert_eq!(check(&mut harness, grouped, totals(lines.iter().copied())).await, ["gather", "shuffle"]);
    });
}
