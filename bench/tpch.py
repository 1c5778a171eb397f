"""The 22 TPC-H queries without views, on the same Parquet files, with default settings.

A query's first run is in a newly started engine, whose caches are empty. Warm runs share one engine that has
already run every query. Each answer is checked against DuckDB's.
"""

import argparse
import statistics
from collections.abc import Iterator
from contextlib import contextmanager

import datafusion
import duckdb
import pyarrow as pa

from common import (
    Run,
    duckdb_answers,
    new_server,
    option_parser,
    prepare_lake,
    print_conditions,
    print_table,
    progress,
    timed,
)
from harness import tpch
from harness.answers import assert_same_rows
from harness.server import directory_catalog


def main() -> None:
    parser = option_parser(__doc__, list(ENGINES))
    numbers = list(range(1, 23))
    parser.add_argument("--queries", nargs="+", type=int, choices=numbers, default=numbers, metavar="N", help="1 to 22")
    parser.add_argument("--warm-runs", type=int, default=3, help="how many warm runs the median is taken of")
    options = parser.parse_args()
    lake = prepare_lake(options)
    queries = {number: tpch.queries(lake.scale)[number] for number in options.queries}

    with lake.open_duckdb() as connection:
        answers = duckdb_answers(connection, queries)

    def measure(engine: str, run: Run, number: int, pass_name: str) -> float:
        seconds, rows = timed(run, queries[number])
        progress(f"{engine} Q{number}, {pass_name}: {seconds:.3f} s")
        assert_same_rows(rows, answers[number], f"{engine} on Q{number}")
        return seconds

    columns: dict[tuple[str, str], list[float]] = {}
    for engine in options.engines:
        first = columns[engine, "first"] = []
        for number in queries:
            with ENGINES[engine](lake, options) as run:
                first.append(measure(engine, run, number, "first"))
        with ENGINES[engine](lake, options) as run:
            names = ["warm-up", *["warm"] * options.warm_runs]
            _, *passes = [[measure(engine, run, number, name) for number in queries] for name in names]
        columns[engine, "warm"] = [statistics.median(times) for times in zip(*passes, strict=True)]

    print_conditions(lake.scale, [f"DataFusion {datafusion.__version__}", f"DuckDB {duckdb.__version__}"])
    rows = [[f"Q{number}", *(f"{times[at]:.3f}" for times in columns.values())] for at, number in enumerate(queries)]
    rows.append(["Total", *(f"{sum(times):.3f}" for times in columns.values())])
    if "hydrofoil" in options.engines:
        ratios = (sum(times) / sum(columns["hydrofoil", kind]) for (_, kind), times in columns.items())
        rows.append(["Total over Hydrofoil's", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["Seconds", *map(", ".join, columns)], rows)


@contextmanager
def open_hydrofoil(lake: tpch.DemoLake, options: argparse.Namespace) -> Iterator[Run]:
    with new_server(options) as server:
        sql = server.client()
        sql.create_catalog("lake", directory_catalog(lake.warehouse.as_uri()))
        sql("USE lake.tpch")
        yield sql


@contextmanager
def open_datafusion(lake: tpch.DemoLake, options: argparse.Namespace) -> Iterator[Run]:
    context = datafusion.SessionContext()
    for table in tpch.TABLES:
        keys = [(key, pa.string()) for key in tpch.PARTITION_COLUMNS.get(table, [])]
        folder = lake.folder(table) / "data" if table in tpch.ICEBERG_TABLES else lake.folder(table)
        context.register_parquet(table, f"{folder}/", table_partition_cols=keys)
    yield lambda query: [tuple(row.values()) for row in context.sql(query).to_pylist()]


@contextmanager
def open_duckdb(lake: tpch.DemoLake, options: argparse.Namespace) -> Iterator[Run]:
    with lake.open_duckdb() as connection:
        yield lambda query: connection.execute(query).fetchall()


ENGINES = {"hydrofoil": open_hydrofoil, "datafusion": open_datafusion, "duckdb": open_duckdb}

if __name__ == "__main__":
    main()
