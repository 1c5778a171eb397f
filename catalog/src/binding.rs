//! How a table's fields find those of a file.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::datatypes::{Field, Fields};
use hydrofoil_conf::{Error, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::{Datum, field_id};

/// It applies at every depth. A field that finds none is NULL, unless it has an initial default.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ColumnBinding {
    /// Ignoring letter case.
    Name,
    /// As `Name`, for rows that will be stored: a time with digits past the microsecond is an error.
    NameUncut,
    /// A file without field ids is refused.
    FieldId,
    Mapped(Arc<FieldMapping>),
}

/// What a table's metadata says about its fields, by their ids.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FieldMapping {
    /// Whether a file's field ids, where it has some, count instead of `names`.
    prefers_ids: bool,
    /// The names that each field may have in a file.
    names: BTreeMap<i32, Vec<String>>,
    defaults: BTreeMap<i32, InitialDefault>,
    digest: u128,
}

/// A field's value in the rows that were written before it was added.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum InitialDefault {
    Value(Datum),
    /// By field id. A member that is not here is NULL.
    Struct(BTreeMap<i32, InitialDefault>),
}

impl ColumnBinding {
    /// For a native table, whose files all have ids. The names count only towards the identity of its splits.
    pub fn by_id(names: BTreeMap<i32, Vec<String>>, defaults: BTreeMap<i32, InitialDefault>) -> Self {
        Self::mapped(true, names, defaults).expect("maps with numbers for keys can be written as JSON")
    }

    pub(crate) fn mapped(
        prefers_ids: bool,
        names: BTreeMap<i32, Vec<String>>,
        defaults: BTreeMap<i32, InitialDefault>,
    ) -> Result<Self> {
        // It is part of each split's identity, so the recipe must not change.
        let digest = xxh3_128(&serde_json::to_vec(&(prefers_ids, &names, &defaults)).map_err(Error::internal)?);
        Ok(Self::Mapped(Arc::new(FieldMapping { prefers_ids, names, defaults, digest })))
    }

    /// The position among a file's `fields` of the one that holds `wanted`.
    pub fn find(&self, fields: &Fields, wanted: &Field) -> Result<Option<usize>> {
        let has_ids = || fields.is_empty() || fields.iter().any(|field| field_id(field).is_some());
        match (self, field_id(wanted)) {
            (Self::Name | Self::NameUncut, _) | (_, None) => {
                let names = std::slice::from_ref(wanted.name());
                Ok(named(fields, names).or_else(|| named_in_any_case(fields, names)))
            }
            (Self::Mapped(mapping), Some(id)) if mapping.uses_names(has_ids()) => Ok(mapping.find_by_name(fields, id)),
            (_, Some(id)) if has_ids() => Ok(fields.iter().position(|field| field_id(field) == Some(id))),
            _ => Err(Error::unsupported("it has no field ids, and the table no name mapping; rewrite the file")),
        }
    }

    pub fn initial_default(&self, field: &Field) -> Option<&InitialDefault> {
        let Self::Mapped(mapping) = self else { return None };
        mapping.defaults.get(&field_id(field)?)
    }

    /// Of all that it knows beyond the table's schema.
    pub(crate) fn digest(&self) -> Option<u128> {
        if let Self::Mapped(mapping) = self { Some(mapping.digest) } else { None }
    }
}

impl FieldMapping {
    fn uses_names(&self, file_has_ids: bool) -> bool {
        !self.prefers_ids || (!file_has_ids && !self.names.is_empty())
    }

    fn find_by_name(&self, fields: &Fields, id: i32) -> Option<usize> {
        let names = self.names.get(&id)?;
        let is_another_field =
            |position: usize| self.names.values().any(|names| names.contains(fields[position].name()));
        // Hive writes names in lower case, whatever the table calls them.
        named(fields, names).or_else(|| named_in_any_case(fields, names).filter(|found| !is_another_field(*found)))
    }
}

impl Hash for FieldMapping {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}

fn named(fields: &Fields, names: &[String]) -> Option<usize> {
    fields.iter().position(|field| names.contains(field.name()))
}

fn named_in_any_case(fields: &Fields, names: &[String]) -> Option<usize> {
    let names: Vec<String> = names.iter().map(|name| name.to_lowercase()).collect();
    fields.iter().position(|field| names.contains(&field.name().to_lowercase()))
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::DataType;

    use super::*;
    use crate::with_field_id;

    fn field(name: &str, id: Option<i32>) -> Field {
        id.into_iter().fold(Field::new(name, DataType::Int32, true), with_field_id)
    }

    fn find(prefers_ids: bool, file: &[(&str, Option<i32>)], id: i32) -> Option<usize> {
        let names = [(1, vec!["old", "New"]), (2, vec!["Twin"]), (3, vec!["twin"])];
        let names = names.map(|(id, names)| (id, names.into_iter().map(String::from).collect()));
        let binding = ColumnBinding::mapped(prefers_ids, names.into(), BTreeMap::new()).unwrap();
        binding.find(&file.iter().map(|(name, id)| field(name, *id)).collect(), &field("current", Some(id))).unwrap()
    }

    #[test]
    fn a_mapped_field_has_its_mapped_names_and_no_other() {
        assert_eq!(find(true, &[("current", None), ("old", None)], 1), Some(1));
        assert_eq!(find(true, &[("new", None)], 1), Some(0));
        assert_eq!(find(true, &[("current", None)], 4), None);
        assert_eq!(find(true, &[("Twin", None)], 3), None);
    }

    #[test]
    fn ids_in_a_file_count_only_if_the_format_says_so() {
        let file = [("old", Some(2)), ("other", Some(1))];
        assert_eq!((find(true, &file, 1), find(false, &file, 1)), (Some(1), Some(0)));
    }

    #[test]
    fn a_file_without_ids_needs_a_name_mapping() {
        let defaults = [(1, InitialDefault::Value(Datum::Int(7)))].into();
        for binding in [ColumnBinding::FieldId, ColumnBinding::mapped(true, BTreeMap::new(), defaults).unwrap()] {
            let error = binding.find(&vec![field("a", None)].into(), &field("a", Some(1))).unwrap_err();
            assert!(error.message.contains("no field ids"));
        }
    }
}
