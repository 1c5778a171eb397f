"""What the benchmarks share: options, data, timing and the report."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import duckdb
import mysql.connector
import trino.dbapi
import trino.exceptions

from harness.answers import Rows, assert_same_rows
from harness.server import Server
from harness.services import Services
from harness.tools import CACHE, hydrofoil_binary
from harness.tpch import TABLES, DemoLake
from harness.waiting import LOOPBACK, wait_until

P = ParamSpec("P")
T = TypeVar("T")
Run = Callable[[str], Rows]
Answers = Mapping[int, Rows]

NO_DECODED_CACHE = "[cache]\ndecoded_capacity = 0"


def option_parser(description: str | None, engines: Sequence[str], scale: float = 10) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--scale", type=float, default=scale, help="the scale factor")
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines, help="the engines to run")
    parser.add_argument("--binary", type=Path, help="the binary to run, in place of HYDROFOIL_BIN or the release build")
    parser.add_argument("--data", type=Path, default=CACHE / "bench", help="where lakes are kept between runs")
    return parser


def binary(options: argparse.Namespace) -> Path:
    return Path(options.binary or hydrofoil_binary("release")).resolve()


def prepare_lake(options: argparse.Namespace) -> DemoLake:
    lake = DemoLake.generate(binary(options), options.data.resolve() / f"scale-{options.scale:g}", options.scale)
    # So that the first engine does not fill the operating system's cache for the others.
    for table in TABLES:
        for file in lake.files(table):
            file.read_bytes()
    return lake


@contextmanager
def new_server(options: argparse.Namespace, config: str = "") -> Iterator[Server]:
    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        server = Server(binary(options), Path(scratch).resolve(), config)
        with server:
            yield server


@contextmanager
def new_services(options: argparse.Namespace) -> Iterator[Services]:
    with tempfile.TemporaryDirectory(dir=options.data) as state, Services(Path(state)) as services:
        yield services


@contextmanager
def open_c_client(port: int, database: str) -> Iterator[Run]:
    """Like DuckDB's, this client makes its rows in C, where PyMySQL can take longer over them than the query does."""
    address = {"host": LOOPBACK, "port": port, "user": "root", "database": database}
    with mysql.connector.connect(**address, use_pure=False, autocommit=True) as connection:
        cursor = connection.cursor()

        def run(statement: str) -> Rows:
            cursor.execute(statement)
            return cast(Rows, cursor.fetchall()) if cursor.description else []

        yield run


def open_trino(services: Services, database: str) -> Run:
    connect: Any = trino.dbapi.connect
    cursor = connect(LOOPBACK, services.port("trino"), user="bench", catalog="hive", schema=database).cursor()

    def run(query: str) -> Rows:
        rows: Rows = cursor.execute(query).fetchall()
        return rows

    # Trino accepts queries a few seconds before it has found its own worker.
    wait_until(lambda: _has_worker(run), "Trino's worker")
    return run


def _has_worker(run: Run) -> bool:
    try:
        return bool(run(f"SELECT 1 FROM {run('SHOW TABLES')[0][0]} WHERE rand() < 2 LIMIT 1"))
    except trino.exceptions.TrinoQueryError as error:
        if "No nodes available" not in error.message:
            raise
        return False


def race(cases: Mapping[str, tuple[Run, Answers]], queries: Mapping[int, str], runs: int) -> dict[str, float]:
    """For each case, the sum of its queries' median seconds. Cases take turns, so that all meet the same noise.

    The one that goes first may fill a cache for the others, so each query of each run starts with another case.
    """
    seconds: dict[str, dict[int, list[float]]] = {case: {number: [] for number in queries} for case in cases}
    for turn in range(runs):
        for position, (number, query) in enumerate(queries.items()):
            order = deque(cases.items())
            order.rotate(-(turn + position))
            for case, (run, answers) in order:
                elapsed, rows = timed(run, query)
                assert_same_rows(rows, answers[number], f"{case} on Q{number}")
                seconds[case][number].append(elapsed)
            progress(f"Run {turn + 1}, Q{number}: " + ", ".join(f"{c} {seconds[c][number][-1]:.3f}" for c in cases))
    return {case: sum(map(statistics.median, times.values())) for case, times in seconds.items()}


def time_trino(run: Run, queries: Mapping[int, str], answers: Answers) -> float:
    """One pass. Only the numbers of rows are checked, since Trino rounds decimal averages to their input's scale."""
    total = 0.0
    for number, query in queries.items():
        seconds, rows = timed(run, query)
        progress(f"Trino Q{number}: {seconds:.3f} s")
        if len(rows) != len(answers[number]):
            raise AssertionError(f"Trino gave {len(rows)} rows for Q{number}, not {len(answers[number])}")
        total += seconds
    return total


def duckdb_answers(connection: duckdb.DuckDBPyConnection, queries: Mapping[int, str]) -> Answers:
    progress("Computing the answers")
    return {number: connection.execute(query).fetchall() for number, query in queries.items()}


def timed(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> tuple[float, T]:
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def cpu_seconds(process: int | None) -> float:
    user, system = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_conditions(scale: float, versions: Iterable[str], data: str = "TPC-H") -> None:
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = len(os.sched_getaffinity(0))
    print(f"{data} scale {scale:g}, on {cores} cores and {memory_gib:.0f} GiB. {', '.join(versions)}.")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for row in [header, ["---", *["---:"] * (len(header) - 1)], *rows]:
        print(f"| {' | '.join(row)} |")
