//! Changes and past versions.

use std::sync::Arc;

use hydrofoil_conf::AsOf;
use serde_json::json;

use super::{COPY_ON_WRITE, LOGS_V6, LOGS_V9, SCHEMA, Table, data, describe};
use crate::{Predicate, TableVersion};

impl Table {
    /// It writes base files that follow no other, and replaces the groups `replaced`.
    fn operate(&self, name: &str, operation: &str, files: &[&str], replaced: &[&str]) {
        files.iter().for_each(|path| self.write(path, "."));
        let stats: Vec<_> =
            files.iter().map(|path| json!({"path": path, "totalWriteBytes": 1, "prevCommit": "null"})).collect();
        let metadata = json!({"partitionToWriteStats": {"": stats}, "partitionToReplaceFileIds": {"": replaced},
            "operationType": operation, "extraMetadata": {"schema": SCHEMA}});
        self.write(&format!(".hoodie/{name}"), metadata.to_string());
    }

    async fn now(&self) -> Arc<dyn TableVersion> {
        self.0.pin_settled("t").await
    }

    async fn changes(&self, earlier: &Arc<dyn TableVersion>) -> Vec<String> {
        let (splits, mark) = (earlier.splits(&Predicate::Always).await.unwrap(), earlier.history_mark());
        let current = self.0.pin_settled(&earlier.info().name.table).await;
        let changes = current.changes_since(&splits, mark.as_ref()).await.unwrap();
        let added = changes.added.iter().map(|split| format!("+{}", describe(split)));
        added.chain(changes.removed.iter().map(|split| format!("-{}", describe(split)))).collect()
    }

    async fn as_of(&self, as_of: AsOf) -> Result<String, String> {
        let past = self.now().await.past(&as_of).await.map_err(|error| error.message)?;
        let splits = past.splits(&Predicate::Always).await.unwrap();
        Ok(splits.iter().map(|split| describe(split)).collect::<Vec<_>>().join(", "))
    }
}

#[tokio::test]
async fn a_compaction_changes_only_the_read_optimized_table() {
    let table = Table::new(LOGS_V6).await;
    table.commit("10.deltacommit", &[("a_0_10.parquet", b"."), ("b_0_10.parquet", b".")]);
    table.commit("20.deltacommit", &[(".a_10.log.1_0", &data("20"))]);
    let (earlier, read_optimized) = (table.now().await, table.0.pin("t_ro").await.unwrap());
    table.operate("30.commit", "COMPACT", &["a_0_30.parquet"], &[]);
    assert_eq!(table.changes(&earlier).await, [""; 0]);
    assert_eq!(table.changes(&read_optimized).await, ["+a_0_30.parquet", "-a_0_10.parquet"]);
    table.commit("40.deltacommit", &[(".a_30.log.1_0", &data("40"))]);
    assert_eq!(table.changes(&earlier).await, ["+a_0_30.parquet .a_30.log.1_0", "-a_0_30.parquet"]);

    // A restore to the first commit.
    ["20.deltacommit", "30.commit", "40.deltacommit"].iter().for_each(|name| table.remove(&format!(".hoodie/{name}")));
    assert_eq!(table.changes(&earlier).await, ["+a_0_10.parquet", "-a_0_10.parquet .a_10.log.1_0"]);
}

#[tokio::test]
async fn a_write_that_completes_after_a_later_compaction_is_a_change() {
    let table = Table::new(LOGS_V9).await;
    table.commit("timeline/10_11.deltacommit", &[("a_0_10.parquet", b".")]);
    table.commit("timeline/20_21.deltacommit", &[(".a_20.log.1_0", &data("20"))]);
    let earlier = table.now().await;
    table.operate("timeline/30_31.commit", "COMPACT", &["a_0_30.parquet"], &[]);
    table.commit("timeline/15_35.deltacommit", &[(".a_15.log.1_0", &data("15"))]);
    assert_eq!(table.changes(&earlier).await, ["+a_0_30.parquet .a_15.log.1_0", "-a_0_30.parquet"]);
}

#[tokio::test]
async fn a_clustering_is_left_out_while_its_files_and_the_timeline_show_it() {
    let table = Table::new(COPY_ON_WRITE).await;
    table.commit("10.commit", &[("a_0_10.parquet", b"."), ("b_0_10.parquet", b".")]);
    let earlier = table.now().await;
    table.commit("20.commit", &[("b_0_20.parquet", b".")]);
    table.operate("30.replacecommit", "CLUSTER", &["c_0_30.parquet"], &["a", "b"]);
    table.operate("40.replacecommit", "CLUSTER", &["d_0_40.parquet"], &["c"]);
    assert_eq!(table.changes(&earlier).await, ["+b_0_20.parquet", "-b_0_10.parquet"]);

    let plain = ["+d_0_40.parquet", "-a_0_10.parquet", "-b_0_10.parquet"];
    table.remove("b_0_20.parquet");
    table.commit("45.commit", &[]);
    assert_eq!(table.changes(&earlier).await, plain);
    ["10", "20"].iter().for_each(|instant| table.remove(&format!(".hoodie/{instant}.commit")));
    assert_eq!(table.changes(&earlier).await, plain);

    let earlier = table.now().await;
    table.operate("50.replacecommit", "INSERT_OVERWRITE", &["e_0_50.parquet"], &["d"]);
    assert_eq!(table.changes(&earlier).await, ["+e_0_50.parquet", "-d_0_40.parquet"]);
}

#[tokio::test]
async fn a_clustering_with_a_write_beside_it_is_a_change() {
    let table = Table::new(LOGS_V9).await;
    table.commit("timeline/10_11.deltacommit", &[("a_0_10.parquet", b".")]);
    table.commit("timeline/25_26.deltacommit", &[(".a_25.log.1_0", &data("25"))]);
    let earlier = table.now().await;
    table.operate("timeline/20_30.replacecommit", "CLUSTER", &["b_0_20.parquet"], &["a"]);
    assert_eq!(table.changes(&earlier).await, ["+b_0_20.parquet", "-a_0_10.parquet .a_25.log.1_0"]);
}

#[tokio::test]
async fn a_savepoint_does_not_hide_a_late_write_that_is_archived_and_cleaned() {
    let table = Table::new(COPY_ON_WRITE).await;
    table.commit("10.commit", &[("a_0_10.parquet", b".")]);
    table.write(".hoodie/10.savepoint", "");
    table.commit("20.commit", &[("b_0_20.parquet", b".")]);
    let earlier = table.now().await;
    table.commit("15.commit", &[("a_0_15.parquet", b".")]);
    table.operate("30.replacecommit", "CLUSTER", &["c_0_30.parquet"], &["a"]);
    [".hoodie/15.commit", "a_0_15.parquet"].iter().for_each(|path| table.remove(path));
    assert_eq!(table.changes(&earlier).await, ["+c_0_30.parquet", "-a_0_10.parquet"]);
}

#[tokio::test]
async fn a_past_version_is_read_unless_its_files_may_be_gone() {
    let table = Table::new(LOGS_V6).await;
    let at = async |instant: &str| table.as_of(AsOf::Version(instant.into())).await;
    table.commit("10.deltacommit", &[("a_0_10.parquet", b".")]);
    table.commit("20.deltacommit", &[(".a_10.log.1_0", &data("20"))]);
    table.operate("30.deltacommit", "INSERT", &["b_0_30.parquet"], &[]);
    table.operate("40.commit", "COMPACT", &["a_0_40.parquet"], &[]);
    table.operate("50.replacecommit", "DELETE_PARTITION", &[], &["b"]);
    assert_eq!(at("10").await.unwrap(), "a_0_10.parquet");
    assert_eq!(at("30").await.unwrap(), "a_0_10.parquet .a_10.log.1_0, b_0_30.parquet");
    assert!(at("35").await.unwrap_err().contains("no such commit"));

    for path in [".hoodie/10.deltacommit", ".hoodie/20.deltacommit", "a_0_10.parquet", ".a_10.log.1_0"] {
        table.remove(path);
    }
    assert!(at("10").await.unwrap_err().contains("no such commit"));
    assert!(at("30").await.unwrap_err().contains("file group a had then may have been cleaned"));
    assert_eq!(at("40").await.unwrap(), "a_0_40.parquet, b_0_30.parquet");
}

#[tokio::test]
async fn a_time_finds_an_instant_only_on_a_timeline_in_utc() {
    let time = || AsOf::Time("2024-01-02T03:04:05.006Z".parse().unwrap());
    for (zone, expected) in [("UTC", "a_0_20240102030405006"), ("LOCAL", "time zone")] {
        let table = Table::new(&format!("{COPY_ON_WRITE}hoodie.table.timeline.timezone={zone}")).await;
        for instant in ["20240102030405006", "20240102030405007"] {
            table.commit(&format!("{instant}.commit"), &[(&format!("a_0_{instant}.parquet"), b".")]);
        }
        let (Ok(text) | Err(text)) = table.as_of(time()).await;
        assert!(text.contains(expected), "{text}");
    }
}
