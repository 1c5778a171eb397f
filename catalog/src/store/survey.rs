//! Listings that leave evidence: on local disk, a few `stat` calls can later prove that they would come out the same.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_conf::{Error, Result};

use super::local::{self, Stamp};
use super::{Location, Stores, is_hidden};
use crate::blocking;

/// Also ends a loop of symbolic links.
const DEEPEST_FOLDER: usize = 32;
/// Up to here, the `stat` calls are too brief to be worth a thread of their own.
const MOST_INLINE_STAMPS: usize = 256;

/// The listings of one probe.
pub struct Survey {
    stores: Arc<Stores>,
    started: SystemTime,
    stamps: Vec<(PathBuf, Option<Stamp>)>,
    is_complete: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ListedFile {
    /// The path below the listed folder.
    pub name: String,
    pub key: FileKey,
    pub modified: SystemTime,
    pub(super) stamp: Option<Stamp>,
}

#[derive(Debug, Default)]
pub struct Tree {
    pub exists: bool,
    /// Sorted, without the empty and the hidden ones.
    pub files: Vec<ListedFile>,
    /// The paths of hidden files and folders, below the listed folder.
    pub hidden: Vec<String>,
}

/// While these hold, every listing of the survey that took them would come out the same.
#[derive(Debug, Clone)]
pub struct Stamps(Arc<[(PathBuf, Option<Stamp>)]>);

impl Survey {
    pub fn new(stores: Arc<Stores>) -> Self {
        Self { stores, started: SystemTime::now(), stamps: Vec::new(), is_complete: true }
    }

    /// The files directly in `folder` whose names sort after `after` and pass `keep`.
    /// The stamps cover the names only; [`watch`](Self::watch) adds a file's content.
    pub async fn files(&mut self, folder: &Location, after: &str, keep: fn(&str) -> bool) -> Result<Vec<ListedFile>> {
        if !folder.is_local() {
            self.give_up_stamps();
            let mut files = match after {
                _ if folder.is_hdfs() => self.stores.hdfs.files(folder, after).await?,
                "" => self.stores.remote(&folder.store).list_shallow(folder).await?,
                _ => self.stores.remote(&folder.store).list(folder, after).await?,
            };
            files.retain(|file| !file.name.contains('/') && keep(&file.name));
            return Ok(files);
        }
        let (folder, after) = (folder.clone(), after.to_owned());
        self.on_disk(move |survey| {
            let mut files = Vec::new();
            for name in survey.names(&folder)?.into_iter().flatten().filter(|name| *name > after && keep(name)) {
                if let Some(stamp) = Stamp::read(&folder.join(&name).local_path())? {
                    files.push(survey.listed(&folder, name, stamp));
                }
            }
            Ok(files)
        })
        .await
    }

    pub fn watch(&mut self, file: &ListedFile) {
        self.stamps.extend(file.stamp.map(|stamp| (Location::of(&file.key).local_path(), Some(stamp))));
    }

    /// Everything below `folder`.
    pub async fn tree(&mut self, folder: &Location) -> Result<Tree> {
        self.tree_without(folder, is_hidden).await
    }

    /// For a format with its own idea of which names are hidden.
    pub async fn tree_without(&mut self, folder: &Location, is_hidden: fn(&str) -> bool) -> Result<Tree> {
        let mut tree = Tree::default();
        if folder.is_local() {
            let folder = folder.clone();
            tree = self.on_disk(move |survey| survey.descend(&folder, "", is_hidden, &mut tree).map(|()| tree)).await?;
        } else if folder.is_hdfs() {
            self.give_up_stamps();
            tree = self.stores.hdfs.tree(folder, is_hidden).await?;
        } else {
            self.give_up_stamps();
            for file in self.stores.remote(&folder.store).list(folder, "").await? {
                tree.exists = true;
                let segments: Vec<&str> = file.name.split('/').collect();
                match segments.iter().position(|segment| is_hidden(segment)) {
                    Some(depth) => tree.hidden.push(segments[..=depth].join("/")),
                    None => tree.files.push(file),
                }
            }
            tree.hidden.dedup();
        }
        tree.files.retain(|file| file.key.size > 0);
        tree.files.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(tree)
    }

    /// Notes that the answer depends on something that no stamp covers.
    pub fn give_up_stamps(&mut self) {
        self.is_complete = false;
    }

    /// Whether something local changed so recently that its writer may still be at work.
    pub fn saw_recent_change(&self) -> bool {
        self.stamps.iter().filter_map(|(_, stamp)| *stamp).any(|stamp| !stamp.is_settled_at(self.started))
    }

    pub fn into_stamps(self) -> Option<Stamps> {
        (self.is_complete && !self.saw_recent_change()).then(|| Stamps(self.stamps.into()))
    }

    async fn on_disk<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut part = Self::new(self.stores.clone());
        let (result, part) = blocking(move || Ok((work(&mut part), part))).await?;
        self.stamps.extend(part.stamps);
        result
    }

    fn descend(&mut self, root: &Location, prefix: &str, is_hidden: fn(&str) -> bool, tree: &mut Tree) -> Result<()> {
        let folder = root.join(prefix);
        if prefix.matches('/').count() > DEEPEST_FOLDER {
            return Err(Error::external(format!(
                "{folder} is more than {DEEPEST_FOLDER} folders deep; look for a loop of symbolic links"
            )));
        }
        let Some(names) = self.names(&folder)? else { return Ok(()) };
        tree.exists = true;
        for name in names {
            let relative = format!("{prefix}{name}");
            if is_hidden(&name) {
                tree.hidden.push(relative);
                continue;
            }
            let path = root.join(&relative).local_path();
            match Stamp::read(&path)? {
                Some(stamp) if stamp.is_folder => self.descend(root, &format!("{relative}/"), is_hidden, tree)?,
                stamp => {
                    self.stamps.push((path, stamp));
                    tree.files.extend(stamp.map(|stamp| self.listed(root, relative, stamp)));
                }
            }
        }
        Ok(())
    }

    /// Stamps the folder first, so that a change during the listing shows later.
    fn names(&mut self, folder: &Location) -> Result<Option<Vec<String>>> {
        let path = folder.local_path();
        self.stamps.push((path.clone(), Stamp::read(&path)?));
        local::names(&path)
    }

    fn listed(&self, folder: &Location, name: String, stamp: Stamp) -> ListedFile {
        let key = self.stores.key(&folder.join(&name), stamp.size, FileTag::ETag(stamp.etag().into()));
        ListedFile { name, key, modified: stamp.modified, stamp: Some(stamp) }
    }
}

impl ListedFile {
    /// On local disk, [`Survey::files`] lists folders too.
    pub fn is_folder(&self) -> bool {
        self.stamp.is_some_and(|stamp| stamp.is_folder)
    }
}

impl Stamps {
    pub async fn hold(&self) -> bool {
        if self.are_few() {
            return self.hold_now();
        }
        let stamps = self.clone();
        blocking(move || Ok(stamps.hold_now())).await.unwrap_or(false)
    }

    pub fn are_few(&self) -> bool {
        self.0.len() <= MOST_INLINE_STAMPS
    }

    /// Blocks for one `stat` call for each stamp.
    pub fn hold_now(&self) -> bool {
        self.0.iter().all(|(path, stamp)| Stamp::read(path).is_ok_and(|current| current == *stamp))
    }
}
