"""information_schema and SHOW, as tools use them."""

import re

import pyarrow as pa
import pytest

from harness.tools import client_library
from samples import KINDS

LISTINGS = {"get_all_databases", "get_all_tables", "get_tables_by_type"}


def test_browsing_one_table_lists_nothing(new_lake, metastore_relay, sql):
    lake = new_lake(listing="metastore")
    for name in ["orders", "order_lines", "shops"]:
        lake.create(name, pa.table({f"{name}_id": [1]}))
    lake.attach(sql, overrides={"hive.metastore.uris": f"thrift://127.0.0.1:{metastore_relay.port}"})

    def ask(query):
        """The rows, and the calls that the metastore got."""
        metastore_relay.requests.clear()
        rows = sql(query)
        return rows, [
            name.decode() for request in metastore_relay.requests for name in re.findall(rb"get_[a-z_]+", request)
        ]

    tables = "SELECT table_name FROM information_schema.tables WHERE table_schema = database() AND"
    assert ask(f"{tables} table_name = 'orders'") == ([("orders",)], ["get_table_req"])
    assert ask(f"{tables} table_name LIKE 'order\\\\_lines'") == ([("order_lines",)], ["get_table_req"])
    assert ask(f"{tables} table_name IN ('shops', 'absent')") == ([("shops",)], ["get_table_req"] * 2)
    assert sql(f"{tables} table_name = 'ORDERS'") == []

    columns = f"SELECT column_name FROM information_schema.columns WHERE table_schema = '{lake.database}' AND"
    for query in [f"{columns} table_name = 'shops'", "DESC shops", "SHOW FULL COLUMNS FROM shops"]:
        rows, calls = ask(query)
        assert [row[0] for row in rows] == ["shops_id"]
        assert len(calls) <= 3
        assert not LISTINGS & set(calls)

    rows, calls = ask(f"{columns} table_name LIKE 'sh%'")
    assert (rows, calls.count("get_all_tables"), calls.count("get_table_req")) == ([("shops_id",)], 1, 1)
    assert "get_all_databases" not in calls
    assert sql("SELECT 1 FROM information_schema.tables WHERE table_schema = 'absent'") == []


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize("catalog", ["default_catalog", "lake"])
def test_every_system_table_can_be_read(sql, catalog):
    sql(f"USE {catalog}.information_schema")
    for (table,) in sql("SHOW TABLES"):
        with sql.connection.cursor() as cursor:
            cursor.execute(f"SELECT * FROM INFORMATION_SCHEMA.{table.upper()}")
            assert [column[0] for column in cursor.description] == [row[0] for row in sql(f"DESC {table}")]


@pytest.mark.usefixtures("samples")
@pytest.mark.filterwarnings("ignore:Unknown schema content", "ignore::DeprecationWarning")
@pytest.mark.parametrize("dialect", ["mysql+pymysql", "starrocks"])
def test_sqlalchemy_reflects_and_queries(server, shop, dialect, caplog):
    alchemy = client_library("sqlalchemy")
    shop("CREATE TABLE t (id INT NOT NULL, note VARCHAR(9) COMMENT 'why') PRIMARY KEY (id) DISTRIBUTED BY HASH(id)")
    shop("CREATE VIEW v AS SELECT id FROM t")
    url = f"{dialect}://root@{server.host}:{server.mysql_port}"

    with alchemy.create_engine(f"{url}/shop").begin() as connection:
        found = alchemy.inspect(connection)
        assert (found.get_table_names(), found.get_view_names()) == (["t"], ["v"])
        assert (found.has_table("t"), found.has_table("absent")) == (True, False)
        assert "SELECT id FROM t" in found.get_view_definition("v")
        table = alchemy.Table("t", alchemy.MetaData(), autoload_with=connection)
        described = [(column.name, column.type.python_type, column.nullable) for column in table.columns]
        assert described == [("id", int, False), ("note", str, True)]
        assert (table.c.note.type.length, table.c.note.comment) == (9, "why" if dialect == "starrocks" else None)
        connection.execute(table.insert(), [{"id": 1, "note": "it's \\"}, {"id": 2, "note": None}])
        assert connection.execute(table.select().order_by(table.c.id).limit(1)).all() == [(1, "it's \\")]

    with alchemy.create_engine(f"{url}/lake.db").connect() as connection:
        found = alchemy.inspect(connection)
        assert "db" in found.get_schema_names()
        assert found.get_table_names() == ["few", "kinds", "numbers"]
        kinds = alchemy.Table("kinds", alchemy.MetaData(), autoload_with=connection)
        assert [column.name for column in kinds.columns] == list(KINDS)
        query = alchemy.select(kinds.c.money, kinds.c.moment).where(kinds.c.words == KINDS["words"][1])
        assert connection.execute(query).all() == [(KINDS["money"][1], KINDS["moment"][1])]
    assert "Failed" not in caplog.text
