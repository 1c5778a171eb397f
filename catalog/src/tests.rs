//! A directory catalog over local tables. Logs and metadata are written by hand, from the formats' specifications.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::DataType;
use hydrofoil_cache::ByteCache;
use hydrofoil_conf::{Config, ErrorKind, Properties, Result};
use parquet::arrow::ArrowWriter;
use serde_json::{Value, json};

use crate::{Catalog, ColumnBinding, Datum, Deletes, Predicate, TableFormat, TableVersion};

pub fn properties(pairs: &[(&str, &str)]) -> Properties {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

async fn catalog(pairs: &[(&str, &str)]) -> Result<Catalog> {
    let mut config = Config::default();
    config.cache.disk_capacity.0 = 0;
    Catalog::new("lake", &properties(pairs), ByteCache::open(&config).await?)
}

pub struct Warehouse {
    folder: tempfile::TempDir,
    catalog: Catalog,
}

impl Warehouse {
    pub async fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("a 5% lake").tempdir().unwrap();
        let path = folder.path().to_str().unwrap();
        let catalog =
            catalog(&[("type", "unified"), ("unified.metastore.type", "directory"), ("warehouse", path)]).await;
        Self { catalog: catalog.unwrap(), folder }
    }

    pub async fn pin(&self, table: &str) -> Result<Arc<dyn TableVersion>> {
        self.catalog.pin("db", table, Instant::now(), None).await
    }

    /// Waits until file times can be trusted, so that the next probe takes its short cut.
    pub async fn pin_settled(&self, table: &str) -> Arc<dyn TableVersion> {
        tokio::time::sleep(Duration::from_millis(120)).await;
        self.pin(table).await.unwrap()
    }

    pub async fn file_names(&self, table: &str, predicate: &Predicate) -> Vec<String> {
        let splits = self.pin(table).await.unwrap().splits(predicate).await.unwrap();
        splits.iter().map(|split| split.file.path.rsplit('/').next().unwrap().to_owned()).collect()
    }

    pub async fn refusal(&self, table: &str) -> String {
        self.pin(table).await.unwrap_err().message
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), content).unwrap();
    }

    pub fn write_parquet(&self, relative: &str, row: &[(&str, i64)]) {
        let columns = row.iter().map(|(name, value)| (name, Arc::new(Int64Array::from(vec![*value])) as ArrayRef));
        let batch = RecordBatch::try_from_iter(columns).unwrap();
        let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
        writer.write(&batch).unwrap();
        self.write(relative, writer.into_inner().unwrap());
    }

    pub fn commit_delta(&self, version: u64, actions: &[Value]) {
        let lines: Vec<String> = actions.iter().map(Value::to_string).collect();
        self.write(&format!("db/t/_delta_log/{version:020}.json"), lines.join("\n"));
    }

    pub fn create_delta(&self, id: &str, first_file: Value) {
        let field = |name, kind| json!({"name": name, "type": kind, "nullable": true, "metadata": {}});
        let schema = json!({"type": "struct", "fields": [field("id", "long"), field("day", "date")]});
        let metadata = json!({"metaData": {"id": id, "format": {"provider": "parquet", "options": {}},
            "schemaString": schema.to_string(), "partitionColumns": ["day"], "configuration": {}}});
        self.commit_delta(
            0,
            &[json!({"protocol": {"minReaderVersion": 1, "minWriterVersion": 2}}), metadata, first_file],
        );
    }

    /// `names` are those that column 1 has had. A higher `generation` is a later table.
    fn commit_iceberg(&self, file: &str, generation: u8, names: &[&str], properties: Value) {
        let column = |name| json!({"id": 1, "name": name, "required": false, "type": "int"});
        let schema = |(id, name)| json!({"type": "struct", "schema-id": id, "fields": [column(name)]});
        let metadata = json!({"format-version": 2, "table-uuid": format!("00000000-0000-0000-0000-{generation:012}"),
            "location": "s3://elsewhere/t", "last-sequence-number": 0, "last-updated-ms": generation,
            "last-column-id": 1, "current-schema-id": names.len() - 1,
            "schemas": names.iter().enumerate().map(schema).collect::<Vec<_>>(),
            "partition-specs": [{"spec-id": 0, "fields": []}], "default-spec-id": 0, "last-partition-id": 999,
            "sort-orders": [{"order-id": 0, "fields": []}], "default-sort-order-id": 0, "properties": properties});
        self.write(&format!("db/t/metadata/{file}.metadata.json"), metadata.to_string());
    }
}

fn add(path: &str, day: &str, id: i64) -> Value {
    let stats = json!({"numRecords": 1, "minValues": {"id": id}, "maxValues": {"id": id}, "nullCount": {"id": 0}});
    json!({"add": {"path": path, "partitionValues": {"day": day}, "size": 9, "modificationTime": 0,
        "dataChange": true, "stats": stats.to_string()}})
}

fn equals(column: usize, value: Datum) -> Predicate {
    Predicate::In { column, values: vec![value] }
}

#[tokio::test]
async fn hive_columns_come_from_every_footer_and_from_folder_names() {
    let warehouse = Warehouse::new().await;
    warehouse.write_parquet("db.db/t/code=007/n=1/a", &[("id", 1)]);
    warehouse.write_parquet("db.db/t/code=a%2Fb/n=__HIVE_DEFAULT_PARTITION__/more/b", &[("ID", 2), ("extra", 3)]);
    warehouse.write("db.db/t/_temporary/c", "unfinished");
    warehouse.write("db.db/t/empty", "");
    let version = warehouse.pin("t").await.unwrap();
    let columns: Vec<_> =
        version.info().schema.fields().iter().map(|f| (f.name().as_str(), f.data_type().clone())).collect();
    assert_eq!(
        columns,
        [("id", DataType::Int64), ("extra", DataType::Int64), ("code", DataType::Utf8View), ("n", DataType::Int64)]
    );
    assert_eq!(warehouse.file_names("t", &equals(2, Datum::Text("007".into()))).await, ["a"]);
    assert_eq!(warehouse.file_names("t", &equals(2, Datum::Text("a/b".into()))).await, ["b"]);
    assert_eq!(warehouse.file_names("t", &Predicate::IsNull(3)).await, ["b"]);
    assert_eq!(warehouse.catalog.databases().await.unwrap(), ["db"]);
}

#[tokio::test]
async fn the_next_pin_sees_a_hive_file_overwritten_added_or_removed() {
    let warehouse = Warehouse::new().await;
    warehouse.write_parquet("db/t/n=1/a", &[("id", 1)]);
    let first = warehouse.pin("t").await.unwrap();
    assert!(Arc::ptr_eq(&first, &warehouse.pin_settled("t").await));
    assert!(Arc::ptr_eq(&first, &warehouse.pin("t").await.unwrap()));

    let modified = fs::metadata(warehouse.path("db/t/n=1/a")).unwrap().modified().unwrap();
    warehouse.write_parquet("db/t/n=1/a", &[("id", 2)]);
    fs::File::open(warehouse.path("db/t/n=1/a")).unwrap().set_modified(modified).unwrap();
    assert_ne!(warehouse.pin("t").await.unwrap().id().await.unwrap(), first.id().await.unwrap());
    let earlier = first.splits(&Predicate::Always).await.unwrap();
    let changes = warehouse.pin("t").await.unwrap().changes_since(&earlier, None).await.unwrap();
    let old = &earlier[0].file;
    assert!(changes.removed == earlier && changes.added.len() == 1 && changes.added[0].file.path == old.path);
    assert!(first.files().read(old, &[0..1, 1..4]).await.unwrap_err().message.contains("run the statement again"));

    warehouse.pin_settled("t").await;
    warehouse.write_parquet("db/t/n=1/b", &[("id", 3)]);
    assert_eq!(warehouse.file_names("t", &Predicate::Always).await, ["a", "b"]);
    warehouse.pin_settled("t").await;
    fs::remove_file(warehouse.path("db/t/n=1/a")).unwrap();
    assert_eq!(warehouse.file_names("t", &Predicate::Always).await, ["b"]);

    warehouse.pin_settled("t").await;
    warehouse.create_delta("one", add("c", "", 1));
    assert_eq!(warehouse.pin("t").await.unwrap().info().format, TableFormat::Delta);
}

#[tokio::test]
async fn a_folder_of_something_else_is_refused_by_name() {
    let warehouse = Warehouse::new().await;
    for (table, file, expected) in [
        ("a", "inner/.hoodie/hoodie.properties", "Hudi"),
        ("b", "delta_0000001_0000001_0000/bucket_00000", "ACID"),
        ("c", "inner/_delta_log/00000000000000000000.json", "Delta"),
        ("d", "inner/metadata/v1.metadata.json", "Iceberg"),
        ("e", "rows.csv", "rows.csv as Parquet"),
    ] {
        warehouse.write_parquet(&format!("db/{table}/data"), &[("id", 1)]);
        warehouse.write(&format!("db/{table}/{file}"), "1,2");
        let message = warehouse.refusal(table).await;
        assert!(message.contains(expected) && message.contains(&format!("`lake.db.{table}`")), "{message}");
    }
    warehouse.write_parquet("db/f/x=1/data", &[("id", 1)]);
    warehouse.write_parquet("db/f/data", &[("id", 1)]);
    assert!(warehouse.refusal("f").await.contains("different partition columns"));
    std::os::unix::fs::symlink(".", warehouse.path("db/f/again")).unwrap();
    assert!(warehouse.refusal("f").await.contains("symbolic links"));
}

#[tokio::test]
async fn delta_commits_are_followed_and_a_new_table_is_not_taken_for_the_old() {
    let warehouse = Warehouse::new().await;
    warehouse.create_delta("one", add("a%20b", "1970-01-02", 1));
    let first = warehouse.pin_settled("t").await;
    assert!(Arc::ptr_eq(&first, &warehouse.pin("t").await.unwrap()));
    warehouse.commit_delta(1, &[add("c", "", 2)]);
    assert_eq!(warehouse.file_names("t", &equals(1, Datum::Int(1))).await, ["a b"]);
    assert_eq!(warehouse.file_names("t", &equals(0, Datum::Int(2))).await, ["c"]);
    assert_eq!(warehouse.file_names("t", &Predicate::IsNull(1)).await, ["c"]);
    warehouse.commit_delta(2, &[json!({"remove": {"path": "a%20b", "dataChange": true}})]);
    assert_eq!(warehouse.file_names("t", &Predicate::Always).await, ["c"]);

    for (id, commits) in [("longer", 4), ("as long", 4), ("shorter", 0)] {
        warehouse.pin_settled("t").await;
        fs::remove_dir_all(warehouse.path("db/t")).unwrap();
        warehouse.create_delta(id, add(id, "", 1));
        (1..=commits).for_each(|version| warehouse.commit_delta(version, &[json!({"commitInfo": {}})]));
        assert_eq!(warehouse.file_names("t", &Predicate::Always).await, [id]);
    }

    // The same path again, with another vector each time.
    let identity = async |version: u64, vector: Value, old: Value| {
        let mut deleted = add("shorter", "", 1);
        deleted["add"]["deletionVector"] = vector;
        let removal = json!({"remove": {"path": "shorter", "dataChange": true, "deletionVector": old}});
        warehouse.commit_delta(version, &[removal, deleted]);
        let splits = warehouse.pin("t").await.unwrap().splits(&Predicate::Always).await.unwrap();
        let [split] = &splits[..] else { panic!("{splits:?}") };
        (split.identity(), split.deletes[0].clone())
    };
    // The path is an example in the protocol, and the inline text one in the specification of Z85.
    let stored = json!({"storageType": "u", "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^", "offset": 4,
        "sizeInBytes": 40, "cardinality": 6});
    let inline = json!({"storageType": "i", "pathOrInlineDv": "HelloWorld", "sizeInBytes": 6, "cardinality": 1});
    let (first, Deletes::Vector { file, bytes, .. }) = identity(1, stored.clone(), Value::Null).await else {
        panic!("the vector is not in a file")
    };
    assert!(file.path.contains("a 5% lake"), "{file}");
    assert!(
        file.path.ends_with("/db/t/ab/deletion_vector_d2c639aa-8816-431a-aaf6-d3fe2512ff61.bin") && bytes == (4..52)
    );
    let (second, deletes) = identity(2, inline, stored).await;
    assert_eq!(deletes, Deletes::InlineVector { bytes: [0x86, 0x4F, 0xD2, 0x6F, 0xB5, 0x59].into(), cardinality: 1 });
    assert_ne!(first, second);
}

#[tokio::test]
async fn the_current_iceberg_metadata_is_found_without_a_hint() {
    let warehouse = Warehouse::new().await;
    let column = async || warehouse.pin("t").await.unwrap().info().schema.field(0).name().clone();
    warehouse.write("db/t/metadata/version-hint.text", "9");
    warehouse.commit_iceberg("v9", 1, &["a"], json!({}));
    let first = warehouse.pin_settled("t").await;
    warehouse.commit_iceberg("12345678-0000-0000-0000-000000000000", 1, &["uncommitted"], json!({}));
    assert!(Arc::ptr_eq(&first, &warehouse.pin("t").await.unwrap()));
    warehouse.commit_iceberg("v10", 1, &["a", "b"], json!({}));
    assert_eq!(column().await, "b");

    warehouse.pin_settled("t").await;
    warehouse.commit_iceberg("00000-x", 2, &["created again"], json!({}));
    assert_eq!(column().await, "created again");
    warehouse.commit_iceberg("00011-x", 2, &["c"], json!({}));
    warehouse.commit_iceberg("00011-y", 2, &["d"], json!({}));
    assert!(warehouse.refusal("t").await.contains("never committed"));
}

#[tokio::test]
async fn an_iceberg_name_mapping_never_replaces_field_ids() {
    let warehouse = Warehouse::new().await;
    let binding = |history: &[&str], mapped: &[&str]| {
        let mapping = json!([{"field-id": 1, "names": mapped}]).to_string();
        warehouse.commit_iceberg("v1", 1, history, json!({"schema.name-mapping.default": mapping}));
        let metadata = fs::read(warehouse.path("db/t/metadata/v1.metadata.json")).unwrap();
        let metadata = serde_json::from_slice(&metadata).unwrap();
        crate::format::iceberg::schema::binding(&metadata, metadata.current_schema()).unwrap()
    };
    assert!(matches!(binding(&["a"], &["a"]), ColumnBinding::Mapped(_)));
    assert!(matches!(binding(&["a"], &["a", "alias"]), ColumnBinding::Mapped(_)));
    assert!(matches!(binding(&["old", "a"], &["a"]), ColumnBinding::Mapped(_)));
}

#[tokio::test]
async fn wrong_names_get_the_nearest_and_stay_in_the_warehouse() {
    let warehouse = Warehouse::new().await;
    warehouse.write_parquet("db/sales/a", &[("id", 1)]);
    let error = warehouse.pin("salse").await.unwrap_err();
    assert!(error.kind == ErrorKind::UnknownTable && error.message.contains("did you mean `sales`"), "{error}");
    let error = warehouse.catalog.pin("dv", "sales", Instant::now(), None).await.unwrap_err();
    assert!(error.kind == ErrorKind::UnknownDatabase && error.message.contains("did you mean `db`"), "{error}");
    for name in ["", ".", "..", "../db/sales", "sales/", "a\0", &"x".repeat(5000)] {
        assert_eq!(warehouse.pin(name).await.unwrap_err().kind, ErrorKind::UnknownTable, "{name}");
    }
}

#[tokio::test]
async fn a_typed_catalog_refuses_other_formats() {
    let warehouse = Warehouse::new().await;
    warehouse.create_delta("one", add("a", "", 1));
    let path = warehouse.folder.path().to_str().unwrap();
    let hive = catalog(&[("type", "hive"), ("hive.metastore.type", "directory"), ("warehouse", path)]).await.unwrap();
    assert!(hive.pin("db", "t", Instant::now(), None).await.unwrap_err().message.contains("its format is Delta"));
}

#[tokio::test]
async fn properties_are_checked_and_secrets_masked() {
    let base = [("type", "hive"), ("hive.metastore.uris", "thrift://127.0.0.1:1")];
    let with = async |more: &[(&str, &str)]| catalog(&[&base, more].concat()).await;
    let keys = [("aws.s3.access_key", "hunter1"), ("aws.s3.secret_key", "hunter2"), ("enable_metastore_cache", "true")];
    let masked = with(&keys).await.unwrap();
    assert!(!format!("{masked:?} {:?}", masked.shown_properties()).contains("hunter"));
    for (key, value) in [
        ("type", "paimon"),
        ("hive.metastore.type", "rest"),
        ("hive.metastore.uris", "host:9083"),
        ("hive.metastore.timeout", "0"),
        ("aws.s3.iam_role_arn", "arn"),
        ("aws.s3.endpoint", "http://user:hunter2@host"),
        ("metadata_staleness", "-1"),
    ] {
        let message = with(&[(key, value)]).await.unwrap_err().message;
        assert!(message.contains(key) && !message.contains("hunter"), "{message}");
    }
}
