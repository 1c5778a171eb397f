//! A FROM clause as a list of tables and conditions, and its text in one fixed order.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::common::JoinType;
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, visit_expressions_mut};

use super::Source;
use super::expressions::{Named, aliases, comparisons, condition_text, is_open};

const CROSS_JOIN: &str = "it joins tables without an equality between them";
const OPEN_JOIN: &str = "an outer join or a subquery has a condition with `?`, a variable or a further subquery";

#[derive(Default)]
pub struct Rows {
    /// Joined by inner joins.
    pub items: Vec<Item>,
    pub predicates: Vec<Expr>,
    pub columns: Vec<Named>,
    /// The parts whose results it reads.
    pub parts: Vec<usize>,
    /// Why no view can be written for these rows.
    pub obstacle: Option<&'static str>,
}

/// A table, or several with their joins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Item {
    pub is_table: bool,
    pub text: String,
    pub aliases: BTreeSet<String>,
}

impl Rows {
    pub fn join(mut self, mut other: Self, kind: JoinType, mut on: Vec<Expr>) -> Self {
        let keyword = match kind {
            JoinType::Inner => None,
            JoinType::Left => Some("LEFT JOIN"),
            JoinType::LeftSemi => Some("LEFT SEMI JOIN"),
            JoinType::LeftAnti => Some("LEFT ANTI JOIN"),
            JoinType::Full => Some("FULL JOIN"),
            _ => return other.join(self, kind.swap(), on),
        };
        if let Some(keyword) = keyword {
            if kind == JoinType::Full {
                [&mut self, &mut other].into_iter().for_each(|side| side.enclose_filters(&mut on));
            }
            let sides = self.joined().zip(other.joined());
            on.append(&mut other.predicates);
            match sides {
                _ if on.iter().any(is_open) => self.obstacle = Some(OPEN_JOIN),
                Some((left, right)) if on.iter().any(|test| links(test, &left.aliases, &right.aliases)) => {
                    self.items.push(left.join(keyword, right, &on));
                }
                _ => self.obstacle = self.obstacle.or(other.obstacle).or(Some(CROSS_JOIN)),
            }
        } else {
            self.items.append(&mut other.items);
            self.predicates.extend(other.predicates.into_iter().chain(on));
        }
        if !matches!(kind, JoinType::LeftSemi | JoinType::LeftAnti) {
            self.columns.append(&mut other.columns);
        }
        self.parts.append(&mut other.parts);
        Self { obstacle: self.obstacle.or(other.obstacle), ..self }
    }

    /// Keeps the rows in which `tested` is `NOT IN` the first column of `list`.
    pub fn exclude(&mut self, tested: &Expr, mut list: Self) {
        let (joined, item) = (list.joined(), list.columns.first().map(|column| &column.value));
        self.obstacle = self.obstacle.or(list.obstacle);
        match joined.zip(item) {
            _ if list.predicates.iter().chain(item).chain([tested]).any(is_open) => self.obstacle = Some(OPEN_JOIN),
            Some((joined, item)) => {
                let source = Source { joins: joined.text, conditions: texts(&list.predicates) };
                self.enclose(vec![format!("({tested}) NOT IN (SELECT {item} {})", source.clauses(&[]))], &mut []);
            }
            None => self.obstacle = self.obstacle.or(Some(CROSS_JOIN)),
        }
        self.parts.append(&mut list.parts);
    }

    /// The filters of a side of a full join can move neither above it nor into its condition, `on`.
    fn enclose_filters(&mut self, on: &mut [Expr]) {
        let Some(joined) = self.joined() else { return };
        self.items.push(joined);
        match std::mem::take(&mut self.predicates) {
            filters if filters.iter().any(is_open) => self.obstacle = Some(OPEN_JOIN),
            filters if !filters.is_empty() => self.enclose(texts(&filters), on),
            _ => {}
        }
    }

    /// Makes a derived table of the rows that pass `conditions`. It takes the alias of its first table.
    fn enclose(&mut self, conditions: Vec<String>, other_uses: &mut [Expr]) {
        let Some(Item { text, aliases, .. }) = self.joined() else { return };
        let alias = aliases.first().cloned().unwrap_or_default();
        let mut outputs = BTreeSet::new();
        let values = self.columns.iter_mut().map(|column| &mut column.value);
        for expression in values.chain(&mut self.predicates).chain(other_uses) {
            _ = visit_expressions_mut(expression, |part| {
                if let Expr::CompoundIdentifier(path) = part
                    && let [table, column, ..] = path.as_mut_slice()
                    && aliases.contains(&table.value)
                {
                    let inner = format!("{table}.{column}");
                    if table.value != alias {
                        // Both are in backquotes.
                        column.value = format!("{}_{}", &table.value[..table.value.len() - 1], &column.value[1..]);
                        table.value.clone_from(&alias);
                    }
                    outputs.insert(format!("{inner} AS {column}"));
                }
                ControlFlow::<()>::Continue(())
            });
        }
        let outputs = if aliases.len() == 1 { "*".to_owned() } else { Vec::from_iter(outputs).join(", ") };
        let text = format!("(SELECT {outputs} {}) AS {alias}", Source { joins: text, conditions }.clauses(&[]));
        self.items.push(Item { is_table: true, text, aliases: [alias].into() });
    }

    /// Leaves only the predicates that compare with a value.
    pub fn source(&mut self) -> Result<Source, &'static str> {
        if let Some(obstacle) = self.obstacle {
            return Err(obstacle);
        }
        let unjoined = if self.items.is_empty() { "it reads no table" } else { CROSS_JOIN };
        let joins = self.joined().ok_or(unjoined)?.text;
        let is_fixed = |test: &mut Expr| {
            !is_open(test)
                && !aliases(test).is_empty()
                && comparisons(test).iter().all(|part| part.constants.is_empty())
        };
        let conditions = texts(&self.predicates.extract_if(.., is_fixed).collect::<Vec<_>>());
        Ok(Source { joins, conditions })
    }

    /// Takes the items, and the equalities that join them. `None` if those do not join them all.
    fn joined(&mut self) -> Option<Item> {
        let mut items = std::mem::take(&mut self.items);
        items.sort_by(|left, right| right.cmp(left));
        let mut joined = items.pop()?;
        while !items.is_empty() {
            let is_linked =
                |item: &Item| self.predicates.iter().any(|test| links(test, &joined.aliases, &item.aliases));
            let next = items.remove(items.iter().rposition(is_linked)?);
            let on: Vec<_> =
                self.predicates.extract_if(.., |test| links(test, &joined.aliases, &next.aliases)).collect();
            joined = joined.join("JOIN", next, &on);
        }
        Some(joined)
    }
}

impl Item {
    fn join(self, keyword: &str, other: Self, on: &[Expr]) -> Self {
        let right = if other.is_table { other.text } else { format!("({})", other.text) };
        let text = format!("{}\n  {keyword} {right} ON {}", self.text, texts(on).join(" AND "));
        Self { is_table: false, text, aliases: &self.aliases | &other.aliases }
    }
}

fn texts(conditions: &[Expr]) -> Vec<String> {
    Vec::from_iter(conditions.iter().map(condition_text).collect::<BTreeSet<_>>())
}

/// Whether `test` equates something of the first tables with something of the second.
fn links(test: &Expr, first: &BTreeSet<String>, second: &BTreeSet<String>) -> bool {
    let Expr::BinaryOp { left, op: BinaryOperator::Eq | BinaryOperator::Spaceship, right } = test else { return false };
    let (left, right) = (aliases(left), aliases(right));
    let lie_in = |one, other| left.is_subset(one) && right.is_subset(other);
    !left.is_empty() && !right.is_empty() && (lie_in(first, second) || lie_in(second, first)) && !is_open(test)
}
