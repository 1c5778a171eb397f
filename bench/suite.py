"""Runs a suite of queries without views, in each engine, on the same Parquet files, with default settings.

A query's first run is in a newly started engine, whose caches are empty. Warm runs share one engine that has
already run every query. Each answer is checked against DuckDB's.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import datafusion
import duckdb
import pyarrow as pa

from common import (
    Run,
    duckdb_answers,
    new_server,
    new_services,
    open_c_client,
    option_parser,
    print_conditions,
    print_table,
    progress,
    timed,
)
from harness.answers import assert_same_rows, open_duckdb
from harness.server import create_volume_statement
from harness.services import S3_ACCESS_KEY, S3_BUCKET, S3_REGION, S3_SECRET_KEY
from native import copy_table, duckdb_database, own_database

ON_S3 = "hydrofoil on S3"
SUMMARIES: dict[str, Callable[[list[float]], float]] = {"Total": sum, "Geometric mean": statistics.geometric_mean}


@dataclass
class Suite:
    name: str
    # The folder of a database, inside a warehouse.
    database: Path
    queries: Mapping[int, str]
    # The folder of each table's Parquet files.
    tables: Mapping[str, Path]
    partition_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # A statement that an engine needs in order to read the queries as the others do.
    settings: Mapping[str, str] = field(default_factory=dict)
    # If given, each engine first copies the files into tables of its own. Hydrofoil's have these clauses.
    layouts: Mapping[str, str] = field(default_factory=dict)


def suite_parser(description: str | None, scale: float) -> argparse.ArgumentParser:
    parser = option_parser(f"{description}\n{__doc__}", [name for name in ENGINES if name != ON_S3], scale)
    parser.add_argument("--queries", nargs="+", type=int, metavar="N", help="only these")
    parser.add_argument("--warm-runs", type=int, default=3, help="how many warm runs the median is taken of")
    parser.add_argument("--warm-only", action="store_true", help="leave out the first runs")
    return parser


def run_suite(suite: Suite, options: argparse.Namespace) -> None:
    if unknown := set(options.queries or ()) - set(suite.queries):
        raise SystemExit(f"{suite.name} has no query {min(unknown)}; it has {', '.join(map(str, suite.queries))}")
    queries = {number: suite.queries[number] for number in options.queries or suite.queries}
    # So that the first engine does not fill the operating system's cache for the others.
    for file in suite.database.rglob("*.parquet"):
        file.read_bytes()
    with connect_duckdb(suite) as connection:
        answers = duckdb_answers(connection, queries)

    def measure(engine: str, run: Run, number: int, pass_name: str) -> float:
        seconds, rows = timed(run, queries[number])
        progress(f"{engine} Q{number}, {pass_name}: {seconds:.3f} s")
        assert_same_rows(rows, answers[number], f"{engine} on Q{number}")
        return seconds

    columns: dict[tuple[str, str], list[float]] = {}
    for engine in options.engines:
        for number in () if options.warm_only else queries:
            with ENGINES[engine](suite, options) as run:
                columns.setdefault((engine, "first"), []).append(measure(engine, run, number, "first"))
        with ENGINES[engine](suite, options) as run:
            names = ["warm-up", *["warm"] * options.warm_runs]
            _, *passes = [[measure(engine, run, number, name) for number in queries] for name in names]
        columns[engine, "warm"] = [statistics.median(times) for times in zip(*passes, strict=True)]

    versions = [f"DataFusion {datafusion.__version__}", f"DuckDB {duckdb.__version__}"]
    print_conditions(options.scale, versions, suite.name)
    rows = [[f"Q{number}", *(f"{times[at]:.3f}" for times in columns.values())] for at, number in enumerate(queries)]
    for name, summary in SUMMARIES.items():
        rows.append([name, *(f"{summary(times):.3f}" for times in columns.values())])
        if "hydrofoil" in options.engines:
            ratios = (summary(times) / summary(columns["hydrofoil", kind]) for (_, kind), times in columns.items())
            rows.append([f"{name} over Hydrofoil's", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["Seconds", *map(", ".join, columns)], rows)


@contextmanager
def open_hydrofoil(suite: Suite, options: argparse.Namespace, volume: str | None = None) -> Iterator[Run]:
    with new_server(options) as server:
        sql = own_database(server, suite.database.parent)
        if volume:
            sql(volume)
            sql("SET shared AS DEFAULT STORAGE VOLUME")
        for table, layout in suite.layouts.items():
            copy_table(sql, f"lake.{suite.database.name}.{table}", table, layout)
        if suite.layouts:
            # So that the copying leaves nothing in memory.
            server.restart()
        with open_c_client(server.mysql_port, "own" if suite.layouts else f"lake.{suite.database.name}") as run:
            if setting := suite.settings.get("hydrofoil"):
                run(setting)
            yield run


@contextmanager
def open_hydrofoil_on_s3(suite: Suite, options: argparse.Namespace) -> Iterator[Run]:
    with new_services(options) as services:
        keys = {"access_key": S3_ACCESS_KEY, "secret_key": S3_SECRET_KEY, "region": S3_REGION}
        properties = {f"aws.s3.{key}": value for key, value in {"endpoint": services.address("s3"), **keys}.items()}
        volume = create_volume_statement("shared", "S3", f"s3://{S3_BUCKET}/volumes", properties)
        with open_hydrofoil(suite, options, volume) as run:
            yield run


@contextmanager
def open_datafusion(suite: Suite, options: argparse.Namespace) -> Iterator[Run]:
    context = datafusion.SessionContext()
    if setting := suite.settings.get("datafusion"):
        context.sql(setting).collect()
    for table, folder in suite.tables.items():
        keys = [(key, pa.string()) for key in suite.partition_columns.get(table, [])]
        context.register_parquet(table, f"{folder}/", table_partition_cols=keys)

    def run(query: str) -> list[tuple[object, ...]]:
        columns = context.sql(query).to_arrow_table().columns
        return list(zip(*(column.to_pylist() for column in columns), strict=True))

    yield run


@contextmanager
def open_duckdb_engine(suite: Suite, options: argparse.Namespace) -> Iterator[Run]:
    with duckdb_database(options) if suite.layouts else connect_duckdb(suite) as connection:
        for table in suite.layouts:
            parquet_files(connection, suite, table).create(table)
            connection.execute("CHECKPOINT")
        yield lambda query: connection.execute(query).fetchall()


def connect_duckdb(suite: Suite) -> duckdb.DuckDBPyConnection:
    connection = open_duckdb()
    if setting := suite.settings.get("duckdb"):
        connection.execute(setting)
    for table in suite.tables:
        parquet_files(connection, suite, table).create_view(table)
    return connection


def parquet_files(connection: duckdb.DuckDBPyConnection, suite: Suite, table: str) -> duckdb.DuckDBPyRelation:
    files = sorted(map(str, suite.tables[table].rglob("*.parquet")))
    return connection.read_parquet(files, hive_partitioning=table in suite.partition_columns)


ENGINES: dict[str, Callable[[Suite, argparse.Namespace], AbstractContextManager[Run]]] = {
    "hydrofoil": open_hydrofoil,
    ON_S3: open_hydrofoil_on_s3,
    "datafusion": open_datafusion,
    "duckdb": open_duckdb_engine,
}
