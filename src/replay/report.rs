//! What a replay found.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::client::Attempt;
use super::compare::{Comparison, compare};
use super::log::Logged;
use crate::shell::printable;

const SHOWN_CHARACTERS: usize = 300;

#[derive(Clone, Copy)]
enum Verdict {
    Same,
    SameCount,
    OtherOrder,
    OtherColumns,
    OtherRows,
    FailedHere,
    FailedThere,
    FailedOnBoth,
}

pub struct Report {
    baseline: &'static str,
    skipped: usize,
    /// By verdict.
    counts: [usize; 8],
    /// Of the queries that both answered: the baseline's, then Hydrofoil's.
    latencies: [Vec<Duration>; 2],
}

impl Report {
    pub fn new(baseline: &'static str, skipped: usize) -> Self {
        Self { baseline, skipped, counts: [0; 8], latencies: Default::default() }
    }

    /// Returns what there is to say about the query.
    pub fn add(&mut self, query: &Logged, expected: Attempt, found: Attempt) -> Option<String> {
        let baseline = self.baseline;
        let (verdict, finding) = match (&expected.answer, &found.answer) {
            (Ok(a), Ok(b)) => {
                self.latencies[0].push(expected.elapsed);
                self.latencies[1].push(found.elapsed);
                match compare(a, b, query.is_ordered) {
                    Comparison::Same => (Verdict::Same, None),
                    Comparison::SameCount => (Verdict::SameCount, None),
                    Comparison::OtherOrder => {
                        (Verdict::OtherOrder, Some("the same rows in another order; does ORDER BY leave ties?".into()))
                    }
                    Comparison::OtherColumns(how) => (Verdict::OtherColumns, Some(format!("Hydrofoil has {how}"))),
                    Comparison::OtherRows(how) => (Verdict::OtherRows, Some(format!("Hydrofoil has {how}"))),
                }
            }
            (Ok(_), Err(error)) => (Verdict::FailedHere, Some(format!("only Hydrofoil failed: {error}"))),
            (Err(error), Ok(_)) => (Verdict::FailedThere, Some(format!("only {baseline} failed: {error}"))),
            (Err(error), Err(_)) => (Verdict::FailedOnBoth, Some(format!("both failed; {baseline} said: {error}"))),
        };
        self.counts[verdict as usize] += 1;
        finding.map(|finding| format!("line {}: {}\n    {}\n", query.line, brief(&finding), brief(&query.text)))
    }

    pub fn conclusion(&self) -> Result<()> {
        let faults = [Verdict::OtherColumns, Verdict::OtherRows, Verdict::FailedHere];
        let faults: usize = faults.into_iter().map(|verdict| self.counts[verdict as usize]).sum();
        ensure!(
            faults == 0,
            "{faults} of {} queries differ, or fail only on Hydrofoil",
            self.counts.iter().sum::<usize>()
        );
        ensure!(!self.latencies[0].is_empty(), "no query ran on both servers; check --catalog and --schema");
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let failed_there = format!("Failed on {} only", self.baseline);
        let names = [
            "Same answer",
            "Same number of rows, over --max-rows",
            "Same rows in another order",
            "Different columns",
            "Different rows",
            "Failed on Hydrofoil only",
            &failed_there,
            "Failed on both",
        ];
        for (name, count) in names.into_iter().zip(self.counts).chain([("Skipped, not a query", self.skipped)]) {
            writeln!(f, "{name:<38}{count:>8}")?;
        }
        if self.latencies[0].is_empty() {
            return Ok(());
        }
        writeln!(f, "\nMilliseconds, of the {} that both answered", self.latencies[0].len())?;
        writeln!(f, "{:<10}{:>12}{:>12}{:>12}", "", "average", "p90", "p99")?;
        for (server, mut latencies) in [self.baseline, "Hydrofoil"].into_iter().zip(self.latencies.clone()) {
            latencies.sort_unstable();
            let percentile = |percent: usize| latencies[(latencies.len() * percent).div_ceil(100) - 1];
            let average = latencies.iter().sum::<Duration>().div_f64(latencies.len() as f64);
            let [average, p90, p99] = [average, percentile(90), percentile(99)].map(|time| time.as_secs_f64() * 1e3);
            writeln!(f, "{server:<10}{average:>12.1}{p90:>12.1}{p99:>12.1}")?;
        }
        Ok(())
    }
}

/// On one line.
fn brief(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    match line.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => printable(&line[..end]) + "...",
        None => printable(&line),
    }
}
