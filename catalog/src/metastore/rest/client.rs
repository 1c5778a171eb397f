//! The calls of the Iceberg REST protocol that reading needs.

use std::collections::HashSet;

use hydrofoil_conf::{Error, Properties, PropertyReader, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::StatusCode;
use reqwest::header::{ETAG, HeaderMap, HeaderValue, IF_NONE_MATCH};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use serde_json::value::RawValue;
use tokio::sync::OnceCell;
use url::Url;

use super::auth::Auth;
use crate::cloud::http::{Call, Http, Reply};
use crate::cloud::{digest, quoted, read_endpoint};
use crate::store::{Grant, percent_decode};

const URI: &str = "iceberg.catalog.uri";
const WAREHOUSE: &str = "iceberg.catalog.warehouse";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// The protocol's own status for an expired token.
const AUTHENTICATION_TIMEOUT: u16 = 419;

pub struct Client {
    pub uri: Url,
    pub asks_for_credentials: bool,
    warehouse: Option<String>,
    auth: Auth,
    http: Http,
    settings: OnceCell<Settings>,
}

/// What the server's configuration says.
struct Settings {
    /// Up to and with the prefix.
    root: Url,
    separator: String,
    defaults: Properties,
    overrides: Properties,
}

#[derive(Deserialize)]
struct Configuration {
    defaults: Option<Properties>,
    overrides: Option<Properties>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Page {
    next_page_token: Option<String>,
    namespaces: Option<Vec<Vec<String>>>,
    identifiers: Option<Vec<Identifier>>,
}

#[derive(Deserialize)]
struct Identifier {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct LoadResult {
    metadata_location: String,
    metadata: Box<RawValue>,
    config: Option<Properties>,
    storage_credentials: Option<Vec<StorageCredential>>,
}

#[derive(Deserialize)]
struct StorageCredential {
    prefix: String,
    config: Properties,
}

pub enum Loading {
    Absent,
    Unchanged,
    Found { metadata_location: String, metadata: Box<str>, grant: Grant, etag: Option<HeaderValue> },
}

impl Client {
    pub fn from_properties(properties: &mut PropertyReader) -> Result<Self> {
        let uri = read_endpoint(properties, URI, true)?.ok_or_else(|| {
            Error::invalid(format!("property \"{URI}\" is missing; add \"{URI}\" = \"https://host/api/catalog\""))
        })?;
        Ok(Self {
            asks_for_credentials: properties.flag("iceberg.catalog.vended-credentials-enabled")?.unwrap_or(true),
            warehouse: properties.text(WAREHOUSE).map(str::to_owned),
            auth: Auth::from_properties(properties, below(&uri, "v1/oauth/tokens"))?,
            http: Http::from_properties(properties, "iceberg.catalog.timeout")?,
            settings: OnceCell::new(),
            uri,
        })
    }

    /// Identifies the catalog and whom it takes us for.
    pub fn rights(&self) -> String {
        digest(&[vec![self.uri.as_str(), self.warehouse.as_deref().unwrap_or_default()], self.auth.rights()].concat())
    }

    /// The namespaces directly in `parent`, each with all its levels. `None` if there is no such parent.
    pub async fn namespaces(&self, parent: &[String]) -> Result<Option<Vec<Vec<String>>>> {
        let settings = self.settings().await?;
        let mut url = below(&settings.root, "namespaces");
        if !parent.is_empty() {
            url.set_query(Some(&format!("parent={}", escape(&parent.join(&settings.separator)))));
        }
        self.list(url, |page| page.namespaces).await
    }

    pub async fn tables(&self, namespace: &[String]) -> Result<Option<Vec<String>>> {
        let Some(url) = self.settings().await?.tables_url(namespace) else { return Ok(None) };
        self.list(url, |page| Some(page.identifiers?.into_iter().map(|identifier| identifier.name).collect())).await
    }

    /// `etag` is that of the metadata that the caller holds.
    pub async fn load_table(&self, namespace: &[String], table: &str, etag: Option<&HeaderValue>) -> Result<Loading> {
        let settings = self.settings().await?;
        let Some(url) = settings.tables_url(namespace).filter(|_| is_segment(table)) else {
            return Ok(Loading::Absent);
        };
        let mut headers = HeaderMap::from_iter(etag.map(|etag| (IF_NONE_MATCH, etag.clone())));
        if self.asks_for_credentials {
            headers.insert("x-iceberg-access-delegation", HeaderValue::from_static("vended-credentials"));
        }
        let Some(reply) = self.get(below(&url, &escape(table)), headers).await? else { return Ok(Loading::Absent) };
        if reply.status == StatusCode::NOT_MODIFIED {
            return Ok(Loading::Unchanged);
        }
        let LoadResult { metadata_location, metadata, config, storage_credentials } = self.parse(&reply)?;
        let mut general = settings.defaults.clone();
        general.extend(settings.overrides.clone().into_iter().chain(config.unwrap_or_default()));
        // Such a server may hide rows or columns, which reading the files ourselves would show.
        if general.get("scan-planning-mode").is_some_and(|mode| mode.eq_ignore_ascii_case("server")) {
            return Err(crate::unreadable("tables whose scans the catalog must plan (scan-planning-mode)"));
        }
        let by_prefix = storage_credentials.into_iter().flatten().map(|given| (given.prefix, given.config)).collect();
        let (grant, etag) =
            (Grant { general, by_prefix }, reply.headers.get(ETAG).filter(|etag| etag.to_str().is_ok()));
        Ok(Loading::Found { metadata_location, metadata: metadata.into(), grant, etag: etag.cloned() })
    }

    pub fn failure(&self, cause: impl std::fmt::Display) -> Error {
        Error::external(format!("the Iceberg REST catalog at {} {cause}", self.uri.authority()))
    }

    async fn settings(&self) -> Result<&Settings> {
        self.settings.get_or_try_init(|| Box::pin(self.fetch_settings())).await
    }

    async fn fetch_settings(&self) -> Result<Settings> {
        let mut url = below(&self.uri, "v1/config");
        url.set_query(self.warehouse.as_ref().map(|name| format!("warehouse={}", escape(name))).as_deref());
        let reply = self.get(url, HeaderMap::new()).await?;
        let reply =
            reply.ok_or_else(|| self.failure(format!("has no such catalog; check \"{URI}\" and \"{WAREHOUSE}\"")))?;
        let Configuration { defaults, overrides } = self.parse(&reply)?;
        let (defaults, overrides) = (defaults.unwrap_or_default(), overrides.unwrap_or_default());
        let setting = |key: &str| overrides.get(key).or(defaults.get(key)).filter(|value| !value.is_empty());
        // The credentials go only to the host that the user named.
        let moved = overrides.get("uri").and_then(|uri| crate::cloud::parse_endpoint(uri, true));
        let root = below(moved.as_ref().filter(|uri| uri.origin() == self.uri.origin()).unwrap_or(&self.uri), "v1");
        let root = setting("prefix").into_iter().fold(root, |root, prefix| below(&root, prefix));
        let separator = percent_decode(setting("namespace-separator").map_or("%1F", String::as_str))?;
        Ok(Settings { root, separator, defaults, overrides })
    }

    async fn list<T>(&self, url: Url, items: impl Fn(Page) -> Option<Vec<T>>) -> Result<Option<Vec<T>>> {
        // An empty token asks for the first page.
        let (mut all, mut tokens, mut token) = (Vec::new(), HashSet::new(), String::new());
        loop {
            let mut url = url.clone();
            let query = url.query().map(|query| format!("{query}&")).unwrap_or_default();
            url.set_query(Some(&format!("{query}pageToken={}", escape(&token))));
            let Some(reply) = self.get(url, HeaderMap::new()).await? else { return Ok(None) };
            let mut page: Page = self.parse(&reply)?;
            token = page.next_page_token.take().unwrap_or_default();
            all.extend(items(page).unwrap_or_default());
            if token.is_empty() {
                return Ok(Some(all));
            }
            if !tokens.insert(token.clone()) {
                return Err(self.failure("repeats a page of its listing; see its log"));
            }
        }
    }

    /// `None` for 404.
    async fn get(&self, url: Url, headers: HeaderMap) -> Result<Option<Reply>> {
        let mut refused = None;
        loop {
            let mut call = Call { headers: headers.clone(), ..Call::get(url.clone()) };
            let proof = self.auth.authorize(&self.http, &mut call, refused.as_ref()).await?;
            let reply = self.http.send(&call, "the Iceberg REST catalog", URI).await?;
            let advice = match reply.status.as_u16() {
                200 => return Ok(Some(reply)),
                304 if headers.contains_key(IF_NONE_MATCH) => return Ok(Some(reply)),
                404 => return Ok(None),
                401 | AUTHENTICATION_TIMEOUT if refused.is_none() && proof.renewable.is_some() => {
                    refused = proof.renewable;
                    continue;
                }
                401 | 403 | AUTHENTICATION_TIMEOUT => format!("check \"{}\", and what it allows", self.auth.origin()),
                _ if reply.is_transient() => "run the statement again later".to_owned(),
                _ => format!("check \"{URI}\" and \"{WAREHOUSE}\""),
            };
            let body: Json = serde_json::from_slice(&reply.body).unwrap_or_default();
            let message = body["error"]["message"].as_str().or(body["message"].as_str()).unwrap_or("no reason given");
            let message = quoted(message, &proof.secrets.iter().map(String::as_str).collect::<Vec<_>>());
            return Err(self.failure(format!("answered {}: {message}; {advice}", reply.status.as_u16())));
        }
    }

    /// The parser's message is left out, as it may quote a vended secret.
    fn parse<T: DeserializeOwned>(&self, reply: &Reply) -> Result<T> {
        serde_json::from_slice(&reply.body)
            .map_err(|_| self.failure(format!("sent a reply that does not follow the protocol; check \"{URI}\"")))
    }
}

impl Settings {
    /// `None` for a namespace that no URL can name.
    fn tables_url(&self, namespace: &[String]) -> Option<Url> {
        let name = namespace.join(&self.separator);
        let is_nameable = is_segment(&name) && !namespace.iter().any(|level| level.contains(&self.separator));
        is_nameable.then(|| below(&self.root, &format!("namespaces/{}/tables", escape(&name))))
    }
}

/// `path` is already escaped.
fn below(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}/{}", base.path().trim_end_matches('/'), path.trim_matches('/')));
    url
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// However they are escaped, these would name another resource.
fn is_segment(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
}
