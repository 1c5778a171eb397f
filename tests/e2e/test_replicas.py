"""Tables on the disks of real workers. What each worker has is read from its folder, not asked of the server."""

import shutil
import signal
import time
from collections import Counter, defaultdict
from io import BytesIO

import pyarrow.parquet as pq
import pytest

from harness.cluster import Cluster
from harness.loading import Loader
from harness.waiting import wait_until
from test_volumes import local_files

ROWS = 3000
TWO_ROUNDS_SECONDS = 4.5
TOTAL = "SELECT count(*), sum(n) FROM {}"
ANSWER = [(ROWS, ROWS * (ROWS - 1) // 2)]


@pytest.fixture
def cluster(binary, tmp_path):
    with Cluster(binary, tmp_path) as cluster:
        yield cluster
    assert "panicked" not in cluster.log() + "".join(worker.log() for worker in cluster.workers)


def attach(cluster, workers):
    """A client in the new database `db`, whose tables are on so many new workers."""
    cluster.add_workers(workers)
    sql = cluster.client()
    sql("CREATE STORAGE VOLUME v TYPE = WORKERS PROPERTIES ('repair_delay' = '0')")
    for statement in ["SET v AS DEFAULT STORAGE VOLUME", "CREATE DATABASE db", "USE db"]:
        sql(statement)
    return sql


def create(cluster, sql, name="t", properties="'replication_num' = '3'", buckets=12):
    sql(f"""CREATE TABLE {name} (n INT, word STRING) PRIMARY KEY (n) DISTRIBUTED BY HASH (n) BUCKETS {buckets}
        PROPERTIES ({properties})""")
    Loader(cluster, "db").ok(name, "".join(f"{n}\tword {n}\n" for n in range(ROWS)))


def holders(workers):
    """Of each file, by its path in the volume."""
    found = defaultdict(set)
    for worker in workers:
        for copy in worker.copies():
            found[f"{copy.parent.name}/{copy.name}"].add(worker.port)
    return found


def wait_for_copies(workers, copies):
    wait_until(lambda: set(map(len, holders(workers).values())) == {copies}, f"{copies} copies of each file")


def health(sql, table="t"):
    [row] = sql.records(f"SHOW REPLICA HEALTH WHERE TableName = '{table}'")
    return row


def wait_until_all_are_healthy(sql):
    wait_until(lambda: not sql("SHOW REPLICA HEALTH WHERE State <> 'HEALTHY'"), "every copy to be in its place")


def as_parquet(copy):
    """A copy ends with four bytes for each 64 KiB."""
    stored = copy.read_bytes()
    return pq.read_table(BytesIO(stored[: -4 * -(-len(stored) // 65540)]))


def test_every_kind_of_write_survives_a_restart_without_any_one_worker(cluster):
    sql = attach(cluster, 3)
    create(cluster, sql, properties="'replication_num' = '2'", buckets=4)
    sql("CREATE TABLE sums (k INT, n BIGINT SUM) AGGREGATE KEY (k)")
    sql("CREATE MATERIALIZED VIEW m REFRESH DEFERRED MANUAL AS SELECT n % 2 AS k, count(*) AS c FROM t GROUP BY 1")
    sql("DELETE FROM t WHERE n >= 10")
    sql("UPDATE t SET word = 'changed' WHERE n < 5")
    for verb, body in [("begin", ""), ("load", "9\tzero\n"), ("prepare", ""), ("commit", "")]:
        reply = Loader(cluster, "db").transaction(verb, "label", body, table="t", merge_condition="word")
        assert reply["Status"] == "OK", reply
    sql("ALTER TABLE t MODIFY COLUMN word VARCHAR(20)")
    sql("CREATE TABLE pairs (k INT, n INT) PROPERTIES ('replication_num' = '2')")
    sql("INSERT INTO pairs VALUES (1, 1)")
    sql("CREATE MATERIALIZED VIEW rollup_of_pairs AS SELECT k, sum(n) FROM pairs GROUP BY k")
    for _ in range(2):
        sql("INSERT INTO sums SELECT n % 2, n FROM t")
    sql("REFRESH MATERIALIZED VIEW m WITH SYNC MODE")
    assert {row["TableName"]: row["ReplicationNum"] for row in sql.records("SHOW REPLICA HEALTH")} == {
        "t": 2,
        "sums": 3,
        "m": 3,
        "pairs": 2,
        "rollup_of_pairs": 2,
    }
    wait_until(lambda: not local_files(cluster), "staged changes to go")

    words = ["changed"] * 5 + [f"word {n}" for n in range(5, 9)] + ["zero"]
    for victim in cluster.workers:
        wait_until_all_are_healthy(sql)
        victim.kill()
        cluster.restart()
        sql = cluster.client(database="db")
        assert sql("SELECT * FROM t ORDER BY n") == list(enumerate(words))
        assert sql("SELECT * FROM sums ORDER BY k") == [(0, 40), (1, 50)]
        assert sql("SELECT * FROM m ORDER BY k") == [(0, 5), (1, 5)]
        victim.start()
        cluster.wait_for(cluster.workers)

    sql("DROP DATABASE db FORCE")
    sql("SET builtin_storage_volume AS DEFAULT STORAGE VOLUME")
    sql("DROP STORAGE VOLUME v")
    wait_until(lambda: not holders(cluster.workers), "the files to be collected")


def test_a_write_needs_a_majority_and_a_read_one_copy(cluster):
    sql = attach(cluster, 3)
    create(cluster, sql, buckets=2)
    wait_for_copies(cluster.workers, 3)
    first, second, third = cluster.workers
    first.kill()
    before = set(holders([second]))
    sql(f"INSERT INTO t VALUES ({ROWS}, 'on two')")
    new = set(holders([second])) - before
    assert new
    assert new <= set(holders([third]))
    assert health(sql).items() >= {"State": "DEGRADED", "LeastCopies": 2, "UnavailableFiles": 0}.items()

    second.kill()
    assert '"replication_num" = "3" needs 2 workers, and 1 took it' in sql.error("INSERT INTO t VALUES (-1, 'on one')")
    assert sql(TOTAL.format("t")) == [(ROWS + 1, ANSWER[0][1] + ROWS)]
    sql("ALTER TABLE t SET ('replication_num' = '1')")
    sql(f"DELETE FROM t WHERE n IN (0, {ROWS})")

    third.kill()
    cluster.restart()
    sql = cluster.client(database="db")
    assert health(sql)["State"] == "UNAVAILABLE"
    assert "no worker has a copy of" in sql.error(TOTAL.format("t"))
    third.start()
    cluster.wait_for([third])
    assert sql(TOTAL.format("t")) == [(ROWS - 1, ANSWER[0][1])]


def test_lost_and_damaged_copies_are_made_again(cluster):
    sql = attach(cluster, 4)
    create(cluster, sql, buckets=16)
    wait_for_copies(cluster.workers, 3)
    placed = holders(cluster.workers)
    wiped, dead, *_ = cluster.workers

    shutil.rmtree(wiped.directory / "data/replicas")
    assert sql(TOTAL.format("t")) == ANSWER
    wait_until(lambda: holders(cluster.workers) == placed, "the wiped disk to be filled again")

    # Two of each segment's three copies.
    segments = [copy for worker in cluster.workers for copy in worker.copies() if copy.suffix == ".parquet"]
    spared = {copy.name: copy for copy in segments}
    sound = {copy: copy.read_bytes() for copy in segments if copy != spared[copy.name]}
    for copy, stored in sound.items():
        copy.write_bytes(stored[:20] + bytes([stored[20] ^ 1]) + stored[21:])
    cluster.restart()
    sql = cluster.client(database="db")
    assert sql("SELECT count(*), sum(n), max(word) FROM t") == [(*ANSWER[0], "word 999")]
    logs = "".join(worker.log() for worker in cluster.workers)
    noticed = [copy for copy in sound if f"{copy} is damaged" in logs]
    assert noticed
    wait_until(lambda: all(copy.read_bytes() == sound[copy] for copy in noticed), "sound copies")
    for copy, stored in sound.items():
        copy.write_bytes(stored)

    sql("ALTER STORAGE VOLUME v SET ('repair_delay' = '1h')")
    dead.kill()
    others = [worker for worker in cluster.workers if worker is not dead]
    time.sleep(TWO_ROUNDS_SECONDS)
    assert holders(cluster.workers) == placed
    sql("ALTER STORAGE VOLUME v SET ('repair_delay' = '0')")
    wait_for_copies(others, 3)
    wait_until_all_are_healthy(sql)
    dead.start()
    wait_until(lambda: placed.items() <= holders(cluster.workers).items(), "the extra copies to go")


def test_a_surplus_copy_stays_while_the_others_are_damaged(cluster):
    sql = attach(cluster, 2)
    create(cluster, sql, properties="'replication_num' = '2'", buckets=1)
    wait_for_copies(cluster.workers, 2)
    leaving, staying = cluster.workers
    [copy] = [copy for copy in staying.copies() if copy.suffix == ".parquet"]
    copy.write_bytes(bytes(copy.stat().st_size))
    sql(f"ALTER STORAGE VOLUME v SET ('decommissioned' = '{cluster.nodes()[leaving.port]['ComputeNodeId']}')")
    sql("ALTER TABLE t SET ('replication_num' = '1')")
    wait_until(lambda: not leaving.copies(), "the worker to give up its copies")
    assert as_parquet(copy)["n"].to_pylist() == list(range(ROWS))


def test_a_write_is_not_acknowledged_once_the_worker_that_took_it_is_leaving(cluster):
    sql = attach(cluster, 1)
    [leaving], loader = cluster.workers, Loader(cluster, "db")
    sql("CREATE TABLE t (n INT) PROPERTIES ('replication_num' = '1')")
    for verb, body in [("begin", ""), ("load", "1\n")]:
        assert loader.transaction(verb, "slow", body, table="t")["Status"] == "OK"
    assert leaving.copies()
    cluster.add_workers(1)
    sql(f"ALTER STORAGE VOLUME v SET ('decommissioned' = '{cluster.nodes()[leaving.port]['ComputeNodeId']}')")
    assert "down or decommissioned" in loader.transaction("commit", "slow", "", table="t")["Message"]
    leaving.kill()
    sql("INSERT INTO t VALUES (2)")
    assert sql("SELECT n FROM t") == [(2,)]


def test_others_stand_in_for_a_disk_that_takes_no_copies(cluster):
    sql = attach(cluster, 3)
    create(cluster, sql, properties="'replication_num' = '1'", buckets=24)
    broken, *others = cluster.workers
    incoming = broken.directory / "data/replicas/incoming"
    shutil.rmtree(incoming, ignore_errors=True)
    incoming.parent.mkdir(exist_ok=True)
    incoming.write_text("no folder can be made here")
    sql("ALTER TABLE t SET ('replication_num' = '2')")
    wait_for_copies(cluster.workers, 2)
    assert holders(others).keys() == holders(cluster.workers).keys()


def test_files_keep_their_copies_until_they_have_moved_to_another_volume(cluster):
    sql = attach(cluster, 2)
    sql("ALTER STORAGE VOLUME v SET ('replication_num' = '1')")
    create(cluster, sql, properties="'storage_volume' = 'builtin_storage_volume'")
    sql("CREATE MATERIALIZED VIEW m REFRESH DEFERRED MANUAL PROPERTIES ('replication_num' = '2') AS SELECT n FROM t")
    sql("REFRESH MATERIALIZED VIEW m WITH SYNC MODE")
    sql("ALTER MATERIALIZED VIEW m SET ('storage_volume' = 'builtin_storage_volume')")
    assert health(sql, "m")["ReplicationNum"] == 2


def test_tablets_move_to_a_new_worker_and_groups_stay_together(cluster):
    sql = attach(cluster, 2)
    one_copy = "'replication_num' = '1'"
    create(cluster, sql, "t", f"{one_copy}, 'colocate_with' = 'g'", buckets=48)
    create(cluster, sql, "u", one_copy, buckets=48)
    sql("ALTER TABLE u SET ('colocate_with' = 'g')")

    def places(table):
        return {
            (row["Bucket"], row["HeartbeatPort"], row["Status"])
            for row in sql.records(f"ADMIN SHOW REPLICA STATUS FROM db.{table}")
        }

    wait_until(lambda: places("t") == places("u"), "the table to join its group")
    before = holders(cluster.workers)
    [new] = cluster.add_workers(1)
    wait_until_all_are_healthy(sql)
    after = holders(cluster.workers)
    assert {frozenset(ports) for path, ports in after.items() if ports != before[path]} == {frozenset([new.port])}
    assert places("t") == places("u")
    assert {status for *_, status in places("t")} == {"OK"}
    on_disk = []
    for worker in cluster.workers:
        segments = [as_parquet(copy) for copy in worker.copies() if copy.suffix == ".parquet"]
        keys = Counter(n for segment in segments for n in segment["n"].to_pylist())
        assert set(keys.values()) == {2}, "a key of one table is on the same worker as that of the other"
        on_disk.append(len(keys))

    sql("SET distributed_scan_rows = 1")
    assert sql("SELECT count(*), sum(t.n) FROM t JOIN u USING (n)") == ANSWER
    wait_until(lambda: cluster.figure("RowsRead") == [2 * rows for rows in on_disk], "each to scan what it holds")


def test_a_scan_goes_to_a_holder_and_does_not_wait_for_a_paused_one(cluster):
    sql = attach(cluster, 3)
    create(cluster, sql, properties="'replication_num' = '1'")
    on_disk = [
        sum(as_parquet(copy).num_rows for copy in worker.copies() if copy.suffix == ".parquet")
        for worker in cluster.workers
    ]
    sql("SET distributed_scan_rows = 1")
    assert sql(TOTAL.format("t")) == ANSWER
    wait_until(lambda: cluster.figure("RowsRead") == on_disk, "each to scan what it holds")

    create(cluster, sql, "u")
    cluster.restart()
    cluster.wait_for(cluster.workers)
    cluster.workers[0].signal(signal.SIGSTOP)
    assert cluster.client()(TOTAL.format("db.u")) == ANSWER


def test_a_table_moves_to_workers_and_back(cluster):
    sql = attach(cluster, 2)
    create(cluster, sql, properties="'storage_volume' = 'builtin_storage_volume', 'replication_num' = '2'")
    assert not holders(cluster.workers)
    assert sql("SHOW REPLICA STATUS FROM t") == []
    for volume, copies in [("v", {2}), ("builtin_storage_volume", set())]:
        sql(f"ALTER TABLE t SET ('storage_volume' = '{volume}')")
        sql("ALTER TABLE t COMPACT")
        wait_until(lambda copies=copies: set(map(len, holders(cluster.workers).values())) == copies, "the move")
        assert sql(TOTAL.format("t")) == ANSWER


def test_mistakes_are_refused_by_name(cluster, sql):
    on_workers = "CREATE STORAGE VOLUME w TYPE = WORKERS"
    assert "--cluster-port" in sql.error(on_workers)
    sql = cluster.client()
    assert "has no worker that keeps files; start one with --data-dir" in sql.error(on_workers)
    sql("CREATE WAREHOUSE disks")
    [worker] = cluster.add_workers(1, "--warehouse", "disks")
    for properties, message in [
        ("'warehouse' = 'disk'", "did you mean `disks`"),
        ("'replication_num' = '0'", "from 1 to 9"),
        ("'decommissioned' = 'first'", "ComputeNodeId"),
        ("'aws.s3.region' = 'x'", '"aws.s3.region" is not supported'),
    ]:
        assert message in sql.error(f"{on_workers} PROPERTIES ({properties})")
    sql(f"{on_workers} PROPERTIES ('warehouse' = 'disks', 'replication_num' = '1')")
    assert sql("DESC STORAGE VOLUME w")[0][:4] == ("w", "WORKERS", "false", "workers://")
    sql("CREATE DATABASE db")
    table = "CREATE TABLE db.t (n INT) PROPERTIES ('replication_num' = '100'{})"
    assert "from 1 to 9" in sql.error(table.format(", 'storage_volume' = 'w'"))
    sql(table.format(""))
    worker.signal(signal.SIGTERM)
    assert worker.process.wait(30) == 0
    assert "storage volume `w` is in warehouse `disks`" in sql.error("DROP WAREHOUSE disks")
