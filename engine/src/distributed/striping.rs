//! Chooses the stripes that each clustered scan is divided by.
//!
//! Scans that are joined on their clustered columns follow the largest of them, which thus goes to the same workers in
//! every query.

use std::collections::HashMap;
use std::sync::Arc;

use super::Node;
use crate::operators::{JoinExec, column_below, plain_column};
use crate::scan::{Scan, ScanExec, Stripes};

/// By the address of the operator.
#[derive(Default)]
pub(super) struct Striping(HashMap<usize, Stripes>);

impl Striping {
    pub fn of(root: &Node, workers: &[u64]) -> Self {
        let (mut families, mut pending) = (Vec::<Vec<&Node>>::new(), vec![root]);
        while let Some(node) = pending.pop() {
            pending.extend(node.children());
            let keys = node.downcast_ref::<JoinExec>().map_or(0, |join| join.keys()[0].len());
            let joined = (0..keys).map(|key| [0, 1].map(|side| sources_in_join(node, side, key)).concat());
            for mut family in joined.chain(scan_of(node).map(|_| vec![node])).filter(|family| !family.is_empty()) {
                let meets =
                    |other: &mut Vec<&Node>| other.iter().any(|it| family.iter().any(|own| Arc::ptr_eq(it, own)));
                let others = Vec::from_iter(families.extract_if(.., meets).flatten());
                family.retain(|own| !others.iter().any(|it| Arc::ptr_eq(it, own)));
                families.push([others, family].concat());
            }
        }
        let mut chosen = HashMap::new();
        for family in families {
            let scans = || family.iter().filter_map(|node| Some((address(node), scan_of(node)?)));
            let largest = scans().map(|(_, scan)| scan).max_by_key(|scan| scan.rows_to_read());
            let lead = largest.and_then(|scan| scan.own_stripes(workers));
            for (address, scan) in scans() {
                let stripes = lead.clone().filter(|lead| scan.can_follow(lead)).or_else(|| scan.own_stripes(workers));
                chosen.extend(stripes.map(|stripes| (address, stripes)));
            }
        }
        Self(chosen)
    }

    pub fn of_scan(&self, node: &Node) -> Option<&Stripes> {
        self.0.get(&address(node))
    }
}

fn address(node: &Node) -> usize {
    Arc::as_ptr(node).addr()
}

fn scan_of(node: &Node) -> Option<&Scan> {
    node.downcast_ref().map(ScanExec::scan)
}

/// The scans whose clustered column gives this one.
fn sources(node: &Node, column: usize) -> Vec<&Node> {
    if let Some(scan) = scan_of(node) {
        return Vec::from_iter((scan.clustered_output() == Some(column)).then_some(node));
    }
    if let Some(join) = node.downcast_ref::<JoinExec>() {
        let values = [0, 1].into_iter().flat_map(|side| (0..join.sides()[side].len()).map(move |at| (side, at)));
        let equal = values.filter(|(side, at)| join.outputs_of(*side, *at).contains(&column));
        return equal.flat_map(|(side, at)| sources_in_join(node, side, at)).collect();
    }
    let [input] = node.children()[..] else { return Vec::new() };
    column_below(node, input, column).map_or(Vec::new(), |column| sources(input, column))
}

fn sources_in_join(node: &Node, side: usize, position: usize) -> Vec<&Node> {
    let input = node.children()[side];
    let column = node.downcast_ref::<JoinExec>().and_then(|join| plain_column(&join.sides()[side][position], input));
    column.map_or(Vec::new(), |column| sources(input, column))
}
