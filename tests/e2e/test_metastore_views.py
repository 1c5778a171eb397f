"""Views that Spark, Trino and Hive keep in a metastore."""

import base64
import datetime as dt
import itertools
import json

import pyarrow as pa
import pytest

import record_trino_views as trino
from harness.metastore import Metastore
from harness.server import metastore_catalog
from spark_session import client_of_warehouse, spark_session
from view_cases import COLUMNS, READ, SHARED, SHARED_REFUSED, comparable, create_table, register_view, select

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
        sql("SET sql_dialect = 'trino'")
        assert sql("SELECT code, typeof(code) FROM coded WHERE code = 'a    '") == [("a  ", "char(3)")]
        sql("SET sql_dialect = 'starrocks'")
        spark.sql("CREATE VIEW unpadded AS SELECT count(*) AS k, max(id) AS id FROM coded")
        check("unpadded")

        sql("SET time_zone = 'Asia/Tokyo'")
        assert "run SET time_zone = 'UTC'" in sql.error("SELECT * FROM dates")
        spark.sql("SET spark.sql.session.timeZone = Asia/Tokyo")
        spark.sql("CREATE VIEW eastern AS SELECT id, date(ts) AS day, hour(ts) AS h FROM t")
        check("eastern")

        # A view keeps the mode in which it was made.
        failing = {"n / 0": "by zero", "n % 0": "by zero", "n DIV 0": "by zero", "tags[2]": "past the end"}
        spark.sql(f"CREATE VIEW lenient AS {select(';'.join(failing))}")
        check("lenient")
        spark.sql("SET spark.sql.ansi.enabled = true")
        for expression, named in failing.items():
            spark.sql(f"CREATE OR REPLACE VIEW ansi AS {select(expression)}")
            with pytest.raises(Exception, match=r"BY_ZERO|INVALID_ARRAY_INDEX"):
                spark.sql("SELECT * FROM ansi").collect()
            assert named in sql.error("SELECT * FROM ansi"), expression
        guarded = "big / nullif(n, 0); if(n = 0, 0, big DIV n); big % id; n / (id - 3); m['j']; tags[1]"
        spark.sql(f"CREATE OR REPLACE VIEW ansi AS {select(guarded)}")
        check("ansi")

        spark.sql("SET spark.sql.parser.escapedStringLiterals = true")
        spark.sql("CREATE VIEW unescaped AS SELECT id FROM t")
        assert "spark.sql.parser.escapedStringLiterals" in sql.error("SELECT * FROM unescaped")


def register_trino_view(metastore, database, name, document):
    text = f"/* Presto View: {base64.b64encode(document.encode()).decode()} */"
    register_view(metastore, database, name, {"dummy": "string"}, text, "/* Presto View */")


def test_trino_views_give_trinos_answers(services, sql, tmp_path):
    metastore = Metastore(services.address("metastore"))
    metastore.create_database(trino.DATABASE, tmp_path.as_uri())
    # As Trino read them for the recording: rounded to milliseconds.
    second = dt.datetime(2024, 1, 31, 23, 30, 5)
    moments = [second + dt.timedelta(milliseconds=count) for count in (0, 0, 1, 1000)] + [None]
    create_table(metastore, trino.DATABASE, tmp_path / "t", {**COLUMNS, "ts": (pa.timestamp("us"), moments)})
    recorded = json.loads(trino.RECORDING.read_text())
    for name, view in recorded.items():
        register_trino_view(metastore, trino.DATABASE, name, view["document"])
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


def test_a_trino_view_fails_where_trino_would_or_might_differ(services, sql, tmp_path):
    metastore, database = Metastore(services.address("metastore")), "strict_views"
    metastore.create_database(database, tmp_path.as_uri())
    create_table(metastore, database, tmp_path / "t")
    moments = pa.table({"ts": pa.array(COLUMNS["ts"][1], pa.timestamp("us"))})
    metastore.iceberg({}).create_table(f"{database}.iced", moments.schema).append(moments)
    create_table(metastore, database, tmp_path / "nested", {"times": (pa.list_(pa.timestamp("us")), [[]])})
    register_view(metastore, database, "of_hive", {"ts": "timestamp"}, "", f"SELECT `t`.`ts` FROM `{database}`.`t`")
    sql.create_catalog("lake", metastore_catalog(metastore.address))
    sql(f"USE lake.{database}")
    sql("SET time_zone = 'UTC'")

    def view(text):
        document = {"originalSql": text, "schema": database, "columns": [{"name": "c", "type": "bigint"}]}
        register_trino_view(metastore, database, "v", json.dumps(document))
        return "SELECT c FROM v ORDER BY c"

    failing = {
        "SELECT id / n FROM t": "by zero",
        "SELECT id % n FROM t": "by zero",
        "SELECT 1 / 0": "by zero",
        "SELECT length(tags[3]) FROM t": "past the end",
        "SELECT m['j'] FROM t": "a key that a map lacks",
        "SELECT CAST(big AS integer) FROM t": "overflows int",
        "SELECT count(DISTINCT ts) FROM t": "finer than a millisecond from column `ts`",
        "SELECT id FROM t WHERE ts >= TIMESTAMP '2024-01-31 23:30:06'": "finer than a millisecond",
        "SELECT count(DISTINCT ts) FROM of_hive": "finer than a millisecond",
        "SELECT count(times[1]) FROM nested": "a timestamp inside the column `times`",
    }
    for text, named in failing.items():
        assert named in sql.error(view(text)), text
    answered = {
        "SELECT 15 / n FROM t WHERE n <> 0": [-2, 2, 2],
        "SELECT id FROM t WHERE n <> 0 AND 15 / n > 0": [1, 5],
        "SELECT CASE WHEN n <> 0 THEN 15 % n END FROM t": [None, None, 1, 1, 1],
        "SELECT big / n FROM t WHERE id = 4": [None],
        "SELECT count(DISTINCT ts) FROM iced": [4],
        "SELECT count(*) FROM nested": [1],
    }
    for text, values in answered.items():
        assert [value for (value,) in sql(view(text))] == values, text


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


def test_a_hive_view_gives_null_where_hive_does(hive_view, sql):
    text = "SELECT `t`.`n` / 0, `t`.`n` % 0, nullif(`t`.`n`, 1), substr('aéb', 2, 1) FROM @.`t` WHERE `t`.`n` = 1"
    hive_view("v", text, {"a": "double", "b": "int", "c": "int", "d": "string"})
    assert sql("SELECT * FROM v") == [(None, None, None, "é")]


def test_a_hive_view_does_not_compare_a_float_with_a_double(hive_view, services, sql, tmp_path):
    columns = {"f": (pa.float32(), [0.1])}
    create_table(Metastore(services.address("metastore")), sql.value("SELECT database()"), tmp_path / "reals", columns)
    hive_view("v", "SELECT 1 FROM @.`reals` WHERE `reals`.`f` = 1e-1")
    assert "mixing float and double" in sql.error("SELECT * FROM v")


def test_a_refused_view_is_still_listed_and_described(hive_view, sql):
    refused = {
        "SELECT `t`.`n` FROM @.`t` ORDER BY `t`.`n` LIMIT 1": "without NULLS FIRST",
        "SELECT max(`t`.`n`) FROM @.`t` GROUP BY 1": "GROUP BY 1",
        "SELECT n FROM t": "a name that Hive did not write",
        "SELECT 1 FROM @.`t` WHERE true = `t`.`n` IS NULL": "without brackets",
        "SELECT 1 UNION SELECT 2 INTERSECT SELECT 2": "INTERSECT after UNION",
        "SELECT nullif(`t`.`n`, 1.5) FROM @.`t`": "nullif(int, decimal",
        "SELECT length(substr('a😀b', 3))": "beyond U+FFFF",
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
