//! What separates a view's rows from one set of pinned versions of its tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hydrofoil_catalog::Split;
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::NativeTable;

use crate::definition::Definition;
use crate::options::Strategy;
use crate::partitions::chosen;
use crate::sources::{Sources, WHOLE};
use crate::{MaterializedView, RefreshRequest, Resolved, ViewOptions, layout};

pub(crate) const UNREPEATABLE: &str = "it reads a value that changes between runs, or a table without versions";
const RETENTION_MOVED: &str = "its retention now keeps other partitions";

pub(crate) struct Job<'a> {
    pub view: &'a MaterializedView,
    pub resolved: &'a Resolved,
    pub definition: &'a Definition,
    pub strategy: Strategy,
    pub warehouse: String,
    pub table: NativeTable,
    pub sources: Sources,
    /// The digest of each unit: as it is stored, and as it should be.
    pub recorded: BTreeMap<String, String>,
    pub expected: BTreeMap<String, String>,
    /// The units to bring up to date.
    pub stale: BTreeSet<String>,
    /// Why none of the stored rows can be kept.
    pub must_rebuild: Option<&'static str>,
    /// Why no delta may be applied, although partitions may be kept.
    pub must_recompute: Option<&'static str>,
    /// Whether `view` has another retention than its record, so that the record must be written too.
    pub moves_retention: bool,
}

impl<'a> Job<'a> {
    pub async fn new(
        view: &'a MaterializedView,
        resolved: &'a Resolved,
        definition: &'a Definition,
        request: &RefreshRequest,
    ) -> Result<Self> {
        let previous = NativeTable::get(&resolved.snapshot, view.id)?;
        if let Some(change) = layout::visible_change(&previous, definition).filter(|_| !view.may_be_reshaped(request)) {
            return Err(Error::invalid(change));
        }
        let table = layout::table_for(view, definition, Some(&previous))?;
        let ViewOptions { strategy, warehouse, .. } = ViewOptions::new(&view.properties)?;
        let sources = Sources::new(definition, resolved).await?;
        let build = view.build(&resolved.snapshot)?;
        let recorded = build.as_ref().map(|build| build.digests.clone()).unwrap_or_default();
        let expected = sources.digests();

        let moves_retention = MaterializedView::get(&resolved.snapshot, view.id)?.retention != view.retention;
        let force = request.force || !definition.is_repeatable;
        let differing = expected.keys().chain(recorded.keys());
        let differing = differing.filter(|key| force || expected.get(*key) != recorded.get(*key));
        let is_chosen = chosen(&request.partitions, &table)?;
        let has_expired = |key: &String| moves_retention && !expected.contains_key(key);
        let (stale, left_out): (BTreeSet<_>, BTreeSet<_>) =
            differing.cloned().partition(|key| key == WHOLE || is_chosen(key) || has_expired(key));
        let is_partial = !left_out.is_empty() && !stale.contains(WHOLE);

        let first = |reasons: &[(bool, &'static str)]| reasons.iter().find(|(holds, _)| *holds).map(|(_, why)| *why);
        let must_rebuild = first(&[
            (build.is_none() && !is_partial, "the view has never been refreshed"),
            (!layout::fits(&previous, definition), "the view's columns have changed"),
            (moves_retention && expected.contains_key(WHOLE), RETENTION_MOVED),
            (strategy == Strategy::Full && !stale.is_empty(), "\"refresh_mode\" is \"full\""),
        ]);
        let must_recompute = first(&[
            (request.force, "FORCE was given"),
            (moves_retention, RETENTION_MOVED),
            (!definition.is_repeatable, UNREPEATABLE),
            (!left_out.is_empty(), "PARTITION leaves out some of the changes"),
        ]);
        let must_recompute = must_rebuild.or(must_recompute);
        Ok(Self {
            view,
            resolved,
            definition,
            strategy,
            warehouse,
            table,
            sources,
            recorded,
            expected,
            stale,
            must_rebuild,
            must_recompute,
            moves_retention,
        })
    }

    pub fn is_current(&self) -> bool {
        self.stale.is_empty() && self.must_rebuild.is_none() && !self.moves_retention
    }
}

/// Before deletes, and without reading anything.
pub(crate) fn estimated_rows<'a>(splits: impl IntoIterator<Item = &'a Arc<Split>>) -> f64 {
    const BYTES_PER_ROW: u64 = 32;
    splits.into_iter().map(|split| split.row_count.unwrap_or(split.file.size.div_ceil(BYTES_PER_ROW))).sum::<u64>()
        as f64
}
