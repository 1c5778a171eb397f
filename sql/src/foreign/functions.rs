//! The functions that a view may call, by engine and by the types of their arguments.

use arrow::datatypes::DataType::{self, *};
use hydrofoil_conf::Result;
use hydrofoil_conf::ViewEngine::{Hive, Spark};
use hydrofoil_functions::scalar;
use hydrofoil_functions::type_name;
use hydrofoil_functions::types::{DATETIME, decimal};

use super::Rules;
use super::types::{constant_integer, is_exact};
use crate::starrocks::literal::exactly_as;
use crate::typed::Typed;

/// Calls one of StarRocks' functions.
type Native<'a> = &'a dyn Fn(&str, Vec<Typed>) -> Result<Typed>;

impl Rules<'_> {
    /// Aggregate and window functions that are admitted keep their names.
    pub fn check_aggregate(&self, name: &str, args: &[Typed]) -> Result<()> {
        let types: Vec<_> = args.iter().map(|arg| &arg.data_type).collect();
        let is_same = match (name, types.as_slice()) {
            ("count", _) | ("row_number" | "rank" | "dense_rank", []) | ("ntile", [_]) => true,
            ("first_value" | "last_value", [_]) | ("lag" | "lead", [_] | [_, _]) => true,
            ("lag" | "lead", [value, _, default]) => self.alike([*value, *default])? == **value,
            ("count_if", [Boolean]) => true,
            ("min" | "max", [value]) => !value.is_nested(),
            ("sum", [value]) => is_exact(value) || **value == Float64,
            // The mean of decimals has another scale in each engine.
            ("avg" | "stddev_pop" | "var_pop", [value]) => value.is_integer() || **value == Float64,
            _ => false,
        };
        if is_same { Ok(()) } else { self.refuse_call(name, args) }
    }

    pub fn call(&self, name: &str, args: Vec<Typed>, native: Native) -> Result<Typed> {
        let types: Vec<DataType> = args.iter().map(|arg| arg.data_type.clone()).collect();
        for group in [Self::condition, Self::number, Self::string, Self::calendar] {
            if let Some(result) = group(self, name, &types, &args, native)? {
                return Ok(result);
            }
        }
        self.refuse_call(name, &args)
    }

    fn condition(&self, name: &str, types: &[DataType], args: &[Typed], native: Native) -> Result<Option<Typed>> {
        let results = match (name, types) {
            ("coalesce", _) | ("nullif" | "nvl" | "ifnull", [_, _]) => types,
            ("if", [Boolean, results @ ..]) if results.len() == 2 => results,
            // Spark's skip NULLs.
            ("greatest" | "least", [first, _, ..]) if !self.is(Spark) && !first.is_nested() => types,
            _ => return Ok(None),
        };
        let common = self.alike(results)?;
        if name == "nullif" {
            // Hive first converts the second value to the type of the first, so that nullif(0, 0.5) is NULL.
            let fits =
                common == types[0] || args[1].value().is_some_and(|value| exactly_as(value, &types[0]).is_some());
            if common.is_nested() || (self.is(Hive) && !fits) {
                return Ok(None);
            }
        }
        native(name, args.to_vec()).map(Some)
    }

    fn number(&self, name: &str, types: &[DataType], args: &[Typed], native: Native) -> Result<Option<Typed>> {
        let result_type = match (name, types) {
            ("abs", [value]) if is_exact(value) || *value == Float64 => value.clone(),
            ("floor" | "ceil" | "ceiling", [Decimal128(precision, scale)]) => decimal(precision - *scale as u8 + 1, 0),
            ("floor" | "ceil" | "ceiling", [Float64]) => Int64,
            // A double is left out, as Hive and Spark round its shortest text.
            ("round", [Decimal128(precision, scale), ..]) => {
                let Some(places @ 0..=38) = args.get(1).map_or(Some(0), constant_integer) else { return Ok(None) };
                decimal(precision - *scale as u8 + 1, (*scale).min(places as i8) as u8)
            }
            _ => return Ok(None),
        };
        Ok(Some(native(name, args.to_vec())?.cast(&result_type)))
    }

    fn string(&self, name: &str, types: &[DataType], args: &[Typed], native: Native) -> Result<Option<Typed>> {
        let at_least = |index: usize, least| args.get(index).is_none_or(|arg| constant_integer(arg) >= Some(least));
        let has_needle = args.get(1).and_then(Typed::constant_text).is_some_and(|needle| !needle.is_empty());
        let mut args = args.to_vec();
        Ok(Some(match (name, types) {
            ("length" | "char_length" | "character_length", [Utf8View]) => native("char_length", args)?,
            ("lower" | "upper" | "lcase" | "ucase" | "trim" | "ltrim" | "rtrim", [Utf8View]) => native(name, args)?,
            ("concat" | "concat_ws", [Utf8View, rest @ ..]) if rest.iter().all(|part| *part == Utf8View) => {
                native(name, args)?
            }
            // They differ on position 0, and on one before the start.
            ("substr" | "substring", [Utf8View, _] | [Utf8View, _, _]) if at_least(1, 1) && at_least(2, 0) => {
                if self.is(Hive) {
                    args[0] = Typed::call(scalar::without_surrogates(), vec![args[0].clone()])?;
                }
                native(name, args)?
            }
            ("replace", [Utf8View, Utf8View, Utf8View]) if has_needle => native(name, args)?,
            ("instr", [Utf8View, Utf8View]) if has_needle => native(name, args)?,
            _ => return Ok(None),
        }))
    }

    fn calendar(&self, name: &str, types: &[DataType], args: &[Typed], native: Native) -> Result<Option<Typed>> {
        let unit = args.first().and_then(Typed::constant_text).map(str::to_lowercase).unwrap_or_default();
        let is_calendar_unit = ["year", "quarter", "month", "week", "day"].contains(&unit.as_str());
        let args = args.to_vec();
        let result = match (name, types) {
            ("year" | "quarter" | "month" | "day" | "dayofmonth", [Date32 | Timestamp(..)])
            | ("hour" | "minute" | "second", [Timestamp(..)]) => native(name, args)?,
            ("date" | "to_date", [Date32 | Timestamp(..)]) => native(name, args)?,
            ("date" | "to_date", [Utf8View]) => self.convert(args[0].clone(), &Date32)?,
            ("current_date", []) => native(name, args)?,
            ("datediff", [Date32 | Timestamp(..), Date32 | Timestamp(..)]) => native(name, args)?,
            ("date_add" | "date_sub", [Date32, Int8 | Int16 | Int32]) => native(name, args)?.cast(&Date32),
            ("date_trunc", [Utf8View, Date32 | Timestamp(..)])
                if !self.is(Hive) && (is_calendar_unit || unit == "hour") =>
            {
                native(name, vec![args[0].clone(), args[1].clone().cast(&DATETIME)])?
            }
            _ => return Ok(None),
        };
        if types.contains(&DATETIME) || result.data_type == DATETIME || name == "current_date" {
            self.require_own_zone(name)?;
        }
        Ok(Some(result))
    }

    fn refuse_call<T>(&self, name: &str, args: &[Typed]) -> Result<T> {
        let types: Vec<_> = args.iter().map(|arg| type_name(&arg.data_type)).collect();
        self.refuse(format_args!("this call of {name}({})", types.join(", ")))
    }
}
