//! Division of decimals' unscaled values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Decimal128Array};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::i256;

use super::arithmetic::{narrow, product, quotient};
use super::kernel::{Arguments, Values};
use crate::types::{decimal_shape, power_of_ten};

type Decimals = Values<ScalarBuffer<i128>>;

/// Of numbers below 2^51. Doubles divide several at a time, and their quotient then has the right whole part.
#[inline(always)]
fn small_quotient(dividend: i64, divisor: i64) -> i64 {
    // Added to a whole number, it leaves that number in the low bits.
    const SHIFT: f64 = (3_u64 << 51) as f64;
    (((dividend as f64 / divisor as f64).trunc() + SHIFT).to_bits() as i64).wrapping_sub(SHIFT.to_bits() as i64)
}

/// `combine` takes the whole `unit`s in each value, and the rest. The values have at most 18 digits.
#[inline(always)]
pub(crate) fn by_units(decimals: &Decimal128Array, unit: i64, combine: impl Fn(i64, i64) -> i64) -> Decimal128Array {
    let result = move |value: i64, units: i64| i128::from(combine(units, value.wrapping_sub(units.wrapping_mul(unit))));
    let values = decimals.values().iter().map(|value| *value as i64);
    let mut results = vec![0; decimals.len()];
    let places = results.iter_mut().zip(values);
    match decimals.precision() {
        ..=15 => {
            crate::vectorised!(places.for_each(|(place, value)| *place = result(value, small_quotient(value, unit))))
        }
        _ => places.for_each(|(place, value)| *place = result(value, value / unit)),
    }
    Decimal128Array::new(results.into(), decimals.nulls().cloned())
}

/// Scales a dividend up and divides it, rounding halves away from zero.
pub(super) struct RoundedDivision {
    factor: i256,
    /// The types keep the scaled dividend and the divisor within 64 bits, with room to round.
    is_narrow: bool,
}

impl RoundedDivision {
    pub fn new((dividend_digits, divisor_digits): (u8, u8), added_places: u8) -> Self {
        let factor = i256::from_i128(10).wrapping_pow(added_places.into());
        Self { factor, is_narrow: divisor_digits.max(dividend_digits + added_places) <= 18 }
    }

    /// All rows at once, unless one has a zero divisor, or a number that is too large for that or for the result's type.
    pub fn of_small(&self, args: &Arguments, (dividends, divisors): (&Decimals, &Decimals)) -> Option<ArrayRef> {
        let (factor, (digits, _)) =
            (self.factor.as_i128() as i64, decimal_shape(&args.result_type).filter(|_| self.is_narrow)?);
        let words = |values: &Decimals| match values.as_slice() {
            [constant] => vec![*constant as i64; args.rows],
            all => crate::vectorised!(all.iter().map(|value| *value as i64).collect()),
        };
        let (mut quotients, divisors, bound) = (words(dividends), words(divisors), power_of_ten(digits.min(15)) as u64);
        let pairs = quotients.iter_mut().zip(&divisors);
        let is_unfit = crate::vectorised!(pairs.fold(false, |is_unfit, (place, &divisor)| {
            let scaled = place.wrapping_mul(factor).wrapping_add((divisor / 2).abs() * place.signum());
            *place = small_quotient(scaled, divisor);
            is_unfit
                | (divisor == 0)
                | ((scaled.unsigned_abs() | divisor.unsigned_abs()) >> 51 > 0)
                | (place.unsigned_abs() >= bound)
        }));
        let quotients = (!is_unfit).then(|| quotients.into_iter().map(i128::from).collect())?;
        Some(Arc::new(Decimal128Array::new(quotients, args.nulls.clone()).with_data_type(args.result_type.clone())))
    }

    /// Half the divisor, added away from zero, makes the truncating division round.
    #[inline(always)]
    pub fn of(&self, dividend: i128, divisor: i128) -> Option<i128> {
        if self.is_narrow {
            let (scaled, divisor) = (dividend as i64 * self.factor.as_i128() as i64, divisor as i64);
            return (scaled + (divisor / 2).abs() * scaled.signum()).checked_div(divisor).map(i128::from);
        }
        let half = (divisor / 2).abs() * dividend.signum();
        match self.factor.to_i128().and_then(|factor| product(dividend, factor)) {
            Some(scaled) => Some(quotient(scaled + half, divisor)),
            None => {
                let scaled = i256::from_i128(dividend).checked_mul(self.factor)?.checked_add(i256::from_i128(half))?;
                narrow(scaled.checked_div(i256::from_i128(divisor))?)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    #[test]
    fn doubles_give_the_quotient_of_integers() {
        let mut random = rand::rngs::StdRng::seed_from_u64(1);
        for _ in 0..100_000 {
            let divisor = (random.random_range(1..1_i64 << 51) >> random.random_range(0..51)).max(1);
            // Next to a multiple is where rounding could cross a whole number.
            let near = random.random_range(-(1_i64 << 51) + 2..(1 << 51) - 1) / divisor * divisor
                + random.random_range(-1..=1);
            assert_eq!(
                (super::small_quotient(near, divisor), super::small_quotient(near, -divisor)),
                (near / divisor, near / -divisor)
            );
        }
    }
}
