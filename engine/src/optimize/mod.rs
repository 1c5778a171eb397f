//! The logical optimiser. It takes a bound plan and gives one that is ready for physical planning.
//!
//! Subqueries become joins, filters sink and unused columns go. Then the scans are planned and sampled, and the rest is
//! chosen by cost: which subplans to compute once, the order of the joins, and where to aggregate.

mod aggregates;
mod backward;
mod dependent;
mod determined;
mod estimate;
mod expected;
mod export;
mod expression;
mod facts;
mod filters;
mod fuse;
mod implied;
mod import;
mod join_graph;
mod join_search;
mod picks;
mod prune;
mod shared_rows;
mod sharing;
mod subquery;
mod tree;

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use futures::future::{BoxFuture, try_join_all};
use hydrofoil_conf::{Optimization, Optimizations, Result};

use self::aggregates::{Guide, absorb_computed, cascade_sets, group_below_joins, group_distinct};
use self::backward::filter_build_sides;
use self::determined::drop_determined_keys;
use self::estimate::estimate;
pub(crate) use self::expected::ExpectedRows;
use self::expression::ids_of;
use self::picks::with_picks;
use self::prune::prune;
pub(crate) use self::shared_rows::{SharedRows, SharedScanExec, WithSharedExec};
use self::sharing::{Proposer, rows_read, share_repeated_values};
pub(crate) use self::tree::Query;
use self::tree::{Ids, Node, Op, Table};
use crate::planner::SMALL_INPUT_ROWS;
use crate::scan::{Scan, ScanRequest};
use crate::{Engine, Held, Pins};

pub(crate) struct Optimizer<'a> {
    pub engine: &'a Engine,
    pub pins: &'a Pins,
    pub arguments: &'a [ScalarValue],
    pub enabled: Optimizations,
    pub workers: Option<Workers>,
}

#[derive(Clone, Copy)]
pub(crate) struct Workers {
    pub count: usize,
    /// Scans of at least this many rows go to them.
    pub least_rows: u64,
}

pub(crate) struct Optimized {
    /// The result's, and then one for each set of shared rows. Their scans of files are planned.
    pub plans: Vec<LogicalPlan>,
    pub requests: Vec<Arc<ScanRequest>>,
    pub is_small: bool,
    /// Nothing in it was chosen by the rows, or rests on their exact count.
    pub suits_other_rows: bool,
    pub is_for_workers: bool,
    /// What the plans were made of.
    pub query: Query,
}

impl Optimizer<'_> {
    /// Boxed, as the futures of its callers would nest too deeply for the compiler.
    pub fn optimize<'s>(&'s self, plan: &'s LogicalPlan) -> BoxFuture<'s, Result<Optimized>> {
        Box::pin(self.run(plan))
    }

    async fn run(&self, plan: &LogicalPlan) -> Result<Optimized> {
        let mut query = import::import(plan)?;
        prune(&mut query);
        filters::push_filters(&mut query, self.enabled)?;
        prune(&mut query);
        query.rewrite(|_, node| absorb_computed(node))?;

        let has_choices = query.parts.len() > 1
            || query.nodes().any(|node| match &node.op {
                Op::Aggregate(aggregate) => aggregate.sets.is_some(),
                _ => node.inputs.len() > 1,
            });
        self.plan_scans(&mut query, has_choices).await?;
        let held = query.tables_mut().into_iter().filter_map(|table| Held::rows_behind(&table.scan)).sum::<u64>();
        let is_for_workers = query.tables_mut().iter().flat_map(|table| &table.planned).any(|scan| scan.is_for_workers);
        let is_small = self.enabled.has(Optimization::SmallPlans)
            && !is_for_workers
            && query.parts.iter().map(rows_read).sum::<u64>() + held <= SMALL_INPUT_ROWS;
        if has_choices {
            self.choose(&mut query, is_small, is_for_workers).await?;
        }
        if self.enabled.has(Optimization::DistinctAsGroups) {
            query.rewrite(group_distinct)?;
        }
        if self.enabled.has(Optimization::BranchFreeCases) {
            query.rewrite(|query, node| with_picks(node, &query.columns))?;
        }
        share_repeated_values(&mut query);
        let used = prune(&mut query);
        self.plan_scans(&mut query, false).await?;

        let mut requests = Vec::new();
        for scan in query.tables_mut().into_iter().filter_map(|table| table.planned.as_mut()) {
            scan.may_be_replanned = is_small;
            requests.push(Arc::clone(&scan.request));
        }
        Ok(Optimized {
            plans: export::export(&query, &used, plan.schema())?,
            requests,
            is_small,
            suits_other_rows: !has_choices && !query.nodes().any(|node| matches!(node.op, Op::Limit { .. })),
            is_for_workers,
            query,
        })
    }

    async fn choose(&self, query: &mut Query, is_small: bool, is_for_workers: bool) -> Result<()> {
        // About what it takes to plan and start another operator or two.
        let least_gain = if self.enabled.has(Optimization::SmallPlans) { 500_000.0 } else { 0.0 };
        let is_divided = is_for_workers && self.has_several_workers();
        if !is_small && self.enabled.has(Optimization::SharedSubplans) {
            self.share(query, Proposer::default(), least_gain, is_divided).await?;
            if self.enabled.has(Optimization::MergedTotals) {
                self.share(query, Proposer::of_totals(), least_gain, is_divided).await?;
            }
        }
        let (_, spreads) = estimate(query, self.pins, self.enabled.has(Optimization::JoinOrder))?;
        let guide = Guide { spreads, least_gain };
        if !is_small && self.enabled.has(Optimization::AggregationBelowJoins) {
            query.rewrite(|query, node| group_below_joins(query, node, &guide))?;
        }
        if !is_small && self.enabled.has(Optimization::RollupFromFinest) {
            query.rewrite(|query, node| cascade_sets(query, node, &guide))?;
        }
        if !is_small && self.enabled.has(Optimization::DeterminedKeys) {
            drop_determined_keys(query, &guide).await?;
        }
        if !is_small && self.enabled.has(Optimization::BackwardFilters) {
            query.rewrite(|query, node| filter_build_sides(query, node, &guide))?;
        }
        Ok(())
    }

    fn has_several_workers(&self) -> bool {
        self.workers.is_some_and(|workers| workers.count > 1)
    }

    /// Shared rows get no run-time filters from their readers, so the whole plan is costed with and without them.
    async fn share(&self, query: &mut Query, mut proposer: Proposer, least_gain: f64, is_divided: bool) -> Result<()> {
        const MOST_PROPOSALS: usize = 16;
        let cost = |query: &Query| estimate(&mut query.clone(), self.pins, self.enabled.has(Optimization::JoinOrder));
        let mut known_cost = None;
        for _ in 0..MOST_PROPOSALS {
            let Some(proposal) = proposer.next(query, least_gain / 2.0) else { break };
            let (mut shared, surely_pays) = (query.clone(), proposal.surely_pays);
            proposal.apply(&mut shared);
            prune(&mut shared);
            self.plan_scans(&mut shared, true).await?;
            if is_divided && !self.shares_little(&shared)? {
                continue;
            }
            if surely_pays {
                (*query, known_cost) = (shared, None);
                continue;
            }
            let (before, after) = (known_cost.map_or_else(|| cost(query).map(|cost| cost.0), Ok)?, cost(&shared)?.0);
            known_cost = Some(before);
            if after + least_gain < before {
                (*query, known_cost) = (shared, Some(after));
            }
        }
        Ok(())
    }

    /// Shared rows are kept on the coordinator, and draw all that reads them there.
    fn shares_little(&self, query: &Query) -> Result<bool> {
        const MOST_ROWS: f64 = 500_000.0;
        let mut query = query.clone();
        estimate(&mut query, self.pins, self.enabled.has(Optimization::JoinOrder))?;
        let is_read = |node: &Node| matches!(node.op, Op::Read { .. });
        let is_large = |node: &Node| match &node.op {
            Op::Scan(table) => table.planned.as_ref().is_some_and(|scan| scan.is_for_workers),
            _ => is_read(node) && node.rows > MOST_ROWS,
        };
        Ok(!query.parts.iter().any(|part| part.nodes().any(is_read) && part.nodes().any(is_large)))
    }

    /// Those of files that are not planned yet.
    async fn plan_scans(&self, query: &mut Query, samples: bool) -> Result<()> {
        let keys = samples.then(|| keys(query));
        let mut scans = Vec::new();
        for table in query.tables_mut().into_iter().filter(|table| table.planned.is_none()) {
            scans.push(self.plan_scan(table, keys.as_ref()));
        }
        try_join_all(scans).await.map(drop)
    }

    async fn plan_scan(&self, table: &mut Table, keys: Option<&Ids>) -> Result<()> {
        let Some(request) = ScanRequest::new(&table.to_scan(None)?)? else { return Ok(()) };
        if self.pins.get(&request.table).is_some_and(|version| version.remote().is_some()) {
            return Ok(());
        }
        let colocation = self.pins.get(&request.table).and_then(|version| version.colocation());
        let request = ScanRequest { enabled: self.enabled, colocation, ..request };
        let scan = table.planned.insert(Scan::plan(&Arc::new(request), self.pins, self.arguments, self.engine).await?);
        scan.is_for_workers = self.workers.is_some_and(|workers| scan.rows_to_read() >= workers.least_rows);
        if scan.is_for_workers && self.has_several_workers() && self.enabled.has(Optimization::KeyRanges) {
            scan.find_clustering().await?;
        }
        if let Some(keys) = keys {
            let own: Vec<usize> = table.outputs.intersection(keys).map(|id| id - table.first).collect();
            scan.sample(&own).await?;
        }
        Ok(())
    }
}

/// The columns whose distinct values matter: those that are joined on, grouped by or tested above a scan.
fn keys(query: &Query) -> Ids {
    let mut keys = Ids::new();
    for node in query.parts_in_order().into_iter().rev().flat_map(|part| query.parts[part].nodes()) {
        let is_key = |id: &usize| keys.contains(id);
        let more: Vec<usize> = match &node.op {
            Op::Join(_) | Op::Filter(_) => node.op.expressions().into_iter().flat_map(ids_of).collect(),
            Op::Aggregate(aggregate) => aggregate.keys.iter().flat_map(|key| ids_of(&key.1)).collect(),
            Op::Compute(values) => {
                values.iter().filter(|value| is_key(&value.0)).flat_map(|value| ids_of(&value.1)).collect()
            }
            Op::Read { columns, .. } => columns.iter().filter(|pair| is_key(&pair.0)).map(|pair| pair.1).collect(),
            Op::Union { columns, sources } => {
                let pairs = sources.iter().flat_map(|ids| columns.iter().zip(ids));
                pairs.filter(|pair| is_key(pair.0)).map(|pair| *pair.1).collect()
            }
            _ => Vec::new(),
        };
        keys.extend(more);
    }
    keys
}
