//! A test of well under a microsecond that rules out most views before they are matched.
//!
//! Each scan of a view needs a scan in the query of the same table, that uses no column which the view never
//! mentions or keeps only in other aggregates, and whose filters let through some of the view's rows. Passing proves nothing.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use hydrofoil_functions::parameters;

use crate::column_uses::{KNOWN, UNKNOWN, Uses, VALUE, column_uses};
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
#[derive(Debug, Clone, Default)]
struct Scanned {
    table: u64,
    mentioned: u128,
    /// A column without NULLs that is only counted is not needed.
    needed: u128,
    /// For each of the [`KNOWN`] uses: the columns that have it for certain, and those that could serve it.
    uses: [(u128, u128); KNOWN.len()],
    ranges: Vec<(usize, Domain)>,
    /// A hash of each filter that is not a range of one column.
    other_filters: Vec<u64>,
}

impl Footprint {
    /// `plan` is normalized.
    pub fn new(plan: &LogicalPlan, arguments: &[ScalarValue]) -> Self {
        let (mut scans, mut counted) = (Vec::new(), HashSet::new());
        let uses = column_uses(plan);
        _ = plan.apply_with_subqueries(|node| {
            match node {
                LogicalPlan::TableScan(scan) => {
                    let uses = uses.iter().find(|(other, _)| std::ptr::eq(*other, scan));
                    scans.push(Scanned::new(scan, uses.map_or(&[], |(_, uses)| uses), &counted, arguments))
                }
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

    /// Whether the view has a filter, other than a range, that the query lacks. Only the matcher can tell if it follows.
    pub fn has_other_filter_than(&self, query: &Self) -> bool {
        let is_shared = |filter: &u64| query.0.iter().any(|wanted| wanted.other_filters.contains(filter));
        !self.0.iter().flat_map(|stored| &stored.other_filters).all(is_shared)
    }
}

impl Scanned {
    /// `uses` are those of its outputs, if they are known.
    fn new(scan: &TableScan, uses: &[Uses], counted: &HashSet<String>, arguments: &[ScalarValue]) -> Self {
        let (schema, hasher) = (scan.source.schema(), BuildHasherDefault::<DefaultHasher>::new());
        let mut scanned = Self { table: hasher.hash_one(&scan.table_name), ..Self::default() };
        let outputs = scan.projected_schema.fields().iter().map(|field| field.name());
        let filtered = scan.filters.iter().flat_map(Expr::column_refs).map(|column| (&column.name, VALUE));
        for (name, uses) in outputs.zip(uses.iter().copied().chain(std::iter::repeat(UNKNOWN))).chain(filtered) {
            let Some((position, field)) = schema.column_with_name(name) else { continue };
            for ((certain, possible), how) in scanned.uses.iter_mut().zip(KNOWN) {
                *certain |= u128::from(uses & how != 0) << (position % 128);
                *possible |= u128::from(uses & (how | VALUE | UNKNOWN) != 0) << (position % 128);
            }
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
            } else {
                scanned.other_filters.push(hasher.hash_one(&filter));
            }
        }
        scanned
    }

    fn fit(&self, wanted: &Self) -> Option<Fit> {
        let lacks = |(own, wanted): (&(u128, u128), &(u128, u128))| wanted.0 & !own.1;
        let lacking = self.uses.iter().zip(&wanted.uses).map(lacks).fold(!self.mentioned, |all, some| all | some);
        if self.table != wanted.table || wanted.needed & lacking != 0 {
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
