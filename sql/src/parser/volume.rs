//! Statements about storage volumes.

use datafusion::sql::sqlparser::tokenizer::Token;
use hydrofoil_conf::{Error, Properties, Result};

use super::Parser;
use crate::{CreateVolume, ServerListing, ShowSubject, Statement, VolumeAction, VolumeStatement};

const STARTS: [&str; 6] = [
    "CREATE STORAGE VOLUME",
    "ALTER STORAGE VOLUME",
    "DROP STORAGE VOLUME",
    "DESC STORAGE VOLUME",
    "DESCRIBE STORAGE VOLUME",
    "SHOW STORAGE VOLUMES",
];

impl Parser<'_> {
    /// `None` if it is another statement.
    pub(super) fn volume_statement(&mut self) -> Result<Option<Statement>> {
        if self.eat_any(&["SHOW REPLICA", "ADMIN SHOW REPLICA"]).is_some() {
            let listing = match self.expect_any(&["HEALTH", "STATUS"])? {
                "HEALTH" => ServerListing::ReplicaHealth,
                _ => ServerListing::ReplicaStatus(self.shown_table()?),
            };
            return self.show_clauses(ShowSubject::Server(listing)).map(Some);
        }
        let sets_default = self.sees_ahead(2, "AS") && self.sees_ahead(3, "DEFAULT") && self.eat("SET");
        let Some(start) = sets_default.then_some("SET").or_else(|| self.eat_any(&STARTS)) else { return Ok(None) };
        let verb = start.split(' ').next().unwrap_or_default();
        if verb == "SHOW" {
            return self.show_clauses(ShowSubject::Server(ServerListing::StorageVolumes)).map(Some);
        }
        let is_conditional = match verb {
            "CREATE" => self.eat("IF NOT EXISTS"),
            "ALTER" | "DROP" => self.eat("IF EXISTS"),
            _ => false,
        };
        let name = self.identifier_or_string()?;
        let action = match verb {
            "CREATE" => VolumeAction::Create(self.create_volume(is_conditional)?),
            "ALTER" => self.alter_volume(is_conditional)?,
            "DROP" => VolumeAction::Drop { if_exists: is_conditional },
            "SET" => self.expect("AS DEFAULT STORAGE VOLUME").map(|()| VolumeAction::SetDefault)?,
            _ => return self.show_clauses(ShowSubject::Server(ServerListing::StorageVolume(name))).map(Some),
        };
        Ok(Some(Statement::Volume(Box::new(VolumeStatement { name, action }))))
    }

    fn create_volume(&mut self, if_not_exists: bool) -> Result<CreateVolume> {
        self.expect("TYPE")?;
        self.expect_token(Token::Eq)?;
        if let Some(kind) = self.eat_any(&["AZBLOB", "ADLS2", "GS"]) {
            return Err(Error::unsupported(format!("TYPE = {kind} is not supported; use S3, HDFS, LOCAL or WORKERS")));
        }
        let kind = self.expect_any(&["S3", "HDFS", "LOCAL", "WORKERS"])?;
        let location = (kind != "WORKERS").then(|| self.volume_location()).transpose()?;
        let comment = self.comment()?;
        let properties = if self.eat("PROPERTIES") { self.properties()? } else { Properties::new() };
        Ok(CreateVolume { if_not_exists, kind, location, comment, properties })
    }

    fn volume_location(&mut self) -> Result<String> {
        self.expect("LOCATIONS")?;
        self.expect_token(Token::Eq)?;
        let [location] = <[String; 1]>::try_from(self.list(Self::string)?)
            .map_err(|_| Error::unsupported("several LOCATIONS are not supported; create a volume for each"))?;
        Ok(location)
    }

    fn alter_volume(&mut self, if_exists: bool) -> Result<VolumeAction> {
        let (mut comment, mut properties) = (None, Properties::new());
        self.comma_separated(|parser| {
            if parser.expect_any(&["COMMENT", "SET"])? == "SET" {
                return parser.properties().map(|given| properties.extend(given));
            }
            parser.eat_token(Token::Eq);
            parser.string().map(|text| comment = Some(text))
        })?;
        Ok(VolumeAction::Alter { if_exists, comment, properties })
    }
}
