//! Who a catalog is to servers that require Kerberos.
//!
//! The library keeps a default ticket cache for each thread. So work that uses tickets runs on a thread of its own, where
//! the default is the catalog's cache.

mod gssapi;

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hydrofoil_conf::{Error, PropertyReader, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

pub use gssapi::{Context, Library};

use crate::blocking;

const PRINCIPAL: &str = "hadoop.kerberos.principal";
const KEYTAB: &str = "hadoop.kerberos.keytab";
const TICKET_CACHE: &str = "hadoop.kerberos.ticket_cache";

#[derive(Debug)]
pub struct Identity {
    source: Source,
    expires: Mutex<Option<Instant>>,
    logging_in: tokio::sync::Mutex<()>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tickets {
    pub principal: String,
    /// `None` is the process's default cache.
    pub cache: Option<String>,
}

#[derive(Debug)]
enum Source {
    /// Tickets are fetched as needed, into a cache in memory.
    Keytab { principal: String, keytab: CString, cache: CString },
    /// Someone else keeps tickets there. `None` is the process's default cache.
    TicketCache(Option<CString>),
}

impl Identity {
    pub fn from_properties(properties: &mut PropertyReader) -> Result<Arc<Self>> {
        let path = |text: &str| CString::new(text).ok().filter(|path| !path.is_empty());
        let keytab = properties.parsed(KEYTAB, "the path of a keytab on this server", path)?;
        let cache = properties.parsed(TICKET_CACHE, "the path of a ticket cache on this server", path)?;
        match (properties.text(PRINCIPAL), keytab, cache) {
            (None, None, cache) => Ok(Self::new(Source::TicketCache(cache))),
            (Some(principal), Some(keytab), None) => Self::of_keytab(principal.trim().to_owned(), keytab),
            _ => Err(Error::invalid(format!(
                "the Kerberos properties do not fit together; give both \"{PRINCIPAL}\" and \"{KEYTAB}\", or \
                 \"{TICKET_CACHE}\" alone"
            ))),
        }
    }

    /// A cache in memory lasts as long as the process, so each login gets one, however many statements name it.
    fn of_keytab(principal: String, keytab: CString) -> Result<Arc<Self>> {
        static LOGINS: Mutex<BTreeMap<(String, CString), Arc<Identity>>> = Mutex::new(BTreeMap::new());
        let mut logins = LOGINS.lock();
        let cache = CString::new(format!("MEMORY:hydrofoil-{}", logins.len())).map_err(Error::internal)?;
        let login = logins.entry((principal.clone(), keytab.clone()));
        Ok(login.or_insert_with(|| Self::new(Source::Keytab { principal, keytab, cache })).clone())
    }

    fn new(source: Source) -> Arc<Self> {
        Arc::new(Self { source, expires: Mutex::default(), logging_in: tokio::sync::Mutex::default() })
    }

    /// Whether properties name the credentials.
    pub fn is_explicit(&self) -> bool {
        self.cache().is_some()
    }

    /// Runs `work` on a thread whose default tickets are this identity's, and are current.
    pub async fn act<T: Send + 'static>(self: &Arc<Self>, work: impl Future<Output = T> + Send + 'static) -> Result<T> {
        let identity = self.clone();
        let (_still_wanted, abandoned) = oneshot::channel::<()>();
        blocking(move || {
            let library = Library::get()?;
            library.use_cache_on_this_thread(identity.cache())?;
            let result = Handle::current().block_on(async {
                tokio::select! {
                    biased;
                    _ = abandoned => Err(Error::internal("nobody awaits this result")),
                    result = async { identity.log_in(library).await?; Ok(work.await) } => result,
                }
            });
            // The thread goes back to a pool, where the HDFS client looks for the process's own tickets.
            library.use_cache_on_this_thread(None)?;
            result
        })
        .await
    }

    /// Makes the tickets current, for a client that uses them on threads of its own.
    pub async fn tickets(self: &Arc<Self>) -> Result<Tickets> {
        let principal = self.act(async { Library::get()?.default_principal() }).await??;
        Ok(Tickets { principal, cache: self.cache().map(|cache| cache.to_string_lossy().into_owned()) })
    }

    async fn log_in(&self, library: &'static Library) -> Result<()> {
        let has_ticket = self.expires.lock().is_some_and(|expires| Instant::now() < expires);
        let _turn = match self.logging_in.try_lock() {
            Ok(turn) => turn,
            // A slow KDC holds up only the caller that renews.
            Err(_) if has_ticket => return Ok(()),
            Err(_) => self.logging_in.lock().await,
        };
        let (seconds, advice) = match &self.source {
            Source::Keytab { principal, keytab, cache } => (
                library
                    .acquire_ticket(Some(principal), &[(c"client_keytab", keytab), (c"ccache", cache)])
                    .map_err(|error| blame_keytab(keytab, error)),
                format!("check \"{PRINCIPAL}\", \"{KEYTAB}\" and the KDC in krb5.conf"),
            ),
            Source::TicketCache(_) => {
                (library.acquire_ticket(None, &[]), format!("run kinit, or set \"{PRINCIPAL}\" and \"{KEYTAB}\""))
            }
        };
        let cause = match seconds {
            Ok(0) => "the ticket has expired".to_owned(),
            Ok(seconds) => {
                *self.expires.lock() = Some(Instant::now() + Duration::from_secs(seconds.into()));
                return Ok(());
            }
            Err(error) => error.message,
        };
        Err(Error::external(format!("the Kerberos login {self} failed: {cause}; {advice}")))
    }

    fn cache(&self) -> Option<&CStr> {
        match &self.source {
            Source::Keytab { cache, .. } => Some(cache),
            Source::TicketCache(cache) => cache.as_deref(),
        }
    }
}

/// The library passes over a keytab that is of no use, and then complains of the empty cache.
fn blame_keytab(keytab: &CStr, error: Error) -> Error {
    match std::fs::File::open(keytab.to_string_lossy().trim_start_matches("FILE:")) {
        Err(cause) => Error::external(format!("cannot open the keytab: {cause}")),
        Ok(_) if error.message.contains("cache") => Error::external("the keytab has no key for that principal"),
        Ok(_) => error,
    }
}

/// It tells identities apart, so it is also part of the key of cached bytes.
impl std::fmt::Display for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.source {
            Source::Keytab { principal, keytab, .. } => write!(f, "as {principal} with {}", keytab.to_string_lossy()),
            Source::TicketCache(Some(cache)) => write!(f, "from the ticket cache {}", cache.to_string_lossy()),
            Source::TicketCache(None) => f.write_str("from the default ticket cache"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_login_has_one_ticket_cache_of_its_own() {
        let cache = |principal, keytab| {
            let properties = crate::tests::properties(&[(PRINCIPAL, principal), (KEYTAB, keytab)]);
            Identity::from_properties(&mut PropertyReader::new(&properties)).unwrap().cache().unwrap().to_owned()
        };
        assert_eq!(cache("ann", "keys"), cache("ann", "keys"));
        assert_ne!(cache("ann", "keys"), cache("bob", "keys"));
        assert_ne!(cache("ann", "keys"), cache("ann", "other"));
    }
}
