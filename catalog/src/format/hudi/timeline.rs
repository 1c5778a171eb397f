//! The timeline: which writes have completed, and what each of them wrote.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use hydrofoil_cache::FileKey;
use hydrofoil_conf::{Error, Result};
use serde::Deserialize;

use crate::avro_limits::AvroFile;
use crate::blocking;
use crate::format::damaged;
use crate::store::{ListedFile, Location, Stores};

/// The active timeline. Instants are digits, and are ordered as text.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Timeline {
    /// The writes, by the instant at which they began.
    pub completed: BTreeMap<String, Completed>,
    /// Those that began before `start` and have not completed.
    pending: BTreeSet<String>,
    /// Writes before this are archived, and a failed write is never archived.
    start: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Completed {
    /// Where the timeline does not record it, the instant at which the write began.
    pub completion: String,
    pub file: FileKey,
}

/// What is kept of a completed write's metadata.
#[derive(Debug, Default)]
pub struct Commit {
    /// Paths below the table's folder, with the bytes added to each. `None` if the metadata is empty.
    pub written: Option<HashMap<String, u64>>,
    /// The paths among those that began a file group.
    pub created: HashSet<String>,
    /// Partitions and file ids.
    pub replaced: Vec<(String, String)>,
    pub schema: Option<String>,
    /// It only rearranged rows, under a schema that may have been out of date when it completed.
    pub is_upkeep: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    partition_to_write_stats: Option<HashMap<String, Vec<WriteStat>>>,
    partition_to_replace_file_ids: Option<HashMap<String, Vec<String>>>,
    extra_metadata: Option<HashMap<String, Option<String>>>,
    operation_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WriteStat {
    path: Option<String>,
    total_write_bytes: Option<i64>,
    prev_commit: Option<String>,
}

impl Timeline {
    /// Names are `INSTANT[_COMPLETION].ACTION[.requested|.inflight]`.
    pub fn new(files: &[ListedFile]) -> Self {
        let (mut timeline, mut savepoints) = (Self::default(), HashSet::new());
        for file in files {
            let Some((instant, completion, action)) = parse_name(&file.name) else { continue };
            match action {
                "commit" | "deltacommit" | "replacecommit" => {
                    let completed = Completed { completion: completion.to_owned(), file: file.key.clone() };
                    timeline.completed.insert(instant.to_owned(), completed);
                }
                "savepoint" => drop(savepoints.insert(instant)),
                _ if action.starts_with("savepoint") => {}
                _ if action.ends_with("inflight") || action.ends_with("requested") => {
                    timeline.pending.insert(instant.to_owned());
                }
                _ => {}
            }
        }
        // Archiving can go on past a write that a savepoint holds in the timeline.
        let mut instants = timeline.completed.keys();
        let last = instants.clone().next_back();
        timeline.start = instants.find(|instant| !savepoints.contains(instant.as_str())).or(last).cloned();
        let Self { completed, pending, start } = &mut timeline;
        pending.retain(|instant| Some(instant) < start.as_ref() && !completed.contains_key(instant));
        timeline
    }

    pub fn is_committed(&self, instant: &str) -> bool {
        self.completed.contains_key(instant)
            || (self.start.as_deref().is_some_and(|start| instant < start) && !self.pending.contains(instant))
    }

    /// When a write completed, as far as this timeline or `archived` says.
    pub fn completion<'a>(&'a self, instant: &'a str, archived: &'a HashMap<String, String>) -> &'a str {
        let active = self.completed.get(instant).map(|completed| &completed.completion);
        active.or(archived.get(instant)).map_or(instant, String::as_str)
    }

    /// Whether this write has completed, and neither it nor a later one is archived.
    pub fn is_whole_from(&self, instant: &str) -> bool {
        self.completed.contains_key(instant) && self.start.as_deref().is_some_and(|start| start <= instant)
    }

    pub fn has_gaps(&self) -> bool {
        self.completed.keys().next() != self.start.as_ref()
    }

    /// Without the writes that began after `instant`.
    pub fn until(&self, instant: &str) -> Self {
        let mut timeline = self.clone();
        timeline.completed.retain(|began, _| began.as_str() <= instant);
        timeline
    }
}

pub fn is_instant(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

pub fn is_instant_file(name: &str) -> bool {
    parse_name(name).is_some()
}

fn parse_name(name: &str) -> Option<(&str, &str, &str)> {
    let (times, action) = name.split_once('.')?;
    let (instant, completion) = times.split_once('_').unwrap_or((times, times));
    (is_instant(instant) && is_instant(completion)).then_some((instant, completion, action))
}

impl Commit {
    pub async fn read(stores: &Stores, file: &FileKey) -> Result<Arc<Self>> {
        let (bytes, file) = (stores.read_whole(&Location::of(file)).await?, file.clone());
        blocking(move || {
            // Hudi takes an empty commit to have completed, but without its list no replaced file could be left out.
            if bytes.is_empty() && !file.path.ends_with(".replacecommit") {
                return Ok(Arc::default());
            }
            let metadata = decode(&bytes).map_err(|cause| damaged(&file, "a Hudi commit", cause.message))?;
            Ok(Arc::new(Self::new(metadata)))
        })
        .await
    }

    fn new(metadata: Metadata) -> Self {
        let (mut written, mut created) = (HashMap::new(), HashSet::new());
        // A group that had only logs has no earlier file either.
        let can_create = metadata.operation_type.as_deref() != Some("COMPACT");
        for stat in metadata.partition_to_write_stats.into_iter().flat_map(HashMap::into_values).flatten() {
            if let Some(path) = stat.path.as_deref().map(|path| path.trim_matches('/')).filter(|path| !path.is_empty())
            {
                let bytes: &mut u64 = written.entry(path.to_owned()).or_default();
                *bytes = (*bytes).max(stat.total_write_bytes.unwrap_or(0).max(0) as u64);
                if can_create && stat.prev_commit.as_deref() == Some("null") {
                    created.insert(path.to_owned());
                }
            }
        }
        let mut replaced = Vec::new();
        for (partition, ids) in metadata.partition_to_replace_file_ids.into_iter().flatten() {
            replaced.extend(ids.into_iter().map(|id| (partition.trim_matches('/').to_owned(), id)));
        }
        let schema = metadata.extra_metadata.and_then(|mut extra| extra.remove("schema")).flatten();
        Self {
            written: Some(written),
            created,
            replaced,
            // A delete may record no schema, or Avro's `null`.
            schema: schema.filter(|schema| schema.contains("\"fields\"")),
            is_upkeep: matches!(metadata.operation_type.as_deref(), Some("COMPACT" | "CLUSTER" | "LOG_COMPACT")),
        }
    }
}

/// JSON, or from table version 8 an Avro file of one record.
fn decode(bytes: &[u8]) -> Result<Metadata> {
    fn failed(cause: impl std::fmt::Display) -> Error {
        Error::external(cause.to_string())
    }
    if !bytes.starts_with(b"Obj\x01") {
        return serde_json::from_slice(bytes).map_err(failed);
    }
    AvroFile::check(bytes).map_err(failed)?;
    let record = apache_avro::Reader::new(bytes).map_err(failed)?.next().ok_or_else(|| failed("it has no record"))?;
    serde_json::from_value(record.and_then(TryInto::try_into).map_err(failed)?).map_err(failed)
}
