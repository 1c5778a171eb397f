"""Times each scalar function on a million rows beside DuckDB's counterpart, and lists the worst ratios first.

Each engine reads its own table, and counts the results that are not NULL. The counts must agree.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

from common import new_server, option_parser, print_conditions, print_table, progress, timed
from harness.answers import Rows, open_duckdb
from harness.server import directory_catalog

ROWS = """
    SELECT i * 7919 % 1000003 AS n, (i % 9 + 1)::INT AS k, (i % 99991 + 1) / 1e5 AS d,
        (i % 999983 / 100)::DECIMAL(12, 2) AS p, 'user ' || i || ',Region-' || i % 97 || ',x' AS s,
        (i % 100003)::VARCHAR AS digits, DATE '2000-01-01' + (i % 9001)::INT AS day,
        TIMESTAMP '2020-01-01' + to_seconds(i * 61) AS ts, strftime(ts, '%Y-%m-%d %H:%M:%S') AS stamp,
        [i % 7, i % 5, i % 3, i % 11] AS a, map(['a', 'b'], [i, i % 5]) AS m, encode(s) AS b,
        '{"id": ' || i || ', "tags": ["a", "b"], "user": {"name": "u' || i || '"}}' AS j
    FROM range(?) t (i)"""

# Each line is one of our expressions, and after `=>` DuckDB's if that is written differently.
CASES = Path(__file__).with_suffix(".txt")


def cases() -> list[tuple[str, str, str]]:
    found, dialect = [], ""
    for line in filter(None, CASES.read_text().splitlines()):
        if line.startswith("["):
            dialect = line.strip("[]")
        else:
            ours, _, theirs = line.partition(" => ")
            found.append((dialect, ours, theirs or ours))
    return found


def best(run: Callable[[str], Rows], expression: str, runs: int) -> tuple[float, object]:
    # For a count alone, DuckDB computes nothing if it can tell that no result is NULL.
    query = f"SELECT count(v), any_value(v) FROM (SELECT {expression} AS v FROM t) computed"
    seconds, rows = min((timed(run, query) for _ in range(runs)), key=lambda result: result[0])
    return seconds, rows[0][0]


def main(options: argparse.Namespace) -> None:
    options.data.mkdir(parents=True, exist_ok=True)
    duck, results = open_duckdb(), []
    duck.execute(f"CREATE TABLE t AS {ROWS}", [int(options.scale * 1e6)])
    with new_server(options) as server:
        folder = server.directory / "lake/data/t"
        folder.mkdir(parents=True)
        duck.table("t").write_parquet(str(folder / "0.parquet"))
        sql = server.client()
        sql.create_catalog("lake", directory_catalog((server.directory / "lake").as_uri()))
        for statement in ("CREATE DATABASE own", "USE own", "CREATE TABLE t AS SELECT * FROM lake.data.t"):
            sql(statement)
        for dialect, ours, theirs in cases():
            if options.only in ours:
                sql(f"SET sql_dialect = '{dialect}', time_zone = 'UTC'")
                seconds, count = best(sql, ours, options.runs + 1)
                duck_seconds, expected = best(lambda query: duck.execute(query).fetchall(), theirs, options.runs)
                if count != expected:
                    raise AssertionError(f"{ours} has {count} values, and in DuckDB {expected}")
                progress(f"{ours}: {seconds * 1e3:.1f} ms, DuckDB {duck_seconds * 1e3:.1f} ms")
                results.append((seconds / duck_seconds, dialect, ours, seconds, duck_seconds))
    print_conditions(options.scale, [f"DuckDB {duck.execute('SELECT version()').fetchall()[0][0]}"], "A million rows,")
    print(f"{sum(ratio > 2 for ratio, *_ in results)} of {len(results)} take over twice DuckDB's time.")
    rows = [
        [f"`{ours}`".replace("|", "\\|"), dialect, f"{seconds * 1e3:.1f}", f"{theirs * 1e3:.1f}", f"{ratio:.2f}"]
        for ratio, dialect, ours, seconds, theirs in sorted(results, reverse=True)
    ]
    print_table(["Expression", "Dialect", "Hydrofoil, ms", "DuckDB, ms", "Ratio"], rows)


if __name__ == "__main__":
    parser = option_parser(__doc__, ["hydrofoil"], scale=1)
    parser.add_argument("--runs", type=int, default=2, help="how often to run each; the fastest counts")
    parser.add_argument("--only", default="", help="only the expressions that hold this text")
    main(parser.parse_args())
