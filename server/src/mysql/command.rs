//! What each command of a logged-in client does.

use hydrofoil_conf::{Error, quote_identifier};
use hydrofoil_session::{Outcome, Session, refuse_signs_as_comment};
use mysql_common::constants::{CapabilityFlags, Command, StatusFlags};

use super::Shared;
use super::cursor::Cursor;
use super::error::{Code, Result};
use super::packet::{Fields, Output, utf8};
use super::reply::Replies;
use super::row::RowFormat;
use super::statement::Statements;
use crate::Script;

pub(super) const QUIT: u8 = Command::COM_QUIT as u8;
pub(super) const CHANGE_USER: u8 = Command::COM_CHANGE_USER as u8;
const QUERY: u8 = Command::COM_QUERY as u8;
const INIT_DB: u8 = Command::COM_INIT_DB as u8;
const PING: u8 = Command::COM_PING as u8;
const FIELD_LIST: u8 = Command::COM_FIELD_LIST as u8;
const STATISTICS: u8 = Command::COM_STATISTICS as u8;
const PROCESS_KILL: u8 = Command::COM_PROCESS_KILL as u8;
const SET_OPTION: u8 = Command::COM_SET_OPTION as u8;
const RESET_CONNECTION: u8 = Command::COM_RESET_CONNECTION as u8;
const STMT_PREPARE: u8 = Command::COM_STMT_PREPARE as u8;
const STMT_EXECUTE: u8 = Command::COM_STMT_EXECUTE as u8;
const STMT_SEND_LONG_DATA: u8 = Command::COM_STMT_SEND_LONG_DATA as u8;
const STMT_RESET: u8 = Command::COM_STMT_RESET as u8;
const STMT_CLOSE: u8 = Command::COM_STMT_CLOSE as u8;
const STMT_FETCH: u8 = Command::COM_STMT_FETCH as u8;

pub(super) struct Commands<'a> {
    pub session: Session,
    pub statements: Statements,
    pub replies: &'a mut Replies<Output>,
    pub shared: &'a Shared,
}

impl Commands<'_> {
    /// Queues the reply, if the command has one. The caller sends it, or the error in its place.
    pub async fn dispatch(&mut self, payload: &[u8]) -> Result<()> {
        self.replies.status.remove(StatusFlags::SERVER_MORE_RESULTS_EXISTS);
        let mut fields = Fields::new(payload);
        match fields.u8()? {
            QUERY => self.query(utf8(fields.rest())?).await?,
            STMT_PREPARE => {
                let prepared = self.session.prepare(utf8(fields.rest())?).await?;
                self.statements.open(prepared, |id, parameter_count, prepared| {
                    self.replies.prepared(id, parameter_count, prepared.columns().map(AsRef::as_ref))
                })?;
            }
            STMT_EXECUTE => self.execute_prepared(&mut fields).await?,
            STMT_SEND_LONG_DATA => self.statements.append_long_data(&mut fields),
            STMT_RESET => {
                self.statements.reset(fields.u32()?)?;
                self.replies.ok();
            }
            // It has no reply, not even an error.
            STMT_CLOSE => self.statements.close(fields.u32().unwrap_or_default()),
            STMT_FETCH => {
                let (id, most_rows) = (fields.u32()?, fields.u32()?);
                let mut cursor = self.statements.take_cursor(id)?;
                self.replies.fetched(&mut cursor, most_rows as usize).await?;
                if cursor.rows_left() > 0 {
                    self.statements.keep_cursor(id, cursor);
                }
            }
            INIT_DB => {
                self.session.use_database(utf8(fields.rest())?).await?;
                self.replies.ok();
            }
            PING => self.replies.ok(),
            FIELD_LIST => self.field_list(utf8(fields.terminated_string())?, fields.rest()).await?,
            STATISTICS => {
                let (uptime, threads) = (self.shared.instance.uptime().as_secs(), self.shared.connections.len());
                self.replies.packets.queue(|out| out.extend(format!("Uptime: {uptime}  Threads: {threads}").bytes()));
            }
            PROCESS_KILL => self.execute(&format!("KILL CONNECTION {}", fields.u32()?)).await?,
            SET_OPTION => {
                let allows_several = match fields.u16()? {
                    0 => true,
                    1 => false,
                    other => return Err(Code::UNKNOWN_COMMAND.because(format!("option {other} is not supported"))),
                };
                self.replies.capabilities.set(CapabilityFlags::CLIENT_MULTI_STATEMENTS, allows_several);
                self.replies.end();
            }
            RESET_CONNECTION => {
                self.session.reset();
                self.statements.close_all();
                self.replies.follow(self.session.variables());
                self.replies.ok();
            }
            other => return Err(Code::UNKNOWN_COMMAND.because(format!("protocol command {other} is not supported"))),
        }
        Ok(())
    }

    async fn execute_prepared(&mut self, fields: &mut Fields<'_>) -> Result<()> {
        const READ_ONLY_CURSOR: u8 = 1;
        let (id, flags, _always_one) = (fields.u32()?, fields.u8()?, fields.u32()?);
        let (prepared, arguments) = self.statements.bind(id, fields)?;
        let outcome = self.session.execute_prepared(prepared, &arguments).await;
        self.replies.follow(self.session.variables());
        match outcome? {
            Outcome::Rows(mut rows) if flags & READ_ONLY_CURSOR != 0 && self.statements.has_room_for_cursor() => {
                let cursor = Cursor::fill(&mut rows, self.shared.instance.data_dir()).await?;
                self.statements.keep_cursor(id, cursor);
                self.replies.cursor_opened(&rows.columns);
                Ok(())
            }
            outcome => self.replies.outcome(outcome, RowFormat::Binary).await,
        }
    }

    async fn query(&mut self, text: &str) -> Result<()> {
        refuse_signs_as_comment(text, self.session.variables())?;
        let allows_several = self.replies.capabilities.contains(CapabilityFlags::CLIENT_MULTI_STATEMENTS);
        if !allows_several || !text.trim_end().trim_end_matches(';').contains(';') {
            return self.execute(text).await;
        }
        let mut script = Script::new(text);
        let Some(mut statement) = script.next(self.session.variables()) else { return self.execute(text).await };
        loop {
            let outcome = self.session.execute(statement).await;
            let following = script.next(self.session.variables());
            self.replies.follow(self.session.variables());
            self.replies.status.set(StatusFlags::SERVER_MORE_RESULTS_EXISTS, following.is_some());
            self.replies.outcome(outcome?, RowFormat::Text).await?;
            let Some(following) = following else { return Ok(()) };
            statement = following;
            if self.replies.packets.is_full() {
                self.replies.packets.flush().await?;
            }
        }
    }

    async fn execute(&mut self, sql: &str) -> Result<()> {
        let outcome = self.session.execute(sql).await;
        self.replies.follow(self.session.variables());
        self.replies.outcome(outcome?, RowFormat::Text).await
    }

    async fn field_list(&mut self, table: &str, pattern: &[u8]) -> Result<()> {
        if !matches!(pattern, b"" | b"\0" | b"%") {
            return Err(Error::unsupported("COM_FIELD_LIST with a pattern is not supported; use SHOW COLUMNS").into());
        }
        let everything = self.session.prepare(&format!("SELECT * FROM {}", quote_identifier(table))).await?;
        let columns = everything.columns().ok_or_else(|| Error::internal("a query has no columns"))?;
        self.replies.field_list(table, columns);
        Ok(())
    }
}
