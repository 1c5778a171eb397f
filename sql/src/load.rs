//! Statements about loads and tasks.
//!
//! Clauses that describe data arrive as the Stream Load headers that mean the same, so all loads have one set of options.

use hydrofoil_conf::{Properties, Result, Variables};

use crate::{ObjectName, Schedule, lex, parser};

#[derive(Clone)]
pub enum LoadStatement {
    Broker(BrokerLoad),
    Cancel { database: Option<ObjectName>, label: String },
    CreateRoutine { name: ObjectName, table: String, settings: RoutineSettings },
    AlterRoutine { name: ObjectName, settings: RoutineSettings },
    ControlRoutine { name: ObjectName, control: RoutineControl },
}

#[derive(Clone)]
pub struct BrokerLoad {
    pub label: ObjectName,
    pub sources: Vec<FileSource>,
    /// Stores and their credentials.
    pub broker: Properties,
    pub properties: Properties,
}

/// One `DATA INFILE`.
#[derive(Clone)]
pub struct FileSource {
    pub paths: Vec<String>,
    pub is_negative: bool,
    pub table: String,
    pub path_columns: Vec<String>,
    pub options: Properties,
}

#[derive(Clone)]
pub struct RoutineSettings {
    pub options: Properties,
    pub kafka: Properties,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RoutineControl {
    Pause,
    Resume,
    Stop,
}

#[derive(Debug, Clone)]
pub enum LoadListing {
    Loads,
    /// With `all`, jobs that have ended too.
    Routines {
        name: Option<String>,
        all: bool,
    },
}

#[derive(Clone)]
pub enum TaskStatement {
    Submit(SubmitTask),
    Drop { name: String, if_exists: bool },
}

#[derive(Clone)]
pub struct SubmitTask {
    pub name: Option<String>,
    /// `Manual` runs once, now.
    pub schedule: Schedule,
    /// Session variables.
    pub settings: Vec<(String, String)>,
    pub statement: String,
    /// As much of `statement` as holds no credentials.
    pub shown: String,
}

/// An item of `a, tmp, b = tmp * 100`.
#[derive(Debug, Clone, PartialEq)]
pub struct LoadColumn {
    pub name: String,
    pub expression: Option<String>,
}

impl LoadColumn {
    pub fn parse_list(text: &str, variables: &Variables) -> Result<Vec<Self>> {
        parser::load_columns(&lex(text, variables)?)
    }
}
