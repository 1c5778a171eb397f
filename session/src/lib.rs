//! One statement, from text to batches: queries, DDL, SHOW, system tables, logins and the plan cache.
//!
//! It knows no wire protocol. Every protocol enters through [`Instance::login`] and [`Session::execute`].

mod advice;
mod auth;
mod browsing;
mod catalogs;
mod cluster;
mod connections;
mod export;
mod files;
mod forwarding;
mod instance;
mod leadership;
mod listing;
mod loads;
mod migration;
mod namespace;
mod plan_cache;
mod query;
mod resident;
mod session;
mod set;
mod show;
mod show_changes;
mod show_create;
mod show_replicas;
mod show_rollups;
mod show_server;
mod show_tables;
mod statements;
mod system;
mod table_statements;
mod tasks;
mod temporary;
mod transaction;
mod trino;
mod volumes;
mod warming;

pub use auth::Proof;
pub use connections::Control;
pub use export::csv::CsvWriter;
pub use hydrofoil_engine::{MemoryBudget, Progress};
pub use hydrofoil_functions::{text, type_name};
pub use hydrofoil_load::{Body as LoadBody, Reply as LoadReply, Verb as LoadVerb, read_writer};
pub use hydrofoil_sql::{Literal, Scope, TrinoCommand, TrinoType, lex, refuse_signs_as_comment, split_statements};
pub use instance::Instance;
pub use migration::migrate_metadata;
pub use session::{Encryption, Outcome, Prepared, Rows, Session};
pub use trino::{TrinoEffect, TrinoReply, TrinoSession, trino_type};
