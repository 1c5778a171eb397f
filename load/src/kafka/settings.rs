//! How to reach a topic: the `FROM KAFKA` properties, under librdkafka's names.

use std::fmt::Display;
use std::sync::Arc;

use hydrofoil_conf::{Error, PropertyReader, Result};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

const AUTHORITIES: &str = "property.ssl.ca.location";
const CERTIFICATE: &str = "property.ssl.certificate.location";
const KEY: &str = "property.ssl.key.location";

#[derive(Clone)]
pub struct Settings {
    pub brokers: Vec<Address>,
    pub topic: String,
    pub client_id: String,
    pub tls: Option<TlsConnector>,
    pub login: Option<Login>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

#[derive(Clone)]
pub struct Login {
    pub mechanism: &'static str,
    pub user: String,
    pub password: String,
}

impl Settings {
    pub fn read(properties: &mut PropertyReader) -> Result<Self> {
        properties.required("kafka_broker_list", "host:9092")?;
        let addresses = |list: &str| list.split(',').map(Address::parse).collect();
        let brokers = properties.parsed("kafka_broker_list", "host:port, with commas between", addresses)?;
        let topic = properties.required("kafka_topic", "orders")?.to_owned();
        // Offsets are kept with the table, so no group is joined.
        properties.text("property.group.id");
        properties.choice("property.isolation.level", &["read_committed"])?;
        let client_id = properties.text("property.client.id").unwrap_or("hydrofoil").to_owned();
        let protocols = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];
        let protocol = properties.choice("property.security.protocol", &protocols)?.unwrap_or("PLAINTEXT");
        let tls = protocol.ends_with("SSL").then(|| connector(properties)).transpose()?;
        let login = protocol.starts_with("SASL").then(|| Login::read(properties)).transpose()?;
        Ok(Self { brokers: brokers.unwrap_or_default(), topic, client_id, tls, login })
    }
}

impl Address {
    fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.trim().rsplit_once(':')?;
        Some(Self { host: host.trim_matches(['[', ']']).to_owned(), port: port.parse().ok()? })
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl Login {
    fn read(properties: &mut PropertyReader) -> Result<Self> {
        let mechanisms = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];
        let plural = properties.choice("property.sasl.mechanisms", &mechanisms)?;
        let mechanism = properties.choice("property.sasl.mechanism", &mechanisms)?.or(plural).ok_or_else(|| {
            Error::invalid(format!("set \"property.sasl.mechanism\" to one of {}", mechanisms.join(", ")))
        })?;
        let user = properties.required("property.sasl.username", "name")?.to_owned();
        Ok(Self { mechanism, user, password: properties.required("property.sasl.password", "...")?.to_owned() })
    }
}

fn connector(properties: &mut PropertyReader) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match properties.text(AUTHORITIES) {
        Some(path) => certificates(AUTHORITIES, path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    #[expect(deprecated, reason = "it picks ring, as our other clients do")]
    let builder = ClientConfig::builder().with_root_certificates(roots);
    let config = match properties.text(CERTIFICATE) {
        None => builder.with_no_client_auth(),
        Some(path) => {
            let key = properties.required(KEY, "/etc/kafka/client.key")?;
            let key = PrivateKeyDer::from_pem_file(key).map_err(|_| unreadable(KEY))?;
            builder.with_client_auth_cert(certificates(CERTIFICATE, path)?, key).map_err(|_| unreadable(KEY))?
        }
    };
    Ok(Arc::new(config).into())
}

fn certificates(key: &str, path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| unreadable(key))
}

/// The parser's own message may quote the file.
fn unreadable(key: &str) -> Error {
    Error::invalid(format!("cannot read \"{key}\"; give the path of an unencrypted PEM file on the server"))
}
