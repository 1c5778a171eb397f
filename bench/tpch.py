"""The 22 TPC-H queries."""

import random
import re

from common import prepare_lake
from harness import tpch
from suite import ON_S3, Suite, run_suite, suite_parser

# Other values that the specification allows for each query's parameters.
OTHER_PARAMETERS = {
    1: {"'90'": "'68'"},
    2: {"= 15": "= 38", "BRASS": "STEEL", "EUROPE": "ASIA"},
    3: {"BUILDING": "MACHINERY", "1995-03-15": "1995-03-27"},
    4: {"1993-07-01": "1996-10-01"},
    5: {"ASIA": "AFRICA", "1994-01-01": "1997-01-01"},
    6: {"1994-01-01": "1996-01-01", "0.06": "0.03", "24": "25"},
    7: {"FRANCE": "JAPAN", "GERMANY": "KENYA"},
    8: {"BRAZIL": "INDIA", "AMERICA": "ASIA", "ECONOMY ANODIZED STEEL": "SMALL BRUSHED TIN"},
    9: {"green": "orchid"},
    10: {"1993-10-01": "1994-06-01"},
    11: {"GERMANY": "PERU"},
    12: {"'MAIL', 'SHIP'": "'RAIL', 'FOB'", "1994-01-01": "1997-01-01"},
    13: {"special": "pending", "requests": "deposits"},
    14: {"1995-09-01": "1993-04-01"},
    15: {"1996-01-01": "1994-08-01"},
    16: {
        "#45": "#21",
        "MEDIUM POLISHED": "LARGE PLATED",
        "49, 14, 23, 45, 19, 3, 36, 9": "2, 7, 11, 20, 28, 33, 41, 50",
    },
    17: {"#23": "#52", "MED BOX": "JUMBO CAN"},
    18: {"300": "313"},
    19: {"#12": "#41", "#23": "#15", "#34": "#53", "= 1 and": "= 7 and", "= 1 +": "= 7 +", "= 20 ": "= 26 "},
    20: {"forest": "linen", "1994-01-01": "1996-01-01", "CANADA": "EGYPT"},
    21: {"SAUDI ARABIA": "ROMANIA"},
    22: {"'13', '31', '23', '29', '30', '18', '17'": "'11', '20', '24', '27', '32', '33', '15'"},
}

# Each table is sorted by its primary key, as the files that DuckDB copies are.
KEYS = {
    "lineitem": "l_orderkey",
    "orders": "o_orderkey",
    "partsupp": "ps_partkey",
    "part": "p_partkey",
    "customer": "c_custkey",
    "supplier": "s_suppkey",
    "nation": "n_nationkey",
    "region": "r_regionkey",
}


def main() -> None:
    parser = suite_parser(__doc__, scale=10)
    parser.add_argument("--other-parameters", action="store_true", help="in place of the validation parameters")
    parser.add_argument("--shuffle", type=int, metavar="SEED", help="shuffle every FROM list")
    parser.add_argument("--native", action="store_true", help="warm runs on Hydrofoil's and DuckDB's own tables")
    parser.add_argument("--volume", action="store_true", help="warm runs on own tables, local and in a volume on S3")
    options = parser.parse_args()
    if options.volume:
        options.native, options.engines = True, ["hydrofoil", ON_S3]
    layouts = {table: f"DUPLICATE KEY ({key})" for table, key in KEYS.items() if options.native}
    if options.native:
        options.engines, options.warm_only = [name for name in options.engines if name != "datafusion"], True
    lake = prepare_lake(options)
    queries = tpch.queries(lake.scale)
    if options.other_parameters:
        queries = {number: substituted(query, OTHER_PARAMETERS[number]) for number, query in queries.items()}
    if options.shuffle is not None:
        chance = random.Random(options.shuffle)
        queries = {number: tpch.with_shuffled_tables(query, chance) for number, query in queries.items()}
    tables = {table: lake.folder(table) / ("data" if table in tpch.ICEBERG_TABLES else "") for table in tpch.TABLES}
    database = lake.warehouse / tpch.DATABASE
    run_suite(Suite("TPC-H", database, queries, tables, tpch.PARTITION_COLUMNS, layouts=layouts), options)


def substituted(query: str, values: dict[str, str]) -> str:
    if missing := [old for old in values if old not in query]:
        raise ValueError(f"no {missing} in {query}")
    return re.sub("|".join(map(re.escape, values)), lambda found: values[found[0]], query)


if __name__ == "__main__":
    main()
