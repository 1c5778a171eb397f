"""Mistakes and outages get an error that names the object and the cause, and the server carries on."""

import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.server import create_catalog_statement, directory_catalog, metastore_catalog
from harness.services import S3_SECRET_KEY
from harness.waiting import LOOPBACK, free_port
from lakes import FORMATS
from sales import TOTALS, VIEW, create_view, refresh, sales


def assert_mentions(message, *parts):
    assert all(part.lower() in message.lower() for part in parts), f"expected {parts} in: {message}"


def refusal(sql, properties):
    message = sql.error(create_catalog_statement("broken", properties))
    assert "broken" not in sql.text("SHOW CATALOGS")
    return message


@pytest.mark.parametrize("listing", ["directory", "metastore"])
def test_a_wrong_name_is_answered_with_the_nearest_one(new_lake, sql, listing):
    lake = new_lake("iceberg", listing)
    lake.create("sales", sales(1))
    lake.attach(sql)
    database = lake.database
    assert_mentions(sql.error(f"SELECT * FROM lakr.{database}.sales"), "catalog", "lakr", "`lake`")
    assert_mentions(sql.error(f"SELECT * FROM lake.{database}x.sales"), "database", f"{database}x", f"`{database}`")
    assert_mentions(sql.error(f"USE lake.{database}x"), "database", f"{database}x")
    assert_mentions(sql.error("SELECT * FROM sale"), "table", "`sales`")
    assert_mentions(sql.error("SELECT amuont FROM sales"), "column", "amuont", "`amount`")
    assert_mentions(sql.error(create_catalog_statement("lake", lake.properties())), "lake", "exists")


def test_a_name_cannot_leave_the_warehouse(new_lake, sql):
    lake = new_lake()
    table = Path(lake.create("sales", sales(1)).path)
    table.rename(Path(lake.store.root).parent / "outside")
    lake.attach(sql)
    assert_mentions(sql.error("SELECT * FROM lake.`..`.outside"), "..")
    assert_mentions(sql.error("SELECT * FROM `../../outside`"), "outside")


def test_a_wrong_property_is_named(sql, tmp_path):
    good = directory_catalog(tmp_path.as_uri())
    for properties, parts in [
        (good | {"type": "icebreg"}, ["type", "icebreg", "iceberg"]),
        (good | {"metadata_stalenes": "1"}, ["metadata_stalenes", "`metadata_staleness`"]),
        (good | {"metadata_staleness": "soon"}, ["metadata_staleness", "soon"]),
        (good | {"unified.metastore.type": "jdbc"}, ["jdbc", "glue"]),
        (good | {"warehouse": "ftp://127.0.0.1/lake"}, ["ftp"]),
        (good | {"warehouse": f"{tmp_path.as_uri()}/absent"}, ["absent"]),
        ({"type": "hive"}, ["hive.metastore.uris"]),
        (metastore_catalog("thrift://"), ["hive.metastore.uris", "thrift://"]),
    ]:
        assert_mentions(refusal(sql, properties), *parts)


def test_a_wrong_address_is_named(new_lake, services, sql):
    nobody = f"{LOOPBACK}:{free_port()}"
    assert_mentions(refusal(sql, metastore_catalog(f"thrift://{nobody}")), nobody, "refused")
    not_thrift = f"{LOOPBACK}:{services.port('s3')}"
    assert_mentions(refusal(sql, metastore_catalog(f"thrift://{not_thrift}")), not_thrift)
    on_s3 = new_lake(storage="s3").properties()
    assert_mentions(refusal(sql, on_s3 | {"aws.s3.endpoint": f"http://{nobody}"}), nobody)
    assert_mentions(refusal(sql, on_s3 | {"warehouse": "s3://no-such-bucket/lake"}), "no-such-bucket")


def test_the_second_metastore_address_is_used_when_the_first_is_down(new_lake, sql):
    lake = new_lake("hive", "metastore")
    lake.create("sales", sales(1))
    lake.attach(sql, overrides={"hive.metastore.uris": f"thrift://{LOOPBACK}:{free_port()},{lake.metastore.address}"})
    lake.check(sql, TOTALS)


def test_secrets_are_never_shown(new_lake, server, sql):
    lake = new_lake("deltalake", storage="s3")
    lake.create("sales", sales(1), ["day"])
    wrong = lake.properties() | {"aws.s3.secret_key": f"{S3_SECRET_KEY}-wrong"}
    denied = refusal(sql, wrong)
    assert_mentions(denied, lake.store.root.partition("/")[0], "aws.s3")

    lake.attach(sql)
    create_view(sql)
    refresh(sql)
    shown = [
        denied,
        refusal(sql, lake.properties() | {"aws.s3.secret_kye": S3_SECRET_KEY}),
        sql.error(create_catalog_statement("broken", wrong).replace('"aws.s3.secret_key" =', '"aws.s3.secret_key"')),
        *map(
            sql.text,
            [
                "SHOW CATALOGS",
                "SHOW CREATE CATALOG lake",
                "SHOW CREATE TABLE sales",
                f"SHOW CREATE MATERIALIZED VIEW {VIEW}",
                "SHOW PROCESSLIST",
                "EXPLAIN ANALYZE SELECT * FROM sales",
                "SELECT * FROM default_catalog.information_schema.task_runs",
            ],
        ),
        server.log(),
    ]
    assert "aws.s3.secret_key" in sql.text("SHOW CREATE CATALOG lake")
    assert [text for text in shown if S3_SECRET_KEY in text] == []
    assert server.data_dir.stat().st_mode & 0o077 == 0


def test_cached_data_is_not_lent_to_a_catalog_with_wrong_keys(new_lake, sql):
    lake = new_lake("iceberg", "metastore", "s3")
    lake.create("sales", sales(1))
    lake.attach(sql)
    lake.check(sql, TOTALS)
    lake.attach(sql, "stranger", overrides={"aws.s3.secret_key": "not-the-secret"})
    assert_mentions(sql.error(TOTALS), "sales")


def test_a_table_on_s3_cannot_name_a_local_file(new_lake, sql):
    local = new_lake("hive").create("private", sales(1))
    lake = new_lake("iceberg", storage="s3")
    lake.create("sales", sales()).table.add_files([f"{local.url}/000000_0"])
    lake.attach(sql)
    assert_mentions(sql.error(TOTALS), "sales", "local")


@pytest.fixture
def two_catalogs(new_lake, sql, metastore_relay):
    """`healthy` is a directory. `lake` is the session's, and reaches the metastore through the relay."""
    healthy, lake = new_lake(), new_lake("iceberg", "metastore")
    healthy.create("sales", sales(1))
    lake.create("sales", sales(2))
    healthy.attach(sql, "healthy")
    lake.attach(sql, overrides={"hive.metastore.uris": f"thrift://{LOOPBACK}:{metastore_relay.port}"})
    lake.check(sql, TOTALS)
    return healthy, lake


def test_a_hanging_metastore_times_out_while_other_catalogs_work(server, sql, metastore_relay, two_catalogs):
    healthy, lake = two_catalogs
    metastore_relay.hold()
    started = time.monotonic()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sql.error, TOTALS)
        assert metastore_relay.is_holding.wait(10)
        healthy.check(server.client(database=f"healthy.{healthy.database}"), TOTALS)
        assert not waiting.done()
        assert_mentions(waiting.result(), "lake", str(metastore_relay.port))
    assert time.monotonic() - started < 60
    metastore_relay.release()
    lake.check(sql, TOTALS)


def test_with_the_metastore_down_only_bounded_statements_are_served(server, sql, metastore_relay, two_catalogs):
    healthy, lake = two_catalogs
    metastore_relay.close()
    assert_mentions(sql.error(TOTALS), "lake", str(metastore_relay.port))
    sql("SET metadata_staleness = '1h'")
    lake.check(sql, TOTALS)

    server.restart()
    sql = server.client(database=f"healthy.{healthy.database}")
    healthy.check(sql, TOTALS)
    sql("DROP CATALOG lake")


def test_with_the_metastore_down_a_view_answers_within_its_own_bound(sql, metastore_relay, two_catalogs):
    _, lake = two_catalogs
    create_view(sql, 'REFRESH DEFERRED MANUAL PROPERTIES ("mv_rewrite_staleness_second" = "600")')
    refresh(sql)
    metastore_relay.close()
    lake.check(sql, TOTALS)
    assert_mentions(sql.error("SELECT max(id) FROM sales"), "lake", str(metastore_relay.port))
    sql(f'ALTER MATERIALIZED VIEW {VIEW} SET ("mv_rewrite_staleness_second" = "0.001")')
    assert_mentions(sql.error(TOTALS), "lake", str(metastore_relay.port))


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_data_file_is_named(new_lake, sql, format):
    lake = new_lake(format)
    folder = Path(lake.create("sales", sales(1)).path)
    [file] = [*folder.rglob("*.parquet"), *folder.glob("*_0")]
    file.write_bytes(b"x" * file.stat().st_size)
    lake.attach(sql)
    assert_mentions(sql.error(TOTALS), file.name)
    file.unlink()
    assert_mentions(sql.error(TOTALS), "sales")


@pytest.mark.parametrize(
    ("format", "pattern"),
    [("iceberg", "metadata/*.metadata.json"), ("iceberg", "metadata/*-m0.avro"), ("deltalake", "_delta_log/*.json")],
)
def test_damaged_table_metadata_is_an_error_and_not_an_older_version(new_lake, sql, format, pattern):
    lake = new_lake(format)
    table = lake.create("sales", sales(1))
    table.append(sales(2))
    newest = max(Path(table.path).glob(pattern))
    newest.write_bytes(newest.read_bytes()[:-30])
    lake.attach(sql)
    assert_mentions(sql.error(TOTALS), "sales")


def avro_long(number):
    number, groups = 2 * number, []
    while number >= 128:
        groups.append(number & 127 | 128)
        number >>= 7
    return bytes([*groups, number])


def avro_file(schema, record):
    header = [b"avro.schema", schema, b"avro.codec", b"deflate"]
    marker, block = b"m" * 16, zlib.compress(record, 1, -15)
    entries = b"".join(avro_long(len(text)) + text for text in header)
    return b"".join([b"Obj\x01\x04", entries, b"\0", marker, b"\x02", avro_long(len(block)), block, marker])


@pytest.mark.parametrize("pattern", ["metadata/*-m0.avro", "metadata/snap-*.avro"])
def test_iceberg_metadata_cannot_grow_without_bound(new_lake, sql, pattern):
    lake = new_lake("iceberg")
    [file] = Path(lake.create("sales", sales(1)).path).glob(pattern)
    lake.attach(sql)
    for schema, record, cause in [
        (b'"bytes"', avro_long(129 << 20) + bytes(129 << 20), "over 128 MiB"),
        (b'{"type": "array", "items": "null"}', avro_long(1_000_000) + b"\0", "too many values"),
    ]:
        file.write_bytes(avro_file(schema, record))
        assert_mentions(sql.error(TOTALS), file.name, cause)


def test_a_transactional_hive_table_is_refused(new_lake, sql):
    lake = new_lake("hive", "metastore")
    lake.create("sales", sales(1))
    with lake.metastore.client() as client:
        table = client.get_table(lake.database, "sales")
        # What the metastore demands of such a table.
        table.tableType, table.parameters = "MANAGED_TABLE", {"transactional": "true"}
        table.sd.bucketCols, table.sd.numBuckets = ["id"], 1
        table.sd.inputFormat = "org.apache.hadoop.hive.ql.io.orc.OrcInputFormat"
        table.sd.outputFormat = "org.apache.hadoop.hive.ql.io.orc.OrcOutputFormat"
        client.alter_table(lake.database, "sales", table)
    lake.attach(sql)
    assert_mentions(sql.error(TOTALS), "sales", "transactional")


def test_a_second_server_on_a_data_directory_is_refused(binary, server, sql):
    ports = ["--mysql-port", str(free_port()), "--http-port", str(free_port())]
    command = [binary, "serve", "--data-dir", server.data_dir, *ports]
    second = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert second.returncode == 1
    assert_mentions(second.stderr, str(server.data_dir), "in use")
    assert sql.value("SELECT 1") == 1


@pytest.mark.parametrize("storage", ["local", "s3"])
@pytest.mark.parametrize("compression", ["none", "brotli"])
def test_a_wrong_recorded_size_is_forgiven_if_the_row_count_is_right(new_lake, sql, storage, compression):
    lake = new_lake("iceberg", "directory", storage)
    rows = pa.table({"id": [7] * 50_000})
    lake.attach(sql)
    for name, replacement in [("same", rows), ("other", rows[1:])]:
        [task] = lake.create(name, rows).table.scan().plan_files()
        path = task.file.file_path.partition("://")[2]
        schema = pq.read_schema(path, filesystem=lake.store.filesystem)
        options = {"compression": compression, "use_dictionary": False, "store_schema": False}
        pq.write_table(replacement.cast(schema), path, filesystem=lake.store.filesystem, **options)
        assert lake.store.filesystem.get_file_info(path).size != task.file.file_size_in_bytes
    assert sql("SELECT sum(id) FROM same") == [(350_000,)]
    assert "neither the size nor the rows" in sql.error("SELECT sum(id) FROM other")
