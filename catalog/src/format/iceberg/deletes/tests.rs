//! The cases are those of the specification's section on scan planning.

use std::time::{Duration, Instant};

use arrow::datatypes::{DataType, Field, Schema};
use hydrofoil_cache::FileTag;
use hydrofoil_conf::TableName;
use iceberg::spec::PrimitiveType;

use super::*;
use crate::{ColumnBinding, TableFormat, TableInfo, parquet_split, with_field_id};

const UNPARTITIONED: i32 = 0;

/// Specs 1 and 2 both partition by the identity of column 1.
fn reading() -> Reading {
    let info = TableInfo {
        name: TableName::new("lake", "db", "t"),
        format: TableFormat::Iceberg,
        schema: Arc::new(Schema::empty()),
        partitioning: Vec::new(),
        location: String::new(),
    };
    let identity =
        || SpecField { name: "p".into(), source_id: 1, transform: Transform::Identity, value_type: PrimitiveType::Int };
    Reading {
        info: Arc::new(info),
        columns: Vec::new(),
        specs: [(UNPARTITIONED, Vec::new()), (1, vec![identity()]), (2, vec![identity()])].into(),
        binding: ColumnBinding::FieldId,
        table_uuid: "t".into(),
        relocation: None,
    }
}

fn key(path: &str) -> FileKey {
    FileKey {
        scope: "".into(),
        store: "file://".into(),
        path: path.into(),
        size: 1,
        tag: FileTag::Immutable("t".into()),
    }
}

fn place(sequence_number: i64, spec_id: i32, value: i128) -> Placement {
    let partition = (spec_id != UNPARTITIONED).then_some(Some(Datum::Int(value))).into_iter().collect();
    Placement { sequence_number, spec_id, partition }
}

fn delete(name: &str, placement: Placement, kind: Kind) -> DeleteFile {
    DeleteFile { file: key(name), format: FileFormat::Parquet, placement, kind }
}

fn vector(name: &str, data_file: &str) -> DeleteFile {
    let deletes = Deletes::Vector { file: key(name), bytes: 4..40, cardinality: 1 };
    delete(name, place(5, 1, 7), Kind::Vector { data_file: data_file.into(), deletes })
}

fn index(files: &[DeleteFile]) -> DeleteIndex {
    let field = |id| Ok(Arc::new(with_field_id(Field::new("k", DataType::Int32, true), id)));
    DeleteIndex::new(files.iter().collect(), &reading(), field)
}

fn data(path: &str, placement: Placement) -> PlannedFile {
    PlannedFile { split: Arc::new(parquet_split(key(path))), recorded_path: path.into(), placement }
}

fn applied(files: &[DeleteFile], path: &str, placement: Placement) -> Vec<String> {
    let split = index(files).split(&data(path, placement), &reading()).unwrap();
    let files = split.deletes.iter().flat_map(|deletes| match deletes {
        Deletes::Positions { files, .. } | Deletes::Equality { files, .. } => &files.list()[files.first()..],
        Deletes::Vector { file, .. } => std::slice::from_ref(file),
        other => panic!("{other:?}"),
    });
    files.map(|file| file.path.to_string()).collect()
}

#[test]
fn positions_apply_from_their_own_commit_and_keys_only_to_earlier_ones() {
    let files = [
        delete("late keys", place(6, 1, 7), Kind::Equality(vec![2])),
        delete("keys", place(5, 1, 7), Kind::Equality(vec![2])),
        delete("positions", place(5, 1, 7), Kind::Positions(None)),
    ];
    assert_eq!(applied(&files, "/d", place(4, 1, 7)), ["positions", "keys", "late keys"]);
    assert_eq!(applied(&files, "/d", place(5, 1, 7)), ["positions", "late keys"]);
    assert_eq!(applied(&files, "/d", place(6, 1, 7)), [""; 0]);
}

#[test]
fn only_keys_without_a_partition_reach_other_partitions_and_specs() {
    let files = [
        delete("positions", place(5, 1, 7), Kind::Positions(None)),
        delete("unpartitioned positions", place(5, UNPARTITIONED, 0), Kind::Positions(None)),
        delete("keys", place(5, 1, 7), Kind::Equality(vec![2])),
        delete("global", place(5, UNPARTITIONED, 0), Kind::Equality(vec![2])),
    ];
    assert_eq!(applied(&files, "/d", place(1, 1, 7)), ["positions", "keys", "global"]);
    assert_eq!(applied(&files, "/d", place(1, 1, 8)), ["global"]);
    assert_eq!(applied(&files, "/d", place(1, 2, 7)), ["global"]);
    assert_eq!(applied(&files, "/d", place(1, UNPARTITIONED, 0)), ["unpartitioned positions", "global"]);
}

#[test]
fn a_vector_replaces_the_position_files_of_its_data_file() {
    let mut files = vec![
        vector("vector", "s3://lake/a"),
        delete("of a", place(4, 1, 7), Kind::Positions(Some("s3://lake/a".into()))),
        delete("of b", place(4, 1, 7), Kind::Positions(Some("/b".into()))),
        delete("keys", place(4, 1, 7), Kind::Equality(vec![2])),
    ];
    assert_eq!(applied(&files, "s3://lake/a", place(1, 1, 7)), ["vector", "keys"]);
    assert_eq!(applied(&files, "s3://lake/b", place(1, 1, 7)), ["of b", "keys"]);
    files.push(vector("second", "s3://lake/a"));
    let error = index(&files).split(&data("s3://lake/a", place(1, 1, 7)), &reading()).unwrap_err();
    assert!(error.message.contains("2 deletion vectors"), "{error}");
}

#[test]
fn a_key_that_is_a_partition_column_takes_the_partition_value() {
    let files = [delete("keys", place(5, UNPARTITIONED, 0), Kind::Equality(vec![0, 1]))];
    let split = index(&files).split(&data("/d", place(1, 1, 7)), &reading()).unwrap();
    assert!(matches!(&split.deletes[..], [Deletes::Equality { constants, .. }] if constants == &[(1, Datum::Int(7))]));
}

/// Pairing the files one by one would take over a billion steps.
#[test]
fn many_upserts_are_planned_in_linear_time() {
    const COMMITS: i64 = 50_000;
    let upsert = |commit: i64| delete(&commit.to_string(), place(commit, 1, 7), Kind::Equality(vec![2]));
    let (files, reading, start) = ((0..COMMITS).map(upsert).collect::<Vec<_>>(), reading(), Instant::now());
    let index = index(&files);
    let identity = |commit| index.split(&data("/d", place(commit, 1, 7)), &reading).unwrap().identity();
    assert_eq!((0..COMMITS).map(identity).collect::<std::collections::HashSet<_>>().len(), COMMITS as usize);
    assert!(start.elapsed() < Duration::from_secs(30));
}
