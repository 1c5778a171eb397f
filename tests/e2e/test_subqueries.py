"""Correlated subqueries of every form agree with DuckDB."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import tpcds
from harness.answers import assert_same_rows, open_duckdb
from harness.server import Server, directory_catalog

TABLES = {
    "t": {"k": [1, 1, 2, 3, 4, None, None, 7], "x": [10, 20, None, 30, 10, 40, None, 5]},
    "u": {"k": [1, 1, 2, 2, 3, None, 9], "y": [10, 15, None, 30, 30, 40, 5]},
    "v": {"k": [1, 2, 4, None], "z": [10, 30, None, 40]},
}

VALUES = [
    "(SELECT z FROM v WHERE v.k = t.k)",
    "(SELECT z FROM v WHERE v.k + 1 = t.k * 1)",
    "(SELECT y FROM u WHERE u.k = t.k ORDER BY y DESC LIMIT 1)",
    "(SELECT y FROM u WHERE u.k <= t.k ORDER BY y LIMIT 1 OFFSET 2)",
    "(SELECT count(*) FROM u WHERE u.k < t.k)",
    "(SELECT count(y) + t.x FROM u WHERE u.k = t.k)",
    "(SELECT count(DISTINCT y) FROM u WHERE u.k IS NOT DISTINCT FROM t.k)",
    "(SELECT approx_count_distinct(y) FROM u WHERE u.k = t.k)",
    "(SELECT count(*) FROM u WHERE t.k IS NULL)",
    "(SELECT sum(y * t.x) FROM u WHERE u.k = t.k OR u.y = t.x)",
    "(SELECT count(*) FROM u WHERE u.k = t.k HAVING count(*) < t.k)",
    "(SELECT t.x + 1)",
    "(SELECT max(n) FROM (SELECT count(*) AS n FROM u WHERE u.k <> t.k GROUP BY y) g)",
    "(SELECT min(n) FROM (SELECT count(*) AS n FROM u WHERE u.k = t.k) g)",
    "(SELECT sum(y) FROM (SELECT y FROM u WHERE u.k = t.k UNION ALL SELECT z FROM v WHERE v.k > t.k) w)",
    "(SELECT count(*) FROM (SELECT y FROM u WHERE u.k >= t.k UNION SELECT z FROM v) w)",
    "(SELECT count(*) FROM (SELECT y FROM u WHERE u.k >= t.k EXCEPT SELECT z FROM v WHERE v.k = t.k) w)",
    "(SELECT count(*) FROM (SELECT y FROM u INTERSECT SELECT z FROM v WHERE v.k <= t.k) w)",
    "(SELECT max(r) FROM (SELECT rank() OVER (ORDER BY y) AS r FROM u WHERE u.k <= t.k) w)",
    "(SELECT count(z) FROM u LEFT JOIN (SELECT * FROM v WHERE v.k = t.k) w ON y = z)",
    "(SELECT count(*) FROM u WHERE u.k = t.k AND EXISTS (SELECT 1 FROM v WHERE z = y AND v.k = t.k))",
    "(SELECT sum((SELECT count(*) FROM v WHERE z > y AND v.k <> t.k)) FROM u)",
    "(SELECT max(y) FROM u WHERE y > (SELECT min(z) FROM v WHERE v.k = t.k))",
]
CONDITIONS = [
    "EXISTS (SELECT 1 FROM u WHERE u.k > t.k)",
    "EXISTS (SELECT count(*) FROM u WHERE u.k = t.k)",
    "EXISTS (SELECT 1 FROM u WHERE u.k = t.k LIMIT 1 OFFSET 1)",
    "EXISTS (SELECT y FROM u WHERE u.k <= t.k GROUP BY y HAVING count(*) > 1)",
    "EXISTS (SELECT 1 FROM u WHERE u.k = t.k UNION ALL SELECT 1 FROM v WHERE z = t.x)",
    "EXISTS (SELECT 1 FROM u WHERE NOT EXISTS (SELECT 1 FROM v WHERE v.k = u.k AND z <> t.x) AND u.k = 2)",
    "x IN (SELECT y FROM u WHERE u.k >= t.k)",
    "x IN (SELECT y FROM u WHERE u.k >= t.k ORDER BY y LIMIT 2)",
    "x IN (SELECT y + t.k - 1 FROM u)",
    "k IN (SELECT count(*) FROM u WHERE u.k < t.k)",
    "x > ANY (SELECT y FROM u WHERE u.k = t.k)",
    "x >= ALL (SELECT y FROM u WHERE u.k = t.k)",
    "x = ALL (SELECT y FROM u WHERE u.k = 3)",
    "x <> ALL (SELECT y FROM u WHERE y > 10)",
    "x = SOME (SELECT y FROM u)",
]
QUERIES = [
    *(f"SELECT k, x, {value} FROM t" for value in VALUES + CONDITIONS),
    *(f"SELECT k, x FROM t WHERE {value} > 1" for value in VALUES),
    *(f"SELECT k, x FROM t WHERE {start}({test})" for test in CONDITIONS for start in ("", "NOT ", "k = 7 OR ")),
    "SELECT t.k, y FROM t LEFT JOIN u ON t.k = u.k AND EXISTS (SELECT 1 FROM v WHERE z = y)",
    "SELECT t.k, y FROM t LEFT JOIN u ON t.k = u.k AND EXISTS (SELECT 1 FROM v WHERE z = x)",
    "SELECT t.k, y FROM t JOIN u ON y = (SELECT max(z) FROM v WHERE v.k <= t.k)",
    "SELECT t.k, y FROM u RIGHT JOIN t ON t.k = u.k AND y IN (SELECT z FROM v)",
    "SELECT t.k, y FROM t, LATERAL (SELECT y FROM u WHERE u.k >= t.k ORDER BY y DESC LIMIT 2) w",
    "SELECT t.k, n FROM t, LATERAL (SELECT count(*) AS n FROM u WHERE u.k = t.k) w",
    "SELECT t.k, y FROM t LEFT JOIN LATERAL (SELECT y FROM u WHERE u.k = t.k UNION SELECT x) w ON y > 10",
    "SELECT a, b FROM t, LATERAL (SELECT x + 1 AS a) p, LATERAL (SELECT a + t.k AS b) q",
    "SELECT sum((SELECT count(*) FROM u WHERE u.k < t.k)), count(CASE WHEN x IN (SELECT y FROM u) THEN 1 END) FROM t",
    "SELECT (SELECT max(y) FROM u WHERE u.k = t.k) AS m, count(*) FROM t GROUP BY 1",
    "SELECT k, max(x) IN (SELECT y FROM u), (SELECT count(*) FROM u WHERE u.k < t.k) FROM t GROUP BY k",
    "SELECT k, (SELECT count(*) FROM u WHERE u.k < w.k) FROM (SELECT k FROM t ORDER BY k DESC LIMIT 3) w",
    "SELECT k, x FROM t WHERE (k, x) IN (SELECT k, y FROM u)",
]
# DuckDB takes two NULLs in a row for equal, or cannot run the first of each pair.
EQUIVALENTS = {
    "SELECT k, x FROM t WHERE (k, x) IN (SELECT k, y FROM u WHERE y > t.k * 9)": (
        "SELECT k, x FROM t WHERE (k, x) IN (SELECT k, y FROM u) AND x > k * 9"
    ),
    "SELECT k, x FROM t WHERE (k, x) NOT IN (SELECT k, y FROM u)": (
        "SELECT k, x FROM t WHERE NOT EXISTS (SELECT 1 FROM u WHERE (u.k = t.k AND y = x) IS NOT FALSE)"
    ),
    "SELECT k, x, (k, x) IN (SELECT k, y FROM u) FROM t": (
        "SELECT k, x, (SELECT CASE max(coalesce((u.k = t.k AND y = x)::INT * 2, 1)) WHEN 2 THEN 1 WHEN 0 THEN 0 END"
        " FROM u) FROM t"
    ),
    "SELECT t.k, y FROM t LEFT JOIN u ON t.k = u.k AND EXISTS (SELECT 1 FROM v WHERE z = y AND z >= x)": (
        "SELECT t.k, y FROM t LEFT JOIN u ON t.k = u.k AND y >= x AND y IN (10, 30, 40)"
    ),
    "SELECT k, (SELECT count(*) FROM (SELECT y FROM u WHERE u.k = t.k) p FULL JOIN v ON y = z) FROM t": (
        "SELECT k, 4 + (SELECT count(*) FROM u WHERE u.k = t.k AND coalesce(y, 0) NOT IN (10, 30, 40)) FROM t"
    ),
}
QUERIES = {query: query for query in QUERIES} | EQUIVALENTS


@pytest.fixture(scope="module")
def engines(binary, tmp_path_factory):
    folder = tmp_path_factory.mktemp("subqueries")
    with Server(binary, folder / "server") as server, open_duckdb() as duckdb:
        duckdb.execute(tpcds.DUCKDB_SETTINGS)
        for name, columns in TABLES.items():
            file = folder / "lake/db" / name / "rows.parquet"
            file.parent.mkdir(parents=True)
            pq.write_table(pa.table(columns), file)
            duckdb.read_parquet(str(file)).create_view(name)
        sql = server.client()
        sql.create_catalog("lake", directory_catalog((folder / "lake").as_uri()))
        sql("USE lake.db")
        yield sql, duckdb


@pytest.mark.parametrize("query", QUERIES)
def test_answer_is_duckdbs(engines, query):
    sql, duckdb = engines
    expected = duckdb.execute(QUERIES[query]).fetchall()
    for disabled in ("", "small_plans"):
        sql(f"SET disabled_optimizations = '{disabled}'")
        assert_same_rows(sql(query), expected, query)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT (SELECT y FROM u WHERE u.k < t.k) FROM t", "a subquery used as a value returned"),
        ("SELECT (SELECT y FROM u WHERE u.k = t.k LIMIT 2) FROM t", "returned 2 rows"),
        ("SELECT (SELECT sum(x) FROM u) FROM t", "only an outer query's columns"),
        ("SELECT 1 FROM t WHERE (k, x) IN (SELECT k FROM u)", "must return 2"),
        ("SELECT 1 FROM t FULL JOIN u ON EXISTS (SELECT 1 FROM v WHERE z = x)", "FULL JOIN"),
        ("SELECT 1 FROM t RIGHT JOIN LATERAL (SELECT x) w ON true", "unknown column `x`"),
        ("SELECT max(x), (SELECT 1 FROM u WHERE EXISTS (SELECT 1 FROM v WHERE z = x)) FROM t", "several values"),
    ],
)
def test_refusal_names_its_cause(engines, query, message):
    assert message in engines[0].error(query)


def test_rows_that_could_differ_are_computed_once(engines):
    query = "SELECT r, (SELECT count(*) FROM u WHERE u.k < w.r + 100) FROM (SELECT rand() AS r FROM t) w"
    assert [count for _, count in engines[0](query)] == [6] * 8


def test_views_stay_out_of_the_way(engines):
    sql, duckdb = engines
    query = "SELECT k, (SELECT count(*) FROM u WHERE u.k < t.k) AS n FROM t"
    sql("CREATE DATABASE default_catalog.own")
    sql(f"CREATE MATERIALIZED VIEW default_catalog.own.whole REFRESH DEFERRED MANUAL AS {query}")
    sql("REFRESH MATERIALIZED VIEW default_catalog.own.whole WITH SYNC MODE")
    assert_same_rows(sql("SELECT * FROM default_catalog.own.whole"), duckdb.execute(query).fetchall(), query)
    sql("DROP MATERIALIZED VIEW default_catalog.own.whole")
    sql("CREATE MATERIALIZED VIEW default_catalog.own.copy REFRESH DEFERRED MANUAL AS SELECT k, y FROM u")
    sql("REFRESH MATERIALIZED VIEW default_catalog.own.copy WITH SYNC MODE")
    assert_same_rows(sql(query), duckdb.execute(query).fetchall(), query)
    sql("DROP MATERIALIZED VIEW default_catalog.own.copy")
