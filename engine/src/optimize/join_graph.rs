//! Takes a tree of joins apart into its inputs and conditions, and puts it together again in the cheapest order.
//!
//! A left, semi, anti or mark join only adds to, or filters, each row of its left side. So its right side is an
//! *attachment*, which may be joined at any point after the inputs that its conditions use.

use std::collections::HashMap;

use datafusion::common::{Result, internal_err};
use datafusion::logical_expr::{Expr, Operator};

use super::estimate::{Cost, Estimator, Spread};
use super::expression::{as_column, as_equality, as_key, ids_of};
use super::join_search::{Attachment, Class, Input, Member, Search, Set, Step, members_of};
use super::tree::{Id, Join, Kind, Node, Op};

const MOST_INPUTS: usize = Set::BITS as usize;

#[derive(Default)]
struct Graph {
    leaves: Vec<Leaf>,
    /// Of the inner joins, and of filters between joins.
    tests: Vec<Expr>,
    /// Expressions over one input each, which must all be equal.
    equals: Vec<Vec<(Set, Expr)>>,
    owners: HashMap<Id, Set>,
}

struct Leaf {
    node: Node,
    cost: Cost,
    attachment: Option<(Kind, Vec<Expr>)>,
}

impl Node {
    pub fn starts_join_graph(&self) -> bool {
        matches!(self.op, Op::Join(_)) || self.joins_freely()
    }

    fn joins_freely(&self) -> bool {
        let is_repeatable = !self.op.expressions().into_iter().any(Expr::is_volatile);
        match &self.op {
            Op::Join(join) => is_repeatable && join.kind != Kind::Full,
            Op::Filter(_) => is_repeatable && self.inputs[0].joins_freely(),
            _ => false,
        }
    }
}

impl Estimator<'_> {
    pub fn order_joins(&mut self, mut node: Node) -> Result<(Node, Cost)> {
        let mut graph = Graph::default();
        if node.joins_freely() {
            self.add(&mut graph, node, MOST_INPUTS)?;
        } else if let Op::Join(Join { kind, tests, .. }) = node.op {
            self.add_leaf(&mut graph, node.inputs.remove(0), None)?;
            self.add_leaf(&mut graph, node.inputs.remove(0), Some((kind, tests)))?;
        }
        if self.reorders {
            // So that ties are broken alike, whatever the order of the FROM list.
            let name = |leaf: &Leaf| leaf.node.outputs().first().map(|id| self.columns.field(*id).name().clone());
            graph.leaves.sort_by_cached_key(|leaf| (leaf.cost.rows as u64, leaf.cost.total() as u64, name(leaf)));
        }
        for (position, leaf) in graph.leaves.iter().enumerate() {
            let tested = leaf
                .attachment
                .iter()
                .filter_map(|(kind, _)| if let Kind::Mark(mark) = kind { Some(*mark) } else { None });
            graph.owners.extend(leaf.node.outputs().into_iter().chain(tested).map(|id| (id, 1 << position)));
        }
        graph.find_equals();

        let mut search = self.search(&graph);
        let best = if self.reorders { search.cheapest() } else { search.as_written() };
        let Some(best) = best else { return internal_err!("the joins fit in no order") };
        let Step { cost, reach, .. } = search.steps[best];
        self.close(graph.owners.iter().filter(|(_, owner)| *owner & reach == 0).map(|(id, _)| *id));
        for (class, members) in graph.equals.iter().zip(&search.classes) {
            let fewest = members.members.iter().map(|member| member.distinct).fold(f64::MAX, f64::min);
            for id in class.iter().filter_map(|(_, value)| as_column(value)) {
                self.spreads.entry(id).and_modify(|spread| spread.distinct = fewest);
            }
        }
        Ok((graph.build(&search.steps, best), cost))
    }

    fn add(&mut self, graph: &mut Graph, mut node: Node, room: usize) -> Result<()> {
        if room < 2 || !node.joins_freely() {
            return self.add_leaf(graph, node, None);
        }
        let (before, left) = (graph.leaves.len(), node.inputs.remove(0));
        match node.op {
            Op::Join(Join { kind: Kind::Inner, tests, .. }) => {
                self.add(graph, left, room - 1)?;
                self.add(graph, node.inputs.remove(0), room - (graph.leaves.len() - before))?;
                graph.tests.extend(tests);
            }
            Op::Join(Join { kind, tests, .. }) => {
                self.add(graph, left, room - 1)?;
                self.add_leaf(graph, node.inputs.remove(0), Some((kind, tests)))?;
            }
            Op::Filter(tests) => {
                self.add(graph, left, room)?;
                graph.tests.extend(tests);
            }
            _ => return internal_err!("only joins and filters join freely"),
        }
        Ok(())
    }

    fn add_leaf(&mut self, graph: &mut Graph, node: Node, attachment: Option<(Kind, Vec<Expr>)>) -> Result<()> {
        let (node, cost) = self.plan(node)?;
        graph.leaves.push(Leaf { node, cost, attachment });
        Ok(())
    }

    fn search(&self, graph: &Graph) -> Search {
        let rows = |set: Set| members_of(set).map(|leaf| graph.leaves[leaf].cost.rows).fold(1.0, f64::max);
        let class = |values: &[&Expr], filters: bool| {
            let known = values.iter().map(|value| (graph.set_of(value), self.spread(value, rows(graph.set_of(value)))));
            let known: Vec<(Set, Spread)> = known.collect();
            // Joined columns draw on one domain, the narrowest of their spans, unless one shows that it has more values.
            let most = known.iter().map(|(_, spread)| spread.domain).fold(1.0, f64::max);
            let domain = known.iter().map(|(_, spread)| spread.span).fold(most, f64::min);
            let member = |(inputs, spread): (Set, Spread)| Member {
                inputs,
                distinct: spread.distinct,
                domain: domain.max(spread.distinct),
                shared_domain: domain,
                table_rows: spread.table_rows,
                is_unique: spread.domain > 0.8 * spread.table_rows,
                is_filterable: spread.is_filterable,
            };
            Class { members: known.into_iter().map(member).collect(), filters }
        };
        let equals =
            graph.equals.iter().map(|equals| class(&Vec::from_iter(equals.iter().map(|equal| &equal.1)), true));
        let (mut classes, mut tests): (Vec<Class>, _) = (equals.collect(), Vec::new());
        for test in &graph.tests {
            match as_equality(test).filter(|(left, _, right)| graph.set_of(left) & graph.set_of(right) == 0) {
                Some((left, _, right)) => classes.push(class(&[left, right], true)),
                None => tests.push((graph.set_of(test), self.share(test, rows(graph.set_of(test))).max(0.01))),
            }
        }
        let mut inputs = Vec::new();
        for (position, leaf) in graph.leaves.iter().enumerate() {
            let outputs = leaf.node.outputs();
            let attachment = leaf.attachment.as_ref().map(|(kind, tests)| {
                let keys = tests.iter().filter_map(|test| as_key(test, &outputs));
                let keys: Vec<Class> = keys.map(|(own, _, other)| class(&[other, own], false)).collect();
                let needs = tests.iter().fold(0, |needs, test| needs | graph.set_of(test)) & !(1 << position);
                let attachment = Attachment::new(*kind, needs, leaf.cost.rows, &keys, tests.len() > keys.len());
                classes.extend(keys);
                attachment
            });
            inputs.push(Input { cost: leaf.cost, columns: outputs.len() as f64, attachment });
        }
        Search::new(inputs, classes, tests)
    }
}

impl Graph {
    fn set_of(&self, expression: &Expr) -> Set {
        ids_of(expression).iter().filter_map(|id| self.owners.get(id)).fold(0, |set, owner| set | owner)
    }

    fn find_equals(&mut self) {
        for test in std::mem::take(&mut self.tests) {
            let side = |value: &Expr| {
                let set = self.set_of(value);
                let is_plain =
                    set.count_ones() == 1 && members_of(set).all(|leaf| self.leaves[leaf].attachment.is_none());
                is_plain.then(|| (set, value.clone()))
            };
            let sides = as_equality(&test).filter(|equality| equality.1 == Operator::Eq);
            let Some((left, right)) = sides
                .and_then(|(left, _, right)| side(left).zip(side(right)))
                .filter(|(left, right)| left.0 != right.0)
            else {
                self.tests.push(test);
                continue;
            };
            let joined = self.equals.extract_if(.., |class| class.contains(&left) || class.contains(&right));
            let mut class: Vec<_> = joined.flatten().collect();
            for member in [left, right] {
                if !class.contains(&member) {
                    class.push(member);
                }
            }
            class.sort_by_key(|member| member.0);
            self.equals.push(class);
        }
        self.equals.sort_by_cached_key(|class| Vec::from_iter(class.iter().map(|member| member.0)));
    }

    fn build(&mut self, steps: &[Step], step: usize) -> Node {
        let Step { inputs: set, cost, sides, .. } = steps[step];
        let Some([build, probe]) = sides else { return self.leaf(set) };
        let mut attachment = |side: usize| {
            let lone = steps[side].sides.is_none().then(|| steps[side].inputs.trailing_zeros() as usize)?;
            self.leaves[lone].attachment.take()
        };
        let (built, probed) = (attachment(build), attachment(probe));
        let builds_right = probed.is_none();
        let (left, right) = if builds_right { (probe, build) } else { (build, probe) };
        let left_node = self.build(steps, left);
        let (join, right_node, after) = match built.or(probed) {
            Some((kind, tests)) => {
                let node = self.leaves[steps[right].inputs.trailing_zeros() as usize].node.take();
                (Join { kind, tests, builds_right }, node, self.take_tests(set))
            }
            None => {
                let node = self.build(steps, right);
                let key = |class: &Vec<(Set, Expr)>| {
                    let within = |side: usize| class.iter().find(|member| member.0 & steps[side].inputs != 0);
                    Some(within(left)?.1.clone().eq(within(right)?.1.clone()))
                };
                let mut tests: Vec<Expr> = self.equals.iter().filter_map(key).collect();
                tests.extend(self.take_tests(set));
                (Join { kind: Kind::Inner, tests, builds_right }, node, Vec::new())
            }
        };
        Node { op: Op::Join(join), inputs: vec![left_node, right_node], rows: cost.rows }.filtered(after)
    }

    fn leaf(&mut self, set: Set) -> Node {
        let mut tests = self.take_tests(set);
        for class in &self.equals {
            let own: Vec<&Expr> = class.iter().filter(|member| member.0 == set).map(|member| &member.1).collect();
            tests.extend(own.windows(2).map(|pair| pair[0].clone().eq(pair[1].clone())));
        }
        self.leaves[set.trailing_zeros() as usize].node.take().filtered(tests)
    }

    /// Those that these inputs can decide.
    fn take_tests(&mut self, set: Set) -> Vec<Expr> {
        let (decided, left) =
            std::mem::take(&mut self.tests).into_iter().partition(|test| self.set_of(test) & !set == 0);
        self.tests = left;
        decided
    }
}
