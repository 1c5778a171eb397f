//! The columns of one group as they are decoded: from the partition's types to the table's, and packed.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, StringViewArray};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use hydrofoil_catalog::{ColumnBinding, LineSyntax, RowFormat, TextLimit};
use hydrofoil_conf::{Error, Result};

use super::{csv, delimited, framing, json};
use crate::scan::conform::conform;
use crate::scan::leaves::map_leaves;
use crate::scan::packed::Packed;
use crate::scan::parquet_file::BATCH_ROWS;

/// In a field's metadata: the name that the partition gives it.
pub(super) const STORED_NAME: &str = "stored_name";

pub(super) struct Columns<'a> {
    format: &'a RowFormat,
    /// In order, each column's position in a row and what to decode it as.
    pub wanted: Vec<(usize, Field)>,
    arrays: Vec<Vec<Packed>>,
    rows: usize,
}

impl<'a> Columns<'a> {
    pub fn new(format: &'a RowFormat, columns: impl Iterator<Item = usize>) -> Self {
        let read_as = |column: usize| (column, read_as(&format.stored[column].field, &format.declared[column].field));
        let wanted: Vec<_> = columns.map(read_as).collect();
        Self { format, arrays: vec![Vec::new(); wanted.len()], wanted, rows: 0 }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// All of the table's, wanted or not.
    pub fn declared(&self) -> impl Iterator<Item = &'a Field> + use<'a> {
        self.format.declared.iter().map(|column| &column.field)
    }

    pub fn add_lines(&mut self, text: &[u8], syntax: &LineSyntax) -> Result<()> {
        let text = match syntax {
            LineSyntax::Delimited(syntax) => in_utf8(text, syntax.charset.as_deref())?,
            _ => Cow::Borrowed(text),
        };
        let mut lines = framing::lines(&text).peekable();
        while lines.peek().is_some() {
            let batch: Vec<&[u8]> = lines.by_ref().take(BATCH_ROWS).collect();
            let arrays = match syntax {
                LineSyntax::Delimited(syntax) => {
                    delimited::columns(&batch, syntax, self.format.stored.len(), &self.wanted)
                }
                LineSyntax::Csv(syntax) => csv::columns(&batch, syntax, &self.wanted),
                LineSyntax::Json(syntax) => json::columns(&batch, syntax, &self.wanted),
            };
            self.add(arrays?, batch.len())?;
        }
        Ok(())
    }

    /// One array for each wanted column. All but the last call add `BATCH_ROWS` rows.
    pub fn add(&mut self, arrays: Vec<ArrayRef>, rows: usize) -> Result<()> {
        for ((array, (column, _)), packed) in arrays.iter().zip(&self.wanted).zip(&mut self.arrays) {
            let (stored, declared) = (&self.format.stored[*column], &self.format.declared[*column]);
            let array = conform(&limited(array, &stored.limits)?, &declared.field, &ColumnBinding::Name)?;
            packed.push(Packed::new(limited(&array, &declared.limits)?));
        }
        self.rows += rows;
        Ok(())
    }

    pub fn finish(self) -> Vec<Vec<Packed>> {
        self.arrays
    }
}

/// The partition's field under the table's names, since Hive matches the two by position. Where the partition has
/// text and the table something else, the text is read as that.
fn read_as(stored: &Field, declared: &Field) -> Field {
    let child = |stored: &FieldRef, declared: &FieldRef| Arc::new(read_as(stored, declared));
    let data_type = match (stored.data_type(), declared.data_type()) {
        (DataType::List(item), DataType::List(other)) => DataType::List(child(item, other)),
        (DataType::Map(entry, is_sorted), DataType::Map(other, _)) => DataType::Map(child(entry, other), *is_sorted),
        (DataType::Struct(members), DataType::Struct(others)) => {
            // A member that the table no longer has keeps its place, under a name that no other can have.
            let dropped = Arc::new(Field::new("", DataType::Null, true));
            let others = others.iter().chain(std::iter::repeat(&dropped));
            DataType::Struct(members.iter().zip(others).map(|(member, other)| child(member, other)).collect())
        }
        (DataType::Utf8View, other)
            if !other.is_nested() && !matches!(other, DataType::Null | DataType::BinaryView) =>
        {
            other.clone()
        }
        (same, _) => same.clone(),
    };
    let metadata = HashMap::from([(STORED_NAME.to_owned(), stored.name().clone())]);
    Field::new(declared.name(), data_type, stored.is_nullable()).with_metadata(metadata)
}

/// Cuts text to the lengths that Hive declares, and drops the padding of `char`.
pub(in crate::scan) fn limited(column: &ArrayRef, limits: &[TextLimit]) -> Result<ArrayRef> {
    if limits.iter().all(|limit| *limit == TextLimit::None) {
        return Ok(Arc::clone(column));
    }
    let mut limits = limits.iter();
    map_leaves(column, &mut |array| {
        let (Some(limit @ (TextLimit::Varchar(length) | TextLimit::Char(length))), Some(texts)) =
            (limits.next(), array.as_string_view_opt())
        else {
            return Ok(Arc::clone(array));
        };
        let may_be_padded = |text: &str| matches!(limit, TextLimit::Char(_)) && text.ends_with(' ');
        if !texts.iter().flatten().any(|text| text.len() > *length || may_be_padded(text)) {
            return Ok(Arc::clone(array));
        }
        let cut = texts.iter().map(|text| {
            let text = text?;
            let end = if text.len() > *length { text.char_indices().nth(*length) } else { None };
            let text = end.map_or(text, |(end, _)| &text[..end]);
            Some(if matches!(limit, TextLimit::Char(_)) { text.trim_end_matches(' ') } else { text })
        });
        Ok(Arc::new(cut.collect::<StringViewArray>()))
    })
}

fn in_utf8<'t>(text: &'t [u8], charset: Option<&str>) -> Result<Cow<'t, [u8]>> {
    let decoded = match charset {
        None => return Ok(Cow::Borrowed(text)),
        // The library's own ISO-8859-1 is windows-1252.
        Some("ISO-8859-1") => encoding_rs::mem::decode_latin1(text),
        Some(name) => {
            let encoding = encoding_rs::Encoding::for_label(name.as_bytes());
            encoding
                .ok_or_else(|| Error::internal(format!("no decoder for {name}")))?
                .decode_without_bom_handling(text)
                .0
        }
    };
    Ok(Cow::Owned(decoded.into_owned().into_bytes()))
}
