//! However a file is cut into groups, its records are the same.

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::DataType;
use hydrofoil_catalog::{CsvDialect, RowColumn, RowEncoding, RowEnd, RowFormat};

use super::*;
use crate::scan::rows::tests::file;

/// The values of the columns `a` and `b`, or the error.
async fn read(text: &str, syntax: &RecordSyntax, group_bytes: usize) -> Result<Vec<Vec<Option<String>>>> {
    let (file, files) = file(text.as_bytes());
    let column = |name| RowColumn { field: Field::new(name, DataType::Utf8View, true), limits: Vec::new() };
    let declared = vec![column("a"), column("b")];
    let format = RowFormat::new(RowEncoding::Records(syntax.clone()), declared.clone(), declared)?;
    let (mut records, mut columns) = (Records::new(syntax, &file, group_bytes)?, Columns::new(&format, 0..2));
    while !records.text.is_finished() {
        records.next(Source { file: &file, files: &files }).await?.decode(&mut columns)?;
    }
    let values = |packed: crate::scan::packed::Packed| {
        packed.unpack().unwrap().as_string_view().iter().map(|value| value.map(str::to_owned)).collect::<Vec<_>>()
    };
    Ok(columns.finish().into_iter().map(|arrays| arrays.into_iter().flat_map(values).collect()).collect())
}

async fn check(text: &str, syntax: RecordSyntax, expected: [&[Option<&str>]; 2], damage: &str, line: usize) {
    let expected = expected.map(|column| column.iter().map(|value| value.map(str::to_owned)).collect::<Vec<_>>());
    for group_bytes in 1..=text.len() + 1 {
        assert_eq!(read(text, &syntax, group_bytes).await.unwrap(), expected, "{group_bytes}");
        let message = read(&format!("{text}{damage}"), &syntax, group_bytes).await.unwrap_err().message;
        assert!(message.contains(&format!("line {line}:")), "{group_bytes}: {message}");
    }
}

#[tokio::test]
async fn csv_rows_may_span_lines_and_groups() {
    let dialect = CsvDialect {
        separator: "|¦".into(),
        row_end: RowEnd::AnyBreak,
        enclose: Some(b'"'),
        is_enclose_chosen: true,
        escape: Some(b'\\'),
        header_rows: 1,
        trims_spaces: true,
        detects_types: true,
        fills_short_rows: false,
    };
    let text = "\u{feff}\"x\ny\"\r\n\"a\"\"\r\n|¦\" |¦ é|5\" \r\n\r\n\\N|¦\"\\\\N\"\r\\|¦\\\n|¦";
    let expected = [&[Some("a\"\r\n|¦"), None, Some("|¦\n")][..], &[Some("é|5\""), Some("\\N"), Some("")]];
    check(text, RecordSyntax::Csv(dialect), expected, "\n\"open", 9).await;
}

#[tokio::test]
async fn json_objects_may_span_lines_and_groups() {
    let text = "\u{feff}[{\"a\": -1.5e+3,\r\n \"b\": \"é}\\u00e9\"} ,\r\n{\"b\": [true, {}]}]\n{\"a\": null}{}[]";
    let expected = [&[Some("-1.5e+3"), None, None, None][..], &[Some("é}é"), Some("[true,{}]"), None, None]];
    check(text, RecordSyntax::Json, expected, "\n[{},\n]", 6).await;
}

#[test]
fn a_column_of_views_holds_the_fields_however_rows_are_found() {
    let values = [
        "",
        "é",
        "twelve bytes",
        "thirteen byte",
        "a\rb",
        "a value that is longer than one block of sixty-four bytes, by far, é",
    ];
    for (row_end, delimiter) in
        [(RowEnd::LineFeed, "\r\n"), (RowEnd::Text("|\n".into()), "|\n"), (RowEnd::Text("\u{2}".into()), "\u{2}")]
    {
        let mut parser = CsvParser::new(&CsvDialect { separator: "|".into(), row_end, ..CsvDialect::default() });
        let text: String = values.iter().map(|value| format!("\\N|{value}|{value}{delimiter}")).collect();
        for cut in (0..=text.len()).filter(|cut| text.is_char_boundary(*cut)) {
            let (mut rows, first) = (CsvRows::default(), Window::new(&text.as_bytes()[..cut], false, 1).unwrap());
            let (length, first_line) = parser.parse(&first, &mut rows).unwrap();
            assert!(parser.skip(&first).is_none_or(|skipped| skipped == (length, first_line)), "{cut}");
            parser.parse(&Window { text: &text[length..], is_last: true, first_line }, &mut rows).unwrap();
            let all: Vec<_> = rows.rows.iter().collect();
            assert!(all.iter().map(|row| (row.line, row.width())).eq((1..=6).map(|line| (line, 3))), "{cut}");
            let columns = [rows.column(&all, 0, false), rows.column(&all, 1, true), rows.column(&all, 2, false)];
            columns.iter().for_each(|column| column.to_data().validate_full().unwrap());
            assert_eq!(columns[0].null_count(), 6);
            assert!(columns[1].iter().eq(values.map(|value| (!value.is_empty()).then_some(value))));
            assert!(columns[2].iter().eq(values.map(Some)));
        }
    }
}
