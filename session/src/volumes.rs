//! Creates, alters, drops and lists storage volumes.

use std::sync::Arc;
use std::time::SystemTime;

use datafusion::arrow::array::RecordBatch;
use hydrofoil_catalog::{Replicas, VolumeAddress, masked};
use hydrofoil_cluster::Warehouse;
use hydrofoil_conf::{DEFAULT_CATALOG, Error, ErrorKind, Properties, PropertyReader, Result, TableName};
use hydrofoil_mv::{Database, Object, check_name};
use hydrofoil_sql::{CreateVolume, VolumeAction, VolumeStatement};
use hydrofoil_storage::{NativeTable, Snapshot, StorageVolume, Transaction, VolumeId};

use crate::Instance;
use crate::listing::{row, text_table};

const ENABLED: &str = "enabled";
pub(crate) const DROPPED_TABLE_ADVICE: &str = "wait a day, or RECOVER that and drop it with FORCE";

impl Instance {
    pub(crate) async fn change_volume(&self, VolumeStatement { name, action }: VolumeStatement) -> Result<()> {
        let metadata = self.storage.metadata();
        let (verb, outcome) = match action {
            VolumeAction::Alter { if_exists: true, .. } | VolumeAction::Drop { if_exists: true }
                if !StorageVolume::exists(&metadata.snapshot(), &name)? =>
            {
                return Ok(());
            }
            VolumeAction::Create(create) => ("create", self.create_volume(&name, create).await),
            VolumeAction::Alter { comment, properties, .. } => {
                ("alter", self.alter_volume(&name, comment, properties).await)
            }
            VolumeAction::Drop { .. } => ("drop", metadata.update(|transaction| drop_volume(transaction, &name)).await),
            VolumeAction::SetDefault => {
                return metadata.update(|transaction| StorageVolume::set_default(transaction, &name)).await;
            }
        };
        outcome.map_err(|error| error.context(format_args!("cannot {verb} storage volume `{name}`")))
    }

    pub(crate) fn describe_volume(&self, name: &str) -> Result<RecordBatch> {
        let snapshot = self.storage.metadata().snapshot();
        let is_default = (StorageVolume::default_name(&snapshot)? == name).to_string();
        let described = match StorageVolume::named(&snapshot, name)?.as_deref() {
            Some(StorageVolume { kind, address, is_enabled, comment, .. }) => {
                let properties = serde_json::to_string(&masked(&address.properties)).map_err(Error::internal)?;
                let comment = comment.as_deref().unwrap_or_default();
                row![name, kind, is_default, &address.location, properties, is_enabled.to_string(), comment]
            }
            None => {
                let location = format!("file://{}", self.storage.volumes().builtin_folder().display());
                row![name, "LOCAL", is_default, location, "{}", "true", "The data directory"]
            }
        };
        text_table(&["Name", "Type", "IsDefault", "Location", "Params", "Enabled", "Comment"], &[described])
    }

    /// One that cannot be written to is not stored.
    async fn create_volume(&self, name: &str, create: CreateVolume) -> Result<()> {
        let CreateVolume { if_not_exists, kind, location, comment, mut properties } = create;
        let (metadata, volumes, own_name) = (self.storage.metadata(), self.storage.volumes(), name.to_owned());
        check_name(name)?;
        let require_free = move |snapshot: &Snapshot| match StorageVolume::exists(snapshot, &own_name)? {
            true => Err(Error::new(ErrorKind::AlreadyExists, "it already exists; drop it first, or add IF NOT EXISTS")),
            false => Ok(()),
        };
        let created = async {
            require_free(&metadata.snapshot())?;
            let is_enabled = take_enabled(&mut properties)?.unwrap_or(true);
            let location = location.unwrap_or_else(|| Replicas::LOCATION.to_owned());
            let address = VolumeAddress { location, folder: volumes.unused_folder(), properties };
            self.check_address(&address, kind)?;
            if kind == "LOCAL" && metadata.is_shared() {
                return Err(Error::invalid(
                    "other coordinators cannot read a LOCAL volume; use TYPE = S3, HDFS or WORKERS",
                ));
            }
            volumes.prepare(&address).await?;
            let (name, kind) = (name.to_owned(), kind.to_owned());
            let volume =
                StorageVolume { id: VolumeId::BUILTIN, name, kind, address, is_enabled, comment, dropped: None };
            let store = |transaction: &mut Transaction| {
                transaction.require(require_free.clone());
                StorageVolume { id: VolumeId(transaction.snapshot().unused_id()), ..volume.clone() }.save(transaction)
            };
            metadata.update(store).await
        };
        created
            .await
            .or_else(|error| if if_not_exists && error.kind == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
    }

    fn check_address(&self, address: &VolumeAddress, kind: &str) -> Result<()> {
        address.check(kind, self.storage.path())?;
        let snapshot = self.storage.metadata().snapshot();
        address.replica_settings()?.map_or(Ok(()), |settings| Warehouse::require(&snapshot, &settings.warehouse))
    }

    async fn alter_volume(&self, name: &str, comment: Option<String>, mut properties: Properties) -> Result<()> {
        let mut transaction = Transaction::new(self.storage.metadata().snapshot());
        let mut volume = changeable(&transaction.snapshot(), name)?;
        volume.comment = comment.or(volume.comment);
        volume.is_enabled = take_enabled(&mut properties)?.unwrap_or(volume.is_enabled);
        if !properties.is_empty() {
            volume.address.properties.extend(properties);
            volume.address.properties.retain(|_, value| !value.is_empty());
            self.check_address(&volume.address, &volume.kind)?;
            let recognized = self.storage.volumes().recognize(&volume.address).await;
            recognized.map_err(|error| error.context("the new properties must lead to its files"))?;
        }
        if !volume.is_enabled {
            let name = name.to_owned();
            transaction.require(move |newest| require_not_default(newest, &name));
        }
        volume.save(&mut transaction)?;
        self.storage.metadata().commit(transaction).await
    }
}

fn drop_volume(transaction: &mut Transaction, name: &str) -> Result<()> {
    let volume = StorageVolume { dropped: Some(SystemTime::now()), ..changeable(&transaction.snapshot(), name)? };
    volume.save(transaction)?;
    transaction.require(move |newest| require_unused(newest, &volume));
    Ok(())
}

fn changeable(snapshot: &Snapshot, name: &str) -> Result<StorageVolume> {
    let volume = StorageVolume::named(snapshot, name)?.map(Arc::unwrap_or_clone);
    volume.ok_or_else(|| Error::invalid("it is the data directory; create another volume, and make that the default"))
}

/// Leaves the properties of the store.
fn take_enabled(properties: &mut Properties) -> Result<Option<bool>> {
    let is_enabled = PropertyReader::new(properties).flag(ENABLED)?;
    properties.remove(ENABLED);
    Ok(is_enabled)
}

fn require_not_default(snapshot: &Snapshot, name: &str) -> Result<()> {
    match StorageVolume::default_name(snapshot)? == name {
        true => Err(Error::invalid("it is the default; SET another AS DEFAULT STORAGE VOLUME first")),
        false => Ok(()),
    }
}

fn require_unused(snapshot: &Snapshot, volume: &StorageVolume) -> Result<()> {
    require_not_default(snapshot, &volume.name)?;
    let databases = snapshot.list::<Database>("")?;
    if let Some((name, _)) = databases.iter().find(|(_, own)| own.storage_volume.as_ref() == Some(&volume.name)) {
        return Err(Error::invalid(format!("database `{name}` uses it; drop that, or set its \"storage_volume\"")));
    }
    let tables = snapshot.list::<NativeTable>("")?;
    let named_by = tables.iter().find(|(_, table)| table.tiers.volumes().any(|id| id == volume.id));
    let (id, reason) = match (named_by, volume.id.table_with_files(snapshot)?) {
        (Some((_, table)), _) => (table.id, "uses it; drop that, or give it another volume"),
        (_, Some(id)) => (
            id,
            "still has files there; move them with ALTER TABLE ... COMPACT, or for a view REFRESH ... FORCE, and \
             refresh the views that read it",
        ),
        _ => return Ok(()),
    };
    Err(Error::invalid(match name_of_table(snapshot, id)? {
        Some(name) => format!("`{name}` {reason}"),
        None => format!("a table of a dropped database uses it; {DROPPED_TABLE_ADVICE}"),
    }))
}

/// Of a table or materialized view. `None` for one of a dropped database.
pub(crate) fn name_of_table(snapshot: &Snapshot, id: u64) -> Result<Option<TableName>> {
    let objects = snapshot.list::<Object>("")?;
    let has_id = |object: &Object| matches!(object, Object::Table(own) | Object::Materialized(own) if *own == id);
    let found = objects.iter().find(|(_, object)| has_id(object)).and_then(|(key, _)| Object::split_key(key));
    Ok(found.map(|(database, name)| TableName::new(DEFAULT_CATALOG, database, name)))
}
