//! The parts of URLs, as written, and the encoding of forms. Text that cannot be a URL gives NULL.

use arrow::datatypes::DataType::Utf8View;
use datafusion::common::exec_err;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::string::check_length;

// (url, part in upper case): NULL if it has none. The part VALID is empty.
function!(url_part, |_| Utf8View, |args| {
    let (urls, parts) = (args.text(0)?, args.text(1)?);
    args.map_slices(|row| part(urls.at(row), parts.at(row)))
});

// (url, name): the first value, which is empty if there is no `=`.
function!(url_parameter, |_| Utf8View, |args| {
    let (urls, names) = (args.text(0)?, args.text(1)?);
    args.map_slices(|row| {
        let mut pairs = part(urls.at(row), "QUERY")?.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.find(|(name, _)| *name == names.at(row)).map(|(_, value)| value)
    })
});

function!(url_encode, |_| Utf8View, |args| {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'*');
    let texts = args.text(0)?;
    args.map_texts(|row, out| {
        out.extend(utf8_percent_encode(texts.at(row), ESCAPED).map(|part| if part == "%20" { "+" } else { part }));
        check_length("url_encode", out.len())
    })
});

// (text, what `+` stands for)
function!(url_decode, |_| Utf8View, |args| {
    let (texts, pluses) = (args.text(0)?, args.text(1)?);
    args.map_texts(|row, out| {
        if !has_whole_escapes(texts.at(row)) {
            return exec_err!("two hexadecimal digits must follow each % in '{:.40}'", texts.at(row));
        }
        for (index, part) in texts.at(row).split('+').enumerate() {
            out.push_str(if index > 0 { pluses.at(row) } else { "" });
            out.push_str(&percent_decode_str(part).decode_utf8_lossy());
        }
        Ok(true)
    })
});

fn has_whole_escapes(text: &str) -> bool {
    let is_escape = |after: &str| after.as_bytes().get(..2).is_some_and(|pair| pair.iter().all(u8::is_ascii_hexdigit));
    text.split('%').skip(1).all(is_escape)
}

fn cut(text: &str, at: char) -> (&str, Option<&str>) {
    text.split_once(at).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn part<'a>(url: &'a str, name: &str) -> Option<&'a str> {
    let is_forbidden = |byte: u8| byte <= b' ' || b"\"<>\\^`{|}\x7f".contains(&byte);
    if url.bytes().any(is_forbidden) || !has_whole_escapes(url) {
        return None;
    }
    let (rest, fragment) = cut(url, '#');
    let scheme = cut(rest, ':').1.and_then(|after| rest.strip_suffix(after)?.strip_suffix(':'));
    let scheme = scheme.filter(|scheme| !scheme.contains(['/', '?']));
    let rest = &rest[scheme.map_or(0, |scheme| scheme.len() + 1)..];
    // Such as `mailto:a@b`, which has no further parts.
    let rest = if scheme.is_some() && !rest.starts_with('/') { "" } else { rest };
    let (authority, file) = match rest.strip_prefix("//") {
        Some(rest) => Some(rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()))).unzip(),
        None => (None, Some(rest)),
    };
    let (user, address) = authority.map_or((None, None), |authority| match authority.rsplit_once('@') {
        Some((user, address)) => (Some(user), Some(address)),
        None => (None, Some(authority)),
    });
    let port = address.and_then(|address| address.rsplit_once(':')).filter(|(_, port)| !port.contains(']'));
    let host = port.map(|(host, _)| host).or(address);
    let host = host.filter(|host| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.:[]".contains(&byte)));
    match name {
        "PROTOCOL" => scheme,
        "AUTHORITY" => authority,
        "USERINFO" => user,
        "HOST" => host,
        "PORT" => host.and(port).map(|(_, port)| port),
        "FILE" => file,
        "PATH" => Some(cut(file?, '?').0),
        "QUERY" => cut(file?, '?').1,
        "REF" => fragment,
        "VALID" => Some(""),
        _ => None,
    }
}
