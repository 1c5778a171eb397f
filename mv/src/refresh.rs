//! One refresh: brings the view to its tables' current versions, and commits rows and sources together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hydrofoil_catalog::TableFormat;
use hydrofoil_conf::{Error, ErrorKind, Result, TableName};
use hydrofoil_storage::{Draft, NativeTable, Transaction};

use crate::basis::Basis;
use crate::definition::Definition;
use crate::job::Job;
use crate::options::Strategy;
use crate::{Build, MaterializedView, RefreshMode, RefreshRequest, Resolved, Retention, Views, file_lists, layout};

const MAX_ATTEMPTS: usize = 3;

#[derive(Default)]
pub(crate) struct Report {
    pub mode: Option<RefreshMode>,
    pub reason: Option<String>,
    pub view_partitions: Vec<String>,
    pub base_partitions: BTreeMap<String, Vec<String>>,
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

    /// What a refresh would do now, and why, as lines of text. It changes nothing.
    pub async fn explain_refresh(&self, name: &TableName, request: &RefreshRequest) -> Result<Vec<String>> {
        let id = MaterializedView::named(&self.storage.metadata().snapshot(), name)?.id;
        let (view, resolved, definition) = self.bind_now(id).await?;
        let job = Job::new(&view, &resolved, &definition, request).await?;
        if job.is_current() {
            return Ok(vec!["Mode: NONE".to_owned(), "Reason: its tables have not changed".to_owned()]);
        }
        self.explain_choice(&job, self.choose(&job).await?).await
    }

    /// The view with the retention that is due, the current versions of its tables, and its definition over those.
    async fn bind_now(&self, id: u64) -> Result<(Arc<MaterializedView>, Resolved, Definition)> {
        let query = Arc::clone(&MaterializedView::get(&self.storage.metadata().snapshot(), id)?.query);
        let resolved = self.resolve_now(&query).await?;
        let view = MaterializedView::get(&resolved.snapshot, id)?;
        let definition = Definition::bind(&view, &resolved)?;
        let retention = Retention::next(&view, &definition, &resolved).await?;
        if retention == view.retention {
            return Ok((view, resolved, definition));
        }
        let view = Arc::new(MaterializedView { retention, ..MaterializedView::clone(&view) });
        Definition::bind(&view, &resolved).map(|definition| (view, resolved, definition))
    }

    /// The view is inactive, with that reason, until a refresh finds none.
    async fn record_breakage(&self, id: u64, reason: Option<String>) -> Result<()> {
        let record = |transaction: &mut Transaction| match MaterializedView::get(&transaction.snapshot(), id)? {
            view if view.broken_reason == reason => Ok(()),
            view => {
                let view = MaterializedView { broken_reason: reason.clone(), ..Arc::unwrap_or_clone(view) };
                transaction.put(&view.key(), &view)
            }
        };
        self.storage.metadata().update(record).await
    }

    async fn try_refresh(&self, id: u64, request: &RefreshRequest) -> Result<Report> {
        use ErrorKind::*;
        let start = std::time::Instant::now();
        let (view, resolved, definition) = match self.bind_now(id).await {
            Ok(bound) => bound,
            Err(error) => {
                if let UnknownCatalog | UnknownDatabase | UnknownTable | UnknownColumn | Invalid | Unsupported =
                    error.kind
                {
                    self.record_breakage(id, Some(format!("its query no longer binds: {error}"))).await?;
                }
                return Err(error);
            }
        };
        let change = layout::visible_change(&*NativeTable::get(&resolved.snapshot, id)?, &definition);
        self.record_breakage(id, change.filter(|_| !view.may_be_reshaped(request))).await?;
        let job = Job::new(&view, &resolved, &definition, request).await?;
        self.check_keys(&job).await?;
        if job.is_current() {
            return Ok(Report::default());
        }
        let mut choice = self.choose(&job).await?;
        let computed = async {
            let (mode, mut draft) = self.compute(&job, &mut choice).await?;
            self.compact(&job, &mut draft).await.map(|()| (mode, draft))
        };
        let computed = computed.await;
        // Also explains a failed read: the file may have been overwritten since it was listed.
        self.check_listings(&job).await?;
        let (mode, draft) = computed?;
        let report = self.commit_refresh(&job, mode, draft).await?;
        self.forget_catch_up(id);
        if mode == RefreshMode::Full {
            self.note_full_refresh(id, start.elapsed());
        }
        Ok(Report { reason: Some(choice.reason(mode)), ..report })
    }

    /// A Hive listing taken during an overwrite can mix old and new files, a state that the table never had.
    async fn check_listings(&self, job: &Job<'_>) -> Result<()> {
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

    async fn commit_refresh(&self, job: &Job<'_>, mode: RefreshMode, draft: Draft) -> Result<Report> {
        let is_replaced = |key: &str| mode == RefreshMode::Full || job.stale.contains(key);
        let mut digests = job.recorded.clone();
        digests.retain(|key, _| !is_replaced(key));
        digests.extend(job.expected.clone().into_iter().filter(|(key, _)| is_replaced(key)));
        let name = |values| job.view.partition_name(&job.table, values);
        let view_partitions = draft.changed_partitions().map(name).collect();

        let mut transaction = Transaction::new(Arc::clone(&job.resolved.snapshot));
        let units: BTreeSet<&String> =
            job.expected.keys().chain(job.recorded.keys()).filter(|key| is_replaced(key)).collect();
        let base_partitions =
            file_lists::replace(self.storage.metadata(), &mut transaction, job.view.id, &job.sources, units).await?;
        let is_whole = digests == job.expected;
        if is_whole && job.definition.is_repeatable && job.strategy != Strategy::Full {
            Basis::save(&mut transaction, job, draft.version()).await?;
        } else {
            Basis::forget(&mut transaction, &job.table)?;
        }
        let current_at = is_whole.then_some(job.resolved.arrived);
        let tables = job.definition.scans.keys().cloned().collect();
        transaction.put(&job.view.key(), &Build { tables, digests, current_at, mode })?;
        if job.moves_retention {
            transaction.put(&job.view.key(), job.view)?;
        }
        draft.commit(&mut transaction)?;
        self.storage.metadata().commit(transaction).await?;
        Ok(Report { mode: Some(mode), reason: None, view_partitions, base_partitions })
    }
}
