"""The real clients of Trino and Presto, pointed at the HTTP port."""

import datetime as dt
import os
import subprocess
import threading
import uuid
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import trino

from harness.mysql import make_certificates
from harness.tools import client_library, tool
from harness.trino_protocol import Protocol
from harness.waiting import wait_until
from trino_cases import NUMBER_COUNT

QUICK_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Duser.timezone=UTC"]
FIRST_ITEM = [
    *(1, True, -8, 300, 70000, 0.1, 1e100, Decimal("-0.05"), 'say "é" \\\n\x01', b"\x00\xff\x10"),
    *(dt.date(2024, 2, 29), dt.time(3, 4, 5, 6), dt.datetime(1969, 12, 31, 23, 59, 59, 999999)),
    *(["a", None], {1: 1.0, 2: None}, (1, dt.date(2024, 1, 1))),
]


def connect(server, **options):
    settings = {"user": "anyone", "catalog": "memory", "schema": "shop", "timezone": "UTC"} | options
    return trino.dbapi.connect(server.host, server.http_port, **settings)


def is_idle(server):
    return "CROSS JOIN" not in server.client().text("SHOW PROCESSLIST")


@pytest.mark.parametrize("prepares", [False, True])
def test_trino_for_python(shop_server, prepares):
    cursor = connect(shop_server, legacy_prepared_statements=prepares).cursor()
    assert cursor.execute("SELECT * FROM items WHERE id = ?", [1]).fetchall() == [FIRST_ITEM]
    assert cursor.description[7][:2] == ("price", "decimal(10, 2)")
    values = [None, True, -5, 1.5, "it's ? \\", b"\x00", Decimal("1.50"), dt.date(2024, 1, 2), dt.time(1, 2, 3)]
    values += [dt.datetime(2024, 7, 1, 2, 3, 4, 5), dt.datetime(2024, 7, 1, tzinfo=ZoneInfo("Europe/Paris"))]
    values += [[1, 2], {"a": 1}, (1, "b"), uuid.UUID(int=5), float("inf")]
    assert cursor.execute(f"SELECT {', '.join('?' * len(values))}", values).fetchall() == [values]
    cursor.execute("USE big")
    assert sorted(n for n, _ in cursor.execute("SELECT * FROM numbers").fetchall()) == list(range(NUMBER_COUNT))
    with pytest.raises(trino.exceptions.TrinoUserError) as error:
        cursor.execute("SELECT * FROM number")
    assert (error.value.error_name, "did you mean" in error.value.message) == ("TABLE_NOT_FOUND", True)


def test_trino_for_python_cancels_from_another_thread(shop_server):
    cursor = connect(shop_server).cursor()
    threading.Timer(1, cursor.cancel).start()
    with pytest.raises(trino.exceptions.TrinoUserError, match="USER_CANCELED"):
        cursor.execute("SELECT max(a.n * b.n % 1009) FROM big.numbers a CROSS JOIN big.numbers b").fetchall()
    wait_until(lambda: is_idle(shop_server), "the query to end")


def test_presto_for_python(shop_server, monkeypatch):
    monkeypatch.syspath_prepend(tool("trino-clients") / "python")
    import prestodb

    connection = prestodb.dbapi.connect(
        shop_server.host, shop_server.http_port, "anyone", catalog="memory", schema="shop"
    )
    cursor = connection.cursor()
    cursor.execute("SELECT id, price, seen, tags FROM items WHERE id = ? AND name = ?", [2, ""])
    assert cursor.fetchall() == [[2, "12345678.90", "2024-01-02 03:04:05.000", []]]
    assert [column[1] for column in cursor.description] == ["bigint", "decimal(10,2)", "timestamp", "array(varchar)"]
    cursor.execute("SET SESSION query_timeout = 77")
    cursor.execute("SHOW SESSION LIKE 'query_timeout'")
    assert cursor.fetchall()[0][1] == "77"
    with pytest.raises(prestodb.exceptions.PrestoUserError, match="COLUMN_NOT_FOUND"):
        cursor.execute("SELECT nope FROM items")


def test_sqlalchemy_reflects_and_queries(shop_server):
    alchemy = client_library("sqlalchemy")
    engine = alchemy.create_engine(f"trino://anyone@{shop_server.host}:{shop_server.http_port}/memory/shop")
    inspector = alchemy.inspect(engine)
    assert inspector.get_schema_names() == ["big", "information_schema", "shop"]
    assert (inspector.get_table_names(), inspector.get_view_names()) == (["items"], [])
    assert not inspector.has_table("nope")
    items = alchemy.Table("items", alchemy.MetaData(), autoload_with=engine)
    assert [str(items.c[name].type) for name in ("id", "price", "day")] == ["BIGINT", "DECIMAL(10, 2)", "DATE"]
    query = alchemy.select(items.c.flag, alchemy.func.sum(items.c.price)).where(items.c.day > dt.date(2000, 1, 1))
    with engine.connect() as connection:
        assert connection.execute(query.group_by(items.c.flag).limit(5)).all() == [(True, Decimal("-0.05"))]
        assert engine.dialect.get_catalog_names(connection) == ["default_catalog", "memory", "system"]


@pytest.mark.parametrize("driver", ["trino", "presto"])
def test_jdbc(shop_server, java, driver):
    address = f"jdbc:{driver}://{shop_server.host}:{shop_server.http_port}/memory/shop"
    jar, program = tool("trino-clients") / f"{driver}-jdbc.jar", Path(__file__).with_name("TrinoJdbc.java")
    done = subprocess.run([java, *QUICK_JVM, "-cp", jar, program, address], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert dict(line.split(": ", 1) for line in done.stdout.splitlines()) == {
        "values": "[1, true, 0.1, -0.05, 2024-02-29, [a, null], {1=1.0, 2=null}, "
        "2, false, NaN, 12345678.90, null, [], {}]",
        "time": "[2024-01-02 03:04:05.0, 0, 2000]",
        "pages": f"[{NUMBER_COUNT}, {sum(range(NUMBER_COUNT))}]",
        "described": "[price, 10, 2]",
        "prepared": "[1, -0.05]",
        "catalogs": "[default_catalog, memory, system]",
        "schemas": "[shop]",
        "tables": "[items, TABLE]",
        "columns": "[price, 3, 10]",
        "escaped": "[table_types]",
        "kinds": "[TABLE, VIEW]",
        "types": "[true]",
        "none": "[false, false, false, false]",
        **({"keys": "[false, false]", "server": "[434, root]"} if driver == "trino" else {}),
        "schema": "[big]",
        "session": "[77]",
        "transaction": f"[{NUMBER_COUNT}]",
        "error": "[46]",
        "closed early": "[true]",
    }
    wait_until(lambda: is_idle(shop_server), "the query to end")


def test_a_password_over_tls_with_the_shell_and_python(server, sql, java, tmp_path, monkeypatch):
    make_certificates(tmp_path, "openssl")
    sql("SET PASSWORD = 'secret'")
    server.config = f"[tls]\ncertificate = '{tmp_path}/server.pem'\nkey = '{tmp_path}/server.key'\nrequired = true"
    server.restart()
    assert Protocol(server.http_port).post("SELECT 1").status == 403

    # If it is set, it wins over a client's own setting.
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority.pem"))

    def python(password):
        login = trino.auth.BasicAuthentication("root", password)
        return connect(server, http_scheme="https", auth=login).cursor()

    # It is too slow for one reply, so the next page's address must have the right scheme.
    cursor = python("secret").execute("SET SESSION sql_dialect = 'starrocks'")
    assert cursor.execute("SELECT sleep(1), 2").fetchall()[0][1] == 2
    with pytest.raises(trino.exceptions.HttpError, match="401"):
        python("wrong").execute("SELECT 1")

    script = """CREATE SCHEMA shop; USE shop; CREATE TABLE t AS SELECT 1 AS n, 'a' AS s;
        PREPARE q FROM SELECT n + ?, s FROM t; EXECUTE q USING 2; DESCRIBE t; SELECT nope FROM t"""
    options = ["--user", "root", "--password", "--truststore-path", tmp_path / "authority.pem", "--execute", script]
    done = subprocess.run(
        [
            java,
            *QUICK_JVM,
            "-jar",
            tool("trino-clients") / "trino-cli.jar",
            f"https://{server.host}:{server.http_port}",
            *options,
        ],
        capture_output=True,
        text=True,
        env={**os.environ, "TRINO_PASSWORD": "secret"},
    )
    assert done.stdout.splitlines() == ['"3","a"', '"n","integer","",""', '"s","varchar","",""'], done.stderr
    assert done.returncode == 1
    assert "CREATE TABLE: 1 row" in done.stderr
    assert "`nope`" in done.stderr
