//! The server's certificate, which all its ports share.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use hydrofoil_conf::{Config, Error, Result};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tonic::transport::Identity;

#[derive(Clone)]
pub(crate) struct Tls {
    pub acceptor: TlsAcceptor,
    /// The same certificate and key, as gRPC takes them.
    pub identity: Identity,
    /// Whether a client that does not encrypt is refused.
    pub is_required: bool,
}

impl Tls {
    pub fn from_config(config: &Config) -> Result<Option<Self>> {
        let (chain, key) = match (&config.tls.certificate, &config.tls.key) {
            (Some(chain), Some(key)) => (read("certificate", chain)?, read("key", key)?),
            (None, None) if config.offers_tls() => self_signed()?,
            (None, None) => return Ok(None),
            _ => return Err(Error::invalid("[tls] has only one of `certificate` and `key`; give both or neither")),
        };
        let certificates = CertificateDer::pem_slice_iter(&chain).collect::<Result<Vec<_>, _>>();
        let certificates = certificates.map_err(|error| unusable("certificate", error))?;
        // The parser's own message could quote the key.
        let private_key =
            PrivateKeyDer::from_pem_slice(&key).map_err(|_| unusable("key", "it holds no private key"))?;
        #[expect(deprecated, reason = "it picks ring, as our clients do")]
        let settings = ServerConfig::builder().with_no_client_auth().with_single_cert(certificates, private_key);
        let settings = settings.map_err(|error| unusable("certificate with its key", error))?;
        Ok(Some(Self {
            acceptor: Arc::new(settings).into(),
            identity: Identity::from_pem(chain, key),
            is_required: config.tls.required,
        }))
    }
}

fn read(setting: &str, path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| unusable(setting, format_args!("{}: {error}", path.display())))
}

fn self_signed() -> Result<(Vec<u8>, Vec<u8>)> {
    tracing::warn!("TLS has a self-signed certificate, which clients cannot verify; set [tls] certificate and key");
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).map_err(Error::internal)?;
    Ok((made.cert.pem().into_bytes(), made.signing_key.serialize_pem().into_bytes()))
}

fn unusable(setting: &str, cause: impl Display) -> Error {
    Error::invalid(format!("cannot use the [tls] {setting}: {cause}; give a matching pair of unencrypted PEM files"))
}
