use bytes::Bytes;

use super::runs::{Bits, ByteRuns, Integers, Sign, wide_integers};

fn integers(stored: &'static [u8], is_v2: bool, count: usize) -> Vec<i64> {
    let mut stream = Integers::new(Bytes::from_static(stored), is_v2, Sign::Unsigned);
    let values = [stream.take(2).unwrap(), stream.take(count - 2).unwrap()].concat();
    assert!(stream.take(1).is_err());
    values
}

/// The examples in ORC's specification.
#[test]
fn runs_of_integers_decode() {
    assert_eq!(integers(&[0x61, 0xff, 0x64], false, 100), (1..=100).rev().collect::<Vec<_>>());
    assert_eq!(integers(&[0xfb, 0x02, 0x03, 0x06, 0x07, 0xb], false, 5), [2, 3, 6, 7, 11]);
    assert_eq!(integers(&[0x0a, 0x27, 0x10], true, 5), [10000; 5]);
    let direct = &[0x5e, 0x03, 0x5c, 0xa1, 0xab, 0x1e, 0xde, 0xad, 0xbe, 0xef];
    assert_eq!(integers(direct, true, 4), [23713, 43806, 57005, 48879]);
    let delta = &[0xc6, 0x09, 0x02, 0x02, 0x22, 0x42, 0x42, 0x46];
    assert_eq!(integers(delta, true, 10), [2, 3, 5, 7, 11, 13, 17, 19, 23, 29]);
    let patched = &[
        0x8e, 0x13, 0x2b, 0x21, 0x07, 0xd0, 0x1e, 0x00, 0x14, 0x70, 0x28, 0x32, 0x3c, 0x46, 0x50, 0x5a, 0x64, 0x6e,
        0x78, 0x82, 0x8c, 0x96, 0xa0, 0xaa, 0xb4, 0xbe, 0xfc, 0xe8,
    ];
    let expected: Vec<i64> = [2030, 2000, 2020, 1_000_000].into_iter().chain((2040..2200).step_by(10)).collect();
    assert_eq!(integers(patched, true, 20), expected);
}

#[test]
fn bits_go_on_within_a_byte() {
    let mut bits = Bits::new(Bytes::from_static(&[0xfe, 0b1010_0001, 0b1000_0000]));
    let mut next = |count| bits.take(count).unwrap().iter().map(u8::from).collect::<Vec<_>>();
    assert_eq!([next(3), next(0), next(4), next(3)].concat(), [1, 0, 1, 0, 0, 0, 0, 1, 1, 0]);
    assert_eq!(ByteRuns::new(Bytes::from_static(&[0x61, 0x00])).take(100).unwrap(), [0; 100]);
}

#[test]
fn wide_integers_decode_at_every_length() {
    let values: Vec<i128> = (0..127).flat_map(|bits| [1 << bits, -(1 << bits), (1 << bits) - 1]).collect();
    let mut stored = Vec::new();
    for value in &values {
        let mut zigzag = ((value << 1) ^ (value >> 127)) as u128;
        while zigzag >= 0x80 {
            stored.push(zigzag as u8 | 0x80);
            zigzag >>= 7;
        }
        stored.push(zigzag as u8);
    }
    assert_eq!(wide_integers(&mut stored.into(), values.len()).unwrap(), values);
}

#[test]
fn a_huge_count_fails_without_taking_memory() {
    let stream = || Bytes::from_static(&[0x0a, 0x27, 0x10]);
    assert!(Integers::new(stream(), true, Sign::Zigzag).take(1 << 50).is_err());
    assert!(Bits::new(stream()).take(1 << 50).is_err());
    assert!(wide_integers(&mut stream(), 1 << 50).is_err());
}
