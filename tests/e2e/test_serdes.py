"""Hive tables of text, CSV, JSON and Avro files. The oracle is Hive's own SerDe, which Spark runs."""

import bz2
import gzip
import json
import random
import zlib
from datetime import date, datetime

import pyarrow as pa
import pytest
from pyspark.sql import Row

from harness.answers import assert_same_rows
from harness.metastore import Metastore
from harness.server import Server, metastore_catalog
from harness.tools import tool
from spark_session import spark_session

CSV = "ROW FORMAT SERDE 'org.apache.hadoop.hive.serde2.OpenCSVSerde'"
HIVE_JSON = "ROW FORMAT SERDE 'org.apache.hive.hcatalog.data.JsonSerDe'"
OPENX_JSON = "ROW FORMAT SERDE 'org.openx.data.jsonserde.JsonSerDe'"
COMMAS = "ROW FORMAT DELIMITED FIELDS TERMINATED BY ','"
ROWS = r"""
    SELECT * FROM VALUES
        (1, true, 1.5F, -2.5E-7, 12.34BD, 'one, "two"; \\ é', X'00ff', DATE '2024-02-29',
         TIMESTAMP '2024-03-10 02:30:00.001', array(1, NULL), map('k', array('x', 'y')),
         named_struct('a', 3, 'b', 'c')),
        (2, false, -0.25F, 1E300, -99.99BD, '', X'01', DATE '0001-01-01',
         TIMESTAMP '1500-02-28 23:59:59', array(), map(), named_struct('a', NULL, 'b', NULL)),
        (3, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)
    AS t (id, flag, ratio, size, price, name, bytes, born, seen, tags, attributes, nested)"""


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    return tmp_path_factory.mktemp("serdes") / "warehouse"


@pytest.fixture(scope="module")
def spark(services, warehouse):
    with spark_session(services, warehouse, "serdes") as session:
        for jar in tool("json-serdes").glob("*.jar"):
            session.sql(f"ADD JAR '{jar}'")
        yield session


@pytest.fixture(scope="module")
def sql(binary, services, spark, warehouse):
    with Server(binary, warehouse.parent / "server") as server:
        sql = server.client()
        sql.create_catalog("lake", metastore_catalog(services.address("metastore")))
        sql("USE lake.serdes")
        yield sql
    assert "panicked" not in server.log()


@pytest.fixture
def create(spark, warehouse):
    """Creates a table over the given files, and returns its folder."""

    def create(name, columns, clauses, files):
        folder = warehouse / "serdes" / name
        folder.mkdir(parents=True)
        for path, content in files.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_bytes(content.encode() if isinstance(content, str) else content)
        spark.sql(f"CREATE EXTERNAL TABLE {name} {columns and f'({columns})'} {clauses} LOCATION '{folder}'")
        return folder

    return create


@pytest.fixture
def check(sql, spark):
    def check(table, columns="*", like=None):
        """Asserts that Hydrofoil reads `table` as Spark reads it, or as Spark reads the table `like`."""
        frame = spark.sql(f"SELECT {columns} FROM {like or table}")
        nested = ["<" in kind for _, kind in frame.dtypes]
        frame = frame.withColumns(
            {c: frame[c].cast("timestamp_ntz") for c, kind in frame.dtypes if kind == "timestamp"}
        )
        expected = [tuple(map(comparable, row)) for row in frame.collect()]
        actual = [
            tuple(
                comparable(json.loads(value, strict=False) if value and is_nested else value)
                for value, is_nested in zip(row, nested, strict=True)
            )
            for row in sql(f"SELECT {columns} FROM {table}")
        ]
        assert expected
        assert_same_rows(actual, expected, table)
        assert sql.value(f"SELECT count(*) FROM {table}") == len(expected)

    return check


def comparable(value):
    def plain(value):
        if isinstance(value, Row | dict):
            return {key: plain(item) for key, item in (value.asDict() if isinstance(value, Row) else value).items()}
        return [plain(item) for item in value] if isinstance(value, list) else value

    if isinstance(value, Row | dict | list):
        return json.dumps(plain(value), sort_keys=True)
    return repr(value) if isinstance(value, float) else value


def random_lines(pieces, longest):
    """Numbered, so that a row that differs can be found."""
    generator = random.Random(1)
    return "".join(
        f"{number}," + "".join(generator.choices(pieces, k=generator.randrange(longest))) + "\n"
        for number in range(3000)
    )


def set_property(services, table, key, value):
    with Metastore(services.address("metastore")).client() as client:
        found = client.get_table("serdes", table)
        found.parameters[key] = value
        client.alter_table("serdes", table, found)


@pytest.mark.parametrize(
    ("name", "clauses"),
    [
        ("plain", "STORED AS TEXTFILE"),
        ("escaped", rf"{COMMAS} ESCAPED BY '\\' COLLECTION ITEMS TERMINATED BY ';' MAP KEYS TERMINATED BY ':'"),
        ("tabs", r"ROW FORMAT DELIMITED FIELDS TERMINATED BY '\t' NULL DEFINED AS ''"),
        ("avro", "STORED AS AVRO"),
    ],
)
def test_what_a_serde_writes_is_read(sql, spark, check, name, clauses):
    spark.sql(f"CREATE TABLE {name} {clauses} AS {ROWS}")
    check(name)
    assert sql(f"SELECT id FROM {name} WHERE born < '1000-01-01' AND seen = '1500-02-28 23:59:59'") == [(2,)]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("boolean", "true|FALSE|True|t|1|0| true|yes"),
        ("tinyint", "127|128|-128|-129|+5|007|1.9|-1.9|1.|.5|.|-.|-|+|1e2| 1|1 |1.x|0x1|1_0|null"),
        ("bigint", "9223372036854775807|9223372036854775808|-9223372036854775808|-9223372036854775809|3.000"),
        ("double", "1|-0.0|1e3|1E-3| 1.5 |1.|.5|.|1.5f|2D|1e|nan|inf|1e-999|+1|1.2.3|1 000|null"),
        ("decimal(5,2)", "1|1.005|-1.005|999.994|999.995|1e2|1E-2|5e-3|1e9|1e100|1e-100|.5|5.|.| 1 |+1|00001|-|1e|1f"),
        ("date", "2024-02-29|2023-02-29|2024-2-9|2024-13-01|2024-01-32|0001-01-01|24-01-01|2024/01/01|20240101"),
        ("date", "2024-01-01 00:00:00|2024-01-01T00| 2024-01-01|2024-01-01 |2024-01-00|2024-001-01|1582-10-04"),
        ("timestamp", "2024-01-02 03:04:05|2024-1-2 3:4:5|2024-01-02 03:04:05.123456789|2024-01-02 03:04:05.5"),
        ("timestamp", "2024-01-02|2024-01-02T03:04:05|2024-01-02 03:04|2024-01-02 03:04:05Z|2024-01-02 25:61:61"),
        ("timestamp", " 2024-01-02 03:04:05 |2024-01-02 03:04:05.|2024-01-02 03:04:05.1234567891|1700000000"),
        ("binary", "AP8=|AP8|A|AP-_|not base64!|QQ==QQ==|=|Q Q"),
        ("varchar(3)", "a|abc|abcd|ééééé|a  "),
    ],
)
def test_text_that_is_barely_a_value_is_read_as_hive_reads_it(create, check, kind, values):
    name = f"scalar_{zlib.crc32(values.encode())}"
    lines = "".join(f"{value},{value}\n" for value in [*values.split("|"), "", r"\N"])
    create(name, f"text string, value {kind}", COMMAS, {"a": lines})
    check(name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nested", ""),
        ("nested_escaped", r", 'escape.delim' = '\\', 'serialization.last.column.takes.rest' = 'true'"),
        ("nested_empty_null", ", 'serialization.null.format' = ''"),
    ],
)
def test_random_delimited_lines(create, check, name, options):
    columns = "id int, a array<string>, m map<string,array<int>>, s struct<x:int,y:map<string,string>>, rest string"
    clauses = (
        "ROW FORMAT SERDE 'org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe' WITH SERDEPROPERTIES "
        f"('serialization.format' = '44', 'field.delim' = ',', 'colelction.delim' = ';', 'mapkey.delim' = ':'{options})"
    )
    create(name, columns, clauses, {"a": random_lines([*",,;;::\4\\12nr é", r"\N"], 30)})
    check(name)
    check(name, "rest, id")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("csv", ""),
        ("csv_chosen", """WITH SERDEPROPERTIES ('separatorChar' = '¦', 'quoteChar' = "'", 'escapeChar' = '^')"""),
    ],
)
def test_random_csv_lines(create, check, name, options):
    lines = random_lines([*""",,""\\ab é¦¦''^"""], 16) + '\n"a","b"\n "a" ,b\n"open\n'
    create(name, "a string, b string, c string, d string", f"{CSV} {options}", {"a": lines})
    check(name)
    check(name, "b")


def test_line_breaks_marks_and_encodings(create, check):
    files = {
        "a": "\ufeff1,a\r\n2,b\r3,c\n\n4,\ufeff",
        "b": b"5,\xff\xfe\n",
        "c.gz": gzip.compress("\ufeff6,z".encode()),
    }
    create("breaks", "id int, name string", COMMAS, files)
    check("breaks")
    for name, charset, text in [("latin", "ISO-8859-1", "é\x80"), ("gbk", "GBK", "中文|")]:
        clauses = f"{COMMAS} TBLPROPERTIES ('serialization.encoding' = '{charset}')"
        create(name, "id int, name string", clauses, {"a": f"1,{text}\n".encode(charset)})
        check(name)


@pytest.mark.parametrize("codec", ["GzipCodec", "DefaultCodec", "SnappyCodec", "Lz4Codec"])
def test_text_that_hadoop_compresses(sql, spark, create, check, codec):
    folder = create(codec.lower(), "id int, name string", COMMAS, {})
    lines = spark.sql("SELECT concat(id, ',', md5(string(id))) FROM range(0, 20000, 1, 1)")
    lines.write.mode("append").text(str(folder), compression=f"org.apache.hadoop.io.compress.{codec}")
    check(codec.lower())
    [file] = folder.glob("part-*")
    file.write_bytes(file.read_bytes()[:-9])
    assert f"{file.name} is damaged" in sql.error(f"SELECT count(*) FROM {codec.lower()}")


def test_large_files_are_read_in_parts_without_their_headers_and_footers(sql, spark, create):
    count = 100_000
    text = (
        "id,name\r\nint,text\r\n" + "".join(f"{n},{'x' * (n % 180)}\r\n" for n in range(count)) + "total,\r\n"
    ).encode()
    half = len(text) // 2
    files = {
        "p=plain/a": text,
        "p=gzip/a.gz": gzip.compress(text[:half], 0) + gzip.compress(text[half:], 1),
        "p=bzip2/a.bz2": bz2.compress(text[:half]) + bz2.compress(text[half:]),
        "p=deflate/a.deflate": zlib.compress(text[:half], 0) + zlib.compress(text[half:], 1),
        "p=zstd/a.zst": b"".join(pa.compress(part, "zstd", asbytes=True) for part in [text[:half], text[half:]]),
        "p=short/a": "id,name\n",
        "p=short/b.gz": gzip.compress(b"id,name\nint,text\ntotal,\n"),
    }
    skips = "TBLPROPERTIES ('skip.header.line.count' = '2', 'skip.footer.line.count' = '1')"
    create("large", "id int, name string", f"PARTITIONED BY (p string) {COMMAS} {skips}", files)
    spark.sql("MSCK REPAIR TABLE large")
    kinds = ["bzip2", "deflate", "gzip", "plain", "zstd"]
    # The second query finds one of its columns in the cache.
    assert sql("SELECT p, count(*), count(id), sum(id) FROM large GROUP BY p ORDER BY p") == [
        (kind, count, count, sum(range(count))) for kind in kinds
    ]
    assert sql.value("SELECT count(*) FROM large WHERE length(name) = id % 180") == len(kinds) * count
    for kind in kinds:
        assert sql.scan_counter(f"SELECT id FROM large WHERE p = '{kind}'", "row_groups_read") == 3
    assert sql.value("SELECT count(*) FROM large a JOIN large b USING (id, p) JOIN large c USING (id, p)") == 5 * count


def test_each_partition_has_its_own_format_and_columns(sql, spark, services, create, check):
    columns = "id int, code string, size float, s struct<a:int>"
    files = {"p=text/a": "007,12,0.1,5,extra\n", "p=tabs/a": "8\tx\t2\t6\n", "p=json/a": '{"id": 9, "s": {"a": 7}}'}
    create("mixed", columns, f"PARTITIONED BY (p string) {COMMAS}", files)
    spark.sql("MSCK REPAIR TABLE mixed")
    with Metastore(services.address("metastore")).client() as client:
        tabs, of_json = (client.get_partition("serdes", "mixed", [value]) for value in ["tabs", "json"])
        tabs.sd.serdeInfo.parameters["field.delim"] = "\t"
        of_json.sd.serdeInfo.serializationLib = "org.apache.hive.hcatalog.data.JsonSerDe"
        client.alter_partitions("serdes", "mixed", [tabs, of_json])
        check("mixed", "id, code, s, p")
        table = client.get_table("serdes", "mixed")
        table.sd.cols[0].name, table.sd.cols[0].type = "number", "string"
        table.sd.cols[2].type = "double"
        table.sd.cols.append(type(table.sd.cols[0])("added", "string"))
        client.alter_table("serdes", "mixed", table)
    # Hive reads a partition by its own columns and then converts them. Spark reads it by the table's.
    assert sql("SELECT number, size, s.a, added FROM mixed ORDER BY 1") == [
        ("7", 0.10000000149011612, 5, None),
        ("8", 2, 6, None),
        ("9", None, 7, None),
    ]


def test_json(sql, spark, create, check):
    columns = "id int, flag boolean, size double, price decimal(20,2), name string, tags array<int>, "
    columns += "attributes map<string,int>, nested struct<a:bigint,b:string>"
    lines = r"""{"id": 1, "flag": true, "size": 1e-3, "price": 123456789012345678.91, "name": "a\"\n\u00e9\ud83d\ude00"}
        {"ID": 2, "tags": [1, null], "attributes": {"Key": 1, "k": null}, "nested": {"A": 9007199254740993, "z": [{}]}}
        {"id": 3, "name": 42, "tags": [], "attributes": {}, "nested": {}, "size": 5, "price": "7.5", "other": {"id": 0}}
        {"id": null, "name": null, "nested": null},
        {}
"""
    for name, serde in [("hive_json", HIVE_JSON), ("openx_json", OPENX_JSON)]:
        folder = create(name, columns, serde, {"a": lines.rstrip(), "b.gz": gzip.compress(b'{"id": 4}')})
        check(name, "id, flag, size, name, tags, attributes, nested")
        assert str(sql.value(f"SELECT price FROM {name} WHERE id = 1")) == "123456789012345678.91"
        (folder / "c").write_text('{"id": "many"}\n')
        assert "column `id`: `many` cannot be read as" in sql.error(f"SELECT id FROM {name}")
        (folder / "c").write_text('{\n"id": 5\n}\n')
        assert "the line `{` is not a JSON object" in sql.error(f"SELECT count(*) FROM {name}")

    times = '{"born": "2024-02-29", "seen": "2024-03-10 02:30:00.5", "_col2": 1.9}'
    create("json_times", "born date, seen timestamp, n int", HIVE_JSON, {"a": times})
    check("json_times")

    create("json_blank", "id int", HIVE_JSON, {"a": '{"id": 4}\n\n'})
    assert spark.sql("SELECT id FROM json_blank").collect() == [(4,), (4,)]
    assert "the line `` is not a JSON object" in sql.error("SELECT id FROM json_blank")


def test_the_options_of_openx_json(sql, create, check):
    options = "'ignore.malformed.json' = 'true', 'dots.in.keys' = 'true', 'mapping.kind' = 'Type'"
    lines = '{"type": "a", "a.b": "1", "raw": {"K": [1, "x"]}}\n\nnot JSON\n{"type": "cut\n'
    create("openx", "kind string, a_b int, raw string", f"{OPENX_JSON} WITH SERDEPROPERTIES ({options})", {"a": lines})
    check("openx")

    times = ["2023-11-14T22:13:20", "2023-11-15T00:13:20+02:00", 1700000000, 1700000000.0, 1700000000000]
    create("openx_times", "seen timestamp", OPENX_JSON, {"a": "\n".join(json.dumps({"seen": time}) for time in times)})
    assert sql("SELECT seen FROM openx_times") == [(datetime(2023, 11, 14, 22, 13, 20),)] * len(times)


def test_a_time_in_text_is_the_same_in_every_zone(sql, create):
    create("clock", "seen timestamp, times array<timestamp>", COMMAS, {"a": "2024-03-10 02:30:00,2024-03-10 02:30:00"})
    skipped_in_new_york = datetime(2024, 3, 10, 2, 30)
    for zone in ["America/New_York", "UTC"]:
        sql(f"SET time_zone = '{zone}'")
        assert sql("SELECT seen, times[1] FROM clock WHERE seen = '2024-03-10 02:30:00'") == [
            (skipped_in_new_york,) * 2
        ]


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2"])
def test_avro_codecs_and_parts(sql, spark, warehouse, codec):
    name, count = f"avro_{codec}", 150_000 if codec == "null" else 10_000
    spark.sql(f"CREATE TABLE {name} (id bigint, hash string) STORED AS AVRO")
    folder = warehouse / "serdes" / name
    spark.sql("SET hive.exec.compress.output = true")
    spark.sql(f"SET avro.output.codec = {codec}")
    spark.sql(f"INSERT INTO {name} SELECT id, md5(string(id)) FROM range(0, {count}, 1, 1)")
    spark.sql("SET hive.exec.compress.output = false")
    [file] = folder.glob("part-*")
    assert codec.encode() in file.read_bytes()[:1000]
    assert sql(f"SELECT count(*), sum(id) FROM {name} WHERE hash = md5(CAST(id AS STRING))") == [
        (count, sum(range(count)))
    ]
    assert sql.scan_counter(f"SELECT id FROM {name}", "row_groups_read") == (2 if codec == "null" else 1)
    file.write_bytes(file.read_bytes()[:-20])
    assert "cut short" in sql.error(f"SELECT id FROM {name}")


def test_an_avro_schema_gives_the_columns_their_aliases_and_defaults(sql, spark, services, warehouse, check):
    spark.sql("CREATE TABLE evolved STORED AS AVRO AS SELECT 1 AS id, 'a' AS old, 2 AS dropped, 1.5F AS size")
    fields = [
        {"name": "size", "type": ["null", "double"]},
        {"name": "id", "type": ["null", "long"]},
        {"name": "renamed", "type": ["null", "string"], "aliases": ["old"]},
        {"name": "suit", "type": {"type": "enum", "name": "suit", "symbols": ["A", "B"]}, "default": "B"},
        {"name": "born", "type": {"type": "int", "logicalType": "date"}, "default": 1},
        {"name": "note", "type": ["null", "string"], "default": None},
    ]
    schema = {"type": "record", "name": "serdes.evolved", "fields": fields}
    file = warehouse / "evolved.avsc"
    file.write_text(json.dumps(schema))
    set_property(services, "evolved", "avro.schema.url", file.as_uri())
    literal = f"TBLPROPERTIES ('avro.schema.literal' = '{json.dumps(schema)}')"
    spark.sql(f"CREATE EXTERNAL TABLE literal STORED AS AVRO LOCATION '{warehouse}/serdes/evolved' {literal}")
    check("literal")
    check("evolved", like="literal")
    assert sql("SELECT renamed, born FROM evolved") == [("a", date(1970, 1, 2))]

    point = {"type": "record", "name": "point", "fields": [{"name": "x", "type": "int"}]}
    fields.append({"name": "origin", "type": point, "default": {"x": 4}})
    fields.append({"name": "path", "type": {"type": "array", "items": "point"}, "default": [{"x": 5}]})
    file.write_text(json.dumps(schema))
    assert sql("SELECT origin, path FROM evolved") == [('{"x":4}', '[{"x":5}]')]


def test_a_view_follows_the_serdes_options(sql, services, create):
    create("counted", "id int", COMMAS, {"a": "1\n2\n"})
    query = "SELECT sum(id) AS total FROM lake.serdes.counted"
    sql("CREATE DATABASE default_catalog.views")
    sql(f"CREATE MATERIALIZED VIEW default_catalog.views.total REFRESH DEFERRED MANUAL AS {query}")
    sql("REFRESH MATERIALIZED VIEW default_catalog.views.total WITH SYNC MODE")
    assert sql.uses_view(query)
    set_property(services, "counted", "comment", "no matter")
    assert sql.uses_view(query)
    set_property(services, "counted", "skip.header.line.count", "1")
    assert sql.value(query) == 2


@pytest.mark.parametrize(
    ("columns", "clauses", "file", "named"),
    [
        ("a string", COMMAS, "a.lzo", ".lzo"),
        ("a timestamp", f"{COMMAS} TBLPROPERTIES ('timestamp.formats' = 'millis')", "a", "timestamp.formats"),
        ("a string", f"{COMMAS} TBLPROPERTIES ('serialization.encoding' = 'UTF-16')", "a", "UTF-16"),
        ("a string", f"{COMMAS} TBLPROPERTIES ('skip.header.line.count' = 'one')", "a", "skip.header.line.count"),
        ("a string", f"{CSV} WITH SERDEPROPERTIES ('quoteChar' = ',')", "a", "quoteChar"),
        ("a binary", HIVE_JSON, "a", "binary"),
        ("a string", "STORED AS AVRO", "a", "not Avro"),
        (
            "a string",
            "ROW FORMAT SERDE 'org.apache.hadoop.hive.serde2.RegexSerDe' WITH SERDEPROPERTIES ('input.regex' = '(.*)')",
            "a",
            "RegexSerDe",
        ),
    ],
)
def test_what_is_not_read_is_refused_by_name(sql, create, columns, clauses, file, named):
    name = f"refused_{zlib.crc32(named.encode())}"
    create(name, columns, clauses, {file: "some text that is long enough\n"})
    message = sql.error(f"SELECT count(*) FROM {name}")
    assert name in message
    assert named in message


@pytest.mark.parametrize("zone", ["UTC", "America/Los_Angeles", "Asia/Kuala_Lumpur"])
@pytest.mark.parametrize("stored_as", ["INT96", "TIMESTAMP_MICROS"])
def test_sparks_legacy_calendar(sql, spark, zone, stored_as):
    name = f"legacy_{zlib.crc32((zone + stored_as).encode())}"
    settings = {
        "spark.sql.session.timeZone": zone,
        "spark.sql.parquet.outputTimestampType": stored_as,
        "spark.sql.parquet.datetimeRebaseModeInWrite": "LEGACY",
        "spark.sql.parquet.int96RebaseModeInWrite": "LEGACY",
    }
    days = ["0001-01-01", "1000-03-01", "1582-10-04", "1582-10-15", "1880-06-01", "1900-01-02", "2024-02-29"]
    values = ", ".join(f"(DATE '{day}', TIMESTAMP '{day} 12:34:56', array(DATE '{day}'))" for day in days)
    for key, value in settings.items():
        spark.conf.set(key, value)
    spark.sql(
        f"CREATE TABLE {name} USING parquet AS SELECT /*+ REPARTITION(7) */ * FROM VALUES {values} AS t (d, t, a)"
    )
    for key in settings:
        spark.conf.unset(key)
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    sql(f"SET time_zone = '{zone}'")
    for day in days:
        expected = [(date.fromisoformat(day), datetime.fromisoformat(f"{day} 12:34:56"), date.fromisoformat(day))]
        for condition in [f"d = '{day}'", f"t = '{day} 12:34:56'"]:
            assert sql(f"SELECT d, t, a[1] FROM {name} WHERE {condition}") == expected
    sql("SET time_zone = 'UTC'")


def test_the_calendar_of_hives_parquet_serde(sql, spark, check):
    spark.sql(f"CREATE TABLE julian STORED AS PARQUET AS SELECT id, born, seen FROM ({ROWS})")
    check("julian")
    assert sql("SELECT id FROM julian WHERE born = '0001-01-01' AND seen = '1500-02-28 23:59:59'") == [(2,)]
