//! Calls to whichever of a cluster's name nodes is active.
//!
//! The library's own failover has no time limit, starts every read at the first name node, and lets observers answer
//! from old state. So each name node gets a client of its own, and the choice is made here.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hdfs_native::{Client, ClientBuilder, HdfsError};
use hydrofoil_conf::{Error, Result};
use parking_lot::Mutex;

use super::settings::{AUTHENTICATION, DATA_PROTECTION, RPC_PROTECTION, SERVER_PRINCIPAL};
use crate::kerberos::{Identity, Tickets};

const RETRY_PAUSE: Duration = Duration::from_millis(250);
const MOST_RETRIES: usize = 2;
const LONGEST_CAUSE_CHARS: usize = 300;
/// A name node throws these while it stands by, or is about to serve.
const NOT_YET: [&str; 4] =
    ["StandbyException", "ObserverRetryOnActiveException", "RetriableException", "SafeModeException"];

/// How to talk to any name node.
#[derive(Debug, Clone)]
pub struct Access {
    /// `None` is Hadoop's simple authentication.
    pub kerberos: Option<Arc<Identity>>,
    /// Hadoop settings, for the library to enforce.
    pub protections: Vec<(&'static str, String)>,
    /// Bounds each name node's turn at a call, and the wait for one to become active.
    pub timeout: Duration,
}

pub struct NameService {
    access: Access,
    nodes: Vec<Arc<NameNode>>,
    last_to_answer: AtomicUsize,
}

struct NameNode {
    address: String,
    /// With the tickets that it was made for. `kinit` can give a cache to another principal.
    client: Mutex<Option<(Option<Tickets>, Client)>>,
}

enum Failure {
    NotActive,
    Disconnected,
    Unreachable(String),
    /// The name node answered, but the file's blocks could not be read. A new answer may differ.
    Blocks(String),
    Final(Error),
}

impl NameService {
    pub fn new(addresses: Vec<String>, access: Access) -> Self {
        let nodes = addresses.into_iter().map(|address| Arc::new(NameNode { address, client: Mutex::default() }));
        Self { access, nodes: nodes.collect(), last_to_answer: AtomicUsize::new(0) }
    }

    /// `None` if the path that `work` asks for does not exist. `work` must be safe to repeat.
    pub async fn call<T, F>(&self, work: impl FnOnce(Client) -> F + Clone + Send + 'static) -> Result<Option<T>>
    where
        T: Send + 'static,
        F: Future<Output = hdfs_native::Result<T>> + Send,
    {
        let mut waiting_since = None;
        let mut retries = 0;
        loop {
            let first = self.last_to_answer.load(Relaxed);
            let (mut failures, mut may_fail_over, mut may_pass) = (Vec::new(), false, false);
            for index in (first..self.nodes.len()).chain(0..first) {
                let cause = match self.call_node(&self.nodes[index], work.clone()).await {
                    Ok(result) => {
                        self.last_to_answer.store(index, Relaxed);
                        return Ok(result);
                    }
                    Err(Failure::Final(error)) => return Err(error),
                    Err(Failure::Blocks(cause)) => {
                        (failures, may_fail_over, may_pass) = (vec![cause], false, true);
                        break;
                    }
                    Err(Failure::NotActive) => {
                        may_fail_over = true;
                        "it is not active; check `hdfs haadmin -getAllServiceState`".to_owned()
                    }
                    Err(Failure::Disconnected) => {
                        may_pass = true;
                        format!("it closed the connection; check its RPC port, and \"{AUTHENTICATION}\"")
                    }
                    Err(Failure::Unreachable(cause)) => cause,
                };
                failures.push(format!("name node {}: {cause}", self.nodes[index].address));
            }
            if may_pass && retries < MOST_RETRIES {
                retries += 1;
            } else if !may_fail_over || waiting_since.get_or_insert_with(Instant::now).elapsed() > self.access.timeout {
                return Err(Error::external(failures.join("; and ")));
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn call_node<T, F>(
        &self,
        node: &Arc<NameNode>,
        work: impl FnOnce(Client) -> F + Send + 'static,
    ) -> Result<Option<T>, Failure>
    where
        T: Send + 'static,
        F: Future<Output = hdfs_native::Result<T>> + Send,
    {
        let authenticated = async {
            let tickets = match &self.access.kerberos {
                Some(identity) => Some(identity.tickets().await?),
                None => None,
            };
            Ok(async { work(node.client(&self.access, tickets)?).await }.await)
        };
        match tokio::time::timeout(self.access.timeout, authenticated).await {
            Ok(Ok(Ok(result))) => Ok(Some(result)),
            Ok(Ok(Err(error))) => self.classify(error).map_or(Ok(None), Err),
            Ok(Err(error)) => Err(Failure::Final(error)),
            Err(_) => {
                node.client.lock().take();
                let timeout = self.access.timeout;
                Err(Failure::Unreachable(format!(
                    "timed out after {timeout:?}; check the cluster, and \"hdfs.timeout\""
                )))
            }
        }
    }

    /// `None` if it says that the path does not exist.
    fn classify(&self, error: HdfsError) -> Option<Failure> {
        let refusal = |message: String| Failure::Final(Error::external(message));
        Some(match error {
            HdfsError::FileNotFound(_) => return None,
            HdfsError::RPCError(class, message) | HdfsError::FatalRPCError(class, message) => {
                // The rest is a Java stack trace.
                let cause: String =
                    message.lines().next().unwrap_or_default().chars().take(LONGEST_CAUSE_CHARS).collect();
                match class.rsplit('.').next().unwrap_or_default() {
                    "FileNotFoundException" | "ParentNotDirectoryException" => return None,
                    "AccessControlException" if cause.contains("is not a directory") => return None,
                    "AccessControlException" => refusal(format!("{cause}; check {}", self.identity_settings())),
                    class if NOT_YET.contains(&class) => Failure::NotActive,
                    class => refusal(format!("{class}: {cause}; see the name node's log")),
                }
            }
            HdfsError::PermissionDenied(message) => {
                return self.classify(HdfsError::RPCError("AccessControlException".to_owned(), message));
            }
            HdfsError::IOError(error) if crate::was_dropped(&error) => Failure::Disconnected,
            HdfsError::IOError(error) => Failure::Unreachable(format!(
                "{error}; check that it is running, and define a name service with \"hadoop.config.resources\" or \
                 \"dfs.ha.namenodes.NAME\""
            )),
            HdfsError::DataTransferError(_) | HdfsError::ChecksumError | HdfsError::ErasureCodingError(_) => {
                Failure::Blocks(format!(
                    "no data node served one of its blocks; run `hdfs fsck` on it, and check \"{DATA_PROTECTION}\""
                ))
            }
            HdfsError::OperationFailed(cause) => Failure::Blocks(cause),
            HdfsError::GSSAPIError(..) | HdfsError::SASLError(_) | HdfsError::NoSASLMechanism => {
                Failure::Unreachable(format!(
                    "{error}; check that it requires Kerberos, and \"{RPC_PROTECTION}\" and \"{SERVER_PRINCIPAL}\", \
                     with KRB5_TRACE=/dev/stderr for details"
                ))
            }
            HdfsError::UnsupportedFeature(feature) => Failure::Final(Error::unsupported(format!(
                "{feature} is not supported on HDFS; copy the table to a folder without it"
            ))),
            error => refusal(format!("{error}; check the location and the Hadoop settings")),
        })
    }

    fn identity_settings(&self) -> String {
        match &self.access.kerberos {
            Some(identity) => format!("the rights of the Kerberos login {identity}"),
            None => format!("HADOOP_USER_NAME in the server's environment, and \"{AUTHENTICATION}\""),
        }
    }
}

impl NameNode {
    fn client(&self, access: &Access, tickets: Option<Tickets>) -> hdfs_native::Result<Client> {
        let mut kept = self.client.lock();
        if let Some((_, client)) = kept.as_ref().filter(|(used, _)| *used == tickets) {
            return Ok(client.clone());
        }
        let authentication = tickets.as_ref().map(|_| (AUTHENTICATION, "kerberos"));
        let protections = access.protections.iter().map(|(key, value)| (*key, value.as_str()));
        let mut builder = ClientBuilder::new()
            .with_url(format!("hdfs://{}", self.address))
            // No site files are there, and without a folder it would read those of the environment.
            .with_config_dir("/dev/null")
            .with_config(protections.chain(authentication).chain([("dfs.client.failover.max.attempts", "0")]));
        if let Some(Tickets { principal, cache: Some(cache) }) = &tickets {
            builder = builder.with_kerberos_principal(principal).with_kerberos_cache(cache);
        }
        Ok(kept.insert((tickets, builder.build()?)).1.clone())
    }
}
