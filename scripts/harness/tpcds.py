"""A TPC-DS lake of plain Parquet files, and its queries."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import duckdb

from harness.answers import open_duckdb
from harness.tools import tool

DATABASE = "tpcds"
SETTINGS = "SET sql_mode = 'ANSI_QUOTES,PIPES_AS_CONCAT'"
# As in StarRocks' dialect, NULL sorts first, which decides the rows that a LIMIT keeps, and a zero divisor gives NULL.
DUCKDB_SETTINGS = """
    SET default_null_order = 'nulls_first_on_asc_last_on_desc';
    SET ieee_floating_point_ops = false; SET error_on_division_by_zero = false"""


def queries() -> dict[int, str]:
    folder = tool("tpcds") / "queries"
    texts = {number: (folder / f"q{number}.sql").read_text().strip().removesuffix(";") for number in range(1, 100)}
    # The texts' formatter took this alias for a keyword in one place, and aliases keep their case.
    texts[49] = texts[49].replace("CATALOG", "catalog")
    # DuckDB divides decimals as floats, which ranks equal ratios apart.
    texts[49] = re.sub(r"\(cast\(sum.*\)\)(?= AS \w+_ratio)", r"round(\g<0>, 10)", texts[49])
    return texts


@dataclass
class Lake:
    warehouse: Path

    @classmethod
    def generate(cls, warehouse: Path, scale: float) -> "Lake":
        """A lake that is there already is kept."""
        if not (warehouse / DATABASE).exists():
            draft = warehouse / ".draft"
            shutil.rmtree(draft, ignore_errors=True)
            command = [str(tool("tpcds") / "bin/tpcgen-cli"), "tpcds", "parquet", "--quiet", "--parts", "1"]
            subprocess.run([*command, "--scale-factor", f"{scale:g}", "--output-dir", str(draft)], check=True)
            draft.rename(warehouse / DATABASE)
        return cls(warehouse)

    def folders(self) -> dict[str, Path]:
        return {folder.name: folder for folder in sorted((self.warehouse / DATABASE).iterdir())}

    def open_duckdb(self) -> duckdb.DuckDBPyConnection:
        connection = open_duckdb()
        connection.execute(DUCKDB_SETTINGS)
        for table, folder in self.folders().items():
            connection.read_parquet(f"{folder}/*.parquet").create_view(table)
        return connection
