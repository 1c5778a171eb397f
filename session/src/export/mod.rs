//! `INSERT INTO FILES()`: a query's rows as new Parquet or CSV files. If it fails, it leaves none.

pub(crate) mod csv;

use std::collections::HashSet;
use std::sync::Arc;

use bytesize::ByteSize;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::error::DataFusionError;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::properties::WriterProperties;
use futures::TryStreamExt;
use hydrofoil_catalog::{CsvDialect, OutputFiles};
use hydrofoil_conf::{Error, Properties, PropertyReader, Result};
use hydrofoil_engine::{BatchStream, in_pieces};
use hydrofoil_sql::Query;

use self::csv::CsvWriter;
use crate::Session;
use crate::connections::Running;
use crate::table_statements::{in_time, write_timeout};

const FILE_BYTES: u64 = 1 << 30;
/// A row group is held in memory until it is whole.
const ROW_GROUP_BYTES: usize = 64 << 20;

enum Format {
    Parquet(Compression),
    Csv { writer: Box<CsvWriter>, has_header: bool },
}

/// One file in the making.
enum Encoder<'a> {
    Parquet(Box<ArrowWriter<Vec<u8>>>),
    Csv { writer: &'a CsvWriter, ready: Vec<u8> },
}

impl Session {
    pub(crate) async fn export(&self, properties: &Properties, query: &Query, running: &Running) -> Result<u64> {
        let (instance, variables) = (&self.instance, self.variables_for(query)?);
        let mut reader = PropertyReader::new(properties);
        let format = Format::read(&mut reader)?;
        let size = |text: &str| text.parse().ok().map(|size: ByteSize| size.as_u64()).filter(|bytes| *bytes > 0);
        let file_bytes = reader.parsed("target_max_file_size", "a number of bytes", size)?.unwrap_or(FILE_BYTES);
        let file_bytes = if reader.flag("single")? == Some(true) { u64::MAX } else { file_bytes };
        let extension = if matches!(format, Format::Parquet(_)) { "parquet" } else { "csv" };
        let (cache, private) = (instance.catalogs.byte_cache(), &instance.config.data_dir);
        let mut files = OutputFiles::new(&mut reader, extension, cache, private).await?;
        reader.finish()?;

        let writing = async {
            let mut resolved = self.resolve_to_write(query, &variables, running).await?;
            let (bound, plan) = self.plan_to_write(query, &variables, &mut resolved).await?;
            let batches = plan.execute()?;
            let columns = named(bound.plan.schema().as_arrow(), &bound.column_names);
            format.write(columns, in_pieces(batches), &mut files, file_bytes).await
        };
        match in_time(running, write_timeout(&variables), writing).await {
            Ok(rows) => Ok(rows),
            Err(error) => Err(match files.discard().await {
                Ok(()) => error,
                Err(cause) => Error::new(error.kind, format!("{error}; some files are left, since {cause}")),
            }),
        }
    }
}

impl Format {
    fn read(properties: &mut PropertyReader) -> Result<Self> {
        properties.required("format", "parquet")?;
        if properties.choice("format", &["parquet", "csv"])? == Some("csv") {
            properties.choice("compression", &["uncompressed"])?;
            let (separator, quote) = CsvDialect::marks_to_write(properties)?;
            let has_header = properties.flag("csv.include_header")?.unwrap_or(false);
            return Ok(Self::Csv { writer: CsvWriter::for_files(&separator, quote).into(), has_header });
        }
        Ok(Self::Parquet(
            match properties.choice("compression", &["uncompressed", "snappy", "gzip", "zstd", "lz4"])? {
                Some("uncompressed") => Compression::UNCOMPRESSED,
                Some("gzip") => Compression::GZIP(Default::default()),
                Some("zstd") => Compression::ZSTD(Default::default()),
                Some("lz4") => Compression::LZ4_RAW,
                _ => Compression::SNAPPY,
            },
        ))
    }

    /// With no rows there is still one file.
    async fn write(
        &self,
        mut columns: SchemaRef,
        mut batches: BatchStream,
        files: &mut OutputFiles,
        file_bytes: u64,
    ) -> Result<u64> {
        let (mut next, mut rows) = (batches.try_next().await?, 0);
        if let Some(first) = &next {
            // Nested fields may have other names in the batches than in the plan.
            columns = named(first.schema_ref(), columns.fields().iter().map(|field| field.name()));
        }
        loop {
            let (mut encoder, mut written) = (self.start(&columns)?, 0);
            while let Some(batch) = &next {
                let ready = encoder.encode(&RecordBatch::try_new(Arc::clone(&columns), batch.columns().to_vec())?)?;
                (rows, written) = (rows + batch.num_rows() as u64, written + ready.len() as u64);
                files.write(ready).await?;
                next = batches.try_next().await?;
                if written + encoder.pending_bytes() >= file_bytes {
                    break;
                }
            }
            files.write(encoder.finish()?).await?;
            files.end_file().await?;
            if next.is_none() {
                return Ok(rows);
            }
        }
    }

    fn start(&self, columns: &SchemaRef) -> Result<Encoder<'_>> {
        match self {
            Self::Parquet(compression) => {
                let mut names = HashSet::new();
                if let Some(twice) = columns.fields().iter().find(|field| !names.insert(field.name().to_lowercase())) {
                    return Err(Error::invalid(format!(
                        "two columns are named `{}`; rename one with AS",
                        twice.name()
                    )));
                }
                let properties = WriterProperties::builder().set_compression(*compression).build();
                let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
                let writer = ArrowWriter::try_new_with_options(Vec::new(), Arc::clone(columns), options);
                Ok(Encoder::Parquet(writer.map_err(parquet_failure)?.into()))
            }
            Self::Csv { writer, has_header } => {
                let mut ready = Vec::new();
                if *has_header {
                    writer.write_header(columns, &mut ready)?;
                }
                Ok(Encoder::Csv { writer, ready })
            }
        }
    }
}

impl Encoder<'_> {
    /// The bytes that can be written now.
    fn encode(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        match self {
            Self::Parquet(writer) => {
                writer.write(batch).map_err(parquet_failure)?;
                if writer.memory_size() > ROW_GROUP_BYTES {
                    writer.flush().map_err(parquet_failure)?;
                }
                Ok(std::mem::take(writer.inner_mut()))
            }
            Self::Csv { writer, ready } => writer.write_rows(batch, ready).map(|()| std::mem::take(ready)),
        }
    }

    fn pending_bytes(&self) -> u64 {
        match self {
            Self::Parquet(writer) => writer.in_progress_size() as u64,
            Self::Csv { .. } => 0,
        }
    }

    fn finish(self) -> Result<Vec<u8>> {
        match self {
            Self::Parquet(writer) => writer.into_inner().map_err(parquet_failure),
            Self::Csv { ready, .. } => Ok(ready),
        }
    }
}

fn named<'a>(types: &Schema, names: impl IntoIterator<Item = &'a String>) -> SchemaRef {
    let fields =
        types.fields().iter().zip(names).map(|(field, name)| Field::new(name, field.data_type().clone(), true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

fn parquet_failure(error: ParquetError) -> Error {
    DataFusionError::from(error).into()
}
