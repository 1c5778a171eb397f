"""The choices that the optimiser makes, on the demo's TPC-H lake, and TPC-DS against DuckDB."""

import random
import re

import pytest

from harness import tpcds, tpch
from harness.answers import assert_same_rows, open_duckdb
from harness.server import Server, directory_catalog

REVENUE = """
    WITH revenue AS (
        SELECT l_suppkey AS supplier, l_linenumber AS line, sum(l_extendedprice) AS total, count(*) AS n
        FROM lineitem JOIN orders ON l_orderkey = o_orderkey GROUP BY 1, 2)"""


@pytest.fixture(scope="module")
def server(binary, demo_lake, tmp_path_factory):
    with Server(binary, tmp_path_factory.mktemp("optimizer")) as server:
        server.client().create_catalog("lake", directory_catalog(demo_lake.warehouse.as_uri()))
        yield server


@pytest.fixture
def sql(server):
    sql = server.client(database="lake.tpch")
    # These tables are too small for any rewrite to be worth its planning.
    sql("SET disabled_optimizations = 'small_plans'")
    return sql


@pytest.fixture(scope="module")
def duckdb(demo_lake):
    with demo_lake.open_duckdb() as duckdb:
        yield duckdb


def shape(sql, query):
    """The joins and the tables, each join before its two sides."""
    return re.findall(r"type=\w+|TABLE: \w+", sql.text(f"EXPLAIN {query}"))


def tables(sql, query):
    return sorted(re.findall(r"TABLE: (\w+)", sql.text(f"EXPLAIN {query}")))


@pytest.mark.parametrize("number", [2, 3, 5, 7, 8, 9, 10, 18, 21])
def test_the_order_of_from_does_not_matter(sql, demo_lake, number):
    query, chance = tpch.queries(demo_lake.scale)[number], random.Random(number)
    shuffled = {tpch.with_shuffled_tables(query, chance) for _ in range(4)} - {query}
    assert shuffled
    for other in shuffled:
        assert shape(sql, other) == shape(sql, query), other


def test_a_cte_is_computed_once_for_readers_with_other_filters_and_columns(sql, duckdb):
    query = f"""{REVENUE} SELECT supplier, total FROM revenue WHERE line < 6
        UNION ALL SELECT supplier, n FROM revenue WHERE line > 1"""
    assert tables(sql, query) == ["lineitem", "orders"]
    assert_same_rows(sql(query), duckdb.execute(query).fetchall(), query)
    sql("SET disabled_optimizations = 'small_plans,shared_subplans'")
    assert tables(sql, query) == ["lineitem", "lineitem", "orders", "orders"]


def test_a_cte_is_computed_again_where_run_time_filters_leave_little_of_it(sql):
    query = """WITH r AS (SELECT l_suppkey AS k, l_comment, sum(l_tax) AS total FROM lineitem GROUP BY 1, 2)
        SELECT total FROM r JOIN supplier ON k = s_suppkey WHERE s_name = 'Supplier#000000001'
        UNION ALL SELECT total FROM r JOIN nation ON k = n_nationkey WHERE n_name = 'PERU'"""
    assert tables(sql, query).count("lineitem") == 2


def test_random_values_are_not_shared(sql):
    query = "WITH r AS (SELECT sum(rand()) AS x FROM lineitem) SELECT a.x = b.x FROM r a, r b"
    assert sql.value(query) == 0


def test_orders_are_counted_before_they_are_joined(sql, duckdb):
    query = "SELECT c_name, count(o_orderkey) FROM customer LEFT JOIN orders ON c_custkey = o_custkey GROUP BY c_name"
    assert sql.text(f"EXPLAIN {query}").count("Group:") == 2
    assert_same_rows(sql(query), duckdb.execute(query).fetchall(), query)


def test_analyze_counts_every_column(server, sql):
    assert sql("ANALYZE TABLE orders") == [("lake.tpch.orders", "analyze", "status", "OK")]
    server.restart()
    sql = server.client(database="lake.tpch")
    # Planning then reads no rows of the table, only the bounds in its footers.
    query = "SELECT count(*) FROM orders a JOIN orders b ON a.o_clerk = b.o_clerk AND a.o_comment = b.o_comment"
    used = "SELECT * FROM information_schema.data_cache"
    before = sql(used)[0][2]
    sql(f"EXPLAIN {query}")
    added_bytes = sql(used)[0][2] - before
    assert added_bytes < sql.value("SELECT count(*) FROM orders")
    assert "unknown table" in sql.error("ANALYZE TABLE ordres")


def test_tpcds_agrees_with_duckdb(server, tmp_path):
    lake, sql = tpcds.Lake.generate(tmp_path, 0.01), server.client()
    sql.create_catalog("retail", directory_catalog(tmp_path.as_uri()))
    for statement in ("USE retail.tpcds", tpcds.SETTINGS, "SET disabled_optimizations = 'small_plans'"):
        sql(statement)
    with lake.open_duckdb() as duckdb:
        for number, query in tpcds.queries().items():
            assert_same_rows(sql(query), duckdb.execute(query).fetchall(), f"Q{number}")


def test_a_calendar_joined_to_a_filtered_copy_is_estimated_as_filtered(server, tmp_path):
    tables = {
        "days": "SELECT range AS day, range // 7 AS week, range // 365 AS year FROM range(70000)",
        "stock": "SELECT 36000 + range // 500 * 7 AS day, range % 500 AS item FROM range(130000)",
    }
    with open_duckdb() as duckdb:
        for name, rows in tables.items():
            (tmp_path / "shop" / name).mkdir(parents=True)
            duckdb.execute(f"COPY ({rows}) TO '{tmp_path}/shop/{name}/0.parquet'")
    sql = server.client()
    sql.create_catalog("weekly", directory_catalog(tmp_path.as_uri()))
    sql("USE weekly.shop")
    plan = sql.text("""EXPLAIN ANALYZE SELECT max(item + a.day) FROM days a, days b, stock
        WHERE a.year = 100 AND a.week = b.week AND b.day = stock.day""")
    top_join = next(line for line in plan.splitlines() if "Join:" in line)
    rows, estimate = (int(figure.replace(",", "")) for figure in top_join.split()[:2])
    # Too low an estimate would put this join, which multiplies the stock, before others.
    assert rows / 2 < estimate < rows * 5, plan
