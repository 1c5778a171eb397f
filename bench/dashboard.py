"""The tiles of a sales dashboard over TPC-H, and the filters that its users pick."""

import random
from collections.abc import Collection
from datetime import date, timedelta

REVENUE = "sum(l_extendedprice * (1 - l_discount))"
SALES = "lineitem JOIN orders ON l_orderkey = o_orderkey JOIN customer ON o_custkey = c_custkey"
BUYERS = "orders JOIN customer ON o_custkey = c_custkey JOIN nation ON c_nationkey = n_nationkey"

# `months` is a range of whole months, and `days` one of any days.
TEMPLATES = {
    "pricing summary": f"""SELECT l_returnflag, l_linestatus, sum(l_quantity), {REVENUE}, avg(l_discount), count(*)
        FROM lineitem WHERE l_shipdate <= {{day}} GROUP BY 1, 2 ORDER BY 1, 2""",
    "daily revenue": f"""SELECT l_shipdate, {REVENUE} FROM lineitem
        WHERE l_shipmode = {{mode}} AND l_shipdate {{days}} GROUP BY 1 ORDER BY 1""",
    "discount given": """SELECT sum(l_extendedprice * l_discount) FROM lineitem
        WHERE l_shipdate >= {month} AND l_shipdate < {later_month}
            AND l_discount BETWEEN {discount} AND {discount} + 0.02 AND l_quantity < {quantity}""",
    "late shipments": """SELECT l_shipmode, sum(CASE WHEN o_orderpriority IN ('1-URGENT', '2-HIGH') THEN 1 ELSE 0 END),
            count(*)
        FROM orders JOIN lineitem ON o_orderkey = l_orderkey
        WHERE l_shipmode IN ({modes}) AND l_commitdate < l_receiptdate AND l_receiptdate {days}
        GROUP BY 1 ORDER BY 1""",
    "segment revenue": f"""SELECT c_mktsegment, {REVENUE} FROM {SALES}
        WHERE c_nationkey = {{nation_key}} AND o_orderdate {{days}} GROUP BY 1 ORDER BY 1""",
    "monthly trend": f"""WITH sales AS (SELECT * FROM {SALES})
        SELECT year(o_orderdate) AS y, month(o_orderdate) AS m, {REVENUE} FROM sales
        WHERE c_mktsegment = {{segment}} AND c_nationkey IN ({{nation_keys}}) GROUP BY 1, 2 ORDER BY 1, 2""",
    "returns by nation": f"""SELECT c_nationkey, {REVENUE} AS lost FROM {SALES}
        WHERE l_returnflag = 'R' AND c_mktsegment = {{segment}} AND o_orderdate {{months}}
        GROUP BY 1 ORDER BY lost DESC, 1 LIMIT 10""",
    "top brands": f"""SELECT p_brand, {REVENUE} AS revenue FROM lineitem JOIN part ON l_partkey = p_partkey
        WHERE p_size <= {{size}} AND l_shipdate {{months}} GROUP BY 1 ORDER BY revenue DESC, 1 LIMIT 5""",
    "promotions": f"""SELECT sum(CASE WHEN p_type LIKE 'PROMO%' THEN l_extendedprice * (1 - l_discount) ELSE 0 END),
            {REVENUE}
        FROM lineitem, part WHERE l_partkey = p_partkey AND p_brand = {{brand}} AND l_shipdate {{days}}""",
    "supplier nations": f"""SELECT n_name, {REVENUE} AS revenue
        FROM lineitem, supplier, nation, region
        WHERE l_suppkey = s_suppkey AND s_nationkey = n_nationkey AND n_regionkey = r_regionkey
            AND r_name = {{region}} AND l_shipdate {{days}} GROUP BY 1 ORDER BY revenue DESC, 1""",
    "order backlog": """SELECT o_orderpriority, count(*), sum(o_totalprice) FROM orders
        WHERE o_orderstatus = {status} AND o_orderdate {days} GROUP BY 1 ORDER BY 1""",
    "order size": f"""SELECT n_name, avg(o_totalprice), max(o_totalprice) FROM {BUYERS}
        WHERE c_mktsegment = {{segment}} AND o_orderdate {{months}}
        GROUP BY 1 HAVING count(*) > {{quantity}} ORDER BY 1""",
    "orders with late lines": """SELECT o_orderpriority, count(*) FROM orders
        WHERE o_orderdate {days}
            AND EXISTS (SELECT * FROM lineitem WHERE l_orderkey = o_orderkey AND l_commitdate < l_receiptdate)
        GROUP BY 1 ORDER BY 1""",
    "stock value": """SELECT p_mfgr, sum(ps_supplycost * ps_availqty)
        FROM partsupp JOIN part ON ps_partkey = p_partkey JOIN supplier ON ps_suppkey = s_suppkey
        WHERE s_nationkey = {nation_key} AND p_size > {size} GROUP BY 1 ORDER BY 1""",
    "shipping share": """WITH daily AS (
            SELECT l_shipdate, l_shipinstruct, l_shipmode, sum(l_quantity) AS units FROM lineitem GROUP BY 1, 2, 3)
        SELECT l_shipinstruct, sum(units), max(units) FROM daily
        WHERE l_shipmode = {mode} AND l_shipdate {days} GROUP BY 1 ORDER BY 1""",
}

MODES = ["AIR", "FOB", "MAIL", "RAIL", "REG AIR", "SHIP", "TRUCK"]
SEGMENTS = ["AUTOMOBILE", "BUILDING", "FURNITURE", "HOUSEHOLD", "MACHINERY"]
REGIONS = ["AFRICA", "AMERICA", "ASIA", "EUROPE", "MIDDLE EAST"]


def workload(seed: int, count: int, seen: Collection[str] = ()) -> list[tuple[str, str]]:
    """Each query with its tile's name. The tiles take turns, and no query is repeated or among `seen`."""
    generator = random.Random(seed)
    tiles = list(TEMPLATES)
    queries: dict[str, str] = {}
    while len(queries) < count:
        tile = tiles[len(queries) % len(tiles)]
        query = TEMPLATES[tile].format(**_filters(generator))
        if query not in seen:
            queries[query] = tile
    return [(tile, query) for query, tile in queries.items()]


def _filters(generator: random.Random) -> dict[str, object]:
    day = date(1992, 3, 1) + timedelta(generator.randrange(2200))
    last_day = day + timedelta(generator.choice([6, 13, 29, 89, 364]))
    first = generator.randrange(72)
    month, later_month = (date(1992 + n // 12, n % 12 + 1, 1) for n in (first, first + generator.choice([1, 3, 12])))
    return {
        "day": f"DATE '{day}'",
        "days": f"BETWEEN DATE '{day}' AND DATE '{last_day}'",
        "month": f"DATE '{month}'",
        "later_month": f"DATE '{later_month}'",
        "months": f"BETWEEN DATE '{month}' AND DATE '{later_month - timedelta(1)}'",
        "mode": f"'{generator.choice(MODES)}'",
        "modes": ", ".join(f"'{mode}'" for mode in generator.sample(MODES, generator.randint(1, 3))),
        "segment": f"'{generator.choice(SEGMENTS)}'",
        "region": f"'{generator.choice(REGIONS)}'",
        "status": f"'{generator.choice('FOP')}'",
        "brand": f"'Brand#{generator.randint(1, 5)}{generator.randint(1, 5)}'",
        "nation_key": generator.randrange(25),
        "nation_keys": ", ".join(map(str, generator.sample(range(25), generator.randint(1, 3)))),
        "discount": f"0.0{generator.randint(1, 7)}",
        "quantity": generator.randint(5, 45),
        "size": generator.randint(5, 45),
    }
