//! The packets that answer a command, in the form that the client negotiated.

use arrow::datatypes::{DataType, Field, Schema};
use bytes::BufMut;
use futures::TryStreamExt;
use hydrofoil_conf::Variables;
use hydrofoil_session::{Outcome, Rows};
use mysql_common::constants::{CapabilityFlags, StatusFlags};
use mysql_common::io::BufMutExt;
use tokio::io::AsyncWrite;

use super::column;
use super::cursor::Cursor;
use super::error::{Code, Fault, Result};
use super::packet::PacketWriter;
use super::row::{RowEncoder, RowFormat};
use crate::seconds;

const OK_HEADER: u8 = 0x00;
const EOF_HEADER: u8 = 0xfe;
const ERROR_HEADER: u8 = 0xff;

pub(super) struct Replies<W> {
    pub packets: PacketWriter<W>,
    pub capabilities: CapabilityFlags,
    pub status: StatusFlags,
}

impl<W: AsyncWrite + Unpin> Replies<W> {
    pub fn new(packets: PacketWriter<W>) -> Self {
        Self { packets, capabilities: CapabilityFlags::empty(), status: StatusFlags::SERVER_STATUS_AUTOCOMMIT }
    }

    /// Drivers escape parameters by the status flags, so these must never lag behind the variables.
    pub fn follow(&mut self, variables: &Variables) {
        self.status.set(StatusFlags::SERVER_STATUS_AUTOCOMMIT, variables.flag("autocommit"));
        self.status
            .set(StatusFlags::SERVER_STATUS_NO_BACKSLASH_ESCAPES, variables.has_sql_mode("NO_BACKSLASH_ESCAPES"));
        self.status.set(StatusFlags::SERVER_STATUS_ANSI_QUOTES, variables.has_sql_mode("ANSI_QUOTES"));
        self.packets.patience = seconds(variables, "net_write_timeout");
    }

    pub fn ok(&mut self) {
        self.ok_with_header(OK_HEADER, 0);
    }

    /// Ends a list of rows or fields.
    pub fn end(&mut self) {
        if self.uses_classic_eof() { self.classic_eof() } else { self.ok_with_header(EOF_HEADER, 0) }
    }

    /// Queues the error packet, or hands back a fault that no client can hear.
    pub fn error(&mut self, fault: Fault) -> Result<()> {
        let Fault::Refused(code, message) = fault else { return Err(fault) };
        self.packets.queue(|out| {
            out.put_u8(ERROR_HEADER);
            out.put_u16_le(code.number);
            out.put_u8(b'#');
            out.put_slice(code.sql_state);
            out.put_slice(message.as_bytes());
        });
        Ok(())
    }

    pub async fn outcome(&mut self, outcome: Outcome, format: RowFormat) -> Result<()> {
        match outcome {
            Outcome::Rows(rows) => self.rows(rows, format).await?,
            Outcome::Changed(rows) => self.ok_with_header(OK_HEADER, rows),
            Outcome::Done => self.ok(),
        }
        Ok(())
    }

    pub fn prepared(&mut self, statement_id: u32, parameter_count: u16, columns: Option<&Schema>) -> Result<()> {
        let columns = columns.map_or(&[][..], |columns| columns.fields());
        let column_count = u16::try_from(columns.len())
            .map_err(|_| Code::TOO_MANY_COLUMNS.because("a prepared statement can return at most 65535 columns"))?;
        self.packets.queue(|out| {
            out.put_u8(OK_HEADER);
            out.put_u32_le(statement_id);
            out.put_u16_le(column_count);
            out.put_u16_le(parameter_count);
            out.put_bytes(0, 3); // A filler, and no warnings.
        });
        if parameter_count > 0 {
            // A parameter has no type until a value is bound to it.
            let parameter = Field::new("?", DataType::Utf8View, true);
            self.definitions(std::iter::repeat_n(&parameter, parameter_count.into()));
        }
        if column_count > 0 {
            self.definitions(columns.iter().map(AsRef::as_ref));
        }
        Ok(())
    }

    pub fn field_list(&mut self, table: &str, columns: &Schema) {
        const NO_DEFAULT_VALUE: u8 = 0xfb;
        for field in columns.fields() {
            self.packets.queue(|out| {
                column::write_definition(table, field, out);
                out.put_u8(NO_DEFAULT_VALUE);
            });
        }
        self.end();
    }

    /// Describes a result whose rows the client will fetch.
    pub fn cursor_opened(&mut self, columns: &Schema) {
        self.packets.queue(|out| out.put_lenenc_int(columns.fields().len() as u64));
        for field in columns.fields() {
            self.packets.queue(|out| column::write_definition("", field, out));
        }
        self.end_with(StatusFlags::SERVER_STATUS_CURSOR_EXISTS);
    }

    pub async fn fetched(&mut self, cursor: &mut Cursor, most_rows: usize) -> Result<()> {
        for _ in 0..most_rows.min(cursor.rows_left()) {
            cursor.read_row(self.packets.start_packet()).await?;
            self.packets.finish_packet();
            if self.packets.is_full() {
                self.packets.flush().await?;
            }
        }
        self.end_with(match cursor.rows_left() {
            0 => StatusFlags::SERVER_STATUS_LAST_ROW_SENT,
            _ => StatusFlags::SERVER_STATUS_CURSOR_EXISTS,
        });
        Ok(())
    }

    fn end_with(&mut self, flag: StatusFlags) {
        self.status.insert(flag);
        self.end();
        self.status.remove(flag);
    }

    async fn rows(&mut self, Rows { columns, mut batches }: Rows, format: RowFormat) -> Result<()> {
        // A statement that fails before its first row gets a plain error, which every driver raises at once.
        let mut next = batches.try_next().await?;
        self.packets.queue(|out| out.put_lenenc_int(columns.fields().len() as u64));
        self.definitions(columns.fields().iter().map(AsRef::as_ref));
        while let Some(batch) = next {
            let mut row = 0;
            while row < batch.num_rows() {
                row = self.queue_rows(&RowEncoder::new(&batch, format)?, row..batch.num_rows())?;
                if self.packets.is_full() {
                    self.packets.flush().await?;
                    // A fast client never makes this task wait, and other connections share its thread.
                    tokio::task::yield_now().await;
                }
            }
            next = batches.try_next().await?;
        }
        self.end();
        Ok(())
    }

    /// Stops when the queue is full, and returns the first row that it left out.
    fn queue_rows(&mut self, encoder: &RowEncoder<'_>, rows: std::ops::Range<usize>) -> Result<usize> {
        for row in rows.clone() {
            encoder.write(row, self.packets.start_packet())?;
            self.packets.finish_packet();
            if self.packets.is_full() {
                return Ok(row + 1);
            }
        }
        Ok(rows.end)
    }

    fn definitions<'a>(&mut self, fields: impl Iterator<Item = &'a Field>) {
        for field in fields {
            self.packets.queue(|out| column::write_definition("", field, out));
        }
        if self.uses_classic_eof() {
            self.classic_eof();
        }
    }

    fn uses_classic_eof(&self) -> bool {
        !self.capabilities.contains(CapabilityFlags::CLIENT_DEPRECATE_EOF)
    }

    fn classic_eof(&mut self) {
        self.packets.queue(|out| {
            out.put_slice(&[EOF_HEADER, 0, 0]); // No warnings.
            out.put_u16_le(self.status.bits());
        });
    }

    fn ok_with_header(&mut self, header: u8, affected_rows: u64) {
        self.packets.queue(|out| {
            out.put_u8(header);
            out.put_lenenc_int(affected_rows);
            out.put_u8(0); // No generated key.
            out.put_u16_le(self.status.bits());
            out.put_u16_le(0); // No warnings.
        });
    }
}
