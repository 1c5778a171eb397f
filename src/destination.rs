//! The flags by which a command finds its data: in a directory that it opens, or on a server.

use anyhow::{Result, ensure};
use clap::Args;
use hydrofoil_conf::Config;

use crate::InstanceOptions;
use crate::shell::password;

#[derive(Args)]
#[group(skip)]
pub struct DestinationOptions {
    #[command(flatten)]
    instance: InstanceOptions,
    /// Connect to a server, instead of opening a data directory [default if a port is given: 127.0.0.1]
    #[arg(long, conflicts_with = "InstanceOptions")]
    host: Option<String>,
    /// The user on the server [default: root]
    #[arg(long, short)]
    user: Option<String>,
    /// Ask for the password, instead of reading HYDROFOIL_PASSWORD
    #[arg(long, short)]
    password: bool,
}

pub enum Destination {
    Embedded(Box<Config>),
    Remote { host: String, user: String, password: Option<String> },
}

impl DestinationOptions {
    /// Each command has a flag of its own for the port.
    pub fn choose(self, port: Option<u16>) -> Result<Destination> {
        if self.host.is_none() && port.is_none() {
            ensure!(self.user.is_none() && !self.password, "--user and --password are for a server; add --host");
            return Ok(Destination::Embedded(self.instance.load()?.into()));
        }
        Ok(Destination::Remote {
            host: self.host.unwrap_or_else(|| Config::default().bind.to_string()),
            user: self.user.unwrap_or_else(|| "root".to_owned()),
            password: password(self.password)?,
        })
    }
}
