"""SUBMIT TASK."""

import subprocess
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

from harness.server import directory_catalog
from harness.tools import ROOT
from harness.waiting import wait_until


def runs(sql, name):
    return sql.records(f"select * from information_schema.task_runs where task_name = '{name}'")


def ended(sql, name):
    """Polls as dbt does, which takes a task without a run for one that is done."""
    return wait_until(lambda: (run := runs(sql, name)[0])["STATE"] in ("SUCCESS", "FAILED") and run, f"task {name}")


def test_a_task_runs_once_in_its_creators_settings(shop, tmp_path):
    shop("SET time_zone = '+08:00'")
    for name, statement in [
        ("3f2a", "create table t as select from_unixtime(0) AS at"),
        ("12e45", "insert into t select 'x';"),
    ]:
        assert shop(f"submit /*+set_var(query_timeout=77)*/ task {name} as {statement}") == [(name, "SUBMITTED")]
        assert ended(shop, name)["STATE"] == "SUCCESS"
    assert shop("SELECT * FROM t ORDER BY at") == [("1970-01-01 08:00:00",), ("x",)]
    assert '"query_timeout":"77"' in runs(shop, "3f2a")[0]["PROPERTIES"]
    assert "exists already" in shop.error("SUBMIT TASK 3f2a AS INSERT INTO t SELECT 1")
    assert "expected INSERT" in shop.error("SUBMIT TASK AS DROP TABLE t")
    assert "user variable" in shop.error("SUBMIT TASK AS INSERT INTO t SELECT @x")

    keys = "'aws.s3.access_key' = 'a', 'aws.s3.secret_key' = 'hidden'"
    files = f"FILES('path' = '{tmp_path}/none', 'format' = 'csv', {keys})"
    [(name, _)] = shop(f"SUBMIT TASK AS INSERT INTO t SELECT * FROM {files}")
    assert "no file matches" in ended(shop, name)["ERROR_MESSAGE"]
    assert "hidden" not in shop.text("SELECT * FROM information_schema.tasks") + str(runs(shop, name))
    [(quoted, _)] = shop(f"SUBMIT TASK AS INSERT INTO t SELECT * FROM {files.replace('FILES', '`files`')}")
    assert "hidden" not in str(ended(shop, quoted)) + shop.text("SELECT * FROM information_schema.tasks")
    shop(f"DROP TASK `{name}`")
    assert runs(shop, name) == []
    assert "unknown task" in shop.error(f"DROP TASK `{name}`")


def test_schedules_survive_a_crash_and_end_with_their_task(server, shop):
    shop("CREATE TABLE t (n INT)")
    for name in ("slow", "dropped"):
        shop(f"SUBMIT TASK {name} AS INSERT INTO t SELECT sleep(600)")
        wait_until(lambda name=name: runs(shop, name)[0]["STATE"] == "RUNNING", "the run to start")
    shop("DROP TASK dropped")
    wait_until(lambda: shop.text("SHOW PROCESSLIST").count("sleep(") == 1, "the dropped task to end")
    shop("SUBMIT TASK tick SCHEDULE EVERY(INTERVAL 1 SECOND) AS INSERT INTO t VALUES (1)")
    shop("SUBMIT TASK later SCHEDULE START('2999-01-01 00:00:00') EVERY(INTERVAL 1 DAY) AS INSERT INTO t VALUES (2)")
    server.kill()
    server.start()
    sql = server.client(database="shop")
    assert "the server stopped" in ended(sql, "slow")["ERROR_MESSAGE"]
    wait_until(lambda: sql.value("SELECT count(*) FROM t") >= 2, "two runs")
    sql("DROP TASK tick")
    assert sql("SELECT DISTINCT n FROM t") == [(1,)]
    assert sql("SELECT task_name FROM information_schema.tasks ORDER BY 1") == [("later",), ("slow",)]


def test_an_embedded_shell_finishes_its_tasks_and_loads(binary, tmp_path):
    (tmp_path / "rows").write_text("2\n")
    script = f"""CREATE DATABASE d; USE d; CREATE TABLE t (n INT); SUBMIT TASK AS INSERT INTO t VALUES (1);
        LOAD LABEL l (DATA INFILE ('{tmp_path}/rows') INTO TABLE t)"""
    for statements in (script, "SELECT sum(n) FROM d.t"):
        done = subprocess.run(
            [binary, "sql", "--format", "csv", "-e", statements], cwd=tmp_path, capture_output=True, check=True
        )
    assert done.stdout.split()[-1] == b"3"


def test_the_reconciliation_example(binary, server, shop, load, tmp_path):
    copy = {
        "id": [1, 2, 3, 5],
        "status": ["paid", "new", None, "new"],
        "amount": [Decimal(1)] * 4,
        "day": [date(2024, 1, 1)] * 4,
    }
    (tmp_path / "lake/shop/orders").mkdir(parents=True)
    pq.write_table(pa.table(copy), tmp_path / "lake/shop/orders/0.parquet")
    shop.create_catalog("lake", directory_catalog((tmp_path / "lake").as_uri()))
    shop("CREATE TABLE orders (id BIGINT, status STRING, amount DECIMAL(12, 2), day DATE) PRIMARY KEY (id)")
    load.ok(
        "orders",
        "1,paid,1,2024-01-01\n2,paid,1,2024-01-01\n3,\\N,1,2024-01-01\n4,new,1,2024-01-01\n6,new,1,2999-01-01",
        column_separator=",",
    )

    def run(script):
        subprocess.run([binary, "sql", "--port", str(server.mysql_port), "-e", script], check=True, capture_output=True)

    nightly = (ROOT / "examples/reconcile.sql").read_text()
    run(nightly)
    assert shop("SELECT schedule FROM information_schema.tasks") == [('PERIODICAL CRON "30 2 * * *"',)]
    shop("DROP TASK reconcile_orders")
    run(nightly.replace("'30 2 * * *'", "'* * * * * *'"))
    wait_until(lambda: sum(run["FINISH_TIME"] is not None for run in runs(shop, "reconcile_orders")) >= 2, "two nights")
    differences = shop("SELECT id, problem FROM order_differences ORDER BY id")
    assert differences == [(2, "differs"), (4, "missing in the lake"), (5, "only in the lake")], runs(
        shop, "reconcile_orders"
    )
