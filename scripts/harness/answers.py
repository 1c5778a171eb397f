"""DuckDB, and the comparison of one engine's rows with another's."""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import duckdb

Rows = Sequence[Sequence[Any]]


def open_duckdb() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def assert_same_rows(actual: Rows, expected: Rows, what: str, *, ordered: bool = False) -> None:
    """Values must be equal, except where an engine has computed in floating point."""
    if not ordered:
        actual, expected = sorted(actual, key=_sort_key), sorted(expected, key=_sort_key)
    if len(actual) != len(expected):
        raise AssertionError(f"{what}\n{len(actual)} rows: {actual[:10]}\nexpected {len(expected)}: {expected[:10]}")
    for number, (row, wanted) in enumerate(zip(actual, expected, strict=True), start=1):
        if len(row) != len(wanted) or not all(map(_same_value, row, wanted)):
            raise AssertionError(f"{what}\nrow {number}: {row}\nexpected: {wanted}")


def _sort_key(row: Sequence[Any]) -> list[tuple[bool, Any]]:
    return [(value is not None, value) for value in row]


def _same_value(actual: Any, expected: Any) -> bool:
    if not isinstance(actual, float | Decimal) or not isinstance(expected, float):
        return bool(actual == expected)
    # DuckDB divides decimals as doubles. Other engines round the quotient to at least six places.
    # With round() to fewer, a double just below a tie goes down, where the exact quotient goes up.
    rounding = max(1e-6, 1.001 * 10.0 ** int(actual.as_tuple().exponent)) if isinstance(actual, Decimal) else 0
    return math.isclose(actual, expected, rel_tol=1e-9, abs_tol=rounding)
