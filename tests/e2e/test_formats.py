"""What only one format has: its kinds of schema change, partition transforms, logs and file conventions."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import convert_to_deltalake
from pyiceberg.transforms import BucketTransform, DayTransform, MonthTransform, TruncateTransform
from pyiceberg.types import DecimalType, DoubleType, LongType, StringType

from harness.answers import assert_same_rows
from harness.metastore import hive_column
from harness.server import directory_catalog
from lakes import FORMATS
from sales import TOTALS, sales

both_listings = pytest.mark.parametrize("listing", ["directory", "metastore"])


@both_listings
def test_iceberg_columns_follow_their_ids_through_rename_and_re_add(new_lake, sql, listing):
    lake = new_lake("iceberg", listing)
    table = lake.create("t", pa.table({"id": [1], "old": ["kept"], "note": ["dropped"], "s": [{"a": 7}]})).table
    lake.attach(sql)
    assert sql("SELECT id, old, note, s.a FROM t") == [(1, "kept", "dropped", 7)]

    table.update_schema().rename_column("old", "new").rename_column("s.a", "b").delete_column("note").commit()
    table.update_schema().add_column("note", StringType()).add_column("old", StringType()).commit()
    assert sql("SELECT id, new, note, old, s.b FROM t") == [(1, "kept", None, None, 7)]

    table.append(pa.table({"id": [2], "new": ["b"], "s": [{"b": 8}], "note": ["c"], "old": ["kept"]}))
    assert sql("SELECT id FROM t WHERE new = 'kept'") == [(1,)]
    assert sql("SELECT id FROM t WHERE old = 'kept'") == [(2,)]
    assert sql("SELECT id FROM t WHERE note IS NULL") == [(1,)]
    assert sql("SELECT id FROM t WHERE note = 'dropped'") == []


def test_iceberg_widens_old_files(new_lake, sql):
    lake = new_lake("iceberg")
    narrow = pa.schema({"i": pa.int32(), "f": pa.float32(), "d": pa.decimal128(5, 2)})
    table = lake.create("t", pa.table({"i": [-1], "f": [0.5], "d": [Decimal("1.25")]}, narrow), ["i"])
    lake.attach(sql)
    lake.check(sql, "SELECT * FROM t")

    with table.table.update_schema() as update:
        for name, kind in {"i": LongType(), "f": DoubleType(), "d": DecimalType(20, 2)}.items():
            update.update_column(name, kind)
    wide = pa.schema({"i": pa.int64(), "f": pa.float64(), "d": pa.decimal128(20, 2)})
    table.append(pa.table({"i": [2**40], "f": [1e100], "d": [Decimal("123456789012345678.75")]}, wide))
    for condition in ["true", "i = -1", "i > 5000000000", "f = 0.5", "d < 2"]:
        lake.check(sql, f"SELECT * FROM t WHERE {condition}")


@pytest.mark.parametrize(
    ("column", "transform", "condition"),
    [
        ("seen", MonthTransform(), "seen >= '1969-12-31T12:00:00' AND seen < '1970-01-02T00:00:00'"),
        ("seen", DayTransform(), "seen < '1969-12-20T06:00:00'"),
        ("id", BucketTransform(8), "id IN (3, 17)"),
        ("name", TruncateTransform(2), "name = 'n17'"),
    ],
    ids=["month", "day", "bucket", "truncate"],
)
def test_iceberg_transforms_prune_after_the_partitioning_changes(new_lake, sql, column, transform, condition):
    seen = [datetime(1969, 11, 20) + timedelta(hours=61 * number) for number in range(40)]
    rows = pa.table({"id": range(40), "seen": seen, "name": [f"n{number}" for number in range(40)]})
    lake = new_lake("iceberg")
    table = lake.create("t", rows)
    table.table.update_spec().add_field(column, transform, "part").commit()
    table.append(rows)
    lake.attach(sql)
    query = f"SELECT * FROM t WHERE {condition}"
    lake.check(sql, query)
    assert sql.scan_counter(query, "files_read") <= len(table.table.scan(condition).plan_files())


def test_iceberg_files_without_field_ids_are_read_after_a_column_is_renamed(new_lake, sql, tmp_path):
    lake = new_lake("iceberg")
    table = lake.create("sales", sales())
    pq.write_table(sales(1), tmp_path / "imported.parquet")
    table.table.add_files([(tmp_path / "imported.parquet").as_uri()])
    table.rows = sales(1)
    lake.attach(sql)
    lake.check(sql, "SELECT * FROM sales")

    table.table.update_schema().rename_column("shop", "store").commit()
    assert sql("SELECT store FROM sales ORDER BY id") == [("north",), ("south",), (None,)] * 2
    table.table.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    assert "field id" in sql.error("SELECT store FROM sales")


def test_a_name_mapping_does_not_hide_a_column_that_the_writer_respelt(new_lake, sql, tmp_path):
    lake = new_lake("iceberg")
    table = lake.create("t", pa.table({"id": [1], "unit price": [10]}))
    pq.write_table(pa.table({"id": [2], "unit price": [20]}), tmp_path / "imported.parquet")
    table.table.add_files([(tmp_path / "imported.parquet").as_uri()])
    lake.attach(sql)
    assert sql("SELECT * FROM t ORDER BY id") == [(1, 10), (2, 20)]


def test_a_julian_date_is_not_pruned_by_the_bounds_of_its_stored_number(new_lake, sql, tmp_path):
    """In March 1500 the Julian calendar is ten days behind."""
    rows = pa.table({"d": [date(1500, 3, 11)]})
    legacy = rows.replace_schema_metadata({"org.apache.spark.version": "2.4.8"})
    lake = new_lake("iceberg")
    iceberg = lake.create("imported", rows.slice(0, 0)).table
    iceberg.update_spec().add_field("d", DayTransform()).commit()
    pq.write_table(legacy, tmp_path / "legacy.parquet")
    iceberg.add_files([(tmp_path / "legacy.parquet").as_uri()])
    delta = Path(iceberg.location().removeprefix("file://")).with_name("converted")
    delta.mkdir()
    pq.write_table(legacy, delta / "legacy.parquet")
    convert_to_deltalake(delta)
    sql.create_catalog("both", directory_catalog(delta.parent.parent.as_uri()))
    for table in ("imported", "converted"):
        assert sql(f"SELECT count(*) FROM `both`.{lake.database}.{table} WHERE d = '1500-03-01'") == [(1,)]


def test_a_maximum_time_that_was_cut_to_milliseconds_hides_no_iceberg_row(new_lake, sql):
    lake, seen = new_lake("iceberg"), datetime(1970, 1, 1, 0, 0, 4, 500)
    table = lake.create("t", pa.table({"seen": [seen]})).table
    [task] = table.scan().plan_files()
    table.delete()
    # As UniForm copies it from a Delta log.
    task.file.upper_bounds[1] = (4_000_000).to_bytes(8, "little")
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(task.file)
    lake.attach(sql)
    assert sql("SELECT seen FROM t WHERE seen > '1970-01-01 00:00:04.0004'") == [(seen,)]


def test_iceberg_changes_are_the_plain_difference_where_history_ends(new_lake, sql):
    lake = new_lake("iceberg")
    table = lake.create("sales", sales(1))
    first = table.mark()
    table.append(sales(2))
    table.table.manage_snapshots().create_tag(table.mark()[0], "abandoned").commit()
    table.roll_back(first)
    table.append(sales(3, 4))
    lake.create("plain", sales(1), format="hive")
    lake.attach(sql)
    changes = "SHOW CHANGES FROM sales FOR VERSION AS OF 'abandoned'"
    assert [(row["Change"], row["RowCount"]) for row in sql.records(changes)] == [("added", 12), ("removed", 6)]
    assert len(sql(f"{changes} WHERE `Change` = 'removed'")) == 1
    assert "no such snapshot" in sql.error("SHOW CHANGES FROM sales FOR VERSION AS OF 1")
    assert "VERSION AS OF" in sql.error("SHOW CHANGES FROM sales")
    assert "Hive" in sql.error("SHOW CHANGES FROM plain FOR VERSION AS OF 1")


def test_a_delta_checkpoint_may_have_its_statistics_only_as_structs(new_lake, sql):
    lake = new_lake("deltalake")
    times = [datetime(2024, 1, 1, 0, 0, second, 500, UTC) for second in range(4)]
    rows = pa.table(
        {"id": range(4), "seen": times, "price": [Decimal(f"{id}.25") for id in range(4)], "s": list("abcd")}
    )
    table = lake.create("t", rows[:1])
    table.append(rows[1:2])
    table.append(rows[2:3])
    forms = {"delta.checkpoint.writeStatsAsJson": "false", "delta.checkpoint.writeStatsAsStruct": "true"}
    table.table.alter.set_table_properties(forms)
    table.table.create_checkpoint()
    [checkpoint] = Path(table.path).glob("_delta_log/*.checkpoint.parquet")
    adds = [add for add in pq.read_table(checkpoint)["add"].to_pylist() if add]
    assert all(add["stats_parsed"] and not add.get("stats") for add in adds)
    lake.attach(sql)
    sql("SET time_zone = 'UTC'")
    # The second round starts from the files that the first has kept.
    for _ in range(2):
        for condition in ["id = 2", "price = 2.25", "seen = '2024-01-01 00:00:02.0005'", "s = 'a'"]:
            query = f"SELECT id FROM t WHERE {condition}"
            lake.check(sql, query)
            assert "files=1," in sql.text(f"EXPLAIN {query}")
        table.append(rows[3:])


def test_a_compacted_delta_log_repeats_no_commit(new_lake, sql):
    lake = new_lake("deltalake")
    table = lake.create("sales", sales(1, 2), ["day"])
    table.delete("shop", "north")
    table.table.compact_logs(0, 2)
    assert list(Path(table.path).glob("_delta_log/*.compacted.json"))
    lake.attach(sql)
    lake.check(sql, TOTALS)
    table.delete("shop", "south")
    lake.check(sql, TOTALS)


@both_listings
def test_delta_gains_and_replaces_columns(new_lake, sql, listing):
    lake = new_lake("deltalake", listing)
    table = lake.create("t", pa.table({"id": [1]}))
    lake.attach(sql)
    lake.check(sql, "SELECT * FROM t")
    table.append(pa.table({"id": [2], "note": ["new"]}))
    lake.check(sql, "SELECT * FROM t")
    lake.check(sql, "SELECT id FROM t WHERE note IS NULL")
    table.overwrite(pa.table({"id": ["now text"]}))
    lake.check(sql, "SELECT * FROM t")


def test_delta_is_followed_across_a_checkpoint_whose_commits_are_gone(new_lake, sql):
    lake = new_lake("deltalake")
    table = lake.create("sales", sales(1), ["day"])
    lake.attach(sql)
    lake.check(sql, TOTALS)
    for number in (1, 2, 3):
        table.append(sales(number))
    table.table.optimize.compact()
    table.table.create_checkpoint()
    for commit in sorted(Path(table.path).glob("_delta_log/*.json"))[:-1]:
        commit.unlink()
    lake.check(sql, TOTALS)
    table.append(sales(4))
    lake.check(sql, TOTALS)


def test_hive_gains_and_widens_columns_in_the_metastore(new_lake, sql):
    lake = new_lake("hive", "metastore")
    table = lake.create("t", pa.table({"id": pa.array([1], pa.int32()), "part": ["a"]}), ["part"])
    lake.attach(sql)
    lake.check(sql, "SELECT * FROM t")

    later = pa.table({"id": [2**40], "note": ["new"], "part": ["b"]})
    with lake.metastore.client() as client:
        definition = client.get_table(lake.database, "t")
        definition.sd.cols = [hive_column(later.field(name)) for name in ("id", "note")]
        client.alter_table(lake.database, "t", definition)
    table.append(later)
    lake.check(sql, "SELECT id, note, part FROM t")
    lake.check(sql, "SELECT id FROM t WHERE note IS NULL")


def test_a_hive_partition_is_where_the_metastore_says(new_lake, sql, tmp_path):
    lake = new_lake("hive", "metastore")
    table = lake.create("sales", sales(1), ["day"])
    for folder, number in [(tmp_path / "elsewhere", 2), (Path(table.path, "day=2024-01-03"), 3)]:
        folder.mkdir()
        pq.write_table(sales(number).drop_columns("day"), folder / "data")
    lake.metastore.add_partition(lake.database, "sales", ["2024-01-02"], (tmp_path / "elsewhere").as_uri())
    lake.metastore.add_partition(lake.database, "sales", ["2024-01-09"], (tmp_path / "missing").as_uri())
    (tmp_path / "missing").rmdir()
    table.rows = sales(1, 2)
    lake.attach(sql)
    lake.check(sql, "SELECT * FROM sales")


@both_listings
def test_hive_skips_markers_and_unfinished_output(new_lake, sql, listing):
    lake = new_lake("hive", listing)
    folder = Path(lake.create("sales", sales(1)).path)
    (folder / "_temporary").mkdir()
    pq.write_table(sales(2), folder / "_temporary/000000_0")
    pq.write_table(sales(3), folder / ".000001_0.inprogress")
    (folder / "_SUCCESS").touch()
    (folder / "000002_0").touch()
    lake.attach(sql)
    lake.check(sql, "SELECT * FROM sales")


@both_listings
def test_int96_holds_the_year_9999_and_is_an_instant(new_lake, sql, listing):
    lake = new_lake("hive", listing)
    rows = pa.table({"id": [1, 2, 3], "seen": [datetime(9999, 12, 31, 1, 2, 3, 456789), datetime(1600, 1, 1), None]})
    table = lake.create("t", rows.slice(0, 0))
    table.parquet_options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    table.append(rows)
    lake.attach(sql)
    lake.check(sql, "SELECT * FROM t")
    lake.check(sql, "SELECT id FROM t WHERE seen > '9000-01-01'")
    sql("SET time_zone = '+08:00'")
    assert sql.value("SELECT seen FROM t WHERE id = 1") == datetime(9999, 12, 31, 9, 2, 3, 456789)


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_row_groups_are_pruned_under_each_codec(new_lake, sql, compression):
    lake = new_lake("hive")
    table = lake.create("sales", sales())
    table.parquet_options = {"compression": compression, "row_group_size": 6}
    table.append(sales(1, 2, 3, 4))
    lake.attach(sql)
    query = "SELECT * FROM sales WHERE id BETWEEN 202 AND 204"
    lake.check(sql, query)
    assert sql.scan_counter(query, "row_groups_read") == 1


@pytest.mark.parametrize("format", FORMATS)
def test_a_table_without_files_is_empty(new_lake, sql, format):
    lake = new_lake(format, "metastore")
    lake.create("sales", sales(), ["day"])
    lake.attach(sql)
    assert sql("SELECT count(*), sum(amount) FROM sales") == [(0, None)]


@pytest.mark.parametrize("format", ["iceberg", "deltalake"])
@both_listings
def test_a_hive_catalog_never_reads_another_format_as_plain_files(new_lake, sql, format, listing):
    lake = new_lake(format, listing)
    lake.create("sales", sales(1))
    lake.attach(sql, catalog_type="hive")
    assert format.removesuffix("lake") in sql.error(TOTALS).lower()


def test_a_join_spans_catalogs_formats_and_stores(new_lake, sql):
    facts = new_lake("iceberg", "metastore", "s3")
    shops = new_lake("deltalake")
    regions = new_lake("hive", "directory", "s3")
    facts.create("sales", sales(1, 2, 3), ["day"])
    shops.create("shops", pa.table({"shop": ["north", "south", None], "region_id": [1, 2, 1]}))
    regions.create("regions", pa.table({"region_id": [1, 3], "region": ["cold", "unused"]}))
    shops.attach(sql, "b", "deltalake")
    regions.attach(sql, "c", "hive")
    facts.attach(sql, "a", "iceberg")
    query = """SELECT region, day, sum(amount) FROM sales JOIN {}shops s ON sales.shop = s.shop
               LEFT JOIN {}regions r ON s.region_id = r.region_id GROUP BY region, day"""
    facts.tables |= shops.tables | regions.tables
    actual = sql(query.format(f"b.{shops.database}.", f"c.{regions.database}."))
    assert_same_rows(actual, facts.expected(query.format("", "")), query)
