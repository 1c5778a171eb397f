//! Past versions of a table.
//!
//! Each has a name of its own, such as `sales FOR VERSION AS OF 3`. Pins, cached plans and views all go by name, so
//! none of them can take a past version for the current one.

use std::fmt;

use chrono::{DateTime, SecondsFormat, Utc};

use crate::TableName;

const VERSION: &str = " FOR VERSION AS OF ";
const TIMESTAMP: &str = " FOR TIMESTAMP AS OF ";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum AsOf {
    /// An Iceberg branch, tag or snapshot id, a Delta version, or a Hudi instant.
    Version(String),
    Time(DateTime<Utc>),
}

impl TableName {
    pub fn as_of(&self, as_of: &AsOf) -> Self {
        Self::new(&self.catalog, &self.database, format!("{}{as_of}", self.table))
    }

    /// The table's own name, and the past version that this name stands for.
    pub fn table_and_version(&self) -> (&str, Option<AsOf>) {
        if let Some((table, version)) = self.table.split_once(VERSION) {
            return (table, Some(AsOf::Version(version.to_owned())));
        }
        let timed = self.table.split_once(TIMESTAMP).and_then(|(table, time)| Some((table, time.parse().ok()?)));
        timed.map_or((&self.table, None), |(table, time)| (table, Some(AsOf::Time(time))))
    }
}

/// As it follows a table's name.
impl fmt::Display for AsOf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Version(version) => write!(f, "{VERSION}{version}"),
            Self::Time(time) => write!(f, "{TIMESTAMP}{}", time.to_rfc3339_opts(SecondsFormat::AutoSi, true)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_past_name_gives_back_its_parts() {
        let table = TableName::new("lake", "db", "t");
        assert_eq!(table.table_and_version(), ("t", None));
        let times =
            [0, -1, 1_700_000_000_000_001].map(|time| AsOf::Time(DateTime::from_timestamp_micros(time).unwrap()));
        for as_of in ["7", "", VERSION, TIMESTAMP].map(|text| AsOf::Version(text.into())).into_iter().chain(times) {
            assert_eq!(table.as_of(&as_of).table_and_version(), ("t", Some(as_of)));
        }
    }
}
