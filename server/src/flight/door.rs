//! Logins. A handshake trades a password for a token, which stands for one session in every later call.

use std::collections::HashMap;
use std::sync::Arc;

use base64::prelude::*;
use hydrofoil_session::{Instance, Proof};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Status};

use super::client::Client;
use super::status;

const MAX_SESSIONS: usize = 4096;

pub(super) struct Door {
    instance: Arc<Instance>,
    shutdown: CancellationToken,
    by_token: Mutex<HashMap<String, Arc<Client>>>,
}

/// A client that has proved its password, and has no token yet.
#[derive(Clone)]
struct Newcomer(Arc<Client>);

impl Door {
    pub fn new(instance: Arc<Instance>, shutdown: CancellationToken) -> Self {
        Self { instance, shutdown, by_token: Mutex::default() }
    }

    /// Sees every call, before its body is read.
    pub fn admit(&self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok()?.split_once(' '));
        match header {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("Bearer") => {
                let client = self.by_token.lock().get(token).cloned();
                let client = client.ok_or_else(|| Status::unauthenticated("the session has ended; connect again"))?;
                request.extensions_mut().insert(client);
            }
            Some((scheme, encoded)) if scheme.eq_ignore_ascii_case("Basic") => {
                let peer = request.remote_addr().map(|peer| peer.to_string()).unwrap_or_default();
                let client = self.log_in(encoded, &peer)?;
                request.extensions_mut().insert(Newcomer(Arc::new(client)));
            }
            _ => return Err(needs_login()),
        }
        Ok(request)
    }

    /// Opens the session of a handshake.
    pub fn issue_token<T>(self: &Arc<Self>, request: &Request<T>) -> Result<String, Status> {
        let Newcomer(client) = request.extensions().get::<Newcomer>().cloned().ok_or_else(needs_login)?;
        let token = BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>());
        let mut open = self.by_token.lock();
        // Some clients never close their sessions, so refusing new ones would lock everybody out for hours.
        if open.len() >= MAX_SESSIONS {
            let live = open.values().filter(|client| !client.is_closed());
            live.min_by_key(|client| client.last_used()).inspect(|idlest| idlest.close());
        }
        open.insert(token.clone(), Arc::clone(&client));
        let (door, key) = (Arc::clone(self), token.clone());
        tokio::spawn(async move {
            client.live().await;
            door.by_token.lock().remove(&key);
        });
        Ok(token)
    }

    fn log_in(&self, encoded: &str, peer: &str) -> Result<Client, Status> {
        // Go's client leaves the padding out.
        let decoded = BASE64_STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).map_err(|_| needs_login())?;
        let credentials = str::from_utf8(&decoded).ok().and_then(|text| text.split_once(':'));
        let (user, password) = credentials.ok_or_else(needs_login)?;
        let login = self.instance.login(self.instance.next_connection_id(), user, Proof::Password(password), peer);
        // An interceptor cannot await, and a coordinator asks its database for the newest password.
        let session = tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(login));
        Ok(Client::new(session.map_err(status)?, self.shutdown.child_token()))
    }
}

/// The session that the call's token stands for.
pub(super) fn client<T>(request: &Request<T>) -> Result<Arc<Client>, Status> {
    request.extensions().get::<Arc<Client>>().cloned().ok_or_else(needs_login)
}

fn needs_login() -> Status {
    Status::unauthenticated("log in first, with a user name such as root and its password in the handshake")
}
