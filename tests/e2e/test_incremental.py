"""Refresh by deltas, and answers from stale views, over other writers' commits."""

import pyarrow as pa
import pytest

from harness.answers import assert_same_rows
from harness.waiting import wait_until
from lakes import FORMATS
from sales import VIEW, create_view, day, refresh, sales, status, stored_rows

BY_CITY = """SELECT city, sum(amount) AS amount, min(id) AS first, count(*) AS n
FROM sales LEFT JOIN shops ON sales.shop = shops.shop GROUP BY city"""


def assert_follows(sql, lake, mode):
    """The view is stale."""
    lake.check(sql, BY_CITY)
    assert sql.uses_view(BY_CITY) == (mode == "INCREMENTAL")
    assert sql(f"EXPLAIN REFRESH MATERIALIZED VIEW {VIEW}")[0] == (f"Mode: {mode}",)
    refresh(sql)
    assert status(sql)["LAST_EXECUTED_REFRESH_MODE"] == mode, status(sql)["LAST_EXECUTED_REFRESH_MODE_REASON"]
    assert_same_rows(stored_rows(sql), lake.expected(BY_CITY), "the view's rows")


def lake_with_view(sql, lake, clauses='REFRESH DEFERRED MANUAL PROPERTIES ("refresh_mode" = "incremental")'):
    table = lake.create("sales", sales(1, 2, 3), ["day"])
    shops = lake.create("shops", pa.table({"shop": ["north"], "city": ["Oslo"]}))
    lake.attach(sql)
    create_view(sql, clauses, BY_CITY)
    refresh(sql)
    return table, shops


@pytest.mark.parametrize(("format", "storage"), [("iceberg", "s3"), ("deltalake", "local")])
def test_appends_deletes_overwrites_and_rollbacks_are_deltas(new_lake, sql, format, storage):
    lake = new_lake(format, storage=storage)
    table, shops = lake_with_view(sql, lake)
    first = table.mark()
    for change in [
        lambda: (table.append(sales(3, 4)), shops.append(pa.table({"shop": ["south"], "city": ["Rome"]}))),
        lambda: table.delete("id", 100),
        lambda: shops.delete("shop", "north"),
        lambda: table.overwrite(sales(2, 5, factor=3)),
        lambda: table.roll_back(first),
    ]:
        change()
        assert_follows(sql, lake, "INCREMENTAL")


def test_hive_appends_are_deltas_and_overwritten_files_are_not(new_lake, sql):
    lake = new_lake("hive", "metastore")
    table, _ = lake_with_view(sql, lake)
    table.append(sales(3, 4))
    assert_follows(sql, lake, "INCREMENTAL")
    table.delete("id", 100)
    assert_follows(sql, lake, "FULL")
    assert "overwritten" in status(sql)["LAST_EXECUTED_REFRESH_MODE_REASON"]


def test_a_refresh_skips_a_compaction_whose_old_files_are_gone(new_lake, sql):
    lake = new_lake("deltalake")
    table, _ = lake_with_view(sql, lake)
    table.append(sales(1, 2))
    refresh(sql)
    table.table.optimize.compact()
    assert table.table.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
    table.append(sales(2))
    assert "1 compactions skipped" in sql.text(f"EXPLAIN REFRESH MATERIALIZED VIEW {VIEW}")
    assert_follows(sql, lake, "INCREMENTAL")


def test_a_refresh_falls_back_after_a_vacuum(new_lake, server, sql):
    lake = new_lake("deltalake")
    table, _ = lake_with_view(sql, lake)
    table.delete("day", day(1))
    table.append(sales(2))
    table.table.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
    server.restart()
    (sql := server.client())(f"USE lake.{lake.database}")
    lake.check(sql, BY_CITY)
    refresh(sql)
    assert status(sql)["LAST_EXECUTED_REFRESH_MODE"] == "FULL"
    assert "does not exist" in status(sql)["LAST_EXECUTED_REFRESH_MODE_REASON"]

    assert table.table.optimize.compact()["numFilesRemoved"] == 2
    assert "0 rows added and 0 removed" in sql.text(f"EXPLAIN REFRESH MATERIALIZED VIEW {VIEW}")
    assert_follows(sql, lake, "INCREMENTAL")
    assert not status(sql)["LAST_REFRESH_MV_REFRESH_PARTITIONS"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_view_without_a_schedule_follows_commits(new_lake, sql, format):
    lake = new_lake(format, "metastore")
    table, _ = lake_with_view(sql, lake, "REFRESH ASYNC")
    table.append(sales(4))
    wait_until(lambda: sql.value(f"SELECT sum(n) FROM {VIEW}") == table.rows.num_rows, "a refresh", seconds=90)
    assert_same_rows(stored_rows(sql), lake.expected(BY_CITY), "the view's rows")
