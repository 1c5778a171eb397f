"""Seeded damage to packets and statements. Each gets an answer or a closed socket, never a panic or a hang."""

import os
import random
import re
import socket
import struct
from contextlib import suppress

import pymysql
import pytest
import trino
from pymysql.constants import COMMAND

from harness.tools import ROOT

FIRST_SEED = int(os.environ.get("HYDROFOIL_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("HYDROFOIL_CASES", 2000)))
INTERNAL_ERROR = 1815

LOGIN = struct.pack("<IIB23x", 0x012B_820D, 1 << 24, 46) + b"root\0\0information_schema\0mysql_native_password\0"
PARAMETER_TYPES = bytes([0x08, 0, 0xFD, 0, 0x0C, 0, 0x0B, 0, 0xF6, 0])
PARAMETERS = struct.pack("<q", -5) + b"\x02ab\x07\xe8\x07\x02\x1d\x01\x02\x03\x08\0\x01\0\0\0\x02\x03\x04\x031.5"
# One whole conversation. Statement 1 has five parameters.
CONVERSATION = [
    LOGIN,
    b"\x16SELECT ?, ?, ?, ?, ?",
    b"\x18\x01\0\0\0\x01\0streamed",
    b"\x1a\x01\0\0\0",
    b"\x17\x01\0\0\0\x01\x01\0\0\0\0\x01" + PARAMETER_TYPES + PARAMETERS,
    b"\x1c\x01\0\0\0\x05\0\0\0",
    b"\x17\x01\0\0\0\0\x01\0\0\0\0\0" + PARAMETERS,
    b"\x19\x01\0\0\0",
    b"\x1b\0\0",
    b"\x03SET @a = 'x'; SELECT @a",
    b"\x02information_schema",
    b"\x04engines\0",
    b"\x1f",
    b"\x11root\0\0information_schema\0\x2e\0mysql_native_password\0",
]
ODD_BYTES = [b"", b"\0", b"\xfb", b"\xfc", b"\xfd", b"\xfe" + b"\xff" * 8, b"\xff", b"\x80", b"\xff" * 4]
ODD_TOKENS = [*"()[]{},.;?@'\"`\\*-", "", "/*", "/*+", "*/", "--", "x'", "NULL", "水", "1e999", "9" * 40, "''", "``"]


def damaged(chance, items, spares):
    """With one to three runs of items dropped, repeated or replaced."""
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(items) + 1)
        end = chance.choice([start, start + 1, start + 1, start + 2, len(items)])
        items = items[:start] + chance.choice([items[:0], items[start:end] * 2, spares(), spares()]) + items[end:]
    return items


def framed(index, payload):
    return len(payload).to_bytes(3, "little") + bytes([index == 0]) + payload


def converse(server, wire):
    """All that the server answers, up to its closing the socket."""
    with socket.create_connection((server.host, server.mysql_port), timeout=60) as connection:
        received = b""
        with suppress(ConnectionError):
            # A socket that is closed at once would cancel the statements, so the end is a packet too.
            connection.sendall(wire + framed(1, b"\x01"))
            while data := connection.recv(1 << 16):
                received += data
        return received


def error_numbers(received):
    return [int.from_bytes(number, "little") for number in re.findall(rb"(?s)\xff(..)#[0-9A-Z]{5}", received)]


def test_damaged_packets(server, sql):
    whole = converse(server, b"".join(framed(*packet) for packet in enumerate(CONVERSATION)))
    assert (error_numbers(whole), whole.count(b"\x02ab")) == ([], 2)
    seen = set()
    for seed in SEEDS[::4]:
        chance, packets = random.Random(seed), CONVERSATION.copy()
        victim = chance.choice([0, 4, 4, 6, chance.randrange(len(packets))])
        packets[victim] = damaged(chance, packets[victim], lambda c=chance: c.choice([*ODD_BYTES, c.randbytes(1)]))
        numbers = error_numbers(converse(server, b"".join(framed(*packet) for packet in enumerate(packets))))
        assert INTERNAL_ERROR not in numbers, f"seed {seed}"
        assert "panicked" not in server.log(), f"seed {seed}"
        seen.update(numbers)
    assert {1835, 1043} <= seen
    assert server.client().value("SELECT 1") == 1


@pytest.mark.parametrize(
    ("wire", "number"),
    [(b"\xff\xff\xff\x01", 1153), (b"\0\0\0\x01", 1835), (b"\x01\0\0\x07a", 1156), (b"GET / HTTP/1.1\r\n\r\n", 1153)],
)
def test_bad_framing_before_a_login(server, sql, wire, number):
    assert error_numbers(converse(server, wire)) == [number]
    assert sql.value("SELECT 1") == 1


@pytest.mark.parametrize("dialect", ["starrocks", "trino"])
def test_damaged_statements(server, sql, dialect):
    """They are prepared, so all are parsed and queries are bound, but none runs."""
    sql(f"SET sql_dialect = '{dialect}'")
    texts = "\n\n".join(file.read_text() for file in sorted((ROOT / "tests/slt").rglob("*.slt")))
    statements = re.findall(r"(?ms)^(?:statement|query) [^\n]*\n(.*?)(?:\n----|\n\n)", texts)
    # Binding a call of FILES() would read whatever path the damage left.
    corpus = [re.findall(r"'[^']*'|\w+|\S", text) for text in statements if "files" not in text.lower()]
    words = [token for tokens in corpus for token in tokens]
    assert len(corpus) > 500
    accepted = 0
    connection = sql.connection
    for seed in SEEDS:
        chance = random.Random(seed)
        tokens = damaged(chance, chance.choice(corpus), lambda c=chance: [c.choice(c.choice([words, ODD_TOKENS]))])
        text = " ".join(tokens)
        try:
            connection._execute_command(COMMAND.COM_STMT_PREPARE, text)
            handle, columns, parameters = struct.unpack("<x4sHH3x", connection._read_packet().get_all_data())
        except pymysql.MySQLError as error:
            number = error.args[0]
        else:
            for _ in range(columns + bool(columns) + parameters + bool(parameters)):
                connection._read_packet()
            connection._execute_command(COMMAND.COM_STMT_CLOSE, handle)
            accepted, number = accepted + 1, None
        assert number not in (INTERNAL_ERROR, 2006, 2013), f"seed {seed}: {text}"
    assert accepted > len(SEEDS) // 100


def test_damaged_commands_of_trinos_clients(server):
    commands = [
        "PREPARE p FROM SELECT ?",
        "EXECUTE IMMEDIATE 'SELECT ?, ?' USING DATE '2024-01-02', CAST(1 AS row(a array(integer)))",
        "DESCRIBE OUTPUT p",
        "SET SESSION query_max_run_time = '1h'",
        "SET TIME ZONE 'UTC'",
        "START TRANSACTION READ ONLY, ISOLATION LEVEL SERIALIZABLE",
        "SHOW FUNCTIONS LIKE 'a#_%' ESCAPE '#'",
        "SHOW COLUMNS FROM system.jdbc.types",
        "CALL system.runtime.kill_query(query_id => 'none', message => 'm')",
    ]
    corpus = [re.findall(r"'[^']*'|\w+|\S", text) for text in commands]
    words, outcomes = [token for tokens in corpus for token in tokens], set()
    for seed in SEEDS[::4]:
        chance = random.Random(seed)
        tokens = damaged(chance, chance.choice(corpus), lambda c=chance: [c.choice(c.choice([words, ODD_TOKENS]))])
        try:
            trino.dbapi.connect(server.host, server.http_port, "test").cursor().execute(
                " ".join(tokens) or ";"
            ).fetchall()
            outcomes.add("answered")
        except trino.exceptions.TrinoUserError:
            outcomes.add("refused")
    assert outcomes == {"answered", "refused"}
    assert "panicked" not in server.log()
