//! `system.jdbc`, `system.metadata`, and the four tables of `information_schema` that have other columns in Trino.
//!
//! Conditions on names are applied level by level, so one look-up does not list every metastore.

use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, TableSource, ident};
use hydrofoil_conf::{Error, ErrorKind, Result, TableName, TimeZone, did_you_mean};
use hydrofoil_mv::{MaterializedView, Object};

use super::jdbc;
use super::namespace::{self, Column, SYSTEM};
use crate::Instance;
use crate::listing::{self, NUMBER, Row, row};
use crate::namespace::{INFORMATION_SCHEMA, unless_refused};
use crate::system::{self, Browser, Columns, columns};

const FLAG: DataType = DataType::Boolean;
/// What a [`Browser`] calls the parts of a name.
const BROWSED: [&str; 3] = ["TABLE_CATALOG", "TABLE_SCHEMA", "TABLE_NAME"];

#[derive(Debug, Clone, Copy)]
pub(crate) enum Kind {
    Catalogs,
    Columns,
    Empty,
    JdbcColumns,
    JdbcSchemas,
    JdbcTables,
    MaterializedViews,
    Schemata,
    TableComments,
    TableTypes,
    Tables,
    Types,
    Views,
}

/// The schema, name, rows and columns.
type Definition = (&'static str, &'static str, Kind, Columns);

const TABLES: &[Definition] = &[
    (
        INFORMATION_SCHEMA,
        "columns",
        Kind::Columns,
        columns! {
            table_catalog table_schema table_name column_name ordinal_position:NUMBER column_default is_nullable
            data_type comment extra_info
        },
    ),
    (INFORMATION_SCHEMA, "schemata", Kind::Schemata, columns! { catalog_name schema_name }),
    (INFORMATION_SCHEMA, "tables", Kind::Tables, columns! { table_catalog table_schema table_name table_type }),
    (INFORMATION_SCHEMA, "views", Kind::Views, columns! { table_catalog table_schema table_name view_definition }),
    (
        "jdbc",
        "attributes",
        Kind::Empty,
        columns! {
            type_cat type_schem type_name attr_name data_type:NUMBER attr_type_name attr_size:NUMBER
            decimal_digits:NUMBER num_prec_radix:NUMBER nullable:NUMBER remarks attr_def sql_data_type:NUMBER
            sql_datetime_sub:NUMBER char_octet_length:NUMBER ordinal_position:NUMBER is_nullable scope_catalog
            scope_schema scope_table source_data_type:NUMBER
        },
    ),
    ("jdbc", "catalogs", Kind::Catalogs, columns! { table_cat }),
    (
        "jdbc",
        "columns",
        Kind::JdbcColumns,
        columns! {
            table_cat table_schem table_name column_name data_type:NUMBER type_name column_size:NUMBER
            buffer_length:NUMBER decimal_digits:NUMBER num_prec_radix:NUMBER nullable:NUMBER remarks column_def
            sql_data_type:NUMBER sql_datetime_sub:NUMBER char_octet_length:NUMBER ordinal_position:NUMBER is_nullable
            scope_catalog scope_schema scope_table source_data_type:NUMBER is_autoincrement is_generatedcolumn
        },
    ),
    (
        "jdbc",
        "procedure_columns",
        Kind::Empty,
        columns! {
            procedure_cat procedure_schem procedure_name column_name column_type:NUMBER data_type:NUMBER type_name
            precision:NUMBER length:NUMBER scale:NUMBER radix:NUMBER nullable:NUMBER remarks column_def
            sql_data_type:NUMBER sql_datetime_sub:NUMBER char_octet_length:NUMBER ordinal_position:NUMBER is_nullable
            specific_name
        },
    ),
    (
        "jdbc",
        "procedures",
        Kind::Empty,
        columns! { procedure_cat procedure_schem procedure_name remarks procedure_type:NUMBER specific_name },
    ),
    (
        "jdbc",
        "pseudo_columns",
        Kind::Empty,
        columns! {
            table_cat table_schem table_name column_name data_type:NUMBER column_size:NUMBER decimal_digits:NUMBER
            num_prec_radix:NUMBER column_usage remarks char_octet_length:NUMBER is_nullable:NUMBER
        },
    ),
    ("jdbc", "schemas", Kind::JdbcSchemas, columns! { table_schem table_catalog }),
    ("jdbc", "super_tables", Kind::Empty, columns! { table_cat table_schem table_name supertable_name }),
    (
        "jdbc",
        "super_types",
        Kind::Empty,
        columns! { type_cat type_schem type_name supertype_cat supertype_schem supertype_name },
    ),
    ("jdbc", "table_types", Kind::TableTypes, columns! { table_type }),
    (
        "jdbc",
        "tables",
        Kind::JdbcTables,
        columns! {
            table_cat table_schem table_name table_type remarks type_cat type_schem type_name
            self_referencing_col_name ref_generation
        },
    ),
    (
        "jdbc",
        "types",
        Kind::Types,
        columns! {
            type_name data_type:NUMBER precision:NUMBER literal_prefix literal_suffix create_params nullable:NUMBER
            case_sensitive:FLAG searchable:NUMBER unsigned_attribute:FLAG fixed_prec_scale:FLAG auto_increment:FLAG
            local_type_name minimum_scale:NUMBER maximum_scale:NUMBER sql_data_type:NUMBER sql_datetime_sub:NUMBER
            num_prec_radix:NUMBER
        },
    ),
    ("jdbc", "udts", Kind::Empty, columns! { type_cat type_schem type_name class_name data_type remarks base_type }),
    ("metadata", "catalogs", Kind::Catalogs, columns! { catalog_name }),
    (
        "metadata",
        "materialized_views",
        Kind::MaterializedViews,
        columns! { catalog_name schema_name name comment definition },
    ),
    ("metadata", "table_comments", Kind::TableComments, columns! { catalog_name schema_name table_name comment }),
];

/// One scan of one of these tables.
pub(crate) struct Scan<'a> {
    pub instance: &'a Instance,
    /// The one that holds the table.
    pub catalog: &'a str,
    pub kind: Kind,
    pub schema: &'a SchemaRef,
}

/// `None` for any table that is not one of these.
pub(crate) fn source(
    instance: &Arc<Instance>,
    name: &TableName,
    zone: &TimeZone,
) -> Result<Option<Arc<dyn TableSource>>> {
    Ok(find(name)?.map(|&(.., kind, columns)| system::table(instance, name, zone, system::Kind::Trino(kind), columns)))
}

pub(super) fn schema(name: &TableName) -> Result<Option<SchemaRef>> {
    Ok(find(name)?.map(|(.., columns)| listing::schema(columns)))
}

pub(super) fn names(schema: &str) -> impl Iterator<Item = &'static str> {
    TABLES.iter().filter(move |table| table.0 == schema).map(|table| table.1)
}

fn find(name: &TableName) -> Result<Option<&'static Definition>> {
    let is_named = |(schema, table, ..): &&Definition| {
        schema.eq_ignore_ascii_case(&name.database) && table.eq_ignore_ascii_case(&name.table)
    };
    match (TABLES.iter().find(is_named), name.catalog == SYSTEM) {
        (None, true) => {
            let nearest = did_you_mean(&name.table, names(&name.database));
            let advice = if nearest.is_empty() { "; docs/trino.md lists those of `system`" } else { &nearest };
            Err(Error::new(ErrorKind::UnknownTable, format!("unknown table `{name}`{advice}")))
        }
        (found, is_in_system) => Ok(found.filter(|table| is_in_system || table.0 == INFORMATION_SCHEMA)),
    }
}

impl Scan<'_> {
    pub async fn rows(&self, filters: &[Expr]) -> Result<Vec<Row>> {
        let (instance, snapshot) = (self.instance, self.instance.storage.metadata().snapshot());
        let filters = &self.for_browser(filters)?;
        let named = |name: &TableName, rest: Row| [row![&name.catalog, &name.database, &name.table], rest].concat();
        let mut rows = Vec::new();
        match self.kind {
            Kind::Empty => {}
            Kind::Types => rows = jdbc::types(),
            Kind::TableTypes => rows = vec![row!["TABLE"], row!["VIEW"]],
            Kind::Catalogs => rows.extend(namespace::catalogs(instance)?.into_iter().map(|name| row![name])),
            Kind::Schemata => rows.extend(self.schemas(filters).await?.into_iter().map(|(a, b)| row![a, b])),
            Kind::JdbcSchemas => rows.extend(self.schemas(filters).await?.into_iter().map(|(a, b)| row![b, a])),
            Kind::MaterializedViews => {
                let views = MaterializedView::all(&snapshot)?.into_iter().filter(|view| view.rollup.is_none());
                rows.extend(views.map(|view| named(&view.name, row![view.comment.as_ref(), &view.query.text])));
            }
            Kind::Tables | Kind::JdbcTables | Kind::TableComments => {
                for (name, is_view) in self.tables(filters).await? {
                    let comment = || namespace::table_comment(instance, &name);
                    let rest = match self.kind {
                        Kind::Tables => row![if is_view { "VIEW" } else { "BASE TABLE" }],
                        Kind::TableComments => row![comment()?],
                        _ => [row![if is_view { "VIEW" } else { "TABLE" }, comment()?], vec![ScalarValue::Null; 5]]
                            .concat(),
                    };
                    rows.push(named(&name, rest));
                }
            }
            Kind::Views => {
                for (name, _) in self.tables(filters).await?.into_iter().filter(|(_, is_view)| *is_view) {
                    match Object::find(&snapshot, &name)?.as_deref() {
                        Some(Object::View(view)) => rows.push(named(&name, row![&view.query.text])),
                        Some(_) => {}
                        None => rows.push(named(&name, vec![ScalarValue::Null])),
                    }
                }
            }
            Kind::Columns | Kind::JdbcColumns => {
                for (name, _) in self.tables(filters).await? {
                    let describe = |(column, position): (&Column, u64)| match self.kind {
                        Kind::JdbcColumns => jdbc::column(&name, column, position),
                        _ => named(&name, described(column, position)),
                    };
                    let columns = unless_refused(namespace::columns(instance, &name, Instant::now()).await)?;
                    rows.extend(columns.iter().flatten().zip(1..).map(describe));
                }
            }
        }
        Ok(rows)
    }

    /// Each table that is browsed starts with the parts of a name.
    fn for_browser(&self, filters: &[Expr]) -> Result<Vec<Expr>> {
        let rename = |part: Expr| {
            let position = part.try_as_col().and_then(|column| self.schema.index_of(&column.name).ok());
            let position = position.map(|at| if matches!(self.kind, Kind::JdbcSchemas) { 1 - at } else { at });
            Ok(position
                .and_then(|at| BROWSED.get(at))
                .map_or(Transformed::no(part), |name| Transformed::yes(ident(*name))))
        };
        filters.iter().map(|filter| Ok(filter.clone().transform(rename)?.data)).collect()
    }

    /// `information_schema` describes its own catalog only.
    fn catalogs(&self, filters: &[Expr]) -> Result<Vec<String>> {
        let is_own = matches!(self.kind, Kind::Schemata | Kind::Tables | Kind::Views | Kind::Columns);
        let all = if is_own { vec![self.catalog.to_owned()] } else { namespace::catalogs(self.instance)? };
        let (browser, mut wanted) = (Browser { instance: self.instance, catalog: self.catalog, filters }, Vec::new());
        for catalog in all {
            wanted.extend(browser.admits(BROWSED[0], &catalog)?.then_some(catalog));
        }
        Ok(wanted)
    }

    /// Each with its catalog first.
    async fn schemas(&self, filters: &[Expr]) -> Result<Vec<(String, String)>> {
        let mut schemas = Vec::new();
        for catalog in self.catalogs(filters)? {
            let names = namespace::schemas(self.instance, &catalog).await?;
            schemas.extend(names.into_iter().map(|name| (catalog.clone(), name)));
        }
        Ok(schemas)
    }

    /// With whether each is a view.
    async fn tables(&self, filters: &[Expr]) -> Result<Vec<(TableName, bool)>> {
        let mut tables = Vec::new();
        for catalog in self.catalogs(filters)? {
            if catalog == SYSTEM {
                tables.extend(TABLES.iter().map(|table| (TableName::new(SYSTEM, table.0, table.1), false)));
                continue;
            }
            let wanted = Browser { instance: self.instance, catalog: &catalog, filters }.wanted_tables().await?;
            tables.extend(wanted.into_iter().map(|(name, kind)| (name, kind == "VIEW")));
        }
        Ok(tables)
    }
}

fn described(column: &Column, position: u64) -> Row {
    let (field, nullable) = (&column.field, if column.is_nullable { "YES" } else { "NO" });
    row![field.name(), position, None::<&str>, nullable, column.type_name(), column.comment.as_ref(), column.extra()]
}
