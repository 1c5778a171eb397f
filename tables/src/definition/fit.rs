//! Converts values for a column, and says which do not fit. Nothing is clipped, wrapped or made NULL unreported.

use std::sync::Arc;

use chrono::Timelike;
use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::array::*;
use datafusion::arrow::compute::{cast, nullif};
use datafusion::arrow::datatypes::*;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::parse::{self, Digits};
use hydrofoil_functions::scalar::MICROS_PER_DAY;
use hydrofoil_functions::sets::{is_bitmap, is_hll};
use hydrofoil_functions::text::write_value;
use hydrofoil_functions::types::{is_lossless, power_of_ten};
use hydrofoil_functions::{cast_array, type_name};
use hydrofoil_storage::{Column, ColumnType};

use super::fit_nested;

const SHOWN_CHARACTERS: usize = 60;

#[derive(Debug)]
pub struct Fitted {
    /// Of the column's type. The value in a row that does not fit has no meaning.
    pub values: ArrayRef,
    /// In order, and at most one for each row.
    pub misfits: Vec<Misfit>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Misfit {
    /// From 0.
    pub row: usize,
    pub reason: String,
}

/// How values are read for a column.
#[derive(Debug, Clone, Copy, Default)]
pub struct Fitting {
    /// For text that gives a time in another zone. Without one, such text does not fit.
    pub zone: Option<Tz>,
    pub loss: Loss,
}

/// Which digits of a value may go.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Loss {
    /// For stored values, of which there is no other copy.
    None,
    /// Those that a float has no room for, or only approximates.
    #[default]
    Floats,
    /// Also those of a time, past the microsecond.
    FloatsAndTimes,
}

/// Why one value does not fit.
#[derive(Clone, Copy)]
enum Flaw {
    Unreadable,
    Range,
    Fraction,
    TimeOfDay,
    Zone,
    Digits,
}

impl Fitted {
    /// Fails on the first row that does not fit.
    pub fn all(self) -> Result<ArrayRef> {
        self.misfits.into_iter().next().map_or(Ok(self.values), |misfit| Err(Error::invalid(misfit.reason)))
    }

    fn whole(values: ArrayRef) -> Self {
        Self { values, misfits: Vec::new() }
    }

    pub(super) fn tidy(mut self) -> Self {
        self.misfits.sort_by_key(|misfit| misfit.row);
        self.misfits.dedup_by_key(|misfit| misfit.row);
        self
    }
}

pub(crate) fn fit_column(column: &Column, source: &ArrayRef, how: Fitting) -> Result<Fitted> {
    let place = || format!("column `{}`", column.name);
    let mut fitted = fit(source, &column.column_type, how).map_err(|error| error.context(place()))?;
    let refuses_null = column.is_not_null && !column.is_auto_increment();
    if let Some(nulls) = fitted.values.nulls().filter(|nulls| refuses_null && nulls.null_count() > 0) {
        let rows = (0..nulls.len()).filter(|row| nulls.is_null(*row));
        fitted.misfits.extend(rows.map(|row| Misfit { row, reason: "NULL is not allowed, as it is NOT NULL".into() }));
    }
    for misfit in &mut fitted.misfits {
        misfit.reason = format!("{}: {}", place(), misfit.reason);
    }
    Ok(fitted.tidy())
}

/// An array of one value.
pub(crate) fn fit_text(column: &Column, text: &str, how: Fitting) -> Result<ArrayRef> {
    fit_column(column, &(Arc::new(StringViewArray::from_iter_values([text])) as ArrayRef), how)?.all()
}

pub(super) fn fit(source: &ArrayRef, to: &ColumnType, how: Fitting) -> Result<Fitted> {
    let mut fitted = fit_rounding_floats(source, to, how)?;
    let (from, wanted) = (source.data_type(), to.to_arrow());
    let may_round = wanted.is_numeric() && (from.is_floating() || wanted.is_floating()) && !is_lossless(from, &wanted);
    if may_round && how.loss == Loss::None {
        let (before, after) =
            (cast_array(source, &DataType::Utf8View)?, cast_array(&fitted.values, &DataType::Utf8View)?);
        let pairs = before.as_string_view().iter().zip(after.as_string_view()).enumerate();
        let differs = |(before, after): (Option<&str>, Option<&str>)| {
            before != after && before.and_then(Digits::read) != after.and_then(Digits::read)
        };
        let changed = pairs.filter(|(_, pair)| differs(*pair));
        fitted.misfits.extend(changed.map(|(row, _)| misfit(source, row, to, Flaw::Digits)));
        return Ok(fitted.tidy());
    }
    Ok(fitted)
}

fn fit_rounding_floats(source: &ArrayRef, to: &ColumnType, how: Fitting) -> Result<Fitted> {
    use DataType::*;
    let (from, wanted) = (source.data_type(), to.to_arrow());
    match (from, &wanted) {
        _ if source.logical_null_count() == source.len() => Ok(Fitted::whole(new_null_array(&wanted, source.len()))),
        (Utf8 | LargeUtf8, _) => fit(&cast(source, &Utf8View)?, to, how),
        (Binary | LargeBinary | FixedSizeBinary(_), _) => fit(&cast(source, &BinaryView)?, to, how),
        (BinaryView, BinaryView) => Ok(check_bytes(source, to)),
        _ if matches!(to, ColumnType::Bitmap | ColumnType::Hll) => {
            let function = if *to == ColumnType::Hll { "hll_hash" } else { "to_bitmap or bitmap_hash" };
            Err(Error::invalid(format!("cannot store {} as {to}; convert it with {function}", type_name(from))))
        }
        (BinaryView, _) => {
            let texts = source.as_binary_view().iter().map(|bytes| str::from_utf8(bytes?).ok());
            let texts: ArrayRef = Arc::new(texts.collect::<StringViewArray>());
            let mut fitted = fit(&texts, to, how)?;
            let lost = (0..source.len()).filter(|row| source.is_valid(*row) && texts.is_null(*row));
            fitted.misfits.extend(lost.map(|row| Misfit { row, reason: "the bytes are not UTF-8 text".into() }));
            Ok(fitted.tidy())
        }
        (_, List(_) | Map(..) | Struct(_)) => fit_nested::fit(source, to, how),
        (Utf8View, Utf8View) => Ok(check_bytes(source, to)),
        (Utf8View, BinaryView) => Ok(check_bytes(&cast(source, &BinaryView)?, to)),
        (Utf8View, _) => Ok(from_text(source, to, false, how)),
        (_, Utf8View) => fit(&cast_array(source, &Utf8View)?, to, how),
        _ if from.is_nested() => Err(mismatch(from, to)),
        _ if is_lossless(from, &wanted) => Ok(Fitted::whole(cast(source, &wanted)?)),
        (_, Float32 | Float64) if from.is_numeric() => {
            let doubles = cast(source, &Float64)?;
            if wanted == Float64 {
                return Ok(Fitted::whole(doubles));
            }
            let doubles = doubles.as_primitive::<Float64Type>();
            Ok(convert::<Float32Type>(source, to, |row| narrow_float(doubles.value(row))))
        }
        _ if from.is_integer() && wanted.is_integer() => {
            let values = cast(source, &wanted)?;
            let rows = if values.null_count() > source.null_count() { source.len() } else { 0 };
            let lost = (0..rows).filter(|row| source.is_valid(*row) && values.is_null(*row));
            Ok(Fitted { misfits: lost.map(|row| misfit(source, row, to, Flaw::Range)).collect(), values })
        }
        (Decimal128(_, from_scale), Decimal128(precision, scale)) if from_scale == scale => {
            let numbers = source.as_primitive::<Decimal128Type>();
            Ok(convert::<Decimal128Type>(source, to, |row| within(numbers.value(row), *precision)))
        }
        // A float only approximates its digits, so it is rounded to a decimal's.
        _ => Ok(from_text(&cast_array(source, &Utf8View)?, to, from.is_floating(), how)),
    }
}

pub(super) fn mismatch(from: &DataType, to: &ColumnType) -> Error {
    Error::invalid(format!("cannot store {} as {to}", type_name(from)))
}

fn check_bytes(source: &ArrayRef, to: &ColumnType) -> Fitted {
    let mut misfits = Vec::new();
    let mut refuse =
        |row, cause: String| misfits.push(Misfit { row, reason: format!("{} {cause}", shown(source, row)) });
    match to {
        ColumnType::Char(most) | ColumnType::Varchar(most) | ColumnType::Varbinary(most) => {
            let views =
                source.as_string_view_opt().map_or_else(|| source.as_binary_view().views(), |text| text.views());
            for (row, bytes) in views.iter().map(|view| *view as u32).enumerate() {
                if bytes > *most && source.is_valid(row) {
                    refuse(row, format!("has {bytes} bytes, which is too long for {to}"));
                }
            }
        }
        ColumnType::Json => {
            for (row, text) in source.as_string_view().iter().enumerate() {
                if let Some(Err(cause)) = text.map(serde_json::from_str::<serde::de::IgnoredAny>) {
                    refuse(row, format!("is not JSON: {cause}"));
                }
            }
        }
        ColumnType::Bitmap | ColumnType::Hll => {
            let is_valid = if *to == ColumnType::Hll { is_hll } else { is_bitmap };
            for (row, bytes) in source.as_binary_view().iter().enumerate() {
                if bytes.is_some_and(|bytes| !is_valid(bytes)) {
                    misfits.push(Misfit { row, reason: format!("the bytes are not a valid {to}") });
                }
            }
        }
        _ => {}
    }
    Fitted { values: Arc::clone(source), misfits }
}

fn from_text(source: &ArrayRef, to: &ColumnType, rounds: bool, how: Fitting) -> Fitted {
    let texts = source.as_string_view();
    let text = |row| texts.value(row);
    match to.to_arrow() {
        DataType::Int8 => convert::<Int8Type>(source, to, |row| integer(text(row))),
        DataType::Int16 => convert::<Int16Type>(source, to, |row| integer(text(row))),
        DataType::Int32 => convert::<Int32Type>(source, to, |row| integer(text(row))),
        DataType::Int64 => convert::<Int64Type>(source, to, |row| integer(text(row))),
        DataType::Float32 => convert::<Float32Type>(source, to, |row| narrow_float(double(text(row))?)),
        DataType::Float64 => convert::<Float64Type>(source, to, |row| double(text(row))),
        DataType::Decimal128(precision, scale) => {
            convert::<Decimal128Type>(source, to, |row| within(unscaled(text(row), scale as u8, rounds)?, precision))
        }
        DataType::Date32 => convert::<Date32Type>(source, to, |row| date(text(row), how)),
        DataType::Timestamp(..) => convert::<TimestampMicrosecondType>(source, to, |row| moment(text(row), how)),
        DataType::Time64(_) => convert::<Time64MicrosecondType>(source, to, |row| {
            let time = parse::time(text(row)).ok_or(Flaw::Unreadable)?;
            if !time.nanosecond().is_multiple_of(1000) && how.loss != Loss::FloatsAndTimes {
                return Err(Flaw::Fraction);
            }
            (time - chrono::NaiveTime::MIN).num_microseconds().ok_or(Flaw::Unreadable)
        }),
        DataType::Boolean => {
            let Fitted { values, misfits } =
                convert::<Int8Type>(source, &ColumnType::Tinyint, |row| boolean(text(row)));
            let misfits = misfits.iter().map(|found| misfit(source, found.row, to, Flaw::Unreadable)).collect();
            Fitted {
                values: Arc::new(BooleanArray::from_unary(values.as_primitive::<Int8Type>(), |bit| bit == 1)),
                misfits,
            }
        }
        wanted => {
            let rows = (0..source.len()).filter(|row| source.is_valid(*row));
            let misfits = rows.map(|row| misfit(source, row, to, Flaw::Unreadable)).collect();
            Fitted { values: new_null_array(&wanted, source.len()), misfits }
        }
    }
}

fn convert<T: ArrowPrimitiveType>(
    source: &ArrayRef,
    to: &ColumnType,
    read: impl Fn(usize) -> Result<T::Native, Flaw>,
) -> Fitted {
    let (nulls, mut misfits) = (source.nulls(), Vec::new());
    let value = |row| match nulls.is_some_and(|nulls| nulls.is_null(row)) {
        true => T::Native::default(),
        false => read(row).unwrap_or_else(|flaw| {
            misfits.push(misfit(source, row, to, flaw));
            T::Native::default()
        }),
    };
    let values: Vec<_> = (0..source.len()).map(value).collect();
    let values = PrimitiveArray::<T>::new(values.into(), nulls.cloned()).with_data_type(to.to_arrow());
    Fitted { values: Arc::new(values), misfits }
}

#[cold]
fn misfit(source: &ArrayRef, row: usize, to: &ColumnType, flaw: Flaw) -> Misfit {
    let value = shown(source, row);
    let reason = match flaw {
        Flaw::Unreadable => format!("{value} is not a valid {to}"),
        Flaw::Range => format!("{value} is out of range for {to}"),
        Flaw::Fraction if matches!(to, ColumnType::Datetime | ColumnType::Time) => {
            format!("{value} has digits past the microsecond; CAST it to {to} to drop them")
        }
        Flaw::Zone => format!("{value} names a time zone; write the local time"),
        Flaw::Digits => format!("{value} would lose digits as {to}; round it first, or choose another type"),
        Flaw::Fraction => format!("{value} has more decimal places than {to}; round it first"),
        Flaw::TimeOfDay => format!("{value} has a time of day, which {to} would lose; take its date() first"),
    };
    Misfit { row, reason }
}

/// In quotes, and cut short.
pub(super) fn shown(values: &ArrayRef, row: usize) -> String {
    let mut text = Vec::new();
    write_value(values, row, &mut text);
    let text = String::from_utf8_lossy(&text);
    match text.char_indices().nth(SHOWN_CHARACTERS) {
        _ if values.is_null(row) => text.into_owned(),
        Some((end, _)) => format!("'{}...'", &text[..end]),
        None => format!("'{text}'"),
    }
}

fn integer<T: TryFrom<i128>>(text: &str) -> Result<T, Flaw> {
    unscaled(text, 0, false)?.try_into().map_err(|_| Flaw::Range)
}

fn unscaled(text: &str, scale: u8, rounds: bool) -> Result<i128, Flaw> {
    if let Some(number) = plain_number(text.as_bytes(), scale) {
        return Ok(number);
    }
    match Digits::read(text).ok_or(Flaw::Unreadable)?.unscaled(scale).ok_or(Flaw::Range)? {
        (_, false) if !rounds || scale == 0 => Err(Flaw::Fraction),
        (number, _) => Ok(number),
    }
}

/// The usual spelling, such as `-12.50`, in one pass.
fn plain_number(text: &[u8], scale: u8) -> Option<i128> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    if digits.len() > 18 || scale > 18 || !digits.last()?.is_ascii_digit() {
        return None;
    }
    let (mut number, mut point) = (0_i64, None);
    for (index, byte) in digits.iter().enumerate() {
        match byte {
            b'0'..=b'9' => number = number * 10 + i64::from(byte - b'0'),
            b'.' if point.is_none() => point = Some(index),
            _ => return None,
        }
    }
    let places = point.map_or(0, |point| digits.len() - point - 1) as u8;
    let number = i128::from(number) * power_of_ten(scale.checked_sub(places)?);
    Some(if digits.len() < text.len() { -number } else { number })
}

fn within(unscaled: i128, precision: u8) -> Result<i128, Flaw> {
    if unscaled.unsigned_abs() < power_of_ten(precision) as u128 { Ok(unscaled) } else { Err(Flaw::Range) }
}

fn double(text: &str) -> Result<f64, Flaw> {
    match text.trim_ascii().parse::<f64>() {
        Ok(number) if number.is_finite() => Ok(number),
        Ok(_) if Digits::read(text).is_some() => Err(Flaw::Range),
        _ => Err(Flaw::Unreadable),
    }
}

fn narrow_float(number: f64) -> Result<f32, Flaw> {
    Some(number as f32).filter(|narrow| narrow.is_finite() || !number.is_finite()).ok_or(Flaw::Range)
}

fn boolean(text: &str) -> Result<i8, Flaw> {
    match (integer(text), parse::boolean(text)) {
        (Ok(bit @ (0 | 1)), _) => Ok(bit),
        (Err(Flaw::Unreadable), Some(word)) => Ok(word.into()),
        _ => Err(Flaw::Unreadable),
    }
}

fn moment(text: &str, how: Fitting) -> Result<i64, Flaw> {
    // Without a year of four digits first, `10/11/12` could be any of three days.
    if !matches!(text.trim_ascii_start().bytes().take_while(u8::is_ascii_digit).count(), 4 | 8 | 14) {
        return Err(Flaw::Unreadable);
    }
    let written = parse::written_time(text).ok_or(Flaw::Unreadable)?;
    if written.is_cut && how.loss != Loss::FloatsAndTimes {
        return Err(Flaw::Fraction);
    }
    let local = match written.offset {
        None => written.wall_clock,
        Some(_) => written.in_zone(&how.zone.ok_or(Flaw::Zone)?).ok_or(Flaw::Range)?,
    };
    Ok(local.and_utc().timestamp_micros())
}

fn date(text: &str, how: Fitting) -> Result<i32, Flaw> {
    // The usual spelling, without a search for its parts.
    if let [a, b, c, d, b'-', e, f, b'-', g, h] = *text.as_bytes()
        && let digits @ [a, b, c, d, e, f, g, h] =
            [a, b, c, d, e, f, g, h].map(|digit| u32::from(digit.wrapping_sub(b'0')))
        && digits.iter().all(|digit| *digit < 10)
    {
        let date = chrono::NaiveDate::from_ymd_opt((a * 1000 + b * 100 + c * 10 + d) as i32, e * 10 + f, g * 10 + h);
        return Ok(date.ok_or(Flaw::Unreadable)?.to_epoch_days());
    }
    let micros = moment(text, how)?;
    if micros % MICROS_PER_DAY == 0 { Ok((micros / MICROS_PER_DAY) as i32) } else { Err(Flaw::TimeOfDay) }
}

/// NULL wherever `parent` is, since reading a member does not look at its struct.
pub(super) fn hidden_by(parent: &dyn Array, member: &ArrayRef) -> Result<ArrayRef> {
    match parent.nulls().filter(|_| !member.data_type().is_null()) {
        Some(nulls) => Ok(nullif(member, &BooleanArray::new(!nulls.inner(), None))?),
        None => Ok(Arc::clone(member)),
    }
}
