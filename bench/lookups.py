"""Looks up random orders by their primary key, one at a time, on a table at rest and between writes.

Times are those that a Python client sees, from sending a call to holding its row. Hydrofoil is reached through the C
extension of MySQL Connector/Python, and DuckDB runs in the client's process. Each row is checked against DuckDB's.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from typing import Any

import duckdb
import mysql.connector  # Its C extension cannot be loaded after pyarrow.

from common import new_server, option_parser, prepare_lake, print_conditions, print_table, progress, timed
from harness.answers import Rows, assert_same_rows
from harness.tpch import DemoLake
from native import copy_table, duckdb_database, own_database

LOOKUP = "SELECT * FROM orders WHERE o_orderkey = {}"
WRITE = "UPDATE orders SET o_totalprice = o_totalprice + 1 WHERE o_orderkey = {}"
LOOKUPS_PER_WRITE = 20
TARGET = 3

Lookup = Callable[[int], Rows]


class Benchmark:
    def __init__(self, options: argparse.Namespace, lake: DemoLake) -> None:
        self.options = options
        self.lake = lake
        with lake.open_duckdb() as connection:
            sample = f"SELECT o_orderkey FROM orders USING SAMPLE reservoir({2 * options.calls} ROWS) REPEATABLE (0)"
            self.keys: list[int] = sorted(key for (key,) in connection.execute(sample).fetchall())
        random.Random(0).shuffle(self.keys)
        self.answers: dict[tuple[str, str], list[Rows]] = {}
        self.rates: dict[tuple[str, str, str], float] = {}

    def run_duckdb(self) -> None:
        with duckdb_database(self.options) as connection:
            files = [str(file) for file in self.lake.files("orders")]
            connection.execute("CREATE TABLE orders AS FROM read_parquet(?)", [files])
            connection.execute("ALTER TABLE orders ADD PRIMARY KEY (o_orderkey); CHECKPOINT")
            connection.execute(f"PREPARE lookup AS {LOOKUP.format('$1')}")
            clients: dict[str, Lookup] = {
                "text": lambda key: connection.execute(LOOKUP.format(key)).fetchall(),
                "prepared": lambda key: connection.execute(f"EXECUTE lookup({key})").fetchall(),
            }
            self.measure("duckdb", clients, connection.execute)

    def run_hydrofoil(self) -> None:
        with new_server(self.options) as server:
            sql = own_database(server, self.lake.warehouse)
            copy_table(sql, "lake.tpch.orders", "orders", "PRIMARY KEY (o_orderkey) DISTRIBUTED BY HASH (o_orderkey)")
            address = {"host": server.host, "port": server.mysql_port, "user": "root", "database": "own"}
            with mysql.connector.connect(**address, use_pure=False, autocommit=True) as connection:
                text, prepared, statement = connection.cursor(), connection.cursor(prepared=True), LOOKUP.format("?")

                def fetch(cursor: Any, *arguments: object) -> Rows:
                    cursor.execute(*arguments)
                    rows: Rows = cursor.fetchall()
                    return rows

                clients: dict[str, Lookup] = {
                    "text": lambda key: fetch(text, LOOKUP.format(key)),
                    "prepared": lambda key: fetch(prepared, statement, (key,)),
                }
                self.measure("hydrofoil", clients, sql)

    def measure(self, engine: str, clients: dict[str, Lookup], execute: Callable[[str], object]) -> None:
        warm_ups, keys = self.keys[::2], self.keys[1::2]
        for case, written in (("At rest", set()), ("Between writes", set(keys[::LOOKUPS_PER_WRITE]))):
            for client, look_up in clients.items():
                for key in warm_ups:
                    look_up(key)
                seconds, answers = 0.0, []
                for key in keys:
                    if key in written:
                        execute(WRITE.format(key))
                    elapsed, rows = timed(look_up, key)
                    seconds += elapsed
                    answers.append(rows)
                for rows, expected in zip(answers, self.answers.setdefault((case, client), answers), strict=True):
                    assert_same_rows(rows, expected, f"{engine}, {case}, {client}")
                self.rates[case, client, engine] = len(keys) / seconds
                progress(f"{engine}, {case}, {client}: {len(keys) / seconds:,.0f} a second")

    def report(self, engines: Sequence[str]) -> None:
        print_conditions(self.lake.scale, [f"DuckDB {duckdb.__version__}"])
        print(f"Between writes, one lookup in {LOOKUPS_PER_WRITE} follows an untimed update of its row.")
        rows = []
        for case, client in self.answers:
            rates = [self.rates[case, client, engine] for engine in engines]
            rows.append([f"{case}, {client}", *(f"{rate:,.0f}" for rate in rates), f"{rates[0] / rates[-1]:.2f}"])
        print_table(["Lookups a second", *engines, f"Ratio (target {TARGET})"], rows)


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil", "duckdb"])
    parser.add_argument("--calls", type=int, default=10_000, help="timed calls of each case, after as many untimed")
    options = parser.parse_args()
    benchmark = Benchmark(options, prepare_lake(options))
    if "duckdb" in options.engines:
        benchmark.run_duckdb()
    if "hydrofoil" in options.engines:
        benchmark.run_hydrofoil()
    benchmark.report(options.engines)


if __name__ == "__main__":
    main()
