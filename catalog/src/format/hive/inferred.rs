//! A folder of Parquet or ORC files that no metastore describes: footers give the columns, and folder names the partitions.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use chrono::NaiveDate;
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_cache::FileKey;
use hydrofoil_conf::{Error, Result};

use super::footer::{self, Footer};
use super::{partition_pairs, unless_null};
use crate::format::version::{ListedVersion, parquet_split};
use crate::format::{CONCURRENT_REQUESTS, Context, types};
use crate::store::{ListedFile, Location};
use crate::{Split, TableFormat};

pub struct InferredVersion {
    pub listed: Arc<ListedVersion>,
    footers: HashMap<FileKey, Footer>,
}

/// The partition keys and values of each folder that holds files.
type Folders<'a> = BTreeMap<&'a str, Vec<(String, String)>>;

impl InferredVersion {
    pub async fn load(context: &Context, root: &Location, files: &[ListedFile], last: Option<&Self>) -> Result<Self> {
        let is_listed = |file: &&ListedFile| {
            context.lake.lists_recursively || folder_of(file).split_terminator('/').all(|folder| folder.contains('='))
        };
        let files: Vec<&ListedFile> = files.iter().filter(is_listed).collect();
        if files.is_empty() {
            return Err(Error::invalid(format!("{root} holds no files to take the columns from; write one to it")));
        }
        let footers = read_footers(context, &files, last).await?;
        let mut folders = Folders::new();
        for folder in files.iter().map(|file| folder_of(file)) {
            if !folders.contains_key(folder) {
                folders.insert(folder, partition_pairs(folder)?);
            }
        }
        let keys = partition_keys(root, &folders)?;
        let mut fields = file_columns(&files, &footers)?;
        let mut partition_fields = Vec::new();
        for (position, key) in keys.iter().enumerate() {
            let twin = fields.iter().position(|field| field.name().to_lowercase() == key.to_lowercase());
            let declared = twin.map(|index| fields.remove(index).data_type().clone());
            let values: Vec<&str> = folders.values().filter_map(|pairs| unless_null(&pairs[position].1)).collect();
            partition_fields.push(Field::new(key, partition_type(&values, declared), true));
        }
        let first_partition_column = fields.len();
        fields.extend(partition_fields);
        let info = context.info(TableFormat::Hive, fields, keys, &root.to_string())?;
        let mut splits = Vec::new();
        for file in files {
            let folder = folder_of(file);
            let constant = |(column, (_, value)): (usize, &(String, String))| {
                Ok((column, types::partition_value(unless_null(value), info.schema.field(column))?))
            };
            splits.push(Arc::new(Split {
                partition: folder.split('/').filter(|name| name.contains('=')).collect::<Vec<_>>().join("/").into(),
                constants: (first_partition_column..).zip(&folders[folder]).map(constant).collect::<Result<_>>()?,
                row_count: Some(footers[&file.key].row_count),
                format: footers[&file.key].format.clone(),
                ..parquet_split(file.key.clone())
            }));
        }
        Ok(Self { listed: ListedVersion::new(context, info, splits)?, footers })
    }
}

fn folder_of(file: &ListedFile) -> &str {
    file.name.rsplit_once('/').map_or("", |(folder, _)| folder)
}

async fn read_footers(
    context: &Context,
    files: &[&ListedFile],
    last: Option<&InferredVersion>,
) -> Result<HashMap<FileKey, Footer>> {
    let read = |key: FileKey| async move {
        let footer = match last.and_then(|last| last.footers.get(&key)) {
            Some(footer) => footer.clone(),
            None => Footer::read(&*context.lake.stores, &key).await?,
        };
        Ok::<_, Error>((key, footer))
    };
    let keys: Vec<FileKey> = files.iter().map(|file| file.key.clone()).collect();
    let mut reads = stream::iter(keys).map(read).buffered(CONCURRENT_REQUESTS);
    let (mut footers, mut schemas) = (HashMap::new(), HashSet::<Fields>::new());
    while let Some((key, mut footer)) = reads.try_next().await? {
        // Files with equal columns share one copy of them.
        match schemas.get(&footer.columns) {
            Some(shared) => footer.columns = shared.clone(),
            None => drop(schemas.insert(footer.columns.clone())),
        }
        footers.insert(key, footer);
    }
    Ok(footers)
}

fn file_columns(files: &[&ListedFile], footers: &HashMap<FileKey, Footer>) -> Result<Vec<Field>> {
    let (mut merged, mut seen) = (Vec::new(), HashSet::new());
    for file in files {
        let columns = &footers[&file.key].columns;
        if seen.insert(columns) {
            footer::merge(&mut merged, columns).map_err(|error| error.context(&file.key))?;
        }
    }
    Ok(merged.into_iter().map(footer::with_nulls_as_text).collect())
}

fn partition_keys(root: &Location, folders: &Folders) -> Result<Vec<String>> {
    let keys = |pairs: &[(String, String)]| pairs.iter().map(|(key, _)| key.to_lowercase()).collect::<Vec<_>>();
    let Some((first, first_pairs)) = folders.first_key_value() else { return Ok(Vec::new()) };
    if let Some((other, _)) = folders.iter().find(|(_, pairs)| keys(pairs) != keys(first_pairs)) {
        return Err(Error::invalid(format!(
            "the files in {root}/{first} and in {root}/{other} have different partition columns; move or remove one set"
        )));
    }
    Ok(first_pairs.iter().map(|(key, _)| key.clone()).collect())
}

/// The type that the files give the column, or else one in which every value prints just as it is written.
fn partition_type(values: &[&str], declared: Option<DataType>) -> DataType {
    fn all_print_back<T: std::str::FromStr + ToString>(values: &[&str]) -> bool {
        !values.is_empty() && values.iter().all(|text| text.parse::<T>().is_ok_and(|value| value.to_string() == *text))
    }
    match declared {
        Some(declared) if values.iter().all(|text| types::parse_value(text, &declared).is_some()) => declared,
        _ if all_print_back::<i64>(values) => DataType::Int64,
        _ if all_print_back::<NaiveDate>(values) => DataType::Date32,
        _ => DataType::Utf8View,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inference_never_alters_a_value() {
        assert_eq!(partition_type(&["7", "-12", "0"], None), DataType::Int64);
        assert_eq!(partition_type(&["2024-02-29"], None), DataType::Date32);
        for odd in ["007", "+7", "-0", "1.50", "9223372036854775808", "2024-2-9", "2023-02-29", "true", ""] {
            assert_eq!(partition_type(&[odd], None), DataType::Utf8View, "{odd}");
        }
        assert_eq!(partition_type(&["7", "2024-02-29"], None), DataType::Utf8View);
        assert_eq!(partition_type(&["7"], Some(DataType::Utf8View)), DataType::Utf8View);
        assert_eq!(partition_type(&["300"], Some(DataType::Int8)), DataType::Int64);
    }
}
