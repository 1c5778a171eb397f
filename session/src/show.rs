//! `SHOW` and `DESC`, with StarRocks' columns.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, ident};
use hydrofoil_conf::{DEFAULT_CATALOG, Error, Result, TableName, Variables};
use hydrofoil_engine::evaluate;
use hydrofoil_functions::type_name;
use hydrofoil_mv::{Database, MaterializedView, Object};
use hydrofoil_sql::{ColumnAlias, Show, ShowFilter, ShowSubject, bind_expression};
use hydrofoil_storage::NativeTable;
use hydrofoil_tables::Table;

use crate::catalogs::CatalogDefinition;
use crate::connections::Running;
use crate::listing::{NUMBER, Row, TEXT, lines, row, schema, sorted, table, text_table};
use crate::system::views;
use crate::{Control, Session, show_tables};

const KEY_COLUMNS: &[&str] = &[
    "Table",
    "Non_unique",
    "Key_name",
    "Seq_in_index",
    "Column_name",
    "Collation",
    "Cardinality",
    "Sub_part",
    "Packed",
    "Null",
    "Index_type",
    "Comment",
];

impl Session {
    pub(crate) async fn show(&self, show: Show, running: &Running) -> Result<RecordBatch> {
        let named_by = if matches!(show.subject, ShowSubject::MaterializedViews { .. }) { 2 } else { 0 };
        let listing = self.list(show.subject, running).await?;
        let listing = sorted(self.filtered(listing, show.filter, named_by)?, &show.order_by)?;
        let (skipped, shown) = show.limit.unwrap_or((0, usize::MAX));
        let first = skipped.min(listing.num_rows());
        Ok(listing.slice(first, shown.min(listing.num_rows() - first)))
    }

    fn filtered(&self, listing: RecordBatch, filter: Option<ShowFilter>, named_by: usize) -> Result<RecordBatch> {
        let condition = match filter {
            None => return Ok(listing),
            Some(ShowFilter::Like(pattern)) => ident(listing.schema().field(named_by).name())
                .like(Expr::Literal(ScalarValue::Utf8View(Some(pattern)), None)),
            Some(ShowFilter::Where(text)) => {
                bind_expression(&text, &listing.schema(), &self.context(&self.variables, false))?
            }
        };
        let kept = evaluate(&condition, &listing)?;
        let kept = kept
            .as_boolean_opt()
            .ok_or_else(|| Error::invalid("the WHERE of SHOW is not a condition; compare a column"))?;
        Ok(filter_record_batch(&listing, kept)?)
    }

    async fn list(&self, subject: ShowSubject, running: &Running) -> Result<RecordBatch> {
        let (instance, snapshot) = (&self.instance, self.instance.storage.metadata().snapshot());
        match subject {
            ShowSubject::Catalogs => self.catalogs(),
            ShowSubject::Loads { database, listing } => self.show_loads(database.as_ref(), listing).await,
            ShowSubject::Databases { catalog } => {
                lines("Database", instance.databases(catalog.as_ref().unwrap_or(&self.scope.catalog)).await?)
            }
            ShowSubject::Tables { database, full } => {
                let (catalog, database) = self.scope.database(database.as_ref())?;
                let rows: Vec<Row> = instance
                    .tables(&catalog, &database)
                    .await?
                    .into_iter()
                    .map(|(name, kind)| row![name, kind])
                    .collect();
                text_table(&[&format!("Tables_in_{database}"), "Table_type"][..1 + usize::from(full)], &rows)
            }
            ShowSubject::Columns { table, full } => self.columns(&self.scope.table(&table)?, full, running).await,
            ShowSubject::Files(call) => Self::described(&instance.pin_files(&call).await?.info().schema, &[], false),
            ShowSubject::Keys(table) => {
                let name = self.scope.table(&table)?;
                instance.columns(&name, running.arrival).await?;
                text_table(
                    KEY_COLUMNS,
                    &Table::if_named(&snapshot, &name)?.iter().flat_map(show_tables::index_rows).collect::<Vec<_>>(),
                )
            }
            ShowSubject::AllColumns(table) => {
                show_tables::all_columns(&Table::named(&snapshot, &self.scope.table(&table)?)?, &snapshot)
            }
            ShowSubject::Tablets { table, partitions } => {
                show_tables::tablets(&Table::named(&snapshot, &self.scope.table(&table)?)?, &partitions, &snapshot)
            }
            ShowSubject::SchemaChanges { database } => self.schema_changes(database.as_ref()),
            ShowSubject::RollupJobs { database } => self.rollup_jobs(database.as_ref()),
            ShowSubject::Partitions(table) => self.partitions(&self.scope.table(&table)?, running).await,
            ShowSubject::TemporaryPartitions(table) => {
                let table = Table::named(&snapshot, &self.scope.table(&table)?)?;
                show_tables::partitions(&table.with_temporary_partitions()?, &snapshot)
            }
            ShowSubject::TemporaryTables { database } => self.temporary_tables(database.as_ref()),
            ShowSubject::Changes { table, since } => {
                self.show_changes(&self.scope.table(&table)?, &since, running).await
            }
            ShowSubject::MaterializedViews { database } => {
                let database = match (&database, &self.scope.database) {
                    (None, None) => None,
                    _ => Some(self.scope.database(database.as_ref())?),
                };
                self.materialized_views(database)
            }
            ShowSubject::Recommendations => self.recommendations().await,
            ShowSubject::Variables { global } => {
                let defaults = Variables::of_server(&instance.config);
                let variables = if global { &defaults } else { &self.variables };
                text_table(
                    &["Variable_name", "Value"],
                    &variables.list().map(|(name, value)| row![name, value]).collect::<Vec<_>>(),
                )
            }
            ShowSubject::Warnings => table(schema(&[("Level", TEXT), ("Code", NUMBER), ("Message", TEXT)]), &[]),
            ShowSubject::Server(listing) => self.show_server(listing).await,
            ShowSubject::ProcessList => self.processes(),
            ShowSubject::CreateCatalog(name) => self.show_create_catalog(&name),
            ShowSubject::CreateTable(table) => self.show_create_table(&self.scope.table(&table)?, running).await,
        }
    }

    fn catalogs(&self) -> Result<RecordBatch> {
        let snapshot = self.instance.storage.metadata().snapshot();
        let mut rows = vec![row![DEFAULT_CATALOG, "Internal", "Native tables, and logical and materialized views"]];
        for (name, definition) in snapshot.list::<CatalogDefinition>("")? {
            rows.push(row![
                name,
                self.instance.catalogs.get(&snapshot, name)?.type_name(),
                definition.comment.as_ref()
            ]);
        }
        text_table(&["Catalog", "Type", "Comment"], &rows)
    }

    async fn columns(&self, name: &TableName, full: bool, running: &Running) -> Result<RecordBatch> {
        let snapshot = self.instance.storage.metadata().snapshot();
        let aliases = match Object::find(&snapshot, name)?.as_deref() {
            Some(Object::View(view)) => view.columns.clone(),
            Some(Object::Materialized(id)) => MaterializedView::get(&snapshot, *id)?.columns.clone(),
            Some(Object::Table(_)) => {
                return column_listing(&show_tables::column_rows(&Table::named(&snapshot, name)?), full);
            }
            None => Vec::new(),
        };
        Self::described(&*self.instance.columns(name, running.arrival).await?, &aliases, full)
    }

    fn described(columns: &Schema, aliases: &[ColumnAlias], full: bool) -> Result<RecordBatch> {
        let column = |(index, field): (usize, &Arc<Field>)| {
            let comment = aliases.get(index).and_then(|alias| alias.comment.as_deref()).unwrap_or_default();
            let nullable = if field.is_nullable() { "YES" } else { "NO" };
            row![field.name(), type_name(field.data_type()), None::<&str>, nullable, "", None::<&str>, "", "", comment]
        };
        column_listing(&columns.fields().iter().enumerate().map(column).collect::<Vec<_>>(), full)
    }

    async fn partitions(&self, name: &TableName, running: &Running) -> Result<RecordBatch> {
        let snapshot = self.instance.storage.metadata().snapshot();
        if let Some(version) = self.instance.external_version(name, running.arrival).await? {
            let splits = version.splits(&hydrofoil_catalog::Predicate::Always).await?;
            let names: std::collections::BTreeSet<_> =
                splits.iter().map(|split| &split.partition).filter(|name| !name.is_empty()).collect();
            return lines("PartitionName", names);
        }
        if let Some(table) = Table::if_named(&snapshot, name)? {
            return show_tables::partitions(&table, &snapshot);
        }
        let view = MaterializedView::named(&snapshot, name)?;
        let stored = NativeTable::get(&snapshot, view.id)?;
        let partition = |(_, partition): (_, Arc<hydrofoil_storage::Partition>)| {
            let bytes: u64 = partition.segments.iter().map(|segment| segment.bytes + segment.index_bytes).sum();
            let buckets = u64::from(stored.distribution.buckets);
            row![view.partition_name(&stored, &partition.values), partition.version, buckets, bytes, partition.rows()]
        };
        let columns = [
            ("PartitionName", TEXT),
            ("VisibleVersion", NUMBER),
            ("Buckets", NUMBER),
            ("DataSize", NUMBER),
            ("RowCount", NUMBER),
        ];
        table(schema(&columns), &stored.partitions(&snapshot)?.into_iter().map(partition).collect::<Vec<_>>())
    }

    /// The system table's older columns, in lower case.
    fn materialized_views(&self, database: Option<(String, String)>) -> Result<RecordBatch> {
        const RENAMED: &[(&str, &str)] = &[
            ("MATERIALIZED_VIEW_ID", "id"),
            ("TABLE_SCHEMA", "database_name"),
            ("TABLE_NAME", "name"),
            ("TABLE_ROWS", "rows"),
            ("MATERIALIZED_VIEW_DEFINITION", "text"),
        ];
        let snapshot = self.instance.storage.metadata().snapshot();
        let mut listed = MaterializedView::all(&snapshot)?;
        if let Some((catalog, database)) = database {
            if catalog == DEFAULT_CATALOG {
                Database::require(&snapshot, &database)?;
            }
            listed.retain(|view| view.name.catalog == catalog && view.name.database == database);
        }
        let rename = |(name, data_type): &(&str, _)| {
            let name = RENAMED
                .iter()
                .find(|(old, _)| old == name)
                .map_or_else(|| name.to_lowercase(), |(_, new)| (*new).to_owned());
            Field::new(name, Clone::clone(data_type), true)
        };
        let rows = listed.iter().map(|view| views::materialized_view(&snapshot, view, self.variables.time_zone()));
        table(
            Arc::new(Schema::new(views::MATERIALIZED_VIEWS.iter().map(rename).collect::<Vec<_>>())),
            &rows.collect::<Result<Vec<_>>>()?,
        )
    }

    fn processes(&self) -> Result<RecordBatch> {
        let process = |Control(connection): Control| {
            let activity = connection.activity.lock();
            let statement = activity.statement.as_ref().map(|(text, _)| text);
            let command = if statement.is_some() { "Query" } else { "Sleep" };
            let seconds = activity.since.elapsed().as_secs();
            row![
                u64::from(connection.id),
                &connection.user,
                &connection.peer,
                activity.database.as_ref(),
                command,
                seconds,
                "",
                statement
            ]
        };
        let columns = [
            ("Id", NUMBER),
            ("User", TEXT),
            ("Host", TEXT),
            ("Db", TEXT),
            ("Command", TEXT),
            ("Time", NUMBER),
            ("State", TEXT),
            ("Info", TEXT),
        ];
        table(schema(&columns), &self.instance.connections.all().into_iter().map(process).collect::<Vec<_>>())
    }
}

fn column_listing(rows: &[Row], full: bool) -> Result<RecordBatch> {
    let all =
        text_table(&["Field", "Type", "Collation", "Null", "Key", "Default", "Extra", "Privileges", "Comment"], rows)?;
    Ok(if full { all } else { all.project(&[0, 1, 3, 4, 5, 6])? })
}
