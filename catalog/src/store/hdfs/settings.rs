//! The Hadoop settings of one catalog, and which name nodes and path they give a location.

use std::collections::BTreeMap;
use std::path::Path;

use hydrofoil_conf::{Error, PropertyReader, Result};

use super::xml::Configuration;
use crate::store::Location;

const RESOURCES: &str = "hadoop.config.resources";
const DEFAULT_FS: &str = "fs.defaultFS";
const NAME_SERVICES: &str = "dfs.nameservices";
pub const AUTHENTICATION: &str = "hadoop.security.authentication";
pub const DATA_PROTECTION: &str = "dfs.data.transfer.protection";
pub const RPC_PROTECTION: &str = "hadoop.rpc.protection";
pub const SERVER_PRINCIPAL: &str = "dfs.namenode.kerberos.principal";
/// The library applies them to each connection that uses Kerberos.
pub const KERBEROS_KEYS: [&str; 4] = [
    RPC_PROTECTION,
    SERVER_PRINCIPAL,
    "dfs.namenode.kerberos.principal.pattern",
    "ipc.client.fallback-to-simple-auth-allowed",
];
const NAME_NODES: &str = "dfs.ha.namenodes.";
const ADDRESSES: &str = "dfs.namenode.rpc-address.";
const MOUNT_TABLES: &str = "fs.viewfs.mounttable.";
/// Names a Java class. Whichever it is, calls go to the active name node.
const FAILOVER_CLASSES: &str = "dfs.client.failover.proxy.provider.";

const KEYS: [&str; 4] = [DEFAULT_FS, NAME_SERVICES, AUTHENTICATION, DATA_PROTECTION];
const PREFIXES: [&str; 3] = [NAME_NODES, ADDRESSES, MOUNT_TABLES];
const DEFAULT_PORT: u16 = 8020;

/// Only the keys that are used, since the files may hold passwords too.
#[derive(Debug)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    /// The inner error is that of `HADOOP_CONF_DIR`, which must not fail a catalog that never touches HDFS.
    pub fn from_properties(properties: &mut PropertyReader) -> Result<Result<Self>> {
        properties.choice(AUTHENTICATION, &["simple", "kerberos"])?;
        properties.with_prefix(FAILOVER_CLASSES);
        let mut inline: Vec<_> = PREFIXES.iter().flat_map(|prefix| properties.with_prefix(prefix)).collect();
        inline.extend(KEYS.into_iter().chain(KERBEROS_KEYS).filter_map(|key| Some((key, properties.text(key)?))));
        let mut configuration = Configuration::default();
        if let Some(paths) = properties.text(RESOURCES) {
            list(paths).try_for_each(|path| configuration.add(Path::new(path)))?;
        } else if let Some(folder) = std::env::var_os("HADOOP_CONF_DIR").filter(|folder| !folder.is_empty())
            && let Err(error) = configuration.add(Path::new(&folder))
        {
            return Ok(Err(error));
        }
        inline.into_iter().for_each(|(key, value)| configuration.set(key, value));
        let is_used = |key: &str| {
            KEYS.contains(&key) || KERBEROS_KEYS.contains(&key) || PREFIXES.iter().any(|prefix| key.starts_with(prefix))
        };
        Ok(Ok(Self(configuration.resolved(is_used))))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|(key, value)| [key.as_str(), value])
    }

    /// The `host:port` of each name node that may serve an `hdfs://` location.
    pub fn name_nodes(&self, location: &Location) -> Result<Vec<String>> {
        let authority = self.authority(location).ok_or_else(|| {
            Error::invalid(format!("it names no host; set \"{DEFAULT_FS}\" to an hdfs:// address, or \"{RESOURCES}\""))
        })?;
        let host = without_port(&authority);
        let missing = |key: &str| Error::invalid(format!("the name service {host} has no \"{key}\"; set it"));
        let key = format!("{NAME_NODES}{host}");
        let addresses = match (self.get(&key), self.get(&format!("{ADDRESSES}{host}"))) {
            (Some(names), _) => list(names)
                .map(|name| format!("{ADDRESSES}{host}.{name}"))
                .map(|key| self.get(&key).ok_or_else(|| missing(&key)))
                .collect::<Result<_>>()?,
            (None, Some(address)) if host == authority => vec![address],
            _ if list(self.get(NAME_SERVICES).unwrap_or_default()).any(|name| name == host) => Vec::new(),
            _ => vec![authority.as_str()],
        };
        if addresses.is_empty() {
            return Err(missing(&key));
        }
        Ok(addresses.into_iter().map(with_port).collect())
    }

    /// A name node announces its own principal, so a table's metadata must not be able to choose one.
    pub fn trust(&self, address: &str) -> Result<()> {
        let mut named = self.0.iter().filter_map(|(key, value)| match key.starts_with(ADDRESSES) {
            true => Some(value.as_str()),
            false => value.strip_prefix("hdfs://")?.split('/').next(),
        });
        if named.any(|authority| with_port(authority).eq_ignore_ascii_case(address)) {
            return Ok(());
        }
        Err(Error::unsupported(format!(
            "with Kerberos, only the name nodes of the Hadoop settings are used; if you trust this one, set \
             \"{DEFAULT_FS}\" = \"hdfs://{address}\" or \"{ADDRESSES}{}\" = \"{address}\"",
            without_port(address)
        )))
    }

    /// The `hdfs://` location behind a location, if any, and the names of the mount points directly below it.
    pub fn resolve(&self, location: &Location) -> Result<(Option<Location>, Vec<String>)> {
        if !location.store.starts_with("viewfs:") {
            return Ok((Some(location.clone()), Vec::new()));
        }
        let mounts = self.mounts(location)?;
        let matches = mounts.iter().filter_map(|(point, target)| Some((below(&location.path, point)?, *target)));
        let target = matches.min_by_key(|(rest, _)| rest.len()).map(|(rest, target)| {
            let root = Location::parse(target).ok().filter(|root| root.store.starts_with("hdfs:"));
            let root = root.ok_or_else(|| {
                Error::unsupported("its mount point leads outside HDFS; give the table the location behind it")
            })?;
            Ok::<_, Error>(if rest.is_empty() { root } else { root.join(rest) })
        });
        let inner = mounts.iter().filter_map(|(point, _)| below(point, &location.path)?.split('/').next());
        Ok((target.transpose()?, inner.filter(|name| !name.is_empty()).map(str::to_owned).collect()))
    }

    /// Each mount point, without outer slashes, and its target.
    fn mounts(&self, location: &Location) -> Result<Vec<(&str, &str)>> {
        let prefix =
            format!("{MOUNT_TABLES}{}.link", self.authority(location).as_deref().map_or("default", without_port));
        let mut mounts = Vec::new();
        for (key, target) in &self.0 {
            let Some(kind) = key.strip_prefix(&prefix) else { continue };
            match kind.strip_prefix('.') {
                Some(point) => mounts.push((point.trim_matches('/'), target.as_str())),
                None if matches!(kind, "Fallback" | "MergeSlash") => mounts.push(("", target.as_str())),
                None => return Err(Error::unsupported(format!("\"{key}\" is not supported; use plain links"))),
            }
        }
        if mounts.is_empty() {
            return Err(Error::invalid(format!(
                "its mount table is empty; set \"{prefix}./PATH\", or \"{RESOURCES}\""
            )));
        }
        Ok(mounts)
    }

    /// The location's own, or else that of the default file system if it has the same scheme.
    fn authority(&self, location: &Location) -> Option<String> {
        let (scheme, own) = location.store.split_once("://")?;
        let default = || self.get(DEFAULT_FS)?.strip_prefix(scheme)?.strip_prefix("://")?.split('/').next();
        [Some(own), default()].into_iter().flatten().find(|authority| !authority.is_empty()).map(str::to_owned)
    }
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

fn with_port(authority: &str) -> String {
    if without_port(authority) == authority { format!("{authority}:{DEFAULT_PORT}") } else { authority.to_owned() }
}

fn without_port(authority: &str) -> &str {
    authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(authority, |(host, _)| host)
}

/// What follows `folder` in `path`, if `path` is that folder or is inside it.
fn below<'a>(path: &'a str, folder: &str) -> Option<&'a str> {
    let rest = path.strip_prefix(folder)?;
    if folder.is_empty() || rest.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
}
