//! The plan that the optimiser works on.
//!
//! Every column has a number of its own, and an operator passes on all the columns that it can. So operators can move
//! without any renaming, and nothing has a schema to keep up to date.

use std::collections::{BTreeSet, HashMap};

use datafusion::common::Result;
use datafusion::logical_expr::{Expr, SortExpr, TableScan};

use super::expression::{Columns, column, ids_of, replaced, scalars_of};
use crate::scan::Scan;

pub type Id = usize;
pub type Ids = BTreeSet<Id>;
/// A column, and what it is computed from.
pub type Value = (Id, Expr);

#[derive(Clone)]
pub struct Query {
    /// The first gives the result. The others are subqueries that give one value, and rows that are read several times.
    pub parts: Vec<Node>,
    pub result: Vec<Id>,
    pub columns: Columns,
}

#[derive(Clone)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Node>,
    /// An estimate, once joins are ordered.
    pub rows: f64,
}

#[derive(Clone)]
pub enum Op {
    Scan(Box<Table>),
    Values {
        columns: Vec<Id>,
        rows: Vec<Vec<Expr>>,
    },
    /// The rows of another part. Each pair is a column here and the part's column.
    Read {
        part: usize,
        columns: Vec<(Id, Id)>,
    },
    Filter(Vec<Expr>),
    Compute(Vec<Value>),
    Join(Join),
    Aggregate(Aggregate),
    Window(Vec<Value>),
    /// Repeats each row for each item of an array. The column is the item.
    Unnest(Value),
    Sort(Vec<SortExpr>),
    Limit {
        skip: usize,
        fetch: Option<usize>,
    },
    /// `sources` has the columns of each input.
    Union {
        columns: Vec<Id>,
        sources: Vec<Vec<Id>>,
    },
}

#[derive(Clone)]
pub struct Table {
    /// Only its name and source count.
    pub scan: TableScan,
    /// The table's columns are numbered from this.
    pub first: Id,
    pub outputs: Ids,
    pub tests: Vec<Expr>,
    /// Dropped whenever the outputs or tests change.
    pub planned: Option<Scan>,
}

#[derive(Clone)]
pub struct Join {
    pub kind: Kind,
    pub tests: Vec<Expr>,
    pub builds_right: bool,
}

/// There are no right joins: the inputs change places.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Inner,
    Left,
    Full,
    Semi,
    Anti,
    /// An anti join on one equality, for which NULL on either side may be a match.
    NotIn,
    /// The left rows, and a column that says whether each has a match.
    Mark(Id),
}

#[derive(Clone)]
pub struct Aggregate {
    /// A key that is a plain column may keep its number.
    pub keys: Vec<Value>,
    pub sets: Option<GroupingSets>,
    pub calls: Vec<Value>,
}

#[derive(Clone)]
pub struct GroupingSets {
    /// A bit for each key that the row's set leaves out. The last key has the lowest.
    pub id: Id,
    /// Positions among the keys.
    pub members: Vec<Vec<usize>>,
}

impl Query {
    /// The parts in use, each after those that it reads.
    pub fn parts_in_order(&self) -> Vec<usize> {
        let mut order = self.parts_read_by(&self.parts[0]);
        order.push(0);
        order
    }

    /// Directly or not, each after those that it reads.
    pub fn parts_read_by(&self, rows: &Node) -> Vec<usize> {
        fn visit(query: &Query, rows: &Node, seen: &mut [bool], order: &mut Vec<usize>) {
            for node in rows.nodes() {
                let read = if let Op::Read { part, .. } = node.op { Some(part) } else { None };
                let scalars = node.op.expressions().into_iter().flat_map(scalars_of).map(|(part, _)| part);
                for part in read.into_iter().chain(scalars) {
                    if !std::mem::replace(&mut seen[part], true) {
                        visit(query, &query.parts[part], seen, order);
                        order.push(part);
                    }
                }
            }
        }
        let mut order = Vec::new();
        visit(self, rows, &mut vec![false; self.parts.len()], &mut order);
        order
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.parts.iter().flat_map(Node::nodes)
    }

    pub fn tables_mut(&mut self) -> Vec<&mut Table> {
        let (mut tables, mut pending) = (Vec::new(), Vec::from_iter(&mut self.parts));
        while let Some(Node { op, inputs, .. }) = pending.pop() {
            pending.extend(inputs);
            if let Op::Scan(table) = op {
                tables.push(&mut **table);
            }
        }
        tables
    }

    /// Rewrites each part, and any that the rewriting adds is left as it is.
    pub fn rewrite(&mut self, mut change: impl FnMut(&mut Self, Node) -> Result<Node>) -> Result<()> {
        for part in 0..self.parts.len() {
            let node = self.parts[part].take();
            self.parts[part] = change(self, node)?;
        }
        Ok(())
    }

    pub fn add_part(&mut self, node: Node) -> usize {
        self.parts.push(node);
        self.parts.len() - 1
    }

    /// Reads these columns of a part under new numbers, which it also returns.
    pub fn read(&mut self, part: usize, sources: impl IntoIterator<Item = Id>) -> (Node, HashMap<Id, Id>) {
        let columns: Vec<_> = sources.into_iter().map(|source| (self.columns.like(source), source)).collect();
        let renamed = columns.iter().map(|&(id, source)| (source, id)).collect();
        (Node::new(Op::Read { part, columns }, Vec::new()), renamed)
    }

    /// Gives a copy of a plan columns of its own, and notes their new numbers.
    pub fn renumber(&mut self, node: &mut Node, renamed: &mut HashMap<Id, Id>) {
        node.inputs.iter_mut().for_each(|input| self.renumber(input, renamed));
        if let Op::Scan(table) = &mut node.op {
            let first = self.columns.add_all(&table.scan.source.schema());
            renamed.extend(table.outputs.iter().map(|id| (*id, id - table.first + first)));
            let moved = |test| replaced(test, |id| Some(column(id - table.first + first)));
            table.tests = std::mem::take(&mut table.tests).into_iter().map(moved).collect();
            (table.first, table.outputs) = (first, table.outputs.iter().map(|id| renamed[id]).collect());
            table.planned = None;
        } else {
            node.op.replace_columns(|id| renamed.get(&id).copied().map(column));
        }
        let own: Vec<&mut Id> = match &mut node.op {
            Op::Values { columns, .. } => columns.iter_mut().collect(),
            Op::Union { columns, sources } => columns.iter_mut().chain(sources.iter_mut().flatten()).collect(),
            Op::Read { columns, .. } => columns.iter_mut().map(|pair| &mut pair.0).collect(),
            Op::Compute(values) | Op::Window(values) => values.iter_mut().map(|value| &mut value.0).collect(),
            Op::Aggregate(Aggregate { keys, sets, calls }) => {
                let values = keys.iter_mut().chain(calls).map(|value| &mut value.0);
                values.chain(sets.as_mut().map(|sets| &mut sets.id)).collect()
            }
            Op::Join(Join { kind: Kind::Mark(id), .. }) | Op::Unnest((id, _)) => vec![id],
            Op::Scan(_) | Op::Filter(_) | Op::Join(_) | Op::Sort(_) | Op::Limit { .. } => Vec::new(),
        };
        for id in own {
            *id = *renamed.entry(*id).or_insert_with(|| self.columns.like(*id));
        }
    }
}

impl Node {
    pub fn new(op: Op, inputs: Vec<Self>) -> Self {
        Self { op, inputs, rows: 1.0 }
    }

    pub fn one_row() -> Self {
        Self::new(Op::Values { columns: Vec::new(), rows: vec![Vec::new()] }, Vec::new())
    }

    pub fn empty(columns: impl IntoIterator<Item = Id>) -> Self {
        Self::new(Op::Values { columns: columns.into_iter().collect(), rows: Vec::new() }, Vec::new())
    }

    pub fn is_empty(&self) -> bool {
        matches!(&self.op, Op::Values { rows, .. } if rows.is_empty())
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::empty([]))
    }

    pub fn under(self, op: Op) -> Self {
        Self { op, rows: self.rows, inputs: vec![self] }
    }

    pub fn filtered(self, tests: Vec<Expr>) -> Self {
        if tests.is_empty() { self } else { self.under(Op::Filter(tests)) }
    }

    pub fn computing(self, values: Vec<Value>) -> Self {
        if values.is_empty() { self } else { self.under(Op::Compute(values)) }
    }

    pub fn grouped(self, keys: Vec<Value>, calls: Vec<Value>) -> Self {
        self.under(Op::Aggregate(Aggregate { keys, sets: None, calls }))
    }

    pub fn joined(self, kind: Kind, right: Self, tests: Vec<Expr>) -> Self {
        Self::new(Op::Join(Join { kind, tests, builds_right: kind != Kind::NotIn }), vec![self, right])
    }

    /// This one and all below it, each before its inputs.
    pub fn nodes(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || pending.pop().inspect(|node| pending.extend(node.inputs.iter().rev())))
    }

    pub fn map_inputs(mut self, change: impl FnMut(Self) -> Result<Self>) -> Result<Self> {
        self.inputs = self.inputs.into_iter().map(change).collect::<Result<_>>()?;
        Ok(self)
    }

    pub fn outputs(&self) -> Ids {
        let (mut outputs, mut pending) = (Vec::new(), vec![self]);
        while let Some(node) = pending.pop() {
            outputs.extend(node.op.own_columns());
            pending.extend(match &node.op {
                Op::Aggregate(_) | Op::Union { .. } => &[],
                Op::Join(join) if !join.kind.gives_pairs() => &node.inputs[..1],
                _ => &node.inputs[..],
            });
        }
        outputs.into_iter().collect()
    }

    /// The columns that it uses of a query around it.
    pub fn outer_columns(&self) -> Ids {
        let above_scans = self.nodes().filter(|node| !matches!(node.op, Op::Scan(_)));
        let mut used: Ids = above_scans.flat_map(|node| node.op.expressions()).flat_map(ids_of).collect();
        for id in self.nodes().flat_map(|node| node.op.own_columns()) {
            used.remove(&id);
        }
        used
    }

    pub fn is_volatile(&self) -> bool {
        self.nodes().any(|node| node.op.expressions().into_iter().any(Expr::is_volatile))
    }
}

impl Op {
    /// The columns that start here.
    pub fn own_columns(&self) -> Vec<Id> {
        match self {
            Self::Scan(table) => table.outputs.iter().copied().collect(),
            Self::Values { columns, .. } | Self::Union { columns, .. } => columns.clone(),
            Self::Read { columns, .. } => columns.iter().map(|pair| pair.0).collect(),
            Self::Compute(values) | Self::Window(values) => values.iter().map(|value| value.0).collect(),
            Self::Aggregate(Aggregate { keys, sets, calls }) => {
                keys.iter().chain(calls).map(|value| value.0).chain(sets.as_ref().map(|sets| sets.id)).collect()
            }
            Self::Join(Join { kind: Kind::Mark(id), .. }) | Self::Unnest((id, _)) => vec![*id],
            Self::Filter(_) | Self::Join(_) | Self::Sort(_) | Self::Limit { .. } => Vec::new(),
        }
    }

    pub fn expressions(&self) -> Vec<&Expr> {
        match self {
            Self::Scan(table) => table.tests.iter().collect(),
            Self::Filter(tests) | Self::Join(Join { tests, .. }) => tests.iter().collect(),
            Self::Compute(values) | Self::Window(values) => values.iter().map(|value| &value.1).collect(),
            Self::Aggregate(Aggregate { keys, calls, .. }) => keys.iter().chain(calls).map(|value| &value.1).collect(),
            Self::Unnest((_, array)) => vec![array],
            Self::Sort(keys) => keys.iter().map(|key| &key.expr).collect(),
            Self::Values { .. } | Self::Read { .. } | Self::Limit { .. } | Self::Union { .. } => Vec::new(),
        }
    }

    /// In its expressions.
    pub fn replace_columns(&mut self, by: impl Fn(Id) -> Option<Expr>) {
        let expressions: Vec<&mut Expr> = match self {
            Self::Scan(table) => table.tests.iter_mut().collect(),
            Self::Filter(tests) | Self::Join(Join { tests, .. }) => tests.iter_mut().collect(),
            Self::Compute(values) | Self::Window(values) => values.iter_mut().map(|value| &mut value.1).collect(),
            Self::Aggregate(Aggregate { keys, calls, .. }) => {
                keys.iter_mut().chain(calls).map(|value| &mut value.1).collect()
            }
            Self::Unnest((_, array)) => vec![array],
            Self::Sort(keys) => keys.iter_mut().map(|key| &mut key.expr).collect(),
            Self::Values { .. } | Self::Read { .. } | Self::Limit { .. } | Self::Union { .. } => Vec::new(),
        };
        for expression in expressions {
            *expression = replaced(std::mem::take(expression), &by);
        }
    }
}

impl Kind {
    pub fn gives_pairs(self) -> bool {
        matches!(self, Self::Inner | Self::Left | Self::Full)
    }
}

impl Aggregate {
    /// Whether it gives a row even for no input.
    pub fn has_grand_total(&self) -> bool {
        self.keys.is_empty() || self.sets.as_ref().is_some_and(|sets| sets.members.iter().any(Vec::is_empty))
    }
}

/// Keys that keep their numbers.
pub fn same_keys(ids: impl IntoIterator<Item = Id>) -> Vec<Value> {
    ids.into_iter().map(|id| (id, column(id))).collect()
}
