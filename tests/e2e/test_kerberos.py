"""A Hive Metastore and an HDFS that require Kerberos, with a real KDC."""

import time
from contextlib import closing

import pyarrow as pa
import pytest

from harness.hadoop import BRIEF_TICKET_SECONDS, QOPS, REALM, Hdfs
from harness.metastore import Metastore
from harness.server import create_catalog_statement, create_volume_statement, directory_catalog, metastore_catalog
from harness.waiting import LOOPBACK
from hdfs_lakes import HdfsStore
from lakes import Lake, Store
from relay import Relay
from sales import TOTALS, sales

SERVER = {"hive.metastore.kerberos.principal": f"hive/_HOST@{REALM}"}
DATA_PROTECTION = {"dfs.data.transfer.protection": "privacy"}
KERBEROS = {"hadoop.security.authentication": "kerberos"}


@pytest.fixture(autouse=True)
def environment(hadoop, monkeypatch, tmp_path):
    monkeypatch.delenv("HADOOP_CONF_DIR", raising=False)
    monkeypatch.delenv("KRB5_CLIENT_KTNAME", raising=False)
    monkeypatch.setenv("KRB5_CONFIG", str(hadoop.krb5_conf()))
    monkeypatch.setenv("KRB5CCNAME", str(tmp_path / "default-tickets"))


@pytest.fixture(scope="module")
def cluster(hadoop):
    yield Hdfs(hadoop.port("secure_hdfs"))
    hadoop.stop(["secure_hdfs"])


@pytest.fixture
def login(hadoop):
    def login(user, keys=None):
        return {
            "hadoop.kerberos.principal": f"{user}@{REALM}",
            "hadoop.kerberos.keytab": str(hadoop.keytab(keys or user)),
        }

    return login


@pytest.fixture
def lake(hadoop, cluster, tmp_path):
    """Hydrofoil reaches the metastore and the name node through `lake.relays`, given `lake.secured` and a login."""
    with (
        closing(Relay(hadoop.sasl_metastore_port("auth-conf"))) as metastore,
        closing(Relay(cluster.name_node_port())) as name_node,
    ):
        store = HdfsStore.of(cluster, f"{LOOPBACK}:{name_node.port}", tmp_path / "warehouse", {})
        store.for_hydrofoil = DATA_PROTECTION | {"fs.defaultFS": store.url("")}
        lake = Lake(store, Metastore(hadoop.address("metastore4")))
        lake.create("sales", sales(1, 2), ["day"])
        store.sync()
        lake.relays = [metastore, name_node]
        lake.secured = {"hive.metastore.uris": f"thrift://localhost:{metastore.port}"} | SERVER | KERBEROS
        yield lake


def test_a_storage_volume(cluster, login, sql, tmp_path):
    (tmp_path / "home").mkdir()
    cluster.order("mirror", tmp_path / "home", "/reader")
    cluster.order("restrict", "/reader", "reader")
    root = f"hdfs://{LOOPBACK}:{cluster.name_node_port()}"
    properties = login("reader") | KERBEROS | DATA_PROTECTION | {"fs.defaultFS": root}
    sql(create_volume_statement("v", "HDFS", f"{root}/reader", properties))
    sql("CREATE DATABASE db PROPERTIES ('storage_volume' = 'v')")
    sql("CREATE TABLE db.t PROPERTIES ('datacache.enable' = 'false') AS SELECT 7 AS n")
    assert sql("SELECT n FROM db.t") == [(7,)]
    refusal = sql.error(create_volume_statement("w", "HDFS", f"{root}/", properties))
    assert "cannot write to hdfs://" in refusal
    assert "Permission denied" in refusal


@pytest.mark.parametrize("qop", QOPS)
def test_each_quality_of_protection(hadoop, login, sql, tmp_path, qop):
    lake = Lake(Store.local(tmp_path / "warehouse"), Metastore(hadoop.address("metastore4")))
    # Its description takes many reads to arrive.
    lake.create("wide", pa.table({f"{'c' * 100}{number}": [number] for number in range(700)}))
    with closing(Relay(hadoop.sasl_metastore_port(qop))) as relay:
        lake.attach(
            sql, overrides={"hive.metastore.uris": f"thrift://localhost:{relay.port}"} | SERVER | login("reader")
        )
        assert sql.value(f"SELECT {'c' * 100}699 FROM wide") == 699
        # A request of several frames.
        assert "unknown table" in sql.error(f"SELECT * FROM {'t' * 100_000}")
        assert (b"get_table_req" in b"".join(relay.requests)) == (qop != "auth-conf")


def test_a_keytab_outlasts_its_ticket_and_kinit_does_not(hadoop, lake, login, sql, tmp_path):
    lake.attach(sql, "renewed", overrides=lake.secured | login("brief"))
    lake.check(sql, TOTALS)
    hadoop.kinit("reader", tmp_path / "tickets")
    lake.attach(sql, "manual", overrides=lake.secured | {"hadoop.kerberos.ticket_cache": str(tmp_path / "tickets")})
    lake.check(sql, TOTALS)

    hadoop.kinit("brief", tmp_path / "tickets")
    time.sleep(BRIEF_TICKET_SECONDS + 1)
    lake.tables["sales"].append(sales(3))
    lake.store.sync()
    for relay in lake.relays:
        relay.break_connections()
    message = sql.error(TOTALS)
    assert "expired" in message
    assert "kinit" in message
    sql(f"USE renewed.{lake.database}")
    lake.check(sql, TOTALS)

    hadoop.kinit("reader", tmp_path / "tickets")
    sql(f"USE manual.{lake.database}")
    lake.check(sql, TOTALS)


def test_each_catalog_reads_as_its_own_principal(hadoop, cluster, lake, login, sql, tmp_path):
    hadoop.kinit("reader", tmp_path / "default-tickets")
    for file in ("day=2024-01-01/000000_0", "day=2024-01-02/000000_0"):
        cluster.order("restrict", f"{lake.tables['sales'].path}/{file}", "reader")
    for name, identity in {"by_keytab": login("reader"), "by_default": {}}.items():
        lake.attach(sql, name, overrides=lake.secured | identity)
        lake.check(sql, TOTALS)
    lake.attach(sql, "other", overrides=lake.secured | login("stranger"))
    assert "Permission denied: user=stranger" in sql.error(TOTALS)


@pytest.mark.parametrize("service", ["metastore", "hdfs"])
def test_bad_credentials_are_named(hadoop, cluster, login, sql, service):
    if service == "metastore":
        plain = metastore_catalog(f"thrift://localhost:{hadoop.sasl_metastore_port('auth')}")
        secured, switch = plain | SERVER, "hive.metastore.kerberos.principal"
    else:
        plain = name_node_catalog(cluster)
        secured, switch = plain | KERBEROS, "hadoop.security.authentication"
    cases = [
        (plain, [switch]),
        (secured, ["No Kerberos credentials", "kinit"]),
        (secured | login("reader", "absent"), ["absent.keytab", "No such file"]),
        (secured | login("reader", "stranger"), ["has no key", f"reader@{REALM}"]),
        (secured | login("stranger", "outdated"), ["Preauthentication failed", "outdated.keytab"]),
    ]
    if service == "metastore":
        for principal, cause in [("nobody/_HOST", "not found in Kerberos database"), ("hdfs/_HOST", "GSS initiate")]:
            cases.append((secured | login("reader") | {switch: f"{principal}@{REALM}"}, [cause, switch]))
    messages = [sql.error(create_catalog_statement("broken", properties)) for properties, _ in cases]
    for message, (_, parts) in zip(messages, cases, strict=True):
        assert all(part in message for part in parts), "\n".join([f"no {parts} in its line of:", *messages])
    sql.create_catalog("working", secured | login("reader"))


def name_node_catalog(cluster):
    return directory_catalog("hdfs:///") | {"fs.defaultFS": f"hdfs://{LOOPBACK}:{cluster.name_node_port()}"}


def test_a_name_node_without_kerberos_is_refused_unless_a_setting_allows_it(hadoop, login, sql):
    secured = name_node_catalog(Hdfs(hadoop.port("hdfs"))) | KERBEROS | login("reader")
    assert "check that it requires Kerberos" in sql.error(create_catalog_statement("downgraded", secured))
    sql.create_catalog("allowed", secured | {"ipc.client.fallback-to-simple-auth-allowed": "true"})


def test_a_name_node_must_have_the_principal_and_protection_that_are_set(cluster, login, sql):
    secured = name_node_catalog(cluster) | KERBEROS | login("reader")
    right = {"hadoop.rpc.protection": "privacy", "dfs.namenode.kerberos.principal": f"hdfs/localhost@{REALM}"}
    for key, wrong in zip(right, ["integrity", f"hive/localhost@{REALM}"], strict=True):
        sql.error(create_catalog_statement("broken", secured | right | {key: wrong}))
    sql.create_catalog("working", secured | right)
