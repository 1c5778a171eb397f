use std::collections::HashMap;

use arrow::array::{ArrayRef, Decimal128Array, Int16Array, Int32Array, Int64Array, StringViewArray};
use hydrofoil_catalog::Datum;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::{KeyColumns, SegmentFiles, Storage};

fn keys_of(columns: &[ArrayRef]) -> Keys {
    Keys::of(&KeyColumns::new(columns).unwrap(), columns[0].len())
}

/// The row of each wanted key, in the order of the keys' numbers.
fn rows_in(storage: &Storage, bytes: &[u8], wanted: &Keys) -> Result<Vec<Option<u32>>> {
    let (files, cache) = (storage.new_files(), DecodedCache::new(1 << 20));
    let record = format!(
        r#"{{"path":"{}","bucket":0,"rows":0,"bytes":0,"index_bytes":0,"sort_key":[],"bounds":[],"key_file":[[1],{}]}}"#,
        files.unused_path(crate::volumes::Folder { table: 1, volume: crate::VolumeId::BUILTIN }, None, "parquet"),
        bytes.len()
    );
    let segment: Segment = serde_json::from_str(&record).unwrap();
    files.write(segment.volume(), &[(&segment.key_path(), bytes, true)])?;
    let order = Vec::from_iter(wanted.order().into_iter().map(|key| (wanted.code(key), key)));
    let mut rows = vec![None; order.len()];
    KeyFile::open(&segment, &[1], &files, &cache)?
        .find(wanted, &order, |at, row| rows[order[at].1 as usize] = Some(row))?;
    Ok(rows)
}

/// The bytes were packed from the documented layout with Python's `struct` and `zlib`, and the reference XXH3.
#[tokio::test]
async fn the_layout_never_changes_and_any_flipped_bit_is_noticed() {
    let directory = tempfile::tempdir().unwrap();
    let storage = Storage::open(directory.path()).await.unwrap();
    let numbers = "03000000000000000201000008002d01010200ffffffffffffff7f2c0100000000008013000000000000003b57064f01000000\
                   321c56aa48464b49";
    let pairs = "020000000000000008010000000000000000ee9ad7988bf6432e0001080000000b00000001d8040203414952010100c1062067\
                 8e8727beafa1f7ff197e6bec2f00000000000000e01d532401000000e3635f9848464b49";
    let cases: [(&str, Vec<ArrayRef>); 3] = [
        (numbers, vec![Arc::new(Int16Array::from(vec![300, -1, 7]))]),
        (numbers, vec![Arc::new(Decimal128Array::from(vec![300, -1, 7]))]),
        (
            pairs,
            vec![Arc::new(Int32Array::from(vec![300, -1])), Arc::new(StringViewArray::from(vec![Some("AIR"), None]))],
        ),
    ];
    for (golden, columns) in cases {
        let (golden, keys) = (hex::decode(golden).unwrap(), keys_of(&columns));
        assert_eq!(encode(&keys).unwrap(), golden);
        assert!(rows_in(&storage, &golden, &keys).unwrap().into_iter().eq((0..columns[0].len() as u32).map(Some)));
        for bit in 0..golden.len() * 8 {
            let mut damaged = golden.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(rows_in(&storage, &damaged, &keys).unwrap_err().message.contains(".keys"));
        }
    }
}

#[tokio::test]
async fn keys_are_told_apart_even_if_their_codes_are_equal() {
    let directory = tempfile::tempdir().unwrap();
    let (storage, mut random) = (Storage::open(directory.path()).await.unwrap(), StdRng::seed_from_u64(1));
    // Crowded codes, dense ones, and ones that need all eight bytes.
    for (codes, step, stored_count, wanted_count) in
        [(200, 1, 9000, 9000), (9000, 3, 9000, 40), (500, u64::MAX / 499, 30, 9000)]
    {
        let mut some_keys = |count| {
            let (mut keys, mut rows) = (Keys::default(), HashMap::new());
            for _ in 0..count {
                let key =
                    (random.random_range(0..codes) * step, vec![7; random.random_range(0..1 + 9000 / codes as usize)]);
                if !rows.contains_key(&key) {
                    keys.push(key.0, &key.1);
                    rows.insert(key, rows.len() as u32);
                }
            }
            (keys, rows)
        };
        let ((stored, rows), (wanted, numbers)) = (some_keys(stored_count), some_keys(wanted_count));
        let found = rows_in(&storage, &encode(&stored).unwrap(), &wanted).unwrap();
        assert!(numbers.iter().all(|(key, number)| found[*number as usize] == rows.get(key).copied()));
        assert!(found.iter().any(Option::is_some) && found.iter().any(Option::is_none));
    }
}

#[test]
fn columns_give_the_key_bytes_of_their_values() {
    let columns: [ArrayRef; 3] = [
        Arc::new(Int64Array::from(vec![Some(i64::MIN), None])),
        Arc::new(StringViewArray::from(vec![None, Some("a\0b")])),
        Arc::new(Decimal128Array::from(vec![i128::MAX, -1])),
    ];
    let mut key = Vec::new();
    for row in 0..2 {
        KeyColumns::new(&columns).unwrap().key_bytes(row, &mut key);
        assert_eq!(key, Datum::key(&columns.each_ref().map(|column| Datum::from_array(column, row).unwrap())));
    }
}
