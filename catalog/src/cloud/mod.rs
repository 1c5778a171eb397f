//! What the clients of cloud catalogs and stores share: HTTP, addresses, secrets and credentials that expire.

pub mod aws;
pub mod http;
mod lease;

use hydrofoil_conf::{Error, PropertyReader, Result};
use sha1::{Digest, Sha1};
use url::{Host, Url};

pub use lease::Lease;

const LONGEST_CAUSE_CHARS: usize = 200;

/// Identifies a set of rights without showing it.
pub fn digest(parts: &[&str]) -> String {
    hex::encode(Sha1::digest(parts.join("\0")))
}

/// A server's words, cut short and without the secrets that it may have echoed.
pub fn quoted(text: &str, secrets: &[&str]) -> String {
    let secrets = secrets.iter().filter(|secret| !secret.is_empty());
    let text = secrets.fold(text.trim().to_owned(), |text, secret| text.replace(secret, "******"));
    text.chars()
        .map(|character| if character.is_control() { ' ' } else { character })
        .take(LONGEST_CAUSE_CHARS)
        .collect()
}

/// The content of the first element called `tag`, for flat replies whose values need no escapes.
pub fn xml_text<'a>(xml: &'a str, tag: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{tag}>"))?.1.split_once(&format!("</{tag}>"))?.0.trim())
}

pub fn read_secret(properties: &mut PropertyReader, key: &'static str) -> Option<String> {
    properties.text(key).filter(|text| !text.is_empty()).map(str::to_owned)
}

/// A secret that is sent in a header.
pub fn read_token(properties: &mut PropertyReader, key: &'static str) -> Result<Option<String>> {
    read_secret(properties, key).map(|text| header_safe(text, format_args!("property \"{key}\""))).transpose()
}

/// The store's HTTP client panics on a header that holds other characters.
pub fn header_safe(text: String, origin: impl std::fmt::Display) -> Result<String> {
    match text.bytes().all(|byte| byte.is_ascii_graphic()) {
        true => Ok(text),
        false => Err(Error::invalid(format!("{origin} holds a space or a stray character; copy it again"))),
    }
}

/// Whether `text` can stand in a host name or a path as it is.
pub fn is_label(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

pub fn read_label(properties: &mut PropertyReader, key: &'static str, expected: &str) -> Result<Option<String>> {
    properties.parsed(key, expected, |text| is_label(text).then(|| text.to_owned()))
}

/// `use_tls` is for an address without a scheme. The text is not echoed, as it may hold a password.
pub fn read_endpoint(properties: &mut PropertyReader, key: &'static str, use_tls: bool) -> Result<Option<Url>> {
    let refuse = || {
        Error::invalid(format!("property \"{key}\" is not an address; use host:port, or an http(s) URL with no user"))
    };
    properties.text(key).map(|text| parse_endpoint(text, use_tls).ok_or_else(refuse)).transpose()
}

pub fn parse_endpoint(text: &str, use_tls: bool) -> Option<Url> {
    let (text, scheme) = (text.trim(), if use_tls { "https" } else { "http" });
    let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("{scheme}://{text}")) }.ok()?;
    let is_made_of = |text: &str, signs: &[u8]| text.bytes().all(|b| b.is_ascii_alphanumeric() || signs.contains(&b));
    let is_plain = is_made_of(url.authority(), b".-_:[]") && is_made_of(url.path(), b"/.-_~%:@+=,");
    (matches!(url.scheme(), "http" | "https") && is_plain && url.query().is_none() && url.fragment().is_none())
        .then_some(url)
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

/// The only one of `given` sources of credentials, each with the property that asks for it.
pub fn only_source<T>(given: impl IntoIterator<Item = Option<(&'static str, T)>>) -> Result<Option<T>> {
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (Some((first, _)), Some((second, _))) => {
            Err(Error::invalid(format!("both \"{first}\" and \"{second}\" give credentials; remove one")))
        }
        (first, _) => Ok(first.map(|(_, source)| source)),
    }
}

/// Carries our error through a store's client, to be unwrapped when the read fails.
pub fn through_store(error: Error) -> object_store::Error {
    object_store::Error::Generic { store: "credentials", source: Box::new(error) }
}
