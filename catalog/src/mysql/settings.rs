//! The properties of a `jdbc` catalog, and the options of its `jdbc_uri`.

use std::path::PathBuf;
use std::time::Duration;

use hydrofoil_conf::{Error, Properties, PropertyReader, Result};
use mysql_async::{OptsBuilder, PoolConstraints, PoolOpts, SslOpts};
use url::{Host, Url};

const DEFAULT_PORT: u16 = 3306;
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_POOL_SIZE: usize = 32;
const IDLE_CONNECTIONS: usize = 4;
const KEEPALIVE: Duration = Duration::from_secs(60);

/// Undoes each server default that would change or cut a result. The write timeout allows for a slow reader.
const SESSION: [&str; 2] = [
    "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = '', sql_select_limit = 18446744073709551615, \
     net_write_timeout = 3600",
    "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
];

/// They tell StarRocks where to find a Java driver.
const DRIVER_PROPERTIES: [&str; 3] = ["driver_url", "driver_class", "checksum"];

/// They tune a Java driver, or tell it what [`SESSION`] settles.
const DRIVER_OPTIONS: [&str; 12] = [
    "allowPublicKeyRetrieval",
    "autoReconnect",
    "cachePrepStmts",
    "characterEncoding",
    "connectionTimeZone",
    "defaultFetchSize",
    "rewriteBatchedStatements",
    "serverTimezone",
    "tinyInt1isBit",
    "useCursorFetch",
    "useServerPrepStmts",
    "useUnicode",
];

pub struct Settings {
    /// As `host:port`.
    pub address: String,
    /// Without TLS. It holds the password.
    pub options: OptsBuilder,
    pub tls: Option<SslOpts>,
    /// Whether a server that offers no TLS is used without it.
    pub allows_plain: bool,
    pub connect_timeout: Duration,
    pub read_timeout: Option<Duration>,
    pub reads_zero_dates_as_null: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum TlsMode {
    Disabled,
    Preferred,
    Required,
    Verified,
}

impl Settings {
    pub fn from_properties(properties: &mut PropertyReader) -> Result<Self> {
        let url = parse_uri(properties.required("jdbc_uri", "jdbc:mysql://host:3306")?)?;
        let (user, password) = (properties.required("user", "name")?, properties.text("password"));
        let pool = properties.parsed("connection_pool_size", "a number from 1 to 1000", |text| {
            text.parse().ok().filter(|size| (1..=1000).contains(size))
        })?;
        let pool = pool.unwrap_or(DEFAULT_POOL_SIZE);
        let constraints = PoolConstraints::new(IDLE_CONNECTIONS.min(pool), pool).unwrap_or_default();
        for key in DRIVER_PROPERTIES {
            properties.text(key);
        }
        let (host, port) = (url.host_str().unwrap_or_default(), url.port().unwrap_or(DEFAULT_PORT));
        let options = OptsBuilder::default()
            .ip_or_hostname(if let Some(Host::Ipv6(address)) = url.host() { address.to_string() } else { host.into() })
            .tcp_port(port)
            .user(Some(user))
            .pass(password)
            // The driver would otherwise move to whichever local socket the server names.
            .prefer_socket(false)
            .tcp_keepalive(Some(KEEPALIVE))
            .setup(SESSION.to_vec())
            .pool_opts(PoolOpts::new().with_constraints(constraints));
        Self::with_uri_options(format!("{host}:{port}"), options, &url.query_pairs().into_owned().collect())
            .map_err(|error| error.context("in \"jdbc_uri\""))
    }

    fn with_uri_options(address: String, options: OptsBuilder, given: &Properties) -> Result<Self> {
        let mut reader = PropertyReader::new(given);
        let mut timeout = |key| {
            let milliseconds = reader.parsed(key, "milliseconds", |text| text.parse::<u32>().ok())?;
            Ok::<_, Error>(milliseconds.filter(|count| *count > 0).map(|count| Duration::from_millis(count.into())))
        };
        let (connect_timeout, read_timeout) = (timeout("connectTimeout")?, timeout("socketTimeout")?);
        let zero_dates = reader.choice("zeroDateTimeBehavior", &["exception", "convertToNull", "convert_to_null"])?;
        let (mode, tls) = tls(&mut reader)?;
        for key in DRIVER_OPTIONS {
            reader.text(key);
        }
        reader.finish()?;
        Ok(Self {
            address,
            options,
            tls: (mode != TlsMode::Disabled).then_some(tls),
            allows_plain: matches!(mode, TlsMode::Disabled | TlsMode::Preferred),
            connect_timeout: connect_timeout.unwrap_or(DEFAULT_CONNECT_TIMEOUT),
            read_timeout,
            reads_zero_dates_as_null: zero_dates.is_some_and(|choice| choice != "exception"),
        })
    }
}

/// Its errors do not show the text, which may hold a password.
fn parse_uri(text: &str) -> Result<Url> {
    let url = text.trim().strip_prefix("jdbc:").and_then(|rest| Url::parse(rest).ok());
    let url = url.filter(|url| matches!(url.scheme(), "mysql" | "mariadb"));
    let Some(url) = url.filter(|url| url.host_str().is_some_and(|host| !host.contains(','))) else {
        return Err(Error::unsupported(
            "property \"jdbc_uri\" does not name one MySQL or MariaDB server; use jdbc:mysql://host:port or \
             jdbc:mariadb://host:port",
        ));
    };
    let has_login =
        url.authority().contains('@') || url.query_pairs().any(|(key, _)| key == "user" || key == "password");
    if has_login {
        return Err(Error::invalid(
            "property \"jdbc_uri\" holds a login, which would be shown; move it to \"user\" and \"password\"",
        ));
    }
    // The path has no effect, so a password or a demand for TLS there would be shown or ignored.
    if url.path().contains('=') || url.fragment().is_some() {
        return Err(Error::invalid(
            "property \"jdbc_uri\" has options in the wrong place; write jdbc:mysql://host:port?name=value&name=value",
        ));
    }
    Ok(url)
}

/// The options of both Connector/J and MariaDB's driver. As there, `sslMode` overrides the older flags.
fn tls(reader: &mut PropertyReader) -> Result<(TlsMode, SslOpts)> {
    use TlsMode::*;
    const MODES: [(&str, TlsMode); 7] = [
        ("DISABLED", Disabled),
        ("PREFERRED", Preferred),
        ("REQUIRED", Required),
        ("VERIFY_IDENTITY", Verified),
        ("disable", Disabled),
        ("trust", Required),
        ("verify-full", Verified),
    ];
    let named = reader.choice("sslMode", &MODES.map(|(name, _)| name))?;
    let uses = reader.flag("useSSL")?.or(reader.flag("useSsl")?);
    let requires = reader.flag("requireSSL")?;
    let verifies = reader.flag("verifyServerCertificate")?.or(reader.flag("trustServerCertificate")?.map(|on| !on));
    let authority = reader.text("serverSslCert");
    let mode = match (MODES.iter().find(|(name, _)| Some(*name) == named), uses, verifies) {
        (Some((_, mode)), ..) => *mode,
        (_, Some(false), _) => Disabled,
        (_, _, Some(true)) | (_, Some(true), None) => Verified,
        _ if authority.is_some() => Verified,
        _ if uses.or(requires) == Some(true) => Required,
        _ => Preferred,
    };
    let options = SslOpts::default().with_danger_accept_invalid_certs(mode != Verified);
    match authority {
        None => Ok((mode, options)),
        Some(path) if mode == Verified => {
            Ok((mode, options.with_root_certs(vec![PathBuf::from(path).into()]).with_disable_built_in_roots(true)))
        }
        Some(_) => Err(Error::invalid("serverSslCert would not be checked; use sslMode=VERIFY_IDENTITY, or remove it")),
    }
}
