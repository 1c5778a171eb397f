//! Checks a login. `root` is the only user.

use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_storage::{Record, Snapshot, Transaction};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};
use subtle::ConstantTimeEq;

pub(crate) const ROOT: &str = "root";

#[derive(Clone, Copy)]
pub enum Proof<'a> {
    /// MySQL's `mysql_native_password`. The scramble is empty for an empty password.
    NativePassword { salt: &'a [u8], scramble: &'a [u8] },
    /// MySQL's `caching_sha2_password`, likewise.
    Sha2Password { salt: &'a [u8], scramble: &'a [u8] },
    /// As HTTP's Basic scheme sends it.
    Password(&'a str),
}

/// Keyed by the user's name. Absent until a password is set.
#[derive(Serialize, Deserialize)]
struct User {
    /// SHA-1 of SHA-1 of the password, in hexadecimal: all that the protocol's challenge needs.
    native_password: String,
    /// The same with SHA-256. A password that an earlier release stored lacks it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sha2_password: Option<String>,
}

impl Record for User {
    const KIND: &'static str = "user";
}

pub(crate) fn has_password(snapshot: &Snapshot, user: &str) -> bool {
    snapshot.revision_of::<User>(user).is_some()
}

pub(crate) fn can_check_sha2(snapshot: &Snapshot, user: &str) -> Result<bool> {
    Ok(snapshot.get::<User>(user)?.is_none_or(|stored| stored.sha2_password.is_some()))
}

pub(crate) fn verify(snapshot: &Snapshot, user: &str, proof: Proof) -> Result<()> {
    let decode = |stored: &str| hex::decode(stored).map_err(Error::internal);
    let is_proven = match (snapshot.get::<User>(user)?, proof) {
        (None, Proof::Password(password)) => user == ROOT && password.is_empty(),
        (None, Proof::NativePassword { scramble, .. } | Proof::Sha2Password { scramble, .. }) => {
            user == ROOT && scramble.is_empty()
        }
        (Some(stored), Proof::Password(password)) => {
            sha1(&sha1(password.as_bytes())).ct_eq(&decode(&stored.native_password)?).into()
        }
        (Some(stored), Proof::NativePassword { salt, scramble }) => {
            let stored = decode(&stored.native_password)?;
            unmasks(scramble, &sha1(&[salt, &stored].concat()), sha1, &stored)
        }
        (Some(stored), Proof::Sha2Password { salt, scramble }) => {
            let stored = stored.sha2_password.as_deref().map(decode).transpose()?;
            stored.is_some_and(|stored| unmasks(scramble, &sha256(&[&stored, salt].concat()), sha256, &stored))
        }
    };
    if !is_proven {
        return Err(Error::new(
            ErrorKind::AccessDenied,
            format!("access denied for user '{user}'; check the name and password"),
        ));
    }
    Ok(())
}

/// An empty password removes it, which only a server on loopback may do.
pub(crate) fn set_password(transaction: &mut Transaction, user: &str, password: &str, is_loopback: bool) -> Result<()> {
    match password {
        _ if user != ROOT => Err(Error::invalid(format!("unknown user '{user}'; the only user is '{ROOT}'"))),
        "" if !is_loopback => {
            Err(Error::invalid("root needs a password while the server listens beyond loopback; give one"))
        }
        "" => {
            transaction.delete::<User>(user);
            Ok(())
        }
        _ => {
            let native_password = hex::encode(sha1(&sha1(password.as_bytes())));
            let sha2_password = Some(hex::encode(sha256(&sha256(password.as_bytes()))));
            transaction.put(user, &User { native_password, sha2_password })
        }
    }
}

/// A scramble is the password's hash under a mask, and `stored` is the hash of that hash.
fn unmasks(scramble: &[u8], mask: &[u8], hash: fn(&[u8]) -> Vec<u8>, stored: &[u8]) -> bool {
    let first_hash: Vec<u8> = scramble.iter().zip(mask).map(|(scrambled, mask)| scrambled ^ mask).collect();
    scramble.len() == mask.len() && bool::from(hash(&first_hash).ct_eq(stored))
}

fn sha1(bytes: &[u8]) -> Vec<u8> {
    Sha1::digest(bytes).to_vec()
}

fn sha256(bytes: &[u8]) -> Vec<u8> {
    digest(&SHA256, bytes).as_ref().to_vec()
}
