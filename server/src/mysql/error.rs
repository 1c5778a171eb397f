//! Errors as MySQL numbers them. Drivers choose their exception classes by the number and the SQLSTATE.

use std::io;

use hydrofoil_conf::{Error, ErrorKind};

pub(super) type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Debug)]
pub(super) enum Fault {
    /// Sent to the client as an error packet.
    Refused(Code, String),
    /// The socket failed or closed, so there is nobody to tell.
    Disconnected,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Code {
    pub number: u16,
    pub sql_state: &'static [u8; 5],
}

impl Code {
    pub const TOO_MANY_CONNECTIONS: Self = Self::new(1040, b"08004");
    pub const BAD_HANDSHAKE: Self = Self::new(1043, b"08S01");
    pub const UNKNOWN_COMMAND: Self = Self::new(1047, b"08S01");
    pub const UNKNOWN_CHARACTER_SET: Self = Self::new(1115, b"42000");
    pub const TOO_MANY_COLUMNS: Self = Self::new(1117, b"HY000");
    pub const PACKET_TOO_LARGE: Self = Self::new(1153, b"08S01");
    pub const PACKETS_OUT_OF_ORDER: Self = Self::new(1156, b"08S01");
    pub const UNKNOWN_STATEMENT: Self = Self::new(1243, b"HY000");
    pub const INVALID_CHARACTERS: Self = Self::new(1300, b"HY000");
    pub const TOO_MANY_PLACEHOLDERS: Self = Self::new(1390, b"HY000");
    pub const NO_OPEN_CURSOR: Self = Self::new(1421, b"HY000");
    pub const TOO_MANY_STATEMENTS: Self = Self::new(1461, b"42000");
    pub const MALFORMED_PACKET: Self = Self::new(1835, b"HY000");
    pub const NEEDS_TLS: Self = Self::new(3159, b"HY000");

    const fn new(number: u16, sql_state: &'static [u8; 5]) -> Self {
        Self { number, sql_state }
    }

    pub fn because(self, message: impl Into<String>) -> Fault {
        Fault::Refused(self, message.into())
    }
}

impl From<ErrorKind> for Code {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Syntax => Self::new(1064, b"42000"),
            ErrorKind::UnknownCatalog | ErrorKind::UnknownDatabase => Self::new(1049, b"42000"),
            ErrorKind::UnknownTable => Self::new(1146, b"42S02"),
            ErrorKind::UnknownColumn => Self::new(1054, b"42S22"),
            ErrorKind::UnknownFunction => Self::new(1305, b"42000"),
            ErrorKind::UnknownVariable => Self::new(1193, b"HY000"),
            ErrorKind::UnknownConnection => Self::new(1094, b"HY000"),
            ErrorKind::NoDatabase => Self::new(1046, b"3D000"),
            ErrorKind::AlreadyExists => Self::new(1050, b"42S01"),
            ErrorKind::Invalid => Self::new(1210, b"HY000"),
            ErrorKind::Unsupported => Self::new(1235, b"42000"),
            ErrorKind::AccessDenied => Self::new(1045, b"28000"),
            ErrorKind::External => Self::new(1296, b"HY000"),
            ErrorKind::Conflict => Self::new(1213, b"40001"),
            ErrorKind::ResourceLimit => Self::new(1041, b"HY000"),
            ErrorKind::Cancelled => Self::new(1317, b"70100"),
            ErrorKind::TimedOut => Self::new(3024, b"HY000"),
            ErrorKind::Internal => Self::new(1815, b"HY000"),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Refused(error.kind.into(), error.message)
    }
}

impl From<io::Error> for Fault {
    fn from(_: io::Error) -> Self {
        Self::Disconnected
    }
}
