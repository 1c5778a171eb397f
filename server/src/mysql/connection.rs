//! The life of one connection: the login, the command loop, and the ways in which it ends.

use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use hydrofoil_conf::Error;
use hydrofoil_session::{Encryption, Proof, Session};
use mysql_common::constants::CapabilityFlags;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Shared;
use super::command::{self, Commands};
use super::error::{Code, Fault, Result};
use super::login::{self, Credentials, Method, Salt};
use super::packet::{Input, Output, PacketReader, PacketWriter, start_tls};
use super::reply::Replies;
use super::statement::Statements;
use crate::{GRACE_PERIOD, seconds};

const MAX_CONNECTIONS: usize = 4096;
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
const LOGIN_PACKET_BYTES: usize = 16 << 10;

struct Connection {
    id: u32,
    peer: SocketAddr,
    salt: Salt,
    reader: PacketReader<Input>,
    replies: Replies<Output>,
    encryption: Encryption,
    shared: Arc<Shared>,
    shutdown: CancellationToken,
}

pub(super) async fn serve(socket: TcpStream, peer: SocketAddr, shared: Arc<Shared>, shutdown: CancellationToken) {
    if socket.set_nodelay(true).is_err() {
        return;
    }
    let (reader, writer) = socket.into_split();
    let mut connection = Connection {
        id: shared.instance.next_connection_id(),
        peer,
        salt: login::random_salt(),
        reader: PacketReader::new(Box::new(reader) as Input),
        replies: Replies::new(PacketWriter::new(Box::new(writer) as Output, LOGIN_TIMEOUT)),
        encryption: Encryption::default(),
        shared,
        shutdown,
    };
    if let Err(fault) = connection.run().await {
        tracing::debug!("connection {} from {peer} ended: {fault:?}", connection.id);
        if connection.replies.error(fault).is_ok() {
            timeout(GRACE_PERIOD, connection.replies.packets.flush()).await.ok();
        }
    }
}

impl Connection {
    async fn run(&mut self) -> Result<()> {
        if self.shared.connections.len() > MAX_CONNECTIONS {
            return Err(
                Code::TOO_MANY_CONNECTIONS.because(format!("{MAX_CONNECTIONS} connections are open; close some"))
            );
        }
        let answer = self.greet().await?;
        let (credentials, capabilities) = Credentials::from_handshake(&answer)?;
        self.replies.capabilities = capabilities;
        let mut session = self.log_in(credentials).await?;
        // The old session is gone before the new one takes over its connection id.
        while let Some(change_user) = self.answer_commands(session).await? {
            session = self.log_in(Credentials::from_change_user(&change_user, capabilities)?).await?;
        }
        Ok(())
    }

    /// Returns the client's credentials, having started TLS first if it asked for that.
    async fn greet(&mut self) -> Result<Vec<u8>> {
        let (status, offers_tls) = (self.replies.status, self.shared.tls.is_some());
        self.replies.packets.queue(|out| login::write_greeting(self.id, &self.salt, status, offers_tls, out));
        let answer = self.exchange().await?;
        match (login::asks_for_tls(&answer)?, &self.shared.tls) {
            (true, Some(tls)) => {
                let starting =
                    timeout(LOGIN_TIMEOUT, start_tls(&mut self.reader, &mut self.replies.packets, &tls.acceptor));
                let started = self.shutdown.run_until_cancelled(starting).await;
                self.encryption = started.and_then(Result::ok).ok_or(Fault::Disconnected)??;
                self.exchange().await
            }
            (true, None) => Err(Code::BAD_HANDSHAKE.because("TLS is off; set [tls] in the server's config file")),
            (false, Some(tls)) if tls.is_required => {
                Err(Code::NEEDS_TLS.because("this server requires TLS; turn it on in the client"))
            }
            (false, _) => Ok(answer),
        }
    }

    /// Sends what is queued, and reads the answer of a client that has not yet proved who it is.
    async fn exchange(&mut self) -> Result<Vec<u8>> {
        self.replies.packets.flush().await?;
        let answer = timeout(LOGIN_TIMEOUT, self.reader.read(&mut self.replies.packets.sequence, LOGIN_PACKET_BYTES));
        self.shutdown.run_until_cancelled(answer).await.and_then(Result::ok).ok_or(Fault::Disconnected)?
    }

    async fn log_in(&mut self, credentials: Credentials<'_>) -> Result<Session> {
        let takes_sha2 =
            credentials.method == Some(Method::Sha2) && self.shared.instance.can_check_sha2(credentials.user)?;
        let method = if takes_sha2 { Method::Sha2 } else { Method::Native };
        // A client that passes over the greeting's method sends no scramble until it is given a salt for its own.
        let is_ready = credentials.method == Some(method) && !(takes_sha2 && credentials.scramble.is_empty());
        let mut scramble = credentials.scramble.to_vec();
        if !is_ready {
            self.replies.packets.queue(|out| login::write_method_switch(method, &self.salt, out));
            scramble = self.exchange().await?;
        }
        // Some clients send a zero byte for no password.
        let (salt, scramble) = (&self.salt[..], if scramble == [0] { &[][..] } else { &scramble[..] });
        let proof = match method {
            Method::Native => Proof::NativePassword { salt, scramble },
            Method::Sha2 => Proof::Sha2Password { salt, scramble },
        };
        let mut session = self.shared.instance.login(self.id, credentials.user, proof, &self.peer.to_string()).await?;
        session.encryption = self.encryption.clone();
        if takes_sha2 && !scramble.is_empty() {
            self.replies.packets.queue(|out| out.extend(login::SHA2_SUCCESS));
        }
        if !credentials.database.is_empty() {
            let chosen = self.shutdown.run_until_cancelled(session.use_database(credentials.database)).await;
            chosen.ok_or(Fault::Disconnected)??;
        }
        self.replies.follow(session.variables());
        self.replies.ok();
        self.replies.packets.flush().await?;
        Ok(session)
    }

    /// Returns the body of a `COM_CHANGE_USER`, or `None` when the connection is over.
    async fn answer_commands(&mut self, session: Session) -> Result<Option<Vec<u8>>> {
        let Self { reader, replies, shared, shutdown, .. } = self;
        let control = session.control();
        let mut dismissed = pin!(async {
            tokio::select! {
                () = control.killed() => {}
                () = shutdown.cancelled() => {}
            }
        });
        let is_interactive = replies.capabilities.contains(CapabilityFlags::CLIENT_INTERACTIVE);
        let idle_variable = if is_interactive { "interactive_timeout" } else { "wait_timeout" };
        let limit_bytes = usize::try_from(session.variables().number("max_allowed_packet")).unwrap_or(usize::MAX);
        let mut commands = Commands { session, statements: Statements::new(limit_bytes), replies, shared };
        loop {
            let idle_limit = seconds(commands.session.variables(), idle_variable);
            let sequence = &mut commands.replies.packets.sequence;
            *sequence = 0;
            let payload = tokio::select! {
                biased;
                () = &mut dismissed => return Ok(None),
                payload = reader.read(sequence, limit_bytes) => payload?,
                () = tokio::time::sleep(idle_limit) => return Ok(None),
            };
            match payload.split_first() {
                Some((&command::QUIT, _)) => return Ok(None),
                Some((&command::CHANGE_USER, body)) => return Ok(Some(body.to_vec())),
                _ => {}
            }
            let mut answering = pin!(answer(&mut commands, &payload));
            tokio::select! {
                biased;
                answered = &mut answering => {
                    answered?;
                    continue;
                }
                () = &mut dismissed => {}
                // A busy query spends the task's whole budget, which would keep a plain read from ever running.
                () = tokio::task::unconstrained(reader.closed()) => {}
            }
            // Cancelled rather than dropped, so that a statement that is committing gets to finish.
            control.cancel_statement();
            timeout(GRACE_PERIOD, answering).await.ok();
            return Ok(None);
        }
    }
}

/// Fails only if the socket does.
async fn answer(commands: &mut Commands<'_>, payload: &[u8]) -> Result<()> {
    let replied = fail_on_panic(commands.dispatch(payload)).await;
    replied.or_else(|fault| commands.replies.error(fault))?;
    commands.replies.packets.flush().await
}

/// The panic hook has already logged the message and its place in the source.
pub(super) async fn fail_on_panic(work: impl Future<Output = Result<()>>) -> Result<()> {
    let outcome = AssertUnwindSafe(work).catch_unwind().await;
    outcome.unwrap_or_else(|_| Err(Error::internal("the statement panicked, and the server's log says where").into()))
}
