use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, Int64Array, StringViewArray};
use hydrofoil_functions::text::write_value;
use hydrofoil_storage::ColumnType::{self, *};

use super::fit::fit;

/// Each row's value, or `!` if it does not fit.
fn fitted(source: ArrayRef, to: &ColumnType) -> std::string::String {
    let fitted = fit(&source, to, Default::default()).unwrap();
    assert_eq!(fitted.values.data_type(), &to.to_arrow());
    let row = |row| {
        let mut text = Vec::new();
        match fitted.misfits.iter().any(|misfit| misfit.row == row) {
            true => text.push(b'!'),
            false => write_value(&fitted.values, row, &mut text),
        }
        std::string::String::from_utf8(text).unwrap()
    };
    (0..source.len()).map(row).collect::<Vec<_>>().join("|")
}

fn texts(rows: &str) -> ArrayRef {
    Arc::new(rows.split('|').map(|text| (text != "NULL").then_some(text)).collect::<StringViewArray>())
}

#[test]
fn each_text_fits_exactly_or_is_reported() {
    let pair = Struct(vec![("a".into(), Int), ("b".into(), Varchar(2))]);
    for (to, given, expected) in [
        (Tinyint, "127|128|-128| 5 |5.0|5.5|1e2||x|-|NULL|1.2.3", "127|!|-128|5|5|!|100|!|!|!|NULL|!"),
        (Bigint, "9223372036854775807|9223372036854775808|+1", "9223372036854775807|!|1"),
        (Decimal(4, 2), "99.99|100|-.5|1.230|1.235|7.", "99.99|!|-0.50|1.23|!|7.00"),
        (Float, "1.5|1e39|nan", "1.5|!|!"),
        (Boolean, "true|0|2|FALSE|yes", "1|0|!|0|!"),
        (
            Date,
            "2024-02-29|2023-02-29|20240102|2024-01-02 00:00:00|2024-01-02 00:00:01",
            "2024-02-29|!|2024-01-02|2024-01-02|!",
        ),
        (Varchar(3), "abc|abcd|水|éé", "abc|!|水|!"),
        (Json, "{\"a\": 1}|{a}|", "{\"a\": 1}|!|!"),
        (Array(Tinyint.into()), "[1, null]|[]|[300]|NULL|[1|[1,]|[2]", "[1,null]|[]|!|NULL|!|!|[2]"),
        (Array(Varchar(9).into()), r#"["a,]", 'b\'']"#, r#"["a,]","b'"]"#),
        (Map(Int.into(), Int.into()), "{1:2, \"3\":null}|{null:1}|{x:1}|{4:5}", "{1:2,3:null}|!|!|{4:5}"),
        (pair, r#"{"B":"x"}|{"c":1}|NULL|{"a":1,"b":"xyz"}"#, r#"{"a":null,"b":"x"}|!|NULL|!"#),
    ] {
        assert_eq!(fitted(texts(given), &to), expected, "{to}");
    }
}

#[test]
fn typed_values_are_not_wrapped_or_cut() {
    let integers: ArrayRef = Arc::new(Int64Array::from(vec![Some(1), Some(40_000), None]));
    assert_eq!(fitted(Arc::clone(&integers), &Smallint), "1|!|NULL");
    assert_eq!(fitted(integers, &Decimal(5, 1)), "1.0|!|NULL");
    let doubles: ArrayRef = Arc::new(Float64Array::from(vec![2.0, 0.1 + 0.2, f64::NAN, 1e300]));
    assert_eq!(fitted(Arc::clone(&doubles), &Int), "2|!|!|!");
    assert_eq!(fitted(doubles, &Decimal(5, 2)), "2.00|0.30|!|!");
}

#[test]
fn a_slice_of_lists_reports_its_own_rows() {
    let lists = fit(&texts("[300]|[1]|[2,300]|[300]"), &Array(Int.into()), Default::default()).unwrap().values;
    assert_eq!(fitted(lists.slice(1, 2), &Array(Tinyint.into())), "[1]|!");
}
