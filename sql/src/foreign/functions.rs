//! The functions that a view may call, by engine and by the types of their arguments.

use arrow::datatypes::DataType::{self, *};
use hydrofoil_conf::Result;
use hydrofoil_conf::ViewEngine::{Hive, Spark, Trino};
use hydrofoil_functions::scalar;
use hydrofoil_functions::type_name;
use hydrofoil_functions::types::{DATETIME, decimal};

use super::Rules;
use super::types::{constant_integer, is_exact};
use crate::starrocks::literal::exactly_as;
use crate::typed::Typed;

/// What Java takes for white space.
const TRINO_SPACES: &str = "\t\n\u{b}\u{c}\r\u{1c}\u{1d}\u{1e}\u{1f} \u{1680}\u{2000}\u{2001}\u{2002}\u{2003}\u{2004}\
    \u{2005}\u{2006}\u{2008}\u{2009}\u{200a}\u{2028}\u{2029}\u{205f}\u{3000}";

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
            ("floor" | "ceil" | "ceiling", [Float64]) => {
                if self.is(Trino) {
                    Float64
                } else {
                    Int64
                }
            }
            // A double is left out, as Hive and Spark round its shortest text.
            ("round", [Decimal128(precision, scale), ..]) => {
                let Some(places @ 0..=38) = args.get(1).map_or(Some(0), constant_integer) else { return Ok(None) };
                let is_kept = self.is(Trino) && args.len() == 2;
                decimal(precision - *scale as u8 + 1, if is_kept { *scale } else { (*scale).min(places as i8) } as u8)
            }
            _ => return Ok(None),
        };
        Ok(Some(native(name, args.to_vec())?.cast(&result_type)))
    }

    fn string(&self, name: &str, types: &[DataType], args: &[Typed], native: Native) -> Result<Option<Typed>> {
        let is_trino = self.is(Trino);
        let at_least = |index: usize, least| args.get(index).is_none_or(|arg| constant_integer(arg) >= Some(least));
        let has_needle = args.get(1).and_then(Typed::constant_text).is_some_and(|needle| !needle.is_empty());
        let mut args = args.to_vec();
        Ok(Some(match (name, types) {
            ("length" | "char_length" | "character_length", [Utf8View]) => self.count(native("char_length", args)?),
            ("lower", [Utf8View]) if is_trino => Typed::call(scalar::lower_each_character(), args)?,
            ("upper", [Utf8View]) if is_trino => Typed::call(scalar::upper_each_character(), args)?,
            ("trim" | "ltrim" | "rtrim", [Utf8View]) if is_trino => {
                native(name, [args, vec![Typed::text(TRINO_SPACES)]].concat())?
            }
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
            ("instr" | "strpos", [Utf8View, Utf8View]) if has_needle => self.count(native("instr", args)?),
            _ => return Ok(None),
        }))
    }

    fn calendar(&self, name: &str, types: &[DataType], args: &[Typed], native: Native) -> Result<Option<Typed>> {
        let (is_trino, is_hive) = (self.is(Trino), self.is(Hive));
        let unit = args.first().and_then(Typed::constant_text).map(str::to_lowercase).unwrap_or_default();
        let is_calendar_unit = ["year", "quarter", "month", "week", "day"].contains(&unit.as_str());
        let args = args.to_vec();
        let result = match (name, types) {
            ("year" | "quarter" | "month" | "day" | "dayofmonth", [Date32 | Timestamp(..)])
            | ("hour" | "minute" | "second", [Timestamp(..)]) => self.count(native(name, args)?),
            ("date" | "to_date", [Date32 | Timestamp(..)]) => native(name, args)?,
            ("date" | "to_date", [Utf8View]) => self.convert(args[0].clone(), &Date32)?,
            ("current_date", []) => native(name, args)?,
            ("datediff", [Date32 | Timestamp(..), Date32 | Timestamp(..)]) => native(name, args)?,
            ("date_add" | "date_sub", [Date32, Int8 | Int16 | Int32]) => native(name, args)?.cast(&Date32),
            ("date_add", [Utf8View, Int32 | Int64, Date32]) if is_trino && is_calendar_unit => {
                native(name, args.into_iter().rev().collect())?.cast(&Date32)
            }
            ("date_diff", [Utf8View, Date32, Date32]) if is_trino && unit == "day" => {
                self.count(native("datediff", args.into_iter().skip(1).rev().collect())?)
            }
            ("date_trunc", [Utf8View, Date32]) if is_trino && is_calendar_unit => native(name, args)?,
            ("date_trunc", [Utf8View, Date32 | Timestamp(..)]) if !is_hive && (is_calendar_unit || unit == "hour") => {
                native(name, vec![args[0].clone(), args[1].clone().cast(&DATETIME)])?
            }
            _ => return Ok(None),
        };
        // Trino takes the date from the reader's session.
        if types.contains(&DATETIME) || result.data_type == DATETIME || (name == "current_date" && !is_trino) {
            self.require_own_zone(name)?;
        }
        Ok(Some(result))
    }

    /// In the engine's type for a length, a position or a part of a date.
    fn count(&self, value: Typed) -> Typed {
        value.cast(if self.is(Trino) { &Int64 } else { &Int32 })
    }

    fn refuse_call<T>(&self, name: &str, args: &[Typed]) -> Result<T> {
        let types: Vec<_> = args.iter().map(|arg| type_name(&arg.data_type)).collect();
        self.refuse(format_args!("this call of {name}({})", types.join(", ")))
    }
}
