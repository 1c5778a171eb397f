//! Results, from the call that starts them to the call that fetches them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::error::FlightError;
use arrow_flight::sql::{Any, ProstMessageExt, TicketStatementQuery};
use arrow_flight::{FlightData, FlightEndpoint, FlightInfo, Ticket};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use hydrofoil_conf::{Error, Result};
use hydrofoil_session::{Outcome, Rows};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::status;

/// The oldest is forgotten to make room, and cancelled if nobody has asked for its rows.
const MAX_RESULTS: usize = 256;
/// With what HTTP/2 buffers, this is how far a query runs ahead of its reader.
const QUEUED_MESSAGES: usize = 4;

pub(super) type Messages = BoxStream<'static, Result<FlightData, Status>>;

pub(super) struct Answer {
    rows: Rows,
    changed_rows: Option<u64>,
}

pub(super) struct Results {
    session_closed: CancellationToken,
    by_id: Mutex<BTreeMap<u64, Offered>>,
}

struct Offered {
    cancel: CancellationToken,
    /// `None` once fetched.
    messages: Option<(Messages, oneshot::Sender<()>)>,
}

impl Results {
    pub fn new(session_closed: CancellationToken) -> Self {
        Self { session_closed, by_id: Mutex::default() }
    }

    /// The query ends if nobody comes for its rows within `patience`, or its reader takes nothing for that long.
    pub fn offer(&self, Answer { rows, changed_rows }: Answer, patience: Duration) -> Result<FlightInfo, Status> {
        let info = FlightInfo::new().try_with_schema(&rows.columns).map_err(status)?;
        let cancel = self.session_closed.child_token();
        let (unfetched, fetched) = oneshot::channel();
        let messages = Some((start_sending(rows, patience, fetched, cancel.clone()), unfetched));
        let mut by_id = self.by_id.lock();
        let id = by_id.last_key_value().map_or(0, |(last, _)| last + 1);
        by_id.insert(id, Offered { cancel, messages });
        if by_id.len() > MAX_RESULTS {
            by_id.pop_first();
        }
        let ticket = TicketStatementQuery { statement_handle: Bytes::copy_from_slice(&id.to_le_bytes()) };
        let endpoint = FlightEndpoint::new().with_ticket(Ticket::new(ticket.as_any().encode_to_vec()));
        // ADBC reports this total as a statement's row count.
        Ok(info.with_endpoint(endpoint).with_total_records(changed_rows.map_or(-1, |rows| rows as i64)))
    }

    pub fn fetch(&self, ticket: &TicketStatementQuery) -> Result<Messages, Status> {
        let messages = id_of(ticket).and_then(|id| self.by_id.lock().get_mut(&id)?.messages.take());
        messages.map(|(messages, _unfetched)| messages).ok_or_else(unknown_result)
    }

    pub fn cancel(&self, info: &FlightInfo) -> Result<(), Status> {
        let ticket = info.endpoint.first().and_then(|endpoint| {
            let packed = Any::decode(endpoint.ticket.as_ref()?.ticket.clone()).ok()?;
            packed.unpack::<TicketStatementQuery>().ok()?
        });
        let by_id = self.by_id.lock();
        ticket.as_ref().and_then(id_of).and_then(|id| by_id.get(&id)).ok_or_else(unknown_result)?.cancel.cancel();
        Ok(())
    }
}

fn id_of(ticket: &TicketStatementQuery) -> Option<u64> {
    ticket.statement_handle[..].try_into().ok().map(u64::from_le_bytes)
}

fn unknown_result() -> Status {
    Status::not_found("the result was fetched already, or is not this session's; run the statement again")
}

/// A task of its own reads the query, as only that can give up on a client which has stopped reading.
fn start_sending(
    Rows { columns, batches }: Rows,
    patience: Duration,
    fetched: oneshot::Receiver<()>,
    cancel: CancellationToken,
) -> Messages {
    let batches = batches.map_err(|error| FlightError::from(status(error)));
    let mut encoded = FlightDataEncoderBuilder::new().with_schema(columns).build(batches);
    let (sender, mut receiver) = mpsc::channel(QUEUED_MESSAGES);
    let sending = tokio::spawn(async move {
        let unread = || {
            let seconds = patience.as_secs();
            Status::deadline_exceeded(format!(
                "no rows were read for {seconds} seconds; read sooner, or raise the limit with SET net_write_timeout"
            ))
        };
        let send_all = async {
            while let Some(message) = encoded.try_next().await? {
                sender.send_timeout(message, patience).await.map_err(|_| unread())?;
            }
            Ok::<(), Status>(())
        };
        let cancelled = || Err(Status::cancelled("the statement was cancelled"));
        tokio::select! {
            biased;
            () = cancel.cancelled() => cancelled(),
            () = sender.closed() => cancelled(),
            sent = send_all => sent,
            // A driver that is cancelled between its two calls tells nobody.
            Err(_) = tokio::time::timeout(patience, fetched) => Err(unread()),
        }
    });
    // A result that is cut short must end with an error, or it would pass for a whole one.
    let ending = stream::once(sending).filter_map(async |sent| match sent {
        Ok(sent) => sent.err().map(Err),
        Err(_) => Some(Err(status(Error::internal("the statement panicked, and the server's log says where")))),
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(ending).boxed()
}

impl From<Outcome> for Answer {
    fn from(outcome: Outcome) -> Self {
        let no_rows = || Rows { columns: Arc::new(Schema::empty()), batches: stream::empty().boxed() };
        match outcome {
            Outcome::Rows(rows) => {
                let Rows { columns, batches } = rows.in_pieces();
                let columns = portable_schema(&columns);
                let schema = Arc::clone(&columns);
                let batches = batches.map(move |batch| converted(&batch?, &schema)).boxed();
                Self { rows: Rows { columns, batches }, changed_rows: None }
            }
            Outcome::Changed(rows) => Self { rows: no_rows(), changed_rows: Some(rows) },
            Outcome::Done => Self { rows: no_rows(), changed_rows: None },
        }
    }
}

/// A listing whose columns the protocol lays down.
impl From<RecordBatch> for Answer {
    fn from(batch: RecordBatch) -> Self {
        Self { rows: Rows { columns: batch.schema(), batches: stream::iter([Ok(batch)]).boxed() }, changed_rows: None }
    }
}

/// Without our own metadata or view types. Not every client reads those, and a view would drag along the whole of
/// each buffer that it points into.
pub(super) fn portable_schema(columns: &Schema) -> SchemaRef {
    let column = |field: &FieldRef| portable_field(field).with_nullable(true);
    Arc::new(Schema::new(columns.fields().iter().map(column).collect::<Vec<_>>()))
}

fn portable_field(field: &FieldRef) -> Field {
    let data_type = match field.data_type() {
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        DataType::List(item) => DataType::List(portable_field(item).into()),
        DataType::Map(entries, is_sorted) => DataType::Map(portable_field(entries).into(), *is_sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(portable_field).collect()),
        other => other.clone(),
    };
    Field::new(field.name(), data_type, field.is_nullable())
}

fn converted(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields()).map(|(column, field)| cast(column, field.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns.collect::<Result<_, _>>()?, &options)?)
}
