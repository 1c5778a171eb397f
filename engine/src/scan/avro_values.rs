//! Avro records as columns of the table's types. Fields are found by name, ignoring case, at every depth.

use std::sync::Arc;

use apache_avro::Schema;
use apache_avro::schema::{RecordField, RecordSchema, ResolvedSchema};
use apache_avro::types::Value;
use datafusion::arrow::array::{
    ArrayRef, BinaryViewArray, BooleanArray, Date32Array, Decimal128Array, Float32Array, Float64Array, Int64Array,
    ListArray, MapArray, StringViewArray, StructArray, Time64MicrosecondArray, TimestampMicrosecondArray,
    new_null_array,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{DataType, Field};
pub(super) use hydrofoil_catalog::read_avro_value as read_value;
use hydrofoil_catalog::{ColumnBinding, WriterClock};
use hydrofoil_conf::{Error, Result};

use super::conform::conform;
use super::legacy_time::{corrected, is_either_time};

pub(super) struct AvroColumns<'a> {
    writer: &'a Schema,
    named: ResolvedSchema<'a>,
    /// The table's own schema, for its aliases and defaults.
    declared: Option<Box<Self>>,
    clock: WriterClock,
}

/// One value's schema in the writer's, and in the table's if there is one.
#[derive(Clone, Copy)]
struct Schemas<'s> {
    written: &'s Schema,
    declared: Option<&'s Schema>,
}

impl<'a> AvroColumns<'a> {
    /// `writer` is the schema that the records were decoded with.
    pub fn new(writer: &'a Schema) -> Result<Self> {
        let named = ResolvedSchema::try_from(writer);
        let named = named.map_err(|cause| Error::external(format!("bad Avro schema: {cause}")))?;
        Ok(Self { writer, named, declared: None, clock: WriterClock::default() })
    }

    pub fn read_with(self, declared: Option<&'a Schema>, clock: WriterClock) -> Result<Self> {
        Ok(Self { declared: declared.map(Self::new).transpose()?.map(Box::new), clock, ..self })
    }

    /// One field of each record. If the writer had no such field, it is its declared default, or else NULL.
    pub fn column(&self, records: &[&Value], wanted: &Field) -> Result<ArrayRef> {
        let records: Vec<_> = records.iter().map(|record| unless_null(record)).collect();
        let schemas = Schemas { written: self.writer, declared: self.declared.as_ref().map(|table| table.writer) };
        self.member(&records, self.concrete_pair(schemas, wanted)?, wanted)
    }

    fn member(&self, records: &[Option<&Value>], schemas: Schemas, wanted: &Field) -> Result<ArrayRef> {
        let Schema::Record(RecordSchema { fields, .. }) = schemas.written else {
            return Err(Error::unsupported("Avro data that is not made of records is not supported"));
        };
        let declared = match schemas.declared {
            Some(Schema::Record(record)) => position_of(&record.fields, wanted.name()).map(|at| &record.fields[at]),
            _ => None,
        };
        let mut names = [wanted.name()].into_iter().chain(declared.iter().flat_map(|field| &field.aliases).flatten());
        let Some(position) = names.find_map(|name| position_of(fields, name)) else {
            return match self.declared.as_ref().zip(declared) {
                Some((table, field)) => table.default(field, records.len(), wanted),
                None => Ok(new_null_array(wanted.data_type(), records.len())),
            };
        };
        let values = records.iter().map(|record| match record {
            Some(Value::Record(members)) => unless_null(&members.get(position)?.1),
            _ => None,
        });
        let schemas = Schemas { written: &fields[position].schema, declared: declared.map(|field| &field.schema) };
        self.array(&values.collect::<Vec<_>>(), schemas, wanted)
    }

    fn default(&self, field: &RecordField, rows: usize, wanted: &Field) -> Result<ArrayRef> {
        let json = field.default.clone().ok_or_else(|| misfit(wanted, "neither a value in this file nor a default"))?;
        if json.is_null() {
            return Ok(new_null_array(wanted.data_type(), rows));
        }
        let value = match (json, self.concrete(&field.schema, wanted)?) {
            // Each character of the default is one byte.
            (serde_json::Value::String(text), schema @ (Schema::Bytes | Schema::Fixed(_) | Schema::Decimal(_))) => {
                let bytes: Vec<u8> = text.chars().map(|character| character as u8).collect();
                if matches!(schema, Schema::Decimal(_)) { Value::Decimal(bytes.into()) } else { Value::Bytes(bytes) }
            }
            (json, schema) => Value::from(json)
                .resolve_schemata(schema, vec![self.writer])
                .map_err(|cause| misfit(wanted, format_args!("a wrong default ({cause})")))?,
        };
        self.array(&vec![unless_null(&value); rows], Schemas { written: &field.schema, declared: None }, wanted)
    }

    fn array(&self, values: &[Option<&Value>], schemas: Schemas, wanted: &Field) -> Result<ArrayRef> {
        let nulls = || Some(values.iter().map(Option::is_some).collect::<NullBuffer>());
        let schemas = self.concrete_pair(schemas, wanted)?;
        let inside = |written| Schemas {
            written,
            declared: match schemas.declared {
                Some(Schema::Array(array)) => Some(&array.items),
                Some(Schema::Map(map)) => Some(&map.types),
                _ => None,
            },
        };
        Ok(match (schemas.written, wanted.data_type()) {
            (Schema::Null, wanted) => new_null_array(wanted, values.len()),
            (Schema::Record(_), DataType::Struct(fields)) => {
                let members = fields.iter().map(|field| self.member(values, schemas, field));
                let members = members.collect::<Result<_>>()?;
                Arc::new(StructArray::try_new_with_length(fields.clone(), members, nulls(), values.len())?)
            }
            (Schema::Array(array), DataType::List(item)) => {
                let lists =
                    values.iter().map(|value| if let Some(Value::Array(items)) = value { &items[..] } else { &[] });
                let items: Vec<_> = lists.clone().flatten().map(unless_null).collect();
                let items = self.array(&items, inside(&array.items), item)?;
                let offsets = OffsetBuffer::from_lengths(lists.map(<[_]>::len));
                Arc::new(ListArray::try_new(Arc::clone(item), offsets, items, nulls())?)
            }
            (Schema::Map(map), DataType::Map(entry, is_sorted)) => {
                let DataType::Struct(pair) = entry.data_type() else {
                    return Err(Error::internal("a map without entries"));
                };
                let maps: Vec<_> = values.iter().map(|value| sorted_entries(*value)).collect();
                let keys: ArrayRef = Arc::new(StringViewArray::from_iter_values(maps.iter().flatten().map(|e| e.0)));
                let items: Vec<_> = maps.iter().flatten().map(|(_, value)| unless_null(value)).collect();
                let parts = vec![as_declared(&keys, &pair[0])?, self.array(&items, inside(&map.types), &pair[1])?];
                let entries = StructArray::try_new(pair.clone(), parts, None)?;
                let offsets = OffsetBuffer::from_lengths(maps.iter().map(Vec::len));
                Arc::new(MapArray::try_new(Arc::clone(entry), offsets, entries, nulls(), *is_sorted)?)
            }
            (schema, to) => {
                let stored = scalars(values, schema, wanted)?;
                as_declared(&corrected(&stored, &self.clock, is_either_time(to))?, wanted)?
            }
        })
    }

    fn concrete_pair<'s>(&'s self, schemas: Schemas<'s>, wanted: &Field) -> Result<Schemas<'s>> {
        let declared =
            self.declared.as_ref().zip(schemas.declared).map(|(table, schema)| table.concrete(schema, wanted));
        Ok(Schemas { written: self.concrete(schemas.written, wanted)?, declared: declared.transpose()? })
    }

    /// The schema of the values that are not NULL.
    fn concrete<'s>(&'s self, schema: &'s Schema, wanted: &Field) -> Result<&'s Schema> {
        match schema {
            Schema::Ref { name } => {
                self.named.get_names().get(name).copied().ok_or_else(|| misfit(wanted, "an undefined type"))
            }
            Schema::Union(union) => {
                let mut branches = union.variants().iter().filter(|branch| !matches!(branch, Schema::Null));
                match (branches.next(), branches.next()) {
                    (None, _) => Ok(&Schema::Null),
                    (Some(only), None) => self.concrete(only, wanted),
                    _ => Err(misfit(wanted, "a union of several types")),
                }
            }
            _ => Ok(schema),
        }
    }
}

fn position_of(fields: &[RecordField], name: &str) -> Option<usize> {
    let folded = || fields.iter().position(|field| field.name.eq_ignore_ascii_case(name));
    fields.iter().position(|field| field.name == name).or_else(folded)
}

fn unless_null(value: &Value) -> Option<&Value> {
    match value {
        Value::Null => None,
        Value::Union(_, branch) => unless_null(branch),
        _ => Some(value),
    }
}

/// The library loses a map's order, and every read must give the same one.
fn sorted_entries(value: Option<&Value>) -> Vec<(&String, &Value)> {
    let mut entries: Vec<_> = if let Some(Value::Map(map)) = value { map.iter().collect() } else { Vec::new() };
    entries.sort_unstable_by_key(|(key, _)| *key);
    entries
}

fn as_declared(array: &ArrayRef, wanted: &Field) -> Result<ArrayRef> {
    conform(array, wanted, &ColumnBinding::Name)
}

/// In the Arrow type that is nearest to the Avro one.
fn scalars(values: &[Option<&Value>], schema: &Schema, wanted: &Field) -> Result<ArrayRef> {
    macro_rules! gather {
        ($array:ty, $($pattern:pat => $value:expr),+) => {
            values
                .iter()
                .map(|value| match *value {
                    $(Some($pattern) if let Some(converted) = $value => Some(Some(converted)),)+
                    Some(_) => None,
                    None => Some(None),
                })
                .collect::<Option<$array>>()
                .ok_or_else(|| misfit(wanted, "a value of another type, or out of range"))?
        };
    }
    Ok(match schema {
        Schema::Boolean => Arc::new(gather!(BooleanArray, Value::Boolean(value) => Some(*value))),
        // A reader's logical type gives a plain number its meaning, and a reader without one sees the number.
        Schema::Int if *wanted.data_type() == DataType::Date32 => {
            Arc::new(gather!(Date32Array, Value::Int(days) => Some(*days)))
        }
        Schema::Long if is_either_time(wanted.data_type()) => Arc::new(
            gather!(TimestampMicrosecondArray, Value::Long(time) => time.checked_mul(1000)).with_timezone("UTC"),
        ),
        _ if wanted.data_type().is_integer() => Arc::new(gather!(Int64Array, value => number(value))),
        // Avro promotes integers to floats, even where that rounds them.
        Schema::Int | Schema::Long if *wanted.data_type() == DataType::Float32 => {
            Arc::new(gather!(Float32Array, value => number(value).map(|number| number as f32)))
        }
        Schema::Int | Schema::Long => Arc::new(gather!(Int64Array, value => number(value))),
        Schema::Float => Arc::new(gather!(Float32Array, Value::Float(value) => Some(*value))),
        Schema::Double => Arc::new(gather!(Float64Array, Value::Double(value) => Some(*value))),
        Schema::String | Schema::Enum(_) => {
            Arc::new(gather!(StringViewArray, Value::String(text) | Value::Enum(_, text) => Some(text)))
        }
        Schema::Uuid => Arc::new(gather!(StringViewArray, Value::Uuid(id) => Some(id.to_string()))),
        Schema::Bytes | Schema::Fixed(_) => {
            Arc::new(gather!(BinaryViewArray, Value::Bytes(bytes) | Value::Fixed(_, bytes) => Some(bytes)))
        }
        Schema::Decimal(decimal) if decimal.precision <= 38 => Arc::new(
            gather!(Decimal128Array, Value::Decimal(value) => unscaled(value))
                .with_precision_and_scale(38, decimal.scale as i8)?,
        ),
        Schema::Date => Arc::new(gather!(Date32Array, Value::Date(days) => Some(*days))),
        Schema::TimeMillis | Schema::TimeMicros => Arc::new(gather!(
            Time64MicrosecondArray,
            Value::TimeMillis(time) => Some(i64::from(*time) * 1000),
            Value::TimeMicros(time) => Some(*time)
        )),
        Schema::TimestampMillis | Schema::TimestampMicros | Schema::TimestampNanos => {
            Arc::new(gather!(TimestampMicrosecondArray, value => micros(value)).with_timezone("UTC"))
        }
        Schema::LocalTimestampMillis | Schema::LocalTimestampMicros | Schema::LocalTimestampNanos => {
            Arc::new(gather!(TimestampMicrosecondArray, value => micros(value)))
        }
        _ => {
            let kind = apache_avro::schema::SchemaKind::from(schema);
            return Err(misfit(wanted, format_args!("the type {}", format!("{kind:?}").to_lowercase())));
        }
    })
}

fn number(value: &Value) -> Option<i64> {
    match *value {
        Value::Int(number) | Value::Date(number) | Value::TimeMillis(number) => Some(number.into()),
        Value::Long(number)
        | Value::TimeMicros(number)
        | Value::TimestampMillis(number)
        | Value::TimestampMicros(number)
        | Value::TimestampNanos(number)
        | Value::LocalTimestampMillis(number)
        | Value::LocalTimestampMicros(number)
        | Value::LocalTimestampNanos(number) => Some(number),
        _ => None,
    }
}

fn micros(value: &Value) -> Option<i64> {
    match value {
        Value::TimestampMillis(time) | Value::LocalTimestampMillis(time) => time.checked_mul(1000),
        Value::TimestampNanos(time) | Value::LocalTimestampNanos(time) => Some(time.div_euclid(1000)),
        _ => number(value),
    }
}

pub(super) fn unscaled(decimal: &apache_avro::Decimal) -> Option<i128> {
    let bytes = Vec::<u8>::try_from(decimal).ok()?;
    let sign = if bytes.first().is_some_and(|first| *first >= 0x80) { -1 } else { 0 };
    bytes.iter().try_fold(sign, |number: i128, byte| number.checked_mul(256)?.checked_add((*byte).into()))
}

fn misfit(wanted: &Field, found: impl std::fmt::Display) -> Error {
    Error::external(format!(
        "column `{}` cannot be read as the table's {}: its Avro field has {found}; correct the table's schema or \
         rewrite the file",
        wanted.name(),
        hydrofoil_functions::type_name(wanted.data_type())
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_beyond_the_data_is_an_error_and_not_that_many_nulls() {
        let schema = Schema::parse_str(r#"{"type": "array", "items": ["null", "long"]}"#).unwrap();
        let count_of_1000 = [0xD0, 0x0F];
        assert!(read_value(&schema, &mut &[&count_of_1000[..], &[0; 1001]].concat()[..]).is_ok());
        let failure = read_value(&schema, &mut &count_of_1000[..]).unwrap_err();
        assert!(format!("{failure:?}").contains("ends inside a value"), "{failure:?}");
    }
}
