"""Rows that Spark deletes from Iceberg and Delta tables without rewriting their files."""

import functools
import json
import shutil
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from conformance import FollowsChanges, Form
from harness.answers import assert_same_rows
from harness.server import Server
from harness.spark import java_table
from spark_session import client_of_warehouse, spark_session

MERGE_ON_READ = ", ".join(f"'write.{change}.mode' = 'merge-on-read'" for change in ["delete", "update"])
SMALL_ROW_GROUPS = "'write.parquet.row-group-size-bytes' = '40000'"
ICEBERG_DELETES = f"USING iceberg TBLPROPERTIES ({MERGE_ON_READ}, {SMALL_ROW_GROUPS}, "
DELETE_FORMS = {
    "file_positions": ICEBERG_DELETES + "'write.delete.granularity' = 'file')",
    "partition_positions": ICEBERG_DELETES + "'write.delete.granularity' = 'partition')",
    "puffin_vectors": ICEBERG_DELETES + "'format-version' = '3')",
    "delta_vectors": "USING delta TBLPROPERTIES ('delta.enableDeletionVectors' = 'true')",
}
NUMBERS = "SELECT id, id % 2 AS part, id % 7 AS kind, concat('n', id) AS name FROM range({}, {}, 1, 1)"


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    return tmp_path_factory.mktemp("spark") / "warehouse"


@pytest.fixture(scope="module")
def spark(services, warehouse):
    with spark_session(services, warehouse, "deletes") as session:
        yield session


@pytest.fixture(scope="module")
def sql(binary, services, spark, warehouse):
    with client_of_warehouse(binary, services, warehouse, "deletes") as sql:
        yield sql


def spark_name(name, clauses):
    return f"iceberg.deletes.{name}" if "iceberg" in clauses else name


def agree(sql, spark, table, *queries):
    """Each query reads `{}`."""
    for query in queries:
        expected = [tuple(row) for row in spark.sql(query.format(table)).collect()]
        for catalog in ["lake", "files"]:
            ours = query.format(f"{catalog}.deletes.{table.rpartition('.')[2]}")
            assert_same_rows(sql(ours), expected, ours, ordered="ORDER BY" in query)


def delete_by_equality(spark, table, field, id, values):
    """Spark's SQL writes no equality deletes, so this goes through its Iceberg library."""
    target = java_table(spark, table)
    file = Path(target.location().removeprefix("file:")) / f"{uuid.uuid4()}.parquet"
    pq.write_table(pa.table([values], pa.schema([field])), file)
    ids = spark.sparkContext._gateway.new_array(spark._jvm.int, 1)
    ids[0] = id
    entry = spark._jvm.org.apache.iceberg.FileMetadata.deleteFileBuilder(target.spec()).ofEqualityDeletes(ids)
    entry = entry.withPath(str(file)).withFileSizeInBytes(file.stat().st_size).withRecordCount(len(values))
    target.newRowDelta().addDeletes(entry.build()).commit()
    spark.sql(f"REFRESH TABLE {table}")


def field(name, type, id):
    return pa.field(name, type, metadata={"PARQUET:field_id": str(id)})


class TestConformance(FollowsChanges):
    @pytest.fixture(params=[*DELETE_FORMS, "orc_positions", "equality"])
    def form(self, request, spark):
        name = request.param
        if name == "delta_vectors":
            return Form(name, DELETE_FORMS[name], compaction="OPTIMIZE {}", purges=("REORG TABLE {} APPLY (PURGE)",))
        data, positions = (
            f"CALL iceberg.system.{procedure}(table => '{{}}', options => map('rewrite-all', 'true'))"
            for procedure in ["rewrite_data_files", "rewrite_position_delete_files"]
        )
        if name == "orc_positions":
            return Form(name, ICEBERG_DELETES + "'write.format.default' = 'orc')", compaction=data, purges=(data,))
        if name != "equality":
            purges = (positions, data) if name == "partition_positions" else (data,)
            return Form(name, DELETE_FORMS[name], compaction=data, purges=purges)

        def delete(table, ids):
            delete_by_equality(spark, table, field("id", pa.int64(), 1), 1, ids)

        return Form(name, DELETE_FORMS["file_positions"], compaction=data, purges=(data,), delete=delete)

    @pytest.fixture
    def write(self, spark):
        return spark.sql

    @pytest.fixture
    def folder(self, warehouse):
        return warehouse / "deletes"


@pytest.mark.parametrize("form", DELETE_FORMS)
def test_a_view_takes_just_the_newly_deleted_rows(sql, spark, form):
    name = f"viewed_{form}"
    table, view = spark_name(name, DELETE_FORMS[form]), f"default_catalog.marts.{name}_sums"
    query = "SELECT part, count(*) AS n, sum(id) AS total FROM {} GROUP BY part"
    spark.sql(f"CREATE TABLE {table} {DELETE_FORMS[form]} PARTITIONED BY (part) AS {NUMBERS.format(0, 100)}")
    sql("CREATE DATABASE IF NOT EXISTS default_catalog.marts")
    sql(f"CREATE MATERIALIZED VIEW {view} PARTITION BY part REFRESH DEFERRED MANUAL AS {query.format(name)}")
    sql(f"REFRESH MATERIALIZED VIEW {view} WITH SYNC MODE")
    even = f"SELECT sum(id) FROM {name} WHERE part = 0"
    # The second delete changes nothing but the deletes of a file that has some.
    for deleted, count, total in [(3, 49, 2497), (5, 48, 2492)]:
        assert sql.uses_view(query.format(name))
        spark.sql(f"DELETE FROM {table} WHERE id = {deleted}")
        assert "0 rows added and 1 removed" in sql.text(f"EXPLAIN REFRESH MATERIALIZED VIEW {view}")
        assert sql.uses_view(query.format(name))
        assert sorted(sql(query.format(name))) == [(0, 50, 2450), (1, count, total)]
        assert sql(even) == [(2450,)]
        sql(f"REFRESH MATERIALIZED VIEW {view} WITH SYNC MODE")
        assert sorted(sql(f"SELECT * FROM {view}")) == [(0, 50, 2450), (1, count, total)]
        views = sql.records("SELECT * FROM default_catalog.information_schema.materialized_views")
        modes = [row["LAST_EXECUTED_REFRESH_MODE"] for row in views if row["TABLE_NAME"] == f"{name}_sums"]
        assert modes == ["INCREMENTAL"]
    assert sql.uses_view(query.format(name))
    agree(sql, spark, table, query)


@pytest.mark.parametrize("form", DELETE_FORMS)
def test_deletes_are_read_from_s3_without_a_decoded_cache(binary, new_lake, spark, tmp_path, warehouse, form):
    name = f"copied_{form}"
    table = spark_name(name, DELETE_FORMS[form])
    spark.sql(f"CREATE TABLE {table} {DELETE_FORMS[form]} PARTITIONED BY (part) AS {NUMBERS.format(0, 100)}")
    spark.sql(f"DELETE FROM {table} WHERE id IN (3, 4)")
    lake, folder = new_lake(storage="s3"), warehouse / "deletes" / name
    for file in filter(Path.is_file, folder.rglob("*")):
        with lake.store.filesystem.open_output_stream(f"{lake.path}/copy/{file.relative_to(folder)}") as copy:
            copy.write(file.read_bytes())
    shutil.rmtree(folder)
    with Server(binary, tmp_path / "server", "[cache]\ndecoded_capacity = 0") as server:
        sql = server.client()
        lake.attach(sql)
        assert sql("SELECT count(*), sum(id) FROM copy") == [(98, 4943)]


@pytest.mark.parametrize(("form", "pattern"), [("puffin_vectors", "*.puffin"), ("delta_vectors", "*.bin")])
def test_a_damaged_or_missing_vector_is_an_error(sql, spark, warehouse, form, pattern):
    name = f"damaged_{form}"
    table = spark_name(name, DELETE_FORMS[form])
    spark.sql(f"CREATE TABLE {table} {DELETE_FORMS[form]} AS {NUMBERS.format(0, 100)}")
    spark.sql(f"DELETE FROM {table} WHERE id = 3")
    [file] = (warehouse / "deletes" / name).rglob(pattern)
    intact = file.read_bytes()
    file.write_bytes(intact[:20] + bytes([intact[20] ^ 1]) + intact[21:])
    assert "checksum" in sql.error(f"SELECT count(*) FROM {name}")
    file.unlink()
    assert f"{file.name} does not exist" in sql.error(f"SELECT count(*) FROM {name}")
    file.write_bytes(intact)
    assert sql(f"SELECT count(*) FROM {name}") == [(99,)]


def test_a_delta_vector_may_be_inline_or_at_an_absolute_path(sql, spark, warehouse):
    folder = warehouse / "deletes" / "moved_vectors"
    spark.sql(f"CREATE TABLE moved_vectors {DELETE_FORMS['delta_vectors']} AS {NUMBERS.format(0, 10)}")
    spark.sql("DELETE FROM moved_vectors WHERE id IN (3, 4, 9)")
    actions = map(json.loads, (folder / "_delta_log" / f"{1:020}.json").read_text().splitlines())
    [add] = [action["add"] for action in actions if "add" in action]
    [file] = folder.glob("*.bin")
    elsewhere = warehouse.parent / "a vector.bin"
    file.rename(elsewhere)
    bitmap = elsewhere.read_bytes()[5:-4]
    descriptors = spark._jvm.org.apache.spark.sql.delta.actions.DeletionVectorDescriptor
    inline = {"storageType": "i", "pathOrInlineDv": descriptors.inlineInLog(bitmap, 3).pathOrInlineDv()}
    absolute = {"storageType": "p", "pathOrInlineDv": elsewhere.as_uri(), "offset": 1}
    for version, vector in enumerate([inline, absolute], start=2):
        removal = {"path": add["path"], "dataChange": True, "deletionVector": add["deletionVector"]}
        add = add | {"deletionVector": vector | {"sizeInBytes": len(bitmap), "cardinality": 3}}
        commit = "\n".join(map(json.dumps, [{"remove": removal}, {"add": add}]))
        (folder / "_delta_log" / f"{version:020}.json").write_text(commit)
        assert sql("SELECT id FROM moved_vectors ORDER BY id") == [(0,), (1,), (2,), (5,), (6,), (7,), (8,)]


def test_equality_deletes_follow_their_keys(sql, spark):
    table = "iceberg.deletes.upserts"
    rows = "SELECT id, nullif(id % 5, 0) AS k, named_struct('zip', int(id % 3), 'town', 't') AS place FROM range({})"
    spark.sql(f"CREATE TABLE {table} USING iceberg AS {rows.format(20000)}")
    delete = functools.partial(delete_by_equality, spark, table)
    delete(field("k", pa.int64(), 2), 2, [None, 1])
    spark.sql(f"INSERT INTO {table} {rows.format(10)}")
    delete(field("k", pa.int64(), 2), 2, [2])
    totals = "SELECT count(*), sum(id) FROM {}"
    agree(sql, spark, table, totals, "SELECT k, count(*) FROM {} GROUP BY k", "SELECT id FROM {} ORDER BY id LIMIT 9")

    delete(field("place", pa.struct([field("zip", pa.int32(), 4)]), 3), 4, [{"zip": 1}])
    left = [id for id in range(20000) if id % 5 > 2] + [id for id in range(10) if id % 5 != 2]
    left = [id for id in left if id % 3 != 1]
    for change in ["ALTER COLUMN place.zip TYPE bigint", "DROP COLUMN k", "ADD COLUMN k bigint", "DROP COLUMN place"]:
        spark.sql(f"ALTER TABLE {table} {change}")
        assert sql(totals.format("upserts")) == [(len(left), sum(left))], change
