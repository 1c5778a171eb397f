//! SHOW and DESC of native tables.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use hydrofoil_conf::{DEFAULT_CATALOG, Result};
use hydrofoil_mv::Database;
use hydrofoil_sql::ObjectName;
use hydrofoil_storage::{Column, Model, Partition, Segment, Snapshot, partition_key};
use hydrofoil_tables::Table;

use crate::Session;
use crate::listing::{NUMBER, Row, TEXT, TIME, row, schema, table as listing, text_table};

/// As StarRocks spells it in listings.
pub(crate) fn model_name(model: Model) -> &'static str {
    match model {
        Model::Duplicate => "DUP_KEYS",
        Model::Aggregate => "AGG_KEYS",
        Model::Unique => "UNIQUE_KEYS",
        Model::Primary => "PRIMARY_KEYS",
    }
}

pub(crate) fn extra(table: &Table, column: &Column) -> String {
    let filter = table.definition.bloom_filter_columns.contains(&column.id).then_some("BLOOM_FILTER");
    let computed = column.default.as_ref().filter(|_| column.is_computed()).map(ToString::to_string);
    let aggregation = column.aggregation.map(|aggregation| aggregation.name());
    Vec::from_iter([aggregation, filter, computed.as_deref()].into_iter().flatten()).join(",")
}

/// In the columns of SHOW FULL COLUMNS.
pub(crate) fn column_rows(table: &Table) -> Vec<Row> {
    let described = |column: &Column| {
        row![
            &column.name,
            column.column_type.to_string(),
            None::<&str>,
            if column.is_not_null { "NO" } else { "YES" },
            table.definition.key.contains(&column.id).to_string(),
            column.shown_default(),
            extra(table, column),
            "",
            column.comment.as_deref().unwrap_or_default(),
        ]
    };
    table.columns().iter().map(described).collect()
}

/// `DESC table ALL`
pub(crate) fn all_columns(table: &Table, snapshot: &Snapshot) -> Result<RecordBatch> {
    let entry = |(index, full): (usize, Row)| {
        let head = if index == 0 { row![table.name.shown(), model_name(table.definition.model)] } else { row!["", ""] };
        head.into_iter().chain([0, 1, 3, 4, 5, 6].map(|column| full[column].clone())).collect()
    };
    let mut rows: Vec<Row> = column_rows(table).into_iter().enumerate().map(entry).collect();
    rows.extend(crate::show_rollups::column_rows(table, snapshot)?);
    text_table(&["IndexName", "IndexKeysType", "Field", "Type", "Null", "Key", "Default", "Extra"], &rows)
}

/// In the columns of SHOW INDEX.
pub(crate) fn index_rows(table: &Table) -> Vec<Row> {
    let indexes = table.definition.bitmap_indexes.iter().map(|index| {
        let (name, column) =
            (format!("{}.{}", table.name.database, table.name.shown()), table.names(&[index.column]).concat());
        row![
            name,
            "",
            &index.name,
            "",
            column,
            "",
            "",
            "",
            "",
            "",
            "BITMAP",
            index.comment.as_deref().unwrap_or_default()
        ]
    });
    indexes.collect()
}

pub(crate) struct ListedPartition {
    /// A declared partition's id; the others are numbered in order.
    pub id: u64,
    pub name: String,
    /// What follows VALUES in its definition, or would.
    pub holds: String,
    /// `None` while it has no rows.
    stored: Option<Arc<Partition>>,
}

impl ListedPartition {
    pub fn all(table: &Table, snapshot: &Snapshot) -> Result<Vec<Self>> {
        let mut stored: BTreeMap<_, _> = table.definition.partitions(snapshot)?.into_iter().collect();
        let listed = (1..).zip(table.partitions(snapshot)?).map(|(number, (name, values))| Self {
            id: table.definition.partitioning.declared_with(&values).map_or(number, |declared| declared.id as u64),
            name,
            holds: table.partition_text(&values),
            stored: stored.remove(partition_key(&values).as_str()),
        });
        Ok(listed.collect())
    }

    pub fn segments(&self) -> impl Iterator<Item = &Segment> + Clone {
        self.stored.iter().flat_map(|partition| &partition.segments)
    }

    /// Those that hold its rows, with commas between them. There is more than one while it moves.
    pub fn volumes(&self, snapshot: &Snapshot) -> Result<Option<String>> {
        let ids = BTreeSet::from_iter(self.segments().map(Segment::volume));
        let names = ids.into_iter().map(|id| id.name(snapshot)).collect::<Result<Vec<_>>>()?;
        Ok((!names.is_empty()).then(|| names.join(", ")))
    }

    fn version(&self) -> u64 {
        self.stored.as_ref().map_or(0, |partition| partition.version)
    }
}

/// The rows, and the bytes on disk.
pub(crate) fn size<'a>(segments: impl Iterator<Item = &'a Segment>) -> (u64, u64) {
    segments.fold((0, 0), |(rows, bytes), segment| {
        (rows + segment.live_rows(), bytes + segment.bytes + segment.index_bytes)
    })
}

pub(crate) fn partitions(table: &Table, snapshot: &Snapshot) -> Result<RecordBatch> {
    let definition = &table.definition;
    let entry = |partition: &ListedPartition| {
        let (rows, bytes) = size(partition.segments());
        row![
            partition.id,
            &partition.name,
            partition.version(),
            "NORMAL",
            table.names(&definition.partitioning.columns()).join(", "),
            &partition.holds,
            table.names(&definition.distribution.hash_key).join(", "),
            u64::from(definition.distribution.buckets),
            1,
            bytes,
            rows,
        ]
    };
    let columns = [
        ("PartitionId", NUMBER),
        ("PartitionName", TEXT),
        ("VisibleVersion", NUMBER),
        ("State", TEXT),
        ("PartitionKey", TEXT),
        ("Range", TEXT),
        ("DistributionKey", TEXT),
        ("Buckets", NUMBER),
        ("ReplicationNum", NUMBER),
        ("DataSize", NUMBER),
        ("RowCount", NUMBER),
    ];
    listing(schema(&columns), &ListedPartition::all(table, snapshot)?.iter().map(entry).collect::<Vec<_>>())
}

/// With no `names`, those of every partition.
pub(crate) fn tablets(table: &Table, names: &[String], snapshot: &Snapshot) -> Result<RecordBatch> {
    const IDS_PER_PARTITION: u64 = 10_000;
    table.partitions_named(snapshot, names)?;
    let mut rows = Vec::new();
    for partition in ListedPartition::all(table, snapshot)? {
        if !names.is_empty() && !names.iter().any(|name| table.is_partition_called(&partition.name, name)) {
            continue;
        }
        for bucket in 0..table.definition.distribution.buckets {
            let segments = partition.segments().filter(|segment| segment.bucket == bucket);
            let (count, (live_rows, bytes), bucket) =
                (segments.clone().count() as u64, size(segments), u64::from(bucket));
            let id = partition.id * IDS_PER_PARTITION + bucket;
            rows.push(row![id, &partition.name, bucket, partition.version(), bytes, live_rows, "NORMAL", count]);
        }
    }
    let columns = [
        ("TabletId", NUMBER),
        ("PartitionName", TEXT),
        ("Bucket", NUMBER),
        ("Version", NUMBER),
        ("DataSize", NUMBER),
        ("RowCount", NUMBER),
        ("State", TEXT),
        ("VersionCount", NUMBER),
    ];
    listing(schema(&columns), &rows)
}

impl Session {
    /// `SHOW ALTER TABLE COLUMN`. A change is listed once its statement has returned.
    pub(crate) fn schema_changes(&self, database: Option<&ObjectName>) -> Result<RecordBatch> {
        let (snapshot, (catalog, database)) =
            (self.instance.storage.metadata().snapshot(), self.scope.database(database)?);
        if catalog == DEFAULT_CATALOG {
            Database::require(&snapshot, &database)?;
        }
        let (zone, mut rows) = (self.variables.time_zone(), BTreeMap::new());
        let time = |at| chrono::SubsecRound::trunc_subsecs(zone.wall_clock(at), 0);
        for table in Table::all(&snapshot)?
            .iter()
            .filter(|table| table.name.catalog == catalog && table.name.database == database)
        {
            for change in table.schema_changes(&snapshot)? {
                let (name, id, started, finished) =
                    (&table.name.table, table.id(), time(change.started), time(change.finished));
                let listed =
                    row![change.id, name, started, finished, name, id, id, "", change.id, "FINISHED", "", "100%", 0];
                rows.insert(change.id, listed);
            }
        }
        let columns = [
            ("JobId", NUMBER),
            ("TableName", TEXT),
            ("CreateTime", TIME),
            ("FinishTime", TIME),
            ("IndexName", TEXT),
            ("IndexId", NUMBER),
            ("OriginIndexId", NUMBER),
            ("SchemaVersion", TEXT),
            ("TransactionId", NUMBER),
            ("State", TEXT),
            ("Msg", TEXT),
            ("Progress", TEXT),
            ("Timeout", NUMBER),
        ];
        listing(schema(&columns), &rows.into_values().collect::<Vec<_>>())
    }
}
