//! A call of a scalar function, as each dialect's table of functions receives it.

use std::cell::Cell;

use hydrofoil_conf::Result;

use crate::Context;
use crate::typed::Typed;

/// Binds a lambda's body, with these values for its parameters.
pub type Lambda<'a> = Box<dyn Fn(Vec<Typed>) -> Result<Typed> + 'a>;

pub struct Call<'a> {
    /// In lower case.
    pub name: &'a str,
    /// Those that are not lambdas.
    pub args: Vec<Typed>,
    pub lambdas: Vec<Lambda<'a>>,
    pub context: &'a Context<'a>,
    pub is_repeatable: &'a Cell<bool>,
}

impl Call<'_> {
    /// Removes the first argument that is left.
    pub fn take(&mut self) -> Typed {
        self.args.remove(0)
    }

    pub fn take_or(&mut self, default: Typed) -> Typed {
        if self.args.is_empty() { default } else { self.take() }
    }

    pub fn zone(&self) -> Typed {
        Typed::text(self.context.variables.time_zone().name())
    }

    /// For a function whose result may differ between two runs of a statement.
    pub fn session(&self) -> &Context<'_> {
        self.is_repeatable.set(false);
        self.context
    }
}
