//! The listings that MySQL's and StarRocks' tools ask for when they connect or browse.

use datafusion::arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ident, lit};
use hydrofoil_conf::{DEFAULT_CATALOG, Result, quote_identifier};
use hydrofoil_mv::Database;
use hydrofoil_sql::{ObjectName, ServerListing};
use hydrofoil_storage::{StorageVolume, Tiers};

use crate::Session;
use crate::listing::{NUMBER, TIME, lines, row, schema, table, text_table};
use crate::show_create::properties;
use crate::system::{Browser, Columns, columns, fixed, schemas};

impl Session {
    pub(crate) async fn show_server(&self, listing: ServerListing) -> Result<RecordBatch> {
        let (columns, rows): (Columns, _) = match listing {
            ServerListing::TableStatus(database) => return self.table_status(database.as_ref()).await,
            ServerListing::CreateDatabase(name) => {
                let (catalog, database) = self.scope.database(Some(&name))?;
                self.instance.require_place(&catalog, Some(&database)).await?;
                let own = self.instance.storage.metadata().snapshot().get::<Database>(&database)?;
                let volume = own.filter(|_| catalog == DEFAULT_CATALOG).and_then(|own| own.storage_volume.clone());
                let volume = properties(&volume.map(|name| (Tiers::VOLUME.to_owned(), name)).into_iter().collect());
                let statement = format!("CREATE DATABASE {}{volume}", quote_identifier(&database));
                return text_table(&["Database", "Create Database"], &[row![database, statement]]);
            }
            ServerListing::Frontends => return self.instance.show_frontends().await,
            ServerListing::ComputeNodes => return self.instance.show_compute_nodes(self.variables.time_zone()),
            ServerListing::ReplicaHealth => return self.instance.show_replica_health().await,
            ServerListing::ReplicaStatus(name) => {
                return self.instance.show_replica_status(&self.scope.table(&name)?).await;
            }
            ServerListing::Warehouses => return self.instance.show_warehouses(),
            ServerListing::StorageVolumes => {
                return lines("Storage Volume", StorageVolume::names(&self.instance.storage.metadata().snapshot())?);
            }
            ServerListing::StorageVolume(name) => return self.instance.describe_volume(&name),
            ServerListing::Grants => {
                let user = &self.control.0.user;
                let grant = format!("GRANT ALL PRIVILEGES ON *.* TO {}@`%`", quote_identifier(user));
                return lines(&format!("Grants for {user}@%"), [grant]);
            }
            ServerListing::CharacterSets => {
                let columns = columns! { Charset "Default collation" Description Maxlen:NUMBER };
                return Ok(table(schema(columns), &fixed::character_sets())?.project(&[0, 2, 1, 3])?);
            }
            ServerListing::Collations => (
                columns! { Collation Charset Id:NUMBER Default Compiled Sortlen:NUMBER Pad_attribute },
                fixed::collations(),
            ),
            ServerListing::Engines => {
                (columns! { Engine Support Comment Transactions XA Savepoints }, fixed::engines())
            }
            ServerListing::Plugins => {
                let methods = ["caching_sha2_password", "mysql_native_password"];
                let rows = methods.map(|method| row![method, "ACTIVE", "AUTHENTICATION"]);
                (columns! { Name Status Type Library License }, rows.into())
            }
            ServerListing::Status => {
                let rows = vec![
                    row!["Ssl_cipher", &self.encryption.cipher],
                    row!["Ssl_version", &self.encryption.version],
                    row!["Threads_connected", self.instance.connections.all().len().to_string()],
                    row!["Uptime", self.instance.uptime().as_secs().to_string()],
                ];
                (columns! { Variable_name Value }, rows)
            }
            ServerListing::FrontendConfig => {
                let run_mode = row!["run_mode", "[]", "shared_nothing", "String", "false", "Tables are on local disk"];
                (columns! { Key AliasNames Value Type IsMutable Comment }, vec![run_mode])
            }
            ServerListing::Routines => {
                (columns! { Db Name Type Definer Modified:TIME Created:TIME Security_type Comment }, Vec::new())
            }
            ServerListing::Triggers => {
                (columns! { Trigger Event Table Statement Timing Created:TIME sql_mode Definer }, Vec::new())
            }
            ServerListing::Events => (columns! { Db Name Definer "Time zone" Type Status }, Vec::new()),
        };
        table(schema(columns), &rows)
    }

    /// `information_schema.tables` for one database, under other names.
    async fn table_status(&self, database: Option<&ObjectName>) -> Result<RecordBatch> {
        const NAMES: [(&str, &str); 18] = [
            ("Name", "TABLE_NAME"),
            ("Engine", "ENGINE"),
            ("Version", "VERSION"),
            ("Row_format", "ROW_FORMAT"),
            ("Rows", "TABLE_ROWS"),
            ("Avg_row_length", "AVG_ROW_LENGTH"),
            ("Data_length", "DATA_LENGTH"),
            ("Max_data_length", "MAX_DATA_LENGTH"),
            ("Index_length", "INDEX_LENGTH"),
            ("Data_free", "DATA_FREE"),
            ("Auto_increment", "AUTO_INCREMENT"),
            ("Create_time", "CREATE_TIME"),
            ("Update_time", "UPDATE_TIME"),
            ("Check_time", "CHECK_TIME"),
            ("Collation", "TABLE_COLLATION"),
            ("Checksum", "CHECKSUM"),
            ("Create_options", "CREATE_OPTIONS"),
            ("Comment", "TABLE_COMMENT"),
        ];
        let (catalog, database) = self.scope.database(database)?;
        self.instance.require_place(&catalog, Some(&database)).await?;
        let filters = [ident("TABLE_SCHEMA").eq(lit(ScalarValue::Utf8View(Some(database))))];
        let browser = Browser { instance: &self.instance, catalog: &catalog, filters: &filters };
        let tables = table(schema(schemas::TABLES), &browser.tables(self.variables.time_zone()).await?)?;
        let renamed =
            NAMES.iter().filter_map(|(shown, name)| Some((shown, tables.column_by_name(name)?.clone(), true)));
        Ok(RecordBatch::try_from_iter_with_nullable(renamed)?)
    }
}
