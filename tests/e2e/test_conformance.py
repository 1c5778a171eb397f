"""What every catalog must do, for each format, with and without a metastore, on local disk and on S3."""

import itertools
import json
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from harness.answers import assert_same_rows
from lakes import FORMATS
from sales import TOTALS, day, sales
from samples import EXTREME_CONDITIONS, EXTREMES

SCALARS = EXTREMES | {
    "clock": pa.array(
        [datetime(1900, 1, 1), datetime(9999, 12, 31, 23, 59, 59, 999999), None, datetime(1969, 12, 31, 23, 59, 59, 1)],
        pa.timestamp("us"),
    ),
}


PLACES = [*itertools.product(["directory", "metastore"], ["local", "s3"]), ("metastore4", "local")]


@pytest.fixture(params=[(format, *place) for format in FORMATS for place in PLACES], ids="-".join)
def lake(request, new_lake, sql):
    format, listing, storage = request.param
    lake = new_lake(format, listing, storage)
    # Between them, the two storages cover the format's own catalog type and `unified`.
    lake.attach(sql, catalog_type=format if storage == "local" else "unified")
    return lake


def test_databases_tables_and_columns_are_listed(lake, sql):
    lake.create("sales", sales(1), partition_by=["day"])
    lake.create("returns", sales(2))
    assert (lake.database,) in sql("SHOW DATABASES")
    assert sql("SHOW TABLES") == [("returns",), ("sales",)]
    columns = [(name, kind.lower().replace(" ", "").partition("char")[0]) for name, kind, *_ in sql("DESC sales")]
    assert columns == [("id", "bigint"), ("shop", "var"), ("amount", "decimal(10,2)"), ("day", "date")]
    assert "did you mean `sales`" in sql.error("SELECT * FROM salse")


def test_scalar_types_keep_their_extremes_and_nulls(lake, sql):
    lake.create("t", pa.table(SCALARS))
    lake.check(sql, "SELECT * FROM t ORDER BY id")
    lake.check(sql, f"SELECT {', '.join(f'count({name})' for name in SCALARS)}, count(*) FROM t")
    for condition in [*EXTREME_CONDITIONS, "clock > TIMESTAMP '9999-12-31 23:59:59.999500'"]:
        lake.check(sql, f"SELECT id FROM t WHERE {condition}")


def test_nested_types_and_mixed_case_names(lake, sql):
    point = pa.struct({"PosX": pa.int64(), "label": pa.string()})
    rows = {
        "RowId": [1, 2, 3],
        "Tags": [[1, None, 3], [], None],
        "attributes": pa.array([{"a": 1, "b": None}, {}, None], pa.map_(pa.string(), pa.int64())),
        "Point": pa.array([{"PosX": 1, "label": 'say "hi"'}, {"PosX": None, "label": None}, None], point),
        # No NULL list here, as pyiceberg would write it as an empty one.
        "route": pa.array([[{"PosX": 5, "label": "x"}, None], [None], []], pa.list_(point)),
    }
    lake.create("t", pa.table(rows))
    lake.check(sql, "SELECT rowid, TAGS[1], tags[2], attributes['a'], point.posx, Point.LABEL FROM t")
    lake.check(sql, "SELECT ROWID FROM t WHERE point.posx = 1 OR tags IS NULL")

    # A metastore folds the names of a Hive table's fields.
    query = "SELECT tags, attributes, point, route FROM t ORDER BY rowid"
    shown = [[text and json.loads(text.lower()) for text in row] for row in sql(query)]
    assert shown == json.loads(json.dumps(lake.expected(query)).lower())


def test_escaped_and_null_partition_values(lake, sql):
    regions = ["a/b", "a%2Fb", "50%", "x y", "x+y", "k=v", "12:30", "what?#", "naïve 水", "null", None]
    rows = pa.table({"id": range(len(regions)), "region": regions, "week": [1, 10, None, *[2] * 8]})
    lake.create("t", rows, partition_by=["region", "week"])
    lake.check(sql, "SELECT id, region, week FROM t")
    for region in regions[:-1]:
        lake.check(sql, f"SELECT id FROM t WHERE region = '{region}'")
    for condition in ["region IS NULL", "region <> 'x y'", "week > 2", "week IS NULL", "week NOT IN (1, 2)"]:
        lake.check(sql, f"SELECT id FROM t WHERE {condition}")


def test_instants_are_shown_and_compared_in_the_session_zone(lake, sql):
    instants = [datetime(2024, 1, 1, 20, tzinfo=UTC), datetime(2024, 7, 1, 3, 30, 0, 123456, tzinfo=UTC), None]
    table = lake.create("t", pa.table({"id": [1], "seen": pa.array(instants[:1], pa.timestamp("us", "UTC"))}))
    table.append(pa.table({"id": [2, 3], "seen": instants[1:]}, table.rows.schema))
    for zone in ["UTC", "Asia/Shanghai", "America/New_York"]:
        sql(f"SET time_zone = '{zone}'")
        expected = lake.expected("SELECT id, CAST(seen AS TIMESTAMP) FROM t", zone)
        assert_same_rows(sql("SELECT id, seen FROM t"), expected, zone)
        for query in [
            "SELECT id FROM t WHERE seen >= '2024-01-02 00:00:00'",
            "SELECT id FROM t WHERE seen < '2024-07-01 00:00:00'",
            "SELECT id, CAST(seen AS DATE) FROM t",
        ]:
            assert_same_rows(sql(query), lake.expected(query, zone), f"{query} in {zone}")


def test_partitions_and_statistics_prune_files(lake, sql):
    lake.create("sales", sales(1, 2, 3, 4), partition_by=["day"])
    for condition, files in [
        ("day = '2024-01-02'", 1),
        ("day BETWEEN DATE '2024-01-02' AND DATE '2024-01-03'", 2),
        ("day IN ('2024-01-01', '2024-01-04')", 2),
        ("day > '2024-02-01'", 0),
    ]:
        query = f"SELECT sum(amount) FROM sales WHERE {condition}"
        lake.check(sql, query)
        assert sql.scan_counter(query, "files_read") == files, query
    for condition, row_groups in [("id = 203", 1), ("id >= 300", 2), ("id = 203 OR day = '2024-01-04'", 2)]:
        query = f"SELECT sum(amount) FROM sales WHERE {condition}"
        lake.check(sql, query)
        assert sql.scan_counter(query, "row_groups_read") == row_groups, query


def test_the_very_next_query_sees_each_commit(lake, sql):
    table = lake.create("sales", sales(1, 2), partition_by=["day"])
    before = table.mark()
    for change in [
        lambda: None,
        lambda: table.append(sales(2)),
        lambda: table.append(sales(3)),
        lambda: table.delete("id", 301),
        lambda: table.delete("day", day(1)),
        lambda: table.overwrite(sales(2, 3, factor=3)),
        lambda: table.roll_back(before),
    ]:
        change()
        lake.check(sql, TOTALS)


def test_a_table_made_again_is_not_mistaken_for_the_old_one(lake, sql):
    table = lake.create("sales", sales(1))
    lake.check(sql, TOTALS)
    table.drop()
    table = lake.create("sales", sales(1, factor=2))
    lake.check(sql, TOTALS)
    table.drop()
    assert "sales" in sql.error(TOTALS)
    lake.create("sales", pa.table({"other": ["columns"]}))
    lake.check(sql, "SELECT * FROM sales")
