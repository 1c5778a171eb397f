"""Iceberg's own REST server, behind a proxy that adds logins, a prefix, ETags and vended credentials."""

import hashlib
import json
import time
import uuid
from dataclasses import replace

import pytest
from pyiceberg.catalog.rest import RestCatalog

from cloud_stores import AZURE_HOST, AzureStore, GcsGate, account_sas, gcs_store
from front import Front, Response, first, signer
from harness.waiting import LOOPBACK, free_port, wait_until
from lakes import Lake, Store
from sales import TOTALS, create_view, refresh, sales
from test_faults import assert_mentions, refusal

WAREHOUSE = "main & only"
PREFIX = "catalogs/a%7Cb"
CLIENTS = {"reader": "s3cr3t &+=", "guest": "guest-secret"}


class Gateway(Front):
    def __init__(self, service_port):
        super().__init__(service_port)
        self.tokens = {"lasting-token": "reader"}
        self.token_seconds = 3600
        self.vend = lambda client: {}

    def answer(self, request):
        if request.path == "/api/v1/oauth/tokens":
            return self.log_in(request.form)
        client = self.tokens.get(request.bearer) or signer(request, "eu-west-1/glue", CLIENTS)
        if not client:
            return Response.json({"error": {"message": f"who is {request.bearer}?"}}, 401)
        if request.path == "/api/v1/config" and request.query == {"warehouse": WAREHOUSE}:
            return Response.json({"defaults": {"prefix": "outranked"}, "overrides": {"prefix": PREFIX}})
        if not request.path.startswith(f"/api/v1/{PREFIX}/"):
            return Response(404)
        path, query = request.path.replace(f"/api/v1/{PREFIX}", "/v1"), request.query | {"pageSize": "2"}
        response = self.forward(replace(request, path=path, query=query, headers={}))
        if response.status != 200 or "/tables/" not in path:
            return response
        etag = f'"{hashlib.sha1(response.body).hexdigest()}"'
        if request.headers.get("if-none-match") == etag:
            return Response(304)
        vended = self.vend(client) if request.headers.get("x-iceberg-access-delegation") else {}
        return replace(Response.json(json.loads(response.body) | vended), headers={"etag": etag})

    def log_in(self, form):
        is_known = CLIENTS.get(form["client_id"]) == form["client_secret"]
        if not is_known or (form["grant_type"], form["scope"]) != ("client_credentials", "PRINCIPAL_ROLE:ALL"):
            return Response.json({"error": "invalid_client", "error_description": form["client_secret"]}, 401)
        token = f"issued-{uuid.uuid4().hex}"
        self.tokens[token] = form["client_id"]
        return Response.json({"access_token": token, "token_type": "bearer", "expires_in": self.token_seconds})

    def properties(self, client="reader"):
        place = {"iceberg.catalog.uri": f"{self.address}/api/", "iceberg.catalog.warehouse": WAREHOUSE}
        login = {
            "iceberg.catalog.security": "oauth2",
            "iceberg.catalog.oauth2.credential": f"{client}:{CLIENTS.get(client)}",
            "iceberg.catalog.oauth2.scope": "PRINCIPAL_ROLE:ALL",
        }
        return {"type": "iceberg", "iceberg.catalog.type": "rest"} | place | (login if client else {})


class S3Gate(Front):
    """Admits only the keys that it issued and has not expired."""

    def __init__(self, service_port):
        super().__init__(service_port)
        self.secrets = {}

    def issue(self, **more):
        key = f"vended-{uuid.uuid4().hex}"
        self.secrets[key] = f"{key}-secret"
        keys = {"s3.access-key-id": key, "s3.secret-access-key": f"{key}-secret", "s3.session-token": f"{key}-token"}
        return keys | {"s3.endpoint": self.address, "client.region": "eu-west-1"} | more

    def answer(self, request):
        key = signer(request, "eu-west-1/s3", self.secrets)
        if key and request.headers["x-amz-security-token"] == f"{key}-token":
            return self.forward_as_s3_owner(request)
        return Response.s3_error(400, "ExpiredToken")


class RestLake(Lake):
    def __init__(self, store, gateway):
        super().__init__(store, format="iceberg")
        self.gateway = gateway
        self.iceberg = RestCatalog("rest", uri=f"http://{LOOPBACK}:{gateway.service_port}", **store.for_iceberg)
        self.iceberg.create_namespace(self.database)

    def properties(self, catalog_type="iceberg"):
        return self.gateway.properties() | self.store.for_hydrofoil


@pytest.fixture
def gateway(services):
    with Gateway(services.port("iceberg-rest")) as gateway:
        yield gateway


@pytest.fixture
def lake(gateway, tmp_path):
    lake = RestLake(Store.local(tmp_path / "warehouse"), gateway)
    lake.create("sales", sales(1), ["day"])
    return lake


@pytest.fixture
def s3_gate(services):
    with S3Gate(services.port("s3")) as gate:
        yield gate


@pytest.fixture
def vended(services, gateway, s3_gate):
    """A lake on S3 whose catalog has no keys of its own."""
    lake = RestLake(
        replace(Store.s3(services.address("s3")), for_hydrofoil={"aws.s3.endpoint": s3_gate.address}), gateway
    )
    lake.create("sales", sales(1, 2, 3), ["day"])
    gateway.vend = lambda client: {"config": s3_gate.issue()}
    return lake


def test_commits_are_seen_and_an_unchanged_table_costs_one_empty_reply(lake, gateway, sql):
    lake.attach(sql)
    table = lake.tables["sales"]
    earlier = table.mark()
    create_view(sql)
    refresh(sql)
    gateway.exchanges.clear()
    lake.check(sql, TOTALS)
    assert gateway.statuses() == [304]
    assert sql.uses_view(TOTALS)
    table.append(sales(2))
    lake.check(sql, TOTALS)
    assert sql.value(f"SELECT count(*) FROM sales FOR VERSION AS OF {earlier[0]}") == earlier[1].num_rows
    table.roll_back(earlier)
    lake.check(sql, TOTALS)
    table.drop()
    assert_mentions(sql.error(TOTALS), "unknown table", "sales")
    lake.create("sales", sales(3))
    lake.check(sql, TOTALS)


def test_the_other_properties_of_starrocks_examples_are_accepted(lake, gateway, sql):
    properties = {key.replace(".oauth2.", "."): value for key, value in lake.properties().items()}
    properties["iceberg.catalog.view-endpoints-supported"] = "true"
    factory = {"client.factory": "com.starrocks.connector.iceberg.IcebergAwsClientFactory"}
    sql.create_catalog("older", properties | factory)
    sql(f"USE older.{lake.database}")
    lake.check(sql, TOTALS)
    assert CLIENTS["reader"] not in sql.text("SHOW CREATE CATALOG older")
    assert_mentions(refusal(sql, properties | {"client.factory": "com.example.Factory"}), "client.factory")
    assert_mentions(refusal(sql, properties | gateway.properties("guest")), "iceberg.catalog.credential", "remove one")


def test_listings_are_paged_and_names_escaped(lake, sql):
    names = ["a b+c", "a/b", "100%", "q?x=1#y", "größe"]
    for number, name in enumerate(names):
        table = lake.iceberg.create_table((lake.database, name), sales().schema, f"{lake.tables['sales'].url}{number}")
        table.append(sales(1)[: number + 1])
    lake.attach(sql)
    assert sql("SHOW TABLES") == [(name,) for name in sorted([*names, "sales"])]
    assert [sql.value(f"SELECT count(*) FROM `{name}`") for name in names] == [1, 2, 3, 4, 5]
    assert_mentions(sql.error("SELECT * FROM `..`"), "unknown table")
    assert_mentions(sql.error("SELECT * FROM lake.`..`.sales"), "unknown database")
    assert_mentions(sql.error(f"USE lake.{lake.database}x"), "unknown database", f"`{lake.database}`")


def test_nested_namespaces_are_databases_with_dots(lake, sql):
    top = lake.database
    for namespace in [(top, "eu west"), (top, "eu west", "fr"), (top, "us"), (top, "asia")]:
        lake.iceberg.create_namespace(namespace)
    lake.iceberg.rename_table((top, "sales"), (top, "eu west", "fr", "sales"))

    def databases():
        return [name.removeprefix(top) for (name,) in sql("SHOW DATABASES") if name.startswith(top)]

    lake.attach(sql, "flat")
    assert databases() == [""]
    lake.attach(sql, overrides={"iceberg.catalog.rest.nested-namespace-enabled": "true"})
    assert databases() == ["", ".asia", ".eu west", ".eu west.fr", ".us"]
    sql(f"USE lake.`{top}.eu west.fr`")
    lake.check(sql, TOTALS)


def test_a_token_is_renewed_before_it_expires_and_when_it_is_refused(lake, gateway, sql):
    lake.attach(sql)
    gateway.exchanges.clear()
    lake.check(sql, TOTALS)
    assert gateway.statuses("oauth") == []
    gateway.tokens.clear()
    gateway.token_seconds = 1
    lake.check(sql, TOTALS)
    wait_until(lambda: sql(TOTALS) and len(gateway.tokens) > 1, "a new token")
    assert gateway.statuses().count(401) == 1


def test_a_fixed_token_and_a_signature_are_accepted(lake, gateway, sql):
    signed = {"sigv4-enabled": "true", "signing-name": "glue", "signing-region": "eu-west-1"}
    signed |= {"access-key-id": "reader", "secret-access-key": CLIENTS["reader"]}
    for name, login in [
        ("by_token", {"iceberg.catalog.oauth2.token": "lasting-token"}),
        ("signed", {f"iceberg.catalog.rest.{key}": value for key, value in signed.items()}),
    ]:
        sql.create_catalog(name, gateway.properties(None) | login)
        sql(f"USE {name}.{lake.database}")
        lake.check(sql, TOTALS)
        shown = sql.text(f"SHOW CREATE CATALOG {name}")
        assert "lasting-token" not in shown
        assert "s3cr3t" not in shown


def test_mistakes_are_named_without_secrets(lake, gateway, server, sql):
    good, nobody = gateway.properties(), f"{LOOPBACK}:{free_port()}"
    lake.attach(sql, overrides={"allow_local_files": "false"})
    shown = [sql.text("SHOW CREATE CATALOG lake")]
    assert_mentions(sql.error(TOTALS), "allow_local_files")
    for properties, parts in [
        (good | {"iceberg.catalog.oauth2.credential": "reader:s3cr3t"}, ["invalid_client", "oauth2.credential"]),
        (gateway.properties(None) | {"iceberg.catalog.oauth2.token": "s3cr3t"}, ["401", "oauth2.token"]),
        (gateway.properties(None), ["401", "iceberg.catalog.security"]),
        (good | {"iceberg.catalog.security": "jwt"}, ["jwt", "oauth2"]),
        (good | {"iceberg.catalog.warehouse": "other"}, ["iceberg.catalog.warehouse"]),
        (good | {"iceberg.catalog.uri": f"http://{nobody}"}, [nobody, "refused"]),
        (good | {"iceberg.catalog.uri": f"http://me:s3cr3t@{nobody}"}, ["iceberg.catalog.uri"]),
    ]:
        shown.append(refusal(sql, properties))
        assert_mentions(shown[-1], *parts)
    assert [text for text in [*shown, server.log()] if "s3cr3t" in text or "issued-" in text] == []


def test_a_busy_catalog_is_asked_again_and_a_broken_one_named(lake, gateway, sql):
    lake.attach(sql)
    for response in [Response(429, headers={"retry-after": "0"}), Response(503), Response(200, b"{}", {}, True)]:
        gateway.fault = first(2, lambda request, response=response: response)
        lake.check(sql, TOTALS)
    for response, parts in [
        (Response(429, headers={"retry-after": "3600"}), ["429", "later"]),
        (Response(200, b"<html>"), ["protocol"]),
        (Response(307, headers={"location": f"{gateway.address}/elsewhere"}), ["307"]),
    ]:
        gateway.fault = lambda request, response=response: response
        assert_mentions(sql.error(TOTALS), "sales", *parts)
    gateway.fault = lambda request: Response.json({"identifiers": [], "next-page-token": "again"})
    assert_mentions(sql.error("SHOW TABLES"), "repeats")
    gateway.fault = lambda request: time.sleep(1)
    assert_mentions(refusal(sql, gateway.properties() | {"iceberg.catalog.timeout": "100ms"}), "timed out")
    assert gateway.statuses("elsewhere") == []


def test_a_table_that_the_catalog_must_plan_is_refused(lake, gateway, sql):
    gateway.vend = lambda client: {"config": {"scan-planning-mode": "server"}}
    lake.attach(sql)
    assert_mentions(sql.error(TOTALS), "sales", "scan-planning-mode")


def test_vended_credentials_that_expire_in_a_scan_are_renewed_once(vended, gateway, s3_gate, server, sql):
    def expire_in_mid_body(request):
        if request.path.endswith(".parquet"):
            response = replace(s3_gate.answer(request), is_cut_short=True)
            s3_gate.secrets.clear()
            return response

    vended.attach(sql)
    s3_gate.fault = first(1, expire_in_mid_body)
    vended.check(sql, TOTALS)
    assert 400 in s3_gate.statuses(".parquet")
    assert len(s3_gate.secrets) == 1

    s3_gate.fault = lambda request: Response(403, str(request.headers["x-amz-security-token"]).encode())
    vended.tables["sales"].append(sales(4))
    denied = sql.error(TOTALS)
    assert_mentions(denied, "sales", "vends")
    assert "vended-" not in denied + server.log()


def test_vended_credentials_are_renewed_before_they_expire(vended, gateway, s3_gate, sql):
    def vend(client):
        expiry = {"s3.session-token-expires-at-ms": str(int(time.time() * 1000) + 1000)}
        by_prefix = {"s3": {"s3.access-key-id": "outranked"}, vended.tables["sales"].url: s3_gate.issue(**expiry)}
        return {"storage-credentials": [{"prefix": prefix, "config": keys} for prefix, keys in by_prefix.items()]}

    gateway.vend = vend
    vended.attach(sql)
    sql("DESCRIBE sales")
    time.sleep(1)
    s3_gate.secrets.clear()
    vended.check(sql, TOTALS)
    assert set(s3_gate.statuses()) == {200, 206}


def test_rotation_keeps_the_cache_but_another_login_cannot_use_it(vended, gateway, s3_gate, server, sql):
    vended.attach(sql)
    vended.check(sql, TOTALS)
    reads = s3_gate.statuses(".parquet")
    server.restart()
    sql = server.client(database=f"lake.{vended.database}")
    vended.check(sql, TOTALS)
    assert len(s3_gate.secrets) == 2
    assert s3_gate.statuses(".parquet") == reads != []

    s3_gate.fault = lambda request: Response.s3_error(403, "AccessDenied") if ".parquet" in request.path else None
    vended.attach(sql, "guest", overrides=gateway.properties("guest"))
    assert_mentions(sql.error(TOTALS), "AccessDenied")


def test_the_catalogs_own_keys_are_used_when_nothing_is_vended(services, gateway, s3_gate, sql):
    lake = RestLake(Store.s3(services.address("s3")), gateway)
    lake.create("sales", sales(1))
    lake.attach(sql)
    lake.check(sql, TOTALS)
    gateway.vend = lambda client: {"config": s3_gate.issue()}
    lake.attach(sql, "own", overrides={"iceberg.catalog.vended-credentials-enabled": "false"})
    lake.check(sql, TOTALS)
    assert s3_gate.secrets == {}


def test_tokens_are_vended_for_azure_and_gcs(services, gateway, sql):
    with GcsGate(services.port("s3")) as gate:
        gate.accepts = lambda token: token == "for-gcs"
        tokens = {f"adls.sas-token.{AZURE_HOST}": account_sas(), "gcs.oauth2.token": "for-gcs"}
        gateway.vend = lambda client: {"config": tokens}
        for store in [AzureStore.at(services.address("azure")), gcs_store(services.address("s3"), gate)]:
            lake = RestLake(store, gateway)
            lake.create("sales", sales(1, 2), ["day"])
            lake.attach(sql, store.scheme)
            lake.check(sql, TOTALS)
