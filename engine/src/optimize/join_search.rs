//! Finds the cheapest order of a graph's joins, and which side of each to build: by dynamic programming, after greedy
//! steps if there are many inputs. Costs are in nanoseconds.

use std::collections::HashMap;

use super::estimate::Cost;
use super::tree::Kind;

/// A bit for each input.
pub type Set = u64;

/// Trying every order of this many takes a few milliseconds at worst.
const MOST_INPUTS_TO_ENUMERATE: usize = 9;

pub struct Input {
    pub cost: Cost,
    pub columns: f64,
    pub attachment: Option<Attachment>,
}

pub struct Attachment {
    kind: Kind,
    needs: Set,
    /// For each left row: the rows that come out, and the pairs that are looked at.
    factor: f64,
    pairs: f64,
}

/// Keys that are equal.
pub struct Class {
    pub members: Vec<Member>,
    /// False for the keys of an attachment, whose `factor` counts for them.
    pub filters: bool,
}

pub struct Member {
    pub inputs: Set,
    pub distinct: f64,
    pub domain: f64,
    /// The values that all members of its class draw on. Its `domain` is more if it has values that the others lack.
    pub shared_domain: f64,
    pub table_rows: f64,
    pub is_unique: bool,
    pub is_filterable: bool,
}

/// A join on a unique key leaves no more of a table's rows than the other side has values. So the table's other keys
/// have no more values either. A join with a filtered table thins them as a filter of its own would.
struct Narrowing {
    /// The class, and the inputs of the member in it, of such another key.
    key: (usize, Set),
    by: Set,
    values: f64,
}

#[derive(Clone, Copy)]
pub struct Step {
    pub inputs: Set,
    pub cost: Cost,
    /// The build and probe sides, among the steps.
    pub sides: Option<[usize; 2]>,
    /// A run-time filter on one of these inputs cuts the flowing work.
    pub reach: Set,
    neighbours: Set,
    columns: f64,
}

pub struct Search {
    inputs: Vec<Input>,
    pub classes: Vec<Class>,
    /// The inputs that each other condition uses, and the share of rows that pass it.
    tests: Vec<(Set, f64)>,
    /// For each input, earlier ones with which it shares several keys, and by how much those are not independent.
    corrections: Vec<Vec<(Set, f64)>>,
    narrowings: Vec<Narrowing>,
    /// The first are the inputs themselves.
    pub steps: Vec<Step>,
    rows: HashMap<Set, f64, foldhash::fast::FixedState>,
}

pub fn members_of(mut set: Set) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(lowest)
    })
}

/// How many values several keys of two tables take together, and how many they would if they were independent. The
/// keys are unique in one of the tables, as a rule, but nothing says in which.
fn combinations<'a>(keys: impl Iterator<Item = [&'a Member; 2]>) -> (f64, f64) {
    let (mut product, mut most) = (1.0, 1.0_f64);
    for [left, right] in keys {
        let domain = left.domain.max(right.domain);
        product *= domain;
        most = most.max(domain).max((left.table_rows * right.table_rows).sqrt());
    }
    (most.min(product), product)
}

fn narrowings(classes: &[Class]) -> Vec<Narrowing> {
    let classes = classes.iter().enumerate().filter(|(_, class)| class.filters);
    let members: Vec<_> =
        classes.flat_map(|(at, class)| class.members.iter().map(move |member| (at, member))).collect();
    let mut found = Vec::new();
    for &(class, unique) in members.iter().filter(|(_, member)| member.is_unique) {
        for &(other_class, other) in members.iter().filter(|(at, other)| *at != class && other.inputs == unique.inputs)
        {
            let narrower =
                members.iter().filter(|(at, by)| *at == class && by.domain < unique.domain.min(other.domain));
            let key = (other_class, other.inputs);
            found.extend(narrower.map(|(_, by)| Narrowing { key, by: by.inputs, values: by.domain }));
        }
    }
    let wider = members.iter().filter(|(_, member)| member.domain > 2.0 * member.shared_domain);
    for &(wide_class, wide) in wider {
        for &(class, own) in members.iter().filter(|(at, own)| *at != wide_class && own.inputs == wide.inputs) {
            for (_, by) in members.iter().filter(|(at, by)| *at == class && by.distinct < own.distinct) {
                let values = (wide.distinct * by.distinct / own.distinct).max(wide.shared_domain);
                found.push(Narrowing { key: (wide_class, wide.inputs), by: by.inputs, values });
            }
        }
    }
    found
}

impl Attachment {
    /// Each of `keys` has the left side's member first.
    pub fn new(kind: Kind, needs: Set, rows: f64, keys: &[Class], has_other_tests: bool) -> Self {
        let keys = || keys.iter().map(|key| [&key.members[0], &key.members[1]]);
        let pairs = rows / combinations(keys()).0;
        let matched = keys().map(|[left, right]| right.distinct / left.domain).fold(pairs.min(1.0), f64::min);
        let passed = if has_other_tests { 0.6 } else { 1.0 };
        let factor = match kind {
            Kind::Inner => pairs * passed,
            Kind::Left => (pairs * passed).max(1.0),
            Kind::Full => (pairs * passed).max(1.5),
            Kind::Semi => matched * passed,
            Kind::Anti | Kind::NotIn => (1.0 - matched * passed).max(0.2),
            Kind::Mark(_) => 1.0,
        };
        Self { kind, needs, factor, pairs: if has_other_tests { pairs } else { 0.0 } }
    }
}

impl Search {
    pub fn new(inputs: Vec<Input>, classes: Vec<Class>, tests: Vec<(Set, f64)>) -> Self {
        let correction = |one: usize, other: usize| {
            let keys = classes.iter().filter(|class| class.filters).filter_map(|class| {
                let of = |input: usize| class.members.iter().find(|member| member.inputs == 1 << input);
                Some([of(one)?, of(other)?])
            });
            let (together, independent) = combinations(keys);
            (independent > together).then(|| (1 << other, independent / together))
        };
        let corrections = (0..inputs.len()).map(|one| (0..one).filter_map(|other| correction(one, other)).collect());
        let corrections = corrections.collect();
        let step = |(position, input): (usize, &Input)| {
            let (own, Input { cost, columns, .. }) = (1 << position, input);
            Step { inputs: own, cost: *cost, sides: None, reach: own, neighbours: 0, columns: *columns }
        };
        let steps = inputs.iter().enumerate().map(step).collect();
        let narrowings = narrowings(&classes);
        let mut search = Self { inputs, classes, tests, corrections, narrowings, steps, rows: HashMap::default() };
        search.find_neighbours();
        search
    }

    /// Only neighbours are joined. An input is everyone's if it has one row, or if a cross join cannot be avoided.
    fn find_neighbours(&mut self) {
        let all = self.steps.iter().fold(0, |all, step| all | step.inputs);
        let free =
            members_of(all).filter(|input| self.inputs[*input].attachment.is_none()).fold(0, |set, at| set | 1 << at);
        let keys = self.classes.iter().filter(|class| class.filters);
        let keys = keys.map(|class| class.members.iter().fold(0, |set, member| set | member.inputs));
        let links: Vec<Set> = keys.chain(self.tests.iter().map(|test| test.0)).collect();
        for link in links {
            members_of(link).for_each(|input| self.steps[input].neighbours |= link);
        }
        let (mut reached, mut crossed): (Set, Set) = (0, 0);
        for start in members_of(free) {
            if reached & 1 << start == 0 {
                let mut component: Set = 1 << start;
                for _ in members_of(free) {
                    component = members_of(component).fold(component, |set, at| set | self.steps[at].neighbours & free);
                }
                crossed |= if component == free { 0 } else { 1 << start };
                reached |= component;
            }
            crossed |= if self.inputs[start].cost.rows <= 1.0 { 1 << start } else { 0 };
        }
        for step in &mut self.steps {
            step.neighbours |= if step.inputs & crossed == 0 { crossed } else { all };
        }
    }

    pub fn as_written(&mut self) -> Option<usize> {
        self.steps.iter_mut().for_each(|step| step.neighbours = Set::MAX);
        (1..self.inputs.len()).try_fold(0, |joined, next| {
            let step = self.join(next, joined).or_else(|| self.join(joined, next))?;
            Some(self.add(step))
        })
    }

    pub fn cheapest(&mut self) -> Option<usize> {
        let mut units: Vec<usize> = (0..self.inputs.len()).collect();
        while units.len() > MOST_INPUTS_TO_ENUMERATE {
            let pairs: Vec<_> = units.iter().flat_map(|one| units.iter().map(move |other| [*one, *other])).collect();
            let joins: Vec<Step> = pairs.into_iter().filter_map(|[one, other]| self.either_way(one, other)).collect();
            let step = joins.into_iter().min_by(|one, other| one.cost.rows.total_cmp(&other.cost.rows))?;
            units.retain(|unit| self.steps[*unit].inputs & step.inputs == 0);
            units.push(self.add(step));
        }
        // By a bit for each unit.
        let mut best: Vec<Option<usize>> = vec![None; 1 << units.len()];
        units.iter().enumerate().for_each(|(position, unit)| best[1 << position] = Some(*unit));
        for set in (1..best.len()).filter(|set| !set.is_power_of_two()) {
            let mut cheapest: Option<Step> = None;
            let mut part = (set - 1) & set;
            while part > 0 {
                let step = best[part].zip(best[set & !part]).and_then(|(build, probe)| self.join(build, probe));
                cheapest = cheaper(cheapest, step);
                part = (part - 1) & set;
            }
            best[set] = cheapest.map(|step| self.add(step));
        }
        best[best.len() - 1]
    }

    fn add(&mut self, step: Step) -> usize {
        self.steps.push(step);
        self.steps.len() - 1
    }

    fn either_way(&mut self, one: usize, other: usize) -> Option<Step> {
        if one < other { cheaper(self.join(one, other), self.join(other, one)) } else { None }
    }

    fn attachment(&self, step: usize) -> Option<&Attachment> {
        self.inputs.get(step)?.attachment.as_ref()
    }

    /// `None` if these two cannot be joined, or not this way round.
    fn join(&mut self, build_step: usize, probe_step: usize) -> Option<Step> {
        let (build, probe) = (&self.steps[build_step], &self.steps[probe_step]);
        let (built, probed) = (self.attachment(build_step), self.attachment(probe_step));
        let (may_filter, pairs) = match (built, probed) {
            (None, None) if build.neighbours & probe.inputs != 0 => (true, 0.0),
            (Some(right), None) if right.needs & !probe.inputs == 0 && right.kind != Kind::NotIn => {
                (matches!(right.kind, Kind::Semi | Kind::Inner), right.pairs * probe.cost.rows)
            }
            (None, Some(right)) if right.needs & !build.inputs == 0 => {
                (!matches!(right.kind, Kind::Full | Kind::NotIn), right.pairs * build.cost.rows)
            }
            _ => return None,
        };
        let (keeps_build_rows, build, probe) = (probed.is_some(), *build, *probe);
        let rows = self.rows(build.inputs | probe.inputs);
        let (has_key, share) = self.run_time_share(&build, &probe);
        let share = if may_filter { share } else { 1.0 };

        const ROWS_IN_CACHE: f64 = 100_000.0;
        let is_large = build.cost.rows > ROWS_IN_CACHE;
        let building = build.cost.rows * (if is_large { 18.0 } else { 10.0 } + 2.0 * build.columns);
        let per_probe = if !has_key {
            3.0 * build.cost.rows
        } else if is_large {
            8.0
        } else {
            3.0
        };
        let columns = build.columns + probe.columns;
        let probing =
            share * (probe.cost.flowing + probe.cost.rows * per_probe) + pairs * 5.0 + rows * (2.0 + 0.5 * columns);
        let (held, reach) = (build.cost.flowing + building, if may_filter && has_key { probe.reach } else { 0 });
        // A filter from above reaches an attachment only by way of the rows that it is attached to.
        let (fixed, flowing, reach) = match keeps_build_rows {
            true if reach != 0 => (0.0, held + probing, build.reach),
            true => (probing, held, build.reach),
            false => (held, probing, probe.reach | if reach == 0 { 0 } else { build.reach }),
        };
        Some(Step {
            inputs: build.inputs | probe.inputs,
            cost: Cost { rows, fixed: fixed + build.cost.fixed + probe.cost.fixed, flowing },
            sides: Some([build_step, probe_step]),
            reach,
            neighbours: build.neighbours | probe.neighbours,
            columns,
        })
    }

    /// Whether the sides have a key, and the share of the probe side's rows that its filters let through.
    fn run_time_share(&self, build: &Step, probe: &Step) -> (bool, f64) {
        const FALSE_POSITIVES: f64 = 0.002;
        const WEAKEST_SHARE: f64 = 0.6;
        let (mut has_key, mut share) = (false, 1.0);
        for class in &self.classes {
            let within = |set: Set| class.members.iter().filter(move |member| member.inputs & !set == 0);
            let Some(keys) = within(build.inputs).map(|member| member.distinct).reduce(f64::min) else { continue };
            let Some(domain) = within(probe.inputs).map(|member| member.domain).reduce(f64::min) else { continue };
            let passed = keys.min(build.cost.rows) / domain;
            if passed < WEAKEST_SHARE && within(probe.reach).any(|member| member.is_filterable) {
                share *= passed + FALSE_POSITIVES;
            }
            has_key = true;
        }
        (has_key, share)
    }

    /// The same in whatever order the inputs are joined.
    fn rows(&mut self, set: Set) -> f64 {
        if let Some(rows) = self.rows.get(&set) {
            return *rows;
        }
        // In logarithms, as the product of many inputs' rows is past any float.
        let mut rows = 0.0;
        for position in members_of(set) {
            let Input { cost, attachment, .. } = &self.inputs[position];
            let corrections = self.corrections[position].iter().filter(|(other, _)| other & set != 0);
            rows += attachment.as_ref().map_or(cost.rows, |attachment| attachment.factor).ln();
            rows += corrections.map(|correction| correction.1).fold(1.0, f64::max).ln();
        }
        for (position, class) in self.classes.iter().enumerate().filter(|(_, class)| class.filters) {
            let narrowings =
                self.narrowings.iter().filter(|each| each.key.0 == position && (each.key.1 | each.by) & !set == 0);
            let narrowest = narrowings.clone().map(|each| each.values).fold(f64::MAX, f64::min);
            let domain = |member: &Member| {
                let own = narrowings.clone().filter(|each| each.key.1 == member.inputs).map(|each| each.values);
                own.fold(member.domain.min(narrowest.max(member.distinct)), f64::min).ln()
            };
            let domains = class.members.iter().filter(|member| member.inputs & !set == 0).map(domain);
            rows -= domains.clone().sum::<f64>() - domains.reduce(f64::min).unwrap_or(0.0);
        }
        rows += self.tests.iter().filter(|(inputs, _)| inputs & !set == 0).map(|test| test.1.ln()).sum::<f64>();
        let rows = rows.clamp(0.0, 60.0).exp();
        self.rows.insert(set, rows);
        rows
    }
}

/// The first, if they cost the same.
fn cheaper(one: Option<Step>, other: Option<Step>) -> Option<Step> {
    one.into_iter().chain(other).min_by(|one, other| one.cost.total().total_cmp(&other.cost.total()))
}
