"""The extremes of each type, and tables for the tests of clients: one with every type, and two for an endless query."""

from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pymysql
import pytest

from harness.server import create_catalog_statement, directory_catalog

NUMBER_COUNT = 50_000
ENDLESS_QUERY = "SELECT max(a.n + b.n + c.n) FROM lake.db.numbers a, lake.db.numbers b, lake.db.numbers c"

# The first row of `kinds`. The second has id 2 and is otherwise NULL.
KINDS = {
    "id": (pa.int32(), 1),
    "flag": (pa.bool_(), True),
    "tiny": (pa.int8(), -128),
    "small": (pa.int16(), -32768),
    "big": (pa.int64(), 2**63 - 1),
    "single": (pa.float32(), 1.5),
    "wide": (pa.float64(), 0.1),
    "money": (pa.decimal128(30, 4), Decimal("-12345678901234567890123456.7800")),
    "born": (pa.date32(), date(1969, 12, 31)),
    "moment": (pa.timestamp("us"), datetime(2024, 2, 29, 1, 2, 3, 456789)),
    "words": (pa.string(), "naïve 🌊"),
    "raw": (pa.binary(), b"\x00\xff"),
    "items": (pa.list_(pa.int32()), [1, None]),
}

EXTREMES = {
    "id": pa.array([1, 2, 3, 4]),
    "flag": pa.array([True, False, None, True]),
    "i8": pa.array([-128, 127, None, 0], pa.int8()),
    "i16": pa.array([-32768, 32767, None, 0], pa.int16()),
    "i32": pa.array([-(2**31), 2**31 - 1, None, 0], pa.int32()),
    "i64": pa.array([-(2**63), 2**63 - 1, None, 0]),
    "f32": pa.array([-1.5, 1024.25, None, 0], pa.float32()),
    "f64": pa.array([-1e-300, 1.7976931348623157e308, None, 0.1]),
    "d9": pa.array([Decimal("-9999999.99"), Decimal("0.01"), None, 0], pa.decimal128(9, 2)),
    "d18": pa.array([Decimal("-0.000001"), Decimal("999999999999.999999"), None, 0], pa.decimal128(18, 6)),
    "d38": pa.array([Decimal("-" + "9" * 28 + "." + "9" * 10), Decimal("1.5"), None, 0], pa.decimal128(38, 10)),
    "words": pa.array(["", 'it\'s a "long" line\nwith \\, naïve 水 and 🚤' * 3, None, "NULL"]),
    "bytes": pa.array([b"", b"\x00\xff\xfe", None, b"abc"]),
    "born": pa.array([date(1, 1, 1), date(9999, 12, 31), None, date(1969, 12, 31)]),
}
# Writers round or cut the bounds in their statistics, and that must not hide the extreme rows.
EXTREME_CONDITIONS = [
    "i64 = 9223372036854775807",
    "f64 > 1e308",
    "d18 > 999999999999.999998",
    "d38 < -9999999999999999999999999999.9999999998",
    "words > 'it''s a \"long\" line'",
    "born = DATE '0001-01-01'",
    "flag IS NULL",
    "NOT flag",
]


def write_samples(warehouse):
    """Returns the statement that attaches them as `lake.db`."""
    kinds = {name: pa.array([value, 2 if name == "id" else None], type) for name, (type, value) in KINDS.items()}
    numbers = {"n": pa.array(range(NUMBER_COUNT), pa.int64())}
    for name, columns in {"kinds": kinds, "numbers": numbers, "few": {"n": numbers["n"][:10_000]}}.items():
        (warehouse / "db" / name).mkdir(parents=True)
        pq.write_table(pa.table(columns), warehouse / "db" / name / "data.parquet")
    return create_catalog_statement("lake", directory_catalog(warehouse.as_uri()))


def is_running_endless_query(sql):
    return ENDLESS_QUERY.partition("FROM")[0] in sql.text("SHOW PROCESSLIST")


def error_number(call, *arguments, **options):
    with pytest.raises(pymysql.MySQLError) as raised:
        call(*arguments, **options)
    return raised.value.args[0]
