//! A partitioned table in a metastore. Each partition is pinned when a statement first needs it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_conf::{Error, Result};
use parking_lot::{Mutex, RwLock};
use tokio::sync::OnceCell;

use super::name_pattern::{self, Covered, Pattern};
use super::{partition_pairs, registered_files, registered_info, serde, spelling, unless_null};
use crate::format::version::{parquet_split, version_id};
use crate::format::{CONCURRENT_REQUESTS, Context, types};
use crate::metastore::{HiveColumn, HivePartition, HiveTable};
use crate::store::Survey;
use crate::{ColumnBounds, Datum, FileAccess, FileFormat, Predicate, Split, TableInfo, TableVersion, VersionId};

/// Beyond this many, one call for all names is cheaper.
const MOST_PREFETCHING_CALLS: usize = 16;

pub struct PartitionedVersion {
    context: Context,
    table: Arc<HiveTable>,
    info: Arc<TableInfo>,
    /// Shared by the partitions that are stored as the table is.
    format: FileFormat,
    known: RwLock<Known>,
    id: OnceCell<VersionId>,
    /// Statements that share this version also share its listings.
    listing_turn: tokio::sync::Mutex<()>,
    /// Successive versions share it.
    wanted: Arc<Mutex<Wanted>>,
}

#[derive(Default)]
struct Known {
    by_name: BTreeMap<Arc<str>, Arc<Partition>>,
    covered: Covered,
}

/// What statements have asked for.
#[derive(Clone, Default)]
struct Wanted {
    patterns: HashSet<Pattern>,
    names: HashSet<Arc<str>>,
}

struct Partition {
    name: Arc<str>,
    values: Vec<String>,
    constants: Vec<(usize, Datum)>,
    splits: OnceLock<Vec<Arc<Split>>>,
}

impl PartitionedVersion {
    pub fn new(context: &Context, table: &Arc<HiveTable>, last: Option<&Self>) -> Result<Self> {
        let (info, format, wanted) = match last {
            Some(last) if last.table == *table => (last.info.clone(), last.format.clone(), last.wanted.clone()),
            _ => (registered_info(context, table)?, serde::file_format(table, None)?, Arc::default()),
        };
        Ok(Self {
            context: context.clone(),
            table: table.clone(),
            info,
            format,
            known: RwLock::default(),
            id: OnceCell::new(),
            listing_turn: tokio::sync::Mutex::default(),
            wanted,
        })
    }

    /// A partition that fails is left to the statements that need it, which get the error.
    pub async fn prefetch(&self) {
        let Wanted { patterns, names } = self.wanted.lock().clone();
        let is_needed = |partition: &Partition| names.contains(&partition.name) || patterns.contains(&partition.values);
        if self.select(patterns.iter().cloned().collect(), is_needed).await.is_err() {
            *self.wanted.lock() = Wanted::default();
        }
    }

    /// Every partition that `is_needed` must match one of `patterns`.
    async fn select(&self, patterns: Vec<Pattern>, is_needed: impl Fn(&Partition) -> bool) -> Result<Vec<Arc<Split>>> {
        let blame = |error| self.context.blame(error);
        if !patterns.iter().all(|pattern| self.known.read().covered.includes(pattern)) {
            Box::pin(self.discover(patterns)).await.map_err(blame)?;
        }
        let needed: Vec<_> = self.known.read().by_name.values().filter(|found| is_needed(found)).cloned().collect();
        if needed.iter().any(|partition| partition.splits.get().is_none()) {
            self.pin_partitions(&needed).await.map_err(blame)?;
        }
        Ok(needed.iter().filter_map(|partition| partition.splits.get()).flatten().cloned().collect())
    }

    async fn discover(&self, mut patterns: Vec<Pattern>) -> Result<()> {
        let _turn = self.listing_turn.lock().await;
        patterns.retain(|pattern| !self.known.read().covered.includes(pattern));
        let found = try_join_all(patterns.iter().map(|pattern| self.partitions_matching(pattern))).await?;
        let (mut known, mut wanted) = (self.known.write(), self.wanted.lock());
        for (pattern, partitions) in patterns.into_iter().zip(found) {
            for partition in partitions {
                // One that an earlier request should have found is newer than this version.
                if !known.covered.includes(&partition.values) {
                    known.by_name.insert(partition.name.clone(), Arc::new(partition));
                }
            }
            known.covered.add(pattern.clone());
            wanted.patterns.insert(pattern);
        }
        let names = wanted.patterns.iter().filter(|pattern| name_pattern::is_name(pattern)).count();
        if wanted.patterns.len() - names + names / name_pattern::MOST_NAMES > MOST_PREFETCHING_CALLS {
            wanted.patterns = [name_pattern::everything(&self.table.partition_columns)].into();
        }
        Ok(())
    }

    async fn partitions_matching(&self, pattern: &Pattern) -> Result<Vec<Partition>> {
        let Context { name, lake } = &self.context;
        let names = match name_pattern::only_name(pattern, &self.table.partition_columns) {
            Some(name) => vec![name],
            None if pattern.iter().all(String::is_empty) => {
                lake.metastore.partition_names(&name.database, &name.table).await?
            }
            None => lake.metastore.partition_names_matching(&name.database, &name.table, pattern).await?,
        };
        let mut partitions = Vec::new();
        for name in names {
            let values: Vec<String> = partition_pairs(&name)?.into_iter().map(|(_, value)| value).collect();
            if values.len() != self.table.partition_columns.len() {
                return Err(inconsistent(&name));
            }
            if name_pattern::matches(pattern, &values) {
                let constants = values.iter().enumerate().map(|(key, text)| self.constant(key, text));
                let constants = constants.collect::<Result<_>>()?;
                partitions.push(Partition { name: name.into(), values, constants, splits: OnceLock::new() });
            }
        }
        Ok(partitions)
    }

    fn constant(&self, key: usize, text: &str) -> Result<(usize, Datum)> {
        let (column, HiveColumn { name, type_name }) = (self.first_key() + key, &self.table.partition_columns[key]);
        let value = types::partition_value(unless_null(text), self.info.schema.field(column))?;
        if !spelling::is_found(text, &value, type_name) {
            return Err(Error::unsupported(format!(
                "a query for its value would miss the partition {name}={text}; rename the partition without the \
                 sign, spaces or leading zeros"
            )));
        }
        Ok((column, value))
    }

    fn first_key(&self) -> usize {
        self.info.schema.fields().len() - self.table.partition_columns.len()
    }

    async fn pin_partitions(&self, needed: &[Arc<Partition>]) -> Result<()> {
        let Context { name, lake } = &self.context;
        let _turn = self.listing_turn.lock().await;
        let mut missing: HashMap<&[String], &Partition> = HashMap::new();
        for partition in needed.iter().filter(|partition| partition.splits.get().is_none()) {
            missing.insert(&partition.values, partition);
            self.wanted.lock().names.insert(partition.name.clone());
        }
        let names: Vec<&str> = missing.values().map(|partition| &*partition.name).collect();
        let mut listings = Vec::new();
        for found in lake.metastore.partitions(&name.database, &name.table, &names).await? {
            let partition =
                missing.remove(found.values.as_slice()).ok_or_else(|| inconsistent(&found.values.join("/")))?;
            listings.push(self.list(partition, found));
        }
        stream::iter(listings).buffer_unordered(CONCURRENT_REQUESTS).try_collect::<()>().await?;
        // The rest never existed, or were dropped after their names were fetched.
        for partition in missing.into_values() {
            self.wanted.lock().names.remove(&partition.name);
            partition.splits.get_or_init(Vec::new);
        }
        Ok(())
    }

    async fn list(&self, partition: &Partition, found: HivePartition) -> Result<()> {
        let table = &self.table;
        let format = if (found.serde, &found.columns, &found.serde_parameters)
            == (table.serde, &table.columns, &table.serde_parameters)
        {
            self.format.clone()
        } else {
            let format = serde::file_format(table, Some(&found));
            format.map_err(|error| error.context(format_args!("partition {}", partition.name)))?
        };
        let mut survey = Survey::new(self.context.lake.stores.clone());
        let splits = registered_files(&self.context, &found.location, &mut survey).await?.into_iter().map(|file| {
            let (partition, constants) = (partition.name.clone(), partition.constants.clone());
            Arc::new(Split { format: format.clone(), partition, constants, ..parquet_split(file.key) })
        });
        partition.splits.get_or_init(|| splits.collect());
        Ok(())
    }
}

#[async_trait]
impl TableVersion for PartitionedVersion {
    fn info(&self) -> &Arc<TableInfo> {
        &self.info
    }

    async fn id(&self) -> Result<VersionId> {
        let digest = async {
            version_id(&self.info, self.splits(&Predicate::Always).await?.iter().map(|split| split.identity()))
        };
        self.id.get_or_try_init(|| digest).await.copied()
    }

    async fn splits(&self, predicate: &Predicate) -> Result<Vec<Arc<Split>>> {
        let patterns = name_pattern::patterns(predicate, &self.table.partition_columns, self.first_key());
        self.select(patterns, |partition| {
            predicate.may_match(&|column| ColumnBounds::among_constants(&partition.constants, column))
        })
        .await
    }

    fn files(&self) -> Arc<dyn FileAccess> {
        self.context.lake.stores.clone()
    }
}

impl fmt::Debug for PartitionedVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by partition", self.info.name)
    }
}

fn inconsistent(partition: &str) -> Error {
    Error::external(format!(
        "the metastore's partition {partition} does not match the table's partition columns or its own name; \
         run the statement again, and repair the partition if this persists"
    ))
}
