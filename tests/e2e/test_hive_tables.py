"""What the times in a Hive table's files mean, text on S3, REFRESH EXTERNAL TABLE, and partition names."""

import gzip
import itertools
import re
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.waiting import LOOPBACK, wait_until

# New York's clocks skipped this time.
NAIVE = datetime(2024, 3, 10, 2, 30)


def test_each_file_under_a_timestamp_column_keeps_its_own_kind_of_time(new_lake, sql):
    lake = new_lake("hive", "metastore")
    table = lake.create("t", pa.table({"id": [1], "seen": [NAIVE], "times": [[NAIVE]]}))
    instant = NAIVE.replace(tzinfo=UTC)
    pq.write_table(pa.table({"id": [2], "seen": [instant], "times": [[instant]]}), f"{table.path}/instants")
    lake.attach(sql)
    query = "SELECT id, seen, times[1] AS first FROM t"
    sql("CREATE DATABASE default_catalog.views")
    sql(f"CREATE MATERIALIZED VIEW default_catalog.views.v REFRESH DEFERRED MANUAL AS {query}")
    sql("REFRESH MATERIALIZED VIEW default_catalog.views.v WITH SYNC MODE")
    assert sql.uses_view(query)
    for zone, shown in [("UTC", NAIVE), ("America/New_York", datetime(2024, 3, 9, 21, 30))]:
        sql(f"SET time_zone = '{zone}'")
        assert sorted(sql(query)) == [(1, NAIVE, NAIVE), (2, shown, shown)]
        assert (1,) in sql(f"SELECT id FROM t WHERE seen = '{NAIVE}'")
        assert sql("SELECT min(seen), max(seen) FROM t") == [(shown, NAIVE)]
        assert sql.value("SELECT id FROM t ORDER BY seen DESC, id LIMIT 1") == 1
        assert sql.scan_counter("SELECT id FROM t WHERE seen > '2024-03-12'", "row_groups_read") == 0
    sql("SET time_zone = 'UTC', enable_materialized_view_rewrite = false")
    assert sql.scan_counter(f"SELECT id FROM t WHERE seen > '{NAIVE}'", "row_groups_read") == 0


@pytest.mark.parametrize("listing", ["directory", "metastore"])
def test_hive_3_means_the_clock_of_its_own_zone(new_lake, sql, listing):
    lake = new_lake("hive", listing)
    rows = pa.table({"seen": [datetime(2024, 7, 1, 7)]}, metadata={"writer.time.zone": "US/Pacific"})
    table = lake.create("t", rows.slice(0, 0))
    pq.write_table(rows, f"{table.path}/000000_0", use_deprecated_int96_timestamps=True)
    lake.attach(sql)
    for zone in ["UTC", "Asia/Shanghai"]:
        sql(f"SET time_zone = '{zone}'")
        assert sql.value("SELECT seen FROM t") == datetime(2024, 7, 1)


def test_text_on_s3(new_lake, sql):
    lake = new_lake("hive", "metastore", "s3")
    table = lake.create("t", pa.table({"id": [0], "name": [""]}).slice(0, 0))
    with lake.metastore.client() as client:
        found = client.get_table(lake.database, "t")
        found.sd.inputFormat = "org.apache.hadoop.mapred.TextInputFormat"
        found.sd.serdeInfo.serializationLib = "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe"
        client.alter_table(lake.database, "t", found)
    count = 5000
    text = "".join(f"{number}\1{'x' * 1000}\n" for number in range(count)).encode()
    for name, content in [("a", text), ("b.gz", gzip.compress(text, 0))]:
        with lake.store.filesystem.open_output_stream(f"{table.path}/{name}", compression=None) as file:
            file.write(content)
    lake.attach(sql)
    assert sql("SELECT count(*), sum(id), min(length(name)) FROM t") == [(2 * count, 2 * sum(range(count)), 1000)]


@pytest.mark.parametrize(("format", "listing"), [("hive", "metastore"), ("deltalake", "directory")])
def test_refresh_external_table_overrides_staleness(new_lake, sql, format, listing):
    lake = new_lake(format, listing)
    rows = pa.table({"id": [1], "day": ["a"]})
    table = lake.create("t", rows, partition_by=["day"])
    lake.attach(sql, overrides={"metadata_staleness": "1h"})
    for count, statement in enumerate(["t", f"lake.{lake.database}.t PARTITION ('day=a')"], start=1):
        assert sql.value("SELECT count(*) FROM t") == count
        table.append(rows)
        assert sql.value("SELECT count(*) FROM t") == count
        sql(f"REFRESH EXTERNAL TABLE {statement}")
        assert sql.value("SELECT count(*) FROM t") == count + 1
    table.drop()
    assert "unknown table" in sql.error("REFRESH EXTERNAL TABLE t")
    assert "unknown table" in sql.error("SELECT * FROM t")
    assert "not in an external catalog" in sql.error("REFRESH EXTERNAL TABLE default_catalog.db.t")


def test_a_query_on_string_keys_asks_for_no_other_partition_name(new_lake, sql, metastore_relay):
    lake = new_lake("hive", "metastore")
    days, shops = ["2024-01-01", "2024-01-011", "2024.01.01", "a_b", "a+b", "A_B", None], ["x", "xx", "y"]
    rows = [{"id": at, "day": day, "shop": shop} for at, (day, shop) in enumerate(itertools.product(days, shops))]
    table = lake.create("t", pa.Table.from_pylist(rows), ["day", "shop"])
    lake.attach(sql, overrides={"hive.metastore.uris": f"thrift://{LOOPBACK}:{metastore_relay.port}"})

    def name_calls(condition):
        metastore_relay.requests.clear()
        lake.check(sql, f"SELECT id FROM t WHERE {condition}")
        return set(re.findall(rb"get_partition_names(?:_ps)?", b"".join(metastore_relay.requests)))

    for condition in ["day = '2024-01-01' AND shop = 'x'", "day IN ('a_b', 'none') AND shop IN ('x', 'y')"]:
        assert name_calls(condition) == set()
    for condition in ["day = '2024.01.01'", "day = 'a_b'", "shop = 'x'", "day = 'none'", "shop = 'y' AND day > '3'"]:
        assert name_calls(condition) == {b"get_partition_names_ps"}
    for condition in ["day = 'a+b'", "day IS NULL", "day = 'a_b' OR shop = 'x'"]:
        assert name_calls(condition) == {b"get_partition_names"}
    table.append(pa.Table.from_pylist([{"id": 100, "day": "none", "shop": "x"}]))
    lake.check(sql, "SELECT id FROM t WHERE day = 'none' AND shop = 'x'")
    lake.check(
        sql,
        "SELECT id FROM t WHERE day = 'none' UNION ALL SELECT id FROM t WHERE shop = 'x' UNION ALL SELECT id FROM t",
    )


def spelled_table(lake, key_type, spellings):
    """Row N is in the partition whose value is spelled as the Nth text."""
    table = lake.create("t", pa.table({"id": pa.array([], pa.int64()), "k": pa.array([], key_type)}), ["k"])
    table._append(pa.table({"id": range(len(spellings)), "k": spellings}))


@pytest.mark.parametrize(
    ("key_type", "spellings", "answers"),
    [
        (
            pa.int32(),
            ["1", "01", "+1", "0" * 19 + "1", "10", "-01", "-0", None],
            {"k = 1": [0, 1, 2, 3], "k IN (-1, 0)": [5, 6], "k = 2": []},
        ),
        (
            pa.date32(),
            ["2024-01-05", "2024-1-5", "2024-01-5", "2024-11-15", None],
            {"k = '2024-01-05'": [0, 1, 2], "k IN ('2024-11-15', '2024-11-16')": [3]},
        ),
    ],
)
def test_a_number_or_date_is_found_in_any_spelling_without_a_list_of_names(
    new_lake, sql, metastore_relay, key_type, spellings, answers
):
    lake = new_lake("hive", "metastore")
    spelled_table(lake, key_type, spellings)
    lake.attach(sql, overrides={"hive.metastore.uris": f"thrift://{LOOPBACK}:{metastore_relay.port}"})
    for condition, ids in answers.items():
        assert sql(f"SELECT id FROM t WHERE {condition} ORDER BY id") == [(id,) for id in ids]
    assert b"get_partition_names" not in b"".join(metastore_relay.requests)
    assert sql.value("SELECT count(*) FROM t") == len(spellings)


def test_a_spelling_that_a_query_would_miss_is_refused(new_lake, sql):
    lake = new_lake("hive", "metastore")
    spelled_table(lake, pa.int32(), ["0" * 20 + "1"])
    lake.attach(sql)
    assert "rename the partition" in sql.error("SELECT * FROM t")


def test_many_single_partitions_are_kept_fresh_without_a_list_of_names(new_lake, sql, metastore_relay):
    lake = new_lake("hive", "metastore")
    table = lake.create("t", pa.table({"id": range(20), "k": range(20)}), ["k"])
    uris = f"thrift://{LOOPBACK}:{metastore_relay.port}"
    lake.attach(sql, overrides={"hive.metastore.uris": uris, "metadata_staleness": "1s"})
    for key in range(21):
        lake.check(sql, f"SELECT id FROM t WHERE k = {key}")
    table.append(pa.table({"id": [20], "k": [20]}))
    wait_until(lambda: sql("SELECT id FROM t WHERE k = 20") == [(20,)], "the new partition")
    assert b"get_partition_names" not in b"".join(metastore_relay.requests)
