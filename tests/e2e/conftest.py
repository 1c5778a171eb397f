"""Fixtures: the real binary, real clients and real services. Each is installed or started when first asked for."""

import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import mysql.connector
import pytest

from harness import tpch
from harness.hadoop import HadoopServices
from harness.kafka import KafkaServices
from harness.loading import Loader
from harness.metastore import Metastore
from harness.server import Server
from harness.services import Services
from harness.tools import hydrofoil_binary, tool
from lakes import Lake, Store
from relay import Relay
from samples import write_samples
from trino_cases import attach_shop


@pytest.fixture(scope="session")
def binary() -> Path:
    return hydrofoil_binary("debug")


@pytest.fixture
def server(binary, tmp_path):
    """A running server with an empty data directory."""
    with Server(binary, tmp_path / "server") as server:
        yield server
    assert "panicked" not in server.log()


@pytest.fixture
def sql(server):
    """`sql(statement)` returns the rows; see `harness.server.Client` for the rest."""
    return server.client()


@pytest.fixture
def shop(server, sql, request):
    """A client in the new database `shop`, which has the tables that the test's module lists in `SHOP_TABLES`."""
    sql("CREATE DATABASE default_catalog.shop")
    client = server.client(database="shop")
    for table in getattr(request.module, "SHOP_TABLES", []):
        client(f"CREATE TABLE {table}")
    return client


@pytest.fixture
def load(server):
    """`load(table, body, **headers)` is a Stream Load into `shop`."""
    return Loader(server, "shop")


def running(services_class, name, scope="session"):
    """A fixture for services that run in a folder of their own."""

    @pytest.fixture(scope=scope, name=name)
    def fixture(tmp_path_factory):
        with services_class(tmp_path_factory.mktemp(name)) as services:
            yield services

    return fixture


@pytest.fixture(scope="module")
def shop_server(binary, tmp_path_factory):
    """A server with the tables of `trino_cases.attach_shop`, which a module's tests share."""
    with Server(binary, tmp_path_factory.mktemp("shop")) as server:
        attach_shop(server)
        yield server
    assert "panicked" not in server.log()


services_fixture = running(Services, "services")
hadoop_fixture = running(HadoopServices, "hadoop")
kafka_fixture = running(KafkaServices, "kafka", scope="module")


@pytest.fixture
def s3_relay(services):
    with closing(Relay(services.port("s3"))) as relay:
        yield relay


@pytest.fixture
def metastore_relay(services):
    with closing(Relay(services.port("metastore"))) as relay:
        yield relay


@pytest.fixture
def new_lake(services, hadoop, tmp_path):
    """Makes an empty lake: `listing` is directory, metastore or metastore4, and `storage` is local or s3."""

    def new_lake(format="hive", listing="directory", storage="local"):
        store = Store.s3(services.address("s3")) if storage == "s3" else Store.local(tmp_path / "warehouse")
        metastore = Metastore(services.address("metastore")) if listing == "metastore" else None
        if listing == "metastore4":
            metastore = Metastore(hadoop.address(listing))
        return Lake(store, metastore, format)

    return new_lake


@pytest.fixture(scope="session")
def demo_lake(binary, tmp_path_factory):
    """The demo's TPC-H lake at scale 0.01, in the folder that the demo uses by default. Tests only read it."""
    return tpch.DemoLake.generate(binary, tmp_path_factory.mktemp("demo") / "hydrofoil-demo", 0.01)


@pytest.fixture(scope="session")
def mariadb() -> Path:
    """The mariadb command-line client, or mysql on a machine without it."""
    return tool("mysql") / "bin/mysql"


@pytest.fixture(scope="session")
def java() -> Path:
    """The launcher of a JDK, so it runs a single source file too."""
    return tool("java") / "bin/java"


@pytest.fixture(scope="session")
def connector_j() -> Path:
    return tool("connector-j") / "mysql-connector-j.jar"


@pytest.fixture
def samples(sql, tmp_path):
    """The tables of samples.py, in `lake.db`, which is the database of `sql`."""
    sql(write_samples(tmp_path / "warehouse"))
    sql("USE lake.db")


@pytest.fixture
def cli(mariadb, server):
    """Runs the command-line client."""

    def run(*arguments):
        command = [mariadb, "--no-defaults", "--protocol=tcp", "--default-character-set=utf8mb4", "-uroot", "-N", "-B"]
        command += [f"-h{server.host}", f"-P{server.mysql_port}", *arguments]
        return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=60)

    return run


@pytest.fixture
def oracle(server):
    """Connects with Oracle's Python driver, which has binary statements and starts with another login method."""
    defaults = {"host": server.host, "port": server.mysql_port, "user": "root", "use_pure": True}
    with ExitStack() as connections:
        yield lambda **options: connections.enter_context(mysql.connector.connect(**defaults, **options))
