"""A Kerberos KDC, HDFS with and without Kerberos, and Hive Metastore 4, on free loopback ports."""

import json
import os
import subprocess
import urllib.request
from collections.abc import Iterable, Mapping
from pathlib import Path

from harness.services import Launch, Services, write_hadoop_xml, write_log_settings
from harness.tools import tool
from harness.waiting import LOOPBACK, accepts_connections, free_port, without_proxy

NAMES = ("hdfs", "secure_hdfs", "metastore4", "kdc")

REALM = "HYDROFOIL.TEST"
QOPS = ("auth", "auth-int", "auth-conf")
# The tickets of the user `brief` last this long.
BRIEF_TICKET_SECONDS = 8
HDFS_BLOCK_BYTES = 64 << 10


class Hdfs:
    """Orders for a running cluster; scripts/hadoop/LoopbackHdfs.java lists them."""

    def __init__(self, port: int) -> None:
        self.port = port

    def order(self, *words: object) -> str:
        body = "\n".join(map(str, words)).encode()
        with without_proxy.open(urllib.request.Request(f"http://{LOOPBACK}:{self.port}", body)) as answer:
            return str(answer.read().decode())

    def name_node_port(self, index: int = 0) -> int:
        return int(self.order("port", index))


class HadoopServices(Services):
    def stop(self, names: Iterable[str] = NAMES) -> None:
        super().stop(names)

    def krb5_conf(self) -> Path:
        self.port("kdc")
        return self.directory / "kdc/krb5.conf"

    def keytab(self, user: str) -> Path:
        """The users are `reader`, `stranger` and `brief`. The keytab `outdated` has an old key of `stranger`."""
        return self.krb5_conf().with_name(f"{user}.keytab")

    def kinit(self, user: str, cache: Path) -> None:
        command: list[str | Path] = [tool("kerberos") / "bin/kinit", "-k", "-t", self.keytab(user), "-c", cache, user]
        subprocess.run(command, env={**os.environ, "KRB5_CONFIG": str(self.krb5_conf())}, check=True)

    def sasl_metastore_port(self, qop: str) -> int:
        self.port("metastore4")
        return int(json.loads((self.directory / "metastore4/sasl-ports").read_text())[qop])

    def _kdc(self, home: Path, port: int) -> Launch:
        (home / "krb5.conf").write_text(f"""
[libdefaults]
    default_realm = {REALM}
    default_ccache_name = FILE:{home}/no-tickets
    default_client_keytab_name = FILE:{home}/no-keys
    dns_lookup_kdc = false
    dns_lookup_realm = false
    dns_canonicalize_hostname = false
    qualify_shortname = ""
    rdns = false
    udp_preference_limit = 1
[realms]
    {REALM} = {{
        kdc = {LOOPBACK}:{port}
        kdc_listen = {LOOPBACK}:{port}
        kdc_tcp_listen = {LOOPBACK}:{port}
        database_name = {home}/principals
        key_stash_file = {home}/stash
    }}
[logging]
    kdc = STDERR
""")
        programs = tool("kerberos") / "sbin"
        environment = {"KRB5_CONFIG": f"{home}/krb5.conf", "KRB5_KDC_PROFILE": f"{home}/krb5.conf"}
        orders = [f"addprinc -randkey -maxlife {BRIEF_TICKET_SECONDS}s brief"]
        servers = ["hive/localhost", "hdfs/localhost", "HTTP/localhost"]
        orders += [f"addprinc -randkey +requires_preauth {name}" for name in ["reader", "stranger"]]
        orders += [f"addprinc -randkey {name}" for name in servers]
        # Each export gives the principal a new key.
        orders += ["ktadd -k outdated.keytab stranger", f"ktadd -k servers.keytab {' '.join(servers)}"]
        orders += [f"ktadd -k {user}.keytab {user}" for user in ["reader", "stranger", "brief"]]
        for program, *arguments in [["kdb5_util", "create", "-s", "-P", "test"], ["kadmin.local"]]:
            subprocess.run(
                [programs / program, *arguments],
                input="\n".join(orders).encode(),
                cwd=home,
                env={**os.environ, **environment},
                capture_output=True,
                check=True,
            )
        return Launch([programs / "krb5kdc", "-n"], lambda: accepts_connections(port), environment)

    def _hdfs(self, home: Path, port: int) -> Launch:
        """Two name nodes, of which the first starts active."""
        return self._cluster(home, port, 2, {})

    def _secure_hdfs(self, home: Path, port: int) -> Launch:
        """One name node. Calls and data are both encrypted."""
        settings = {
            "hadoop.security.authentication": "kerberos",
            "hadoop.rpc.protection": "privacy",
            "dfs.data.transfer.protection": "privacy",
            "dfs.encrypt.data.transfer.cipher.suites": "AES/CTR/NoPadding",
            "dfs.block.access.token.enable": "true",
            "dfs.web.authentication.kerberos.principal": f"HTTP/localhost@{REALM}",
            # Or the data node would insist on HTTPS for its web page.
            "ignore.secure.ports.for.testing": "true",
        }
        for role in ("namenode", "datanode"):
            settings[f"dfs.{role}.kerberos.principal"] = f"hdfs/localhost@{REALM}"
            settings[f"dfs.{role}.keytab.file"] = str(self.keytab("servers"))
        return self._cluster(home, port, 1, settings)

    def _cluster(self, home: Path, port: int, name_nodes: int, settings: Mapping[str, str]) -> Launch:
        common = {
            "hadoop.tmp.dir": str(home / "scratch"),
            "dfs.blocksize": str(HDFS_BLOCK_BYTES),
            "dfs.namenode.fs-limits.min-block-size": "0",
            "dfs.namenode.edits.noeditlogchannelflush": "true",
            "dfs.client.block.write.locateFollowingBlock.initial.delay.ms": "10",
            "dfs.client.block.write.locateFollowingBlock.retries": "20",
            # So that ordinary folders take several pages to list.
            "dfs.ls.limit": "3",
        }
        for name in ("core-site.xml", "hdfs-site.xml"):
            write_hadoop_xml(home / name, {**common, **settings})
        java = self._java(home, f"{tool('hdfs')}:{tool('hdfs')}/*:{tool('python')}/spark-jars/*")
        return Launch([*java, "LoopbackHdfs", str(port), str(name_nodes)], lambda: accepts_connections(port))

    def _metastore4(self, home: Path, port: int) -> Launch:
        """`port` asks for no authentication; see `sasl_metastore_port` for the others."""
        settings = {
            "javax.jdo.option.ConnectionURL": "jdbc:derby:memory:metastore;create=true",
            "metastore.warehouse.dir": (home / "warehouse").as_uri(),
            "metastore.disallow.incompatible.col.type.changes": "false",
            "metastore.expression.proxy": "org.apache.hadoop.hive.metastore.DefaultPartitionExpressionProxy",
            "metastore.kerberos.principal": f"hive/localhost@{REALM}",
            "metastore.kerberos.keytab.file": str(self.keytab("servers")),
        }
        write_hadoop_xml(home / "metastore-site.xml", settings)
        stores = {f"fs.{scheme}.impl": "ImpliedDirectories" for scheme in ("s3", "s3a", "hdfs")}
        write_hadoop_xml(home / "core-site.xml", {"hadoop.security.authentication": "kerberos", **stores})
        sasl_ports = {qop: free_port() for qop in QOPS}
        (home / "sasl-ports").write_text(json.dumps(sasl_ports))
        release = tool("metastore4")
        # Hive expects Hadoop's libraries on the class path, and loads the ORC classes that an ACID table names.
        # Those of Spark and the test cluster stand in for them.
        classes = [
            *_spark_jars("hadoop-client", "slf4j-api", "log4j", "commons", "httpclient", "javax.servlet"),
            f"{release}:{release}/lib/*:{tool('metastore')}:{tool('hdfs')}/*",
            *_spark_jars("hive-exec", "hive-serde", "hive-common", "hive-shims"),
        ]
        java = self._java(home, ":".join(classes))
        schema = release / "scripts/metastore/upgrade/derby/hive-schema-4.0.0.derby.sql"
        ports = [str(port), *(f"{qop}={number}" for qop, number in sasl_ports.items())]
        return Launch([*java, "LoopbackMetastore4", schema, *ports], lambda: accepts_connections(port))

    def _java(self, home: Path, classes: str) -> list[str | Path]:
        write_log_settings(home)
        options = ["-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true"]
        options += [f"-Djava.security.krb5.conf={self.krb5_conf()}", f"-Djava.io.tmpdir={home}"]
        return [tool("java") / "bin/java", *options, "-cp", f"{home}:{classes}"]


def _spark_jars(*prefixes: str) -> list[str]:
    return [str(jar) for prefix in prefixes for jar in (tool("python") / "spark-jars").glob(f"{prefix}-*")]
