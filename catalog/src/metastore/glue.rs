//! The AWS Glue Data Catalog, through its JSON API.

use std::collections::HashSet;
use std::fmt;

use async_trait::async_trait;
use hydrofoil_conf::{Error, ErrorKind, PropertyReader, Result};
use reqwest::header::HeaderValue;
use serde_json::{Value as Json, json};
use url::Url;

use super::hive::{Records, from_glue};
use super::{HivePartition, Metastore, Registration};
use crate::cloud::aws::{GLUE_KEYS, Identity, public_endpoint, read_region, secrets_of};
use crate::cloud::http::{Call, Http};
use crate::cloud::{is_label, is_loopback, quoted, read_endpoint};
use crate::store::percent_decode;
use crate::unreadable;

const ENDPOINT: &str = "aws.glue.endpoint";
/// The most that the API allows.
const PARTITIONS_PER_CALL: usize = 1000;
const MOST_FRUITLESS_CALLS: u32 = 5;

pub struct Glue {
    identity: Identity,
    region: String,
    endpoint: Url,
    catalog_id: Option<String>,
    http: Http,
    records: Records,
}

impl Glue {
    pub fn from_properties(properties: &mut PropertyReader) -> Result<Self> {
        properties.required(GLUE_KEYS.region, "us-east-1")?;
        let region = read_region(properties, GLUE_KEYS.region)?.unwrap_or_default();
        let endpoint =
            read_endpoint(properties, ENDPOINT, true)?.map_or_else(|| public_endpoint("glue", &region), Ok)?;
        Ok(Self {
            identity: Identity::from_properties(properties, &GLUE_KEYS)?.ok_or_else(|| {
                Error::invalid(
                    "Glue needs credentials; add \"aws.glue.access_key\" and \"aws.glue.secret_key\", \
                     or \"aws.glue.use_instance_profile\" = \"true\"",
                )
            })?,
            catalog_id: properties.text("aws.glue.catalog_id").map(str::to_owned),
            http: Http::from_properties(properties, GLUE_KEYS.timeout)?,
            records: Records::from_properties(properties, is_loopback(&endpoint))?,
            region,
            endpoint,
        })
    }

    /// `None` if the database or table does not exist.
    async fn call(&self, action: &str, mut input: Json) -> Result<Option<Json>> {
        if let Some(id) = &self.catalog_id {
            input["CatalogId"] = id.as_str().into();
        }
        let mut call = Call::post(self.endpoint.clone(), "application/x-amz-json-1.1", input.to_string());
        let target = HeaderValue::try_from(format!("AWSGlue.{action}")).map_err(Error::internal)?;
        call.headers.insert("x-amz-target", target);
        let keys = self.identity.sign(&mut call, "glue", &self.region).await?;
        let reply = self.http.send(&call, "Glue", ENDPOINT).await?;
        let output: Json = serde_json::from_slice(&reply.body).unwrap_or_default();
        if reply.status.is_success() && output.is_object() {
            return Ok(Some(output));
        }
        // It may have a namespace before it.
        let code = output["__type"].as_str().and_then(|name| name.rsplit('#').next());
        let is_invalid = matches!(code, Some("InvalidInputException" | "ValidationException"));
        let advice = match code {
            Some("EntityNotFoundException") => return Ok(None),
            _ if reply.is_transient() => "run the statement again later".to_owned(),
            _ if is_invalid => "check the names".to_owned(),
            Some(_) => format!("check \"{}\", \"aws.glue.region\" and what they allow", self.identity.origin),
            None => format!("check \"{ENDPOINT}\""),
        };
        let message = output["Message"].as_str().or(output["message"].as_str()).unwrap_or_default();
        let cause = quoted(&format!("{} {message}", code.unwrap_or(reply.status.as_str())), &secrets_of(&keys));
        let error = self.failure(action, format_args!("{cause}; {advice}"));
        Err(if is_invalid { Error::invalid(error.message) } else { error })
    }

    /// What `keep` takes from each item under `field`, on every page.
    async fn list<T>(
        &self,
        action: &str,
        mut input: Json,
        field: &str,
        keep: impl Fn(&Json) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let (mut kept, mut tokens) = (Vec::new(), HashSet::new());
        loop {
            let Some(page) = self.call(action, input.clone()).await? else { return Ok(None) };
            for item in items(&page[field]) {
                kept.push(keep(item).ok_or_else(|| self.malformed(action))?);
            }
            match page["NextToken"].as_str().filter(|token| !token.is_empty()) {
                None => return Ok(Some(kept)),
                Some(token) if tokens.insert(token.to_owned()) => input["NextToken"] = token.into(),
                Some(_) => return Err(self.malformed(action)),
            }
        }
    }

    async fn table_record(&self, database: &str, table: &str) -> Result<Option<Json>> {
        let output = self.call("GetTable", json!({"DatabaseName": database, "Name": table})).await?;
        Ok(output.map(|mut output| output["Table"].take()))
    }

    /// An empty `expression` selects every partition.
    async fn partition_values(&self, database: &str, table: &str, expression: &str) -> Result<Vec<Vec<String>>> {
        let mut input = json!({
            "DatabaseName": database, "TableName": table, "ExcludeColumnSchema": true, "MaxResults": PARTITIONS_PER_CALL
        });
        if !expression.is_empty() {
            input["Expression"] = expression.into();
        }
        let values = |partition: &Json| serde_json::from_value(partition["Values"].clone()).ok();
        self.list("GetPartitions", input, "Partitions", values).await?.ok_or_else(dropped)
    }

    fn failure(&self, action: &str, cause: fmt::Arguments) -> Error {
        Error::external(format!("Glue at {} failed {action}: {cause}", self.endpoint.authority()))
    }

    fn malformed(&self, action: &str) -> Error {
        self.failure(action, format_args!("its reply is incomplete or repeats itself; run the statement again"))
    }
}

#[async_trait]
impl Metastore for Glue {
    async fn databases(&self) -> Result<Vec<String>> {
        self.list("GetDatabases", json!({}), "DatabaseList", name).await?.ok_or_else(|| {
            self.failure("GetDatabases", format_args!("there is no such catalog; check \"aws.glue.catalog_id\""))
        })
    }

    async fn tables(&self, database: &str) -> Result<Option<Vec<String>>> {
        self.list("GetTables", json!({"DatabaseName": database}), "TableList", name).await
    }

    async fn views(&self, database: &str) -> Result<Vec<String>> {
        let if_view = |table: &Json| Some(name(table).filter(|_| table["TableType"] == "VIRTUAL_VIEW"));
        let views = self.list("GetTables", json!({"DatabaseName": database}), "TableList", if_view).await?;
        Ok(views.into_iter().flatten().flatten().collect())
    }

    async fn table(&self, database: &str, table: &str) -> Result<Option<Registration>> {
        let Some(record) = self.table_record(database, table).await? else { return Ok(None) };
        if record["TargetTable"].is_object() {
            return Err(Error::unsupported("Glue resource links are not supported; read the table that it links to"));
        }
        let registration = self.records.registration(&from_glue::table(&record))?;
        // Athena computes the partitions of such a table, and ignores those in Glue.
        let is_projected = record["Parameters"]["projection.enabled"].as_str().and_then(hydrofoil_conf::parse_bool);
        if matches!(registration, Registration::Hive(_)) && is_projected == Some(true) {
            return Err(unreadable("tables with Athena's partition projection"));
        }
        Ok(Some(registration))
    }

    async fn partition_names(&self, database: &str, table: &str) -> Result<Vec<String>> {
        self.partition_names_matching(database, table, &[]).await
    }

    async fn partition_names_matching(&self, database: &str, table: &str, values: &[String]) -> Result<Vec<String>> {
        let record = self.table_record(database, table).await?.ok_or_else(dropped)?;
        let keys: Vec<String> = items(&record["PartitionKeys"]).filter_map(name).collect();
        let partitions = match self.partition_values(database, table, &expression(&keys, values)).await {
            // Glue's parser refuses a key that is one of its keywords, and does not say which those are.
            Err(error) if error.kind == ErrorKind::Invalid => self.partition_values(database, table, "").await,
            partitions => partitions,
        }?;
        let mut names: Vec<String> = partitions.iter().map(|values| partition_name(&keys, values)).collect();
        // Pages are not a snapshot, so one partition may be on two.
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    async fn partitions(&self, database: &str, table: &str, names: &[&str]) -> Result<Vec<HivePartition>> {
        let key = |name: &&str| {
            let values = name.split('/').map(|pair| percent_decode(pair.split_once('=').unwrap_or_default().1));
            Ok(json!({"Values": values.collect::<Result<Vec<_>>>()?}))
        };
        let mut wanted: Vec<Json> = names.iter().map(key).collect::<Result<_>>()?;
        let (mut partitions, mut fruitless_calls) = (Vec::new(), 0);
        while !wanted.is_empty() {
            let batch = wanted.split_off(wanted.len().saturating_sub(PARTITIONS_PER_CALL));
            let input = json!({"DatabaseName": database, "TableName": table, "PartitionsToGet": batch});
            let output = self.call("BatchGetPartition", input).await?.ok_or_else(dropped)?;
            for partition in items(&output["Partitions"]) {
                partitions.push(self.records.partition(&from_glue::partition(partition))?);
            }
            // Glue leaves out what does not fit in one reply.
            let left_out = items(&output["UnprocessedKeys"]);
            fruitless_calls = if left_out.len() < batch.len() { 0 } else { fruitless_calls + 1 };
            if fruitless_calls == MOST_FRUITLESS_CALLS {
                return Err(self.malformed("BatchGetPartition"));
            }
            wanted.extend(left_out.cloned());
        }
        Ok(partitions)
    }
}

impl fmt::Debug for Glue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Glue({})", self.endpoint)
    }
}

fn items(list: &Json) -> std::slice::Iter<'_, Json> {
    list.as_array().map(|items| items.iter()).unwrap_or_default()
}

fn name(item: &Json) -> Option<String> {
    item["Name"].as_str().map(str::to_owned)
}

fn dropped() -> Error {
    Error::external("it was dropped from Glue while it was read; run the statement again")
}

/// Leaves out each test that would need quoting, and so selects at least the partitions with these values.
fn expression(keys: &[String], values: &[String]) -> String {
    let is_word = |key: &str| {
        key.starts_with(|first: char| first.is_ascii_alphabetic())
            && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let tests = keys.iter().zip(values).filter(|(key, value)| is_word(key) && value.split('.').all(is_label));
    tests.map(|(key, value)| format!("{key} = '{value}'")).collect::<Vec<_>>().join(" AND ")
}

/// As Hive writes it. A value without a key is kept, so that the mismatch shows.
fn partition_name(keys: &[String], values: &[String]) -> String {
    let escape = |text: &str| {
        let is_escaped = |character: char| character.is_ascii_control() || "\"#%'*/:=?\\{[]^".contains(character);
        let escaped = |character| match is_escaped(character) {
            true => format!("%{:02X}", character as u32),
            false => character.to_string(),
        };
        text.chars().map(escaped).collect::<String>()
    };
    let keys = keys.iter().map(String::as_str).chain(std::iter::repeat("?"));
    let pairs: Vec<String> = keys
        .zip(values)
        .map(|(key, value)| format!("{}={}", escape(&key.to_ascii_lowercase()), escape(value)))
        .collect();
    pairs.join("/")
}
