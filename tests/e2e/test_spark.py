"""Tables that Spark writes and registers in the real metastore, checked against Spark's own reading of them."""

from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from conformance import Form, KeepsValues
from harness.answers import assert_same_rows
from harness.spark import java_table
from spark_session import client_of_warehouse, spark_session

ROWS = """
    SELECT * FROM VALUES
        (1, 1Y, 1.5F, 12.34BD, 'one', X'00ff', DATE '2024-02-29', TIMESTAMP '2024-03-10 07:30:00.000001',
         array(1, NULL), map('k', 2), named_struct('Inner', 3), 'a/b 50%'),
        (2, -128Y, -0.25F, -99.99BD, '', X'', DATE '9999-12-31', TIMESTAMP '9999-12-31 23:59:59.999999',
         array(), map(), named_struct('Inner', NULL), 'k=v:1+2'),
        (3, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)
    AS t (Id, tiny, ratio, price, MixedCase, bytes, born, seen, tags, attributes, nested, region)"""
REGISTERED = ("lake",)
FORMS = [
    Form("hive_parquet", "STORED AS PARQUET", catalogs=REGISTERED),
    Form("hive_avro", "STORED AS AVRO", ("i8", "i16"), REGISTERED, has_statistics=False),
    Form("hive_text", "STORED AS TEXTFILE", ("words",), REGISTERED, has_statistics=False, fixes_partition_columns=True),
    Form("hive_orc", "STORED AS ORC", catalogs=REGISTERED),
    Form("iceberg_orc", "USING iceberg TBLPROPERTIES ('write.format.default' = 'orc')"),
    Form("iceberg", "USING iceberg"),
    Form("delta", "USING delta"),
]


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    return tmp_path_factory.mktemp("spark") / "warehouse"


@pytest.fixture(scope="module")
def spark(services, warehouse):
    with spark_session(services, warehouse, "spark") as session:
        yield session


@pytest.fixture(scope="module")
def sql(binary, services, spark, warehouse):
    with client_of_warehouse(binary, services, warehouse, "spark") as sql:
        yield sql


def spark_name(name, clauses):
    return f"iceberg.spark.{name}" if "iceberg" in clauses else name


def check(sql, spark, table, columns="*", catalogs=("lake", "files")):
    expected = [tuple(row) for row in spark.sql(f"SELECT {columns} FROM {table}").collect()]
    for catalog in catalogs:
        query = f"SELECT {columns} FROM {catalog}.spark.{table.rpartition('.')[2]}"
        assert_same_rows(sql(query), expected, query)


@pytest.mark.parametrize(
    ("name", "clauses"),
    [
        ("serde", "STORED AS PARQUET"),
        ("datasource", "USING parquet"),
        ("iceberg_v1", "USING iceberg TBLPROPERTIES ('format-version' = '1')"),
        ("delta", "USING delta"),
        ("orc_datasource", "USING orc"),
    ],
)
def test_what_spark_writes_and_then_changes_is_read(sql, spark, name, clauses):
    table = spark_name(name, clauses)
    columns = "id, tiny, ratio, price, mixedcase, bytes, born, attributes['k'], nested.inner, tags IS NULL"
    spark.sql(f"CREATE TABLE {table} {clauses} PARTITIONED BY (region) AS {ROWS}")
    check(sql, spark, table, columns)
    assert sql(f"SELECT seen, tags, region FROM {name} ORDER BY id") == [
        (datetime(2024, 3, 10, 7, 30, 0, 1), "[1,null]", "a/b 50%"),
        (datetime(9999, 12, 31, 23, 59, 59, 999999), "[]", "k=v:1+2"),
        (None, None, None),
    ]
    assert sql(f"SELECT id FROM {name} WHERE seen > '2024-03-10 07:30:00' AND region = 'a/b 50%'") == [(1,)]

    spark.sql(f"INSERT INTO {table} {ROWS} WHERE id = 1")
    check(sql, spark, table, columns)
    spark.sql(f"INSERT OVERWRITE {table} {ROWS} WHERE id = 2")
    check(sql, spark, table, columns)


@pytest.mark.parametrize(
    ("name", "clauses", "feature"),
    [
        ("t3", "USING iceberg TBLPROPERTIES ('write.format.default' = 'avro')", "avro"),
        ("t6", "STORED AS RCFILE", "rcfile"),
        ("t8", "USING json", "json"),
    ],
)
def test_a_feature_that_is_not_read_is_refused_by_name(sql, spark, name, clauses, feature):
    table = spark_name(name, clauses)
    spark.sql(f"CREATE TABLE {table} {clauses} AS SELECT id, id * 2 AS twice FROM range(0, 10, 1, 1)")
    for query in [f"SELECT count(*) FROM {name}", f"SELECT twice FROM {name}"]:
        message = sql.error(query)
        assert name in message
        assert feature in message.lower()
    assert (name,) in sql("SHOW TABLES")


class TestConformance(KeepsValues):
    @pytest.fixture(params=FORMS, ids=lambda form: form.name)
    def form(self, request):
        return request.param

    @pytest.fixture
    def write(self, spark):
        return spark.sql

    @pytest.fixture
    def folder(self, warehouse):
        return warehouse / "spark"


@pytest.mark.parametrize(
    ("name", "properties", "setting", "pattern"),
    [
        ("parts", "", "partSize = 2", "*.checkpoint.0000000002.*"),
        ("v2_json", ", 'delta.checkpointPolicy' = 'v2'", "partSize = 2", "*.checkpoint.*.json"),
        ("v2_parquet", ", 'delta.checkpointPolicy' = 'v2'", "topLevelFileFormat = parquet", "_sidecars/*.parquet"),
    ],
    ids=["parts", "v2_json", "v2_parquet"],
)
def test_each_form_of_delta_checkpoint_gives_files_and_bounds(
    sql, spark, warehouse, name, properties, setting, pattern
):
    table, log = f"checkpoint_{name}", warehouse / "spark" / f"checkpoint_{name}" / "_delta_log"
    rows = "SELECT id, id % 3 AS part, timestamp_micros(id * 1000500) AS seen, id * 1.5 AS price FROM range(3)"
    properties = f"TBLPROPERTIES ('delta.checkpoint.writeStatsAsStruct' = 'true'{properties})"
    spark.sql(f"CREATE TABLE {table} USING delta PARTITIONED BY (part) {properties} AS {rows}")
    key, value = setting.split(" = ")
    key = f"spark.databricks.delta.{'checkpoint' if key == 'partSize' else 'checkpointV2'}.{key}"
    spark.conf.set(key, value)
    spark._jvm.org.apache.spark.sql.delta.DeltaLog.forTable(spark._jsparkSession, str(log.parent)).checkpoint()
    spark.conf.unset(key)
    assert list(log.glob(pattern))
    # From here on, only the checkpoint names the files.
    (log / f"{0:020}.json").unlink()
    for version in [1, 2]:
        (log / f"{version:020}.json").write_text('{"commitInfo": {}}')
        assert sql(f"SELECT id, part FROM {table} ORDER BY id") == [(0, 0), (1, 1), (2, 2)]
        for condition in ["id = 1", "price = 1.5", "seen = '1970-01-01 00:00:01.0005'"]:
            query = f"SELECT id FROM {table} WHERE {condition}"
            assert sql(query) == [(1,)]
            assert "files=1," in sql.text(f"EXPLAIN {query}")


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_columns_are_renamed_dropped_and_added_again(sql, spark, mode):
    table = f"mapped_by_{mode}"
    rows = "SELECT id, id % 2 AS part, 'old' AS note, array(named_struct('a', id, 'b', -id)) AS items FROM range(4)"
    properties = f"TBLPROPERTIES ('delta.columnMapping.mode' = '{mode}')"
    spark.sql(f"CREATE TABLE {table} USING delta PARTITIONED BY (part) {properties} AS {rows}")
    check(sql, spark, table, "id, part, note")
    for change in [
        "RENAME COLUMN id TO `the id`",
        "RENAME COLUMN part TO id",
        "RENAME COLUMN items.element.b TO c",
        "DROP COLUMN note",
        "ADD COLUMN note string",
    ]:
        spark.sql(f"ALTER TABLE {table} {change}")
    spark.sql(f"INSERT INTO {table} VALUES (9, 1, array(named_struct('a', 7, 'c', 8)), 'new')")
    check(sql, spark, table, "`the id`, id, note")
    assert sql(f"SELECT items FROM {table} WHERE `the id` = 3") == [('[{"a":3,"c":-3}]',)]
    assert sql.scan_counter(f"SELECT note FROM {table} WHERE `the id` > 5 AND id = 1", "files_read") == 1


def test_delta_types_are_widened(sql, spark):
    rows = (
        "SELECT 100Y AS a, 7 AS b, 7 AS c, 0.1F AS d, 1.25BD AS e, DATE '2024-02-29' AS f, named_struct('g', 1S) AS s"
    )
    features = "'delta.enableTypeWidening' = 'true', 'delta.feature.timestampNtz' = 'supported'"
    spark.sql(f"CREATE TABLE widened USING delta TBLPROPERTIES ({features}) AS {rows}")
    types = {"a": "bigint", "b": "double", "c": "decimal(12,2)", "d": "double", "e": "decimal(9,4)"}
    for column, type in (types | {"f": "timestamp_ntz", "s.g": "int"}).items():
        spark.sql(f"ALTER TABLE widened ALTER COLUMN {column} TYPE {type}")
    spark.sql("INSERT INTO widened VALUES (1e10, 0.5, 0.5, 0.1, 0.0001, '2024-03-01 10:00:00', struct(70000))")
    check(sql, spark, "widened", "a, b, c, d, e, f, s.g")
    for condition in ["a = 100", "b = 7", "c = 7.00", "e = 1.25", "f = '2024-02-29 00:00:00'"]:
        assert sql(f"SELECT a FROM widened WHERE {condition}") == [(100,)], condition


def test_imported_iceberg_files_follow_renames(sql, spark, warehouse):
    table, folder = "iceberg.spark.imported", warehouse.parent / "imported"
    folder.mkdir()
    pq.write_table(pa.table({"a": [1], "b": ["x"], "s": [{"c": 2, "d": 3}]}), folder / "0.parquet")
    spark.sql(f"CREATE TABLE {table} (a bigint, b string, s struct<c: bigint, d: bigint>) USING iceberg")
    spark.sql(f"CALL iceberg.system.add_files('spark.imported', '`parquet`.`{folder}`')")
    for change in ["a TO first", "s.c TO e", "s TO t"]:
        spark.sql(f"ALTER TABLE {table} RENAME COLUMN {change}")
    spark.sql(f"ALTER TABLE {table} ADD COLUMN later int")
    spark.sql(f"INSERT INTO {table} VALUES (4, 'y', struct(5, 6), 7)")
    assert sql("SELECT `first`, b, t.e, t.d, later FROM imported ORDER BY 1") == [
        (1, "x", 2, 3, None),
        (4, "y", 5, 6, 7),
    ]
    check(sql, spark, table, "`first`, b, later")


def test_iceberg_defaults_fill_old_rows_at_every_depth(sql, spark):
    table = "iceberg.spark.defaults"
    spark.sql(
        f"CREATE TABLE {table} USING iceberg TBLPROPERTIES ('format-version' = '3') AS "
        "SELECT 1 AS id, named_struct('a', 1) AS s, array(named_struct('a', 1)) AS l, map('k', named_struct('a', 1)) m "
        "UNION ALL SELECT 2, NULL, NULL, NULL"
    )
    iceberg = spark._jvm.org.apache.iceberg
    update, text = java_table(spark, table).updateSchema(), iceberg.types.Types.StringType.get()
    for parent in [None, "s", "l", "m"]:
        update = update.addColumn(parent, "added", text, None, iceberg.expressions.Expressions.lit(f"in {parent}"))
    update.commit()
    spark.sql(f"REFRESH TABLE {table}")
    spark.sql(f"INSERT INTO {table} VALUES (3, struct(1, NULL), NULL, NULL, NULL)")
    assert sql("SELECT id, added, s.added, l[1].added, m['k'].added FROM defaults ORDER BY id") == [
        (1, "in None", "in s", "in l", "in m"),
        (2, "in None", None, None, None),
        (3, None, None, None, None),
    ]
    assert sql("SELECT count(*) FROM defaults WHERE added = 'in None'") == [(2,)]
    assert sql("SELECT id FROM defaults WHERE added IS NULL") == [(3,)]
