//! SELECT. Every clause is bound over the FROM clause's columns; grouping and windows then replace their parts.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::Sort as SortKey;
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, Projection, Sort};
use datafusion::sql::sqlparser::ast::{self, Expr as Written, SelectItem};
use hydrofoil_conf::{Error, ErrorKind, Result, ViewEngine};

use super::expr::without_brackets;
use super::names::{Block, Clause, Columns, Item, Site};
use super::query::{distinct, limit};
use super::window::compute_windows;
use super::{Binder, Namer, Rows, outputs, refuse_present, subquery_of, unsupported};
use crate::limits;
use crate::query::name_parts;
use crate::starrocks::nulls_first;
use crate::starrocks::operators::same_name;
use crate::typed::Typed;

/// ORDER BY and LIMIT.
#[derive(Default)]
pub struct Ending<'a> {
    pub order_by: &'a [ast::OrderByExpr],
    pub skip: Option<i64>,
    pub fetch: Option<i64>,
}

impl Binder<'_> {
    pub(super) fn select(&self, select: &ast::Select, ending: &Ending, block: Block) -> Result<Rows> {
        self.shared.count_query()?;
        check_clauses(select)?;
        let (mut plan, columns) = self.from(&select.from, block)?;
        if let Some(test) = &select.selection {
            let site = Site { lifts: block.lifts, ..Site::new(block, &columns, Clause::Where) };
            plan = filter(plan, Some(self.filter(test, &site)?))?;
        }
        self.after_where(
            plan,
            select,
            ending,
            &Site { windows: &select.named_window, ..Site::new(block, &columns, Clause::Select) },
        )
    }

    fn after_where(&self, mut plan: LogicalPlan, select: &ast::Select, ending: &Ending, site: &Site) -> Result<Rows> {
        let mut items = self.items(select, site)?;
        let values: Vec<_> = items.iter().map(|item| item.value.clone()).collect();
        let grouping =
            self.grouping(&select.group_by, &values, &Site { clause: Clause::GroupBy, items: &items, ..*site })?;
        let late = |clause| Site { clause, items: &items, grouping_keys: &grouping.keys, ..*site };
        // A parameter would keep a comparison in HAVING from matching the same one in GROUP BY.
        let having_site = Site { lifts: site.block.lifts && !grouping.has_comparison(), ..late(Clause::Having) };
        let mut having = select.having.as_ref().map(|test| self.filter(test, &having_site)).transpose()?;
        let mut qualify = select.qualify.as_ref().map(|test| self.filter(test, &late(Clause::Qualify))).transpose()?;
        let mut keys = self.sort_keys(ending.order_by, &values, &late(Clause::OrderBy))?;

        let mut results: Vec<&mut Expr> = items.iter_mut().map(|item| &mut item.value.expr).collect();
        results.extend(keys.iter_mut().map(|key| &mut key.expr).chain(&mut qualify));
        plan = grouping.compute(plan, results.iter_mut().map(|result| &mut **result).chain(&mut having).collect())?;
        plan = compute_windows(filter(plan, having)?, results)?;
        ending.finish(filter(plan, qualify)?, items, keys, select.distinct == Some(ast::Distinct::Distinct))
    }

    fn items(&self, select: &ast::Select, site: &Site) -> Result<Vec<Item>> {
        let (mut items, mut texts) = (Vec::new(), None);
        for (position, item) in select.projection.iter().enumerate() {
            match item {
                SelectItem::ExprWithAlias { expr, alias } => {
                    items.push(Item { name: self.as_written(alias), value: self.expr(expr, site)? })
                }
                SelectItem::UnnamedExpr(expr) => {
                    let name = match without_brackets(expr) {
                        other if self.trino().is_some() => &self.trino_column_name(other, items.len()),
                        Written::Identifier(name) => &name.value,
                        Written::CompoundIdentifier(names) => &names[names.len() - 1].value,
                        _ => texts
                            .get_or_insert_with(|| self.query.item_texts(select))
                            .get(position)
                            .copied()
                            .unwrap_or("?"),
                    };
                    items.push(Item { name: name.to_owned(), value: self.expr(expr, site)? });
                }
                SelectItem::Wildcard(options) => items.extend(self.expand(&[], options, site.columns)?),
                SelectItem::QualifiedWildcard(ast::SelectItemQualifiedWildcardKind::ObjectName(table), options) => {
                    items.extend(self.expand(&name_parts(table), options, site.columns)?);
                }
                _ => return Err(unsupported("this kind of item in a select list")),
            }
            limits::COLUMNS.check(items.len())?;
        }
        Ok(items)
    }

    /// `[table.]* [EXCLUDE (columns)]`
    fn expand(
        &self,
        table: &[String],
        options: &ast::WildcardAdditionalOptions,
        columns: &Columns,
    ) -> Result<Vec<Item>> {
        let mut excluded = match &options.opt_exclude {
            None => Vec::new(),
            Some(ast::ExcludeSelectItem::Single(name)) => vec![name_parts(name).join(".")],
            Some(ast::ExcludeSelectItem::Multiple(names)) => {
                names.iter().map(|name| name_parts(name).join(".")).collect()
            }
        };
        let excepted = options
            .opt_except
            .iter()
            .flat_map(|except| [&except.first_element].into_iter().chain(&except.additional_elements));
        excluded.extend(excepted.map(|name| name.value.clone()));
        let all =
            columns.of_table(table).map(|(_, column)| Item { name: column.name.clone(), value: column.value.clone() });
        let mut items: Vec<_> = all.collect();
        if items.is_empty() && !table.is_empty() {
            return Err(Error::new(
                ErrorKind::UnknownTable,
                format!("there is no table `{}` in FROM", table.join(".")),
            ));
        }
        for name in excluded {
            if items.extract_if(.., |item| same_name(&item.name, &name)).count() == 0 {
                return Err(Error::new(ErrorKind::UnknownColumn, format!("there is no column `{name}` to exclude")));
            }
        }
        if items.is_empty() {
            return Err(Error::invalid("* stands for no columns here; name a table in FROM"));
        }
        self.shared.count_terms(items.len()).map(|()| items)
    }

    /// An expression, or a whole number that stands for one of `values`.
    pub(super) fn expr_or_position(&self, written: &Written, values: &[Typed], site: &Site) -> Result<Typed> {
        // Hive has settings for it, and Spark sees a position inside brackets too.
        if let (Some(rules), Written::Value(number)) = (self.hive_rules(), without_brackets(written))
            && matches!(number.value, ast::Value::Number(..))
            && (rules.is(ViewEngine::Hive) || matches!(written, Written::Nested(_)))
        {
            return rules.refuse(format_args!("{} {written}", site.clause.name()));
        }
        let Written::Value(ast::ValueWithSpan { value: ast::Value::Number(digits, _), .. }) = written else {
            return self.expr(written, site);
        };
        let chosen = digits.parse::<usize>().ok().and_then(|position| values.get(position.checked_sub(1)?));
        let chosen = chosen.ok_or_else(|| {
            Error::invalid(format!(
                "position {digits} in {} is not among the {} items; count from 1",
                site.clause.name(),
                values.len()
            ))
        })?;
        site.clause.check(&chosen.expr)?;
        self.shared.copy(chosen)
    }

    pub(super) fn sort_keys(
        &self,
        written: &[ast::OrderByExpr],
        values: &[Typed],
        site: &Site,
    ) -> Result<Vec<SortKey>> {
        limits::COLUMNS.check(written.len())?;
        written
            .iter()
            .map(|key| self.sort_key(self.expr_or_position(&key.expr, values, site)?.expr, &key.options))
            .collect()
    }

    pub(super) fn sort_key(&self, expr: Expr, options: &ast::OrderByOptions) -> Result<SortKey> {
        let is_ascending = options.asc.unwrap_or(true);
        let own = self.trino().is_none() && nulls_first(is_ascending);
        let default = || self.hive_rules().map_or(Ok(own), |rules| rules.nulls_first(is_ascending));
        Ok(expr.sort(is_ascending, options.nulls_first.map_or_else(default, Ok)?))
    }
}

impl Ending<'_> {
    /// Projects, removes duplicates, sorts and limits. A key that is not an item is carried until after the sort.
    pub(super) fn finish(
        &self,
        plan: LogicalPlan,
        items: Vec<Item>,
        keys: Vec<SortKey>,
        is_distinct: bool,
    ) -> Result<Rows> {
        let declared = items.iter().map(|item| item.value.declared.clone()).collect();
        let (names, mut values): (Vec<_>, Vec<_>) = items.into_iter().map(|item| (item.name, item.value.expr)).unzip();
        let mut positions = Vec::new();
        for key in keys.into_iter().filter(|key| !matches!(key.expr, Expr::Literal(..))) {
            let position = values.iter().position(|value| *value == key.expr).unwrap_or(values.len());
            if position == values.len() {
                if is_distinct && !follows_from(&key.expr, &values)? {
                    return Err(Error::invalid(
                        "with DISTINCT, ORDER BY can use only what is selected; add it to the select list",
                    ));
                }
                values.push(key.expr.clone());
            }
            positions.push((position, key));
        }
        let has_hidden_keys = values.len() > names.len();
        let mut plan =
            project(plan, names.iter().map(String::as_str).chain(std::iter::repeat("sort_key")).zip(values))?;
        let columns: Vec<_> = outputs(&plan).map(|column| column.expr).collect();
        if is_distinct {
            plan = distinct(plan);
        }
        if !positions.is_empty() {
            let expr = positions.into_iter().map(|(position, key)| key.with_expr(columns[position].clone())).collect();
            plan = LogicalPlan::Sort(Sort { expr, input: Arc::new(plan), fetch: None });
        }
        plan = limit(plan, self);
        if has_hidden_keys {
            plan = project(plan, names.iter().map(String::as_str).zip(columns))?;
        }
        Ok(Rows { plan, names, declared })
    }
}

/// Whether rows that agree on `values` agree on `expr` too.
fn follows_from(expr: &Expr, values: &[Expr]) -> Result<bool> {
    let outcome = expr.apply(|part| {
        Ok(match part {
            _ if values.contains(part) => TreeNodeRecursion::Jump,
            Expr::Column(_) => TreeNodeRecursion::Stop,
            _ if part.is_volatile_node() || subquery_of(part).is_some() => TreeNodeRecursion::Stop,
            _ => TreeNodeRecursion::Continue,
        })
    })?;
    Ok(outcome != TreeNodeRecursion::Stop)
}

/// A projection whose field names are unique, and otherwise as wanted.
pub fn project<'a>(plan: LogicalPlan, columns: impl IntoIterator<Item = (&'a str, Expr)>) -> Result<LogicalPlan> {
    let mut namer = Namer::default();
    let named = columns.into_iter().map(|(wanted, expr)| match (namer.fresh(wanted), expr) {
        (name, Expr::Column(column)) if column.name == name => Expr::Column(column),
        (name, expr) => expr.alias(name),
    });
    Ok(LogicalPlan::Projection(Projection::try_new(named.collect(), Arc::new(plan))?))
}

fn filter(plan: LogicalPlan, test: Option<Expr>) -> Result<LogicalPlan> {
    match test {
        None | Some(Expr::Literal(ScalarValue::Boolean(Some(true)), _)) => Ok(plan),
        Some(test) => Ok(LogicalPlan::Filter(Filter::try_new(test, Arc::new(plan))?)),
    }
}

fn check_clauses(select: &ast::Select) -> Result<()> {
    refuse_present(&[
        ("DISTINCT ON", matches!(select.distinct, Some(ast::Distinct::On(_)))),
        ("SELECT INTO", select.into.is_some()),
        ("LATERAL VIEW", !select.lateral_views.is_empty()),
        ("CONNECT BY", !select.connect_by.is_empty()),
        ("CLUSTER BY", !select.cluster_by.is_empty()),
        ("DISTRIBUTE BY", !select.distribute_by.is_empty()),
        ("SORT BY", !select.sort_by.is_empty()),
        ("PREWHERE", select.prewhere.is_some()),
        ("EXCLUDE after a select list", select.exclude.is_some()),
    ])
}
