"""Faults of workers under loads, refreshes and queries, with every table on the workers' disks.

The cluster runs in a network namespace that has no way out, and one worker in a second, behind a veth pair. To get
there, the test runs this file as a program.
"""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pymysql
import pytest

from harness.cluster import Cluster, Worker
from harness.loading import Loader
from harness.tools import ROOT
from harness.waiting import wait_until

PRIVATE_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]
NEAR, FAR = "10.0.0.1", "10.0.0.2"
PASSWORD = "a password for tests"
# The product's bound is 10 seconds. This one leaves room for a debug build on a busy machine.
MOST_RECOVERY_SECONDS = 60
# From 500,000 rows, workers refresh a view.
NUMBERS = 500_000
BATCH_ROWS = 200


def test_nothing_is_lost_or_wrong_when_workers_fail_under_load(binary, tmp_path):
    if not shutil.which("ip") or subprocess.run([*PRIVATE_NETWORK, "ip", "link", "add", "type", "veth"]).returncode:
        pytest.skip("this machine allows no network namespaces with veth pairs")
    command = [*PRIVATE_NETWORK, sys.executable, "-u", __file__, binary, tmp_path]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "scripts")}
    with subprocess.Popen(command, env=environment, start_new_session=True) as scenario:
        try:
            assert scenario.wait(500) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(scenario.pid, signal.SIGKILL)


class NetworkedCluster(Cluster):
    """Beyond loopback, root needs a password."""

    def __init__(self, binary, directory):
        super().__init__(binary, directory, 'bind = "0.0.0.0"')
        run(binary, "sql", "--data-dir", self.data_dir, "-e", f"SET PASSWORD = '{PASSWORD}'")

    def connect(self, **options):
        return super().connect(password=PASSWORD, **options)

    def worker_command(self, *options):
        return [str(self.binary), "worker", "--coordinator", f"{NEAR}:{self.cluster_port}", *options]


class Traffic:
    """A statement may fail, but no answer may be wrong. Each write is one batch, so an answer shows which it has."""

    def __init__(self, cluster):
        self.cluster, self.is_over, self.batches = cluster, threading.Event(), itertools.count(1)
        self.begun, self.acknowledged, self.failures = set(), set(), []
        self.successes = {step: [] for step in [self.insert, self.load, self.rebuild, self.refresh, self.ask]}
        self.pool = ThreadPoolExecutor(len(self.successes))
        self.loops = [self.pool.submit(self._repeat, step) for step in self.successes]

    def _repeat(self, step):
        sql = self.cluster.client(database="db")
        sql("SET distributed_scan_rows = 1")
        while not self.is_over.wait(0.1):
            began = time.monotonic()
            try:
                step(sql)
                self.successes[step].append((began, time.monotonic()))
            except (pymysql.MySQLError, ConnectionError) as error:
                self.failures.append(f"{step.__name__}: {error}")

    def insert(self, sql):
        self.begun.add(batch := next(self.batches))
        sql(f"INSERT INTO facts SELECT {batch}, n FROM numbers WHERE n < {BATCH_ROWS}")
        self.acknowledged.add(batch)

    def load(self, _):
        self.begun.add(batch := next(self.batches))
        rows = "".join(f"{batch}\t{n}\n" for n in range(BATCH_ROWS))
        reply = Loader(self.cluster, "db", f"root:{PASSWORD}")("facts", rows)
        if reply["Status"] != "Success":
            raise ConnectionError(reply["Message"])
        self.acknowledged.add(batch)

    def rebuild(self, sql):
        sql("REFRESH MATERIALIZED VIEW thousands FORCE WITH SYNC MODE")
        assert sql("SELECT n FROM thousands ORDER BY n") == [(n,) for n in range(0, NUMBERS, 1000)]

    def refresh(self, sql):
        self._check(sql, "REFRESH MATERIALIZED VIEW batches WITH SYNC MODE", "SELECT * FROM batches")

    def ask(self, sql):
        self._check(sql, "SELECT batch, count(*), sum(n) FROM facts GROUP BY batch")

    def _check(self, sql, *statements):
        before = set(self.acknowledged)
        *_, rows = map(sql, statements)
        assert {row[1:] for row in rows} <= {(BATCH_ROWS, sum(range(BATCH_ROWS)))}, rows
        assert before <= {row[0] for row in rows} <= self.begun

    def await_service(self, event):
        """Prints the time until a statement of each kind that began from now on has succeeded."""
        now = time.monotonic()

        def ends():
            for loop in filter(lambda loop: loop.done(), self.loops):
                loop.result()
            firsts = [next((end for start, end in each if start > now), None) for each in self.successes.values()]
            return all(firsts) and firsts

        times = zip(self.successes, wait_until(ends, "statements to succeed", MOST_RECOVERY_SECONDS), strict=True)
        print(f"{event}:", ", ".join(f"{step.__name__} {end - now:.1f} s" for step, end in times))

    def close(self):
        self.is_over.set()
        for loop in self.loops:
            loop.result()
        print(f"{len(self.acknowledged)} writes were acknowledged, and {len(self.failures)} statements failed")
        print(*self.failures, sep="\n")


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def link_to_new_namespace():
    """Gives the start of a command that runs there. The namespace lasts until this process ends."""
    keeper = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    wait_until(lambda: os.readlink(f"/proc/{keeper.pid}/ns/net") != os.readlink("/proc/self/ns/net"), "a namespace")
    inside = ["nsenter", f"--net=/proc/{keeper.pid}/ns/net"]
    run("ip", "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", keeper.pid)
    for prefix, device, address in [([], "near", NEAR), (inside, "far", FAR)]:
        run(*prefix, "ip", "address", "add", f"{address}/24", "dev", device)
        run(*prefix, "ip", "link", "set", device, "up")
        run(*prefix, "ip", "link", "set", "lo", "up")
    return keeper, inside


def create_tables(cluster):
    sql = cluster.client()
    sql("CREATE STORAGE VOLUME v TYPE = WORKERS PROPERTIES ('repair_delay' = '2s')")
    for statement in ["SET v AS DEFAULT STORAGE VOLUME", "CREATE DATABASE db", "USE db"]:
        sql(statement)
    sql("CREATE TABLE numbers (n INT, rest INT) DUPLICATE KEY (n) DISTRIBUTED BY HASH (n) BUCKETS 12")
    Loader(cluster, "db", f"root:{PASSWORD}").ok("numbers", "".join(f"{n}\t{n % 1000}\n" for n in range(NUMBERS)))
    sql("CREATE TABLE facts (batch INT, n INT) PRIMARY KEY (batch, n) DISTRIBUTED BY HASH (n) BUCKETS 4")
    view = "CREATE MATERIALIZED VIEW {} REFRESH DEFERRED MANUAL PROPERTIES ('enable_query_rewrite' = 'false') AS {}"
    sql(view.format("thousands", "SELECT n FROM numbers WHERE rest = 0"))
    sql(view.format("batches", "SELECT batch, count(*) AS c, sum(n) AS s FROM facts GROUP BY batch"))
    return sql


def main(binary, directory):
    _keeper, inside = link_to_new_namespace()
    with NetworkedCluster(binary, directory) as cluster:
        killed, paused, wiped = cluster.add_workers(3)
        cluster.workers.append(Worker([*inside, *cluster.worker_command()], directory / "far", ""))
        cluster.wait_for(cluster.workers)
        sql = create_tables(cluster)

        def wipe():
            (wiped.directory / "data/replicas").rename(directory / "wiped")

        faults = [
            ("a worker is killed", killed.kill, killed.start),
            ("a worker is paused", lambda: paused.signal(signal.SIGSTOP), lambda: paused.signal(signal.SIGCONT)),
            ("a disk is wiped", wipe, lambda: None),
            ("a link is cut", *(lambda to=to: run("ip", "link", "set", "near", to) for to in ("down", "up"))),
        ]
        with closing(Traffic(cluster)) as traffic:
            traffic.await_service("no fault")
            for name, fail, mend in faults:
                fail()
                traffic.await_service(name)
                mend()
                cluster.wait_for(cluster.workers)
                wait_until(lambda: not sql("SHOW REPLICA HEALTH WHERE State IN ('DEGRADED', 'UNAVAILABLE')"), "repairs")
        wait_until(lambda: not sql("SHOW REPLICA HEALTH WHERE State <> 'HEALTHY'"), "every copy to be in its place")
        assert wiped.copies()
        assert sum(cluster.figure("RowsWritten")) > 0

        # No cache can stand in for a file now, and the disk that was wiped must make up for two others.
        for node in [cluster, *cluster.workers]:
            node.kill()
        for node in [cluster, wiped, killed]:
            node.start()
        cluster.wait_for([wiped, killed])
        traffic.ask(sql := cluster.client(database="db"))
        assert sql("SELECT count(*), sum(n) FROM numbers") == [(NUMBERS, sum(range(NUMBERS)))]
        assert "panicked" not in cluster.log() + "".join(worker.log() for worker in cluster.workers)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
