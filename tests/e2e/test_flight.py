"""Flight SQL through the ADBC driver, and through Arrow's plain Flight client for what a driver never sends."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.flight
import pytest

from harness import flight
from harness.tools import client_library
from harness.waiting import wait_until
from samples import ENDLESS_QUERY, KINDS, NUMBER_COUNT, is_running_endless_query

pytestmark = pytest.mark.usefixtures("samples")
HUGE_QUERY = "SELECT a.n, b.n AS m FROM lake.db.numbers a, lake.db.numbers b"


@pytest.fixture
def adbc():
    return client_library("adbc_driver_manager")


@pytest.fixture
def connection(server):
    with flight.connect(server) as connection:
        yield connection


@pytest.fixture
def cursor(connection):
    with connection.cursor() as cursor:
        yield cursor.execute("USE lake.db")


class Plain:
    """A session of Arrow's own client, which knows Flight but not its SQL messages."""

    def __init__(self, server):
        self.client = pa.flight.connect(f"grpc://{server.host}:{server.flight_port}")
        self.options = pa.flight.FlightCallOptions(headers=[self.client.authenticate_basic_token("root", "")])

    def start(self, query):
        return self.client.get_flight_info(command("CommandStatementQuery", field(1, query.encode())), self.options)

    def fetch(self, info):
        return self.client.do_get(info.endpoints[0].ticket, self.options)

    def act(self, action, body):
        return [result.body.to_pybytes() for result in self.client.do_action((action, body), self.options)]


def field(number, content):
    """A field of bytes in Protocol Buffers."""
    length, prefix = len(content), b""
    while length > 127:
        prefix, length = prefix + bytes([length & 127 | 128]), length >> 7
    return bytes([number << 3 | 2]) + prefix + bytes([length]) + content


def command(name, body):
    packed = field(1, f"type.googleapis.com/arrow.flight.protocol.sql.{name}".encode()) + field(2, body)
    return pa.flight.FlightDescriptor.for_command(packed)


def is_sending(sql):
    return HUGE_QUERY[:20] in sql.text("SHOW PROCESSLIST")


def test_values_keep_their_types(cursor):
    table = cursor.execute("SELECT * FROM kinds ORDER BY id").fetch_arrow_table()
    assert table.schema.types == [type for type, _ in KINDS.values()]
    assert table.to_pylist() == [{name: value for name, (_, value) in KINDS.items()}, dict.fromkeys(KINDS) | {"id": 2}]
    nested = cursor.execute(
        "SELECT ['a'], map{'k': 'v'}, named_struct('f', 'x'), NULL, 1 AS a, 2 AS a"
    ).fetch_arrow_table()
    assert [column[0].as_py() for column in nested.columns] == [["a"], [("k", "v")], {"f": "x"}, None, 1, 2]
    assert cursor.execute("SELECT words FROM kinds WHERE id = 9").fetch_arrow_table().schema.types == [pa.string()]
    assert cursor.adbc_execute_schema("SELECT money FROM kinds").types == [KINDS["money"][0]]


def test_a_long_result_arrives_whole(cursor):
    table = cursor.execute("SELECT n, concat('row number ', n) AS words FROM numbers ORDER BY n").fetch_arrow_table()
    assert table["words"].to_pylist() == [f"row number {n}" for n in range(NUMBER_COUNT)]


def test_parameters_are_values(cursor, adbc):
    for name, (type, value) in KINDS.items():
        if name != "items":
            parameters = pa.record_batch([pa.array([value], type)], ["p"])
            assert cursor.execute(f"SELECT id FROM kinds WHERE {name} = ?", parameters).fetchall() == [(1,)], name
    for row in [("\\' OR 1 -- ?", 5), (None, -6)]:
        assert cursor.execute("SELECT ?, ?", row).fetchall() == [row]
    cursor.execute("SET time_zone = '+02:00'")
    assert cursor.execute("SELECT ?", [datetime(2024, 1, 1, tzinfo=UTC)]).fetchall() == [(datetime(2024, 1, 1, 2),)]
    with pytest.raises(adbc.NotSupportedError, match="parameter 1"):
        cursor.execute("SELECT ?", [[1]])
    with pytest.raises(adbc.ProgrammingError, match="takes 2 arguments"):
        cursor.execute("SELECT ? + ?", [1])


def test_each_write_runs_once_and_counts_its_rows(cursor, shop, adbc):
    cursor.execute("USE default_catalog.shop")
    cursor.execute("CREATE TABLE t (id INT NOT NULL, note VARCHAR(9))")
    assert cursor.execute("INSERT INTO t VALUES (1, 'a'), (2, 'b')").rowcount == 2
    cursor.executemany("INSERT INTO t VALUES (?, ?)", [(3, "it's"), (4, None)])
    assert cursor.rowcount == 2
    cursor.executemany("INSERT INTO t VALUES (5, 'e')", None)
    cursor.executescript("DELETE FROM t WHERE id = 1")
    with pytest.raises(adbc.Error, match="row 2 of parameters, after 1 that are stored"):
        cursor.executemany("INSERT INTO t VALUES (?, 'f')", [(6,), (None,), (7,)])
    assert shop("SELECT * FROM t ORDER BY id") == [(2, "b"), (3, "it's"), (4, None), (5, "e"), (6, "f")]
    with pytest.raises(adbc.NotSupportedError, match="Stream Load"):
        cursor.adbc_ingest("u", pa.table({"a": [1]}))


def test_catalogs_can_be_browsed(connection, server, shop):
    assert connection.adbc_get_info()["vendor_name"] == "Hydrofoil"
    assert connection.adbc_get_table_types() == ["SYSTEM VIEW", "TABLE", "VIEW"]
    catalogs = connection.adbc_get_objects(depth="catalogs").read_all()["catalog_name"]
    assert sorted(catalogs.to_pylist()) == ["default_catalog", "lake"]
    [lake] = connection.adbc_get_objects(catalog_filter="lake", db_schema_filter="db").read_all().to_pylist()
    [database] = lake["catalog_db_schemas"]
    tables = {
        table["table_name"]: [column["column_name"] for column in table["table_columns"]]
        for table in database["db_schema_tables"]
    }
    assert tables == {"few": ["n"], "kinds": list(KINDS), "numbers": ["n"]}
    schema = connection.adbc_get_table_schema("kinds", catalog_filter="lake", db_schema_filter="db")
    assert schema.types == [type for type, _ in KINDS.values()]

    shop("CREATE TABLE t (b INT NOT NULL, a INT NOT NULL, c INT) PRIMARY KEY (b, a) DISTRIBUTED BY HASH(a)")
    plain = Plain(server)
    keys = plain.fetch(plain.client.get_flight_info(command("CommandGetPrimaryKeys", field(3, b"t")), plain.options))
    assert [(row["column_name"], row["key_sequence"]) for row in keys.read_all().to_pylist()] == [("b", 1), ("a", 2)]


def test_errors_have_their_class_and_leave_the_session_usable(cursor, adbc):
    for query, code in {
        "SELEC": "INVALID_ARGUMENT",
        "SELECT * FROM absent": "NOT_FOUND",
        "CALL f()": "NOT_IMPL",
    }.items():
        with pytest.raises(adbc.Error, match=code):
            cursor.execute(query)
    with pytest.raises(adbc.Error, match="unknown column"):
        cursor.execute(f"SELECT {'水' * 50_000} FROM kinds")
    with pytest.raises(Exception, match=r"(?i)overflow"):
        cursor.execute(f"SELECT n + {2**63 - NUMBER_COUNT + 1} FROM numbers").fetch_arrow_table()
    assert cursor.execute("SELECT database()").fetchall() == [("db",)]


def test_only_a_login_opens_a_session_and_only_its_token_reaches_it(server, sql, adbc):
    owner, stranger = Plain(server), Plain(server)
    info = owner.start("SELECT 1")
    with pytest.raises(KeyError, match="not this session's"):
        stranger.fetch(info)
    for headers in [[], [(b"authorization", b"Bearer guess")], [(b"authorization", b"Basic !")]]:
        stranger.options = pa.flight.FlightCallOptions(headers=headers)
        with pytest.raises(pa.flight.FlightUnauthenticatedError):
            stranger.fetch(info)
    assert owner.fetch(info).read_all().num_rows == 1
    with pytest.raises(KeyError, match="fetched already"):
        owner.fetch(info)
    sql("SET PASSWORD = 'pa:ss'")
    for wrong in [{}, {"password": "wrong"}, {"username": "nobody", "password": "pa:ss"}]:
        with pytest.raises(adbc.Error, match="access denied"):
            flight.connect(server, **wrong)
    flight.connect(server, password="pa:ss").close()


def test_a_session_ends_when_closed_killed_or_idle(server, sql):
    flight.connect(server).close()
    killed, idle = Plain(server), Plain(server)
    [[killed_id]] = killed.fetch(killed.start("SELECT connection_id()")).read_all().to_pydict().values()
    sql(f"KILL {killed_id}")
    idle.start("SET wait_timeout = 1")
    wait_until(lambda: len(sql("SHOW PROCESSLIST")) == 1, "the sessions to end")
    for session in [killed, idle]:
        with pytest.raises(pa.flight.FlightUnauthenticatedError, match="has ended"):
            session.start("SELECT 1")


def test_the_driver_cancels_a_query(cursor, sql):
    # If the driver has not yet asked for the rows, it sends nothing.
    cursor.execute("SET net_write_timeout = 10")
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(lambda: cursor.execute(ENDLESS_QUERY).fetchall())
        wait_until(lambda: is_running_endless_query(sql), "the query to start")
        wait_until(lambda: cursor.adbc_cancel() or outcome.done(), "the driver to give up")
        assert "cancel" in str(outcome.exception()).lower()
    wait_until(lambda: not is_running_endless_query(sql), "the query to stop")
    assert cursor.execute("SELECT 1").fetchall() == [(1,)]


def test_a_query_that_nobody_fetches_ends(server, sql):
    plain = Plain(server)
    plain.start("SET net_write_timeout = 1")
    finished, endless = plain.start("SELECT 7 AS n"), plain.start(ENDLESS_QUERY)
    wait_until(lambda: not is_running_endless_query(sql), "the query to stop")
    with pytest.raises(pa.flight.FlightTimedOutError, match="net_write_timeout"):
        plain.fetch(endless).read_all()
    assert plain.fetch(finished).read_all().to_pydict() == {"n": [7]}


def test_an_action_cancels_a_query(server, sql):
    plain = Plain(server)
    info = plain.start(ENDLESS_QUERY)
    reader = plain.fetch(info)
    assert plain.act("CancelFlightInfo", field(1, info.serialize())) == [b"\x08\x01"]
    with pytest.raises(pa.ArrowCancelled):
        reader.read_chunk()
    assert not is_running_endless_query(sql)


def test_a_query_waits_for_its_reader_and_gives_up_with_an_error(server, sql):
    plain = Plain(server)
    plain.start("SET net_write_timeout = 3")
    before = server.memory_bytes("RssAnon")
    reader = plain.fetch(plain.start(HUGE_QUERY))
    assert reader.read_chunk().data.num_rows > 0
    time.sleep(1)
    assert is_sending(sql)
    wait_until(lambda: not is_sending(sql), "the query to give up")
    assert server.memory_bytes("RssAnon") - before < 200 << 20
    with pytest.raises(pa.flight.FlightTimedOutError, match="net_write_timeout"):
        reader.read_all()


def test_a_stop_does_not_wait_for_a_reader(server):
    plain = Plain(server)
    reader = plain.fetch(plain.start(HUGE_QUERY))
    assert reader.read_chunk().data.num_rows > 0
    assert server.stop() == 0


def test_bad_requests_get_errors(server):
    plain = Plain(server)
    for descriptor in [
        pa.flight.FlightDescriptor.for_command(b"\xff" * 9),
        command("CommandStatementQuery", b"\x0a\x7f"),
        command("CommandUnheardOf", b""),
        command("CommandPreparedStatementQuery", field(1, b"never prepared")),
        command("CommandStatementQuery", field(1, b" " * (65 << 20))),
    ]:
        with pytest.raises(pa.ArrowException):
            plain.client.get_flight_info(descriptor, plain.options)
    with pytest.raises(pa.ArrowInvalid):
        plain.act("CancelFlightInfo", b"\xff")
    assert plain.fetch(plain.start("SELECT 1")).read_all().num_rows == 1
