//! Fits arrays, maps and structs, member by member. Text is JSON, with single quotes and bare keys allowed.

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::{SortOptions, filter};
use datafusion::arrow::datatypes::DataType;
use hydrofoil_conf::{Error, Result};
use hydrofoil_storage::ColumnType;

use super::fit::{self, Fitted, Fitting, Misfit, hidden_by, mismatch, shown};
use super::same_name;

/// A column taken apart, with its members not yet fitted.
struct Parts {
    /// The items; or the keys and the values; or each field.
    members: Vec<ArrayRef>,
    /// Where each row's members start.
    offsets: OffsetBuffer<i32>,
    nulls: Option<NullBuffer>,
    misfits: Vec<Misfit>,
}

pub(super) fn fit(source: &ArrayRef, to: &ColumnType, how: Fitting) -> Result<Fitted> {
    let types: Vec<&ColumnType> = match to {
        ColumnType::Array(item) => vec![item],
        ColumnType::Map(key, value) => vec![key, value],
        ColumnType::Struct(fields) => fields.iter().map(|(_, field)| field).collect(),
        _ => return Err(Error::internal("a flat type was taken for a nested one")),
    };
    let Parts { members, offsets, nulls, mut misfits } = match source.data_type() {
        DataType::Utf8View => parse(source, to, &types),
        _ => take_apart(source, to)?,
    };
    let row_of = |member: usize| {
        let row = offsets.partition_point(|offset| *offset as usize <= member).checked_sub(1)?;
        (row < source.len() && source.is_valid(row)).then_some(row)
    };
    let mut values = Vec::new();
    for (member, member_type) in members.iter().zip(types) {
        let fitted = fit::fit(member, member_type, how)?;
        misfits
            .extend(fitted.misfits.into_iter().filter_map(|found| Some(Misfit { row: row_of(found.row)?, ..found })));
        values.push(fitted.values);
    }
    let values: ArrayRef = match to.to_arrow() {
        DataType::List(item) => Arc::new(ListArray::try_new(item, offsets, values.remove(0), nulls)?),
        DataType::Struct(fields) => Arc::new(StructArray::try_new(fields, values, nulls)?),
        DataType::Map(entry, is_sorted) => {
            let DataType::Struct(pair) = entry.data_type() else { return Err(Error::internal("a map has no entries")) };
            // A NULL key cannot be held even in a row that is then refused.
            let has_key = datafusion::arrow::compute::is_not_null(&values[0])?;
            let keyless = (0..has_key.len()).filter(|entry| !has_key.value(*entry)).filter_map(row_of);
            misfits.extend(keyless.map(|row| Misfit { row, reason: "a map's key cannot be NULL".into() }));
            let repeating = rows_with_equal_members(&values[0], &offsets)?.filter(|row| source.is_valid(*row));
            misfits
                .extend(repeating.map(|row| Misfit { row, reason: format!("{} has a key twice", shown(source, row)) }));
            let kept = |row: &[i32]| has_key.slice(row[0] as usize, (row[1] - row[0]) as usize).true_count();
            let first = has_key.slice(0, offsets[0] as usize).true_count();
            let lengths = OffsetBuffer::<i32>::from_lengths(offsets.windows(2).map(kept));
            let entries = values.iter().map(|part| filter(part, &has_key)).collect::<Result<_, _>>()?;
            let entries = StructArray::try_new(pair.clone(), entries, None)?;
            let entries = entries.slice(first, lengths[source.len()] as usize);
            Arc::new(MapArray::try_new(entry, lengths, entries, nulls, is_sorted)?)
        }
        _ => return Err(mismatch(source.data_type(), to)),
    };
    Ok(Fitted { values, misfits }.tidy())
}

/// It takes fitted members, since two that were written differently can be equal.
fn rows_with_equal_members(members: &ArrayRef, offsets: &[i32]) -> Result<impl Iterator<Item = usize>> {
    let (compare, mut order) = (make_comparator(members, members, SortOptions::default())?, Vec::new());
    Ok((0..offsets.len() - 1).filter(move |&row| {
        order.clear();
        order.extend(offsets[row] as usize..offsets[row + 1] as usize);
        order.sort_unstable_by(|left, right| compare(*left, *right));
        order.windows(2).any(|pair| compare(pair[0], pair[1]).is_eq())
    }))
}

fn take_apart(source: &ArrayRef, to: &ColumnType) -> Result<Parts> {
    let (members, offsets) = match (source.data_type(), to) {
        (DataType::List(_), ColumnType::Array(_)) => {
            let list = source.as_list::<i32>();
            (vec![Arc::clone(list.values())], list.offsets().clone())
        }
        (DataType::Map(..), ColumnType::Map(..)) => {
            (source.as_map().entries().columns().to_vec(), source.as_map().offsets().clone())
        }
        (DataType::Struct(given), ColumnType::Struct(fields)) if given.len() == fields.len() => {
            let named = fields.iter().map(|(name, _)| given.iter().position(|field| same_name(field.name(), name)));
            let order = named.collect::<Option<Vec<_>>>().unwrap_or_else(|| (0..fields.len()).collect());
            let members = order.into_iter().map(|position| hidden_by(source, source.as_struct().column(position)));
            (members.collect::<Result<_>>()?, OffsetBuffer::from_repeated_length(1, source.len()))
        }
        (from, _) => return Err(mismatch(from, to)),
    };
    Ok(Parts { members, offsets, nulls: source.nulls().cloned(), misfits: Vec::new() })
}

type Member<'a> = Option<Cow<'a, str>>;

fn parse(source: &ArrayRef, to: &ColumnType, types: &[&ColumnType]) -> Parts {
    let mut members: Vec<_> = types.iter().map(|_| StringViewBuilder::new()).collect();
    let (mut lengths, mut misfits) = (Vec::new(), Vec::new());
    for (row, text) in source.as_string_view().iter().enumerate() {
        let read = text.and_then(|text| {
            let read = read_members(text.trim_ascii(), to);
            if read.is_none() {
                misfits.push(Misfit { row, reason: format!("{} is not a valid {to}", shown(source, row)) });
            }
            read
        });
        let absent = if matches!(to, ColumnType::Struct(_)) { types.len() } else { 0 };
        let read = read.unwrap_or_else(|| vec![None; absent]);
        lengths.push(read.len() / types.len());
        read.into_iter().enumerate().for_each(|(index, member)| members[index % types.len()].append_option(member));
    }
    let members = members.iter_mut().map(|texts| Arc::new(texts.finish()) as ArrayRef).collect();
    Parts { members, offsets: OffsetBuffer::from_lengths(lengths), nulls: source.nulls().cloned(), misfits }
}

/// The items; or each key and its value; or the fields in the type's order.
fn read_members<'a>(text: &'a str, to: &ColumnType) -> Option<Vec<Member<'a>>> {
    let listed = |open, close| match text.strip_prefix(open)?.strip_suffix(close)?.trim_ascii() {
        "" => Some(Vec::new()),
        inside => split(inside, b','),
    };
    let pair = |entry| <[&str; 2]>::try_from(split(entry, b':')?).ok();
    let mut members = Vec::new();
    match to {
        ColumnType::Array(item) => return listed('[', ']')?.into_iter().map(|text| member(text, item)).collect(),
        ColumnType::Map(key_type, value_type) => {
            for entry in listed('{', '}')? {
                let [key, value] = pair(entry)?;
                members.extend([member(key, key_type)?, member(value, value_type)?]);
            }
        }
        ColumnType::Struct(fields) => {
            members.resize(fields.len(), None);
            for entry in listed('{', '}')? {
                let [name, value] = pair(entry)?;
                let name = member(name, &ColumnType::String)??;
                let position = fields.iter().position(|(field, _)| same_name(field, &name))?;
                members[position] = member(value, &fields[position].1)?;
            }
        }
        _ => return None,
    }
    Some(members)
}

fn member<'a>(text: &'a str, to: &ColumnType) -> Option<Member<'a>> {
    Some(match text.as_bytes().first()? {
        _ if text.eq_ignore_ascii_case("null") => None,
        _ if *to == ColumnType::Json => Some(text.into()),
        b'"' => Some(serde_json::from_str::<String>(text).ok()?.into()),
        b'\'' => {
            let (mut rest, mut plain) = (text[1..].strip_suffix('\'')?.chars(), String::new());
            while let Some(character) = rest.next() {
                plain.push(match character {
                    '\\' => rest.next().filter(|escaped| matches!(escaped, '\\' | '\'' | '"'))?,
                    '\'' => return None,
                    other => other,
                });
            }
            Some(plain.into())
        }
        _ => Some(text.into()),
    })
}

/// At each `separator` outside quotes and brackets. `None` if those do not close.
fn split(text: &str, separator: u8) -> Option<Vec<&str>> {
    let (mut parts, mut start, mut depth, mut quote) = (Vec::new(), 0, 0_usize, None);
    let mut bytes = text.bytes().enumerate();
    while let Some((index, byte)) = bytes.next() {
        match (quote, byte) {
            (Some(_), b'\\') => drop(bytes.next()),
            (Some(open), _) => quote = (byte != open).then_some(open),
            (None, b'"' | b'\'') => quote = Some(byte),
            (None, b'[' | b'{') => depth += 1,
            (None, b']' | b'}') => depth = depth.checked_sub(1)?,
            (None, _) if byte == separator && depth == 0 => {
                parts.push(text[start..index].trim_ascii());
                start = index + 1;
            }
            _ => {}
        }
    }
    parts.push(text[start..].trim_ascii());
    (depth == 0 && quote.is_none()).then_some(parts)
}
