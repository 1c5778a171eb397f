//! A test of well under a microsecond that rules out most views before they are matched.
//!
//! Each scan of a view needs a scan in the query of the same table, that uses no column which the view never
//! mentions, and whose filters let through some of the view's rows. Passing proves nothing.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use hydrofoil_functions::parameters;

use crate::domain::Domain;

#[derive(Debug, Clone)]
pub struct Footprint(Vec<Scanned>);

/// Better fits sort first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    AllRows,
    SomeRows,
    /// The view filters on a column that the query does not, so it may hold a tiny share of the rows.
    Slice,
}

/// A set of columns has a bit for each position in the table, modulo 128.
#[derive(Debug, Clone)]
struct Scanned {
    table: u64,
    mentioned: u128,
    /// A column without NULLs that is only counted is not needed.
    needed: u128,
    ranges: Vec<(usize, Domain)>,
}

impl Footprint {
    /// `plan` is normalized.
    pub fn new(plan: &LogicalPlan, arguments: &[ScalarValue]) -> Self {
        let (mut scans, mut counted) = (Vec::new(), HashSet::new());
        _ = plan.apply_with_subqueries(|node| {
            match node {
                LogicalPlan::TableScan(scan) => scans.push(Scanned::new(scan, &counted, arguments)),
                LogicalPlan::Aggregate(aggregate) => {
                    let calls = aggregate.aggr_expr.iter().map(|call| call.clone().unalias());
                    for call in calls
                        .filter(|call| matches!(call, Expr::AggregateFunction(call) if call.func.name() == "count"))
                    {
                        counted.extend(call.column_refs().into_iter().map(|column| column.name.clone()));
                    }
                }
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        });
        Self(scans)
    }

    /// How well a view with this footprint may fit. With `has_keys`, some of its scans may be needless.
    pub fn fit(&self, query: &Self, has_keys: bool) -> Option<Fit> {
        let mut fits = self.0.iter().map(|stored| query.0.iter().filter_map(|wanted| stored.fit(wanted)).min());
        if has_keys { fits.flatten().max() } else { fits.try_fold(Fit::AllRows, |worst, fit| Some(worst.max(fit?))) }
    }
}

impl Scanned {
    fn new(scan: &TableScan, counted: &HashSet<String>, arguments: &[ScalarValue]) -> Self {
        let schema = scan.source.schema();
        let table = BuildHasherDefault::<DefaultHasher>::new().hash_one(&scan.table_name);
        let mut scanned = Self { table, mentioned: 0, needed: 0, ranges: Vec::new() };
        let filtered = scan.filters.iter().flat_map(Expr::column_refs).map(|column| &column.name);
        for name in scan.projected_schema.fields().iter().map(|field| field.name()).chain(filtered) {
            let Some((position, field)) = schema.column_with_name(name) else { continue };
            scanned.mentioned |= 1 << (position % 128);
            scanned.needed |= u128::from(field.is_nullable() || !counted.contains(name)) << (position % 128);
        }
        for filter in scan.filters.iter().filter_map(|filter| parameters::substitute(filter.clone(), arguments).ok()) {
            if let Some((Expr::Column(column), domain)) = Domain::of(&filter)
                && let Ok(position) = schema.index_of(&column.name)
            {
                match scanned.ranges.iter_mut().find(|(known, _)| *known == position) {
                    Some((_, known)) => *known = known.intersect(&domain),
                    None => scanned.ranges.push((position, domain)),
                }
            }
        }
        scanned
    }

    fn fit(&self, wanted: &Self) -> Option<Fit> {
        if self.table != wanted.table || wanted.needed & !self.mentioned != 0 {
            return None;
        }
        self.ranges.iter().try_fold(Fit::AllRows, |worst, (column, stored)| {
            match wanted.ranges.iter().find(|(other, _)| other == column) {
                Some((_, wanted)) if wanted.is_within(stored) => Some(worst),
                Some((_, wanted)) if !wanted.overlaps(stored) => None,
                Some(_) => Some(worst.max(Fit::SomeRows)),
                None => Some(Fit::Slice),
            }
        })
    }
}
