"""The view of api_query after 1% of its tables' rows change: its refresh against a full one, and queries before it.

Spark changes `lineitem`, an Iceberg table, and delta-rs `orders`. New orders copy the dates of old ones, so they touch
groups all over the view. After each refresh, the view's totals are checked against DuckDB's.
"""

import argparse
import statistics
import tempfile
from datetime import date
from pathlib import Path

import deltalake
import duckdb
from pyspark.sql import SparkSession

import copies
import deleted_lakes
from api_query import BASE, QUERY, SORT_KEY
from common import new_server, option_parser, prepare_lake, print_conditions, print_table, progress, timed
from harness.answers import assert_same_rows
from harness.server import Client, directory_catalog
from harness.tpch import DemoLake

VIEW = "default_catalog.marts.shipping"
LINES = "iceberg.tpch.lineitem"
TOTALS = "SELECT c_nationkey, l_shipmode, count(*), sum(revenue), sum(line_count) FROM {} GROUP BY 1, 2"

# With the least that full ÷ actual should be at scale 10.
CASES = {
    "unchanged": ("Nothing changed", 1),
    "append": ("1% new orders and their lines", 20),
    "range": ("1% of lines in a key range deleted, by delete files", 10),
    "range-rewritten": ("1% of lines in a key range deleted, by rewriting files", 1),
    "scattered": ("1% of lines deleted from every file, by delete files", 1),
    "scattered-rewritten": ("1% of lines deleted from every file, by rewriting files", 1),
}


class Tables:
    """The lake's tables, and the same rows in DuckDB."""

    def __init__(self, lake: DemoLake, folder: Path, spark: SparkSession, oracle: duckdb.DuckDBPyConnection) -> None:
        self.folder = folder
        self.spark = spark
        self.oracle = oracle
        self.changes = 0
        [(self.last_key,)] = oracle.execute("SELECT max(o_orderkey) FROM orders").fetchall()
        for table in ["customer", "orders"]:
            (folder / table).mkdir(parents=True)
            copies.link(copies.plain_files(lake, table), folder / table)
        deltalake.convert_to_deltalake(folder / "orders")
        source = f"parquet.`{copies.copy(lake, 'plain') / 'lineitem'}`"
        spark.sql(f"CREATE TABLE {LINES} USING iceberg AS SELECT * FROM {source} WHERE false")
        spark.sql(f"CALL iceberg.system.add_files('tpch.lineitem', '{source}')")
        for table in ["orders", "lineitem"]:
            oracle.execute(f"ALTER VIEW {table} RENAME TO {table}_0; CREATE VIEW {table} AS FROM {table}_0")
        self.rows = {"orders": "FROM orders_0", "lineitem": "FROM lineitem_0"}

    def change(self, case: str) -> None:
        """Each change is to rows that no earlier one has touched."""
        self.changes += 1
        first = 10 * self.changes * self.last_key // 100
        keys = f"BETWEEN {first} AND {first + self.last_key // 100}"
        if case == "append":
            self.append(keys)
        elif case != "unchanged":
            mode = "copy-on-write" if case.endswith("rewritten") else "merge-on-read"
            condition = f"l_orderkey {keys}" if case.startswith("range") else f"l_partkey % 100 = {self.changes}"
            self.spark.sql(f"ALTER TABLE {LINES} SET TBLPROPERTIES ('write.delete.mode' = '{mode}')")
            self.spark.sql(f"DELETE FROM {LINES} WHERE {condition}")
            self.rows["lineitem"] = f"FROM ({self.rows['lineitem']}) WHERE NOT ({condition})"
        for table, rows in self.rows.items():
            self.oracle.execute(f"CREATE OR REPLACE VIEW {table} AS {rows}")

    def append(self, keys: str) -> None:
        new = {}
        for table, key in [("orders", "o_orderkey"), ("lineitem", "l_orderkey")]:
            moved = f"{key} + {self.changes * self.last_key} AS {key}"
            new[table] = f"SELECT * REPLACE ({moved}) FROM {table}_0 WHERE {key} {keys}"
            self.rows[table] = f"FROM ({self.rows[table]}) UNION ALL {new[table]}"
        orders = self.oracle.sql(new["orders"]).to_arrow_table()
        deltalake.write_deltalake(self.folder / "orders", orders, mode="append")
        staged = self.folder.parent / f"lines-{self.changes}.parquet"
        self.oracle.execute(f"COPY ({new['lineitem']}) TO '{staged}'")
        self.spark.sql(f"INSERT INTO {LINES} SELECT * FROM parquet.`{staged}`")


def refresh(sql: Client, clause: str = "") -> float:
    return timed(sql, f"REFRESH MATERIALIZED VIEW {VIEW} {clause} WITH SYNC MODE")[0]


def measure_refresh(sql: Client, tables: Tables, case: str) -> list[str]:
    tables.change(case)
    mode = sql(f"EXPLAIN REFRESH MATERIALIZED VIEW {VIEW}")[0][0] if case == "unchanged" else None
    seconds = refresh(sql)
    mode = mode or sql.value("SELECT LAST_EXECUTED_REFRESH_MODE FROM information_schema.materialized_views")
    assert_same_rows(sql(TOTALS.format(VIEW)), tables.oracle.execute(TOTALS.format(f"({BASE})")).fetchall(), case)
    # It also leaves the next case a view that no delta has touched.
    full = refresh(sql, "FORCE")
    title, target = CASES[case]
    progress(f"{title}: {mode} in {seconds:.3f} s, against {full:.2f} s")
    return [title, mode.removeprefix("Mode: "), f"{seconds:.3f}", f"{full:.2f}", f"{full / seconds:.1f}", str(target)]


def measure_stale_queries(sql: Client, tables: Tables, calls: int) -> list[list[str]]:
    tables.change("append")
    days = [f"DATE '{date(1995, month, day)}'" for month in (3, 9) for day in (1, 28)]
    queries = [QUERY.format(nation, *days[2 * (nation % 2) :][:2]) for nation in range(5)]
    answers = [tables.oracle.execute(query).fetchall() for query in queries]

    def run(count: int) -> list[float]:
        results = [timed(sql, queries[call % len(queries)]) for call in range(count)]
        for call, (_, rows) in enumerate(results):
            assert_same_rows(rows, answers[call % len(queries)], queries[call % len(queries)], ordered=True)
        return [seconds for seconds, _ in results]

    first, *later = run(1 + calls)
    if not sql.uses_view(queries[0]):
        raise AssertionError(f"the view is not used: {sql.text(f'TRACE REASON MV {queries[0]}')}")
    sql("SET enable_materialized_view_rewrite = false")
    base = statistics.median(run(2 * len(queries))[len(queries) :])
    sql("SET enable_materialized_view_rewrite = true")
    stale = statistics.median(later)
    return [
        ["On the base tables, median", f"{1000 * base:.1f}", "", ""],
        ["On the stale view, first", f"{1000 * first:.1f}", f"{base / first:.2f}", ""],
        ["On the stale view, median", f"{1000 * stale:.3f}", f"{base / stale:.0f}", "20"],
    ]


def run_all(options: argparse.Namespace, lake: DemoLake, warehouse: Path) -> None:
    spark = deleted_lakes._spark(warehouse, is_hudi=False)
    with spark, lake.open_duckdb() as oracle, new_server(options) as server:
        tables = Tables(lake, warehouse / "tpch", spark, oracle)
        sql = server.client()
        sql("CREATE DATABASE marts")
        sql.create_catalog("lake", directory_catalog(warehouse.as_uri()))
        sql("USE lake.tpch")
        sql(f"CREATE MATERIALIZED VIEW {VIEW} ORDER BY ({SORT_KEY}) REFRESH DEFERRED MANUAL AS {BASE}")
        progress(f"First build: {refresh(sql):.2f} s")
        refreshes = [measure_refresh(sql, tables, case) for case in options.cases]
        queries = measure_stale_queries(sql, tables, options.calls)
    print_conditions(lake.scale, ["One run of each refresh; the full one follows it, with warm caches"])
    print_table(["Change", "Mode", "Refresh, s", "Full, s", "Ratio", "Target at scale 10"], refreshes)
    print_table(["Query after the append", "ms", "Ratio", "Target at scale 10"], queries)


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil"])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES), help="the changes to make")
    parser.add_argument("--calls", type=int, default=1000, help="timed calls on the stale view")
    options = parser.parse_args()
    lake = prepare_lake(options)
    with tempfile.TemporaryDirectory(dir=options.data) as warehouse:
        run_all(options, lake, Path(warehouse).resolve())


if __name__ == "__main__":
    main()
