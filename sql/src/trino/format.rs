//! `format`, for the conversions `%s`, `%d`, `%x` and `%f` of Java's patterns.

use arrow::datatypes::DataType;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::scalar;

use super::Type::*;
use super::casts::{java_text, text};
use super::{Trino, call, integer, refusal};
use crate::call::Call;
use crate::starrocks::operators::coalesce;
use crate::typed::Typed;

pub fn format(args: Call) -> Result<Typed> {
    let (mut rest, mut parts, mut next) = (args.constant(0), Vec::new(), 1..);
    while let Some((before, after)) = rest.split_once('%') {
        let length = after.find(|next: char| next.is_ascii_alphabetic() || next == '%').map_or(0, |at| at + 1);
        let specifier;
        (specifier, rest) = after.split_at(length);
        parts.push(Typed::text(before));
        parts.push(match specifier {
            "%" => Typed::text("%"),
            "n" => Typed::text("\n"),
            _ => {
                let (position, conversion) = match specifier.split_once('$') {
                    Some((position, conversion)) => {
                        (position.parse().ok().filter(|position| *position > 0), conversion)
                    }
                    None => (next.next(), specifier),
                };
                let value = position.and_then(|position: usize| args.args.get(position));
                let value = value.ok_or_else(|| Error::invalid(format!("format has no argument for %{specifier}")))?;
                converted(args.rules(), conversion, value.clone())?
            }
        });
    }
    parts.push(Typed::text(rest));
    Typed::call(scalar::concat(), parts)
}

fn converted(rules: Trino, conversion: &str, value: Typed) -> Result<Typed> {
    let own = value.sql_type();
    let refuse = || refusal(format_args!("format with %{conversion} of {own}"));
    let (options, letter) = conversion.split_at(conversion.len().saturating_sub(1));
    let (flags, sizes) = options.split_at(options.len() - options.trim_start_matches(['-', '+', '0', ',']).len());
    let (width, places) = sizes.split_once('.').map_or((sizes, None), |(width, places)| (width, Some(places)));
    let width = if width.is_empty() { 0 } else { width.parse::<u32>().map_err(|_| refuse())? };
    let places = places.map(|places| places.parse::<u8>().map_err(|_| refuse())).transpose()?;
    let is_plain = own.is_number() || matches!(own, Unknown | Boolean | Varchar(_) | Char(_) | Date);
    let digits = match (letter, places) {
        ("s", _) if is_plain && matches!(flags, "" | "-") => java_text(value)?,
        ("d", None) if own.is_integer() => text(value)?,
        ("x", None) if own.is_integer() && !flags.contains([',', '+']) => {
            call(scalar::lower_each_character(), [call(scalar::hex(), [value.cast(&DataType::Int64)])?])?
        }
        ("f", None | Some(..=18)) if own.is_float() || matches!(own, Decimal(..)) => {
            // The sign stays on a number that rounds to zero.
            let exact = if own == Real { value.cast(&DataType::Float64) } else { value };
            let is_negative =
                call(scalar::first_byte(), [text(exact.clone())?])?.expr.eq(Typed::literal(i32::from(b'-')).expr);
            let size = text(call(scalar::abs(), [rules.convert(exact, &Decimal(38, places.unwrap_or(6)))?])?)?;
            rules.case(vec![(is_negative, call(scalar::concat(), [Typed::text("-"), size.clone()])?)], Some(size))?
        }
        _ => return Err(refuse()),
    };
    let null = Typed::text(&"null"[..places.map_or(4, usize::from).min(4)]);
    let mut shown = coalesce(vec![digits, null])?;
    if let ("s", Some(length)) = (letter, places) {
        shown = call(scalar::substring(), [shown, integer(1), integer(length.into())])?;
    }
    if flags.is_empty() && width == 0 {
        return Ok(shown);
    }
    call(scalar::justified(), [shown, Typed::text(flags), integer(width.into())])
}
