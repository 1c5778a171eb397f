//! No optimisation changes an answer: random queries give the same rows with all switched on, with each switched off,
//! with all off, in a memory budget that makes operators spill, and on workers.
//!
//! A case is one query. `HYDROFOIL_CASES=100000` makes a long run, and `HYDROFOIL_FIRST_SEED` chooses where it starts.

use hydrofoil_conf::{Config, ErrorKind, Optimization, Result};
use hydrofoil_functions::simd;

use crate::harness::{Harness, Table, block_on, run, setting};
use crate::random_queries::Generator;

const QUERIES_PER_SEED: u64 = 40;
/// The optimisations take turns.
const SWITCHES_PER_QUERY: usize = 3;
const SMALL_BUDGET_BYTES: u64 = 6 << 20;

/// Without it, these tables are too small to get parallel plans, run-time filters or the choices made by cost.
const PARALLEL: &str = "small_plans";

#[derive(Default, Debug)]
struct Tally {
    cases: usize,
    with_rows: usize,
    out_of_memory: usize,
    /// With and without optimisations.
    unsupported: usize,
    tasks_on_workers: u64,
    failures: Vec<String>,
}

#[test]
fn optimizations_never_change_an_answer() {
    let (first, seeds) =
        (setting("HYDROFOIL_FIRST_SEED", 0), setting("HYDROFOIL_CASES", 80).div_ceil(QUERIES_PER_SEED));
    let Tally { cases, with_rows, out_of_memory, unsupported, tasks_on_workers, failures } = block_on(async move {
        let mut tally = Tally::default();
        for seed in first..first + seeds {
            check_seed(seed, &mut tally).await;
        }
        tally
    });
    println!("{cases} queries; {with_rows} had rows; {out_of_memory} did not fit the small budget");
    println!("{unsupported} more were refused; workers ran {tasks_on_workers} tasks");
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    assert!(with_rows > cases / 3 && out_of_memory < cases / 10 && unsupported <= cases / 40);
    assert!(tasks_on_workers > cases as u64);
}

/// DataFusion once refused its own plan for one of these, whose window is partitioned by a constant.
#[test]
fn windows_run_without_any_optimization() {
    block_on(async {
        let (mut harness, mut generator) = (Harness::with_own_lake().await, Generator::new(26));
        generator.write_tables(&[&harness]);
        for query in (0..QUERIES_PER_SEED).map(|_| generator.query()).filter(|query| query.contains(" OVER ")) {
            let expected = answer(&mut harness, &query, "").await.unwrap();
            assert_eq!(difference(answer(&mut harness, &query, &Optimization::NAMES.join(",")).await, &expected), None);
        }
    });
}

async fn check_seed(seed: u64, tally: &mut Tally) {
    let mut config = Config::default();
    config.query_memory.0 = SMALL_BUDGET_BYTES;
    let (mut roomy, mut cramped) = (Harness::with_own_lake().await, Harness::with_own_lake_and(config).await);
    let mut generator = Generator::new(seed);
    // The smaller tables are not divided, for some seeds.
    let (workers, least_rows) = ([3, 2, 3, 1][seed as usize % 4], [10, 0, 30][seed as usize % 3]);
    let mut spread = Harness::with_own_lake().await.with_workers(workers, least_rows, &Config::default()).await;
    generator.write_tables(&[&roomy, &cramped, &spread]);
    for _ in 0..QUERIES_PER_SEED {
        let query = generator.query();
        let mut fail =
            |how: &str, problem: String| tally.failures.push(format!("seed {seed}, {how}: {problem}\n{query}"));
        // It holds for the whole process, and other tests may switch it on again.
        simd::switch(false);
        let plainest = answer(&mut roomy, &query, &Optimization::NAMES.join(",")).await;
        simd::switch(true);
        let expected = match plainest {
            Ok(expected) => expected,
            Err(error)
                if error.kind == ErrorKind::Unsupported
                    && answer(&mut roomy, &query, "").await.is_err_and(|other| other.message == error.message) =>
            {
                tally.unsupported += 1;
                continue;
            }
            Err(error) => {
                fail("all off", error.to_string());
                continue;
            }
        };
        let turn =
            Optimization::NAMES.iter().cycle().skip(tally.cases * SWITCHES_PER_QUERY % Optimization::NAMES.len());
        let mut settings = vec![String::new(), PARALLEL.to_owned()];
        settings.extend(turn.take(SWITCHES_PER_QUERY).map(|name| format!("{PARALLEL},{name}")));
        for disabled in ["", "broadcast_joins", &settings[2]] {
            if let Some(problem) = difference(answer(&mut spread, &query, disabled).await, &expected) {
                fail(&format!("on workers, without '{disabled}'"), problem);
                break;
            }
        }
        for disabled in settings {
            if let Some(problem) = difference(answer(&mut roomy, &query, &disabled).await, &expected) {
                fail(&format!("without '{disabled}'"), problem);
                break;
            }
        }
        match answer(&mut cramped, &query, PARALLEL).await {
            Err(error) if error.kind == ErrorKind::ResourceLimit => tally.out_of_memory += 1,
            actual => difference(actual, &expected).into_iter().for_each(|problem| fail("small budget", problem)),
        }
        tally.cases += 1;
        tally.with_rows += usize::from(!expected.is_empty());
    }
    tally.tasks_on_workers += spread.finished_tasks().await.iter().sum::<u64>();
}

/// In order. A group of 0 and -0 may show either.
async fn answer(harness: &mut Harness, query: &str, disabled: &str) -> Result<Table> {
    harness.rows(&format!("SET disabled_optimizations = '{disabled}'")).await;
    let mut rows = run(&mut harness.session, query).await?.unwrap_or_default().1;
    rows.iter_mut().flatten().filter(|value| *value == "-0").for_each(|value| _ = value.remove(0));
    rows.sort();
    Ok(rows)
}

fn difference(actual: Result<Table>, expected: &Table) -> Option<String> {
    match actual {
        Err(error) => Some(error.to_string()),
        Ok(actual) if actual == *expected => None,
        Ok(actual) => {
            let first = actual.iter().zip(expected).find(|(actual, expected)| actual != expected);
            Some(format!("{} rows for {}, of which the first to differ are {first:?}", actual.len(), expected.len()))
        }
    }
}
