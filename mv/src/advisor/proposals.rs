//! From queries to the views that would serve them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::logical_expr::LogicalPlan;
use hydrofoil_catalog::Predicate;
use hydrofoil_conf::{Dialect, Error, Result, TableName, Variables};
use hydrofoil_sql::StoredQuery;
use hydrofoil_storage::ColumnType;

use super::design::{Design, create_statement, quoted_name, truncated};
use super::needs::{Demand, Need, needs, select};
use super::sample::Sample;
use super::trial::try_view;
use super::{query_like, view_name};
use crate::{Resolved, Views};

/// Of the largest table's rows. A view with more saves too little.
const MAX_ROW_SHARE: f64 = 0.5;
/// Of the tables' bytes. A view that is this narrow pays by its sort key alone.
const MAX_LOOKUP_BYTE_SHARE: f64 = 0.1;
/// Two views merge if that adds little to their rows, or leaves so few that scanning them all is quick.
const MAX_MERGE_GROWTH: f64 = 1.25;
const NEGLIGIBLE_ROW_SHARE: f64 = 0.001;
const NEGLIGIBLE_ROWS: f64 = 100_000.0;
const MAX_MERGED_COLUMNS: usize = 64;
const MAX_MERGES_TRIED: usize = 16;
/// Each costs a pass over its tables.
const MAX_SAMPLED_JOINS: usize = 32;

#[derive(Debug, Clone)]
pub struct Proposal {
    pub name: TableName,
    pub statement: String,
    pub rows: u64,
    pub bytes: u64,
    /// The runs that it would have served, and the time that it would have saved them.
    pub runs: u64,
    pub benefit: Duration,
    pub(super) query: StoredQuery,
}

#[derive(Default)]
pub(super) struct Proposals {
    pub views: Vec<Proposal>,
    /// For the parts that got no view.
    pub refusals: Vec<Error>,
}

/// The needs over one source, in one time zone.
struct Family {
    example: StoredQuery,
    needs: Vec<Need>,
}

impl Proposal {
    pub(super) fn renamed(self, name: TableName) -> Self {
        let statement = self.statement.replacen(&quoted_name(&self.name), &quoted_name(&name), 1);
        Self { name, statement, ..self }
    }
}

impl Views {
    /// The statements are for a session with `variables`. The views are named `database.prefix...`.
    pub(super) async fn propose(
        &self,
        demands: &[Demand],
        variables: &Variables,
        (database, prefix): (&str, &str),
    ) -> Proposals {
        let mut proposals = Proposals::default();
        let mut families = BTreeMap::new();
        for (place, demand) in demands.iter().enumerate() {
            let example = &demand.examples[0];
            let needs = self.resolve_now(example).await.and_then(|tables| needs(demand, place, variables, &tables));
            for need in needs.unwrap_or_else(|error| vec![Err(error)]) {
                match need {
                    Ok(need) => {
                        let key = (need.design.source.clone(), need.design.is_grouped, example.time_zone.to_string());
                        let family = || Family { example: example.clone(), needs: Vec::new() };
                        families.entry(key).or_insert_with(family).needs.push(need);
                    }
                    Err(refusal) => proposals.refusals.push(refusal),
                }
            }
            tokio::task::yield_now().await;
        }
        let mut families: Vec<_> = families.into_values().collect();
        families.sort_by_key(|family| std::cmp::Reverse(family.needs.iter().map(|need| need.time).sum::<Duration>()));
        for family in families.into_iter().take(MAX_SAMPLED_JOINS) {
            if let Err(error) = self.propose_for(family, variables, (database, prefix), &mut proposals).await {
                proposals.refusals.push(error);
            }
        }
        proposals
    }

    async fn propose_for(
        &self,
        Family { example, mut needs }: Family,
        variables: &Variables,
        (database, prefix): (&str, &str),
        proposals: &mut Proposals,
    ) -> Result<()> {
        let write = |text| query_like(&example, variables, text);
        let source = needs[0].design.source.clone();
        let keys = needs.iter().flat_map(|need| &need.design.keys);
        let months = keys.clone().filter(|(_, key)| key.is_time).map(|(text, _)| truncated("month", text));
        let texts = Vec::from_iter(keys.map(|(text, _)| text.clone()).chain(months).collect::<BTreeSet<_>>());
        let sampled = write(select(&texts, &source));
        let resolved = self.resolve_now(&sampled).await?;
        let sample = Sample::draw(texts, self.run_on_tables(&sampled, &resolved).await?).await?;
        let (largest, table_rows, table_bytes) = self.measure(&write, &resolved).await?;

        let rows_of = |design: &Design| match design.is_grouped {
            true => sample.groups(design.keys.keys()),
            false => sample.rows as f64,
        };
        let is_small = |design: &Design, rows: f64| {
            let bytes = sample.bytes(rows, design.keys.keys(), design.aggregates.len());
            rows <= MAX_ROW_SHARE * table_rows || design.is_looked_up() && bytes <= MAX_LOOKUP_BYTE_SHARE * table_bytes
        };
        let try_for = |design: &Design, queries: &[Arc<LogicalPlan>]| {
            try_view(write(design.query(None)), queries, false, &resolved)
        };
        for need in &mut needs {
            need.rows = rows_of(&need.design);
            tokio::task::yield_now().await;
        }
        needs.sort_by(|left, right| right.rows.total_cmp(&left.rows));

        let mut kept: Vec<Need> = Vec::new();
        for need in needs {
            if !is_small(&need.design, need.rows) {
                proposals.refusals.push(too_large(&need, &sample, &largest, table_rows));
                continue;
            }
            let mut merges = Vec::new();
            for (place, other) in kept.iter().enumerate().take(MAX_MERGES_TRIED) {
                let design = other.design.merged(&need.design);
                let rows = if design.keys.len() == other.design.keys.len() { other.rows } else { rows_of(&design) };
                let negligible = NEGLIGIBLE_ROWS.min(NEGLIGIBLE_ROW_SHARE * table_rows);
                let pays = rows <= negligible.max(MAX_MERGE_GROWTH * (other.rows + need.rows));
                if pays && is_small(&design, rows) && design.keys.len() + design.aggregates.len() <= MAX_MERGED_COLUMNS
                {
                    merges.push((rows, place, design));
                }
                tokio::task::yield_now().await;
            }
            merges.sort_by(|left, right| left.0.total_cmp(&right.0));
            let serves_both = |(_, place, design): &(f64, usize, Design)| {
                try_for(design, &[kept[*place].queries.as_slice(), &need.queries].concat()).is_ok()
            };
            match merges.into_iter().find(serves_both) {
                Some((rows, place, design)) => {
                    let shared = &mut kept[place];
                    (shared.design, shared.rows, shared.time) = (design, rows, shared.time + need.time);
                    shared.queries.extend(need.queries);
                    shared.runs.extend(need.runs);
                }
                None => kept.push(need),
            }
        }

        for Need { design, runs, time, rows, .. } in kept {
            let types = try_for(&design, &[])?;
            let can_sort = Vec::from_iter(types.iter().map(ColumnType::can_be_key));
            let aggregates = &types[design.keys.len()..];
            let sketches = aggregates.iter().filter(|stored| stored.to_arrow() == DataType::BinaryView).count();
            let bytes = sample.bytes(rows, design.keys.keys(), aggregates.len()) + sample.sketch_bytes(rows, sketches);
            let layout = design.layout(&can_sort, rows, |time| sample.distinct(&truncated("month", time)));
            let query = write(design.query(Some(&example.time_zone).filter(|zone| *zone != variables.time_zone())));
            let mark = if query.dialect == Dialect::Trino { "trino" } else { "" };
            let digest =
                xxhash_rust::xxh3::xxh3_64(format!("{mark}{}{}", query.time_zone, design.query(None)).as_bytes());
            let table: String = largest.table.chars().filter(|letter| !letter.is_control()).take(40).collect();
            let name = view_name(database, &format!("{prefix}{table}_{:08x}", digest as u32));
            proposals.views.push(Proposal {
                statement: create_statement(&name, &layout, &query.text),
                rows: rows.round() as u64,
                bytes: bytes as u64,
                runs: runs.values().sum(),
                benefit: time.mul_f64(1.0 - (rows / table_rows.max(1.0)).min(MAX_ROW_SHARE)),
                name,
                query,
            });
        }
        Ok(())
    }

    /// The table with the most rows and their number, and the bytes of all the pinned tables.
    async fn measure(
        &self,
        write: &(impl Fn(String) -> StoredQuery + Sync),
        resolved: &Resolved,
    ) -> Result<(TableName, f64, f64)> {
        let (mut counts, mut bytes) = (Vec::new(), 0);
        for (table, version) in &resolved.pins {
            let count = write(format!("SELECT count(*) FROM {}", quoted_name(table)));
            let count = self.first_rows(&count, resolved).await?;
            counts.push((count.map_or(0, |row| row.column(0).as_primitive::<Int64Type>().value(0)), table));
            let splits = version.splits(&Predicate::Always).await?;
            bytes += splits.iter().map(|split| split.file.size).sum::<u64>();
        }
        let (rows, largest) = counts.into_iter().max().ok_or_else(|| Error::internal("a part has no table"))?;
        Ok((largest.clone(), rows as f64, bytes as f64))
    }
}

fn too_large(need: &Need, sample: &Sample, largest: &TableName, table_rows: f64) -> Error {
    let finest = need.design.keys.keys().max_by(|left, right| sample.distinct(left).total_cmp(&sample.distinct(right)));
    let cause = match finest.filter(|_| need.design.is_grouped) {
        Some(key) => {
            format!("{key} alone has about {:.0} values; filter and group by coarser ones", sample.distinct(key))
        }
        None => "the query does not aggregate; add GROUP BY, or write the view yourself".to_owned(),
    };
    Error::invalid(format!(
        "its view would be about as large as its tables, with about {:.0} rows for the {table_rows} of {largest}: {cause}",
        need.rows
    ))
}
