//! What the passing of time does to native tables, by a clock that the tests set.

use chrono::{DateTime, TimeDelta, Utc};
use hydrofoil_tables::Clock;

use crate::harness::{Harness, block_on, run};

async fn expire_at(harness: &Harness, now: DateTime<Utc>) {
    harness.instance.native_tables().expire(Clock { now, zone: &Default::default() }).await;
}

#[test]
fn dynamic_partitions_follow_the_calendar() {
    // 30 December 2299 is a Saturday.
    let now = "2299-12-30T23:30:00Z".parse().unwrap();
    let cases = [
        ("DATETIME", "HOUR", "", ["p2299123023 2299-12-30 23:00:00", "p2299123100 2299-12-31 00:00:00"]),
        (
            "DATE",
            "DAY",
            ", 'dynamic_partition.time_zone' = 'Asia/Tokyo'",
            ["p22991231 2299-12-31", "p23000101 2300-01-01"],
        ),
        ("INT", "DAY", "", ["p22991230 22991230", "p22991231 22991231"]),
        ("DATE", "WEEK", "", ["p2299_52 2299-12-25", "p2300_01 2300-01-01"]),
        (
            "DATE",
            "WEEK",
            ", 'dynamic_partition.start_day_of_week' = '7'",
            ["p2299_51 2299-12-24", "p2299_52 2299-12-31"],
        ),
        (
            "DATE",
            "MONTH",
            ", 'dynamic_partition.start_day_of_month' = '28'",
            ["p229912 2299-12-28", "p230001 2300-01-28"],
        ),
        ("DATE", "YEAR", "", ["p2299 2299-01-01", "p2300 2300-01-01"]),
    ];
    block_on(async move {
        let mut harness = Harness::new().await;
        harness.rows("CREATE DATABASE db").await;
        for (column_type, unit, more, expected) in cases {
            let properties = "'dynamic_partition.start' = '-1', 'dynamic_partition.end' = '1'";
            let properties = format!("'dynamic_partition.time_unit' = '{unit}', {properties}{more}");
            harness
                .rows(&format!(
                    "CREATE TABLE db.t (at {column_type}) PARTITION BY RANGE (at) () PROPERTIES ({properties})"
                ))
                .await;
            let first = "split_part(partition_description, '\"', 2)";
            let listing =
                format!("SELECT concat(partition_name, ' ', {first}) FROM information_schema.partitions ORDER BY 1");
            harness.rows(&format!("INSERT INTO db.t SELECT {first} FROM information_schema.partitions")).await;
            expire_at(&harness, now).await;
            assert_eq!(harness.rows(&listing).await.concat(), expected, "{unit}{more}");
            assert_eq!(harness.rows("SELECT count(*) FROM db.t").await, [["0"]]);
            harness.rows("DROP TABLE db.t").await;
        }
    });
}

#[test]
fn a_partition_goes_only_when_its_last_moment_has_expired() {
    let policies = [
        "'partition_ttl' = '2 DAY'",
        "'partition_retention_condition' = 'at >= now() - INTERVAL 2 DAY'",
        "'dynamic_partition.time_unit' = 'DAY', 'dynamic_partition.start' = '-2', 'dynamic_partition.end' = '0'",
    ];
    block_on(async move {
        let mut harness = Harness::new().await;
        harness.rows("CREATE DATABASE db").await;
        let range = "RANGE (at) (START ('2299-01-01') END ('2299-01-02') EVERY (INTERVAL 1 DAY))";
        let period = "date_trunc('day', at)";
        for (partitions, policy) in
            policies.map(|policy| (range, policy)).into_iter().chain([(period, policies[0]), (period, policies[1])])
        {
            harness
                .rows(&format!("CREATE TABLE db.t (at DATETIME) PARTITION BY {partitions} PROPERTIES ({policy})"))
                .await;
            harness.rows("INSERT INTO db.t VALUES ('2299-01-01')").await;
            for (now, rows) in [("2299-01-03T23:59:59Z", "1"), ("2299-01-04T00:00:00Z", "0")] {
                expire_at(&harness, now.parse().unwrap()).await;
                assert_eq!(harness.rows("SELECT count(*) FROM db.t").await, [[rows]], "{partitions} {policy} {now}");
            }
            harness.rows("DROP TABLE db.t").await;
        }
    });
}

#[test]
fn the_live_number_counts_no_future_day_and_then_leaves_the_table_alone() {
    block_on(async {
        let mut harness = Harness::new().await;
        harness.rows("CREATE DATABASE db").await;
        let properties = "'dynamic_partition.time_unit' = 'DAY', 'dynamic_partition.end' = '2', \
            'dynamic_partition.history_partition_num' = '5', 'partition_live_number' = '2'";
        let now = "2299-06-10T12:00:00Z".parse().unwrap();
        for column_type in ["DATE", "INT"] {
            let definition = format!("(at {column_type}) PARTITION BY RANGE (at) () PROPERTIES ({properties})");
            harness.rows(&format!("CREATE TABLE db.t {definition}")).await;
            expire_at(&harness, now).await;
            let names = harness.rows("SELECT partition_name FROM information_schema.partitions ORDER BY 1").await;
            assert_eq!(names.concat(), ["p22990609", "p22990610", "p22990611", "p22990612"], "{column_type}");
            let generation = || harness.instance.native_tables().storage.metadata().snapshot().generation();
            let before = generation();
            expire_at(&harness, now).await;
            assert_eq!(generation(), before);
            harness.rows("DROP TABLE db.t").await;
        }
    });
}

#[test]
fn the_tables_of_a_dropped_database_are_kept_for_a_day() {
    block_on(async {
        let mut harness = Harness::new().await;
        for statement in ["CREATE DATABASE db", "CREATE TABLE db.t AS SELECT 7 AS n", "DROP DATABASE db"] {
            harness.rows(statement).await;
        }
        harness.instance.native_tables().storage.collect_garbage().unwrap();
        expire_at(&harness, Utc::now() + TimeDelta::hours(23)).await;
        harness.rows("RECOVER DATABASE db").await;
        assert_eq!(harness.rows("SELECT n FROM db.t").await, [["7"]]);
        harness.rows("DROP DATABASE db").await;
        expire_at(&harness, Utc::now() + TimeDelta::hours(25)).await;
        assert!(run(&mut harness.session, "RECOVER DATABASE db").await.is_err());
    });
}
