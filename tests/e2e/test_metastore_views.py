"""Views that Spark, Trino and Hive keep in a metastore."""

import base64
import itertools
import json

import pyarrow as pa
import pytest

import record_trino_views as trino
from harness.metastore import Metastore
from harness.server import metastore_catalog
from spark_session import client_of_warehouse, spark_session
from view_cases import READ, SHARED, SHARED_REFUSED, comparable, create_table, register_view, select

SPARK_ANSWERED = {
    **SHARED,
    "own_forms": select(
        """n DIV 2; n == 7; n <=> NULL; "it\\'s" || `S`; nvl(n, 1); instr(s, 'a'); datediff(day, ts); date_sub(day, 3);
        to_date(ts); tags[0]; CAST(d / 1e3 AS int); CAST(day AS string); day >= '2024-01-31'; round(price, 4)"""
    ),
    "semi": "SELECT /*+ BROADCAST(b) */ a.id FROM spark_catalog.spark_views.t a LEFT SEMI JOIN t b ON a.id = b.n - 5",
}
SPARK_REFUSED = {
    **SHARED_REFUSED,
    "text_and_number": (select("digits = 7"), "mixing varchar and int"),
    "mixed_union": ("SELECT digits FROM t UNION ALL SELECT n FROM t", "mixing varchar and int"),
    "skips_nulls": (select("greatest(n, 1)"), "greatest"),
    "suffix": ("SELECT 1.5D, 2 AS two", "the literal 1.5D"),
    "joined_strings": (select("'a' 'b'"), "the literal 'a' 'b'"),
    "octal": (select("'\\101'"), "the literal '\\101'"),
    "short_date": (select("day = '2024-1-31'"), "'2024-1-31' as a date"),
    "exploded": ("SELECT id, tag FROM t LATERAL VIEW explode(tags) u AS tag", "LATERAL VIEW"),
    "rolled_up": ("SELECT n, count(*) AS k FROM t GROUP BY ROLLUP (n)", "ROLLUP"),
    "comma_join": ("SELECT a.id FROM t a, t b RIGHT JOIN t c ON b.id = c.n", "JOIN after a comma"),
}


def test_spark_views_give_sparks_answers(binary, services, tmp_path):
    warehouse, database = tmp_path / "warehouse", "spark_views"
    settings = {"spark.sql.hive.convertMetastoreParquet": "true", "spark.sql.ansi.enabled": "false"}
    with (
        spark_session(services, warehouse, database, settings) as spark,
        client_of_warehouse(binary, services, warehouse, database) as sql,
    ):
        create_table(Metastore(services.address("metastore")), database, warehouse / database / "t")
        sql("SET time_zone = 'UTC'")

        def check(name):
            query = f"SELECT {READ.get(name, '*')} FROM `{name}`"
            answer = spark.sql(query.replace("cardinality(tags)", "array_size(tags)")).toArrow()
            assert comparable(sql(query)) == comparable(zip(*(c.to_pylist() for c in answer.columns), strict=True)), (
                name
            )

        for name, text in SPARK_ANSWERED.items():
            spark.sql(f"CREATE VIEW `{name}` AS {text}")
            check(name)
        for name, (text, named) in SPARK_REFUSED.items():
            spark.sql(f"CREATE VIEW {name} {'(one, two)' if name == 'suffix' else ''} AS {text}")
            assert named in sql.error(f"SELECT * FROM {name}"), name

        # Spark keeps the star, which gains a column in the middle.
        spark.sql("CREATE TABLE growing (a int, p int) USING parquet PARTITIONED BY (p)")
        spark.sql("INSERT INTO growing VALUES (1, 2)")
        spark.sql("CREATE VIEW starred (x, y, z) AS SELECT *, 3 AS three FROM growing")
        spark.sql("ALTER TABLE growing ADD COLUMNS (b int)")
        check("starred")

        spark.sql("CREATE TABLE coded (id int, code char(3)) STORED AS PARQUET")
        spark.sql("INSERT INTO coded VALUES (1, 'a')")
        spark.sql("CREATE VIEW padded AS SELECT id FROM coded WHERE code = 'a '")
        assert "the CHAR column `code`" in sql.error("SELECT * FROM padded")
        spark.sql("CREATE VIEW unpadded AS SELECT count(*) AS k, max(id) AS id FROM coded")
        check("unpadded")

        sql("SET time_zone = 'Asia/Tokyo'")
        assert "run SET time_zone = 'UTC'" in sql.error("SELECT * FROM dates")
        spark.sql("SET spark.sql.session.timeZone = Asia/Tokyo")
        spark.sql("CREATE VIEW eastern AS SELECT id, date(ts) AS day, hour(ts) AS h FROM t")
        check("eastern")

        spark.sql("SET spark.sql.parser.escapedStringLiterals = true")
        spark.sql("CREATE VIEW unescaped AS SELECT id FROM t")
        assert "spark.sql.parser.escapedStringLiterals" in sql.error("SELECT * FROM unescaped")


def test_trino_views_give_trinos_answers(services, sql, tmp_path):
    metastore = Metastore(services.address("metastore"))
    metastore.create_database(trino.DATABASE, tmp_path.as_uri())
    create_table(metastore, trino.DATABASE, tmp_path / "t")
    recorded = json.loads(trino.RECORDING.read_text())
    for name, view in recorded.items():
        text = f"/* Presto View: {base64.b64encode(view['document'].encode()).decode()} */"
        register_view(metastore, trino.DATABASE, name, {"dummy": "string"}, text, "/* Presto View */")
    sql.create_catalog("lake", metastore_catalog(metastore.address))
    sql(f"USE lake.{trino.DATABASE}")
    sql("SET time_zone = 'UTC'")
    for name in trino.ANSWERED:
        assert comparable(sql(f"SELECT {READ.get(name, '*')} FROM `{name}`")) == recorded[name]["rows"], name
    for name, (_, named) in trino.REFUSED.items():
        assert named in sql.error(f"SELECT * FROM `{name}`"), name

    sql.create_catalog("renamed", {**metastore_catalog(metastore.address), "catalog_names_in_views": "Lake, other"})
    assert "catalog `hive`" in sql.error(f"SELECT * FROM renamed.{trino.DATABASE}.lowest")
    register_view(metastore, trino.DATABASE, "damaged", {"dummy": "string"}, "/* Presto View: e30= */", "")
    assert "create the view again in Trino" in sql.error("SELECT * FROM damaged")


database_numbers = itertools.count()


@pytest.fixture
def hive_view(services, sql, tmp_path):
    """Registers a view as Hive does. In its text, `@` is the database, in which `sql` stands and `t` has `n`."""
    metastore, database = Metastore(services.address("metastore")), f"hive_views{next(database_numbers)}"
    metastore.create_database(database, tmp_path.as_uri())
    for table, numbers in [("t", [1, 2, 2**31 - 1]), ("u", [5])]:
        create_table(metastore, database, tmp_path / table, {"n": (pa.int32(), numbers)})
    sql.create_catalog("lake", metastore_catalog(metastore.address))
    sql(f"USE lake.{database}")

    def register(name, text, columns=None):
        register_view(metastore, database, name, columns or {"n": "int"}, "unused", text.replace("@", f"`{database}`"))

    return register


def test_a_hive_view_has_its_declared_columns(hive_view, sql):
    text = "SELECT `t`.`n` / 2, `if`(`t`.`n` > 1, 'a\\tb', \"c\"), `t`.`n` FROM @.`t` WHERE `t`.`n` < 3"
    hive_view("v", text, {"half": "double", "word": "string", "wide": "decimal(12,1)"})
    assert comparable(sql("SELECT half, word, wide FROM v")) == ["0.5 | c | 1.0", "1.0 | a\tb | 2.0"]
    assert [row[:2] for row in sql("DESC v")] == [("half", "double"), ("word", "varchar"), ("wide", "decimal(12,1)")]
    assert "past versions" in sql.error("SELECT * FROM v FOR VERSION AS OF 1")
    hive_view("retyped", "SELECT `t`.`n` FROM @.`t`", {"n": "date"})
    assert "column `n` is declared as date, and is now int" in sql.error("SELECT * FROM retyped")


def test_a_refused_view_is_still_listed_and_described(hive_view, sql):
    refused = {
        "SELECT `t`.`n` FROM @.`t` ORDER BY `t`.`n` LIMIT 1": "without NULLS FIRST",
        "SELECT max(`t`.`n`) FROM @.`t` GROUP BY 1": "GROUP BY 1",
        "SELECT n FROM t": "a name that Hive did not write",
        "SELECT 1 FROM @.`t` WHERE true = `t`.`n` IS NULL": "without brackets",
        "SELECT 1 UNION SELECT 2 INTERSECT SELECT 2": "INTERSECT after UNION",
        "SELECT 1 # 2": "the comment # 2",
        "SELECT `t`.`n` + 1 FROM @.`t`": "overflows int",
        "SELECT * FROM FILES('path' = 'file:///absent')": "not supported",
        "DROP VIEW x": "not a query",
        "SELECT 1 FROM @.`absent`": "unknown table",
        "SELECT 1 FROM @.`V`": "in terms of itself",
        "SELECT " + "(" * 5000: "levels of brackets",
        "SELECT TRANSFORM(`t`.`n`) USING 'cat' FROM @.`t`": "Hive SQL is not supported",
    }
    for text, named in refused.items():
        hive_view("v", text)
        assert named in sql.error("SELECT * FROM v"), text
    assert sql("SHOW FULL TABLES") == [("t", "BASE TABLE"), ("u", "BASE TABLE"), ("v", "VIEW")]
    assert [row[:2] for row in sql("DESC v")] == [("n", "int")]
    for kind in ["VIEW", "TABLE"]:
        assert "CREATE VIEW `v` (`n`) /* in Hive's SQL */\nAS SELECT TRANSFORM" in sql(f"SHOW CREATE {kind} v")[0][1]


def test_a_changed_definition_is_seen_at_once(hive_view, sql):
    hive_view("inner_view", "SELECT `t`.`n` FROM @.`t` WHERE `t`.`n` < 2")
    hive_view("v", "SELECT `inner_view`.`n` FROM @.`inner_view`")
    query = "SELECT sum(n) AS total FROM v"
    assert sql(query) == sql(query) == [(1,)]
    hive_view("inner_view", "SELECT `t`.`n` FROM @.`t` WHERE `t`.`n` < 3")
    assert sql(query) == sql(query) == [(3,)]

    sql("CREATE DATABASE default_catalog.views")
    sql(f"CREATE MATERIALIZED VIEW default_catalog.views.total REFRESH DEFERRED MANUAL AS {query}")
    sql("REFRESH MATERIALIZED VIEW default_catalog.views.total WITH SYNC MODE")
    assert sql.uses_view(query)
    assert sql(query) == sql(query) == [(3,)]
    hive_view("inner_view", "SELECT `t`.`n` FROM @.`t` WHERE `t`.`n` = 2")
    assert sql(query) == [(2,)]
    sql("REFRESH MATERIALIZED VIEW default_catalog.views.total WITH SYNC MODE")
    assert sql("SELECT total FROM default_catalog.views.total") == [(2,)]

    # A table becomes a view.
    assert sql("SELECT n FROM u") == sql("SELECT n FROM u") == [(5,)]
    hive_view("u", "SELECT `v`.`n` FROM @.`v`")
    assert sql("SELECT n FROM u") == [(2,)]
