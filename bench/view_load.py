"""View hits of `api_query`: their latency beside a refresh and a heavy query, and their rate against `SELECT 1`.

The refresh is a full one of a second view, and the heavy query is TPC-H Q9. Both start again as soon as they end.
Each client is a process that sends its next call when its last is answered.
"""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from threading import Event

from api_query import BASE, LOOKUP, QUERY, SORT_KEY, build_view, milliseconds, p99, shuffled_calls
from common import new_server, open_c_client, option_parser, prepare_lake, print_conditions, print_table, timed
from harness import tpch
from harness.answers import Rows, assert_same_rows
from harness.server import Server, directory_catalog

OTHER_VIEW = "default_catalog.marts.parts"
OTHER_QUERY = "SELECT l_partkey, l_shipmode, sum(l_quantity) AS quantity FROM lineitem GROUP BY 1, 2"
# The server yields to view hits only once they are frequent.
WARM_UP_SECONDS = 2


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil"])
    parser.add_argument("--seconds", type=float, default=10, help="of each case")
    parser.add_argument("--clients", type=int, default=4, help="for the rates")
    options = parser.parse_args()
    lake = prepare_lake(options)
    with lake.open_duckdb() as oracle:
        oracle.execute(f"CREATE TABLE base AS {BASE} ORDER BY {SORT_KEY}")
        hits = [(call.fill(QUERY), oracle.execute(call.fill(LOOKUP)).fetchall()) for call in shuffled_calls()]
    table = []
    spawn = multiprocessing.get_context("spawn")
    with new_server(options) as server, ProcessPoolExecutor(options.clients, spawn) as processes:
        build_view(server, directory_catalog(lake.warehouse.as_uri()))
        sql = server.client(database="lake.tpch")
        sql(f"CREATE MATERIALIZED VIEW {OTHER_VIEW} REFRESH DEFERRED MANUAL AS {OTHER_QUERY}")

        def measure(case: str, clients: int, calls: Sequence[tuple[str, Rows]], seconds: float) -> None:
            running = [processes.submit(call_for, server.mysql_port, calls, seconds) for _ in range(clients)]
            times = [time for client in running for time in client.result()]
            rate, median = f"{len(times) / seconds:,.0f}", milliseconds(statistics.median(times))
            table.append([case, str(clients), rate, median, p99(times)])

        measure("Warming up", options.clients, hits, WARM_UP_SECONDS)
        table.clear()
        measure("SELECT 1", options.clients, [("SELECT 1", [(1,)])], options.seconds)
        measure("View hits", options.clients, hits, options.seconds)
        measure("View hits", 1, hits, options.seconds)
        stop = Event()
        with ThreadPoolExecutor() as threads:
            statements = [f"REFRESH MATERIALIZED VIEW {OTHER_VIEW} FORCE WITH SYNC MODE", tpch.queries(lake.scale)[9]]
            loads = [threads.submit(repeat, server, statement, stop) for statement in statements]
            try:
                measure("View hits, beside a refresh and a heavy query", 1, hits, options.seconds)
            finally:
                stop.set()
            refreshes, queries = (load.result() for load in loads)
    print_conditions(lake.scale, [f"The load was {refreshes} refreshes and {queries} heavy queries"])
    print_table(["Case", "Clients", "Calls/s", "Median, ms", "p99, ms"], table)


def call_for(port: int, calls: Sequence[tuple[str, Rows]], seconds: float) -> list[float]:
    """The seconds of each call. Answers are checked afterwards, so that checking takes no time from the server."""
    with open_c_client(port, "lake.tpch") as run:
        times, answers, end = [], {}, time.perf_counter() + seconds
        for query, _ in itertools.takewhile(lambda _: time.perf_counter() < end, itertools.cycle(calls)):
            elapsed, answers[query] = timed(run, query)
            times.append(elapsed)
    for query, expected in calls[: len(times)]:
        assert_same_rows(answers[query], expected, query, ordered=True)
    return times


def repeat(server: Server, statement: str, stop: Event) -> int:
    sql, count = server.client(database="lake.tpch"), 0
    while not stop.is_set():
        sql(statement)
        count += 1
    return count


if __name__ == "__main__":
    main()
