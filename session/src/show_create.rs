//! `SHOW CREATE`: definitions written back as statements.

use datafusion::arrow::array::RecordBatch;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, Properties, Result, TableName, quote_identifier, quote_string};
use hydrofoil_functions::type_name;
use hydrofoil_mv::{MaterializedView, Object};
use hydrofoil_sql::{ColumnAlias, Schedule};

use crate::connections::Running;
use crate::listing::{row, text_table};
use crate::{Session, catalogs};

impl Session {
    pub(crate) fn show_create_catalog(&self, name: &str) -> Result<RecordBatch> {
        if name == DEFAULT_CATALOG {
            return Err(Error::invalid(format!(
                "{DEFAULT_CATALOG} is built in; SHOW CATALOGS lists the external ones"
            )));
        }
        let snapshot = self.instance.storage.metadata().snapshot();
        let shown = self.instance.catalogs.get(&snapshot, name)?.shown_properties();
        let comment = comment(&catalogs::definition(&snapshot, name)?.comment);
        let statement = format!("CREATE EXTERNAL CATALOG {}{comment}{}", quote_identifier(name), properties(&shown));
        text_table(&["Catalog", "Create Catalog"], &[row![name, statement]])
    }

    pub(crate) async fn show_create_table(&self, name: &TableName, running: &Running) -> Result<RecordBatch> {
        let snapshot = self.instance.storage.metadata().snapshot();
        let quoted = quote_identifier(&name.table);
        let external = self.instance.external_version(name, running.arrival).await?;
        if let Some(view) = external.as_ref().and_then(|version| version.view()) {
            let names: Vec<_> = view.columns.iter().map(|column| quote_identifier(&column.name)).collect();
            let (names, engine, text) = (names.join(", "), view.engine, &view.text);
            let statement = format!("CREATE VIEW {quoted} ({names}) /* in {engine:?}'s SQL */\nAS {text}");
            return text_table(&["View", "Create View"], &[row![&name.table, statement]]);
        }
        let (kind, statement) = match Object::find(&snapshot, name)?.as_deref() {
            Some(Object::Materialized(id)) => {
                ("Materialized View", materialized_view(&*MaterializedView::get(&snapshot, *id)?))
            }
            Some(Object::Table(_)) => {
                ("Table", hydrofoil_tables::Table::named(&snapshot, name)?.create_statement(&snapshot)?)
            }
            Some(Object::View(view)) => (
                "View",
                format!(
                    "CREATE VIEW {quoted}{}{}\nAS {}",
                    columns(&view.columns),
                    comment(&view.comment),
                    view.query.text
                ),
            ),
            None => {
                let schema = self.instance.columns(name, running.arrival).await?;
                let columns = schema.fields().iter().map(|field| {
                    let nullable = if field.is_nullable() { "DEFAULT NULL" } else { "NOT NULL" };
                    format!("  {} {} {nullable}", quote_identifier(field.name()), type_name(field.data_type()))
                });
                let mut statement = format!("CREATE TABLE {quoted} (\n{}\n)", columns.collect::<Vec<_>>().join(",\n"));
                if let Some(info) = external.as_ref().map(|version| version.info()) {
                    statement += &clause("PARTITION BY", info.partitioning.iter().cloned());
                    statement += &properties(&[("location".to_owned(), info.location.clone())].into());
                }
                ("Table", statement)
            }
        };
        text_table(&[kind, &format!("Create {kind}")], &[row![name.shown(), statement]])
    }
}

pub(crate) fn materialized_view(view: &MaterializedView) -> String {
    let quoted = |names: &[String]| names.iter().map(|name| quote_identifier(name)).collect::<Vec<_>>();
    if view.rollup.is_some() {
        let (name, order_by) = (quote_identifier(&view.name.table), clause("ORDER BY", quoted(&view.order_by)));
        let (columns, comment, properties) =
            (columns(&view.columns), comment(&view.comment), properties(&view.properties));
        return format!(
            "CREATE MATERIALIZED VIEW {name}{columns}{comment}{order_by}{properties}\nAS {}",
            view.query.text
        );
    }
    let distribution = match quoted(&view.hash_by).join(", ").as_str() {
        "" => "RANDOM".to_owned(),
        key => format!("HASH({key})"),
    };
    format!(
        "CREATE MATERIALIZED VIEW {}{}{}{}\nDISTRIBUTED BY {distribution}{}{}\nREFRESH {}{}{}\nAS {}",
        quote_identifier(&view.name.table),
        columns(&view.columns),
        comment(&view.comment),
        clause("PARTITION BY", view.partition_by.iter().cloned()),
        view.buckets.map(|buckets| format!(" BUCKETS {buckets}")).unwrap_or_default(),
        clause("ORDER BY", quoted(&view.order_by)),
        if view.deferred { "DEFERRED " } else { "" },
        schedule(&view.schedule),
        properties(&view.properties),
        view.query.text,
    )
}

pub(crate) fn schedule(schedule: &Schedule) -> String {
    match schedule {
        Schedule::Manual => "MANUAL".to_owned(),
        Schedule::OnChange => "ASYNC".to_owned(),
        Schedule::Cron(pattern) => format!("ASYNC CRON {}", quote_string(pattern)),
        Schedule::Every { start, seconds } => {
            let units = [(86_400, "DAY"), (3600, "HOUR"), (60, "MINUTE")];
            let (length, unit) = units.into_iter().find(|(length, _)| seconds % length == 0).unwrap_or((1, "SECOND"));
            let start = start.map(|start| format!("START(\"{start}\") ")).unwrap_or_default();
            format!("ASYNC {start}EVERY(INTERVAL {} {unit})", seconds / length)
        }
    }
}

fn columns(aliases: &[ColumnAlias]) -> String {
    let column = |alias: &ColumnAlias| quote_identifier(&alias.name) + &comment(&alias.comment);
    if aliases.is_empty() {
        String::new()
    } else {
        format!(" ({})", aliases.iter().map(column).collect::<Vec<_>>().join(", "))
    }
}

fn comment(text: &Option<String>) -> String {
    text.as_ref().map(|text| format!(" COMMENT {}", quote_string(text))).unwrap_or_default()
}

pub(crate) fn properties(properties: &Properties) -> String {
    clause(
        "PROPERTIES",
        properties.iter().map(|(key, value)| format!("{} = {}", quote_string(key), quote_string(value))),
    )
}

/// Nothing if there are no items.
fn clause(keywords: &str, items: impl IntoIterator<Item = String>) -> String {
    match items.into_iter().collect::<Vec<_>>().join(", ").as_str() {
        "" => String::new(),
        items => format!("\n{keywords} ({items})"),
    }
}
