//! `FILES()`: a table of the files that a path matches, which lasts for one statement.

mod output;
mod pattern;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use futures::{StreamExt, TryStreamExt, stream};
use hydrofoil_cache::{ByteCache, FileKey};
use hydrofoil_conf::{Error, Properties, PropertyReader, Result, TableName};

pub use self::output::OutputFiles;
use self::pattern::PathPattern;
use super::hive::footer::{self, Footer};
use super::hive::{partition_pairs, unless_null};
use super::version::{ListedVersion, parquet_split};
use super::{CONCURRENT_REQUESTS, types};
use crate::store::Stores;
use crate::{
    ColumnBinding, CsvDialect, Datum, FileAccess, FileFormat, RecordSyntax, RowColumn, RowEncoding, RowFormat, Split,
    TableFormat, TableInfo, TableVersion,
};

const SAMPLED_TEXT_FILES: usize = 16;
const SAMPLED_ROWS: usize = 10_000;

/// The files of one call, listed.
pub struct FileSet {
    stores: Arc<Stores>,
    location: String,
    files: Vec<FileKey>,
    content: Content,
    path_columns: Vec<String>,
    sampled_files: usize,
    sampled_rows: usize,
    fills_missing_columns: bool,
    refuses_nanoseconds: bool,
}

enum Content {
    Columnar(FileFormat),
    Text(RecordSyntax),
}

/// The records that columns are to be taken from. Reading them is the scan's work.
pub struct TextSample<'a> {
    pub syntax: &'a RecordSyntax,
    pub access: &'a dyn FileAccess,
    pub files: Vec<&'a FileKey>,
    /// From each file.
    pub rows: usize,
}

impl FileSet {
    /// No file below `private`, a local folder, is read.
    pub async fn list(properties: &Properties, cache: Arc<ByteCache>, private: &Path) -> Result<Self> {
        let mut reader = PropertyReader::new(properties);
        let pattern = PathPattern::new(reader.required("path", "s3://bucket/folder/*.parquet")?)?;
        let fills_missing_columns = reader.choice("fill_mismatch_column_with", &["none", "null"])? == Some("null");
        reader.required("format", "parquet")?;
        let content = match reader.choice("format", &["parquet", "orc", "csv", "json"])? {
            Some("orc") => Content::Columnar(FileFormat::Orc(None)),
            Some("csv") => {
                Content::Text(RecordSyntax::Csv(CsvDialect::from_properties(&mut reader, fills_missing_columns)?))
            }
            Some("json") => Content::Text(RecordSyntax::Json),
            _ => Content::Columnar(FileFormat::Parquet),
        };
        let mut count =
            |key| reader.parsed(key, "a number from 1", |text| text.parse().ok().filter(|count| *count > 0));
        let most_files = if matches!(content, Content::Text(_)) { SAMPLED_TEXT_FILES } else { usize::MAX };
        let sampled_files = count("auto_detect_sample_files")?.unwrap_or(most_files);
        let sampled_rows = count("auto_detect_sample_rows")?.unwrap_or(SAMPLED_ROWS);
        let path_columns = reader.text("columns_from_path").into_iter().flat_map(|names| names.split(','));
        let path_columns = path_columns.map(|name| name.trim().to_owned()).collect();
        let refuses_nanoseconds = reader.choice("nanoseconds", &["cut", "refuse"])? == Some("refuse");
        let stores = Arc::new(Stores::from_properties(&mut reader, cache)?);
        reader.finish()?;

        let (location, files) = (pattern.to_string(), pattern.files(&stores, private).await?);
        Ok(Self {
            stores,
            location,
            files,
            content,
            path_columns,
            sampled_files,
            sampled_rows,
            fills_missing_columns,
            refuses_nanoseconds,
        })
    }

    pub fn location(&self) -> &str {
        &self.location
    }

    pub fn files(&self) -> &[FileKey] {
        &self.files
    }

    pub fn access(&self) -> Arc<dyn FileAccess> {
        self.stores.clone()
    }

    /// The file's value for each of `columns_from_path`.
    pub fn path_texts(&self, file: &FileKey) -> Result<Vec<Option<String>>> {
        self.path_columns.iter().map(|name| path_text(file, name)).collect()
    }

    pub async fn pin<'a, F: Future<Output = Result<Vec<Field>>>>(
        &'a self,
        name: &TableName,
        text_columns: impl FnOnce(TextSample<'a>) -> F,
    ) -> Result<Arc<dyn TableVersion>> {
        let (mut fields, format, row_counts) = match &self.content {
            Content::Columnar(format) => {
                let footers = self.footers(format).await?;
                (
                    self.merged_columns(&footers)?,
                    format.clone(),
                    footers.iter().map(|footer| footer.row_count).collect(),
                )
            }
            Content::Text(syntax) => {
                let files = self.sampled().map(|number| &self.files[number]).collect();
                let fields =
                    text_columns(TextSample { syntax, access: &*self.stores, files, rows: self.sampled_rows }).await?;
                let columns: Vec<_> =
                    fields.iter().map(|field| RowColumn { field: field.clone(), limits: Vec::new() }).collect();
                let format = RowFormat::new(RowEncoding::Records(syntax.clone()), columns.clone(), columns)?;
                (fields, FileFormat::Rows(Arc::new(format)), Vec::new())
            }
        };
        let first_path_column = fields.len();
        fields.extend(self.path_columns.iter().map(|name| Field::new(name, DataType::Utf8View, true)));
        let schema = Arc::new(Schema::new(fields));
        types::require_distinct_names(schema.fields())?;

        let split = |(number, file): (usize, &FileKey)| {
            let constant = |column| Ok((column, path_value(file, schema.field(column))?));
            Ok(Arc::new(Split {
                format: format.clone(),
                constants: (first_path_column..schema.fields().len()).map(constant).collect::<Result<_>>()?,
                row_count: row_counts.get(number).copied(),
                binding: if self.refuses_nanoseconds { ColumnBinding::NameUncut } else { ColumnBinding::Name },
                ..parquet_split(file.clone())
            }))
        };
        let splits = self.files.iter().enumerate().map(split).collect::<Result<_>>()?;
        let (name, location, partitioning) = (name.clone(), self.location.clone(), self.path_columns.clone());
        let info = TableInfo { name, format: TableFormat::Hive, schema, partitioning, location };
        Ok(ListedVersion::read_through(self.stores.clone(), Arc::new(info), splits)?)
    }

    /// The numbers of the files that columns are taken from: the first, the last, and others at even steps.
    fn sampled(&self) -> impl Iterator<Item = usize> + use<> {
        let (last, count) = (self.files.len() - 1, self.sampled_files.min(self.files.len()));
        (0..count).map(move |step| step * last / (count - 1).max(1))
    }

    async fn footers(&self, format: &FileFormat) -> Result<Vec<Footer>> {
        let read = |number: usize| async move {
            let footer = Footer::read(&*self.stores, &self.files[number]).await?;
            if footer.format == *format {
                return Ok(footer);
            }
            let found = if footer.format == FileFormat::Parquet { "Parquet" } else { "ORC" };
            Err(Error::invalid(format!("{} is {found}; correct \"format\", or narrow \"path\"", self.files[number])))
        };
        stream::iter(0..self.files.len()).map(read).buffered(CONCURRENT_REQUESTS).try_collect().await
    }

    fn merged_columns(&self, footers: &[Footer]) -> Result<Vec<Field>> {
        let mut merged = Vec::new();
        for number in self.sampled() {
            footer::merge(&mut merged, &footers[number].columns).map_err(|error| error.context(&self.files[number]))?;
        }
        for (file, footer) in self.files.iter().zip(footers).filter(|_| !self.fills_missing_columns) {
            let names: HashSet<_> = footer.columns.iter().map(|own| own.name().to_lowercase()).collect();
            if let Some(missing) = merged.iter().find(|field| !names.contains(&field.name().to_lowercase())) {
                return Err(Error::invalid(format!(
                    "{file} has no column `{}`; add \"fill_mismatch_column_with\" = \"null\", or narrow \"path\"",
                    missing.name()
                )));
            }
        }
        Ok(merged.into_iter().map(footer::with_nulls_as_text).collect())
    }
}

fn path_value(file: &FileKey, column: &Field) -> Result<Datum> {
    types::partition_value(path_text(file, column.name())?.as_deref(), column)
}

fn path_text(file: &FileKey, name: &str) -> Result<Option<String>> {
    let folders = file.path.rsplit_once('/').map_or("", |(folders, _)| folders);
    let pairs = partition_pairs(folders)?;
    let (_, value) = pairs.iter().rfind(|(key, _)| key.to_lowercase() == name.to_lowercase()).ok_or_else(|| {
        Error::invalid(format!(
            "{file} is in no folder named {name}=...; correct \"columns_from_path\", or narrow \"path\""
        ))
    })?;
    Ok(unless_null(value).map(str::to_owned))
}
