//! The lake formats. Each has a cheap step that finds a table's [`Source`], and a dear one that loads it.

mod delta;
pub mod files;
mod hive;
mod hudi;
pub mod iceberg;
pub mod types;
mod version;
mod view;

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use hydrofoil_conf::{Error, Result, TableName};

pub use self::version::parquet_split;

use self::delta::{DeltaLog, DeltaVersion};
use self::hive::{InferredVersion, PartitionedVersion};
use self::hudi::{HudiSource, HudiVersion};
use self::iceberg::{IcebergSource, IcebergVersion};
use self::version::ListedVersion;
use self::view::ViewVersion;
use crate::lake_table::Lake;
use crate::metastore::{HiveTable, RegisteredView, Registration};
use crate::mysql::{MysqlTable, RemoteTable};
use crate::store::{ListedFile, Location, Survey};
use crate::{TableFormat, TableInfo, TableVersion};

/// Requests in flight for one table.
const CONCURRENT_REQUESTS: usize = 16;

/// The table that is being planned.
#[derive(Debug, Clone)]
pub struct Context {
    pub name: TableName,
    pub lake: Arc<Lake>,
}

/// What a version is loaded from.
#[derive(PartialEq)]
pub enum Source {
    Delta(DeltaLog),
    Iceberg(IcebergSource),
    Hudi(HudiSource),
    /// Hive-style files that no metastore describes.
    Inferred {
        root: Location,
        files: Vec<ListedFile>,
    },
    Unpartitioned {
        table: Arc<HiveTable>,
        files: Vec<ListedFile>,
    },
    Partitioned(Arc<HiveTable>),
    View(Arc<RegisteredView>),
    Mysql(Arc<MysqlTable>),
}

/// A version, with what its format keeps to load the next one sooner.
#[derive(Clone)]
pub enum Loaded {
    Delta(Arc<DeltaVersion>),
    Iceberg(Arc<IcebergVersion>),
    Hudi(Arc<HudiVersion>),
    Inferred(Arc<InferredVersion>),
    Unpartitioned(Arc<ListedVersion>),
    Partitioned(Arc<PartitionedVersion>),
    WithoutFiles(Arc<dyn TableVersion>),
}

impl Context {
    pub fn blame(&self, error: Error) -> Error {
        error.context(format_args!("cannot read table `{}`", self.name))
    }

    fn info(
        &self,
        format: TableFormat,
        fields: Vec<Field>,
        partitioning: Vec<String>,
        location: &str,
    ) -> Result<Arc<TableInfo>> {
        let (name, schema) = (self.name.clone(), Arc::new(Schema::new(fields)));
        types::require_distinct_names(schema.fields())?;
        Ok(Arc::new(TableInfo { name, format, schema, partitioning, location: location.to_owned() }))
    }
}

impl Source {
    /// `None` if no folder of a directory's table exists.
    pub async fn find(
        context: &Context,
        registration: &Registration,
        last: Option<&Self>,
        survey: &mut Survey,
    ) -> Result<Option<Self>> {
        let last_log = if let Some(Self::Delta(log)) = last { Some(log) } else { None };
        let last_hudi = if let Some(Self::Hudi(source)) = last { Some(source) } else { None };
        Ok(Some(match registration {
            Registration::Folders(folders) => {
                let mut folders: Vec<&Location> = folders.iter().collect();
                folders.sort_by_key(|folder| last.and_then(Self::folder) != Some(folder));
                for folder in &folders {
                    if let Some(source) = Self::recognise(context, folder, last_log, last_hudi, survey).await? {
                        return Ok(Some(source));
                    }
                }
                for folder in folders {
                    if let Some(source) = HudiSource::find_view(context, folder, last_hudi, survey).await? {
                        return Ok(Some(Self::Hudi(source)));
                    }
                }
                return Ok(None);
            }
            Registration::View(view) => Self::View(view.clone()),
            Registration::Mysql(table) => Self::Mysql(table.clone()),
            Registration::Iceberg { metadata } => Self::Iceberg(IcebergSource::Registered(metadata.clone())),
            Registration::IcebergServed(table) => Self::Iceberg(IcebergSource::Served(table.clone())),
            Registration::Delta { root } => {
                Self::Delta(DeltaLog::find(root, last_log, survey).await?.ok_or_else(|| {
                    Error::external(format!(
                        "there is no Delta commit in {root}/_delta_log; check the table's location"
                    ))
                })?)
            }
            Registration::Hudi { root, is_read_optimized } => {
                let source = HudiSource::find(context, root, *is_read_optimized, last_hudi, survey).await?;
                Self::Hudi(source.ok_or_else(|| {
                    Error::external(format!("there is no {root}/.hoodie/hoodie.properties; check the table's location"))
                })?)
            }
            Registration::Hive(table) if table.partition_columns.is_empty() => {
                let files = hive::registered_files(context, &table.location, survey).await?;
                Self::Unpartitioned { table: hive::avro_schema::fetched(context, table, survey).await?, files }
            }
            Registration::Hive(table) => {
                survey.give_up_stamps();
                Self::Partitioned(hive::avro_schema::fetched(context, table, survey).await?)
            }
        }))
    }

    async fn recognise(
        context: &Context,
        folder: &Location,
        last_log: Option<&DeltaLog>,
        last_hudi: Option<&HudiSource>,
        survey: &mut Survey,
    ) -> Result<Option<Self>> {
        if let Some(log) = DeltaLog::find(folder, last_log, survey).await? {
            return Ok(Some(Self::Delta(log)));
        }
        if let Some(source) = IcebergSource::find(folder, survey).await? {
            return Ok(Some(Self::Iceberg(source)));
        }
        if let Some(source) = HudiSource::find(context, folder, false, last_hudi, survey).await? {
            return Ok(Some(Self::Hudi(source)));
        }
        let files = hive::plain_files(folder, survey).await?;
        Ok(files.map(|files| Self::Inferred { root: folder.clone(), files }))
    }

    fn folder(&self) -> Option<&Location> {
        match self {
            Self::Delta(DeltaLog { root, .. })
            | Self::Iceberg(IcebergSource::Folder { root, .. })
            | Self::Hudi(HudiSource { root, .. })
            | Self::Inferred { root, .. } => Some(root),
            _ => None,
        }
    }

    pub fn format(&self) -> TableFormat {
        match self {
            Self::Delta(_) => TableFormat::Delta,
            Self::Iceberg(_) => TableFormat::Iceberg,
            Self::Hudi(_) => TableFormat::Hudi,
            Self::Mysql(_) => TableFormat::Mysql,
            Self::View(_) => TableFormat::Hive,
            Self::Inferred { .. } | Self::Unpartitioned { .. } | Self::Partitioned(_) => TableFormat::Hive,
        }
    }

    pub fn is_same_version_as(&self, other: &Self) -> bool {
        self == other && !matches!(self, Self::Partitioned(_))
    }

    pub async fn load(&self, context: &Context, last: Option<&Loaded>) -> Result<Loaded> {
        Ok(match self {
            Self::View(view) => Loaded::WithoutFiles(Arc::new(ViewVersion::new(context, view)?)),
            Self::Mysql(table) => {
                let info = context.info(TableFormat::Mysql, table.fields(), Vec::new(), &table.location)?;
                Loaded::WithoutFiles(Arc::new(RemoteTable::new(info, table.clone())))
            }
            Self::Delta(log) => {
                let last = if let Some(Loaded::Delta(last)) = last { Some(last.clone()) } else { None };
                Loaded::Delta(Arc::new(DeltaVersion::load(context, log, last).await?))
            }
            Self::Iceberg(source) => {
                let last = if let Some(Loaded::Iceberg(last)) = last { Some(&**last) } else { None };
                Loaded::Iceberg(Arc::new(IcebergVersion::load(context, source, last).await?))
            }
            Self::Hudi(source) => {
                let last = if let Some(Loaded::Hudi(last)) = last { Some(&**last) } else { None };
                Loaded::Hudi(Arc::new(HudiVersion::load(context, source, last).await?))
            }
            Self::Inferred { root, files } => {
                let last = if let Some(Loaded::Inferred(last)) = last { Some(&**last) } else { None };
                Loaded::Inferred(Arc::new(InferredVersion::load(context, root, files, last).await?))
            }
            Self::Unpartitioned { table, files } => {
                Loaded::Unpartitioned(hive::load_unpartitioned(context, table, files)?)
            }
            Self::Partitioned(table) => {
                let last = if let Some(Loaded::Partitioned(last)) = last { Some(&**last) } else { None };
                Loaded::Partitioned(Arc::new(PartitionedVersion::new(context, table, last)?))
            }
        })
    }
}

impl Loaded {
    pub fn version(&self) -> Arc<dyn TableVersion> {
        match self {
            Self::Delta(version) => version.clone(),
            Self::Iceberg(version) => version.clone(),
            Self::Hudi(version) => version.clone(),
            Self::Inferred(version) => version.listed.clone(),
            Self::Unpartitioned(version) => version.clone(),
            Self::Partitioned(version) => version.clone(),
            Self::WithoutFiles(version) => version.clone(),
        }
    }

    /// Does now the metastore calls that statements would otherwise wait for.
    pub async fn prefetch(&self) {
        if let Self::Partitioned(version) = self {
            version.prefetch().await;
        }
    }
}

fn damaged(file: impl std::fmt::Display, kind: &str, cause: impl std::fmt::Display) -> Error {
    Error::external(format!("cannot read {file} as {kind}: {cause}; restore the file, or rewrite the table"))
}
