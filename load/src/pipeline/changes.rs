//! Debezium's and Canal's change records, as upserts and deletes.

use hydrofoil_conf::{Error, PropertyReader, Result};
use hydrofoil_engine::text::{JsonObject, excerpt};
use hydrofoil_storage::ColumnType;

use super::Mapping;
use super::debezium::{Decoder, Unschemed};
use super::json::{Cell, cell, find_fields};
use super::json_path::{items, object, text};
use super::mapping::{OPERATION, SourceField};

const TRUNCATED: &str = "its source table was truncated; run TRUNCATE TABLE, and go on past this record";

#[derive(Clone)]
pub enum Envelope {
    Debezium(Unschemed),
    /// With the tables whose records are wanted, as `TABLE` or `DATABASE.TABLE`.
    Canal(Vec<String>),
}

pub(super) struct ChangeReader<'m, 'a> {
    mapping: &'m Mapping,
    /// `None` for Canal.
    debezium: Option<Decoder<'m, 'a>>,
}

type Found<'a> = Vec<Option<&'a str>>;

impl Envelope {
    pub(super) fn read(properties: &mut PropertyReader) -> Result<Option<Self>> {
        let unschemed = Unschemed::read(properties)?;
        let names = |text: &str| text.split(',').map(|name| name.trim().to_lowercase()).collect::<Vec<_>>();
        let tables = properties.text("canal_tables").map(names);
        Ok(match properties.choice("envelope", &["debezium", "canal", "none"])? {
            Some("canal") => Some(Self::Canal(tables.ok_or_else(|| {
                Error::invalid("Canal sends the changes of all tables together; name those to load in \"canal_tables\"")
            })?)),
            _ if tables.is_some() => {
                return Err(Error::invalid("\"canal_tables\" is for Canal's records; set \"envelope\" to canal"));
            }
            Some("debezium") => Some(Self::Debezium(unschemed)),
            _ => None,
        })
    }

    /// Unless it is told otherwise, Canal sends the changes of all tables to one topic.
    pub(super) fn is_of_another_table(&self, record: &str) -> bool {
        let Self::Canal(wanted) = self else { return false };
        let Ok(record) = object(record) else { return false };
        let name = |key| Some(text(member(&record, key)?).ok()?.to_lowercase());
        let Some(table) = name("table") else { return false };
        !wanted.contains(&table) && !wanted.contains(&format!("{}.{table}", name("database").unwrap_or_default()))
    }
}

impl<'m, 'a> ChangeReader<'m, 'a> {
    pub fn new(mapping: &'m Mapping, envelope: &'m Envelope) -> Self {
        let debezium = match envelope {
            Envelope::Debezium(unschemed) => Some(Decoder::new(mapping, unschemed)),
            Envelope::Canal(_) => None,
        };
        Self { mapping, debezium }
    }

    pub fn add_rows(&mut self, record: &'a str, cells: &mut Vec<Cell<'a>>) -> Result<(), String> {
        let mut record = object(record)?;
        let Some(decoder) = &mut self.debezium else { return self.add_canal_rows(&record, cells) };
        let is_wrapped = record.0.iter().any(|(key, _)| key == "payload");
        decoder.use_schema(member(&record, "schema").filter(|_| is_wrapped))?;
        if is_wrapped {
            // A tombstone follows a delete, and adds nothing to it.
            let Some(payload) = member(&record, "payload") else { return Ok(()) };
            record = object(payload)?;
        }
        let image = |key| member(&record, key).map(|image| find_fields(self.mapping, image)).transpose();
        let required = |key| image(key)?.ok_or_else(|| format!("it lacks the row in \"{key}\""));
        match member(&record, "op").map(text).transpose()?.as_deref() {
            Some("c" | "r") => self.add_row(&required("after")?, false, cells),
            Some("u") => self.add_update(image("before")?, required("after")?, cells),
            Some("d") => self.add_row(&required("before")?, true, cells),
            Some("m") => Ok(()),
            Some("t") => Err(TRUNCATED.to_owned()),
            Some(other) => Err(format!("\"op\" is '{}', and not c, r, u or d", excerpt(other))),
            None => Err("it has no \"op\", so it is not one of Debezium's change records".to_owned()),
        }
    }

    fn add_canal_rows(&self, record: &JsonObject<'a>, cells: &mut Vec<Cell<'a>>) -> Result<(), String> {
        let kind = member(record, "type").map(text).transpose()?;
        let kind = match kind.as_deref() {
            Some("TRUNCATE") => return Err(TRUNCATED.to_owned()),
            _ if member(record, "isDdl") == Some("true") => return Ok(()),
            Some("QUERY" | "MHEARTBEAT") => return Ok(()),
            Some(kind @ ("INSERT" | "UPDATE" | "DELETE")) => kind,
            _ => return Err("its \"type\" is not INSERT, UPDATE or DELETE, as in Canal's change records".to_owned()),
        };
        let olds = member(record, "old").map(items).transpose()?.unwrap_or_default();
        for (number, row) in
            items(member(record, "data").ok_or("it lacks the rows in \"data\"")?)?.into_iter().enumerate()
        {
            let row = find_fields(self.mapping, row)?;
            if kind != "UPDATE" {
                self.add_row(&row, kind == "DELETE", cells)?;
                continue;
            }
            // "old" has only the fields that changed.
            let mut changed = vec![None; row.len()];
            olds.get(number).map_or(Ok(()), |old| self.mapping.json_paths.follow(old, &mut changed))?;
            let before = changed.into_iter().zip(&row).map(|(old, new)| old.or(*new)).collect();
            self.add_update(Some(before), row, cells)?;
        }
        Ok(())
    }

    /// A row whose key changes is deleted under its old one.
    fn add_update(&self, before: Option<Found<'a>>, after: Found<'a>, cells: &mut Vec<Cell<'a>>) -> Result<(), String> {
        let key = |row: &Found<'a>| -> Found<'a> {
            row.iter()
                .zip(self.mapping.record_fields())
                .filter(|(_, field)| field.feeds_key)
                .map(|(json, _)| *json)
                .collect()
        };
        if let Some(before) = before.filter(|before| key(before) != key(&after)) {
            self.add_row(&before, true, cells)?;
        }
        self.add_row(&after, false, cells)
    }

    fn add_row(&self, row: &Found<'a>, is_delete: bool, cells: &mut Vec<Cell<'a>>) -> Result<(), String> {
        for (number, (json, field)) in row.iter().zip(self.mapping.record_fields()).enumerate() {
            let read = match (cell(*json, field)?, &self.debezium) {
                _ if field.name.eq_ignore_ascii_case(OPERATION) => {
                    Ok(Cell::Text(if is_delete { "1" } else { "0" }.into()))
                }
                (Cell::Text(text), Some(decoder)) => decoder.decode(number, json.unwrap_or_default(), text),
                (Cell::Text(text), None) => canal_value(json.unwrap_or_default(), Cell::Text(text), field),
                (other, _) => Ok(other),
            };
            cells.push(match read {
                Err(_) if is_delete && !field.feeds_key => Cell::Null,
                read => read.map_err(|reason| format!("field `{}`: {reason}", field.name))?,
            });
        }
        Ok(())
    }
}

/// Canal writes every value as a string, and bytes as the characters of ISO 8859-1.
fn canal_value<'a>(json: &'a str, plain: Cell<'a>, field: &SourceField) -> Result<Cell<'a>, String> {
    Ok(match field.target {
        Some(ColumnType::Binary | ColumnType::Varbinary(_)) => {
            let bytes = text(json)?.chars().map(u8::try_from).collect::<Result<_, _>>();
            Cell::Bytes(bytes.map_err(|_| "it is text, and its column takes bytes")?)
        }
        Some(ColumnType::Json) => Cell::Text(text(json)?),
        _ => plain,
    })
}

/// `None` for `null` too.
pub(super) fn member<'a>(object: &JsonObject<'a>, wanted: &str) -> Option<&'a str> {
    object.0.iter().find(|(key, _)| key == wanted).map(|(_, value)| value.get()).filter(|json| *json != "null")
}
