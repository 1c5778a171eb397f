"""Tables in storage volumes, on a real S3 server, a real HDFS and a local folder."""

import json
import random
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path

import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from front import Front, Response, first
from harness.answers import assert_same_rows, open_duckdb
from harness.cluster import Cluster
from harness.hadoop import Hdfs
from harness.loading import Loader
from harness.server import Server, create_volume_statement
from harness.services import S3_ACCESS_KEY, S3_SECRET_KEY
from harness.waiting import LOOPBACK, wait_until
from lakes import Store

ON_VOLUME = "PROPERTIES ('storage_volume' = 'v')"
TOTAL = "SELECT count(*), sum(n) FROM {}"
OLD_DAY = date(2020, 1, 2)


def numbers(count):
    return f"SELECT CAST(n AS INT) AS n FROM (VALUES {', '.join(f'({n + 1})' for n in range(count))}) AS numbers (n)"


def total_of(count):
    return [(count, count * (count + 1) // 2)]


def files_in(store):
    found = store.filesystem.get_file_info(pyarrow.fs.FileSelector(store.root, recursive=True, allow_not_found=True))
    return {file.path for file in found if file.is_file}


def segments_in(store):
    return {path for path in files_in(store) if path.endswith(".parquet")}


def rows_in(store):
    """As pyarrow counts them."""
    return sum(pq.read_metadata(path, filesystem=store.filesystem).num_rows for path in segments_in(store))


def local_files(server):
    return [path for path in (server.data_dir / "tablets").rglob("*") if path.is_file()]


def attach(server, store, kind="S3", more=None):
    """A client in the new database `db`, with `store` as the volume `v`."""
    sql = server.client()
    sql(create_volume_statement("v", kind, store.url(store.root), store.for_hydrofoil | (more or {})))
    sql("CREATE DATABASE db")
    sql("USE db")
    return sql


def crash_and_lose_the_cache(server):
    server.kill()
    shutil.rmtree(server.data_dir / "cache")
    server.start()
    return server.client(database="db")


def segment_reads(front):
    return [request.path for request, _ in front.exchanges if request.method == "GET" and ".parquet" in request.path]


@pytest.fixture
def bucket(services):
    return Store.s3(services.address("s3"))


@pytest.fixture
def front(services):
    with Front(services.port("s3")) as front:
        yield front


@pytest.fixture
def db(server, bucket, front):
    """The server reaches the bucket through `front`."""
    yield attach(server, bucket, more={"aws.s3.endpoint": front.address})
    assert S3_SECRET_KEY not in server.log()


@pytest.fixture(params=["s3", "oss", "hdfs", "local"])
def place(request, services, hadoop, monkeypatch, tmp_path):
    """The clauses of a volume, and a function that lists what its store holds."""
    if request.param == "hdfs":
        monkeypatch.delenv("HADOOP_CONF_DIR", raising=False)
        monkeypatch.delenv("HADOOP_USER_NAME", raising=False)
        location = f"hdfs://{LOOPBACK}:{Hdfs(hadoop.port('hdfs')).name_node_port()}/volumes"
        yield ("HDFS", location, {}), lambda: list(hadoop.directory.glob("hdfs/data/**/finalized/**/blk_*"))
        hadoop.stop(["hdfs"])
        return
    store = Store.local(tmp_path / "disk") if request.param == "local" else Store.s3(services.address("s3"))
    keys = {"endpoint": store.for_hydrofoil.get("aws.s3.endpoint"), "access_key": S3_ACCESS_KEY}
    oss = {f"aliyun.oss.{key}": value for key, value in (keys | {"secret_key": S3_SECRET_KEY}).items()}
    clauses = {
        "s3": ("S3", store.url(store.root), store.for_hydrofoil),
        "oss": ("S3", f"oss://{store.root}", oss),
        "local": ("LOCAL", store.url(store.root), {}),
    }
    yield clauses[request.param], lambda: files_in(store)


def test_every_kind_of_write_is_stored_in_the_volume_and_collected_there(place, server, sql):
    clauses, stored_files = place
    sql(create_volume_statement("v", *clauses))
    sql("SET v AS DEFAULT STORAGE VOLUME")
    sql("CREATE DATABASE db")
    sql, load, duck = server.client(database="db"), Loader(server, "db"), open_duckdb()
    sql("""CREATE TABLE t (id INT, kind INT, n INT, INDEX by_kind (kind)) PRIMARY KEY (id)
        DISTRIBUTED BY HASH (id) BUCKETS 2 PROPERTIES ('bloom_filter_columns' = 'n')""")
    sql("CREATE TABLE sums (kind INT, n BIGINT SUM) AGGREGATE KEY (kind) DISTRIBUTED BY HASH (kind) BUCKETS 1")
    duck.execute("CREATE TABLE t (id INT PRIMARY KEY, kind INT, n INT); CREATE TABLE sums (kind INT, n BIGINT)")
    by_kind = "SELECT kind, sum(n) AS total, count(*) AS c FROM t GROUP BY kind"

    def both(statement):
        sql(statement)
        duck.execute(statement)

    def check():
        queries = ["SELECT * FROM t", "SELECT id FROM t WHERE kind = 3", "SELECT id FROM t WHERE n = 70", by_kind]
        for query in [*queries, "SELECT kind, sum(n) FROM sums GROUP BY kind"]:
            assert_same_rows(sql(query), duck.execute(query).fetchall(), query)

    both(f"INSERT INTO t VALUES {', '.join(str((id, id % 5, id * 7)) for id in range(500))}")
    both("INSERT INTO sums SELECT kind, n FROM t")
    sql(f"CREATE MATERIALIZED VIEW m REFRESH DEFERRED MANUAL PROPERTIES ('refresh_mode' = 'incremental') AS {by_kind}")
    sql("REFRESH MATERIALIZED VIEW m WITH SYNC MODE")
    both("DELETE FROM t WHERE id % 11 = 0")
    assert load.transaction("begin", "later", table="t")["Status"] == "OK"
    assert load.transaction("load", "later", "7\t1\t1\n900\t2\t2", table="t")["Status"] == "OK"
    assert load.transaction("prepare", "later", table="t")["Status"] == "OK"

    # What follows needs key files, delete vectors and rows that only the store has.
    sql = crash_and_lose_the_cache(server)
    check()
    assert load.transaction("commit", "later", table="t")["Status"] == "OK"
    load.ok("t", "1\t4\t4\n901\t0\t5")
    load.ok("t", "2\t-2", columns="id,n", partial_update="true")
    duck.execute("INSERT OR REPLACE INTO t VALUES (7, 1, 1), (900, 2, 2), (1, 4, 4), (901, 0, 5)")
    duck.execute("UPDATE t SET n = -2 WHERE id = 2")
    both("UPDATE t SET n = n + 1 WHERE kind = 4")
    both("INSERT INTO sums VALUES (1, 100), (9, 9)")
    check()
    sql("ALTER TABLE t COMPACT")
    sql("REFRESH MATERIALIZED VIEW m WITH SYNC MODE")
    assert sql.value("SELECT LAST_EXECUTED_REFRESH_MODE FROM information_schema.materialized_views") == "INCREMENTAL"
    assert_same_rows(sql("SELECT * FROM m"), duck.execute(by_kind).fetchall(), "the view")
    sql("ALTER TABLE t DISTRIBUTED BY HASH (id) BUCKETS 1")
    sql = crash_and_lose_the_cache(server)
    check()
    assert stored_files()
    wait_until(lambda: not local_files(server), "the staged changes to go")

    sql("SET builtin_storage_volume AS DEFAULT STORAGE VOLUME")
    sql("DROP DATABASE db FORCE")
    sql("DROP STORAGE VOLUME v")
    wait_until(lambda: not stored_files(), "the volume to be emptied")


def test_writes_fill_the_cache_unless_the_table_says_otherwise(server, db, front):
    def fetched_for(query, expected):
        server.restart()
        front.exchanges.clear()
        assert server.client(database="db")(query) == expected
        return segment_reads(front)

    limits = {"cached": "'datacache.enable' = 'true'", "uncached": "'datacache.enable' = 'false'"}
    for table, limit in (limits | {"recent": "'datacache.partition_duration' = '7 DAY'"}).items():
        db(f"CREATE TABLE {table} (day DATE, n INT) PARTITION BY (day) PROPERTIES ('storage_volume' = 'v', {limit})")
        db(f"INSERT INTO {table} VALUES ('{OLD_DAY}', 1), ('{date.today()}', 2)")

    assert not fetched_for("SELECT sum(n) FROM cached", [(3,)])
    assert not fetched_for(f"SELECT sum(n) FROM recent WHERE day > '{OLD_DAY}'", [(2,)])
    # Twice, to show that reading does not cache them either.
    for _ in range(2):
        assert len(set(fetched_for("SELECT sum(n) FROM uncached", [(3,)]))) == 2
        assert len(set(fetched_for("SELECT sum(n) FROM recent", [(3,)]))) == 1
    assert crash_and_lose_the_cache(server)("SELECT sum(n) FROM cached") == [(3,)]
    assert not fetched_for("SELECT sum(n) FROM cached", [(3,)])


def test_a_write_that_the_store_fails_changes_nothing_and_leaves_nothing(db, bucket, front):
    db(f"CREATE TABLE t (n INT) PRIMARY KEY (n) DISTRIBUTED BY HASH (n) BUCKETS 2 {ON_VOLUME}")
    db(f"INSERT INTO t {numbers(10)}")
    before, denied = files_in(bucket), Response(403, f"who is {S3_ACCESS_KEY} with {S3_SECRET_KEY}?".encode())

    def stored_but_denied(ending):
        def fault(request):
            if request.method == "PUT" and ending in request.path:
                front.forward(request)
                return denied

        return fault

    for ending in [".parquet", ".index", ".keys", ".deleted-"]:
        front.fault = first(1, stored_but_denied(ending))
        message = db.error("INSERT INTO t VALUES (1), (2), (11), (12)")
        assert "storage volume `v`: cannot write to s3://" in message
        assert "what they may write to" in message
        assert S3_SECRET_KEY not in message
        assert S3_ACCESS_KEY not in message
        assert db(TOTAL.format("t")) == total_of(10)
    wait_until(lambda: files_in(bucket) == before, "the orphans to go")

    front.fault = first(2, lambda request: Response.s3_error(503, "SlowDown") if request.method == "PUT" else None)
    db("INSERT INTO t VALUES (11)")
    assert 503 in front.statuses()
    assert db(TOTAL.format("t")) == total_of(11)


def test_rows_are_not_committed_before_their_objects_are_whole(server, db, bucket, front):
    db(f"CREATE TABLE t {ON_VOLUME} AS {numbers(10)}")
    before, released = files_in(bucket), threading.Event()
    front.fault = lambda request: released.wait() and Response(500) if request.path.endswith(".index") else None
    with ThreadPoolExecutor(1) as pool:
        try:
            insert = pool.submit(server.client(database="db"), "INSERT INTO t VALUES (11)")
            wait_until(lambda: len(segments_in(bucket)) == 2, "the segment to arrive")
            assert db(TOTAL.format("t")) == total_of(10)
            assert not insert.done()
        finally:
            server.kill()
            front.fault = lambda request: None
            released.set()
        assert insert.exception()
    assert crash_and_lose_the_cache(server)(TOTAL.format("t")) == total_of(10)
    wait_until(lambda: files_in(bucket) == before, "the orphan to go")


def test_a_server_stops_cleanly_while_a_move_waits_for_the_store(server, bucket, s3_relay):
    sql = attach(server, bucket, more={"aws.s3.endpoint": f"http://{LOOPBACK}:{s3_relay.port}"})
    sql(f"CREATE TABLE t AS {numbers(10)}")
    s3_relay.hold(b".index")
    sql("ALTER TABLE t SET ('storage_volume' = 'v')")
    assert s3_relay.is_holding.wait(60)
    started = time.monotonic()
    assert server.stop() == 0
    assert time.monotonic() - started < 15

    s3_relay.release()
    server.start()
    wait_until(lambda: not local_files(server) and len(segments_in(bucket)) == 1, "the move to be made again")
    assert server.client(database="db")(TOTAL.format("t")) == total_of(10)


def test_a_large_segment_is_sent_in_parts_which_a_failure_aborts(server, db, front):
    db(f"CREATE TABLE t (n INT, text VARCHAR(1000000)) DUPLICATE KEY (n) {ON_VOLUME}")
    texts = [random.Random(n).randbytes(400_000).hex() for n in range(12)]
    load, body = Loader(server, "db"), "\n".join(f"{n}\t{text}" for n, text in enumerate(texts))
    front.fault = lambda request: Response.s3_error(403, "No") if request.query.get("partNumber") == "2" else None
    assert "cannot write to s3://" in load.error("t", body)
    assert [
        answer.status
        for request, answer in front.exchanges
        if request.method == "DELETE" and "uploadId" in request.query
    ] == [204]

    front.fault = lambda request: None
    load.ok("t", body)
    assert crash_and_lose_the_cache(server)("SELECT * FROM t ORDER BY n") == list(enumerate(texts))


def test_a_store_that_is_down_fails_only_what_needs_it(server, bucket, s3_relay, services):
    relayed = {"aws.s3.endpoint": f"http://{LOOPBACK}:{s3_relay.port}", "aws.s3.timeout": "1s"}
    sql = attach(server, bucket, more=relayed)
    for table in ["warm", "dropped"]:
        sql(f"CREATE TABLE {table} {ON_VOLUME} AS {numbers(10)}")
    sql(f"CREATE TABLE cold PROPERTIES ('storage_volume' = 'v', 'datacache.enable' = 'false') AS {numbers(10)}")
    s3_relay.close()
    sql("DROP TABLE dropped")
    server.restart()

    sql = server.client(database="db")
    sql(f"CREATE TABLE own AS {numbers(10)}")
    assert sql(TOTAL.format("own")) == sql(TOTAL.format("warm")) == total_of(10)
    assert "cannot read s3://" in sql.error(TOTAL.format("cold"))
    assert "storage volume `v`" in sql.error("INSERT INTO warm VALUES (11)")
    sql("ALTER TABLE own SET ('storage_volume' = 'v')")
    wait_until(lambda: "cannot compact table" in server.log(), "the move to fail")
    assert sql(TOTAL.format("own")) == total_of(10)

    sql(f"ALTER STORAGE VOLUME v SET ('aws.s3.endpoint' = '{services.address('s3')}')")
    assert sql(TOTAL.format("cold")) == total_of(10)
    wait_until(lambda: not local_files(server) and len(segments_in(bucket)) == 3, "the move and the collection")
    assert sql(TOTAL.format("own")) == total_of(10)


def test_properties_are_tried_before_they_are_stored_and_secrets_are_masked(server, sql, bucket):
    wrong = bucket.for_hydrofoil | {"aws.s3.secret_key": "hunter2"}
    refusals = [sql.error(create_volume_statement("v", "S3", bucket.url(bucket.root), wrong))]
    assert sql("SHOW STORAGE VOLUMES") == [("builtin_storage_volume",)]
    sql = attach(server, bucket)
    refusals.append(sql.error("ALTER STORAGE VOLUME v SET ('aws.s3.secret_key' = 'hunter2')"))
    assert all("SignatureDoesNotMatch" in refusal for refusal in refusals)
    assert "aws.s3.acess_key" in sql.error("ALTER STORAGE VOLUME v SET ('aws.s3.acess_key' = 'hunter2')")

    sql(f"CREATE TABLE t {ON_VOLUME} AS {numbers(10)}")
    [described] = sql.records("DESC STORAGE VOLUME v")
    hidden = {"aws.s3.access_key": "******", "aws.s3.secret_key": "******"}
    assert json.loads(described["Params"]) == bucket.for_hydrofoil | hidden
    shown = [sql.text(statement) for statement in ["SHOW CREATE TABLE t", "EXPLAIN ANALYZE SELECT * FROM t"]]
    everything = " ".join([*refusals, *shown, server.log()])
    assert "hunter2" not in everything
    assert S3_SECRET_KEY not in everything


def test_neither_another_server_nor_a_copy_deletes_a_servers_files(binary, server, bucket, tmp_path):
    sql = attach(server, bucket)
    sql(f"CREATE TABLE t {ON_VOLUME} AS {numbers(10)}")
    server.stop()
    copy = Server(binary, tmp_path / "copy")
    shutil.copytree(server.data_dir, copy.data_dir, ignore=shutil.ignore_patterns("cache"))
    server.start()
    server.client(database="db")("INSERT INTO t VALUES (11)")
    with bucket.filesystem.open_output_stream(f"{min(segments_in(bucket)).rpartition('/')[0]}/notes.txt") as notes:
        notes.write(b"a stranger's file")
    before = files_in(bucket)

    with copy, Server(binary, tmp_path / "other") as other:
        clients = [copy.client(database="db"), attach(other, bucket)]
        clients[1](f"CREATE TABLE t {ON_VOLUME} AS {numbers(10)}")
        for client in clients:
            client("INSERT INTO t VALUES (11), (12)")
            assert client(TOTAL.format("t")) == total_of(12)
            assert files_in(bucket) > before
            client("DROP TABLE t")
            client("DROP STORAGE VOLUME v")
        assert (copy.stop(), other.stop()) == (0, 0)
    assert files_in(bucket) == before
    assert crash_and_lose_the_cache(server)(TOTAL.format("t")) == total_of(11)


def test_old_partitions_cool_to_the_bucket_beside_upserts(server, db, bucket):
    db("""CREATE TABLE t (day DATE, id INT, n INT) PRIMARY KEY (day, id) PARTITION BY date_trunc('day', day)
        DISTRIBUTED BY HASH (id) BUCKETS 2""")
    days = [OLD_DAY, OLD_DAY + timedelta(1), date.today()]
    expected = {(day, id): 0 for day in days for id in range(100)}

    def upsert(rows):
        db(f"INSERT INTO t VALUES {', '.join(str((str(day), id, n)) for (day, id), n in rows.items())}")
        expected.update(rows)

    def places():
        return db("SELECT STORAGE_VOLUME FROM information_schema.partitions ORDER BY PARTITION_NAME")

    def upsert_until_cool():
        upsert({(day, expected[OLD_DAY, 0] % 99 + 1): -1 for day in days} | {(OLD_DAY, 0): expected[OLD_DAY, 0] + 1})
        return places() == [("v",), ("v",), ("builtin_storage_volume",)]

    upsert(dict(expected))
    db("ALTER TABLE t SET ('storage_cooldown_ttl' = '30 DAY', 'storage_cooldown_volume' = 'v')")
    wait_until(upsert_until_cool, "the old partitions to move")
    db("ALTER TABLE t COMPACT")
    server.restart()
    assert rows_in(bucket) == 200
    assert sum(pq.read_metadata(path).num_rows for path in local_files(server) if path.suffix == ".parquet") == 100
    rows = crash_and_lose_the_cache(server)("SELECT * FROM t ORDER BY day, id")
    assert rows == [(*key, n) for key, n in expected.items()]


def test_workers_read_the_store_themselves_and_cache_it(binary, bucket, front, tmp_path):
    config = "[cache]\ndecoded_capacity = 0"
    with Cluster(binary, tmp_path, config) as cluster:
        sql = attach(cluster, bucket, more={"aws.s3.endpoint": front.address})
        layout = "PRIMARY KEY (n) DISTRIBUTED BY HASH (n) BUCKETS 8"
        sql(f"CREATE TABLE t {layout} {ON_VOLUME} AS {numbers(2000)}")
        sql("DELETE FROM t WHERE n > 1900")
        cluster.add_workers(2, config=config)
        sql("SET distributed_scan_rows = 0")

        def fetched():
            front.exchanges.clear()
            assert sql(TOTAL.format("t")) == total_of(1900)
            return set(segment_reads(front))

        # The coordinator has them all in its cache, so it would not ask the store.
        assert len(fetched()) == 8
        assert not fetched()
        sql("ALTER TABLE t SET ('datacache.enable' = 'false')")
        assert len(fetched()) == len(fetched()) == 8

        sql("""CREATE TABLE mixed (day DATE, n INT) PARTITION BY (day)
            PROPERTIES ('storage_cooldown_ttl' = '1 YEAR', 'storage_cooldown_volume' = 'v')""")
        sql(f"INSERT INTO mixed SELECT if(n % 2 = 0, '{OLD_DAY}', '{date.today()}'), n FROM t")
        assert "Cluster" in sql.text(f"EXPLAIN {TOTAL.format('mixed')}")
        assert sql(TOTAL.format("mixed")) == total_of(1900)


def test_a_folder_whose_disk_is_gone_is_not_made_again(server, tmp_path):
    sql = attach(server, Store.local(tmp_path / "disk"), "LOCAL")
    sql(f"CREATE TABLE t {ON_VOLUME} AS {numbers(10)}")
    server.stop()
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    server.start()
    sql = server.client(database="db")
    assert "check that its disk is mounted" in sql.error("INSERT INTO t VALUES (11)")
    (tmp_path / "unmounted").rename(tmp_path / "disk")
    assert sql(TOTAL.format("t")) == total_of(10)


def test_a_volume_that_format_2_named_without_effect_becomes_the_builtin_one(binary, tmp_path):
    server = Server(binary, tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "stored/v2", server.data_dir)
    ignored = json.dumps({"properties": {"storage_volume": "v", "datacache.enable": "false"}})
    with closing(sqlite3.connect(server.data_dir / "metadata.db")) as database, database:
        database.execute("UPDATE records SET body = json_patch(body, ?) WHERE kind = 'materialized_view'", [ignored])
        database.execute("UPDATE records SET body = json_patch(body, ?) WHERE kind = 'table'", [ignored])
    with server:
        sql = server.client(database="db")
        sql("ALTER TABLE events COMMENT = 'it still opens'")
        sql("ALTER MATERIALIZED VIEW by_note SET ('refresh_mode' = 'full')")
        for name in ["events", "by_note"]:
            assert '"storage_volume" = "builtin_storage_volume"' in sql.text(f"SHOW CREATE TABLE {name}")
        # As in stored/v2.sql.
        assert sql(TOTAL.format("events")) == [(4991, 12497465)]
