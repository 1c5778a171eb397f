//! Timestamps: seconds from the start of 2015 on the writer's clocks, and nanoseconds.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, TimestampMicrosecondArray};
use datafusion::arrow::datatypes::TimestampMicrosecondType;
use hydrofoil_catalog::{OrcColumn, WriterClock};
use hydrofoil_conf::Result;
use hydrofoil_functions::scalar::instant_of;
use orc_rust::proto::stream::Kind as Stream;
use orc_rust::proto::r#type::Kind;

use super::column::misfit;
use super::runs::{Integers, Sign};
use super::stripe::Streams;
use crate::scan::legacy_time::{corrected, java_zone};

const SECOND_MICROS: i64 = 1_000_000;
const YEAR_2015_SECONDS: i64 = 1_420_070_400;

pub(super) struct Timestamps {
    seconds: Integers,
    nanoseconds: Integers,
    /// The instant that `seconds` count from.
    epoch_seconds: i64,
    clock: WriterClock,
    is_instant: bool,
    refuses_nanoseconds: bool,
}

impl Timestamps {
    pub fn new(column: &OrcColumn, streams: &Streams) -> Result<Self> {
        let is_instant = column.kind == Kind::TimestampInstant;
        let zone = streams.writer_zone().filter(|zone| !is_instant && !["UTC", "GMT", "Etc/UTC"].contains(zone));
        let epoch_seconds = match zone {
            Some(zone) => {
                instant_of(YEAR_2015_SECONDS * SECOND_MICROS, java_zone(zone)?).ok_or_else(misfit)? / SECOND_MICROS
            }
            None => YEAR_2015_SECONDS,
        };
        Ok(Self {
            seconds: streams.integers(column, Stream::Data, Sign::Zigzag)?,
            nanoseconds: streams.integers(column, Stream::Secondary, Sign::Unsigned)?,
            epoch_seconds,
            clock: WriterClock {
                julian_instants: streams.tail.is_julian,
                zone: zone.map(str::to_owned),
                means_wall_clock: zone.is_some(),
                has_legacy_offsets: streams.tail.java_version.is_some(),
                ..WriterClock::default()
            },
            is_instant,
            refuses_nanoseconds: streams.refuses_nanoseconds,
        })
    }

    pub fn take(&mut self, count: usize) -> Result<ArrayRef> {
        let mut times = self.seconds.take(count)?;
        for (time, stored) in times.iter_mut().zip(self.nanoseconds.take(count)?) {
            let nanoseconds = with_zeros(stored).ok_or_else(misfit)?;
            if self.refuses_nanoseconds && nanoseconds % 1000 != 0 {
                return Err(crate::scan::nanoseconds::refusal());
            }
            *time = microseconds(time.saturating_add(self.epoch_seconds), nanoseconds).ok_or_else(misfit)?;
        }
        let instants: ArrayRef = Arc::new(TimestampMicrosecondArray::from(times).with_timezone("UTC"));
        let times = corrected(&instants, &self.clock, self.clock.means_wall_clock)?;
        let times = times.as_primitive::<TimestampMicrosecondType>().clone();
        Ok(Arc::new(times.with_timezone_opt(self.is_instant.then_some("UTC"))))
    }
}

fn with_zeros(stored: i64) -> Option<i64> {
    // The three low bits count the zeros that were dropped, less one.
    const FACTORS: [i64; 8] = [1, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];
    (stored >> 3).checked_mul(FACTORS[(stored & 7) as usize])
}

fn microseconds(seconds: i64, nanoseconds: i64) -> Option<i64> {
    // Writers round a time's milliseconds towards zero, which before 1970 is up.
    let seconds = seconds.checked_sub((seconds < 0 && nanoseconds >= 1_000_000).into())?;
    let fraction = Some(nanoseconds.div_euclid(1000)).filter(|micros| micros.abs() < SECOND_MICROS)?;
    seconds.checked_mul(SECOND_MICROS)?.checked_add(fraction)
}
