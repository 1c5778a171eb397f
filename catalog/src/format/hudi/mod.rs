//! Apache Hudi. A version is a set of completed instants, and its files are found by listing the table's folder.

mod changes;
mod config;
mod file_group;
mod history;
mod log;
mod partition;
mod past;
mod plan;
mod schema;
#[cfg(test)]
mod tests;
mod timeline;

use std::sync::Arc;

use hydrofoil_cache::FileKey;
use hydrofoil_conf::Result;

use self::config::Config;
pub use self::plan::HudiVersion;
use self::timeline::{Timeline, is_instant_file};
use super::Context;
use crate::store::{Location, Survey};

/// A writer that changes the properties keeps the old ones under the second name meanwhile.
const PROPERTIES: [&str; 2] = ["hoodie.properties", "hoodie.properties.backup"];

#[derive(Clone)]
pub struct HudiSource {
    pub root: Location,
    /// Whether logs are left out.
    is_read_optimized: bool,
    properties: FileKey,
    config: Arc<Config>,
    timeline: Timeline,
}

impl HudiSource {
    /// Lists the active timeline. `None` if `root` is not a Hudi table.
    pub async fn find(
        context: &Context,
        root: &Location,
        is_read_optimized: bool,
        last: Option<&Self>,
        survey: &mut Survey,
    ) -> Result<Option<Self>> {
        let folder = root.join(".hoodie");
        let mut files = survey.files(&folder, "", |name| PROPERTIES.contains(&name) || is_instant_file(name)).await?;
        let named = |name: &&str| files.iter().find(|file| file.name == *name && file.key.size > 0);
        let Some(file) = PROPERTIES.iter().find_map(named) else { return Ok(None) };
        survey.watch(file);
        let properties = file.key.clone();
        let config = match last.filter(|last| last.properties == properties) {
            Some(last) => last.config.clone(),
            None => {
                let bytes = context.lake.stores.read_whole(&Location::of(&properties)).await?;
                Arc::new(Config::parse(&String::from_utf8_lossy(&bytes)).map_err(|error| error.context(&properties))?)
            }
        };
        if config.has_completion_times() {
            files = survey.files(&folder.join("timeline"), "", is_instant_file).await?;
        }
        let timeline = Timeline::new(&files);
        // Only the newest can still be half written.
        let completed = files.iter().filter(|file| file.name.ends_with("commit"));
        completed.max_by_key(|file| file.modified).inspect(|newest| survey.watch(newest));
        Ok(Some(Self { root: root.clone(), is_read_optimized, properties, config, timeline }))
    }

    fn is_merged(&self) -> bool {
        self.config.is_merge_on_read && !self.is_read_optimized
    }

    /// Gives a directory the names that Hudi registers in a metastore: `TABLE_ro` and `TABLE_rt` are views of `TABLE`.
    pub async fn find_view(
        context: &Context,
        absent_folder: &Location,
        last: Option<&Self>,
        survey: &mut Survey,
    ) -> Result<Option<Self>> {
        let folder = absent_folder.to_string();
        let Some((root, view @ ("ro" | "rt"))) = folder.rsplit_once('_') else { return Ok(None) };
        if root.ends_with('/') {
            return Ok(None);
        }
        Self::find(context, &Location::parse(root)?, view == "ro", last, survey).await
    }
}

/// The whole set is compared, since a write that began earlier can complete later.
impl PartialEq for HudiSource {
    fn eq(&self, other: &Self) -> bool {
        self.properties == other.properties
            && self.is_read_optimized == other.is_read_optimized
            && self.timeline == other.timeline
    }
}
