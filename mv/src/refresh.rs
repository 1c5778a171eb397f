//! One refresh: finds the partitions whose files differ, recomputes them, and commits rows and sources together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, lit};
use hydrofoil_catalog::{Datum, TableFormat};
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_functions::rules::any_of;
use hydrofoil_sql::{PartitionChoice, parse_value};
use hydrofoil_storage::{NativeTable, Transaction, Written, partition_key};

use crate::definition::Definition;
use crate::file_lists::{self, Restricted};
use crate::sources::{Sources, WHOLE};
use crate::{Build, MaterializedView, RefreshMode, RefreshRequest, Resolved, ViewOptions, Views, layout};

const MAX_ATTEMPTS: usize = 3;

#[derive(Default)]
pub(crate) struct Report {
    pub mode: Option<RefreshMode>,
    pub view_partitions: Vec<String>,
    pub base_partitions: BTreeMap<String, Vec<String>>,
}

/// What one attempt works from, all at one set of pinned versions.
struct Job {
    view: Arc<MaterializedView>,
    resolved: Resolved,
    definition: Definition,
    table: NativeTable,
    sources: Sources,
    recorded: BTreeMap<String, String>,
    /// The units to replace; `None` replaces the whole table.
    stale: Option<BTreeSet<String>>,
}

impl Views {
    pub(crate) async fn refresh(&self, id: u64, request: &RefreshRequest) -> Result<Report> {
        let mut attempt = 1;
        loop {
            match self.try_refresh(id, request).await {
                Err(error) if error.kind == ErrorKind::Conflict && attempt < MAX_ATTEMPTS => attempt += 1,
                outcome => return outcome,
            }
        }
    }

    async fn try_refresh(&self, id: u64, request: &RefreshRequest) -> Result<Report> {
        let job = self.plan_refresh(id, request).await?;
        if job.stale.as_ref().is_some_and(BTreeSet::is_empty) {
            return Ok(Report::default());
        }
        let written = self.compute(&job).await;
        // Also explains a failed read: the file may have been overwritten since it was listed.
        self.check_listings(&job).await?;
        self.commit_refresh(job, written?).await
    }

    async fn plan_refresh(&self, id: u64, request: &RefreshRequest) -> Result<Job> {
        let query = Arc::clone(&MaterializedView::get(&self.storage.metadata().snapshot(), id)?.query);
        let resolved = self.resolve_now(&query).await?;
        let view = MaterializedView::get(&resolved.snapshot, id)?;
        let definition = Definition::bind(&view, &resolved)?;
        let previous = NativeTable::get(&resolved.snapshot, id)?;
        let table = layout::table_for(&view, &definition, Some(&previous))?;
        let sources = Sources::new(&definition, &resolved).await?;
        let build = view.build(&resolved.snapshot)?;
        let recorded = build.as_ref().map(|build| build.digests.clone()).unwrap_or_default();

        let expected = sources.digests();
        let force = request.force || !definition.is_repeatable;
        let all: BTreeSet<&String> = expected.keys().chain(recorded.keys()).collect();
        let is_chosen = chosen(&request.partitions, &table)?;
        let is_stale = |key: &&String| force || expected.get(*key) != recorded.get(*key);
        let stale: BTreeSet<String> =
            all.iter().copied().filter(is_stale).filter(|key| *key == WHOLE || is_chosen(key)).cloned().collect();
        let is_full = !layout::fits(&previous, &definition)
            || stale.contains(WHOLE)
            || (stale.len() == all.len() && (build.is_none() || !all.is_empty()))
            || (!stale.is_empty() && ViewOptions::new(&view.properties)?.always_full);
        Ok(Job { view, resolved, definition, table, sources, recorded, stale: (!is_full).then_some(stale) })
    }

    async fn compute(&self, job: &Job) -> Result<Written> {
        let mut rows = job.definition.plan.clone();
        let mut pins = job.resolved.pins.clone();
        if let Some(stale) = &job.stale {
            let units: Vec<_> = stale.iter().filter_map(|key| job.sources.units.get(key)).collect();
            for table in job.definition.scans.keys().filter(|table| !job.sources.common.contains_key(table)) {
                let files = units.iter().filter_map(|unit| unit.files.get(table)).flatten();
                pins.insert(table.clone(), Restricted::new(job.resolved.version(table)?, files));
            }
            // Those files may also hold rows of partitions that are kept.
            let wanted =
                in_partitions(&job.definition.partition_by, &job.table, units.iter().map(|unit| &unit.values))?;
            rows = LogicalPlanBuilder::from(rows).filter(wanted)?.build()?;
        }
        self.engine.write(rows, job.definition.partition_by.clone(), &pins, &self.storage, &job.table).await
    }

    /// A Hive listing taken during an overwrite can mix old and new files, a state that the table never had.
    async fn check_listings(&self, job: &Job) -> Result<()> {
        for (name, pinned) in job.resolved.pins.iter().filter(|(_, pinned)| pinned.info().format == TableFormat::Hive) {
            let current = self
                .lakes
                .pin(&job.resolved.snapshot, name, std::time::Instant::now(), Some(Default::default()))
                .await?;
            let listed = pinned.splits(&hydrofoil_catalog::Predicate::Always).await?;
            if !current.changes_since(&listed, None).await?.removed.is_empty() {
                let message =
                    format!("files of {name} were overwritten while they were read; refresh when its writer is done");
                return Err(Error::new(ErrorKind::Conflict, message));
            }
        }
        Ok(())
    }

    async fn commit_refresh(&self, job: Job, written: Written) -> Result<Report> {
        let is_replaced = |key: &str| job.stale.as_ref().is_none_or(|stale| stale.contains(key));
        let expected = job.sources.digests();
        let mut digests = job.recorded.clone();
        digests.retain(|key, _| !is_replaced(key));
        digests.extend(expected.clone().into_iter().filter(|(key, _)| is_replaced(key)));
        let mode = if job.stale.is_some() { RefreshMode::ChangedPartitions } else { RefreshMode::Full };

        let old = job.table.partitions(&job.resolved.snapshot)?;
        let replaced = old.iter().filter(|(key, _)| is_replaced(key)).map(|(_, partition)| partition.values.as_slice());
        let touched: BTreeSet<&[Datum]> = replaced.chain(written.partitions()).collect();
        let view_partitions = touched.into_iter().map(|values| job.view.partition_name(&job.table, values)).collect();

        let mut transaction = Transaction::new(Arc::clone(&job.resolved.snapshot));
        let units: BTreeSet<&String> =
            expected.keys().chain(job.recorded.keys()).filter(|key| is_replaced(key)).collect();
        let base_partitions =
            file_lists::replace(self.storage.metadata(), &mut transaction, job.view.id, &job.sources, units).await?;
        let current_at = (digests == expected).then_some(job.resolved.arrived);
        let tables = job.definition.scans.keys().cloned().collect();
        transaction.put(&job.view.key(), &Build { tables, digests, current_at, mode })?;
        job.table.clone().replace_partitions(&mut transaction, is_replaced, written)?;
        self.storage.metadata().commit(transaction).await?;
        Ok(Report { mode: Some(mode), view_partitions, base_partitions })
    }
}

impl MaterializedView {
    /// The only partition of an unpartitioned view has the view's name.
    pub fn partition_name(&self, table: &NativeTable, values: &[Datum]) -> String {
        if values.is_empty() { self.name.table.clone() } else { table.partition_name(values) }
    }
}

/// Tells, from its key, whether a partition is one of those named in `REFRESH ... PARTITION`.
pub(crate) fn chosen(choice: &PartitionChoice, table: &NativeTable) -> Result<impl Fn(&str) -> bool + use<>> {
    let key = |texts: &[String], width: usize| {
        if texts.len() != width || table.partition_types.is_empty() {
            let count = table.partition_types.len();
            return Err(Error::invalid(format!(
                "the view has {count} partition expressions; give a value for each, or leave out PARTITION"
            )));
        }
        let value = |(text, column_type): (&String, &hydrofoil_storage::ColumnType)| {
            let data_type = column_type.to_arrow();
            let value = parse_value(text, &data_type)
                .as_ref()
                .and_then(Datum::from_scalar)
                .filter(|value| *value != Datum::Null);
            value.ok_or_else(|| {
                Error::invalid(format!(
                    "'{text}' is not a partition value; give a {}",
                    hydrofoil_functions::type_name(&data_type)
                ))
            })
        };
        Ok(partition_key(&texts.iter().zip(&table.partition_types).map(value).collect::<Result<Vec<_>>>()?))
    };
    let ranges = match choice {
        PartitionChoice::All => vec![String::new().."~".to_owned()],
        PartitionChoice::Range { start, end } => {
            vec![key(std::slice::from_ref(start), 1)?..key(std::slice::from_ref(end), 1)?]
        }
        PartitionChoice::List(listed) => {
            let keys = listed.iter().map(|texts| key(texts, table.partition_types.len()));
            keys.map(|key| key.map(|key| key.clone()..key + "~")).collect::<Result<_>>()?
        }
    };
    Ok(move |key: &str| ranges.iter().any(|range| range.start.as_str() <= key && key < range.end.as_str()))
}

fn in_partitions<'a>(
    key: &[Expr],
    table: &NativeTable,
    partitions: impl Iterator<Item = &'a Vec<Datum>>,
) -> Result<Expr> {
    let literal = |part: usize, value: &Datum| {
        let scalar = value.to_scalar(&table.partition_types[part].to_arrow());
        scalar.map(lit).ok_or_else(|| Error::internal("a partition value has another type than its key"))
    };
    // Partitions that differ only in their last value share an IN list, which keeps the expression shallow.
    let mut lists: BTreeMap<&[Datum], Vec<&Datum>> = BTreeMap::new();
    for (last, leading) in partitions.filter_map(|values| values.split_last()) {
        lists.entry(leading).or_default().push(last);
    }
    let among = |part: usize, values: Vec<&Datum>| {
        let listed = values
            .iter()
            .filter(|value| ***value != Datum::Null)
            .map(|value| literal(part, value))
            .collect::<Result<Vec<_>>>()?;
        let tests = [
            (!listed.is_empty()).then(|| key[part].clone().in_list(listed, false)),
            values.contains(&&Datum::Null).then(|| key[part].clone().is_null()),
        ];
        Ok(any_of(tests.into_iter().flatten().collect()))
    };
    let mut cases = Vec::new();
    for (leading, last) in lists {
        let parts = leading.iter().map(|value| vec![value]).chain([last]).enumerate();
        cases.extend(conjunction(parts.map(|(part, values)| among(part, values)).collect::<Result<Vec<_>>>()?));
    }
    Ok(any_of(cases))
}
