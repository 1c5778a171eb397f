//! Thrift calls to the first of several servers that answers, over pooled connections. Every call must be a read.

use std::fmt::Debug;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use futures::TryFutureExt;
use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use super::thrift::{self, Argument, Message, Value};
use crate::was_dropped;

/// A metastore spends a thread on each connection.
const MOST_CONNECTIONS: usize = 16;
/// Before each new connection to a server that has dropped the last one.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(250)];

/// Opens a stream that is ready for Thrift messages. Authentication and framing belong here; a flush ends a message.
#[async_trait]
pub trait Transport: Debug + Send + Sync {
    async fn connect(&self, address: &str) -> io::Result<Box<dyn Stream>>;
}

pub trait Stream: AsyncRead + AsyncWrite + Debug + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Debug + Unpin + Send> Stream for T {}

#[derive(Debug)]
pub struct PlainTcp;

#[async_trait]
impl Transport for PlainTcp {
    async fn connect(&self, address: &str) -> io::Result<Box<dyn Stream>> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(Box::new(stream))
    }
}

#[derive(Debug)]
pub struct Client {
    transport: Box<dyn Transport>,
    servers: Vec<Server>,
    last_to_answer: AtomicUsize,
    timeout: Duration,
}

#[derive(Debug)]
struct Server {
    address: String,
    idle: Mutex<Vec<Connection>>,
    permits: Semaphore,
}

type Connection = BufReader<Box<dyn Stream>>;

impl Client {
    /// `timeout` bounds each server's turn at a call.
    pub fn new(transport: Box<dyn Transport>, addresses: Vec<String>, timeout: Duration) -> Self {
        let server = |address| Server { address, idle: Mutex::default(), permits: Semaphore::new(MOST_CONNECTIONS) };
        let servers = addresses.into_iter().map(server).collect();
        Self { transport, servers, last_to_answer: AtomicUsize::new(0), timeout }
    }

    /// The result struct: field 0 is the value, and any other field an exception that the method declares.
    pub async fn call(&self, method: &str, arguments: &[Argument<'_>]) -> Result<Value> {
        let request = thrift::encode_call(method, arguments);
        let first = self.last_to_answer.load(Relaxed);
        let mut failures = Vec::new();
        let mut all_denied = true;
        for index in (first..self.servers.len()).chain(0..first) {
            let server = &self.servers[index];
            let outcome = tokio::time::timeout(self.timeout, self.call_server(server, method, &request)).await;
            all_denied &= matches!(&outcome, Ok(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied);
            let cause = match outcome {
                Ok(Ok(reply)) if reply.kind == thrift::REPLY => {
                    self.last_to_answer.store(index, Relaxed);
                    return Ok(reply.body);
                }
                Ok(Ok(reply)) => format!("{method} failed: {}", reply.body.field(1).text()),
                Ok(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    "it closed the connection, as it does if it requires TLS, framing or Kerberos \
                     (\"hive.metastore.kerberos.principal\")"
                        .to_owned()
                }
                Ok(Err(error)) => error.to_string(),
                Err(_) => format!("timed out after {:?} (\"hive.metastore.timeout\")", self.timeout),
            };
            server.idle.lock().clear();
            failures.push(format!("thrift://{}: {cause}", server.address));
        }
        if all_denied {
            return Err(Error::external(format!("no access to the Hive Metastore at {}", failures.join(", or at "))));
        }
        Err(Error::external(format!(
            "no answer from the Hive Metastore at {}; check that it is running, and \"hive.metastore.uris\"",
            failures.join(", or at ")
        )))
    }

    /// A call owns its connection until the reply is read, so a cancelled call closes it and leaves no stray reply.
    async fn call_server(&self, server: &Server, method: &str, request: &[u8]) -> io::Result<Message> {
        let _permit = server.permits.acquire().await.map_err(io::Error::other)?;
        let pooled = server.idle.lock().pop();
        // The server may have closed a connection while it was idle.
        if let Some(connection) = pooled
            && let Ok(reply) = server.exchange(connection, method, request).await
        {
            return Ok(reply);
        }
        let mut pauses = RETRY_PAUSES.into_iter();
        loop {
            let connection = self.transport.connect(&server.address).map_ok(BufReader::new);
            match (connection.and_then(|connection| server.exchange(connection, method, request)).await, pauses.next())
            {
                (Err(error), Some(pause)) if was_dropped(&error) => tokio::time::sleep(pause).await,
                (result, _) => return result,
            }
        }
    }
}

impl Server {
    async fn exchange(&self, mut connection: Connection, method: &str, request: &[u8]) -> io::Result<Message> {
        connection.write_all(request).await?;
        connection.flush().await?;
        let reply = thrift::read_message(&mut connection).await?;
        if reply.kind == thrift::CALL || reply.method.text() != method {
            return Err(thrift::malformed("does not answer the call"));
        }
        self.idle.lock().push(connection);
        Ok(reply)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// The address says how the server behaves. It counts its connections.
    #[derive(Debug, Default)]
    struct InMemory(Arc<AtomicUsize>);

    #[async_trait]
    impl Transport for InMemory {
        async fn connect(&self, address: &str) -> io::Result<Box<dyn Stream>> {
            let earlier = self.0.fetch_add(1, Relaxed);
            let (client, mut server) = tokio::io::duplex(1024);
            let address = address.to_owned();
            tokio::spawn(async move {
                while thrift::read_message(&mut server).await.is_ok() {
                    if address == "always-drops" || (address == "drops-twice" && earlier < 2) {
                        break;
                    }
                    if address != "silent" {
                        server.write_all(b"\x80\x01\x00\x02\0\0\0\x01f\0\0\0\0\x0b\0\0\0\0\0\x02ok\0").await.unwrap();
                    }
                    if address == "hangs-up" {
                        break;
                    }
                }
            });
            Ok(Box::new(client))
        }
    }

    async fn connections_for_three_calls(addresses: &[&str]) -> Result<usize> {
        let count = Arc::new(AtomicUsize::new(0));
        let addresses = addresses.iter().map(ToString::to_string).collect();
        let client = Client::new(Box::new(InMemory(count.clone())), addresses, Duration::from_millis(200));
        for _ in 0..3 {
            assert_eq!(client.call("f", &[]).await?.field(0).text(), "ok");
        }
        Ok(count.load(Relaxed))
    }

    #[tokio::test]
    async fn connections_are_reused_and_dead_ones_replaced() {
        assert_eq!(connections_for_three_calls(&["healthy"]).await.unwrap(), 1);
        assert_eq!(connections_for_three_calls(&["hangs-up"]).await.unwrap(), 3);
    }

    #[tokio::test]
    async fn a_dropped_call_is_tried_three_times_on_each_server() {
        let count = Arc::new(AtomicUsize::new(0));
        let call = async |address: &str| {
            count.store(0, Relaxed);
            let client =
                Client::new(Box::new(InMemory(count.clone())), vec![address.to_owned()], Duration::from_secs(60));
            (client.call("f", &[]).await, count.load(Relaxed))
        };
        assert!(matches!(call("drops-twice").await, (Ok(_), 3)));
        assert!(
            matches!(call("always-drops").await, (Err(error), 3) if error.message.contains("closed the connection"))
        );
    }

    #[tokio::test]
    async fn a_silent_server_times_out_and_is_then_passed_over() {
        assert_eq!(connections_for_three_calls(&["silent", "healthy"]).await.unwrap(), 2);
        let error = connections_for_three_calls(&["silent"]).await.unwrap_err();
        assert!(error.message.contains("thrift://silent: timed out"), "{error}");
    }
}
