"""Kafka in KRaft mode, on free loopback ports. `kafka` is a controller and broker 1, and `kafka2` is broker 2."""

import json
import subprocess
from collections.abc import Iterable
from pathlib import Path

from harness.mysql import make_certificates
from harness.services import Launch, Services
from harness.tools import tool
from harness.waiting import LOOPBACK, free_port

NAMES = ("kafka2", "kafka")

USER = "reader"
PASSWORD = "kafka-test-secret"
CLUSTER_ID = "aHlkcm9mb2lsLXRlc3RzLQ"
SECURE_LISTENERS = ("SSL", "SASL_PLAINTEXT", "SASL_SSL")


class KafkaServices(Services):
    def stop(self, names: Iterable[str] = NAMES) -> None:
        super().stop(names)

    def broker(self, listener: str = "PLAINTEXT") -> str:
        """Only broker 1 has the secure listeners. SSL asks for a client's certificate, and takes the broker's own."""
        self.port("kafka")
        return f"{LOOPBACK}:{json.loads((self.directory / 'kafka/ports').read_text())[listener]}"

    def certificate(self, name: str) -> Path:
        """`authority.pem`, `server.pem` or `server.key`"""
        return self.directory / "kafka" / name

    def _kafka(self, home: Path, port: int) -> Launch:
        ports = {"PLAINTEXT": port} | {name: free_port() for name in ("CONTROLLER", *SECURE_LISTENERS)}
        (home / "ports").write_text(json.dumps(ports))
        make_certificates(home, "openssl")
        (home / "keys.pem").write_text((home / "server.key").read_text() + (home / "server.pem").read_text())
        settings = {
            "process.roles": "broker,controller",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.ssl.ssl.client.auth": "required",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": "keys.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": "authority.pem",
        }
        modules = "org.apache.kafka.common.security"
        for listener in ("listener.name.sasl_plaintext", "listener.name.sasl_ssl"):
            plain = f'{modules}.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
            settings[f"{listener}.plain.sasl.jaas.config"] = plain
            for bits in (256, 512):
                settings[f"{listener}.scram-sha-{bits}.sasl.jaas.config"] = (
                    f"{modules}.scram.ScramLoginModule required;"
                )
        users = [f"--add-scram=SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]" for bits in (256, 512)]
        return _node(home, 1, ports, f"{LOOPBACK}:{ports['CONTROLLER']}", settings, users)

    def _kafka2(self, home: Path, port: int) -> Launch:
        return _node(home, 2, {"PLAINTEXT": port}, self.broker("CONTROLLER"), {"process.roles": "broker"}, [])


def _node(
    home: Path, node: int, ports: dict[str, int], controller: str, own: dict[str, str], users: list[str]
) -> Launch:
    settings = {
        "node.id": node,
        "log.dirs": home / "data",
        "listeners": ",".join(f"{name}://{LOOPBACK}:{port}" for name, port in ports.items()),
        "controller.listener.names": "CONTROLLER",
        "controller.quorum.voters": f"1@{controller}",
        "listener.security.protocol.map": ",".join(
            ["CONTROLLER:PLAINTEXT", *(f"{name}:{name}" for name in ("PLAINTEXT", *SECURE_LISTENERS))]
        ),
        "transaction.state.log.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "log.cleaner.enable": "false",
        "broker.heartbeat.interval.ms": 500,
        **own,
    }
    (home / "server.properties").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    options = ["-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true"]
    java: list[str | Path] = [tool("java") / "bin/java", *options, "-cp", f"{tool('kafka')}/*"]
    storage = ["kafka.tools.StorageTool", "format", "--cluster-id", CLUSTER_ID, "--config", "server.properties"]
    subprocess.run([*java, *storage, *users], cwd=home, check=True, capture_output=True)
    return Launch([*java, "kafka.Kafka", "server.properties"], lambda: "Server started" in (home / "log").read_text())
