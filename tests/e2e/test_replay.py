"""`hydrofoil replay`. A second Hydrofoil, with other rows, stands in for the baseline."""

import json
import os
import re
import subprocess

import pytest

from harness.server import Server
from harness.waiting import free_port

LOG = """-- The same on both.
SELECT count(*) FROM t;
SELECT sum(x) FROM t WHERE id < 3; -- Only its last digit differs.
(SELECT id FROM t);
SELECT s FROM t
WHERE id = 3;
SELECT id FROM t ORDER BY rank;
SELECT rank FROM t WHERE id = 2;
SELECT * FROM only_there;
SELECT * FROM nowhere;
DELETE FROM t WHERE id = 1;
WITH gone AS (SELECT 1 AS id) DELETE FROM t WHERE id IN (SELECT id FROM gone);
DROP TABLE t
"""


@pytest.fixture
def baseline(binary, shop, tmp_path):
    shop("CREATE TABLE t (id INT, x DOUBLE, s STRING, `rank` BIGINT)")
    shop("INSERT INTO t VALUES (1, 0.3, 'a', 3), (2, 0, 'b', 2), (3, 1, 'here', 1)")
    with Server(binary, tmp_path / "baseline") as baseline:
        sql = baseline.client()
        for statement in [
            "CREATE DATABASE shop",
            "USE shop",
            "CREATE TABLE t (id INT, x DOUBLE, s STRING, `rank` INT)",
            "INSERT INTO t VALUES (1, 0.1, 'a', 1), (2, 0.2, 'b', 2), (3, 1, 'there', 3)",
            "CREATE TABLE only_there (id INT)",
        ]:
            sql(statement)
        for client in (shop, sql):
            client("CREATE VIEW slow AS SELECT sleep(1) AS slept")
            client("CREATE VIEW endless AS SELECT sleep(60) AS slept")
        yield baseline


@pytest.fixture
def replay(binary, server, baseline, tmp_path):
    def replay(log, *options, port=baseline.http_port, **environment):
        (tmp_path / "log").write_text(log)
        places = [
            "--baseline",
            f"http://{baseline.host}:{port}",
            "--server",
            f"http://{server.host}:{server.http_port}",
        ]
        command = [binary, "replay", tmp_path / "log", *places, *options]
        return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})

    return replay


def counts(done):
    return {name: int(count) for name, count in re.findall(r"^(\w[^\n]*?)  +([1-9]\d*)$", done.stdout, re.M)}


def test_each_kind_of_difference_is_reported_and_nothing_is_written(replay, baseline):
    done = replay(LOG, "--schema", "shop", "--concurrency", "3")
    assert counts(done) == {
        "Same answer": 3,
        "Same rows in another order": 1,
        "Different columns": 1,
        "Different rows": 1,
        "Failed on Hydrofoil only": 1,
        "Failed on both": 1,
        "Skipped, not a query": 3,
    }
    assert 'line 5: Hydrofoil has a row ["here"], not ["there"]\n    SELECT s FROM t WHERE id = 3\n' in done.stdout
    assert "line 8: Hydrofoil has a column `rank bigint`, not `rank integer`" in done.stdout
    assert (done.returncode, "3 of 8 queries" in done.stderr) == (1, True)
    assert baseline.client().value("SELECT count(*) FROM shop.t") == 3


def test_json_lines_latencies_and_limits(replay):
    events = [{"query": "SELECT id FROM t;", "schema": "shop"}] * 98
    events += [{"metadata": {"query": "SELECT * FROM slow"}, "context": {"schema": "shop"}}] * 2
    done = replay("\n".join(map(json.dumps, events)), "--max-rows", "2", "-c", "4", "--presto")
    assert (done.returncode, counts(done)) == (0, {"Same answer": 2, "Same number of rows, over --max-rows": 98})
    for server in ["Presto", "Hydrofoil"]:
        average, p90, p99 = map(float, re.search(rf"^{server} +(.*)$", done.stdout, re.M)[1].split())
        assert max(average, p90) < 1000 <= p99
        assert average >= 20
    assert "no answer within 1 seconds" in replay("SELECT * FROM shop.endless", "--timeout", "1").stdout


def test_a_wrong_address_password_or_log_is_one_error(replay, baseline):
    assert "cannot query http://127.0.0.1" in replay("SELECT 1", port=free_port()).stderr
    assert "line 2 of the log is not JSON" in replay('{"query": "SELECT 1"}\nSELECT 2').stderr
    assert "holds no query" in replay("SHOW TABLES").stderr
    baseline.client()("SET PASSWORD = 'secret'")
    assert "TRINO_PASSWORD" in replay("SELECT 1").stderr
    assert replay("SELECT 1", "--baseline-user", "root", TRINO_PASSWORD="secret").returncode == 0
