"""Debezium's and Canal's change records. The encoded values follow Debezium's and Kafka Connect's documentation."""

import base64
import hashlib
import json
from datetime import date, datetime
from decimal import Decimal
from uuid import UUID

DEBEZIUM = {"format": "json", "envelope": "debezium"}
SHOP_TABLES = [
    "t (id INT, name STRING NOT NULL) PRIMARY KEY (id)",
    "typed (id INT, day DATE, at DATETIME, amount DECIMAL(10, 2), raw VARBINARY) PRIMARY KEY (id)",
]


def lines(*records):
    return "\n".join(map(json.dumps, records))


def unscaled(number):
    return base64.b64encode(number.to_bytes(number.bit_length() // 8 + 1, "big", signed=True)).decode()


def test_debeziums_operations(shop, load):
    def row(id, name="a"):
        return {"ID": id, "name": name}

    records = [
        *({"op": op, "before": None, "after": row(id)} for id, op in enumerate("rccc", 1)),
        {"payload": {"op": "u", "before": None, "after": row(1, "b")}},
        {"op": "d", "before": row(2, None), "after": None},
        None,
        {"schema": None, "payload": None},
        {"op": "u", "before": row(3), "after": row(30)},
    ]
    load.ok("t", lines(*records), **DEBEZIUM)
    for record, cause in [
        ({"op": "t"}, "truncated"),
        (row(5), 'no "op"'),
        ({"op": "d"}, '"before"'),
        ({"op": "u", "after": row(1, "__debezium_unavailable_value")}, "REPLICA IDENTITY"),
    ]:
        assert cause in load.error("t", lines(record), **DEBEZIUM)
    assert shop("SELECT * FROM t ORDER BY id") == [(1, "b"), (4, "a"), (30, "a")]


def test_a_schema_names_the_encodings(shop, load):
    def record(id, **fields):
        described = [{"field": "id", "type": "int32"}, *({"field": name, **kind} for name, (kind, _) in fields.items())]
        schema = {"type": "struct", "fields": [{"field": image, "fields": described} for image in ("before", "after")]}
        return {
            "schema": schema,
            "payload": {"op": "c", "after": {"id": id} | {name: value for name, (_, value) in fields.items()}},
        }

    def time(name):
        return {"type": "int64", "name": f"io.debezium.time.{name}"}

    fixed = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "3"}}
    variable = {"type": "struct", "name": "io.debezium.data.VariableScaleDecimal"}
    records = [
        record(
            1,
            day=(time("Date"), 17702),
            at=(time("Timestamp"), 1529507596945),
            amount=(fixed, unscaled(-12340)),
            raw=({"type": "bytes"}, "/wA="),
        ),
        record(
            2,
            day=(time("Date"), -1),
            at=(time("MicroTimestamp"), -1),
            amount=(variable, {"scale": 1, "value": unscaled(128)}),
        ),
        record(3, at=(time("ZonedTimestamp"), "2018-06-20T13:37:03Z"), amount=(fixed, 1.5)),
        record(4, at=(time("NanoTimestamp"), 1529507596945104000), amount=(fixed, unscaled(-50))),
    ]
    load.ok("typed", lines(*records), timezone="America/Los_Angeles", **DEBEZIUM)
    assert shop("SELECT * FROM typed ORDER BY id") == [
        (1, date(2018, 6, 20), datetime(2018, 6, 20, 15, 13, 16, 945000), Decimal("-12.34"), b"\xff\0"),
        (2, date(1969, 12, 31), datetime(1969, 12, 31, 23, 59, 59, 999999), Decimal("12.8"), None),
        (3, None, datetime(2018, 6, 20, 6, 37, 3), Decimal("1.5"), None),
        (4, None, datetime(2018, 6, 20, 15, 13, 16, 945104), Decimal("-0.05"), None),
    ]


def test_bits_and_instants_are_decoded_for_expressions_too(shop, load):
    fields = [
        {"field": "amount", "type": "bytes", "name": "io.debezium.data.Bits"},
        {"field": "instant", "type": "string", "name": "io.debezium.time.ZonedTimestamp"},
    ]
    after = {"id": 1, "amount": base64.b64encode(b"12").decode(), "instant": "2018-06-20T23:00:00Z"}
    record = {"schema": {"fields": [{"field": "after", "fields": fields}]}, "payload": {"op": "c", "after": after}}
    columns = "id, amount, instant, day = date(instant)"
    load.ok("typed", lines(record), columns=columns, timezone="Asia/Shanghai", **DEBEZIUM)
    assert shop("SELECT amount, day FROM typed") == [(0x3231, date(2018, 6, 21))]


def test_no_form_of_an_unavailable_value_replaces_a_real_one(shop, load):
    text = "__debezium_unavailable_value"
    raw = text.encode()
    as_uuid = str(UUID(bytes=hashlib.md5(raw).digest(), version=3))
    items = [[text], [base64.b64encode(raw).decode()], [as_uuid], list(raw), list(map(float, raw))]
    for value in [*items, {text: text}, json.dumps({text: text})]:
        record = {"op": "u", "after": {"id": 1, "name": value}}
        assert "REPLICA IDENTITY" in load.error("t", lines(record), **DEBEZIUM)
    for value in ["", [], [95, 95], f"what is {text}"]:
        load.ok("t", lines({"op": "u", "after": {"id": 1, "name": value}}), **DEBEZIUM)


def test_without_a_schema_no_encoding_is_guessed(shop, load):
    body = lines({"op": "c", "after": {"id": 1, "day": 17702, "at": 1529507596945, "amount": unscaled(1234)}})
    assert "debezium_time_unit" in load.error("typed", body, **DEBEZIUM)
    assert "debezium_decimals" in load.error("typed", body, debezium_time_unit="ms", **DEBEZIUM)
    load.ok("typed", body, debezium_time_unit="ms", debezium_decimals="precise", **DEBEZIUM)
    assert shop("SELECT * FROM typed") == [
        (1, date(2018, 6, 20), datetime(2018, 6, 20, 15, 13, 16, 945000), Decimal("12.34"), None)
    ]


def test_canals_operations(shop, load):
    def record(kind, *rows, old=None):
        return {"type": kind, "isDdl": False, "data": [{"id": str(id), "name": name} for id, name in rows], "old": old}

    records = [
        record("INSERT", (1, "a"), (2, "a"), (3, "a")),
        {"type": "ALTER", "isDdl": True, "data": None, "sql": "ALTER TABLE t COMMENT 'x'"},
        record("UPDATE", (1, "b"), (20, "a"), old=[{"name": "a"}, {"id": "2"}]),
        record("DELETE", (3, "a")),
        # UPDATE t SET id = id + 1 ORDER BY id DESC
        record("INSERT", (5, "five"), (6, "six")),
        record("UPDATE", (7, "six"), (6, "five"), old=[{"id": "6"}, {"id": "5"}]),
    ]
    canal = {"format": "json", "envelope": "canal", "canal_tables": "t"}
    load.ok("t", lines(*records), **canal)
    assert "truncated" in load.error("t", lines({"type": "TRUNCATE", "isDdl": True}), **canal)
    assert shop("SELECT * FROM t ORDER BY id") == [(1, "b"), (6, "five"), (7, "six"), (20, "a")]


def test_canals_other_tables_can_be_left_out(shop, load):
    def record(kind, database, table, **row):
        return {"type": kind, "isDdl": kind == "TRUNCATE", "database": database, "table": table, "data": [row]}

    body = lines(
        record("INSERT", "shop", "Orders", id="1", name="a"),
        record("INSERT", "any", "old_orders", id="2", name="b"),
        record("DELETE", "shop", "users", id="1"),
        record("DELETE", "test", "orders", id="2"),
        record("INSERT", "shop", "logs", line="x"),
        record("TRUNCATE", "shop", "logs"),
    )
    reply = load.ok("t", body, format="json", envelope="canal", canal_tables="shop.orders, old_orders")
    assert (shop("SELECT * FROM t ORDER BY id"), reply["NumberUnselectedRows"]) == ([(1, "a"), (2, "b")], 4)
    assert "canal_tables" in load.error("t", body, format="json", envelope="canal")
    assert "is for Canal" in load.error("t", body, canal_tables="orders", **DEBEZIUM)
