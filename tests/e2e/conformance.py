"""What Spark's tables must do, in every format. DuckDB's answers come from the rows that Spark was given.

A module with a Spark session subclasses the suite, and has the fixtures `form`, `write`, `sql` and `folder`.
"""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.orc
import pyarrow.parquet as pq

from harness.answers import assert_same_rows, open_duckdb
from samples import EXTREME_CONDITIONS, EXTREMES

POINT = pa.struct({"PosX": pa.int64(), "label": pa.string()})
NESTED = {
    "Tags": pa.array([[1, None, 3], [], None, [4]]),
    "attributes": pa.array([{"a": 1, "b": None}, {}, None, {"c": 2}], pa.map_(pa.string(), pa.int64())),
    "Point": pa.array([{"PosX": 1, "label": 'say "hi"'}, {"PosX": None, "label": None}, None, {"PosX": 2}], POINT),
    "route": pa.array([[{"PosX": 5, "label": "x"}, None], [], None, [{"label": "y"}]], pa.list_(POINT)),
}
# Avro has milliseconds in Hive.
SEEN = [
    datetime(1969, 12, 31, 23, 59, 58, 1000),
    datetime(9999, 12, 31, 23, 59, 59, 999000),
    None,
    datetime(2024, 3, 10),
]
KINDS = pa.table(
    EXTREMES
    | NESTED
    | {
        "seen": pa.array([time and time.replace(tzinfo=UTC) for time in SEEN], pa.timestamp("us", "UTC")),
        "region": ["a/b 50%", "k=v:1+2", None, "west"],
    }
)


@dataclass(frozen=True)
class Form:
    """A format, with one of its ways to store rows and deletes."""

    name: str
    clauses: str
    # The columns of KINDS that it cannot hold.
    lacks: tuple[str, ...] = ()
    # A directory catalog has no schema for Hive's files but their own.
    catalogs: tuple[str, ...] = ("lake", "files")
    has_statistics: bool = True
    # Hive reads such a partition by the columns that it was made with.
    fixes_partition_columns: bool = False
    # What rewrites the table `{}` and changes no row: once without deletes, and then with them.
    compaction: str = ""
    purges: tuple[str, ...] = ()
    # Takes Spark's name for the table and the ids, in place of a DELETE. Such a table has no partitions.
    delete: Callable[[str, list[int]], None] | None = None


class Table:
    def __init__(self, purpose, form, write, sql, folder):
        self.form, self.write, self.sql = form, write, sql
        self.name = f"{purpose}_{form.name}"
        self.folder = folder / self.name
        self.path = f"{folder.name}.{self.name}"
        self.in_spark = f"iceberg.{self.path}" if "iceberg" in form.clauses else self.path
        self.rows = None

    def create(self, rows, partition_by):
        partitioning = f"PARTITIONED BY ({partition_by})" if partition_by else ""
        self.write(f"CREATE TABLE {self.in_spark} {self.form.clauses} {partitioning} AS {self._source(rows)}")
        self.rows = rows

    def append(self, rows):
        self.write(f"INSERT INTO {self.in_spark} BY NAME {self._source(rows)}")
        self.rows = pa.concat_tables([self.rows, rows], promote_options="default")

    def _source(self, rows):
        file = self.folder.parents[2] / f"{self.name}_{len(self.rows or [])}.parquet"
        pq.write_table(rows, file)
        return f"SELECT * FROM parquet.`{file}`"

    def expected(self, query):
        with open_duckdb() as duckdb:
            duckdb.register("t", self.rows)
            return duckdb.execute(query.format("t")).fetchall()

    def check(self, *queries):
        """Each query reads `{}`."""
        for query in queries:
            expected = self.expected(query)
            for catalog in self.form.catalogs:
                ours = query.format(f"{catalog}.{self.path}")
                assert_same_rows(self.sql(ours), expected, ours, ordered="ORDER BY" in query)

    def version(self):
        if commits := sorted(self.folder.glob("_delta_log/*.json")):
            return int(commits[-1].stem)
        if files := sorted(self.folder.glob("metadata/*.metadata.json")):
            return json.loads(files[-1].read_text())["current-snapshot-id"]
        return max(re.match(r"\d+", file.name)[0] for file in self.folder.glob(".hoodie/timeline/*commit"))

    def changes(self, version):
        changes = self.sql.records(f"SHOW CHANGES FROM lake.{self.path} FOR VERSION AS OF {version}")
        return sorted(changes, key=lambda change: (change["File"], change["Change"]))


class KeepsValues:
    def test_types_nulls_and_nested_data_survive_a_schema_change(self, form, write, sql, folder):
        table = Table("kinds", form, write, sql, folder)
        rows = KINDS.drop_columns(list(form.lacks))
        table.create(rows, "region")
        write(f"ALTER TABLE {table.in_spark} ADD COLUMNS (note STRING)")
        later = rows.set_column(0, "id", pc.add(rows["id"], 10)).append_column("note", [["a", None, "c", "d"]])
        if form.fixes_partition_columns:
            later = later.drop_columns("region").append_column("region", [["east"] * len(later)])
        table.append(later)

        scalars = [name for name in table.rows.column_names if name not in {*NESTED, "seen"}]
        table.check(
            f"SELECT {', '.join(scalars)}, CAST(seen AS DATETIME) FROM {{}} ORDER BY id",
            f"SELECT {', '.join(f'count({name})' for name in table.rows.column_names)}, count(*) FROM {{}}",
            "SELECT id, TAGS[1], tags[2], attributes['a'], point.posx, Point.LABEL, route[1].posx FROM {}",
        )
        nested = f"SELECT {', '.join(NESTED)} FROM {{}} ORDER BY id"
        shown = [[text and json.loads(text.lower()) for text in row] for row in sql(nested.format(table.name))]
        assert shown == json.loads(json.dumps(table.expected(nested)).lower())

        conditions = [text for text in EXTREME_CONDITIONS if not text.startswith(form.lacks)]
        conditions += ["seen > '9999-12-31 23:59:59.998'", "point.posx = 1 OR tags IS NULL", "note IS NULL"]
        conditions += ["note = 'c'", "region = 'a/b 50%'", "region <> 'k=v:1+2'", "region IS NULL"]
        table.check(*(f"SELECT id FROM {{}} WHERE {condition}" for condition in conditions))

        def read(condition, counter):
            return sql.scan_counter(f"SELECT i64 FROM {table.name} WHERE {condition}", counter)

        assert read("region = 'west'", "files_read") < read("true", "files_read")
        assert read("id > 20", "row_groups_read") == 0 or not form.has_statistics


class FollowsChanges:
    # Enough for several batches and row groups.
    size = 40000

    def test_deletes_and_compactions(self, form, write, sql, folder):
        table = Table("numbers", form, write, sql, folder)
        size, gap = self.size, range(self.size * 2 // 5, self.size * 33 // 40)
        condition = f"id < 5 OR id > {size + 90} OR id % 101 = 0 OR id BETWEEN {gap[0]} AND {gap[-1]}"
        deleted = {id for id in range(size + 100) if id < 5 or id > size + 90 or id % 101 == 0 or id in gap}
        versions = {}

        def ids_in(change):
            file = change["File"].removeprefix("file://")
            ids = (pyarrow.orc if file.endswith(".orc") else pq).read_table(file, columns=["id"])["id"].to_pylist()
            return [id for id in ids if id not in deleted] if change["DeleteFiles"] or change["LogBlocks"] else ids

        def note_version():
            """Asserts the bag law from each earlier version."""
            now = Counter(table.rows["id"].to_pylist())
            for version, earlier in versions.items():
                sides = {"added": earlier.copy(), "removed": now.copy()}
                for change in table.changes(version):
                    sides[change["Change"]].update(ids_in(change))
                assert sides["added"] == sides["removed"], version
            versions[table.version()] = now

        def compact(statement):
            before = table.version()
            write(statement.format(table.path))
            assert table.version() != before, statement
            assert table.changes(before) == [], statement
            note_version()

        table.create(numbers(0, size), None if form.delete else "part")
        note_version()
        [first] = versions
        table.append(numbers(size, size + 100))
        note_version()
        appended = table.changes(first)
        assert {change["Change"] for change in appended} == {"added"}
        compact(form.compaction)
        assert table.changes(first) == appended

        if form.delete:
            form.delete(table.in_spark, sorted(deleted))
        else:
            write(f"DELETE FROM {table.in_spark} WHERE {condition}")
        table.rows = table.rows.filter(~pc.field("id").isin(deleted))
        merged = [change for change in table.changes(first) if change["DeleteFiles"] or change["LogBlocks"]]
        assert bool(merged) == bool(form.purges)
        note_version()
        table.check(
            "SELECT count(*) FROM {}",
            "SELECT min(id), max(id), sum(id), count(DISTINCT name) FROM {}",
            "SELECT id, name FROM {} ORDER BY id LIMIT 4",
            "SELECT id FROM {} ORDER BY id DESC LIMIT 4",
            f"SELECT name FROM {{}} WHERE part = 1 AND id BETWEEN {gap.stop - 10} AND {gap.stop + 140}",
        )
        half = f"SELECT id FROM {table.name} LIMIT {size // 2}"
        assert sql.value(f"SELECT count(*) FROM ({half}) t WHERE id % 101 <> 0") == size // 2
        assert sql(f"SELECT id FROM {table.name} WHERE id < 6 LIMIT 1") == [(5,)]

        for statement in form.purges:
            compact(statement)
        table.check("SELECT count(*), sum(id) FROM {}")
        for version, ids in versions.items():
            assert sql(f"SELECT count(*), sum(id) FROM {table.name} FOR VERSION AS OF {version}") == [
                (len(ids), sum(ids))
            ]


def numbers(start, end):
    ids = range(start, end)
    return pa.table({"id": ids, "name": [f"n{id}" for id in ids], "part": [id % 2 for id in ids]})
