"""Workers write the segments of large statements and loads, in every kind of volume."""

import gzip
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import duckdb
import pyarrow.parquet as pq
import pytest

from harness.answers import assert_same_rows
from harness.cluster import Cluster
from harness.loading import rejected_rows
from harness.server import create_volume_statement, directory_catalog
from harness.waiting import LOOPBACK, wait_until
from lakes import Store
from test_broker_load import ended, pairs, write
from test_volumes import files_in, local_files, rows_in, segments_in

ROWS = 20_000
# A view's refresh goes to workers from 500,000 rows.
MANY_ROWS = 600_000
SOURCE = """SELECT range AS id, range % 1000 AS k, 'w' || range % 7 AS word,
    DATE '2024-01-01' + CAST(range % 3 AS INT) AS day"""


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    root = tmp_path_factory.mktemp("lake")
    for table, rows in [("few", ROWS), ("many", MANY_ROWS)]:
        (folder := root / "db" / table).mkdir(parents=True)
        for part in range(40):
            duckdb.execute(f"COPY ({SOURCE} FROM range({part}, {rows}, 40)) TO '{folder}/{part}.parquet'")
    return root


@pytest.fixture
def cluster(binary, warehouse, tmp_path):
    with Cluster(binary, tmp_path) as cluster:
        cluster.client().create_catalog("lake", directory_catalog(warehouse.as_uri()))
        cluster.client()("CREATE DATABASE db")
        yield cluster
    assert "panicked" not in cluster.log() + "".join(worker.log() for worker in cluster.workers)


@pytest.fixture
def db(cluster):
    sql = cluster.client(database="db")
    sql("SET distributed_scan_rows = 1")
    return sql


@pytest.fixture
def bucket(services):
    return Store.s3(services.address("s3"))


def expected(query, rows=ROWS):
    return duckdb.execute(f"WITH source AS ({SOURCE} FROM range({rows})) {query}").fetchall()


@contextmanager
def written_by_workers(cluster, rows, least_workers):
    before = cluster.figure("RowsWritten")
    yield
    wait_until(lambda: sum(cluster.figure("RowsWritten")) - sum(before) == rows, f"workers to report {rows} rows", 20)
    assert sum(now > then for now, then in zip(cluster.figure("RowsWritten"), before, strict=True)) >= least_workers


def use_volume(sql, statement):
    sql(statement)
    sql("SET v AS DEFAULT STORAGE VOLUME")


@pytest.mark.parametrize("volume", ["builtin", "local", "s3", "workers"])
def test_tables_and_views_are_written_by_workers(cluster, db, volume, request, tmp_path):
    cluster.add_workers(3)
    if volume == "workers":
        use_volume(db, "CREATE STORAGE VOLUME v TYPE = WORKERS")
    elif volume != "builtin":
        store = request.getfixturevalue("bucket") if volume == "s3" else Store.local(tmp_path / "disk")
        use_volume(db, create_volume_statement("v", volume.upper(), store.url(store.root), store.for_hydrofoil))

    with written_by_workers(cluster, ROWS, 2):
        db("CREATE TABLE t PRIMARY KEY (id) DISTRIBUTED BY HASH (id) BUCKETS 24 AS SELECT * FROM lake.db.few")
    assert {row["VersionCount"] for row in db.records("SHOW TABLET FROM t")} == {1}, "a tablet has one writer"
    if volume in ("local", "s3"):
        assert rows_in(store) == ROWS
        assert sum(cluster.figure("BytesWritten")) == sum(
            store.filesystem.get_file_info(path).size for path in files_in(store) if not path.endswith("/volume")
        )
    # These find the stored keys in the key files that workers wrote.
    with written_by_workers(cluster, ROWS // 2, 2):
        db("INSERT INTO t SELECT id, -k, word, day FROM lake.db.few WHERE id % 2 = 0")
    db("""CREATE MATERIALIZED VIEW m PARTITION BY (day) DISTRIBUTED BY HASH (k) BUCKETS 8 REFRESH DEFERRED MANUAL
        AS SELECT day, k, sum(id) AS total FROM lake.db.many GROUP BY day, k""")
    with written_by_workers(cluster, 3000, 2):
        db("REFRESH MATERIALIZED VIEW m WITH SYNC MODE")
    assert bool(local_files(cluster)) == (volume == "builtin")

    cluster.kill()
    cluster.start()
    db = cluster.client(database="db")
    assert_same_rows(db("SELECT * FROM t"), expected("SELECT id, if(id % 2 = 0, -k, k), word, day FROM source"), "t")
    assert_same_rows(db("SELECT * FROM m"), expected("SELECT day, k, sum(id) FROM source GROUP BY ALL", MANY_ROWS), "m")


@pytest.mark.parametrize("workers", [1, 3])
def test_order_models_and_refusals_are_as_on_one_node(cluster, db, workers, tmp_path):
    cluster.add_workers(workers)
    db("CREATE TABLE newest (k BIGINT, id BIGINT, twice BIGINT AS id * 2) PRIMARY KEY (k)")
    for direction, last in [("ASC", "max"), ("DESC", "min")]:
        with written_by_workers(cluster, ROWS, 1):
            db(f"INSERT INTO newest SELECT k, id FROM lake.db.few ORDER BY id {direction}")
        answer = expected(f"SELECT k, {last}(id), 2 * {last}(id) FROM source GROUP BY k")
        assert_same_rows(db("SELECT * FROM newest"), answer, "newest")
    (tmp_path / "rows.csv").write_text("".join(f"{id % 1000},{id}\n" for id in range(ROWS)))
    with written_by_workers(cluster, ROWS, 1):
        db(f"""INSERT INTO newest SELECT * FROM
            FILES('path' = '{tmp_path}/rows.csv', 'format' = 'csv', 'csv.column_separator' = ',')""")
    assert db("SELECT k, id FROM newest ORDER BY k") == [(k, ROWS - 1000 + k) for k in range(1000)]

    db("CREATE TABLE sums (day DATE, word STRING, n BIGINT SUM) AGGREGATE KEY (day, word) PARTITION BY (day)")
    with written_by_workers(cluster, ROWS - 1, 1):
        db("INSERT INTO sums SELECT day, word, id FROM lake.db.few WHERE id > (SELECT min(id) FROM lake.db.few)")
    db("SET dynamic_overwrite = true")
    db("INSERT OVERWRITE sums SELECT day, word, 1 FROM lake.db.few WHERE day = '2024-01-02'")
    answer = expected("SELECT day, word, if(day = '2024-01-02', count(*), sum(id)) FROM source GROUP BY day, word")
    assert_same_rows(db("SELECT * FROM sums"), answer, "sums")

    db("CREATE TABLE numbered (id BIGINT NOT NULL AUTO_INCREMENT, k BIGINT) PRIMARY KEY (id)")
    db("INSERT INTO numbered (k) SELECT k FROM lake.db.few")
    assert db("SELECT count(*), min(id), max(id) FROM numbered") == [(ROWS, 1, ROWS)]

    db("CREATE TABLE small (n SMALLINT)")
    assert "column `n`" in db.error("INSERT INTO small SELECT id * 2 FROM lake.db.few")
    db("INSERT INTO small SELECT id FROM lake.db.few WHERE k * 2 < 0")
    assert db("SELECT count(*) FROM small") == [(0,)]

    # The coordinator does not know yet, and takes over the write that it planned for them.
    for worker in cluster.workers:
        worker.kill()
    db("INSERT INTO small SELECT id FROM lake.db.few")
    assert db("SELECT count(*), max(n) FROM small") == [(ROWS, ROWS - 1)]


def test_a_worker_sorts_a_view_that_does_not_fit_in_its_memory(cluster, db):
    cluster.add_workers(1, config='query_memory = "32 MiB"')
    db("""CREATE MATERIALIZED VIEW m ORDER BY (k) REFRESH DEFERRED MANUAL
        AS SELECT k, id FROM lake.db.many WHERE id < 200000""")
    with written_by_workers(cluster, 200_000, 1):
        db("REFRESH MATERIALIZED VIEW m WITH SYNC MODE")
    [segment] = [path for path in local_files(cluster) if path.suffix == ".parquet"]
    assert pq.read_table(segment)["k"].to_pylist() == [id // 200 for id in range(200_000)]


@pytest.mark.parametrize("storage", ["s3", "local"])
def test_loads_are_written_by_workers_and_keep_the_order_of_their_files(
    cluster, db, bucket, warehouse, storage, tmp_path
):
    bucket = bucket if storage == "s3" else Store.local(tmp_path / "files")
    cluster.add_workers(3)
    db("CREATE TABLE newest (k INT, line INT, part INT) PRIMARY KEY (k)")
    # File `part` has each key from `part` on, twice.
    for part in range(9):
        lines = "".join(f"{k},{line}\n" for line in (1, 2) for k in range(part * 10, 1000)) + "bad,0\n"
        write(bucket, f"part={part}/rows.csv.gz", gzip.compress(lines.encode()))
    broker = f"({pairs(bucket.for_hydrofoil)})" if storage == "s3" else ""
    statement = f"""LOAD LABEL db.{{}} (DATA INFILE ("{bucket.url(bucket.root)}/*/*") INTO TABLE newest
        COLUMNS TERMINATED BY "," (k, line) COLUMNS FROM PATH AS (part))
        WITH BROKER {broker} PROPERTIES ("max_filter_ratio" = "{{}}")"""
    rows = sum(2 * (1000 - part * 10) for part in range(9))
    with written_by_workers(cluster, rows, 3):
        db(statement.format("text", 0.1))
        load = ended(db, "text")
        assert (load["State"], load["SinkRows"], load["FilteredRows"]) == ("FINISHED", rows, 9), load
    assert db("SELECT * FROM newest ORDER BY k") == [(k, 2, min(k // 10, 8)) for k in range(1000)]
    assert [f"part={part}/" in line for part, line in enumerate(rejected_rows(load["URL"]))] == [True] * 9

    db("CREATE TABLE copied (id BIGINT, next BIGINT)")
    files = f"{warehouse}/db/few/*.parquet"
    with written_by_workers(cluster, ROWS // 2, 2):
        db(f"""LOAD LABEL db.columnar (DATA INFILE ("file://{files}") INTO TABLE copied (id) SET (next = id + 1)
            WHERE id % 2 = 0) WITH BROKER""")
        load = ended(db, "columnar")
        assert (load["State"], load["UnselectedRows"]) == ("FINISHED", ROWS // 2), load
    with written_by_workers(cluster, ROWS // 2, 2):
        db(f"""INSERT INTO copied SELECT id, id + 1 FROM FILES('path' = 'file://{files}', 'format' = 'parquet')
            WHERE id % 2 = 1""")
    assert db("SELECT * FROM copied ORDER BY id") == [(id, id + 1) for id in range(ROWS)]

    db("TRUNCATE TABLE newest")
    db(statement.format("strict", 0))
    assert "too many filtered rows: 9 of" in ended(db, "strict")["ErrorMsg"]
    assert db("SELECT count(*) FROM newest") == [(0,)]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
def test_a_worker_that_is_lost_while_it_writes_leaves_only_files_that_are_collected(
    cluster, db, bucket, s3_relay, fault
):
    victim, _ = cluster.add_workers(2)
    through_relay = bucket.for_hydrofoil | {"aws.s3.endpoint": f"http://{LOOPBACK}:{s3_relay.port}"}
    use_volume(db, create_volume_statement("v", "S3", bucket.url(bucket.root), through_relay))
    db("CREATE TABLE t (id BIGINT) DISTRIBUTED BY HASH (id) BUCKETS 32")
    s3_relay.hold(b".parquet HTTP")
    with ThreadPoolExecutor() as pool:
        inserted = pool.submit(db, "INSERT INTO t SELECT id FROM lake.db.few")
        assert s3_relay.is_holding.wait(60)
        wait_until(lambda: any(path.endswith(".index") for path in files_in(bucket)), "a first file")
        orphans = {path for path in files_in(bucket) if path.endswith(".index")}
        victim.signal(fault)
        wait_until(lambda: "starts again" in cluster.log(), "the next attempt")
        s3_relay.release()
        inserted.result()
    victim.signal(signal.SIGCONT)
    assert db("SELECT count(*), count(DISTINCT id) FROM t") == [(ROWS, ROWS)]
    wait_until(lambda: not orphans & files_in(bucket) and len(segments_in(bucket)) == 32, "the orphans to go")
    wait_until(lambda: len(files_in(bucket)) == 1 + 2 * 32, "their sidecars to go")
    assert rows_in(bucket) == ROWS
