//! JSON objects as source columns of text. Numbers stay as written, so a decimal loses no digit.

use std::borrow::Cow;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BinaryViewBuilder, BooleanBuilder};
use datafusion::arrow::datatypes::DataType;
use hydrofoil_conf::{Error, PropertyReader, Result};
use hydrofoil_engine::text::JsonObjects;
use hydrofoil_storage::ColumnType;

use super::changes::{ChangeReader, Envelope};
use super::json_path::{self, PathTree, Step};
use super::mapping::SourceField;
use super::{Content, Mapping, Record, Source};

#[derive(Clone)]
pub struct JsonOptions {
    /// One for each field. Without them, keys match fields by name.
    pub paths: Option<Vec<Vec<Step>>>,
    pub root: Option<Vec<Step>>,
    pub envelope: Option<Envelope>,
}

/// A row has one for each field.
#[derive(Clone, PartialEq)]
pub(super) enum Cell<'a> {
    Absent,
    Null,
    Text(Cow<'a, str>),
    Bytes(Vec<u8>),
}

impl JsonOptions {
    pub fn read(properties: &mut PropertyReader) -> Result<Self> {
        // An outer array always holds rows, and a body may have any size.
        properties.flag("strip_outer_array")?;
        properties.flag("ignore_json_size")?;
        let parse_all = |text: &str| match text {
            "" => Some(None),
            _ => serde_json::from_str::<Vec<String>>(text)
                .ok()?
                .iter()
                .map(|path| json_path::parse(path))
                .collect::<Option<_>>()
                .map(Some),
        };
        let parse_one = |text: &str| if text.is_empty() { Some(None) } else { json_path::parse(text).map(Some) };
        let expected = "a JSON array of paths without wildcards, such as [\"$.id\", \"$.tags[0]\"]";
        let options = Self {
            paths: properties.parsed("jsonpaths", expected, parse_all)?.flatten(),
            root: properties.parsed("json_root", "a path without wildcards, such as $.data", parse_one)?.flatten(),
            envelope: Envelope::read(properties)?,
        };
        match options.paths.is_some() && options.envelope.is_some() {
            true => {
                Err(Error::invalid("a change record's fields go by name; remove \"jsonpaths\", and use \"columns\""))
            }
            false => Ok(options),
        }
    }

    pub(super) fn tree(&self, fields: &[SourceField]) -> Result<PathTree> {
        let mut tree = PathTree::default();
        match &self.paths {
            Some(paths) if paths.len() != fields.len() => {
                return Err(Error::invalid(format!(
                    "\"jsonpaths\" has {} paths for {} fields; name a field for each path in \"columns\"",
                    paths.len(),
                    fields.len()
                )));
            }
            Some(paths) => paths.iter().enumerate().for_each(|(number, path)| tree.add(path, number)),
            None => {
                tree.ignores_case = true;
                fields
                    .iter()
                    .enumerate()
                    .for_each(|(number, field)| tree.add(&[Step::Key(field.name.to_lowercase())], number));
            }
        }
        Ok(tree)
    }
}

pub(super) fn source<'a>(
    mapping: &Mapping,
    records: impl Iterator<Item = Record<'a>>,
    root: Option<&[Step]>,
) -> Result<Source<'a>> {
    let (options, fields) = (&mapping.options.json, mapping.record_fields());
    let root = root.map(PathTree::of);
    let mut changes = options.envelope.as_ref().map(|envelope| ChangeReader::new(mapping, envelope));
    let used: Vec<_> = (0..fields.len()).filter(|number| fields[*number].is_used).collect();
    // The usual room for 1,024 values would be most of a piece of a wide table.
    let (rows, _) = records.size_hint();
    let builder = |_| (BinaryViewBuilder::with_capacity(rows), BooleanBuilder::with_capacity(rows));
    let mut builders: Vec<_> = used.iter().map(builder).collect();
    let (mut source, mut cells) = (Source::default(), Vec::new());

    for (line, document) in records {
        let objects = root.as_ref().map_or_else(|| Ok(vec![document]), |root| objects_at(root, document));
        let objects = objects.unwrap_or_else(|reason| {
            source.refused.push(((line, document), reason));
            Vec::new()
        });
        for object in objects {
            if options.envelope.as_ref().is_some_and(|envelope| envelope.is_of_another_table(object)) {
                source.unselected += 1;
                continue;
            }
            cells.clear();
            let read = match &mut changes {
                Some(changes) => changes.add_rows(object, &mut cells),
                None => add_row(mapping, object, &mut cells),
            };
            if let Err(reason) = read {
                source.refused.push(((line, object), reason));
                continue;
            }
            for row in cells.chunks(fields.len()) {
                for (number, (values, absent)) in used.iter().zip(&mut builders) {
                    absent.append_value(matches!(row[*number], Cell::Absent));
                    match &row[*number] {
                        Cell::Absent | Cell::Null => values.append_null(),
                        Cell::Text(text) => values.append_value(text.as_bytes()),
                        Cell::Bytes(bytes) => values.append_value(bytes),
                    }
                }
                source.records.push((line, object));
            }
        }
    }
    for ((mut values, mut absent), field) in builders.into_iter().zip(mapping.used.fields()) {
        source.absent.push(absent.finish());
        source.columns.push(match field.data_type() {
            DataType::BinaryView => Arc::new(values.finish()) as ArrayRef,
            _ => Arc::new(values.finish().to_string_view()?),
        });
    }
    Ok(Source { rows: source.records.len(), ..source })
}

/// A document can hold any number of rows at its root. So documents with over `most_rows` become several pieces.
pub(super) fn divided<'a>(
    documents: &'a JsonObjects,
    root: &[Step],
    most_rows: usize,
) -> Option<impl Iterator<Item = Content> + 'a> {
    let root = PathTree::of(root);
    let mut rows = Vec::new();
    for (line, document) in documents.iter() {
        rows.extend(objects_at(&root, document).ok()?.into_iter().map(|row| (line, row)));
    }
    let (mut rows, owned) =
        ((rows.len() > most_rows).then(|| rows.into_iter().peekable())?, |(line, row): Record| (line, row.to_owned()));
    Some(std::iter::from_fn(move || {
        rows.peek()?;
        Some(Content::JsonRows(rows.by_ref().take(most_rows).map(owned).collect()))
    }))
}

fn objects_at<'a>(root: &PathTree, document: &'a str) -> Result<Vec<&'a str>, String> {
    let mut found = [None];
    root.follow(document, &mut found)?;
    match found[0].ok_or("it has nothing at \"json_root\"")? {
        array if array.starts_with('[') => json_path::items(array),
        object => Ok(vec![object]),
    }
}

/// The JSON text of each field.
pub(super) fn find_fields<'a>(mapping: &Mapping, object: &'a str) -> Result<Vec<Option<&'a str>>, String> {
    let mut found = vec![None; mapping.record_fields().len()];
    mapping.json_paths.follow(object, &mut found)?;
    match (found.iter().any(Option::is_some), &mapping.options.json.paths) {
        (true, _) => Ok(found),
        (false, Some(_)) => Err("it has nothing at any of \"jsonpaths\"".to_owned()),
        (false, None) => {
            Err("none of its keys is a column; check \"columns\", or set \"jsonpaths\", \"json_root\" or \"envelope\""
                .to_owned())
        }
    }
}

fn add_row<'a>(mapping: &Mapping, object: &'a str, cells: &mut Vec<Cell<'a>>) -> Result<(), String> {
    for (json, field) in find_fields(mapping, object)?.into_iter().zip(mapping.record_fields()) {
        cells.push(cell(json, field)?);
    }
    Ok(())
}

pub(super) fn cell<'a>(json: Option<&'a str>, field: &SourceField) -> Result<Cell<'a>, String> {
    let is_number = || field.target.as_ref().is_some_and(|target| target.to_arrow().is_numeric());
    Ok(Cell::Text(match json.filter(|_| field.is_used) {
        None => return Ok(Cell::Absent),
        Some("null") => return Ok(Cell::Null),
        Some("true") if is_number() => "1".into(),
        Some("false") if is_number() => "0".into(),
        // Programs without a JSON type send a document as a string.
        Some(json) if field.target == Some(ColumnType::Json) => match json_path::text(json)? {
            inner if inner.starts_with(['{', '[']) && serde_json::from_str::<serde::de::IgnoredAny>(&inner).is_ok() => {
                inner
            }
            _ => json.into(),
        },
        Some(json) => json_path::text(json)?,
    }))
}
