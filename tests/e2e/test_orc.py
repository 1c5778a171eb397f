"""ORC files that pyarrow (the C++ library) and Spark (the Java one, and Hive's) write."""

import json
import random
from contextlib import contextmanager
from datetime import date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pymysql
import pytest
from pyarrow import orc

from harness.answers import assert_same_rows, open_duckdb
from harness.metastore import Metastore
from harness.server import directory_catalog
from harness.spark import java_table
from spark_session import client_of_warehouse, spark_session

TIMES = [
    "0001-01-01 00:00:00",
    "1500-02-28 23:59:59.5",
    "1582-10-04 12:00:00",
    "1582-10-15 00:00:00",
    "1880-01-01 00:00:00",
    "1900-05-05 12:34:56.100001",
    "1969-12-31 23:59:58.999999",
    "1969-12-30 00:00:00.000999",
    "2015-01-01 00:00:00",
    "2024-07-01 02:30:00.000001",
    "2300-07-01 12:00:00",
    "9999-12-31 23:59:59.999999",
]


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    return tmp_path_factory.mktemp("orc") / "warehouse"


@pytest.fixture(scope="module")
def spark(services, warehouse):
    with spark_session(services, warehouse, "orcs") as session:
        yield session


@pytest.fixture(scope="module")
def lake(binary, services, spark, warehouse):
    with client_of_warehouse(binary, services, warehouse, "orcs") as sql:
        yield sql


@pytest.fixture
def write(sql, tmp_path):
    """Writes a table of one file with pyarrow, where `sql` finds it, and returns the file."""
    (tmp_path / "lake/db").mkdir(parents=True)
    sql.create_catalog("lake", directory_catalog((tmp_path / "lake").as_uri()))
    sql("USE lake.db")

    def write(name, rows, **options):
        path = tmp_path / "lake/db" / name / "data"
        path.parent.mkdir(exist_ok=True)
        orc.write_table(rows, path, **options)
        return path

    return write


def varied_rows(count):
    """Stretches of each pattern that ORC encodes in its own way."""
    generator = random.Random(1)

    def numbers(bits):
        values, top = [], 2 ** (bits - 1)
        while len(values) < count:
            length, spread = generator.choice([3, 9, 200, 600]), 2 ** generator.randrange(1, bits)
            start = generator.randrange(-spread, spread) // 2
            values += generator.choice(
                [
                    [start] * length,
                    [max(-top, start - step * 3) for step in range(length)],
                    sorted(generator.randrange(-spread, spread) for _ in range(length)),
                    [generator.randrange(-spread, spread) for _ in range(length)],
                    [generator.randrange(spread) if step % 290 == 7 else step % 5 - 2 for step in range(length)],
                    [-top, top - 1, None, 0],
                    [None] * length,
                ]
            )
        return values[:count]

    def of(convert, type, bits=32):
        return pa.array([None if number is None else convert(number) for number in numbers(bits)], type)

    members = pa.struct([("A", pa.int64()), ("b", pa.list_(pa.string()))])
    return pa.table(
        {
            "id": range(count),
            **{f"int{bits}": of(int, f"int{bits}", bits) for bits in [8, 16, 32, 64]},
            "flag": of(lambda n: n % 3 == 0, pa.bool_()),
            "ratio": of(lambda n: n / 4, pa.float32(), 16),
            "size": of(lambda n: n / 7, pa.float64()),
            "price": of(lambda n: Decimal(f"{n}e-2"), pa.decimal128(12, 2)),
            "huge": of(lambda n: Decimal(f"{n}e-10"), pa.decimal128(38, 10), 126),
            "few": of(lambda n: ["", "é", "longer than twelve bytes "][n % 3], pa.string()),
            "many": of(lambda n: f"text number {n}", pa.string()),
            "bytes": of(lambda n: bytes([n % 256]) * (n % 20), pa.binary()),
            "born": of(lambda n: date(1970, 1, 1) + timedelta(n), pa.date32(), 20),
            "seen": of(lambda n: datetime(1970, 1, 2) + timedelta(microseconds=n * 997), pa.timestamp("us"), 44),
            "nested": of(lambda n: {"A": n, "b": [[], None, [str(n), None]][n % 3]}, members),
            "pairs": of(lambda n: [("k", n), ("l", None)][: n % 3], pa.map_(pa.string(), pa.int64())),
        }
    )


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "uncompressed", "file_version": "0.11"},
        {"compression": "zlib", "dictionary_key_size_threshold": 1.0, "compression_strategy": "compression"},
        {"compression": "snappy", "dictionary_key_size_threshold": 1.0, "file_version": "0.11"},
        {"compression": "lz4", "stripe_size": 100_000},
        {"compression": "zstd", "compression_strategy": "compression"},
    ],
    ids=lambda options: options["compression"],
)
def test_every_encoding_gives_the_values_that_were_written(sql, write, options):
    rows = varied_rows(20_000)
    write("t", rows, **options)
    for name, actual in zip(rows.column_names, zip(*sql("SELECT * FROM t ORDER BY id"), strict=True), strict=True):
        expected = rows[name].to_pylist(maps_as_pydicts="strict")
        if name in ["nested", "pairs"]:
            actual = [value and json.loads(value) for value in actual]
        assert list(actual) == expected, name


def test_pruning_skips_stripes_and_keeps_rows(sql, write):
    count = 4000
    ids = range(count)
    rows = pa.table(
        {
            "id": ids,
            "price": pa.array([Decimal(n - 2000) / 100 for n in ids], pa.decimal128(9, 2)),
            "name": [f"{n:04}" + "é" * (n % 2) for n in ids],
            "long": ["x" * 2000 + str(n) if n % 1000 == 999 else "a" for n in ids],
            "born": [date(2000, 1, 1) + timedelta(n) for n in ids],
            "seen": [datetime(1965, 1, 1) + timedelta(n, microseconds=999_999) for n in ids],
            "size": [float("nan") if n == 5 else n for n in ids],
            "rare": [None if n < 3500 else 1 for n in ids],
        }
    )
    assert orc.ORCFile(write("t", rows, stripe_size=1, batch_size=1000)).nstripes == 4
    duck = open_duckdb()
    duck.register("t", rows)
    for condition, stripes in {
        "id = 1999": 1,
        "price >= 19.99": 1,
        "price < -19.99": 1,
        "name = '0999é'": 1,
        "name > '3998'": 1,
        "born = '2000-01-01'": 1,
        "seen <= '1965-01-01 00:00:00.999999'": 1,
        "rare = 1": 1,
        "rare IS NULL": 4,
        "id IS NULL": 0,
        "`long` > 'xx'": 4,
        "size <> size + 1 OR size > 3998": 4,
    }.items():
        query = f"SELECT count(*), sum(id) FROM t WHERE {condition} AND id <> 5"
        assert_same_rows(sql(query), duck.execute(query.replace("`", '"')).fetchall(), query)
        assert sql.scan_counter(query, "row_groups_read") == stripes, condition


def test_pruning_keeps_text_that_differs_after_a_nul(sql, write):
    """The C++ writer records the first of these as both the least and the greatest."""
    texts = ["a\0m", "a\0a", "a\0z"]
    write("t", pa.table({"name": texts}))
    for text in texts:
        assert sql("SELECT name FROM t WHERE name = %s", [text]) == [(text,)]
    assert sql.scan_counter("SELECT name FROM t WHERE name = 'b'", "row_groups_read") == 0


def test_nanoseconds_are_cut_and_instants_follow_the_session(sql, write):
    times = [1_700_000_000_123_456_789, -86_400_000_000_001]
    write("t", pa.table({"wall": pa.array(times, "timestamp[ns]"), "at": pa.array(times, pa.timestamp("ns", "UTC"))}))
    sql("SET time_zone = '+08:00'")
    assert sql("SELECT * FROM t ORDER BY 1") == [
        (datetime(1969, 12, 30, 23, 59, 59, 999999), datetime(1969, 12, 31, 7, 59, 59, 999999)),
        (datetime(2023, 11, 14, 22, 13, 20, 123456), datetime(2023, 11, 15, 6, 13, 20, 123456)),
    ]


@pytest.mark.parametrize("compression", ["uncompressed", "zlib"])
def test_a_damaged_file_gives_an_error_or_every_row(sql, write, compression):
    """ORC has no checksums, so a changed value can go unnoticed. The fixture fails on a panic."""
    path = write("t", varied_rows(700), compression=compression, dictionary_key_size_threshold=0.5)
    whole, generator = path.read_bytes(), random.Random(2)
    for length in [2, 3, len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:length])
        assert str(path) in sql.error("SELECT * FROM t")
    failures = []
    for attempt in range(60):
        changed = bytearray(whole)
        for _ in range(3):
            changed[-generator.randrange(1, 1500 if attempt % 2 else len(whole))] = generator.randrange(256)
        write(f"t{attempt}", pa.table({"a": [1]})).write_bytes(changed)
        try:
            assert len(sql(f"SELECT * FROM t{attempt}")) == 700
        except pymysql.MySQLError as error:
            failures.append(str(error))
    assert len(failures) > 10
    assert not [message for message in failures if "internal" in message]


def test_a_union_is_refused_by_name(sql, write):
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1]), pa.array(["a"])])
    write("t", pa.table({"u": union}))
    assert "uniontype" in sql.error("SELECT * FROM t")


def test_lzo_which_only_java_writes(lake, spark):
    rows = "SELECT id, id * id AS square, concat(md5(string(id % 3000)), repeat('ab', id % 400), id) AS text"
    spark.sql(f"CREATE TABLE lzo USING orc OPTIONS (compression 'lzo') AS {rows} FROM range(0, 9000, 1, 1)")
    assert_same_rows(lake("SELECT * FROM lzo"), [tuple(row) for row in spark.table("lzo").collect()], "lzo")


@contextmanager
def java_zone(spark, zone):
    zones = spark._jvm.java.util.TimeZone
    zones.setDefault(zones.getTimeZone(zone))
    spark.conf.set("spark.sql.session.timeZone", zone)
    try:
        yield
    finally:
        zones.setDefault(zones.getTimeZone("UTC"))
        spark.conf.set("spark.sql.session.timeZone", "UTC")


@pytest.mark.parametrize(
    ("name", "clauses", "zone"),
    [
        ("in_utc", "USING orc", "UTC"),
        ("in_los_angeles", "USING orc", "America/Los_Angeles"),
        ("in_shanghai", "STORED AS ORC", "Asia/Shanghai"),
        ("at_an_offset", "USING orc", "GMT+05:30"),
        ("iceberg.orcs.in_iceberg", "USING iceberg TBLPROPERTIES ('write.format.default' = 'orc')", "UTC"),
    ],
)
def test_dates_and_times_are_those_that_the_writer_showed(lake, spark, name, clauses, zone):
    values = ", ".join(f"('{time}')" for time in TIMES)
    with java_zone(spark, zone):
        rows = f"SELECT /*+ COALESCE(1) */ timestamp(t) AS seen, date(t) AS born FROM VALUES {values} AS v (t)"
        spark.sql(f"CREATE TABLE {name} {clauses} AS {rows}")
    name, times = name.rpartition(".")[2], sorted(map(datetime.fromisoformat, TIMES))
    for catalog in ["lake", "files"]:
        assert lake(f"SELECT * FROM {catalog}.orcs.{name} ORDER BY 1") == [(time, time.date()) for time in times]
    for time in [times[0], times[-1]]:
        assert lake(f"SELECT seen FROM {name} WHERE seen = '{time}' AND born = '{time.date()}'") == [(time,)]


def test_char_loses_its_padding_and_text_is_cut_to_its_length(lake, spark, warehouse):
    columns = "c char(5), v varchar(3), s struct<C: char(4)>"
    spark.sql(f"CREATE TABLE padded ({columns}) STORED AS ORC")
    spark.sql("INSERT INTO padded VALUES ('ab', 'x ', struct('é'))")
    for catalog in ["lake", "files"]:
        assert lake(f"SELECT c, v, s.c FROM {catalog}.orcs.padded WHERE c = 'ab'") == [("ab", "x ", "é")]
    orc.write_table(pa.table({"c": ["cd   "], "v": ["longer"]}), warehouse / "orcs/padded/strings")
    assert lake("SELECT c, v FROM padded WHERE c = 'cd' AND v = 'lon'") == [("cd", "lon")]


def test_each_partition_has_its_own_format_names_and_types(lake, services, spark, warehouse):
    spark.sql("CREATE TABLE mixed (a bigint, b string, s struct<x: double>) PARTITIONED BY (p int) STORED AS PARQUET")
    spark.sql("INSERT INTO mixed VALUES (1, 'parquet', struct(1.5), 1)")
    spark.sql("ALTER TABLE mixed ADD PARTITION (p = 2)")
    with Metastore(services.address("metastore")).client() as client:
        partition = client.get_partition("orcs", "mixed", ["2"])
        partition.sd.inputFormat = "org.apache.hadoop.hive.ql.io.orc.OrcInputFormat"
        partition.sd.serdeInfo.serializationLib = "org.apache.hadoop.hive.ql.io.orc.OrcSerde"
        client.alter_partition("orcs", "mixed", partition)
    folder = warehouse / "orcs/mixed/p=2"
    orc.write_table(pa.table({"_col0": pa.array([2], "int16"), "_col1": [7]}), folder / "unnamed")
    members = pa.array([{"y": 1, "X": 0.5}], pa.struct([("y", pa.int8()), ("X", pa.float32())]))
    orc.write_table(pa.table({"S": members, "extra": [0], "A": [3]}), folder / "named")
    assert lake("SELECT a, b, s.x, p FROM mixed ORDER BY a") == [
        (1, "parquet", 1.5, 1),
        (2, "7", None, 2),
        (3, None, 0.5, 2),
    ]
    assert lake("SELECT a FROM mixed WHERE a = 2 AND b = '7'") == [(2,)]
    orc.write_table(pa.table({"a": [date(2024, 1, 1)]}), folder / "misfit")
    message = lake.error("SELECT a FROM mixed")
    assert "misfit" in message
    assert "cannot be read as" in message


def test_a_table_can_ask_for_columns_by_position(lake, spark, warehouse):
    properties = "TBLPROPERTIES ('orc.force.positional.evolution' = 'true')"
    spark.sql(f"CREATE TABLE renamed (a bigint, b bigint) STORED AS ORC {properties}")
    orc.write_table(pa.table({"b": [1], "a": [2]}), warehouse / "orcs/renamed/data")
    assert lake("SELECT a, b FROM renamed") == [(1, 2)]


def test_iceberg_follows_field_ids_and_deletes(lake, spark, warehouse):
    table = "iceberg.orcs.changed"
    properties = "'write.format.default' = 'orc', 'write.delete.mode' = 'merge-on-read'"
    rows = "SELECT int(id) AS id, id % 7 AS gone, array(named_struct('a', id, 'b', -id)) AS items FROM range(20000)"
    spark.sql(f"CREATE TABLE {table} USING iceberg TBLPROPERTIES ({properties}) AS {rows}")
    spark.sql(f"DELETE FROM {table} WHERE id % 3 = 0")
    for change in [
        "RENAME COLUMN items.element.b TO c",
        "DROP COLUMN gone",
        "ADD COLUMN gone bigint",
        "ALTER COLUMN id TYPE bigint",
        "SET TBLPROPERTIES ('write.delete.format.default' = 'parquet')",
    ]:
        spark.sql(f"ALTER TABLE {table} {change}")
    spark.sql(f"DELETE FROM {table} WHERE id % 5 = 0")

    keys = warehouse / "keys"
    orc.write_table(pa.table([[1, 9001]], pa.schema([pa.field("k", "int64", metadata={"iceberg.id": "1"})])), keys)
    target, iceberg = java_table(spark, table), spark._jvm.org.apache.iceberg
    ids = spark.sparkContext._gateway.new_array(spark._jvm.int, 1)
    ids[0] = 1
    entry = iceberg.FileMetadata.deleteFileBuilder(target.spec()).ofEqualityDeletes(ids).withPath(keys.as_uri())
    entry = entry.withFormat("orc").withFileSizeInBytes(keys.stat().st_size).withRecordCount(2)
    target.newRowDelta().addDeletes(entry.build()).commit()

    kept = [(n, None, -n) for n in range(20000) if n % 3 and n % 5 and n not in [1, 9001]]
    assert lake("SELECT id, gone, items[1].c FROM changed ORDER BY id") == kept
    assert lake("SELECT count(*) FROM changed") == [(len(kept),)]
