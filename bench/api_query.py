"""An API's query over three joined tables, with another nation and month on every call.

Hydrofoil is given the query unchanged, and a materialized view of its CTE. Times are those that a Python client
sees, from sending a call to holding its rows. Each answer is checked against DuckDB's.
"""

import argparse
import random
import statistics
from collections.abc import Callable, Sequence
from datetime import date
from typing import Any, NamedTuple

import duckdb
import mysql.connector  # Its C extension cannot be loaded after pyarrow.

from common import (
    new_server,
    new_services,
    open_trino,
    option_parser,
    prepare_lake,
    print_conditions,
    print_table,
    progress,
    timed,
)
from harness.answers import Rows, assert_same_rows
from harness.metastore import Metastore
from harness.server import Server, directory_catalog, metastore_catalog
from harness.services import Services
from harness.tpch import DemoLake

BASE = """SELECT c_nationkey, c_mktsegment, l_shipmode, l_shipdate,
    sum(l_extendedprice * (1 - l_discount)) AS revenue, count(*) AS line_count
FROM lineitem JOIN orders ON l_orderkey = o_orderkey JOIN customer ON o_custkey = c_custkey GROUP BY 1, 2, 3, 4"""
LOOKUP = """SELECT l_shipmode, sum(revenue), sum(line_count) FROM base
WHERE c_nationkey = {} AND c_mktsegment = 'BUILDING' AND l_shipmode IN ('AIR', 'RAIL', 'SHIP')
    AND l_shipdate BETWEEN {} AND {} GROUP BY 1 ORDER BY 1"""
QUERY = f"WITH base AS ({BASE})\n{LOOKUP}"
SORT_KEY = "c_nationkey, c_mktsegment, l_shipdate"

DUCKDB_TABLE = "DuckDB in-process, sorted precomputed table"
TRINO = "Trino, metastore"
DIRECTORY = "Hydrofoil, directory"
METASTORE = "Hydrofoil, metastore"
BOUNDED = "Hydrofoil, metastore, metadata_staleness 1 s"

# The slower case, the faster case, and the least that their ratio should be at scale 10.
TARGETS = [(DUCKDB_TABLE, DIRECTORY, 1), (TRINO, METASTORE, 500), (TRINO, BOUNDED, 2500)]


class Call(NamedTuple):
    nation: int
    first_day: date
    last_day: date

    def fill(self, template: str) -> str:
        return template.format(self.nation, f"DATE '{self.first_day}'", f"DATE '{self.last_day}'")


def shuffled_calls() -> list[Call]:
    calls = [
        Call(nation, date(year, month, 1), date(year, month, 28))
        for nation in range(25)
        for year in range(1992, 1999)
        for month in range(1, 13)
        if (1992, 3) <= (year, month) <= (1998, 8)
    ]
    random.Random(0).shuffle(calls)
    return calls


def build_view(server: Server, catalog: dict[str, str]) -> float:
    """The seconds that its refresh takes."""
    sql = server.client()
    sql("CREATE DATABASE marts")
    sql.create_catalog("lake", catalog)
    sql("USE lake.tpch")
    view = "default_catalog.marts.shipping"
    sql(f"CREATE MATERIALIZED VIEW {view} ORDER BY ({SORT_KEY}) REFRESH DEFERRED MANUAL AS {BASE}")
    seconds, _ = timed(sql, f"REFRESH MATERIALIZED VIEW {view} WITH SYNC MODE")
    if not sql.uses_view(query := shuffled_calls()[0].fill(QUERY)):
        raise AssertionError(f"the view is not used: {sql.text(f'TRACE REASON MV {query}')}")
    return seconds


class Benchmark:
    def __init__(self, options: argparse.Namespace, lake: DemoLake, services: Services) -> None:
        self.options = options
        self.lake = lake
        self.services = services
        self.calls = shuffled_calls()
        self.answers: dict[Call, Rows] = {}
        self.seconds: dict[str, list[float]] = {}
        self.build_seconds: dict[str, float] = {}
        self.versions = [f"DuckDB {duckdb.__version__}"]

    def run_duckdb(self) -> None:
        """Always runs far enough to give the answers."""
        with self.lake.open_duckdb() as connection:

            def run(query: str) -> Rows:
                return connection.execute(query).fetchall()

            self.build_seconds[DUCKDB_TABLE], _ = timed(run, f"CREATE TABLE base AS {BASE} ORDER BY {SORT_KEY}")
            self.answers = {call: run(call.fill(LOOKUP)) for call in self.calls}
            if "duckdb" in self.options.engines:
                self.measure_fast(DUCKDB_TABLE, lambda call: run(call.fill(LOOKUP)))
                run(f"PREPARE lookup AS {LOOKUP.format('$1', '$2', '$3')}")
                self.measure_fast(
                    f"{DUCKDB_TABLE}, prepared", lambda call: run(call.fill("EXECUTE lookup({}, {}, {})"))
                )
                self.measure_slow("DuckDB in-process, Parquet files", lambda call: run(call.fill(QUERY)))

    def run_hydrofoil(self) -> None:
        with new_server(self.options) as server:
            self.build_seconds[DIRECTORY] = build_view(server, directory_catalog(self.lake.warehouse.as_uri()))
            self.measure_clients(server, DIRECTORY, "DEFAULT")
            sql = server.client(database="lake.tpch")
            sql("SET enable_materialized_view_rewrite = false")
            self.measure_slow(f"{DIRECTORY}, without the view", lambda call: sql(call.fill(QUERY)))
        with new_server(self.options) as server:
            self.build_seconds[METASTORE] = build_view(server, metastore_catalog(self.services.address("metastore")))
            self.measure_clients(server, METASTORE, "DEFAULT")
            self.measure_clients(server, BOUNDED, "'1s'")

    def run_trino(self) -> None:
        run = open_trino(self.services, "tpch")
        self.versions.append(f"Trino {run('SELECT version()')[0][0]}")
        self.measure_slow(TRINO, lambda call: run(call.fill(QUERY)))
        self.services.stop(["trino"])

    def measure_clients(self, server: Server, case: str, staleness: str) -> None:
        setting = f"SET metadata_staleness = {staleness}"
        address = {"host": server.host, "port": server.mysql_port, "user": "root", "database": "lake.tpch"}
        with mysql.connector.connect(**address, use_pure=False, autocommit=True) as connection:
            text, prepared = connection.cursor(), connection.cursor(prepared=True)
            text.execute(setting)

            def fetch(cursor: Any, *arguments: object) -> Rows:
                cursor.execute(*arguments)
                rows: Rows = cursor.fetchall()
                return rows

            statement = QUERY.format("?", "?", "?")
            self.measure_fast(case, lambda call: fetch(text, call.fill(QUERY)))
            self.measure_fast(f"{case}, prepared", lambda call: fetch(prepared, statement, tuple(call)))
        sql = server.client(database="lake.tpch", init_command=setting)
        self.measure_fast(f"{case}, PyMySQL", lambda call: sql(call.fill(QUERY)))

    def measure_fast(self, case: str, run: Callable[[Call], Rows]) -> None:
        self.measure(case, run, self.options.calls // 2, self.options.calls)

    def measure_slow(self, case: str, run: Callable[[Call], Rows]) -> None:
        self.measure(case, run, self.options.slow_calls, self.options.slow_calls)

    def measure(self, case: str, run: Callable[[Call], Rows], warm_ups: int, count: int) -> None:
        calls = [self.calls[number % len(self.calls)] for number in range(warm_ups + count)]
        results = [timed(run, call) for call in calls]
        for call, (_, rows) in zip(calls, results, strict=True):
            assert_same_rows(rows, self.answers[call], f"{case}: {call}", ordered=True)
        self.seconds[case] = [seconds for seconds, _ in results[warm_ups:]]
        progress(f"{case}: {milliseconds(statistics.median(self.seconds[case]))} ms")

    def report(self) -> None:
        medians = {case: statistics.median(seconds) for case, seconds in self.seconds.items()}
        print_conditions(self.lake.scale, self.versions)
        print("Unless a row says otherwise, Hydrofoil is sent text by the C extension of MySQL Connector/Python.")
        print_table(
            ["Case", "Calls", "Median, ms", "p99, ms"],
            ([case, str(len(times)), milliseconds(medians[case]), p99(times)] for case, times in self.seconds.items()),
        )
        print_table(
            ["Medians", "Ratio", "Target at scale 10"],
            (
                [f"{slower} ÷ {faster}", f"{medians[slower] / medians[faster]:,.2f}", f"{target:,}"]
                for slower, faster, target in TARGETS
                if slower in medians and faster in medians
            ),
        )
        print_table(["Build", "Seconds"], ([case, f"{seconds:.2f}"] for case, seconds in self.build_seconds.items()))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{3 if seconds < 0.1 else 0}f}"


def p99(seconds: Sequence[float]) -> str:
    return milliseconds(statistics.quantiles(seconds, n=100)[-1]) if len(seconds) >= 100 else ""


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil", "duckdb", "trino"])
    parser.add_argument(
        "--calls", type=int, default=4000, help="timed calls on stored rows, after half as many untimed"
    )
    parser.add_argument("--slow-calls", type=int, default=5, help="timed calls on the lake, after as many untimed")
    options = parser.parse_args()
    lake = prepare_lake(options)
    with new_services(options) as services:
        lake.register(Metastore(services.address("metastore")))
        benchmark = Benchmark(options, lake, services)
        benchmark.run_duckdb()
        if "hydrofoil" in options.engines:
            benchmark.run_hydrofoil()
        if "trino" in options.engines:
            benchmark.run_trino()
    benchmark.report()


if __name__ == "__main__":
    main()
