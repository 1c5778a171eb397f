"""Azure, GCS and OSS, and roles on S3."""

import base64
import json
import re
import subprocess
import time
from urllib.parse import parse_qsl

import pytest

from cloud_stores import AzureStore, GcsGate, account_sas
from front import Front, Response
from harness.server import directory_catalog
from harness.services import AZURE_ACCOUNT, AZURE_KEY, S3_ACCESS_KEY, S3_SECRET_KEY
from harness.waiting import wait_until
from lakes import FORMATS, Lake
from sales import TOTALS, sales
from test_faults import assert_mentions, refusal

ROLE = "arn:aws:iam::123456789012:role/reader"


def check_every_format(sql, lake, properties):
    """Also after a commit, which is found by listing from an offset or by a new ETag."""
    tables = [lake.create(format, sales(1), ["day"], format) for format in FORMATS]
    sql.create_catalog("lake", properties)
    sql(f"USE lake.{lake.database}")
    assert sql("SHOW TABLES") == [(format,) for format in sorted(FORMATS)]
    for table in tables:
        lake.check(sql, f"SELECT * FROM {table.name}")
        table.overwrite(sales(1, 2))
        lake.check(sql, f"SELECT * FROM {table.name}")


def assert_hidden(server, sql, secret, *texts):
    assert not any(secret in text for text in [*texts, sql.text("SHOW CREATE CATALOG lake"), server.log()])


@pytest.fixture
def azure(services):
    return Lake(AzureStore.at(services.address("azure")))


def test_adls_with_a_shared_key(azure, server, sql):
    properties = azure.properties() | {"azure.adls2.shared_key": AZURE_KEY}
    check_every_format(sql, azure, properties)
    assert_mentions(refusal(sql, azure.properties()), "unsigned", "azure.adls2.shared_key")
    denied = refusal(sql, properties | {"azure.adls2.shared_key": "b3RoZXI="})
    assert_mentions(denied, "abfss://", "azure.adls2.shared_key")
    assert_hidden(server, sql, AZURE_KEY, denied)


def test_blob_storage_with_a_sas_token(azure, server, sql):
    azure.create("sales", sales(1, 2), ["day"])
    warehouse = azure.properties()["warehouse"].replace("abfss:", "wasb:").replace(".dfs.", ".blob.")
    properties = {key.replace("adls2", "blob"): value for key, value in azure.properties().items()}
    properties |= {"warehouse": warehouse, "azure.blob.sas_token": account_sas()}
    sql.create_catalog("lake", properties)
    sql(f"USE lake.{azure.database}")
    azure.check(sql, TOTALS)
    expired = refusal(sql, properties | {"azure.blob.sas_token": account_sas("2020-01-01T00:00:00Z")})
    assert_mentions(expired, "azure.blob.sas_token")
    assert_mentions(refusal(sql, properties | {"azure.blob.container": "other"}), "azure.blob.container", "other")
    assert_hidden(server, sql, "sig=", expired)


class EntraGate(Front):
    """Azurite takes bearer tokens only over TLS, so this trades ours for a SAS."""

    def answer(self, request):
        if request.path == "/tenant-1/oauth2/v2.0/token":
            if (request.form["client_id"], request.form["client_secret"]) != ("app-1", "app-secret"):
                return Response.json({"error": "invalid_client"}, 401)
            return Response.json({"access_token": "entra-token", "expires_in": 3600})
        if request.headers.pop("authorization") == "Bearer entra-token":
            request.query |= dict(parse_qsl(account_sas()))
        return self.forward(request)


def test_adls_with_a_service_principal(azure, services, server, sql):
    azure.create("sales", sales(1))
    with EntraGate(services.port("azure")) as gate:
        principal = {
            "azure.adls2.endpoint": f"{gate.address}/{AZURE_ACCOUNT}",
            "azure.adls2.oauth2_client_id": "app-1",
            "azure.adls2.oauth2_client_secret": "app-secret",
            "azure.adls2.oauth2_client_endpoint": f"{gate.address}/tenant-1/oauth2/token",
        }
        azure.attach(sql, overrides=principal)
        azure.check(sql, TOTALS)
        denied = refusal(sql, azure.properties() | principal | {"azure.adls2.oauth2_client_secret": "app-secret-2"})
    assert_mentions(denied, "invalid_client", "azure.adls2.oauth2_client_secret")
    assert_hidden(server, sql, "app-secret", denied)


def test_gcs_with_a_service_account(new_lake, services, server, sql, tmp_path):
    key_file, email = tmp_path / "key.pem", "reader@project.example"
    subprocess.run(["openssl", "genpkey", "-algorithm", "RSA", "-out", key_file], check=True, capture_output=True)
    verdicts = {}

    def accepts(token):
        if token.count(".") == 2 and token not in verdicts:
            header, claims, signature = (base64.urlsafe_b64decode(f"{part}==") for part in token.split("."))
            command = ["openssl", "dgst", "-sha256", "-sign", key_file]
            expected = subprocess.run(command, input=token.rpartition(".")[0].encode(), capture_output=True).stdout
            found = (signature, json.loads(header)["kid"], json.loads(claims)["iss"])
            verdicts[token] = found == (expected, "key-1", email)
        return verdicts.get(token)

    lake = new_lake(storage="s3")
    with GcsGate(services.port("s3")) as gate:
        gate.accepts = accepts
        unsigned = directory_catalog(f"gs://{lake.store.root}") | {"gcp.gcs.endpoint": gate.address}
        account = {
            "gcp.gcs.service_account_email": email,
            "gcp.gcs.service_account_private_key_id": "key-1",
            "gcp.gcs.service_account_private_key": key_file.read_text(),
        }
        check_every_format(sql, lake, unsigned | account)
        assert_mentions(refusal(sql, unsigned), "gs://lake", "unsigned", "gcp.gcs.service_account_email")
        for key in ["gcp.gcs.service_account_private_key", "gcp.gcs.impersonation_service_account"]:
            assert_mentions(refusal(sql, unsigned | account | {key: "other"}), key)
    assert_hidden(server, sql, key_file.read_text().splitlines()[1])


def test_oss(new_lake, services, server, sql):
    lake = new_lake(storage="s3")
    keys = {"aliyun.oss.access_key": S3_ACCESS_KEY, "aliyun.oss.secret_key": S3_SECRET_KEY}
    properties = directory_catalog(f"oss://{lake.store.root}") | keys
    check_every_format(sql, lake, properties | {"aliyun.oss.endpoint": services.address("s3")})
    assert_mentions(refusal(sql, properties), "aliyun.oss.endpoint")
    assert_hidden(server, sql, S3_SECRET_KEY)


class BriefSessions(Front):
    """MinIO's STS, whose sessions are made to seem to end in two seconds. It wants an external id."""

    def answer(self, request):
        if (request.form["RoleArn"], request.form.get("ExternalId")) != (ROLE, "agreed-id"):
            return Response.s3_error(403, "AccessDenied")
        response = self.forward(request)
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 2))
        response.body = re.sub(rb"(?<=<Expiration>)[^<]+", expiry.encode(), response.body)
        return response


def test_a_role_is_assumed_and_renewed_without_losing_the_cache(new_lake, services, server, sql):
    lake = new_lake("hive", storage="s3")
    lake.create("sales", sales(1))
    with BriefSessions(services.port("s3")) as sts, Front(services.port("s3")) as s3:
        role = {"aws.s3.iam_role_arn": ROLE, "aws.s3.sts.endpoint": sts.address, "aws.s3.endpoint": s3.address}
        lake.attach(sql, overrides=role | {"aws.s3.external_id": "agreed-id"})
        lake.check(sql, TOTALS)
        reads = s3.statuses("000000_0")

        def sessions():
            lake.check(sql, TOTALS)
            return {request.headers["x-amz-security-token"] for request, _ in s3.exchanges}

        earlier = sessions()
        wait_until(lambda: sessions() - earlier, "a new session")
        assert s3.statuses("000000_0") == reads != []
        denied = refusal(sql, lake.properties() | role)
    assert_mentions(denied, ROLE, "AccessDenied", "aws.s3.external_id")
    assert_hidden(server, sql, "agreed-id", denied)
