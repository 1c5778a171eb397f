"""The 13 queries of the Star Schema Benchmark. Q11 is its Q1.1.

The tables do not come from its generator. They are derived from the TPC-H data, on which it is based, and have only
the columns that the queries read. So customer, supplier and part have TPC-H's sizes, which are larger.
"""

import shutil
from pathlib import Path

from common import prepare_lake
from harness import tpch
from suite import Suite, run_suite, suite_parser


def place(table: str) -> str:
    key, p = f"{table[:4]}key", table[0]
    return f"""
        SELECT {p}_{key}::INT AS {p}_{key}, rpad(n_name, 9, ' ') || (hash({p}_{key}) % 10) AS {p}_city,
            n_name AS {p}_nation, r_name AS {p}_region
        FROM {table} JOIN nation ON {p}_nationkey = n_nationkey JOIN region ON n_regionkey = r_regionkey ORDER BY 1"""


TABLES = {
    "lineorder": """
        SELECT l_orderkey AS lo_orderkey, o_custkey::INT AS lo_custkey, l_partkey::INT AS lo_partkey,
            l_suppkey::INT AS lo_suppkey, strftime(o_orderdate, '%Y%m%d')::INT AS lo_orderdate,
            l_quantity::INT AS lo_quantity, (l_extendedprice * 100)::INT AS lo_extendedprice,
            (l_discount * 100)::INT AS lo_discount, (l_extendedprice * (1 - l_discount) * 100)::INT AS lo_revenue,
            (l_extendedprice / l_quantity * 60)::INT AS lo_supplycost
        FROM lineitem JOIN orders ON l_orderkey = o_orderkey ORDER BY 1""",
    "customer": place("customer"),
    "supplier": place("supplier"),
    "part": """
        SELECT p_partkey::INT AS p_partkey, 'MFGR#' || p_brand[7] AS p_mfgr, 'MFGR#' || p_brand[7:8] AS p_category,
            'MFGR#' || p_brand[7:8] || (hash(p_partkey) % 40 + 1) AS p_brand
        FROM part ORDER BY 1""",
    "dates": """
        SELECT strftime(d, '%Y%m%d')::INT AS d_datekey, year(d)::INT AS d_year,
            strftime(d, '%Y%m')::INT AS d_yearmonthnum, strftime(d, '%b%Y') AS d_yearmonth,
            (dayofyear(d) // 7 + 1)::INT AS d_weeknuminyear
        FROM range(DATE '1992-01-01', DATE '1999-01-01', INTERVAL 1 DAY) AS days (d)""",
}

FLIGHT_1 = """
    select sum(lo_extendedprice * lo_discount) as revenue from lineorder, dates where lo_orderdate = d_datekey and {}"""
FLIGHT_2 = """
    select sum(lo_revenue), d_year, p_brand from lineorder, dates, part, supplier
    where lo_orderdate = d_datekey and lo_partkey = p_partkey and lo_suppkey = s_suppkey and {}
    group by d_year, p_brand order by d_year, p_brand"""
FLIGHT_3 = """
    select c_{0}, s_{0}, d_year, sum(lo_revenue) as revenue from customer, lineorder, supplier, dates
    where lo_custkey = c_custkey and lo_suppkey = s_suppkey and lo_orderdate = d_datekey and {1}
    group by c_{0}, s_{0}, d_year order by d_year, revenue desc"""
FLIGHT_4 = """
    select d_year, {0}, sum(lo_revenue - lo_supplycost) as profit from dates, customer, supplier, part, lineorder
    where lo_custkey = c_custkey and lo_suppkey = s_suppkey and lo_partkey = p_partkey and lo_orderdate = d_datekey
        and c_region = 'AMERICA' and {1}
    group by d_year, {0} order by d_year, {0}"""
YEARS = "d_year >= 1992 and d_year <= 1997"
LAST_YEARS = "(d_year = 1997 or d_year = 1998)"
CITIES = "(c_city = 'UNITED KI1' or c_city = 'UNITED KI5') and (s_city = 'UNITED KI1' or s_city = 'UNITED KI5')"
MAKERS = "(p_mfgr = 'MFGR#1' or p_mfgr = 'MFGR#2')"
QUERIES = {
    11: FLIGHT_1.format("d_year = 1993 and lo_discount between 1 and 3 and lo_quantity < 25"),
    12: FLIGHT_1.format("d_yearmonthnum = 199401 and lo_discount between 4 and 6 and lo_quantity between 26 and 35"),
    13: FLIGHT_1.format(
        "d_weeknuminyear = 6 and d_year = 1994 and lo_discount between 5 and 7 and lo_quantity between 26 and 35"
    ),
    21: FLIGHT_2.format("p_category = 'MFGR#12' and s_region = 'AMERICA'"),
    22: FLIGHT_2.format("p_brand between 'MFGR#2221' and 'MFGR#2228' and s_region = 'ASIA'"),
    23: FLIGHT_2.format("p_brand = 'MFGR#2239' and s_region = 'EUROPE'"),
    31: FLIGHT_3.format("nation", f"c_region = 'ASIA' and s_region = 'ASIA' and {YEARS}"),
    32: FLIGHT_3.format("city", f"c_nation = 'UNITED STATES' and s_nation = 'UNITED STATES' and {YEARS}"),
    33: FLIGHT_3.format("city", f"{CITIES} and {YEARS}"),
    34: FLIGHT_3.format("city", f"{CITIES} and d_yearmonth = 'Dec1997'"),
    41: FLIGHT_4.format("c_nation", f"s_region = 'AMERICA' and {MAKERS}"),
    42: FLIGHT_4.format("s_nation, p_category", f"s_region = 'AMERICA' and {LAST_YEARS} and {MAKERS}"),
    43: FLIGHT_4.format("s_city, p_brand", f"s_nation = 'UNITED STATES' and {LAST_YEARS} and p_category = 'MFGR#14'"),
}


def main() -> None:
    options = suite_parser(__doc__, scale=10).parse_args()
    database = options.data.resolve() / f"ssb-{options.scale:g}" / "ssb"
    if not database.exists():
        derive(prepare_lake(options), database)
    run_suite(Suite("Star Schema Benchmark", database, QUERIES, {table: database / table for table in TABLES}), options)


def derive(lake: tpch.DemoLake, database: Path) -> None:
    draft = database.with_name(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    with lake.open_duckdb() as connection:
        for table, query in TABLES.items():
            (draft / table).mkdir(parents=True)
            connection.sql(query).write_parquet(str(draft / table / "data.parquet"))
    draft.rename(database)


if __name__ == "__main__":
    main()
