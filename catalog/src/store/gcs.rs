//! Google Cloud Storage.

use std::sync::Arc;

use hydrofoil_conf::{Error, Properties, PropertyReader, Result};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder, ServiceAccountKey};
use object_store::{ObjectStore, StaticCredentialProvider};
use url::Url;

use super::remote::Service;
use super::transport::Transport;
use crate::cloud::{header_safe, only_source, read_endpoint, read_secret};

const EMAIL: &str = "gcp.gcs.service_account_email";
const KEY_ID: &str = "gcp.gcs.service_account_private_key_id";
const PRIVATE_KEY: &str = "gcp.gcs.service_account_private_key";
const COMPUTE_ENGINE: &str = "gcp.gcs.use_compute_engine_service_account";

#[derive(Clone)]
pub struct Gcs {
    credentials: Credentials,
    endpoint: Option<Url>,
    transport: Transport,
}

#[derive(Clone)]
enum Credentials {
    Unsigned,
    ServiceAccount { email: String, key_id: String, private_key: String },
    ComputeEngine,
    Token(String),
}

impl Gcs {
    pub fn from_properties(properties: &mut PropertyReader) -> Result<Self> {
        let account = match [EMAIL, KEY_ID, PRIVATE_KEY].map(|key| read_secret(properties, key)) {
            [None, None, None] => None,
            [Some(email), Some(key_id), Some(private_key)] => {
                // As it is written in a key file.
                let private_key = private_key.replace("\\n", "\n");
                ServiceAccountKey::from_pem(private_key.as_bytes()).map_err(|_| {
                    Error::invalid(format!(
                        "property \"{PRIVATE_KEY}\" is not an RSA key in PEM form; copy private_key from the key file"
                    ))
                })?;
                Some((PRIVATE_KEY, Credentials::ServiceAccount { email, key_id, private_key }))
            }
            _ => {
                return Err(Error::invalid(format!(
                    "the service account is incomplete; set \"{EMAIL}\", \"{KEY_ID}\" and \"{PRIVATE_KEY}\""
                )));
            }
        };
        let machine =
            (properties.flag(COMPUTE_ENGINE)? == Some(true)).then_some((COMPUTE_ENGINE, Credentials::ComputeEngine));
        Ok(Self {
            credentials: only_source([account, machine])?.unwrap_or(Credentials::Unsigned),
            endpoint: read_endpoint(properties, "gcp.gcs.endpoint", true)?,
            transport: Transport::from_properties(properties, "gcp.gcs.timeout")?,
        })
    }
}

impl Service for Gcs {
    fn connect(&self, store: &Arc<str>) -> object_store::Result<Arc<dyn ObjectStore>> {
        let mut builder = GoogleCloudStorageBuilder::new()
            .with_bucket_name(store.trim_start_matches("gs://"))
            .with_client_options(self.transport.options(&self.endpoint))
            .with_retry(self.transport.retries())
            .with_http_connector(self.transport.clone());
        if let Some(endpoint) = &self.endpoint {
            builder = builder.with_base_url(endpoint.as_str().trim_end_matches('/'));
        }
        let token = |bearer: &str| Arc::new(StaticCredentialProvider::new(GcpCredential { bearer: bearer.to_owned() }));
        let builder = match &self.credentials {
            // Given no credentials, the library would read those of gcloud.
            Credentials::Unsigned => builder.with_credentials(token("")).with_skip_signature(true),
            Credentials::ServiceAccount { email, key_id, private_key } => builder.with_service_account_key(
                serde_json::json!({"client_email": email, "private_key_id": key_id, "private_key": private_key})
                    .to_string(),
            ),
            Credentials::ComputeEngine => builder,
            Credentials::Token(bearer) => builder.with_credentials(token(bearer)),
        };
        Ok(Arc::new(builder.build()?))
    }

    fn rights(&self) -> Vec<&str> {
        let holder = match &self.credentials {
            Credentials::ServiceAccount { email, .. } => email,
            Credentials::ComputeEngine => COMPUTE_ENGINE,
            Credentials::Unsigned | Credentials::Token(_) => "",
        };
        [vec![self.endpoint.as_ref().map_or("", Url::as_str), holder], self.secrets()].concat()
    }

    fn secrets(&self) -> Vec<&str> {
        match &self.credentials {
            Credentials::ServiceAccount { key_id, private_key, .. } => vec![key_id, private_key],
            Credentials::Token(bearer) => vec![bearer],
            Credentials::Unsigned | Credentials::ComputeEngine => Vec::new(),
        }
    }

    fn endpoint(&self) -> Option<&Url> {
        self.endpoint.as_ref()
    }

    fn advice(&self, code: Option<&str>, is_denied: bool) -> String {
        match (code, &self.credentials) {
            (Some("NoSuchBucket"), _) => "check the bucket's name".to_owned(),
            (_, Credentials::Unsigned) if is_denied => {
                format!("the request was unsigned, so set {EMAIL} and its key, or {COMPUTE_ENGINE}")
            }
            _ if is_denied => "check the service account's key, and what it may read".to_owned(),
            _ => "check gcp.gcs.endpoint and gcp.gcs.timeout".to_owned(),
        }
    }

    fn with_vended(&self, _store: &str, config: &Properties) -> Result<Option<Arc<dyn Service>>> {
        let Some(token) = config.get("gcs.oauth2.token") else { return Ok(None) };
        let credentials = Credentials::Token(header_safe(token.clone(), "the vended token")?);
        Ok(Some(Arc::new(Self { credentials, ..self.clone() })))
    }
}
