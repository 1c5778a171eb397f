"""A dashboard's queries, before and after creating the views that their history calls for.

One workload makes the history. The recommended views are created in order while they fit in the budget. A second
workload, none of whose queries is in the first, then runs once with the views and once without, after the history
has warmed the caches for the base tables. Each of its answers is checked against DuckDB's.
"""

import pickle
from collections import Counter, defaultdict

import duckdb

import dashboard
from common import (
    new_server,
    option_parser,
    prepare_lake,
    print_conditions,
    print_table,
    progress,
    timed,
)
from harness.answers import Rows, assert_same_rows
from harness.server import Client, directory_catalog
from harness.tpch import TABLES, DemoLake


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil"])
    parser.add_argument("--history", type=int, default=200, help="the queries that the advisor sees")
    parser.add_argument("--queries", type=int, default=200, help="the queries that are timed")
    parser.add_argument("--budget", type=float, default=10, help="for the views, in percent of the tables' bytes")
    options = parser.parse_args()
    lake = prepare_lake(options)
    table_bytes = sum(file.stat().st_size for table in TABLES for file in lake.files(table))
    history = [query for _, query in dashboard.workload(1, options.history)]
    unseen = dashboard.workload(2, options.queries, set(history))
    answers = kept_answers(lake, [query for _, query in unseen])

    seconds: dict[bool, dict[str, float]] = {True: defaultdict(float), False: defaultdict(float)}
    with new_server(options) as server:
        sql = server.client()
        sql.create_catalog("lake", directory_catalog(lake.warehouse.as_uri()))
        sql("USE lake.tpch")
        sql("SET query_timeout = 3600")
        progress("Running the history")
        for query in history:
            sql(query)
        views, advice_seconds, build_seconds = follow_advice(sql, table_bytes * options.budget / 100)
        served = Counter(tile for tile, query in unseen if sql.uses_view(query))
        for uses_views in (False, True):
            progress(f"Timing {'with' if uses_views else 'without'} views")
            sql(f"SET enable_materialized_view_rewrite = {uses_views}")
            for tile, query in unseen:
                elapsed, rows = timed(sql, query)
                assert_same_rows(rows, answers[query], query, ordered=True)
                seconds[uses_views][tile] += elapsed
        view_bytes = stored_bytes(sql)

    def line(name: str, queries: int, hits: int, before: float, after: float) -> list[str]:
        return [name, str(queries), str(hits), f"{before:.3f}", f"{after:.3f}", f"{before / after:,.1f}"]

    print_conditions(lake.scale, [f"Answers from DuckDB {duckdb.__version__}"])
    print(f"{len(views)} views take {view_bytes / 1e6:,.1f} MB, {view_bytes / table_bytes:.1%} of the tables' bytes.")
    print(f"Recommending them took {advice_seconds:.1f} s, and building them {build_seconds:.1f} s.")
    print("The target at scale 10 is a ratio of 10 for the total, within 10% of the bytes.")
    counts = Counter(tile for tile, _ in unseen)
    lines = [line(tile, n, served[tile], seconds[False][tile], seconds[True][tile]) for tile, n in counts.items()]
    lines.append(line("Total", len(unseen), served.total(), sum(seconds[False].values()), sum(seconds[True].values())))
    print_table(["Tile", "Queries", "On views", "Without views, s", "With views, s", "Ratio"], lines)
    print_table(["View", "Queries in the history", "Estimated rows", "Rows", "Estimated bytes", "Bytes"], views)


def kept_answers(lake: DemoLake, queries: list[str]) -> dict[str, Rows]:
    """DuckDB's, which are computed once for each lake."""
    file = lake.directory / "dashboard-answers.pickle"
    answers: dict[str, Rows] = pickle.loads(file.read_bytes()) if file.exists() else {}
    with lake.open_duckdb() as connection:
        for query in set(queries) - set(answers):
            answers[query] = connection.execute(query).fetchall()
    file.write_bytes(pickle.dumps(answers))
    return answers


def follow_advice(sql: Client, budget: float) -> tuple[list[list[str]], float, float]:
    """A line about each view that was kept, and the seconds that advice and builds took."""
    advice_seconds, advice = timed(sql.records, "SHOW MATERIALIZED VIEW RECOMMENDATIONS")
    views, build_seconds = [], 0.0
    for row in advice:
        if row["ACTION"] == "PREPARE":
            sql(row["DDL"])
        used, name = stored_bytes(sql), row["VIEW_NAME"]
        if row["ACTION"] != "CREATE" or used + row["VIEW_BYTES"] > budget:
            continue
        progress(row["DDL"])
        build_seconds += timed(sql, row["DDL"])[0] + timed(sql, f"REFRESH MATERIALIZED VIEW {name} WITH SYNC MODE")[0]
        if stored_bytes(sql) > budget:
            sql(f"DROP MATERIALIZED VIEW {name}")
            continue
        rows = sql.value(f"SELECT count(*) FROM {name}")
        numbers = [row["QUERIES"], row["VIEW_ROWS"], rows, row["VIEW_BYTES"], stored_bytes(sql) - used]
        views.append([name.split(".")[-1], *(f"{number:,}" for number in numbers)])
    return views, advice_seconds, build_seconds


def stored_bytes(sql: Client) -> int:
    return int(sql.value("SELECT coalesce(sum(STORAGE_BYTES), 0) FROM information_schema.materialized_view_usage"))


if __name__ == "__main__":
    main()
