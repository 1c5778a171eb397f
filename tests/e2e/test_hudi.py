"""Hudi tables that Spark writes and registers in the real metastore, checked against Spark's own reading of them."""

import pyarrow.fs
import pytest

from conformance import FollowsChanges, Form, KeepsValues
from harness.answers import assert_same_rows
from harness.server import Server, directory_catalog, metastore_catalog
from hudi_spark import hudi_spark
from lakes import Store
from sales import TOTALS, create_view, refresh, status

COLUMNS = """(id INT, ts BIGINT, shop STRING, amount DECIMAL(10, 2), tags MAP<STRING, ARRAY<INT>>,
              _hoodie_is_deleted BOOLEAN, day DATE)"""
QUERIES = [
    "SELECT _hoodie_commit_time, id, ts, shop, amount, tags['k'] IS NULL, day FROM {}",
    "SELECT id FROM {} WHERE amount < 3",
    "SELECT count(*) FROM {}",
]


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    return tmp_path_factory.mktemp("hudi") / "warehouse"


@pytest.fixture(scope="module")
def spark(services, warehouse):
    with hudi_spark(services, warehouse, "hudi") as spark:
        yield spark


@pytest.fixture(scope="module")
def sql(binary, services, spark, warehouse):
    with Server(binary, warehouse.parent / "server") as server:
        sql = server.client()
        sql.create_catalog("files", directory_catalog(warehouse.as_uri()))
        sql.create_catalog("lake", metastore_catalog(services.address("metastore"), "hudi"))
        sql("USE lake.hudi")
        yield sql


def create(spark, table, properties):
    spark(f"""CREATE TABLE {table} {COLUMNS} USING hudi PARTITIONED BY (day)
              TBLPROPERTIES (primaryKey = 'id', {properties})""")
    upsert(spark, table, *[(id, 5, id) for id in range(1, 7)])


def upsert(spark, table, *rows):
    """Each row is an id, an event time and an amount, of which 0 deletes. Even and odd ids have a partition each."""
    values = (
        f"({id}, {ts}, 'shop {id % 3}', {amount}, map('k', array({id})), {amount == 0}, DATE '2024-01-0{1 + id % 2}')"
        for id, ts, amount in rows
    )
    spark("SET hoodie.spark.sql.insert.into.operation = upsert")
    spark(f"INSERT INTO {table} VALUES {', '.join(values)}")


def check(sql, spark, table, catalogs=("lake", "files")):
    """Spark is asked once. The filter and the count follow from its rows."""
    rows = spark(QUERIES[0].format(table))
    answers = [rows, [(row[1],) for row in rows if row[4] < 3], [(len(rows),)]]
    for catalog in catalogs:
        for query, expected in zip(QUERIES, answers, strict=True):
            query = query.format(f"{catalog}.hudi.{table}")
            assert_same_rows(sql(query), expected, query)


def test_the_next_query_sees_each_commit_and_a_view_takes_it_as_a_delta(sql, spark, services, warehouse):
    create(spark, "sales", "type = 'mor', orderingFields = 'ts'")
    create_view(sql, 'PARTITION BY day REFRESH DEFERRED MANUAL PROPERTIES ("refresh_mode" = "incremental")')
    refresh(sql)
    for change in [
        lambda: upsert(spark, "sales", (1, 7, 10), (2, 4, 20), (3, 5, 30), (7, 1, 1)),
        lambda: upsert(spark, "sales", (1, 6, 2), (5, 4, 0), (6, 9, 0)),
        lambda: spark("DELETE FROM sales WHERE id IN (3, 4)"),
    ]:
        change()
        check(sql, spark, "sales")
        totals = spark(TOTALS)
        assert sql.uses_view(TOTALS)
        assert_same_rows(sql(TOTALS), totals, "from the stale view")
        refresh(sql)
        assert status(sql)["LAST_EXECUTED_REFRESH_MODE"] == "INCREMENTAL"
        assert_same_rows(sql(TOTALS), totals, "from the refreshed view")
    assert "files=1," in sql.text("EXPLAIN SELECT id FROM sales WHERE day = '2024-01-01'")

    store = Store.s3(services.address("s3"))
    target = f"{store.root}/hudi/sales"
    pyarrow.fs.copy_files(str(warehouse / "hudi/sales"), target, destination_filesystem=store.filesystem)
    sql.create_catalog("remote", directory_catalog(store.url(store.root), "hudi") | store.for_hydrofoil)
    check(sql, spark, "sales", ["remote"])


def test_a_compaction_moves_logs_into_the_read_optimized_table(sql, spark):
    sync = "'hoodie.datasource.meta.sync.enable' = 'true', 'hoodie.datasource.hive_sync.mode' = 'hms'"
    older = "'hoodie.write.table.version' = '6', 'hoodie.compact.inline.max.delta.commits' = '1'"
    create(spark, "rides", f"type = 'mor', 'hoodie.logfile.data.block.format' = 'parquet', {older}, {sync}")
    upsert(spark, "rides", (1, 0, 10))
    spark("CALL run_compaction(op => 'schedule', table => 'rides')")
    upsert(spark, "rides", (3, 0, 30))

    def amounts(table):
        return [amount for (amount,) in sql(f"SELECT amount FROM {table} WHERE id IN (1, 3) ORDER BY id")]

    check(sql, spark, "rides")
    assert (amounts("rides_rt"), amounts("rides_ro"), amounts("files.hudi.rides_ro")) == ([10, 30], [1, 3], [1, 3])
    spark("CALL run_compaction(op => 'run', table => 'rides')")
    assert (amounts("rides_rt"), amounts("rides_ro")) == ([10, 30], [10, 3])


def test_copy_on_write_tables_are_replaced_and_can_be_refused(sql, spark):
    create(spark, "orders", "type = 'cow'")
    spark("RESET hoodie.spark.sql.insert.into.operation")
    spark("INSERT OVERWRITE orders PARTITION (day = '2024-01-01') VALUES (8, 1, 'new', 2, NULL, false)")
    check(sql, spark, "orders")
    spark("SET hoodie.schema.on.read.enable = true")
    spark("ALTER TABLE orders ADD COLUMNS (note STRING)")
    spark("RESET hoodie.schema.on.read.enable")
    assert "schema-on-read" in sql.error("SELECT count(*) FROM orders")


@pytest.fixture
def write(spark):
    spark("RESET hoodie.spark.sql.insert.into.operation")
    return spark


@pytest.fixture
def folder(warehouse):
    return warehouse / "hudi"


class TestValues(KeepsValues):
    @pytest.fixture(params=["cow", "mor"])
    def form(self, request):
        # With buckets, the second insert goes to logs.
        index = ", 'hoodie.index.type' = 'BUCKET', 'hoodie.bucket.index.num.buckets' = '1'" * (request.param == "mor")
        escaped = "'hoodie.datasource.write.partitionpath.urlencode' = 'true'"
        clauses = f"USING hudi TBLPROPERTIES (primaryKey = 'id', type = '{request.param}', {escaped}{index})"
        return Form(request.param, clauses, lacks=("i8", "i16"), has_statistics=not index)


class TestChanges(FollowsChanges):
    size = 1000

    @pytest.fixture(params=["cow", "mor"])
    def form(self, request):
        properties = f"primaryKey = 'id', type = '{request.param}', 'hoodie.compact.inline.max.delta.commits' = '1'"
        return Form(
            request.param,
            f"USING hudi TBLPROPERTIES ({properties})",
            compaction="CALL run_clustering(table => '{}')",
            purges=("CALL run_compaction(op => 'run', table => '{}')",) if request.param == "mor" else (),
        )


@pytest.mark.parametrize(
    ("blocks", "ordering"), [("avro", "orderingFields = 'ts', "), ("parquet", "")], ids=["avro", "parquet"]
)
def test_partial_updates_keep_the_columns_that_they_leave_out(sql, spark, warehouse, blocks, ordering):
    table = f"merged_{blocks}"
    # Without _hoodie_is_deleted, which Hudi 1.2 looks for in a partial update by its place in the table.
    rows = """SELECT id, 5L ts, 'old' shop, CAST(id AS DECIMAL(10, 2)) amount, map('k', array(id)) tags, id % 2 AS day
              FROM range(1, 7, 1, 1)"""
    properties = f"primaryKey = 'id', type = 'mor', {ordering}'hoodie.logfile.data.block.format' = '{blocks}'"
    spark(f"CREATE TABLE {table} USING hudi TBLPROPERTIES ({properties}) AS {rows}")
    for values, assignments in [
        ("(1, 8, 10), (2, 7, 20), (3, 4, 30), (4, 9, 40)", "amount = s.new"),
        ("(1, 7, 'late'), (2, 7, 'new 2'), (4, 9, NULL), (5, 5, 'new 5')", "shop = s.new"),
    ]:
        source = f"SELECT bigint(col1) id, bigint(col2) ts, col3 new FROM VALUES {values}"
        spark(f"""MERGE INTO {table} t USING ({source}) s ON t.id = s.id
                  WHEN MATCHED THEN UPDATE SET ts = s.ts, {assignments}""")
    logs = [log.read_bytes() for log in (warehouse / "hudi" / table).rglob(".*.log.*") if log.suffix != ".crc"]
    assert any(b"shop" in log and b"amount" not in log for log in logs)
    check(sql, spark, table)
    assert sql(f"SELECT id, tags FROM {table} WHERE shop = 'new 2' AND amount = 20") == [(2, '{"k":[2]}')]


def test_a_merge_keeps_to_the_memory_budget(binary, spark, warehouse, tmp_path):
    spark("""CREATE TABLE large USING hudi TBLPROPERTIES (primaryKey = 'id', type = 'mor')
             AS SELECT id, 1 AS n FROM range(0, 4000, 1, 1)""")
    spark("UPDATE large SET n = 2 WHERE id % 4 > 0")
    total = "SELECT count(*), sum(n) FROM files.hudi.large"
    for budget in ["256 KiB", "32 KiB"]:
        with Server(binary, tmp_path / budget, f'query_memory = "{budget}"') as server:
            sql = server.client()
            sql.create_catalog("files", directory_catalog(warehouse.as_uri()))
            if budget == "256 KiB":
                assert sql(total) == [(4000, 7000)]
            else:
                assert "the merge of Hudi logs" in sql.error(total)
