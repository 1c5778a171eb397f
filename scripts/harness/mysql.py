"""A MySQL or MariaDB server on a free loopback port, for the `jdbc` catalog to read."""

import getpass
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pymysql

from harness.server import Client
from harness.tools import tool
from harness.waiting import LOOPBACK, accepts_connections, free_port, wait_until

USER = "reader"
PASSWORD = "reader's secret"

# conda-forge has no MariaDB server, so it is tested only where the machine has one.
FLAVOURS = ["mysql", *(["mariadb"] if shutil.which("mariadbd") and shutil.which("mariadb-install-db") else [])]


@dataclass
class MysqlServer:
    flavour: str
    port: int
    # Signs the certificate of MySQL, which is for the loopback address. MariaDB runs without TLS.
    authority: Path

    def root(self, database: str | None = None) -> Client:
        return Client(pymysql.connect(host=LOOPBACK, port=self.port, user="root", database=database, autocommit=True))

    def catalog(self, options: str = "", port: int | None = None) -> dict[str, str]:
        uri = f"jdbc:{self.flavour}://{LOOPBACK}:{port or self.port}?{options}"
        return {"type": "jdbc", "user": USER, "password": PASSWORD, "jdbc_uri": uri}


@contextmanager
def mysql_server(flavour: str, home: Path, options: Sequence[str] = ()) -> Iterator[MysqlServer]:
    server = MysqlServer(flavour, free_port(), home / "authority.pem")
    shared = ["--no-defaults", f"--datadir={home / 'data'}", f"--user={getpass.getuser()}", "--innodb-doublewrite=0"]
    shared += ["--innodb-flush-log-at-trx-commit=0", "--performance-schema=OFF", "--skip-log-bin"]
    serve = [f"--bind-address={LOOPBACK}", f"--port={server.port}", "--socket=socket", "--log-output=TABLE"]
    if flavour == "mysql":
        program = str(tool("mysql-server") / "bin/mysqld")
        install = [program, *shared, "--initialize-insecure"]
        make_certificates(home, str(tool("mysql-server") / "bin/openssl"))
        serve += ["--mysqlx=OFF", f"--ssl-cert={home / 'server.pem'}", f"--ssl-key={home / 'server.key'}"]
    else:
        program = "mariadbd"
        install = ["mariadb-install-db", *shared, "--auth-root-authentication-method=normal", "--skip-test-db"]
        serve += ["--skip-ssl"]
    with (home / "log").open("w") as log:
        subprocess.run(install, stdout=log, stderr=log, check=True)
        process = subprocess.Popen(
            [program, *shared, *serve, *options], stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        wait_until(lambda: process.poll() is not None or accepts_connections(server.port), f"{flavour} to start", 300)
        if process.returncode is not None:
            raise RuntimeError(f"{flavour} exited with status {process.returncode}; see {home / 'log'}")
        root = server.root()
        root("CREATE USER %s IDENTIFIED BY %s", [USER, PASSWORD])
        root("GRANT SELECT ON *.* TO %s", [USER])
        yield server
    finally:
        process.kill()
        process.wait()


def make_certificates(home: Path, openssl: str) -> None:
    new = [openssl, "req", "-x509", "-newkey", "rsa:2048", "-noenc"]
    signed = ["-CA", "authority.pem", "-CAkey", "authority.key", "-addext", "basicConstraints=CA:FALSE"]
    for name, options in [("authority", []), ("server", [*signed, "-addext", f"subjectAltName=IP:{LOOPBACK}"])]:
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*new, *files, *options], cwd=home, check=True, capture_output=True)
