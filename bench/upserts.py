"""Batches of upserts into a large primary-key table, against DuckDB's INSERT OR REPLACE. Both commit durably.

Nine rows in ten replace a row chosen at random from the whole table, and the others are new. Both engines read the
same CSV files, one after another with no pause, so compaction and checkpoints are in the times.
The first load is timed with its own compaction or checkpoint.
"""

import argparse
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import duckdb
import pyarrow as pa

from common import new_server, option_parser, print_conditions, print_table, progress, timed
from harness.answers import Rows, assert_same_rows, open_duckdb
from harness.loading import Loader

ROWS_PER_SCALE = 5_000_000
COLUMNS = """id BIGINT NOT NULL, customer BIGINT, status VARCHAR(16), amount DECIMAL(12, 2), quantity INT,
    updated DATETIME, address VARCHAR(40)"""
VALUES = """id, (hash(id) % 1000000)::BIGINT AS customer,
    ['new', 'paid', 'shipped', 'returned'][1 + (hash(id, {batch}) % 4)::INT] AS status,
    (hash(id, {batch}, 1) % 100000 / 100)::DECIMAL(12, 2) AS amount, {batch} AS quantity,
    TIMESTAMP '2024-01-01' + to_seconds(id // 10 + {batch}) AS updated,
    (hash(id, 2) % 9999) || ' Harbour Street' AS address"""
CHECK = """SELECT status, count(*), sum(id), sum(customer), sum(amount), sum(quantity), max(updated), max(address)
    FROM orders GROUP BY status"""


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil", "duckdb"])
    parser.add_argument("--batches", type=int, default=50)
    parser.add_argument("--batch-rows", type=int, default=100_000)
    options = parser.parse_args()
    options.data.mkdir(parents=True, exist_ok=True)
    rows, table, answers = int(options.scale * ROWS_PER_SCALE), [], []

    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        home = Path(scratch).resolve()
        batches = generate(home, rows, options)
        for name, run in [("Hydrofoil", run_hydrofoil), (f"DuckDB {duckdb.__version__}", run_duckdb)]:
            if name.split()[0].lower() in options.engines:
                fill, seconds, answer = run(home, batches, options)
                answers.append(answer)
                figures = [fill, statistics.median(seconds), max(seconds), sum(seconds)]
                rate = len(batches) * options.batch_rows / sum(seconds)
                table.append([name, *(f"{figure:.3f}" for figure in figures), f"{rate:,.0f}"])
    assert_same_rows(answers[0], answers[-1], "the tables after all batches")
    print_conditions(
        options.scale, [f"{rows:,} rows, {len(batches)} batches of {options.batch_rows:,}"], data="Orders at"
    )
    print_table(["Engine", "First load, s", "Median batch, s", "Slowest, s", "All batches, s", "Rows/s"], table)


def generate(home: Path, rows: int, options: argparse.Namespace) -> list[Path]:
    chance, batches, new = random.Random(1), [], options.batch_rows // 10
    with open_duckdb() as maker:
        maker.execute(f"COPY (SELECT {VALUES.format(batch=0)} FROM range({rows}) t(id)) TO '{home}/orders.parquet'")
        for batch in range(1, options.batches + 1):
            ids = [*chance.sample(range(rows), options.batch_rows - new), *range(rows, rows + new)]
            rows += new
            maker.register("ids", pa.table({"id": ids}))
            batches.append(home / f"{batch}.csv")
            maker.execute(f"COPY (SELECT {VALUES.format(batch=batch)} FROM ids) TO '{batches[-1]}' (HEADER false)")
    return batches


def time_each(batches: list[Path], upsert: Callable[[Path], object]) -> list[float]:
    seconds = [timed(upsert, batch)[0] for batch in batches]
    progress(" ".join(f"{each:.2f}" for each in seconds))
    return seconds


def run_hydrofoil(home: Path, batches: list[Path], options: argparse.Namespace) -> tuple[float, list[float], Rows]:
    with new_server(options) as server:
        sql, load = server.client(), Loader(server, "db")
        sql("CREATE DATABASE db")
        sql("USE db")
        sql(f"CREATE TABLE orders ({COLUMNS}) PRIMARY KEY (id) DISTRIBUTED BY HASH (id)")
        source = f"FILES('path' = '{(home / 'orders.parquet').as_uri()}', 'format' = 'parquet')"
        fill = sum(
            timed(sql, step)[0] for step in [f"INSERT INTO orders SELECT * FROM {source}", "ALTER TABLE orders COMPACT"]
        )
        seconds = time_each(batches, lambda batch: load.ok("orders", batch.read_bytes(), column_separator=","))
        return fill, seconds, sql(CHECK)


def run_duckdb(home: Path, batches: list[Path], _: argparse.Namespace) -> tuple[float, list[float], Rows]:
    with open_duckdb() as peer:
        peer.execute(f"ATTACH '{home}/peer.duckdb'; USE peer; CREATE TABLE orders ({COLUMNS}, PRIMARY KEY (id))")
        fill, _count = timed(peer.execute, f"INSERT INTO orders FROM '{home}/orders.parquet'; CHECKPOINT")
        types = {name: column_type for name, column_type, *_rest in peer.execute("DESCRIBE orders").fetchall()}
        upsert = (
            f"INSERT OR REPLACE INTO orders FROM read_csv(?, header = false, auto_detect = false, columns = {types})"
        )
        return (
            fill,
            time_each(batches, lambda batch: peer.execute(upsert, [str(batch)])),
            peer.execute(CHECK).fetchall(),
        )


if __name__ == "__main__":
    main()
