"""A real PostgreSQL server, for the metadata of several coordinators."""

import os
import signal
import subprocess
import uuid
from pathlib import Path

from harness.tools import tool
from harness.waiting import LOOPBACK, free_port, wait_until

USER = "hydrofoil"
PASSWORD = "pg-secret-7f3a"

# PostgreSQL refuses to run as root. In a user namespace root has another id, and can still read its own files.
_NOT_ROOT = ["unshare", "--user", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []


class Postgres:
    """It offers TLS, under a certificate for loopback that `authority` has signed. `USER` is no superuser."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.port = free_port()
        self.authority = directory / "authority.pem"
        self.programs = tool("postgres") / "bin"

    def __enter__(self) -> "Postgres":
        (self.directory / "password").write_text(PASSWORD)
        options = ["--username=postgres", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"]
        self._run(*_NOT_ROOT, self.programs / "initdb", "--no-locale", *options, "data")
        self._make_certificates()
        self.start()
        self.sql("postgres", f"CREATE USER {USER} PASSWORD '{PASSWORD}'")
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        settings = [f"port={self.port}", f"listen_addresses={LOOPBACK}", "unix_socket_directories=", "ssl=on"]
        command = [*_NOT_ROOT, str(self.programs / "postgres"), "-D", "data", *(f"--{each}" for each in settings)]
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)
        is_ready = [str(self.programs / "pg_isready"), "--quiet", "--host", LOOPBACK, "--port", str(self.port)]
        wait_until(lambda: self.process.poll() is not None or subprocess.call(is_ready) == 0, "PostgreSQL to start")
        if self.process.returncode is not None:
            raise RuntimeError(f"PostgreSQL exited:\n{(self.directory / 'log').read_text()}")

    def stop(self) -> None:
        """As in a crash: the next start recovers from the log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)

    def signal(self, how: signal.Signals) -> None:
        """To the server and the process of each connection."""
        pid = self.process.pid
        os.kill(pid, how)
        children = subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True, text=True, check=False)
        for child in children.stdout.split():
            os.kill(int(child), how)

    def new_database(self, template: str = "template1") -> str:
        name = f"metadata_{uuid.uuid4().hex}"
        self.sql("postgres", f"CREATE DATABASE {name} OWNER {USER} TEMPLATE {template}")
        return name

    def url(self, database: str, parameters: str = "sslmode=disable", port: int | None = None) -> str:
        return f"postgres://{USER}@{LOOPBACK}:{port or self.port}/{database}?{parameters}"

    def sql(self, database: str, statement: str) -> str:
        """As the superuser. Gives a line for each row."""
        place = ["--host", LOOPBACK, "--port", str(self.port), "--username=postgres", "--dbname", database]
        return self._run(self.programs / "psql", "--no-psqlrc", "-At", *place, "--command", statement).strip()

    def _make_certificates(self) -> None:
        new = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        self._run(*new, "-subj", "/CN=authority", "-keyout", "authority.key", "-out", self.authority)
        signed = ["-CA", str(self.authority), "-CAkey", "authority.key", "-subj", "/CN=postgres"]
        extensions = ["-addext", f"subjectAltName=IP:{LOOPBACK}", "-addext", "basicConstraints=CA:FALSE"]
        self._run(*new, *signed, *extensions, "-keyout", "data/server.key", "-out", "data/server.crt")

    def _run(self, *command: str | Path) -> str:
        environment = os.environ | {"PGPASSWORD": PASSWORD}
        done = subprocess.run(command, cwd=self.directory, env=environment, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(f"{command} failed:\n{done.stderr}")
        return done.stdout
