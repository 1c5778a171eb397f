//! Brings a normalized plan to a [`Block`]. What stands below a clause that SQL runs earlier becomes a leaf.

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, JoinType, NullEquality, ScalarValue};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Aggregate, Expr, ExprSchemable, FetchType, GroupingSet, Join, Limit, LogicalPlan, Operator, SkipType, TableScan,
    binary_expr, lit,
};

use crate::block::{
    Block, Leaf, Select, SideJoin, Slots, Top, contains, is_null_with_its_columns, numbered, slot_column, slot_of,
};

/// Writing nested projections out in full can double an expression at each level.
const MAX_EXPRESSION_NODES: usize = 200_000;
/// Of a view with more grouping sets, none is matched by itself.
const MAX_LEVELS: usize = 64;

/// What the plan has that a block cannot hold.
pub(crate) type Unmatched = &'static str;

/// Takes only some of a plan's rows, which may form a flatter block than all of them do.
#[derive(Clone, Copy, Default)]
pub(crate) struct Slice {
    /// Reads each full join as this left or right join.
    pub full_join: Option<JoinType>,
    /// Keeps only this one of the grouping sets.
    pub level: Option<usize>,
}

pub(crate) struct Flattener {
    pub block: Block,
    /// The kept side of each full join that was read as a one-sided one, with the predicates that its rows pass.
    pub kept_sides: Vec<(Slots, Vec<Expr>)>,
    /// How many grouping sets [`Slice::level`] chose from.
    pub levels: usize,
    slice: Slice,
    nodes_left: usize,
}

/// The last clause that the block has room for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Clause {
    Where,
    Having,
    Window,
    Qualify,
    Limit,
}

impl Block {
    pub fn new(plan: &LogicalPlan) -> Result<Self, Unmatched> {
        Ok(Flattener::run(plan, Slice::default())?.block)
    }
}

impl Flattener {
    pub fn run(plan: &LogicalPlan, slice: Slice) -> Result<Self, Unmatched> {
        let mut flattener = Self {
            block: Block::default(),
            kept_sides: Vec::new(),
            levels: 0,
            slice,
            nodes_left: MAX_EXPRESSION_NODES,
        };
        flattener.block.select = match plan {
            LogicalPlan::Aggregate(aggregate) => flattener.aggregate(aggregate)?,
            _ => flattener.flatten(plan, Clause::Limit)?,
        };
        Ok(flattener)
    }

    fn flatten(&mut self, plan: &LogicalPlan, room: Clause) -> Result<Select, Unmatched> {
        match plan {
            LogicalPlan::TableScan(scan) if scan.fetch.is_none() => self.scan(plan, scan),
            LogicalPlan::TableScan(_) => Err("a LIMIT without ORDER BY"),
            LogicalPlan::SubqueryAlias(alias) => self.flatten(&alias.input, room),
            LogicalPlan::Projection(projection) => {
                let input = self.flatten(&projection.input, room)?;
                let outputs = self.inline_all(&projection.expr, projection.input.schema(), &input.outputs)?;
                Ok(Select { outputs, ..input })
            }
            LogicalPlan::Filter(filter) => {
                let room = if room == Clause::Window { Clause::Having } else { room.min(Clause::Qualify) };
                let mut select = self.flatten(&filter.input, room)?;
                let conjuncts = self.conjuncts(&filter.predicate, filter.input.schema(), &select.outputs)?;
                match (select.has_windows, &select.keys) {
                    (true, _) => select.qualify.extend(conjuncts),
                    (false, Some(_)) => select.having.extend(conjuncts),
                    (false, None) => select.predicates.extend(conjuncts),
                }
                Ok(select)
            }
            LogicalPlan::Aggregate(aggregate) if room >= Clause::Having => {
                match (&aggregate.group_expr[..], self.slice.level) {
                    ([Expr::GroupingSet(_)], None) => Ok(self.leaf(plan)),
                    ([Expr::GroupingSet(_)], Some(level)) => self.level(aggregate, level),
                    _ => self.aggregate(aggregate),
                }
            }
            LogicalPlan::Window(window) if room >= Clause::Window => {
                let mut select = self.flatten(&window.input, Clause::Window)?;
                let calls = self.inline_all(&window.window_expr, window.input.schema(), &select.outputs)?;
                select.outputs.extend(calls);
                Ok(Select { has_windows: true, ..select })
            }
            LogicalPlan::Limit(limit) if room == Clause::Limit => self.top(limit),
            LogicalPlan::Sort(_) if room >= Clause::Qualify => Err("an ORDER BY in a subquery"),
            LogicalPlan::Subquery(_) => Err("a subquery"),
            LogicalPlan::Join(join) => self.join(plan, join),
            _ => Ok(self.leaf(plan)),
        }
    }

    fn leaf(&mut self, plan: &LogicalPlan) -> Select {
        let slot = self.block.leaves.len();
        self.block.leaves.push(Leaf(Arc::new(plan.clone())));
        let column = |position| Expr::Column(slot_column(slot, &numbered(position)));
        Select { outputs: (0..plan.schema().fields().len()).map(column).collect(), ..Select::default() }
    }

    fn scan(&mut self, plan: &LogicalPlan, scan: &TableScan) -> Result<Select, Unmatched> {
        let slot = self.block.leaves.len();
        self.block.leaves.push(Leaf(Arc::new(plan.clone())));
        let column = |name: &String| Expr::Column(slot_column(slot, name));
        let outputs = scan.projected_schema.fields().iter().map(|field| column(field.name())).collect();

        let filtered: BTreeSet<&String> =
            scan.filters.iter().flat_map(Expr::column_refs).map(|column| &column.name).collect();
        let table = scan.source.schema();
        let fields = table.fields().iter().filter(|field| filtered.contains(field.name()));
        let columns: Vec<Expr> = fields.clone().map(|field| column(field.name())).collect();
        let qualified = fields.map(|field| (Some(scan.table_name.clone()), Arc::clone(field))).collect();
        let schema =
            DFSchema::new_with_metadata(qualified, Default::default()).map_err(|_| "two columns of one name")?;
        let mut select = Select { outputs, ..Select::default() };
        for filter in &scan.filters {
            select.predicates.extend(self.conjuncts(filter, &schema, &columns)?);
        }
        Ok(select)
    }

    fn aggregate(&mut self, aggregate: &Aggregate) -> Result<Select, Unmatched> {
        let input = self.flatten(&aggregate.input, Clause::Where)?;
        let (keys, sets) = match &aggregate.group_expr[..] {
            [Expr::GroupingSet(all @ GroupingSet::GroupingSets(sets))] => {
                let keys: Vec<Expr> = all.distinct_expr().into_iter().cloned().collect();
                let positions = |set: &Vec<Expr>| (0..keys.len()).filter(|&key| set.contains(&keys[key])).collect();
                let sets = sets.iter().map(positions).collect();
                (keys, Some(sets))
            }
            [Expr::GroupingSet(_)] => return Err("grouping sets"),
            keys => (keys.to_vec(), None),
        };
        let keys = self.inline_all(&keys, aggregate.input.schema(), &input.outputs)?;
        let mut aggregates = self.inline_all(&aggregate.aggr_expr, aggregate.input.schema(), &input.outputs)?;
        for call in &mut aggregates {
            if let Expr::AggregateFunction(call) = call
                && let ("count", false, [Expr::Column(counted)]) =
                    (call.func.name(), call.params.distinct, &call.params.args[..])
                && self.block.is_required(counted)
                && self.block.is_inner(slot_of(counted))
            {
                call.params.args = vec![lit(1i64)];
            }
        }
        let grouping_id = sets.is_some().then(|| lit(Aggregate::INTERNAL_GROUPING_ID));
        let outputs = keys.iter().cloned().chain(grouping_id).chain(aggregates).collect();
        Ok(Select { outputs, keys: Some(keys), sets, ..input })
    }

    /// In one grouping set, the other keys are NULL and the grouping id is a constant.
    fn level(&mut self, aggregate: &Aggregate, level: usize) -> Result<Select, Unmatched> {
        const UNMATCHED: Unmatched = "grouping sets";
        let mut select = self.aggregate(aggregate)?;
        let (sets, keys) = select.sets.take().zip(select.keys.take()).ok_or(UNMATCHED)?;
        let set = sets.get(level).ok_or(UNMATCHED)?;
        if sets.len() > MAX_LEVELS || BTreeSet::from_iter(&sets).len() < sets.len() {
            return Err(UNMATCHED);
        }
        self.levels = sets.len();
        let type_of = |position| aggregate.schema.field(position).data_type();
        let mut id = 0u64;
        for position in (0..keys.len()).filter(|position| !set.contains(position)) {
            id |= 1 << (keys.len() - 1 - position);
            select.outputs[position] = lit(ScalarValue::try_new_null(type_of(position)).map_err(|_| UNMATCHED)?);
        }
        select.outputs[keys.len()] = lit(ScalarValue::from(id).cast_to(type_of(keys.len())).map_err(|_| UNMATCHED)?);
        Ok(Select { keys: Some(set.iter().map(|&key| keys[key].clone()).collect()), ..select })
    }

    fn top(&mut self, limit: &Limit) -> Result<Select, Unmatched> {
        let (LogicalPlan::Sort(sort), Ok(SkipType::Literal(skip)), Ok(FetchType::Literal(fetch))) =
            (limit.input.as_ref(), limit.get_skip_type(), limit.get_fetch_type())
        else {
            return Err("a LIMIT without ORDER BY");
        };
        let fetch = fetch.filter(|_| sort.fetch.is_none()).ok_or("an OFFSET without LIMIT")?;
        let select = self.flatten(&sort.input, Clause::Qualify)?;
        let mut order = sort.expr.clone();
        for key in &mut order {
            key.expr = self.inline(&key.expr, sort.input.schema(), &select.outputs)?;
        }
        Ok(Select { top: Some(Top { order, skip, fetch }), ..select })
    }

    fn join(&mut self, plan: &LogicalPlan, join: &Join) -> Result<Select, Unmatched> {
        use JoinType::*;
        let written = if join.join_type == Full { self.slice.full_join.unwrap_or(Full) } else { join.join_type };
        let is_mirrored = matches!(written, Right | RightSemi | RightAnti);
        let kind = if is_mirrored { written.swap() } else { written };
        if join.null_aware || !matches!(kind, Inner | Left | LeftSemi | LeftAnti) {
            return Ok(self.leaf(plan));
        }
        let (kept_plan, side_plan) = if is_mirrored { (&join.right, &join.left) } else { (&join.left, &join.right) };
        let first_kept = self.block.leaves.len();
        let kept = self.flatten(kept_plan, Clause::Where)?;
        let first_slot = self.block.leaves.len();
        if join.join_type == Full {
            let slots = (first_kept..first_slot).filter(|&slot| self.block.is_inner(slot)).collect();
            self.kept_sides.push((slots, kept.predicates.clone()));
        }

        let (side_join_count, kept_side_count) = (self.block.side_joins.len(), self.kept_sides.len());
        let mut side = self.flatten(side_plan, Clause::Where)?;
        let is_flat = self.block.side_joins.len() == side_join_count
            && (kind != Left || side.outputs.iter().all(is_null_with_its_columns));
        if kind != Inner && !is_flat {
            self.block.leaves.truncate(first_slot);
            self.block.side_joins.truncate(side_join_count);
            self.kept_sides.truncate(kept_side_count);
            side = self.leaf(side_plan);
        }

        let (left, right) = if is_mirrored { (&side, &kept) } else { (&kept, &side) };
        let both = [left.outputs.as_slice(), &right.outputs].concat();
        let schema = join.left.schema().join(join.right.schema()).map_err(|_| "two columns of one name")?;
        let equals = match join.null_equality {
            NullEquality::NullEqualsNothing => Operator::Eq,
            NullEquality::NullEqualsNull => Operator::IsNotDistinctFrom,
        };
        let mut on = side.predicates;
        let pairs = join.on.iter().map(|(left, right)| binary_expr(left.clone(), equals, right.clone()));
        for condition in pairs.chain(join.filter.clone()) {
            on.extend(self.conjuncts(&condition, &schema, &both)?);
        }
        if kind == Inner {
            return Ok(Select { predicates: [kept.predicates, on].concat(), outputs: both, ..Select::default() });
        }
        self.block.side_joins.push(SideJoin { kind, slots: (first_slot..self.block.leaves.len()).collect(), on });
        Ok(if kind == Left { Select { outputs: both, ..kept } } else { kept })
    }

    fn conjuncts(&mut self, predicate: &Expr, schema: &DFSchema, inputs: &[Expr]) -> Result<Vec<Expr>, Unmatched> {
        let conjunct = |conjunct: &Expr| {
            let inlined = self.inline(conjunct, schema, inputs)?;
            // Equal floats can differ, as 0 and -0 do. Wrapped, their equality is not taken for sameness.
            let equates_floats = matches!(conjunct, Expr::BinaryExpr(binary)
                if binary.op == Operator::Eq
                    && !binary.left.column_refs().is_empty()
                    && !binary.right.column_refs().is_empty()
                    && binary.left.get_type(schema).is_ok_and(|compared| compared.is_floating() || compared.is_nested()));
            Ok(if equates_floats { inlined.is_true() } else { inlined })
        };
        split_conjunction(predicate).into_iter().map(conjunct).collect()
    }

    fn inline_all(&mut self, expressions: &[Expr], schema: &DFSchema, inputs: &[Expr]) -> Result<Vec<Expr>, Unmatched> {
        expressions.iter().map(|expression| self.inline(expression, schema, inputs)).collect()
    }

    /// `inputs` are the expressions behind the fields of `schema`.
    fn inline(&mut self, expression: &Expr, schema: &DFSchema, inputs: &[Expr]) -> Result<Expr, Unmatched> {
        let mut unmatched = None;
        let inlined = expression.clone().transform_up(|node| {
            unmatched = unmatched.or_else(|| unmatched_node(&node));
            Ok(match node {
                Expr::Alias(alias) => Transformed::yes(*alias.expr),
                Expr::Column(column) if unmatched.is_none() => {
                    let input = &inputs[schema.index_of_column(&column)?];
                    input.apply(|_| {
                        self.nodes_left = self.nodes_left.saturating_sub(1);
                        Ok(TreeNodeRecursion::Continue)
                    })?;
                    unmatched = (self.nodes_left == 0).then_some("very large expressions");
                    Transformed::yes(input.clone())
                }
                other => Transformed::no(other),
            })
        });
        unmatched.map_or_else(|| inlined.map(|inlined| inlined.data).map_err(|_| "a column that cannot be traced"), Err)
    }
}

/// A scalar subquery that reads no outer row is a constant, which equals any other with the same plan.
pub(crate) fn unmatched_node(node: &Expr) -> Option<Unmatched> {
    match node {
        Expr::ScalarSubquery(subquery) if subquery.outer_ref_columns.is_empty() => varies(&subquery.subquery),
        Expr::ScalarSubquery(_) | Expr::OuterReferenceColumn(..) => Some("a correlated subquery"),
        Expr::InSubquery(_) | Expr::Exists(_) | Expr::SetComparison(_) => Some("a subquery that is not a join"),
        _ => node.is_volatile_node().then_some("a function whose value varies"),
    }
}

/// Why two runs of the plan on the same tables could differ, if they could.
pub(crate) fn varies(plan: &LogicalPlan) -> Option<Unmatched> {
    let walk = plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expression| {
            let is_found = contains(expression, Expr::is_volatile_node);
            Ok(if is_found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
        })
    });
    (!matches!(walk, Ok(TreeNodeRecursion::Continue))).then_some("a function whose value varies")
}
