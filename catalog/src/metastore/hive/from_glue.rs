//! Glue's records are the Hive Metastore's, written as JSON. Put back in their Thrift form, they follow the same rules.

use serde_json::Value as Json;

use super::*;

pub fn table(table: &Json) -> Value {
    Value::Struct(vec![
        (TABLE_STORAGE, storage(&table["StorageDescriptor"])),
        (TABLE_PARTITION_KEYS, list(&table["PartitionKeys"], column)),
        (TABLE_PARAMETERS, map(&table["Parameters"])),
        (TABLE_VIEW_ORIGINAL_TEXT, text(&table["ViewOriginalText"])),
        (TABLE_VIEW_EXPANDED_TEXT, text(&table["ViewExpandedText"])),
        (TABLE_TYPE, text(&table["TableType"])),
    ])
}

pub fn partition(partition: &Json) -> Value {
    Value::Struct(vec![
        (PARTITION_VALUES, list(&partition["Values"], text)),
        (PARTITION_STORAGE, storage(&partition["StorageDescriptor"])),
    ])
}

fn storage(storage: &Json) -> Value {
    let serde = &storage["SerdeInfo"];
    let serde =
        vec![(SERDE_LIBRARY, text(&serde["SerializationLibrary"])), (SERDE_PARAMETERS, map(&serde["Parameters"]))];
    Value::Struct(vec![
        (STORAGE_COLUMNS, list(&storage["Columns"], column)),
        (STORAGE_LOCATION, text(&storage["Location"])),
        (STORAGE_INPUT_FORMAT, text(&storage["InputFormat"])),
        (STORAGE_SERDE, Value::Struct(serde)),
    ])
}

fn column(column: &Json) -> Value {
    Value::Struct(vec![(COLUMN_NAME, text(&column["Name"])), (COLUMN_TYPE, text(&column["Type"]))])
}

fn list(items: &Json, item: fn(&Json) -> Value) -> Value {
    Value::List(items.as_array().into_iter().flatten().map(item).collect())
}

fn map(entries: &Json) -> Value {
    let entries = entries.as_object().into_iter().flatten();
    Value::Map(entries.map(|(key, value)| (Value::Bytes(key.as_str().into()), text(value))).collect())
}

fn text(text: &Json) -> Value {
    text.as_str().map_or(Value::Nothing, |text| Value::Bytes(text.into()))
}
