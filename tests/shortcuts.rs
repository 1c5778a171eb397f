//! Optimisations that need large inputs: each is seen in the plan, and gives what a loop over the rows gives.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use hydrofoil_conf::Config;

use crate::harness::{Harness, Table, block_on};

const FILE_ROWS: i64 = 50_000;
const FILES: i64 = 4;
const PEOPLE: i64 = 3000;

/// Sorted by `id`, which has three rows for each value, and some values in two files.
struct Sale {
    id: Option<i64>,
    person: i64,
    amount: Option<i64>,
}

fn sales() -> impl Iterator<Item = Sale> {
    (0..FILES * FILE_ROWS).map(|row| Sale {
        id: (row % 20_011 != 7).then_some(row / 3 * 4 - 1000),
        person: row * 7 % (PEOPLE + 5),
        amount: (row % 1009 != 3).then_some(row * 7919 % 5003 - 2000),
    })
}

fn name(person: i64) -> String {
    format!("the person who is called {}", person % 2000)
}

async fn with_sales(harness: Harness) -> Harness {
    for (file, rows) in Vec::from_iter(sales()).chunks(FILE_ROWS as usize).enumerate() {
        let columns: [(_, ArrayRef, _); 4] = [
            ("id", Arc::new(Int64Array::from_iter(rows.iter().map(|sale| sale.id))), true),
            ("person", Arc::new(Int64Array::from_iter_values(rows.iter().map(|sale| sale.person))), true),
            ("amount", Arc::new(Int64Array::from_iter(rows.iter().map(|sale| sale.amount))), true),
            ("half", Arc::new(Float64Array::from_iter(rows.iter().map(|sale| Some(sale.amount? as f64 / 2.0)))), true),
        ];
        harness.write(&format!("sales/{file}.parquet"), &RecordBatch::try_from_iter_with_nullable(columns).unwrap());
    }
    write_people(&harness, 0, (0..PEOPLE).map(|person| (person, name(person))).collect());
    harness
}

fn write_people(harness: &Harness, file: usize, people: Vec<(i64, String)>) {
    let columns: [(_, ArrayRef); 2] = [
        ("person", Arc::new(Int64Array::from_iter_values(people.iter().map(|person| person.0)))),
        ("name", Arc::new(StringArray::from_iter_values(people.iter().map(|person| &person.1)))),
    ];
    harness.write(&format!("people/{file}.parquet"), &RecordBatch::try_from_iter(columns).unwrap());
}

fn text(value: Option<impl ToString>) -> String {
    value.map_or("NULL".to_owned(), |value| value.to_string())
}

/// Whether `mark` was in the plan that ran.
async fn check(harness: &mut Harness, query: &str, mut expected: Table, mark: &str) -> bool {
    let mut rows = harness.rows(query).await;
    rows.sort();
    expected.sort();
    assert!(rows == expected, "{query}: {} rows for {}", rows.len(), expected.len());
    let plan = harness.rows(&format!("EXPLAIN ANALYZE {query}")).await.concat().join("\n");
    let without_numbers = plan.split('#').map(|part| part.trim_start_matches(|it: char| it.is_ascii_digit()));
    without_numbers.collect::<String>().contains(mark)
}

#[test]
fn groups_of_sorted_files_are_streamed() {
    block_on(async {
        let mut groups: BTreeMap<_, (i64, Option<i64>)> = BTreeMap::new();
        for sale in sales() {
            let (count, sum) = groups.entry(sale.id).or_default();
            (*count, *sum) = (*count + 1, sum.iter().copied().chain(sale.amount).reduce(|a, b| a + b));
        }
        let expected =
            Vec::from_iter(groups.into_iter().map(|(id, (count, sum))| vec![text(id), text(Some(count)), text(sum)]));
        let query = "SELECT id, count(*), sum(amount) FROM sales GROUP BY id";
        let mut cramped = Config::default();
        cramped.query_memory.0 = 2 << 20;
        for config in [Config::default(), cramped] {
            let mut harness = with_sales(Harness::with_own_lake_and(config).await).await;
            assert!(check(&mut harness, query, expected.clone(), "streamed_rows").await);
            harness.rows("SET disabled_optimizations = 'streaming_groups'").await;
            assert!(!check(&mut harness, query, expected.clone(), "streamed_rows").await);
        }
        let mut spread = with_sales(Harness::with_own_lake().await.with_workers(2, 10, &Config::default()).await).await;
        check(&mut spread, query, expected, "").await;
    });
}

#[test]
fn a_key_is_dropped_only_while_another_determines_it() {
    block_on(async {
        let mut harness = with_sales(Harness::with_own_lake().await).await;
        harness.rows("SET disabled_optimizations = 'aggregation_below_joins'").await;
        let mut counts: BTreeMap<_, i64> = BTreeMap::new();
        sales().for_each(|sale| *counts.entry((sale.person < PEOPLE).then_some(sale.person)).or_default() += 1);
        let row =
            |(person, count): (&Option<i64>, &i64)| vec![text(*person), text(person.map(name)), count.to_string()];
        let mut expected = Vec::from_iter(counts.iter().map(row));
        let query =
            "SELECT p.person, name, count(*) FROM sales s LEFT JOIN people p ON s.person = p.person GROUP BY 1, 2";
        assert!(check(&mut harness, query, expected.clone(), "keys=[person], aggregates=[count, name]").await);

        write_people(&harness, 1, vec![(5, "a second with that number".to_owned())]);
        expected.push(vec!["5".to_owned(), "a second with that number".to_owned(), counts[&Some(5)].to_string()]);
        assert!(!check(&mut harness, query, expected, "keys=[person], ").await);
    });
}

#[test]
fn totals_that_differ_by_filter_share_a_scan_that_is_not_cached() {
    block_on(async {
        let mut config = Config::default();
        config.cache.decoded_capacity.0 = 256 << 10;
        let mut harness = with_sales(Harness::with_own_lake_and(config).await).await;
        let (mut items, mut expected) = (Vec::new(), Vec::new());
        for (low, high) in [(0, 999), (500, 1999), (2000, 2999), (4000, 4001)] {
            items.push(format!("(SELECT sum(amount) FROM sales WHERE person BETWEEN {low} AND {high} AND amount > -9999 AND id > -9999)"));
            let own = sales().filter(|sale| (low..=high).contains(&sale.person) && sale.id.is_some());
            expected.push(text(own.filter_map(|sale| sale.amount).reduce(|a, b| a + b)));
        }
        let query = format!("SELECT {}", items.join(", "));
        for (disabled, scans) in [("", 1), ("merged_totals", 4)] {
            harness.rows(&format!("SET disabled_optimizations = '{disabled}'")).await;
            assert_eq!(harness.rows(&query).await, [expected.clone()]);
            let plan = harness.rows(&format!("EXPLAIN {query}")).await.concat().join("\n");
            assert_eq!(plan.matches("TABLE: sales").count(), scans, "{plan}");
        }
    });
}

#[test]
fn a_limit_on_ranks_keeps_ties_and_nulls() {
    block_on(async {
        let mut harness = with_sales(Harness::with_own_lake().await).await;
        for (order, is_descending) in [("amount", false), ("amount DESC", true), ("half", false), ("half DESC", true)] {
            let mut expected = Vec::new();
            for part in 0..3 {
                let mut amounts =
                    Vec::from_iter(sales().filter(|sale| sale.person % 3 == part).map(|sale| sale.amount));
                amounts.sort_by(|one, other| if is_descending { other.cmp(one) } else { one.cmp(other) });
                let rank = |amount| amounts.iter().position(|known| *known == amount).unwrap() + 1;
                let first = amounts.iter().take_while(|amount| rank(**amount) <= 100);
                expected.extend(first.map(|amount| vec![part.to_string(), text(*amount), rank(*amount).to_string()]));
            }
            let ranked = format!(
                "SELECT person % 3, amount, rank() OVER (PARTITION BY person % 3 ORDER BY {order}) r FROM sales"
            );
            assert!(
                check(&mut harness, &format!("SELECT * FROM ({ranked}) t WHERE r <= 100"), expected, "rank_limit=100")
                    .await
            );
        }
    });
}

#[test]
fn a_range_of_random_values_keeps_its_share_of_the_rows() {
    block_on(async {
        let mut harness = with_sales(Harness::with_own_lake().await).await;
        for dialect in ["starrocks", "trino"] {
            harness.rows(&format!("SET sql_dialect = '{dialect}'")).await;
            for test in
                ["rand() BETWEEN 0.4 AND 0.5", "floor(rand() * 20) IN (3, 4)", "nullif(rand() < 0.9, true) = false"]
            {
                let count: i64 =
                    harness.rows(&format!("SELECT count(*) FROM sales WHERE {test}")).await[0][0].parse().unwrap();
                // Over seven standard deviations.
                assert!((count - FILES * FILE_ROWS / 10).abs() < 1000, "{test}: {count}");
            }
        }
    });
}

#[test]
fn a_large_plan_that_is_kept_reads_the_newest_files() {
    block_on(async {
        let mut harness = with_sales(Harness::with_own_lake().await).await;
        let (mut rows, mut sum) = (PEOPLE, PEOPLE * (PEOPLE - 1) / 2);
        for (file, added) in (1..).zip([120_000, 5, 7, 100_000, 3]) {
            write_people(&harness, file, (0..added).map(|person| (person, name(0))).collect());
            (rows, sum) = (rows + added, sum + added * (added - 1) / 2);
            for _ in 0..2 {
                assert_eq!(harness.rows("SELECT count(*) FROM people").await, [[rows.to_string()]]);
                let totals =
                    harness.rows("SELECT count(*), sum(person) FROM people GROUP BY person < 0 ORDER BY 1").await;
                assert_eq!(totals, [[rows.to_string(), sum.to_string()]]);
            }
        }
    });
}

#[test]
fn shared_rows_go_to_a_single_worker_with_their_readers() {
    block_on(async {
        let mut harness =
            with_sales(Harness::with_own_lake().await.with_workers(1, 10, &Config::default()).await).await;
        let query = "SELECT * FROM (SELECT min(id) FROM sales) a, (SELECT max(person) FROM sales) b,
            (SELECT min(person) FROM sales) c";
        assert_eq!(harness.rows(query).await, [["-1000".to_owned(), (PEOPLE + 4).to_string(), "0".to_owned()]]);
        let plan = harness.rows(&format!("EXPLAIN {query}")).await.concat().join("\n");
        let (own, sent) = plan.split_once("Exchange: ").unwrap_or_else(|| panic!("{plan}"));
        assert!(!own.contains("Shared") && sent.contains("WithSharedExec"), "{plan}");
    });
}

#[test]
fn a_build_side_is_filtered_by_the_keys_that_will_probe_it() {
    block_on(async {
        let mut harness = with_sales(Harness::with_own_lake().await).await;
        write_people(&harness, 1, (PEOPLE + 2..100_000).map(|person| (person, name(person))).collect());
        let known = |person: i64| !(PEOPLE..PEOPLE + 2).contains(&person);
        let row = |sale: Sale| vec![text(sale.amount), text(known(sale.person).then(|| name(sale.person)))];
        let query = |join: &str| format!("SELECT amount, name FROM sales s {join} people p ON s.person = p.person");
        for disabled in ["", "backward_filters"] {
            harness.rows(&format!("SET disabled_optimizations = '{disabled}'")).await;
            let (inner, outer) = (sales().filter(|sale| known(sale.person)).map(row), sales().map(row));
            for (join, expected) in [("JOIN", inner.collect()), ("LEFT JOIN", outer.collect())] {
                assert_eq!(check(&mut harness, &query(join), expected, "type=RightSemi").await, disabled.is_empty());
            }
        }
        harness.rows("SET disabled_optimizations = ''").await;
        let alone = (PEOPLE + 5..100_000).map(|person| vec![text(None::<i64>), name(person)]);
        assert!(!check(&mut harness, &query("FULL JOIN"), sales().map(row).chain(alone).collect(), "Semi").await);
    });
}
