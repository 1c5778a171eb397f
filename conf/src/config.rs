//! The config file. `hydrofoil.toml` beside this crate explains every key.

use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer};

use crate::memory::UNSET;
use crate::{Error, Result, TimeZone, parse_duration};

const USUAL_MYSQL_PORT: u16 = 9030;
const USUAL_FLIGHT_PORT: u16 = 9408;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub data_dir: PathBuf,
    pub bind: IpAddr,
    pub mysql_port: u16,
    pub http_port: u16,
    /// See [`Config::effective_flight_port`].
    pub flight_port: Option<u16>,
    /// Without it, the server takes no workers.
    pub cluster_port: Option<u16>,
    pub cluster_tls: bool,
    /// Of a PostgreSQL database. Without it, the metadata is in the data directory.
    pub metadata_url: Option<String>,
    /// The host by which other coordinators and redirected clients reach this one, if that is not `bind`.
    pub advertise: Option<String>,
    pub tls: TlsConfig,
    pub time_zone: TimeZone,
    /// See [`Config::memory_shares`] for what this and the sizes of its parts come to.
    pub memory_limit: Option<ByteSize>,
    pub query_memory: ByteSize,
    pub max_running_queries: NonZeroU16,
    #[serde(deserialize_with = "duration")]
    pub queue_timeout: Duration,
    pub prioritize_view_hits: bool,
    pub vector_instructions: bool,
    pub cache: CacheConfig,
    pub advisor: AdvisorConfig,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TlsConfig {
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub required: bool,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdvisorConfig {
    /// For the views that the server creates by itself. With 0 it creates and drops none.
    pub storage_budget: ByteSize,
    #[serde(deserialize_with = "duration")]
    pub interval: Duration,
    #[serde(deserialize_with = "duration")]
    pub retire_after: Duration,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CacheConfig {
    pub decoded_capacity: ByteSize,
    pub memory_capacity: ByteSize,
    pub disk_capacity: ByteSize,
    /// `None` means `cache` in the data directory.
    pub disk_dir: Option<PathBuf>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let refuse = |cause: String| Error::invalid(format!("cannot read config file {}: {cause}", path.display()));
        let text = std::fs::read_to_string(path).map_err(|error| refuse(error.to_string()))?;
        toml::from_str(&text).map_err(|error| refuse(error.to_string()))
    }

    /// A server that has moved its MySQL port may be one of several, so it takes no port that it was not given.
    pub fn effective_flight_port(&self) -> Option<u16> {
        self.flight_port.or((self.mysql_port == USUAL_MYSQL_PORT).then_some(USUAL_FLIGHT_PORT))
    }

    /// On loopback, encryption would only cost time.
    pub fn offers_tls(&self) -> bool {
        self.tls.certificate.is_some() || self.tls.required || !self.bind.is_loopback()
    }

    pub fn cache_dir(&self) -> PathBuf {
        self.cache.disk_dir.clone().unwrap_or_else(|| self.data_dir.join("cache"))
    }
}

impl Default for Config {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            data_dir: "hydrofoil-data".into(),
            bind: Ipv4Addr::LOCALHOST.into(),
            mysql_port: USUAL_MYSQL_PORT,
            http_port: 8030,
            flight_port: None,
            cluster_port: None,
            cluster_tls: true,
            metadata_url: None,
            advertise: None,
            tls: TlsConfig::default(),
            time_zone: TimeZone::default(),
            memory_limit: None,
            query_memory: UNSET,
            max_running_queries: NonZeroU16::new((2 * cores).clamp(4, 1024) as u16).expect("it is above zero"),
            // Less than the default query_timeout, whose error would not name the queue.
            queue_timeout: Duration::from_secs(240),
            prioritize_view_hits: true,
            vector_instructions: true,
            cache: CacheConfig::default(),
            advisor: AdvisorConfig::default(),
        }
    }
}

impl Default for CacheConfig {
    fn default() -> Self {
        Self { decoded_capacity: UNSET, memory_capacity: UNSET, disk_capacity: ByteSize::gib(10), disk_dir: None }
    }
}

impl Default for AdvisorConfig {
    fn default() -> Self {
        let (interval, retire_after) = (Duration::from_secs(600), Duration::from_secs(7 * 86_400));
        Self { storage_budget: ByteSize(0), interval, retire_after }
    }
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let duration = parse_duration(&String::deserialize(deserializer)?).filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| serde::de::Error::custom("use a duration above zero, such as \"10m\" or \"7d\""))
}
