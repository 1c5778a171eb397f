//! `ADD ROLLUP` and `DROP ROLLUP`, and the `ROLLUP` clause of a table.

use hydrofoil_conf::{Error, Result};

use super::Parser;
use crate::{ObjectName, RollupClause, RollupStatement};

/// They steer placement and timing in a StarRocks cluster.
const WITHOUT_EFFECT: [&str; 3] = ["storage_type", "timeout", "replication_num"];

impl Parser<'_> {
    /// What follows `ALTER TABLE table`, if it is about rollups.
    pub(super) fn alter_rollups(&mut self, table: &ObjectName) -> Result<Option<RollupStatement>> {
        let table = table.clone();
        let statement = if self.eat("ADD ROLLUP") {
            let rollup = |parser: &mut Self| {
                parser.eat("ADD ROLLUP");
                parser.rollup()
            };
            RollupStatement::Add { table, rollups: self.comma_separated(rollup)? }
        } else if self.eat("DROP ROLLUP") {
            let name = |parser: &mut Self| {
                parser.eat("DROP ROLLUP");
                parser.identifier()
            };
            RollupStatement::Drop { table, names: self.comma_separated(name)? }
        } else {
            return Ok(None);
        };
        Ok(Some(statement))
    }

    pub(super) fn rollup(&mut self) -> Result<RollupClause> {
        let (name, columns) = (self.identifier()?, self.list(Self::identifier)?);
        let sort_key = if self.eat("DUPLICATE KEY") { self.list(Self::identifier)? } else { Vec::new() };
        // Whichever rollup it is first computed from, it has the same rows.
        if self.eat("FROM") {
            self.identifier()?;
        }
        if self.eat("PROPERTIES")
            && let Some(key) = self.properties()?.keys().find(|key| !WITHOUT_EFFECT.contains(&key.as_str()))
        {
            return Err(Error::unsupported(format!("property \"{key}\" of a rollup is not supported; remove it")));
        }
        Ok(RollupClause { name, columns, sort_key })
    }
}
