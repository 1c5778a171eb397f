//! Turns a loop over rows into a DataFusion function that gives NULL for any NULL argument.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use arrow::datatypes::*;
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, Volatility};

use crate::cast::cast_array;
use crate::recipe::Recipe;
use crate::types::DATETIME;

/// Defines `pub fn NAME() -> Arc<ScalarUDF>` from a rule for the result type and a kernel.
macro_rules! function {
    ($name:ident, $returns:expr, $kernel:expr) => {
        function!($name, strict_in = usize::MAX, $returns, $kernel);
    };
    ($name:ident, strict_in = $count:expr, $returns:expr, $kernel:expr) => {
        function!(@$name, $returns, $kernel, strict_in($count));
    };
    ($name:ident, volatile, $returns:expr, $kernel:expr) => {
        function!(@$name, $returns, $kernel, volatile());
    };
    (@$name:ident, $returns:expr, $kernel:expr, $($option:tt)*) => {
        pub fn $name() -> std::sync::Arc<datafusion::logical_expr::ScalarUDF> {
            static FUNCTION: std::sync::LazyLock<std::sync::Arc<datafusion::logical_expr::ScalarUDF>> =
                std::sync::LazyLock::new(|| {
                    let kernel = $crate::scalar::kernel::Kernel::new(stringify!($name), $returns, $kernel);
                    std::sync::Arc::new(kernel.$($option)*.into())
                });
            FUNCTION.clone()
        }
        inventory::submit!($crate::recipe::Maker(stringify!($name), |_| $name()));
    };
}

/// Defines `pub fn NAME(to: &DataType) -> Arc<ScalarUDF>`, whose result has that type.
macro_rules! function_to {
    ($name:ident, $kernel:expr) => {
        pub fn $name(to: &arrow::datatypes::DataType) -> std::sync::Arc<datafusion::logical_expr::ScalarUDF> {
            std::sync::Arc::new($crate::scalar::kernel::Kernel::giving(stringify!($name), to, $kernel).into())
        }
        inventory::submit!($crate::recipe::Maker(stringify!($name), $name));
    };
}

#[derive(Debug)]
pub struct Kernel {
    maker: &'static str,
    name: String,
    returns: Returns,
    run: Run,
    strict_count: usize,
    signature: Signature,
}

type Run = fn(&Arguments) -> Result<ArrayRef>;

#[derive(Debug)]
enum Returns {
    Rule(fn(&[DataType]) -> DataType),
    Given(DataType),
}

impl Kernel {
    pub fn new(maker: &'static str, returns: fn(&[DataType]) -> DataType, run: Run) -> Self {
        let signature = Signature::variadic_any(Volatility::Immutable);
        Self {
            maker,
            name: maker.to_owned(),
            returns: Returns::Rule(returns),
            run,
            strict_count: usize::MAX,
            signature,
        }
    }

    pub fn giving(maker: &'static str, to: &DataType, run: Run) -> Self {
        let name = format!("{maker}_to_{}", crate::type_name(to));
        Self { name, returns: Returns::Given(to.clone()), ..Self::new(maker, |_| DataType::Null, run) }
    }

    pub fn recipe(&self) -> Recipe {
        let to = if let Returns::Given(to) = &self.returns { to.clone() } else { DataType::Null };
        Recipe::Named(self.maker.to_owned(), to)
    }

    /// Only a NULL among the first `count` arguments makes the result NULL.
    pub fn strict_in(self, count: usize) -> Self {
        Self { strict_count: count, ..self }
    }

    pub fn volatile(self) -> Self {
        Self { signature: Signature::variadic_any(Volatility::Volatile), ..self }
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        match (&self.returns, &other.returns) {
            (Returns::Given(own), Returns::Given(others)) if own != others => false,
            _ => self.name == other.name,
        }
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Kernel {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(match &self.returns {
            Returns::Rule(rule) => rule(types),
            Returns::Given(to) => to.clone(),
        })
    }

    fn is_strict(&self) -> bool {
        self.strict_count == usize::MAX
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.signature.volatility == Volatility::Volatile {
            call.args[0] = call.args[0].to_array(call.number_rows)?.into();
        }
        invoke_strict_in(call, self.strict_count, self.run)
    }
}

pub fn invoke(call: ScalarFunctionArgs, run: impl Fn(&Arguments) -> Result<ArrayRef>) -> Result<ColumnarValue> {
    invoke_strict_in(call, usize::MAX, run)
}

pub fn invoke_strict_in(
    call: ScalarFunctionArgs,
    strict_count: usize,
    run: impl Fn(&Arguments) -> Result<ArrayRef>,
) -> Result<ColumnarValue> {
    let result_type = call.return_field.data_type().clone();
    let mut args = Arguments { arrays: Vec::with_capacity(call.args.len()), rows: 1, nulls: None, result_type };
    let mut is_constant = true;
    for value in call.args {
        let is_strict = args.arrays.len() < strict_count;
        args.arrays.push(match value {
            ColumnarValue::Scalar(value) if is_strict && value.is_null() => {
                return ScalarValue::try_new_null(&args.result_type).map(ColumnarValue::Scalar);
            }
            ColumnarValue::Scalar(value) => value.to_array()?,
            ColumnarValue::Array(array) => {
                (is_constant, args.rows) = (false, array.len());
                if is_strict {
                    args.nulls = NullBuffer::union(args.nulls.as_ref(), array.logical_nulls().as_ref());
                }
                array
            }
        });
    }
    if args.nulls.as_ref().map_or(0, NullBuffer::null_count) == args.rows {
        return Ok(ColumnarValue::Array(new_null_array(&args.result_type, args.rows)));
    }
    let result = run(&args)?;
    Ok(if is_constant { ScalarValue::try_from_array(&result, 0)?.into() } else { result.into() })
}

/// One batch of arguments. A constant is an array of one value.
pub struct Arguments {
    pub arrays: Vec<ArrayRef>,
    pub rows: usize,
    /// The rows in which any argument is NULL.
    pub nulls: Option<NullBuffer>,
    pub result_type: DataType,
}

/// An argument's values, read by row whether or not it is a constant.
pub struct Values<S> {
    source: S,
    row_mask: usize,
}

impl<T: ArrowNativeType> Values<ScalarBuffer<T>> {
    pub fn at(&self, row: usize) -> T {
        self.source[row & self.row_mask]
    }

    pub fn as_slice(&self) -> &[T] {
        &self.source
    }
}

impl<'a> Values<&'a StringViewArray> {
    pub fn at(&self, row: usize) -> &'a str {
        self.source.value(row & self.row_mask)
    }

    /// For an argument in which the function is not strict.
    pub fn get(&self, row: usize) -> Option<&'a str> {
        self.source.is_valid(row & self.row_mask).then(|| self.at(row))
    }
}

impl<'a> Values<&'a BinaryViewArray> {
    pub fn at(&self, row: usize) -> &'a [u8] {
        self.source.value(row & self.row_mask)
    }
}

impl Arguments {
    pub fn bytes(&self, index: usize) -> Result<Values<&BinaryViewArray>> {
        let source = self.arrays[index].as_binary_view_opt();
        let source = source.ok_or_else(|| internal_datafusion_err!("argument {index} of a function is not bytes"))?;
        Ok(Values { source, row_mask: self.row_mask(index) })
    }

    /// With a value for each row, even if it is a constant.
    pub fn column(&self, index: usize) -> Result<ArrayRef> {
        match &self.arrays[index] {
            array if array.len() == self.rows => Ok(Arc::clone(array)),
            constant => Ok(arrow::compute::take(constant, &UInt32Array::from(vec![0; self.rows]), None)?),
        }
    }

    /// For a computation that cannot fail, and so may run on the garbage under NULLs.
    pub fn map_all<T: ArrowPrimitiveType>(&self, compute: impl FnMut(usize) -> T::Native) -> Result<ArrayRef> {
        Ok(Arc::new(PrimitiveArray::<T>::new((0..self.rows).map(compute).collect(), self.nulls.clone())))
    }

    pub fn map_optional_booleans(&self, mut compute: impl FnMut(usize) -> Result<Option<bool>>) -> Result<ArrayRef> {
        let mut values = vec![false; self.rows];
        let nulls = self.each_row(|row| Ok(compute(row)?.map(|value| values[row] = value).is_some()))?;
        Ok(Arc::new(BooleanArray::new(BooleanBuffer::collect_bool(self.rows, |row| values[row]), nulls)))
    }

    /// `write` fills an empty buffer, or returns false for NULL.
    pub fn map_bytes(&self, mut write: impl FnMut(usize, &mut Vec<u8>) -> Result<bool>) -> Result<ArrayRef> {
        let (mut values, mut bytes) = (BinaryViewBuilder::with_capacity(self.rows), Vec::new());
        for row in 0..self.rows {
            bytes.clear();
            let is_written = self.is_valid(row) && write(row, &mut bytes)?;
            values.append_option(is_written.then_some(&bytes));
        }
        Ok(Arc::new(values.finish()))
    }

    /// `write` adds a row's items, or none and returns false for NULL.
    pub fn map_text_lists(
        &self,
        mut write: impl FnMut(usize, &mut StringViewBuilder) -> Result<bool>,
    ) -> Result<ArrayRef> {
        let mut lists = ListBuilder::with_capacity(StringViewBuilder::new(), self.rows);
        for row in 0..self.rows {
            let is_written = self.is_valid(row) && write(row, lists.values())?;
            lists.append(is_written);
        }
        Ok(Arc::new(lists.finish()))
    }

    pub fn row_mask(&self, index: usize) -> usize {
        if self.arrays[index].len() == 1 { 0 } else { usize::MAX }
    }

    pub fn text(&self, index: usize) -> Result<Values<&StringViewArray>> {
        let source = self.arrays[index].as_string_view_opt();
        let source =
            source.ok_or_else(|| internal_datafusion_err!("argument {index} of a function is not Utf8View"))?;
        Ok(Values { source, row_mask: self.row_mask(index) })
    }

    /// The argument, cast to `data_type` if it has another.
    pub fn values<T: ArrowPrimitiveType>(
        &self,
        index: usize,
        data_type: &DataType,
    ) -> Result<Values<ScalarBuffer<T::Native>>> {
        let source = cast_array(&self.arrays[index], data_type)?.as_primitive::<T>().values().clone();
        Ok(Values { source, row_mask: self.row_mask(index) })
    }

    pub fn integers(&self, index: usize) -> Result<Values<ScalarBuffer<i64>>> {
        self.values::<Int64Type>(index, &DataType::Int64)
    }

    pub fn doubles(&self, index: usize) -> Result<Values<ScalarBuffer<f64>>> {
        self.values::<Float64Type>(index, &DataType::Float64)
    }

    /// Microseconds since 1970.
    pub fn moments(&self, index: usize) -> Result<Values<ScalarBuffer<i64>>> {
        self.values::<TimestampMicrosecondType>(index, &DATETIME)
    }

    #[inline]
    pub fn is_valid(&self, row: usize) -> bool {
        self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
    }

    /// Visits each row that has no NULL argument. Gives the result's NULLs: those rows, and where `visit` says false.
    #[inline(always)]
    fn each_row(&self, mut visit: impl FnMut(usize) -> Result<bool>) -> Result<Option<NullBuffer>> {
        let mut valid = BooleanBufferBuilder::new(self.rows);
        match &self.nulls {
            Some(nulls) => valid.append_buffer(nulls.inner()),
            None => valid.append_n(self.rows, true),
        }
        for row in 0..self.rows {
            if self.is_valid(row) && !visit(row)? {
                valid.set_bit(row, false);
            }
        }
        Ok(Some(NullBuffer::new(valid.finish())).filter(|nulls| nulls.null_count() > 0))
    }

    /// Calls `compute` for each row that has no NULL argument.
    pub fn map<T: ArrowPrimitiveType>(
        &self,
        mut compute: impl FnMut(usize) -> Result<Option<T::Native>>,
    ) -> Result<ArrayRef> {
        let mut values = vec![T::Native::default(); self.rows];
        let nulls = self.each_row(|row| Ok(compute(row)?.map(|value| values[row] = value).is_some()))?;
        let values = PrimitiveArray::<T>::new(values.into(), nulls);
        // A decimal takes its precision and scale from the result type.
        let is_final = PrimitiveArray::<T>::is_compatible(&self.result_type);
        Ok(Arc::new(if is_final { values.with_data_type(self.result_type.clone()) } else { values }))
    }

    pub fn map_booleans(&self, mut compute: impl FnMut(usize) -> Result<bool>) -> Result<ArrayRef> {
        self.map_optional_booleans(|row| compute(row).map(Some))
    }

    /// For results that are part of an argument, or constant.
    pub fn map_slices<'a>(&self, mut compute: impl FnMut(usize) -> Option<&'a str>) -> Result<ArrayRef> {
        let mut texts = StringViewBuilder::with_capacity(self.rows);
        for row in 0..self.rows {
            texts.append_option(if self.is_valid(row) { compute(row) } else { None });
        }
        Ok(Arc::new(texts.finish()))
    }

    /// `write` fills an empty buffer, or returns false for NULL.
    pub fn map_texts(&self, mut write: impl FnMut(usize, &mut String) -> Result<bool>) -> Result<ArrayRef> {
        let mut texts = StringViewBuilder::with_capacity(self.rows);
        let mut text = String::new();
        for row in 0..self.rows {
            text.clear();
            let is_written = self.is_valid(row) && write(row, &mut text)?;
            texts.append_option(is_written.then_some(&text));
        }
        Ok(Arc::new(texts.finish()))
    }
}
