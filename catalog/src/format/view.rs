//! Views in a metastore: which engine wrote one, and what it recorded beside the text.

use std::sync::Arc;

use arrow::datatypes::Field;
use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hydrofoil_conf::{Error, ForeignView, Result, ViewColumn, ViewEngine};
use serde::Deserialize;

use super::Context;
use super::hive::type_name;
use crate::metastore::RegisteredView;
use crate::table::NoFiles;
use crate::{FileAccess, Predicate, Split, TableFormat, TableInfo, TableVersion, VersionId};

const TRINO_PREFIX: &str = "/* Presto View: ";
const SPARK_SETTING_PREFIX: &str = "view.sqlConfig.spark.sql.";

/// Spark records the settings under which a view was made. Those that start like this can change what its text means.
const SPARK_SETTINGS_REFUSED: [&str; 11] = [
    "ansi.doubleQuotedIdentifiers",
    "caseSensitive",
    "decimalOperations.",
    "function.",
    "groupByAliases",
    "groupByOrdinal",
    "legacy.",
    "orderByOrdinal",
    "parser.",
    "preserveCharVarcharTypeInfo",
    "timestampType",
];
/// These are about files, DDL, or functions that are refused anyway.
const SPARK_SETTINGS_HARMLESS: [&str; 6] = [
    "legacy.allowNonEmptyLocationInCTAS",
    "legacy.avro.",
    "legacy.createHiveTableByDefault",
    "legacy.parquet.",
    "legacy.sizeOfNull",
    "legacy.timeParserPolicy",
];

/// It has the view's declared columns. A statement reads the tables that the view names instead.
#[derive(Debug)]
pub struct ViewVersion {
    info: Arc<TableInfo>,
    view: Arc<ForeignView>,
}

impl ViewVersion {
    pub fn new(context: &Context, registered: &RegisteredView) -> Result<Self> {
        let view = definition(context, registered)?;
        let field = |column: &ViewColumn| Field::new(&column.name, column.data_type.clone(), true);
        let info = context.info(TableFormat::Hive, view.columns.iter().map(field).collect(), Vec::new(), "")?;
        Ok(Self { info, view: Arc::new(view) })
    }

    fn has_no_rows(&self) -> Error {
        Error::invalid(format!("`{}` is a view; name a table", self.info.name))
    }
}

#[async_trait]
impl TableVersion for ViewVersion {
    fn info(&self) -> &Arc<TableInfo> {
        &self.info
    }

    async fn id(&self) -> Result<VersionId> {
        Err(self.has_no_rows())
    }

    async fn splits(&self, _: &Predicate) -> Result<Vec<Arc<Split>>> {
        Err(self.has_no_rows())
    }

    fn files(&self) -> Arc<dyn FileAccess> {
        Arc::new(NoFiles)
    }

    fn view(&self) -> Option<&Arc<ForeignView>> {
        Some(&self.view)
    }
}

fn definition(context: &Context, registered: &RegisteredView) -> Result<ForeignView> {
    let has_parameter = |prefix| registered.parameters.keys().any(|key| key.starts_with(prefix));
    let is_iceberg =
        registered.parameters.get("table_type").is_some_and(|kind| kind.eq_ignore_ascii_case("iceberg-view"));
    let is_materialized = registered.is_materialized || registered.original_text.starts_with("/* Presto Materialized");
    let kinds = [
        ("another engine's materialized views", is_materialized),
        ("Iceberg views", is_iceberg),
        ("Flink views", has_parameter("flink.") || has_parameter("is_generic")),
    ];
    if let Some((kind, _)) = kinds.iter().find(|(_, is_it)| *is_it) {
        return Err(refusal(kind));
    }
    let mut view = ForeignView {
        name: context.name.clone(),
        engine: ViewEngine::Hive,
        text: registered.expanded_text.clone(),
        default_catalog: None,
        default_database: None,
        own_catalog_names: context.lake.names_in_views.clone(),
        time_zone: None,
        is_strict: false,
        columns: Vec::new(),
    };
    if let Some(encoded) = registered.original_text.strip_prefix(TRINO_PREFIX) {
        return from_trino(view, encoded);
    }
    let columns = registered.columns.iter().map(|declared| column(&declared.name, &declared.type_name));
    view.columns = columns.collect::<Result<_>>()?;
    if has_parameter("view.") { from_spark(view, registered) } else { Ok(view) }
}

fn from_spark(mut view: ForeignView, registered: &RegisteredView) -> Result<ForeignView> {
    let parameter = |key: &str| registered.parameters.get(key).cloned();
    let is_among = |setting: &str, prefixes: &[&str]| prefixes.iter().any(|prefix| setting.starts_with(prefix));
    for setting in registered.parameters.keys().filter_map(|key| key.strip_prefix(SPARK_SETTING_PREFIX)) {
        if is_among(setting, &SPARK_SETTINGS_REFUSED) && !is_among(setting, &SPARK_SETTINGS_HARMLESS) {
            return Err(refusal(format_args!("views made with spark.sql.{setting} set")));
        }
    }
    if parameter("view.schemaMode").is_some_and(|mode| mode.contains("EVOLUTION")) {
        return Err(refusal("views WITH SCHEMA EVOLUTION"));
    }
    // Spark registers no columns, or a placeholder, if Hive lacks one of their types.
    if parameter("view.query.out.numCols") != Some(view.columns.len().to_string()) {
        return Err(refusal("Spark views with column types that Hive lacks"));
    }
    for (index, column) in view.columns.iter_mut().enumerate() {
        column.query_name = parameter(&format!("view.query.out.col.{index}")).unwrap_or_default();
    }
    // Only 4.0.0 is in ANSI mode without recording it.
    let is_strict = match parameter(&format!("{SPARK_SETTING_PREFIX}ansi.enabled")) {
        Some(setting) => setting.trim().eq_ignore_ascii_case("true"),
        None => parameter("spark.sql.create.version").is_some_and(|version| version.starts_with("4.0.0")),
    };
    Ok(ForeignView {
        engine: ViewEngine::Spark,
        is_strict,
        default_catalog: parameter("view.catalogAndNamespace.part.0"),
        default_database: parameter("view.catalogAndNamespace.part.1").or(parameter("view.default.database")),
        time_zone: parameter(&format!("{SPARK_SETTING_PREFIX}session.timeZone")),
        ..view
    })
}

fn from_trino(view: ForeignView, encoded: &str) -> Result<ForeignView> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Document {
        original_sql: String,
        catalog: Option<String>,
        schema: Option<String>,
        columns: Vec<Declared>,
    }
    #[derive(Deserialize)]
    struct Declared {
        name: String,
        r#type: String,
    }

    let json = BASE64_STANDARD.decode(encoded.trim_end().trim_end_matches("*/").trim()).ok();
    let document: Document = json.and_then(|json| serde_json::from_slice(&json).ok()).ok_or_else(|| {
        Error::invalid("its definition is not the base64 JSON that Trino writes; create the view again in Trino")
    })?;
    let declared = |Declared { name, r#type }: &Declared| {
        let zoneless = r#type.trim_end_matches(" with time zone");
        let is_in_milliseconds = matches!(zoneless, "timestamp" | "timestamp(3)");
        let in_hive = if is_in_milliseconds { Some("timestamp".to_owned()) } else { hive_type(r#type, 0) };
        let in_hive =
            in_hive.ok_or_else(|| refusal(format_args!("column `{name}`: views with the type {}", r#type)))?;
        Ok(ViewColumn { is_in_milliseconds, ..column(name, &in_hive)? })
    };
    Ok(ForeignView {
        engine: ViewEngine::Trino,
        is_strict: true,
        columns: document.columns.iter().map(declared).collect::<Result<_>>()?,
        text: document.original_sql,
        default_catalog: document.catalog,
        default_database: document.schema,
        // Its lake connectors give every instant this zone.
        time_zone: Some("UTC".to_owned()),
        ..view
    })
}

/// Hive's name for one of Trino's types.
fn hive_type(text: &str, depth: usize) -> Option<String> {
    let text = text.trim();
    let nested = |text: &str| hive_type(text, Some(depth + 1).filter(|depth| *depth < type_name::DEEPEST_NESTING)?);
    let member = |text: &str| {
        let (name, type_text) = text.trim().split_once(' ')?;
        Some(format!("{}:{}", name.trim_matches('"'), nested(type_text)?))
    };
    let each = |list: &str, convert: &dyn Fn(&str) -> Option<String>| {
        let items = type_name::split_arguments(list.strip_suffix(')')?).into_iter().map(convert);
        Some(items.collect::<Option<Vec<_>>>()?.join(","))
    };
    Some(match text.split_once('(').unwrap_or((text, "")) {
        ("real", "") => "float".to_owned(),
        ("varchar", _) => "string".to_owned(),
        ("varbinary", "") => "binary".to_owned(),
        ("timestamp", "6)" | "6) with time zone") => "timestamp".to_owned(),
        ("timestamp", _) => return None,
        (kind @ ("array" | "map"), list) => format!("{kind}<{}>", each(list, &nested)?),
        ("row", list) => format!("struct<{}>", each(list, &member)?),
        _ => text.to_owned(),
    })
}

fn column(name: &str, hive_type: &str) -> Result<ViewColumn> {
    let in_column = |error: Error| error.context(format_args!("column `{name}`"));
    // The engines pad and compare it each in its own way.
    if type_name::char_lengths(hive_type).is_some() {
        return Err(in_column(refusal("views with the type CHAR")));
    }
    let data_type = type_name::parse(hive_type).map_err(in_column)?;
    Ok(ViewColumn { name: name.to_owned(), query_name: name.to_owned(), data_type, is_in_milliseconds: false })
}

/// `views` is a plural.
fn refusal(views: impl std::fmt::Display) -> Error {
    Error::unsupported(format!("{views} are not supported; define the view again with CREATE VIEW"))
}
