"""The data cache, as seen from the object store."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.fs
import pytest

from harness.server import Server
from harness.waiting import LOOPBACK, wait_until

SUM = "SELECT sum(amount) FROM t"


def amounts(seed, count=20_000):
    """Every seed gives a file of the same size."""
    generator = random.Random(seed)
    return pa.table({"amount": [generator.getrandbits(40) for _ in range(count)]})


def create_table(lake, rows):
    table = lake.create("t", rows.slice(0, 0))
    table.parquet_options = {"compression": "none", "use_dictionary": False}
    table.append(rows)
    return table


def data_reads(relay):
    return sum(request.startswith(b"GET ") and b"_0 HTTP/" in request for request in relay.requests)


def tiers(sql):
    return {tier["TIER"]: tier for tier in sql.records("SELECT * FROM default_catalog.information_schema.data_cache")}


def restarted(server, lake):
    server.restart()
    return server.client(database=f"lake.{lake.database}")


@pytest.fixture
def lake(new_lake):
    return new_lake("hive", storage="s3")


@pytest.fixture
def through_relay(s3_relay):
    return {"aws.s3.endpoint": f"http://{LOOPBACK}:{s3_relay.port}"}


def test_an_object_is_fetched_once_even_across_a_restart(lake, server, sql, s3_relay, through_relay):
    create_table(lake, amounts(1))
    lake.attach(sql, overrides=through_relay)
    lake.check(sql, SUM)
    first_reads = data_reads(s3_relay)
    assert first_reads > 0
    lake.check(sql, SUM)
    assert tiers(sql)["decoded"]["HITS"] > 0

    sql = restarted(server, lake)
    lake.check(sql, SUM)
    assert tiers(sql)["disk"]["HITS"] > 0
    assert data_reads(s3_relay) == first_reads


def test_an_overwritten_object_is_never_served(lake, server, sql):
    table = create_table(lake, amounts(1))
    lake.attach(sql)
    for seed in (2, 3, 4):
        lake.check(sql, SUM)
        table.overwrite(amounts(seed))
    lake.check(restarted(server, lake), SUM)


def test_an_overwritten_local_file_is_never_served(new_lake, sql):
    lake = new_lake("hive")
    table = create_table(lake, amounts(1))
    lake.attach(sql)
    for seed in (2, 3, 4):
        lake.check(sql, SUM)
        table.overwrite(amounts(seed))
    lake.check(sql, SUM)


def test_a_damaged_disk_cache_is_only_slower(lake, server, sql):
    rows = amounts(1)
    create_table(lake, rows)
    lake.attach(sql)
    lake.check(sql, SUM)
    server.stop()

    cached = rows["amount"].chunk(0).buffers()[1].to_pybytes()[8000:8032]
    damaged = 0
    for path in filter(Path.is_file, (server.data_dir / "cache").rglob("*")):
        if path.stat().st_blocks and cached in (content := path.read_bytes()):
            path.write_bytes(content.replace(cached, bytes(len(cached))))
            damaged += 1
    assert damaged
    lake.check(restarted(server, lake), SUM)


def test_each_tier_keeps_to_its_capacity(binary, lake, tmp_path):
    config = '[cache]\ndecoded_capacity = "2 MiB"\nmemory_capacity = "4 MiB"\ndisk_capacity = "6 MiB"'
    table = create_table(lake, amounts(0, 100_000))
    for seed in range(1, 12):
        table.append(amounts(seed, 100_000))
    with Server(binary, tmp_path / "server", config) as server:
        sql = server.client()
        lake.attach(sql)
        lake.check(sql, SUM)
        lake.check(sql, SUM)
        for name, capacity in {"decoded": 2 << 20, "memory": 4 << 20}.items():
            assert tiers(sql)[name]["USED_BYTES"] <= tiers(sql)[name]["CAPACITY_BYTES"] == capacity
        assert tiers(sql)["disk"]["CAPACITY_BYTES"] == 6 << 20
        server.stop()
        assert 0 < sum(path.stat().st_blocks * 512 for path in (server.data_dir / "cache").rglob("*")) <= 6.1 * 2**20


def cache_bytes(sql, query):
    plan = sql.text(f"EXPLAIN ANALYZE {query}")
    return {name: int(count) for name, count in re.findall(r"(\w+_(?:hit|miss))_bytes=(\d+)", plan)}


def test_explain_analyze_counts_the_bytes_that_each_cache_served(new_lake, server, sql):
    lake = new_lake("hive", "metastore", "s3")
    create_table(lake, amounts(1))
    lake.attach(sql)
    [file] = lake.store.filesystem.get_file_info(pyarrow.fs.FileSelector(f"{lake.path}/t"))
    cold = cache_bytes(sql, SUM)
    assert (cold["cache_miss"], cold["decoded_hit"]) == (file.size, 0)
    assert 8 * 20_000 <= cold["decoded_miss"] < 12 * 20_000
    assert cache_bytes(sql, SUM) == dict.fromkeys(cold, 0) | {"decoded_hit": cold["decoded_miss"]}
    from_disk = cache_bytes(restarted(server, lake), SUM)
    assert from_disk["cache_miss"] == 0
    assert from_disk["cache_hit"] >= file.size


def test_cache_select_fetches_just_the_partition_and_column_named(lake, sql, s3_relay, through_relay):
    count = 200_000
    rows = amounts(1, count).append_column("other", amounts(2, count)["amount"])
    rows = rows.append_column("part", pa.array(["a", "b"] * (count // 2)))
    table = lake.create("t", rows.slice(0, 0), ["part"])
    table.parquet_options = {"compression": "none", "use_dictionary": False}
    table.append(rows)
    lake.attach(sql, overrides=through_relay)

    def fetches(query):
        before = data_reads(s3_relay)
        lake.check(sql, query)
        return data_reads(s3_relay) > before

    [report] = sql.records("CACHE SELECT amount FROM t WHERE part = 'a'")
    assert report["WRITE_CACHE_SIZE"] != "0 B"
    assert not fetches("SELECT sum(amount) FROM t WHERE part = 'a'")
    assert fetches("SELECT sum(other) FROM t WHERE part = 'a'")
    assert fetches("SELECT sum(amount) FROM t WHERE part = 'b'")
    sql('CACHE SELECT * FROM t PROPERTIES ("verbose" = "true")')
    assert not fetches("SELECT sum(amount), sum(other) FROM t")
    assert sql.records("CACHE SELECT * FROM t")[0]["WRITE_CACHE_SIZE"] == "0 B"
    assert "priority" in sql.error('CACHE SELECT * FROM t PROPERTIES ("priority" = "1")')


def test_a_catalog_can_stay_out_of_the_caches(lake, sql, s3_relay, through_relay):
    create_table(lake, amounts(1))
    lake.attach(sql, overrides=through_relay | {"datacache.enable": "false"})
    for _ in range(2):
        before = data_reads(s3_relay)
        lake.check(sql, SUM)
        assert data_reads(s3_relay) > before
    assert (tiers(sql)["decoded"]["USED_BYTES"], tiers(sql)["memory"]["USED_BYTES"]) == (0, 0)
    assert "datacache.enable" in sql.error("CACHE SELECT * FROM t")


def test_files_are_requested_before_earlier_ones_arrive(new_lake, sql, s3_relay, through_relay):
    lake = new_lake("deltalake", storage="s3")
    table = lake.create("t", amounts(0, 10))
    for seed in range(1, 12):
        table.append(amounts(seed, 10))
    lake.attach(sql, overrides=through_relay)
    s3_relay.hold(b".parquet HTTP/")
    with ThreadPoolExecutor(1) as pool:
        query = pool.submit(lake.check, sql, SUM)
        try:
            wait_until(lambda: sum(b".parquet HTTP/" in line for line in s3_relay.requests) >= 12, "every request", 20)
        finally:
            s3_relay.release()
        query.result()


def test_wide_values_are_read_less_far_ahead(lake, sql):
    group = pa.table({"body": ["x" * 2**20] * 44})
    table = lake.create("t", group.slice(0, 0))
    table.parquet_options = {"compression": "zstd", "use_dictionary": False, "row_group_size": group.num_rows}
    table.append(pa.concat_tables([group] * 6))
    lake.attach(sql)
    plan = sql.text("EXPLAIN ANALYZE SELECT length(body) FROM t LIMIT 1")
    # Two fit in 128 MiB, and a third may start as the first is used up.
    assert 1 <= int(re.search(r"row_groups_read=(\d+)", plan)[1]) <= 3
