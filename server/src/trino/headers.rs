//! The session that a client sends with each statement, and the changes that go back to it.

use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, header};
use hydrofoil_session::{TrinoEffect, TrinoSession};
use url::form_urlencoded;

use crate::http::site;

/// How their `User-Agent` starts. Others, such as the Go client and Presto's for Python, drop the rows or the columns
/// of a first reply, which Trino always leaves empty.
const READERS_OF_FIRST_REPLY: [&str; 5] =
    ["StatementClientV1/", "Trino JDBC Driver/", "Trino CLI/", "Trino Python Client/", "hydrofoil/"];

/// How a client wants its replies.
#[derive(Clone)]
pub(super) struct Client {
    pub is_presto: bool,
    /// Without it, times have three digits of fraction and their types no precision.
    pub knows_precision: bool,
    pub reads_first_reply: bool,
    /// The scheme and host by which it reached us.
    pub site: String,
}

impl Client {
    pub fn read(head: &Parts) -> Result<(Self, TrinoSession), String> {
        let has = |prefix| head.headers.keys().any(|name| name.as_str().starts_with(prefix));
        let is_presto = has("x-presto-") && !has("x-trino-");
        let prefix = prefix(is_presto);
        let all = |name: &str| {
            let values = head.headers.get_all(format!("{prefix}{name}")).iter();
            let texts = values.map(|value| str::from_utf8(value.as_bytes()).map(str::trim));
            texts.collect::<Result<Vec<_>, _>>().map_err(|_| format!("the header {prefix}{name} is not UTF-8"))
        };
        let one = |name| all(name).map(|texts| texts.into_iter().find(|text| !text.is_empty()).map(str::to_owned));
        let pairs = |name| -> Result<Vec<_>, String> {
            let entries =
                all(name)?.into_iter().flat_map(|text| text.split(',')).filter(|entry| !entry.trim().is_empty());
            let malformed = || format!("the header {prefix}{name} is malformed; write name=value, URL-encoded");
            entries.map(|entry| decoded_pair(entry).ok_or_else(malformed)).collect()
        };
        let session = TrinoSession {
            catalog: one("catalog")?,
            schema: one("schema")?,
            time_zone: one("time-zone")?,
            properties: pairs("session")?,
            prepared: pairs("prepared-statement")?.into_iter().collect(),
            is_in_transaction: one("transaction-id")?.is_some_and(|id| !id.eq_ignore_ascii_case("NONE")),
        };
        let agent = head.headers.get(header::USER_AGENT).map_or(&[][..], HeaderValue::as_bytes);
        let client = Self {
            is_presto,
            knows_precision: all("client-capabilities")?.iter().any(|list| list.contains("PARAMETRIC_DATETIME")),
            reads_first_reply: READERS_OF_FIRST_REPLY.iter().any(|reader| agent.starts_with(reader.as_bytes())),
            site: site(head),
        };
        Ok((client, session))
    }

    /// `None` if a name has characters that no header can carry.
    pub fn headers(&self, effect: TrinoEffect) -> Option<HeaderMap> {
        let encoded = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let pair = |name: &str, value: &str| format!("{}={}", encoded(name), encoded(value));
        let entries = match effect {
            TrinoEffect::Use { catalog, schema } => {
                catalog.map(|catalog| ("set-catalog", catalog)).into_iter().chain([("set-schema", schema)]).collect()
            }
            TrinoEffect::SetProperty { name, value: Some(value) } => vec![("set-session", pair(&name, &value))],
            TrinoEffect::SetProperty { name, value: None } => vec![("clear-session", encoded(&name))],
            TrinoEffect::Prepare { name, text: Some(text) } => vec![("added-prepare", pair(&name, &text))],
            TrinoEffect::Prepare { name, text: None } => vec![("deallocated-prepare", encoded(&name))],
            TrinoEffect::StartTransaction => vec![("started-transaction-id", uuid::Uuid::new_v4().to_string())],
            TrinoEffect::EndTransaction => vec![("clear-transaction-id", "true".to_owned())],
            TrinoEffect::KillQuery(_) => Vec::new(),
        };
        let header = |(name, value): (&str, String)| {
            HeaderName::try_from([prefix(self.is_presto), name].concat()).ok().zip(HeaderValue::try_from(value).ok())
        };
        entries.into_iter().map(header).collect()
    }
}

fn prefix(is_presto: bool) -> &'static str {
    if is_presto { "x-presto-" } else { "x-trino-" }
}

fn decoded_pair(entry: &str) -> Option<(String, String)> {
    let decoded = |text: &str| {
        percent_encoding::percent_decode_str(&text.trim().replace('+', " ")).decode_utf8().ok().map(String::from)
    };
    entry.split_once('=').and_then(|(name, value)| decoded(name).zip(decoded(value)))
}
