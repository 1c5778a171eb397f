//! Functions that hold an expression, and evaluate it themselves: those with a lambda, and `TRY`.
//!
//! The expression is closed: whatever it uses of the row becomes an argument of the call. So to the optimiser and to
//! the matcher of views these are ordinary functions, which are equal if their expressions are.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::*;
use arrow::compute::{concat, interleave};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, DataFusionError, Result};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::{ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl};
use datafusion::logical_expr::{Signature, Volatility};
use datafusion::physical_expr::{PhysicalExpr, create_physical_expr};
use serde::{Deserialize, Serialize};

use super::collection::{Rows, collection, gather, items_at, positions};
use super::kernel::{Arguments, invoke_strict_in};
use crate::recipe::Recipe;
use crate::rules::simplified;
use crate::types::past_limit;

const MAX_BODY_BYTES: usize = 1 << 18;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Form {
    /// (array), with the item as the parameter: the array of the results.
    Transform,
    /// (array), with the item as the parameter: the items for which it is true.
    Filter,
    /// (array, first state), with the state and the item as parameters: an array of just the last state.
    Reduce,
    /// (any constant), with no parameters: NULL for a row on which it fails.
    Try,
}

/// A parameter of a lambda, in its body. The name must differ from those of the lambdas around it.
pub fn lambda_parameter(name: &str, data_type: &DataType) -> Expr {
    Expr::ScalarVariable(Arc::new(Field::new(name, data_type.clone(), true)), vec![name.to_owned()])
}

impl Form {
    /// The function, and the arguments that follow the form's own.
    pub fn close(self, parameters: Vec<Expr>, body: Expr, returns: DataType) -> Result<(Arc<ScalarUDF>, Vec<Expr>)> {
        let (count, mut inputs) = (parameters.len(), parameters);
        let body = if self == Self::Try { lenient(body)? } else { body };
        let closed = body.transform_down(|part| {
            use Expr::*;
            let is_of_row = matches!(part, Column(_) | OuterReferenceColumn(..) | ScalarVariable(..) | Placeholder(_));
            let is_of_rows = matches!(part, AggregateFunction(_) | WindowFunction(_));
            if !(is_of_row || is_of_rows || matches!(part, ScalarSubquery(_) | Exists(_) | InSubquery(_))) {
                return Ok(Transformed::no(part));
            }
            let position = inputs.iter().position(|known| *known == part).unwrap_or(inputs.len());
            inputs.extend((position == inputs.len()).then_some(part));
            Ok(Transformed::new(Column(input(position)), true, TreeNodeRecursion::Jump))
        })?;
        let function = Holder::new(self, closed.data, returns);
        // It has the names of the functions inside, so this bounds the growth of bodies that repeat one another.
        if function.name.len() > MAX_BODY_BYTES {
            return Err(past_limit("the body of a lambda or TRY is too large; compute its parts in a subquery".into()));
        }
        Ok((Arc::new(function.into()), inputs.split_off(count)))
    }
}

/// Finding the rows that fail is slow. So the commonest failures give NULL at once, where that makes the whole NULL.
fn lenient(body: Expr) -> Result<Expr> {
    let changed = body.transform_down(|part| match part {
        Expr::ScalarFunction(mut call) if crate::is_strict(&call.func) => {
            if call.name().starts_with("rounding_cast_to_") {
                call.func = super::rounding_cast_or_null(&call.func.inner().return_type(&[])?);
            } else if ["strict_quotient", "strict_remainder", "strict_decimal_quotient"]
                .iter()
                .any(|name| call.name().starts_with(name))
            {
                call.args[1] = super::unless_zero().call(vec![std::mem::take(&mut call.args[1])]);
            }
            Ok(Transformed::yes(Expr::ScalarFunction(call)))
        }
        Expr::Cast(_) => Ok(Transformed::no(part)),
        other => Ok(Transformed::new(other, false, TreeNodeRecursion::Jump)),
    });
    Ok(changed?.data)
}

fn input(position: usize) -> Column {
    Column::new_unqualified(format!("x{position}"))
}

#[derive(Debug)]
pub(crate) struct Holder {
    name: String,
    form: Form,
    /// Over the parameters, and then the further arguments.
    body: Expr,
    returns: DataType,
    signature: Signature,
    compiled: OnceLock<Arc<dyn PhysicalExpr>>,
}

impl PartialEq for Holder {
    fn eq(&self, other: &Self) -> bool {
        (self.form, &self.body, &self.returns) == (other.form, &other.body, &other.returns)
    }
}

impl Eq for Holder {}

impl Hash for Holder {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Holder {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.returns.clone())
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.signature.volatility == Volatility::Volatile {
            call.args[0] = call.args[0].to_array(call.number_rows)?.into();
        }
        invoke_strict_in(call, 1, |args| match self.form {
            Form::Transform | Form::Filter => self.each_item(args),
            Form::Reduce => self.reduce(args),
            Form::Try => {
                let columns = (1..args.arrays.len()).map(|index| args.column(index)).collect::<Result<Vec<_>>>()?;
                let mut parts = Vec::new();
                self.attempt(&columns, 0..args.rows, &mut parts)?;
                Ok(concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
            }
        })
    }
}

impl Holder {
    pub fn new(form: Form, body: Expr, returns: DataType) -> Self {
        let volatility = if body.is_volatile() { Volatility::Volatile } else { Volatility::Immutable };
        let (name, signature) = (format!("{form:?}[{body}]"), Signature::variadic_any(volatility));
        Self { name, form, body, returns, signature, compiled: OnceLock::new() }
    }

    pub fn recipe(&self) -> Recipe {
        Recipe::Holder(self.form, Box::new(self.body.clone()), self.returns.clone())
    }

    fn evaluate(&self, columns: Vec<ArrayRef>, rows: usize) -> Result<ArrayRef> {
        let field = |(at, column): (usize, &ArrayRef)| Field::new(input(at).name, column.data_type().clone(), true);
        let schema = Arc::new(Schema::new(columns.iter().enumerate().map(field).collect::<Vec<_>>()));
        let body = match self.compiled.get() {
            Some(body) => body,
            None => {
                let schema = Arc::new(DFSchema::try_from(Arc::clone(&schema))?);
                let body = simplified(self.body.clone(), Arc::clone(&schema)).unwrap_or_else(|_| self.body.clone());
                let body = create_physical_expr(&body, &schema, &ExecutionProps::new(), &Default::default())?;
                self.compiled.get_or_init(|| body)
            }
        };
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        if rows == 0 {
            return Ok(new_empty_array(&body.data_type(&schema)?));
        }
        body.evaluate(&RecordBatch::try_new_with_options(schema, columns, &options)?)?.into_array(rows)
    }

    /// The arguments from `first` on, at these rows.
    fn captured(args: &Arguments, first: usize, rows: &[usize]) -> Result<Vec<ArrayRef>> {
        (first..args.arrays.len()).map(|index| items_at(&args.column(index)?, rows)).collect()
    }

    fn each_item(&self, args: &Arguments) -> Result<ArrayRef> {
        let (rows, mut owners) = (Rows::of(args, 0), Vec::new());
        let (chosen, offsets) = positions(args, |row, chosen| {
            chosen.extend(rows.range(row));
            owners.resize(chosen.len(), row);
            Ok(())
        })?;
        let items = items_at(rows.items, &chosen)?;
        let columns = [vec![Arc::clone(&items)], Self::captured(args, 1, &owners)?].concat();
        let results = self.evaluate(columns, items.len())?;
        if self.form == Form::Transform {
            return collection(args, offsets, results);
        }
        let truths = results.as_boolean();
        gather(args, &items, |row, kept| {
            let items = offsets[row] as usize..offsets[row + 1] as usize;
            kept.extend(items.filter(|&item| truths.is_valid(item) && truths.value(item)));
            Ok(())
        })
    }

    /// Takes the first item of every row, then the second of those that have one, and so on.
    fn reduce(&self, args: &Arguments) -> Result<ArrayRef> {
        let rows = Rows::of(args, 0);
        let mut open: Vec<usize> = (0..args.rows).filter(|row| args.is_valid(*row)).collect();
        open.sort_by_key(|&row| std::cmp::Reverse(rows.range(row).len()));
        let mut states = items_at(&args.column(1)?, &open)?;
        let mut captured = Self::captured(args, 2, &open)?;
        let (mut finished, mut places) = (vec![new_empty_array(states.data_type())], vec![(0, 0); args.rows]);
        for step in 0.. {
            let count = open.partition_point(|&row| rows.range(row).len() > step);
            if count < open.len() {
                open.drain(count..).zip(count..).for_each(|(row, at)| places[row] = (finished.len(), at));
                finished.push(Arc::clone(&states));
                captured.iter_mut().for_each(|column| *column = column.slice(0, count));
            }
            if count == 0 {
                break;
            }
            let items: Vec<_> = open.iter().map(|&row| rows.range(row).start + step).collect();
            let parameters = [states.slice(0, count), items_at(rows.items, &items)?];
            states = self.evaluate([&parameters[..], &captured].concat(), count)?;
        }
        let (valid, offsets) = positions(args, |row, valid| {
            valid.push(row);
            Ok(())
        })?;
        let places: Vec<_> = valid.into_iter().map(|row| places[row]).collect();
        collection(args, offsets, interleave(&finished.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &places)?)
    }

    /// Cuts the rows into smaller runs until those that fail stand alone.
    fn attempt(&self, columns: &[ArrayRef], rows: Range<usize>, parts: &mut Vec<ArrayRef>) -> Result<()> {
        const RUNS: usize = 16;
        let sliced = columns.iter().map(|column| column.slice(rows.start, rows.len())).collect();
        match self.evaluate(sliced, rows.len()) {
            Ok(results) => parts.push(results),
            Err(error) if !matches!(error.find_root(), DataFusionError::Execution(_)) => return Err(error),
            Err(_) if rows.len() == 1 => parts.push(new_null_array(&self.returns, 1)),
            Err(_) => {
                let length = rows.len().div_ceil(RUNS);
                for start in rows.clone().step_by(length) {
                    self.attempt(columns, start..rows.end.min(start + length), parts)?;
                }
            }
        }
        Ok(())
    }
}
