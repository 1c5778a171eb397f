"""Trino's client protocol, request by request. trino_protocol.json has what a real Trino answers."""

import base64
import json
import re
import socket
import time
from urllib.parse import quote_plus, unquote_plus

import pytest

from harness.server import directory_catalog
from harness.trino_protocol import Protocol
from harness.waiting import wait_until
from trino_cases import CASES, HEADERS, NUMBER_COUNT, RECORDING, answer

RECORDED = json.loads(RECORDING.read_text())
EAGER = {"User-Agent": "Trino Python Client/0.340.0"}
MANY_PAGES = "SELECT n, label FROM big.numbers"
ENDLESS = "SELECT a.n, b.label FROM big.numbers a CROSS JOIN big.numbers b"
SLOW = "SELECT max(a.n * b.n % 1009) FROM big.numbers a CROSS JOIN big.numbers b"


@pytest.fixture
def protocol(shop_server):
    return Protocol(shop_server.http_port, HEADERS)


def running(server):
    return [row["Id"] for row in server.client().records("SHOW PROCESSLIST") if "CROSS JOIN" in (row["Info"] or "")]


def first_rows(protocol, statement, headers=None):
    return next(reply for reply in protocol.replies(statement, headers) if "data" in reply.document)


def last_error(protocol, document):
    while "nextUri" in document:
        document = protocol.request("GET", document["nextUri"]).document
    return document["error"]["errorName"]


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("describe input", "describe output")])
def test_replies_are_those_of_trino(protocol, name):
    found, expected = answer(protocol, CASES[name]), RECORDED[name]
    for reply in (found, expected):
        # Trino builds these listings from literals, which gives their columns the types of the values.
        if name in ("show catalogs", "show no functions", "describe no input"):
            reply["columns"] = [column["name"] for column in reply["columns"]]
        if name == "prepare":
            reply["x-trino-added-prepare"] = unquote_plus(reply["x-trino-added-prepare"]).strip()
    assert found == expected


def test_descriptions_have_the_names_types_and_positions_that_trino_gives(protocol):
    def kept(name, columns):
        for reply in (answer(protocol, CASES[name]), RECORDED[name]):
            yield (
                [column["name"] for column in reply["columns"]],
                [[row[at] for at in columns] for row in reply["data"]],
            )

    found, expected = kept("describe output", [0, 4, 5])
    assert found == expected
    found, expected = kept("describe input", [0])
    assert found == expected


def test_a_short_query_takes_one_request_only_if_the_client_reads_that_reply(protocol):
    wait_until(lambda: protocol.post("SELECT 7", EAGER).document.get("data") == [[7]], "a quick answer")
    assert not {"data", "columns"} & protocol.post("SELECT 7", {"User-Agent": "Go-http-client/1.1"}).document.keys()
    assert [reply.document.get("data") for reply in protocol.replies("SELECT 7")] == [None, [[7]]]


def test_each_page_can_be_fetched_again_until_the_next_is(protocol):
    addresses, rows, reply = [], [], protocol.post(MANY_PAGES)
    while address := reply.document.get("nextUri"):
        reply = protocol.request("GET", address)
        assert protocol.request("GET", address).body == reply.body
        assert len(reply.body) < 2 << 20
        addresses.append(address)
        rows += reply.document.get("data", [])
    assert sorted(rows) == [[n, f"row {n:020}"] for n in range(NUMBER_COUNT)]
    stats = reply.document["stats"]
    assert (stats["state"], stats["progressPercentage"], stats["processedRows"]) == ("FINISHED", 100, NUMBER_COUNT)
    assert len(addresses) > 3
    assert protocol.request("GET", addresses[0]).status == 410
    assert protocol.request("GET", re.sub(r"\d+$", str(len(addresses) + 1), addresses[-1])).status == 410
    assert protocol.request("GET", re.sub(r"/\w+/(\d+)$", r"/guess/\1", addresses[-1])).status == 404


def test_a_query_waits_for_its_reader_and_ends_when_cancelled(shop_server, protocol):
    address = first_rows(protocol, ENDLESS).document["nextUri"]
    time.sleep(1)
    before = shop_server.memory_bytes("RssAnon")
    time.sleep(2)
    assert shop_server.memory_bytes("RssAnon") - before < 8 << 20
    assert running(shop_server)
    assert protocol.request("HEAD", address).status == 200
    assert protocol.request("DELETE", address).status == 204
    assert last_error(protocol, {"nextUri": address}) == "USER_CANCELED"
    wait_until(lambda: not running(shop_server), "the query to end")


@pytest.mark.parametrize("how", ["by id", "kill_query", "KILL"])
def test_a_busy_query_reports_progress_and_can_be_stopped(shop_server, protocol, how):
    document = next(reply.document for reply in protocol.replies(SLOW) if reply.document["stats"]["processedRows"])
    assert protocol.request("GET", document["infoUri"]).document["state"] == "RUNNING"
    if how == "by id":
        assert protocol.request("DELETE", f"/v1/query/{document['id']}").status == 204
    elif how == "kill_query":
        call = f"CALL system.runtime.kill_query(query_id => '{document['id']}', message => 'enough')"
        assert protocol.answer(call)["updateType"] == "CALL"
    else:
        shop_server.client()(f"KILL QUERY {running(shop_server)[0]}")
    assert last_error(protocol, document) == "USER_CANCELED"
    wait_until(lambda: not running(shop_server), "the query to end")


def test_a_query_that_nobody_fetches_is_dropped(shop_server, protocol):
    document = first_rows(protocol, ENDLESS, {"X-Trino-Session": "net_write_timeout=2"}).document
    wait_until(lambda: not running(shop_server), "the query to be dropped")
    assert last_error(protocol, document) == "ABANDONED_QUERY"


def test_session_properties_take_effect(protocol):
    assert protocol.answer(SLOW, {"X-Trino-Session": "query_max_run_time=0.5s"})["errorName"] == "EXCEEDED_TIME_LIMIT"
    zone = {"X-Trino-Session": "query_priority=1, time_zone_id=Asia%2FTokyo"}
    assert protocol.answer("SELECT current_timezone()", zone)["data"] == [["Asia/Tokyo"]]
    assert protocol.answer("SHOW SESSION LIKE 'time_zone'", zone)["data"][0][:3] == ["time_zone", "Asia/Tokyo", "UTC"]
    for setting in ["hive.timestamp_precision=NANOSECONDS", "query_timeout=soon", "query_max_run_time=5"]:
        assert protocol.answer("SELECT 1", {"X-Trino-Session": setting})["errorName"] == "INVALID_SESSION_PROPERTY"
    # The client would not remember it.
    assert protocol.answer("SET query_timeout = 5")["errorName"] == "SYNTAX_ERROR"


def test_functions_are_listed_with_their_kinds(protocol):
    listed = {(row[0], row[3], row[4]) for row in protocol.answer("SHOW FUNCTIONS")["data"]}
    assert listed >= {("lower", "scalar", True), ("sum", "aggregate", True), ("random", "scalar", False)}
    assert {row[0] for row in protocol.answer("SHOW FUNCTIONS LIKE 'to#_ut%' ESCAPE '#'")["data"]} == {"to_utf8"}


def test_an_argument_stays_a_value(protocol):
    for text in ["x' OR '1'='1", "\\", "?", "--", "é\n/*"]:
        quoted = text.replace("'", "''")
        statement = f"EXECUTE IMMEDIATE 'SELECT ?, ?, ?' USING '{quoted}', lower('{quoted}' /* ? */) -- ?\n, 3"
        assert protocol.answer(statement)["data"] == [[text, text.lower(), 3]]
    assert protocol.answer("EXECUTE IMMEDIATE 'SELECT ?' USING 1 FROM items")["errorName"] == "SYNTAX_ERROR"
    assert protocol.answer("EXECUTE q", {"X-Trino-Prepared-Statement": "q=EXECUTE+q"})["errorName"] == "NOT_SUPPORTED"


def test_a_prepared_statement_may_have_a_megabyte(protocol):
    text = quote_plus(f"SELECT length('{'x' * (1 << 20)}') + ?")
    assert protocol.answer("EXECUTE q USING 1", {"X-Trino-Prepared-Statement": f"q={text}"})["data"] == [[2**20 + 1]]


def test_a_syntax_error_has_its_place(protocol):
    *_, last = protocol.replies("SELECT 1,\n  FROM items")
    assert last.document["error"]["errorLocation"] == {"lineNumber": 2, "columnNumber": 3}


def test_addresses_follow_a_proxy(protocol):
    forwarded = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "lake.example"}
    assert protocol.post("SELECT 1", forwarded).document["nextUri"].startswith("https://lake.example/v1/statement/")


def test_bad_requests_are_refused_and_the_server_lives(shop_server):
    def status(body, headers=None):
        return Protocol(shop_server.http_port).post(body, headers).status

    assert status("") == status(b"SELECT '\xff'") == 400
    assert status("SELECT 1" + " " * (16 << 20)) == 413
    for value in ["no pair", "a=%ff"]:
        assert status("SELECT 1", {"X-Trino-Session": value}) == 400
    assert status("SELECT 1", {"X-Trino-Catalog": "caf\xe9"}) == 400
    assert status("SELECT 1", {"Origin": "http://site.example"}) == status("SELECT 1", {"Host": "site.example"}) == 403
    head = b"POST /v1/statement HTTP/1.1\r\nHost: localhost\r\n"
    for request, expected in [
        (b"\x00\x01nonsense\r\n\r\n", b"400"),
        (head + b"Content-Length: -1\r\n\r\n", b"400"),
        (head + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n", b"400"),
        (head + b"X: y\r\n" * 2000 + b"\r\n", b"431"),
        ((head + b"X: ").ljust(2 << 20, b"y"), b"431"),
    ]:
        with socket.create_connection((shop_server.host, shop_server.http_port)) as peer:
            peer.sendall(request)
            assert peer.recv(100).split()[1] == expected
    protocol = Protocol(shop_server.http_port)
    assert protocol.answer("SELECT 1", {"X-Trino-Time-Zone": "Mars"})["errorType"] == "USER_ERROR"
    assert protocol.answer("SELECT " + "(" * 100_000)["errorType"] == "INSUFFICIENT_RESOURCES"
    for statement in [
        "PREPARE q FROM SHOW TABLES FROM a.b LIKE 'x' ESCAPE '#'",
        "EXECUTE IMMEDIATE 'SELECT ?, ?' USING DATE '2024-01-01', -(1)",
        "CALL system.runtime.kill_query(query_id => 'a', message => 'b')",
        "START TRANSACTION READ ONLY, ISOLATION LEVEL SERIALIZABLE",
        "SET SESSION a.b = 'c'",
    ]:
        for end in range(1, len(statement)):
            assert protocol.answer(statement[:end]).get("errorType", "USER_ERROR") == "USER_ERROR", statement[:end]


def test_only_a_password_proves_who_asks(server, sql):
    def basic(credentials):
        return {"Authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"}

    assert Protocol(server.http_port, {"X-Trino-User": "alice"}).answer("SELECT 1")["data"] == [[1]]
    sql("SET PASSWORD = 'secret'")
    root = Protocol(server.http_port, basic("root:secret"))
    document = root.post("SELECT 1").document
    for headers in [{}, basic("root:"), basic("root:wrong"), basic("alice:secret"), {"Authorization": "Bearer x"}]:
        stranger = Protocol(server.http_port, headers)
        assert stranger.post("SELECT 1").status == stranger.request("POST", "/api/export", "SELECT 1").status == 401
        for method in ["GET", "DELETE"]:
            assert stranger.request(method, document["nextUri"]).status == 401
            assert stranger.request(method, document["infoUri"]).status == 401
    assert root.answer("SELECT 1")["data"] == [[1]]


def test_writes_report_their_rows_and_are_refused_in_a_transaction(server, shop):
    protocol = Protocol(server.http_port, {"X-Trino-Schema": "shop"})
    created = protocol.answer("CREATE TABLE t AS SELECT 1 AS n")
    assert (created["updateType"], created["updateCount"], created["data"]) == ("CREATE TABLE", 1, [[1]])
    inserted = protocol.answer("EXECUTE IMMEDIATE 'INSERT INTO t VALUES (?), (?)' USING 2, -3")
    assert (inserted["updateType"], inserted["updateCount"]) == ("INSERT", 2)
    assert protocol.answer("CREATE TEMPORARY TABLE u AS SELECT 1 AS n")["errorName"] == "NOT_SUPPORTED"
    started = protocol.answer("START TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE")
    inside = {"X-Trino-Transaction-Id": started["x-trino-started-transaction-id"]}
    assert protocol.answer("DELETE FROM t WHERE n = 1", inside)["errorName"] == "AUTOCOMMIT_WRITE_CONFLICT"
    assert protocol.answer("SELECT count(*) FROM t", inside)["data"] == [[3]]
    assert protocol.answer("ROLLBACK", inside)["x-trino-clear-transaction-id"] == "true"
    assert protocol.answer("CREATE OR REPLACE VIEW v AS SELECT n FROM t")["updateType"] == "CREATE VIEW"
    assert protocol.answer("SELECT view_definition FROM information_schema.views")["data"] == [["SELECT n FROM t"]]
    assert "SELECT n FROM t" in protocol.answer("SHOW CREATE VIEW v")["data"][0][0]


def test_browsing_one_catalog_leaves_the_others_alone(shop_server, protocol, tmp_path):
    sql = shop_server.client()
    (tmp_path / "gone").mkdir()
    sql.create_catalog("gone", directory_catalog((tmp_path / "gone").as_uri()))
    (tmp_path / "gone").rmdir()
    try:
        assert "errorName" in protocol.answer("SELECT * FROM system.jdbc.tables")
        for name in ["jdbc columns", "jdbc tables", "jdbc schemas", "table comments"]:
            assert answer(protocol, CASES[name]) == RECORDED[name]
    finally:
        sql("DROP CATALOG gone")
