//! Statements from Trino's and Presto's clients. The client keeps the session, so each statement brings it along, and
//! what a statement changes in it goes back with the reply.

mod jdbc;
mod namespace;
mod prepared;
mod properties;
mod show;
pub(crate) mod tables;

use std::collections::HashMap;
use std::time::Instant;

use datafusion::arrow::datatypes::Field;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, Result, TRINO_TYPE};
use hydrofoil_sql::{Lexed, Scope, TrinoCommand, TrinoType, lex};

use self::properties::TIME_ZONE;
use crate::{Outcome, Session};

/// As long as Trino waits for a client to ask for the next page.
const PATIENCE_SECONDS: &str = "300";
const WRITING_VERBS: [&str; 7] = ["ALTER", "CREATE", "DELETE", "DROP", "INSERT", "TRUNCATE", "UPDATE"];

#[derive(Default)]
pub struct TrinoSession {
    pub catalog: Option<String>,
    pub schema: Option<String>,
    pub time_zone: Option<String>,
    pub properties: Vec<(String, String)>,
    pub prepared: HashMap<String, String>,
    pub is_in_transaction: bool,
}

pub struct TrinoReply {
    pub outcome: Outcome,
    /// Such as `INSERT` or `CREATE VIEW`; `None` for a statement that returns rows.
    pub update_type: Option<String>,
    pub effect: Option<TrinoEffect>,
}

/// What the protocol must do for a statement.
pub enum TrinoEffect {
    Use { catalog: Option<String>, schema: String },
    SetProperty { name: String, value: Option<String> },
    Prepare { name: String, text: Option<String> },
    StartTransaction,
    EndTransaction,
    KillQuery(String),
}

/// Of a result's column.
pub fn trino_type(field: &Field) -> Result<TrinoType> {
    field.metadata().get(TRINO_TYPE).map_or_else(|| Ok(TrinoType::of(field.data_type())), |text| text.parse())
}

impl Session {
    /// As in Trino, the catalog and schema need exist only once a statement uses them.
    pub fn restore_trino_session(&mut self, client: &TrinoSession) -> Result<()> {
        self.is_trino_client = true;
        self.transaction.is_read_only = client.is_in_transaction;
        let catalog = client.catalog.as_deref().unwrap_or(DEFAULT_CATALOG);
        self.scope = Scope::new(catalog, client.schema.as_deref());
        self.variables.set("sql_dialect", Some("trino"))?;
        self.variables.set("net_write_timeout", Some(PATIENCE_SECONDS))?;
        self.variables.set("time_zone", client.time_zone.as_deref())?;
        for (name, value) in &client.properties {
            properties::set(&mut self.variables, name, Some(value))?;
        }
        self.settings_changed();
        Ok(())
    }

    /// After [`Self::restore_trino_session`].
    pub async fn execute_for_trino(&mut self, sql: &str, client: &TrinoSession) -> Result<TrinoReply> {
        let arrival = Instant::now();
        let mut lexed = lex(sql, &self.variables)?;
        let mut command = lexed.trino_command()?;
        if let Some(TrinoCommand::Execute { statement, arguments }) = &command {
            lexed = lex(client.executed(statement)?, &self.variables)?.using(arguments, &self.variables)?;
            command = prepared::inner_command(&lexed)?;
        }
        let (outcome, effect) = match command {
            Some(command) => Box::pin(self.run_trino_command(command, client, arrival)).await?,
            None if client.is_in_transaction && WRITING_VERBS.iter().any(|verb| starts_with(&lexed, verb)) => {
                return Err(Error::unsupported(
                    "writes are only supported using autocommit, since each statement commits by itself; end the \
                     transaction first",
                ));
            }
            None if starts_with(&lexed, "CREATE TEMPORARY") => {
                return Err(Error::unsupported(
                    "a temporary table would last for one statement over Trino's protocol; create an ordinary table",
                ));
            }
            None => (self.run(&lexed, arrival).await?, None),
        };
        let update_type = (!matches!(outcome, Outcome::Rows(_))).then(|| update_type(&lexed));
        Ok(TrinoReply { outcome, update_type, effect })
    }

    async fn run_trino_command(
        &mut self,
        command: TrinoCommand,
        client: &TrinoSession,
        arrival: Instant,
    ) -> Result<(Outcome, Option<TrinoEffect>)> {
        let running = self.control.begin("", arrival);
        self.instance.catch_up(arrival).await?;
        let effect = match command {
            TrinoCommand::Show { .. }
            | TrinoCommand::ShowCreate(_)
            | TrinoCommand::DescribeInput(_)
            | TrinoCommand::DescribeOutput(_) => {
                let listing = self.trino_listing(command, client, &running);
                return Ok((running.guard(crate::session::timeout(&self.variables), listing).await?.into(), None));
            }
            TrinoCommand::Execute { .. } => return Err(Error::internal("EXECUTE went astray")),
            TrinoCommand::Prepare { name, text } => {
                self.check_prepared(&text)?;
                TrinoEffect::Prepare { name, text: Some(text) }
            }
            TrinoCommand::Deallocate(name) => {
                client.prepared(&name)?;
                TrinoEffect::Prepare { name, text: None }
            }
            TrinoCommand::SetProperty { name, value } => self.set_property(name.to_lowercase(), value)?,
            TrinoCommand::SetTimeZone(zone) => self.set_property(TIME_ZONE.to_owned(), zone)?,
            TrinoCommand::Use(name) => {
                let (catalog, schema) = self.scope.database(Some(&name))?;
                namespace::require(&self.instance, &catalog, &schema).await?;
                let is_kept = name.len() == 1 && client.catalog.is_some();
                TrinoEffect::Use { catalog: (!is_kept).then_some(catalog), schema }
            }
            TrinoCommand::StartTransaction if client.is_in_transaction => {
                return Err(Error::unsupported("nested transactions are not supported; COMMIT first"));
            }
            TrinoCommand::StartTransaction => TrinoEffect::StartTransaction,
            TrinoCommand::EndTransaction if client.is_in_transaction => TrinoEffect::EndTransaction,
            TrinoCommand::EndTransaction => {
                return Err(Error::invalid("no transaction is in progress; each statement commits by itself"));
            }
            TrinoCommand::KillQuery(id) => TrinoEffect::KillQuery(id),
        };
        Ok((Outcome::Done, Some(effect)))
    }

    fn set_property(&mut self, name: String, value: Option<String>) -> Result<TrinoEffect> {
        properties::set(&mut self.variables, &name, value.as_deref())?;
        Ok(TrinoEffect::SetProperty { name, value })
    }
}

fn starts_with(lexed: &Lexed, phrase: &str) -> bool {
    let mut words = lexed.outer_words();
    phrase.split(' ').all(|wanted| words.next().is_some_and(|word| word.eq_ignore_ascii_case(wanted)))
}

/// The verb, with the kind of object that follows it.
fn update_type(lexed: &Lexed) -> String {
    const KINDS: [&str; 10] =
        ["CATALOG", "DATABASE", "MATERIALIZED", "SCHEMA", "SESSION", "TABLE", "TIME", "TRANSACTION", "VIEW", "ZONE"];
    let mut words = lexed.outer_words().map(str::to_uppercase);
    let mut update_type = words.next().unwrap_or_default();
    let words = words.skip_while(|word| ["OR", "REPLACE", "EXTERNAL"].contains(&word.as_str()));
    for word in words.take_while(|word| KINDS.contains(&word.as_str())) {
        update_type.extend([" ", &word]);
        if word != "MATERIALIZED" && word != "TIME" {
            break;
        }
    }
    update_type
}
