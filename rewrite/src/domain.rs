//! The values of one expression for which a predicate is true, as ordered, disjoint intervals. NULL is never one.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator};

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Domain(Vec<(Cut, Cut)>);

/// A place between values, so that open and closed ends need no cases of their own.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Cut {
    BelowAll,
    /// Just below the value, or with `true` just above it.
    At(Value, bool),
    AboveAll,
}

/// All the values that one expression is compared with have its type, and so one variant.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Value {
    /// Nothing lies between two neighbours, so `x > 5` is `x >= 6`.
    Whole(i128),
    Float(u64),
    Text(String),
}

impl Domain {
    /// The expression that `predicate` compares with constants, if it does nothing else.
    pub fn of(predicate: &Expr) -> Option<(&Expr, Self)> {
        match predicate {
            Expr::BinaryExpr(binary) if matches!(binary.op, Operator::And | Operator::Or) => {
                let ((subject, left), (other, right)) = (Self::of(&binary.left)?, Self::of(&binary.right)?);
                let both = if binary.op == Operator::And {
                    left.intersect(&right)
                } else {
                    Self::union([left.0, right.0].concat())
                };
                (subject == other).then_some((subject, both))
            }
            Expr::BinaryExpr(binary) => {
                let (below, above) = cuts(&binary.right)?;
                let intervals = match binary.op {
                    Operator::Eq => vec![(below, above)],
                    Operator::NotEq => vec![(Cut::BelowAll, below), (above, Cut::AboveAll)],
                    Operator::Lt => vec![(Cut::BelowAll, below)],
                    Operator::LtEq => vec![(Cut::BelowAll, above)],
                    Operator::Gt => vec![(above, Cut::AboveAll)],
                    Operator::GtEq => vec![(below, Cut::AboveAll)],
                    _ => return None,
                };
                Some((&binary.left, Self(intervals)))
            }
            Expr::InList(list) => {
                let listed = Self::union(list.list.iter().map(cuts).collect::<Option<_>>()?);
                Some((&list.expr, if list.negated { listed.complement() } else { listed }))
            }
            Expr::IsNotNull(subject) => Some((subject, Self::not_null())),
            _ => None,
        }
    }

    pub fn not_null() -> Self {
        Self(vec![(Cut::BelowAll, Cut::AboveAll)])
    }

    pub fn intersect(&self, other: &Self) -> Self {
        Self::union([self.complement().0, other.complement().0].concat()).complement()
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.0
            .iter()
            .all(|(low, high)| other.first_ending_after(low).is_some_and(|(start, end)| start <= low && high <= end))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().any(|(low, high)| other.first_ending_after(low).is_some_and(|(start, _)| start < high))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn first_ending_after(&self, cut: &Cut) -> Option<&(Cut, Cut)> {
        self.0.get(self.0.partition_point(|(_, end)| end <= cut))
    }

    fn union(mut intervals: Vec<(Cut, Cut)>) -> Self {
        intervals.sort();
        let mut merged: Vec<(Cut, Cut)> = Vec::new();
        for (low, high) in intervals {
            match merged.last_mut() {
                Some((_, end)) if *end >= low => *end = high.max(end.clone()),
                _ => merged.push((low, high)),
            }
        }
        Self(merged)
    }

    fn complement(&self) -> Self {
        let starts = std::iter::once(Cut::BelowAll).chain(self.0.iter().map(|(_, high)| high.clone()));
        let ends = self.0.iter().map(|(low, _)| low.clone()).chain([Cut::AboveAll]);
        Self(starts.zip(ends).filter(|(low, high)| low < high).collect())
    }
}

/// The cuts just below and just above a constant.
fn cuts(constant: &Expr) -> Option<(Cut, Cut)> {
    let whole = |value: i128| Some((Cut::At(Value::Whole(value), false), Cut::At(Value::Whole(value + 1), false)));
    let around = |value: Value| Some((Cut::At(value.clone(), false), Cut::At(value, true)));
    let Expr::Literal(value, _) = constant else { return None };
    match value {
        ScalarValue::Int8(value) => whole((*value)?.into()),
        ScalarValue::Int16(value) => whole((*value)?.into()),
        ScalarValue::Int32(value) | ScalarValue::Date32(value) => whole((*value)?.into()),
        ScalarValue::Int64(value) | ScalarValue::TimestampMicrosecond(value, _) => whole((*value)?.into()),
        ScalarValue::Decimal128(value, ..) => whole((*value)?),
        ScalarValue::Utf8View(text) | ScalarValue::Utf8(text) => around(Value::Text(text.clone()?)),
        // The bits of floats that are not negative sort as the floats do.
        ScalarValue::Float64(Some(value)) if value.is_sign_positive() && !value.is_nan() => {
            around(Value::Float(value.to_bits()))
        }
        _ => None,
    }
}
