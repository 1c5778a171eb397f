//! Where the shell's statements run. Both places hand the printer the same text for the same value.

use std::io::Write;

use anyhow::Result;
use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use hydrofoil_conf::Variables;
use hydrofoil_session::{Outcome, Rows, Session, text};

use super::output::{Column, Printer, ValueKind};
use super::remote::Remote;

pub enum Client {
    Embedded(Box<Session>),
    Remote(Box<Remote>),
}

/// Cancels the statement that is running when it is called.
pub type Canceller = Box<dyn Fn() -> BoxFuture<'static, Result<()>> + Send>;

impl Client {
    /// The number of rows printed, or `None` for a statement without a result.
    pub async fn execute(&mut self, sql: &str, printer: &mut Printer<impl Write>) -> Result<Option<u64>> {
        match self {
            Self::Embedded(session) => match session.execute(sql).await? {
                Outcome::Rows(rows) => print_rows(rows, printer).await.map(Some),
                Outcome::Changed(_) | Outcome::Done => Ok(None),
            },
            Self::Remote(remote) => remote.execute(sql, printer).await,
        }
    }

    /// Enough of them to find where a statement ends.
    pub fn variables(&self) -> &Variables {
        match self {
            Self::Embedded(session) => session.variables(),
            Self::Remote(remote) => remote.variables(),
        }
    }

    pub fn canceller(&self) -> Canceller {
        match self {
            Self::Embedded(session) => {
                let control = session.control();
                Box::new(move || {
                    control.cancel_statement();
                    async { Ok(()) }.boxed()
                })
            }
            Self::Remote(remote) => remote.canceller(),
        }
    }

    pub fn is_connected(&self) -> bool {
        match self {
            Self::Embedded(_) => true,
            Self::Remote(remote) => remote.is_connected(),
        }
    }

    pub async fn close(self) {
        if let Self::Remote(remote) = self {
            remote.close().await;
        }
    }
}

async fn print_rows(mut rows: Rows, printer: &mut Printer<impl Write>) -> Result<u64> {
    let columns = rows.columns.fields().iter();
    printer.start(columns.map(|field| Column { name: field.name().clone(), kind: kind(field.data_type()) }).collect());
    while let Some(batch) = rows.batches.try_next().await? {
        print_batch(&batch, printer)?;
    }
    Ok(printer.finish()?)
}

fn print_batch(batch: &RecordBatch, printer: &mut Printer<impl Write>) -> Result<()> {
    let nulls: Vec<_> = batch.columns().iter().map(|array| array.logical_nulls()).collect();
    let mut texts = vec![Vec::new(); batch.num_columns()];
    for row in 0..batch.num_rows() {
        let is_null = |column: usize| nulls[column].as_ref().is_some_and(|nulls| nulls.is_null(row));
        for (column, text) in texts.iter_mut().enumerate().filter(|(column, _)| !is_null(*column)) {
            text.clear();
            text::write_value(batch.column(column), row, text);
        }
        printer.row(texts.iter().enumerate().map(|(column, text)| (!is_null(column)).then_some(text.as_slice())))?;
    }
    Ok(())
}

fn kind(data_type: &DataType) -> ValueKind {
    match data_type {
        DataType::Boolean => ValueKind::Boolean,
        DataType::Binary | DataType::BinaryView => ValueKind::Bytes,
        other if other.is_numeric() => ValueKind::Number,
        _ => ValueKind::Text,
    }
}
