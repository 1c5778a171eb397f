//! Merge rules as Hudi's mergers and payload classes define them, and delete blocks encoded from its Avro schema.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, TimeUnit};
use hydrofoil_cache::{FileKey, FileTag};
use hydrofoil_catalog::{Datum, EventTime, Reach};
use hydrofoil_conf::Result;

use super::delete_block;
use super::merge::{Merge, Write};

#[derive(Clone, Copy)]
enum Logged {
    Update(i128),
    Delete(Option<i128>),
}
use Logged::{Delete, Update};

/// The winner among a base row at time 5, which is row 0, and the logged writes, which are rows from 1.
fn winner(reach: Option<Reach>, logged: &[Logged]) -> Option<u32> {
    let (mut merge, mut rows) = (Merge::new(reach, false), vec![0]);
    for (row, write) in (1..).zip(logged) {
        let write = match write {
            Update(time) => Write { row: Some(row), time: Some(Datum::Int(*time)), is_partial: false },
            Delete(time) => Write { row: None, time: time.map(Datum::Int), is_partial: false },
        };
        rows.extend(write.row);
        merge.add_logged("key", write);
    }
    merge.add_base("key", 0, || Some(Datum::Int(5))).unwrap();
    rows.retain(|row| !merge.losers.contains(*row));
    assert!(rows.len() < 2);
    rows.pop()
}

#[test]
fn each_rule_picks_its_winner() {
    let rules = [None, Some(Reach::Everything), Some(Reach::LogsAndUpdates), Some(Reach::Logs)];
    let cases: [(&[Logged], _); 10] = [
        (&[], [Some(0); 4]),
        (&[Update(5), Update(5)], [Some(2); 4]),
        (&[Update(4)], [Some(1), Some(0), Some(0), Some(1)]),
        (&[Update(7), Update(6)], [Some(2), Some(1), Some(1), Some(1)]),
        (&[Update(7), Delete(None)], [None; 4]),
        (&[Delete(Some(4))], [None, Some(0), None, None]),
        (&[Update(7), Delete(Some(6))], [None, Some(1), Some(1), Some(1)]),
        (&[Delete(Some(7)), Update(6)], [Some(2), None, Some(2), Some(2)]),
        (&[Delete(None), Update(6)], [Some(2); 4]),
        (&[Delete(None), Delete(Some(4))], [None; 4]),
    ];
    for (case, (logged, expected)) in cases.into_iter().enumerate() {
        assert_eq!(rules.map(|reach| winner(reach, logged)), expected, "case {case}");
    }
}

#[test]
fn a_partial_update_falls_back_on_the_rows_that_it_met() {
    let donors = |times: &[i128]| {
        let mut merge = Merge::new(Some(Reach::Everything), false);
        for (row, time) in (1..).zip(times) {
            merge.add_logged("key", Write { row: Some(row), time: Some(Datum::Int(*time)), is_partial: true });
        }
        merge.add_base("key", 0, || Some(Datum::Int(5))).unwrap();
        merge.donors.retain(|row, _| !merge.losers.contains(*row));
        Vec::from_iter(merge.donors.into_iter().map(|(winner, rows)| (winner, Vec::from(rows))))
    };
    assert_eq!(donors(&[6, 7, 8]), [(3, vec![2, 1, 0])]);
    assert_eq!(donors(&[8, 6, 7, 9]), [(4, vec![1, 2, 3, 0])]);
    assert_eq!(donors(&[3, 4]), []);
}

#[test]
fn of_a_repeated_key_only_the_first_base_row_is_merged() {
    let merged = |has_positions| {
        let mut merge = Merge::new(None, has_positions);
        merge.add_logged("key", Write { row: Some(3), time: None, is_partial: false });
        (0..).zip(["other", "key", "key"]).try_for_each(|(row, key)| merge.add_base(key, row, || None))?;
        Result::<_>::Ok(Vec::from_iter(merge.losers))
    };
    assert_eq!(merged(false).unwrap(), [1]);
    assert!(merged(true).unwrap_err().message.contains("repeated record key"));
}

/// Of one delete of the key `k`, whose event time is encoded as `time`.
fn event_time(data_type: DataType, is_in_millis: bool, time: &[u8]) -> Result<Option<Datum>> {
    let file = FileKey {
        scope: "".into(),
        store: "file://".into(),
        path: "log".into(),
        size: 0,
        tag: FileTag::Prefix("".into()),
    };
    let rule =
        EventTime { column: Arc::new(Field::new("ts", data_type, true)), is_in_millis, reach: Reach::Everything };
    let mut deletes = delete_block::decode(&file, &[b"\x02\x02\x02k\x00", time, b"\x00"].concat(), Some(&rule))?;
    let (key, time) = deletes.remove(0);
    assert_eq!(key, "k");
    Ok(time)
}

#[test]
fn a_delete_has_an_event_time_of_its_columns_type_or_none() {
    let timestamp = DataType::Timestamp(TimeUnit::Microsecond, None);
    for (data_type, is_in_millis, time, expected) in [
        (DataType::Int64, false, &b"\x00"[..], None),
        (DataType::Utf8View, false, b"\x04\x00", None),
        (DataType::Int64, false, b"\x06\x00", Some(Datum::Int(0))),
        (DataType::Int32, false, b"\x04\x03", Some(Datum::Int(-2))),
        (DataType::Utf8View, false, b"\x0e\x02a", Some(Datum::Text("a".into()))),
        (timestamp.clone(), true, b"\x06\x0e", Some(Datum::Int(7000))),
        (timestamp, true, b"\x16\x0e", Some(Datum::Int(7))),
        // 10^15 at scale 15.
        (DataType::Decimal128(5, 2), false, b"\x12\x0e\x03\x8d\x7e\xa4\xc6\x80\x00", Some(Datum::Int(100))),
    ] {
        assert_eq!(event_time(data_type, is_in_millis, time).unwrap(), expected, "{time:?}");
    }
    assert!(event_time(DataType::Int64, false, b"\x0e\x02a").unwrap_err().message.contains("column `ts`"));
    assert!(event_time(DataType::Int64, false, b"\x7e").unwrap_err().message.contains("damaged"));
}
