"""A view's stored rows answer only while they match its tables, and a refresh recomputes only changed partitions."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from harness.answers import assert_same_rows
from harness.waiting import wait_until
from lakes import FORMATS
from sales import DAILY, TOTALS, VIEW, create_view, day, refresh, sales, status, stored_rows

each_format = pytest.mark.parametrize("format", FORMATS)
each_catalog = pytest.mark.parametrize(
    ("format", "listing", "storage"),
    [(format, *place) for format, place in itertools.product(FORMATS, [("directory", "local"), ("metastore", "s3")])],
)
BY_PARTITION = 'PARTITION BY day REFRESH DEFERRED MANUAL PROPERTIES ("refresh_mode" = "pct")'


def lake_with_view(sql, lake, clauses=BY_PARTITION, query=DAILY):
    table = lake.create("sales", sales(1, 2, 3), ["day"])
    lake.attach(sql)
    create_view(sql, clauses, query)
    refresh(sql)
    return table


def assert_current(sql, lake):
    assert sql.uses_view(TOTALS), sql.text(f"TRACE REASON MV {TOTALS}")
    lake.check(sql, TOTALS)
    assert_same_rows(stored_rows(sql), lake.expected(DAILY), "the view's rows")


def assert_stale(sql, lake):
    lake.check(sql, TOTALS)
    sql("SET enable_materialized_view_transparent_union_rewrite = false")
    assert not sql.uses_view(TOTALS)
    sql("SET enable_materialized_view_transparent_union_rewrite = true")


def refreshed_days(sql):
    partitions = status(sql)["LAST_REFRESH_MV_REFRESH_PARTITIONS"] or ""
    return sorted(int(number) for number in re.findall(r"2024-?01-?(\d\d)", partitions))


@each_catalog
def test_a_view_is_stale_until_it_is_refreshed(new_lake, sql, format, listing, storage):
    lake = new_lake(format, listing, storage)
    table = lake_with_view(sql, lake)
    first = table.mark()
    for change in [
        lambda: table.append(sales(3)),
        lambda: table.delete("id", 102),
        lambda: table.overwrite(sales(1, 2, 3, factor=5)),
        lambda: table.roll_back(first),
        lambda: (table.drop(), lake.create("sales", sales(1, 2, 3, factor=2), ["day"])),
    ]:
        # This also puts the rewritten plan in the plan cache.
        assert_current(sql, lake)
        change()
        assert_stale(sql, lake)
        assert "daily" in sql.text(f"TRACE REASON MV {TOTALS}")
        refresh(sql)
    assert_current(sql, lake)


@each_catalog
def test_only_changed_partitions_are_recomputed(new_lake, sql, format, listing, storage):
    lake = new_lake(format, listing, storage)
    table = lake_with_view(sql, lake)
    assert refreshed_days(sql) == [1, 2, 3]

    table.append(sales(2, 4))
    # The stale partitions come from the table, and the others from the view.
    assert sql.uses_view(TOTALS)
    lake.check(sql, TOTALS)
    refresh(sql)
    assert (status(sql)["LAST_EXECUTED_REFRESH_MODE"], refreshed_days(sql)) == ("PCT", [2, 4])
    assert_current(sql, lake)

    table.delete("day", day(1))
    assert_stale(sql, lake)
    refresh(sql)
    assert set(refreshed_days(sql)) <= {1}
    assert_current(sql, lake)

    refresh(sql)
    assert refreshed_days(sql) == []
    refresh(sql, "FORCE")
    assert (status(sql)["LAST_EXECUTED_REFRESH_MODE"], refreshed_days(sql)) == ("FULL", [2, 3, 4])
    assert_current(sql, lake)


@each_format
def test_the_null_partition_is_refreshed_like_any_other(new_lake, sql, format):
    lake = new_lake(format)
    table = lake_with_view(sql, lake)
    for number in (4, 5):
        table.append(sales(number).set_column(3, "day", pa.nulls(6, pa.date32())))
        assert_stale(sql, lake)
        refresh(sql)
        assert refreshed_days(sql) == []
        assert_current(sql, lake)


def test_partitions_are_kept_after_iceberg_is_partitioned_otherwise(new_lake, sql):
    lake = new_lake("iceberg")
    table = lake_with_view(sql, lake)
    table.table.update_spec().remove_field("day").commit()
    table.append(sales(3, 4))
    refresh(sql)
    assert (status(sql)["LAST_EXECUTED_REFRESH_MODE"], refreshed_days(sql)) == ("PCT", [3, 4])
    assert_current(sql, lake)


def test_a_range_of_partitions_is_refreshed_alone(new_lake, sql):
    lake = new_lake("iceberg")
    table = lake_with_view(sql, lake)
    table.append(sales(1, 2, 3))
    refresh(sql, "PARTITION START ('2024-01-01') END ('2024-01-03')")
    assert refreshed_days(sql) == [1, 2]
    assert_stale(sql, lake)
    refresh(sql)
    assert refreshed_days(sql) == [3]
    assert_current(sql, lake)


def test_a_change_to_a_joined_table_reaches_every_partition(new_lake, sql):
    lake = new_lake("iceberg")
    shops = lake.create("shops", pa.table({"shop": ["north"], "city": ["Oslo"]}), format="deltalake")
    joined = "FROM sales JOIN shops ON sales.shop = shops.shop"
    lake_with_view(sql, lake, query=f"SELECT day, city, sum(amount) AS amount {joined} GROUP BY day, city")
    query = f"SELECT city, sum(amount) {joined} GROUP BY city"
    assert sql.uses_view(query)
    lake.check(sql, query)
    shops.append(pa.table({"shop": ["south"], "city": ["Rome"]}))
    lake.check(sql, query)
    refresh(sql)
    assert refreshed_days(sql) == [1, 2, 3]
    assert sql.uses_view(query)
    lake.check(sql, query)


def test_freshness_needs_no_snapshot_history(new_lake, sql):
    lake = new_lake("iceberg")
    table = lake_with_view(sql, lake)
    table.append(sales(3))
    table.append(sales(4))
    old = [snapshot.snapshot_id for snapshot in table.table.snapshots()[:-1]]
    table.table.maintenance.expire_snapshots().by_ids(old).commit()
    assert_stale(sql, lake)
    refresh(sql)
    assert (status(sql)["LAST_EXECUTED_REFRESH_MODE"], refreshed_days(sql)) == ("PCT", [3, 4])
    assert_current(sql, lake)


@each_format
def test_a_change_made_while_the_server_was_down_is_noticed(new_lake, server, sql, format):
    lake = new_lake(format)
    table = lake_with_view(sql, lake)
    use = f"USE lake.{lake.database}"
    server.restart()
    (sql := server.client())(use)
    assert_current(sql, lake)

    server.kill()
    table.append(sales(2))
    server.start()
    (sql := server.client())(use)
    assert_stale(sql, lake)
    refresh(sql)
    assert refreshed_days(sql) == [2]
    assert_current(sql, lake)


def test_a_dropped_base_column_stops_the_view(new_lake, sql):
    lake = new_lake("iceberg")
    table = lake_with_view(sql, lake)
    assert_current(sql, lake)
    amount = table.table.schema().find_field("amount").field_type
    table.table.update_schema().delete_column("amount").commit()
    assert "amount" in sql.error(TOTALS)
    assert "amount" in sql.error(f"REFRESH MATERIALIZED VIEW {VIEW} WITH SYNC MODE")

    # The same name, type and files, but another column.
    table.table.update_schema().add_column("amount", amount).commit()
    table.rows = table.rows.set_column(2, "amount", pa.nulls(table.rows.num_rows, pa.decimal128(10, 2)))
    assert_stale(sql, lake)


def test_a_retyped_base_column_deactivates_a_view_until_its_owner_takes_the_new_type(new_lake, sql):
    lake = new_lake("deltalake")
    table = lake_with_view(sql, lake)
    assert_current(sql, lake)
    table.overwrite(table.rows.set_column(2, "amount", pa.array([0.001] * table.rows.num_rows)))
    assert_stale(sql, lake)
    reason = "a schema change makes its query give `amount` double where it stores `amount` decimal(38,2)"
    assert reason in sql.error(f"REFRESH MATERIALIZED VIEW {VIEW} WITH SYNC MODE")
    assert (status(sql)["IS_ACTIVE"], status(sql)["INACTIVE_REASON"][: len(reason)]) == ("false", reason)
    sql(f"ALTER MATERIALIZED VIEW {VIEW} ACTIVE")
    refresh(sql)
    assert (status(sql)["IS_ACTIVE"], status(sql)["LAST_EXECUTED_REFRESH_MODE"]) == ("true", "FULL")
    assert sql.value(f"SELECT max(amount) FROM {VIEW}") == 0.002
    assert_current(sql, lake)


def test_a_view_of_instants_does_not_answer_for_another_zone(new_lake, sql):
    lake = new_lake("iceberg")
    lake.create(
        "t", pa.table({"seen": pa.array([hour * 3600 * 10**6 for hour in range(48)], pa.timestamp("us", "UTC"))})
    )
    lake.attach(sql)
    query = "SELECT CAST(seen AS DATE) AS day, count(*) AS n FROM t GROUP BY 1"
    sql("SET time_zone = 'Asia/Shanghai'")
    create_view(sql, "REFRESH DEFERRED MANUAL", query)
    sql("SET time_zone = 'UTC'")
    refresh(sql)
    assert_same_rows(stored_rows(sql), lake.expected(query, "Asia/Shanghai"), "the view's rows")
    lake.check(sql, query)
    sql("SET time_zone = 'Asia/Shanghai'")
    assert sql.uses_view(query)


@each_format
def test_metadata_staleness_of_a_catalog_or_session_opts_out(new_lake, sql, format):
    lake = new_lake(format, "metastore")
    table = lake.create("sales", sales(1), ["day"])
    lake.attach(sql, overrides={"metadata_staleness": "1h"})
    before = sql(TOTALS)
    table.append(sales(2))
    assert_same_rows(sql(TOTALS), before, "within the catalog's bound")

    sql("SET metadata_staleness = 0")
    lake.check(sql, TOTALS)

    sql("SET metadata_staleness = '200ms'")
    table.append(sales(3))
    wait_until(lambda: sql.value("SELECT count(*) FROM sales") == table.rows.num_rows, "the bound to pass", seconds=5)


def test_a_view_may_be_allowed_to_lag(new_lake, sql):
    lake = new_lake("deltalake")
    clauses = 'REFRESH DEFERRED MANUAL PROPERTIES ("mv_rewrite_staleness_second" = "3600")'
    table = lake_with_view(sql, lake, clauses=clauses)
    before = lake.expected(TOTALS)
    table.append(sales(4))
    assert_same_rows(sql(TOTALS), before, "within the view's bound")
    sql(f'ALTER MATERIALIZED VIEW {VIEW} SET ("mv_rewrite_staleness_second" = "0")')
    assert_stale(sql, lake)


@pytest.mark.parametrize("format", ["iceberg", "deltalake"])
def test_readers_see_every_finished_commit_while_refreshes_run(new_lake, server, sql, format):
    lake = new_lake(format)
    table = lake_with_view(sql, lake)
    is_writing = True

    def read():
        reader = server.client()
        counts = set()
        while is_writing:
            committed = table.rows.num_rows
            count = reader.value(f"SELECT count(*) FROM lake.{lake.database}.sales")
            assert count >= committed
            assert count % 12 == 6, "part of a commit"
            counts.add(count)
        return counts

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            for number in range(4, 12):
                table.append(sales(1, number))
                refresh(sql)
        finally:
            is_writing = False
        assert all(len(reader.result()) > 1 for reader in readers)
    assert_current(sql, lake)
