//! The statistics of a stripe that can be trusted for pruning. Those of floats cannot, since they skip NaN.

use datafusion::arrow::compute::kernels::cast_utils::parse_decimal;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Field};
use hydrofoil_catalog::{ColumnBounds, Datum, OrcColumn, OrcTail, TextLimit, WriterClock};
use orc_rust::proto::ColumnStatistics;
use orc_rust::proto::r#type::Kind;

/// The versions of the Java writer that mended its statistics: HIVE-8732, ORC-135 and ORC-517.
const MAXIMA_MENDED: u32 = 1;
const TIMESTAMPS_MENDED: u32 = 6;
const DECIMALS_MENDED: u32 = 7;

/// As values of the table's `field`, which `limit` cuts.
pub(super) fn of_stripe(
    statistics: &ColumnStatistics,
    tail: &OrcTail,
    stripe: usize,
    column: &OrcColumn,
    field: &Field,
    limit: TextLimit,
) -> ColumnBounds {
    let has = |fix: u32| tail.java_version.is_none_or(|version| version >= fix);
    if !has(MAXIMA_MENDED) || field.data_type().is_nested() {
        return ColumnBounds::default();
    }
    let number = |value: i64| Datum::Int(value.into());
    let extremes = || match (column.field.data_type(), field.data_type()) {
        (stored, wanted) if stored.is_integer() && wanted.is_integer() => {
            let known = statistics.int_statistics.as_ref()?;
            Some((known.minimum.map(number), known.maximum.map(number)))
        }
        (DataType::Date32, DataType::Date32) => {
            let known = statistics.date_statistics.as_ref()?;
            let unmoved = |day: i32| Some(day.into()).filter(|day| *day >= WriterClock::FIRST_GREGORIAN_DAY);
            Some((known.minimum.and_then(unmoved).map(number), known.maximum.and_then(unmoved).map(number)))
        }
        (DataType::Timestamp(..), DataType::Timestamp(..)) if has(TIMESTAMPS_MENDED) => {
            // They are in milliseconds, and writers disagree on whether their zone applies.
            const DAY_MICROS: i64 = 86_400_000_000;
            let known = statistics.timestamp_statistics.as_ref()?;
            let widened = |millis: Option<i64>, outwards: i64| {
                let micros = millis?.checked_mul(1000).filter(|micros| *micros >= WriterClock::YEAR_1900)?;
                micros.checked_add(outwards * DAY_MICROS).map(number)
            };
            Some((widened(known.minimum_utc, -1), widened(known.maximum_utc, 1)))
        }
        (DataType::Decimal128(_, stored), DataType::Decimal128(_, scale))
            if stored <= scale && has(DECIMALS_MENDED) =>
        {
            let known = statistics.decimal_statistics.as_ref()?;
            let parsed = |text: &Option<String>| {
                let plain = text.as_ref().filter(|text| !text.contains(['e', 'E']))?;
                parse_decimal::<Decimal128Type>(plain, 38, *scale).ok().map(Datum::Int)
            };
            Some((parsed(&known.minimum), parsed(&known.maximum)))
        }
        (DataType::Utf8View, DataType::Utf8View) => {
            let known = statistics.string_statistics.as_ref()?;
            let (min, max) = (known.minimum.as_ref().or(known.lower_bound.as_ref()), known.maximum.as_deref());
            let is_padded = column.kind == Kind::Char || matches!(limit, TextLimit::Char(_));
            Some((min.map(|min| lowest_text(min, is_padded, limit)), max.and_then(highest_text)))
        }
        _ => None,
    };
    let (min, max) = extremes().unwrap_or_default();
    let values = statistics.number_of_values;
    ColumnBounds {
        min,
        max,
        no_nulls: values == Some(tail.stripes[stripe].rows.into()) && statistics.has_null != Some(true),
        only_nulls: values == Some(0) && statistics.has_null == Some(true),
    }
}

/// Only ASCII counts, since bytes that are not UTF-8 are read as another character. Nor does what follows a NUL,
/// where the C++ writer stops comparing.
fn lowest_text(min: &str, is_padded: bool, limit: TextLimit) -> Datum {
    let most = if let TextLimit::Varchar(length) | TextLimit::Char(length) = limit { length } else { usize::MAX };
    let least = if is_padded { b'!' } else { 1 };
    let kept = min.bytes().take(most).take_while(|byte| (least..=0x7F).contains(byte)).count();
    Datum::Text(min[..kept].into())
}

fn highest_text(max: &str) -> Option<Datum> {
    if let Some((before, _)) = max.split_once('\0') {
        return highest_text(&format!("{before}\u{1}"));
    }
    if max.is_ascii() {
        return Some(Datum::Text(max.into()));
    }
    let (last, before) = max.as_bytes()[..max.bytes().take_while(u8::is_ascii).count()].split_last()?;
    Some(Datum::Text(format!("{}{}", &max[..before.len()], char::from(last + 1)).into()))
}
