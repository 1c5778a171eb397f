"""The time to plan a query beside 1,000 views on its table, each with its own filter or keys, and with none."""

import statistics
from itertools import combinations

from common import new_server, option_parser, prepare_lake, print_conditions, print_table, timed
from harness.server import Client, directory_catalog

KEYS = "l_shipmode l_shipinstruct l_returnflag l_linestatus l_linenumber l_discount l_tax l_shipdate l_suppkey"
GROUPINGS = [", ".join(keys) for size in range(1, 10) for keys in combinations(KEYS.split(), size)]
# They take turns.
VIEWS = [
    "SELECT l_shipmode, sum(l_quantity) AS quantity FROM lineitem WHERE l_partkey = {number} GROUP BY 1",
    "SELECT l_shipmode, sum(l_quantity) AS quantity FROM lineitem WHERE l_orderkey % 1000 = {number} GROUP BY 1",
    "SELECT {keys}, sum(l_extendedprice) AS price FROM lineitem GROUP BY {keys}",
]
# Each with whether a view answers it.
QUERIES = {
    "One view has its range": ("SELECT sum(l_quantity) FROM lineitem WHERE l_partkey = 7", True),
    "One view has its filter": ("SELECT sum(l_quantity) FROM lineitem WHERE l_orderkey % 1000 = 7", True),
    "Many views have its keys": ("SELECT l_shipmode, sum(l_extendedprice) FROM lineitem GROUP BY 1", True),
    "None has its aggregate": ("SELECT l_shipmode, max(l_extendedprice) FROM lineitem GROUP BY 1", False),
    "None has its columns": ("SELECT max(l_comment) FROM lineitem WHERE l_suppkey = 7", False),
    "None has its table": ("SELECT max(o_totalprice) FROM orders WHERE o_custkey = 7", False),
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
            name = f"default_catalog.marts.view_{number}"
            turn, kind = divmod(number, len(VIEWS))
            view = VIEWS[kind].format(number=turn, keys=GROUPINGS[turn % len(GROUPINGS)])
            sql(f"CREATE MATERIALIZED VIEW {name} REFRESH DEFERRED MANUAL AS {view}")
            sql(f"REFRESH MATERIALIZED VIEW {name} WITH SYNC MODE")
        for query, is_answered in QUERIES.values():
            if sql.uses_view(query) != is_answered:
                raise AssertionError(f"a view should {'' if is_answered else 'not '}answer {query}")
        after = planning_milliseconds(sql)
    print_conditions(lake.scale, ["Medians of 200 calls of EXPLAIN, which no cached plan serves"])
    rows = ([case, f"{before[case]:.2f}", f"{after[case]:.2f}"] for case in QUERIES)
    print_table(["Query", "No views, ms", f"{options.views:,} views, ms"], rows)


def planning_milliseconds(sql: Client) -> dict[str, float]:
    calls = {case: [timed(sql, f"EXPLAIN {query}")[0] for _ in range(200)] for case, (query, _) in QUERIES.items()}
    return {case: 1000 * statistics.median(seconds) for case, seconds in calls.items()}


if __name__ == "__main__":
    main()
