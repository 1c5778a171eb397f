//! The secret that the nodes of a cluster share.
//!
//! Both a caller's password and the key of a listener's certificate derive from it, so TLS needs no files.

use hydrofoil_conf::{Error, Result};
use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use ring::hmac;

const VARIABLE: &str = "HYDROFOIL_CLUSTER_TOKEN";
/// Whoever reaches a port gets its certificate, against which guesses can be tried at leisure.
const LEAST_BYTES_ON_A_NETWORK: usize = 20;
/// In every certificate, whatever the node's address.
pub(crate) const SERVER_NAME: &str = "hydrofoil-cluster";

pub struct Token(String);

impl Token {
    pub fn new(secret: &str) -> Result<Self> {
        match secret.trim() {
            "" => Err(Error::invalid(format!(
                "{VARIABLE} is not set; give every node the same one, such as the output of `openssl rand -hex 32`"
            ))),
            secret => Ok(Self(secret.to_owned())),
        }
    }

    pub fn from_environment() -> Result<Self> {
        Self::new(&std::env::var(VARIABLE).unwrap_or_default())
    }

    pub(crate) fn require_strength(&self) -> Result<()> {
        match self.0.len() {
            LEAST_BYTES_ON_A_NETWORK.. => Ok(()),
            _ => Err(Error::invalid(format!(
                "{VARIABLE} has under {LEAST_BYTES_ON_A_NETWORK} characters, which is too few off loopback; use the \
                 output of `openssl rand -hex 32`"
            ))),
        }
    }

    pub(crate) fn password(&self) -> String {
        hex::encode(self.derive("password"))
    }

    /// A certificate that signs itself, and its key, as PEM. Every node makes the same.
    pub(crate) fn identity(&self) -> Result<(String, String)> {
        /// PKCS #8 for an Ed25519 key, up to its seed (RFC 8410).
        const KEY_START: [u8; 16] = *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
        let key = [&KEY_START, self.derive("certificate").as_ref()].concat();
        let key = KeyPair::from_pkcs8_der_and_sign_algo(&key.into(), &PKCS_ED25519).map_err(Error::internal)?;
        let certificate = CertificateParams::new([SERVER_NAME.to_owned()]).and_then(|it| it.self_signed(&key));
        Ok((certificate.map_err(Error::internal)?.pem(), key.serialize_pem()))
    }

    fn derive(&self, purpose: &str) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes()), purpose.as_bytes())
    }
}

pub(crate) fn differs(peer: &str) -> Error {
    Error::new(
        hydrofoil_conf::ErrorKind::AccessDenied,
        format!("{peer} has another cluster token; give every node the same {VARIABLE}"),
    )
}
