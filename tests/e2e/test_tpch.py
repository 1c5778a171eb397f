"""The demo's lake: other readers accept it, TPC-H agrees with DuckDB on it, and the examples run on it."""

import subprocess

import deltalake
import pyarrow as pa
import pytest
from pyiceberg.table import StaticTable

from harness import tpch
from harness.answers import assert_same_rows
from harness.metastore import Metastore
from harness.server import Server, directory_catalog, metastore_catalog
from harness.tools import ROOT


@pytest.fixture(scope="module")
def sql(binary, demo_lake, tmp_path_factory):
    with Server(binary, tmp_path_factory.mktemp("tpch")) as server:
        sql = server.client()
        sql.create_catalog("lake", directory_catalog(demo_lake.warehouse.as_uri()))
        sql("USE lake.tpch")
        yield sql


@pytest.fixture(scope="module")
def duckdb(demo_lake):
    with demo_lake.open_duckdb() as duckdb:
        yield duckdb


@pytest.mark.parametrize("number", range(1, 23))
def test_query_agrees_with_duckdb_cold_and_warm(demo_lake, sql, duckdb, number):
    query = tpch.queries(demo_lake.scale)[number]
    expected = duckdb.execute(query).fetchall()
    for _ in range(2):
        assert_same_rows(sql(query), expected, f"Q{number}", ordered=True)


def test_the_lake_is_read_through_a_metastore_too(demo_lake, services, sql, duckdb):
    demo_lake.register(Metastore(services.address("metastore")))
    sql.create_catalog("hms", metastore_catalog(services.address("metastore")))
    for table in tpch.TABLES:
        columns = ", ".join(f"max({name})" for name in duckdb.table(table).columns)
        query = f"SELECT count(*), {columns} FROM "
        assert_same_rows(sql(f"{query} hms.tpch.{table}"), duckdb.execute(query + table).fetchall(), table)


@pytest.mark.parametrize(
    ("table", "count"), [("lineitem", 60_175), ("partsupp", 8_000), ("orders", 15_000), ("part", 2_000)]
)
def test_pyiceberg_and_deltalake_read_the_demos_tables(demo_lake, duckdb, table, count):
    if table in tpch.ICEBERG_TABLES:
        rows = StaticTable.from_metadata(demo_lake.iceberg_metadata(table)).scan().to_arrow()
    else:
        reader = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(demo_lake.folder(table)))
        rows = pa.table(reader.execute("SELECT * FROM t").read_all())
    assert rows.num_rows == count
    assert duckdb.from_arrow(rows).except_(duckdb.table(table)).fetchall() == []


def test_every_example_runs(binary, demo_lake, tmp_path):
    # test_tasks runs this one, on the tables that it needs.
    examples = sorted(set(ROOT.glob("examples/*.sql")) - {ROOT / "examples/reconcile.sql"})
    assert examples
    for example in examples:
        command = [binary, "sql", "--data-dir", tmp_path / example.stem, "-f", example]
        run = subprocess.run(command, cwd=demo_lake.directory.parent, capture_output=True, text=True)
        assert run.returncode == 0, f"{example.name}: {run.stderr}"
