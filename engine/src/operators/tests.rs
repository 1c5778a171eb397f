//! Our operators against DataFusion's, on seeded random rows, with memory to spare and with almost none.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::{SortOptions, cast};
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::{JoinType, NullEquality, ScalarValue};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::TaskContext;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::functions_window::lead_lag::{lag_udwf, lead_udwf};
use datafusion::functions_window::nth_value::{first_value_udwf, last_value_udwf};
use datafusion::functions_window::rank::{dense_rank_udwf, rank_udwf};
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::logical_expr::{
    AggregateUDF, Operator, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowFunctionDefinition,
};
use datafusion::physical_expr::aggregate::AggregateExprBuilder;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::{LexOrdering, PhysicalExprRef, PhysicalSortExpr};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::{WindowAggExec, create_window_expr};
use datafusion::physical_plan::{ExecutionPlan, collect};
use hydrofoil_functions::aggregate::{count, max, sum};
use rand::prelude::*;

use super::with_own_operators;
use crate::sending::sent_without_files;

type Plan = Arc<dyn ExecutionPlan>;

const KEY_TYPES: [DataType; 8] = [
    DataType::Int64,
    DataType::Int32,
    DataType::Int8,
    DataType::Boolean,
    DataType::Float64,
    DataType::Decimal128(38, 2),
    DataType::Timestamp(TimeUnit::Microsecond, None),
    DataType::Utf8View,
];

/// In place of a count of distinct values.
const ASCENDING: i64 = 0;

/// The columns have these types, and then comes a BIGINT of few values.
fn random_rows(random: &mut StdRng, types: &[DataType], rows: usize, distinct: i64, stride: i64) -> Plan {
    let null_share = *[0.0, 0.0, 0.1].choose(random).unwrap();
    let mut column = |data_type: &DataType, distinct: i64, stride: i64| -> ArrayRef {
        let number = |_| (!random.random_bool(null_share)).then(|| random.random_range(0..distinct) - distinct / 2);
        let numbers: Vec<_> = match distinct {
            ASCENDING => (0..rows as i64).map(|row| Some(row * 2 / 3 % 300_000)).collect(),
            _ => (0..rows).map(number).collect(),
        };
        let numbers = numbers.into_iter();
        match data_type {
            DataType::Utf8View => {
                let text = |number: i64| format!("{number:0width$}", width = number.rem_euclid(20) as usize);
                Arc::new(numbers.map(|number| number.map(text)).collect::<StringViewArray>())
            }
            DataType::Int64 => Arc::new(numbers.map(|number| Some(number? * stride)).collect::<Int64Array>()),
            other => cast(&numbers.collect::<Int64Array>(), other).unwrap(),
        }
    };
    let mut columns: Vec<_> = types.iter().map(|data_type| column(data_type, distinct, stride)).collect();
    columns.push(column(&DataType::Int64, 10, 1));
    let named = columns.into_iter().enumerate().map(|(index, column)| (format!("c{index}"), column, true));
    let all = RecordBatch::try_from_iter_with_nullable(named).unwrap();
    let mut partitions = vec![Vec::new(); random.random_range(1..4)];
    for start in (0..rows).step_by(500) {
        partitions.choose_mut(random).unwrap().push(all.slice(start, 500.min(rows - start)));
    }
    MemorySourceConfig::try_new_exec(&partitions, all.schema(), None).unwrap()
}

fn column(index: usize) -> PhysicalExprRef {
    Arc::new(Column::new(&format!("c{index}"), index))
}

async fn rows_of(plan: &Plan, memory: usize) -> Vec<Vec<String>> {
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(memory, 1.0).build_arc().unwrap();
    let batches = collect(Arc::clone(plan), Arc::new(TaskContext::default().with_runtime(runtime))).await.unwrap();
    let text = |column: &ArrayRef, row| {
        if column.is_null(row) { "NULL".into() } else { array_value_to_string(column, row).unwrap() }
    };
    let rows = batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)));
    rows.map(|(batch, row)| batch.columns().iter().map(|column| text(column, row)).collect()).collect()
}

/// Returns whether ours spilled. For odd seeds, ours is first sent as to a worker.
async fn assert_alike(own: &Plan, stock: &Plan, memory: usize, seed: u64) -> bool {
    assert_ne!(own.name(), stock.name());
    let own = &if seed % 2 == 1 { sent_without_files(own) } else { Arc::clone(own) };
    let (mut expected, mut actual) = (rows_of(stock, usize::MAX).await, rows_of(own, memory).await);
    expected.sort();
    actual.sort();
    assert!(actual == expected, "seed {seed}: {} rows, not {}", actual.len(), expected.len());
    own.metrics().unwrap().spilled_bytes().unwrap() > 0
}

fn key_types(random: &mut StdRng) -> Vec<DataType> {
    let count = *[1, 1, 2, 3].choose(random).unwrap();
    (0..count)
        .map(|_| if random.random() { DataType::Int64 } else { KEY_TYPES.choose(random).unwrap().clone() })
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_of_every_type_agree() {
    use JoinType::*;
    let mut spills = 0;
    for seed in 0..154 {
        let random = &mut StdRng::seed_from_u64(seed);
        let types = [Inner, Left, Right, Full, LeftSemi, RightSemi, LeftAnti, RightAnti, LeftMark, RightMark, LeftAnti];
        let (join_type, is_not_in) = (types[seed as usize % 11], seed % 11 == 10);
        let keys = if is_not_in { vec![DataType::Int64] } else { key_types(random) };
        let (distinct, stride) = (*[2, 30, 3000].choose(random).unwrap(), *[1, 1 << 40].choose(random).unwrap());
        let most_rows = if distinct == 2 || keys.contains(&DataType::Boolean) { 200 } else { 1200 };
        let mut side = || {
            let rows = *[0, 3, most_rows, most_rows, most_rows].choose(random).unwrap();
            random_rows(random, &keys, rows, distinct, stride)
        };
        let (left, right): (Plan, _) = (Arc::new(CoalescePartitionsExec::new(side())), side());
        let filter = (!is_not_in && random.random()).then(|| {
            let value = left.schema().field(keys.len()).clone();
            let schema =
                datafusion::arrow::datatypes::Schema::new(vec![value.clone().with_name("c0"), value.with_name("c1")]);
            let columns = JoinFilter::build_column_indices(vec![keys.len()], vec![keys.len()]);
            JoinFilter::new(Arc::new(BinaryExpr::new(column(0), Operator::Lt, column(1))), columns, Arc::new(schema))
        });
        let nulls =
            if !is_not_in && random.random() { NullEquality::NullEqualsNull } else { NullEquality::NullEqualsNothing };
        let on = (0..keys.len()).map(|key| (column(key), column(key))).collect();
        let stock = HashJoinExec::try_new(
            left,
            right,
            on,
            filter,
            &join_type,
            None,
            PartitionMode::CollectLeft,
            nulls,
            is_not_in,
        );
        let memory = *[2000, 1 << 30].choose(random).unwrap();
        let stock: Plan = Arc::new(stock.unwrap());
        let own = with_own_operators(Arc::clone(&stock), Default::default()).unwrap();
        spills += usize::from(assert_alike(&own, &stock, memory, seed).await);
    }
    assert!(spills > 30, "{spills}");
}

#[tokio::test(flavor = "multi_thread")]
async fn groupings_agree() {
    let mut spills = 0;
    for seed in 0..60 {
        let random = &mut StdRng::seed_from_u64(seed);
        let is_large = seed < 2;
        let keys = if is_large { vec![DataType::Int64] } else { key_types(random) };
        let rows = if is_large { 600_000 } else { *[0, 5, 4000, 4000].choose(random).unwrap() };
        let distinct =
            if is_large { [20_000_000, ASCENDING][seed as usize] } else { *[2, 300, 400_000].choose(random).unwrap() };
        let stride = if is_large { 1 } else { *[1, 1 << 30].choose(random).unwrap() };
        let input = random_rows(random, &keys, rows, distinct, stride);
        let schema = input.schema();
        let call = |function: Arc<AggregateUDF>, is_distinct| {
            let builder = AggregateExprBuilder::new(function, vec![column(keys.len())]).schema(Arc::clone(&schema));
            Arc::new(builder.alias("a").with_distinct(is_distinct).build().unwrap())
        };
        let mut calls = vec![call(sum(), false), call(count(), false), call(max(), false), call(sum(), true)];
        calls.truncate(if is_large { 1 } else { 4 });
        let filters = vec![None; calls.len()];
        let by = PhysicalGroupBy::new_single((0..keys.len()).map(|key| (column(key), format!("c{key}"))).collect());
        let half = |mode, by, input| -> Plan {
            Arc::new(
                AggregateExec::try_new(mode, by, calls.clone(), filters.clone(), input, Arc::clone(&schema)).unwrap(),
            )
        };
        let first = half(AggregateMode::Partial, by.clone(), input);
        let own = with_own_operators(half(AggregateMode::Final, by.as_final(), Arc::clone(&first)), Default::default());
        let stock = half(AggregateMode::Final, by.as_final(), Arc::new(CoalescePartitionsExec::new(first)));
        let memory = if is_large { 1 << 30 } else { *[100_000, 1 << 30].choose(random).unwrap() };
        spills += usize::from(assert_alike(&own.unwrap(), &stock, memory, seed).await);
    }
    assert!(spills > 3, "{spills}");
}

#[tokio::test(flavor = "multi_thread")]
async fn windows_agree() {
    for seed in 0..30 {
        let random = &mut StdRng::seed_from_u64(seed);
        let keys = [key_types(random), key_types(random)].concat();
        let (rows, distinct) = (if seed < 3 { 20_000 } else { 600 }, *[3, 40].choose(random).unwrap());
        let input = random_rows(random, &keys, rows, distinct, 1 << 50);
        // The last column is a key too, so that rows which tie are alike.
        let mut sort = |index| PhysicalSortExpr::new(column(index), SortOptions::new(random.random(), random.random()));
        let order: Vec<_> = (0..=keys.len()).map(&mut sort).collect();
        let (partition_by, order_by) = order.split_at(seed as usize % 3);
        let partition_by: Vec<_> = partition_by.iter().map(|key| Arc::clone(&key.expr)).collect();

        let start = WindowFrameBound::Preceding(ScalarValue::UInt64(None));
        let rows_to = |end| WindowFrame::new_bounds(WindowFrameUnits::Rows, start.clone(), end);
        let frames = [
            rows_to(WindowFrameBound::CurrentRow),
            rows_to(WindowFrameBound::Following(ScalarValue::UInt64(None))),
            WindowFrame::new(Some(false)),
            WindowFrame::new_bounds(
                WindowFrameUnits::Rows,
                WindowFrameBound::Preceding(3u64.into()),
                WindowFrameBound::Preceding(1u64.into()),
            ),
            WindowFrame::new_bounds(
                WindowFrameUnits::Rows,
                WindowFrameBound::CurrentRow,
                WindowFrameBound::Following(2u64.into()),
            ),
        ];
        let aggregates: [WindowFunctionDefinition; 5] =
            [sum().into(), count().into(), max().into(), first_value_udwf().into(), last_value_udwf().into()];
        let mut calls: Vec<_> =
            aggregates.iter().flat_map(|call| frames.iter().map(|frame| (call.clone(), frame, 1))).collect();
        calls.extend(
            [(row_number_udwf(), 0), (rank_udwf(), 0), (dense_rank_udwf(), 0), (lag_udwf(), 1), (lead_udwf(), 1)]
                .map(|(call, arguments)| (call.into(), &frames[0], arguments)),
        );
        let function = |(call, frame, arguments): (_, &WindowFrame, usize)| {
            let (arguments, frame) = (vec![column(keys.len()); arguments], Arc::new(frame.clone()));
            create_window_expr(
                &call,
                "w".into(),
                &arguments,
                &partition_by,
                order_by,
                frame,
                input.schema(),
                false,
                false,
                None,
            )
            .unwrap()
        };
        let functions: Vec<_> = calls.into_iter().skip(if seed < 3 { 25 } else { 0 }).map(function).collect();
        let sorted = Arc::new(SortExec::new(
            LexOrdering::new(order.clone()).unwrap(),
            Arc::new(CoalescePartitionsExec::new(Arc::clone(&input))),
        ));
        let stock: Plan = Arc::new(WindowAggExec::try_new(functions.clone(), sorted, false).unwrap());
        let own =
            with_own_operators(Arc::new(WindowAggExec::try_new(functions, input, false).unwrap()), Default::default());
        assert_alike(&own.unwrap(), &stock, 1 << 30, seed).await;
    }
}
