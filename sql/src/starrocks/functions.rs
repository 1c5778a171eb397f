//! The scalar functions: each name, the arguments that it takes, and what it is built from.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::functions::{core, crypto, math, string, unicode};
use datafusion::functions_nested::make_array::make_array_udf;
use datafusion::logical_expr::{Operator, ScalarUDF};
use hydrofoil_conf::{Error, MYSQL_VERSION, Result};
use hydrofoil_functions::scalar::{self, Arithmetic};
use hydrofoil_functions::type_name;
use hydrofoil_functions::types::{MAX_PRECISION, decimal, decimal_shape};

use super::coercion::{condition, moment, number, unify};
use super::operators::{self, arithmetic, bitwise, case, coalesce, compare, widened};
use super::types::cast;
pub use crate::call::Call;
use crate::typed::{Typed, balanced};

/// What an argument is converted to.
#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Any,
    Text,
    Integer,
    Double,
    Number,
    Moment,
    /// A BITMAP or an HLL.
    Set,
    /// Anything else becomes those of its text.
    Bytes,
    Array,
    Map,
}

use Kind::*;

pub struct Signature {
    pub kinds: &'static [Kind],
    pub fewest: usize,
    pub most: usize,
}

pub const fn takes(kinds: &'static [Kind]) -> Signature {
    Signature { kinds, fewest: kinds.len(), most: kinds.len() }
}

impl Signature {
    pub const fn optional(self, count: usize) -> Self {
        Self { fewest: self.fewest - count, ..self }
    }

    /// The last argument may be repeated.
    pub const fn or_more(self) -> Self {
        Self { most: usize::MAX, ..self }
    }

    pub fn convert(&self, name: &str, args: Vec<Typed>) -> Result<Vec<Typed>> {
        if !(self.fewest..=self.most).contains(&args.len()) {
            let wanted = match (self.fewest, self.most) {
                (1, 1) => "1 argument".to_owned(),
                (fewest, usize::MAX) => format!("{fewest} or more arguments"),
                (fewest, most) if fewest == most => format!("{most} arguments"),
                (fewest, most) => format!("{fewest} to {most} arguments"),
            };
            return Err(Error::invalid(format!("{name} takes {wanted}, not {}", args.len())));
        }
        let kinds = self.kinds.iter().chain(self.kinds.last().into_iter().cycle());
        let convert = |(arg, kind): (Typed, &Kind)| match kind {
            Any => Ok(arg),
            Text => cast(arg, &DataType::Utf8View),
            Integer => cast(arg, &DataType::Int64),
            Double => cast(arg, &DataType::Float64),
            Number => number(arg),
            Moment => moment(arg),
            Set => super::composite::set(arg),
            Bytes => Ok(bytes_or_text(arg).cast(&DataType::BinaryView)),
            Array if arg.data_type.is_null() => Ok(arg.cast(&DataType::new_list(DataType::Null, true))),
            Array if matches!(arg.data_type, DataType::List(_)) => Ok(arg),
            Map if matches!(arg.data_type, DataType::Map(..)) => Ok(arg),
            Array | Map => {
                Err(Error::invalid(format!("cannot use {} as {kind:?}", type_name(&arg.data_type)).to_lowercase()))
            }
        };
        args.into_iter()
            .zip(kinds)
            .map(convert)
            .collect::<Result<_>>()
            .map_err(|error| error.context(format!("in {name}")))
    }
}

impl std::fmt::Display for Signature {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kinds = self.kinds.iter().enumerate().map(|(position, kind)| {
            let is_repeated = self.most == usize::MAX && position + 1 == self.kinds.len();
            format!("{kind:?}{}{}", if is_repeated { "..." } else { "" }, if position < self.fewest { "" } else { "?" })
        });
        f.write_str(&kinds.collect::<Vec<_>>().join(", ").to_lowercase())
    }
}

pub enum Meaning {
    Same(fn() -> Arc<ScalarUDF>),
    Built(fn(Call) -> Result<Typed>),
    /// It may take one lambda, besides the arguments of its signature.
    WithLambda(fn(Call) -> Result<Typed>),
}

use Meaning::*;

/// Its names, separated by spaces.
pub type Function = (&'static str, Signature, Meaning);

const CONDITIONS: &[Function] = &[
    ("coalesce", takes(&[Any]).or_more(), Built(|call| coalesce(call.args))),
    ("ifnull nvl", takes(&[Any, Any]), Built(|call| coalesce(call.args))),
    (
        "if",
        takes(&[Any, Any, Any]),
        Built(|mut call| case(vec![(condition(call.take())?, call.take())], Some(call.take()))),
    ),
    ("nullif", takes(&[Any, Any]), Built(null_if)),
    ("isnull", takes(&[Any]), Built(|mut call| Ok(Typed::boolean(call.take().expr.is_null())))),
    ("isnotnull", takes(&[Any]), Built(|mut call| Ok(Typed::boolean(call.take().expr.is_not_null())))),
    ("greatest", takes(&[Any]).or_more(), Built(|call| extreme(core::greatest(), call.args))),
    ("least", takes(&[Any]).or_more(), Built(|call| extreme(core::least(), call.args))),
];

const MATHEMATICS: &[Function] = &[
    ("abs", takes(&[Number]), Built(|mut call| Typed::call(scalar::abs(), vec![widened(call.take())]))),
    ("sign", takes(&[Number]), Same(scalar::sign)),
    ("round dround", takes(&[Number, Integer]).optional(1), Built(|call| to_places(scalar::round(), call))),
    ("truncate", takes(&[Number, Integer]), Built(|call| to_places(scalar::truncate(), call))),
    ("floor dfloor", takes(&[Number]), Built(|call| Ok(to_places(scalar::floor(), call)?.cast(&DataType::Int64)))),
    ("ceil ceiling dceil", takes(&[Number]), Built(|call| Ok(to_places(scalar::ceil(), call)?.cast(&DataType::Int64)))),
    ("mod fmod", takes(&[Any, Any]), Built(|mut call| arithmetic(Arithmetic::Remainder, call.take(), call.take()))),
    ("pmod", takes(&[Number, Number]), Built(positive_remainder)),
    ("sqrt dsqrt", takes(&[Double]), Same(scalar::sqrt)),
    ("cbrt", takes(&[Double]), Same(scalar::cbrt)),
    ("exp dexp", takes(&[Double]), Same(scalar::exp)),
    ("pow power dpow fpow", takes(&[Double, Double]), Same(scalar::power)),
    ("ln", takes(&[Double]), Same(scalar::ln)),
    ("log", takes(&[Double, Double]).optional(1), Built(logarithm)),
    ("log2", takes(&[Double]), Same(scalar::log2)),
    ("log10", takes(&[Double]), Same(scalar::log10)),
    ("sin", takes(&[Double]), Same(scalar::sin)),
    ("cos", takes(&[Double]), Same(scalar::cos)),
    ("tan", takes(&[Double]), Same(scalar::tan)),
    ("asin", takes(&[Double]), Same(scalar::asin)),
    ("acos", takes(&[Double]), Same(scalar::acos)),
    ("atan", takes(&[Double]), Same(scalar::atan)),
    ("atan2", takes(&[Double, Double]), Same(scalar::atan2)),
    ("degrees", takes(&[Double]), Same(scalar::degrees)),
    ("radians", takes(&[Double]), Same(scalar::radians)),
    ("pi", takes(&[]), Built(|_| Ok(Typed::literal(std::f64::consts::PI)))),
    ("e", takes(&[]), Built(|_| Ok(Typed::literal(std::f64::consts::E)))),
    ("rand random", takes(&[Integer]).optional(1), Built(random)),
    ("bitand", takes(&[Any, Any]), Built(|mut call| bitwise(Operator::BitwiseAnd, call.take(), call.take()))),
    ("bitor", takes(&[Any, Any]), Built(|mut call| bitwise(Operator::BitwiseOr, call.take(), call.take()))),
    ("bitxor", takes(&[Any, Any]), Built(|mut call| bitwise(Operator::BitwiseXor, call.take(), call.take()))),
];

const STRINGS: &[Function] = &[
    ("length", takes(&[Any]), Built(|mut call| Typed::call(scalar::byte_length(), vec![bytes_or_text(call.take())]))),
    ("char_length character_length", takes(&[Text]), Same(unicode::character_length)),
    ("lower lcase", takes(&[Text]), Same(string::lower)),
    ("upper ucase", takes(&[Text]), Same(string::upper)),
    ("trim", takes(&[Text, Text]).optional(1), Same(string::btrim)),
    ("ltrim", takes(&[Text, Text]).optional(1), Same(string::ltrim)),
    ("rtrim", takes(&[Text, Text]).optional(1), Same(string::rtrim)),
    ("concat", takes(&[Text]).or_more(), Same(scalar::concat)),
    ("concat_ws", takes(&[Text, Any]).or_more(), Built(concat_with_separator)),
    ("substr substring", takes(&[Text, Integer, Integer]).optional(1), Same(scalar::substring)),
    (
        "left strleft",
        takes(&[Text, Integer]),
        Built(|mut call| Typed::call(scalar::substring(), vec![call.take(), Typed::literal(1_i64), call.take()])),
    ),
    ("right strright", takes(&[Text, Integer]), Same(scalar::suffix)),
    ("locate", takes(&[Text, Text, Integer]).optional(1), Same(scalar::locate)),
    ("instr", takes(&[Text, Text]), Built(|call| Typed::call(scalar::locate(), call.args.into_iter().rev().collect()))),
    ("lpad", takes(&[Text, Integer, Text]).optional(1), Built(|call| pad(scalar::pad_left(), call))),
    ("rpad", takes(&[Text, Integer, Text]).optional(1), Built(|call| pad(scalar::pad_right(), call))),
    ("repeat", takes(&[Text, Integer]), Same(scalar::repeat)),
    ("space", takes(&[Integer]), Built(|mut call| Typed::call(scalar::repeat(), vec![Typed::text(" "), call.take()]))),
    ("replace", takes(&[Text, Text, Text]), Same(scalar::replace)),
    ("reverse", takes(&[Any]), Built(|call| Typed::call(unicode::reverse(), flat_texts(call.name, call.args)?))),
    ("starts_with", takes(&[Text, Text]), Same(string::starts_with)),
    ("ends_with", takes(&[Text, Text]), Same(string::ends_with)),
    ("find_in_set", takes(&[Text, Text]), Same(unicode::find_in_set)),
    ("substring_index", takes(&[Text, Text, Integer]), Same(unicode::substr_index)),
    ("split", takes(&[Text, Text]), Same(scalar::split)),
    ("split_part", takes(&[Text, Text, Integer]), Same(scalar::split_part)),
    ("ascii", takes(&[Text]), Same(scalar::first_byte)),
    ("hex", takes(&[Any]), Built(hex)),
    ("md5", takes(&[Any]), Built(|mut call| Typed::call(crypto::md5(), vec![bytes_or_text(call.take())]))),
    ("uuid", takes(&[]), Built(|call| volatile(string::uuid(), call))),
    ("regexp", takes(&[Text, Text]), Same(scalar::regexp_matches)),
    ("regexp_extract", takes(&[Text, Text, Integer]), Same(scalar::regexp_group)),
    ("regexp_extract_all", takes(&[Text, Text, Integer]), Same(scalar::regexp_groups)),
    ("regexp_replace", takes(&[Text, Text, Text]), Same(scalar::regexp_replace_all)),
];

const COLLECTIONS: &[Function] = &[
    ("array_length cardinality map_size", takes(&[Any]), Built(collection_size)),
    ("element_at", takes(&[Any, Any]), Built(|mut call| operators::subscript(call.take(), call.take()))),
];

const SESSION: &[Function] = &[
    (
        "database schema",
        takes(&[]),
        Built(|call| Ok(Typed::literal(ScalarValue::Utf8View(call.session().scope.database.clone())))),
    ),
    ("catalog", takes(&[]), Built(|call| Ok(Typed::text(&call.session().scope.catalog)))),
    (
        "user current_user session_user",
        takes(&[]),
        Built(|call| Ok(Typed::text(format!("'{}'@'%'", call.session().user)))),
    ),
    ("connection_id", takes(&[]), Built(|call| Ok(Typed::literal(i64::from(call.session().connection_id))))),
    (
        "last_query_id",
        takes(&[]),
        Built(|call| Ok(Typed::literal(ScalarValue::Utf8View(call.session().last_query_id.map(|id| id.to_string()))))),
    ),
    ("version", takes(&[]), Built(|_| Ok(Typed::text(MYSQL_VERSION)))),
    // Tools choose their SQL by the StarRocks release whose statements these are.
    ("current_version", takes(&[]), Built(|_| Ok(Typed::text("3.5.0-hydrofoil")))),
    ("sleep", takes(&[Double]), Built(|call| volatile(scalar::sleep(), call))),
];

pub const GROUPS: &[(&str, &[Function])] = &[
    ("Conditions", CONDITIONS),
    ("Mathematics", MATHEMATICS),
    ("Strings", STRINGS),
    ("Hashes, encodings and URLs", super::encodings::FUNCTIONS),
    ("Dates and times", super::time::FUNCTIONS),
    ("Arrays or maps", COLLECTIONS),
    ("Arrays, maps and lambdas", super::arrays::FUNCTIONS),
    ("Bitmaps, HLL and constructors", super::composite::FUNCTIONS),
    ("JSON", super::json::FUNCTIONS),
    ("The session", SESSION),
];

fn all() -> impl Iterator<Item = &'static Function> {
    GROUPS.iter().flat_map(|(_, functions)| *functions)
}

pub fn names() -> impl Iterator<Item = &'static str> {
    all().flat_map(|(names, ..)| names.split(' '))
}

/// `None` if there is no such function.
pub fn build(mut call: Call) -> Option<Result<Typed>> {
    let (_, signature, meaning) = all().find(|(names, ..)| names.split(' ').any(|known| known == call.name))?;
    if call.lambdas.len() > usize::from(matches!(meaning, WithLambda(_))) {
        return Some(Err(Error::invalid(format!("{} cannot take this lambda", call.name))));
    }
    Some(signature.convert(call.name, std::mem::take(&mut call.args)).and_then(|args| match meaning {
        Same(function) => Typed::call(function(), args),
        Built(build) | WithLambda(build) => build(Call { args, ..call }),
    }))
}

pub fn array(items: Vec<Typed>) -> Result<Typed> {
    Typed::call(make_array_udf(), unify(items)?)
}

fn volatile(function: Arc<ScalarUDF>, call: Call) -> Result<Typed> {
    call.is_repeatable.set(false);
    Typed::call(function, call.args)
}

fn random(call: Call) -> Result<Typed> {
    volatile(if call.args.is_empty() { math::random() } else { scalar::seeded_random() }, call)
}

fn null_if(mut call: Call) -> Result<Typed> {
    let value = call.take();
    let is_equal = compare(value.clone(), Operator::Eq, call.take())?;
    case(vec![(is_equal, Typed::literal(ScalarValue::Null))], Some(value))
}

/// DataFusion's `greatest` and `least` skip NULLs, where these give NULL.
pub fn extreme(function: Arc<ScalarUDF>, args: Vec<Typed>) -> Result<Typed> {
    let args = unify(args)?;
    let all_present = balanced(args.iter().map(|arg| arg.expr.clone().is_not_null()).collect(), Operator::And);
    case(vec![(all_present, Typed::call(function, args)?)], None)
}

/// It has the sign of the divisor.
fn positive_remainder(mut call: Call) -> Result<Typed> {
    let (dividend, divisor) = (call.take(), call.take());
    let rest = arithmetic(Arithmetic::Remainder, dividend, divisor.clone())?;
    let sign = |value: &Typed| Typed::call(scalar::sign(), vec![value.clone()]);
    let signs = arithmetic(Arithmetic::Multiply, sign(&rest)?, sign(&divisor)?)?;
    let moved = arithmetic(Arithmetic::Add, rest.clone(), divisor)?.cast(&rest.data_type);
    case(vec![(compare(signs, Operator::Lt, Typed::literal(0_i8))?, moved)], Some(rest))
}

fn logarithm(call: Call) -> Result<Typed> {
    Typed::call(if call.args.len() == 1 { scalar::ln() } else { scalar::logarithm() }, call.args)
}

/// A constant number of places becomes a decimal's scale. With none given, a double becomes a BIGINT.
fn to_places(function: Arc<ScalarUDF>, mut call: Call) -> Result<Typed> {
    let (has_places, value, places) = (call.args.len() == 2, call.take(), call.take_or(Typed::literal(0_i64)));
    let Some((precision, scale)) = decimal_shape(&value.data_type) else {
        let rounded = Typed::call(function, vec![value, places])?;
        return Ok(if has_places { rounded } else { rounded.cast(&DataType::Int64) });
    };
    let whole_digits = precision - scale + 1;
    let result_type = match places.value() {
        _ if value.data_type.is_integer() => DataType::Int64,
        Some(ScalarValue::Int64(Some(places))) => decimal(whole_digits, (*places).clamp(0, MAX_PRECISION.into()) as u8),
        _ => decimal(whole_digits, scale),
    };
    Ok(Typed::call(function, vec![value, places])?.cast(&result_type))
}

fn pad(function: Arc<ScalarUDF>, mut call: Call) -> Result<Typed> {
    Typed::call(function, vec![call.take(), call.take(), call.take_or(Typed::text(" "))])
}

fn bytes_or_text(value: Typed) -> Typed {
    if value.data_type == DataType::BinaryView { value } else { operators::text(value) }
}

fn hex(mut call: Call) -> Result<Typed> {
    let value = call.take();
    Typed::call(
        scalar::hex(),
        vec![if value.data_type.is_numeric() { value.cast(&DataType::Int64) } else { bytes_or_text(value) }],
    )
}

fn concat_with_separator(call: Call) -> Result<Typed> {
    Typed::call(string::concat_ws(), flat_texts(call.name, call.args)?)
}

/// For functions that mean something else on an array.
fn flat_texts(name: &str, args: Vec<Typed>) -> Result<Vec<Typed>> {
    match args.iter().find(|arg| arg.data_type.is_nested()) {
        Some(nested) => Err(Error::unsupported(format!("{name} of {} is not supported", type_name(&nested.data_type)))),
        None => Ok(args.into_iter().map(operators::text).collect()),
    }
}

fn collection_size(call: Call) -> Result<Typed> {
    match &call.args[0].data_type {
        DataType::List(_) | DataType::Map(..) | DataType::Null => Typed::call(scalar::collection_size(), call.args),
        other => Err(Error::invalid(format!("{} takes an array or a map, not {}", call.name, type_name(other)))),
    }
}
