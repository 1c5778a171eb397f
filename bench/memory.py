"""The 22 TPC-H queries, one after another in one server with a small memory budget, and its peak resident size."""

from common import (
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
    parser = option_parser(__doc__, ["hydrofoil"])
    parser.add_argument("--memory-limit", default="2GB", help="the server's memory_limit")
    parser.add_argument("--passes", type=int, default=2, help="over all the queries")
    options = parser.parse_args()
    lake = prepare_lake(options)
    queries = tpch.queries(lake.scale)
    with lake.open_duckdb() as connection:
        answers = duckdb_answers(connection, queries)
    table = []
    with new_server(options, f'memory_limit = "{options.memory_limit}"') as server:
        server.client().create_catalog("lake", directory_catalog(lake.warehouse.as_uri()))
        sql = server.client(database="lake.tpch")
        for turn in range(1, options.passes + 1):
            total = 0.0
            for number, query in queries.items():
                seconds, rows = timed(sql, query)
                assert_same_rows(rows, answers[number], f"Q{number}")
                progress(f"Q{number}: {seconds:.2f} s, peak {server.memory_bytes('VmHWM') / 1e9:.2f} GB")
                total += seconds
            table.append([str(turn), f"{total:.1f}", f"{server.memory_bytes('VmHWM') / 1e9:.2f}"])
    print_conditions(lake.scale, [f"The budget is {options.memory_limit}"])
    print_table(["Pass", "Seconds", "Peak resident so far, GB"], table)


if __name__ == "__main__":
    main()
