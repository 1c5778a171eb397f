"""Compares Hydrofoil with what record.py recorded. Run it with scripts/ on PYTHONPATH."""

import argparse
import base64
import collections
import json
import math
import re
import struct
import tempfile
from pathlib import Path

from cases import TABLE
from harness.server import Server, directory_catalog
from harness.tools import ROOT, hydrofoil_binary
from record import RECORDINGS, WAREHOUSE, ask_over_mysql_protocol

FLOATS = {"NaN": "nan", "Infinity": "inf", "-Infinity": "-inf"}


def parts(type_name):
    """The types inside an array, a map or a row, each with its name if it has one."""
    found, depth = [""], 0
    for character in type_name[type_name.index("(") + 1 : -1]:
        depth += (character == "(") - (character == ")")
        found[-1:] = [found[-1], ""] if character == "," and not depth else [found[-1] + character]
    return [re.fullmatch(r'(?:("[^"]*"|(?!interval)\w+) (?!with))?(.*)', part.strip()).groups() for part in found]


def shown(value, kind, is_inner=False):
    """One of Trino's values, as the MySQL protocol has it."""
    if value is None:
        return "null" if is_inner else None
    if kind.startswith("array"):
        return f"[{','.join(shown(item, parts(kind)[0][1], True) for item in value)}]"
    if kind.startswith("map"):
        (_, key), (_, item) = parts(kind)
        return "{" + ",".join(f"{shown(k, key, True)}:{shown(v, item, True)}" for k, v in value.items()) + "}"
    if kind.startswith("row"):
        fields = enumerate(zip(value, parts(kind), strict=True))
        names = (((name or f"field{at}").strip('"'), shown(item, inner, True)) for at, (item, (name, inner)) in fields)
        return "{" + ",".join(f'"{name}":{item}' for name, item in names) + "}"
    if kind in ("double", "real"):
        return FLOATS.get(value) or repr(float(value)).removesuffix(".0")
    if re.match(r"boolean|\w*int$|integer|decimal", kind):
        return str(int(value) if kind == "boolean" else value)
    if kind == "varbinary":
        value = base64.b64decode(value).decode("latin-1")
    if kind.startswith("time"):
        clock, fraction = re.match(r"(.*?\d\d:\d\d:\d\d)\.?(\d*)", value).groups()
        value = f"{clock}.{fraction:0<6}" if fraction.strip("0") else clock
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"' if is_inner else value


def same_value(ours, theirs, kind):
    if ours == theirs or ours is None or theirs is None:
        return ours == theirs
    if kind == "real":
        return struct.pack("f", float(ours)) == struct.pack("f", float(theirs))
    # Libraries differ in the last digit of a function, and a sum depends on the order of its terms.
    if kind == "double":
        return float(ours) != 0 and math.isclose(float(ours), float(theirs), rel_tol=1e-12)
    return kind.startswith("map") and sorted(ours[1:-1].split(",")) == sorted(theirs[1:-1].split(","))


class Comparison:
    def __init__(self, connection, is_trino):
        self.connection, self.is_trino = connection, is_trino

    def ask(self, text):
        return ask_over_mysql_protocol(self.connection, text)

    def types(self, case):
        if self.is_trino:
            return [
                re.sub(r"(\d), (\d)", r"\1,\2", kind)
                .replace("INTERVAL DAY TO SECOND", "interval day to second")
                .replace("INTERVAL YEAR TO MONTH", "interval year to month")
                for kind in case["types"]
            ]
        # MySQL's codes for FLOAT and DOUBLE.
        return ["double" if code in (4, 5) else "other" for code in case["types"]]

    def expected(self, case):
        if not self.is_trino:
            return case["rows"]
        return [[shown(*pair) for pair in zip(row, self.types(case), strict=True)] for row in case["rows"]]

    def verdict(self, case):
        """How our answer compares, and our answer."""
        text = statement(case)
        ours = self.ask(text)
        if "error" in ours:
            return ("agrees" if "error" in case else "refused"), ours["error"]
        if "error" in case:
            return "answered", ours["rows"]
        kinds, rows = self.types(case), [self.expected(case), ours["rows"]]
        if not is_ordered(text):
            rows = [sorted(side, key=str) for side in rows]
        pairs = (zip(*pair, kinds, strict=True) for pair in zip(rows[1], rows[0], strict=True))
        if len(rows[0]) != len(rows[1]) or not all(same_value(*values) for pair in pairs for values in pair):
            return "differs", ours["rows"]
        if self.is_trino and list(ours["names"]) != case.get("names", list(ours["names"])):
            return "differs", ours["names"]
        if self.is_trino and (own := self.ask(type_query(case))) and own.get("rows") != [kinds]:
            return "differs", own.get("rows", own)
        return "agrees", "exactly" if rows[0] == rows[1] else "nearly"


def statement(case):
    text = case.get("query") or f"SELECT {case['expression']}"
    return f"WITH {TABLE} {text}" if re.search(r"\bFROM t\b", text, re.IGNORECASE) else text


def is_ordered(text):
    return re.search(r"ORDER BY [^()]*$", text) is not None


def follows_row_order(comparison, case):
    """The last digit of an aggregate of floats does, and so does the order of a map's entries."""
    is_of_table = "error" not in case and statement(case).startswith("WITH")
    return is_of_table and any(re.match("double|real|map", kind) for kind in comparison.types(case))


def type_query(case):
    if "expression" in case:
        return f"SELECT typeof({case['expression']})"
    names = [f"c{at}" for at in range(len(case["types"]))]
    types = ", ".join(f"typeof({name})" for name in names)
    return f"SELECT {types} FROM (SELECT 1) one LEFT JOIN ({statement(case)}) q ({', '.join(names)}) ON false"


def slt_records(comparison, cases):
    """Expressions go into one record, with a type wherever it changes."""
    items, values, last_type = [], [], None
    for case in cases:
        text = case.get("query") or f"SELECT {case['expression']}"
        if "error" in case:
            yield f"query error\n{text}"
            continue
        rows = [[{None: "NULL", "": "(empty)"}.get(value, value) for value in row] for row in comparison.expected(case)]
        is_plain = all(value.isprintable() and value.strip() for row in rows for value in row)
        if not is_plain or ("varbinary" in str(case["types"]) and not str(rows).isascii()):
            continue
        if "query" in case:
            lines = map(" ".join, rows if is_ordered(text) else sorted(rows))
            yield "\n".join([f"query T{'' if is_ordered(text) else ' rowsort'}", text, "----", *lines])
            continue
        items, values = [*items, case["expression"]], values + rows[0]
        if comparison.is_trino and last_type != (last_type := comparison.types(case)[0]):
            items, values = [*items, f"typeof({case['expression']})"], [*values, last_type]
    if items:
        yield f"query T\nSELECT {', '.join(items)}\n----\n{' '.join(values)}"


def run(server, name, writes_slt):
    client, is_trino = server.client(), name != "mysql"
    if name == "trino_tpc":
        client.create_catalog("lake", directory_catalog(WAREHOUSE.as_uri()))
    settings = f"SET time_zone = 'UTC', sql_dialect = '{'trino' if is_trino else 'starrocks'}'"
    client(settings)
    comparison, counts, records = Comparison(client.connection, is_trino), collections.Counter(), []
    for group in json.loads((RECORDINGS / f"{name}.json").read_text()):
        kept = []
        for case in group:
            if "database" in case:
                client(f"USE lake.{case['database']}")
            verdict, ours = comparison.verdict(case)
            counts[verdict] += 1
            if verdict != "agrees":
                theirs = case.get("error") or (comparison.types(case), comparison.expected(case))
                print(f"{verdict}: {case.get('query') or case['expression']:.300}\n  {ours!s:.250}\n  {theirs!s:.250}")
            elif ours != "nearly" and not follows_row_order(comparison, case):
                kept.append(case)
        records += slt_records(comparison, kept)
    print(f"{name}: {counts.total()} cases, {dict(counts)}, {counts['agrees'] / counts.total():.2%} agree")
    if writes_slt and name != "trino_tpc":
        setup = [settings, "CREATE DATABASE answers", "USE answers", f"CREATE VIEW t AS WITH {TABLE} SELECT * FROM t"]
        header = f"# The answers of the real server to tests/dialects/{name}.cases. Written by compare.py."
        text = "\n\n".join([header, *(f"statement ok\n{step}" for step in setup), *records])
        (ROOT / f"tests/slt/dialects/{name}.slt").write_text(text + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+", choices=["trino", "trino_tpc", "mysql"])
    parser.add_argument("--write", action="store_true", help="keep the agreed answers in tests/slt/dialects")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server(hydrofoil_binary("debug"), Path(folder)) as running:
        for recording in arguments.recordings:
            run(running, recording, arguments.write)
