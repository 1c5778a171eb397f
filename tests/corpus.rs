//! Tables from the test data of Delta Kernel, delta-rs, Impala, DuckDB, parquet-testing and ORC, by other engines.
//!
//! They are read from the folder that `HYDROFOIL_CORPUS` names. Expected values are those of the source projects'
//! own tests and result files, or of PyIceberg, `deltalake` and PyArrow.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::harness::{Harness, block_on, run};

/// A query of the table `t`, and its rows in sorted order: commas between values and semicolons between rows.
type Check = (&'static str, &'static str);
/// A table's name, its number of rows, and more checks.
type Case = (&'static str, usize, &'static [Check]);

const ALL: &str = "SELECT * FROM t";

const ICEBERG: &[Case] = &[
    ("iceberg_partitioned", 20, &[]),
    ("legacy_v1", 3, &[(ALL, "1,alpha,10;2,beta,20;3,alpha,NULL")]),
    (
        "lineitem_iceberg",
        51_793,
        &[(
            "SELECT sum(l_extendedprice * l_discount) FROM t WHERE l_shipdate >= '1994-01-01' \
             AND l_shipdate < '1995-01-01' AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24",
            "1077536.9101",
        )],
    ),
    ("hive_partitioned_table", 6, &[("SELECT user_id FROM t WHERE event_date = '2024-01-02'", "67890")]),
    (
        "iceberg_alltypes_part",
        2,
        &[(ALL, "1,1,1,11,1.1,2.222,123.321,2022-02-22,impala;2,1,1,11,1.1,2.222,123.321,2022-02-22,impala")],
    ),
    ("iceberg_migrated_alter_test", 3, &[(ALL, "0,A,0.5;1,B,1.5;2,C,2.5")]),
    ("iceberg_mixed_file_format_test", 4, &[]),
    ("iceberg_lineitem_multiblock", 17_886, &[]),
    ("iceberg_v2_partitioned_position_deletes_orc", 10, &[]),
    ("iceberg_spark_compaction_with_dangling_delete", 4, &[]),
    ("iceberg_v2_delete_equality", 2, &[(ALL, "1,test_1_base;2,test_2_updated")]),
    ("iceberg_v2_delete_equality_partitioned", 6, &[("SELECT i FROM t", "1;1;2;222;333333;4")]),
    ("mytable_partitioned", 3, &[("SELECT id FROM t", "1;4;5")]),
    ("iceberg_v2_delete_equality_nulls", 3, &[(ALL, "1,str1;4,str4;NULL,str5"), ("SELECT s FROM t", "str1;str4;str5")]),
    (
        "iceberg_v2_delete_both_eq_and_pos",
        2,
        &[("SELECT i FROM t", "2;3"), ("SELECT s FROM t WHERE i = 2", "str2_updated")],
    ),
    ("iceberg_v2_equality_delete_schema_evolution", 3, &[("SELECT i, j FROM t", "1,NULL;44,4444;5,NULL")]),
    ("iceberg_v3_deletion_vectors", 3, &[(ALL, "1;3;5")]),
    ("iceberg_v3_default_value", 2, &[(ALL, "1,-1;2,2"), ("SELECT i FROM t WHERE j = -1", "1")]),
    (
        "add_columns_with_defaults",
        3,
        &[
            ("SELECT col_integer FROM t", "342342;342342;453243"),
            (
                "SELECT col_boolean, col_long, col_float, col_double, col_decimal, col_date, col_time, col_timestamp, \
                 col_timestamptz, col_string, hex(col_uuid), hex(col_fixed), hex(col_binary) FROM t WHERE col1 = 'click'",
                "1,-9223372036854775808,0.34234,0.342343242342342,12345.00,2003-10-20,00:00:00.012345,\
                 1970-01-01 00:00:00.012345,1970-01-01 00:00:00.012345,HELLO,F79C3E09677C4BBDA4793F349CB785E7,\
                 010203FF03,0102",
            ),
        ],
    ),
];

/// The number of rows at each snapshot, oldest first.
const ICEBERG_HISTORY: &[(&str, &[usize])] = &[
    ("legacy_v1", &[3]),
    ("lineitem_iceberg", &[60_175, 51_793]),
    ("hive_partitioned_table", &[2, 6]),
    ("iceberg_mixed_file_format_test", &[1, 2, 3, 4]),
    ("iceberg_v2_partitioned_position_deletes_orc", &[20, 10]),
    ("iceberg_lineitem_multiblock", &[20_000, 17_886]),
    ("iceberg_spark_compaction_with_dangling_delete", &[5, 5, 4, 4]),
    ("iceberg_v2_delete_equality", &[1, 2, 2]),
    ("iceberg_v2_delete_equality_partitioned", &[3, 5, 6, 6]),
    ("mytable_partitioned", &[4, 3, 2, 4, 3]),
    ("iceberg_v2_delete_equality_nulls", &[3, 1, 3]),
    ("iceberg_v2_delete_both_eq_and_pos", &[2, 3, 2]),
    ("iceberg_v2_equality_delete_schema_evolution", &[5, 3, 3]),
    ("iceberg_v3_deletion_vectors", &[5, 3]),
    ("iceberg_v3_default_value", &[1, 2]),
    ("add_columns_with_defaults", &[2, 3]),
];

const REFUSED_ICEBERG: [(&str, &str); 1] = [("trino_variant", "type variant")];

/// Those that come with a full result are compared with it too.
const DELTA: &[Case] = &[
    ("basic-with-inserts-deletes-checkpoint", 41, &[]),
    ("basic-with-inserts-overwrite-restore", 200, &[]),
    ("multi-part-checkpoint", 31, &[]),
    ("v2-checkpoint-json", 10, &[]),
    ("v1-single-part-struct-stats-only", 5, &[]),
    ("dv-partitioned-with-checkpoint", 35, &[]),
    ("log-replay-dv-key-cases", 47, &[]),
    ("cdf-table-with-cdc-and-dvs", 5, &[]),
    ("table-with-columnmapping-mode-id", 6, &[]),
    ("table-with-columnmapping-mode-name", 6, &[]),
    ("data-reader-timestamp_ntz-name-mode", 9, &[]),
    ("data-reader-partition-values", 3, &[("SELECT DISTINCT hour(as_timestamp) FROM t", "11;NULL")]),
    ("data-reader-escaped-chars", 3, &[("SELECT _2 FROM t", "bar+%21;bar+%22;bar+%23")]),
    ("delta-0.8.0-special-partition", 2, &[(ALL, "A/A,1;B B,2")]),
    ("kernel-timestamp-int96", 5, &[]),
    ("timestamp-truncation-stats", 6, &[("SELECT id FROM t WHERE ts_col > '1970-01-01 00:00:04.0004'", "4;5;6")]),
    ("parquet-all-types-legacy-format", 200, &[]),
    ("time-travel-schema-changes-b", 20, &[]),
    ("type-widening", 2, &[("SELECT int_long FROM t", "2;9223372036854775807")]),
];

/// The full results take these partition values in the zone of their writer, which the tables do not record.
const IN_THE_WRITERS_ZONE: [(&str, &str); 1] = [("data-reader-partition-values", "as_timestamp")];

const PARQUET: &[Case] = &[
    ("alltypes_plain", 8, &[]),
    ("alltypes_tiny_pages", 7300, &[]),
    (
        "int96_from_spark",
        6,
        &[(
            "SELECT a FROM t WHERE a <= '9999-12-31 23:59:59' OR a IS NULL",
            "2024-01-01 01:00:00;2024-01-01 20:34:56.123456;2024-12-30 23:00:00;9999-12-31 03:00:00;NULL",
        )],
    ),
    (
        "employee_hive_3_1_3_us_pacific",
        3,
        &[(ALL, "1,1880-01-01 00:00:00;2,1884-01-01 00:00:00;3,1990-01-01 00:00:00")],
    ),
    (
        "hive_kuala_lumpur_legacy",
        8,
        &[(
            "SELECT min(d), max(d), count(*) FROM t WHERE d = date_trunc('day', d)",
            "1900-01-01 00:00:00,2000-01-01 00:00:00,8",
        )],
    ),
    (
        "hive2_pre_gregorian",
        5,
        &[
            (ALL, "1582-10-04;1582-10-15;1582-10-15;1582-10-16;1582-10-16"),
            ("SELECT v FROM t WHERE v < '1582-10-10'", "1582-10-04"),
        ],
    ),
    ("alltypesagg_hive_13_1", 11_000, &[]),
    ("byte_array_decimal", 24, &[]),
    ("fixed_length_decimal_legacy", 24, &[]),
    ("hadoop_lz4_compressed", 4, &[]),
    ("datapage_v2.snappy", 5, &[]),
    ("delta_byte_array", 1000, &[]),
    ("nested_maps.snappy", 6, &[]),
    ("nullable.impala", 7, &[]),
    ("old_list_structure", 1, &[]),
    ("repeated_no_annotation", 6, &[]),
    ("nan_in_stats", 2, &[("SELECT count(*) FROM t WHERE x = 1", "1"), ("SELECT count(*) FROM t WHERE x <> 1", "1")]),
    ("binary_truncated_min_max", 12, &[]),
];

const ORC: &[Case] = &[
    ("TestOrcFile.test1", 2, &[("SELECT middle.list[2].string1, map['mauddib'].int1 FROM t", "sigh,1;sigh,NULL")]),
    ("TestOrcFile.emptyFile", 0, &[]),
    ("TestOrcFile.testSnappy", 10_000, &[]),
    ("TestOrcFile.testPredicatePushdown", 3500, &[("SELECT string1 FROM t WHERE int1 = 300", "a")]),
    ("TestOrcFile.testDate1900", 70_000, &[]),
    ("decimal", 6000, &[]),
    ("over1k_bloom", 2098, &[]),
    (
        "orc-file-11-format",
        7500,
        &[("SELECT DISTINCT decimal1 FROM t WHERE int1 = 65536 AND byte1 = 1", "12345678.654745600000000000")],
    ),
    ("alltypes_non_acid", 7300, &[]),
    (
        "hive2_pre_gregorian",
        5,
        &[
            (ALL, "1582-10-04;1582-10-15;1582-10-15;1582-10-16;1582-10-16"),
            ("SELECT count(*) FROM t WHERE d < '1582-10-10'", "1"),
        ],
    ),
];

/// The columns that are compared with ORC's own results. Those cut Hive 0.11's decimals to six places.
const ORC_RESULTS: &[(&str, &str)] = &[
    ("TestOrcFile.test1", "byte1 short1 int1 long1 float1 double1 string1 middle list"),
    ("TestOrcFile.testSnappy", "int1 string1"),
    ("TestOrcFile.testPredicatePushdown", "int1 string1"),
    ("TestOrcFile.testDate1900", "time date"),
    ("decimal", "_col0"),
    ("over1k_bloom", "_col0 _col1 _col2 _col3 _col4 _col5 _col6 _col7 _col8 _col9"),
    ("orc-file-11-format", "boolean1 byte1 short1 int1 long1 float1 double1 string1 middle list ts"),
];

struct Corpus {
    folder: PathBuf,
    harness: Harness,
    failures: Vec<String>,
}

impl Corpus {
    async fn open(format: &str) -> Option<Self> {
        let Some(root) = std::env::var_os("HYDROFOIL_CORPUS") else {
            eprintln!("skipped: HYDROFOIL_CORPUS does not name a folder of tables");
            return None;
        };
        let mut harness = Harness::with_own_lake().await;
        harness.rows("SET time_zone = 'UTC'").await;
        Some(Self { folder: Path::new(&root).join(format), harness, failures: Vec::new() })
    }

    /// Gives the folder that the archive holds, which is then a table of that name.
    fn unpack(&self, name: &str) -> PathBuf {
        let archive = self.folder.join(format!("{name}.tar.gz"));
        let tar = Command::new("tar").arg("-xzf").arg(&archive).arg("-C").arg(self.harness.lake_path("")).status();
        assert!(tar.unwrap().success(), "cannot unpack {}", archive.display());
        self.harness.lake_path(name)
    }

    async fn rows(&mut self, table: &str, query: &str) -> Result<Vec<String>, String> {
        let query = query.replace("FROM t", &format!("FROM `{table}`"));
        let (_, rows) = run(&mut self.harness.session, &query).await.map_err(|error| error.message)?.unwrap();
        let mut rows: Vec<String> = rows.iter().map(|row| row.join(",")).collect();
        rows.sort();
        Ok(rows)
    }

    fn expect<T: PartialEq + std::fmt::Debug>(
        &mut self,
        table: &str,
        what: &str,
        actual: Result<T, String>,
        wanted: T,
    ) {
        if actual.as_ref() != Ok(&wanted) {
            self.failures.push(format!("{table}: {what}\n   got {actual:?}\nwanted {wanted:?}"));
        }
    }

    async fn check(&mut self, (table, count, checks): Case) {
        let all = self.rows(table, ALL).await;
        self.expect(table, ALL, all.map(|rows| rows.len()), count);
        for (query, wanted) in [("SELECT count(*) FROM t", count.to_string().as_str())].iter().chain(checks) {
            let rows = self.rows(table, query).await;
            self.expect(table, query, rows.map(|rows| rows.join(";")), wanted.to_string());
        }
    }

    async fn finish(mut self) {
        assert!(self.harness.finished_tasks().await.iter().all(|tasks| *tasks > 0));
        assert!(self.failures.is_empty(), "{}", self.failures.join("\n\n"));
    }
}

#[test]
fn iceberg_tables_give_their_writers_rows() {
    check_iceberg_tables(0);
}

#[test]
fn iceberg_tables_give_them_on_workers() {
    check_iceberg_tables(2);
}

fn check_iceberg_tables(workers: usize) {
    block_on(async move {
        let Some(mut corpus) = Corpus::open("iceberg").await else { return };
        corpus.harness = corpus.harness.with_all_scans_on(workers).await;
        for case in ICEBERG {
            corpus.unpack(case.0);
            corpus.check(*case).await;
        }
        for (table, feature) in REFUSED_ICEBERG {
            corpus.unpack(table);
            let message = corpus.rows(table, "SELECT count(*) FROM t").await.unwrap_err();
            assert!([table, feature, "not supported"].iter().all(|part| message.contains(part)), "{message}");
        }
        corpus.finish().await;
    });
}

#[test]
fn iceberg_snapshots_have_the_rows_that_they_had() {
    block_on(async {
        let Some(mut corpus) = Corpus::open("iceberg").await else { return };
        for (table, counts) in ICEBERG_HISTORY {
            let files = fs::read_dir(corpus.unpack(table).join("metadata")).unwrap().map(|file| file.unwrap().path());
            let newest = files.filter(|file| file.extension().is_some_and(|end| end == "json")).max().unwrap();
            let metadata: serde_json::Value = serde_json::from_slice(&fs::read(newest).unwrap()).unwrap();
            let snapshots = metadata["snapshots"].as_array().unwrap();
            assert_eq!(snapshots.len(), counts.len(), "{table}");
            for (snapshot, count) in snapshots.iter().zip(*counts) {
                let query = format!("{ALL} FOR VERSION AS OF {}", snapshot["snapshot-id"]);
                let rows = corpus.rows(table, &query).await;
                corpus.expect(table, &query, rows.map(|rows| rows.len()), *count);
            }
        }
        corpus.finish().await;
    });
}

#[test]
fn delta_tables_give_their_writers_rows() {
    check_delta_tables(0);
}

#[test]
fn delta_tables_give_them_on_workers() {
    check_delta_tables(2);
}

fn check_delta_tables(workers: usize) {
    block_on(async move {
        let Some(mut corpus) = Corpus::open("delta").await else { return };
        corpus.harness = corpus.harness.with_all_scans_on(workers).await;
        for case in DELTA {
            let (table, folder) = (case.0, corpus.unpack(case.0));
            let unpacked = corpus.harness.lake_path(&format!("{table}_archive"));
            fs::rename(&folder, &unpacked).unwrap();
            fs::rename(unpacked.join("delta"), &folder).unwrap();
            corpus.check(*case).await;

            if unpacked.join("expected").exists() {
                let expected = format!("{table}_expected");
                fs::rename(unpacked.join("expected"), corpus.harness.lake_path(&expected)).unwrap();
                let query = match IN_THE_WRITERS_ZONE.iter().find(|(name, _)| *name == table) {
                    Some((_, column)) => format!("SELECT * EXCLUDE ({column}) FROM t"),
                    None => ALL.to_owned(),
                };
                let (actual, wanted) = (corpus.rows(table, &query).await, corpus.rows(&expected, &query).await);
                corpus.expect(table, "the full result", actual, wanted.unwrap());
            }
        }
        corpus.finish().await;
    });
}

#[test]
fn parquet_files_give_their_writers_rows() {
    block_on(async {
        let Some(mut corpus) = Corpus::open("parquet").await else { return };
        for case in PARQUET {
            let table = corpus.harness.lake_path(case.0);
            fs::create_dir(&table).unwrap();
            fs::copy(corpus.folder.join(format!("{}.parquet", case.0)), table.join("data")).unwrap();
            corpus.check(*case).await;
        }
        // Its values are quoted, and NULL is nothing.
        let csv = fs::read_to_string(corpus.folder.join("delta_byte_array_expect.csv")).unwrap();
        let row = |line: &str| {
            let values = line.split(',').map(|value| if value.is_empty() { "NULL" } else { value.trim_matches('"') });
            values.collect::<Vec<_>>().join(",")
        };
        let mut wanted: Vec<String> = csv.lines().skip(1).map(row).collect();
        wanted.sort();
        let actual = corpus.rows("delta_byte_array", ALL).await;
        corpus.expect("delta_byte_array", "the full result", actual, wanted);
        corpus.finish().await;
    });
}

#[test]
fn orc_files_give_their_writers_rows() {
    block_on(async {
        let Some(mut corpus) = Corpus::open("orc").await else { return };
        const ACID: &str = "full_acid_schema_but_no_acid_version";
        for name in ORC.iter().map(|case| case.0).chain([ACID]) {
            fs::create_dir(corpus.harness.lake_path(name)).unwrap();
            fs::copy(corpus.folder.join(format!("{name}.orc")), corpus.harness.lake_path(name).join("data")).unwrap();
        }
        for case in ORC {
            corpus.check(*case).await;
        }
        let refusal = corpus.rows(ACID, ALL).await.unwrap_err();
        assert!(refusal.contains("transactional (ACID)"), "{refusal}");

        for (table, columns) in ORC_RESULTS {
            let lines = Command::new("gzip").arg("-dc").arg(corpus.folder.join(format!("{table}.jsn.gz"))).output();
            let lines = String::from_utf8(lines.unwrap().stdout).unwrap();
            let results: Vec<Value> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
            for column in columns.split(' ') {
                let text = |value: &Value| match value {
                    Value::Null => "NULL".to_owned(),
                    Value::Bool(flag) => u8::from(*flag).to_string(),
                    Value::String(text) => text.clone(),
                    other => other.to_string(),
                };
                let wanted = normalised(results.iter().map(|row| text(&row[column])).collect());
                let actual = normalised(corpus.rows(table, &format!("SELECT `{column}` FROM t")).await.unwrap());
                assert_eq!(actual.len(), wanted.len(), "{table}");
                let difference = actual.iter().zip(&wanted).find(|(actual, wanted)| actual != wanted);
                corpus.expect(table, column, Ok(difference), None);
            }
        }
        corpus.finish().await;
    });
}

/// Sorted, and without the zeros that end a fraction.
fn normalised(mut values: Vec<String>) -> Vec<String> {
    for value in values.iter_mut().filter(|value| value.contains('.')) {
        value.truncate(value.trim_end_matches('0').trim_end_matches('.').len());
    }
    values.sort();
    values
}
