"""Three TPC-H tables with a history of commits that is written once, and that can be wound to any point.

Spark changes `lineitem`, an Iceberg table, and delta-rs `orders`. Each change is to rows that no earlier one touched.
"""

import os
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import deltalake
import duckdb
from pyspark.sql import SparkSession

import copies
from common import progress
from harness.answers import Rows
from harness.spark import directory_spark
from harness.tpch import DemoLake

LINES = "iceberg.tpch.lineitem"
COMMIT_FILES = ("tpch/lineitem/metadata/*.metadata.json", "tpch/orders/_delta_log/*.json")
# The orders span 2,406 days, of which these are the last 1%.
LAST_DAYS = "o_orderdate > DATE '1998-08-02' - 24"


class Step(NamedTuple):
    """The tables after a change."""

    commits: list[Path]
    answers: dict[str, Rows]


class ChangingLake:
    """`changes` has the name of each change, and the queries that DuckDB answers after it."""

    def __init__(self, lake: DemoLake, changes: Sequence[tuple[str, Sequence[str]]]) -> None:
        self.warehouse = lake.directory / "changing"
        record = self.warehouse / ".steps"
        copies.build_once(self.warehouse, lambda: record.write_bytes(pickle.dumps(self._write(lake, changes))))
        self.steps: list[Step] = pickle.loads(record.read_bytes())

    def wind_to(self, step: int) -> None:
        """A commit takes effect when its file appears."""
        for commit in self.steps[-1].commits:
            if commit not in self.steps[step].commits:
                commit.unlink(missing_ok=True)
            elif not commit.exists():
                os.link(self._kept(commit), commit)

    def _kept(self, commit: Path) -> Path:
        return self.warehouse / f".{commit.name}"

    def _write(self, lake: DemoLake, changes: Sequence[tuple[str, Sequence[str]]]) -> list[Step]:
        steps = []
        with directory_spark(self.warehouse, is_hudi=False) as spark, lake.open_duckdb() as oracle:
            writer = _Writer(lake, self.warehouse / "tpch", spark, oracle)
            for change, queries in changes:
                progress(f"Writing the change {change}")
                writer.change(change)
                commits = sorted(file for pattern in COMMIT_FILES for file in self.warehouse.glob(pattern))
                commits = [commit for commit in commits if not commit.name.startswith(".")]
                steps.append(Step(commits, {query: oracle.execute(query).fetchall() for query in queries}))
        for commit in steps[-1].commits:
            os.link(commit, self._kept(commit))
        return steps


class _Writer:
    """Changes the lake's tables, and the same rows in DuckDB."""

    def __init__(self, lake: DemoLake, folder: Path, spark: SparkSession, oracle: duckdb.DuckDBPyConnection) -> None:
        self.folder = folder
        self.spark = spark
        self.oracle = oracle
        self.changes = 0
        [(self.last_key,)] = oracle.execute("SELECT max(o_orderkey) FROM orders").fetchall()
        for table in ["customer", "orders"]:
            (folder / table).mkdir(parents=True)
            copies.link(copies.plain_files(lake, table), folder / table)
        deltalake.convert_to_deltalake(folder / "orders")
        source = f"parquet.`{copies.copy(lake, 'plain') / 'lineitem'}`"
        spark.sql(f"CREATE TABLE {LINES} USING iceberg AS SELECT * FROM {source} WHERE false")
        spark.sql(f"CALL iceberg.system.add_files('tpch.lineitem', '{source}')")
        for table in ["orders", "lineitem"]:
            oracle.execute(f"ALTER VIEW {table} RENAME TO {table}_0; CREATE VIEW {table} AS FROM {table}_0")
        self.rows = {"orders": "FROM orders_0", "lineitem": "FROM lineitem_0"}

    def change(self, change: str) -> None:
        self.changes += 1
        first = 10 * self.changes * self.last_key // 100
        keys = f"BETWEEN {first} AND {first + self.last_key // 100}"
        if change == "append":
            self._append(LAST_DAYS, days_later=24)
        elif change in ("backdated", "unrefreshed"):
            self._append(f"o_orderkey {keys}", days_later=0)
        elif change != "unchanged":
            mode = "copy-on-write" if change.endswith("rewritten") else "merge-on-read"
            condition = f"l_orderkey {keys}" if change.startswith("range") else f"l_partkey % 100 = {self.changes}"
            self.spark.sql(f"ALTER TABLE {LINES} SET TBLPROPERTIES ('write.delete.mode' = '{mode}')")
            self.spark.sql(f"DELETE FROM {LINES} WHERE {condition}")
            self.rows["lineitem"] = f"FROM ({self.rows['lineitem']}) WHERE NOT ({condition})"
        for table, rows in self.rows.items():
            self.oracle.execute(f"CREATE OR REPLACE VIEW {table} AS {rows}")

    def _append(self, condition: str, days_later: int) -> None:
        """Copies the orders that meet the condition, and their lines, under new keys."""
        copied = f"SELECT o_orderkey FROM orders_0 WHERE {condition}"
        staged = {}
        for table, key, day in [("orders", "o_orderkey", "o_orderdate"), ("lineitem", "l_orderkey", "l_shipdate")]:
            moved = f"{key} + {self.changes * self.last_key} AS {key}, {day} + {days_later} AS {day}"
            new = f"SELECT * REPLACE ({moved}) FROM {table}_0 WHERE {key} IN ({copied}) ORDER BY {key}"
            staged[table] = self.folder.parent / f".{table}-{self.changes}" / "new.parquet"
            staged[table].parent.mkdir()
            self.oracle.execute(f"COPY ({new}) TO '{staged[table]}'")
            self.rows[table] = f"FROM ({self.rows[table]}) UNION ALL FROM '{staged[table]}'"
        orders = self.oracle.read_parquet(str(staged["orders"])).to_arrow_table()
        deltalake.write_deltalake(self.folder / "orders", orders, mode="append")
        self.spark.sql(f"INSERT INTO {LINES} SELECT * FROM parquet.`{staged['lineitem']}`")
