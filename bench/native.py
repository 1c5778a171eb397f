"""Copies Parquet files into tables of Hydrofoil's and DuckDB's own."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from common import progress, timed
from harness.answers import open_duckdb
from harness.server import Client, Server, directory_catalog


def own_database(server: Server, warehouse: Path) -> Client:
    """A client of the new database `own`, with the warehouse as the catalog `lake`."""
    sql = server.client()
    sql.create_catalog("lake", directory_catalog(warehouse.as_uri()))
    for statement in ("CREATE DATABASE own", "USE own", "SET query_timeout = 3600"):
        sql(statement)
    return sql


def copy_table(sql: Client, source: str, table: str, layout: str) -> None:
    seconds, _ = timed(sql, f"CREATE TABLE {table} {layout} AS SELECT * FROM {source}")
    progress(f"Hydrofoil loaded {table} in {seconds:.1f} s")


@contextmanager
def duckdb_database(options: argparse.Namespace) -> Iterator[duckdb.DuckDBPyConnection]:
    """Its current database is a new file."""
    with tempfile.TemporaryDirectory(dir=options.data) as scratch, open_duckdb() as connection:
        connection.execute(f"ATTACH '{scratch}/own.duckdb' AS own; USE own")
        yield connection
