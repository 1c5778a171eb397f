//! Encodes one segment's Parquet file in memory, several columns at a time.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Decimal128Type, FieldRef, Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves};
use parquet::basic::{Compression, Encoding};
use parquet::errors::Result;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::ColumnPath;

use crate::in_parallel;

pub(crate) const ROW_GROUP_ROWS: usize = 128 << 10;
const PAGE_ROWS: usize = 8 << 10;
/// Fewer values than this do not repay the start of a thread.
const VALUES_PER_THREAD: usize = 16 << 10;
/// The library's encoder takes a megabyte for each, however few its rows. Further ones have dictionaries.
const MOST_DELTA_COLUMNS: usize = 48;
/// A dictionary takes some 100 kB before its first value. With more columns than this, a short segment gets neither.
const MOST_COLUMNS_OF_NARROW_TABLE: usize = 128;
/// Up to this precision, Parquet holds a decimal as an integer, which is several times quicker to write and to read.
const NARROW_PRECISION: u8 = 18;

pub(crate) struct Encoder {
    schema: SchemaRef,
    file: SerializedFileWriter<Vec<u8>>,
    factory: ArrowRowGroupWriterFactory,
    /// Those of the open row group, one for each Parquet column.
    columns: Vec<ArrowColumnWriter>,
    group_rows: usize,
    most_group_rows: usize,
}

impl Encoder {
    /// `first_rows` are only looked at.
    pub fn new(schema: SchemaRef, first_rows: &RecordBatch, most_group_rows: usize) -> Result<Self> {
        let is_plain = schema.fields().len() > MOST_COLUMNS_OF_NARROW_TABLE && first_rows.num_rows() < PAGE_ROWS;
        let delta_columns = if is_plain { 0 } else { MOST_DELTA_COLUMNS };
        let mut properties = WriterProperties::builder()
            .set_dictionary_enabled(!is_plain)
            .set_compression(Compression::LZ4_RAW)
            .set_data_page_row_count_limit(PAGE_ROWS)
            .set_write_batch_size(PAGE_ROWS);
        for field in schema.fields().iter().filter(|field| is_integral(field.data_type())).take(delta_columns) {
            let path = ColumnPath::new(vec![field.name().clone()]);
            properties = (properties.set_column_dictionary_enabled(path.clone(), false))
                .set_column_encoding(path, Encoding::DELTA_BINARY_PACKED);
        }
        for (field, _) in schema.fields().iter().zip(first_rows.columns()).filter(|(_, column)| rarely_repeats(column))
        {
            properties = properties.set_column_dictionary_enabled(ColumnPath::new(vec![field.name().clone()]), false);
        }
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let (file, factory) =
            ArrowWriter::try_new_with_options(Vec::new(), Arc::clone(&schema), options)?.into_serialized_writer()?;
        Ok(Self { schema, file, factory, columns: Vec::new(), group_rows: 0, most_group_rows })
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub fn estimated_bytes(&self) -> usize {
        self.file.bytes_written() + self.columns.iter().map(ArrowColumnWriter::get_estimated_total_bytes).sum::<usize>()
    }

    /// The rows' values fit its schema.
    pub fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        let mut written = 0;
        while written < rows.num_rows() {
            let count = (rows.num_rows() - written).min(self.most_group_rows - self.group_rows);
            self.write_to_group(&rows.slice(written, count))?;
            written += count;
            if self.group_rows == self.most_group_rows {
                self.close_group()?;
            }
        }
        Ok(())
    }

    /// After the last rows: puts bytes before the footer, where Parquet readers ignore them. Returns their offset.
    pub fn append(&mut self, bytes: &[u8]) -> Result<u64> {
        if self.group_rows > 0 {
            self.close_group()?;
        }
        let offset = self.file.bytes_written() as u64;
        Ok(self.file.write_all(bytes).map(|()| offset)?)
    }

    pub fn finish(&mut self) -> Result<(&[u8], ParquetMetaData)> {
        if self.group_rows > 0 {
            self.close_group()?;
        }
        let footer = self.file.finish()?;
        Ok((self.file.inner(), footer))
    }

    fn write_to_group(&mut self, rows: &RecordBatch) -> Result<()> {
        if self.group_rows == 0 {
            self.columns = self.factory.create_column_writers(self.file.flushed_row_groups().len())?;
        }
        self.group_rows += rows.num_rows();
        let mut leaves = Vec::new();
        for (field, column) in self.schema.fields().iter().zip(rows.columns()) {
            leaves.extend(compute_leaves(field, &labelled(column, field)?)?);
        }
        let (values, mut columns) = (leaves.len() * rows.num_rows(), self.columns.iter_mut().zip(leaves));
        match values < 2 * VALUES_PER_THREAD {
            true => columns.try_for_each(|(writer, leaf)| writer.write(&leaf)),
            false => in_parallel(columns.collect(), |(writer, leaf)| writer.write(&leaf)).map(drop),
        }
    }

    fn close_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for column in self.columns.drain(..) {
            column.close()?.append_to_row_group(&mut group)?;
        }
        self.group_rows = 0;
        group.close().map(drop)
    }
}

/// The schema, with each wide decimal made a narrow one.
pub(crate) fn narrowed(schema: &Schema) -> SchemaRef {
    let narrow = |field: &FieldRef| match *field.data_type() {
        DataType::Decimal128(precision, scale) if precision > NARROW_PRECISION && scale <= NARROW_PRECISION as i8 => {
            Arc::new(field.as_ref().clone().with_data_type(DataType::Decimal128(NARROW_PRECISION, scale)))
        }
        _ => Arc::clone(field),
    };
    Arc::new(Schema::new(schema.fields().iter().map(narrow).collect::<Vec<_>>()))
}

/// `schema` with its own type again for each column of `rows` that has outgrown the narrow one. `None` if none has.
pub(crate) fn widened_for(schema: &Schema, rows: &RecordBatch) -> Option<SchemaRef> {
    let mut fields = schema.fields().to_vec();
    let mut has_grown = false;
    for ((field, own), column) in fields.iter_mut().zip(rows.schema_ref().fields()).zip(rows.columns()) {
        if field.data_type() != own.data_type()
            && column.as_primitive::<Decimal128Type>().validate_decimal_precision(NARROW_PRECISION).is_err()
        {
            (*field, has_grown) = (Arc::clone(own), true);
        }
    }
    has_grown.then(|| Arc::new(Schema::new(fields)))
}

fn labelled(column: &ArrayRef, field: &FieldRef) -> Result<ArrayRef> {
    Ok(match *field.data_type() {
        DataType::Decimal128(precision, scale) => {
            Arc::new(column.as_primitive::<Decimal128Type>().clone().with_precision_and_scale(precision, scale)?)
        }
        _ => Arc::clone(column),
    })
}

/// Such text would outgrow its dictionary in each row group, which is much of the work of encoding it.
fn rarely_repeats(column: &ArrayRef) -> bool {
    const SAMPLED_ROWS: usize = 2048;
    // As many as tens of thousands of distinct values give.
    const MOST_REPEATS: usize = 64;
    let Some(text) = column.as_string_view_opt().filter(|_| column.len() >= SAMPLED_ROWS) else { return false };
    HashSet::<_>::from_iter(text.iter().take(SAMPLED_ROWS)).len() + MOST_REPEATS >= SAMPLED_ROWS
}

/// Whether Parquet holds it as an integer.
fn is_integral(data_type: &DataType) -> bool {
    match data_type {
        DataType::Decimal128(precision, _) => *precision <= NARROW_PRECISION,
        other => other.is_integer() || other.is_temporal(),
    }
}
