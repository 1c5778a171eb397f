//! What every other crate agrees on: the config file, session variables, `PROPERTIES`, names and errors.
//!
//! It knows nothing of tables, plans or protocols.

mod config;
mod error;
mod foreign_view;
mod host;
mod memory;
mod name;
mod optimizations;
mod past;
mod properties;
mod time_zone;
mod variables;

pub use config::{AdvisorConfig, CacheConfig, Config, TlsConfig};
pub use error::{Error, ErrorKind, Result, did_you_mean};
pub use foreign_view::{ForeignView, PADDED_COLUMN, ViewColumn, ViewEngine};
pub use host::bracketed_host;
pub use memory::MemoryShares;
pub use name::{DEFAULT_CATALOG, DEFAULT_WAREHOUSE, TableName, quote_identifier, quote_string};
pub use optimizations::{Optimization, Optimizations};
pub use past::AsOf;
pub use properties::{Properties, PropertyReader, parse_bool, parse_duration};
pub use time_zone::TimeZone;
pub use variables::{Dialect, MYSQL_VERSION, Setting, TRINO_TYPE, Variables};
