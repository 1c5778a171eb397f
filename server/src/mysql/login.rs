//! The packets of a login: the greeting, the client's answer, and a switch of authentication method.

use bytes::BufMut;
use hydrofoil_conf::MYSQL_VERSION;
use mysql_common::constants::{CapabilityFlags, StatusFlags};
use rand::Rng;

use super::column::UTF8MB4_BIN;
use super::error::{Code, Result};
use super::packet::{Fields, utf8};

/// Of the Big5, Shift JIS, GBK and GB 18030 character sets, in which a backslash can be half of a character.
const UNSAFE_COLLATIONS: [u16; 11] = [1, 84, 13, 88, 95, 96, 28, 87, 248, 249, 250];

/// Tells a client of `caching_sha2_password` that its scramble was enough.
pub(super) const SHA2_SUCCESS: [u8; 2] = [1, 3];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    Native,
    Sha2,
}

impl Method {
    fn name(self) -> &'static [u8] {
        match self {
            Self::Native => b"mysql_native_password",
            Self::Sha2 => b"caching_sha2_password",
        }
    }
}

const OFFERED: CapabilityFlags = CapabilityFlags::CLIENT_LONG_PASSWORD
    .union(CapabilityFlags::CLIENT_FOUND_ROWS)
    .union(CapabilityFlags::CLIENT_LONG_FLAG)
    .union(CapabilityFlags::CLIENT_CONNECT_WITH_DB)
    .union(CapabilityFlags::CLIENT_PROTOCOL_41)
    .union(CapabilityFlags::CLIENT_INTERACTIVE)
    .union(CapabilityFlags::CLIENT_TRANSACTIONS)
    .union(CapabilityFlags::CLIENT_SECURE_CONNECTION)
    .union(CapabilityFlags::CLIENT_MULTI_STATEMENTS)
    .union(CapabilityFlags::CLIENT_MULTI_RESULTS)
    .union(CapabilityFlags::CLIENT_PS_MULTI_RESULTS)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA)
    .union(CapabilityFlags::CLIENT_DEPRECATE_EOF);

pub(super) type Salt = [u8; 20];

/// Printable, because some clients treat the salt as a C string or as ASCII.
pub(super) fn random_salt() -> Salt {
    std::array::from_fn(|_| rand::rng().random_range(b'!'..=b'~'))
}

pub(super) fn write_greeting(
    connection_id: u32,
    salt: &Salt,
    status: StatusFlags,
    offers_tls: bool,
    out: &mut Vec<u8>,
) {
    const PROTOCOL_VERSION: u8 = 10;
    let capabilities = if offers_tls { OFFERED | CapabilityFlags::CLIENT_SSL } else { OFFERED }.bits().to_le_bytes();
    out.put_u8(PROTOCOL_VERSION);
    put_terminated(MYSQL_VERSION.as_bytes(), out);
    out.put_u32_le(connection_id);
    put_terminated(&salt[..8], out);
    out.put_slice(&capabilities[..2]);
    out.put_u8(UTF8MB4_BIN);
    out.put_u16_le(status.bits());
    out.put_slice(&capabilities[2..]);
    out.put_u8(salt.len() as u8 + 1);
    out.put_bytes(0, 10);
    put_terminated(&salt[8..], out);
    put_terminated(Method::Native.name(), out);
}

pub(super) fn write_method_switch(method: Method, salt: &Salt, out: &mut Vec<u8>) {
    out.put_u8(0xfe);
    put_terminated(method.name(), out);
    put_terminated(salt, out);
}

fn put_terminated(bytes: &[u8], out: &mut Vec<u8>) {
    out.put_slice(bytes);
    out.put_u8(0);
}

/// Whether the answer to the greeting asks for TLS. The credentials then follow it, encrypted.
pub(super) fn asks_for_tls(answer: &[u8]) -> Result<bool> {
    Ok(CapabilityFlags::from_bits_truncate(Fields::new(answer).u32()?).contains(CapabilityFlags::CLIENT_SSL))
}

pub(super) struct Credentials<'a> {
    pub user: &'a str,
    /// `None` for one that we lack.
    pub method: Option<Method>,
    pub scramble: &'a [u8],
    /// Empty for none.
    pub database: &'a str,
}

impl<'a> Credentials<'a> {
    /// Also returns the capabilities that both sides have.
    pub fn from_handshake(payload: &'a [u8]) -> Result<(Self, CapabilityFlags)> {
        let mut fields = Fields::new(payload);
        let asked = CapabilityFlags::from_bits_truncate(fields.u32()?);
        check_capabilities(asked)?;
        let agreed = asked & OFFERED;
        fields.u32()?; // The client's packet limit.
        check_collation(fields.u8()?.into())?;
        fields.bytes(23)?; // Padding.
        let user = utf8(fields.terminated_string())?;
        let scramble = if agreed.contains(CapabilityFlags::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA) {
            fields.string()?
        } else {
            fields.short_string()?
        };
        let has_database = agreed.contains(CapabilityFlags::CLIENT_CONNECT_WITH_DB);
        let database = if has_database { utf8(fields.terminated_string())? } else { "" };
        Ok((Self { user, method: method(&mut fields, agreed), scramble, database }, agreed))
    }

    pub fn from_change_user(body: &'a [u8], capabilities: CapabilityFlags) -> Result<Self> {
        let mut fields = Fields::new(body);
        let user = utf8(fields.terminated_string())?;
        let scramble = fields.short_string()?;
        let database = utf8(fields.terminated_string())?;
        if !fields.is_empty() {
            check_collation(fields.u16()?)?;
        }
        Ok(Self { user, method: method(&mut fields, capabilities), scramble, database })
    }
}

fn method(fields: &mut Fields<'_>, capabilities: CapabilityFlags) -> Option<Method> {
    if !capabilities.contains(CapabilityFlags::CLIENT_PLUGIN_AUTH) {
        return Some(Method::Native);
    }
    let name = fields.terminated_string();
    [Method::Native, Method::Sha2].into_iter().find(|method| method.name() == name)
}

/// A driver that escapes in such a set leaves some backslashes bare. Read as UTF-8, a value could then end its string.
fn check_collation(id: u16) -> Result<()> {
    if UNSAFE_COLLATIONS.contains(&id) {
        return Err(
            Code::UNKNOWN_CHARACTER_SET.because("the client's character set is not supported; set it to utf8mb4")
        );
    }
    Ok(())
}

fn check_capabilities(asked: CapabilityFlags) -> Result<()> {
    let refusal =
        if asked.intersects(CapabilityFlags::CLIENT_COMPRESS | CapabilityFlags::CLIENT_ZSTD_COMPRESSION_ALGORITHM) {
            "compression is not supported; turn it off in the client"
        } else if !asked.contains(CapabilityFlags::CLIENT_PROTOCOL_41 | CapabilityFlags::CLIENT_SECURE_CONNECTION) {
            "the protocol of MySQL before 4.1 is not supported; use a newer client"
        } else {
            return Ok(());
        };
    Err(Code::BAD_HANDSHAKE.because(refusal))
}
