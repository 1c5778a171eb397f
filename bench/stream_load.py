"""Stream Load of `lineitem` as CSV, against DuckDB's COPY into a table of a database file. Both commit durably.

The table is a duplicate-key one, sorted by its order key. The peak memory of a load is measured on a new server, for
the whole file and for the file sent three times over. Small loads are timed until a query has counted their rows.
"""

import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import duckdb

from common import new_server, option_parser, prepare_lake, print_conditions, print_table, progress, timed
from harness.answers import assert_same_rows
from harness.loading import Loader
from harness.server import Client, Server

COLUMNS = """
    l_orderkey BIGINT, l_partkey BIGINT, l_suppkey BIGINT, l_linenumber INT, l_quantity DECIMAL(15, 2),
    l_extendedprice DECIMAL(15, 2), l_discount DECIMAL(15, 2), l_tax DECIMAL(15, 2), l_returnflag VARCHAR(1),
    l_linestatus VARCHAR(1), l_shipdate DATE, l_commitdate DATE, l_receiptdate DATE, l_shipinstruct VARCHAR(25),
    l_shipmode VARCHAR(10), l_comment VARCHAR(44)"""
CHECK = """
    SELECT l_returnflag, l_shipmode, count(*), sum(l_orderkey), sum(l_extendedprice), min(l_shipdate), max(l_comment)
    FROM lineitem GROUP BY 1, 2 ORDER BY 1, 2"""
SMALL_BYTES = 1_000_000
SMALL_LOADS = 100
REPEATS = 3


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil", "duckdb"], scale=1)
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    options = parser.parse_args()
    lake = prepare_lake(options)
    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        file = Path(scratch) / "lineitem.csv"
        with lake.open_duckdb() as oracle:
            oracle.execute(f"COPY lineitem TO '{file}' (DELIMITER '|', HEADER false, QUOTE '')")
            expected = oracle.execute(CHECK).fetchall()
        size, seconds, peaks = file.stat().st_size, {engine: list[float]() for engine in options.engines}, []
        for run, engine in itertools.product(range(options.runs), options.engines):
            if engine == "duckdb":
                with duckdb.connect(Path(scratch) / f"{run}.duckdb") as peer:
                    peer.execute(f"CREATE TABLE lineitem ({COLUMNS})")
                    copy = f"COPY lineitem FROM '{file}' (DELIMITER '|', HEADER false, QUOTE '')"
                    elapsed, _ = timed(peer.execute, copy)
                    rows = peer.execute(CHECK).fetchall()
            else:
                with new_server(options) as server:
                    sql, load = prepare(server)
                    elapsed, _ = timed(load.ok, "lineitem", blocks(file, 1), column_separator="|")
                    peaks.append(server.memory_bytes("VmHWM"))
                    rows = sql(CHECK)
            assert_same_rows(rows, expected, engine, ordered=True)
            progress(f"Run {run + 1}, {engine}: {elapsed:.2f} s")
            seconds[engine].append(elapsed)

        print_conditions(lake.scale, [f"DuckDB {duckdb.__version__}", f"{size / 1e6:,.0f} MB of CSV"])
        medians = {engine: statistics.median(times) for engine, times in seconds.items()}
        table = [[engine, f"{median:.2f}", f"{size / 1e6 / median:.0f}"] for engine, median in medians.items()]
        print_table(["Engine", "Seconds", "MB/s"], table)
        if "hydrofoil" not in options.engines:
            return
        with new_server(options) as server:
            prepare(server)[1].ok("lineitem", blocks(file, REPEATS), column_separator="|", timeout=86_400)
            sizes = [(size, max(peaks)), (REPEATS * size, server.memory_bytes("VmHWM"))]
        print_table(["Body, MB", "Peak memory, MiB"], [[f"{body / 1e6:,.0f}", f"{peak >> 20}"] for body, peak in sizes])
        with new_server(options) as server:
            delays = sorted(small_loads(server, file))
        marks = [delays[len(delays) // 2], delays[len(delays) * 95 // 100], delays[-1]]
        row = [str(len(delays)), *(f"{1000 * mark:.0f}" for mark in marks)]
        print_table(["Loads of 1 MB", "Visible after, median ms", "95th percentile", "Longest"], [row])


def prepare(server: Server) -> tuple[Client, Loader]:
    server.client()("CREATE DATABASE tpch")
    sql = server.client(database="tpch")
    sql(f"CREATE TABLE lineitem ({COLUMNS}) DUPLICATE KEY (l_orderkey)")
    return sql, Loader(server, "tpch")


def blocks(file: Path, repeats: int) -> Iterator[bytes]:
    for _ in range(repeats):
        with file.open("rb") as text:
            while block := text.read(1 << 20):
                yield block


def small_loads(server: Server, file: Path) -> Iterator[float]:
    (sql, load), rows = prepare(server), 0

    def load_and_count(body: bytes) -> int:
        load.ok("lineitem", body, column_separator="|")
        return int(sql.value("SELECT count(*) FROM lineitem"))

    with file.open("rb") as text:
        for _ in range(SMALL_LOADS):
            if not (lines := text.readlines(SMALL_BYTES)):
                return
            rows += len(lines)
            seconds, counted = timed(load_and_count, b"".join(lines))
            if counted != rows:
                raise AssertionError(f"{counted} rows are visible, not {rows}")
            yield seconds


if __name__ == "__main__":
    main()
