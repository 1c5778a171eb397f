//! Workers and warehouses, as statements see them.

use std::net::SocketAddr;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use hydrofoil_cluster::{Coordinator, NodeStatus, Token, Warehouse};
use hydrofoil_conf::{DEFAULT_WAREHOUSE, Error, ErrorKind, Result, TimeZone};
use hydrofoil_mv::check_name;
use hydrofoil_storage::{StorageVolume, Transaction};

use crate::Instance;
use crate::forwarding::ForFollowers;
use crate::listing::{NUMBER, TIME, row, schema, table};
use crate::system::columns;

impl Instance {
    /// Listens for workers and other coordinators until the instance is closed, and gives the address.
    pub async fn take_workers(self: &Arc<Self>, port: u16, token: &Token) -> Result<SocketAddr> {
        let (address, metadata) = ((self.config.bind, port).into(), Arc::clone(self.storage.metadata()));
        let leader = metadata.is_shared().then(|| Arc::new(ForFollowers(Arc::clone(self))) as _);
        let coordinator =
            Coordinator::listen(address, (token, &self.config), metadata, leader, self.closing.clone()).await?;
        coordinator.take_queries_of(&self.engine);
        self.storage.volumes().use_workers(coordinator.clone());
        Ok(self.coordinator.get_or_init(|| coordinator).address())
    }

    pub(crate) async fn create_warehouse(
        &self,
        name: &str,
        if_not_exists: bool,
        comment: Option<String>,
    ) -> Result<()> {
        check_name(name)?;
        let warehouse = Warehouse { comment };
        let create = |transaction: &mut Transaction| match Warehouse::exists(&transaction.snapshot(), name) {
            true if if_not_exists => Ok(()),
            true => Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("warehouse `{name}` already exists; drop it first, or add IF NOT EXISTS"),
            )),
            false => transaction.put(name, &warehouse),
        };
        self.storage.metadata().update(create).await
    }

    pub(crate) async fn drop_warehouse(&self, name: &str, if_exists: bool) -> Result<()> {
        if name == DEFAULT_WAREHOUSE {
            return Err(Error::invalid(format!("{DEFAULT_WAREHOUSE} cannot be dropped; stop its workers instead")));
        }
        if self.nodes().iter().any(|node| node.is_alive && node.heartbeat.warehouse == name) {
            return Err(Error::invalid(format!("warehouse `{name}` has workers; stop them first")));
        }
        for volume in StorageVolume::all(&self.storage.metadata().snapshot())? {
            if volume.address.replica_settings()?.is_some_and(|settings| settings.warehouse == name) {
                let volume = &volume.name;
                return Err(Error::invalid(format!(
                    "storage volume `{volume}` is in warehouse `{name}`; drop it first"
                )));
            }
        }
        let drop = |transaction: &mut Transaction| match Warehouse::require(&transaction.snapshot(), name) {
            Err(_) if if_exists => Ok(()),
            found => found.map(|()| transaction.delete::<Warehouse>(name)),
        };
        self.storage.metadata().update(drop).await
    }

    pub(crate) fn show_warehouses(&self) -> Result<RecordBatch> {
        let (snapshot, nodes) = (self.storage.metadata().snapshot(), self.nodes());
        let created = snapshot.list::<Warehouse>("")?.into_iter().map(|(name, it)| (name, it.comment.clone()));
        let row = |(name, comment): (&str, Option<String>)| {
            let own = || nodes.iter().filter(|node| node.is_alive && node.heartbeat.warehouse == name);
            let (queue, tasks) = (self.engine.queue(name), own().map(|node| node.heartbeat.running_tasks).sum::<u64>());
            row![name, own().count() as u64, queue.running as u64, queue.waiting as u64, tasks, comment]
        };
        let rows: Vec<_> = [(DEFAULT_WAREHOUSE, None)].into_iter().chain(created).map(row).collect();
        let columns = columns! { Name NodeCount:NUMBER RunningSql:NUMBER QueuedSql:NUMBER RunningTasks:NUMBER Comment };
        table(schema(columns), &rows)
    }

    pub(crate) fn show_compute_nodes(&self, zone: &TimeZone) -> Result<RecordBatch> {
        let columns = columns! {
            ComputeNodeId:NUMBER IP HeartbeatPort:NUMBER WarehouseName Alive SystemDecommissioned LastHeartbeat:TIME
            Version CpuCores:NUMBER MemLimitBytes:NUMBER MemReservedBytes:NUMBER RunningTasks:NUMBER
            FinishedTasks:NUMBER RowsRead:NUMBER BytesReceived:NUMBER DecodedHitBytes:NUMBER DecodedMissBytes:NUMBER
            CacheHitBytes:NUMBER CacheMissBytes:NUMBER RowsWritten:NUMBER BytesWritten:NUMBER KeepsFiles
        };
        let row = |NodeStatus { heartbeat: node, is_alive, heard_at, work }: NodeStatus| {
            row![
                node.id,
                node.url.host_str(),
                node.url.port_or_known_default().map(u64::from),
                node.warehouse,
                is_alive.to_string(),
                node.is_draining.to_string(),
                zone.wall_clock(heard_at),
                node.release,
                node.cores as u64,
                node.memory_limit_bytes,
                node.reserved_bytes,
                node.running_tasks,
                work.tasks,
                work.rows_read,
                work.bytes_received,
                work.cache.decoded_hit_bytes,
                work.cache.decoded_miss_bytes,
                work.cache.cache_hit_bytes,
                work.cache.cache_miss_bytes,
                work.rows_written,
                work.bytes_written,
                node.keeps_files.to_string(),
            ]
        };
        table(schema(columns), &Vec::from_iter(self.nodes().into_iter().map(row)))
    }

    fn nodes(&self) -> Vec<NodeStatus> {
        self.coordinator.get().map(|coordinator| coordinator.nodes()).unwrap_or_default()
    }
}
