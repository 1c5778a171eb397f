"""Statements whose replies are compared with those of a real Trino, which trino_protocol.json records."""

from pathlib import Path
from urllib.parse import quote_plus

from harness.answers import open_duckdb
from harness.server import directory_catalog

NUMBER_COUNT = 150_000
RECORDING = Path(__file__).with_name("trino_protocol.json")

HEADERS = {
    "X-Trino-Catalog": "memory",
    "X-Trino-Schema": "shop",
    "X-Trino-Time-Zone": "UTC",
    "X-Trino-Client-Capabilities": "PARAMETRIC_DATETIME",
}

# Trino makes the table from this. For Hydrofoil, DuckDB writes the same rows from `ITEMS_IN_DUCKDB`.
ITEMS = r"""SELECT * FROM (VALUES
    (BIGINT '1', true, TINYINT '-8', SMALLINT '300', 70000, REAL '0.1', DOUBLE '1e100', CAST(-0.05 AS decimal(10,2)),
     CAST('say "é" \' || chr(10) || chr(1) AS varchar), X'00ff10', DATE '2024-02-29', TIME '03:04:05.000006',
     TIMESTAMP '1969-12-31 23:59:59.999999', CAST(ARRAY['a', NULL] AS array(varchar)),
     MAP(ARRAY[1, 2], ARRAY[1e0, NULL]), CAST(ROW(1, DATE '2024-01-01') AS row(n integer, since date))),
    (2, false, TINYINT '0', SMALLINT '0', 0,
        CAST(nan() AS real), -infinity(), 12345678.9, '', X'', DATE '0001-01-01', TIME '00:00:00',
     TIMESTAMP '2024-01-02 03:04:05', ARRAY[], MAP(), CAST(ROW(NULL, NULL) AS row(n integer, since date))),
    (3, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)
) AS t (id, flag, tiny, small, n, ratio, wide, price, name, bytes, day, clock, seen, tags, sizes, origin)"""
ITEMS_IN_DUCKDB = r"""SELECT * FROM (VALUES
    (1::bigint, true, -8::tinyint, 300::smallint, 70000, 0.1::real, 1e100, -0.05::decimal(10,2),
     'say "é" \' || chr(10) || chr(1), '\x00\xff\x10'::blob, DATE '2024-02-29', TIME '03:04:05.000006',
     TIMESTAMP '1969-12-31 23:59:59.999999', ['a', NULL], MAP {1: 1e0, 2: NULL}, {n: 1, since: DATE '2024-01-01'}),
    (2, false, 0::tinyint, 0::smallint, 0, 'nan'::real, '-inf'::double, 12345678.90::decimal(10,2), '', ''::blob,
     DATE '0001-01-01', TIME '00:00:00', TIMESTAMP '2024-01-02 03:04:05', [], MAP {}, {n: NULL, since: NULL}),
    (3, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)
) AS t (id, flag, tiny, small, n, ratio, wide, price, name, bytes, day, clock, seen, tags, sizes, origin)"""

PREPARED = {
    "X-Trino-Prepared-Statement": ",".join(
        f"{name}={quote_plus(text)}"
        for name, text in {
            "by_id": "SELECT id, price AS p, n + 1 FROM items WHERE id > ? AND day < ? ORDER BY id",
            "plain": "SELECT 1 AS one",
            "listing": "SHOW TABLES",
        }.items()
    )
}
OLD_CLIENT = {"X-Trino-Client-Capabilities": ""}
JDBC_TABLES = ["attributes", "procedure_columns", "procedures", "pseudo_columns", "super_tables", "super_types", "udts"]
IN_SHOP = "table_cat = 'memory' AND table_schem = 'shop'"

# In the forms that these tools write.
TOOLS = {
    "Metabase": [
        "SHOW TABLES FROM \"shop\" LIKE 'items'",
        'SELECT current_timezone() AS "time-zone"',
        """-- Metabase:: userID: 1 queryType: MBQL
        SELECT DATE_TRUNC('month', "shop"."items"."seen") AS "seen", COUNT(*) AS "count",
        SUM("shop"."items"."price") AS "sum"
        FROM "shop"."items" GROUP BY DATE_TRUNC('month', "shop"."items"."seen")
        ORDER BY DATE_TRUNC('month', "shop"."items"."seen") ASC""",
        """SELECT "source"."id" AS "id", "source"."short" AS "short" FROM (SELECT "shop"."items"."id" AS "id",
        SUBSTRING("shop"."items"."name", 1, 1234) AS "short" FROM "shop"."items") AS "source" ORDER BY 1 LIMIT 10000""",
        """SELECT day_of_week("day") AS "d", CAST("n" AS double) / NULLIF(CAST("id" AS double), 0) AS "r"
        FROM "shop"."items"
        WHERE "day" >= DATE_ADD('day', -30, date('2024-03-01')) AND LOWER("name") LIKE '%say%'""",
    ],
    "DBeaver": [
        "SELECT * FROM memory.shop.items x WHERE id = 3 LIMIT 200",
        "SELECT COUNT(*) FROM memory.shop.items x",
    ],
    "Tableau": [
        """SELECT "items"."flag" AS "flag", SUM("items"."n") AS "sum_n_ok" FROM "shop"."items" "items"
        GROUP BY 1 ORDER BY 1""",
        'SELECT SUM(1) AS "cnt_items_ok" FROM "shop"."items" "items" HAVING (COUNT(1) > 0)',
        """SELECT CAST(EXTRACT(YEAR FROM "items"."seen") AS BIGINT) AS "yr_seen_ok"
        FROM "shop"."items" "items" GROUP BY 1 ORDER BY 1""",
    ],
    "Grafana": [
        """SELECT FROM_UNIXTIME(FLOOR(TO_UNIXTIME(seen)/60)*60) AS time, count(*) AS value FROM items
        WHERE seen BETWEEN TIMESTAMP '2024-01-01 00:00:00' AND TIMESTAMP '2024-01-03 00:00:00' GROUP BY 1 ORDER BY 1""",
        "SELECT id FROM items WHERE day BETWEEN date '2024-01-01' AND date '2024-12-31'",
    ],
}

# A statement, or one with further headers.
CASES = {
    "every type": "SELECT * FROM items ORDER BY id",
    "no rows": "SELECT id FROM items WHERE id < 0",
    "times for an old client": ("SELECT clock, seen, ARRAY[seen] AS nested FROM items ORDER BY id", OLD_CLIENT),
    "a zone for an old client": ("SELECT TIMESTAMP '2024-07-01 12:00:00.123567 UTC' AS t", OLD_CLIENT),
    "literals": "SELECT NULL, 'abc', 1.50, 1, 1e0 AS x, 2 AS x",
    "precisions": "SELECT TIMESTAMP '2024-01-02 03:04:05', TIMESTAMP '2024-01-02 03:04:05.120', TIME '01:02:03.4'",
    "zones": "SELECT TIMESTAMP '2024-07-01 12:00:00.123 Europe/Paris', ARRAY[TIMESTAMP '2024-01-01 00:00:00 +05:30']",
    "types sent as text": "SELECT JSON '{\"a\": [1]}', INTERVAL '26' HOUR, INTERVAL '14' MONTH",
    "a row without names": "SELECT ROW(1, 'a') AS r",
    "keys of maps": """SELECT MAP(ARRAY[DATE '2024-01-01'], ARRAY[1]), MAP(ARRAY[true], ARRAY[X'01']),
        MAP(ARRAY[1.5], ARRAY['a']), MAP(ARRAY['k"'], ARRAY[ARRAY[1]]), MAP(ARRAY[1e0], ARRAY[1])""",
    "use": "USE memory.shop",
    "use a schema": "USE shop",
    "set time zone": "SET TIME ZONE 'Asia/Tokyo'",
    "set local time zone": "SET TIME ZONE LOCAL",
    "set session": "SET SESSION query_max_run_time = '10m'",
    "set a tuning property": "SET SESSION join_distribution_type = 'BROADCAST'",
    "reset session": "RESET SESSION query_max_run_time",
    "prepare": "PREPARE q FROM SELECT 1",
    "deallocate": ("DEALLOCATE PREPARE plain", PREPARED),
    "execute": ("EXECUTE by_id USING 0, DATE '2000-01-01'", PREPARED),
    "execute a listing": ("EXECUTE listing", PREPARED),
    "execute immediate": """EXECUTE IMMEDIATE 'SELECT ''it''''s ?'' AS a, ? AS b, 2 * ? AS c, 1 -? AS d'
        USING 'x''', 1 + 2, -1""",
    "a parameter as the limit": "EXECUTE IMMEDIATE 'SELECT id FROM items ORDER BY id LIMIT ?' USING 2",
    "describe input": ("DESCRIBE INPUT by_id", PREPARED),
    "describe no input": ("DESCRIBE INPUT plain", PREPARED),
    "describe output": ("DESCRIBE OUTPUT by_id", PREPARED),
    "commit": "COMMIT",
    "show catalogs": "SHOW CATALOGS LIKE 'mem%'",
    "show no functions": "SHOW FUNCTIONS LIKE 'no such%'",
    "show schemas": "SHOW SCHEMAS FROM memory LIKE '%h%'",
    "show tables": 'SHOW TABLES FROM "memory"."shop"',
    "show tables with an escape": "SHOW TABLES LIKE 'item#_' ESCAPE '#'",
    "describe": 'DESCRIBE "memory"."shop"."items"',
    "show columns": "SHOW COLUMNS FROM ITEMS LIKE 'pr%'",
    "schemata": "SELECT * FROM information_schema.schemata WHERE schema_name = 'shop'",
    "tables": "SELECT * FROM information_schema.tables WHERE table_schema = 'shop'",
    "views": "SELECT * FROM information_schema.views",
    "columns": """SELECT table_catalog, table_schema, table_name, column_name, ordinal_position, column_default,
        is_nullable, data_type, comment, extra_info FROM information_schema.columns
        WHERE table_name = 'items' ORDER BY 5""",
    "table comments": """SELECT * FROM system.metadata.table_comments
        WHERE catalog_name = 'memory' AND schema_name = 'shop'""",
    "materialized views": """SELECT catalog_name, schema_name, name, comment, definition
        FROM system.metadata.materialized_views""",
    "metadata catalogs": "SELECT catalog_name FROM system.metadata.catalogs WHERE catalog_name = 'memory'",
    "jdbc catalogs": "SELECT * FROM system.jdbc.catalogs WHERE table_cat IN ('memory', 'system') ORDER BY 1",
    "jdbc schemas": """SELECT * FROM system.jdbc.schemas
        WHERE table_catalog = 'memory' AND table_schem NOT IN ('default', 'big') ORDER BY 1""",
    "jdbc tables": f"SELECT * FROM system.jdbc.tables WHERE {IN_SHOP}",
    "jdbc columns": f"SELECT * FROM system.jdbc.columns WHERE {IN_SHOP} ORDER BY ordinal_position",
    "jdbc table types": "SELECT * FROM system.jdbc.table_types ORDER BY 1",
    "jdbc types": """SELECT * FROM system.jdbc.types WHERE type_name IN ('boolean', 'tinyint', 'smallint', 'bigint',
        'real', 'double', 'varbinary', 'date', 'json', 'uuid') ORDER BY type_name""",
    **{f"jdbc {table}": f"SELECT * FROM system.jdbc.{table}" for table in JDBC_TABLES},
    **{f"{tool} {number}": text for tool, texts in TOOLS.items() for number, text in enumerate(texts, 1)},
    "bad syntax": "SELECT FROM WHERE",
    "no such catalog": "SELECT * FROM nope.shop.items",
    "no such schema": "SELECT * FROM nope.items",
    "no such table": "SELECT * FROM nope",
    "no such column": "SELECT nope FROM items",
    "no such function": "SELECT nope(1)",
    "no such property": "SET SESSION nope = 1",
    "no such statement": "EXECUTE nope",
    "too few arguments": ("EXECUTE by_id USING 1", PREPARED),
    "an argument that is a column": ("EXECUTE by_id USING id, DATE '2000-01-01'", PREPARED),
    "division by zero": "SELECT n / (id - id) FROM items",
    "overflow": "SELECT 9223372036854775807 + id FROM items",
    "a failed cast": "SELECT CAST(name AS integer) FROM items",
    "a missing schema that is not needed": ("SELECT 1 AS one", {"X-Trino-Schema": "nope"}),
}


def attach_shop(server):
    """Gives Hydrofoil `memory.shop.items`, and `memory.big.numbers` for results of several pages."""
    lake = server.directory / "lake"
    numbers = f"SELECT range AS n, 'row ' || lpad(range::varchar, 20, '0') AS label FROM range({NUMBER_COUNT})"
    with open_duckdb() as duckdb:
        for table, query in {"shop/items": ITEMS_IN_DUCKDB, "big/numbers": numbers}.items():
            (lake / table).mkdir(parents=True)
            duckdb.execute(f"COPY ({query}) TO '{lake / table}/0.parquet'")
    server.client().create_catalog("memory", directory_catalog(lake.as_uri()))


def answer(protocol, case):
    statement, headers = (case, {}) if isinstance(case, str) else case
    return protocol.answer(statement, headers)
