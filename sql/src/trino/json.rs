//! The functions of JSON, and its casts.

use datafusion::logical_expr::{Expr, Operator, lit};
use hydrofoil_conf::Result;
use hydrofoil_functions::scalar::{self, JsonStyle};

use super::Type::{self, *};
use super::casts::{cannot_cast, java_text, required, text, unless_null};
use super::functions::Function;
use super::types::VARCHAR;
use super::{Trino, call, unless};
use crate::call::Call;
use crate::nested::{self, transform};
use crate::starrocks::operators::{case, coalesce};
use crate::typed::Typed;

pub const FUNCTIONS: &[Function] = &[
    ("json_parse", "varchar", |mut call| parse(call.take())),
    ("json_format", "json", |mut call| call.take().held_as(&VARCHAR)),
    ("json_extract json_extract_scalar json_size", "varchar, varchar", extract),
    ("json_extract json_extract_scalar json_size", "json, varchar", extract),
    ("json_array_length is_json_scalar", "varchar", inspect),
    ("json_array_length is_json_scalar", "json", inspect),
    ("json_array_get", "varchar, bigint", array_item),
    ("json_array_get", "json, bigint", array_item),
    ("json_array_contains", "varchar, any", array_contains),
    ("json_array_contains", "json, any", array_contains),
];

pub fn parse(text: Typed) -> Result<Typed> {
    required(JsonStyle::Sorted.rewriter(), text, "this text is not JSON")?.held_as(&Json)
}

/// Its first character tells what kind of value it is.
fn starts_with(value: &Typed, characters: &str) -> Result<Expr> {
    let first = call(scalar::first_byte(), [value.clone()])?.expr;
    Ok(first.in_list(characters.bytes().map(|byte| lit(i32::from(byte))).collect(), false))
}

fn extract(args: Call) -> Result<Typed> {
    let found = || args.to(scalar::json_streamed_to());
    match args.name {
        "json_extract" => call(JsonStyle::Compact.rewriter(), [found()?])?.held_as(&Json),
        "json_size" => args.to(scalar::json_size()),
        _ => call(scalar::json_scalar(), [found()?])?.held_as(&Type::varchar(args.first_type().length())),
    }
}

fn items(text: Typed) -> Result<Typed> {
    call(scalar::json_items(), [call(scalar::parse_json(), [text])?])
}

fn inspect(mut args: Call) -> Result<Typed> {
    if args.name == "json_array_length" {
        return call(scalar::collection_size(), [items(args.take())?])?.held_as(&Bigint);
    }
    let value = required(scalar::parse_json(), args.take(), "this text is not JSON")?;
    Ok(Typed::boolean(Expr::Not(Box::new(starts_with(&value, "[{")?))))
}

/// Trino gives a string without its quotes here, though that is no JSON.
fn array_item(mut args: Call) -> Result<Typed> {
    let (items, index) = (items(args.take())?, args.take());
    let next = Typed::new(index.expr.clone() + lit(1_i64), index.data_type.clone());
    let position = case(vec![(index.expr.clone().lt(lit(0_i64)), index)], Some(next))?;
    let item = call(scalar::array_item_from_either_end(), [items, position])?;
    let nested = (starts_with(&item, "[{")?, call(JsonStyle::Compact.rewriter(), [item.clone()])?);
    case(vec![nested], Some(call(scalar::json_scalar(), [item])?))?.held_as(&Json)
}

fn array_contains(mut args: Call) -> Result<Typed> {
    let (rules, items, wanted) = (args.rules(), items(args.take())?, args.take());
    let (kind, to) = match wanted.sql_type() {
        Boolean => ("tf", Boolean),
        Varchar(_) => ("\"", VARCHAR),
        whole if whole.is_integer() => ("-0123456789", Bigint),
        number if number.is_number() => ("-0123456789", Double),
        other => return Err(cannot_cast(&other, &Json)),
    };
    let value = rules.convert(wanted.clone(), &to)?;
    let tests = transform(items, |item| {
        let mut is_of_kind = starts_with(&item, kind)?;
        if to == Double {
            is_of_kind = is_of_kind.and(is_fraction(&item)?);
        }
        let is_equal =
            rules.compare(rules.cast(call(scalar::json_scalar(), [item])?, &to, true)?, Operator::Eq, value)?;
        Ok(Typed::boolean(is_of_kind.and(is_equal).is_true()))
    })?;
    unless_null(&wanted, call(scalar::array_any(), [tests])?)
}

fn is_fraction(value: &Typed) -> Result<Expr> {
    Ok(call(scalar::regexp_matches(), [value.clone(), Typed::text("^-?[0-9]+[.eE]")])?.expr)
}

/// NULL stays NULL, except inside another value.
pub fn to_json(value: Typed, style: JsonStyle) -> Result<Typed> {
    match value.sql_type() {
        Boolean | Real | Double | Row(_) => nested::with_value(value, |value| written(value, style)),
        _ => written(value, style),
    }
}

fn written(value: Typed, style: JsonStyle) -> Result<Typed> {
    let own = value.sql_type();
    let space = if style == JsonStyle::Spaced { " " } else { "" };
    let inner = |value| {
        call(scalar::array_join(), [nested::alone(to_json(value, style)?)?, Typed::text(""), Typed::text("null")])
    };
    let quoted = |text| call(style.quoter(), [text]);
    let member = |name, value| call(scalar::concat(), [quoted(name)?, Typed::text(format!(":{space}")), inner(value)?]);
    let enclosed = |open: &str, parts, close: &str| {
        let joined = call(scalar::array_join(), [parts, Typed::text(format!(",{space}"))])?;
        call(scalar::concat(), [Typed::text(open), joined, Typed::text(close)])
    };
    match &own {
        Json | Unknown => Ok(value),
        Real | Double => {
            let digits = if style == JsonStyle::Spaced {
                value.clone().cast(&VARCHAR.arrow())
            } else {
                java_text(value.clone())?
            };
            case(vec![(call(scalar::is_finite(), [value])?.expr, digits.clone())], Some(quoted(digits)?))
        }
        _ if own == Boolean || own.is_number() => text(value),
        Timestamp(_) if style == JsonStyle::Spaced => quoted(value.cast(&VARCHAR.arrow())),
        Varchar(_) | Date | Timestamp(_) => quoted(text(value)?),
        Array(item) if item.is_integer() && space.is_empty() => Ok(value.cast(&VARCHAR.arrow())),
        Array(_) => {
            let items = transform(value, |item| to_json(item, style))?;
            let joined = call(scalar::array_join(), [items, Typed::text(format!(",{space}")), Typed::text("null")])?;
            call(scalar::concat(), [Typed::text("["), joined, Typed::text("]")])
        }
        Map(key, _) if key.is_number() || matches!(**key, Boolean | Varchar(_) | Unknown) => {
            let named =
                nested::transform_entries(value, |mut pair| Ok(vec![java_text(pair.remove(0))?, pair.remove(0)]))?;
            let declared = named.sql_type();
            let sorted = call(scalar::map_sorted(), [named])?.declared_as(declared);
            let members = transform(nested::entries(sorted)?, |entry| {
                member(nested::field_at(&entry, 0)?, nested::field_at(&entry, 1)?)
            });
            enclosed("{", members?, "}")
        }
        Row(names) => {
            let members = names.iter().zip(nested::fields(&value)?);
            let members = members.map(|((name, _), field)| member(Typed::text(name.as_deref().unwrap_or("")), field));
            unless_null(
                &value,
                enclosed("{", crate::starrocks::functions::array(members.collect::<Result<_>>()?)?, "}")?,
            )
        }
        _ => Err(cannot_cast(&own, &Json)),
    }?
    .held_as(&Json)
}

pub fn from_json(rules: Trino, value: Typed, to: &Type) -> Result<Typed> {
    let expecting = |kinds: &str, result| {
        let is_wrong = Expr::Not(Box::new(starts_with(&value, &format!("{kinds}n"))?));
        unless(is_wrong, &format!("cannot cast this JSON to {to}"), result)
    };
    let inside = |function| call(function, [value.clone()])?.held_as(&Type::array(Json));
    let names = || call(scalar::json_member_names(), [value.clone()]);
    match to {
        Array(item) => expecting("[", transform(inside(scalar::json_items())?, |value| rules.convert(value, item))?),
        Map(key, item) => {
            let pairs = transform(nested::zip(vec![names()?, inside(scalar::json_member_values())?])?, |pair| {
                let (name, value) = (nested::field_at(&pair, 0)?, nested::field_at(&pair, 1)?);
                nested::row(vec![rules.convert(name, key)?, rules.convert(value, item)?])
            })?;
            expecting("{", nested::map_of(scalar::map_from_unique_entries(), pairs)?)
        }
        Row(fields) => {
            let (items, values) = (inside(scalar::json_items())?, inside(scalar::json_member_values())?);
            let names = transform(names()?, |name| call(scalar::lower_each_character(), [name]))?;
            let field = |(position, (name, to)): (i64, &(Option<String>, Type))| {
                let name = Typed::text(name.as_deref().unwrap_or_default().to_lowercase());
                let named = call(
                    scalar::array_item(),
                    [values.clone(), call(scalar::array_position(), [names.clone(), name])?],
                )?;
                rules.convert(coalesce(vec![named, nested::item(items.clone(), position)?])?.declared_as(Json), to)
            };
            let row = nested::row((1..).zip(fields).map(field).collect::<Result<_>>()?)?;
            let is_uneven = call(scalar::collection_size(), [items.clone()])?.expr.not_eq(lit(fields.len() as i32));
            let row = unless(is_uneven, &format!("cannot cast a JSON array of another length to {to}"), row)?;
            expecting("[{", case(vec![(starts_with(&value, "[{")?, row)], None)?)
        }
        _ if to.is_number() || matches!(to, Boolean | Varchar(_)) => {
            let written = call(scalar::json_scalar(), [value.clone()])?;
            let by_way_of = |own: &Type| rules.convert(rules.convert(written.clone(), own)?, to);
            let fraction = if matches!(to, Decimal(..)) { &VARCHAR } else { &Double };
            let whole = if *to == Boolean { &Double } else { &VARCHAR };
            let branches = vec![
                (starts_with(&value, "tf")?, by_way_of(&Boolean)?),
                (starts_with(&value, "\"")?, by_way_of(&VARCHAR)?),
                (is_fraction(&value)?, by_way_of(fraction)?),
            ];
            expecting("tf\"-0123456789", case(branches, Some(by_way_of(whole)?))?)
        }
        _ => Err(cannot_cast(&Json, to)),
    }
}
