//! Time travel, as in Hudi: the completed writes that began no later than an instant.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use hydrofoil_conf::{AsOf, Error, Result};

use super::file_group::{FileGroup, GroupId, file_groups};
use super::plan::by_instant;
use super::{HudiSource, HudiVersion};
use crate::{Changes, FileAccess, HistoryMark, Predicate, Split, TableInfo, TableVersion, VersionId};

impl HudiVersion {
    async fn load_past(&self, as_of: &AsOf) -> Result<Arc<dyn TableVersion>> {
        let instant = self.instant(as_of)?;
        self.require_uncleaned(instant)?;
        let source = HudiSource { timeline: self.source.timeline.until(instant), ..self.source.clone() };
        Ok(Arc::new(Self::of(&self.context, source, self.listing.clone(), Some(self)).await?))
    }

    fn instant(&self, as_of: &AsOf) -> Result<&str> {
        let HudiSource { timeline, config, .. } = &self.source;
        let found = match as_of {
            AsOf::Version(instant) => timeline.completed.get_key_value(instant),
            AsOf::Time(time) if config.get("hoodie.table.timeline.timezone") == Some("UTC") => {
                timeline.completed.range(..=time.format("%Y%m%d%H%M%S%3f").to_string()).next_back()
            }
            AsOf::Time(_) => {
                return Err(Error::unsupported(
                    "its instants are in its writer's time zone, which Hudi does not record; \
                     use VERSION AS OF with a commit's instant",
                ));
            }
        };
        found.map(|(instant, _)| instant.as_str()).filter(|instant| timeline.is_whole_from(instant)).ok_or_else(|| {
            Error::invalid("its active timeline has no such commit; give one that has completed and is not archived")
        })
    }

    /// A cleaned file is missed only if an active commit names it. An archived commit's would be left out unnoticed.
    fn require_uncleaned(&self, instant: &str) -> Result<()> {
        let timeline = &self.source.timeline;
        let commits = by_instant(timeline, &self.commits);
        let groups = file_groups(timeline, &commits, &self.listing)?;
        let later = commits.iter().filter(|(began, _)| **began > instant).flat_map(|(_, commit)| &commit.replaced);
        let mut superseded: HashSet<GroupId> = later.map(|(folder, id)| (&**folder, &**id)).collect();
        let rewritten = groups.iter().filter(|(_, group)| group.base().is_some_and(|base| base.instant > instant));
        superseded.extend(rewritten.map(|(id, _)| *id));

        let is_known = |group: &FileGroup| match group.bases.iter().rfind(|base| base.instant <= instant) {
            // A savepoint can keep a file that is older than one that was cleaned.
            Some(base) => !timeline.has_gaps() || timeline.is_whole_from(base.instant),
            None => {
                let creator = group.bases.first().and_then(|base| Some((base.path, commits.get(base.instant)?)));
                group.logs.iter().any(|log| log.instant <= instant && timeline.is_committed(log.instant))
                    || creator.is_some_and(|(path, commit)| commit.created.contains(path))
            }
        };
        match superseded.iter().filter(|id| !groups.get(id).is_some_and(is_known)).min() {
            Some((_, id)) => Err(Error::invalid(format!(
                "the files that file group {id} had then may have been cleaned; read a later version"
            ))),
            None => Ok(()),
        }
    }
}

/// Its listed splits, and the way back to earlier ones.
#[async_trait]
impl TableVersion for HudiVersion {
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
        let compactions = self.compactions_since(&plain.removed, mark).await;
        Ok(plain.without(compactions))
    }
}

impl fmt::Debug for HudiVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.listed.fmt(f)
    }
}
