//! The hash join. All partitions probe one table, which is built from the left input.

mod across;
mod build;
mod colocated;
mod exec;
mod packing;
mod probe;
mod sent;
mod spilled;
mod table;

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{JoinSide, JoinType, NullEquality, Result};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::joins::utils::{ColumnIndex, build_join_schema};
use serde::{Deserialize, Serialize};

use super::key::Key;
pub(crate) use across::BuildSide;
pub(crate) use colocated::{is_colocated, with_colocated_joins};
pub(crate) use exec::JoinExec;
pub(crate) use sent::SentJoin;

/// The build side, and the probe side.
pub(super) type Inputs = [Arc<dyn ExecutionPlan>; 2];

/// What a join does, apart from its inputs.
#[derive(Debug, Clone)]
pub(super) struct Join {
    pub join_type: JoinType,
    /// How many of each side's expressions are its keys. They come first.
    pub keys: usize,
    pub build: Vec<PhysicalExprRef>,
    pub probe: Vec<PhysicalExprRef>,
    build_types: Vec<DataType>,
    pub null_matches: bool,
    /// A right anti join that treats NULL as `NOT IN` does.
    pub is_not_in: bool,
    filter: Option<Residual>,
    pub schema: SchemaRef,
    pub columns: Vec<Origin>,
    pub build_side: BuildSide,
}

/// The rest of the condition, tested on pairs with equal keys.
#[derive(Debug, Clone)]
struct Residual {
    expression: PhysicalExprRef,
    schema: SchemaRef,
    columns: Vec<Origin>,
}

/// A position among a side's expressions.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Origin {
    Build(usize),
    Probe(usize),
    Mark,
}

impl Join {
    /// With its build and probe inputs. It gives the columns `projection` of the stock join, or is `None` if it cannot.
    pub fn of(stock: &HashJoinExec, projection: &[usize]) -> Result<Option<(Self, Inputs)>> {
        let mut inputs = [Arc::clone(stock.left()), Arc::clone(stock.right())];
        let mut schemas = [inputs[0].schema(), inputs[1].schema()];
        for (left, right) in stock.on() {
            let data_type = left.data_type(&schemas[0])?;
            if !Key::supports(&data_type) || right.data_type(&schemas[1])? != data_type {
                return Ok(None);
            }
        }
        let is_not_in = stock.null_aware;
        if stock.contains_projection() || is_not_in && (stock.filter().is_some() || stock.on().len() > 1) {
            return Ok(None);
        }

        let mut sides: [Vec<PhysicalExprRef>; 2] = stock.on().iter().cloned().unzip::<_, _, Vec<_>, Vec<_>>().into();
        let mut origin = |column: &ColumnIndex| {
            let side = match column.side {
                JoinSide::Left => 0,
                JoinSide::Right => 1,
                JoinSide::None => return Origin::Mark,
            };
            let wanted = Column::new(schemas[side].field(column.index).name(), column.index);
            let position = super::position_among(&mut sides[side], Arc::new(wanted));
            // The list of `NOT IN` is usually the smaller side, and must be known before any row can pass.
            if (side == 0) != is_not_in { Origin::Build(position) } else { Origin::Probe(position) }
        };
        let (_, all_columns) = build_join_schema(&schemas[0], &schemas[1], stock.join_type());
        let columns = projection.iter().map(|&index| origin(&all_columns[index])).collect();
        let filter = stock.filter().map(|filter| Residual {
            expression: Arc::clone(filter.expression()),
            schema: Arc::clone(filter.schema()),
            columns: filter.column_indices().iter().map(&mut origin).collect(),
        });
        if is_not_in {
            inputs.reverse();
            schemas.reverse();
            sides.reverse();
        }
        let [build, probe] = sides;
        let join = Self {
            join_type: if is_not_in { stock.join_type().swap() } else { *stock.join_type() },
            keys: stock.on().len(),
            build_types: build.iter().map(|expression| expression.data_type(&schemas[0])).collect::<Result<_>>()?,
            build,
            probe,
            null_matches: stock.null_equality() == NullEquality::NullEqualsNull,
            is_not_in,
            filter,
            schema: Arc::new(stock.schema().project(projection)?),
            columns,
            build_side: BuildSide::Local,
        };
        Ok(Some((join, inputs)))
    }

    pub fn keeps_unmatched_probe_rows(&self) -> bool {
        matches!(self.join_type, JoinType::Right | JoinType::Full | JoinType::RightAnti | JoinType::RightMark)
    }

    pub fn gives_pairs(&self) -> bool {
        matches!(self.join_type, JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full)
    }

    fn marks_probe_rows(&self) -> bool {
        self.keeps_unmatched_probe_rows() || self.join_type == JoinType::RightSemi
    }

    fn marks_build_rows(&self) -> bool {
        use JoinType::*;
        matches!(self.join_type, Left | Full | LeftSemi | LeftAnti | LeftMark)
    }

    fn asks_only_of_probe_rows(&self) -> bool {
        self.marks_probe_rows() && !self.gives_pairs()
    }

    fn asks_only_of_build_rows(&self) -> bool {
        self.marks_build_rows() && !self.gives_pairs()
    }

    fn needs_build_rows(&self) -> bool {
        self.gives_pairs() || self.marks_build_rows() || self.filter.is_some()
    }
}
