"""Several coordinators over a real PostgreSQL, with their tables on a real S3 server."""

import itertools
import json
import random
import signal
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import duckdb
import pymysql
import pytest

from harness import flight
from harness.cluster import Cluster
from harness.loading import Loader
from harness.postgres import PASSWORD, Postgres
from harness.server import create_volume_statement, directory_catalog, node_environment
from harness.trino_protocol import Protocol
from harness.waiting import LOOPBACK, http_get, wait_until
from lakes import Store
from relay import Relay
from test_broker_load import ended, pairs, write
from test_routine_load import Topic, expect
from test_tasks import runs
from test_volumes import local_files, numbers, rows_in, segments_in, total_of

TOTAL = "SELECT count(*), sum(n) FROM db.t"
BY_DELTAS = "REFRESH DEFERRED MANUAL PROPERTIES ('refresh_mode' = 'incremental')"
# The product's bound is 10 seconds. This one leaves room for a debug build on a busy machine.
MOST_RECOVERY_SECONDS = 30
# Two rounds of the collector.
COLLECTION_SECONDS = 4.5


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as postgres:
        yield postgres


@pytest.fixture
def database(postgres, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    return postgres.new_database()


@pytest.fixture
def bucket(services):
    return Store.s3(services.address("s3"))


@pytest.fixture
def start(binary, postgres, database, tmp_path):
    """`start(name)` gives a running coordinator. The first leads."""
    started = []
    with ExitStack() as stack:

        def start(name, url=None):
            config = f'metadata_url = "{url or postgres.url(database)}"'
            started.append(stack.enter_context(Cluster(binary, tmp_path / name, config)))
            return started[-1]

        yield start
    for coordinator in started:
        assert "panicked" not in coordinator.log()
        assert PASSWORD not in coordinator.log()


@pytest.fixture
def pair(start, bucket):
    """The leader and a follower, with the empty table `db.t`."""
    leader, follower = start("first"), start("second")
    create_table(follower.client(), bucket)
    return leader, follower


def create_volume(sql, bucket, more=None):
    sql(create_volume_statement("v", "S3", bucket.url(bucket.root), bucket.for_hydrofoil | (more or {})))
    sql("SET v AS DEFAULT STORAGE VOLUME")


def create_table(sql, bucket, more=None):
    create_volume(sql, bucket, more)
    sql("CREATE DATABASE db")
    sql("CREATE TABLE db.t (n INT) DISTRIBUTED BY HASH (n) BUCKETS 1")


def leader_port(coordinator):
    """`None` while it does not answer, or nobody leads."""
    with suppress(pymysql.MySQLError), closing(coordinator.connect()) as connection, connection.cursor() as cursor:
        cursor.execute("SHOW FRONTENDS WHERE Role = 'LEADER'")
        return next((row[4] for row in cursor), None)


def wait_to_follow(former, leader):
    wait_until(lambda: "starting again, as a follower" in former.log(), "the former leader to start again")
    wait_until(lambda: leader_port(former) == leader.mysql_port, "the former leader to follow")


def curl_load(coordinator, table, body, label):
    """As StarRocks' manual has it. Gives the status, or `None` without a reply."""
    command = ["curl", "--silent", "--noproxy", "*", "--max-time", "20", "--location-trusted", "-u", "root:"]
    command += ["-H", f"label:{label}", "-H", "Expect:100-continue", "-XPUT", "--data-binary", body]
    url = f"http://{LOOPBACK}:{coordinator.http_port}/api/db/{table}/_stream_load"
    reply = subprocess.run([*command, url], capture_output=True, text=True).stdout
    return json.loads(reply)["Status"] if reply.startswith("{") else None


def run(binary, *arguments, **environment):
    command = [binary, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=node_environment() | environment)


def refusal(binary, *arguments, **environment):
    done = run(binary, *arguments, **environment)
    assert done.returncode == 1, done
    return done.stderr


def test_each_coordinator_sees_what_the_other_has_just_acknowledged(pair, bucket):
    clients = [coordinator.client(database="db") for coordinator in pair]
    for count in range(1, 21):
        clients[count % 2](f"INSERT INTO t VALUES ({count})")
        assert [sql(TOTAL) for sql in reversed(clients)] == [total_of(count)] * 2
    on_leader, on_follower = clients

    # The follower has cached plans for these texts.
    for factor in (2, 3):
        on_leader(f"CREATE OR REPLACE VIEW scaled AS SELECT n * {factor} AS n FROM t")
        assert [on_follower.value("SELECT max(n) FROM scaled") for _ in range(2)] == [20 * factor] * 2
    on_leader("DROP VIEW scaled")
    assert "scaled" in on_follower.error("SELECT max(n) FROM scaled")

    on_follower(f"CREATE MATERIALIZED VIEW m {BY_DELTAS} AS SELECT n % 2 AS k, sum(n) AS s FROM t GROUP BY 1")
    assert len(on_follower("REFRESH MATERIALIZED VIEW m WITH SYNC MODE")) == 1
    by_parity = "SELECT n % 2, sum(n) FROM t GROUP BY 1 ORDER BY 1"
    assert on_follower.uses_view(by_parity)
    assert on_follower(by_parity) == [(0, 110), (1, 100)]
    on_leader("INSERT INTO t VALUES (21)")
    assert on_follower.uses_view(by_parity), "a follower brings a stale view up to date by itself"
    assert on_follower(by_parity) == [(0, 110), (1, 121)]
    assert local_files(pair[1])
    on_follower("DROP DATABASE db FORCE")
    wait_until(lambda: not segments_in(bucket), "the files to go, which the follower's caches must not prevent")

    leader, follower = pair
    for coordinator, password in [(follower, "one"), (follower, "two"), (leader, "three")]:
        (on_leader if coordinator is follower else on_follower)(f"SET PASSWORD = '{password}'")
        assert coordinator.client(password=password).value("SELECT 1") == 1
        with pytest.raises(pymysql.OperationalError, match="access denied"):
            coordinator.client()


def test_a_follower_has_the_leader_write_in_the_clients_session(pair, postgres, database, binary, tmp_path):
    leader, follower = pair
    sql = follower.client(database="db")
    roles = {row["QueryPort"]: (row["Role"], row["CurrentConnected"]) for row in sql.records("SHOW FRONTENDS")}
    assert roles == {leader.mysql_port: ("LEADER", "No"), follower.mysql_port: ("FOLLOWER", "Yes")}

    sql("SET @n = 7, time_zone = '+08:00'")
    sql("CREATE TABLE zoned AS SELECT @n AS n, CAST(from_unixtime(0) AS VARCHAR) AS epoch")
    assert leader.client()("SELECT * FROM db.zoned") == [(7, "1970-01-01 08:00:00")]
    assert "unknown table" in sql.error("INSERT INTO missing VALUES (1)")
    sql("BEGIN")
    with sql.connection.cursor() as cursor:
        assert cursor.execute("INSERT INTO t VALUES (1), (2)") == 2
    assert "ROLLBACK undid nothing" in sql.error("ROLLBACK")

    with flight.connect(follower) as connection, connection.cursor() as cursor:
        cursor.executemany("INSERT INTO db.t VALUES (?)", [(3,)])
    assert Protocol(follower.http_port).answer("INSERT INTO db.t VALUES (4)")["updateCount"] == 1
    assert curl_load(follower, "t", "5\n", "five") == "Success"
    assert Loader(follower, "db").request("PUT", "/api/db/t/_stream_load", b"6\n" * 500_000)[0] == 307
    assert Loader(follower, "db", "root:wrong").request("PUT", "/api/db/t/_stream_load", b"6\n")[0] == 401
    assert sql(TOTAL) == total_of(5)

    tables = "SELECT count(*) FROM records WHERE kind = 'table'"
    sql("CREATE TEMPORARY TABLE scratch AS SELECT 1 AS n")
    sql("INSERT INTO scratch VALUES (2)")
    # A shell joins as a follower. Unlike a start as the leader, that leaves temporary tables alone.
    shell = ["sql", "--data-dir", tmp_path / "shell", "--metadata-url", postgres.url(database), "--format", "csv", "-e"]
    assert run(binary, *shell, TOTAL).stdout.splitlines()[-1] == "5,15"
    assert f"--port {leader.mysql_port}" in refusal(binary, *shell, "INSERT INTO db.t VALUES (6)")
    assert sql("SELECT count(*), sum(n) FROM scratch") == total_of(2)
    assert postgres.sql(database, tables) == "3"
    sql.connection.close()
    wait_until(lambda: postgres.sql(database, tables) == "2", "the temporary table to go with its session")

    sql = follower.client(database="db")
    on_disk = "CREATE TABLE own (n INT) PROPERTIES ('storage_volume' = 'builtin_storage_volume')"
    assert "is on one coordinator's disk" in sql.error(on_disk)
    assert "cannot read a LOCAL volume" in sql.error(create_volume_statement("l", "LOCAL", f"file://{tmp_path}/l", {}))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
def test_nothing_is_lost_or_wrong_when_the_leader_goes_under_load(pair, how):
    leader, follower = pair
    sql = follower.client(database="db")
    # Each write is one batch: the rows `batch` and `-batch`. So an answer shows which writes it has, and if whole.
    batches = "SELECT abs(n), count(*), sum(n) FROM t GROUP BY abs(n)"
    sql("CREATE MATERIALIZED VIEW m REFRESH ASYNC AS SELECT abs(n) b, count(*) c, sum(n) s FROM t GROUP BY abs(n)")
    acknowledged, begun, next_batch, done = {}, set(), itertools.count(1), threading.Event()

    def write(send):
        while not done.wait(0.05):
            begun.add(batch := next(next_batch))
            began = time.monotonic()
            if send(batch):
                acknowledged[batch] = (began, time.monotonic())

    inserter = follower.client(database="db")

    def insert(batch):
        with suppress(pymysql.MySQLError):
            inserter(f"INSERT INTO t VALUES ({batch}), (-{batch})")
            return True

    def load(batch):
        return curl_load(follower, "t", f"{batch}\n-{batch}\n", f"batch{batch}") == "Success"

    def check(client):
        before = set(acknowledged)
        rows = client(batches)
        assert {row[1:] for row in rows} <= {(2, 0)}
        assert before <= {row[0] for row in rows} <= begun

    def read():
        own = follower.client(database="db")
        while not done.wait(0.05):
            check(own)

    def acknowledged_since(moment):
        return sorted(ended for began, ended in list(acknowledged.values()) if began > moment)

    with ThreadPoolExecutor() as pool:
        work = [pool.submit(write, insert), pool.submit(write, load), pool.submit(read)]
        try:
            wait_until(lambda: len(acknowledged) >= 10, "writes")
            leader.process.send_signal(how)
            gone = time.monotonic()
            wait_until(lambda: len(acknowledged_since(gone)) >= 5, "writes under the next leader")
            if how == signal.SIGSTOP:
                leader.process.send_signal(signal.SIGCONT)
                wait_to_follow(leader, follower)
            else:
                leader.kill()
                leader.start()
            check(leader.client(database="db"))
        finally:
            done.set()
        for each in work:
            each.result()

    recovery = acknowledged_since(gone)[0] - gone
    print(f"writes were acknowledged again after {recovery:.1f} s")
    assert recovery < MOST_RECOVERY_SECONDS
    assert leader_port(leader) == follower.mysql_port
    sql("SET enable_materialized_view_rewrite = false")
    check(sql)
    rows = sorted(sql(batches))
    wait_until(lambda: sorted(sql("SELECT * FROM m")) == rows, "the next leader to refresh the view")
    unfinished = "SELECT count(*) FROM information_schema.task_runs WHERE STATE IN ('PENDING', 'RUNNING')"
    wait_until(lambda: sql.value(unfinished) == 0, "the last leader's refreshes to be ended")


def test_a_leader_that_is_paused_within_a_commit_neither_commits_nor_deletes(start, postgres, database, bucket):
    with closing(Relay(postgres.port)) as relay, ThreadPoolExecutor() as pool:
        leader, follower = start("first", postgres.url(database, port=relay.port)), start("second")
        sql = follower.client()
        create_table(sql, bucket)
        sql("CREATE TABLE db.keyed (id INT, a INT, b INT) PRIMARY KEY (id) DISTRIBUTED BY HASH (id) BUCKETS 1")
        sql("INSERT INTO db.keyed VALUES (1, 10, 100)")
        for verb, body in [("begin", ""), ("load", "1\t11\n"), ("prepare", "")]:
            reply = Loader(leader, "db").transaction(
                verb, "two_phases", body, table="keyed", partial_update="true", columns="id,a"
            )
            assert reply["Status"] == "OK", reply
        before = segments_in(bucket)

        relay.hold(b'"segments"')
        late = pool.submit(leader.client(read_timeout=60), "INSERT INTO db.t VALUES (1000)")
        assert relay.is_holding.wait(30)
        leader.process.send_signal(signal.SIGSTOP)
        [orphan] = segments_in(bucket) - before
        sql(f"INSERT INTO db.t {numbers(3)}")
        assert Loader(follower, "db").transaction("commit", "two_phases")["Status"] == "OK"

        relay.release()
        leader.process.send_signal(signal.SIGCONT)
        with pytest.raises(pymysql.MySQLError):
            late.result()
        wait_to_follow(leader, follower)
        wait_until(lambda: orphan not in segments_in(bucket), "the next leader to collect the uncommitted file")
        # It has never read these files, so no cache can stand in for them.
        assert leader.client()(TOTAL) == total_of(3)
        assert leader.client()("SELECT * FROM db.keyed") == [(1, 11, 100)]


def test_files_stay_while_a_query_on_another_coordinator_reads_them(start, bucket, s3_relay):
    leader, follower = start("first"), start("second")
    sql = leader.client()
    create_table(sql, bucket, {"aws.s3.endpoint": f"http://{LOOPBACK}:{s3_relay.port}"})
    sql(f"INSERT INTO db.t {numbers(100)}")
    [old] = segments_in(bucket)
    s3_relay.hold(f"GET /{old.removesuffix('parquet')}".encode())
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(follower.client(), TOTAL)
        assert s3_relay.is_holding.wait(30)
        sql(f"INSERT OVERWRITE db.t {numbers(3)}")
        time.sleep(COLLECTION_SECONDS)
        assert old in segments_in(bucket)
        s3_relay.release()
        assert answer.result() == total_of(100)
    wait_until(lambda: old not in segments_in(bucket), "the replaced file to go")
    assert rows_in(bucket) == 3

    assert leader.stop() == 0
    follower.client()("INSERT INTO db.t VALUES (4)")
    assert follower.client()(TOTAL) == total_of(4)
    assert len(follower.client()("SHOW FRONTENDS")) == 1


def test_statements_fail_soon_without_postgres_and_work_once_it_is_back(pair, postgres):
    clients = [coordinator.client() for coordinator in pair]
    outages = [
        (postgres.stop, postgres.start),
        (lambda: postgres.signal(signal.SIGSTOP), lambda: postgres.signal(signal.SIGCONT)),
    ]
    for count, (fail, recover) in enumerate(outages, 1):
        fail()
        try:
            began = time.monotonic()
            with ThreadPoolExecutor() as pool:
                health = pool.submit(http_get, pair[0].http_port, "/api/health")
                errors = list(pool.map(lambda sql: sql.error(TOTAL), clients))
            assert time.monotonic() - began < 15
            assert all("metadata database postgres://" in error and PASSWORD not in error for error in errors), errors
            assert health.result() is None
        finally:
            recover()
        clients[1](f"INSERT INTO db.t VALUES ({count})")
        assert [sql(TOTAL) for sql in clients] == [total_of(count)] * 2


def test_a_commit_that_lands_after_its_sender_gave_up_keeps_its_files(pair, postgres, database):
    leader, follower = pair
    sql = leader.client()
    # Long enough for the leader to give up twice, and for its collector to run.
    slow_commit = """
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(11); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON labels INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION dawdle()
    """
    postgres.sql(database, slow_commit)
    assert "may or may not have taken effect" in sql.error(f"INSERT INTO db.t WITH LABEL late {numbers(3)}")
    wait_until(lambda: postgres.sql(database, "SELECT label FROM labels") == "late", "the commit to land")
    sql("INSERT INTO db.t VALUES (4)")
    assert follower.client()(TOTAL) == total_of(4)


def test_a_follower_that_is_far_behind_loads_everything(pair, postgres, database):
    leader, follower = pair
    sql = follower.client()
    assert sql("SHOW TABLES FROM db") == [("t",)]
    follower.process.send_signal(signal.SIGSTOP)
    leader.client()("ALTER TABLE db.t RENAME renamed")
    # As a thousand further commits would leave it.
    postgres.sql(database, "UPDATE store SET revision = revision + 1001; DELETE FROM changes")
    follower.process.send_signal(signal.SIGCONT)
    assert sql("SHOW TABLES FROM db") == [("renamed",)]


def test_a_follower_passes_on_loads_ids_and_refreshes(pair, binary, tmp_path):
    _, follower = pair
    sql = follower.client(database="db")
    (tmp_path / "rows.csv").write_text("n\n1\n2\n")
    done = run(binary, "load", "--host", LOOPBACK, "--http-port", follower.http_port, "db.t", tmp_path / "rows.csv")
    assert "Loaded 2 rows" in done.stdout, done
    sql("CREATE TABLE ids AS SELECT connection_id() AS id, length(last_query_id()) AS digits")
    assert sql("SELECT * FROM ids") == [(sql("SELECT connection_id()")[0][0], 36)]

    (folder := tmp_path / "lake/db/x").mkdir(parents=True)
    sql.create_catalog("lake", directory_catalog((tmp_path / "lake").as_uri()))
    sql("SET metadata_staleness = 3600")
    for files in (1, 2):
        duckdb.execute(f"COPY (SELECT 1 AS n) TO '{folder}/{files}.parquet'")
        sql("REFRESH EXTERNAL TABLE lake.db.x")
        sql(f"CREATE TABLE copy{files} AS SELECT * FROM lake.db.x")
        assert sql(f"SELECT count(*), (SELECT count(*) FROM lake.db.x) FROM copy{files}") == [(files, files)]


def test_a_lost_temporary_table_does_not_uncover_the_table_that_it_hid(pair):
    leader, follower = pair
    sql = follower.client(database="db")
    sql("INSERT INTO t VALUES (1)")
    sql("CREATE TEMPORARY TABLE t (n INT)")
    leader.kill()
    sql("CREATE TABLE other (n INT)")
    for statement in ["TRUNCATE TABLE t", "DROP TABLE t"] * 2:
        assert "unknown table" in sql.error(statement)
    sql("DROP TEMPORARY TABLE IF EXISTS t")
    assert sql("SELECT n FROM t") == [(1,)]


def test_loads_and_tasks_outlive_their_leader_or_are_ended_by_the_next(pair, kafka, bucket, s3_relay):
    leader, follower = pair
    sql, topic = follower.client(database="db"), Topic(kafka, num_partitions=1)
    for statement in ["CREATE DATABASE shop", "USE shop", *(f"CREATE TABLE {name} (id INT)" for name in "tuv")]:
        sql(statement)
    sql(f"CREATE ROUTINE LOAD shop.job ON t {topic.source()}")
    topic.send(map(str, range(100)))
    expect(sql, range(100))
    sql("SUBMIT TASK ticking SCHEDULE EVERY (INTERVAL 1 SECOND) AS INSERT INTO v VALUES (1)")

    write(bucket, "rows.csv", b"1\n2\n")
    path = f"{bucket.url(bucket.root)}/rows.csv"
    store = pairs(bucket.for_hydrofoil | {"aws.s3.endpoint": f"http://{LOOPBACK}:{s3_relay.port}"})
    load = f'LOAD LABEL shop.once (DATA INFILE ("{path}") INTO TABLE u) WITH BROKER ({store})'
    s3_relay.hold(b"rows.csv")
    sql(load)
    sql(f'SUBMIT TASK held AS INSERT INTO u SELECT * FROM FILES("path" = "{path}", "format" = "csv", {store})')
    assert s3_relay.is_holding.wait(30)
    wait_until(lambda: runs(sql, "held")[0]["STATE"] == "RUNNING", "the task to start")
    topic.send(map(str, range(100, 200)))
    leader.kill()
    s3_relay.release()
    topic.send(map(str, range(200, 300)))

    assert "nothing was loaded" in ended(sql, "once")["ErrorMsg"]
    assert runs(sql, "held")[0]["STATE"] == "FAILED"
    assert sql("SELECT * FROM u") == []
    sql(load)
    assert ended(sql, "once")["State"] == "FINISHED"
    assert sql("SELECT * FROM u ORDER BY id") == [(1,), (2,)]
    expect(sql, range(300))
    ticks = sql.value("SELECT count(*) FROM v")
    wait_until(lambda: sql.value("SELECT count(*) FROM v") > ticks, "the schedule to go on")


def test_a_partition_value_may_be_longer_than_a_key_of_a_b_tree(start, bucket, postgres, database):
    first = start("first")
    create_table(first.client(), bucket)
    first.stop()
    # The indexes that the first coordinators made.
    postgres.sql(
        database,
        """DROP FUNCTION key_digest CASCADE; DROP INDEX records_by_key, documents_by_key;
        ALTER TABLE records ADD PRIMARY KEY (kind, key); ALTER TABLE documents ADD PRIMARY KEY (owner, key)""",
    )
    leader, follower = start("first"), start("second")
    sql, words = leader.client(database="db"), [random.Random(0).randbytes(4000).hex() + end for end in "ab"]
    sql("CREATE TABLE long (word VARCHAR(10000), n INT) PARTITION BY (word)")
    sql("""CREATE MATERIALIZED VIEW m PARTITION BY (word) REFRESH DEFERRED MANUAL
        AS SELECT word, sum(n) AS n FROM long GROUP BY word""")
    for count in (1, 2):
        sql("INSERT INTO long VALUES (%s, 1), (%s, 10)", words)
        sql("REFRESH MATERIALIZED VIEW m WITH SYNC MODE")
        assert follower.client()("SELECT * FROM db.m ORDER BY n") == [(words[0], count), (words[1], 10 * count)]
    assert follower.client()(TOTAL) == [(0, None)]


def test_tables_on_workers_outlive_the_leader(start):
    leader, follower = start("first"), start("second")
    workers = [leader.start_worker("--coordinator", f"{LOOPBACK}:{follower.cluster_port}") for _ in range(3)]
    for coordinator in (leader, follower):
        coordinator.wait_for(workers)
    sql = follower.client()
    sql("CREATE STORAGE VOLUME v TYPE = WORKERS PROPERTIES ('repair_delay' = '0')")
    for statement in ["CREATE DATABASE db PROPERTIES ('storage_volume' = 'v')", "SET distributed_scan_rows = 1"]:
        sql(statement)
    sql(f"CREATE TABLE db.t PRIMARY KEY (n) DISTRIBUTED BY HASH (n) BUCKETS 2 AS {numbers(10)}")
    leader.kill()
    (workers[0].directory / "data/replicas").rename(workers[0].directory / "wiped")
    sql("INSERT INTO db.t SELECT n + 5 FROM db.t")
    assert sql(TOTAL) == total_of(15)
    wait_until(lambda: sum(node["RowsWritten"] for node in follower.nodes().values()) == 10, "workers to write")
    wait_until(lambda: sql.records("SHOW REPLICA HEALTH")[0]["LeastCopies"] == 3, "the next leader to repair")


def test_a_worker_serves_every_coordinator(pair, tmp_path):
    leader, follower = pair
    (folder := tmp_path / "lake/db/t").mkdir(parents=True)
    duckdb.execute(f"COPY (SELECT range + 1 AS n FROM range(1000)) TO '{folder}/1.parquet'")
    leader.client().create_catalog("lake", directory_catalog((tmp_path / "lake").as_uri()))
    worker = leader.start_worker("--coordinator", f"{LOOPBACK}:{follower.cluster_port}")
    for coordinator in (follower, leader):
        coordinator.wait_for([worker])
        sql = coordinator.client()
        sql("SET distributed_scan_rows = 1")
        assert sql("SELECT count(*), sum(n) FROM lake.db.t WHERE n > 0") == total_of(1000)
        wait_until(lambda own=coordinator: own.nodes()[worker.port]["FinishedTasks"], "the worker's task to count")
    worker.signal(signal.SIGTERM)
    assert worker.process.wait(30) == 0


def test_one_command_moves_the_metadata_and_the_old_copy_is_refused(
    binary, start, postgres, database, bucket, tmp_path
):
    url, single = postgres.url(database), Cluster(binary, tmp_path / "first")
    migrate = ["migrate-metadata", "--data-dir", single.data_dir, "--metadata-url", url]
    shell = ["sql", "--data-dir", single.data_dir, "-e", "SELECT 1"]
    with single:
        sql = single.client()
        sql("CREATE DATABASE db")
        sql("CREATE TABLE db.t (n INT) DISTRIBUTED BY HASH (n) BUCKETS 1")
        Loader(single, "db").ok("t", "1\n2\n3\n", label="before")
        sql(f"CREATE MATERIALIZED VIEW db.m {BY_DELTAS} AS SELECT n, count(*) AS c FROM db.t GROUP BY n")
        sql("REFRESH MATERIALIZED VIEW db.m WITH SYNC MODE")
        assert "in use by another Hydrofoil process" in refusal(binary, *migrate)
        single.stop()
        assert "migrate-metadata" in refusal(binary, *shell, "--metadata-url", url)
        message = refusal(binary, *migrate)
        assert all(part in message for part in ["db.t`", "db.m`", 'SET ("storage_volume" = "v")', "COMPACT"]), message

        single.start()
        create_volume(sql := single.client(), bucket)
        sql('ALTER TABLE db.t SET ("storage_volume" = "v")')
        sql("ALTER TABLE db.t COMPACT")
        sql('ALTER MATERIALIZED VIEW db.m SET ("storage_volume" = "v")')
        sql("REFRESH MATERIALIZED VIEW db.m WITH SYNC MODE")
        single.stop()
    moved = run(binary, *migrate)
    assert moved.returncode == 0, moved.stderr
    with closing(sqlite3.connect(single.data_dir / "metadata.db")) as old:
        for table in ("records", "documents", "labels"):
            bodies = f"SELECT {'label' if table == 'labels' else 'body'} FROM {table}"
            expected = sorted(body for (body,) in old.execute(bodies))
            assert expected
            assert sorted(postgres.sql(database, bodies).splitlines()) == expected
    assert "has been moved to PostgreSQL" in refusal(binary, *shell)
    assert "has been moved already" in refusal(binary, *migrate)
    files, copy = segments_in(bucket), postgres.new_database(template=database)

    # A copy of the database takes none of the original's files for its own.
    with_copy = ["sql", "--data-dir", tmp_path / "copy", "--metadata-url", postgres.url(copy), "-e"]
    dropped = run(binary, *with_copy, "DROP DATABASE db FORCE")
    assert dropped.returncode == 0, dropped.stderr
    assert segments_in(bucket) == files

    start("first")
    sql = (follower := start("second")).client()
    assert sql(TOTAL) == total_of(3)
    assert curl_load(follower, "t", "9\n", "before") == "Label Already Exists"
    assert sql.uses_view("SELECT n, count(*) FROM db.t GROUP BY n")
    sql("DROP DATABASE db FORCE")
    wait_until(lambda: not segments_in(bucket), "the files from before the move to be collected")


def test_tls_is_verified_and_the_password_is_never_shown(binary, start, postgres, database, tmp_path):
    verified = postgres.url(database, f"sslmode=verify-full&sslrootcert={postgres.authority}")
    coordinator = start("first", verified)
    coordinator.client()("CREATE DATABASE db")
    encrypted = f"SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE datname = '{database}'"
    assert postgres.sql("postgres", encrypted) == "t"
    coordinator.stop()
    assert "pass its --metadata-url" in refusal(binary, "sql", "--data-dir", coordinator.data_dir, "-e", "SELECT 1")

    shell = ["sql", "--data-dir", tmp_path / "shell", "-e", "SELECT 1", "--metadata-url"]
    for url, password, cause in [
        (postgres.url(database, "sslmode=verify-full"), PASSWORD, "certificate"),
        (verified, "another-secret", "password authentication failed"),
        (verified.replace("@", f":{PASSWORD}@"), PASSWORD, "holds a password"),
        (verified.replace("@", f":1/{PASSWORD}@"), PASSWORD, "cannot be read"),
        (postgres.url(database, "sslmod=require"), PASSWORD, "unknown parameter"),
    ]:
        message = refusal(binary, *shell, url, PGPASSWORD=password, RUST_LOG="trace")
        assert cause in message
        assert password not in message
    assert "add --cluster-port" in refusal(binary, "serve", "--data-dir", tmp_path / "s", "--metadata-url", verified)
