"""Clients that run the 22 TPC-H queries at once, in a shuffled order, each sending its next when its last is answered.

Each engine has run every query once before. Trino's answers are checked by their numbers of rows only.
"""

import math
import queue
import random
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import pymysql
import trino.exceptions

from common import (
    Answers,
    Run,
    duckdb_answers,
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
from harness import tpch
from harness.answers import Rows, assert_same_rows
from harness.metastore import Metastore
from harness.server import metastore_catalog

QUERIES_PER_CLIENT = 2


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil", "trino"], scale=1)
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 5, 20, 50], help="the numbers of clients")
    parser.add_argument("--memory-limit", help="Hydrofoil's memory_limit, such as 2GB")
    options = parser.parse_args()
    lake = prepare_lake(options)
    queries = tpch.queries(lake.scale)
    with lake.open_duckdb() as connection:
        answers = duckdb_answers(connection, queries)
    rows: list[list[str]] = []
    p99: dict[tuple[str, int], float] = {}

    def measure(engine: str, connect: Callable[[], Run]) -> None:
        clients = [connect() for _ in range(max(options.clients))]
        run_together(engine, clients[:1], queries, answers)
        for count in options.clients:
            start = time.perf_counter()
            seconds, errors = run_together(engine, clients[:count], queries, answers)
            rate = len(seconds) / (time.perf_counter() - start)
            p99[engine, count] = statistics.quantiles(seconds, n=100, method="inclusive")[-1]
            ratio = p99[engine, count] / p99.get(("hydrofoil", count), math.nan)
            figures = (f"{figure:.2f}" for figure in [rate, statistics.median(seconds), p99[engine, count], ratio])
            rows.append([engine, str(count), str(len(seconds) + errors), str(errors), *figures])
            progress(" ".join(rows[-1]))

    with new_services(options) as services:
        lake.register(Metastore(services.address("metastore")))
        if "hydrofoil" in options.engines:
            with new_server(options, f'memory_limit = "{options.memory_limit}"' * bool(options.memory_limit)) as server:
                server.client().create_catalog("lake", metastore_catalog(services.address("metastore")))
                measure("hydrofoil", lambda: server.client(database="lake.tpch"))
        if "trino" in options.engines:
            measure("trino", lambda: open_trino(services, "tpch"))
    print_conditions(lake.scale, ["Both engines read through the metastore"])
    header = ["Engine", "Clients", "Queries", "Errors", "Queries/s", "Median, s", "p99, s", "p99 over Hydrofoil's"]
    print_table(header, rows)


def run_together(
    engine: str, clients: list[Run], queries: Mapping[int, str], answers: Answers
) -> tuple[list[float], int]:
    """The seconds of each query that was answered, and how many failed."""
    numbers = list(queries) * math.ceil(QUERIES_PER_CLIENT * len(clients) / len(queries))
    random.Random(len(clients)).shuffle(numbers)
    idle: queue.SimpleQueue[Run] = queue.SimpleQueue()
    for client in clients:
        idle.put(client)

    def ask(number: int) -> tuple[int, float, Rows] | None:
        client = idle.get()
        try:
            return number, *timed(client, queries[number])
        except (pymysql.MySQLError, trino.exceptions.TrinoQueryError) as error:
            progress(f"{engine} failed Q{number}: {error}")
            return None
        finally:
            idle.put(client)

    with ThreadPoolExecutor(len(clients)) as pool:
        answered = [outcome for outcome in pool.map(ask, numbers) if outcome]
    for number, _, rows in answered:
        if engine == "hydrofoil" or len(rows) != len(answers[number]):
            assert_same_rows(rows, answers[number], f"{engine} on Q{number}")
    return [seconds for _, seconds, _ in answered], len(numbers) - len(answered)


if __name__ == "__main__":
    main()
