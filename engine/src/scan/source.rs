//! A table as a logical plan sees it: a schema, and no version.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan, TableSource};
use hydrofoil_catalog::Colocation;
use hydrofoil_conf::{Optimizations, Result, TableName};

#[derive(Debug)]
pub struct ScanSource {
    schema: SchemaRef,
    is_materialized_view: bool,
    rollup: Option<Arc<str>>,
}

impl ScanSource {
    pub fn table(schema: SchemaRef) -> Arc<dyn TableSource> {
        Arc::new(Self { schema, is_materialized_view: false, rollup: None })
    }

    /// `schema` may leave out the hidden columns, which come last.
    pub fn materialized_view(schema: SchemaRef) -> Arc<dyn TableSource> {
        Arc::new(Self { schema, is_materialized_view: true, rollup: None })
    }

    /// A materialized view that `EXPLAIN` also calls the rollup `name`.
    pub fn rollup(schema: SchemaRef, name: &str) -> Arc<dyn TableSource> {
        Arc::new(Self { schema, is_materialized_view: true, rollup: Some(name.into()) })
    }
}

impl TableSource for ScanSource {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> datafusion::common::Result<Vec<TableProviderFilterPushDown>> {
        let needs_more_than_the_row = |node: &Expr| {
            Ok(node.is_volatile_node()
                || matches!(
                    node,
                    Expr::ScalarSubquery(_)
                        | Expr::InSubquery(_)
                        | Expr::Exists(_)
                        | Expr::SetComparison(_)
                        | Expr::OuterReferenceColumn(..)
                ))
        };
        let support = |filter: &&Expr| match filter.exists(needs_more_than_the_row)? {
            true => Ok(TableProviderFilterPushDown::Unsupported),
            false => Ok(TableProviderFilterPushDown::Exact),
        };
        filters.iter().map(support).collect()
    }
}

/// What an optimised plan asks of a table. Its filters may hold placeholders.
#[derive(Debug, Clone)]
pub(crate) struct ScanRequest {
    pub table: TableName,
    pub is_materialized_view: bool,
    pub table_schema: SchemaRef,
    pub projection: Vec<usize>,
    pub output_schema: SchemaRef,
    pub filters: Vec<FilterRequest>,
    pub rollup: Option<Arc<str>>,
    pub enabled: Optimizations,
    /// The plan around it may rely on this.
    pub colocation: Option<Colocation>,
}

#[derive(Debug, Clone)]
pub(crate) struct FilterRequest {
    pub expression: Expr,
    /// The table's columns that it reads, and their schema.
    pub columns: Arc<[usize]>,
    pub schema: DFSchema,
}

impl ScanRequest {
    /// `None` for a table that is not made of files, such as a system table.
    pub fn new(scan: &TableScan) -> Result<Option<Self>> {
        let Some(source) = scan.source.downcast_ref::<ScanSource>() else { return Ok(None) };
        let schema = &source.schema;
        let filter = |expression: Expr| {
            let columns = expression.column_refs().into_iter().map(|column| schema.index_of(&column.name));
            let mut columns = columns.collect::<Result<Vec<_>, _>>()?;
            columns.sort_unstable();
            let schema = DFSchema::try_from(schema.project(&columns)?)?;
            Ok(FilterRequest { expression, columns: columns.into(), schema })
        };
        let mut filters =
            unnormalize_cols(scan.filters.iter().cloned()).into_iter().map(filter).collect::<Result<Vec<_>>>()?;
        filters.sort_by_cached_key(FilterRequest::cost);
        let projection = scan.projection.clone().unwrap_or_else(|| (0..schema.fields().len()).collect());
        Ok(Some(Self {
            table: TableName::from_reference(&scan.table_name),
            is_materialized_view: source.is_materialized_view,
            output_schema: Arc::new(schema.project(&projection)?),
            table_schema: Arc::clone(schema),
            projection,
            filters,
            rollup: source.rollup.clone(),
            enabled: Optimizations::default(),
            colocation: None,
        }))
    }
}

impl FilterRequest {
    /// Cheap filters go first, so that dear ones see fewer rows.
    fn cost(&self) -> (bool, bool) {
        let calls = self.expression.exists(|node| Ok(matches!(node, Expr::Like(_) | Expr::ScalarFunction(_))));
        (calls.unwrap_or(true), self.schema.fields().iter().any(|field| !field.data_type().is_primitive()))
    }
}
