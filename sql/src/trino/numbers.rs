//! The functions of numbers.

use std::sync::Arc;

use datafusion::functions::math;
use datafusion::logical_expr::{Operator, ScalarUDF};
use hydrofoil_conf::Result;
use hydrofoil_functions::scalar;
use hydrofoil_functions::types::MAX_PRECISION;

use super::Type::*;
use super::functions::Function;
use super::{call, integer};
use crate::call::Call;
use crate::starrocks::operators::{bitwise, widened};
use crate::typed::Typed;

pub const FUNCTIONS: &[Function] = &[
    ("abs", "whole", abs),
    ("abs", "decimal", abs),
    ("abs", "float", |call| call.to(scalar::ieee_abs())),
    ("sign", "whole", |call| call.keeping_type(scalar::sign())),
    ("sign", "decimal", |call| call.giving(scalar::sign(), &Decimal(1, 0))),
    ("sign", "float", |call| call.to(scalar::ieee_sign())),
    ("floor ceil ceiling round", "whole", |mut call| Ok(call.take())),
    ("floor", "decimal", |call| to_whole(scalar::floor(), call)),
    ("floor", "float", |call| call.to(scalar::ieee_floor())),
    ("ceil ceiling", "decimal", |call| to_whole(scalar::ceil(), call)),
    ("ceil ceiling", "float", |call| call.to(scalar::ieee_ceil())),
    ("round", "whole, integer", |call| call.keeping_type(scalar::round())),
    ("round", "decimal", |call| to_whole(scalar::round(), call)),
    ("round", "decimal, integer", |call| {
        let (precision, scale) = call.first_type().shape().unwrap_or_default();
        call.giving(scalar::round(), &Decimal((precision + 1).min(MAX_PRECISION), scale))
    }),
    ("round", "float, integer?", |call| call.or_last(1, integer(0)).to(scalar::ieee_round())),
    ("truncate", "decimal", |call| to_whole(scalar::truncate(), call)),
    ("truncate", "decimal, integer", |call| call.keeping_type(scalar::truncate())),
    ("truncate", "float", |call| call.to(scalar::ieee_truncate())),
    ("mod", "any, any", |mut call| {
        call.rules().binary(call.take(), &datafusion::sql::sqlparser::ast::BinaryOperator::Modulo, call.take())
    }),
    ("sqrt", "double", |call| call.to(scalar::ieee_sqrt())),
    ("cbrt", "double", |call| call.to(scalar::ieee_cbrt())),
    ("exp", "double", |call| call.to(scalar::ieee_exp())),
    ("ln", "double", |call| call.to(scalar::ieee_ln())),
    ("log2", "double", |call| call.to(scalar::ieee_log2())),
    ("log10", "double", |call| call.to(scalar::ieee_log10())),
    ("log", "double, double", logarithm),
    ("pow power", "double, double", |call| call.to(scalar::ieee_power())),
    ("sin", "double", |call| call.to(scalar::ieee_sin())),
    ("cos", "double", |call| call.to(scalar::ieee_cos())),
    ("tan", "double", |call| call.to(scalar::ieee_tan())),
    ("asin", "double", |call| call.to(scalar::ieee_asin())),
    ("acos", "double", |call| call.to(scalar::ieee_acos())),
    ("atan", "double", |call| call.to(scalar::ieee_atan())),
    ("atan2", "double, double", |call| call.to(scalar::ieee_atan2())),
    ("sinh", "double", |call| call.to(scalar::ieee_sinh())),
    ("cosh", "double", |call| call.to(scalar::ieee_cosh())),
    ("tanh", "double", |call| call.to(scalar::ieee_tanh())),
    ("degrees", "double", |call| call.to(scalar::ieee_degrees())),
    ("radians", "double", |call| call.to(scalar::ieee_radians())),
    ("pi", "", |_| Ok(Typed::literal(std::f64::consts::PI))),
    ("e", "", |_| Ok(Typed::literal(std::f64::consts::E))),
    ("nan", "", |_| Ok(Typed::literal(f64::NAN))),
    ("infinity", "", |_| Ok(Typed::literal(f64::INFINITY))),
    ("is_nan", "double", |call| call.to(scalar::is_nan())),
    ("is_finite", "double", |call| call.to(scalar::is_finite())),
    ("is_infinite", "double", |call| call.to(scalar::is_infinite())),
    ("rand random", "", |call| call.volatile(math::random())),
    ("rand random", "whole", random_below),
    ("width_bucket", "double, double, double, bigint", |call| call.to(scalar::width_bucket())),
    ("bitwise_and", "bigint, bigint", |mut call| bitwise(Operator::BitwiseAnd, call.take(), call.take())),
    ("bitwise_or", "bigint, bigint", |mut call| bitwise(Operator::BitwiseOr, call.take(), call.take())),
    ("bitwise_xor", "bigint, bigint", |call| call.to(scalar::bit_xor())),
    ("bitwise_not", "bigint", |call| call.or_last(1, integer(-1)).to(scalar::bit_xor())),
    ("to_base", "bigint, bigint", |call| call.giving(scalar::to_base(), &Varchar(Some(64)))),
    ("from_base", "varchar, bigint", |call| call.to(scalar::from_base())),
];

fn abs(mut args: Call) -> Result<Typed> {
    let own = args.first_type();
    call(scalar::abs(), [widened(args.take())])?.held_as(&own)
}

fn to_whole(function: Arc<ScalarUDF>, call: Call) -> Result<Typed> {
    let (precision, scale) = call.first_type().shape().unwrap_or_default();
    let digits = precision - scale + u8::from(scale > 0 && call.name != "truncate");
    let to = Decimal(digits.clamp(1, MAX_PRECISION), 0);
    if call.name == "round" {
        call.args[0].clone().held_as(&to)
    } else {
        call.or_last(1, integer(0)).giving(function, &to)
    }
}

fn logarithm(mut args: Call) -> Result<Typed> {
    let (base, value) = (call(scalar::ieee_ln(), [args.take()])?, call(scalar::ieee_ln(), [args.take()])?);
    call(scalar::ieee_divide(), [value, base])
}

fn random_below(args: Call) -> Result<Typed> {
    args.is_repeatable.set(false);
    let scaled = call(scalar::ieee_multiply(), [call(math::random(), [])?, args.args[0].clone()])?;
    args.within(args.args[0].clone(), 1..=i64::MAX, "a bound of 1 or more", scaled.held_as(&args.first_type())?)
}
