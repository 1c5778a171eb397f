//! The client's side of SCRAM (RFC 5802), without channel binding.

use std::num::NonZeroU32;

use base64::prelude::*;
use ring::{digest, hmac, pbkdf2};

use super::settings::Login;

/// What Kafka allows. Fewer would make the password easier to find from the answer.
const ITERATIONS: std::ops::RangeInclusive<u32> = 4096..=16_384;

pub struct Scram<'a> {
    login: &'a Login,
    nonce: String,
}

impl<'a> Scram<'a> {
    pub fn new(login: &'a Login, nonce: String) -> Self {
        Self { login, nonce }
    }

    pub fn greeting(&self) -> String {
        format!("n,,n={},r={}", self.login.user.replace('=', "=3D").replace(',', "=2C"), self.nonce)
    }

    /// With the reply that proves the server.
    pub fn answer(&self, challenge: &str) -> Option<(String, String)> {
        let part = |name| challenge.split(',').find_map(|part| part.strip_prefix(name));
        let nonce = part("r=").filter(|nonce| nonce.starts_with(&self.nonce))?;
        let salt = BASE64_STANDARD.decode(part("s=")?).ok()?;
        let iterations = NonZeroU32::new(part("i=")?.parse().ok().filter(|count| ITERATIONS.contains(count))?)?;
        let (stretch, keyed) = match self.login.mechanism {
            "SCRAM-SHA-256" => (pbkdf2::PBKDF2_HMAC_SHA256, hmac::HMAC_SHA256),
            _ => (pbkdf2::PBKDF2_HMAC_SHA512, hmac::HMAC_SHA512),
        };
        let sign = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(keyed, key), text.as_bytes());

        let mut salted = vec![0; keyed.digest_algorithm().output_len()];
        pbkdf2::derive(stretch, iterations, &salt, self.login.password.as_bytes(), &mut salted);
        let unproven = format!("c=biws,r={nonce}");
        let talk = format!("{},{challenge},{unproven}", &self.greeting()["n,,".len()..]);
        let client_key = sign(&salted, "Client Key");
        let signature = sign(digest::digest(keyed.digest_algorithm(), client_key.as_ref()).as_ref(), &talk);
        let proof: Vec<u8> = client_key.as_ref().iter().zip(signature.as_ref()).map(|(key, mask)| key ^ mask).collect();
        let expected = BASE64_STANDARD.encode(sign(sign(&salted, "Server Key").as_ref(), &talk));
        Some((format!("{unproven},p={}", BASE64_STANDARD.encode(proof)), format!("v={expected}")))
    }
}
