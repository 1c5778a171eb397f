"""The MySQL protocol and the HTTP port, as real clients use them."""

import http.client
import io
import socket
from concurrent.futures import ThreadPoolExecutor

import mysql.connector
import pymysql
import pytest
from pymysql.constants import CLIENT, COMMAND

from harness.waiting import wait_until
from samples import ENDLESS_QUERY, KINDS, NUMBER_COUNT, error_number, is_running_endless_query

FIRST_ROW = tuple("[1,null]" if name == "items" else value for name, (_, value) in KINDS.items())
NULL_ROW = (2, *[None] * (len(KINDS) - 1))
LONGEST_CHUNK = 2**24 - 1
CURSOR_EXISTS, LAST_ROW_SENT = 0x40, 0x80
# A query that reads few rows runs on its connection's own task.
SMALL_ENDLESS_QUERY = ENDLESS_QUERY.replace("numbers", "few")
BOTH_PLANS = pytest.mark.parametrize("query", [ENDLESS_QUERY, SMALL_ENDLESS_QUERY], ids=["parallel", "inline"])


def send_command(sql, command, body=b""):
    sql.connection._execute_command(command, body)
    return sql.connection._read_packet()


def rest_of_reply(sql):
    """The packets before the next EOF, and its status flags."""
    packets = []
    while not (packet := sql.connection._read_packet()).is_eof_packet():
        packets.append(packet.get_all_data())
    return packets, int.from_bytes(packet.get_all_data()[3:5], "little")


@pytest.mark.usefixtures("samples")
def test_the_mariadb_cli_runs_a_session(cli):
    done = cli("-e", "use lake.db\nSELECT money, words, NULL FROM kinds WHERE id = 1; SHOW TABLES;\nstatus")
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("-12345678901234567890123456.7800\tnaïve 🌊\tNULL\nfew\nkinds\nnumbers\n")
    assert "Hydrofoil" in done.stdout
    assert "Uptime:" in done.stdout
    assert "ERROR 1146 (42S02)" in cli("-Dlake.db", "-e", "SELECT * FROM absent").stderr


def test_a_client_that_would_like_compression_goes_without(cli):
    assert cli("--compress", "-e", "SELECT 5").stdout == "5\n"


@pytest.mark.usefixtures("samples")
def test_values_keep_their_types_in_text_and_in_binary(sql, oracle):
    assert sql("SELECT * FROM kinds ORDER BY id") == [FIRST_ROW, NULL_ROW]
    cursor = oracle(database="lake.db").cursor(prepared=True)
    query = "SELECT * FROM kinds WHERE id = ?"
    for row in [FIRST_ROW, NULL_ROW, FIRST_ROW]:
        cursor.execute(query, [row[0]])
        assert cursor.fetchall() == [row]


def test_long_data_is_used_once(oracle):
    cursor = oracle().cursor(prepared=True)
    query = "SELECT ?"
    for sent, expected in [(io.BytesIO(b"x" * 300_000), b"x" * 300_000), ("short", "short")]:
        cursor.execute(query, [sent])
        assert cursor.fetchall() == [(expected,)]


@pytest.mark.parametrize("setting", ["sql_mode = ''", "sql_mode = 'NO_BACKSLASH_ESCAPES'", "sql_dialect = 'trino'"])
def test_escaping_follows_the_session(sql, setting):
    sql(f"SET {setting}")
    for text in ["\\' OR '1' = '1\\", 'a"\n\0\x1a -- /* %_ \\%']:
        assert sql("SELECT %s", [text]) == [(text,)]
    sql.connection._execute_command(0x1F, b"")  # COM_RESET_CONNECTION
    sql.connection._read_ok_packet()
    assert sql("SELECT %s", ["\\'"]) == [("\\'",)]


def test_a_negative_parameter_opens_no_comment(sql):
    assert error_number(sql, "SELECT 10-%s", [-1]) == 1064
    assert sql("--1. A comment\nSELECT 10 - %s, '--1' --another", [-1]) == [(11, "--1")]


@pytest.mark.parametrize("charset", ["gbk", "big5", "sjis", "cp932", "gb18030"])
def test_a_character_set_that_hides_backslashes_cannot_log_in(server, charset):
    assert error_number(server.connect, charset=charset) == 1115


@pytest.mark.usefixtures("samples")
def test_a_cursor_gives_rows_as_they_are_asked_for(sql):
    def open_cursor(query):
        handle = send_command(sql, COMMAND.COM_STMT_PREPARE, query).get_all_data()[1:5]
        rest_of_reply(sql)
        send_command(sql, COMMAND.COM_STMT_EXECUTE, handle + b"\x01\x01\0\0\0")
        assert rest_of_reply(sql)[1] & CURSOR_EXISTS
        return handle

    def fetch(handle, count):
        sql.connection._execute_command(COMMAND.COM_STMT_FETCH, handle + count.to_bytes(4, "little"))
        rows, status = rest_of_reply(sql)
        return [int.from_bytes(row[2:], "little") for row in rows], status & (CURSOR_EXISTS | LAST_ROW_SENT)

    up = open_cursor("SELECT n FROM numbers WHERE n < 5 ORDER BY n")
    down = open_cursor("SELECT n FROM numbers ORDER BY n DESC")
    assert fetch(up, 2) == ([0, 1], CURSOR_EXISTS)
    assert fetch(down, 1) == ([NUMBER_COUNT - 1], CURSOR_EXISTS)
    assert sql.value("SELECT count(*) FROM kinds") == 2
    assert fetch(up, 9) == ([2, 3, 4], LAST_ROW_SENT)
    assert error_number(fetch, up, 1) == 1421
    send_command(sql, COMMAND.COM_STMT_RESET, down)
    assert error_number(fetch, down, 1) == 1421
    assert fetch(open_cursor("SELECT n FROM numbers WHERE n < 0"), 1) == ([], LAST_ROW_SENT)


def test_the_autocommit_flag_follows_the_variable(server):
    sql = server.client(autocommit=False)
    assert (sql.connection.get_autocommit(), sql.value("SELECT @@autocommit")) == (False, 0)
    sql("SET autocommit = 1")
    assert sql.connection.get_autocommit()


@pytest.mark.usefixtures("samples")
def test_errors_have_mysql_numbers(server, sql):
    expected = {
        "SELEC 1": 1064,
        "": 1064,
        "SELECT * FROM absent": 1146,
        "SELECT absent FROM kinds": 1054,
        "SELECT absent(1)": 1305,
        "USE absent": 1049,
        "SET absent = 1": 1193,
        "KILL 987654": 1094,
        b"SELECT '\xff'": 1300,
    }
    assert {statement: error_number(sql, statement) for statement in expected} == expected
    assert error_number(server.connect, database="lake.absent") == 1049
    assert error_number(send_command, sql, COMMAND.COM_STMT_EXECUTE, b"\x09\0\0\0\0\x01\0\0\0") == 1243
    assert error_number(send_command, sql, COMMAND.COM_BINLOG_DUMP) == 1047
    assert sql.value("SELECT count(*) FROM numbers") == NUMBER_COUNT


@pytest.mark.usefixtures("samples")
def test_an_error_after_some_rows_ends_the_result(sql):
    cursor = sql.connection.cursor(pymysql.cursors.SSCursor)
    cursor.execute(f"SELECT n + {2**63 - NUMBER_COUNT + 1} FROM numbers")
    assert cursor.fetchone() is not None
    with pytest.raises(pymysql.MySQLError, match=r"(?i)overflow"):
        cursor.fetchall()
    assert sql.value("SELECT 1") == 1


@pytest.mark.usefixtures("samples")
def test_the_field_list_names_the_columns(sql):
    assert b"\x07numbers\x01n" in send_command(sql, COMMAND.COM_FIELD_LIST, b"numbers\0").get_all_data()
    assert sql.connection._read_packet().is_eof_packet()


def test_several_statements_need_the_clients_consent(server, sql):
    script = "SELECT ';'; SET sql_mode = 'NO_BACKSLASH_ESCAPES'; SELECT '\\'; SELEC; SET query_timeout = 7"
    assert error_number(sql, script) == 1064
    send_command(sql, COMMAND.COM_SET_OPTION, b"\0\0")
    for client in [sql, server.client(client_flag=CLIENT.MULTI_STATEMENTS)]:
        cursor = client.connection.cursor()
        cursor.execute(script)
        assert [cursor.fetchone(), cursor.nextset(), cursor.nextset(), cursor.fetchone()] == [
            (";",),
            True,
            True,
            ("\\",),
        ]
        assert error_number(cursor.nextset) == 1064
        assert client.value("SELECT @@query_timeout") == 300


# The first length makes the request fill one chunk exactly, and the second the row.
@pytest.mark.parametrize("length", [LONGEST_CHUNK - 18, LONGEST_CHUNK - 8, LONGEST_CHUNK + 100])
def test_packets_are_split_and_joined_at_16_mb(sql, oracle, length):
    cursor = oracle().cursor(prepared=True)
    cursor.execute("SELECT length(?)", ["x" * length])
    assert cursor.fetchall() == [(length,)]
    half = length // 2
    sql(f"SET @a = '{'a' * half}'")
    sql(f"SET @b = '{'b' * (length - half)}'")
    [row] = sql("SELECT @a, @b")
    assert [(len(value), set(value)) for value in row] == [(half, {"a"}), (length - half, {"b"})]


def test_a_statement_over_max_allowed_packet_is_refused(server, sql):
    limit = sql.value("SELECT @@max_allowed_packet")
    assert error_number(server.client(max_allowed_packet=2**30), f"SELECT '{'x' * limit}'") == 1153


def test_open_statements_are_bounded(sql):
    def prepare():
        return send_command(sql, COMMAND.COM_STMT_PREPARE, b"COMMIT").get_all_data()[1:5]

    ids = [prepare() for _ in range(4096)]
    assert error_number(prepare) == 1461
    sql.connection._execute_command(COMMAND.COM_STMT_CLOSE, ids[0])
    assert prepare() not in ids


@pytest.mark.usefixtures("samples")
def test_a_reset_keeps_only_the_database_and_a_change_of_user_nothing(sql, oracle):
    def state():
        cursor = connection.cursor()
        cursor.execute("SELECT @@query_timeout, database()")
        return cursor.fetchall()

    connection = oracle(database="lake.db")
    connection.cmd_query("SET query_timeout = 7")
    connection.cmd_reset_connection()
    assert state() == [(300, "db")]
    connection.cmd_query("SET query_timeout = 7")
    sql("SET PASSWORD = 'sesame'")
    connection.cmd_change_user("root", "sesame")
    assert state() == [(300, None)]
    assert connection.connection_id in [row[0] for row in sql("SHOW PROCESSLIST")]
    with pytest.raises(mysql.connector.Error, match="1045"):
        connection.cmd_change_user("root", "wrong")


def test_each_greeting_has_its_own_salt(server):
    assert len({server.connect().salt for _ in range(5)}) == 5


def test_a_client_that_never_logs_in_is_dropped(server):
    with socket.create_connection((server.host, server.mysql_port), timeout=30) as silent:
        assert b"mysql_native_password" in silent.makefile("rb").read()


def test_an_idle_connection_is_closed(server, sql):
    idle = server.client()
    idle("SET wait_timeout = 1")
    wait_until(lambda: len(sql("SHOW PROCESSLIST")) == 1, "the idle connection to close")
    assert error_number(idle, "SELECT 1") in (2006, 2013)


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize("scope", ["QUERY", "CONNECTION"])
def test_kill_stops_a_running_query(server, sql, scope):
    victim = server.client()
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(error_number, victim, ENDLESS_QUERY)
        wait_until(lambda: is_running_endless_query(sql), "the query to start")
        sql(f"KILL {scope} {victim.connection.thread_id()}")
        assert outcome.result(30) == 1317
    if scope == "QUERY":
        assert victim.value("SELECT count(*) FROM lake.db.kinds") == 2
    else:
        assert error_number(victim, "SELECT 1") in (2006, 2013)


def test_kill_closes_an_idle_connection(server, sql):
    victim = server.client()
    send_command(sql, COMMAND.COM_PROCESS_KILL, victim.connection.thread_id().to_bytes(4, "little"))
    wait_until(lambda: len(sql("SHOW PROCESSLIST")) == 1, "the connection to close")
    assert error_number(victim, "SELECT 1") in (2006, 2013)


@pytest.mark.usefixtures("samples")
@BOTH_PLANS
def test_query_timeout_stops_a_query(sql, query):
    sql("SET query_timeout = 1")
    assert error_number(sql, query) == 3024


@pytest.mark.usefixtures("samples")
@BOTH_PLANS
def test_a_vanished_client_cancels_its_query(server, sql, query):
    leaver = server.connect()
    leaver._execute_command(COMMAND.COM_QUERY, query)
    wait_until(lambda: is_running_endless_query(sql), "the query to start")
    leaver._force_close()
    wait_until(lambda: not is_running_endless_query(sql), "the query to stop", seconds=20)


@pytest.mark.usefixtures("samples")
def test_rows_stream_before_the_query_ends(server):
    connection = server.connect()
    connection._execute_command(COMMAND.COM_QUERY, "SELECT a.n, b.n FROM lake.db.numbers a, lake.db.numbers b")
    assert len(connection._rfile.read(1 << 20)) == 1 << 20
    assert server.stop() == 0


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Origin": "http://site.example"}, 403),
    ],
)
def test_health_checks_host_and_origin(server, headers, status):
    connection = http.client.HTTPConnection(server.host, server.http_port)
    connection.request("GET", "/api/health", headers=headers)
    assert connection.getresponse().status == status
