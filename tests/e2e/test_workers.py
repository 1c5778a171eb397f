"""Workers join, leave, die, hang and lose their link, and answers stay right."""

import operator
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import duckdb
import pymysql
import pytest

from harness.cluster import Cluster
from harness.server import directory_catalog, node_environment
from harness.waiting import wait_until
from relay import Relay

ROWS = 600_000
QUERY = "SELECT count(*), sum(total) FROM (SELECT id % 1000, sum(id) AS total FROM lake.db.t GROUP BY 1) totals"
ANSWER = [(1000, ROWS * (ROWS - 1) // 2)]


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("lake") / "db/t").mkdir(parents=True)
    for part in range(40):
        duckdb.execute(f"COPY (SELECT range AS id FROM range({part}, {ROWS}, 40)) TO '{folder}/{part}.parquet'")
    return folder.parent.parent


@pytest.fixture
def cluster(binary, warehouse, tmp_path):
    with Cluster(binary, tmp_path) as cluster:
        cluster.client().create_catalog("lake", directory_catalog(warehouse.as_uri()))
        cluster.client()("CREATE DATABASE db")
        yield cluster
    assert "panicked" not in cluster.log() + "".join(worker.log() for worker in cluster.workers)


class Traffic:
    """Queries, refreshes and loads that run until it is closed, and must all succeed."""

    def __init__(self, cluster):
        self.cluster, self.is_over, self.rounds = cluster, threading.Event(), [0, 0, 0]
        sql = cluster.client(database="db")
        sql("CREATE TABLE totals (round INT, total BIGINT)")
        sql("""CREATE MATERIALIZED VIEW v REFRESH DEFERRED MANUAL PROPERTIES ('enable_query_rewrite' = 'false')
            AS SELECT id % 7 AS k, count(*) AS n FROM lake.db.t GROUP BY 1""")
        self.pool = ThreadPoolExecutor(3)
        self.loops = [
            self.pool.submit(self._repeat, *each) for each in enumerate([self._ask, self._refresh, self._load])
        ]

    def _repeat(self, position, step):
        sql = self.cluster.client(database="db")
        while not self.is_over.is_set():
            step(sql)
            self.rounds[position] += 1

    def _ask(self, sql):
        assert sql(QUERY) == ANSWER

    def _refresh(self, sql):
        sql("REFRESH MATERIALIZED VIEW v FORCE WITH SYNC MODE")
        assert sql("SELECT count(*), sum(n) FROM v") == [(7, ROWS)]

    def _load(self, sql):
        sql(f"INSERT INTO totals SELECT {self.rounds[2]}, sum(id) FROM lake.db.t GROUP BY id % 5")

    def go_on(self):
        """Until each kind has begun and ended a statement."""
        wanted = [rounds + 2 for rounds in self.rounds]
        wait_until(
            lambda: all(map(operator.ge, self.rounds, wanted)) or any(loop.done() for loop in self.loops),
            "statements to finish",
        )

    def close(self):
        self.is_over.set()
        for loop in self.loops:
            loop.result()
        loaded = self.cluster.client()("SELECT round, sum(total) FROM db.totals GROUP BY 1 ORDER BY 1")
        assert loaded == [(number, ANSWER[0][1]) for number in range(self.rounds[2])]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_statements_outlive_a_worker(cluster, fault):
    victim, *others = cluster.add_workers(3)
    with closing(Traffic(cluster)) as traffic:
        traffic.go_on()
        victim.signal(fault)
        traffic.go_on()
        wait_until(lambda: victim.port not in cluster.nodes(), "the worker to be dropped", 10)
        if fault == signal.SIGSTOP:
            victim.signal(signal.SIGCONT)
        else:
            assert victim.process.wait(10) == (0 if fault == signal.SIGTERM else -fault)
            victim.start()
        cluster.wait_for([victim, *others])
        before = cluster.nodes()[victim.port]["RowsRead"]
        traffic.go_on()
    assert cluster.nodes()[victim.port]["RowsRead"] > before
    assert ("starts again" in cluster.log()) == (fault != signal.SIGTERM)


def test_statements_outlive_a_cut_link(cluster):
    cluster.add_workers(2)
    victim = cluster.start_worker("--advertise", "127.0.0.2")
    wait_until(lambda: "cannot call back" in victim.log(), "the refusal of an address that nobody listens on")
    with closing(Relay(victim.port, ("127.0.0.2", victim.port))) as link, closing(Traffic(cluster)) as traffic:
        cluster.wait_for([victim])
        traffic.go_on()
        link.hold()
        traffic.go_on()
        # It still sends heartbeats, and must not cost every query its wait.
        wait_until(lambda: victim.port not in cluster.nodes(), "the worker to be dropped", 10)
        link.release()
        cluster.wait_for([victim])
        traffic.go_on()
    assert f"lost worker 127.0.0.2:{victim.port}" in cluster.log()


def test_a_query_that_has_sent_rows_fails_by_name(cluster):
    victim, _ = cluster.add_workers(2)
    with cluster.connect().cursor(pymysql.cursors.SSCursor) as cursor:
        cursor.execute("SELECT id, repeat('x', 2000) FROM lake.db.t")
        cursor.fetchone()
        victim.kill()
        with pytest.raises(pymysql.MySQLError, match=f"lost worker 127.0.0.1:{victim.port}.*run it again"):
            sum(1 for _ in cursor)


def test_the_coordinator_takes_over_from_its_last_worker_and_finds_the_others_after_a_restart(cluster):
    [worker] = cluster.add_workers(1)
    assert cluster.client()(QUERY) == ANSWER
    assert cluster.figure("RowsRead") == [ROWS]
    cluster.restart()
    cluster.wait_for([worker])
    worker.kill()
    assert cluster.client()(QUERY) == ANSWER


def test_a_new_worker_takes_only_its_own_files(cluster):
    cluster.add_workers(3)
    sql = cluster.client()
    sql("CACHE SELECT id FROM lake.db.t")
    before = cluster.figure("DecodedMissBytes")
    cluster.add_workers(1)
    assert sql(QUERY) == ANSWER
    *old, new = cluster.figure("DecodedMissBytes")
    assert old == before
    assert 0 < new < sum(before) * 0.6


def test_a_warehouse_keeps_its_work_to_itself(cluster):
    sql = cluster.client(database="db")
    assert "unknown warehouse `etl`" in sql.error("SET WAREHOUSE etl")
    sql("CREATE WAREHOUSE etl COMMENT 'nightly work'")
    sql("SET WAREHOUSE etl")
    assert "warehouse `etl` has no workers" in sql.error(QUERY)
    assert sql("SELECT 1") == [(1,)]
    cluster.add_workers(1)
    [worker] = cluster.add_workers(1, "--warehouse", "etl")
    assert sql(QUERY) == ANSWER
    assert cluster.figure("RowsRead") == [0, ROWS]

    sql("SET warehouse = DEFAULT")
    sql("""CREATE MATERIALIZED VIEW v REFRESH DEFERRED MANUAL PROPERTIES ('warehouse' = 'etl')
        AS SELECT id % 7 AS k, count(*) AS n FROM lake.db.t GROUP BY 1""")
    sql("REFRESH MATERIALIZED VIEW v WITH SYNC MODE")
    assert cluster.figure("RowsRead") == [0, 2 * ROWS]
    assert sql(QUERY) == ANSWER
    assert cluster.figure("RowsRead") == [ROWS, 2 * ROWS]
    listed = [(row["Name"], row["NodeCount"], row["Comment"]) for row in sql.records("SHOW WAREHOUSES")]
    assert listed == [("default_warehouse", 1, None), ("etl", 1, "nightly work")]

    assert "has workers" in sql.error("DROP WAREHOUSE etl")
    worker.signal(signal.SIGTERM)
    assert worker.process.wait(10) == 0
    sql("DROP WAREHOUSE etl")
    assert len(sql("SHOW WAREHOUSES")) == 1


@pytest.mark.parametrize(
    ("options", "token", "message"),
    [
        ([], "another", "has another cluster token"),
        ([], "", "HYDROFOIL_CLUSTER_TOKEN is not set"),
        (["--warehouse", "default_warehose"], None, "did you mean `default_warehouse`?"),
    ],
)
def test_a_worker_is_refused_clearly(cluster, options, token, message):
    environment = node_environment() if token is None else node_environment(token)
    run = subprocess.run(cluster.worker_command(*options), env=environment, capture_output=True, text=True, timeout=30)
    assert run.returncode == 1
    assert message in run.stderr
    assert not cluster.nodes()


def test_tls_can_be_switched_off_but_only_on_every_node(binary, warehouse, tmp_path):
    with Cluster(binary, tmp_path, "cluster_tls = false") as cluster:
        encrypting = cluster.start_worker()
        cluster.add_workers(2, config="cluster_tls = false")
        wait_until(lambda: "cluster_tls is the same" in encrypting.log(), "the advice")
        sql = cluster.client()
        sql.create_catalog("lake", directory_catalog(warehouse.as_uri()))
        assert sql(QUERY) == ANSWER
        assert sum(cluster.figure("RowsRead")) == ROWS
