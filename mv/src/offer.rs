//! Readies one view for matching in a statement, or says why it cannot take part.

use std::sync::Arc;
use std::time::Instant;

use chrono::Utc;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use hydrofoil_conf::{DEFAULT_CATALOG, Result, TableName, Variables};
use hydrofoil_engine::ScanSource;
use hydrofoil_rewrite::{Candidate, Constraint};

use crate::definition::Definition;
use crate::index::Entry;
use crate::{Resolved, Verdict, Views, layout};

pub(crate) struct Offer {
    pub entry: Arc<Entry>,
    pub definition: Arc<Definition>,
    scan: LogicalPlan,
    sort_key: Vec<usize>,
    /// Those that held at the last refresh.
    constraints: Vec<Constraint>,
}

impl Offer {
    pub fn candidate(&self) -> Option<Candidate<'_>> {
        Some(Candidate {
            shape: self.definition.shape.as_ref().ok()?,
            scan: &self.scan,
            rows: self.entry.rows,
            sort_key: &self.sort_key,
            without_nulls: &self.entry.without_nulls,
            constraints: &self.constraints,
        })
    }
}

impl Views {
    /// Pins those of the view's tables that the statement does not read.
    pub(crate) async fn offer(
        &self,
        entry: &Arc<Entry>,
        resolved: &mut Resolved,
        variables: &Variables,
    ) -> Result<Result<Offer, Verdict>> {
        if let Some(setting) = disabling_setting(entry, variables) {
            return Ok(Err(Verdict::Disabled(setting)));
        }
        let unpinned: Vec<TableName> =
            entry.build.tables.iter().filter(|table| !resolved.pins.contains_key(table)).cloned().collect();
        let uses_keys = variables.flag("enable_materialized_view_view_delta_rewrite");
        if !unpinned.is_empty() {
            if !uses_keys {
                return Ok(Err(Verdict::Disabled("enable_materialized_view_view_delta_rewrite")));
            }
            match self
                .resolve(Arc::clone(&resolved.snapshot), unpinned, Instant::now(), variables.metadata_staleness())
                .await
            {
                Ok(further) => resolved.pin_for_views(further),
                Err(error) => return Ok(Err(Verdict::Broken(error.message))),
            }
        }
        let age = entry.build.current_at.map(|at| (Utc::now() - at).to_std().unwrap_or_default());
        let is_unversioned =
            |table: &&TableName| resolved.pins.get(table).is_some_and(|pin| !pin.info().has_versions());
        if let Some(table) = entry.build.tables.iter().find(is_unversioned)
            && age.is_none_or(|age| age >= entry.options.staleness)
        {
            return Ok(Err(Verdict::Unversioned(table.clone())));
        }
        let definition = match self.definition(&entry.view, resolved) {
            Ok(definition) => definition,
            Err(error) => return Ok(Err(Verdict::Broken(error.message))),
        };
        if !layout::fits(&entry.table, &definition) {
            return Ok(
                Err(layout::visible_change(&entry.table, &definition).map_or(Verdict::Stale, Verdict::Reshaped)),
            );
        }
        entry.footprint.get_or_init(|| definition.shape.as_ref().ok().map(|shape| shape.footprint.clone()));
        if let Err(refusal) = &definition.shape {
            return Ok(Err(Verdict::Refused(refusal.clone())));
        }
        let is_usable = |constraint: &&Constraint| {
            (uses_keys || matches!(constraint, Constraint::NotNull(_)))
                && entry.keys.as_ref().and_then(|keys| keys.find(constraint)).is_some_and(|check| check.holds)
        };
        let source = match &entry.view.rollup {
            Some(rollup) => ScanSource::rollup(entry.table.schema(), &rollup.name),
            None => ScanSource::materialized_view(entry.table.schema()),
        };
        Ok(Ok(Offer {
            entry: Arc::clone(entry),
            scan: LogicalPlanBuilder::scan(entry.view.name.to_reference(), source, None)?.build()?,
            sort_key: entry.table.positions(&entry.table.sort_key),
            constraints: definition.constraints.iter().filter(is_usable).cloned().collect(),
            definition,
        }))
    }
}

pub(crate) fn session_disabling_setting(variables: &Variables) -> Option<&'static str> {
    first_true([
        ("enable_materialized_view_rewrite", !variables.flag("enable_materialized_view_rewrite")),
        ("materialized_view_rewrite_mode", variables.text("materialized_view_rewrite_mode") == "disable"),
    ])
}

fn disabling_setting(Entry { view, options, build, .. }: &Entry, variables: &Variables) -> Option<&'static str> {
    let own_name = view.rollup.as_ref().map_or(&view.name.table, |rollup| &rollup.name);
    let is_listed_in = |variable| variables.text(variable).split(',').any(|name| name.trim() == own_name);
    let settings = [
        (
            "enable_sync_materialized_view_rewrite",
            view.rollup.is_some() && !variables.flag("enable_sync_materialized_view_rewrite"),
        ),
        ("query_excluding_mv_names", is_listed_in("query_excluding_mv_names")),
        (
            "query_including_mv_names",
            !variables.text("query_including_mv_names").is_empty() && !is_listed_in("query_including_mv_names"),
        ),
        (
            "force_external_table_query_rewrite",
            !options.rewrites_external_tables && build.tables.iter().any(|table| table.catalog != DEFAULT_CATALOG),
        ),
    ];
    options.rewrite_disabled_by.or(session_disabling_setting(variables)).or(first_true(settings))
}

fn first_true(settings: impl IntoIterator<Item = (&'static str, bool)>) -> Option<&'static str> {
    settings.into_iter().find(|(_, disables)| *disables).map(|(setting, _)| setting)
}
