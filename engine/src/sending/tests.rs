use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{JoinType, Result};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, ExprFunctionExt, LogicalPlanBuilder, col, lit, scalar_subquery};
use datafusion::physical_plan::{collect, displayable};
use hydrofoil_cache::{ByteCache, DecodedCache};
use hydrofoil_catalog::FileSet;
use hydrofoil_conf::{Config, Optimizations, TableName};
use hydrofoil_functions::aggregate::{max, sum};
use hydrofoil_functions::cast_exactly;
use hydrofoil_functions::scalar::{Arithmetic, Form};
use parquet::arrow::ArrowWriter;

use super::{Node, PlanCodec};
use crate::optimize::Optimizer;
use crate::physical::ready_to_run;
use crate::{Engine, Pins, ScanSource, pin_files};

fn sent(plan: &Node, codec: &PlanCodec) -> Result<Node> {
    codec.receive(&codec.send(Arc::clone(plan))?, &TaskContext::default())
}

pub(crate) fn sent_without_files(plan: &Node) -> Node {
    sent(plan, &PlanCodec { files: HashMap::new(), cache: Arc::new(DecodedCache::new(0)) }).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn another_engine_runs_a_plan_that_it_received() {
    const ROWS: i64 = 300_000;
    let folder = tempfile::tempdir().unwrap();
    let column = |modulus| Arc::new(Int64Array::from_iter_values((0..ROWS).map(|id| id % modulus))) as ArrayRef;
    let rows = RecordBatch::try_from_iter([("id", column(ROWS)), ("k", column(7))]).unwrap();
    let path = folder.path().join("t.parquet");
    let mut writer = ArrowWriter::try_new(File::create(&path).unwrap(), rows.schema(), None).unwrap();
    writer.write(&rows).and_then(|()| writer.close()).unwrap();
    let properties =
        [("path".into(), format!("file://{}", path.display())), ("format".into(), "parquet".into())].into();
    let files = FileSet::list(&properties, ByteCache::off(), tempfile::tempdir().unwrap().path()).await.unwrap();
    let name = TableName::new("lake", "shop", "t");
    let version = pin_files(&files, &name).await.unwrap();

    let source = ScanSource::table(Arc::clone(&version.info().schema));
    let table = LogicalPlanBuilder::scan(name.to_reference(), source, None).unwrap();
    let greatest_k = table.clone().aggregate(Vec::<Expr>::new(), [max().call(vec![col("k")])]).unwrap();
    let greatest_k = scalar_subquery(Arc::new(greatest_k.build().unwrap()));
    // try(cast(abs(id * greatest_k) AS int)) holds a function of each kind.
    let product = datafusion::functions::math::abs()
        .call(vec![Arithmetic::Multiply.function().call(vec![col("id"), greatest_k])]);
    let (attempt, inputs) = Form::Try.close(vec![], cast_exactly(product, &DataType::Int32), DataType::Int32).unwrap();
    let value = attempt.call([vec![lit(true)], inputs].concat());
    let totals = |alias: &str| {
        let rows = table.clone().filter(col("id").gt_eq(lit(100_i64)))?;
        rows.aggregate([col("k")], [sum().call(vec![value.clone()]).alias("total")])?.alias(alias)
    };
    let query = || {
        let all: Expr = WindowFunction::new(max(), vec![col("b.total")]).into();
        let joined = totals("a")?.join_on(totals("b")?.build()?, JoinType::Inner, [col("a.k").eq(col("b.k"))])?;
        let windowed = joined.window([all.partition_by(vec![col("a.k")]).build()?.alias("most")])?;
        windowed.project([col("a.total"), col("most")])?.sort([col("most").sort(false, false)])?.build()
    };
    let [coordinator, worker] =
        ["a", "b"].map(|spill| Engine::new(&Config::default(), &folder.path().join(spill)).unwrap());
    let (pins, enabled) = (Pins::from([(name.clone(), Arc::clone(&version))]), Optimizations::default());
    let (optimizer, query) =
        (Optimizer { engine: &coordinator, pins: &pins, arguments: &[], enabled }, query().unwrap());
    let plan = coordinator.parallel.operators(&optimizer.optimize(&query).await.unwrap().plans, enabled).await.unwrap();

    let error = sent(&plan, &worker.plan_codec(HashMap::new())).unwrap_err().to_string();
    assert!(error.contains("lake.shop.t is not open here"), "{error}");
    let received = sent(&plan, &worker.plan_codec([(name, version.files())].into())).unwrap();
    let text = |plan: &Node| displayable(plan.as_ref()).indent(false).to_string();
    assert_eq!(text(&received), text(&plan));
    for operator in
        ["Scan: TABLE", "Group:", "Join:", "Window:", "Sort:", "SharedScanExec", "WithSharedExec", "ScalarSubqueryExec"]
    {
        assert!(text(&plan).contains(operator), "no {operator} in {}", text(&plan));
    }

    let task = Arc::clone(&worker.parallel.task);
    let batches =
        collect(ready_to_run(received, task.session_config().options(), enabled).unwrap(), task).await.unwrap();
    let mut expected: Vec<i64> = (0..7).map(|k| (100..ROWS).filter(|id| id % 7 == k).sum::<i64>() * 6).collect();
    expected.sort_by_key(|total| -total);
    for column in 0..2 {
        let values =
            batches.iter().flat_map(|batch| batch.column(column).as_primitive::<Int64Type>().values().to_vec());
        assert_eq!(values.collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn a_window_that_would_lose_its_filter_is_not_sent() {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::new(&Config::default(), folder.path()).unwrap();
    let mut call = WindowFunction::new(max(), vec![col("column1")]);
    call.params.filter = Some(Box::new(col("column1").lt(lit(2_i64))));
    let rows = LogicalPlanBuilder::values(vec![vec![lit(1_i64)], vec![lit(2_i64)]]).unwrap();
    let query = rows.window([Expr::from(call)]).unwrap().build().unwrap();
    let plan = engine.parallel.operators(&[query], Optimizations::default()).await.unwrap();
    let error = engine.plan_codec(HashMap::new()).send(plan).unwrap_err().to_string();
    assert!(error.contains("runs only where it was planned"), "{error}");
}
