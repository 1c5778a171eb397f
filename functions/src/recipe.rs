//! What another process needs in order to make one of our functions again.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::logical_expr::{AggregateUDF, Expr, ScalarUDF};

use crate::aggregate::{Step, Summary, max, min, sum};
use crate::cast::Convert;
use crate::scalar::{Arithmetic, Form, Holder, Kernel, Seeded, sleep};

pub enum Recipe {
    /// With the result's type if the function is made for one, and otherwise `Null`.
    Named(String, DataType),
    /// A lambda or a `TRY`: its closed body, and the result's type.
    Holder(Form, Box<Expr>, DataType),
}

/// Every definition of a kernel submits one.
pub(crate) struct Maker(pub &'static str, pub fn(&DataType) -> Arc<ScalarUDF>);

inventory::collect!(Maker);
inventory::submit!(Maker(CAST, |to| Arc::new(Convert::new(to, false).into())));

const CAST: &str = "cast";

impl Recipe {
    /// `None` for a function of DataFusion's.
    pub fn of(function: &ScalarUDF) -> Option<Self> {
        let inner = function.inner();
        if let Some(kernel) = inner.downcast_ref::<Kernel>() {
            Some(kernel.recipe())
        } else if let Some(holder) = inner.downcast_ref::<Holder>() {
            Some(holder.recipe())
        } else if inner.is::<Seeded>() {
            Some(Self::Named(function.name().to_owned(), DataType::Null))
        } else if let Some(to) = crate::cast_target(function) {
            Some(Self::Named(CAST.to_owned(), to.clone()))
        } else {
            others().find(|own| **own == *function).map(|own| Self::Named(own.name().to_owned(), DataType::Null))
        }
    }

    pub fn make(self) -> Option<Arc<ScalarUDF>> {
        match self {
            Self::Holder(form, body, returns) => Some(Arc::new(Holder::new(form, *body, returns).into())),
            Self::Named(name, to) => match inventory::iter::<Maker>().find(|maker| maker.0 == name) {
                Some(Maker(_, make)) => Some(make(&to)),
                None => others().find(|own| own.name() == name),
            },
        }
    }
}

fn others() -> impl Iterator<Item = Arc<ScalarUDF>> {
    Arithmetic::ALL.map(Arithmetic::function).into_iter().chain([sleep()])
}

/// Ours, though DataFusion may have one of that name too.
pub fn aggregate_named(name: &str) -> Option<Arc<AggregateUDF>> {
    let summaries = Summary::ALL.into_iter().flat_map(|summary| Step::ALL.map(|step| summary.function(step)));
    [sum(), min(), max()].into_iter().chain(summaries).find(|function| function.name() == name)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_function_has_a_name_of_its_own_and_is_made_again_from_it() {
        let mut names = HashSet::new();
        let made = inventory::iter::<Maker>().map(|Maker(_, make)| make(&DataType::Decimal128(9, 2)));
        for function in made.chain(others()) {
            assert!(names.insert(function.name().to_owned()), "two functions are named {}", function.name());
            assert_eq!(Recipe::of(&function).and_then(Recipe::make), Some(function));
        }
        assert!(["array_shuffle", "add", "cast_to_decimal(9,2)"].iter().all(|name| names.contains(*name)), "{names:?}");
        assert!(Recipe::of(&datafusion::functions::math::abs()).is_none());
    }
}
