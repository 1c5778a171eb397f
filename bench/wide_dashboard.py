"""A dashboard on a primary-key table of orders with 30 dimensions and 10 metrics, at rest and during upserts.

The table has a million rows for each unit of scale. Upserts replace random rows of the whole table, in batches, at a
steady rate. No view is used. Answers are checked against DuckDB's, before the upserts and after them.
"""

import argparse
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb

from common import Answers, Run, new_server, option_parser, print_conditions, print_table, progress, timed
from harness.answers import assert_same_rows, open_duckdb
from harness.server import Client
from native import copy_table, duckdb_database, own_database

# How many values each dimension has. Those with an even number are texts.
DIMENSIONS = [3, 5, 8, 12, 25, 31, 50, 100, 200, 1000, 4, 7, 10, 20, 40] * 2
BATCH_ROWS = 10_000
BATCHES = 200

TILES = {
    "Totals": "SELECT count(*), " + ", ".join(f"sum(m{number})" for number in range(10)) + " FROM orders",
    "Daily trend": "SELECT day, count(*), sum(m0), sum(m1) FROM orders WHERE day >= DATE '2024-10-01' GROUP BY 1",
    "Two dimensions": "SELECT d2, d4, sum(m0), avg(m2), max(m3) FROM orders GROUP BY 1, 2",
    "Filtered": """SELECT d6, sum(m0), sum(m4), count(*) FROM orders
        WHERE d0 = 'value 1' AND d1 IN (1, 2) AND day BETWEEN DATE '2024-03-01' AND DATE '2024-08-31' GROUP BY 1""",
    "Drill-down": """SELECT d7, d12, sum(m5), sum(m6) FROM orders
        WHERE d4 = 'value 7' AND d16 = 'value 2' AND d13 < 10 GROUP BY 1, 2""",
    "Top ten": "SELECT d9, sum(m0) AS total FROM orders WHERE d10 <> 'value 0' GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 10",
    "Shares": """SELECT d18, sum(CASE WHEN d15 = 0 THEN m7 ELSE 0 END), sum(CASE WHEN d15 = 1 THEN m8 ELSE 0 END)
        FROM orders GROUP BY 1""",
    "Distinct": "SELECT d26, count(DISTINCT d24) FROM orders WHERE day >= DATE '2024-12-01' GROUP BY 1",
    "Largest": "SELECT id, day, d8, d22, m0, m9 FROM orders WHERE d3 = 5 ORDER BY m0 DESC, id LIMIT 20",
}


def columns(rows: int, seed: str) -> str:
    """Of the row `id`. Its day is fixed, and the rest depends on `seed`."""
    items = ["id", f"DATE '2024-01-01' + CAST(id * 366 // {rows} AS INTEGER) AS day"]
    for number, count in enumerate(DIMENSIONS):
        value = f"CAST(hash(id * 64 + {number} + {seed} * {64 * rows}) % {count} AS INTEGER)"
        items.append(f"{value} AS d{number}" if number % 2 else f"'value ' || {value} AS d{number}")
    for number in range(10):
        value = f"CAST(hash(id * 64 + {32 + number} + {seed} * {64 * rows}) % 100000 AS INTEGER)"
        items.append(f"{value} AS m{number}" if number % 2 else f"CAST({value} * 0.01 AS DECIMAL(12, 2)) AS m{number}")
    return ", ".join(items)


def write_lake(warehouse: Path, rows: int) -> None:
    for table in ("orders", "changes"):
        (warehouse / "shop" / table).mkdir(parents=True)
    changed = f"""SELECT DISTINCT range // {BATCH_ROWS} AS batch, CAST(hash(range) % {rows} AS BIGINT) AS id
        FROM range({BATCHES * BATCH_ROWS})"""
    with open_duckdb() as connection:
        orders = f"SELECT {columns(rows, '0::BIGINT')} FROM range({rows}) t(id)"
        connection.execute(f"COPY ({orders}) TO '{warehouse}/shop/orders/0.parquet'")
        changes = f"SELECT batch, {columns(rows, '(batch + 1)')} FROM ({changed})"
        connection.execute(f"COPY ({changes}) TO '{warehouse}/shop/changes' (FORMAT parquet, PARTITION_BY batch)")


def medians(engine: str, run: Run, runs: int, answers: Answers | None) -> list[float]:
    seconds: list[list[float]] = [[] for _ in TILES]
    for _ in range(runs):
        for number, (tile, query) in enumerate(TILES.items()):
            elapsed, rows = timed(run, query)
            seconds[number].append(elapsed)
            if answers:
                assert_same_rows(rows, answers[number], f"{engine} on {tile}")
    progress(f"{engine}: {sum(map(statistics.median, seconds)):.3f} s")
    return [statistics.median(times) for times in seconds]


def upsert(sql: Client, rate: int, stop: threading.Event) -> tuple[int, float]:
    """Returns the batches written, and the rows a second."""
    names = ", ".join(row[0] for row in sql("DESC orders"))
    start, batches = time.perf_counter(), 0
    while not stop.wait(start + batches * BATCH_ROWS / rate - time.perf_counter()):
        sql(f"INSERT INTO orders SELECT {names} FROM lake.shop.changes WHERE batch = {batches % BATCHES}")
        batches += 1
    return batches, batches * BATCH_ROWS / (time.perf_counter() - start)


def answers_of(connection: duckdb.DuckDBPyConnection) -> Answers:
    return {number: connection.execute(query).fetchall() for number, query in enumerate(TILES.values())}


def measure(options: argparse.Namespace, warehouse: Path) -> tuple[dict[str, list[float]], float]:
    """Each case's seconds for each tile, and the rate that the upserts reached."""
    results = {}
    with duckdb_database(options) as connection, new_server(options) as server:
        connection.execute(f"CREATE TABLE orders AS FROM '{warehouse}/shop/orders/0.parquet'; CHECKPOINT")
        answers = answers_of(connection)
        results["DuckDB"] = medians("DuckDB", lambda query: connection.execute(query).fetchall(), options.runs, answers)

        sql = own_database(server, warehouse)
        copy_table(sql, "lake.shop.orders", "orders", "PRIMARY KEY (id) DISTRIBUTED BY HASH (id)")
        # As DuckDB has had its checkpoint. Otherwise "at rest" would be beside the merges that follow a load.
        sql("ALTER TABLE orders COMPACT")
        medians("Warm-up", sql, 2, answers)
        results["Hydrofoil"] = medians("Hydrofoil", sql, options.runs, answers)
        with ThreadPoolExecutor() as pool:
            stop = threading.Event()
            upserts = pool.submit(upsert, server.client(database="own"), options.rate, stop)
            try:
                rounds = max(options.runs, round(options.seconds / sum(results["Hydrofoil"])))
                results["During upserts"] = medians("During upserts", sql, rounds, None)
            finally:
                stop.set()
            batches, rate = upserts.result()

        written = (
            f"(SELECT * FROM '{warehouse}/shop/changes/*/*.parquet', range({batches}) WHERE range % {BATCHES} = batch)"
        )
        connection.execute(f"""CREATE TEMP TABLE latest AS SELECT * EXCLUDE (batch, range) FROM {written}
            QUALIFY row_number() OVER (PARTITION BY id ORDER BY range DESC) = 1""")
        connection.execute("DELETE FROM orders WHERE id IN (SELECT id FROM latest); INSERT INTO orders FROM latest")
        medians("After upserts", sql, 1, answers_of(connection))
    return results, rate


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil"])
    parser.add_argument("--runs", type=int, default=7, help="how many runs of each tile the median is taken of")
    parser.add_argument("--rate", type=int, default=10_000, help="upserted rows a second")
    parser.add_argument("--seconds", type=float, default=30, help="about how long the upserts go on")
    options = parser.parse_args()
    rows = int(options.scale * 1e6)
    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        write_lake(Path(scratch).resolve(), rows)
        results, rate = measure(options, Path(scratch).resolve())

    print_conditions(options.scale, [f"DuckDB {duckdb.__version__}"], f"{rows:,} orders,")
    totals = {case: sum(seconds) for case, seconds in results.items()}
    tiles = [[tile, *(f"{1000 * times[at]:.1f}" for times in results.values())] for at, tile in enumerate(TILES)]
    print_table(["Median, ms", *results], [*tiles, ["Total", *(f"{1000 * total:.1f}" for total in totals.values())]])
    ratios = [("Hydrofoil", "DuckDB", 1), ("During upserts", "Hydrofoil", 1.5)]
    print_table(
        [f"With {rate:,.0f} upserts a second", "Ratio", "Target"],
        ([f"{own} ÷ {other}", f"{totals[own] / totals[other]:.2f}", f"at most {most}"] for own, other, most in ratios),
    )


if __name__ == "__main__":
    main()
