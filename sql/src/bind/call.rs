//! Calls, and the forms with keywords of their own.

use arrow::datatypes::DataType;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::NullTreatment;
use datafusion::sql::sqlparser::ast::{self, Expr as Written, FunctionArg, FunctionArgExpr, FunctionArgumentClause};
use hydrofoil_conf::{Error, ErrorKind, Result, did_you_mean};
use hydrofoil_functions::origin::special_result;

use super::grouping::grouping_call;
use super::names::{Clause, Site};
use super::subquery::Use;
use super::{Binder, contains, refuse_present, unsupported};
use crate::call::{Call, Lambda};
use crate::query::name_parts;
use crate::starrocks::aggregates::{self, Clauses};
use crate::starrocks::{functions, operators, types};
use crate::trino;
use crate::typed::Typed;

impl Binder<'_> {
    pub(super) fn function(&self, call: &ast::Function, site: &Site) -> Result<Typed> {
        let name = name_parts(&call.name).join(".").to_lowercase();
        let (args, list) = arguments(&name, call)?;
        if self.aggregate_names().any(|known| known == name) {
            return self.aggregate(&name, &args, list, call, site);
        }
        let has_clauses = list.is_some_and(|list| list.duplicate_treatment.is_some() || !list.clauses.is_empty());
        let is_known = self.function_names().chain(["grouping", "grouping_id"]).any(|known| known == name);
        if !is_known {
            return Err(self.unknown_function(&name));
        }
        if has_clauses || call.over.is_some() || call.filter.is_some() || call.null_treatment.is_some() {
            return Err(Error::invalid(format!(
                "{name} is not an aggregate or a window function, so it takes only arguments"
            )));
        }
        refuse_present(&[("WITHIN GROUP", !call.within_group.is_empty())])?;
        match name.as_str() {
            "grouping" if self.trino().is_some() && args.len() < 32 => {
                let is_item = |name: &str| site.items.iter().any(|item| operators::same_name(&item.name, name));
                let names_item =
                    args.iter().any(|arg| matches!(arg, Written::Identifier(name) if is_item(&name.value)));
                if site.clause == Clause::OrderBy && names_item {
                    return Err(Error::invalid(
                        "grouping in ORDER BY cannot name a selected column; qualify it with its table",
                    ));
                }
                Ok(grouping_call(self.operands(args, site)?)?.cast(&DataType::Int32))
            }
            "grouping" | "grouping_id" => grouping_call(self.operands(args, site)?),
            _ => self.call_with(&name, args, site),
        }
    }

    pub(super) fn call_with<'w>(
        &self,
        name: &str,
        args: impl IntoIterator<Item = &'w Written>,
        site: &Site,
    ) -> Result<Typed> {
        let (mut bound, mut lambdas) = (Vec::new(), Vec::<Lambda>::new());
        for (position, arg) in args.into_iter().enumerate() {
            match (name, position, arg) {
                (_, _, Written::Lambda(lambda)) => lambdas.push(Box::new(|values| self.lambda(lambda, values, site))),
                ("timestampadd" | "timestampdiff", 0, Written::Identifier(word))
                | ("normalize", 1, Written::Identifier(word))
                | ("time_slice", 2, Written::Identifier(word)) => {
                    bound.push(Typed::text(&word.value));
                }
                ("date_add" | "date_sub" | "adddate" | "subdate" | "time_slice", 1, Written::Interval(interval))
                    if self.trino().is_none() =>
                {
                    let (Some(unit), None) = (&interval.leading_field, &interval.last_field) else {
                        return Err(unsupported("an INTERVAL of several units"));
                    };
                    bound.extend([
                        self.operand(&interval.value, site)?,
                        Typed::text(unit.to_string().trim_end_matches('S')),
                    ]);
                }
                _ => bound.push(self.operand(arg, site)?),
            }
        }
        self.build(name, bound, lambdas)
    }

    fn lambda(&self, lambda: &ast::LambdaFunction, values: Vec<Typed>, site: &Site) -> Result<Typed> {
        if lambda.params.len() != values.len() {
            return Err(Error::invalid(format!("the parameters of this lambda must number {}", values.len())));
        }
        let own = lambda.params.iter().map(|parameter| parameter.name.value.clone()).zip(values);
        let parameters: Vec<_> = own.chain(site.parameters.iter().cloned()).collect();
        let body = self.operand(&lambda.body, &Site { parameters: &parameters, lifts: false, ..*site })?;
        Ok(Typed { expr: self.in_own_zone(body.expr)?, ..body })
    }

    pub(super) fn scalar_function(&self, name: &str, args: Vec<Typed>) -> Result<Typed> {
        self.build(name, args, Vec::new())
    }

    fn build(&self, name: &str, args: Vec<Typed>, lambdas: Vec<Lambda>) -> Result<Typed> {
        let call = Call { name, args, lambdas, context: self.context, is_repeatable: &self.shared.is_repeatable };
        let built = if self.trino().is_some() { trino::functions::build(call) } else { functions::build(call) };
        let result = built.ok_or_else(|| self.unknown_function(name))??;
        self.shared.count_copy(&result.expr).map(|()| result)
    }

    fn function_names(&self) -> Box<dyn Iterator<Item = &'static str>> {
        if self.trino().is_some() { Box::new(trino::functions::names()) } else { Box::new(functions::names()) }
    }

    fn aggregate_names(&self) -> Box<dyn Iterator<Item = &'static str>> {
        if self.trino().is_some() { Box::new(trino::aggregates::names()) } else { Box::new(aggregates::names()) }
    }

    fn unknown_function(&self, name: &str) -> Error {
        let nearest = did_you_mean(name, self.function_names().chain(self.aggregate_names()));
        let advice = if nearest.is_empty() { "; docs/functions.md lists the functions" } else { &nearest };
        Error::new(ErrorKind::UnknownFunction, format!("unknown function `{name}`{advice}"))
    }

    fn aggregate(
        &self,
        name: &str,
        args: &[&Written],
        list: Option<&ast::FunctionArgumentList>,
        call: &ast::Function,
        site: &Site,
    ) -> Result<Typed> {
        // A window function reads the groups, so its arguments may hold aggregates.
        let clause = if call.over.is_some() { site.clause } else { Clause::AggregateArgument };
        let inner = Site { clause, lifts: false, ..*site };
        let args = args.iter().map(|arg| self.expr(arg, &inner)).collect::<Result<Vec<_>>>()?;
        self.hive_rules().map_or(Ok(()), |rules| rules.check_aggregate(name, &args))?;
        let reads = |test: fn(&Expr) -> bool| args.iter().any(|arg| contains(&arg.expr, test));
        let belongs_outside = call.over.is_none()
            && reads(|part| matches!(part, Expr::OuterReferenceColumn(..)))
            && !reads(|part| matches!(part, Expr::Column(_)));
        refuse_present(&[
            ("an aggregate of only an outer query's columns", belongs_outside),
            ("an aggregate or a window function inside a lambda", !site.parameters.is_empty()),
            ("WITHIN GROUP", !call.within_group.is_empty() && name != "listagg"),
            ("a window function inside another", reads(|part| matches!(part, Expr::WindowFunction(_)))),
        ])?;
        let mut clauses = Clauses {
            distinct: list.is_some_and(|list| list.duplicate_treatment == Some(ast::DuplicateTreatment::Distinct)),
            filter: call
                .filter
                .as_ref()
                .map(|filter| self.condition(self.expr(filter, &inner)?).map(Box::new))
                .transpose()?,
            null_treatment: call.null_treatment.and_then(null_treatment),
            over: call.over.as_ref().map(|over| self.window(over, &inner)).transpose()?,
            order_by: self.sort_keys(&call.within_group, &args, &inner)?,
            ..Clauses::default()
        };
        for written in list.iter().flat_map(|list| &list.clauses) {
            match written {
                FunctionArgumentClause::OrderBy(keys) => clauses.order_by = self.sort_keys(keys, &args, &inner)?,
                FunctionArgumentClause::IgnoreOrRespectNulls(treatment) => {
                    clauses.null_treatment = null_treatment(*treatment)
                }
                FunctionArgumentClause::Separator(separator) => {
                    clauses.separator = Some(self.constant_text(separator, site)?)
                }
                other => return Err(unsupported(&format!("{other} in {name}"))),
            }
        }
        if let Some(rules) = self.trino() {
            let result = rules.aggregate(name, args, clauses).ok_or_else(|| self.unknown_function(name))??;
            return self.shared.count_copy(&result.expr).map(|()| result);
        }
        let counts_distinct = name == "count" && clauses.distinct
            || matches!(name, "multi_distinct_count" | "approx_count_distinct" | "ndv");
        // The distinct values of sets are those in them.
        let set = match &args[..] {
            [Typed { expr: Expr::Column(column), .. }] => self.shared.sets.borrow().get(column).cloned(),
            [only] => special_result(&only.expr).map(str::to_owned),
            _ => None,
        };
        let counted_by = match set.as_deref().filter(|_| counts_distinct) {
            Some("bitmap") => Some("bitmap_union_count"),
            Some("hll") => Some("hll_union_agg"),
            _ => None,
        };
        clauses.distinct &= counted_by.is_none();
        let result = aggregates::call(counted_by.unwrap_or(name), args, clauses)
            .ok_or_else(|| self.unknown_function(name))??;
        self.shared.count_copy(&result.expr).map(|()| result)
    }

    pub(super) fn constant_text(&self, value: &ast::ValueWithSpan, site: &Site) -> Result<String> {
        let value = operators::text(self.operand(&Written::Value(value.clone()), site)?);
        Ok(value.constant_text().unwrap_or_default().to_owned())
    }

    pub(super) fn special_form(&self, written: &Written, site: &Site) -> Result<Typed> {
        match written {
            Written::Extract { field, expr, .. } => {
                let part = field.to_string().to_lowercase();
                let parts = [
                    "year",
                    "quarter",
                    "month",
                    "week",
                    "day",
                    "hour",
                    "minute",
                    "second",
                    "microsecond",
                    "dayofweek",
                    "dayofyear",
                ];
                refuse_present(&[(&format!("EXTRACT({field} FROM ...)"), !parts.contains(&part.as_str()))])?;
                self.call_with(&part, [expr.as_ref()], site)
            }
            Written::Position { expr, r#in } => self.call_with("locate", [expr.as_ref(), r#in], site),
            Written::Substring { expr, substring_from: Some(start), substring_for, .. } => {
                self.call_with("substring", [expr.as_ref(), start].into_iter().chain(substring_for.as_deref()), site)
            }
            Written::Trim { trim_where, trim_what, expr, trim_characters } => self.trim(
                trim_where.as_ref(),
                trim_what.as_deref(),
                expr,
                trim_characters.as_deref().unwrap_or_default(),
                site,
            ),
            Written::Prefixed { prefix, value } => match prefix.value.to_lowercase().as_str() {
                "_binary" => types::cast(self.operand(value, site)?, &DataType::BinaryView),
                "_utf8" | "_utf8mb3" | "_utf8mb4" => Ok(operators::text(self.operand(value, site)?)),
                other => Err(unsupported(&format!("the character set {other}"))),
            },
            other => self.predicate(other, site).map(Typed::boolean),
        }
    }

    fn trim(
        &self,
        side: Option<&ast::TrimWhereField>,
        what: Option<&Written>,
        text: &Written,
        characters: &[Written],
        site: &Site,
    ) -> Result<Typed> {
        let args = self.operands([text].into_iter().chain(what).chain(characters), site)?;
        // MySQL removes a whole string there, and not each of its characters.
        let is_one_character = args.last().and_then(Typed::constant_text).is_some_and(|text| text.chars().count() == 1);
        refuse_present(&[(
            "TRIM(... FROM ...) of anything but one constant character",
            what.is_some() && !is_one_character,
        )])?;
        self.scalar_function(trim_function(side), args)
    }

    fn predicate(&self, written: &Written, site: &Site) -> Result<Expr> {
        let truth = |operand| self.test(operand, site, Use::Value);
        match written {
            Written::IsNull(operand) => self.operand(operand, site).map(|value| value.expr.is_null()),
            Written::IsNotNull(operand) => self.operand(operand, site).map(|value| value.expr.is_not_null()),
            Written::IsTrue(operand) => truth(operand).map(Expr::is_true),
            Written::IsNotTrue(operand) => truth(operand).map(Expr::is_not_true),
            Written::IsFalse(operand) => truth(operand).map(Expr::is_false),
            Written::IsNotFalse(operand) => truth(operand).map(Expr::is_not_false),
            Written::IsUnknown(operand) => truth(operand).map(Expr::is_null),
            Written::IsNotUnknown(operand) => truth(operand).map(Expr::is_not_null),
            Written::Between { expr, negated, low, high } => self.between(expr, [low, high], *negated, site),
            Written::InList { expr, list, negated } => self.in_list(expr, list, *negated, site),
            Written::InSubquery { expr, subquery, negated } => {
                self.in_subquery(expr, subquery, *negated, site, Use::Value)
            }
            Written::AnyOp { .. } | Written::AllOp { .. } => self.quantified(written, site, Use::Value),
            Written::Exists { subquery, negated } => self.exists(subquery, *negated, site),
            other => self.pattern_match(other, site),
        }
    }

    fn pattern_match(&self, written: &Written, site: &Site) -> Result<Expr> {
        match written {
            Written::Like { negated, any: false, expr, pattern, escape_char }
            | Written::ILike { negated, any: false, expr, pattern, escape_char } => {
                let escape = escape_char.as_ref().map(|escape| self.constant_text(escape, site)).transpose()?;
                refuse_present(&[("an ESCAPE other than the backslash", escape.is_some_and(|escape| escape != "\\"))])?;
                let ignores_case = matches!(written, Written::ILike { .. });
                Ok(operators::like(self.operand(expr, site)?, self.operand(pattern, site)?, *negated, ignores_case))
            }
            Written::RLike { negated, expr, pattern, .. } => {
                let matches = operators::regexp(self.operand(expr, site)?, self.operand(pattern, site)?)?.expr;
                Ok(if *negated { Expr::Not(Box::new(matches)) } else { matches })
            }
            other => Err(unsupported_form(other)),
        }
    }
}

/// The arguments, of which `count(*)` has none.
pub(super) fn arguments<'w>(
    name: &str,
    call: &'w ast::Function,
) -> Result<(Vec<&'w Written>, Option<&'w ast::FunctionArgumentList>)> {
    refuse_present(&[("a call with two argument lists", call.parameters != ast::FunctionArguments::None)])?;
    let list = match &call.args {
        ast::FunctionArguments::None => return Ok((Vec::new(), None)),
        ast::FunctionArguments::Subquery(_) => return Err(unsupported(&format!("{name} of a query"))),
        ast::FunctionArguments::List(list) => list,
    };
    let args = match list.args.as_slice() {
        [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] if name == "count" && list.duplicate_treatment.is_none() => {
            &[]
        }
        args => args,
    };
    let args = args.iter().map(|arg| match arg {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(arg)) => Ok(arg),
        _ => Err(Error::invalid(format!("each argument of {name} must be an expression; only count(*) takes *"))),
    });
    Ok((args.collect::<Result<_>>()?, Some(list)))
}

pub(super) fn trim_function(side: Option<&ast::TrimWhereField>) -> &'static str {
    match side {
        Some(ast::TrimWhereField::Leading) => "ltrim",
        Some(ast::TrimWhereField::Trailing) => "rtrim",
        Some(ast::TrimWhereField::Both) | None => "trim",
    }
}

fn null_treatment(written: ast::NullTreatment) -> Option<NullTreatment> {
    (written == ast::NullTreatment::IgnoreNulls).then_some(NullTreatment::IgnoreNulls)
}

fn unsupported_form(written: &Written) -> Error {
    match written {
        Written::Interval(_) => Error::invalid("an INTERVAL can only be added to a date or subtracted from one"),
        Written::Lambda(_) => Error::invalid("a lambda can only be an argument of a function that takes one"),
        Written::Tuple(_) => unsupported("a row of values outside an IN list"),
        Written::Collate { .. } => {
            Error::unsupported("COLLATE is not supported, except utf8mb4_bin; strings compare by their bytes")
        }
        other => unsupported(&format!("the expression `{}`", other.to_string().chars().take(80).collect::<String>())),
    }
}
