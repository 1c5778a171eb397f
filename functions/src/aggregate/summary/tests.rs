use super::*;

/// The summary of all the values, made by merging those of three parts.
fn merged<S: Summarizer>(values: impl Iterator<Item = Value<'static>>) -> Vec<u8> {
    let written = |summarizer: &S| {
        let mut bytes = Vec::new();
        summarizer.write(&mut bytes);
        bytes
    };
    let (mut parts, mut whole) = ([S::default(), S::default(), S::default(), S::default()], S::default());
    values.enumerate().for_each(|(position, value)| parts[position % 3].add(value));
    parts.iter().for_each(|part| whole.merge(&written(part)).unwrap());
    written(&whole)
}

#[test]
fn a_variance_does_not_cancel_around_a_large_mean() {
    let bytes = merged::<Moments>([4.0, 7.0, 13.0, 16.0].into_iter().map(|value| Value::Float(1e9 + value)));
    assert!((Moments::variance(&bytes, true).unwrap() - 30.0).abs() < 1e-6);
    let one = merged::<Moments>([Value::Float(3.0)].into_iter());
    assert_eq!((Moments::variance(&one, false), Moments::variance(&one, true)), (Some(0.0), None));
}

#[test]
fn a_value_set_keeps_extreme_numbers_and_empty_strings() {
    let numbers = [i128::MIN, -1, 0, -1, i128::MAX, 0, i128::MIN].map(Value::Whole);
    assert_eq!(ValueSet::count(&merged::<ValueSet>(numbers.into_iter())), Some(4));
    let strings = ["", "a", "ab", "a", ""].map(|text| Value::Bytes(text.as_bytes()));
    assert_eq!(merged::<ValueSet>(strings.into_iter()), b"\0\x03\0\x01a\x02ab");
    assert!(ValueSet::default().merge(b"\0\x01\x05a").is_none());
}

#[test]
fn a_sketch_is_within_four_standard_errors_and_ignores_order() {
    for count in [0, 1, 512, 513, 3000, 40_000, 300_000] {
        let bytes = merged::<Hashes>((0..count).chain(0..count / 2).map(Value::Whole));
        let allowed = if count <= 512 { 0.0 } else { 0.033 * count as f64 };
        assert!((Hashes::estimate(&bytes) as f64 - count as f64).abs() <= allowed, "{count}");
        assert_eq!(bytes, merged::<Hashes>((0..count).rev().map(Value::Whole)));
    }
}

#[test]
fn quantiles_interpolate_between_ranks() {
    let values = || [10.0, -20.0, 0.0, 40.0, 10.0].map(Value::Float).into_iter();
    for bytes in [merged::<ExactBuckets>(values()), merged::<RoundedBuckets>(values())] {
        assert_eq!(
            [0.0, 0.125, 0.5, 0.875, 1.0].map(|at| quantile(&bytes, |count| at * (count - 1.0)).unwrap()),
            [-20.0, -10.0, 10.0, 25.0, 40.0]
        );
    }
    assert_eq!(quantile(&[], |_| 0.0), None);
    let squares = merged::<RoundedBuckets>((0..=100_000).map(|root| Value::Float(f64::from(root).powi(2))));
    assert!((quantile(&squares, |count| 0.9 * (count - 1.0)).unwrap() / 8.1e9 - 1.0).abs() < 0.004);
}
