//! What each call of Flight SQL does. A statement runs when its `FlightInfo` is asked for, and once only.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use arrow_flight::sql::server::{FlightSqlService, PeekableFlightDataStream};
use arrow_flight::sql::*;
use arrow_flight::{
    Action, ActionType, CancelFlightInfoRequest, CancelFlightInfoResult, CancelStatus, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, Ticket,
};
use bytes::Bytes;
use futures::future::{BoxFuture, ready};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use hydrofoil_conf::{Error, ErrorKind};
use hydrofoil_session::Session;
use prost::Message;
use tonic::{Request, Response, Status, Streaming};

use super::client::{Statement, changed_rows};
use super::door::{Door, client};
use super::result::{Answer, Messages, portable_schema};
use super::{metadata, parameter, status};

const CANCEL: &str = "CancelFlightInfo";
const CLOSE_SESSION: &str = "CloseSession";
/// A `CloseSessionResult` whose status is `CLOSED`. The library has no type for it.
const SESSION_CLOSED: &[u8] = &[0x08, 0x01];

type Reply<T> = Result<Response<T>, Status>;
type Described = Request<FlightDescriptor>;
type Upload = Request<PeekableFlightDataStream>;

pub(super) struct Service {
    pub door: Arc<Door>,
}

#[tonic::async_trait]
impl FlightSqlService for Service {
    type FlightService = Self;

    async fn do_handshake(
        &self,
        request: Request<Streaming<HandshakeRequest>>,
    ) -> Reply<BoxStream<'static, Result<HandshakeResponse, Status>>> {
        let token = self.door.issue_token(&request)?;
        let header = format!("Bearer {token}").parse().map_err(|error| status(Error::internal(error)))?;
        let greeting = HandshakeResponse { protocol_version: 0, payload: token.into() };
        let mut response = Response::new(stream::iter([Ok(greeting)]).boxed());
        response.metadata_mut().insert("authorization", header);
        Ok(response)
    }

    async fn get_flight_info_statement(&self, command: CommandStatementQuery, request: Described) -> Reply<FlightInfo> {
        answer(request, |session| Box::pin(async move { session.execute(&command.query).await })).await
    }

    async fn get_flight_info_prepared_statement(
        &self,
        command: CommandPreparedStatementQuery,
        request: Described,
    ) -> Reply<FlightInfo> {
        let Statement { prepared, arguments } = client(&request)?.statement(&command.prepared_statement_handle)?;
        answer(request, |session| Box::pin(async move { session.execute_prepared(&prepared, &arguments).await })).await
    }

    async fn get_flight_info_sql_info(&self, command: CommandGetSqlInfo, request: Described) -> Reply<FlightInfo> {
        answer(request, |_| ready(metadata::server(command)).boxed()).await
    }

    async fn get_flight_info_table_types(&self, _: CommandGetTableTypes, request: Described) -> Reply<FlightInfo> {
        answer(request, |_| ready(metadata::table_types()).boxed()).await
    }

    async fn get_flight_info_catalogs(&self, _: CommandGetCatalogs, request: Described) -> Reply<FlightInfo> {
        answer(request, |session| metadata::catalogs(session).boxed()).await
    }

    async fn get_flight_info_schemas(&self, command: CommandGetDbSchemas, request: Described) -> Reply<FlightInfo> {
        answer(request, |session| metadata::databases(session, command).boxed()).await
    }

    async fn get_flight_info_tables(&self, command: CommandGetTables, request: Described) -> Reply<FlightInfo> {
        answer(request, |session| metadata::tables(session, command).boxed()).await
    }

    async fn get_flight_info_primary_keys(
        &self,
        command: CommandGetPrimaryKeys,
        request: Described,
    ) -> Reply<FlightInfo> {
        answer(request, |session| metadata::primary_key(session, command).boxed()).await
    }

    async fn do_get_statement(&self, ticket: TicketStatementQuery, request: Request<Ticket>) -> Reply<Messages> {
        client(&request)?.results.fetch(&ticket).map(Response::new)
    }

    async fn do_put_statement_update(&self, command: CommandStatementUpdate, request: Upload) -> Result<i64, Status> {
        let client = client(&request)?;
        client
            .run(|session, _| Box::pin(async move { changed_rows(session.execute(&command.query).await?).await }))
            .await
    }

    async fn do_put_prepared_statement_query(
        &self,
        command: CommandPreparedStatementQuery,
        request: Upload,
    ) -> Result<DoPutPreparedStatementResult, Status> {
        let (client, handle) = (client(&request)?, command.prepared_statement_handle);
        let batches = parameter::receive(request.into_inner()).await?;
        let mut rows = client
            .run(move |session, _| ready(parameter::rows(&batches, session.variables().time_zone())).boxed())
            .await?;
        if rows.len() > 1 {
            return Err(Status::unimplemented("a query takes one row of parameters; for several, use executemany"));
        }
        client.bind(&handle, rows.pop().unwrap_or_default())?;
        Ok(DoPutPreparedStatementResult { prepared_statement_handle: Some(handle) })
    }

    async fn do_put_prepared_statement_update(
        &self,
        command: CommandPreparedStatementUpdate,
        request: Upload,
    ) -> Result<i64, Status> {
        let client = client(&request)?;
        let prepared = client.statement(&command.prepared_statement_handle)?.prepared;
        let batches = parameter::receive(request.into_inner()).await?;
        let updating = client.run(|session, abandoned| {
            Box::pin(async move {
                let mut rows = parameter::rows(&batches, session.variables().time_zone())?;
                // A client that binds nothing sends no columns, and means one execution.
                if rows.is_empty() && prepared.parameter_count() == 0 {
                    rows.push(Vec::new());
                }
                let mut total = 0;
                for (done, arguments) in rows.iter().enumerate() {
                    if abandoned.is_cancelled() {
                        return Err(Error::new(ErrorKind::Cancelled, "the statement was cancelled"));
                    }
                    let changed = async { changed_rows(session.execute_prepared(&prepared, arguments).await?).await };
                    total += changed.await.map_err(|error| match done {
                        0 => error,
                        _ => {
                            error.context(format_args!("row {} of parameters, after {done} that are stored", done + 1))
                        }
                    })?;
                }
                Ok(total)
            })
        });
        updating.await
    }

    async fn do_put_statement_ingest(&self, _: CommandStatementIngest, _: Upload) -> Result<i64, Status> {
        Err(Status::unimplemented("bulk ingestion is not supported; use Stream Load, or INSERT from FILES()"))
    }

    async fn do_action_create_prepared_statement(
        &self,
        command: ActionCreatePreparedStatementRequest,
        request: Request<Action>,
    ) -> Result<ActionCreatePreparedStatementResult, Status> {
        let client = client(&request)?;
        let prepared = client.run(|session, _| Box::pin(async move { session.prepare(&command.query).await })).await?;
        // A parameter has no type until a value is bound to it.
        let parameters = (1..=prepared.parameter_count()).map(|at| Field::new(format!("${at}"), DataType::Null, true));
        let columns = prepared.columns().map(|columns| serialized(&portable_schema(columns))).transpose()?;
        Ok(ActionCreatePreparedStatementResult {
            dataset_schema: columns.unwrap_or_default(),
            parameter_schema: serialized(&Schema::new(parameters.collect::<Vec<_>>()))?,
            prepared_statement_handle: client.open_statement(prepared)?,
        })
    }

    async fn do_action_close_prepared_statement(
        &self,
        command: ActionClosePreparedStatementRequest,
        request: Request<Action>,
    ) -> Result<(), Status> {
        client(&request).map(|client| client.close_statement(&command.prepared_statement_handle))
    }

    async fn do_action_begin_transaction(
        &self,
        _: ActionBeginTransactionRequest,
        _: Request<Action>,
    ) -> Result<ActionBeginTransactionResult, Status> {
        Err(Status::unimplemented("transactions are not supported, as each statement commits; turn autocommit on"))
    }

    /// The older form of `CancelFlightInfo`.
    async fn do_action_cancel_query(
        &self,
        command: ActionCancelQueryRequest,
        request: Request<Action>,
    ) -> Result<ActionCancelQueryResult, Status> {
        client(&request)?.results.cancel(&decoded(command.info)?)?;
        Ok(ActionCancelQueryResult { result: CancelStatus::Cancelled.into() })
    }

    async fn do_action_fallback(
        &self,
        request: Request<Action>,
    ) -> Reply<BoxStream<'static, Result<arrow_flight::Result, Status>>> {
        let (client, Action { r#type: action, body }) = (client(&request)?, request.into_inner());
        let reply = match action.as_str() {
            CANCEL => {
                client.results.cancel(&decoded::<CancelFlightInfoRequest>(body)?.info.unwrap_or_default())?;
                CancelFlightInfoResult::new(CancelStatus::Cancelled).encode_to_vec()
            }
            CLOSE_SESSION => {
                client.close();
                SESSION_CLOSED.to_vec()
            }
            other => return Err(Status::unimplemented(format!("action {other:.100} is not supported; use SQL"))),
        };
        Ok(Response::new(stream::iter([Ok(arrow_flight::Result::new(reply))]).boxed()))
    }

    async fn list_custom_actions(&self) -> Option<Vec<Result<ActionType, Status>>> {
        let actions = [(CANCEL, "Cancels a query"), (CLOSE_SESSION, "Ends the session")];
        Some(actions.map(|(name, effect)| Ok(ActionType { r#type: name.into(), description: effect.into() })).into())
    }

    /// The library never calls it.
    async fn register_sql_info(&self, _: i32, _: &SqlInfo) {}
}

async fn answer<A: Into<Answer>>(
    request: Described,
    work: impl for<'a> FnOnce(&'a mut Session) -> BoxFuture<'a, hydrofoil_conf::Result<A>> + Send + 'static,
) -> Reply<FlightInfo> {
    let info = client(&request)?.answer(work).await?;
    Ok(Response::new(info.with_descriptor(request.into_inner())))
}

fn serialized(schema: &Schema) -> Result<Bytes, Status> {
    Ok(FlightInfo::new().try_with_schema(schema).map_err(status)?.schema)
}

fn decoded<M: Message + Default>(bytes: Bytes) -> Result<M, Status> {
    M::decode(bytes).map_err(|error| Status::invalid_argument(format!("malformed request: {error}")))
}
