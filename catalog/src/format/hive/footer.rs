//! A table's columns from Parquet and ORC footers.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use hydrofoil_cache::FileKey;
use hydrofoil_conf::{Error, Result};
use parquet::arrow::parquet_to_arrow_schema;
use parquet::basic::Type as PhysicalType;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::schema::types::ColumnDescPtr;

use crate::format::types::{self, unnamed};
use crate::orc::ORC_MAGIC;
use crate::{FileAccess, FileFormat, OrcTail, WriterClock, blocking, unreadable};

/// The footer's length and the magic number.
const TAIL_BYTES: u64 = 8;
const LARGEST_FOOTER_BYTES: u64 = 256 << 20;

#[derive(Clone)]
pub struct Footer {
    /// A column that the file holds only NULLs in may have the type `Null`.
    pub columns: Fields,
    pub row_count: u64,
    pub format: FileFormat,
}

impl Footer {
    pub async fn read(files: &dyn FileAccess, file: &FileKey) -> Result<Self> {
        let read = async |range| Ok::<_, Error>(files.read(file, &[range]).await?.concat());
        let not_parquet = |file: &FileKey, cause: &dyn std::fmt::Display| {
            Error::external(format!(
                "cannot read {file} as Parquet or ORC: {cause}; \
                 remove it, or hide it with a name that starts with _"
            ))
        };
        let end = file.size.saturating_sub(TAIL_BYTES);
        let length = match *read(end..file.size).await? {
            [a, b, c, d, b'P', b'A', b'R', b'1'] => u64::from(u32::from_le_bytes([a, b, c, d])),
            [.., b'P', b'A', b'R', b'E'] => return Err(unreadable("encrypted Parquet files").context(file)),
            _ if read(0..file.size.min(ORC_MAGIC.len() as u64)).await? == ORC_MAGIC => {
                return Self::read_orc(files, file).await;
            }
            _ => return Err(not_parquet(file, &"it does not end with PAR1")),
        };
        if length > end.min(LARGEST_FOOTER_BYTES) {
            return Err(not_parquet(file, &format_args!("its footer claims {length} bytes")));
        }
        let (bytes, file) = (read(end - length..end).await?, file.clone());
        blocking(move || {
            let metadata =
                ParquetMetaDataReader::decode_metadata(&bytes).map_err(|error| not_parquet(&file, &error))?;
            let descriptor = metadata.file_metadata().schema_descr();
            // An embedded Arrow schema is left out: it differs between writers of the same Parquet types.
            let schema = parquet_to_arrow_schema(descriptor, None).map_err(|error| not_parquet(&file, &error))?;
            let is_zoned = WriterClock::of_parquet(metadata.file_metadata()).means_wall_clock;
            let int96 = if is_zoned { types::either_time() } else { types::instant() };
            let is_int96 = |leaf: &ColumnDescPtr| leaf.physical_type() == PhysicalType::INT96;
            let leaves: Vec<_> =
                descriptor.columns().iter().map(|leaf| is_int96(leaf).then(|| int96.clone())).collect();
            let columns = table_fields(schema.fields(), &mut leaves.into_iter());
            let row_counts = metadata.row_groups().iter().map(|group| group.num_rows().max(0) as u64);
            Ok(Self {
                columns: columns.map_err(|error| error.context(&file))?,
                row_count: row_counts.fold(0, u64::saturating_add),
                format: FileFormat::Parquet,
            })
        })
        .await
    }

    async fn read_orc(files: &dyn FileAccess, file: &FileKey) -> Result<Self> {
        let tail = OrcTail::read(files, file.clone()).await?;
        let columns = table_fields(&tail.fields, &mut Leaves::default()).map_err(|error| error.context(file))?;
        Ok(Self { columns, row_count: tail.row_count(), format: FileFormat::Orc(None) })
    }
}

/// For each Parquet column, its type in the table if it is INT96.
type Leaves = std::vec::IntoIter<Option<DataType>>;

fn table_fields(fields: &Fields, leaves: &mut Leaves) -> Result<Fields> {
    types::require_distinct_names(fields)?;
    fields.iter().map(|field| types::field(field.name(), table_type(field.data_type(), leaves))).collect()
}

fn table_type(file_type: &DataType, leaves: &mut Leaves) -> Result<DataType> {
    use DataType as T;
    if !file_type.is_nested()
        && let Some(Some(int96)) = leaves.next()
    {
        return Ok(int96);
    }
    let mut nested = |field: &Field| table_type(field.data_type(), leaves).map(unnamed);
    Ok(match file_type {
        T::Null | T::Boolean | T::Int8 | T::Int16 | T::Int32 | T::Int64 | T::Float32 | T::Float64 | T::Date32 => {
            file_type.clone()
        }
        T::UInt8 => T::Int16,
        T::UInt16 => T::Int32,
        T::UInt32 => T::Int64,
        T::UInt64 => T::Decimal128(20, 0),
        T::Float16 => T::Float32,
        T::Decimal128(precision, scale) | T::Decimal256(precision, scale) => types::decimal(*precision, *scale)?,
        T::Utf8 | T::Utf8View => T::Utf8View,
        T::Binary | T::BinaryView | T::FixedSizeBinary(_) => T::BinaryView,
        T::Time32(_) | T::Time64(_) => types::TIME,
        T::Timestamp(_, None) => types::WALL_CLOCK,
        T::Timestamp(..) => types::instant(),
        T::List(item) => types::list(nested(item)?),
        T::Map(entry, _) => match entry.data_type() {
            T::Struct(pair) if pair.len() == 2 => types::map(nested(&pair[0])?, nested(&pair[1])?),
            _ => return Err(types::unknown(file_type)),
        },
        T::Struct(fields) => T::Struct(table_fields(fields, leaves)?),
        T::Union(..) => return Err(types::unknown("uniontype")),
        _ => return Err(types::unknown(file_type)),
    })
}

/// Adds one more file's columns to those of the files before it, by name.
pub fn merge(merged: &mut Vec<Field>, more: &Fields) -> Result<()> {
    let positions: HashMap<String, usize> =
        merged.iter().enumerate().map(|(position, field)| (field.name().to_lowercase(), position)).collect();
    for field in more {
        match positions.get(&field.name().to_lowercase()) {
            Some(&position) => {
                let known = &mut merged[position];
                let data_type = common_type(known.data_type(), field.data_type());
                known.set_data_type(
                    data_type.map_err(|error| error.context(format_args!("column `{}`", field.name())))?,
                );
            }
            None => merged.push(Field::clone(field)),
        }
    }
    Ok(())
}

/// A type that holds every value of both, exactly.
fn common_type(earlier: &DataType, this: &DataType) -> Result<DataType> {
    use DataType as T;
    let common = |a: &Field, b: &Field| common_type(a.data_type(), b.data_type()).map(unnamed);
    let is_exact_in_double = |number: &T| number.is_floating() || matches!(number, T::Int8 | T::Int16 | T::Int32);
    Ok(match (earlier, this) {
        _ if earlier == this => this.clone(),
        (T::Null, other) | (other, T::Null) => other.clone(),
        (T::Timestamp(..), T::Timestamp(..)) if [earlier, this].contains(&&types::either_time()) => {
            types::either_time()
        }
        _ if earlier.is_integer() && this.is_integer() => {
            std::cmp::max_by_key(earlier, this, |t| t.primitive_width()).clone()
        }
        _ if is_exact_in_double(earlier) && is_exact_in_double(this) => T::Float64,
        (&T::Decimal128(p1, s1), &T::Decimal128(p2, s2)) => {
            let scale = s1.max(s2);
            types::decimal((p1 as i8 - s1).max(p2 as i8 - s2) + scale, scale)?
        }
        (T::List(a), T::List(b)) => types::list(common(a, b)?),
        (T::Map(a, _), T::Map(b, _)) => {
            T::Map(Field::clone(a).with_data_type(common_type(a.data_type(), b.data_type())?).into(), false)
        }
        (T::Struct(known), T::Struct(more)) => {
            let mut fields: Vec<Field> = known.iter().map(|field| Field::clone(field)).collect();
            merge(&mut fields, more)?;
            T::Struct(fields.into())
        }
        _ => {
            return Err(Error::invalid(format!(
                "its type is {this} here and {earlier} in an earlier file; rewrite the files with one type"
            )));
        }
    })
}

/// Gives a type to the columns that no file gave one.
pub fn with_nulls_as_text(field: Field) -> Field {
    let child = |field: &FieldRef| with_nulls_as_text(Field::clone(field));
    let data_type = match field.data_type() {
        DataType::Null => DataType::Utf8View,
        DataType::List(item) => types::list(child(item)),
        DataType::Map(entry, sorted) => DataType::Map(child(entry).into(), *sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(child).collect()),
        _ => return field,
    };
    field.with_data_type(data_type)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_widen_only_without_loss() {
        use DataType as T;
        let common = |a, b| common_type(&a, &b).ok();
        assert_eq!(common(T::Int64, T::Int16), Some(T::Int64));
        assert_eq!(common(T::Int32, T::Float32), Some(T::Float64));
        assert_eq!(common(T::Decimal128(10, 2), T::Decimal128(6, 4)), Some(T::Decimal128(12, 4)));
        let map = |value| types::map(unnamed(T::Utf8View), unnamed(value));
        assert_eq!(common(map(T::Null), map(T::Date32)), Some(map(T::Date32)));
        assert_eq!(common(T::Int64, T::Float64), None);
        assert_eq!(common(T::Decimal128(38, 0), T::Decimal128(2, 1)), None);
        assert_eq!(common(types::instant(), types::WALL_CLOCK), None);
    }
}
