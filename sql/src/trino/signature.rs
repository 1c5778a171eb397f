//! The arguments that a function takes, as its reference shows them: `varchar, bigint, bigint?` or `any...`.

use hydrofoil_conf::{Error, Result};

use super::Trino;
use super::Type::{self, *};
use super::types::VARCHAR;
use crate::typed::Typed;

/// Its names, separated by spaces; its parameters; and how it is built. A name may have several, which are tried in order.
pub type Overload<B> = (&'static str, &'static str, B);

impl Trino<'_> {
    /// `None` if no overload has that name.
    pub(super) fn resolve<B: Copy + 'static>(
        self,
        overloads: impl Iterator<Item = &'static Overload<B>>,
        name: &str,
        args: Vec<Typed>,
        lambda_count: usize,
    ) -> Option<Result<(B, Vec<Typed>)>> {
        let named: Vec<_> = overloads.filter(|(names, ..)| names.split(' ').any(|known| known == name)).collect();
        for (_, parameters, build) in &named {
            if let Some(types) = self.fit(parameters, &args, lambda_count) {
                let convert =
                    |(arg, to): (Typed, Type)| if arg.sql_type() == to { Ok(arg) } else { self.convert(arg, &to) };
                return Some(
                    args.into_iter().zip(types).map(convert).collect::<Result<_>>().map(|args| (*build, args)),
                );
            }
        }
        let given = args.iter().map(|arg| arg.sql_type().to_string()).chain((0..lambda_count).map(|_| "lambda".into()));
        let wanted: Vec<_> = named.iter().map(|overload| format!("({})", overload.1)).collect();
        let (wanted, given) = (wanted.join(" or "), given.collect::<Vec<String>>().join(", "));
        (!named.is_empty()).then(|| Err(Error::invalid(format!("{name} takes {wanted}, not ({given})"))))
    }

    fn fit(self, parameters: &str, args: &[Typed], lambda_count: usize) -> Option<Vec<Type>> {
        let (lambdas, parameters): (Vec<_>, Vec<_>) =
            parameters.split(", ").filter(|word| !word.is_empty()).partition(|word| word.contains("->"));
        let fewest = parameters.iter().filter(|word| !word.ends_with('?')).count();
        let repeated = parameters.last().filter(|last| last.ends_with("..."));
        if lambdas.len() != lambda_count || args.len() < fewest || args.len() > parameters.len() && repeated.is_none() {
            return None;
        }
        let words = parameters.iter().chain(repeated.into_iter().cycle());
        args.iter().zip(words).map(|(arg, word)| self.taken_as(word.trim_end_matches(['?', '.']), arg)).collect()
    }

    fn taken_as(self, parameter: &str, arg: &Typed) -> Option<Type> {
        let own = arg.sql_type();
        if let Some(parameter) = parameter.strip_prefix("constant ") {
            return arg.value().filter(|value| !value.is_null()).and_then(|_| self.taken_as(parameter, arg));
        }
        let (is_taken, for_null) = match parameter {
            "any" => (true, Unknown),
            "whole" => (own.is_integer(), Tinyint),
            "float" => (own.is_float(), Double),
            "decimal" if own.is_integer() => return own.shape().map(|(precision, scale)| Decimal(precision, scale)),
            "decimal" => (matches!(own, Decimal(..)), Decimal(1, 0)),
            "varchar" => (matches!(own, Varchar(_)), Varchar(Some(0))),
            "char" => (matches!(own, Char(_)), Char(0)),
            "time" => (matches!(own, Time(_)), Time(0)),
            "moment" => (own.is_moment(), Date),
            "timestamp" if own == Date => return Some(Timestamp(0)),
            "timestamp" => (matches!(own, Timestamp(_)), Timestamp(0)),
            "timestamp with time zone" => {
                return self
                    .common_type(&own, &Zoned(0, self.zone.to_owned()))
                    .map(|common| if matches!(own, Zoned(..)) { own.clone() } else { common });
            }
            "array" => (matches!(own, Array(_)), Type::array(Unknown)),
            "map" => (matches!(own, Map(..)), Type::map(VARCHAR, Unknown)),
            name => return name.parse().ok().filter(|to| self.common_type(&own, to).as_ref() == Some(to)),
        };
        if own == Unknown { Some(for_null) } else { is_taken.then_some(own) }
    }
}
