//! Timelines and logs written by hand, in the layouts that Hudi writes. Planning never opens a base file.

use std::fs;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use parquet::arrow::ArrowWriter;
use serde_json::json;

use super::config::Config;
use super::partition::constants;
use super::schema::Columns;
use crate::tests::Warehouse;
use crate::{Datum, FileFormat, Predicate, Reach, Split};

const SCHEMA: &str = r#"{"type": "record", "name": "t", "fields": [{"name": "id", "type": ["int", "null"]},
    {"name": "city", "type": "string"}, {"name": "at", "type": {"type": "long", "logicalType": "timestamp-micros"}}]}"#;
const COPY_ON_WRITE: &str = "hoodie.table.type=COPY_ON_WRITE\nhoodie.table.version=6\n";
const LOGS_V6: &str = "hoodie.table.type=MERGE_ON_READ\nhoodie.table.version=6\n";
const LOGS_V9: &str =
    "hoodie.table.type=MERGE_ON_READ\nhoodie.table.version=9\nhoodie.record.merge.mode=COMMIT_TIME_ORDERING\n";

mod history;

struct Table(Warehouse);

impl Table {
    async fn new(properties: &str) -> Self {
        let table = Self(Warehouse::new().await);
        table.write(".hoodie/hoodie.properties", properties);
        table.write(".hoodie_partition_metadata", "partitionDepth=0");
        table
    }

    fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        self.0.write(&format!("db/t/{path}"), content);
    }

    fn remove(&self, path: &str) {
        fs::remove_file(self.0.path(&format!("db/t/{path}"))).unwrap();
    }

    /// Writes the files, and then the timeline's file `name` that lists them.
    fn commit(&self, name: &str, files: &[(&str, &[u8])]) {
        files.iter().for_each(|(path, content)| self.write(path, content));
        let stats = files.iter().map(|(path, content)| json!({"path": path, "totalWriteBytes": content.len()}));
        let metadata =
            json!({"partitionToWriteStats": {"": stats.collect::<Vec<_>>()}, "extraMetadata": {"schema": SCHEMA}});
        self.write(&format!(".hoodie/{name}"), metadata.to_string());
    }

    async fn slices(&self, table: &str) -> Vec<String> {
        let splits = self.0.pin_settled(table).await.splits(&Predicate::Always).await.unwrap();
        splits.iter().map(|split| describe(split)).collect()
    }
}

/// Its base file's name and the log of each block.
fn describe(split: &Split) -> String {
    let mut files = vec![&split.file];
    if let FileFormat::HudiSlice(slice) = &split.format {
        files.truncate(slice.has_base.into());
        files.extend(slice.blocks.iter().map(|block| &block.file));
    }
    files.iter().filter_map(|file| file.path.rsplit('/').next()).collect::<Vec<_>>().join(" ")
}

fn block(block_type: u32, header: &[(u32, &str)], content: &[u8]) -> Vec<u8> {
    let mut body = [1, block_type, header.len() as u32].map(u32::to_be_bytes).concat();
    for (key, value) in header {
        body.extend([*key, value.len() as u32].map(u32::to_be_bytes).concat());
        body.extend(value.bytes());
    }
    body.extend([&(content.len() as u64).to_be_bytes(), content, &[0; 4]].concat());
    let length = body.len() as u64 + 8;
    [&b"#HUDI#"[..], &length.to_be_bytes(), &body, &(length + 6).to_be_bytes()].concat()
}

fn data(instant: &str) -> Vec<u8> {
    block(5, &[(0, instant)], b"PAR1")
}

#[tokio::test]
async fn each_file_group_gives_its_newest_committed_file() {
    let table = Table::new(COPY_ON_WRITE).await;
    table.commit("10.commit", &[("a_0-1-1_10.parquet", b"."), ("b_0-1-1_10.parquet", b".")]);
    table.write(".hoodie/20.inflight", "");
    table.write("a_0-1-1_20.parquet", ".");
    table.commit("30.commit", &[("b_0-1-1_30.parquet", b".")]);
    for stray in ["b_0-1-2_30.parquet", "c_0-1-1_30.parquet", "d_0-1-1_25.parquet", "backup/a_0-1-1_05.parquet"] {
        table.write(stray, ".");
    }
    assert_eq!(table.slices("t").await, ["a_0-1-1_10.parquet", "b_0-1-1_30.parquet"]);

    let before = table.0.pin("t").await.unwrap();
    table.write(".hoodie/35.clean", "");
    assert!(Arc::ptr_eq(&before, &table.0.pin_settled("t").await));
    table.commit("20.commit", &[("a_0-1-1_20.parquet", b".")]);
    assert_ne!(table.0.pin("t").await.unwrap().id().await.unwrap(), before.id().await.unwrap());
    assert_eq!(table.slices("t").await, ["a_0-1-1_20.parquet", "b_0-1-1_30.parquet"]);

    table.write(".hoodie/40.replacecommit.inflight", "");
    assert_eq!(table.slices("t").await.len(), 2);
    table.write(".hoodie/40.replacecommit", json!({"partitionToReplaceFileIds": {"": ["a"], "x": ["b"]}}).to_string());
    assert_eq!(table.slices("t").await, ["b_0-1-1_30.parquet"]);
    table.remove(".hoodie/30.commit");
    assert_eq!(table.slices("t").await, ["b_0-1-1_10.parquet"]);
}

#[tokio::test]
async fn archived_writes_stay_committed() {
    let table = Table::new(COPY_ON_WRITE).await;
    for (instant, id) in [(10, "a"), (20, "b"), (30, "c")] {
        table.commit(&format!("{instant}.commit"), &[(&format!("{id}_0_{instant}.parquet"), b".")]);
    }
    table.write(".hoodie/05.commit.requested", "");
    table.write("failed_0_05.parquet", ".");
    let id = async || table.0.pin_settled("t").await.id().await.unwrap();
    let before = id().await;
    table.write(".hoodie/10.savepoint", "");
    table.remove(".hoodie/20.commit");
    assert_eq!(id().await, before);
    table.remove(".hoodie/10.commit");
    assert_eq!(id().await, before);
    assert_eq!(table.slices("t").await, ["a_0_10.parquet", "b_0_20.parquet", "c_0_30.parquet"]);
}

#[tokio::test]
async fn a_committed_file_that_is_lost_or_cut_is_an_error() {
    let table = Table::new(LOGS_V6).await;
    table.commit("10.deltacommit", &[("a_0_10.parquet", b".")]);
    table.commit("20.deltacommit", &[(".a_10.log.1_0", &data("20"))]);
    table.write(".a_10.log.1_0", &data("20")[..40]);
    assert!(table.0.refusal("t").await.contains("lacks blocks that commit 20 wrote"));
    table.remove(".a_10.log.1_0");
    assert!(table.0.refusal("t").await.contains(".a_10.log.1_0 was committed but is missing"));
    table.commit("30.commit", &[("a_0_30.parquet", b".")]);
    assert_eq!(table.slices("t").await, ["a_0_30.parquet"]);
    table.commit("40.commit", &[("a_0_40.parquet", b".")]);
    table.remove("a_0_40.parquet");
    assert!(table.0.refusal("t").await.contains("a_0_40.parquet was committed but is missing"));
    table.write(".hoodie/50.commit", "{");
    assert!(table.0.refusal("t").await.contains("50.commit as a Hudi commit"));
}

#[tokio::test]
async fn only_whole_committed_blocks_count_and_a_log_may_grow() {
    let table = Table::new(LOGS_V6).await;
    table.commit("20.deltacommit", &[("a_0_05.parquet", b"."), ("b_0_05.parquet", b".")]);
    let rollback = block(0, &[(0, "11"), (1, "10"), (3, "0")], b"");
    let compacted = block(5, &[(0, "14"), (4, "12,13")], b"PAR1");
    let mut log = [data("10"), rollback, data("11")[..30].to_vec(), data("12"), data("13"), compacted].concat();
    table.write(".a_05.log.9_0", &log);
    table.write(".a_05.log.9_0.cdc", data("12"));
    table.write(".b_05.log.1_0", data("30"));
    table.commit("25.deltacommit", &[(".a_05.log.10_0", &data("25"))]);
    let expected = ["a_0_05.parquet .a_05.log.9_0 .a_05.log.9_0 .a_05.log.10_0", "b_0_05.parquet"];
    assert_eq!(table.slices("t").await, expected);
    assert_eq!(table.slices("t_rt").await, expected);
    assert_eq!(table.slices("t_ro").await, ["a_0_05.parquet", "b_0_05.parquet"]);

    let before = table.0.pin("t").await.unwrap();
    log.extend(data("30"));
    table.write(".a_05.log.9_0", &log);
    let splits = before.splits(&Predicate::Always).await.unwrap();
    let FileFormat::HudiSlice(slice) = &splits[0].format else { panic!("{splits:?}") };
    let content = before.files().read(&slice.blocks[1].file, std::slice::from_ref(&slice.blocks[1].content)).await;
    assert_eq!(content.unwrap(), [&b"PAR1"[..]]);
    table.commit("26.deltacommit", &[]);
    assert_eq!(table.0.pin("t").await.unwrap().id().await.unwrap(), before.id().await.unwrap());
    table.commit("30.deltacommit", &[]);
    assert_eq!(table.0.pin("t").await.unwrap().changes_since(&splits, None).await.unwrap().added.len(), 2);
}

#[tokio::test]
async fn a_pending_compaction_keeps_the_logs_on_both_sides() {
    let table = Table::new(LOGS_V6).await;
    table.commit("10.deltacommit", &[("a_0_10.parquet", b"."), (".b_10.log.1", &data("10"))]);
    table.commit("20.deltacommit", &[(".a_10.log.2_0", &data("20"))]);
    table.write(".hoodie/30.compaction.inflight", "");
    table.write("a_0_30.parquet", ".");
    table.commit("40.deltacommit", &[(".a_30.log.1_0", &data("40"))]);
    assert_eq!(table.slices("t").await, [".b_10.log.1", "a_0_10.parquet .a_10.log.2_0 .a_30.log.1_0"]);
    table.commit("30.commit", &[("a_0_30.parquet", b".")]);
    assert_eq!(table.slices("t").await, [".b_10.log.1", "a_0_30.parquet .a_30.log.1_0"]);
    assert_eq!(table.slices("t_ro").await, ["a_0_30.parquet"]);
}

#[tokio::test]
async fn a_log_belongs_to_the_slice_in_which_its_write_completed() {
    let table = Table::new(LOGS_V9).await;
    table.commit("timeline/20_21.deltacommit", &[(".a_20.log.1_0", &data("20"))]);
    table.commit("timeline/25_35.deltacommit", &[(".a_25.log.1_0", &data("25"))]);
    table.commit("timeline/30_40.commit", &[("a_0_30.parquet", b".")]);
    table.write(".hoodie/timeline/50.deltacommit.inflight", "");
    table.write(".a_50.log.1_0", data("50"));
    assert_eq!(table.slices("t").await, ["a_0_30.parquet .a_25.log.1_0"]);

    let column = |times: [&str; 2]| Arc::new(StringArray::from(times.to_vec())) as ArrayRef;
    let columns = [("instantTime", column(["20", "25"])), ("completionTime", column(["21", "35"]))];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    table.write(".hoodie/timeline/history/20_25_0.parquet", writer.into_inner().unwrap());
    table.remove(".hoodie/timeline/20_21.deltacommit");
    table.remove(".hoodie/timeline/25_35.deltacommit");
    assert_eq!(table.slices("t").await, ["a_0_30.parquet .a_25.log.1_0"]);
}

#[tokio::test]
async fn what_cannot_be_read_exactly_is_refused_by_name() {
    let log = ".a_10.log.1_0";
    let none = || ("notes", Vec::new());
    for (property, (path, content), expected, has_readable_base) in [
        ("hoodie.table.version=10", none(), "version 10", false),
        ("hoodie.bootstrap.base.path=s3\\://old", none(), "bootstrapped", false),
        ("hoodie.table.base.file.format=HFILE", none(), "HFILE", false),
        ("hoodie.datasource.write.drop.partition.columns=true", none(), "drop.partition.columns", false),
        ("", ("b_0_05.orc", b".".to_vec()), "ORC", false),
        ("", (".hoodie/.schema/10.schemacommit", b"{}".to_vec()), "schema-on-read", false),
        ("hoodie.compaction.payload.class=com.shop.Payload", none(), "com.shop.Payload", true),
        ("hoodie.record.merge.strategy.id=1234", none(), "custom merger 1234", true),
        ("hoodie.record.merge.mode=CUSTOM", none(), "CUSTOM", true),
        ("hoodie.table.ordering.fields=id,at", none(), "several ordering fields", true),
        ("hoodie.populate.meta.fields=false", none(), "populate.meta.fields", true),
        ("", (log, block(4, &[(0, "10")], b"")), "HFile", true),
        ("", (log, block(1, &[(0, "10")], &[0, 0, 0, 2, 0, 0, 0, 0])), "Kryo", true),
        ("", (log, block(5, &[(0, "10"), (7, "true")], b"")), "name their columns", true),
        ("", (log, block(5, &[(0, "10"), (4, "08,09")], b"")), "compacted blocks", true),
        ("", (log, block(3, &[(0, "10"), (2, SCHEMA)], &[0, 0, 0, 3, 9, 9, 9, 9])), "shorter than its parts", true),
    ] {
        let table = Table::new(&format!("{LOGS_V6}{property}")).await;
        table.commit("10.deltacommit", &[("a_0_10.parquet", b".")]);
        table.write(path, content);
        let message = table.0.refusal("t").await;
        assert!(message.contains(expected) && message.contains("`lake.db.t`"), "{message}");
        assert_eq!(table.0.pin("t_ro").await.is_ok(), has_readable_base, "{expected}");
    }
}

#[test]
fn the_merge_rule_is_that_of_the_release_that_wrote_the_table() {
    let reach = |properties: &str| {
        let config =
            Config::parse(&format!("{LOGS_V6}hoodie.table.precombine.field = \\u0061t\n{properties}")).unwrap();
        config.ordering().unwrap().inspect(|(field, _)| assert_eq!(*field, "at")).map(|(_, reach)| reach)
    };
    let payload = "hoodie.compaction.payload.class=org.apache.hudi.common.model.DefaultHoodieRecordPayload";
    assert_eq!(reach(""), Some(Reach::Logs));
    assert_eq!(reach(payload), Some(Reach::LogsAndUpdates));
    let from_1x = "hoodie.record.merge.strategy.id=00000000-0000-0000-0000-000000000000";
    assert_eq!(reach(&format!("{from_1x}\n{payload}")), Some(Reach::Everything));
    assert_eq!(
        reach(&format!("{from_1x}\n{}", payload.replace("DefaultHoodieRecord", "OverwriteWithLatestAvro"))),
        None
    );
    assert_eq!(reach("hoodie.record.merge.mode=EVENT_TIME_ORDERING"), Some(Reach::Everything));
    assert_eq!(reach("hoodie.record.merge.mode=COMMIT_TIME_ORDERING"), None);
}

#[test]
fn a_folder_gives_a_value_only_if_it_proves_it() {
    let columns = Columns::parse(SCHEMA, false).unwrap();
    let values = |fields: &str, more: &str, folder| {
        let text = format!(
            "{COPY_ON_WRITE}hoodie.table.keygenerator.type=COMPLEX\nhoodie.table.partition.fields={fields}\n{more}"
        );
        constants(&Config::parse(&text).unwrap(), &columns, folder)
    };
    let hive_style = "hoodie.datasource.write.hive_style_partitioning=true";
    let escaped = "hoodie.datasource.write.partitionpath.urlencode=true";
    let formatted = "hoodie.table.keygenerator.class=org.apache.hudi.keygen.TimestampBasedKeyGenerator";
    assert_eq!(values("city,id", hive_style, "city=a=b/id=-7"), [(1, Datum::Text("a=b".into())), (0, Datum::Int(-7))]);
    assert_eq!(values("city", escaped, "a%2Fb"), [(1, Datum::Text("a/b".into()))]);
    assert_eq!(values("id", "", "__HIVE_DEFAULT_PARTITION__"), [(0, Datum::Null)]);
    for (fields, more, folder) in [
        ("id", formatted, "2024"),
        ("id", "", "007"),
        ("at", "", "2024-01-01"),
        ("city", "", "a/b"),
        ("city", "", "a%2Fb"),
        ("city", "", "city=a"),
        ("city", hive_style, "a"),
        ("city", "", "__HIVE_DEFAULT_PARTITION__"),
        ("city", "", "default"),
    ] {
        assert_eq!(values(fields, more, folder), [], "{folder}");
    }
}

#[test]
fn a_type_without_an_equivalent_is_refused() {
    for (avro_type, expected) in [(r#"["int", "string"]"#, "union"), (r#"["null", "t"]"#, "recursive")] {
        let schema = format!(r#"{{"type": "record", "name": "t", "fields": [{{"name": "c", "type": {avro_type}}}]}}"#);
        let message = Columns::parse(&schema, true).err().unwrap().message;
        assert!(message.contains("column `c`") && message.contains(expected), "{message}");
    }
}
