//! Turns logical plans into batches: the one scan, planning on DataFusion, and writes as plans.
//!
//! It knows no SQL and no view definitions. A logical plan names tables but no versions; the statement's
//! [`Pins`] supply those, so one plan can serve many statements.

mod distributed;
mod expressions;
mod held;
mod joins;
mod loops;
mod netting;
mod operators;
mod optimize;
mod physical;
mod pieces;
mod planner;
mod reuse;
mod running;
mod scan;
mod sending;
mod size;
mod write;

use std::collections::HashMap;
use std::sync::Arc;

use hydrofoil_catalog::TableVersion;
use hydrofoil_conf::TableName;

pub use distributed::{Cluster, Delegation, FileSource, Host, Links, Loans, Member, Peers, Work};
pub use expressions::evaluate;
pub use held::Held;
pub use netting::Removals;
pub use pieces::in_pieces;
pub use planner::{BatchStream, Engine, Plan, Settings};
pub use reuse::ReusablePlan;
pub use running::{MemoryBudget, Queue, Threads, aside};
pub use scan::{Analysis, CacheReport, Meter, Progress, ScanSource, pin_files, row_number_field, text};
pub use write::{
    Picked, Placement, ReadWriter, Routing, SentWriter, Tablet, WriteReport, WriteSite, Writer, as_stored, read_writer,
};

/// The version of each table that a statement reads.
pub type Pins = HashMap<TableName, Arc<dyn TableVersion>>;
