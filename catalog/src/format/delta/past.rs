//! Time travel: the log, replayed up to an earlier commit.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use delta_kernel::history_manager::{HistoryCommitType, latest_version_as_of};
use delta_kernel::{KernelError, Snapshot};
use hydrofoil_conf::{AsOf, Error, Result};

use super::{DeltaVersion, Replay};
use crate::{Changes, FileAccess, HistoryMark, Predicate, Split, TableInfo, TableVersion, VersionId};

impl DeltaVersion {
    async fn load_past(&self, as_of: &AsOf) -> Result<Arc<dyn TableVersion>> {
        let (as_of, current) = (as_of.clone(), self.snapshot.clone());
        let load = move |replay: Replay| replay.load(replay.version_at(&as_of, &current)?, None);
        Ok(Arc::new(Replay::run(&self.context, &self.log, load).await?))
    }
}

impl Replay<'_> {
    fn version_at(&self, as_of: &AsOf, current: &Snapshot) -> Result<u64> {
        let newest = current.version();
        match as_of {
            AsOf::Version(text) => text.parse().ok().filter(|version| *version <= newest).ok_or_else(|| {
                Error::invalid(format!("it has no such version; give a number that is at most {newest}"))
            }),
            AsOf::Time(time) => {
                match latest_version_as_of(
                    current,
                    self.engine,
                    time.timestamp_millis(),
                    HistoryCommitType::Recreatable,
                ) {
                    Ok(commit) => Ok(commit.version),
                    Err(KernelError::LogHistory(cause)) => {
                        Err(Error::invalid(format!("its log has no version for that time ({cause}); give a later one")))
                    }
                    Err(error) => Err(self.failure(error)),
                }
            }
        }
    }
}

/// Its listed splits, and the way back to earlier ones.
#[async_trait]
impl TableVersion for DeltaVersion {
    fn info(&self) -> &Arc<TableInfo> {
        self.listed.info()
    }

    async fn id(&self) -> Result<VersionId> {
        self.listed.id().await
    }

    async fn splits(&self, predicate: &Predicate) -> Result<Vec<Arc<Split>>> {
        self.listed.splits(predicate).await
    }

    fn split_count(&self) -> Option<usize> {
        self.listed.split_count()
    }

    fn files(&self) -> Arc<dyn FileAccess> {
        self.listed.files()
    }

    async fn past(&self, as_of: &AsOf) -> Result<Arc<dyn TableVersion>> {
        self.past.get(as_of, self.load_past(as_of)).await
    }

    fn history_mark(&self) -> Option<HistoryMark> {
        Some(self.mark())
    }

    async fn changes_since(&self, earlier: &[Arc<Split>], mark: Option<&HistoryMark>) -> Result<Changes> {
        let plain = Changes::between(earlier, &self.listed.splits);
        let Some(mark) = plain.worth_explaining(mark) else { return Ok(plain) };
        Ok(plain.without(self.compactions_since(earlier, mark).await))
    }
}

impl fmt::Debug for DeltaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.listed.fmt(f)
    }
}
