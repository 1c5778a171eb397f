//! `REFRESH ASYNC` without a schedule: probes each such view's tables, and starts a refresh when they have changed.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use hydrofoil_cache::FileKey;
use hydrofoil_catalog::{Changes, Predicate, TableFormat, TableVersion, VersionId};
use hydrofoil_conf::{Result, TableName};
use hydrofoil_sql::Schedule;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_128;

use crate::basis::Basis;
use crate::definition::Definition;
use crate::job::Job;
use crate::{MaterializedView, RefreshRequest, Resolved, ViewOptions, Views};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// After a probe, a view rests this many times as long, so that a table of many partitions is not listed without end.
const REST_FACTOR: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(60);
const CONCURRENT_MARKER_CHECKS: usize = 16;

#[derive(Default)]
struct Followed {
    /// The views that are being probed, or are resting.
    busy: HashSet<u64>,
    /// For each view, its tables' versions and its definition's meaning, for which it needed no refresh or was given one.
    handled: HashMap<u64, (Vec<(TableName, VersionId)>, u128)>,
}

impl Views {
    /// Until [`Views::stop`].
    pub(crate) async fn follow_commits(self: Arc<Self>) {
        let followed = Arc::new(Mutex::new(Followed::default()));
        while self.runs.stopping.run_until_cancelled(tokio::time::sleep(PROBE_INTERVAL)).await.is_some() {
            let mut views = MaterializedView::all(&self.storage.metadata().snapshot()).unwrap_or_default();
            views.retain(|view| is_followed(view));
            let ids: HashSet<u64> = views.iter().map(|view| view.id).collect();
            followed.lock().handled.retain(|id, _| ids.contains(id));
            // With one arrival, views of the same table share its probe.
            let arrival = Instant::now();
            for view in views.into_iter().filter(|view| followed.lock().busy.insert(view.id)) {
                let (views, followed) = (Arc::clone(&self), Arc::clone(&followed));
                tokio::spawn(self.runs.stopping.clone().run_until_cancelled_owned(async move {
                    if let Err(error) = views.follow(&view, arrival, &followed).await {
                        tracing::warn!("{error}");
                    }
                    tokio::time::sleep((REST_FACTOR * arrival.elapsed()).min(LONGEST_REST)).await;
                    followed.lock().busy.remove(&view.id);
                }));
            }
        }
    }

    async fn follow(
        self: &Arc<Self>,
        view: &Arc<MaterializedView>,
        arrival: Instant,
        followed: &Mutex<Followed>,
    ) -> Result<()> {
        if !self.is_due(view, arrival, followed).await? {
            return Ok(());
        }
        // The views that it reads go first, so that it does not combine one's old rows with another's new ones.
        for input in view.inputs(&self.storage.metadata().snapshot())? {
            if is_followed(&input) && self.is_due(&input, arrival, followed).await? {
                self.start_refresh(&input.name, RefreshRequest::scheduled()).await?;
            }
        }
        self.start_refresh(&view.name, RefreshRequest::scheduled()).await.map(drop)
    }

    /// Commits that come while a run is under way, or waits to be retried, are all taken by one later run.
    async fn is_due(&self, view: &Arc<MaterializedView>, arrival: Instant, followed: &Mutex<Followed>) -> Result<bool> {
        let snapshot = self.storage.metadata().snapshot();
        let runs = view.runs(&snapshot)?;
        if runs.last().is_some_and(|run| !run.is_finished() || run.may_be_retried) {
            return Ok(false);
        }
        if view.rollup.is_some() && self.lane(view.id).turn.try_lock().is_err() {
            return Ok(false);
        }
        let check = async {
            let resolved = self.resolve(snapshot, view.query.tables()?, arrival, Some(Duration::ZERO)).await?;
            // Replacing a logical view changes the rows with no commit to any table.
            let definition = self.definition(view, &resolved)?;
            if let Some(past) = view.deferred_past.as_ref().filter(|_| runs.is_empty())
                && definition.input_digest(&resolved).await?.starts_with(past)
            {
                return Ok(false);
            }
            let inputs = (definition.versions(&resolved).await?, definition.meaning);
            if followed.lock().handled.get(&view.id) == Some(&inputs) {
                return Ok(false);
            }
            let job = Job::new(view, &resolved, &definition, &RefreshRequest::changed()).await?;
            if !job.is_current() && !self.is_marked_complete(&job).await? {
                return Ok(false);
            }
            followed.lock().handled.insert(view.id, inputs);
            Result::<_>::Ok(!job.is_current())
        };
        // The run then fails too, which records the error and retries with backoff.
        Ok(check.await.unwrap_or(true))
    }

    async fn is_marked_complete(&self, job: &Job<'_>) -> Result<bool> {
        let Some(marker) = ViewOptions::new(&job.view.properties)?.refresh_marker else { return Ok(true) };
        let basis = Basis::load(self.storage.metadata(), job).await;
        for (name, version) in
            job.resolved.pins.iter().filter(|(_, version)| version.info().format == TableFormat::Hive)
        {
            let earlier = basis.as_ref().and_then(|basis| basis.table(name, version.info())?.splits());
            let added =
                Changes::between(&earlier.unwrap_or_default(), &version.splits(&Predicate::Always).await?).added;
            let mut folders = BTreeSet::new();
            let one_in_each: Vec<FileKey> = (added.iter().map(|split| &split.file))
                .filter(|file| folders.insert((&file.store, parent(&file.path))))
                .cloned()
                .collect();
            let checks = stream::iter(one_in_each).map(|file| has_marker(&**version, file, &marker));
            if !checks.buffer_unordered(CONCURRENT_MARKER_CHECKS).all(std::future::ready).await {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Definition {
    /// Of the pinned versions, and then of what each name stands for. Some views store only the first half.
    pub(crate) async fn input_digest(&self, resolved: &Resolved) -> Result<String> {
        let (mut versions, mut names) = (0u128, self.meaning);
        for (name, version) in &resolved.pins {
            let id = version.id().await?.0;
            versions = versions.wrapping_add(xxh3_128(&id.to_be_bytes()));
            names = names.wrapping_add(xxh3_128(format!("{name}\0{id}").as_bytes()));
        }
        Ok(format!("{versions:032x}{names:032x}"))
    }
}

fn is_followed(view: &MaterializedView) -> bool {
    view.schedule == Schedule::OnChange && view.inactive_reason.is_none()
}

/// Beside the file, or beside one of the partition folders that it is in.
async fn has_marker(version: &dyn TableVersion, file: FileKey, marker: &str) -> bool {
    let mut folder = parent(&file.path);
    loop {
        let marker = FileKey { path: format!("{folder}/{marker}").trim_start_matches('/').into(), ..file.clone() };
        if version.files().size(&marker).await.is_ok() {
            return true;
        }
        if !folder[parent(folder).len()..].contains('=') {
            return false;
        }
        folder = parent(folder);
    }
}

fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}
