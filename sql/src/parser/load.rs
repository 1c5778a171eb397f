//! Statements about loads and tasks.

use datafusion::sql::sqlparser::tokenizer::Token;
use hydrofoil_conf::{Error, Properties, Result, quote_identifier};

use super::tokens::byte_range;
use super::{Parser, parse_all};
use crate::files::without_properties;
use crate::load::*;
use crate::{Lexed, Literal, Schedule, ShowSubject, Statement};

const STARTS: [&str; 9] = [
    "LOAD LABEL",
    "CANCEL LOAD",
    "CREATE ROUTINE LOAD",
    "ALTER ROUTINE LOAD FOR",
    "PAUSE ROUTINE LOAD FOR",
    "RESUME ROUTINE LOAD FOR",
    "STOP ROUTINE LOAD FOR",
    "SUBMIT TASK",
    "DROP TASK",
];

pub fn load_columns(lexed: &Lexed) -> Result<Vec<LoadColumn>> {
    parse_all(lexed, |parser| parser.comma_separated(Parser::load_column))
}

impl Parser<'_> {
    /// `None` if it is another kind of statement.
    pub(super) fn load_statement(&mut self) -> Result<Option<Statement>> {
        let Some(start) = self.eat_any(&STARTS) else { return Ok(None) };
        let mut control = |control| Ok::<_, Error>(LoadStatement::ControlRoutine { name: self.name(2)?, control });
        let statement = match start {
            "PAUSE ROUTINE LOAD FOR" => control(RoutineControl::Pause)?,
            "RESUME ROUTINE LOAD FOR" => control(RoutineControl::Resume)?,
            "STOP ROUTINE LOAD FOR" => control(RoutineControl::Stop)?,
            "LOAD LABEL" => LoadStatement::Broker(self.broker_load()?),
            "CANCEL LOAD" => {
                let database = self.eat("FROM").then(|| self.name(2)).transpose()?;
                self.expect("WHERE LABEL")?;
                self.expect_token(Token::Eq)?;
                LoadStatement::Cancel { database, label: self.string()? }
            }
            "CREATE ROUTINE LOAD" => {
                let name = self.name(2)?;
                self.expect("ON")?;
                LoadStatement::CreateRoutine { name, table: self.identifier()?, settings: self.routine_settings()? }
            }
            "ALTER ROUTINE LOAD FOR" => {
                LoadStatement::AlterRoutine { name: self.name(2)?, settings: self.routine_settings()? }
            }
            "SUBMIT TASK" => return Ok(Some(Statement::Task(Box::new(TaskStatement::Submit(self.submit_task()?))))),
            _ => {
                let (if_exists, name) = (self.eat("IF EXISTS"), self.task_name()?);
                self.eat("FORCE");
                return Ok(Some(Statement::Task(Box::new(TaskStatement::Drop { name, if_exists }))));
            }
        };
        Ok(Some(Statement::Load(Box::new(statement))))
    }

    fn broker_load(&mut self) -> Result<BrokerLoad> {
        let (label, sources) = (self.name(2)?, self.list(Self::file_source)?);
        if self.sees("WITH RESOURCE") {
            return Err(Error::unsupported("Spark Load is not supported; write WITH BROKER"));
        }
        let mut broker = Properties::new();
        if self.eat("WITH BROKER") {
            // Files are read without a broker process, so its name does not matter.
            if !self.sees("PROPERTIES") && matches!(self.peek(), Token::Word(_) | Token::SingleQuotedString(_)) {
                self.identifier_or_string()?;
            }
            if *self.peek() == Token::LParen {
                broker = self.properties()?;
            }
        }
        let properties = if self.eat("PROPERTIES") { self.properties()? } else { Properties::new() };
        Ok(BrokerLoad { label, sources, broker, properties })
    }

    fn file_source(&mut self) -> Result<FileSource> {
        self.expect("DATA INFILE")?;
        let (paths, is_negative) = (self.list(Self::string)?, self.eat("NEGATIVE"));
        self.expect("INTO TABLE")?;
        let (table, mut options) = (self.identifier()?, Properties::new());
        let (mut columns, mut path_columns) = (Vec::new(), Vec::new());
        loop {
            if self.eat("FORMAT AS") {
                set(&mut options, "format", self.identifier_or_string()?)?;
            } else if self.eat("COLUMNS FROM PATH AS") {
                path_columns.extend(self.list(Self::identifier)?);
            } else if self.eat("SET") {
                columns.extend(self.list(Self::load_column)?);
            } else if *self.peek() == Token::LParen && self.inner.peek_nth_token_ref(2).token == Token::Eq {
                self.format_options(&mut options)?;
            } else if *self.peek() == Token::LParen {
                columns.extend(self.list(Self::load_column)?);
            } else if !self.data_clause(&mut options)? {
                break;
            }
        }
        if !columns.is_empty() {
            set(&mut options, "columns", spelt_out(&columns))?;
        }
        Ok(FileSource { paths, is_negative, table, path_columns, options })
    }

    /// `(skip_header = 1 enclose = '"')`
    fn format_options(&mut self, options: &mut Properties) -> Result<()> {
        self.expect_token(Token::LParen)?;
        while !self.eat_token(Token::RParen) {
            let key = self.identifier()?.to_lowercase();
            self.expect_token(Token::Eq)?;
            let number = self.number::<String>("a number");
            set(options, &key, number.or_else(|_| self.identifier_or_string())?)?;
            self.eat_token(Token::Comma);
        }
        Ok(())
    }

    /// Says whether there was one.
    fn data_clause(&mut self, options: &mut Properties) -> Result<bool> {
        let clauses =
            ["COLUMNS TERMINATED BY", "ROWS TERMINATED BY", "COLUMNS", "WHERE", "PARTITION", "PARTITIONS", "TEMPORARY"];
        let (key, value) = match self.eat_any(&clauses) {
            None => return Ok(false),
            Some("COLUMNS TERMINATED BY") => ("column_separator", self.string()?),
            Some("ROWS TERMINATED BY") => ("row_delimiter", self.string()?),
            Some("COLUMNS") => ("columns", spelt_out(&self.list(Self::load_column)?)),
            Some("WHERE") => ("where", self.starrocks_expression_text()?),
            Some("TEMPORARY") => ("temporary_partitions", self.some_partition_names()?.join(",")),
            Some(_) if *self.peek() == Token::LParen => ("partitions", self.list(Self::identifier)?.join(",")),
            Some(_) => ("partitions", self.identifier()?),
        };
        set(options, key, value).map(|()| true)
    }

    fn load_column(&mut self) -> Result<LoadColumn> {
        let name = self.identifier()?;
        Ok(LoadColumn {
            name,
            expression: self.eat_token(Token::Eq).then(|| self.starrocks_expression_text()).transpose()?,
        })
    }

    fn routine_settings(&mut self) -> Result<RoutineSettings> {
        let (mut options, mut kafka) = Default::default();
        while self.data_clause(&mut options)? {
            self.eat_token(Token::Comma);
        }
        if self.eat("PROPERTIES") {
            self.properties()?.into_iter().try_for_each(|(key, value)| set(&mut options, &key, value))?;
        }
        if self.eat("FROM") {
            self.expect("KAFKA")?;
            kafka = self.properties()?;
        }
        Ok(RoutineSettings { options, kafka })
    }

    /// `None` if it is another kind of `SHOW`.
    pub(super) fn shown_loads(&mut self) -> Result<Option<ShowSubject>> {
        let Some(kind) = self.eat_any(&["LOAD", "ROUTINE LOAD", "ALL ROUTINE LOAD"]) else { return Ok(None) };
        if self.sees("TASK") {
            return Err(self.unsupported_object(&format!("SHOW {kind}")));
        }
        let (mut database, mut name) = (None, None);
        if kind != "LOAD" && self.eat("FOR") {
            let mut parts = self.name(2)?;
            (name, database) = (parts.pop(), Some(parts).filter(|parts| !parts.is_empty()));
        }
        if self.eat("FROM") {
            database = Some(self.name(2)?);
        }
        let listing = match kind {
            "LOAD" => LoadListing::Loads,
            _ => LoadListing::Routines { name, all: kind.starts_with("ALL") },
        };
        Ok(Some(ShowSubject::Loads { database, listing }))
    }

    fn submit_task(&mut self) -> Result<SubmitTask> {
        self.refuse_placeholders()?;
        let is_unnamed = ["SCHEDULE", "PROPERTIES", "AS"].iter().any(|word| self.sees(word));
        let name = (!is_unnamed).then(|| self.task_name()).transpose()?;
        let (mut schedule, mut properties) = (Schedule::Manual, Properties::new());
        while !self.eat("AS") {
            if self.sees("SCHEDULE") {
                schedule = self.schedule()?.unwrap_or(schedule);
            } else {
                self.expect_any(&["PROPERTIES", "AS"])?;
                properties.extend(self.properties()?);
            }
        }
        let (start, first_token) = (self.offset(), self.inner.index());
        if !["INSERT", "CREATE TABLE", "CACHE SELECT", "UPDATE", "DELETE"].iter().any(|verb| self.sees(verb)) {
            return Err(self.expected("INSERT, CREATE TABLE, UPDATE, DELETE or CACHE SELECT"));
        }
        self.statement()?;
        let tokens = &self.tokens.list[first_token..self.inner.index().min(self.tokens.list.len())];
        let is_user_variable = |text: &str| text.starts_with('@') && !text.starts_with("@@");
        if tokens.iter().any(|token| matches!(&token.token, Token::Placeholder(text) if is_user_variable(text))) {
            return Err(Error::unsupported("a task cannot read a user variable; write its value instead"));
        }
        let statement = &self.lexed.sql()[start..tokens.last().map_or(start, |last| byte_range(last.span).end)];
        let mut shown = without_properties(statement, self.lexed.mode()).to_owned();
        if shown.len() < statement.len() {
            shown.push_str("(...");
        }
        let hints = self.tokens.hints.iter().filter(|(offset, _)| *offset < start).map(|(_, hint)| hint.clone());
        let variables =
            properties.into_iter().map(|(key, value)| (key.trim_start_matches("session.").to_owned(), value));
        let settings = hints.chain(variables).collect();
        Ok(SubmitTask { name, schedule, settings, statement: statement.to_owned(), shown })
    }

    /// dbt's names are random hexadecimal digits, which can read as a number.
    fn task_name(&mut self) -> Result<String> {
        let number = self.literal("a name", |literal| match literal {
            Literal::Number(digits) => Some(digits.clone()),
            _ => None,
        });
        number.or_else(|_| self.identifier())
    }
}

fn set(options: &mut Properties, key: &str, value: String) -> Result<()> {
    match options.insert(key.to_owned(), value) {
        Some(_) => Err(Error::invalid(format!("\"{key}\" is given twice; remove one"))),
        None => Ok(()),
    }
}

fn spelt_out(columns: &[LoadColumn]) -> String {
    let spelt = |LoadColumn { name, expression }: &LoadColumn| match expression {
        Some(expression) => format!("{} = {expression}", quote_identifier(name)),
        None => quote_identifier(name),
    };
    columns.iter().map(spelt).collect::<Vec<_>>().join(", ")
}
