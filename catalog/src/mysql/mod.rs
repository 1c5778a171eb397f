//! The tables of a MySQL or MariaDB server. They have no files and no versions: each scan is a query, sent anew.

mod columns;
mod listing;
mod server;
mod settings;
mod statement;
mod table;
#[cfg(test)]
mod tests;
mod values;

pub use listing::MysqlTable;
pub use server::MysqlServer;
pub use statement::RemoteQuery;
pub use table::{RemoteRows, RemoteSnapshot, RemoteTable};
