"""Glue, as moto imitates it, behind a proxy that adds signature checks, pages and unprocessed keys."""

import base64
import json
import re
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

from front import Front, Request, Response, first, signer
from harness.metastore import hive_column
from lakes import FORMATS
from sales import TOTALS, create_view, refresh, sales
from test_faults import assert_mentions, refusal

ACCOUNT = "123456789012"
SECRET = "glue-secret"
PARQUET = {"InputFormat": "org.apache.hadoop.hive.ql.io.parquet.MapredParquetInputFormat"}
TEXT = {
    "InputFormat": "org.apache.hadoop.mapred.TextInputFormat",
    "SerdeInfo": {
        "SerializationLibrary": "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe",
        "Parameters": {"field.delim": "|"},
    },
}
LISTS = {"GetDatabases": "DatabaseList", "GetTables": "TableList", "GetPartitions": "Partitions"}


class Glue(Front):
    def __init__(self, service_port):
        super().__init__(service_port)
        self.secrets = {"glue-key": SECRET}

    def answer(self, request):
        if signer(request, "eu-west-1/sts", {"glue-key": SECRET}):
            response = self.forward(request)
            key, secret = re.findall(r"<(?:AccessKeyId|SecretAccessKey)>([^<]+)", response.body.decode())
            self.secrets.pop("glue-key", None)
            self.secrets[key] = secret
            return response
        if not signer(request, "eu-west-1/glue", self.secrets):
            return Response.json({"__type": "InvalidSignatureException", "message": str(request.headers)}, 400)
        action, given = request.headers["x-amz-target"].removeprefix("AWSGlue."), json.loads(request.body)
        if given.get("CatalogId") != ACCOUNT:
            return Response.json({"__type": "AccessDeniedException", "Message": "not your catalog"}, 400)
        if action == "BatchGetPartition":
            keys = given["PartitionsToGet"]
            found = self.call(action, **given | {"PartitionsToGet": keys[:2]})
            return Response.json(found | {"UnprocessedKeys": keys[2:]})
        del request.headers["content-length"]
        start = int(given.pop("NextToken", 0))
        response = self.forward(replace(request, body=json.dumps(given).encode()))
        if action not in LISTS or response.status != 200:
            return response
        items = json.loads(response.body)[LISTS[action]]
        more = {"NextToken": str(start + 2)} if items[start + 2 :] else {}
        return Response.json({LISTS[action]: items[start : start + 2]} | more)

    def call(self, action, **given):
        headers = {
            "x-amz-target": f"AWSGlue.{action}",
            "content-type": "application/x-amz-json-1.1",
            "authorization": "AWS4-HMAC-SHA256 Credential=writer/20240101/eu-west-1/glue/aws4_request",
        }
        response = self.forward(Request("POST", "/", {}, headers, json.dumps(given).encode()))
        assert response.status == 200, response.body
        return json.loads(response.body or "{}")

    def properties(self, catalog_type="unified"):
        key = {"unified": "unified.metastore.type", "iceberg": "iceberg.catalog.type"}
        glue = {"endpoint": self.address, "region": "eu-west-1", "catalog_id": ACCOUNT}
        glue |= {"access_key": "glue-key", "secret_key": SECRET}
        kind = {"type": catalog_type, key.get(catalog_type, "hive.metastore.type"): "glue"}
        return kind | {f"aws.glue.{key}": value for key, value in glue.items()}


class Registry:
    """Takes a Hive Metastore's place for a `Lake`."""

    def __init__(self, glue, lake):
        self.glue, self.lake = glue, lake
        glue.call("CreateDatabase", DatabaseInput={"Name": lake.database})

    def create_hive_table(self, database, name, location, schema, partition_by):
        columns = {field.name: {"Name": field.name, "Type": hive_column(field).type} for field in schema}
        keys = [columns.pop(key) for key in partition_by]
        self.register(name, PARQUET | {"Location": location, "Columns": [*columns.values()]}, PartitionKeys=keys)

    def add_partition(self, database, table, values, location, storage=PARQUET):
        partition = {"Values": values, "StorageDescriptor": storage | {"Location": location}}
        self.glue.call("CreatePartition", DatabaseName=database, TableName=table, PartitionInput=partition)

    def create_delta_table(self, database, name, location):
        self.register(name, {"Location": location}, Parameters={"table_type": "delta"})

    def commit_iceberg(self, table, action):
        parameters = {"table_type": "ICEBERG", "metadata_location": table.table.metadata_location}
        self.register(table.name, {"Location": table.url}, action, Parameters=parameters)

    def register(self, name, storage, action="CreateTable", **more):
        table = {"Name": name, "TableType": "EXTERNAL_TABLE", "StorageDescriptor": storage} | more
        self.glue.call(action, DatabaseName=self.lake.database, TableInput=table)

    def attach(self, sql, name="lake", catalog_type="unified", overrides=None):
        sql.create_catalog(name, self.glue.properties(catalog_type) | self.lake.store.for_hydrofoil | (overrides or {}))
        sql(f"USE {name}.{self.lake.database}")


@pytest.fixture
def glue(services):
    with Glue(services.port("glue")) as glue:
        yield glue


@pytest.fixture
def glue_lake(new_lake, glue):
    def glue_lake(format="hive", storage="local"):
        lake = new_lake(format, storage=storage)
        lake.metastore = Registry(glue, lake)
        return lake, lake.metastore

    return glue_lake


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read_and_its_commits_are_seen(glue_lake, sql, format):
    lake, registry = glue_lake(format, "s3")
    table = lake.create("sales", sales(1, 2, 3), ["day"])
    if format == "iceberg":
        registry.commit_iceberg(table, "CreateTable")
    registry.attach(sql, "typed", format)
    lake.check(sql, "SELECT * FROM sales")
    registry.attach(sql)
    create_view(sql)
    refresh(sql)
    assert sql.uses_view(TOTALS)
    table.append(sales(4, 5))
    if format == "iceberg":
        registry.commit_iceberg(table, "UpdateTable")
    lake.check(sql, TOTALS)


def test_partition_values_keep_every_character(glue_lake, sql):
    lake, registry = glue_lake()
    shops = ["a/b", "x=y", "100%", "%2F", "a b+c", "größe", None, "plain"]
    rows = pa.table({"id": range(len(shops)), "shop": shops, "year": [2023, 2024] * 4})
    lake.create("sales", rows, ["shop", "year"])
    registry.attach(sql)
    for condition in ["true", "shop = 'a/b'", "shop IS NULL", "shop = 'plain' AND year = 2024", "shop = 'none'"]:
        lake.check(sql, f"SELECT * FROM sales WHERE {condition}")


def test_string_keys_narrow_the_listing_unless_glue_refuses_the_expression(glue_lake, glue, sql):
    lake, registry = glue_lake()
    rows = pa.table({"id": range(6), "shop": ["a", "b-1.x", "c"] * 2, "year": [2023, 2024] * 3})
    lake.create("sales", rows, ["shop", "year"])

    def expressions(catalog):
        registry.attach(sql, catalog)
        glue.exchanges.clear()
        lake.check(sql, "SELECT * FROM sales WHERE shop IN ('a', 'b-1.x') AND year > 2023")
        calls = [request for request, _ in glue.exchanges if request.headers["x-amz-target"].endswith(".GetPartitions")]
        return {json.loads(request.body).get("Expression") for request in calls}

    assert expressions("narrowed") == {"shop = 'a'", "shop = 'b-1.x'"}
    refused = Response.json({"__type": "InvalidInputException", "Message": "Unsupported expression"}, 400)
    glue.fault = lambda request: refused if b"Expression" in request.body else None
    assert None in expressions("whole")


def test_a_partition_without_columns_has_those_of_its_table(glue_lake, sql):
    lake, registry = glue_lake()
    folder = Path(lake.path)
    (folder / "rows").write_text("1|one\n2|two\n")
    storage = TEXT | {"Location": f"{folder}/none", "Columns": [{"Name": "n", "Type": "int"}]}
    storage["Columns"].append({"Name": "word", "Type": "string"})
    registry.register("words", storage, PartitionKeys=[{"Name": "language", "Type": "string"}])
    registry.add_partition(lake.database, "words", ["en"], folder.as_uri(), TEXT)
    registry.attach(sql)
    assert sql("SELECT * FROM words ORDER BY n") == [(1, "one", "en"), (2, "two", "en")]


def test_tables_are_listed_and_those_that_would_read_wrongly_are_refused(glue_lake, sql):
    lake, registry = glue_lake()
    storage = PARQUET | {"Location": lake.path, "Columns": [{"Name": "id", "Type": "int"}]}
    registry.register("acid", storage, Parameters={"transactional": "true"})
    registry.register("projected", storage, Parameters={"projection.enabled": "true"})
    registry.register("link", {}, TargetTable={"DatabaseName": "other", "Name": "sales"})
    registry.register("hoodie", storage | {"InputFormat": "org.apache.hudi.hadoop.HoodieParquetInputFormat"})
    registry.attach(sql)
    assert sql("SHOW TABLES") == [("acid",), ("hoodie",), ("link",), ("projected",)]
    for table, part in [
        ("acid", "transactional"),
        ("projected", "partition projection"),
        ("link", "resource link"),
        ("hoodie", "hoodie.properties"),
        ("lnk", "did you mean `link`"),
        (f"{lake.database}x.link", "unknown database"),
    ]:
        assert_mentions(sql.error(f"SELECT * FROM {table}"), part)


def test_a_view_from_athena_is_read(glue_lake, sql):
    lake, registry = glue_lake()
    lake.create("sales", sales(1, 2))
    query, columns = "SELECT id FROM sales WHERE id > 150", [{"name": "id", "type": "bigint"}]
    definition = {"originalSql": query, "catalog": "awsdatacatalog", "schema": lake.database, "columns": columns}
    text = f"/* Presto View: {base64.b64encode(json.dumps(definition).encode()).decode()} */"
    registry.register("late", {}, TableType="VIRTUAL_VIEW", ViewOriginalText=text, Parameters={"presto_view": "true"})
    registry.attach(sql)
    assert sql("SHOW FULL TABLES") == [("late", "VIEW"), ("sales", "BASE TABLE")]
    assert sql("SELECT * FROM late ORDER BY id") == lake.expected(f"{query} ORDER BY id")


def test_a_role_signs_the_calls(glue_lake, glue, sql):
    lake, registry = glue_lake()
    lake.create("sales", sales(1))
    role = {"aws.glue.iam_role_arn": f"arn:aws:iam::{ACCOUNT}:role/reader", "aws.glue.external_id": "agreed-id"}
    registry.attach(sql, overrides=role | {"aws.glue.sts.endpoint": glue.address})
    lake.check(sql, TOTALS)
    [form, *_] = [request.form for request, _ in glue.exchanges if b"AssumeRole" in request.body]
    assert [form["RoleArn"], form["ExternalId"]] == [*role.values()]


def test_throttling_is_waited_out_and_mistakes_are_named(glue_lake, glue, server, sql):
    lake, registry = glue_lake()
    lake.create("sales", sales(1))
    registry.attach(sql, overrides={"aws.glue.timeout": "5s"})
    throttled = Response.json({"__type": "ThrottlingException", "message": "Rate exceeded"}, 400)
    glue.fault = first(3, lambda request: throttled)
    lake.check(sql, TOTALS)
    glue.fault = lambda request: throttled
    assert_mentions(sql.error(TOTALS), "sales", "ThrottlingException", "later")
    glue.fault = lambda request: None

    good, shown = glue.properties(), [sql.text("SHOW CREATE CATALOG lake")]
    for properties, parts in [
        (good | {"aws.glue.secret_key": "other"}, ["InvalidSignatureException", "aws.glue.access_key"]),
        (good | {"aws.glue.catalog_id": "1"}, ["not your catalog"]),
        (good | {"aws.glue.region": "a.example/"}, ["aws.glue.region"]),
        (good | {"aws.glue.access_key": "", "aws.glue.secret_key": ""}, ["needs credentials"]),
    ]:
        shown.append(refusal(sql, properties))
        assert_mentions(shown[-1], *parts)
    assert [text for text in [*shown, server.log()] if SECRET in text or "glue-key" in text] == []
