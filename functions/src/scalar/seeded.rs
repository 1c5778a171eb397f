//! `rand(seed)`, with MySQL's numbers.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::{AsArray, Float64Array};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use parking_lot::Mutex;

use crate::recipe::Maker;

const NAME: &str = "seeded_random";
const MODULUS: u64 = 0x3FFF_FFFF;

inventory::submit!(Maker(NAME, |_| seeded_random()));

/// A constant seed starts one sequence for all the rows of this call. Any other gives the first number of its own.
pub fn seeded_random() -> Arc<ScalarUDF> {
    let signature = Signature::exact(vec![DataType::Int64], Volatility::Volatile);
    Arc::new(Seeded { signature, sequence: Mutex::default() }.into())
}

#[derive(Debug)]
pub(crate) struct Seeded {
    signature: Signature,
    sequence: Mutex<Option<Sequence>>,
}

#[derive(Debug)]
struct Sequence(u64, u64);

impl Sequence {
    fn new(seed: Option<i64>) -> Self {
        let seed = seed.unwrap_or(0) as u32;
        let (first, second) = (seed.wrapping_mul(0x1_0001).wrapping_add(55_555_555), seed.wrapping_mul(0x1000_0001));
        Self(u64::from(first) % MODULUS, u64::from(second) % MODULUS)
    }

    fn draw(&mut self) -> f64 {
        self.0 = (3 * self.0 + self.1) % MODULUS;
        self.1 = (self.0 + self.1 + 33) % MODULUS;
        self.0 as f64 / MODULUS as f64
    }
}

impl PartialEq for Seeded {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Seeded {}

impl Hash for Seeded {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl ScalarUDFImpl for Seeded {
    fn name(&self) -> &str {
        NAME
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let numbers = match &call.args[0] {
            ColumnarValue::Scalar(seed) => {
                let (seed, mut sequence) =
                    (seed.to_array()?.as_primitive::<Int64Type>().iter().flatten().next(), self.sequence.lock());
                let sequence = sequence.get_or_insert_with(|| Sequence::new(seed));
                Float64Array::from_iter_values((0..call.number_rows).map(|_| sequence.draw()))
            }
            ColumnarValue::Array(seeds) => Float64Array::from_iter_values(
                seeds.as_primitive::<Int64Type>().iter().map(|seed| Sequence::new(seed).draw()),
            ),
        };
        Ok(ColumnarValue::Array(Arc::new(numbers)))
    }
}
