//! From a logical plan to a running one.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::catalog::Session;
use datafusion::common::ScalarValue;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{LogicalPlan, TableScan, UserDefinedLogicalNode};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, ExtensionPlanner, PhysicalPlanner};
use datafusion::prelude::SessionConfig;
use futures::stream::BoxStream;
use hydrofoil_cache::DecodedCache;
use hydrofoil_conf::{Config, Optimization, Optimizations, Result, TableName, Variables};
use parking_lot::RwLock;

use crate::Pins;
use crate::distributed::{Coordinator, Distribution};
use crate::optimize::{Optimized, Optimizer, Query, WithSharedExec, Workers};
use crate::physical::{finish_plan, first_rules, ready_to_run};
use crate::reuse::{ReusablePlan, fix_parameters_outside_scans};
use crate::running::{MemoryBudget, Run, Runner, Threads};
use crate::scan::{Analysis, CacheReport, Scan, ScanExec, with_remote_scans};

/// Up to this many scanned rows, handing batches between threads costs more than it gains.
pub(crate) const SMALL_INPUT_ROWS: u64 = 100_000;

pub type BatchStream = BoxStream<'static, Result<RecordBatch>>;

pub struct Engine {
    pub(crate) cache: Arc<DecodedCache>,
    pub(crate) analyses: RwLock<HashMap<TableName, Arc<Analysis>>>,
    pub(crate) runner: Arc<Runner>,
    pub(crate) parallel: Mode,
    /// One partition and no run-time filters, so the plan runs on the caller's task and can be reused.
    pub(crate) inline: Mode,
    pub(crate) coordinator: OnceLock<Arc<Coordinator>>,
}

/// How a plan is made. By default it runs in this process.
#[derive(Clone, Copy, Default)]
pub struct Settings<'a> {
    pub(crate) enabled: Optimizations,
    /// Whose workers run it, and from how many rows in one scan.
    pub(crate) warehouse: Option<(&'a str, u64)>,
    is_serial: bool,
}

#[derive(Clone)]
pub(crate) struct Mode {
    pub state: SessionState,
    pub task: Arc<TaskContext>,
}

/// Runs once.
pub struct Plan {
    pub(crate) root: Arc<dyn ExecutionPlan>,
    pub(crate) task: Arc<TaskContext>,
    pub(crate) reusable: Option<ReusablePlan>,
    /// What `root` was made of, with the estimates.
    pub(crate) query: Option<Query>,
    pub(crate) run: Run,
}

impl Engine {
    /// Empties `spill_dir`.
    pub fn new(config: &Config, spill_dir: &Path) -> Result<Self> {
        _ = std::fs::remove_dir_all(spill_dir);
        hydrofoil_functions::simd::switch(config.vector_instructions);
        let memory = MemoryBudget::new(config);
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::clone(&memory) as _)
            .with_temp_file_path(spill_dir)
            .with_max_temp_directory_size(u64::MAX)
            .build_arc()?;
        let mode = |settings: SessionConfig| {
            let state = SessionStateBuilder::new().with_config(settings);
            let state =
                state.with_physical_optimizer_rules(first_rules()).with_runtime_env(Arc::clone(&runtime)).build();
            Mode { task: state.task_ctx(), state }
        };

        let mut parallel = SessionConfig::new();
        // A view's columns are nullable where the base columns that they replace may not be.
        parallel.options_mut().execution.skip_physical_aggregate_schema_check = true;
        // The build sides are chosen already, from better estimates.
        parallel.options_mut().optimizer.join_reordering = false;
        // One shared hash table spares both sides a repartition, and keeps integer keys dense enough for an array.
        parallel.options_mut().optimizer.hash_join_single_partition_threshold = 256 << 20;
        parallel.options_mut().optimizer.hash_join_single_partition_threshold_rows = 8 << 20;
        // It allocates ten slots for each row of the LIMIT, outside the budget, however few rows there are.
        parallel.options_mut().optimizer.enable_topk_aggregation = false;
        // It serves `min(a)` by skipping rows that a `max(b + 1)` beside it still needs.
        parallel.options_mut().optimizer.enable_aggregate_dynamic_filter_pushdown = false;
        // Our joins make their own.
        parallel.options_mut().optimizer.enable_join_dynamic_filter_pushdown = false;
        // Each partition of a sort sets this much aside before it has a row.
        let execution = &mut parallel.options_mut().execution;
        let share = config.memory_shares().query_bytes as usize / 16 / execution.target_partitions;
        execution.sort_spill_reservation_bytes = execution.sort_spill_reservation_bytes.min(share);
        let mut inline = parallel.clone().with_target_partitions(1);
        let optimizer = &mut inline.options_mut().optimizer;
        optimizer.enable_dynamic_filter_pushdown = false;
        optimizer.enable_topk_dynamic_filter_pushdown = false;

        let cache = Arc::clone(&memory.cache);
        Ok(Self {
            cache,
            analyses: Default::default(),
            runner: Runner::new(config, memory),
            parallel: mode(parallel),
            inline: mode(inline),
            coordinator: OnceLock::new(),
        })
    }

    pub fn cache(&self) -> &DecodedCache {
        &self.cache
    }

    pub fn memory(&self) -> &Arc<MemoryBudget> {
        &self.runner.memory
    }

    pub fn threads(&self) -> &Threads {
        &self.runner.threads
    }

    /// `arguments` are the values of the plan's placeholders.
    pub async fn plan(&self, plan: &LogicalPlan, pins: &Pins, arguments: &[ScalarValue]) -> Result<Plan> {
        self.plan_with(plan, pins, arguments, Settings::default()).await
    }

    pub async fn plan_with(
        &self,
        plan: &LogicalPlan,
        pins: &Pins,
        arguments: &[ScalarValue],
        Settings { enabled, warehouse, is_serial }: Settings<'_>,
    ) -> Result<Plan> {
        let cluster = self.coordinator.get().zip(warehouse).filter(|(coordinator, (name, _))| coordinator.serves(name));
        let workers = cluster
            .map(|(coordinator, (name, least_rows))| Workers { count: coordinator.workers_in(name), least_rows });
        let optimizer = Optimizer { engine: self, pins, arguments, enabled, workers };
        let Optimized { plans, requests, is_small, suits_other_rows, is_for_workers, query } =
            optimizer.optimize(plan).await?;
        let mode = if is_small || is_serial { &self.inline } else { &self.parallel };
        let mut fixed_arguments = BTreeSet::new();
        let fixed = |planned| fix_parameters_outside_scans(planned, arguments, &mut fixed_arguments);
        let logical = with_remote_scans(plans, pins, arguments)?.into_iter().map(fixed).collect::<Result<Vec<_>>>()?;
        if let Some((coordinator, (warehouse, _))) = cluster.filter(|_| is_for_workers) {
            return Distribution::new(self, coordinator, warehouse, (logical, query)).plan(enabled, Vec::new()).await;
        }
        let root = mode.ready_to_run(mode.operators(&logical, enabled).await?, enabled)?;
        // A large one has to have its literals, by which its filters are simplified, and must not miss workers that join.
        let is_kept = is_small
            || suits_other_rows
                && arguments.is_empty()
                && self.coordinator.get().is_none()
                && enabled.has(Optimization::SmallPlans);
        let reusable =
            is_kept.then(|| ReusablePlan::new((&logical[0], &root), requests, fixed_arguments, is_small)).flatten();
        Ok(Plan { reusable, query: Some(query), ..self.runner.plan(root, &mode.task, is_small)? })
    }
}

impl<'a> Settings<'a> {
    /// On one thread of this process, so that a scan gives its rows in the order of its files.
    pub fn serial() -> Self {
        Self { is_serial: true, ..Self::default() }
    }

    pub fn in_warehouse(name: &'a str) -> Self {
        Self::of(name, &Variables::new(Default::default()))
    }

    pub fn of_session(variables: &'a Variables) -> Self {
        Self::of(variables.text("warehouse"), variables)
    }

    fn of(warehouse: &'a str, variables: &Variables) -> Self {
        let least_rows = variables.number("distributed_scan_rows").unsigned_abs();
        Self { enabled: variables.optimizations(), warehouse: Some((warehouse, least_rows)), is_serial: false }
    }
}

impl Mode {
    pub fn ready_to_run(&self, plan: Arc<dyn ExecutionPlan>, enabled: Optimizations) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(ready_to_run(plan, self.state.config_options(), enabled, (Vec::new(), &|_, _| ()))?)
    }

    /// `plans` are the result's, and then one for each set of shared rows.
    pub async fn operators(&self, plans: &[LogicalPlan], enabled: Optimizations) -> Result<Arc<dyn ExecutionPlan>> {
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(ScanPlanner)]);
        let mut roots = Vec::new();
        for planned in plans {
            let root = planner.create_physical_plan(planned, &self.state).await?;
            roots.push(finish_plan(root, planned, self.state.config_options(), enabled)?);
        }
        Ok(WithSharedExec::over(roots))
    }
}

impl Plan {
    /// About how many rows its scans read, after pruning.
    pub fn rows_to_read(&self) -> u64 {
        self.scans().map(Scan::rows_to_read).sum()
    }

    /// Of all its scans, wherever they ran.
    pub fn cache_report(&self) -> CacheReport {
        let mut total = self.run.job.as_ref().map(|job| job.distribution.cache_report()).unwrap_or_default();
        self.scans().for_each(|scan| total += scan.cache_report());
        total
    }

    /// Makes its scans cache all that they read, however large they are.
    pub fn cache_all(&self) {
        self.scans().for_each(Scan::cache_all);
        self.run.job.iter().for_each(|job| job.distribution.cache_all());
    }

    fn scans(&self) -> impl Iterator<Item = &Scan> {
        self.operators().filter_map(|node| Some(node.downcast_ref::<ScanExec>()?.scan()))
    }

    /// Those that run in this process.
    pub(crate) fn operators(&self) -> impl Iterator<Item = &Arc<dyn ExecutionPlan>> {
        let mut nodes = vec![&self.root];
        std::iter::from_fn(move || nodes.pop().inspect(|node| nodes.extend(node.children())))
    }

    /// Present if the plan can run again on other versions.
    pub fn take_reusable(&mut self) -> Option<ReusablePlan> {
        self.reusable.take()
    }
}

struct ScanPlanner;

#[async_trait]
impl ExtensionPlanner for ScanPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        _: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        _: &[Arc<dyn ExecutionPlan>],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> datafusion::common::Result<Option<Arc<dyn ExecutionPlan>>> {
        Ok(None)
    }

    async fn plan_table_scan(
        &self,
        _: &dyn PhysicalPlanner,
        table: &TableScan,
        session: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> datafusion::common::Result<Option<Arc<dyn ExecutionPlan>>> {
        let partitions = session.config().target_partitions();
        Ok(table.source.downcast_ref::<Scan>().map(|scan| Arc::new(ScanExec::new(scan.clone(), partitions)) as _))
    }
}
