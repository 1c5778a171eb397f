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

use super::checkpoint::CheckpointExec;
use super::profile::Profile;
use crate::optimize::{ExpectedRows, Optimizer};
use crate::{Engine, Pins, Plan};

const HEADER: [&str; 5] = ["Rows", "Estimated", "Time", "Memory", "Spilled"];

/// One that a user is shown.
struct Operator<'a> {
    node: &'a Arc<dyn ExecutionPlan>,
    profile: Option<&'a Profile>,
    text: String,
}

impl Plan {
    /// One line for each operator.
    pub fn explain(&self) -> Vec<String> {
        operators(&self.root, 0).into_iter().map(|operator| operator.text).collect()
    }

    /// Runs the plan, and puts what each operator did before its line. The rest is what it was planned with.
    pub async fn analyze(mut self, engine: &Engine, pins: &Pins, arguments: &[ScalarValue]) -> Result<Vec<String>> {
        let profiled = |node: Arc<dyn ExecutionPlan>| {
            let Some(CheckpointExec { input, .. }) = node.downcast_ref() else { return Ok(Transformed::no(node)) };
            Ok(Transformed::yes(
                Arc::new(CheckpointExec { input: Arc::clone(input), profile: Some(Arc::default()) }) as _
            ))
        };
        self.root = self.root.transform_up(profiled)?.data;
        let start = Instant::now();
        self.execute()?.try_for_each(|_| async { Ok(()) }).await?;
        let (elapsed, operators) = (start.elapsed(), operators(&self.root, 0));
        // Only now, as a sample would count among what the scans have read.
        let optimizer = Optimizer { engine, pins, arguments, enabled: Optimizations::default() };
        let estimates = match self.query.take() {
            Some(query) => Box::pin(optimizer.expected_rows(query, &self.root)).await?,
            None => ExpectedRows::default(),
        };
        let figures = operators.iter().map(|operator| (operator.figures(&estimates), operator.text.as_str()));
        let rows: Vec<_> = [(HEADER.map(str::to_owned), "Operator")].into_iter().chain(figures).collect();
        let widths: [usize; 5] = std::array::from_fn(|at| rows.iter().map(|row| row.0[at].len()).max().unwrap_or(0));
        let line = |(figures, text): &([String; 5], &str)| {
            figures.iter().zip(widths).map(|(figure, width)| format!("{figure:>width$}  ")).collect::<String>() + text
        };
        Ok(rows.iter().map(line).chain([format!("Finished in {}", milliseconds(elapsed))]).collect())
    }
}

impl Operator<'_> {
    fn figures(&self, estimates: &ExpectedRows) -> [String; 5] {
        let metrics = self.node.metrics().unwrap_or_default();
        let rows = self.profile.map(|profile| profile.rows.load(Relaxed)).or(metrics.output_rows());
        let polled = self.profile.map(|profile| profile.polled_nanos.load(Relaxed));
        let time = polled.max(metrics.elapsed_compute().map(|nanos| nanos as u64));
        let size =
            |bytes: Option<usize>| bytes.filter(|bytes| *bytes > 0).map(|bytes| ByteSize(bytes as u64).to_string());
        [
            rows.map(with_commas),
            estimates.of(self.node).map(|rows| with_commas(rows.round() as usize)),
            time.map(|nanos| milliseconds(Duration::from_nanos(nanos))),
            size(self.profile.map(|profile| profile.peak_bytes.load(Relaxed))),
            size(metrics.spilled_bytes()),
        ]
        .map(|figure| figure.unwrap_or_else(|| "-".to_owned()))
    }
}

fn operators(node: &Arc<dyn ExecutionPlan>, depth: usize) -> Vec<Operator<'_>> {
    let checkpoint = node.downcast_ref::<CheckpointExec>();
    let node = checkpoint.map_or(node, |checkpoint| &checkpoint.input);
    let line = DisplayableExecutionPlan::new(node.as_ref()).one_line().to_string();
    let text = format!("{}{}", "  ".repeat(depth), line.trim_end());
    let own = Operator { node, profile: checkpoint.and_then(|checkpoint| checkpoint.profile.as_deref()), text };
    [own].into_iter().chain(node.children().into_iter().flat_map(|child| operators(child, depth + 1))).collect()
}

fn milliseconds(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

fn with_commas(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", with_commas(number / 1000), number % 1000) }
}
