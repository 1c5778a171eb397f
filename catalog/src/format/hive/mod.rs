//! Hive-style tables: folders of files, with no log. A version is a listing.

pub mod avro_schema;
pub mod footer;
mod inferred;
mod name_pattern;
mod partitioned;
mod serde;
mod spelling;
pub mod type_name;

use std::sync::Arc;

use arrow::datatypes::DataType;
use hydrofoil_conf::{Error, PADDED_COLUMN, Result};

pub use footer::Footer;
pub use inferred::InferredVersion;
pub use partitioned::PartitionedVersion;

use super::version::{ListedVersion, parquet_split};
use super::{Context, types};
use crate::metastore::{HiveColumn, HiveTable};
use crate::store::{ListedFile, Location, Survey, percent_decode};
use crate::{Split, TableFormat, TableInfo, unreadable};

const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

/// The data files below `folder`, or `None` if it does not exist. A folder that holds another format is refused,
/// since a plain listing of it would return deleted rows.
pub async fn plain_files(folder: &Location, survey: &mut Survey) -> Result<Option<Vec<ListedFile>>> {
    let tree = survey.tree(folder).await?;
    for path in tree.hidden.iter().chain(tree.files.iter().map(|file| &file.name)) {
        let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
        let found_in = |error: Error| error.context(format_args!("found {folder}/{path}"));
        let misplaced = |format: &str| {
            found_in(Error::unsupported(format!(
                "{format} tables are never read as plain files; check the table's location and how it is registered"
            )))
        };
        match name {
            "_delta_log" => return Err(misplaced("Delta")),
            _ if super::iceberg::is_metadata_file(name) => return Err(misplaced("Iceberg")),
            _ if name.starts_with(".hoodie") => return Err(misplaced("Hudi")),
            _ if folders.split('/').any(is_acid_folder) => {
                return Err(found_in(unreadable("transactional (ACID) Hive tables")));
            }
            _ => {}
        }
    }
    Ok(tree.exists.then_some(tree.files))
}

/// The files of a table or partition in a metastore. To Hive, a missing folder is an empty one.
pub async fn registered_files(context: &Context, folder: &Location, survey: &mut Survey) -> Result<Vec<ListedFile>> {
    let mut files = plain_files(folder, survey).await?.unwrap_or_default();
    files.retain(|file| !file.name.starts_with('_') && (context.lake.lists_recursively || !file.name.contains('/')));
    Ok(files)
}

pub fn load_unpartitioned(context: &Context, table: &HiveTable, files: &[ListedFile]) -> Result<Arc<ListedVersion>> {
    let format = serde::file_format(table, None)?;
    let split = |file: &ListedFile| Arc::new(Split { format: format.clone(), ..parquet_split(file.key.clone()) });
    let splits = files.iter().map(split).collect();
    ListedVersion::new(context, registered_info(context, table)?, splits)
}

fn registered_info(context: &Context, table: &HiveTable) -> Result<Arc<TableInfo>> {
    let field = |column: &HiveColumn| types::field(&column.name, type_name::parse(&column.type_name));
    let mut fields: Vec<_> = serde::table_columns(table)?.into_iter().map(|column| column.field).collect();
    for column in &table.partition_columns {
        let field = field(column)?;
        // Files may hold instants, but a partition's name holds the time as it was written.
        let is_timestamp = matches!(field.data_type(), DataType::Timestamp(..));
        fields.push(if is_timestamp { field.with_data_type(types::WALL_CLOCK) } else { field });
    }
    let declared = table.columns.iter().chain(&table.partition_columns);
    for (column, lengths) in declared.filter_map(|column| Some((column, type_name::char_lengths(&column.type_name)?))) {
        for field in fields.iter_mut().filter(|field| *field.name() == column.name) {
            field.metadata_mut().insert(PADDED_COLUMN.to_owned(), lengths.clone());
        }
    }
    let partitioning = table.partition_columns.iter().map(|column| column.name.clone()).collect();
    context.info(TableFormat::Hive, fields, partitioning, &table.location.to_string())
}

/// The keys and values in `a=1/b=x%2Fy`. It is split before it is decoded, as a value may hold `/` or `=`.
pub fn partition_pairs(folders: &str) -> Result<Vec<(String, String)>> {
    let pairs = folders.split('/').filter_map(|folder| folder.split_once('=')).filter(|(key, _)| !key.is_empty());
    pairs.map(|(key, value)| Ok((percent_decode(key)?, percent_decode(value)?))).collect()
}

pub fn unless_null(value: &str) -> Option<&str> {
    (value != NULL_PARTITION).then_some(value)
}

/// Such as `base_0000005` or `delta_0000001_0000001_0000`.
fn is_acid_folder(name: &str) -> bool {
    let rest = ["base_", "delta_", "delete_delta_"].iter().find_map(|prefix| name.strip_prefix(prefix));
    rest.and_then(|rest| rest.split('_').next()).is_some_and(|id| id.len() >= 7 && id.parse::<i64>().is_ok())
}
