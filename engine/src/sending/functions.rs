//! Our functions travel as recipes. DataFusion's have no bytes, and are found by name.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, TableReference, internal_datafusion_err, internal_err};
use datafusion::execution::{FunctionRegistry, SessionStateBuilder, SessionStateDefaults, TaskContext};
use datafusion::logical_expr::{AggregateUDF, Expr, Extension, LogicalPlan, ScalarUDF, WindowUDF, placeholder};
use datafusion_proto::logical_plan::LogicalExtensionCodec;
use datafusion_proto::logical_plan::from_proto::parse_expr;
use datafusion_proto::logical_plan::to_proto::serialize_expr;
use hydrofoil_functions::recipe::{Recipe, aggregate_named};
use hydrofoil_functions::scalar::Form;
use recursive::recursive;
use serde::{Deserialize, Serialize};

use super::converter::LEVELS_PER_PACK;
use super::{SentMessage, unreadable};

static BUILT_IN: LazyLock<Arc<TaskContext>> = LazyLock::new(|| {
    let state = SessionStateBuilder::new()
        .with_scalar_functions(SessionStateDefaults::default_scalar_functions())
        .with_aggregate_functions(SessionStateDefaults::default_aggregate_functions())
        .with_window_functions(SessionStateDefaults::default_window_functions());
    state.build().task_ctx()
});

#[derive(Serialize, Deserialize)]
enum SentFunction {
    Named(String, DataType),
    /// Its body is the last of the parts, and each may name earlier ones.
    Holder(Form, Vec<SentMessage>, DataType),
}

pub(super) fn write_scalar(function: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
    let sent = match Recipe::of(function) {
        None => return Ok(()),
        Some(Recipe::Named(name, to)) => SentFunction::Named(name, to),
        Some(Recipe::Holder(form, body, returns)) => {
            let mut parts = Vec::new();
            in_parts(*body, 0, &mut parts)?;
            SentFunction::Holder(form, parts, returns)
        }
    };
    serde_json::to_writer(bytes, &sent).map_err(|cause| internal_datafusion_err!("{cause}"))
}

pub(super) fn read_scalar(name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
    if bytes.is_empty() {
        return BUILT_IN.udf(name);
    }
    let recipe = match serde_json::from_slice(bytes).map_err(unreadable)? {
        SentFunction::Named(name, to) => Recipe::Named(name, to),
        SentFunction::Holder(form, parts, returns) => Recipe::Holder(form, Box::new(joined(&parts)?), returns),
    };
    recipe.make().ok_or_else(|| unknown(name))
}

/// Gives what stands for `body` in its parent.
#[recursive]
fn in_parts(body: Expr, depth: usize, parts: &mut Vec<SentMessage>) -> Result<Expr> {
    let body = body.map_children(|child| in_parts(child, depth + 1, parts).map(Transformed::yes))?.data;
    if !depth.is_multiple_of(LEVELS_PER_PACK) {
        return Ok(body);
    }
    parts.push(SentMessage::of(serialize_expr(&body, &BodyCodec)?));
    Ok(placeholder(part_name(parts.len() - 1)))
}

fn joined(parts: &[SentMessage]) -> Result<Expr> {
    let mut read = HashMap::new();
    for (number, part) in parts.iter().enumerate() {
        let whole = parse_expr(&part.read()?, &BUILT_IN, &BodyCodec)?.transform_up(|node| {
            let earlier = if let Expr::Placeholder(name) = &node { read.remove(&name.id) } else { None };
            Ok(earlier.map_or(Transformed::no(node), Transformed::yes))
        })?;
        read.insert(part_name(number), whole.data);
    }
    read.into_values().next().ok_or_else(|| unreadable("a function has no body"))
}

fn part_name(number: usize) -> String {
    format!("part {number}")
}

pub(crate) fn is_own_aggregate(function: &AggregateUDF) -> bool {
    aggregate_named(function.name()).is_some_and(|own| *own == *function)
}

pub(crate) fn read_aggregate(name: &str, is_own: bool) -> Result<Arc<AggregateUDF>> {
    if is_own { aggregate_named(name).ok_or_else(|| unknown(name)) } else { BUILT_IN.udaf(name) }
}

pub(super) fn read_window(name: &str) -> Result<Arc<WindowUDF>> {
    BUILT_IN.udwf(name)
}

fn unknown(name: &str) -> datafusion::common::DataFusionError {
    unreadable(format_args!("function {name} is unknown"))
}

/// For the body of a lambda, which holds functions but never a plan.
#[derive(Debug)]
struct BodyCodec;

impl LogicalExtensionCodec for BodyCodec {
    fn try_encode_udf(&self, function: &ScalarUDF, bytes: &mut Vec<u8>) -> Result<()> {
        write_scalar(function, bytes)
    }

    fn try_decode_udf(&self, name: &str, bytes: &[u8]) -> Result<Arc<ScalarUDF>> {
        read_scalar(name, bytes)
    }

    fn try_decode(&self, _: &[u8], _: &[LogicalPlan], _: &TaskContext) -> Result<Extension> {
        no_plan()
    }

    fn try_encode(&self, _: &Extension, _: &mut Vec<u8>) -> Result<()> {
        no_plan()
    }

    fn try_decode_table_provider(
        &self,
        _: &[u8],
        _: &TableReference,
        _: SchemaRef,
        _: &TaskContext,
    ) -> Result<Arc<dyn TableProvider>> {
        no_plan()
    }

    fn try_encode_table_provider(&self, _: &TableReference, _: Arc<dyn TableProvider>, _: &mut Vec<u8>) -> Result<()> {
        no_plan()
    }
}

fn no_plan<T>() -> Result<T> {
    internal_err!("the body of a lambda holds a plan")
}
