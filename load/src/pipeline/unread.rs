//! Finds the rows in which an expression gives NULL because it could not read a value.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use datafusion::arrow::compute::{filter_record_batch, is_null};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{Case, Expr};
use hydrofoil_conf::Result;
use hydrofoil_engine::evaluate;
use hydrofoil_engine::text::excerpt;
use hydrofoil_functions::text::write_value;
use hydrofoil_functions::type_name;
use hydrofoil_tables::Misfit;

/// Some of a piece's rows, and their numbers in it.
struct Suspects {
    rows: RecordBatch,
    numbers: Vec<usize>,
}

/// `values` are those of `expr` over `rows`. A row may be there more than once, with its innermost cause first.
pub(super) fn find(expr: &Expr, rows: &RecordBatch, values: &ArrayRef) -> Result<Vec<Misfit>> {
    let mut misfits = Vec::new();
    if values.null_count() > 0 {
        let all = Suspects { rows: rows.clone(), numbers: (0..rows.num_rows()).collect() };
        all.only(&is_null(values)?)?.search(expr, &mut misfits)?;
    }
    Ok(misfits)
}

impl Suspects {
    /// `kept` has no NULL.
    fn only(&self, kept: &BooleanArray) -> Result<Self> {
        let numbers = kept.values().set_indices().map(|row| self.numbers[row]).collect();
        Ok(Self { rows: filter_record_batch(&self.rows, kept)?, numbers })
    }

    fn search(&self, expr: &Expr, misfits: &mut Vec<Misfit>) -> Result<()> {
        match expr {
            _ if self.numbers.is_empty() => return Ok(()),
            // Its author has said what to do without the value.
            Expr::IsNull(_) => return Ok(()),
            Expr::Case(case) => return self.search_branches(case, misfits),
            _ => {}
        }
        let mut children = Vec::new();
        expr.apply_children(|child| {
            children.push(child);
            Ok(TreeNodeRecursion::Continue)
        })?;
        children.into_iter().try_for_each(|child| self.search(child, misfits))?;
        if let Expr::ScalarFunction(call) = expr {
            self.check_call(expr, call, misfits);
        }
        Ok(())
    }

    /// Each part is searched only in the rows that reach it.
    fn search_branches(&self, case: &Case, misfits: &mut Vec<Misfit>) -> Result<()> {
        let mut left = Self { rows: self.rows.clone(), numbers: self.numbers.clone() };
        for (when, then) in &case.when_then_expr {
            let when = Expr::clone(when);
            let test = case.expr.iter().fold(when, |when, subject| Expr::clone(subject).eq(when));
            left.search(&test, misfits)?;
            let Ok(holds) = evaluate(&test, &left.rows) else { return Ok(()) };
            let Some(holds) = holds.as_boolean_opt() else { continue };
            let rows_where = |wanted: bool| {
                holds.iter().map(|holds| Some((holds == Some(true)) == wanted)).collect::<BooleanArray>()
            };
            left.only(&rows_where(true))?.search(then, misfits)?;
            left = left.only(&rows_where(false))?;
        }
        case.else_expr.iter().try_for_each(|otherwise| left.search(otherwise, misfits))
    }

    fn check_call(&self, expr: &Expr, call: &ScalarFunction, misfits: &mut Vec<Misfit>) {
        let known_flaw = match call.name() {
            "parse_json" => Some("is not JSON"),
            "to_unix_seconds" => Some("is not a valid datetime"),
            "from_unix_seconds" => Some("is out of range for from_unixtime, which takes seconds"),
            "convert_zone" => Some("has no time in convert_tz; check its time zones"),
            name if name.starts_with("cast_to_") || name == "parse_time" => None,
            _ => return,
        };
        // A part that AND or OR has skipped may fail.
        let arguments = call.args.iter().map(|argument| evaluate(argument, &self.rows)).collect::<Result<Vec<_>>>();
        let (Ok(arguments), Ok(results)) = (arguments, evaluate(expr, &self.rows)) else { return };
        if known_flaw.is_none() && *arguments[0].data_type() != DataType::Utf8View {
            return;
        }
        let flaw =
            known_flaw.map_or_else(|| format!("is not a valid {}", type_name(results.data_type())), String::from);
        let gaps: Vec<_> = arguments.iter().filter_map(|argument| argument.logical_nulls()).collect();
        for row in (0..results.len()).filter(|row| results.is_null(*row) && gaps.iter().all(|gap| gap.is_valid(*row))) {
            let mut text = Vec::new();
            write_value(&arguments[0], row, &mut text);
            if !text.is_empty() {
                let reason = format!("'{}' {flaw}", excerpt(&String::from_utf8_lossy(&text)));
                misfits.push(Misfit { row: self.numbers[row], reason });
            }
        }
    }
}
