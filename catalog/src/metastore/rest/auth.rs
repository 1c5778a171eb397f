//! How calls to a REST catalog prove who makes them: OAuth2, or an AWS signature.

use std::sync::Arc;
use std::time::Duration;

use hydrofoil_conf::{Error, PropertyReader, Result};
use reqwest::header::{AUTHORIZATION, HeaderValue};
use serde_json::Value as Json;
use url::Url;

use crate::cloud::aws::{Identity, S3_KEYS, read_region, secrets_of};
use crate::cloud::http::{Call, Http};
use crate::cloud::{Lease, only_source, quoted, read_endpoint, read_label, read_secret, read_token};

const SECURITY: &str = "iceberg.catalog.security";
const TOKEN: &str = "iceberg.catalog.oauth2.token";
const CREDENTIAL: &str = "iceberg.catalog.oauth2.credential";
/// As older versions of StarRocks name it.
const OLD_CREDENTIAL: &str = "iceberg.catalog.credential";
const TOKEN_SERVER: &str = "iceberg.catalog.oauth2.server-uri";
const SIGV4: &str = "iceberg.catalog.rest.sigv4-enabled";
const SIGNING_REGION: &str = "iceberg.catalog.rest.signing-region";
const SIGNING_KEYS: [&str; 3] = [
    "iceberg.catalog.rest.access-key-id",
    "iceberg.catalog.rest.secret-access-key",
    "iceberg.catalog.rest.session-token",
];

pub enum Auth {
    None,
    Token(String),
    Client(Box<OAuthClient>),
    Signature { identity: Box<Identity>, service: String, region: String },
}

pub struct OAuthClient {
    /// `id:secret`, or a secret alone.
    credential: String,
    scope: String,
    audience: Option<String>,
    server: Url,
    token: Lease<String>,
}

/// What one call was sent with.
#[derive(Default)]
pub struct Proof {
    /// A token that can be replaced if it is refused.
    pub renewable: Option<Arc<String>>,
    pub secrets: Vec<String>,
}

impl Auth {
    pub fn from_properties(properties: &mut PropertyReader, default_token_server: Url) -> Result<Self> {
        let token = read_token(properties, TOKEN)?.map(|token| (TOKEN, Self::Token(token)));
        let scope = properties.text("iceberg.catalog.oauth2.scope").or(properties.text("iceberg.catalog.scope"));
        let scope = scope.unwrap_or("catalog").to_owned();
        let audience = properties.text("iceberg.catalog.oauth2.audience").map(str::to_owned);
        let server = read_endpoint(properties, TOKEN_SERVER, true)?.unwrap_or(default_token_server);
        let credentials = [CREDENTIAL, OLD_CREDENTIAL].map(|key| Some((key, read_secret(properties, key)?)));
        let client = only_source(credentials)?.map(|credential| {
            let client = OAuthClient { credential, scope, audience, server, token: Lease::default() };
            (CREDENTIAL, Self::Client(Box::new(client)))
        });
        match (properties.choice(SECURITY, &["none", "oauth2"])?, token.as_ref().or(client.as_ref())) {
            (Some("none"), Some((key, _))) => {
                Err(Error::invalid(format!("\"{key}\" is given, but \"{SECURITY}\" is none; set it to oauth2")))
            }
            (Some("oauth2"), None) => {
                Err(Error::invalid(format!("\"{SECURITY}\" is oauth2; add \"{CREDENTIAL}\" or \"{TOKEN}\"")))
            }
            _ => Ok(only_source([token, client, Self::signature(properties)?])?.unwrap_or(Self::None)),
        }
    }

    fn signature(properties: &mut PropertyReader) -> Result<Option<(&'static str, Self)>> {
        if properties.flag(SIGV4)? != Some(true) {
            return Ok(None);
        }
        let missing = |what: &str| Error::invalid(format!("\"{SIGV4}\" is true; add {what}"));
        let identity =
            Identity::from_keys(properties, SIGNING_KEYS)?.or(Identity::from_properties(properties, &S3_KEYS)?);
        let identity = identity.ok_or_else(|| missing(&format!("\"{}\" and its secret", SIGNING_KEYS[0])))?;
        let region = read_region(properties, SIGNING_REGION)?.or(read_region(properties, S3_KEYS.region)?);
        let region = region.ok_or_else(|| missing(&format!("\"{SIGNING_REGION}\"")))?;
        let service = read_label(properties, "iceberg.catalog.rest.signing-name", "a service such as glue")?;
        let service = service.unwrap_or_else(|| "execute-api".to_owned());
        Ok(Some((SIGV4, Self::Signature { identity: Box::new(identity), service, region })))
    }

    /// The property to check when a call is refused.
    pub fn origin(&self) -> &'static str {
        match self {
            Self::None => SECURITY,
            Self::Token(_) => TOKEN,
            Self::Client(_) => CREDENTIAL,
            Self::Signature { identity, .. } => identity.origin,
        }
    }

    /// All that decides whom the catalog takes us for. Tokens that we fetch are not part of it.
    pub fn rights(&self) -> Vec<&str> {
        match self {
            Self::None => Vec::new(),
            Self::Token(token) => vec![token],
            Self::Client(client) => {
                let audience = client.audience.as_deref().unwrap_or_default();
                vec![&client.credential, &client.scope, audience, client.server.as_str()]
            }
            Self::Signature { identity, .. } => identity.rights(),
        }
    }

    /// `refused` is the token that the last attempt was sent with.
    pub async fn authorize(&self, http: &Http, call: &mut Call, refused: Option<&Arc<String>>) -> Result<Proof> {
        let (token, renewable) = match self {
            Self::None => return Ok(Proof::default()),
            Self::Signature { identity, service, region } => {
                let keys = identity.sign(call, service, region).await?;
                let secrets = secrets_of(&keys).into_iter().map(str::to_owned).collect();
                return Ok(Proof { renewable: None, secrets });
            }
            Self::Token(token) => (token.clone(), None),
            Self::Client(client) => {
                let token = client.token.get(refused, client.fetch_token(http)).await?;
                (token.to_string(), Some(token))
            }
        };
        let mut header = HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| {
            Error::external(format!("the OAuth2 token holds stray characters; check \"{TOKEN_SERVER}\""))
        })?;
        header.set_sensitive(true);
        call.headers.insert(AUTHORIZATION, header);
        Ok(Proof { renewable, secrets: vec![token] })
    }
}

impl OAuthClient {
    async fn fetch_token(&self, http: &Http) -> Result<(String, Option<Duration>)> {
        let (id, secret) = match self.credential.split_once(':') {
            Some((id, secret)) => (Some(id), secret),
            None => (None, self.credential.as_str()),
        };
        let fields = [
            ("grant_type", Some("client_credentials")),
            ("client_id", id),
            ("client_secret", Some(secret)),
            ("scope", Some(self.scope.as_str())),
            ("audience", self.audience.as_deref()),
        ];
        let reply = http.send(&Call::form(self.server.clone(), &fields), "the OAuth2 server", TOKEN_SERVER).await?;
        let answer: Json = serde_json::from_slice(&reply.body).unwrap_or_default();
        if let Some(token) = answer["access_token"].as_str().filter(|_| reply.status.is_success()) {
            return Ok((token.to_owned(), answer["expires_in"].as_u64().map(Duration::from_secs)));
        }
        // Only the code is kept, as the description may quote the request.
        let code = quoted(answer["error"].as_str().unwrap_or(reply.status.as_str()), &[secret]);
        Err(Error::external(format!(
            "the OAuth2 server at {} gave no token: {code}; check \"{CREDENTIAL}\", its scope and \"{TOKEN_SERVER}\"",
            self.server.authority()
        )))
    }
}
