//! How far a running plan's scans have come.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::Count;

use super::exec::ScanExec;
use crate::Plan;

#[derive(Debug, Default, Clone, Copy)]
pub struct Progress {
    pub morsels: usize,
    pub morsels_started: usize,
    pub rows_read: usize,
}

/// Holds only the counters, so it keeps no operator's memory.
#[derive(Default)]
pub struct Meter(Vec<ScanMeter>);

pub(super) struct ScanMeter {
    pub morsels: usize,
    pub next_morsel: Arc<AtomicUsize>,
    pub rows_read: Count,
}

impl Plan {
    pub fn meter(&self) -> Meter {
        let mut meter = Meter::default();
        meter.add(&*self.root);
        meter
    }
}

impl Meter {
    pub fn read(&self) -> Progress {
        self.0.iter().fold(Progress::default(), |sum, scan| Progress {
            morsels: sum.morsels + scan.morsels,
            morsels_started: sum.morsels_started + scan.next_morsel.load(Ordering::Relaxed).min(scan.morsels),
            rows_read: sum.rows_read + scan.rows_read.value(),
        })
    }

    fn add(&mut self, plan: &dyn ExecutionPlan) {
        let scan = plan.downcast_ref::<ScanExec>().map(ScanExec::meter);
        // A shared subplan is met once for each of its readers.
        let is_new = |scan: &ScanMeter| !self.0.iter().any(|seen| Arc::ptr_eq(&seen.next_morsel, &scan.next_morsel));
        let scan = scan.filter(is_new);
        self.0.extend(scan);
        plan.children().into_iter().for_each(|child| self.add(&**child));
    }
}
