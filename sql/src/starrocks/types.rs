//! The types that CAST can name, and the casts that exist.

use arrow::datatypes::DataType;
use datafusion::sql::sqlparser::ast::{self, ArrayElemTypeDef, ExactNumberInfo, TimezoneInfo};
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::type_name;
use hydrofoil_functions::types::{DATETIME, TIME};

use crate::typed::Typed;

pub fn data_type(written: &ast::DataType) -> Result<DataType> {
    use ast::DataType::*;
    Ok(match written {
        Boolean | Bool => DataType::Boolean,
        TinyInt(_) => DataType::Int8,
        SmallInt(_) => DataType::Int16,
        Int(_) | Integer(_) => DataType::Int32,
        BigInt(_) | Signed | SignedInteger => DataType::Int64,
        Float(ExactNumberInfo::None) => DataType::Float32,
        Double(ExactNumberInfo::None) | DoublePrecision => DataType::Float64,
        Decimal(digits) | Numeric(digits) | Dec(digits) => match *digits {
            ExactNumberInfo::None => DataType::Decimal128(10, 0),
            ExactNumberInfo::Precision(precision @ 1..=38) => DataType::Decimal128(precision as u8, 0),
            ExactNumberInfo::PrecisionAndScale(precision @ 1..=38, scale @ 0..) if scale as u64 <= precision => {
                DataType::Decimal128(precision as u8, scale as i8)
            }
            _ => {
                return Err(Error::invalid(format!(
                    "{written} is not a type; use a precision of 1 to 38, and a scale within it"
                )));
            }
        },
        Char(_) | Varchar(_) | String(_) | Text => DataType::Utf8View,
        Binary(_) | Varbinary(_) => DataType::BinaryView,
        Date => DataType::Date32,
        Datetime(None | Some(6)) | Timestamp(None | Some(6), TimezoneInfo::None) => DATETIME,
        Time(None | Some(6), TimezoneInfo::None) => TIME,
        Array(ArrayElemTypeDef::AngleBracket(item)) => DataType::new_list(data_type(item)?, true),
        _ => {
            return Err(Error::unsupported(format!(
                "the type {written} is not supported; docs/sql.md lists the types"
            )));
        }
    })
}

/// `CAST(value AS written)`
pub fn written_cast(value: Typed, written: &ast::DataType) -> Result<Typed> {
    if *written == ast::DataType::JSON {
        return super::json::cast_to_json(value);
    }
    let value = super::json::cast_source(value)?;
    if !matches!(written, ast::DataType::Unsigned | ast::DataType::UnsignedInteger) {
        return cast(value, &data_type(written)?);
    }
    let number = cast(value, &DataType::Int64)?;
    let is_negative = Typed::boolean(number.expr.clone().lt(Typed::literal(0_i64).expr));
    let message = Typed::text("a negative number overflows UNSIGNED; cast it to SIGNED");
    Typed::call(hydrofoil_functions::scalar::unless(), vec![message, is_negative, number])
}

pub fn cast(value: Typed, to: &DataType) -> Result<Typed> {
    if can_cast(&value.data_type, to) {
        return Ok(value.cast(to));
    }
    Err(Error::invalid(format!("cannot use {} as {}", type_name(&value.data_type), type_name(to))))
}

fn can_cast(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let is_plain = |side: &DataType| side.is_numeric() || matches!(side, Boolean | Date32 | Timestamp(..) | Utf8View);
    match (from, to) {
        (Null, _) | (_, Utf8View) | (Utf8View, BinaryView | Time64(_)) | (Timestamp(..), Time64(_)) => true,
        (Boolean, Date32 | Timestamp(..)) => false,
        (List(from), List(to)) => can_cast(from.data_type(), to.data_type()),
        _ => from == to || is_plain(from) && is_plain(to),
    }
}
