//! The Hive Metastore, 2.3 or later. Field numbers are those of its `hive_metastore.thrift`.

pub(super) mod from_glue;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hydrofoil_conf::{Error, PropertyReader, Result};
use url::Url;

use super::client::Client;
use super::storage::{SerDe, parameters};
use super::thrift::Argument::{self, I16, I32s, Struct, Text, Texts};
use super::thrift::Value;
use super::{HiveColumn, HivePartition, HiveTable, Metastore, RegisteredView, Registration};
use crate::store::Location;
use crate::unreadable;

const DEFAULT_PORT: u16 = 9083;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const PARTITIONS_PER_CALL: usize = 200;

const INSERT_ONLY_CAPABILITY: i32 = 2;

const RETURNED: i16 = 0;
const EXCEPTION_MESSAGE: i16 = 1;
const NO_SUCH_DATABASE: i16 = 1;
const NO_SUCH_TABLE: i16 = 2;
const RESULT_TABLE: i16 = 1;
const TABLE_STORAGE: i16 = 7;
const TABLE_PARTITION_KEYS: i16 = 8;
const TABLE_PARAMETERS: i16 = 9;
const TABLE_VIEW_ORIGINAL_TEXT: i16 = 10;
const TABLE_VIEW_EXPANDED_TEXT: i16 = 11;
const TABLE_TYPE: i16 = 12;
const STORAGE_COLUMNS: i16 = 1;
const STORAGE_LOCATION: i16 = 2;
const STORAGE_INPUT_FORMAT: i16 = 3;
const STORAGE_SERDE: i16 = 7;
const SERDE_LIBRARY: i16 = 2;
const SERDE_PARAMETERS: i16 = 3;
const COLUMN_NAME: i16 = 1;
const COLUMN_TYPE: i16 = 2;
const PARTITION_VALUES: i16 = 1;
const PARTITION_STORAGE: i16 = 6;

#[derive(Debug)]
pub struct HiveMetastore {
    client: Client,
    records: Records,
}

/// Interprets what a metastore says of tables and partitions.
#[derive(Debug)]
pub(super) struct Records {
    allows_local_files: bool,
}

impl HiveMetastore {
    pub fn from_properties(properties: &mut PropertyReader) -> Result<Self> {
        let uris = properties.required("hive.metastore.uris", "thrift://host:9083")?;
        let servers: Vec<(String, u16)> = uris.split(',').map(parse_uri).collect::<Option<_>>().ok_or_else(|| {
            Error::invalid(format!(
                "property \"hive.metastore.uris\" is \"{uris}\"; use thrift://host:port, or several with commas between"
            ))
        })?;
        let timeout = crate::read_timeout(properties, "hive.metastore.timeout")?.unwrap_or(DEFAULT_TIMEOUT);
        let is_on_this_machine = servers.iter().all(|(host, _)| {
            host == "localhost"
                || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
        });
        let records = Records::from_properties(properties, is_on_this_machine)?;
        let addresses = servers.iter().map(|(host, port)| format!("{host}:{port}")).collect();
        Ok(Self { client: Client::new(super::sasl::transport(properties)?, addresses, timeout), records })
    }

    async fn call(&self, method: &str, arguments: &[Argument<'_>]) -> Result<Value> {
        returned(method, self.client.call(method, arguments).await?)
    }

    /// `None` if the method throws its exception number `absent`.
    async fn look_up(&self, method: &str, arguments: &[Argument<'_>], absent: i16) -> Result<Option<Value>> {
        let result = self.client.call(method, arguments).await?;
        (*result.field(absent) == Value::Nothing).then(|| returned(method, result)).transpose()
    }
}

impl Records {
    pub fn from_properties(properties: &mut PropertyReader, is_on_this_machine: bool) -> Result<Self> {
        Ok(Self { allows_local_files: properties.flag("allow_local_files")?.unwrap_or(is_on_this_machine) })
    }

    pub fn registration(&self, table: &Value) -> Result<Registration> {
        let storage = table.field(TABLE_STORAGE);
        let parameter = |key| table.field(TABLE_PARAMETERS).entry(key).text();
        let serde_parameter = |key| storage.field(STORAGE_SERDE).field(SERDE_PARAMETERS).entry(key).text();
        let provider = parameter("spark.sql.sources.provider");
        let is =
            |format: &str| [parameter("table_type"), provider].iter().any(|name| name.eq_ignore_ascii_case(format));
        if table.field(TABLE_TYPE).text().ends_with("_VIEW") {
            return Ok(Registration::View(Arc::new(RegisteredView {
                is_materialized: table.field(TABLE_TYPE).text() != "VIRTUAL_VIEW",
                original_text: table.field(TABLE_VIEW_ORIGINAL_TEXT).text().to_owned(),
                expanded_text: table.field(TABLE_VIEW_EXPANDED_TEXT).text().to_owned(),
                columns: [storage.field(STORAGE_COLUMNS), table.field(TABLE_PARTITION_KEYS)].map(columns).concat(),
                parameters: parameters(table.field(TABLE_PARAMETERS)),
            })));
        }
        if is("iceberg") {
            return Ok(Registration::Iceberg { metadata: self.location(parameter("metadata_location"))? });
        }
        let location = storage.field(STORAGE_LOCATION).text();
        // Spark registers a placeholder as the location, and the real one here.
        let path = Some(serde_parameter("path")).filter(|path| !path.is_empty());
        if is("delta") {
            return Ok(Registration::Delta { root: self.location(path.unwrap_or(location))? });
        }
        let input_class = storage.field(STORAGE_INPUT_FORMAT).text().rsplit('.').next().unwrap_or_default();
        if is("hudi") || input_class.starts_with("Hoodie") {
            // Spark goes by this flag, and Hive by the input format.
            let flag = "hoodie.query.as.ro.table";
            let is_read_optimized = match [serde_parameter(flag), parameter(flag)].iter().find(|set| !set.is_empty()) {
                Some(set) => set.eq_ignore_ascii_case("true"),
                None => !is("hudi") && !input_class.contains("Realtime"),
            };
            return Ok(Registration::Hudi { root: self.location(path.unwrap_or(location))?, is_read_optimized });
        }
        if parameter("transactional").eq_ignore_ascii_case("true") {
            return Err(unreadable(match parameter("transactional_properties").eq_ignore_ascii_case("insert_only") {
                true => "insert-only transactional Hive tables",
                false => "transactional (ACID) Hive tables",
            }));
        }
        let handler = parameter("storage_handler");
        if !handler.is_empty() {
            return Err(unreadable(format_args!("tables with the storage handler {handler}")));
        }
        // Spark registers most of its sources under a placeholder input format.
        let is_columnar =
            provider.to_ascii_lowercase().split('.').any(|part| part == "orc" || part.contains("parquet"));
        if !provider.is_empty() && !is("hive") && !is_columnar {
            return Err(unreadable(format_args!("Spark tables USING {provider}")));
        }
        let serde = serde_of(storage)?;
        let by_position = "parquet.column.index.access";
        if [parameter(by_position), serde_parameter(by_position)].iter().any(|flag| flag.eq_ignore_ascii_case("true")) {
            return Err(unreadable(format_args!("tables with {by_position}")));
        }
        let partition_columns = columns(table.field(TABLE_PARTITION_KEYS));
        if !provider.is_empty()
            && !partition_columns.is_empty()
            && parameter("spark.sql.partitionProvider") != "catalog"
        {
            return Err(Error::unsupported(
                "Spark does not keep this table's partitions in the metastore; run MSCK REPAIR TABLE in Spark",
            ));
        }
        let (location, columns) = (self.location(location)?, columns(storage.field(STORAGE_COLUMNS)));
        let given =
            |key| [parameter(key), serde_parameter(key)].into_iter().find(|value| !["", "none"].contains(value));
        let schema_url = given("avro.schema.url").filter(|_| given("avro.schema.literal").is_none());
        Ok(Registration::Hive(Arc::new(HiveTable {
            location,
            columns,
            partition_columns,
            serde,
            serde_parameters: parameters(storage.field(STORAGE_SERDE).field(SERDE_PARAMETERS)),
            parameters: parameters(table.field(TABLE_PARAMETERS)),
            avro_schema_file: schema_url.filter(|_| serde == SerDe::Avro).map(|url| self.location(url)).transpose()?,
        })))
    }

    pub fn partition(&self, partition: &Value) -> Result<HivePartition> {
        let (values, storage) = (partition.field(PARTITION_VALUES).texts(), partition.field(PARTITION_STORAGE));
        let blame = |error: Error| error.context(format_args!("partition ({})", values.join(", ")));
        Ok(HivePartition {
            serde: serde_of(storage).map_err(blame)?,
            location: self.location(storage.field(STORAGE_LOCATION).text()).map_err(blame)?,
            columns: columns(storage.field(STORAGE_COLUMNS)),
            serde_parameters: parameters(storage.field(STORAGE_SERDE).field(SERDE_PARAMETERS)),
            values,
        })
    }

    pub fn location(&self, text: &str) -> Result<Location> {
        let location = Location::parse(text)?;
        if location.is_local() && !self.allows_local_files {
            return Err(Error::unsupported(format!(
                "the metastore names the local path {location}, which is not allowed; if you trust it with this \
                 server's files, create the catalog with \"allow_local_files\" = \"true\""
            )));
        }
        Ok(location)
    }
}

#[async_trait]
impl Metastore for HiveMetastore {
    async fn databases(&self) -> Result<Vec<String>> {
        Ok(self.call("get_all_databases", &[]).await?.texts())
    }

    async fn tables(&self, database: &str) -> Result<Option<Vec<String>>> {
        if self.look_up("get_database", &[Text(database)], NO_SUCH_DATABASE).await?.is_none() {
            return Ok(None);
        }
        Ok(Some(self.call("get_all_tables", &[Text(database)]).await?.texts()))
    }

    async fn views(&self, database: &str) -> Result<Vec<String>> {
        Ok(self.call("get_tables_by_type", &[Text(database), Text(".*"), Text("VIRTUAL_VIEW")]).await?.texts())
    }

    async fn table(&self, database: &str, table: &str) -> Result<Option<Registration>> {
        let request = [Text(database), Text(table), Struct(&[I32s(&[INSERT_ONLY_CAPABILITY])])];
        // Hive 3 and 4 describe an insert-only table only to a client that claims to know the kind, and some builds
        // of Hive 2 fail on that claim.
        let result = match self.look_up("get_table_req", &[Struct(&request[..2])], NO_SUCH_TABLE).await {
            Err(error) if error.message.contains("insert-only") => {
                self.look_up("get_table_req", &[Struct(&request)], NO_SUCH_TABLE).await?
            }
            result => result?,
        };
        result.map(|result| self.records.registration(result.field(RESULT_TABLE))).transpose()
    }

    async fn partition_names(&self, database: &str, table: &str) -> Result<Vec<String>> {
        let no_limit = I16(-1);
        Ok(self.call("get_partition_names", &[Text(database), Text(table), no_limit]).await?.texts())
    }

    async fn partition_names_matching(&self, database: &str, table: &str, values: &[String]) -> Result<Vec<String>> {
        let (values, no_limit): (Vec<&str>, _) = (values.iter().map(String::as_str).collect(), I16(-1));
        Ok(self.call("get_partition_names_ps", &[Text(database), Text(table), Texts(&values), no_limit]).await?.texts())
    }

    async fn partitions(&self, database: &str, table: &str, names: &[&str]) -> Result<Vec<HivePartition>> {
        let mut partitions = Vec::new();
        for names in names.chunks(PARTITIONS_PER_CALL) {
            let found = self.call("get_partitions_by_names", &[Text(database), Text(table), Texts(names)]).await?;
            for partition in found.items() {
                partitions.push(self.records.partition(partition)?);
            }
        }
        Ok(partitions)
    }
}

fn parse_uri(text: &str) -> Option<(String, u16)> {
    let url = Url::parse(text.trim()).ok()?;
    let is_plain = url.scheme() == "thrift" && !url.authority().contains('@') && matches!(url.path(), "" | "/");
    is_plain.then_some((url.host_str()?.to_ascii_lowercase(), url.port().unwrap_or(DEFAULT_PORT)))
}

fn returned(method: &str, result: Value) -> Result<Value> {
    let field = if let Value::Struct(fields) = result { fields.into_iter().next() } else { None };
    match field {
        Some((RETURNED, value)) => Ok(value),
        thrown => {
            let cause = thrown.as_ref().map_or("no result", |(_, exception)| exception.field(EXCEPTION_MESSAGE).text());
            Err(Error::external(format!("the Hive Metastore failed {method}: {cause}; see its log")))
        }
    }
}

fn serde_of(storage: &Value) -> Result<SerDe> {
    SerDe::named(storage.field(STORAGE_INPUT_FORMAT).text(), storage.field(STORAGE_SERDE).field(SERDE_LIBRARY).text())
}

fn columns(list: &Value) -> Vec<HiveColumn> {
    let column = |column: &Value| HiveColumn {
        name: column.field(COLUMN_NAME).text().to_owned(),
        type_name: column.field(COLUMN_TYPE).text().to_owned(),
    };
    list.items().iter().map(column).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARQUET: &str = "org.apache.hadoop.hive.ql.io.parquet.MapredParquetInputFormat";

    fn metastore(pairs: &[(&str, &str)]) -> Result<HiveMetastore> {
        HiveMetastore::from_properties(&mut PropertyReader::new(&crate::tests::properties(pairs)))
    }

    fn register(input_format: &str, parameters: &[(&str, &str)]) -> Result<Registration> {
        let text = |text: &str| Value::Bytes(text.into());
        let storage = vec![(STORAGE_LOCATION, text("s3a://lake/t")), (STORAGE_INPUT_FORMAT, text(input_format))];
        let parameters = parameters.iter().map(|(key, value)| (text(key), text(value))).collect();
        let table =
            Value::Struct(vec![(TABLE_STORAGE, Value::Struct(storage)), (TABLE_PARAMETERS, Value::Map(parameters))]);
        metastore(&[("hive.metastore.uris", "thrift://localhost")])?.records.registration(&table)
    }

    #[test]
    fn only_a_trusted_metastore_may_name_local_files() {
        let allows = |pairs| metastore(pairs).unwrap().records.location("file:/data/t").is_ok();
        assert!(allows(&[("hive.metastore.uris", "thrift://127.0.0.1:1, thrift://[::1]:1,thrift://localhost")]));
        assert!(!allows(&[("hive.metastore.uris", "thrift://127.0.0.1:1,thrift://hms.example:1")]));
        assert!(!allows(&[("hive.metastore.uris", "thrift://localhost"), ("allow_local_files", "false")]));
        assert!(allows(&[("hive.metastore.uris", "thrift://hms.example"), ("allow_local_files", "true")]));
    }

    #[test]
    fn a_hudi_table_is_read_optimized_if_it_is_registered_so() {
        let is_read_optimized = |class: &str, parameters| match register(class, parameters).unwrap() {
            Registration::Hudi { is_read_optimized, .. } => is_read_optimized,
            other => panic!("{other:?}"),
        };
        let (base_only, spark) =
            ("org.apache.hudi.hadoop.HoodieParquetInputFormat", ("spark.sql.sources.provider", "hudi"));
        let (from_spark, flagged) = ([spark], [spark, ("hoodie.query.as.ro.table", "true")]);
        assert!(is_read_optimized(base_only, &[]));
        assert!(!is_read_optimized("org.apache.hudi.hadoop.realtime.HoodieParquetRealtimeInputFormat", &[]));
        assert!(!is_read_optimized(base_only, &from_spark));
        assert!(is_read_optimized(base_only, &flagged));
    }

    #[test]
    fn only_plain_files_are_read_as_a_hive_table() {
        assert!(matches!(register(PARQUET, &[]), Ok(Registration::Hive(_))));
        assert!(matches!(
            register(PARQUET, &[("spark.sql.sources.provider", "DELTA")]),
            Ok(Registration::Delta { .. })
        ));
        let iceberg = [("table_type", "ICEBERG"), ("metadata_location", "s3://lake/t/metadata/v1.metadata.json")];
        assert!(matches!(register(PARQUET, &iceberg), Ok(Registration::Iceberg { .. })));
        let refusal = |format, parameters| register(format, parameters).unwrap_err().message;
        assert!(refusal(PARQUET, &[("transactional", "TRUE")]).contains("ACID"));
        assert!(refusal("SequenceFileInputFormat", &[("spark.sql.sources.provider", "json")]).contains("USING json"));
        assert!(refusal(PARQUET, &[("storage_handler", "a.Handler")]).contains("a.Handler"));
        assert!(refusal("org.apache.hadoop.mapred.SequenceFileInputFormat", &[]).contains("SequenceFileInputFormat"));
    }
}
