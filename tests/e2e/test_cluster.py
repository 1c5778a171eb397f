"""Three worker processes give the answers that DuckDB gives, and really do the work."""

import os
import re
import subprocess

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import tpcds, tpch
from harness.answers import assert_same_rows
from harness.cluster import Cluster
from harness.server import directory_catalog
from harness.services import S3_SECRET_KEY
from harness.tools import ROOT
from harness.waiting import free_port, wait_until
from lakes import FORMATS


def divide(reference, tables, database):
    """Copies each table into files enough for every worker to get some."""
    for table in tables:
        (database / table).mkdir(parents=True)
        rows = reference.table(table).to_arrow_table()
        for part, batch in enumerate(rows.to_batches(rows.num_rows // 24 + 1)):
            pq.write_table(pa.table(batch), database / table / f"{part}.parquet")


@pytest.fixture(scope="module")
def cluster(binary, demo_lake, tmp_path_factory):
    warehouse = tmp_path_factory.mktemp("divided")
    with demo_lake.open_duckdb() as reference:
        divide(reference, tpch.TABLES, warehouse / "tpch")
    with Cluster(binary, tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_workers(3)
        cluster.client().create_catalog("lake", directory_catalog(warehouse.as_uri()))
        cluster.client()("CREATE DATABASE own")
        yield cluster
    assert "panicked" not in cluster.log() + "".join(worker.log() for worker in cluster.workers)


@pytest.fixture
def sql(cluster):
    sql = cluster.client(database="lake.tpch")
    sql("SET distributed_scan_rows = 1000")
    return sql


def run_on_all_workers(cluster, sql, query):
    before = cluster.figure("FinishedTasks")
    rows = sql(query)
    assert all(after > earlier for after, earlier in zip(cluster.figure("FinishedTasks"), before, strict=True)), query
    return rows


@pytest.mark.parametrize("disabled", ["", "broadcast_joins", "small_plans"])
def test_tpch(cluster, sql, demo_lake, disabled):
    sql(f"SET disabled_optimizations = '{disabled}'")
    before = cluster.figure("RowsRead")
    with demo_lake.open_duckdb() as reference:
        for number, query in tpch.queries(demo_lake.scale).items():
            rows = run_on_all_workers(cluster, sql, query)
            assert_same_rows(rows, reference.execute(query).fetchall(), f"Q{number}", ordered=True)
    assert all(after > earlier + 60_175 for after, earlier in zip(cluster.figure("RowsRead"), before, strict=True))
    wait_until(lambda: not any(cluster.figure("MemReservedBytes")), "workers to free their memory", 10)


def test_tpcds(cluster, sql, tmp_path):
    lake = tpcds.Lake.generate(tmp_path / "whole", 0.01)
    with lake.open_duckdb() as reference:
        tables = [name for (name,) in reference.execute("SHOW TABLES").fetchall()]
        divide(reference, tables, tmp_path / "divided/tpcds")
    sql.create_catalog("retail", directory_catalog((tmp_path / "divided").as_uri()))
    for statement in ("USE retail.tpcds", tpcds.SETTINGS, "SET distributed_scan_rows = 100"):
        sql(statement)
    with lake.open_duckdb() as reference:
        for number, query in tpcds.queries().items():
            assert_same_rows(run_on_all_workers(cluster, sql, query), reference.execute(query).fetchall(), f"Q{number}")


def test_small_queries_stay_on_the_coordinator(cluster):
    sql, query = cluster.client(database="lake.tpch"), "SELECT sum(l_quantity) FROM lineitem"
    assert "Cluster:" not in sql.text(f"EXPLAIN {query}")
    sql("SET distributed_scan_rows = 60175")
    assert "Cluster: warehouse=default_warehouse, workers=3" in sql.text(f"EXPLAIN {query}")


@pytest.mark.parametrize("format", FORMATS)
def test_each_worker_fetches_and_caches_its_own_share_of_a_lake(cluster, sql, new_lake, format):
    lake = new_lake(format, storage="s3")
    lake.create("t", pa.table({"n": range(6000), "part": [n % 60 for n in range(6000)]}), ["part"])
    lake.attach(sql, f"remote_{format}")
    before = cluster.figure("CacheMissBytes")
    lake.check(sql, "SELECT part, sum(n) FROM t GROUP BY 1")
    cold = cluster.figure("CacheMissBytes")
    assert all(after > earlier for after, earlier in zip(cold, before, strict=True))
    plan = sql.text("EXPLAIN ANALYZE SELECT part, sum(n) FROM t GROUP BY 1")
    assert cluster.figure("CacheMissBytes") == cold
    assert sum(map(int, re.findall(r"^Worker .* rows_read=(\d+)", plan, re.MULTILINE))) == 6000
    assert re.search(r"Scan: TABLE: t .*files=60, .*files_read=60, .*rows_read=6000", plan), plan
    assert S3_SECRET_KEY not in plan + cluster.log() + "".join(worker.log() for worker in cluster.workers)


def test_a_joins_filter_reaches_a_scan_in_another_stage(sql):
    query = """SELECT sum(total) FROM nation,
        (SELECT l_suppkey, sum(l_quantity) AS total FROM lineitem GROUP BY 1) totals
        WHERE n_nationkey = l_suppkey AND n_name = 'KENYA'"""
    plan = sql.text(f"EXPLAIN ANALYZE {query}")
    join, exchange, scan = (plan.index(text) for text in ("Join:", "Exchange: shuffle", "TABLE: lineitem"))
    assert join < exchange < scan, plan
    rows = re.search(r"^ *([\d,]+) .*phase=Partial\n.*TABLE: lineitem", plan, re.MULTILINE)
    # Without the filter, each worker would have all 100 suppliers.
    assert int(rows[1].replace(",", "")) <= 3, plan


def test_colocated_tables_are_joined_without_an_exchange(cluster, sql, demo_lake):
    layout = "DISTRIBUTED BY HASH ({}) BUCKETS 24 PROPERTIES ('colocate_with' = 'orders')"
    for table, key in (("orders", "o_orderkey"), ("lineitem", "l_orderkey")):
        sql(f"CREATE TABLE default_catalog.own.{table} {layout.format(key)} AS SELECT * FROM {table}")
    sql("USE default_catalog.own")
    query = """SELECT count(*), count(l_tax), sum(o_totalprice) FROM orders
        LEFT JOIN lineitem ON l_orderkey = o_orderkey AND l_quantity > 45"""
    plan = sql.text(f"EXPLAIN ANALYZE {query}")
    assert "colocate: true" in plan
    assert re.findall(r"Exchange: (\w+)", plan) == ["gather"]
    with demo_lake.open_duckdb() as reference:
        assert_same_rows(run_on_all_workers(cluster, sql, query), reference.execute(query).fetchall(), query)


@pytest.mark.parametrize(
    ("limit", "count"),
    [
        ("5, 18446744073709551615", 14_995),
        ("4294967295 OFFSET 5", 14_995),
        ("4294967296", 15_000),
        ("4294967297, 3", 0),
    ],
)
def test_limits_keep_all_their_bits(sql, limit, count):
    for rest in ("", "WHERE o_orderkey + o_custkey > rand()", "ORDER BY o_orderkey"):
        rows = f"SELECT o_orderkey FROM orders {rest} LIMIT {limit}"
        assert len(sql(rows)) == count
        joined = f"SELECT count(*) FROM ({rows}) some JOIN orders ON some.o_orderkey = orders.o_orderkey"
        assert sql.value(joined) == count


def test_deep_expressions_and_long_joins_reach_workers(cluster, sql, demo_lake):
    terms = " + ".join(f"coalesce(o_custkey, {number})" for number in range(150))
    choices = (
        "".join(f"CASE WHEN o_custkey = {number} THEN {number} ELSE 1 + " for number in range(40)) + "0" + " END" * 40
    )
    joins = " ".join(f"LEFT JOIN nation n{number} ON n{number}.n_nationkey = o_custkey" for number in range(60))
    regions = " + ".join(f"n{number}.n_regionkey" for number in range(60))
    in_lambda = " + ".join(["x"] * 120)
    with demo_lake.open_duckdb() as reference:
        for query in (f"SELECT sum({terms}), sum({choices}) FROM orders", f"SELECT sum({regions}) FROM orders {joins}"):
            assert_same_rows(run_on_all_workers(cluster, sql, query), reference.execute(query).fetchall(), query)
        total = sql.value(f"SELECT sum(array_map(x -> {in_lambda}, [o_custkey])[1]) FROM orders")
        assert (total,) == reference.execute("SELECT 120 * sum(o_custkey) FROM orders").fetchone()


def test_an_error_on_a_worker_is_the_one_that_a_single_node_gives(cluster, sql):
    query = "SELECT sum(l_orderkey * 9223372036854775807) FROM lineitem WHERE l_orderkey = 7"
    alone = cluster.client(database="lake.tpch")
    sql("SET distributed_scan_rows = 0")
    assert "Cluster:" in sql.text(f"EXPLAIN {query}")
    assert sql.error(query) == alone.error(query)


def test_a_timeout_stops_the_tasks_on_every_worker(cluster, sql):
    sql("SET query_timeout = 2")
    endless = "SELECT a.l_comment, count(*) FROM lineitem a, lineitem b WHERE a.l_comment < b.l_comment GROUP BY 1"
    assert "query_timeout" in sql.error(endless)
    wait_until(lambda: not any(cluster.figure("RunningTasks") + cluster.figure("MemReservedBytes")), "idle workers", 5)


def test_workers_spill_within_their_own_budgets(binary, tmp_path):
    (folder := tmp_path / "lake/db/t").mkdir(parents=True)
    for part in range(8):
        rows = f"SELECT range * 8 + {part} AS id, md5(range::VARCHAR) AS text FROM range(50000)"
        duckdb.execute(f"COPY ({rows}) TO '{folder}/{part}.parquet'")
    with Cluster(binary, tmp_path / "cluster") as cluster:
        cluster.add_workers(2, config='query_memory = "16 MiB"')
        sql = cluster.client()
        sql.create_catalog("lake", directory_catalog((tmp_path / "lake").as_uri()))
        sql("SET distributed_scan_rows = 1000")
        query = "SELECT count(*) FROM lake.db.t a JOIN lake.db.t b ON a.id = b.id + 1 AND a.text = b.text"
        assert sql.value(query) == 7 * 50000
        assert re.search(r"[KM]iB +Join:", sql.text(f"EXPLAIN ANALYZE {query}"))
        # No shuffle can serve these, and their build sides are too large to broadcast.
        others = "SELECT concat(text, id) FROM lake.db.t WHERE id > 0"
        assert sql(f"SELECT id FROM lake.db.t WHERE concat(text, id) NOT IN ({others})") == [(0,)]
        on_floats = "FROM lake.db.t a JOIN lake.db.t b ON a.id * 1e0 = b.id * 1e0 AND a.text >= b.text"
        assert sql.value(f"SELECT count(*) {on_floats}") == 400_000


def test_the_example_cluster_runs(binary, tmp_path):
    settings = {"HYDROFOIL": binary, "SCALE": 0.01, "MYSQL_PORT": free_port(), "CLUSTER_PORT": free_port()}
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    command = [ROOT / "examples/cluster.sh", tmp_path]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert "workers=3" in run.stdout
    assert sum(map(int, re.findall(r"Worker .* rows_read=(\d+)", run.stdout))) == 60_175 + 15_000
