"""The `jdbc` catalog, against real servers."""

import datetime as dt
import itertools
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.mysql import FLAVOURS, PASSWORD, USER, mysql_server
from harness.server import create_catalog_statement, directory_catalog
from harness.waiting import LOOPBACK, wait_until
from relay import Relay

database_numbers = itertools.count()


@pytest.fixture(scope="module", params=FLAVOURS)
def mysql(request, tmp_path_factory):
    with mysql_server(request.param, tmp_path_factory.mktemp(request.param)) as mysql:
        # Defaults that would change or cut an answer.
        mysql.root()("SET GLOBAL time_zone = '+05:00', sql_select_limit = 2, sql_mode = 'PAD_CHAR_TO_FULL_LENGTH'")
        yield mysql


@pytest.fixture
def remote(mysql, sql):
    """A client of a new database in MySQL. `sql` stands in the same one, through the catalog `my`."""
    name = f"db{next(database_numbers)}"
    remote = mysql.root()
    remote("SET time_zone = '+00:00', sql_select_limit = 1000000, sql_mode = ''")
    remote(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
    remote(f"USE {name}")
    remote.database = name
    driver = {"driver_url": "file:///absent/driver.jar", "driver_class": "com.mysql.cj.jdbc.Driver"}
    sql.create_catalog("my", {**mysql.catalog(), **driver})
    sql(f"USE my.{name}")
    return remote


def create_numbers(remote):
    """0 to 99,999."""
    remote("CREATE TABLE digits (d int)")
    remote("INSERT INTO digits VALUES " + ", ".join(f"({digit})" for digit in range(10)))
    remote("CREATE TABLE numbers (n int PRIMARY KEY, pad varchar(200))")
    number = "a.d + 10 * b.d + 100 * c.d + 1000 * d.d + 10000 * e.d"
    remote(
        f"INSERT INTO numbers SELECT {number}, repeat('x', 200) FROM digits a, digits b, digits c, digits d, digits e"
    )


def running_scans(remote):
    return remote(f"SELECT id FROM information_schema.processlist WHERE user = '{USER}' AND info LIKE '%FROM `db%'")


MOMENT = dt.datetime(2024, 2, 29, 23, 59, 58, 123456)
# MySQL's type, a value in its SQL, our type, and the value.
TYPES = [
    ("tinyint(1)", "-128", "tinyint", -128),
    ("tinyint unsigned", "255", "smallint", 255),
    ("smallint unsigned", "65535", "int", 65535),
    ("mediumint", "-8388608", "int", -8388608),
    ("mediumint unsigned", "16777215", "int", 16777215),
    ("int unsigned zerofill", "4294967295", "bigint", 2**32 - 1),
    ("bigint", "-9223372036854775808", "bigint", -(2**63)),
    ("bigint unsigned", "18446744073709551615", "decimal(20,0)", 2**64 - 1),
    ("bit(1)", "b'1'", "boolean", 1),
    ("bit(9)", "b'100000001'", "bigint", 257),
    ("bit(64)", "18446744073709551615", "decimal(20,0)", 2**64 - 1),
    ("year", "2155", "smallint", 2155),
    ("decimal(38,10)", f"-{'9' * 28}.{'9' * 10}", "decimal(38,10)", Decimal(f"-{'9' * 28}.{'9' * 10}")),
    ("decimal(6,2) zerofill", "1.5", "decimal(6,2)", Decimal("1.50")),
    ("float", "16777215", "float", 16777215.0),
    ("double", "0.30000000000000004e0", "double", 0.1 + 0.2),
    ("date", "'1000-01-01'", "date", dt.date(1000, 1, 1)),
    ("datetime(6)", f"'{MOMENT}'", "datetime", MOMENT),
    ("timestamp(6) NULL", f"'{MOMENT}'", "datetime", MOMENT),
    ("time(3)", "'23:59:59.5'", "time", dt.timedelta(seconds=86399.5)),
    ("char(5)", "'ab '", "varchar", "ab"),
    ("varchar(5) CHARACTER SET latin1", "'é€ '", "varchar", "é€ "),
    ("text CHARACTER SET utf16", "'a😀'", "varchar", "a😀"),
    ("enum('2','1')", "'1'", "varchar", "1"),
    ("set('a','b')", "'b,a'", "varchar", "a,b"),
    ("json", """'{"a": [1, "é"]}'""", "varchar", '{"a": [1, "é"]}'),
    ("binary(3)", "x'ff00'", "varbinary", b"\xff\0\0"),
    ("blob", "x''", "varbinary", b""),
]


def test_every_type_is_read_exactly(remote, sql):
    remote(f"CREATE TABLE t (id int, {', '.join(f'c{i} {row[0]}' for i, row in enumerate(TYPES))})")
    remote(f"INSERT INTO t VALUES (1, {', '.join(row[1] for row in TYPES)}), (2{', NULL' * len(TYPES)})")
    remote("CREATE VIEW v AS SELECT * FROM t")
    sql("SET time_zone = 'UTC'")
    for table in "tv":
        assert [row[1] for row in sql(f"DESC {table}")[1:]] == [row[2] for row in TYPES]
        expected = [(1, *(row[3] for row in TYPES)), (2, *[None] * len(TYPES))]
        assert sql(f"SELECT * FROM {table} ORDER BY id") == expected
    assert sql("SHOW FULL TABLES") == [("t", "BASE TABLE"), ("v", "VIEW")]

    sql("SET time_zone = 'Asia/Tokyo'")
    later = MOMENT + dt.timedelta(hours=9)
    assert sql(f"SELECT c17, c18 FROM t WHERE c18 = '{later}'") == [(MOMENT, later)]


def test_what_cannot_be_read_is_refused_by_column(mysql, remote, sql):
    remote("CREATE TABLE t (id int, wide decimal(65,2) NOT NULL, place point, day date NOT NULL, span time)")
    remote("INSERT INTO t VALUES (1, 1, NULL, '0000-00-00', '-01:00'), (2, 2, NULL, '2024-00-10', '25:00')")
    assert sql("SELECT sum(id) FROM t") == [(3,)]
    assert "column `wide` has the type decimal(65,2)" in sql.error("SELECT count(wide) FROM t")
    assert "column `place` has the type point" in sql.error("SELECT id FROM t WHERE place IS NULL")
    assert "column `day` holds 0000-00-00" in sql.error("SELECT day FROM t")
    for row in (1, 2):
        assert "not a time of day" in sql.error(f"SELECT span FROM t WHERE id = {row}")
    sql.create_catalog("lenient", mysql.catalog("zeroDateTimeBehavior=CONVERT_TO_NULL"))
    assert sql(f"SELECT count(*) FROM lenient.{remote.database}.t WHERE day IS NULL") == [(2,)]
    assert sql(f"SELECT count(*) FROM lenient.{remote.database}.t WHERE day < '2025-01-01'") == [(0,)]


TEXTS = ["a", "A", "a ", "ä", "b", "B", "", "1", "it's \\ ?", "z"]
OPERANDS = {
    "ci": ["'a'", "'a '", "'B'", "''", "'😀'", r"'it''s \\ ?'"],
    "latin": ["'a'", "'ä'", "'😀'"],
    "choice": ["'1'", "'a'", "'b'"],
    "bytes": ["x'61'", "x'6100'", "x'ff'"],
    "unsigned_id": ["-1", "3", "2.5", "18446744073709551616"],
    "y": ["24", "2004", "0"],
    "money": ["9007199254740993.01", "9007199254740993.015", "9007199254740993"],
    "f": ["0.1", "0.5"],
    "day": ["'2024-01-03'", "'2024-01-03 12:00:00'", "'0001-01-01'"],
    "at": ["'2024-01-01 00:00:03'", "'2024-01-01 00:00:03.4'", "'2024-01-01 00:00:03.6'"],
    "instant": ["'2024-01-01 09:00:03'", "'1960-01-01'", "'2100-01-01'"],
}


def test_pushed_filters_lose_no_row(remote, sql):
    columns = "ci varchar(20), latin varchar(20) CHARACTER SET latin1, choice enum('b','a','1'), bytes binary(2), "
    columns += "unsigned_id bigint unsigned, y year, money decimal(20,2), f float, day date, at datetime, "
    columns += "instant timestamp NULL"
    remote(f"CREATE TABLE t (id int, {columns}, {', '.join(f'KEY (`{column}`)' for column in OPERANDS)})")
    for i, text in enumerate(TEXTS):
        at = dt.datetime(2024, 1, 1, 0, 0, i)
        money = Decimal("9007199254740993") + Decimal(i) / 100
        row = [
            i,
            text,
            text,
            "ba1"[i % 3],
            text[:1].encode(),
            i,
            2000 + i * 4,
            money,
            i / 10,
            f"2024-01-{i + 1}",
            at,
            at,
        ]
        remote(f"INSERT INTO t VALUES ({', '.join(['%s'] * len(row))})", row)
    remote("INSERT INTO t (id) VALUES (-1)")
    sql("SET time_zone = 'Asia/Tokyo'")
    for column, values in OPERANDS.items():
        tests = [f"`{column}` {operator} {value}" for value in values for operator in ["=", "<", ">=", ">"]]
        tests += [f"`{column}` IN ({', '.join(values * 2)})", f"`{column}` IS NULL OR `{column}` <= {values[0]}"]
        # In the select list, nothing is pushed down.
        verdicts = sql(f"SELECT id, {', '.join(tests)} FROM t ORDER BY id")
        for position, test in enumerate(tests, 1):
            assert sql(f"SELECT id FROM t WHERE {test} ORDER BY id") == [r[:1] for r in verdicts if r[position]], test
    remote("CREATE VIEW thirds AS SELECT id, id / 3 AS third FROM t")
    assert sql("SELECT id FROM thirds WHERE third IN (0.3333, 0.6667) ORDER BY id") == [(1,), (2,)]
    assert sql("SELECT id FROM t WHERE ci = 'a' LIMIT 2") == [(0,)]
    assert sql("SELECT id FROM t WHERE ci = 'A' LIMIT 1") == [(1,)]


def test_the_server_is_asked_for_no_more_than_is_needed(remote, sql):
    create_numbers(remote)
    remote("CREATE TABLE `odd ``name?` (`a``;b` int, `select` varchar(9))")
    remote("INSERT INTO `odd ``name?` VALUES (1, 'x'), (2, 'y'), (3, 'z')")
    remote("SET GLOBAL general_log = ON")
    assert sql("SELECT n FROM numbers WHERE n >= 99998 ORDER BY n") == [(99998,), (99999,)]
    assert sql("SELECT `a``;b` FROM `odd ``name?` WHERE `select` = 'y'") == [(2,)]
    remote("SET GLOBAL general_log = OFF")
    log = remote("SELECT command_type, CONVERT(argument USING utf8mb4) FROM mysql.general_log")
    asked = {(command, text.partition("*/ ")[2]) for command, text in log}
    assert ("Prepare", f"SELECT `n` FROM `{remote.database}`.`numbers` WHERE `n` >= ?") in asked
    assert ("Execute", f"SELECT `n` FROM `{remote.database}`.`numbers` WHERE `n` >= 99998") in asked
    assert any(text.endswith("WHERE `select` IN ('y')") for _, text in asked)

    assert sql.scan_counter("SELECT * FROM numbers WHERE n IN (1, 2, 3, 4, 5) OR n > 99998", "rows_read") == 6
    assert sql.scan_counter("SELECT n FROM numbers WHERE n BETWEEN 1 AND 1234", "rows_read") == 1234
    assert "LIMIT 7" in sql.text("EXPLAIN SELECT * FROM numbers LIMIT 2, 5")
    assert len(sql("SELECT * FROM numbers WHERE n % 1000 = 0 LIMIT 50")) == 50
    assert sql("SELECT count(*), sum(n) FROM numbers") == [(100_000, sum(range(100_000)))]


def create_sales(sql, tmp_path):
    folder = tmp_path / "warehouse/db/sales"
    folder.mkdir(parents=True)
    pq.write_table(pa.table({"shop": [1, 1, 2, 3], "amount": [10, 20, 40, 80]}), folder / "0.parquet")
    sql.create_catalog("lake", directory_catalog((tmp_path / "warehouse").as_uri()))


def test_each_statement_sees_the_latest_rows_and_columns(remote, sql, tmp_path):
    create_sales(sql, tmp_path)
    remote("CREATE TABLE shops (id int PRIMARY KEY, city varchar(9))")
    remote("INSERT INTO shops VALUES (1, 'Oslo'), (2, 'Rome')")
    query = "SELECT city, sum(amount) FROM lake.db.sales JOIN shops ON shop = id GROUP BY city ORDER BY city"
    for _ in range(2):
        assert sql(query) == [("Oslo", 30), ("Rome", 40)]
    remote("INSERT INTO shops VALUES (3, 'Rome')")
    assert sql(query) == [("Oslo", 30), ("Rome", 120)]
    assert sql("SELECT sum(amount) FROM lake.db.sales WHERE shop IN (SELECT id FROM shops WHERE city = 'Rome')") == [
        (120,)
    ]
    remote("ALTER TABLE shops ADD size int DEFAULT 5")
    assert sql("SELECT * FROM shops WHERE id = 1") == [(1, "Oslo", 5)]
    assert "did you mean `shops`" in sql.error("SELECT * FROM shop")
    assert "unknown database" in sql.error("SELECT * FROM my.absent.shops")
    assert "never cached" in sql.error("CACHE SELECT * FROM shops")


def test_a_table_named_twice_is_read_in_one_snapshot(mysql, remote, sql):
    create_numbers(remote)
    scans = itertools.count(1)

    class DeletingRelay(Relay):
        def _inspect(self, request):
            if b"`numbers`" in request and next(scans) == 2:
                remote("DELETE FROM numbers WHERE n < 10")

    with closing(DeletingRelay(mysql.port)) as relay:
        sql.create_catalog("relayed", {**mysql.catalog("sslMode=DISABLED", relay.port), "connection_pool_size": "1"})
        sql(f"USE relayed.{remote.database}")
        query = "SELECT count(*) FROM numbers a JOIN numbers b ON a.n = b.n"
        assert sql(query) == [(100_000,)]
        assert sql(query) == [(99_990,)]


def test_a_materialized_view_needs_leave_to_be_stale(remote, sql, tmp_path):
    create_sales(sql, tmp_path)
    remote("CREATE TABLE shops (id int PRIMARY KEY, city varchar(9))")
    remote("INSERT INTO shops VALUES (1, 'Oslo')")
    sql("CREATE DATABASE default_catalog.views")
    view = "default_catalog.views.by_shop"
    query = "SELECT shop, city, sum(amount) AS total FROM lake.db.sales JOIN shops ON shop = id GROUP BY shop, city"
    sql(f"CREATE MATERIALIZED VIEW {view} PARTITION BY shop REFRESH DEFERRED MANUAL AS {query}")
    sql(f"REFRESH MATERIALIZED VIEW {view} WITH SYNC MODE")
    assert not sql.uses_view(query)
    assert "shops, which has no versions" in sql.text(f"TRACE REASON MV {query}")

    remote("UPDATE shops SET city = 'Bergen'")
    assert sql(query) == [(1, "Bergen", 30)]
    sql(f"ALTER MATERIALIZED VIEW {view} SET ('mv_rewrite_staleness_second' = '3600')")
    assert sql(query) == [(1, "Oslo", 30)]
    sql(f"REFRESH MATERIALIZED VIEW {view} WITH SYNC MODE")
    assert sql.uses_view(query)
    assert sql(query) == [(1, "Bergen", 30)]
    modes = "SELECT LAST_EXECUTED_REFRESH_MODE FROM default_catalog.information_schema.materialized_views"
    assert sql(modes) == [("FULL",)]

    remote("UPDATE shops SET city = 'Bodø'")
    sql(f"ALTER MATERIALIZED VIEW {view} SET ('mv_rewrite_staleness_second' = '1')")
    wait_until(lambda: sql(query) == [(1, "Bodø", 30)], "the view to be too old")
    sql(f"ALTER MATERIALIZED VIEW {view} SET ('query_rewrite_consistency' = 'loose')")
    assert sql(query) == [(1, "Bergen", 30)]


def test_a_lost_connection_is_an_error(remote, sql):
    create_numbers(remote)
    remote("CREATE VIEW stalls AS SELECT n, pad, sleep(IF(n = 50000, 600, 0)) AS slept FROM numbers")
    is_asleep = "SELECT id FROM information_schema.processlist WHERE state = 'User sleep' AND time > 0"
    with ThreadPoolExecutor() as threads:
        message = threads.submit(sql.error, "SELECT count(pad), sum(slept) FROM stalls")
        [(connection,)] = wait_until(lambda: remote(is_asleep), "the scan to stall")
        remote(f"KILL CONNECTION {connection}")
        assert "stalls: MySQL at" in message.result()
    # The same befalls the idle connections.
    assert sql("SELECT count(*) FROM digits") == [(10,)]
    users = f"SELECT id FROM information_schema.processlist WHERE user = '{USER}' AND command = 'Sleep'"
    idle = wait_until(lambda: set(remote(users)), "an idle connection")
    for (connection,) in idle:
        remote(f"KILL CONNECTION {connection}")
    wait_until(lambda: idle.isdisjoint(remote("SELECT id FROM information_schema.processlist")), "them to end")
    assert sql("SELECT count(*) FROM digits") == [(10,)]


def test_a_statement_that_ends_early_ends_its_remote_query(mysql, server, remote, sql):
    create_numbers(remote)
    remote("CREATE VIEW silent AS SELECT a.n FROM numbers a, numbers b WHERE a.n + b.n < 0")
    remote("CREATE VIEW endless AS SELECT a.n FROM numbers a, numbers b")
    with ThreadPoolExecutor() as threads:
        message = threads.submit(sql.error, "SELECT * FROM silent")
        wait_until(lambda: running_scans(remote), "the scan to start")
        server.client()(f"KILL QUERY {sql.connection.thread_id()}")
        assert message.result()
    wait_until(lambda: not running_scans(remote), "the killed scan to end")

    assert len(sql("SELECT n FROM endless WHERE n % 2 = 0 LIMIT 3")) == 3
    wait_until(lambda: not running_scans(remote), "the abandoned scan to end")

    sql.create_catalog("impatient", mysql.catalog("socketTimeout=1000"))
    assert "within 1s" in sql.error(f"SELECT * FROM impatient.{remote.database}.silent")
    wait_until(lambda: not running_scans(remote), "the late scan to end")


def test_tls_and_logins(mysql, server, remote, sql):
    def refusal(properties):
        return sql.error(create_catalog_statement("refused", properties))

    for misplaced in ["/shop;password=hidden", "/shop&sslMode=REQUIRED", "#password=hidden"]:
        properties = mysql.catalog()
        message = refusal({**properties, "jdbc_uri": properties["jdbc_uri"].split("?")[0] + misplaced})
        assert "options in the wrong place" in message
        assert "hidden" not in message

    if mysql.flavour == "mariadb":
        assert "SSL" in refusal(mysql.catalog("sslMode=REQUIRED"))
    else:
        remote("CREATE USER careful IDENTIFIED BY %s REQUIRE SSL", [PASSWORD])
        for name, options in enumerate(
            ["", "sslMode=REQUIRED", f"sslMode=VERIFY_IDENTITY&serverSslCert={mysql.authority}"]
        ):
            sql.create_catalog(f"tls{name}", {**mysql.catalog(options), "user": "careful"})
        assert "Access denied" in refusal({**mysql.catalog("useSSL=false"), "user": "careful"})
        assert "UnknownIssuer" in refusal(mysql.catalog("sslMode=VERIFY_IDENTITY"))
    denied = refusal({**mysql.catalog(), "password": "mistaken secret"})
    assert "Access denied" in denied
    assert "allowLoadLocalInfile" in refusal(mysql.catalog("allowLoadLocalInfile=true"))
    assert "secret" not in denied + sql.text("SHOW CREATE CATALOG my") + server.log()


def test_a_server_that_asks_for_a_file_gets_none(sql, tmp_path):
    private = tmp_path / "private"
    private.write_text("not for the server")
    received = bytearray()

    def serve(listener):
        connection, _ = listener.accept()

        def exchange(sequence, payload):
            connection.sendall(struct.pack("<I", len(payload) | sequence << 24) + payload)
            answer = connection.recv(1 << 16)
            received.extend(answer)

        # Protocol 4.1, local files, and plugins.
        capabilities = struct.pack("<HBHHB", 0x8281, 45, 2, 0x0008, 21)
        salt = b"12345678\0" + capabilities + bytes(10) + b"123456789012\0"
        with connection:
            exchange(0, b"\x0a8.0.0\0\1\0\0\0" + salt + b"mysql_native_password\0")
            exchange(2, b"\0\0\0\2\0\0\0")
            exchange(1, b"\xfb" + bytes(private))

    with socket.create_server((LOOPBACK, 0)) as listener:
        thread = threading.Thread(target=serve, args=[listener], daemon=True)
        thread.start()
        uri = f"jdbc:mysql://{LOOPBACK}:{listener.getsockname()[1]}?sslMode=DISABLED"
        message = sql.error(create_catalog_statement("greedy", {"type": "jdbc", "user": "u", "jdbc_uri": uri}))
        thread.join(60)
    assert "files are never sent" in message
    assert b"not for the server" not in received
