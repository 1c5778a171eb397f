//! The listings that MySQL's and StarRocks' tools ask for when they connect or browse.

use hydrofoil_conf::Result;

use super::Parser;
use crate::ServerListing;

impl Parser<'_> {
    /// What follows `SHOW`, if it is one of these.
    pub(super) fn server_listing(&mut self) -> Result<Option<ServerListing>> {
        Ok(Some(if self.eat("TABLE STATUS") {
            ServerListing::TableStatus(self.container(2)?)
        } else if self.eat_any(&["CREATE DATABASE", "CREATE SCHEMA"]).is_some() {
            ServerListing::CreateDatabase(self.name(2)?)
        } else if self.eat_any(&["CHARSET", "CHARACTER SET"]).is_some() {
            ServerListing::CharacterSets
        } else if self.eat("COLLATION") {
            ServerListing::Collations
        } else if self.eat_any(&["ENGINES", "STORAGE ENGINES"]).is_some() {
            ServerListing::Engines
        } else if self.eat("FRONTENDS") {
            ServerListing::Frontends
        } else if self.eat("COMPUTE NODES") {
            ServerListing::ComputeNodes
        } else if self.eat("WAREHOUSES") {
            ServerListing::Warehouses
        } else if self.eat("PLUGINS") {
            ServerListing::Plugins
        } else if self.eat("STATUS") {
            ServerListing::Status
        } else if self.eat("GRANTS") {
            if self.eat("FOR") {
                self.expect("CURRENT_USER")?;
                self.empty_brackets()?;
            }
            ServerListing::Grants
        } else if self.eat_any(&["FUNCTION STATUS", "PROCEDURE STATUS"]).is_some() {
            ServerListing::Routines
        } else if let Some(kind) = self.eat_any(&["TRIGGERS", "EVENTS"]) {
            self.container(2)?;
            if kind == "TRIGGERS" { ServerListing::Triggers } else { ServerListing::Events }
        } else {
            return Ok(None);
        }))
    }
}
