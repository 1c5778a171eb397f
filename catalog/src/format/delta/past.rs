//! Time travel: the log, replayed up to an earlier commit.

use std::sync::Arc;

use delta_kernel::history_manager::{HistoryCommitType, latest_version_as_of};
use delta_kernel::{KernelError, Snapshot};
use hydrofoil_conf::{AsOf, Error, Result};

use super::{DeltaVersion, Replay};
use crate::TableVersion;

impl DeltaVersion {
    pub(super) async fn load_past(&self, as_of: &AsOf) -> Result<Arc<dyn TableVersion>> {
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
