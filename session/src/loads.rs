//! Statements about loads, and the way in for Stream Load.

use datafusion::arrow::array::RecordBatch;
use hydrofoil_conf::{DEFAULT_CATALOG, Properties, Result, TableName};
use hydrofoil_load::{Body, Reply, Verb};
use hydrofoil_sql::{LoadListing, LoadStatement, ObjectName};

use crate::system::loads;
use crate::{Instance, Session};

impl Instance {
    pub async fn rejected_rows(&self, name: &str) -> Option<String> {
        self.loads.rejected_rows(name).await
    }

    /// Where the HTTP port is, such as `http://127.0.0.1:8030`.
    pub fn set_site(&self, site: String) {
        self.loads.set_site(site);
    }
}

impl Session {
    /// `headers` are in lower case, and include `db` and `table`. `site` is the server as the client names it.
    pub async fn load(&self, verb: Verb, site: Option<String>, headers: Properties, body: Body) -> Reply {
        self.instance.loads.call(verb, &self.control.0.user, site, headers, body).await
    }

    pub async fn label_state(&self, database: &str, label: &str) -> Result<&'static str> {
        self.instance.loads.label_state(database, label).await
    }

    pub(crate) async fn run_load(&self, statement: LoadStatement) -> Result<()> {
        let loads = &self.instance.loads;
        // Expressions are kept as text, so these are kept with them.
        let defaults = [("timezone", self.variables.time_zone().name()), ("sql_mode", self.variables.text("sql_mode"))];
        let mut defaults = Properties::from(defaults.map(|(key, value)| (key.to_owned(), value.to_owned())));
        match statement {
            LoadStatement::Broker(load) => {
                let session = (defaults, self.variables.clone());
                loads.submit(&self.own_name(&load.label)?.database, load, session, &self.control.0.user).await
            }
            LoadStatement::Cancel { database, label } => {
                loads.cancel(&self.database_of_loads(database.as_ref()).await?, &label).await
            }
            LoadStatement::CreateRoutine { name, table, mut settings } => {
                let name = self.own_name(&name)?;
                defaults.append(&mut settings.options);
                settings.options = defaults;
                loads
                    .create_routine(&TableName::new(DEFAULT_CATALOG, name.database, table), &name.table, settings)
                    .await
            }
            LoadStatement::AlterRoutine { name, settings } => {
                let name = self.own_name(&name)?;
                loads.alter_routine(&name.database, &name.table, settings).await
            }
            LoadStatement::ControlRoutine { name, control } => {
                let name = self.own_name(&name)?;
                loads.control_routine(&name.database, &name.table, control).await
            }
        }
    }

    pub(crate) async fn show_loads(&self, database: Option<&ObjectName>, listing: LoadListing) -> Result<RecordBatch> {
        let (database, zone) = (self.database_of_loads(database).await?, self.variables.time_zone());
        match listing {
            LoadListing::Loads => loads::shown_loads(&self.instance, &database, zone),
            LoadListing::Routines { name, all } => {
                loads::routine_loads(&self.instance, &database, name.as_deref(), all, zone)
            }
        }
    }

    /// A label's or a job's, in a database of native tables.
    fn own_name(&self, name: &ObjectName) -> Result<TableName> {
        let name = self.scope.lasting_table(name)?;
        self.own_database(&vec![name.catalog.clone(), name.database.clone()]).map(|_| name)
    }

    async fn database_of_loads(&self, name: Option<&ObjectName>) -> Result<String> {
        let (catalog, database) = self.scope.database(name)?;
        self.instance.require_place(&catalog, Some(&database)).await?;
        self.own_database(&vec![catalog, database])
    }
}
