"""The view of api_query after 1% of its tables' rows change: its refresh against a full one, and queries before it.

New orders either follow the last old one in time, or are backdated, so that they touch a fifth of the view's groups.
After each refresh, the view's totals are checked against DuckDB's.
"""

import statistics
from datetime import date

from api_query import BASE, QUERY, SORT_KEY
from changing_lake import ChangingLake, Step
from common import new_server, option_parser, prepare_lake, print_conditions, print_table, progress, timed
from harness.answers import assert_same_rows
from harness.server import Client, directory_catalog

VIEW = "default_catalog.marts.shipping"
TOTALS = """SELECT c_nationkey, c_mktsegment, l_shipmode, count(*), max(l_shipdate), sum(revenue), sum(line_count)
FROM {} GROUP BY 1, 2, 3"""
TRUE_TOTALS = TOTALS.format(f"({BASE})")
MONTHS = [[f"DATE '{date(1995, month, day)}'" for day in (1, 28)] for month in (3, 9)]
LOOKUPS = [QUERY.format(nation, *MONTHS[nation % 2]) for nation in range(5)]

# In the order of the lake's history, each with the least that full ÷ actual should be at scale 10.
CASES = {
    "unchanged": ("Nothing changed", 1),
    "append": ("1% new orders and their lines, of the next 24 days", 20),
    "backdated": ("1% new orders and their lines, dated all over the past", 20),
    "unrefreshed": ("The same again, and queries before the refresh", 20),
    "range": ("1% of lines in a key range deleted, by delete files", 10),
    "range-rewritten": ("1% of lines in a key range deleted, by rewriting files", 1),
    "scattered": ("1% of lines deleted from every file, by delete files", 1),
    "scattered-rewritten": ("1% of lines deleted from every file, by rewriting files", 1),
}


def refresh(sql: Client, step: Step, clause: str = "") -> float:
    seconds, _ = timed(sql, f"REFRESH MATERIALIZED VIEW {VIEW} {clause} WITH SYNC MODE")
    assert_same_rows(sql(TOTALS.format(VIEW)), step.answers[TRUE_TOTALS], "the view's totals")
    return seconds


def measure_refresh(sql: Client, step: Step, case: str) -> list[str]:
    mode = sql(f"EXPLAIN REFRESH MATERIALIZED VIEW {VIEW}")[0][0] if case == "unchanged" else None
    seconds = refresh(sql, step)
    mode = mode or sql.value("SELECT LAST_EXECUTED_REFRESH_MODE FROM information_schema.materialized_views")
    # It also leaves the next case a view that no delta has touched.
    full = refresh(sql, step, "FORCE")
    title, target = CASES[case]
    progress(f"{title}: {mode} in {seconds:.3f} s, against {full:.2f} s")
    return [title, mode.removeprefix("Mode: "), f"{seconds:.3f}", f"{full:.2f}", f"{full / seconds:.1f}", str(target)]


def measure_stale_queries(sql: Client, step: Step, calls: int) -> list[list[str]]:
    def run(count: int) -> list[float]:
        times = []
        for call in range(count):
            query = LOOKUPS[call % len(LOOKUPS)]
            seconds, rows = timed(sql, query)
            assert_same_rows(rows, step.answers[query], query, ordered=True)
            times.append(seconds)
        return times

    first, *later = run(1 + calls)
    if not sql.uses_view(LOOKUPS[0]):
        raise AssertionError(f"the view is not used: {sql.text(f'TRACE REASON MV {LOOKUPS[0]}')}")
    sql("SET enable_materialized_view_rewrite = false")
    base = statistics.median(run(2 * len(LOOKUPS))[len(LOOKUPS) :])
    sql("SET enable_materialized_view_rewrite = true")
    stale = statistics.median(later)
    return [
        ["On the base tables, median", f"{1000 * base:.1f}", "", ""],
        ["On the stale view, first", f"{1000 * first:.1f}", f"{base / first:.2f}", ""],
        ["On the stale view, median", f"{1000 * stale:.3f}", f"{base / stale:.0f}", str(CASES["unrefreshed"][1])],
    ]


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil"])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES), help="the changes to time")
    parser.add_argument("--calls", type=int, default=1000, help="timed calls on the stale view")
    options = parser.parse_args()
    changes = [(case, [TRUE_TOTALS, *(LOOKUPS if case == "unrefreshed" else [])]) for case in CASES]
    lake = ChangingLake(prepare_lake(options), changes)
    refreshes, queries = [], []
    with new_server(options) as server:
        sql = server.client()
        sql("CREATE DATABASE marts")
        sql.create_catalog("lake", directory_catalog(lake.warehouse.as_uri()))
        sql("USE lake.tpch")
        sql(f"CREATE MATERIALIZED VIEW {VIEW} ORDER BY ({SORT_KEY}) REFRESH DEFERRED MANUAL AS {BASE}")
        built_at = None
        for number, case in enumerate(CASES):
            if case not in options.cases:
                continue
            if built_at != (before := max(number - 1, 0)):
                lake.wind_to(before)
                progress(f"Built in {refresh(sql, lake.steps[before], 'FORCE'):.2f} s")
            lake.wind_to(number)
            if case == "unrefreshed":
                queries = measure_stale_queries(sql, lake.steps[number], options.calls)
            else:
                refreshes.append(measure_refresh(sql, lake.steps[number], case))
                built_at = number
    print_conditions(options.scale, ["One run of each refresh. The tables' old files and the view are in the caches"])
    print_table(["Change", "Mode", "Refresh, s", "Full, s", "Ratio", "Target at scale 10"], refreshes)
    print_table(["Query after a backdated append", "ms", "Ratio", "Target at scale 10"], queries)


if __name__ == "__main__":
    main()
