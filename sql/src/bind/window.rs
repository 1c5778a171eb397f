//! OVER clauses, and moving window functions out of the clauses that use them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, IntervalUnit};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{
    self as plan, Expr, LogicalPlan, WindowFrame, WindowFrameBound, WindowFrameUnits, ident,
};
use datafusion::sql::sqlparser::ast;
use hydrofoil_conf::{Error, Result};
use hydrofoil_functions::type_name;

use super::grouping::collect_parts;
use super::names::Site;
use super::{Binder, check_height, contains, refuse_present};
use crate::starrocks::aggregates::Window;
use crate::starrocks::literal::exactly_as;
use crate::starrocks::operators::same_name;

impl Binder<'_> {
    pub(super) fn window(&self, over: &ast::WindowType, site: &Site) -> Result<Window> {
        let spec = match over {
            ast::WindowType::WindowSpec(spec) => spec,
            ast::WindowType::NamedWindow(name) => {
                match site.windows.iter().find(|window| same_name(&window.0.value, &name.value)) {
                    Some(ast::NamedWindowDefinition(_, ast::NamedWindowExpr::WindowSpec(spec))) => spec,
                    _ => {
                        return Err(Error::invalid(format!(
                            "unknown window `{}`; define it with WINDOW name AS (...)",
                            name.value
                        )));
                    }
                }
            }
        };
        let site = &Site { windows: &[], ..*site };
        let partition_by = self.operands(&spec.partition_by, site)?;
        let order_by = self.operands(spec.order_by.iter().map(|key| &key.expr), site)?;
        let is_nested = partition_by.iter().chain(&order_by).any(|key| contains(&key.expr, is_window));
        refuse_present(&[
            ("a window that extends another", spec.window_name.is_some()),
            ("a window function inside another", is_nested),
        ])?;
        Ok(Window {
            frame: self.frame(spec.window_frame.as_ref(), order_by.first().map(|key| &key.data_type), site)?,
            partition_by: partition_by.into_iter().map(|key| key.expr).collect(),
            order_by: order_by
                .into_iter()
                .zip(&spec.order_by)
                .map(|(key, written)| self.sort_key(key.expr, &written.options))
                .collect::<Result<_>>()?,
        })
    }

    fn frame(
        &self,
        written: Option<&ast::WindowFrame>,
        order_type: Option<&DataType>,
        site: &Site,
    ) -> Result<WindowFrame> {
        use ast::WindowFrameBound::{CurrentRow, Following, Preceding};
        let (units, start, end) = match written {
            Some(frame) => (frame.units, &frame.start_bound, frame.end_bound.as_ref().unwrap_or(&CurrentRow)),
            None => (ast::WindowFrameUnits::Range, &Preceding(None), &CurrentRow),
        };
        let has_offset = [start, end].iter().any(|bound| matches!(bound, Preceding(Some(_)) | Following(Some(_))));
        refuse_present(&[
            ("a GROUPS frame", units == ast::WindowFrameUnits::Groups),
            ("a RANGE frame with an offset", units == ast::WindowFrameUnits::Range && has_offset),
        ])?;
        let backwards = || Error::invalid("this window frame ends before it starts; swap its bounds");
        if matches!((start, end), (Following(None), _) | (_, Preceding(None))) {
            return Err(backwards());
        }
        // DataFusion wants an absent offset to have the type that an offset would.
        let (units, offset_type, start, end) = match (units, order_type) {
            (ast::WindowFrameUnits::Rows, _) => (WindowFrameUnits::Rows, DataType::UInt64, start, end),
            // With no order, all the rows are peers.
            (_, None) => (WindowFrameUnits::Rows, DataType::UInt64, &Preceding(None), &Following(None)),
            (_, Some(moment)) if moment.is_temporal() => {
                (WindowFrameUnits::Range, DataType::Interval(IntervalUnit::MonthDayNano), start, end)
            }
            (_, Some(other @ (DataType::BinaryView | DataType::Struct(_) | DataType::Map(..)))) => {
                let frame = format!("a RANGE frame ordered by {}", type_name(other));
                return Err(Error::unsupported(format!("{frame} is not supported; give the window a ROWS frame")));
            }
            (_, Some(other)) => (WindowFrameUnits::Range, other.clone(), start, end),
        };
        let bound = |written: &ast::WindowFrameBound| -> Result<(WindowFrameBound, i64)> {
            let (offset, rows) = match written {
                CurrentRow => return Ok((WindowFrameBound::CurrentRow, 0)),
                Preceding(None) | Following(None) => (ScalarValue::try_new_null(&offset_type)?, i64::MAX),
                Preceding(Some(offset)) | Following(Some(offset)) => {
                    self.frame_offset(offset, site).map(|rows| ((rows as u64).into(), rows))?
                }
            };
            Ok(match written {
                Preceding(_) => (WindowFrameBound::Preceding(offset), -rows),
                _ => (WindowFrameBound::Following(offset), rows),
            })
        };
        let ((start, first_row), (end, last_row)) = (bound(start)?, bound(end)?);
        if first_row > last_row { Err(backwards()) } else { Ok(WindowFrame::new_bounds(units, start, end)) }
    }

    fn frame_offset(&self, written: &ast::Expr, site: &Site) -> Result<i64> {
        match self.operand(written, site)?.value().and_then(|offset| exactly_as(offset, &DataType::Int32)) {
            Some(ScalarValue::Int32(Some(rows @ 0..))) => Ok(rows.into()),
            _ => Err(Error::invalid("the offset of a window frame must be a constant whole number, 0 or more")),
        }
    }
}

fn is_window(expr: &Expr) -> bool {
    matches!(expr, Expr::WindowFunction(_))
}

/// Adds a step for each way of partitioning and ordering, and makes `results` read from them.
pub fn compute_windows(mut plan: LogicalPlan, results: Vec<&mut Expr>) -> Result<LogicalPlan> {
    let mut calls = collect_parts(&results, is_window)?;
    let mut columns = HashMap::new();
    while let Some(Expr::WindowFunction(first)) = calls.first().cloned() {
        let shares_sort = |call: &mut Expr| matches!(call, Expr::WindowFunction(call) if call.params.partition_by == first.params.partition_by && call.params.order_by == first.params.order_by);
        let step = calls.extract_if(.., shares_sort).map(|call| {
            let name = format!("__window_{}", columns.len());
            columns.insert(call.clone(), ident(&name));
            call.alias(name)
        });
        plan = LogicalPlan::Window(plan::Window::try_new(step.collect(), Arc::new(plan))?);
        check_height(&plan)?;
    }
    for result in results.into_iter().filter(|_| !columns.is_empty()) {
        let replace = |part: Expr| Ok(columns.get(&part).cloned().map_or(Transformed::no(part), Transformed::yes));
        *result = std::mem::take(result).transform_down(replace)?.data;
    }
    Ok(plan)
}
