"""Hydrofoil and Trino, through Trino's protocol with the same clients.

A view hit is `api_query`'s call: Hydrofoil gets the whole query, and Trino only the look-up, on a sorted precomputed
table. A large result is a million rows of `lineitem`, with all 16 columns. Both are timed with Trino's Python client,
and with a thin one that lets the server set the pace. Answers are checked against DuckDB's.
"""

import argparse
import http.client
import json
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import trino.dbapi

from api_query import BASE, LOOKUP, QUERY, SORT_KEY, build_view, milliseconds, shuffled_calls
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
from harness import flight
from harness.answers import Rows, assert_same_rows
from harness.metastore import Metastore
from harness.server import directory_catalog
from harness.tpch import DemoLake
from harness.waiting import LOOPBACK

EVERYTHING = "SELECT * FROM result"
HIT, THIN_HIT = "View hit, Python client", "View hit, thin client"
ROWS, THIN_ROWS, FLIGHT = "Large result, Python client", "Large result, thin client", "Large result, Flight SQL"
# Hydrofoil's case, Trino's, and the least that their ratio should be.
TARGETS = [
    (HIT, HIT, 50),
    (THIN_HIT, THIN_HIT, 50),
    (ROWS, ROWS, 2),
    (THIN_ROWS, THIN_ROWS, 2),
    (FLIGHT, THIN_ROWS, 10),
]


class ThinClient:
    """Follows `nextUri` and parses nothing else."""

    def __init__(self, port: int, catalog: str, schema: str) -> None:
        self.connection = http.client.HTTPConnection(LOOPBACK, port)
        self.headers = {"X-Trino-User": "bench", "X-Trino-Catalog": catalog, "X-Trino-Schema": schema}
        self.headers["User-Agent"] = "hydrofoil/bench"

    def pages(self, query: str) -> Iterator[bytes]:
        self.connection.request("POST", "/v1/statement", query.encode(), self.headers)
        while True:
            yield (page := self.connection.getresponse().read())
            # It comes before the rows or after them.
            if not (following := re.search(rb'"nextUri":"([^"]+)', page[:1024] + page[-16384:])):
                return
            self.connection.request("GET", urlsplit(following[1].decode()).path, headers=self.headers)

    def fetch(self, query: str) -> list[bytes]:
        return list(self.pages(query))


class Benchmark:
    def __init__(self, options: argparse.Namespace, lake: DemoLake, home: Path) -> None:
        self.options, self.lake, self.home = options, lake, home
        self.calls = shuffled_calls()[: options.calls]
        self.seconds: dict[str, dict[str, float]] = {"Hydrofoil": {}, "Trino": {}}
        with lake.open_duckdb() as oracle:
            oracle.execute(f"CREATE TABLE base AS {BASE} ORDER BY {SORT_KEY}")
            self.answers = {call: oracle.execute(call.fill(LOOKUP)).fetchall() for call in self.calls}
            self.rows: pa.Table = oracle.sql(f"FROM lineitem LIMIT {options.rows}").to_arrow_table()
            for name, rows in {"base": oracle.sql("FROM base").to_arrow_table(), "result": self.rows}.items():
                (home / "db" / name).mkdir(parents=True)
                pq.write_table(rows, home / "db" / name / "0.parquet", row_group_size=128 << 10)
        self.keys = sorted(keys_of(self.rows))

    def run_hydrofoil(self) -> None:
        with new_server(self.options) as server:
            build_view(server, directory_catalog(self.lake.warehouse.as_uri()))
            server.client().create_catalog("files", directory_catalog(self.home.as_uri()))
            self.measure_hits("Hydrofoil", (server.http_port, "lake", "tpch"), QUERY, self.options.calls)
            self.measure_rows("Hydrofoil", (server.http_port, "files", "db"))
            with flight.connect(server) as connection, connection.cursor() as cursor:

                def fetch() -> Any:
                    cursor.execute("SELECT * FROM files.db.result")
                    return cursor.fetch_arrow_table()

                table = self.measure("Hydrofoil", FLIGHT, fetch)
                self.check(FLIGHT, keys_of(table))

    def run_trino(self) -> None:
        with new_services(self.options) as services:
            metastore = Metastore(services.address("metastore"))
            metastore.create_database("db", (self.home / "db").as_uri())
            for folder in (self.home / "db").iterdir():
                metastore.create_hive_table(
                    "db", folder.name, folder.as_uri(), pq.read_schema(folder / "0.parquet"), []
                )
            open_trino(services, "db")
            place = (services.port("trino"), "hive", "db")
            self.measure_hits("Trino", place, LOOKUP, self.options.slow_calls)
            self.measure_rows("Trino", place)

    def measure_hits(self, engine: str, place: tuple[int, str, str], template: str, count: int) -> None:
        cursor, thin, calls = python_cursor(*place), ThinClient(*place), self.calls[:count]
        for call in calls:
            rows = cursor.execute(call.fill(template)).fetchall()
            assert_same_rows(list(map(tuple, rows)), self.answers[call], f"{engine}: {call}", ordered=True)
        clients: dict[str, Callable[[str], object]] = {
            HIT: lambda query: cursor.execute(query).fetchall(),
            THIN_HIT: thin.fetch,
        }
        for case, run in clients.items():
            self.note(engine, case, [timed(run, call.fill(template))[0] for call in calls])

    def measure_rows(self, engine: str, place: tuple[int, str, str]) -> None:
        thin = ThinClient(*place)
        pages = self.measure(engine, THIN_ROWS, lambda: thin.fetch(EVERYTHING))
        self.check(engine, ((row[0], row[-1]) for page in pages for row in json.loads(page).get("data", [])))
        # It would spend most of its time making decimals and dates.
        cursor = python_cursor(*place, legacy_primitive_types=True)
        seconds, count = timed(lambda: sum(1 for _ in iter(cursor.execute(EVERYTHING).fetchone, None)))
        if count != len(self.rows):
            raise AssertionError(f"{engine} gave {count} rows")
        self.note(engine, ROWS, [seconds])

    def measure(self, engine: str, case: str, fetch: Callable[[], Any]) -> Any:
        """The result of the run that is not timed."""
        result = fetch()
        self.note(engine, case, [timed(fetch)[0] for _ in range(self.options.runs)])
        return result

    def note(self, engine: str, case: str, seconds: list[float]) -> None:
        self.seconds[engine][case] = statistics.median(seconds)
        progress(f"{engine}, {case}: {milliseconds(self.seconds[engine][case])} ms")

    def check(self, what: str, keys: Iterator[Any]) -> None:
        found: Rows = sorted(keys)
        if found != self.keys:
            raise AssertionError(f"{what} gave other rows than DuckDB")

    def report(self) -> None:
        def row(ours: str, theirs: str, target: int) -> list[str]:
            times = [self.seconds["Hydrofoil"].get(ours), self.seconds["Trino"].get(theirs)]
            ratio = f"{times[1] / times[0]:,.1f}" if times[0] and times[1] else ""
            return [ours, *(milliseconds(time) if time else "" for time in times), ratio, str(target)]

        print_conditions(self.lake.scale, ["Trino 434", f"{len(self.rows):,} rows"])
        print("Flight SQL is compared with the thin client on Trino.")
        print_table(["Median", "Hydrofoil, ms", "Trino, ms", "Ratio", "Target"], (row(*target) for target in TARGETS))


def keys_of(table: Any) -> Iterator[Any]:
    return zip(table["l_orderkey"].to_pylist(), table["l_comment"].to_pylist(), strict=True)


def python_cursor(port: int, catalog: str, schema: str, **options: object) -> Any:
    connect: Any = trino.dbapi.connect
    return connect(LOOPBACK, port, user="bench", catalog=catalog, schema=schema, timezone="UTC", **options).cursor()


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil", "trino"], scale=1)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3, help="timed large results, after one that is not")
    parser.add_argument("--calls", type=int, default=500, help="timed view hits, after as many untimed")
    parser.add_argument("--slow-calls", type=int, default=15, help="the same on Trino")
    options = parser.parse_args()
    lake = prepare_lake(options)
    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        benchmark = Benchmark(options, lake, Path(scratch).resolve())
        if "hydrofoil" in options.engines:
            benchmark.run_hydrofoil()
        if "trino" in options.engines:
            benchmark.run_trino()
    benchmark.report()


if __name__ == "__main__":
    main()
