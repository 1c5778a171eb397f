//! What a view must store for an aggregate with a `?` in it, so that it answers for any value.

use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr};

use super::Term;
use super::expressions::{aliases, arguments_mut, bare, column_terms, comparisons, is_open, terms};

/// The tests that choose its rows become keys, and it is taken of each value that they choose from. A constant needs
/// no aggregate, as the view counts its rows anyway.
pub fn lift(mut call: Expr, keys: &mut Vec<Term>, calls: &mut Vec<Expr>) {
    if !is_open(&call) {
        return calls.push(call);
    }
    let mut test = |test: &Expr| keys.extend(comparisons(test).iter().flat_map(|found| terms(&found.subject)));
    let Expr::Function(function) = &mut call else { return };
    if let Some(filter) = function.filter.take() {
        test(&filter);
        return lift(call, keys, calls);
    }
    let (name, arguments) = (function.name.to_string(), Vec::from_iter(arguments_mut(function).map(|own| own.clone())));
    let values = match (name.as_str(), arguments.as_slice()) {
        ("count_if", [condition]) => return test(condition),
        ("sum" | "count" | "min" | "max" | "avg", [argument]) => match bare(argument).clone() {
            Expr::Case { operand, conditions, else_result, .. } => {
                operand.as_deref().into_iter().chain(conditions.iter().map(|when| &when.condition)).for_each(test);
                conditions.into_iter().map(|when| when.result).chain(else_result.map(|result| *result)).collect()
            }
            Expr::Function(mut choice) if choice.name.to_string() == "if" => {
                let mut arguments = arguments_mut(&mut choice).map(|argument| argument.clone());
                arguments.next().iter().for_each(test);
                arguments.collect()
            }
            Expr::BinaryOp { left, op: BinaryOperator::Multiply, right }
                if aliases(&left).is_empty() || aliases(&right).is_empty() =>
            {
                vec![*left, *right]
            }
            _ => return keys.extend(column_terms(&call)),
        },
        _ => return keys.extend(column_terms(&call)),
    };
    for value in values.into_iter().filter(|value| !aliases(value).is_empty()) {
        let mut part = call.clone();
        if let Expr::Function(function) = &mut part {
            arguments_mut(function).for_each(|argument| *argument = value.clone());
        }
        lift(part, keys, calls);
    }
}
