//! Finds subplans that could be computed once, such as the uses of a CTE.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, Hash, Hasher};

use datafusion::logical_expr::Expr;
use foldhash::fast::FixedState;

use super::expression::{column, ids_of, renamed, scalars_of};
use super::facts::follows_from;
use super::fuse::fuse;
use super::tree::{Id, Ids, Kind, Node, Op, Query};
use crate::scan::Scan;

/// Each fusion copies the plan so far.
const MOST_READERS: usize = 64;

/// A part, and then the way down from its top.
type Place = Vec<usize>;

/// Subplans that fuse.
pub struct Proposal {
    rows: Node,
    readers: Vec<Reader>,
    /// No run-time filter reaches an aggregate without keys, so nothing is lost by sharing it.
    pub surely_pays: bool,
}

struct Reader {
    place: Place,
    tests: Vec<Expr>,
    /// Those of its columns that have other numbers in the shared rows.
    same: HashMap<Id, Id>,
}

#[derive(Default)]
pub struct Proposer {
    /// Subplans that a proposal has started from, by their first columns and their shapes.
    tried: HashSet<(Option<Id>, u64)>,
    merges_totals: bool,
}

impl Proposer {
    /// It proposes aggregates without keys whose rows differ, as one whose calls have filters.
    pub fn of_totals() -> Self {
        Self { merges_totals: true, ..Self::default() }
    }

    /// The largest that is new, among those that would spare scans at least this many rows.
    pub fn next(&mut self, query: &Query, least_rows: f64) -> Option<Proposal> {
        let mut alike = BTreeMap::new();
        for (part, node) in query.parts.iter().enumerate() {
            survey(node, &mut vec![part], false, &mut alike);
        }
        let may_be_shared = |place: &Place| {
            if self.merges_totals { is_total(at(query, place)) } else { !must_stay_in_order(query, place) }
        };
        alike.values_mut().for_each(|places| places.retain(may_be_shared));
        let is_large = |places: &[Place]| {
            places[1..].iter().map(|place| rows_read(at(query, place))).sum::<u64>() as f64 >= least_rows
        };
        for (shape, places) in alike.iter().rev().filter(|(_, places)| places.len() > 1 && is_large(places)) {
            let name = |place: &Place| (at(query, place).outputs().first().copied(), shape.digest);
            let places = &places[..places.len().min(MOST_READERS)];
            for (position, first) in places.iter().enumerate() {
                if !self.tried.insert(name(first)) {
                    continue;
                }
                let proposal = propose(query, first, &places[position + 1..], self.merges_totals);
                if let Some(proposal) = proposal {
                    self.tried.extend(proposal.readers.iter().map(|reader| name(&reader.place)));
                    return Some(proposal);
                }
            }
        }
        None
    }
}

impl Proposal {
    pub fn apply(self, query: &mut Query) {
        let part = query.add_part(self.rows);
        for Reader { place, tests, same } in self.readers {
            let source = |id: &Id| same.get(id).copied().unwrap_or(*id);
            let outputs = at(query, &place).outputs();
            let sources: Ids = outputs.iter().map(source).chain(tests.iter().flat_map(ids_of)).collect();
            let (rows, read) = query.read(part, sources);
            let rows = rows.filtered(tests.iter().map(|test| renamed(test, &read)).collect());
            let node = place[1..].iter().fold(&mut query.parts[place[0]], |node, input| &mut node.inputs[*input]);
            *node = rows.computing(outputs.iter().map(|id| (*id, column(read[&source(id)]))).collect());
        }
    }
}

/// A subquery that gives one value is planned anew for each use of it, and conditions are copied freely. So one that has
/// subqueries of its own would multiply, and one with a random value could differ. Their rows are shared instead.
pub fn share_repeated_values(query: &mut Query) {
    let mut uses = vec![0; query.parts.len()];
    for (part, _) in query.nodes().flat_map(|node| node.op.expressions()).flat_map(scalars_of) {
        uses[part] += 1;
    }
    for part in (0..uses.len()).filter(|part| uses[*part] > 1) {
        let rows = &query.parts[part];
        if rows.is_volatile() || !query.parts_read_by(rows).is_empty() {
            let columns = rows.outputs().into_iter().map(|id| (id, id)).collect();
            let rows = query.parts[part].take();
            query.parts[part] = Node::new(Op::Read { part: query.add_part(rows), columns }, Vec::new());
        }
    }
}

pub fn rows_read(node: &Node) -> u64 {
    let own = |node: &Node| {
        if let Op::Scan(table) = &node.op { table.planned.as_ref().map(Scan::rows_to_read) } else { None }
    };
    node.nodes().filter_map(own).sum()
}

fn at<'a>(query: &'a Query, place: &[usize]) -> &'a Node {
    place[1..].iter().fold(&query.parts[place[0]], |node, input| &node.inputs[*input])
}

fn is_total(node: &Node) -> bool {
    matches!(&node.op, Op::Aggregate(aggregate) if aggregate.keys.is_empty())
}

/// Shared rows are read in no order.
fn must_stay_in_order(query: &Query, place: &[usize]) -> bool {
    match at(query, place).op {
        Op::Sort(_) => true,
        Op::Limit { .. } => {
            let mut above = (1..place.len()).rev().map(|depth| &at(query, &place[..depth]).op);
            let user = above.find(|op| !matches!(op, Op::Filter(_) | Op::Compute(_)));
            user.map_or(place[0] == 0, |op| matches!(op, Op::Limit { .. }))
        }
        _ => false,
    }
}

fn propose(query: &Query, first: &Place, others: &[Place], merges_totals: bool) -> Option<Proposal> {
    let mut rows = Some(at(query, first)).filter(|node| !node.is_volatile())?.clone();
    let mut readers = vec![Reader { place: first.clone(), tests: Vec::new(), same: HashMap::new() }];
    for place in others.iter().filter(|place| !at(query, place).is_volatile()) {
        let Some((fused, same)) = fuse(&rows, at(query, place), &query.columns, merges_totals) else { continue };
        // The shared rows cannot wait for a subquery that reads them.
        let awaited = query.parts_read_by(&fused.node);
        if readers.iter().map(|reader| &reader.place).chain([place]).any(|place| awaited.contains(&place[0])) {
            continue;
        }
        let [earlier, tests] = fused.rests;
        for reader in &mut readers {
            let new: Vec<Expr> = earlier.iter().filter(|test| !follows_from(test, &reader.tests)).cloned().collect();
            reader.tests.extend(new);
        }
        readers.push(Reader { place: place.clone(), tests, same });
        rows = fused.node;
    }
    let surely_pays = is_total(&rows) && !merges_totals;
    (readers.len() > 1).then_some(Proposal { rows, readers, surely_pays })
}

/// Of a plan, but for its filters and columns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    operators: usize,
    digest: u64,
}

/// A join that is only a step in a larger one is left out, as the steps will change.
fn survey(node: &Node, place: &mut Place, is_under_join: bool, alike: &mut BTreeMap<Shape, Vec<Place>>) -> Shape {
    let mut hasher = FixedState::default().build_hasher();
    let mut shape = Shape { operators: 1, digest: 0 };
    for (position, input) in node.inputs.iter().enumerate() {
        let is_step = match &node.op {
            Op::Join(join) => position == 0 || join.kind == Kind::Inner,
            op => is_under_join && matches!(op, Op::Filter(_)),
        };
        place.push(position);
        let below = survey(input, place, is_step, alike);
        place.pop();
        if matches!(node.op, Op::Filter(_) | Op::Compute(_)) {
            return below;
        }
        shape.operators += below.operators;
        below.digest.hash(&mut hasher);
    }
    std::mem::discriminant(&node.op).hash(&mut hasher);
    match &node.op {
        Op::Scan(table) => table.scan.table_name.hash(&mut hasher),
        Op::Read { part, .. } => part.hash(&mut hasher),
        Op::Aggregate(aggregate) => aggregate.keys.len().hash(&mut hasher),
        _ => {}
    }
    shape.digest = hasher.finish();
    let is_step = is_under_join && matches!(node.op, Op::Join(_));
    if !node.inputs.is_empty() && !is_step {
        alike.entry(shape).or_default().push(place.clone());
    }
    shape
}
