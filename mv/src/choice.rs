//! Ranks the ways to bring a view up to date. A cost is in rows: one is a base row that is read, joined and grouped.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use hydrofoil_catalog::{Predicate, Split};
use hydrofoil_conf::{Error, Result, TableName};
use hydrofoil_engine::Pins;
use hydrofoil_rewrite::delta::{Delta, TableChange, delta, work};

use crate::definition::Definition;
use crate::job::{Job, UNREPEATABLE, estimated_rows};
use crate::options::Strategy;
use crate::sources::WHOLE;
use crate::{RefreshMode, Views};

/// A changed row is also held in memory.
const CHANGED_ROW: f64 = 1.25;
/// A row that a run-time filter or a hash table rejects, if its file is read at all.
const SEARCHED_ROW: f64 = 0.15;
/// A row of the view that is searched for the keys that changed.
const STORED_ROW: f64 = 0.3;
/// A base row, when some groups are recomputed: it is read and joined, but seldom grouped.
const REREAD_ROW: f64 = 0.5;
/// A row of the view that is sorted and written.
const WRITTEN_ROW: f64 = 4.0;

pub(crate) enum Method {
    /// With no delta, the tables have other files and the same rows.
    Deltas {
        delta: Option<Delta>,
        pins: Pins,
    },
    Partitions,
    Full,
}

pub(crate) struct Choice {
    /// With their costs, best first. Each is tried if those before it fail.
    pub methods: Vec<(Method, f64)>,
    /// Why each other mode cannot be used.
    pub passed_over: Vec<(RefreshMode, String)>,
    costs: Vec<(RefreshMode, f64)>,
    summaries: Vec<String>,
    strategy: Strategy,
}

impl Method {
    pub fn mode(&self) -> RefreshMode {
        match self {
            Self::Deltas { .. } => RefreshMode::Incremental,
            Self::Partitions => RefreshMode::ChangedPartitions,
            Self::Full => RefreshMode::Full,
        }
    }
}

impl Choice {
    /// Why it came to `mode`.
    pub fn reason(&self, mode: RefreshMode) -> String {
        let mut obstacles: Vec<&str> = self.passed_over.iter().map(|(_, obstacle)| obstacle.as_str()).collect();
        obstacles.dedup();
        let is_open = |other: &RefreshMode| self.passed_over.iter().all(|(closed, _)| closed != other);
        let costs = self.costs.iter().filter(|(mode, _)| is_open(mode));
        let costs: Vec<String> = costs.map(|(mode, cost)| format!("{} {cost:.0}", mode.name())).collect();
        match mode {
            RefreshMode::Incremental if self.strategy == Strategy::Deltas => {
                "\"refresh_mode\" is \"incremental\"".to_owned()
            }
            _ if costs.len() < 2 => obstacles.join("; "),
            RefreshMode::Incremental => format!("it is the cheapest, in rows: {}", costs.join(", ")),
            _ => [obstacles, vec![&format!("it is the cheapest, in rows: {}", costs.join(", "))]].concat().join("; "),
        }
    }
}

impl Views {
    pub(crate) async fn choose(&self, job: &Job<'_>) -> Result<Choice> {
        let mut base_rows = BTreeMap::new();
        for (name, scans) in &job.definition.scans {
            let version = job.resolved.version(name)?;
            let splits =
                if version.info().has_versions() { version.splits(&Predicate::Always).await? } else { Vec::new() };
            base_rows.insert(name, *scans as f64 * estimated_rows(&splits));
        }
        let partitions = job.table.partitions(&job.resolved.snapshot)?;
        let stored_rows = |is_counted: &dyn Fn(&str) -> bool| {
            partitions.iter().filter(|(key, _)| is_counted(key)).map(|(_, partition)| partition.rows()).sum::<u64>()
                as f64
        };
        let all_base_rows: f64 = base_rows.values().sum();
        let (mut methods, mut passed_over, mut summaries) = (Vec::new(), Vec::new(), Vec::new());

        let stale_rows = stored_rows(&|key| job.stale.contains(key) || job.stale.contains(WHOLE));
        match self.deltas(job, all_base_rows, stale_rows, &mut summaries).await {
            Ok(method) => methods.push(method),
            Err(obstacle) => passed_over.push((RefreshMode::Incremental, obstacle.message)),
        }
        match job.must_rebuild.or_else(|| why_not_partitions(job)) {
            Some(obstacle) => passed_over.push((RefreshMode::ChangedPartitions, obstacle.to_owned())),
            None => {
                let read = |(name, rows): (&&TableName, &f64)| match stale_files(job, name) {
                    Some(files) => job.definition.scans[*name] as f64 * estimated_rows(files),
                    None => *rows,
                };
                let written = stored_rows(&|key| job.stale.contains(key) && job.expected.contains_key(key));
                methods.push((Method::Partitions, base_rows.iter().map(read).sum::<f64>() + WRITTEN_ROW * written));
            }
        }
        methods.push((Method::Full, all_base_rows + WRITTEN_ROW * stored_rows(&|_| true)));

        let is_demanded = |method: &Method| job.strategy == Strategy::Deltas && matches!(method, Method::Deltas { .. });
        methods
            .sort_by(|left, right| is_demanded(&right.0).cmp(&is_demanded(&left.0)).then(left.1.total_cmp(&right.1)));
        let costs = methods.iter().map(|(method, cost)| (method.mode(), *cost)).collect();
        // Nothing could succeed where recomputing failed.
        methods.truncate(methods.iter().take_while(|(method, _)| matches!(method, Method::Deltas { .. })).count() + 1);
        Ok(Choice { methods, passed_over, costs, summaries, strategy: job.strategy })
    }

    pub(crate) async fn explain_choice(&self, job: &Job<'_>, choice: Choice) -> Result<Vec<String>> {
        let (best, _) = choice.methods.first().ok_or_else(|| Error::internal("no way to refresh"))?;
        let mut lines =
            vec![format!("Mode: {}", best.mode().name()), format!("Reason: {}", choice.reason(best.mode()))];
        lines.extend(choice.costs.iter().map(|(mode, cost)| format!("{}: costs about {cost:.0} rows", mode.name())));
        lines.extend(
            choice.passed_over.iter().map(|(mode, obstacle)| format!("{}: not possible: {obstacle}", mode.name())),
        );
        lines.extend(choice.summaries.iter().map(|summary| format!("Changed: {summary}")));
        match best {
            Method::Deltas { delta: Some(delta), pins } => {
                let plan = self.engine.plan(delta.first_plan(), pins, &[]).await?;
                lines.extend(plan.explain());
            }
            Method::Partitions => {
                let units = job.stale.iter().filter_map(|key| job.sources.units.get(key));
                let names: Vec<_> = units.map(|unit| job.view.partition_name(&job.table, &unit.values)).collect();
                lines.push(format!("Partitions: {}", names.join(", ")));
            }
            _ => {}
        }
        Ok(lines)
    }

    /// An error says why there are none.
    async fn deltas(
        &self,
        job: &Job<'_>,
        base_rows: f64,
        stale_rows: f64,
        summaries: &mut Vec<String>,
    ) -> Result<(Method, f64)> {
        if let Some(obstacle) = job.must_recompute {
            return Err(Error::invalid(obstacle));
        }
        let tables = self.changed_tables(job).await?;
        *summaries = tables.summaries;
        if tables.changes.is_empty() {
            return Ok((Method::Deltas { delta: None, pins: Pins::new() }, 0.0));
        }
        if job.strategy == Strategy::Partitions {
            return Err(Error::invalid("\"refresh_mode\" is \"pct\""));
        }
        let definition = &job.definition.normalized;
        let delta = delta(definition, &tables.changes).map_err(|obstacle| Error::invalid(obstacle.to_string()))?;
        let work = work(definition, &tables.sizes);
        let replacing = STORED_ROW * stale_rows + WRITTEN_ROW * work.changed_rows.min(stale_rows);
        let applying = match &delta {
            None | Some(Delta::Additions(_)) => 0.0,
            Some(Delta::Signed(_)) => replacing,
            Some(Delta::Groups(groups)) => replacing + groups.chance_of_recomputing() * REREAD_ROW * base_rows,
        };
        let cost = CHANGED_ROW * work.changed_rows + SEARCHED_ROW * work.searched_rows + applying;
        Ok((Method::Deltas { delta, pins: tables.pins }, cost))
    }
}

impl Definition {
    /// For `"refresh_mode" = "incremental"`: refuses a definition that some change would leave without a delta.
    pub fn require_deltas(&self) -> Result<()> {
        let any_change = |table: &TableName| {
            let name = table.to_reference();
            (name.clone(), TableChange { earlier: name.clone(), added: Some(name.clone()), removed: Some(name) })
        };
        let obstacle = match delta(&self.normalized, &self.scans.keys().map(any_change).collect()) {
            Ok(_) if self.is_repeatable => return Ok(()),
            Ok(_) => UNREPEATABLE.to_owned(),
            Err(obstacle) => obstacle.to_string(),
        };
        Err(Error::unsupported(format!(
            "it cannot be refreshed by deltas: {obstacle}; use \"refresh_mode\" = \"auto\""
        )))
    }
}

fn why_not_partitions(job: &Job) -> Option<&'static str> {
    let keeps_some = job.expected.keys().chain(job.recorded.keys()).any(|key| !job.stale.contains(key));
    match job.stale.contains(WHOLE) {
        true if job.table.partition_types.is_empty() => Some("the view has no partitions"),
        true => Some("its tables' files cannot be assigned to its partitions"),
        false => (!keeps_some).then_some("every partition has changed"),
    }
}

/// The files that the stale partitions are computed from, each once. `None` if they need all of the table.
pub(crate) fn stale_files<'a>(job: &'a Job, table: &'a TableName) -> Option<impl Iterator<Item = &'a Arc<Split>>> {
    let units = job.stale.iter().filter_map(|key| job.sources.units.get(key));
    let mut seen = HashSet::new();
    let files = units.filter_map(move |unit| unit.files.get(table)).flatten();
    (!job.sources.common.contains_key(table)).then(|| files.filter(move |split| seen.insert(Arc::as_ptr(split))))
}
