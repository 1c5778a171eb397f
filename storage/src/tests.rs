use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{Int32Array, RecordBatch};
use hydrofoil_catalog::{Datum, Predicate};
use hydrofoil_conf::{ErrorKind, TableName};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::*;

fn table(id: u64) -> NativeTable {
    NativeTable {
        id,
        version: 0,
        columns: vec![Column::new(1, "n".to_owned(), ColumnType::Int, ColumnRole::Visible)],
        next_column_id: 2,
        sort_key: vec![1],
        distribution: Distribution { hash_key: Vec::new(), buckets: 1 },
        ..NativeTable::default()
    }
}

fn write(storage: &Storage, id: u64, values: Vec<i32>) -> Written {
    let files = storage.new_files();
    let mut writer = SegmentWriter::new(table(id).into(), files.clone());
    let rows = RecordBatch::try_new(table(id).schema(), vec![Arc::new(Int32Array::from(values))]).unwrap();
    writer.write(&[], 0, &rows).unwrap();
    Written { partitions: writer.finish().unwrap(), files }
}

fn replace(storage: &Storage, transaction: &mut Transaction, id: u64, values: Vec<i32>) {
    let mut draft = storage.draft(&transaction.snapshot(), table(id)).unwrap();
    draft.replace(|_| true, write(storage, id, values)).unwrap();
    draft.commit(transaction).unwrap();
}

async fn commit(storage: &Storage, id: u64, values: Vec<i32>) {
    let mut transaction = Transaction::new(storage.metadata().snapshot());
    replace(storage, &mut transaction, id, values);
    storage.metadata().commit(transaction).await.unwrap();
}

fn rows(storage: &Storage, id: u64) -> u64 {
    table(id).partitions(&storage.metadata().snapshot()).unwrap().iter().map(|(_, partition)| partition.rows()).sum()
}

fn files(directory: &Path, id: u64) -> usize {
    std::fs::read_dir(directory.join(format!("tablets/{id}"))).map_or(0, Iterator::count)
}

/// The buckets are from the reference XXH3, through Python's `xxhash`.
#[test]
fn key_bytes_and_buckets_never_change() {
    let text = Datum::Text("AIR".into());
    for (key, bytes, bucket) in [
        (vec![Datum::Int(7)], "0180000000000000000000000000000007", 469),
        (vec![Datum::Int(-1)], "017fffffffffffffffffffffffffffffff", 648),
        (vec![text.clone()], "014149520000", 178),
        (vec![Datum::Null], "00", 219),
        (vec![Datum::Int(7), text], "0180000000000000000000000000000007014149520000", 113),
    ] {
        assert_eq!(partition_key(&key), bytes);
        assert_eq!(bucket_of(&Datum::key(&key), 1024), bucket);
    }
}

/// The bytes were packed from the documented layout with Python's `struct` and `zlib`.
#[test]
fn the_sidecar_layout_never_changes_and_any_flipped_bit_is_noticed() {
    let golden = hex::decode(
        "4846534901000000280000000400000000000000640000000000000004030201640000000000000096000000000000000700\
         00000200000015000000010400000000000001000000000400000001610000aec5cc5b",
    )
    .unwrap();
    let keys = vec![Datum::key([&Datum::Null]), Datum::key([&Datum::Text("a".into())])];
    let index =
        SegmentIndex { blocks: vec![(4..100, 0x0102_0304), (100..150, 7)], rows: 1025, keys, places: Vec::new() };
    assert_eq!(index.encode(), golden);
    assert_eq!(SegmentIndex::decode(&golden), Some(index));
    for bit in 0..golden.len() * 8 {
        let mut damaged = golden.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(SegmentIndex::decode(&damaged), None);
    }
}

#[test]
fn the_sparse_index_keeps_every_matching_row_and_skips_most_others() {
    let mut random = StdRng::seed_from_u64(1);
    let mut value =
        |limit| if random.random_ratio(1, 50) { Datum::Null } else { Datum::Int(random.random_range(-5..limit)) };
    let mut rows: Vec<[Datum; 2]> = (0..100_000).map(|_| [value(5), value(1000)]).collect();
    rows.sort();
    let keys = rows.iter().step_by(1024).map(Datum::key).collect();
    let index = SegmentIndex { blocks: Vec::new(), rows: rows.len(), keys, places: Vec::new() };

    for _ in 0..200 {
        let first = [random.random_range(-6..0), random.random_range(0..6)].map(Datum::Int);
        let low = random.random_range(-10..1000);
        let second = Datum::Int(low)..=Datum::Int(low + random.random_range(0..50));
        let predicate = Predicate::And(vec![
            Predicate::Or(vec![Predicate::In { column: 0, values: first.to_vec() }, Predicate::IsNull(0)]),
            Predicate::Range {
                column: 1,
                low: Bound::Included(second.start().clone()),
                high: Bound::Included(second.end().clone()),
            },
        ]);
        let ranges = index.matching_rows(&[0, 1], &predicate);
        let matches = |row: &[Datum; 2]| (first.contains(&row[0]) || row[0] == Datum::Null) && second.contains(&row[1]);
        let found: usize =
            ranges.iter().map(|range| rows[range.clone()].iter().filter(|row| matches(row)).count()).sum();
        assert_eq!(found, rows.iter().filter(|row| matches(row)).count());
        assert!(ranges.iter().map(|range| range.len()).sum::<usize>() <= 3 * 2048);
    }
}

#[tokio::test]
async fn a_commit_of_two_tables_is_all_or_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let storage = Storage::open(directory.path()).await.unwrap();
    let mut both = Transaction::new(storage.metadata().snapshot());
    replace(&storage, &mut both, 1, vec![1, 2]);
    replace(&storage, &mut both, 2, vec![1, 2]);
    commit(&storage, 2, vec![1, 2, 3]).await;

    assert_eq!(storage.metadata().commit(both).await.unwrap_err().kind, ErrorKind::Conflict);
    drop(storage);
    let storage = Storage::open(directory.path()).await.unwrap();
    storage.collect_garbage().unwrap();
    assert_eq!((rows(&storage, 1), rows(&storage, 2)), (0, 3));
    assert_eq!((files(directory.path(), 1), files(directory.path(), 2)), (0, 2));
}

#[tokio::test]
async fn a_newer_epoch_fences_the_older_writer() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("metadata.db");
    let (older, newer) = (Metadata::open(&path).await.unwrap(), Metadata::open(&path).await.unwrap());
    let refused = older.update(|transaction| table(1).save(transaction)).await.unwrap_err();
    assert!(refused.message.contains("taken over"), "{refused}");
    newer.update(|transaction| table(1).save(transaction)).await.unwrap();
}

#[tokio::test]
async fn files_are_collected_only_when_no_reader_or_writer_holds_them() {
    let directory = tempfile::tempdir().unwrap();
    let storage = Storage::open(directory.path()).await.unwrap();
    let files_left = || storage.collect_garbage().map(|()| files(directory.path(), 1)).unwrap();
    commit(&storage, 1, vec![1]).await;
    let reader = storage.version(&storage.metadata().snapshot(), 1, &TableName::new("c", "d", "t")).unwrap();
    commit(&storage, 1, vec![2]).await;
    let uncommitted = write(&storage, 1, vec![3]);

    assert_eq!(files_left(), 6);
    drop(reader);
    assert_eq!(files_left(), 4);
    drop(uncommitted);
    assert_eq!(files_left(), 2);
}

#[tokio::test]
async fn a_lost_metadata_database_does_not_cost_the_segments() {
    let directory = tempfile::tempdir().unwrap();
    commit(&Storage::open(directory.path()).await.unwrap(), 1, vec![1]).await;
    std::fs::remove_file(directory.path().join("metadata.db")).unwrap();
    let refused = Storage::open(directory.path()).await.err().unwrap();
    assert!(refused.message.contains("metadata.db is missing"), "{refused}");
    assert_eq!(files(directory.path(), 1), 2);
}

#[tokio::test]
async fn a_tablet_that_is_added_to_and_deleted_from_stays_small() {
    let directory = tempfile::tempdir().unwrap();
    let storage = Storage::open(directory.path()).await.unwrap();
    let name = TableName::new("c", "d", "t");
    commit(&storage, 1, (0..1000).collect()).await;
    let mut rewritten = 0;
    for round in 0..100 {
        let mut transaction = Transaction::new(storage.metadata().snapshot());
        let mut draft = storage.draft(&transaction.snapshot(), table(1)).unwrap();
        let before = rows(&storage, 1);
        draft.add(write(&storage, 1, (0..10).collect()));
        if let Some(crowded) = draft.take_crowded(&name).unwrap() {
            let splits = crowded.splits(&Predicate::Always).await.unwrap();
            let count = splits.iter().map(|split| split.row_count.unwrap()).sum::<u64>();
            rewritten += count;
            draft.add(write(&storage, 1, (0..count as i32).collect()));
        }
        draft.commit(&mut transaction).unwrap();
        storage.metadata().commit(transaction).await.unwrap();
        storage.collect_garbage().unwrap();
        assert_eq!(rows(&storage, 1), before + 10);
        assert!(files(directory.path(), 1) <= 2 * 10, "round {round}");
    }
    assert!(rewritten < 8 * 1000, "{rewritten} rows were rewritten");

    commit(&storage, 1, (0..10).collect()).await;
    let mut draft = storage.draft(&storage.metadata().snapshot(), table(1)).unwrap();
    draft.delete_rows([(0, (0..4).collect())].into()).unwrap();
    assert!(draft.take_crowded(&name).unwrap().is_none());
    draft.delete_rows([(0, (4..6).collect())].into()).unwrap();
    assert!(draft.take_crowded(&name).unwrap().is_some());
}

#[test]
fn a_flipped_bit_in_a_delete_vector_is_noticed() {
    let rows = roaring::RoaringBitmap::from_iter([1, 5, 70_000]);
    let (name, bytes) = delete_vector::encode(&rows).unwrap();
    let path = format!("1/lease.1.{name}");
    assert_eq!(decode_delete_vector(&path, &bytes).unwrap(), rows);
    for bit in 0..bytes.len() * 8 {
        let mut damaged = bytes.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(decode_delete_vector(&path, &damaged).is_err());
    }
}
