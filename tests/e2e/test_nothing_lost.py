"""Every acknowledged write survives kill -9 and a full disk, and no other is half there."""

import http.client
import os
import random
import shlex
import shutil
import signal
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pymysql
import pytest
from pymysql.constants import CR

from harness.loading import Loader
from harness.server import Server
from harness.waiting import wait_until

KILLS = int(os.environ.get("HYDROFOIL_KILLS", "4"))
LOST_CONNECTION = (OSError, http.client.HTTPException)


class Writer:
    """Write number n has the label NAME-n, and `rows` is what the table holds after those that have been committed."""

    def __init__(self):
        self.name = type(self).__name__.lower()
        self.committed = 0
        self.rows = {}

    def label(self):
        return f"{self.name}-{self.committed}"

    def advance(self):
        self.apply(self.committed)
        self.committed += 1

    def until_killed(self, load):
        try:
            while True:
                self.write(load, self.committed)
                self.advance()
        except LOST_CONNECTION:
            pass

    def recover(self, load):
        if load.state(self.label()) == "VISIBLE":
            self.advance()

    def check(self, sql):
        stored = sql(f"SELECT k, v FROM {self.name}")
        assert sorted(stored) == sorted(self.rows.items()), f"{self.name} after {self.committed} writes"


class Events(Writer):
    TABLE = "(n INT, i INT) DUPLICATE KEY (n) DISTRIBUTED BY HASH (i) BUCKETS 2"

    def write(self, load, n):
        load.ok(self.name, "".join(f"{n}\t{i}\n" for i in range(100)), label=self.label())

    def apply(self, n):
        self.rows[n] = sum(range(100))

    def check(self, sql):
        assert dict(sql("SELECT n, sum(i) FROM events GROUP BY n")) == self.rows


class Orders(Writer):
    TABLE = "(k INT, v INT) PRIMARY KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 2"

    def changes(self, n):
        chance = random.Random(n)
        return [(chance.randrange(2000), chance.random() < 0.2) for _ in range(100)]

    def write(self, load, n):
        body = "".join(f"{key}\t{n}\t{is_delete:d}\n" for key, is_delete in self.changes(n))
        load.ok(self.name, body, label=self.label(), columns="k, v, __op")

    def apply(self, n):
        for key, is_delete in self.changes(n):
            self.rows[key] = n
            if is_delete:
                del self.rows[key]


class Totals(Writer):
    """In two phases. A write that is lost or repeated changes the sums for ever."""

    TABLE = "(k INT, v BIGINT SUM) AGGREGATE KEY (k) DISTRIBUTED BY HASH (k) BUCKETS 2"
    prepared = None

    def keys(self, n):
        return random.Random(n).choices(range(500), k=100)

    def write(self, load, n):
        body = "".join(f"{key}\t{n + 1}\n" for key in self.keys(n))
        for verb in ["begin", "load", "prepare", "commit"]:
            reply = load.transaction(verb, self.label(), body if verb == "load" else "", table=self.name)
            assert reply["Status"] == "OK", reply
            if verb == "prepare":
                self.prepared = n

    def apply(self, n):
        for key in self.keys(n):
            self.rows[key] = self.rows.get(key, 0) + n + 1

    def recover(self, load):
        state = load.state(self.label())
        assert state in ("PREPARED", "VISIBLE") or self.prepared != self.committed
        if state == "PREPARED":
            self.check(load.server.client(database="db"))
            assert load.transaction("commit", self.label())["Status"] == "OK"
        super().recover(load)


def alter_until_killed(sql):
    try:
        for column in ["v", "k"] * 100:
            sql(f"ALTER TABLE orders ORDER BY ({column})")
            sql("ALTER TABLE totals COMPACT")
            time.sleep(0.3)
    except pymysql.OperationalError as error:
        if error.args[0] not in (CR.CR_SERVER_GONE_ERROR, CR.CR_SERVER_LOST):
            raise


def test_acknowledged_writes_survive_kill_9(server, sql):
    writers, load, chance = [Events(), Orders(), Totals()], Loader(server, "db"), random.Random(1)
    sql("CREATE DATABASE db")
    for writer in writers:
        sql(f"CREATE TABLE db.{writer.name} {writer.TABLE}")
    for _ in range(KILLS):
        with ThreadPoolExecutor(len(writers) + 1) as pool:
            before = writers[-1].committed
            running = [pool.submit(writer.until_killed, load) for writer in writers]
            running.append(pool.submit(alter_until_killed, server.client(database="db")))
            try:
                wait_until(
                    lambda before=before, last=running[-2]: writers[-1].committed > before or last.done(), "a commit"
                )
                time.sleep(chance.uniform(0, 1.3))
            finally:
                server.kill()
            for future in running:
                future.result()
        server.start()
        for writer in writers:
            writer.recover(load)
            writer.check(server.client(database="db"))
    print({writer.name: writer.committed for writer in writers})
    wait_until(lambda: len(list(server.data_dir.glob("tablets/*/*"))) < 300, "merges, and the end of orphaned files")


def test_a_full_disk_fails_the_write_and_loses_nothing(binary, tmp_path):
    """The server gets a file system of 8 MiB, in a mount namespace of its own."""
    server = Server(tmp_path / "on-a-small-disk", tmp_path / "server")
    server.data_dir.mkdir(parents=True)
    mount = f"mount -t tmpfs -o size=8m tmpfs {shlex.quote(str(server.data_dir))}"
    if subprocess.run(["unshare", "-rm", "sh", "-c", mount], check=False).returncode:
        pytest.skip("this machine allows no mount namespaces")
    start = shlex.quote(f'{mount} && exec "$@"')
    server.binary.write_text(f'#!/bin/sh\nexec unshare -rm sh -c {start} sh {shlex.quote(str(binary))} "$@"\n')
    server.binary.chmod(0o755)
    server.config = "[cache]\ndisk_capacity = 0"
    orders, load, copy = Orders(), Loader(server, "db"), Server(binary, tmp_path / "copy")

    with server:
        inside = Path(f"/proc/{server.process.pid}/root{server.data_dir}")
        sql = server.client()
        for statement in ["CREATE DATABASE db", "USE db", f"CREATE TABLE orders {orders.TABLE}"]:
            sql(statement)
        failures = []
        # With more room each time, the write fails at a later file, and at last in the metadata.
        for pages in range(24):
            with (inside / "filler").open("wb", buffering=0) as filler:
                filler.write(bytes(max(0, shutil.disk_usage(inside).free - pages * 4096)))
            try:
                orders.write(load, orders.committed)
                orders.advance()
            except AssertionError as error:
                failures.append(str(error))
            orders.check(sql)
            (inside / "filler").unlink()
        assert all("free space" in failure for failure in failures), failures
        assert {"metadata database" in failure for failure in failures} == {False, True}
        orders.write(load, orders.committed)
        orders.advance()
        # As kill -9 would leave it.
        server.process.send_signal(signal.SIGSTOP)
        subprocess.run(["cp", "-R", inside, tmp_path / "data"], check=True)

    copy.data_dir = tmp_path / "data"
    with copy:
        orders.check(copy.client(database="db"))


def change_metadata(server, statement):
    server.stop()
    with closing(sqlite3.connect(server.data_dir / "metadata.db")) as database, database:
        return database.execute(statement).fetchall()


def test_labels_expire_after_three_days(server, sql):
    sql("CREATE DATABASE db")
    sql(f"CREATE TABLE db.events {Events.TABLE}")
    load = Loader(server, "db")
    for label in ["old", "older", "recent"]:
        load.ok("events", "1\t1", label=label)
    change_metadata(server, "UPDATE labels SET ended = ended - 3600 * CASE label WHEN 'recent' THEN 71 ELSE 73 END")
    server.start()
    assert load("events", "1\t1", label="recent")["Status"] == "Label Already Exists"
    assert load.state("old") == "UNKNOWN"
    load.ok("events", "1\t1", label="old")
    assert change_metadata(server, "SELECT label FROM labels ORDER BY 1") == [("old",), ("recent",)]


def test_format_1_is_migrated_and_a_later_one_is_refused(binary, tmp_path):
    server = Server(binary, tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "stored/v1", server.data_dir)
    with server:
        assert server.client(password="stored").value("SELECT count(*) FROM db.numbers") == 5000
        assert change_metadata(
            server, "UPDATE store SET format_version = format_version + 1 RETURNING format_version"
        ) == [(4,)]
    with pytest.raises(RuntimeError, match=r"has storage format 4.*upgrade Hydrofoil"):
        server.start()
