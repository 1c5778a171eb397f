"""The real `hydrofoil serve` process, and a MySQL client for it."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pymysql

from harness.waiting import LOOPBACK, free_port, http_get, wait_until

Row = tuple[Any, ...]


def node_environment(token: str = "a token for tests and benchmarks") -> dict[str, str]:
    return os.environ | {"HYDROFOIL_CLUSTER_TOKEN": token}


class Client:
    def __init__(self, connection: "pymysql.Connection[Any]") -> None:
        self.connection = connection

    def __call__(self, statement: str, arguments: Sequence[object] | None = None) -> list[Row]:
        with self.connection.cursor() as cursor:
            cursor.execute(statement, arguments)
            return list(cursor.fetchall())

    def records(self, statement: str) -> list[dict[str, Any]]:
        with self.connection.cursor(pymysql.cursors.DictCursor) as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall())

    def value(self, statement: str) -> Any:
        [(value,)] = self(statement)
        return value

    def text(self, statement: str) -> str:
        """A plan or a listing, a row to a line."""
        return "\n".join("\t".join(map(str, row)) for row in self(statement))

    def error(self, statement: str) -> str:
        """The message of a statement that must fail and leave the connection usable."""
        try:
            rows = self(statement)
        except pymysql.MySQLError as error:
            self.connection.ping(reconnect=False)
            return str(error.args[1])
        raise AssertionError(f"expected an error from {statement}, got {rows[:10]}")

    def create_catalog(self, name: str, properties: Mapping[str, str]) -> None:
        self(create_catalog_statement(name, properties))

    def uses_view(self, query: str) -> bool:
        return "MaterializedView: true" in self.text(f"EXPLAIN {query}")

    def scan_counter(self, query: str, counter: str) -> int:
        """Runs the query, and sums a counter such as `files_read` over its scans."""
        plan = self.text(f"EXPLAIN ANALYZE {query}")
        counts = re.findall(rf"\b{counter}=([^,\]\n]+)", plan)
        assert counts, f"no {counter} in {plan}"
        return sum(map(int, counts))


class Server:
    """Keeps its data directory and its ports from one start to the next."""

    def __init__(self, binary: Path, directory: Path, config: str = "") -> None:
        self.binary = binary
        self.directory = directory
        self.config = config
        self.data_dir = directory / "data"
        self.host = LOOPBACK
        self.mysql_port = free_port()
        self.http_port = free_port()
        self.flight_port = free_port()
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "hydrofoil.toml").write_text(self.config)
        command = [str(self.binary), "serve", "--config", "hydrofoil.toml", "--data-dir", str(self.data_dir)]
        command += ["--mysql-port", str(self.mysql_port), "--http-port", str(self.http_port)]
        command += ["--flight-port", str(self.flight_port)]
        with (self.directory / "log").open("a") as log:
            process = subprocess.Popen(
                command, cwd=self.directory, env=node_environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.process = process
        try:
            wait_until(
                lambda: process.poll() is not None or http_get(self.http_port, "/api/health") is not None,
                "the server to start",
            )
        except BaseException:
            self.kill()
            raise
        if process.returncode is not None:
            raise RuntimeError(f"the server exited with status {process.returncode}:\n{self.log()}")

    def stop(self) -> int | None:
        """Sends SIGTERM, and returns the exit status."""
        return self._end(signal.SIGTERM)

    def kill(self) -> None:
        """kill -9"""
        self._end(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    def log(self) -> str:
        return (self.directory / "log").read_text()

    def memory_bytes(self, field: str) -> int:
        """A size in the process's status, such as `RssAnon` or the peak `VmHWM`."""
        assert self.process
        return int(Path(f"/proc/{self.process.pid}/status").read_text().partition(f"{field}:")[2].split()[0]) << 10

    def connect(self, **options: Any) -> "pymysql.Connection[Any]":
        """A PyMySQL connection, as root unless `options` say otherwise."""
        defaults = {"host": self.host, "port": self.mysql_port, "user": "root", "autocommit": True}
        connection: pymysql.Connection[Any] = pymysql.connect(**{**defaults, **options})
        return connection

    def client(self, **options: Any) -> Client:
        return Client(self.connect(**options))

    def _end(self, how: signal.Signals) -> int | None:
        if self.process is None:
            return None
        self.process.send_signal(how)
        return self.process.wait(60)


def create_catalog_statement(name: str, properties: Mapping[str, str]) -> str:
    return f"CREATE EXTERNAL CATALOG {name} {_properties_clause(properties)}"


def create_volume_statement(name: str, kind: str, location: str, properties: Mapping[str, str]) -> str:
    clause = _properties_clause(properties) if properties else ""
    return f"CREATE STORAGE VOLUME {name} TYPE = {kind} LOCATIONS = ({json.dumps(location)}) {clause}"


def directory_catalog(warehouse: str, catalog_type: str = "unified") -> dict[str, str]:
    return {"type": catalog_type, _metastore_type_key(catalog_type): "directory", "warehouse": warehouse}


def metastore_catalog(address: str, catalog_type: str = "unified") -> dict[str, str]:
    return {"type": catalog_type, _metastore_type_key(catalog_type): "hive", "hive.metastore.uris": address}


def _properties_clause(properties: Mapping[str, str]) -> str:
    pairs = (f"{json.dumps(key)} = {json.dumps(value, ensure_ascii=False)}" for key, value in properties.items())
    return f"PROPERTIES ({', '.join(pairs)})"


def _metastore_type_key(catalog_type: str) -> str:
    return {"unified": "unified.metastore.type", "iceberg": "iceberg.catalog.type"}.get(
        catalog_type, "hive.metastore.type"
    )
