"""The TPC-H lake that `hydrofoil demo` writes, and its queries."""

import random
import re
import subprocess
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from harness.answers import open_duckdb
from harness.metastore import Metastore

DATABASE = "tpch"
ICEBERG_TABLES = ("lineitem", "partsupp")
DELTA_TABLES = ("orders", "part")
HIVE_TABLES = ("customer", "supplier", "nation", "region")
TABLES = (*ICEBERG_TABLES, *DELTA_TABLES, *HIVE_TABLES)
PARTITION_COLUMNS = {"customer": ["c_mktsegment"]}


def queries(scale: float) -> dict[int, str]:
    fraction = round(Decimal("0.0001") / Decimal(str(scale)), 10)
    text = Path(__file__).with_suffix(".sql").read_text().replace("{fraction}", f"{fraction:f}")
    return {int(number): query for number, query in re.findall(r"^-- Q(\d+)\n(.*?);", text, re.MULTILINE | re.DOTALL)}


def with_shuffled_tables(query: str, chance: random.Random) -> str:
    def shuffle(found: re.Match[str]) -> str:
        tables = found[1].split(", ")
        return f"from {', '.join(chance.sample(tables, len(tables)))}"

    return re.sub(r"from (\w[\w ]*(?:, [\w ]+)+)$", shuffle, query, flags=re.MULTILINE)


@dataclass
class DemoLake:
    directory: Path
    scale: float

    @classmethod
    def generate(cls, binary: Path, directory: Path, scale: float) -> "DemoLake":
        """The demo keeps a lake that is there already."""
        command = [str(binary), "demo", "--lake-only", "--scale", f"{scale:g}", "--dir", str(directory)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return cls(directory, scale)

    @property
    def warehouse(self) -> Path:
        return self.directory / "warehouse"

    def folder(self, table: str) -> Path:
        return self.warehouse / DATABASE / table

    def files(self, table: str) -> list[Path]:
        """Each table has a single commit, so every data file is live."""
        return sorted(self.folder(table).rglob("*.parquet"))

    def iceberg_metadata(self, table: str) -> str:
        return max(self.folder(table).glob("metadata/*.metadata.json")).as_uri()

    def open_duckdb(self) -> duckdb.DuckDBPyConnection:
        """Its tables are views of the Parquet files."""
        connection = open_duckdb()
        for table in TABLES:
            files = [str(file) for file in self.files(table)]
            connection.read_parquet(files, hive_partitioning=table in PARTITION_COLUMNS).create_view(table)
        return connection

    def register(self, metastore: Metastore) -> None:
        metastore.create_database(DATABASE, (self.warehouse / DATABASE).as_uri())
        for table in ICEBERG_TABLES:
            metastore.iceberg({}).register_table((DATABASE, table), self.iceberg_metadata(table))
        for table in DELTA_TABLES:
            metastore.create_delta_table(DATABASE, table, self.folder(table).as_uri())
        for table in HIVE_TABLES:
            keys = PARTITION_COLUMNS.get(table, [])
            schema = pa.schema([*pq.read_schema(self.files(table)[0]), *(pa.field(key, pa.string()) for key in keys)])
            metastore.create_hive_table(DATABASE, table, self.folder(table).as_uri(), schema, keys)
            for folder in self.folder(table).glob("*=*"):
                metastore.add_partition(DATABASE, table, [folder.name.partition("=")[2]], f"file://{folder}")
