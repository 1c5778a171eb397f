//! A Routine Load's properties, read.

use std::time::{Duration, Instant};

use hydrofoil_conf::{Error, ErrorKind, Properties, PropertyReader, Result, TimeZone};

use super::RoutineLoad;
use crate::kafka::{BEGINNING, Consumer, END, Offsets, Settings};
use crate::options::{Options, read_seconds};

pub const PARTITIONS: &str = "kafka_partitions";
pub const OFFSETS: &str = "kafka_offsets";
const OFFSET_FORMS: &str = "OFFSET_BEGINNING, OFFSET_END or a number";

pub struct Spec {
    pub options: Options,
    pub limits: Limits,
    pub kafka: Settings,
    pub start: Start,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub batch_interval: Duration,
    pub batch_rows: u64,
    pub errors: u64,
}

/// Offsets, or [`BEGINNING`] or [`END`].
pub struct Start {
    /// `None` means all partitions, and later ones too.
    pub chosen: Option<Offsets>,
    default: i64,
}

impl Spec {
    pub fn read(job: &RoutineLoad, zone: &TimeZone) -> Result<Self> {
        let mut properties = PropertyReader::new(&job.options);
        let options = Options::read(&mut properties, &["csv", "json"], zone)?;
        if options.csv.header_rows > 0 {
            return Err(Error::unsupported("a topic has no header; remove \"skip_header\""));
        }
        let mut number = |key| properties.parsed(key, "a whole number", |text| text.parse::<u64>().ok());
        // A job is one consumer, whose batches all cores convert.
        for key in ["desired_concurrent_number", "task_consume_second", "task_timeout_second"] {
            number(key)?;
        }
        let limits = Limits {
            batch_rows: number("max_batch_rows")?.unwrap_or(200_000).max(1),
            errors: number("max_error_number")?.unwrap_or(0),
            batch_interval: read_seconds(&mut properties, "max_batch_interval")?.unwrap_or(Duration::from_secs(10)),
        };
        // A message that cannot be parsed is a rejected row.
        properties.choice("pause_on_fatal_parse_error", &["false"])?;
        properties.finish()?;

        let mut properties = PropertyReader::new(&job.kafka);
        let kafka = Settings::read(&mut properties)?;
        let default = properties.parsed("property.kafka_default_offsets", OFFSET_FORMS, offset)?.unwrap_or(END);
        let start = Start::read(&mut properties, default)?;
        properties.finish().map(|()| Self { options, limits, kafka, start })
    }
}

impl Start {
    fn read(properties: &mut PropertyReader, default: i64) -> Result<Self> {
        let numbers =
            |list: &str| list.split(',').map(|number| number.trim().parse().ok()).collect::<Option<Vec<i32>>>();
        let partitions = properties.parsed(PARTITIONS, "numbers with commas between", numbers)?;
        let offsets =
            properties.parsed(OFFSETS, OFFSET_FORMS, |list| list.split(',').map(offset).collect::<Option<Vec<_>>>())?;
        let chosen = match (partitions, offsets) {
            (partitions, None) => partitions.map(|all| all.into_iter().map(|partition| (partition, default)).collect()),
            (Some(partitions), Some(offsets)) if partitions.len() == offsets.len() => {
                Some(partitions.into_iter().zip(offsets).collect())
            }
            _ => return Err(Error::invalid(format!("\"{OFFSETS}\" must have an offset for each of \"{PARTITIONS}\""))),
        };
        Ok(Self { chosen, default })
    }

    /// The offsets that `ALTER ROUTINE LOAD` sets.
    pub fn moved(&self, properties: &Properties) -> Result<Self> {
        let mut properties = PropertyReader::new(properties);
        properties.required(OFFSETS, "OFFSET_BEGINNING")?;
        let moved = Self::read(&mut properties, self.default)?;
        let is_unread = |partition: &&i32| self.chosen.as_ref().is_some_and(|chosen| !chosen.contains_key(partition));
        match moved.chosen.iter().flat_map(Offsets::keys).find(is_unread) {
            Some(partition) => {
                Err(Error::invalid(format!("the job does not read partition {partition}; create another for it")))
            }
            None => Ok(moved),
        }
    }

    /// It tries for a moment, as a topic that was just created has no leaders yet.
    pub async fn resolve(&self, kafka: &Settings) -> Result<Offsets> {
        let deadline = Instant::now() + Duration::from_secs(2);
        loop {
            match self.resolve_once(kafka).await {
                Err(error) if error.kind == ErrorKind::External && Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
                outcome => return outcome,
            }
        }
    }

    async fn resolve_once(&self, kafka: &Settings) -> Result<Offsets> {
        let mut consumer = Consumer::connect(kafka.clone()).await?;
        let all = || consumer.partitions().map(|partition| (partition, self.default)).collect();
        let wanted: Offsets = self.chosen.clone().unwrap_or_else(all);
        // Each is asked about, which shows that it exists.
        let mut found = consumer
            .offsets(&wanted.iter().map(|(partition, offset)| (*partition, END.min(*offset))).collect())
            .await?;
        found.extend(wanted.into_iter().filter(|(_, offset)| *offset >= 0));
        Ok(found)
    }
}

fn offset(text: &str) -> Option<i64> {
    match text.trim().to_uppercase().as_str() {
        "OFFSET_BEGINNING" => Some(BEGINNING),
        "OFFSET_END" => Some(END),
        number => number.parse().ok().filter(|offset| *offset >= 0),
    }
}
