"""The time to plan a query beside 1,000 views on its table, each with its own filter, against the time with none."""

import statistics

from common import new_server, option_parser, prepare_lake, print_conditions, print_table, timed
from harness.server import Client, directory_catalog

VIEW = "SELECT l_shipmode, sum(l_quantity) AS quantity FROM lineitem WHERE l_partkey = {} GROUP BY 1"
QUERIES = {
    "One view answers": "SELECT sum(l_quantity) FROM lineitem WHERE l_partkey = 7",
    "None has its columns": "SELECT max(l_tax) FROM lineitem WHERE l_suppkey = 7",
    "None has its table": "SELECT max(o_totalprice) FROM orders WHERE o_custkey = 7",
}


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil"])
    parser.set_defaults(scale=0.01)
    parser.add_argument("--views", type=int, default=1000)
    options = parser.parse_args()
    lake = prepare_lake(options)
    with new_server(options) as server:
        sql = server.client()
        sql("CREATE DATABASE marts")
        sql.create_catalog("lake", directory_catalog(lake.warehouse.as_uri()))
        sql("USE lake.tpch")
        before = planning_milliseconds(sql)
        for number in range(options.views):
            name = f"default_catalog.marts.part_{number}"
            sql(f"CREATE MATERIALIZED VIEW {name} REFRESH DEFERRED MANUAL AS {VIEW.format(number)}")
            sql(f"REFRESH MATERIALIZED VIEW {name} WITH SYNC MODE")
        if [sql.uses_view(query) for query in QUERIES.values()] != [True, False, False]:
            raise AssertionError("the views do not answer just the first query")
        after = planning_milliseconds(sql)
    print_conditions(lake.scale, ["Medians of 200 calls of EXPLAIN, which no cached plan serves"])
    rows = ([case, f"{before[case]:.2f}", f"{after[case]:.2f}"] for case in QUERIES)
    print_table(["Query", "No views, ms", f"{options.views:,} views, ms"], rows)


def planning_milliseconds(sql: Client) -> dict[str, float]:
    calls = {case: [timed(sql, f"EXPLAIN {query}")[0] for _ in range(200)] for case, query in QUERIES.items()}
    return {case: 1000 * statistics.median(seconds) for case, seconds in calls.items()}


if __name__ == "__main__":
    main()
