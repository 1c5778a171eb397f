//! From a listing and the timeline to the files of each file group.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use hydrofoil_cache::FileKey;
use hydrofoil_conf::{Error, Result};

use super::timeline::{Commit, Timeline, is_instant};
use crate::store::{ListedFile, Location};
use crate::{Split, unreadable};

const PARTITION_MARKER: &str = ".hoodie_partition_metadata";

/// A partition's folder and a file id.
pub type GroupId<'a> = (&'a str, &'a str);

#[derive(Default)]
pub struct FileGroup<'a> {
    /// Those that are committed, oldest first.
    pub bases: Vec<DataFile<'a>>,
    /// Of any slice, committed or not, oldest first.
    pub logs: Vec<DataFile<'a>>,
    pub is_replaced: bool,
}

#[derive(Clone)]
pub struct DataFile<'a> {
    pub path: &'a str,
    /// The commit that wrote it, except that before table version 8 a log has the instant of its slice.
    pub instant: &'a str,
    /// `None` if a commit names the file and the listing lacks it.
    listed: Option<&'a ListedFile>,
    /// The bytes that each active commit says it wrote here.
    pub writes: Vec<(&'a str, u64)>,
    role: Role<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role<'a> {
    Base { extension: &'a str },
    Log { version: u64, token: &'a str },
}

pub fn file_groups<'a>(
    timeline: &Timeline,
    commits: &'a BTreeMap<&'a str, Arc<Commit>>,
    listing: &'a [ListedFile],
) -> Result<BTreeMap<GroupId<'a>, FileGroup<'a>>> {
    let mut writes: HashMap<&str, Vec<(&str, u64)>> = HashMap::new();
    for (instant, commit) in commits {
        for (path, bytes) in commit.written.iter().flatten() {
            if parse_name(folder_and_name(path).1).is_none() && !is_change_feed(path) {
                return Err(unreadable(format_args!("Hudi tables with files that Hudi did not name ({path})")));
            }
            writes.entry(path).or_default().push((instant, *bytes));
        }
    }
    let markers = listing.iter().filter(|file| folder_and_name(&file.name).1.starts_with(PARTITION_MARKER));
    let partitions = markers.map(|file| file.name.as_str()).chain(writes.keys().copied());
    let partitions: HashSet<&str> = partitions.map(|path| folder_and_name(path).0).collect();
    let replaced = commits.values().flat_map(|commit| &commit.replaced);
    let replaced: HashSet<(&str, &str)> = replaced.map(|(partition, id)| (partition.as_str(), id.as_str())).collect();

    let mut files: Vec<_> =
        listing.iter().map(|file| (file.name.as_str(), Some(file), writes.remove(file.name.as_str()))).collect();
    let missing = writes.into_iter().filter(|(_, writes)| writes.iter().any(|(_, bytes)| *bytes > 0));
    files.extend(missing.map(|(path, writes)| (path, None, Some(writes))));

    let mut groups: BTreeMap<_, FileGroup> = BTreeMap::new();
    for (path, listed, writes) in files {
        let (partition, name) = folder_and_name(path);
        let Some((id, instant, role)) = parse_name(name) else { continue };
        if !partitions.contains(partition) {
            continue;
        }
        let file = DataFile { path, instant, listed, writes: writes.unwrap_or_default(), role };
        let group = groups.entry((partition, id)).or_default();
        group.is_replaced = replaced.contains(&(partition, id));
        if matches!(role, Role::Log { .. }) {
            group.logs.push(file);
            continue;
        }
        // A task that ran twice can leave a file that its commit does not name.
        let is_stray = file.writes.is_empty() && commits.get(instant).is_some_and(|commit| commit.written.is_some());
        if timeline.is_committed(instant) && !is_stray {
            group.bases.push(file);
        }
    }
    for group in groups.values_mut() {
        group.bases.sort_by_key(|base| (base.instant, base.listed.map(|listed| listed.modified), Reverse(base.path)));
        group.logs.sort_by_key(|log| (log.instant, log.role));
    }
    Ok(groups)
}

pub fn group_of(split: &Split) -> Option<GroupId<'_>> {
    Some((&split.partition, parse_name(folder_and_name(&split.file.path).1)?.0))
}

impl<'a> FileGroup<'a> {
    pub fn base(&self) -> Option<&DataFile<'a>> {
        self.bases.last()
    }
}

impl DataFile<'_> {
    /// For a file that the version needs.
    pub fn key(&self, root: &Location) -> Result<&FileKey> {
        if let Role::Base { extension } = self.role
            && extension != "parquet"
        {
            return Err(unreadable(format_args!("Hudi base files of the format {}", extension.to_uppercase())));
        }
        self.listed.map(|listed| &listed.key).ok_or_else(|| {
            Error::external(format!(
                "{} was committed but is missing or empty; run the statement again, and restore the file if it still is",
                root.join(self.path)
            ))
        })
    }
}

fn folder_and_name(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

fn is_change_feed(name: &str) -> bool {
    name.ends_with(".cdc") || name.ends_with("-cdc")
}

/// The file id and instant in `ID_TOKEN_INSTANT.EXTENSION` or `.ID_INSTANT.log.VERSION[_TOKEN]`.
fn parse_name(name: &str) -> Option<(&str, &str, Role<'_>)> {
    let (id, instant, role) = if let Some(name) = name.strip_prefix('.') {
        let (slice, rest) = name.split_once(".log.")?;
        let (id, instant) = slice.rsplit_once('_')?;
        let (version, token) = rest.split_once('_').unwrap_or((rest, ""));
        if !token.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') {
            return None;
        }
        (id, instant, Role::Log { version: version.parse().ok()?, token })
    } else {
        let (stem, extension) = name.rsplit_once('.')?;
        let (rest, instant) = stem.rsplit_once('_')?;
        (rest.rsplit_once('_')?.0, instant, Role::Base { extension })
    };
    is_instant(instant).then_some((id, instant, role))
}
