//! Lifts literals out of a plan, so that one plan serves every statement of the same shape.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::Placeholder;
use hydrofoil_conf::Dialect;

use crate::Literal;
use crate::starrocks::literal::{self, Prefix, exactly_as};
use crate::typed::Typed;

/// A literal that the plan holds as a placeholder, in the type of what it is compared with.
#[derive(Debug, Clone, PartialEq)]
pub struct Parameter {
    pub(super) literal_index: usize,
    pub(super) prefix: Prefix,
    pub(super) dialect: Dialect,
    pub(super) value: ScalarValue,
}

impl Parameter {
    /// Its place in [`Lexed::literals`](crate::Lexed::literals).
    pub fn literal_index(&self) -> usize {
        self.literal_index
    }

    /// Its value in the statement that was bound.
    pub fn value(&self) -> &ScalarValue {
        &self.value
    }

    /// Its value for another literal, if binding that one would give the same plan.
    pub fn convert(&self, literal: &Literal) -> Option<ScalarValue> {
        compared_as(literal, self.prefix, &self.value.data_type(), self.dialect)
    }
}

pub(super) fn compared_as(literal: &Literal, prefix: Prefix, to: &DataType, dialect: Dialect) -> Option<ScalarValue> {
    match dialect {
        Dialect::StarRocks => exactly_as(&literal::value(literal, prefix)?, to),
        Dialect::Trino => crate::trino::literal::compared_as(literal, prefix, to),
    }
}

pub(super) struct Lifter<'a> {
    kept_constant: &'a HashSet<usize>,
    uses: RefCell<Uses>,
}

/// The maps and sets are of literals' indexes.
#[derive(Default)]
struct Uses {
    parameters: Vec<Parameter>,
    positions: HashMap<usize, usize>,
    constants: HashSet<usize>,
}

impl<'a> Lifter<'a> {
    pub fn new(kept_constant: &'a HashSet<usize>) -> Self {
        Self { kept_constant, uses: RefCell::default() }
    }

    pub fn note_constant(&self, literal_index: usize) {
        self.uses.borrow_mut().constants.insert(literal_index);
    }

    /// The placeholder, unless the literal must stay a constant.
    pub fn lift(&self, parameter: Parameter) -> Option<Typed> {
        if self.kept_constant.contains(&parameter.literal_index) {
            return None;
        }
        let Uses { parameters, positions, .. } = &mut *self.uses.borrow_mut();
        let position = *positions.entry(parameter.literal_index).or_insert_with(|| {
            parameters.push(parameter.clone());
            parameters.len() - 1
        });
        let data_type = parameter.value.data_type();
        let field = Arc::new(Field::new("", data_type.clone(), false));
        let expr = Expr::Placeholder(Placeholder::new_with_field(format!("${}", position + 1), Some(field)));
        (parameters[position] == parameter).then_some(Typed::new(expr, data_type))
    }

    /// Fails with the literals that one use of a CTE lifted and another did not. Binding again keeps them constant.
    pub fn finish(self) -> Result<Vec<Parameter>, Vec<usize>> {
        let Uses { parameters, positions, constants } = self.uses.into_inner();
        let used_both_ways: Vec<_> = positions.into_keys().filter(|index| constants.contains(index)).collect();
        if used_both_ways.is_empty() { Ok(parameters) } else { Err(used_both_ways) }
    }
}
