//! Statements that change storage volumes.

use hydrofoil_conf::Properties;

/// It has no `Debug`, since properties hold credentials.
#[derive(Clone)]
pub struct VolumeStatement {
    pub name: String,
    pub action: VolumeAction,
}

#[derive(Clone)]
pub enum VolumeAction {
    Create(CreateVolume),
    Alter { if_exists: bool, comment: Option<String>, properties: Properties },
    Drop { if_exists: bool },
    SetDefault,
}

#[derive(Clone)]
pub struct CreateVolume {
    pub if_not_exists: bool,
    /// `S3`, `HDFS`, `LOCAL` or `WORKERS`.
    pub kind: &'static str,
    /// `None` for `WORKERS`.
    pub location: Option<String>,
    pub comment: Option<String>,
    pub properties: Properties,
}
