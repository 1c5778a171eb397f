//! `EXPLAIN` and `EXPLAIN ANALYZE`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use futures::TryStreamExt;
use hydrofoil_conf::{Optimizations, Result};
use serde::{Deserialize, Serialize};

use super::checkpoint::CheckpointExec;
use crate::distributed::{ClusterExec, Exchange, TaskReport};
use crate::operators::GroupExec;
use crate::optimize::{ExpectedRows, Optimizer};
use crate::scan::ScanExec;
use crate::{Engine, Pins, Plan};

const HEADER: [&str; 5] = ["Rows", "Estimated", "Time", "Memory", "Spilled"];

/// An operator that a user is shown, and what it did.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Line {
    depth: usize,
    text: String,
    counters: Vec<(String, u64)>,
    rows: Option<usize>,
    estimate: Option<usize>,
    nanos: Option<u64>,
    peak_bytes: usize,
    spilled_bytes: usize,
    /// Of an exchange, the stage that it reads.
    stage: Option<usize>,
}

impl Plan {
    /// One line for each operator.
    pub fn explain(&self) -> Vec<String> {
        self.lines().iter().map(Line::text).collect()
    }

    pub(crate) fn lines(&self) -> Vec<Line> {
        lines(&self.root, 0, &ExpectedRows::default())
    }

    /// Runs the plan, and puts what each operator did before its line. The rest is what it was planned with.
    pub async fn analyze(mut self, engine: &Engine, pins: &Pins, arguments: &[ScalarValue]) -> Result<Vec<String>> {
        self.root = profiled(self.root)?;
        let distribution = self.run.job.as_ref().map(|job| Arc::clone(&job.distribution));
        distribution.iter().for_each(|distribution| distribution.profile());
        let start = Instant::now();
        self.execute_once()?.try_for_each(|_| async { Ok(()) }).await?;
        let (elapsed, mut operators) = (start.elapsed(), self.lines());
        // Only now, as a sample would count among what the scans have read.
        if let Some(query) = self.query.take() {
            let enabled = Optimizations::default();
            let optimizer = Optimizer { engine, pins, arguments, enabled, workers: None };
            let estimated = lines(&self.root, 0, &Box::pin(optimizer.expected_rows(query, &self.root)).await?);
            operators.iter_mut().zip(estimated).for_each(|(line, estimated)| line.estimate = estimated.estimate);
        }
        let reports = distribution.as_ref().map(|distribution| distribution.reports()).unwrap_or_default();
        let operators = with_workers_lines(operators, &reports);
        let figures = operators.iter().map(|operator| (operator.figures(), operator.text()));
        let rows: Vec<_> = [(HEADER.map(str::to_owned), "Operator".to_owned())].into_iter().chain(figures).collect();
        let widths: [usize; 5] = std::array::from_fn(|at| rows.iter().map(|row| row.0[at].len()).max().unwrap_or(0));
        let line = |(figures, text): &([String; 5], String)| {
            figures.iter().zip(widths).map(|(figure, width)| format!("{figure:>width$}  ")).collect::<String>() + text
        };
        let end = format!("Finished in {}", milliseconds(elapsed));
        Ok(rows.iter().map(line).chain(TaskReport::by_worker(&reports)).chain([end]).collect())
    }
}

impl Line {
    fn text(&self) -> String {
        let counters: String = self.counters.iter().map(|(name, count)| format!(", {name}={count}")).collect();
        format!("{}{}{counters}", "  ".repeat(self.depth), self.text)
    }

    fn figures(&self) -> [String; 5] {
        let size = |bytes: usize| (bytes > 0).then(|| ByteSize(bytes as u64).to_string());
        [
            self.rows.map(with_commas),
            self.estimate.map(with_commas),
            self.nanos.map(|nanos| milliseconds(Duration::from_nanos(nanos))),
            size(self.peak_bytes),
            size(self.spilled_bytes),
        ]
        .map(|figure| figure.unwrap_or_else(|| "-".to_owned()))
    }

    /// Adds what the same operator did on another worker.
    fn add(&mut self, other: &Self) {
        self.rows = self.rows.into_iter().chain(other.rows).reduce(|own, other| own + other);
        self.nanos = self.nanos.into_iter().chain(other.nanos).reduce(|own, other| own + other);
        self.peak_bytes += other.peak_bytes;
        self.spilled_bytes += other.spilled_bytes;
        for (name, count) in &other.counters {
            match self.counters.iter_mut().find(|(own, _)| own == name) {
                Some((_, total)) => *total += count,
                None => self.counters.push((name.clone(), *count)),
            }
        }
    }
}

/// Makes the plan's checkpoints measure their operators.
pub(crate) fn profiled(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let profiled = |node: Arc<dyn ExecutionPlan>| {
        let Some(CheckpointExec { input, .. }) = node.downcast_ref() else { return Ok(Transformed::no(node)) };
        Ok(Transformed::yes(Arc::new(CheckpointExec { input: Arc::clone(input), profile: Some(Arc::default()) }) as _))
    };
    Ok(plan.transform_up(profiled)?.data)
}

fn lines(node: &Arc<dyn ExecutionPlan>, depth: usize, estimates: &ExpectedRows) -> Vec<Line> {
    let checkpoint = node.downcast_ref::<CheckpointExec>();
    let profile = checkpoint.and_then(|checkpoint| checkpoint.profile.as_deref());
    let node = checkpoint.map_or(node, |checkpoint| &checkpoint.input);
    let (metrics, exchange) = (node.metrics().unwrap_or_default(), Exchange::of(node));
    let polled = profile.map(|profile| profile.polled_nanos.load(Relaxed));
    let own = Line {
        depth,
        text: match &exchange {
            Some(exchange) => exchange.to_string(),
            None => DisplayableExecutionPlan::new(node.as_ref()).one_line().to_string().trim_end().to_owned(),
        },
        counters: (node.downcast_ref().map(ScanExec::counters))
            .or_else(|| node.downcast_ref().map(GroupExec::counters))
            .unwrap_or_default(),
        rows: profile.map(|profile| profile.rows.load(Relaxed)).or(metrics.output_rows()),
        estimate: estimates.of(node).map(|rows| rows.round() as usize),
        nanos: polled.max(metrics.elapsed_compute().map(|nanos| nanos as u64)),
        peak_bytes: profile.map_or(0, |profile| profile.peak_bytes.load(Relaxed)),
        spilled_bytes: metrics.spilled_bytes().unwrap_or(0),
        stage: exchange.as_ref().map(Exchange::stage),
    };
    let children = match (node.downcast_ref::<ClusterExec>(), &exchange) {
        (Some(cluster), _) => vec![&cluster.plan],
        (_, Some(exchange)) => exchange.producer().into_iter().collect(),
        _ => node.children(),
    };
    [own].into_iter().chain(children.into_iter().flat_map(|child| lines(child, depth + 1, estimates))).collect()
}

/// Below each exchange, puts the sum of what its stage's tasks reported in place of what was planned.
fn with_workers_lines(lines: Vec<Line>, reports: &[TaskReport]) -> Vec<Line> {
    let (mut lines, mut all) = (lines.into_iter().peekable(), Vec::new());
    while let Some(line) = lines.next() {
        let Line { stage, depth, .. } = *all.push_mut(line);
        let mut tasks = reports.iter().filter(|report| Some(report.stage) == stage).map(|report| &report.lines);
        let Some(mut below) = tasks.next().cloned() else { continue };
        while lines.next_if(|planned| planned.depth > depth).is_some() {}
        tasks.for_each(|task| below.iter_mut().zip(task).for_each(|(total, more)| total.add(more)));
        below.iter_mut().for_each(|line| line.depth += depth + 1);
        all.extend(with_workers_lines(below, reports));
    }
    all
}

fn milliseconds(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

fn with_commas(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", with_commas(number / 1000), number % 1000) }
}
