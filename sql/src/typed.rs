//! An expression with its type, so that binding never has to derive a type twice.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::common::config::ConfigOptions;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::type_coercion::functions::{UDFCoercionExt, fields_with_udf};
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, Volatility, binary_expr,
};
use hydrofoil_conf::Result;
use hydrofoil_functions::types::{DATETIME, without_instants};
use hydrofoil_functions::{cast, cast_value, reads_times, scalar};

use crate::trino::Type;

#[derive(Debug, Clone)]
pub struct Typed {
    pub expr: Expr,
    pub data_type: DataType,
    /// Its type in Trino's dialect, which Arrow's may not tell. `None` is that of a table's column.
    pub declared: Option<Type>,
}

impl Typed {
    pub fn new(expr: Expr, data_type: DataType) -> Self {
        Self { expr, data_type, declared: None }
    }

    pub fn sql_type(&self) -> Type {
        self.declared.clone().unwrap_or_else(|| Type::of(&self.data_type))
    }

    pub fn declared_as(self, declared: Type) -> Self {
        Self { declared: Some(declared), ..self }
    }

    /// The same values in that type's Arrow type. A number that does not fit is an error.
    pub fn held_as(self, declared: &Type) -> Result<Self> {
        let to = declared.arrow();
        let is_relabelled = self.data_type.is_nested() && self.data_type != to;
        let held = if is_relabelled { Self::call(scalar::relabel(&to), vec![self])? } else { self.cast(&to) };
        Ok(held.declared_as(declared.clone()))
    }

    pub fn literal(value: impl Into<ScalarValue>) -> Self {
        let value = value.into();
        Self { data_type: value.data_type(), expr: Expr::Literal(value, None), declared: None }
    }

    pub fn text(text: impl Into<String>) -> Self {
        Self::literal(ScalarValue::Utf8View(Some(text.into())))
    }

    pub fn boolean(expr: Expr) -> Self {
        Self::new(expr, DataType::Boolean)
    }

    pub fn value(&self) -> Option<&ScalarValue> {
        self.expr.as_literal()
    }

    pub fn constant_text(&self) -> Option<&str> {
        self.value()?.try_as_str()?
    }

    /// A constant is cast at once. If that fails, the error waits for a row that needs the value. A time that names
    /// its zone waits for the session's.
    pub fn cast(self, to: &DataType) -> Self {
        if self.data_type == *to {
            return self;
        }
        let may_name_zone = to.is_nested() || self.constant_text().is_some_and(hydrofoil_functions::parse::is_instant);
        let needs_zone = may_name_zone && reads_times(&self.data_type, to);
        match self.value().filter(|_| !needs_zone).map(|value| cast_value(value, to)) {
            Some(Ok(value)) => Self::literal(value),
            _ => Self::new(cast(self.expr, &self.data_type, to), to.clone()),
        }
    }

    /// The same values in one of the SQL types.
    pub fn normalized(self) -> Self {
        let data_type = normal_type(&self.data_type);
        self.cast(&data_type)
    }

    /// Calls a function, at once if the arguments are constants.
    pub fn call(function: Arc<ScalarUDF>, args: Vec<Typed>) -> Result<Self> {
        static OPTIONS: LazyLock<Arc<ConfigOptions>> = LazyLock::new(Arc::default);
        let (args, arg_fields) = fit_signature(function.as_ref(), args)?;
        let constants: Vec<_> = args.iter().map(Typed::value).collect();
        let return_field = function
            .return_field_from_args(ReturnFieldArgs { arg_fields: &arg_fields, scalar_arguments: &constants })?;
        let data_type = return_field.data_type().clone();
        if function.signature().volatility == Volatility::Immutable && constants.iter().all(Option::is_some) {
            let args = constants.into_iter().flatten().cloned().map(ColumnarValue::Scalar).collect();
            let call =
                ScalarFunctionArgs { args, arg_fields, number_rows: 1, return_field, config_options: OPTIONS.clone() };
            if let Ok(value) = function
                .invoke_with_args(call)
                .and_then(|result| ScalarValue::try_from_array(&result.into_array(1)?, 0))
            {
                return Ok(Self::literal(value).normalized());
            }
        }
        // See `drawn_once`.
        let is_random = function.signature().volatility == Volatility::Volatile;
        let function = if is_random { Arc::new(ScalarUDF::clone(&function)) } else { function };
        let call = ScalarFunction::new_udf(function, args.into_iter().map(|arg| arg.expr).collect());
        Ok(Self::new(Expr::ScalarFunction(call), data_type).normalized())
    }
}

impl PartialEq for Typed {
    fn eq(&self, other: &Self) -> bool {
        self.expr == other.expr && self.data_type == other.data_type
    }
}

/// Adds the casts that DataFusion's analyzer would.
pub fn fit_signature(function: &impl UDFCoercionExt, args: Vec<Typed>) -> Result<(Vec<Typed>, Vec<FieldRef>)> {
    let fields: Vec<_> = args.iter().map(|arg| Arc::new(Field::new("", arg.data_type.clone(), true))).collect();
    let fields = fields_with_udf(&fields, function)?;
    Ok((args.into_iter().zip(&fields).map(|(arg, field)| arg.cast(field.data_type())).collect(), fields))
}

pub fn normal_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
        DataType::UInt8 | DataType::UInt16 | DataType::UInt32 | DataType::UInt64 => DataType::Int64,
        DataType::Timestamp(..) => DATETIME,
        other => without_instants(other),
    }
}

/// Joins terms with AND or OR, in order, as a tree of logarithmic depth. There is at least one term.
pub fn balanced(mut terms: Vec<Expr>, operator: Operator) -> Expr {
    if terms.len() <= 1 {
        return terms.pop().unwrap_or_default();
    }
    let right = terms.split_off(terms.len().div_ceil(2));
    binary_expr(balanced(terms, operator), operator, balanced(right, operator))
}
