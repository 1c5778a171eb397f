"""The 22 TPC-H queries on the same Hive tables of Parquet files, in seconds and in the server's CPU seconds.

Trino has column statistics, and is timed on its second pass. Hydrofoil is timed on its third, with its cache filled.
"""

from collections.abc import Callable

import column_statistics
import copies
from common import (
    cpu_seconds,
    duckdb_answers,
    new_server,
    new_services,
    open_trino,
    option_parser,
    prepare_lake,
    print_conditions,
    print_table,
    race,
    time_trino,
)
from harness import tpch
from harness.metastore import Metastore
from harness.server import metastore_catalog


def main() -> None:
    options = option_parser(__doc__, ["hydrofoil", "trino"]).parse_args()
    lake = prepare_lake(options)
    queries = tpch.queries(lake.scale)
    with lake.open_duckdb() as connection:
        answers = duckdb_answers(connection, queries)

    results = {}
    with new_services(options) as services:
        metastore = Metastore(services.address("metastore"))
        copies.register(lake, metastore, "parquet", copies.copy(lake, "plain").as_uri())
        if "hydrofoil" in options.engines:
            with new_server(options) as server:
                server.client().create_catalog("lake", metastore_catalog(metastore.address))
                case = {"Hydrofoil": (server.client(database="lake.parquet"), answers)}
                process = server.process.pid if server.process else None
                results["Hydrofoil"] = last_of(3, lambda: race(case, queries, 1)["Hydrofoil"], process)
        if "trino" in options.engines:
            column_statistics.publish(lake, metastore, ["parquet"])
            run = open_trino(services, "parquet")
            results["Trino"] = last_of(2, lambda: time_trino(run, queries, answers), services.pid("trino"))

    print_conditions(lake.scale, ["Both engines read through the metastore"])
    first = next(iter(results.values()))
    rows = (
        [engine, *(f"{figure:.1f}" for figure in [*own, own[0] / first[0], own[1] / first[1]])]
        for engine, own in results.items()
    )
    print_table(["Engine", "Seconds", "CPU seconds", "Seconds, ratio", "CPU seconds, ratio"], rows)


def last_of(passes: int, one_pass: Callable[[], float], process: int | None) -> tuple[float, float]:
    for _ in range(passes - 1):
        one_pass()
    before = cpu_seconds(process)
    return one_pass(), cpu_seconds(process) - before


if __name__ == "__main__":
    main()
