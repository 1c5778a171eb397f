//! ORC's types as Arrow's.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, UnionFields, UnionMode};
use hydrofoil_conf::Result;
use orc_rust::proto::Type;
use orc_rust::proto::r#type::Kind;

use super::damaged_orc;
use crate::format::types;
use crate::{unreadable, with_field_id};

const DEEPEST_NESTING: usize = 64;

pub struct OrcColumn {
    /// The numbers that streams and statistics give it, and then all that is nested in it.
    pub ids: Range<usize>,
    pub kind: Kind,
    pub field: FieldRef,
    pub children: Vec<OrcColumn>,
}

pub(super) fn columns(types: &[Type]) -> Result<Vec<OrcColumn>> {
    let root = column(types, 0, "", DEEPEST_NESTING)?;
    if root.kind == Kind::Struct { Ok(root.children) } else { Err(unreadable("ORC files whose rows are not structs")) }
}

fn column(all: &[Type], id: usize, name: &str, depth: usize) -> Result<OrcColumn> {
    let malformed = || damaged_orc("its types do not form a tree");
    let stored = all.get(id).ok_or_else(malformed)?;
    let too_deep = || unreadable(format_args!("ORC types nested over {DEEPEST_NESTING} deep"));
    let (mut children, mut end) = (Vec::new(), id + 1);
    for (position, &child) in stored.subtypes.iter().enumerate() {
        if child as usize != end {
            return Err(malformed());
        }
        let name = stored.field_names.get(position).map_or("", String::as_str);
        let child = column(all, end, name, depth.checked_sub(1).ok_or_else(too_deep)?)?;
        end = child.ids.end;
        children.push(child);
    }
    let number = stored.kind.unwrap_or_default();
    let kind = Kind::try_from(number).map_err(|_| types::unknown(format_args!("number {number} of ORC")))?;
    let attribute = |key: &str| stored.attributes.iter().find(|pair| pair.key() == key).map(|pair| pair.value());
    let own = |child: &OrcColumn| Field::clone(&child.field);
    let data_type = match (kind, &children[..]) {
        (Kind::Boolean, []) => DataType::Boolean,
        (Kind::Byte, []) => DataType::Int8,
        (Kind::Short, []) => DataType::Int16,
        (Kind::Int, []) => DataType::Int32,
        (Kind::Long, []) if attribute("iceberg.long-type") == Some("TIME") => types::TIME,
        (Kind::Long, []) if attribute("spark.sql.catalyst.type") == Some("timestamp_ntz") => types::WALL_CLOCK,
        (Kind::Long, []) => DataType::Int64,
        (Kind::Float, []) => DataType::Float32,
        (Kind::Double, []) => DataType::Float64,
        (Kind::String | Kind::Varchar | Kind::Char, []) => DataType::Utf8View,
        (Kind::Binary, []) => DataType::BinaryView,
        (Kind::Date, []) => DataType::Date32,
        (Kind::Timestamp, []) => types::WALL_CLOCK,
        (Kind::TimestampInstant, []) => types::instant(),
        // Before Hive 0.13 decimals had no precision. This is the one that Hive then gave them.
        (Kind::Decimal, []) if stored.precision() == 0 => DataType::Decimal128(38, 18),
        (Kind::Decimal, []) => types::decimal(stored.precision(), stored.scale())?,
        (Kind::List, [item]) => types::list(own(item)),
        (Kind::Map, [key, value]) => types::map(own(key), own(value)),
        (Kind::Struct, members) if members.len() == stored.field_names.len() => {
            DataType::Struct(members.iter().map(own).collect())
        }
        // Only a statement that reads it is refused.
        (Kind::Union, _) => DataType::Union(UnionFields::empty(), UnionMode::Sparse),
        _ => return Err(malformed()),
    };
    let field_id = attribute("iceberg.id").and_then(|id| id.parse().ok());
    let field = field_id.into_iter().fold(Field::new(name, data_type, true), with_field_id);
    Ok(OrcColumn { ids: id..end, kind, field: Arc::new(field), children })
}
