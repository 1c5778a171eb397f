//! The rows behind a cursor. They wait on disk, so a client that fetches slowly holds no query's turn or memory.

use std::io;
use std::path::Path;

use bytes::BufMut;
use futures::TryStreamExt;
use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_session::Rows;
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, BufReader};

use super::row::{RowEncoder, RowFormat};

const MAX_CURSOR_BYTES: usize = 16 << 30;
const READ_BYTES: usize = 64 << 10;

pub(super) struct Cursor {
    /// Binary rows, each after its length. The file has no name, so it goes when it is closed.
    file: BufReader<File>,
    rows_left: usize,
}

impl Cursor {
    /// Runs the query to its end.
    pub async fn fill(rows: &mut Rows, folder: &Path) -> Result<Self> {
        let mut file = File::from_std(tempfile::tempfile_in(folder).map_err(disk_failure)?);
        let (mut rows_left, mut stored_bytes) = (0, 0);
        while let Some(batch) = rows.batches.try_next().await? {
            let encoded = encode(&RowEncoder::new(&batch, RowFormat::Binary)?, batch.num_rows())?;
            (rows_left, stored_bytes) = (rows_left + batch.num_rows(), stored_bytes + encoded.len());
            if stored_bytes > MAX_CURSOR_BYTES {
                let message = "the result is over 16 GiB, which is the most for a cursor; stream it without one";
                return Err(Error::new(ErrorKind::ResourceLimit, message));
            }
            file.write_all(&encoded).await.map_err(disk_failure)?;
        }
        file.flush().await.map_err(disk_failure)?;
        file.rewind().await.map_err(disk_failure)?;
        Ok(Self { file: BufReader::with_capacity(READ_BYTES, file), rows_left })
    }

    pub fn rows_left(&self) -> usize {
        self.rows_left
    }

    pub async fn read_row(&mut self, out: &mut Vec<u8>) -> Result<()> {
        let length = self.file.read_u64_le().await.map_err(disk_failure)?;
        out.resize(length as usize, 0);
        self.file.read_exact(out).await.map_err(disk_failure)?;
        self.rows_left -= 1;
        Ok(())
    }
}

fn encode(encoder: &RowEncoder<'_>, row_count: usize) -> Result<Vec<u8>> {
    let (mut encoded, mut one_row) = (Vec::new(), Vec::new());
    for row in 0..row_count {
        one_row.clear();
        encoder.write(row, &mut one_row)?;
        encoded.put_u64_le(one_row.len() as u64);
        encoded.put_slice(&one_row);
    }
    Ok(encoded)
}

fn disk_failure(error: io::Error) -> Error {
    Error::external(format!("cannot keep a cursor's rows in the data directory: {error}; free space, or use no cursor"))
}
