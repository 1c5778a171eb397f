"""Tables on a real HDFS with two name nodes."""

import os
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.hadoop import HDFS_BLOCK_BYTES, Hdfs
from harness.metastore import Metastore
from harness.server import create_catalog_statement, directory_catalog
from harness.services import write_hadoop_xml
from harness.waiting import LOOPBACK, free_port, wait_until
from hdfs_lakes import HdfsStore, write_delta
from lakes import Lake
from relay import Relay
from sales import TOTALS, create_view, refresh, sales


def name_service(*ports):
    settings = {f"dfs.namenode.rpc-address.pair.nn{at}": f"{LOOPBACK}:{port}" for at, port in enumerate(ports)}
    names = ",".join(f"nn{at}" for at in range(len(ports)))
    return {"dfs.nameservices": "pair", "dfs.ha.namenodes.pair": names, **settings}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.delenv("HADOOP_CONF_DIR", raising=False)
    monkeypatch.setenv("HADOOP_USER_NAME", "ann")


@pytest.fixture(scope="module")
def cluster(hadoop):
    yield Hdfs(hadoop.port("hdfs"))
    hadoop.stop(["hdfs"])


@pytest.fixture
def store(cluster, tmp_path):
    properties = name_service(cluster.name_node_port(0), cluster.name_node_port(1))
    return HdfsStore.of(cluster, "pair", tmp_path / "warehouse", properties)


@pytest.fixture
def lake(store):
    lake = Lake(store)
    lake.create("sales", sales(1, 2), ["day"])
    store.sync()
    return lake


@pytest.fixture
def relay(cluster):
    """To the first name node."""
    with closing(Relay(cluster.name_node_port(0))) as relay:
        yield relay


@pytest.mark.parametrize("listing", ["directory", "metastore"])
def test_every_commit_is_seen(hadoop, store, sql, listing):
    lake = Lake(store, Metastore(hadoop.address("metastore4")) if listing == "metastore" else None)
    hive, iceberg = (lake.create(format, sales(1, 2), ["day"], format) for format in ("hive", "iceberg"))
    write_delta(lake, "delta", sales(1, 2))
    store.sync()
    lake.attach(sql)
    assert sql("SHOW TABLES") == [("delta",), ("hive",), ("iceberg",)]
    for name in lake.tables:
        lake.check(sql, f"SELECT * FROM {name}")

    hive.overwrite(sales(1, 2, 3, factor=2))
    iceberg.append(sales(3))
    write_delta(lake, "delta", sales(3, 4)).create_checkpoint()
    store.sync()
    for name in lake.tables:
        lake.check(sql, f"SELECT * FROM {name}")
    assert sql.value("SELECT count(*) FROM delta VERSION AS OF 0 WHERE id < 300") == 12


@pytest.mark.skipif("HYDROFOIL_CORPUS" not in os.environ, reason="HYDROFOIL_CORPUS does not name the corpus")
def test_hudi_logs_are_merged(store, sql, tmp_path):
    lake = Lake(store)
    with zipfile.ZipFile(Path(os.environ["HYDROFOIL_CORPUS"]) / "hudi/mor_v8_trips_8i3u1d.zip") as archive:
        archive.extractall(tmp_path / "unpacked", [name for name in archive.namelist() if not name.endswith(".crc")])
    [timeline] = (tmp_path / "unpacked").glob("*/.hoodie")
    timeline.parent.rename(f"{lake.path}/trips")
    store.sync()
    lake.attach(sql)
    # The answer in the corpus's README.
    assert sql("SELECT count(*), CAST(sum(fare) AS DECIMAL(9, 2)) FROM trips") == [(6, Decimal("196.16"))]


def test_a_file_of_many_blocks_is_cached_until_it_changes(store, server, sql, relay):
    lake = Lake(store)
    rows = pa.table({"id": range(40_000), "place": ["a b/5%#é"] * 40_000})
    table = lake.create("t", rows, ["place"])
    [file] = Path(table.path).glob("*/*_0")
    assert file.stat().st_size > 3 * HDFS_BLOCK_BYTES
    store.sync()
    lake.attach(sql, overrides=name_service(relay.port))
    query = "SELECT place, sum(id) FROM t GROUP BY place"
    lake.check(sql, query)

    server.restart()
    sql = server.client(database=f"lake.{lake.database}")
    relay.requests.clear()
    lake.check(sql, query)
    assert b"getBlockLocations" not in b"".join(relay.requests)
    table.overwrite(rows.slice(1))
    store.sync()
    lake.check(sql, query)


def test_a_view_is_used_only_while_the_files_stay(lake, sql):
    lake.attach(sql)
    create_view(sql)
    refresh(sql)
    assert sql.uses_view(TOTALS)
    lake.tables["sales"].overwrite(sales(1, 2, factor=2))
    lake.store.sync()
    lake.check(sql, TOTALS)


@pytest.mark.parametrize(("ids", "cause"), [([3, 4], "changed"), ([3], "changed"), (None, "does not exist")])
def test_a_file_replaced_or_deleted_after_its_listing_is_never_read(store, server, sql, relay, ids, cause):
    lake = Lake(store)
    table = lake.create("t", pa.table({"id": [1, 2]}))
    file = Path(table.path) / "000000_0"
    options = {"compression": "none"}
    pq.write_table(table.rows, file, **options)
    size = file.stat().st_size
    store.sync()
    lake.attach(sql, overrides=name_service(relay.port))
    relay.hold(b"getBlockLocations")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sql.error, "SELECT sum(id) FROM t")
        try:
            assert relay.is_holding.wait(30)
            file.unlink()
            if ids:
                pq.write_table(pa.table({"id": ids}), file, **options)
                assert (file.stat().st_size == size) == (len(ids) == 2)
            store.sync()
        finally:
            relay.release()
        assert f"000000_0 {cause}" in waiting.result()
    if ids:
        assert sql.value("SELECT sum(id) FROM t") == sum(ids)


def test_a_corrupt_block_and_a_file_being_appended_to_are_named(hadoop, cluster, store, sql):
    lake = Lake(store)
    corrupt, held = (Path(lake.create(name, pa.table({name: [lake.database]})).path, "000000_0") for name in "ab")
    store.sync()
    content = corrupt.read_bytes()
    [block] = [block for block in hadoop.directory.glob("hdfs/data/**/blk_*[0-9]") if block.read_bytes() == content]
    block.write_bytes(content.replace(b"db_", b"xx_"))
    cluster.order("hold-open", held)
    lake.attach(sql)
    assert "a/000000_0: no data node served one of its blocks" in sql.error("SELECT * FROM a")
    assert "b/000000_0: the file is being written" in sql.error("SELECT * FROM b")


def test_an_open_file_is_not_cut_off_at_its_last_full_block(cluster, store, sql, relay, tmp_path):
    # Each block ends in the middle of a row.
    text = (b"x" * 999 + b"\n") * 200
    pipe = tmp_path / "open.csv"
    os.mkfifo(pipe)

    def count(file):
        properties = name_service(relay.port) | {"path": store.url(file), "format": "csv"}
        pairs = ", ".join(f"'{key}' = '{value}'" for key, value in properties.items())
        return f"SELECT count(*) FROM FILES({pairs})"

    with ThreadPoolExecutor() as pool:
        copying = pool.submit(cluster.order, "mirror", pipe, pipe)
        with pipe.open("wb") as writer:
            writer.write(text[: 3 * HDFS_BLOCK_BYTES - 1])
            writer.flush()
            wait_until(lambda: "is being written" in sql.error(count(pipe)), "a finished block")
            assert b"getContentSummary" in b"".join(relay.requests)
            writer.write(text[3 * HDFS_BLOCK_BYTES - 1 :])
        copying.result()
    assert sql.value(count(pipe)) == 200

    full = tmp_path / "full.csv"
    full.write_bytes(b"x\n" * HDFS_BLOCK_BYTES)
    cluster.order("mirror", full, full)
    assert sql.value(count(full)) == HDFS_BLOCK_BYTES


def test_a_statement_waits_for_a_failover(cluster, lake, server, sql, relay):
    both = name_service(relay.port, cluster.name_node_port(1))
    lake.attach(sql, overrides=both)
    sql.create_catalog("impatient", lake.properties() | both | {"hdfs.timeout": "3s"})
    lake.check(sql, TOTALS)
    lake.tables["sales"].append(sales(3))
    lake.store.sync()
    try:
        cluster.order("stand-by", 0)
        assert "not active" in sql.error("SHOW DATABASES FROM impatient")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(lake.check, sql, TOTALS)
            time.sleep(0.5)
            assert not waiting.done()
            cluster.order("activate", 1)
            waiting.result()
        relay.requests.clear()
        lake.check(sql, TOTALS)
        assert relay.requests == []
    finally:
        cluster.order("stand-by", 1)
        cluster.order("activate", 0)
    lake.check(sql, TOTALS)


def test_a_dead_or_hanging_name_node_is_passed_over(cluster, lake, sql, relay):
    relay.hold()
    lake.attach(
        sql, overrides=name_service(free_port(), relay.port, cluster.name_node_port(0)) | {"hdfs.timeout": "3s"}
    )
    lake.check(sql, TOTALS)
    assert relay.is_holding.is_set()
    nobody = free_port()
    message = sql.error(create_catalog_statement("broken", lake.properties() | name_service(nobody)))
    assert f"{nobody}: Connection refused" in message


def test_site_files_and_mount_tables(lake, server, sql, tmp_path, monkeypatch):
    folder = tmp_path / "conf"
    folder.mkdir()
    mounts = {"fs.viewfs.mounttable.all.link./lake/shop": lake.store.url(lake.path)}
    write_hadoop_xml(folder / "core-site.xml", {"fs.defaultFS": "hdfs://pair", **mounts})
    write_hadoop_xml(folder / "hdfs-site.xml", lake.store.for_hydrofoil)
    sql.create_catalog("mounted", directory_catalog("viewfs://all/lake") | {"hadoop.config.resources": str(folder)})
    sql("USE mounted.shop")
    lake.check(sql, TOTALS)
    write_delta(lake, "delta", sales(1))
    lake.store.sync()
    lake.check(sql, "SELECT * FROM delta")

    hostless = directory_catalog(f"hdfs://{lake.store.root}")
    assert "fs.defaultFS" in sql.error(create_catalog_statement("lake", hostless))
    monkeypatch.setenv("HADOOP_CONF_DIR", str(folder))
    server.restart()
    sql = server.client()
    sql.create_catalog("lake", hostless)
    sql(f"USE lake.{lake.database}")
    lake.check(sql, TOTALS)
    lake.check(sql, "SELECT * FROM delta")

    (folder / "core-site.xml").write_text("<configuration>")
    assert "core-site.xml" in sql.error(create_catalog_statement("broken", hostless))
    sql.create_catalog("local", directory_catalog(lake.store.root))


def test_files_are_read_with_the_users_rights(cluster, lake, sql):
    table = lake.tables["sales"]
    Path(table.path, ".hive-staging").mkdir()
    lake.store.sync()
    cluster.order("restrict", table.path, "ann")
    cluster.order("restrict", f"{table.path}/.hive-staging", "bob")
    lake.attach(sql, overrides={"hadoop.username": "ann"})
    lake.check(sql, TOTALS)
    cluster.order("restrict", f"{table.path}/day=2024-01-02", "bob")
    assert "Permission denied: user=ann" in sql.error(TOTALS)
