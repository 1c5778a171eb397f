//! A consumer of one topic, which reads committed records only. It joins no group: its caller keeps the offsets.
//!
//! An error of the kind `External` may pass by itself. After any error, make a new consumer.

mod connection;
mod scram;
mod settings;

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::{Buf, Bytes};
use futures::future::try_join_all;
use hydrofoil_conf::{Error, Result};
use kafka_protocol::error::{ParseResponseErrorCode, ResponseError};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{FetchRequest, ListOffsetsRequest, MetadataRequest, TopicName};
use kafka_protocol::protocol::StrBytes;
use kafka_protocol::records::RecordBatchDecoder;

use self::connection::{Connection, Request};
use self::settings::Address;
pub use self::settings::Settings;

const READ_COMMITTED: i8 = 1;
const FETCHED_BYTES: i32 = 8 << 20;
const FETCHED_PARTITION_BYTES: i32 = 4 << 20;

/// In place of a time, for [`Consumer::offsets`].
pub const BEGINNING: i64 = -2;
pub const END: i64 = -1;

/// For each partition, the offset to read next.
pub type Offsets = BTreeMap<i32, i64>;

pub struct Consumer {
    settings: Settings,
    /// `None` for a partition that has none just now.
    leaders: BTreeMap<i32, Option<Address>>,
    connections: HashMap<Address, Connection>,
    fetches: usize,
}

pub struct Fetched {
    pub partition: i32,
    /// With their offsets. Tombstones are left out.
    pub messages: Vec<(i64, Bytes)>,
    pub next: i64,
    /// Where the committed records ended.
    pub end: i64,
}

impl Consumer {
    pub async fn connect(settings: Settings) -> Result<Self> {
        let mut consumer = Self { settings, leaders: BTreeMap::new(), connections: HashMap::new(), fetches: 0 };
        consumer.find_leaders().await?;
        Ok(consumer)
    }

    pub fn partitions(&self) -> impl Iterator<Item = i32> {
        self.leaders.keys().copied()
    }

    pub async fn find_leaders(&mut self) -> Result<()> {
        let topic = MetadataRequestTopic::default().with_name(Some(self.topic()));
        let request = MetadataRequest::default().with_topics(Some(vec![topic])).with_allow_auto_topic_creation(false);
        let mut reply = Err(Error::internal("no broker is listed"));
        let known = self.leaders.values().flatten().chain(&self.settings.brokers);
        let mut tried = HashSet::new();
        for address in known.filter(|address| tried.insert(*address)).cloned().collect::<Vec<_>>() {
            reply = self.call_each([(address, request.clone())]).await;
            if reply.is_ok() {
                break;
            }
        }
        let reply = reply?.remove(0);
        let address = |id| {
            let broker = reply.brokers.iter().find(|broker| broker.node_id == id)?;
            Some(Address { host: broker.host.to_string(), port: broker.port.try_into().ok()? })
        };
        for topic in &reply.topics {
            self.check(topic.error_code, None)?;
            self.leaders =
                topic.partitions.iter().map(|part| (part.partition_index, address(part.leader_id))).collect();
        }
        Ok(())
    }

    /// `places` holds [`BEGINNING`] or [`END`] for each partition.
    pub async fn offsets(&mut self, places: &Offsets) -> Result<Offsets> {
        let request = |(address, places): (Address, Vec<(i32, i64)>)| {
            let partition =
                |(index, at)| ListOffsetsPartition::default().with_partition_index(index).with_timestamp(at);
            let topic = ListOffsetsTopic::default().with_name(self.topic());
            let request =
                ListOffsetsRequest::default().with_replica_id((-1).into()).with_isolation_level(READ_COMMITTED);
            (address, request.with_topics(vec![topic.with_partitions(places.into_iter().map(partition).collect())]))
        };
        let requests: Vec<_> = self.by_leader(places)?.into_iter().map(request).collect();
        let replies = self.call_each(requests).await?;
        let partitions = replies.iter().flat_map(|reply| &reply.topics).flat_map(|topic| &topic.partitions);
        partitions
            .map(|part| {
                self.check(part.error_code, Some(part.partition_index)).map(|()| (part.partition_index, part.offset))
            })
            .collect()
    }

    /// It does not wait for records, since an idle broker would then hold up the others.
    pub async fn fetch(&mut self, offsets: &Offsets) -> Result<Vec<Fetched>> {
        self.fetches += 1;
        let request = |(address, mut places): (Address, Vec<(i32, i64)>)| {
            // The first partitions can fill the reply, so they take turns.
            let turn = self.fetches % places.len();
            places.rotate_left(turn);
            let partition = |(index, offset)| {
                let partition = FetchPartition::default().with_partition(index).with_fetch_offset(offset);
                partition.with_partition_max_bytes(FETCHED_PARTITION_BYTES)
            };
            let topic = FetchTopic::default().with_topic(self.topic());
            let request = FetchRequest::default()
                .with_max_bytes(FETCHED_BYTES)
                .with_isolation_level(READ_COMMITTED)
                .with_topics(vec![topic.with_partitions(places.into_iter().map(partition).collect())]);
            (address, request)
        };
        let requests: Vec<_> = self.by_leader(offsets)?.into_iter().map(request).collect();
        let mut fetched = Vec::new();
        for reply in self.call_each(requests).await? {
            self.check(reply.error_code, None)?;
            for part in reply.responses.into_iter().flat_map(|topic| topic.partitions) {
                let partition = part.partition_index;
                let Some(&offset) = offsets.get(&partition) else { continue };
                if part.error_code.err() == Some(ResponseError::OffsetOutOfRange) {
                    return Err(self.out_of_range(partition, offset).await?);
                }
                self.check(part.error_code, Some(partition))?;
                let decoded = tokio::task::spawn_blocking(move || committed(part, offset)).await;
                fetched.push(
                    decoded.map_err(Error::internal)?.map_err(|error| error.context(self.place(Some(partition))))?,
                );
            }
        }
        Ok(fetched)
    }

    async fn out_of_range(&mut self, partition: i32, offset: i64) -> Result<Error> {
        let mut ends = Vec::new();
        for place in [BEGINNING, END] {
            ends.extend(self.offsets(&[(partition, place)].into()).await?.values().map(i64::to_string));
        }
        Ok(Error::invalid(format!(
            "{}: offset {offset} is out of range, which is {}; choose another with ALTER ROUTINE LOAD ... FROM KAFKA \
             (\"kafka_partitions\" = \"{partition}\", \"kafka_offsets\" = \"OFFSET_BEGINNING\")",
            self.place(Some(partition)),
            ends.join(" to ")
        )))
    }

    fn by_leader(&self, offsets: &Offsets) -> Result<BTreeMap<Address, Vec<(i32, i64)>>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (&partition, &offset) in offsets {
            let place = || self.place(Some(partition));
            let leader = self.leaders.get(&partition);
            let leader = leader
                .ok_or_else(|| Error::invalid(format!("{} does not exist; check \"kafka_partitions\"", place())))?;
            let leader = leader
                .clone()
                .ok_or_else(|| Error::external(format!("{} has no leader; check the brokers", place())))?;
            groups.entry(leader).or_default().push((partition, offset));
        }
        Ok(groups)
    }

    /// A connection is kept only if its call ends well.
    async fn call_each<R: Request>(
        &mut self,
        requests: impl IntoIterator<Item = (Address, R)>,
    ) -> Result<Vec<R::Response>> {
        let (settings, mut calls) = (&self.settings, Vec::new());
        for (address, request) in requests {
            let open = self.connections.remove(&address);
            calls.push(async move {
                let mut connection = match open {
                    Some(connection) => connection,
                    None => Connection::open(&address, settings).await?,
                };
                let reply = connection.call(&request).await?;
                Ok::<_, Error>(((address, connection), reply))
            });
        }
        let (connections, replies): (Vec<_>, _) = try_join_all(calls).await?.into_iter().unzip();
        self.connections.extend(connections);
        Ok(replies)
    }

    fn check(&self, code: i16, partition: Option<i32>) -> Result<()> {
        let Some(refusal) = code.err() else { return Ok(()) };
        let message =
            format!("{}: the broker says {refusal}; check \"kafka_topic\" and the broker", self.place(partition));
        Err(if refusal.is_retriable() { Error::external(message) } else { Error::invalid(message) })
    }

    fn place(&self, partition: Option<i32>) -> String {
        let partition = partition.map(|index| format!("partition {index} of ")).unwrap_or_default();
        format!("{partition}topic `{}`", self.settings.topic)
    }

    fn topic(&self) -> TopicName {
        StrBytes::from_string(self.settings.topic.clone()).into()
    }
}

/// The broker sends whole batches, aborted ones too, and lists the aborted transactions beside them.
fn committed(part: PartitionData, offset: i64) -> Result<Fetched> {
    const LENGTH_AT: usize = 8;
    const LAST_DELTA_AT: usize = 23;
    let mut aborted = part.aborted_transactions.unwrap_or_default();
    aborted.sort_by_key(|transaction| transaction.first_offset);
    let (mut aborted, mut aborting) = (aborted.into_iter().peekable(), HashSet::new());
    let (mut bytes, mut messages, mut next) = (part.records.unwrap_or_default(), Vec::new(), offset);
    // The last batch may be cut short.
    while let Some(mut length) = bytes.get(LENGTH_AT..LENGTH_AT + 4) {
        let length = LENGTH_AT + 4 + length.get_u32() as usize;
        if length > bytes.len() {
            break;
        }
        let batch = bytes.split_to(length);
        let records = RecordBatchDecoder::decode(&mut batch.clone()).map_err(|cause| {
            Error::invalid(format!(
                "cannot read the records at offset {next}: {cause}; set \"kafka_offsets\" past them"
            ))
        })?;
        // Compaction may have removed a batch's last records.
        let last = (&batch[..]).get_i64().saturating_add((&batch[LAST_DELTA_AT..]).get_i32().into());
        while let Some(transaction) = aborted.next_if(|transaction| transaction.first_offset <= last) {
            aborting.insert(transaction.producer_id.0);
        }
        for record in records.records {
            if record.control {
                // Its key is a version and a type, which is 0 for an abort.
                if record.key.is_some_and(|key| key.get(2..4) == Some(&[0, 0])) {
                    aborting.remove(&record.producer_id);
                }
            } else if record.offset >= offset && !(record.transactional && aborting.contains(&record.producer_id)) {
                messages.extend(record.value.map(|value| (record.offset, value)));
            }
        }
        next = next.max(last.saturating_add(1));
    }
    Ok(Fetched { partition: part.partition_index, messages, next, end: part.last_stable_offset })
}
