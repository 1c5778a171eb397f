"""A Hive Metastore, an S3 server and Trino, on free loopback ports.

Each service keeps its data, its log and its process id in DIRECTORY/NAME, so several copies can run at once.
It starts empty every time.
"""

import base64
import json
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.sax.saxutils import escape

from harness.tools import tool
from harness.waiting import LOOPBACK, accepts_connections, free_port, http_get, wait_until

NAMES = ("metastore", "s3", "trino", "trino-first", "trino-second", "iceberg-rest", "glue", "azure")

S3_BUCKET = "lake"
S3_REGION = "us-east-1"
S3_ACCESS_KEY = "hydrofoil-test"
S3_SECRET_KEY = "hydrofoil-test-secret"

AZURE_ACCOUNT = "hydrofoil"
AZURE_KEY = base64.b64encode(b"hydrofoil-test-secret").decode()

START_SECONDS = 300


@dataclass
class Launch:
    command: list[str | Path]
    is_ready: Callable[[], object]
    environment: Mapping[str, str] = field(default_factory=dict)


class Services:
    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.trino_s3_endpoint: str | None = None
        # If set, `trino` only coordinates, and `trino-first` and `trino-second` are its workers, pinned to these cores.
        self.trino_cores: Sequence[int] = ()

    def __enter__(self) -> "Services":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def address(self, name: str) -> str:
        """The service's URL, once it answers. It is started if it is not running."""
        return f"{'thrift' if name.startswith('metastore') else 'http'}://{LOOPBACK}:{self.port(name)}"

    def port(self, name: str) -> int:
        if self.pid(name) is None:
            self._start(name)
        return int((self.directory / name / "port").read_text())

    def pid(self, name: str) -> int | None:
        home = self.directory / name
        try:
            pid = int((home / "pid").read_text())
            # Process ids are reused, but only our process works in this directory.
            return pid if Path(f"/proc/{pid}/cwd").readlink() == home else None
        except OSError:
            return None

    def stop(self, names: Iterable[str] = NAMES) -> None:
        for name in names:
            self._stop(name)

    def _stop(self, name: str) -> None:
        if pid := self.pid(name):
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: self.pid(name) is None, f"{name} to stop")

    def _start(self, name: str) -> None:
        home = self.directory / name
        if (home / "pid").exists():
            shutil.rmtree(home)
        home.mkdir(parents=True)
        (home / "pid").write_text("0")
        port = free_port()
        launch = getattr(self, f"_{name.replace('-', '_')}")(home, port)
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                launch.command,
                cwd=home,
                env={**os.environ, **launch.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        (home / "pid").write_text(str(process.pid))
        (home / "port").write_text(str(port))
        try:
            wait_until(lambda: process.poll() is not None or launch.is_ready(), f"{name} to start", START_SECONDS)
        except BaseException:
            process.kill()
            raise
        if process.returncode is not None:
            raise RuntimeError(f"{name} exited with status {process.returncode}; see {home / 'log'}")

    def _metastore(self, home: Path, port: int) -> Launch:
        settings = {
            "javax.jdo.option.ConnectionURL": f"jdbc:derby:{home}/derby;create=true",
            "datanucleus.schema.autoCreateAll": "true",
            "datanucleus.connectionPoolingType": "HikariCP",
            "hive.metastore.schema.verification": "false",
            "hive.metastore.disallow.incompatible.col.type.changes": "false",
            "hive.metastore.warehouse.dir": (home / "warehouse").as_uri(),
            "fs.s3.impl": "ImpliedDirectories",
            "fs.s3a.impl": "ImpliedDirectories",
        }
        write_hadoop_xml(home / "hive-site.xml", settings)
        write_log_settings(home)
        classes = f"{home}:{tool('metastore')}:{tool('python')}/spark-jars/*"
        options = ["-Xmx1g", "-XX:+UseSerialGC", "-Dderby.system.durability=test", "-Djava.net.preferIPv4Stack=true"]
        command: list[str | Path] = [tool("java") / "bin/java", *options, "-cp", classes, "LoopbackMetastore"]
        return Launch([*command, str(port)], lambda: accepts_connections(port))

    def _s3(self, home: Path, port: int) -> Launch:
        (home / "data" / S3_BUCKET).mkdir(parents=True)
        options = ["--address", f"{LOOPBACK}:{port}", "--certs-dir", "certs"]
        environment = {
            "MINIO_ROOT_USER": S3_ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": S3_SECRET_KEY,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        return Launch(
            [tool("s3") / "bin/minio", "server", *options, "data"],
            lambda: http_get(port, "/minio/health/cluster") is not None,
            environment,
        )

    def _iceberg_rest(self, home: Path, port: int) -> Launch:
        classes = f"{tool('iceberg-rest')}:{tool('iceberg-rest')}/*:{tool('python')}/spark-jars/*"
        options = ["-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true"]
        return Launch(
            [tool("java") / "bin/java", *options, "-cp", classes, "LoopbackRestCatalog", str(port)],
            lambda: http_get(port, "/v1/config") is not None,
        )

    def _glue(self, home: Path, port: int) -> Launch:
        return Launch(
            [tool("glue") / "bin/moto_server", "--host", LOOPBACK, "--port", str(port)],
            lambda: accepts_connections(port),
            {"AWS_EC2_METADATA_DISABLED": "true"},
        )

    def _azure(self, home: Path, port: int) -> Launch:
        options = ["--blobHost", LOOPBACK, "--blobPort", str(port), "--inMemoryPersistence", "--silent"]
        options += ["--disableTelemetry", "--skipApiVersionCheck"]
        return Launch(
            [tool("azure") / "bin/node", tool("azure") / "node_modules/.bin/azurite-blob", *options],
            lambda: accepts_connections(port),
            {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"},
        )

    def _trino_first(self, home: Path, port: int) -> Launch:
        return self._trino(home, port, self.trino_cores[0])

    def _trino_second(self, home: Path, port: int) -> Launch:
        return self._trino(home, port, self.trino_cores[1])

    def _trino(self, home: Path, port: int, core: int | None = None) -> Launch:
        """Its catalog `hive` reaches the metastore's Iceberg and Delta tables too."""
        trino = tool("trino") / "opt/trino-server"
        metastore = {"hive.metastore.uri": self.address("metastore")}
        catalogs = {
            "hive": {"hive.iceberg-catalog-name": "iceberg", "hive.delta-lake-catalog-name": "delta_lake"},
            "iceberg": {},
            "delta_lake": {},
        }
        if self.trino_s3_endpoint:
            keys = {"aws-access-key": S3_ACCESS_KEY, "aws-secret-key": S3_SECRET_KEY, "path-style-access": "true"}
            s3 = {"endpoint": self.trino_s3_endpoint, "region": S3_REGION, **keys}
            catalogs["hive"] |= {f"hive.s3.{key}": value for key, value in s3.items()}
        for name, settings in catalogs.items():
            _write_properties(
                home / f"etc/catalog/{name}.properties", {"connector.name": name, **metastore, **settings}
            )
        _write_properties(home / "etc/catalog/memory.properties", {"connector.name": "memory"})
        config = {
            "node.environment": "bench",
            "node.bind-ip": LOOPBACK,
            "node.internal-address": LOOPBACK,
            "http-server.http.port": str(port),
            "discovery.uri": f"http://{LOOPBACK}:{port}",
            "plugin.dir": "plugin",
        }
        if core is not None:
            config |= {"coordinator": "false", "discovery.uri": self.address("trino")}
        elif self.trino_cores:
            config["node-scheduler.include-coordinator"] = "false"
        _write_properties(home / "etc/config.properties", config)
        (home / "plugin").mkdir()
        for plugin in ("hive", "iceberg", "delta-lake", "memory"):
            (home / "plugin" / plugin).symlink_to(trino / "plugin" / plugin)
        # The options of Trino's deployment guide, with half of the machine's memory, or two thirds for two workers.
        pinning = [] if core is None else ["taskset", "--cpu-list", str(core)]
        options = [
            f"-XX:MaxRAMPercentage={33 if pinning else 10 if self.trino_cores else 50}",
            "-XX:+UseG1GC",
            "-XX:G1HeapRegionSize=32M",
            "-XX:+ExplicitGCInvokesConcurrent",
            "-XX:ReservedCodeCacheSize=512M",
            "-XX:PerMethodRecompilationCutoff=10000",
            "-XX:PerBytecodeRecompilationCutoff=10000",
            "-Djdk.nio.maxCachedBufferSize=2000000",
            "-Djava.net.preferIPv4Stack=true",
            "-Dconfig=etc/config.properties",
        ]
        return Launch(
            [*pinning, tool("java") / "bin/java", *options, "-cp", f"{trino}/lib/*", "io.trino.server.TrinoServer"],
            lambda: json.loads(http_get(port, "/v1/info") or "{}").get("starting") is False,
            {"AWS_EC2_METADATA_DISABLED": "true"},
        )


def write_hadoop_xml(path: Path, settings: Mapping[str, str]) -> None:
    entries = (f"<property><name>{k}</name><value>{escape(v)}</value></property>" for k, v in settings.items())
    path.write_text(f"<configuration>{''.join(entries)}</configuration>")


def write_log_settings(home: Path) -> None:
    logging = {
        "appender.console.type": "Console",
        "appender.console.name": "console",
        "rootLogger.level": "warn",
        "rootLogger.appenderRef.console.ref": "console",
    }
    _write_properties(home / "log4j2.properties", logging)


def _write_properties(path: Path, properties: Mapping[str, str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
