//! Checks a login. `root` is the only user.

use hydrofoil_conf::{Error, ErrorKind, Result};
use hydrofoil_storage::{Record, Snapshot, Transaction};
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};
use subtle::ConstantTimeEq;

pub(crate) const ROOT: &str = "root";

#[derive(Clone, Copy)]
pub enum Proof<'a> {
    /// MySQL's `mysql_native_password`. The scramble is empty for an empty password.
    NativePassword { salt: &'a [u8], scramble: &'a [u8] },
    /// As HTTP's Basic scheme sends it.
    Password(&'a str),
}

/// Keyed by the user's name. Absent until a password is set.
#[derive(Serialize, Deserialize)]
struct User {
    /// SHA-1 of SHA-1 of the password, in hexadecimal: all that the protocol's challenge needs.
    native_password: String,
}

impl Record for User {
    const KIND: &'static str = "user";
}

pub(crate) fn has_password(snapshot: &Snapshot, user: &str) -> bool {
    snapshot.revision_of::<User>(user).is_some()
}

pub(crate) fn verify(snapshot: &Snapshot, user: &str, proof: Proof) -> Result<()> {
    let stored = snapshot.get::<User>(user)?.map(|stored| hex::decode(&stored.native_password));
    let is_proven = match (stored.transpose().map_err(Error::internal)?, proof) {
        (None, proof) => {
            user == ROOT && matches!(proof, Proof::NativePassword { scramble: [], .. } | Proof::Password(""))
        }
        (Some(stored), Proof::Password(password)) => Sha1::digest(Sha1::digest(password)).ct_eq(&stored).into(),
        (Some(stored), Proof::NativePassword { salt, scramble }) => {
            let mask = Sha1::new().chain_update(salt).chain_update(&stored).finalize();
            let first_hash: Vec<u8> = scramble.iter().zip(mask).map(|(scrambled, mask)| scrambled ^ mask).collect();
            scramble.len() == mask.len() && bool::from(Sha1::digest(first_hash).ct_eq(&stored))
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
        _ => transaction.put(user, &User { native_password: hex::encode(Sha1::digest(Sha1::digest(password))) }),
    }
}
