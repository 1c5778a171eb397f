//! From queries that differ only in their literals, to a design for each of their parts.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::LogicalPlan;
use hydrofoil_conf::{Error, Result, Variables};
use hydrofoil_rewrite::normalize;
use hydrofoil_sql::outline::{Part, Source, outline};
use hydrofoil_sql::{Literal, Statement, StoredQuery, bind, lex};

use super::design::{Design, Variant};
use super::query_like;
use super::trial::try_view;
use crate::definition::in_context_of;
use crate::{Resolved, bind_stored};

/// Queries that differ only in their literals.
pub(super) struct Demand {
    /// With `?` for each literal that is known to vary.
    pub template: StoredQuery,
    pub examples: Vec<StoredQuery>,
    pub runs: u64,
    pub time: Duration,
    /// Whether its time ranges may be taken to stay on whole months, if those of the examples do.
    pub allows_months: bool,
}

/// A design, and what it is for.
pub(super) struct Need {
    pub design: Design,
    /// Normalized.
    pub queries: Vec<Arc<LogicalPlan>>,
    /// The runs of each demand, by its place.
    pub runs: BTreeMap<usize, u64>,
    pub time: Duration,
    pub rows: f64,
}

/// For each part of the demand's queries, the first design that the matcher accepts for all of them.
pub(super) fn needs(
    demand: &Demand,
    place: usize,
    variables: &Variables,
    resolved: &Resolved,
) -> Result<Vec<Result<Need>>> {
    if !resolved.system_tables.is_empty() {
        return Err(Error::unsupported("no view can read information_schema; query it directly"));
    }
    let plan = |example: &StoredQuery| {
        Ok(Arc::new(normalize(in_context_of(example, |context| bind(&example.parse()?, context, resolved))?.plan)?))
    };
    let (template, queries) = (&demand.template, demand.examples.iter().map(plan).collect::<Result<Vec<_>>>()?);
    let read_with = template.variables()?;
    let lexed = lex(&template.text, &read_with)?;
    let Statement::Query(query) = lexed.with_arguments(&vec![Literal::Null; lexed.placeholder_count()])?.parse()?
    else {
        return Err(Error::internal("a template is not a query"));
    };
    let outline = outline(&query, &template.scope, &read_with, variables, resolved)?;
    let write = |text| query_like(template, variables, text);
    let need = |part: &Part| {
        let times = times(part, &write, resolved)?;
        let mut designs = Vec::new();
        for design in variants(demand.allows_months).into_iter().map(|way| Design::new(part, way, &times, demand.runs))
        {
            designs.extend((!designs.contains(&design)).then_some(design));
        }
        let mut refusal = Error::internal("no design was tried");
        // A state that has a limit is the last resort.
        for (trusts_states, design) in [false, true].into_iter().flat_map(|trusts| repeat(trusts).zip(&designs)) {
            match try_view(write(design.query(None)), &queries, trusts_states, resolved) {
                Ok(_) => {
                    let (runs, time) = ([(place, demand.runs)].into(), demand.time / outline.parts.len() as u32);
                    return Ok(Need { design: design.clone(), queries: queries.clone(), runs, time, rows: 0.0 });
                }
                Err(reason) => refusal = reason,
            }
        }
        Err(Error {
            message: format!("{}; simplify the query, or write the view yourself", refusal.message),
            ..refusal
        })
    };
    let obstacle = |reason| Err(Error::unsupported(format!("no view can help, because {reason}; run it as it is")));
    Ok(outline.parts.iter().map(need).chain(outline.obstacles.iter().map(obstacle)).collect())
}

/// Those with the fewest rows come first.
fn variants(allows_months: bool) -> Vec<Variant<'static>> {
    let units = &[Some("month"), Some("day"), Some("hour"), Some("minute"), None][usize::from(!allows_months)..];
    let forms = [(false, false), (true, false), (false, true), (true, true)];
    let variants = forms.into_iter().flat_map(|(has_distinct_keys, has_plain_keys)| {
        units.iter().map(move |&unit| Variant { unit, has_distinct_keys, has_plain_keys })
    });
    variants.collect()
}

/// The filtered terms that are dates or times, and whether each is a date.
fn times(part: &Part, write: &impl Fn(String) -> StoredQuery, resolved: &Resolved) -> Result<BTreeMap<String, bool>> {
    let terms = part.filters.iter().flat_map(|(term, _)| term.columns.iter().chain([term]));
    let texts = Vec::from_iter(terms.map(|term| term.text.clone()).collect::<BTreeSet<_>>());
    let plan = bind_stored(&write(select(&texts, &part.source)), resolved)?.plan;
    let typed = texts.into_iter().zip(plan.schema().fields()).filter_map(|(text, field)| match field.data_type() {
        DataType::Date32 => Some((text, true)),
        DataType::Timestamp(..) => Some((text, false)),
        _ => None,
    });
    Ok(typed.collect())
}

/// A last column makes it a query even if there are no `texts`.
pub(super) fn select_list(texts: &[String]) -> String {
    let items: String = texts.iter().enumerate().map(|(place, text)| format!("{text} AS c{place}, ")).collect();
    format!("SELECT {items}TRUE AS present")
}

pub(super) fn select(texts: &[String], source: &Source) -> String {
    format!("{} {}", select_list(texts), source.clauses(&[]))
}
