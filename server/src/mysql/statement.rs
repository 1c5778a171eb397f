//! The prepared statements that one connection holds open.

use std::collections::HashMap;

use hydrofoil_conf::Error;
use hydrofoil_session::{Literal, Prepared};

use super::cursor::Cursor;
use super::error::{Code, Fault, Result};
use super::packet::Fields;
use super::parameter::{LongData, Parameters};

const MAX_OPEN_STATEMENTS: usize = 4096;
/// Each holds a file open.
const MAX_OPEN_CURSORS: usize = 64;

pub(super) struct Statements {
    open: HashMap<u32, Statement>,
    /// By the id of their statement.
    cursors: HashMap<u32, Cursor>,
    last_id: u32,
    /// What all statements together may still receive as long data.
    long_data_room_bytes: usize,
}

struct Statement {
    prepared: Prepared,
    parameters: Parameters,
    long_data: LongData,
    /// `COM_STMT_SEND_LONG_DATA` has no reply, so its failure waits for the execution.
    long_data_fault: Option<Fault>,
}

impl Statements {
    pub fn new(long_data_limit_bytes: usize) -> Self {
        Self { open: HashMap::new(), cursors: HashMap::new(), last_id: 0, long_data_room_bytes: long_data_limit_bytes }
    }

    /// `announce` gets the new id and the number of parameters. The statement is kept if it succeeds.
    pub fn open(&mut self, prepared: Prepared, announce: impl FnOnce(u32, u16, &Prepared) -> Result<()>) -> Result<()> {
        if self.open.len() >= MAX_OPEN_STATEMENTS {
            return Err(Code::TOO_MANY_STATEMENTS
                .because(format!("this connection has {MAX_OPEN_STATEMENTS} prepared statements open; close some")));
        }
        let count = u16::try_from(prepared.parameter_count()).map_err(|_| {
            Code::TOO_MANY_PLACEHOLDERS.because("a prepared statement can have at most 65535 parameters")
        })?;
        // Connector/J reads the id as a signed number.
        loop {
            self.last_id = self.last_id % i32::MAX.unsigned_abs() + 1;
            if !self.open.contains_key(&self.last_id) {
                break;
            }
        }
        announce(self.last_id, count, &prepared)?;
        let parameters = Parameters::new(count);
        self.open.insert(
            self.last_id,
            Statement { prepared, parameters, long_data: LongData::new(), long_data_fault: None },
        );
        Ok(())
    }

    /// Reads the parameters of a `COM_STMT_EXECUTE`, and uses up the statement's long data.
    pub fn bind(&mut self, id: u32, fields: &mut Fields<'_>) -> Result<(&Prepared, Vec<Literal>)> {
        let (statement, long_data) = self.start_over(id)?;
        // Read even after a fault, as the client will not send these types again.
        let arguments = statement.parameters.read(fields, long_data);
        match statement.long_data_fault.take() {
            Some(fault) => Err(fault),
            None => Ok((&statement.prepared, arguments?)),
        }
    }

    /// Without room, a request for a cursor gets the whole result, as the protocol allows.
    pub fn has_room_for_cursor(&self) -> bool {
        self.cursors.len() < MAX_OPEN_CURSORS
    }

    pub fn keep_cursor(&mut self, id: u32, cursor: Cursor) {
        self.cursors.insert(id, cursor);
    }

    pub fn take_cursor(&mut self, id: u32) -> Result<Cursor> {
        let none = || Code::NO_OPEN_CURSOR.because(format!("statement {id} has no open cursor; execute it with one"));
        self.cursors.remove(&id).ok_or_else(none)
    }

    pub fn append_long_data(&mut self, fields: &mut Fields<'_>) {
        let Some(statement) = fields.u32().ok().and_then(|id| self.open.get_mut(&id)) else { return };
        let index = fields.u16().ok().filter(|index| *index < statement.parameters.count());
        let data = fields.rest();
        match (index, self.long_data_room_bytes.checked_sub(data.len())) {
            (Some(index), Some(room)) => {
                self.long_data_room_bytes = room;
                statement.long_data.entry(index).or_default().extend_from_slice(data);
            }
            (None, _) => {
                statement.long_data_fault = Some(Code::MALFORMED_PACKET.because("long data names no parameter"));
            }
            (_, None) => {
                let error = Error::invalid("streamed parameters are longer than max_allowed_packet; send less");
                statement.long_data_fault = Some(error.into());
            }
        }
    }

    pub fn reset(&mut self, id: u32) -> Result<()> {
        self.start_over(id)?.0.long_data_fault = None;
        Ok(())
    }

    pub fn close(&mut self, id: u32) {
        if self.reset(id).is_ok() {
            self.open.remove(&id);
        }
    }

    /// Ids go on counting, so that a handle from before cannot reach a later statement.
    pub fn close_all(&mut self) {
        self.cursors.clear();
        self.long_data_room_bytes += self.open.drain().map(|(_, open)| size_bytes(&open.long_data)).sum::<usize>();
    }

    /// Closes the statement's cursor, and takes its long data.
    fn start_over(&mut self, id: u32) -> Result<(&mut Statement, LongData)> {
        self.cursors.remove(&id);
        let statement = self.open.get_mut(&id).ok_or_else(|| {
            Code::UNKNOWN_STATEMENT.because(format!("prepared statement {id} is not open; prepare it again"))
        })?;
        let long_data = std::mem::take(&mut statement.long_data);
        self.long_data_room_bytes += size_bytes(&long_data);
        Ok((statement, long_data))
    }
}

fn size_bytes(long_data: &LongData) -> usize {
    long_data.values().map(Vec::len).sum()
}
