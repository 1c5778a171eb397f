"""The oldest and the newest Hive Metastore that Hydrofoil reads."""

import copy
import shutil
from contextlib import closing
from pathlib import Path
from urllib.parse import urlparse

import pyarrow as pa
import pytest
from hive_metastore.ttypes import CreateTableRequest, Partition

from harness.waiting import LOOPBACK
from relay import Relay
from sales import TOTALS, sales


@pytest.fixture(params=["metastore", "metastore4"])
def lake(new_lake, request):
    return new_lake("hive", request.param)


def relay_to(lake):
    return closing(Relay(urlparse(lake.metastore.address).port))


def test_partitions_are_fetched_in_pages(lake, sql):
    table = lake.create("t", pa.table({"id": [7], "part": [0], "kind": ["a"]}), ["part", "kind"])
    count = 210
    with lake.metastore.client() as client:
        storage = client.get_table(lake.database, "t").sd
        partitions = []
        for part in range(1, count):
            folder = Path(table.path) / f"part={part}/kind=b"
            shutil.copytree(Path(table.path) / "part=0/kind=a", folder)
            storage.location = folder.as_uri().replace("%3D", "=")
            partitions.append(Partition([str(part), "b"], lake.database, "t", sd=copy.copy(storage), parameters={}))
        client.add_partitions(partitions)
    with relay_to(lake) as relay:
        lake.attach(sql, overrides={"hive.metastore.uris": f"thrift://{LOOPBACK}:{relay.port}"})
        assert sql("SELECT count(*), sum(part), sum(id) FROM t") == [(count, sum(range(count)), 7 * count)]
        assert b"".join(relay.requests).count(b"get_partitions_by_names") == 2
        assert sql("SELECT part FROM t WHERE kind = 'a'") == [(0,)]


def test_statements_go_on_when_connections_break_and_a_server_stops(lake, sql):
    lake.create("sales", sales(1, 2), ["day"])
    with relay_to(lake) as first, relay_to(lake) as second:
        uris = ",".join(f"thrift://{LOOPBACK}:{relay.port}" for relay in (first, second))
        lake.attach(sql, overrides={"hive.metastore.uris": uris})
        lake.check(sql, TOTALS)
        first.break_connections()
        lake.check(sql, TOTALS)
        assert second.requests == []
        first.close()
        lake.check(sql, TOTALS)
        second.close()
        message = sql.error(TOTALS)
        assert all(str(relay.port) in message for relay in (first, second))


@pytest.mark.parametrize(("kind", "name"), [("default", "transactional (ACID)"), ("insert_only", "insert-only")])
def test_hive_4s_managed_tables_are_refused_by_name(new_lake, sql, kind, name):
    lake = new_lake("hive", "metastore4")
    lake.create("sales", sales(1))
    with lake.metastore.client() as client:
        table = client.get_table(lake.database, "sales")
        table.tableName, table.tableType, table.id, table.sd.location = "managed", "MANAGED_TABLE", None, None
        table.parameters = {"transactional": "true", "transactional_properties": kind}
        table.sd.inputFormat = "org.apache.hadoop.hive.ql.io.orc.OrcInputFormat"
        table.sd.outputFormat = "org.apache.hadoop.hive.ql.io.orc.OrcOutputFormat"
        capabilities = ["HIVEFULLACIDWRITE", "HIVEMANAGEDINSERTWRITE"]
        client.create_table_req(CreateTableRequest(table, processorCapabilities=capabilities))
    lake.attach(sql)
    assert sql("SHOW TABLES") == [("managed",), ("sales",)]
    message = sql.error("SELECT * FROM managed")
    assert name in message
    assert "Hive tables are not supported" in message
