//! Scalar functions. They give NULL for a NULL argument, unless they are `strict_in` only the first few.
//!
//! In the comments here, text is `Utf8View`, an integer is `Int64`, and a moment is a date or a wall-clock time.

#[macro_use]
mod kernel;

mod arithmetic;
mod array;
pub(crate) mod calendar;
mod characters;
mod checksum;
mod collection;
mod division;
mod encoding;
mod events;
mod foreign;
mod ieee;
mod java_pattern;
mod joda;
mod json;
mod json_document;
mod json_text;
mod lambda;
mod map;
mod math;
mod pattern;
mod pick;
mod seeded;
mod set;
mod sleep;
mod strict_cast;
mod strict_math;
mod string;
mod subquery;
mod summary;
mod time;
mod time_format;
mod url;

pub use arithmetic::{Arithmetic, multiply};
pub use array::*;
pub use calendar::{MICROS_PER_DAY, Unit, instant as instant_of, wall_clock as wall_clock_of};
pub use characters::*;
pub use checksum::*;
pub use collection::*;
pub(crate) use division::by_units;
pub use encoding::*;
pub use events::*;
pub use foreign::*;
pub use ieee::*;
pub use java_pattern::*;
pub use joda::*;
pub use json::*;
pub use json_text::*;
pub(crate) use kernel::Kernel;
pub use lambda::*;
pub use map::*;
pub use math::*;
pub use pattern::*;
pub use pick::*;
pub(crate) use seeded::Seeded;
pub use seeded::seeded_random;
pub use set::*;
pub use sleep::sleep;
pub use strict_cast::*;
pub use strict_math::*;
pub use string::*;
pub use subquery::*;
pub use summary::*;
pub use time::*;
pub use time_format::*;
pub use url::*;
