//! Expressions whose names and literals are spelt out, so that displaying one gives SQL with the same meaning.
//!
//! A column is a compound identifier that starts with its table's alias. A literal is a placeholder with its text.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, UnaryOperator, Value,
    ValueWithSpan, Visit, VisitMut, Visitor, VisitorMut, visit_expressions,
};
use datafusion::sql::sqlparser::tokenizer::Span;
use hydrofoil_conf::{Dialect, Variables, quote_identifier};

use super::{Aggregate, Term, Test, write_literal};
use crate::parser::tokens::byte_range;
use crate::query::name_parts;
use crate::starrocks::aggregates;
use crate::starrocks::operators::same_name;
use crate::{Lexed, Literal};

/// Stands for a value that a view cannot hold: a parameter, a variable, a subquery or an outer query's column.
const OPEN: &str = "?";
const MAX_NAME_CHARACTERS: usize = 48;
/// Copying and displaying syntax recurse, and a chain of AND, OR or UNION is as deep as it is long.
pub const MAX_DEPTH: usize = 100;

#[derive(Clone)]
pub struct Named {
    pub table: Vec<String>,
    pub name: String,
    pub value: Expr,
}

pub struct Speller<'a> {
    /// The first that fits a name is taken.
    pub columns: &'a [Named],
    pub lexed: &'a Lexed,
    /// False in a logical view, whose literals are not the statement's.
    pub is_statement: bool,
    pub written_for: &'a Variables,
    pub subqueries: Vec<ast::Query>,
    pub nodes_left: &'a mut usize,
}

impl VisitorMut for Speller<'_> {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        match expr {
            Expr::Subquery(subquery) | Expr::Exists { subquery, .. } => {
                self.subqueries.push(ast::Query::clone(subquery));
                *expr = verbatim(OPEN);
            }
            Expr::InSubquery { expr: tested, subquery, .. } => {
                self.subqueries.push(ast::Query::clone(subquery));
                *expr = binary(Expr::clone(tested), BinaryOperator::NotEq, verbatim(OPEN));
            }
            // Trino's types are left unparsed, as the place of their text.
            Expr::Cast { data_type: ast::DataType::Custom(name, _), .. }
                if self.written_for.dialect() == Dialect::Trino =>
            {
                let span = name.0.first().and_then(|part| part.as_ident()).map(|name| byte_range(name.span));
                *name = vec![Ident::new(&self.lexed.sql()[span.unwrap_or_default()])].into();
            }
            Expr::Function(call) => {
                let name = name_parts(&call.name).join(".").to_lowercase();
                let unit = match name.as_str() {
                    "timestampadd" | "timestampdiff" => arguments_mut(call).next(),
                    "time_slice" => arguments_mut(call).nth(2),
                    _ => None,
                };
                if let Some(unit) = unit
                    && let Expr::Identifier(word) = &*unit
                {
                    *unit = verbatim(&write_literal(&Literal::Text(word.value.clone()), self.written_for));
                }
                call.name = vec![Ident::new(name)].into();
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        match expr {
            Expr::Identifier(name) => *expr = self.column(std::slice::from_ref(name))?,
            Expr::CompoundIdentifier(names) => *expr = self.column(names)?,
            // Two minus signs in a row would start a comment.
            Expr::UnaryOp { expr: operand, .. } if matches!(**operand, Expr::UnaryOp { .. }) => {
                **operand = Expr::Nested(operand.clone());
            }
            Expr::BinaryOp { left, op: BinaryOperator::StringConcat, right } => {
                *expr = call("concat", [Expr::clone(left), Expr::clone(right)]);
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn post_visit_value(&mut self, value: &mut ValueWithSpan) -> ControlFlow<()> {
        let index = self.lexed.literal_at(byte_range(value.span).start);
        match (&value.value, index) {
            (Value::Placeholder(text), _) if text == OPEN || text.starts_with('@') => {
                value.value = Value::Placeholder(OPEN.to_owned());
            }
            (_, Some(index)) => {
                value.value = Value::Placeholder(write_literal(&self.lexed.literals()[index], self.written_for));
            }
            _ => {}
        }
        if !self.is_statement {
            value.span = Span::empty();
        }
        ControlFlow::Continue(())
    }
}

impl Speller<'_> {
    fn column(&mut self, parts: &[Ident]) -> ControlFlow<(), Expr> {
        let names: Vec<String> = parts.iter().map(|part| part.value.clone()).collect();
        let found = (0..names.len().min(4)).rev().find_map(|at| {
            let fitting = || self.columns.iter().filter(|column| column.table.ends_with(&names[..at]));
            let exact = fitting().find(|column| column.name == names[at]);
            Some((exact.or_else(|| fitting().find(|column| same_name(&column.name, &names[at])))?, &names[at + 1..]))
        });
        let Some((column, fields)) = found else { return ControlFlow::Continue(verbatim(OPEN)) };
        visit_expressions(&column.value, |_| {
            *self.nodes_left = self.nodes_left.saturating_sub(1);
            if *self.nodes_left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        ControlFlow::Continue(match &column.value {
            Expr::CompoundIdentifier(path) => {
                Expr::CompoundIdentifier(path.iter().cloned().chain(fields.iter().map(|field| quoted(field))).collect())
            }
            _ if !fields.is_empty() => verbatim(OPEN),
            value @ (Expr::Function(_) | Expr::Value(_) | Expr::Nested(_)) => value.clone(),
            value => Expr::Nested(Box::new(value.clone())),
        })
    }

    pub fn spell(&mut self, written: &Expr) -> Option<Expr> {
        let mut expr = written.clone();
        (VisitMut::visit(&mut expr, self).is_continue() && is_shallow(&expr)).then_some(expr)
    }
}

/// Each SELECT counts as a level that never ends.
pub fn is_shallow(syntax: &impl Visit) -> bool {
    struct Depth(usize);
    impl Depth {
        fn enter(&mut self) -> ControlFlow<()> {
            self.0 += 1;
            if self.0 > MAX_DEPTH { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }
    impl Visitor for Depth {
        type Break = ();
        fn pre_visit_select(&mut self, _: &ast::Select) -> ControlFlow<()> {
            self.enter()
        }
        fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.enter()
        }
        fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.0 -= 1;
            ControlFlow::Continue(())
        }
    }
    Visit::visit(syntax, &mut Depth(0)).is_continue()
}

fn quoted(name: &str) -> Ident {
    Ident::new(quote_identifier(name))
}

pub fn column(alias: &str, name: &str) -> Expr {
    Expr::CompoundIdentifier(vec![quoted(alias), quoted(name)])
}

fn verbatim(text: &str) -> Expr {
    Expr::value(Value::Placeholder(text.to_owned()))
}

pub fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

fn call(name: &str, arguments: [Expr; 2]) -> Expr {
    let args = arguments.map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).into();
    Expr::Function(ast::Function {
        name: vec![Ident::new(name)].into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(ast::FunctionArgumentList { duplicate_treatment: None, args, clauses: vec![] }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

pub fn arguments_mut(call: &mut ast::Function) -> impl Iterator<Item = &mut Expr> {
    let list = if let FunctionArguments::List(list) = &mut call.args { list.args.as_mut_slice() } else { &mut [] };
    list.iter_mut().filter_map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) => Some(argument),
        _ => None,
    })
}

pub fn bare(mut expr: &Expr) -> &Expr {
    while let Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

fn find(expr: &Expr, test: impl Fn(&Expr) -> bool) -> Vec<Expr> {
    let mut found = Vec::new();
    _ = visit_expressions(expr, |part| {
        found.extend(test(part).then(|| part.clone()));
        ControlFlow::<()>::Continue(())
    });
    found
}

fn columns(expr: &Expr) -> Vec<Expr> {
    find(expr, |part| matches!(part, Expr::CompoundIdentifier(_)))
}

/// The quoted aliases of the tables that it reads.
pub fn aliases(expr: &Expr) -> BTreeSet<String> {
    let alias = |column| if let Expr::CompoundIdentifier(path) = column { path.into_iter().next() } else { None };
    columns(expr).into_iter().filter_map(alias).map(|alias| alias.value).collect()
}

/// Its values, each with whether it is the length of an interval.
pub fn values(expr: &Expr) -> Vec<(ValueWithSpan, bool)> {
    #[derive(Default)]
    struct Values {
        found: Vec<(ValueWithSpan, bool)>,
        intervals: usize,
    }
    impl Visitor for Values {
        type Break = ();
        fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
            self.intervals += usize::from(matches!(expr, Expr::Interval(_)));
            ControlFlow::Continue(())
        }
        fn post_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
            self.intervals -= usize::from(matches!(expr, Expr::Interval(_)));
            ControlFlow::Continue(())
        }
        fn pre_visit_value(&mut self, value: &ValueWithSpan) -> ControlFlow<()> {
            self.found.push((value.clone(), self.intervals > 0));
            ControlFlow::Continue(())
        }
    }
    let mut values = Values::default();
    _ = Visit::visit(expr, &mut values);
    values.found
}

pub fn is_open(expr: &Expr) -> bool {
    values(expr).iter().any(|(value, _)| matches!(&value.value, Value::Placeholder(text) if text == OPEN))
}

/// The operands of a chain of `operator`.
pub fn chain(expr: &Expr, operator: &BinaryOperator) -> Vec<Expr> {
    let (mut pending, mut operands) = (vec![expr], Vec::new());
    while let Some(next) = pending.pop() {
        match bare(next) {
            Expr::BinaryOp { left, op, right } if op == operator => pending.extend([&**right, &**left]),
            operand => operands.push(operand.clone()),
        }
    }
    operands
}

/// What all branches of an OR have in common comes out too, since it may be the condition of a join.
pub fn conjuncts(expr: &Expr) -> Vec<Expr> {
    let mut all = Vec::new();
    for conjunct in chain(expr, &BinaryOperator::And) {
        let branches: Vec<_> =
            chain(&conjunct, &BinaryOperator::Or).iter().map(|branch| chain(branch, &BinaryOperator::And)).collect();
        if branches.len() == 1 || branches.iter().map(Vec::len).sum::<usize>() > MAX_DEPTH {
            all.push(conjunct);
            continue;
        }
        let is_common = |test: &Expr| branches.iter().all(|branch| branch.contains(test));
        all.extend(branches[0].iter().filter(|test| is_common(test)).cloned());
        let rest = branches.iter().map(|branch| {
            let own = branch.iter().filter(|test| !is_common(test)).map(|test| Expr::Nested(Box::new(test.clone())));
            own.reduce(|left, right| binary(left, BinaryOperator::And, right))
        });
        let rest = rest.collect::<Option<Vec<_>>>().unwrap_or_default();
        all.extend(rest.into_iter().reduce(|left, right| binary(left, BinaryOperator::Or, right)));
    }
    all
}

/// A condition as one of several that AND joins. The sides of an equality are put in order.
pub fn condition_text(expr: &Expr) -> String {
    let is_column = |side: &Expr| matches!(side, Expr::CompoundIdentifier(_));
    match expr {
        Expr::BinaryOp { left, op: BinaryOperator::Eq, right } if is_column(left) && is_column(right) => {
            let (left, right) = (left.to_string(), right.to_string());
            format!("{} = {}", (&left).min(&right), (&left).max(&right))
        }
        _ => format!("({expr})"),
    }
}

/// One test in a filter. Without `constants`, the subject is the whole test.
pub struct Comparison {
    pub subject: Expr,
    pub test: Test,
    pub constants: Vec<Expr>,
}

pub fn comparisons(filter: &Expr) -> Vec<Comparison> {
    use BinaryOperator::*;
    let is_constant = |expr: &Expr| columns(expr).is_empty() && aggregates_in(expr).is_empty();
    let loosely = |operands: Vec<Expr>| {
        operands.iter().flat_map(comparisons).map(|found| Comparison { test: Test::Other, ..found }).collect()
    };
    let (subject, test, constants): (&Expr, _, Vec<&Expr>) = match bare(filter) {
        whole @ Expr::BinaryOp { op: op @ (And | Or), .. } => return loosely(chain(whole, op)),
        Expr::UnaryOp { op: UnaryOperator::Not, expr } => return loosely(vec![Expr::clone(expr)]),
        Expr::BinaryOp { left, op: op @ (Eq | Spaceship | NotEq | Lt | LtEq | Gt | GtEq), right } => {
            let test = match op {
                Eq | Spaceship => Test::Equality,
                NotEq => Test::Other,
                _ => Test::Range,
            };
            if is_constant(left) { (right, test, vec![left]) } else { (left, test, vec![right]) }
        }
        Expr::Between { expr, negated, low, high } => {
            (expr, if *negated { Test::Other } else { Test::Range }, vec![low, high])
        }
        Expr::InList { expr, list, negated } => {
            (expr, if *negated { Test::Other } else { Test::List }, list.iter().collect())
        }
        Expr::Like { expr, pattern, .. } | Expr::ILike { expr, pattern, .. } | Expr::RLike { expr, pattern, .. } => {
            (expr, Test::Other, vec![pattern])
        }
        whole => (whole, Test::Other, Vec::new()),
    };
    let found = match constants.iter().all(|constant| is_constant(constant)) {
        true => {
            Comparison { subject: bare(subject).clone(), test, constants: constants.into_iter().cloned().collect() }
        }
        false => Comparison { subject: bare(filter).clone(), test: Test::Other, constants: Vec::new() },
    };
    vec![found]
}

/// What a view must store for the expression to be computed from it.
pub fn terms(expr: &Expr) -> Vec<Term> {
    match bare(expr) {
        Expr::Tuple(items) => items.iter().flat_map(terms).collect(),
        whole if is_open(whole) || columns(whole).is_empty() => column_terms(whole),
        whole => vec![term(whole)],
    }
}

pub fn column_terms(expr: &Expr) -> Vec<Term> {
    columns(expr).iter().map(term).collect()
}

fn term(expr: &Expr) -> Term {
    let (name, columns) = match expr {
        Expr::CompoundIdentifier(path) => (path[path.len() - 1].value.clone(), Vec::new()),
        _ => {
            let columns = column_terms(expr);
            let function = if let Expr::Function(call) = expr { call.name.to_string() } else { "of".to_owned() };
            (format!("{function}_{}", columns.first().map_or("rows", |column| &column.name)), columns)
        }
    };
    let name = name.chars().filter(|letter| letter.is_alphanumeric() || *letter == '_').take(MAX_NAME_CHARACTERS);
    Term { text: expr.to_string(), name: name.collect(), columns }
}

pub fn aggregates_in(expr: &Expr) -> Vec<Expr> {
    find(expr, |part| {
        let Expr::Function(call) = part else { return false };
        let name = name_parts(&call.name).join(".");
        let mut names = aggregates::names().chain(crate::trino::aggregates::names());
        call.over.is_none() && names.any(|known| known.eq_ignore_ascii_case(&name))
    })
}

pub fn aggregate(mut expr: Expr) -> Aggregate {
    let (whole, mut distinct) = (term(&expr), Vec::new());
    if let Expr::Function(call) = &mut expr {
        let name = call.name.to_string();
        let says_distinct = matches!(&call.args, FunctionArguments::List(list)
            if list.duplicate_treatment == Some(ast::DuplicateTreatment::Distinct));
        if says_distinct || name.contains("distinct") || name == "ndv" {
            distinct.extend(arguments_mut(call).flat_map(|argument| terms(argument)));
        }
    }
    Aggregate { call: whole, distinct }
}
