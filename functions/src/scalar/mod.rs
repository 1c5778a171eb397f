//! Scalar functions. All of them give NULL for a NULL argument.
//!
//! In the comments here, text is `Utf8View`, an integer is `Int64`, and a moment is a date or a wall-clock time.

#[macro_use]
mod kernel;

mod arithmetic;
pub(crate) mod calendar;
mod collection;
mod foreign;
mod json;
mod math;
mod pattern;
mod set;
mod sleep;
mod string;
mod subquery;
mod summary;
mod time;
mod time_format;

pub use arithmetic::{Arithmetic, multiply};
pub use calendar::{MICROS_PER_DAY, Unit, instant as instant_of, wall_clock as wall_clock_of};
pub use collection::*;
pub use foreign::*;
pub use json::*;
pub use math::*;
pub use pattern::*;
pub use set::*;
pub use sleep::sleep;
pub use string::*;
pub use subquery::*;
pub use summary::*;
pub use time::*;
pub use time_format::*;
