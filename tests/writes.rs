//! Labels, prepared writes, writers side by side, compaction, and damaged files.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use hydrofoil_conf::{Config, DEFAULT_CATALOG, ErrorKind, TableName};
use hydrofoil_storage::Model;
use hydrofoil_tables::{LabelState, Tables};

use crate::harness::{Harness, block_on, run};
use crate::table_model::{Load, TableModel};

const HOUR: Duration = Duration::from_secs(3600);

async fn with_table(model: Model) -> (Harness, Arc<Tables>, TableModel) {
    let mut harness = Harness::with_own_lake().await;
    let table = TableModel::create(&mut harness, "t", model, 1, "DISTRIBUTED BY HASH (a) BUCKETS 1").await;
    harness.rows("USE default_catalog.db").await;
    let tables = Arc::clone(harness.instance.native_tables());
    (harness, tables, table)
}

async fn state(tables: &Tables, label: &str) -> Option<LabelState> {
    tables.label_state("db", label).await.unwrap().map(|label| label.state)
}

fn files(tables: &Tables, table_id: u64) -> Vec<PathBuf> {
    tables.storage.collect_garbage().unwrap();
    let entries = std::fs::read_dir(tables.storage.path().join(format!("tablets/{table_id}")));
    entries.into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_label_is_used_once_in_a_database() {
    block_on(async {
        let (mut harness, tables, model) = with_table(Model::Duplicate).await;
        let (table, load) = (model.find(&tables), Load::of(0..3, 1));
        let is_taken = async |label| {
            tables.begin("db", Some(label)).await.is_err_and(|error| error.kind == ErrorKind::AlreadyExists)
        };
        assert_eq!(state(&tables, "l").await, None);
        let open = tables.begin("db", Some("l")).await.unwrap();
        assert!(is_taken("l").await);
        assert_eq!(state(&tables, "l").await, Some(LabelState::Open));
        drop(open);
        assert_eq!(state(&tables, "l").await, Some(LabelState::Aborted));

        load.commit(&tables, &table, Some("l")).await.unwrap();
        assert!(is_taken("l").await);
        assert_eq!(state(&tables, "l").await, Some(LabelState::Committed));
        assert!(tables.begin("db", Some(&"x".repeat(129))).await.is_err_and(|error| error.message.contains("128")));
        harness.rows("CREATE DATABASE other").await;
        tables.begin("other", Some("l")).await.unwrap();
        harness.rows("DROP DATABASE db").await;
        harness.rows("CREATE DATABASE db").await;
        assert!(!is_taken("l").await);
    });
}

#[test]
fn a_write_that_times_out_frees_its_label_and_its_files() {
    block_on(async {
        let (mut harness, tables, model) = with_table(Model::Primary).await;
        let (table, load) = (model.find(&tables), Load::of(0..3, 1));
        let mut late = tables.begin("db", Some("l")).await.unwrap();
        load.add_to(&mut late, &table).await.unwrap();
        late.set_timeout(Duration::ZERO);
        assert_eq!(state(&tables, "l").await, Some(LabelState::Aborted));

        let mut next = tables.begin("db", Some("l")).await.unwrap();
        assert_eq!(late.commit(|_| Ok(())).await.unwrap_err().kind, ErrorKind::TimedOut);
        assert_eq!(state(&tables, "l").await, Some(LabelState::Open));
        load.add_to(&mut next, &table).await.unwrap();
        next.prepare(Duration::ZERO).await.unwrap();
        assert!(tables.prepared("db", "l").unwrap().is_none());
        tables.tidy().await.unwrap();
        assert_eq!(state(&tables, "l").await, Some(LabelState::Aborted));
        assert_eq!(files(&tables, table.id()), Vec::<PathBuf>::new());
        model.check(&mut harness, "nothing was committed").await;
    });
}

#[test]
fn a_prepared_write_commits_once_and_not_after_its_table_is_dropped() {
    block_on(async {
        let (mut harness, tables, mut model) = with_table(Model::Aggregate).await;
        let (table, load) = (model.find(&tables), Load::of(0..3, 1));
        for label in ["first", "second"] {
            let mut write = tables.begin("db", Some(label)).await.unwrap();
            load.add_to(&mut write, &table).await.unwrap();
            write.prepare(HOUR).await.unwrap();
        }
        let [one, other, third] = [(); 3].map(|()| tables.prepared("db", "first").unwrap().unwrap());
        tokio::try_join!(one.commit(|_| Ok(())), other.commit(|_| Ok(()))).unwrap();
        assert!(third.abort().await.unwrap_err().message.contains("has been committed"));
        model.apply(&load);
        model.check(&mut harness, "it was added once").await;

        harness.rows("DROP TABLE t FORCE").await;
        let refused = tables.prepared("db", "second").unwrap().unwrap().commit(|_| Ok(())).await.unwrap_err();
        assert!(refused.message.contains("was dropped"), "{refused}");
        tables.tidy().await.unwrap();
        assert_eq!(state(&tables, "second").await, Some(LabelState::Aborted));
    });
}

#[test]
fn a_sum_that_overflows_fails_the_whole_load() {
    block_on(async {
        let (mut harness, tables, mut model) = with_table(Model::Aggregate).await;
        let (table, load) = (model.find(&tables), Load::of([1], i64::MAX));
        load.commit(&tables, &table, None).await.unwrap();
        model.apply(&load);
        let refused = Load::of(0..3, 1).commit(&tables, &table, None).await.unwrap_err();
        assert!(refused.message.contains("SUM of column `c` overflows bigint"), "{refused}");
        model.check(&mut harness, "after the overflow").await;
    });
}

/// `HYDROFOIL_CASES` loads, from eight writers that all change the same rows.
#[test]
fn many_small_loads_side_by_side_all_count_and_leave_few_files() {
    block_on(async {
        let (mut harness, tables, mut model) = with_table(Model::Aggregate).await;
        let (table, rounds) = (model.find(&tables), crate::harness::setting("HYDROFOIL_CASES", 240) as i64 / 8);
        let load = |writer: i64, round: i64| Load::of([0, 1 + writer * rounds + round], 1);
        let writer = async |writer| {
            for round in 0..rounds {
                load(writer, round).commit(&tables, &table, Some(&format!("{writer}-{round}"))).await?;
                let segments =
                    table.definition.partitions(&tables.storage.metadata().snapshot()).unwrap()[0].1.segments.len();
                assert!(segments < 80, "{segments} segments");
            }
            Ok::<_, hydrofoil_conf::Error>(())
        };
        try_join_all((0..8).map(writer)).await.unwrap();
        (0..8).for_each(|writer| (0..rounds).for_each(|round| model.apply(&load(writer, round))));
        model.check(&mut harness, "after all loads").await;
        harness.instance.close().await;
        assert!(files(&tables, table.id()).len() < 4 * 12);
    });
}

#[test]
fn a_view_sees_a_compaction_as_no_change() {
    block_on(async {
        let (mut harness, tables, model) = with_table(Model::Primary).await;
        let table = model.find(&tables);
        Load::of(0..2000, 1).commit(&tables, &table, None).await.unwrap();
        harness.materialize("v", "", "SELECT e, count(*) AS n, sum(c) AS total FROM t GROUP BY e").await;
        let version =
            || tables.storage.version(&tables.storage.metadata().snapshot(), table.id(), &table.name).unwrap();
        let earlier = version().splits(&hydrofoil_catalog::Predicate::Always).await.unwrap();
        for key in [5000, 5001] {
            Load::of([key], 2).commit(&tables, &table, None).await.unwrap();
            tables.compact(&table).await.unwrap();
        }
        let changes = version().changes_since(&earlier, None).await.unwrap();
        let added: u64 = changes.added.iter().filter_map(|split| split.row_count).sum();
        assert_eq!((added, changes.removed.len(), changes.skipped_compactions), (2, 0, 2));

        Load::of([7], 2).deleting([8]).commit(&tables, &table, None).await.unwrap();
        tables.compact(&table).await.unwrap();
        tables.tidy().await.unwrap();
        files(&tables, table.id());
        harness.rows("ALTER MATERIALIZED VIEW v SET ('refresh_mode' = 'incremental')").await;
        harness.refresh("v").await;
        assert_eq!(harness.last_refresh("v").await.0, "INCREMENTAL");
        assert_eq!(harness.answer("SELECT * FROM v").await.1, [["1", "1998", "1998"], ["2", "3", "6"]]);
        tables.tidy().await.unwrap();
        assert!(tables.storage.metadata().snapshot().list::<hydrofoil_storage::Merges>("").unwrap().is_empty());
    });
}

#[test]
fn a_damaged_file_is_named_and_the_table_is_left_as_it_was() {
    block_on(async {
        let (mut harness, tables, mut model) = with_table(Model::Primary).await;
        let table = model.find(&tables);
        for load in [Load::of(0..100, 1), Load::default().deleting([3])] {
            load.commit(&tables, &table, None).await.unwrap();
            model.apply(&load);
        }
        let paths = files(&tables, table.id());
        assert_eq!(paths.len(), 4);
        drop(tables);
        for path in paths {
            let intact = std::fs::read(&path).unwrap();
            for position in [8, intact.len() - 6] {
                let mut damaged = intact.clone();
                damaged[position] ^= 4;
                harness = harness.reopened().await;
                std::fs::write(&path, damaged).unwrap();
                let error = match path.extension().unwrap() == "keys" {
                    true => Load::of([5], 2).commit(harness.instance.native_tables(), &table, None).await.unwrap_err(),
                    false => run(&mut harness.session, "SELECT * FROM default_catalog.db.t").await.unwrap_err(),
                };
                let name = path.file_name().unwrap().to_str().unwrap();
                assert!(error.message.contains(name) && error.message.contains("damaged"), "{error}");
                std::fs::write(&path, &intact).unwrap();
            }
        }
        model.check(&mut harness, "with the files restored").await;
    });
}

#[test]
fn a_prepared_write_follows_its_table_through_a_swap_but_not_into_a_new_partition() {
    block_on(async {
        let (mut harness, tables, _) = with_table(Model::Primary).await;
        let low = "PARTITION low VALUES LESS THAN ('10')";
        let clauses =
            format!("PARTITION BY RANGE (a) ({low}, PARTITION high VALUES LESS THAN ('20')) DISTRIBUTED BY HASH (a)");
        let table = TableModel::create(&mut harness, "u", Model::Primary, 1, &clauses).await.find(&tables);
        for (label, key) in [("low", 1), ("high", 11)] {
            let mut write = tables.begin("db", Some(label)).await.unwrap();
            Load::of([key], 1).add_to(&mut write, &table).await.unwrap();
            write.prepare(HOUR).await.unwrap();
        }
        for change in ["DROP PARTITION low".to_owned(), format!("ADD {low}"), "SWAP WITH t".to_owned()] {
            harness.rows(&format!("ALTER TABLE u {change}")).await;
        }
        let commit = async |label| tables.prepared("db", label).unwrap().unwrap().commit(|_| Ok(())).await;
        assert!(commit("low").await.unwrap_err().message.contains("partition `low` was dropped"));
        commit("high").await.unwrap();
        assert_eq!(harness.rows("SELECT a, (SELECT count(*) FROM u) FROM t").await, [["11", "0"]]);
    });
}

#[test]
fn a_prepared_delete_does_not_take_the_rows_that_merged_with_its_own() {
    block_on(async {
        let mut harness = Harness::with_own_lake().await;
        let columns = "a BIGINT, b STRING, c BIGINT SUM, d STRING MAX, e BIGINT MAX, f BIGINT MIN";
        harness.rows("USE default_catalog.db").await;
        harness.rows(&format!("CREATE TABLE t ({columns}) AGGREGATE KEY (a, b) DISTRIBUTED BY HASH (a)")).await;
        harness.rows("INSERT INTO t (a, b, c) VALUES (1, '001', 1), (1, 'other', 10)").await;
        let tables = Arc::clone(harness.instance.native_tables());
        let table = tables.find(&TableName::new(DEFAULT_CATALOG, "db", "t")).unwrap();
        for (label, load) in [("add", Load::of([1], 100)), ("delete", Load::default().deleting([1]))] {
            let mut write = tables.begin("db", Some(label)).await.unwrap();
            load.add_to(&mut write, &table).await.unwrap();
            write.prepare(HOUR).await.unwrap();
        }
        harness.rows("ALTER TABLE t DROP COLUMN b").await;
        let commit = async |label| tables.prepared("db", label).unwrap().unwrap().commit(|_| Ok(())).await;
        commit("add").await.unwrap();
        assert!(commit("delete").await.unwrap_err().message.contains("may have merged"));
        assert_eq!(harness.rows("SELECT a, c FROM t").await, [["1", "111"]]);
    });
}

#[test]
fn an_update_that_waits_behind_a_schema_change_follows_it() {
    block_on(async {
        let (mut harness, tables, model) = with_table(Model::Primary).await;
        harness.rows("INSERT INTO t (a, c) VALUES (1, 1)").await;
        let (turn, mut other) = (tables.turn(model.find(&tables).id()).await, harness.instance.local_session());
        let pause = || tokio::time::sleep(Duration::from_millis(100));
        let update = async {
            pause().await;
            let release = async {
                pause().await;
                drop(turn);
            };
            tokio::join!(harness.rows("UPDATE t SET c = c + 1"), release);
        };
        tokio::join!(run(&mut other, "ALTER TABLE default_catalog.db.t DROP COLUMN b"), update).0.unwrap();
        assert_eq!(harness.rows("SELECT a, c FROM t").await, [["1", "2"]]);
    });
}

#[test]
fn rows_merge_with_those_that_a_rewrite_copied_as_they_were() {
    block_on(async {
        let (mut harness, tables, mut model) = with_table(Model::Aggregate).await;
        let load = Load::of(0..100, 1);
        load.commit(&tables, &model.find(&tables), None).await.unwrap();
        harness.rows("ALTER TABLE t MODIFY COLUMN a INT").await;
        load.commit(&tables, &model.find(&tables), None).await.unwrap();
        (0..2).for_each(|_| model.apply(&load));
        model.check(&mut harness, "after the rewrite").await;
    });
}

#[test]
fn partitions_come_and_go_while_a_table_is_rewritten() {
    block_on(async {
        let (mut harness, tables, _) = with_table(Model::Primary).await;
        let ranges = "PARTITION BY RANGE (k) (START ('0') END ('30') EVERY (10))";
        for (name, model) in [("kept", "DUPLICATE"), ("keyed", "PRIMARY")] {
            harness.rows(&format!("CREATE TABLE {name} (k INT, v INT) {model} KEY (k) {ranges}")).await;
            harness.rows(&format!("INSERT INTO {name} VALUES (1, 1), (11, 11), (21, 21)")).await;
            let table = tables.find(&TableName::new(DEFAULT_CATALOG, "db", name)).unwrap();
            let (turn, instance) = (tables.turn(table.id()).await, &harness.instance);
            let after = async |milliseconds, changes: &str| {
                tokio::time::sleep(Duration::from_millis(milliseconds)).await;
                run(&mut instance.local_session(), &format!("ALTER TABLE db.{name} {changes}")).await.unwrap();
            };
            let release = async {
                tokio::time::sleep(Duration::from_millis(600)).await;
                drop(turn);
            };
            // The rewrite copies the three partitions, and has its turn after the other statement.
            let others = "DROP PARTITION p0, ADD PARTITION again VALUES LESS THAN ('10'), RENAME PARTITION p10 teens";
            let rewrite = "MODIFY COLUMN v STRING, ADD PARTITION last VALUES LESS THAN ('40')";
            tokio::join!(after(0, others), after(100, rewrite), release);
            harness.rows(&format!("INSERT INTO {name} VALUES (2, 'two'), (31, 'new')")).await;
            let rows =
                harness.rows(&format!("SELECT v FROM {name} PARTITION (again, teens, p20, last) ORDER BY k")).await;
            assert_eq!(rows.concat(), ["two", "11", "21", "new"]);
        }
    });
}

#[test]
fn changes_in_many_runs_merge_in_their_order() {
    const ROWS: u64 = 100_000;
    const KEYS: u64 = 30_011;
    block_on(async {
        let mut config = Config::default();
        config.query_memory.0 = 24 << 20;
        let mut harness = Harness::with_own_lake_and(config).await;
        harness.rows("USE default_catalog.db").await;
        let key = "name VARCHAR(8), part INT";
        harness.rows(&format!("CREATE TABLE sums ({key}, total BIGINT SUM, last BIGINT REPLACE)")).await;
        harness.rows(&format!("CREATE TABLE latest ({key}, total BIGINT, last BIGINT) PRIMARY KEY (name, part)")).await;
        let numbers: arrow::array::ArrayRef = Arc::new(arrow::array::Int64Array::from_iter_values(0..ROWS as i64));
        harness.write("numbers/0.parquet", &arrow::array::RecordBatch::try_from_iter([("n", numbers)]).unwrap());
        // Every fifth row has key 0, whose changes thus span several batches.
        let rows = format!("(SELECT n, if(n % 5 = 0, 0, n % {KEYS}) AS k FROM lake.shop.numbers) AS r ORDER BY n");
        for _ in 0..2 {
            harness.rows(&format!("INSERT INTO sums SELECT k DIV 3, nullif(k % 3, 1), n, n FROM {rows}")).await;
            harness.rows(&format!("INSERT INTO latest (name, part, last) SELECT k DIV 3, k % 3, n FROM {rows}")).await;
        }
        let last: HashMap<u64, u64> = (0..ROWS).map(|n| (if n % 5 == 0 { 0 } else { n % KEYS }, n)).collect();
        let expected = [last.len() as u64, last.values().sum(), ROWS * (ROWS - 1)].map(|number| number.to_string());
        assert_eq!(harness.rows("SELECT count(*), sum(last), sum(total) FROM sums").await[0], expected);
        assert_eq!(harness.rows("SELECT count(*), sum(last) FROM latest").await[0], expected[..2]);
    });
}
