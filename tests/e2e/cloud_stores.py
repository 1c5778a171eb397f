"""Warehouses on Azure, GCS and OSS. Azure is Azurite; the other two are MinIO, whose protocol they share."""

import base64
import hmac
import os
import uuid
from dataclasses import replace
from urllib.parse import urlencode, urlparse

import pyarrow.fs
from pyiceberg.io.pyarrow import PyArrowFileIO

from front import Front, Response
from harness.services import AZURE_ACCOUNT, AZURE_KEY
from lakes import Store

AZURE_HOST = f"{AZURE_ACCOUNT}.dfs.core.windows.net"


class AzureStore(Store):
    @classmethod
    def at(cls, address):
        # Only as an emulator's client does deltalake cope with Azurite's listings, and it takes the address from here.
        os.environ["AZURITE_BLOB_STORAGE_URL"] = address
        authority, endpoint = urlparse(address).netloc, f"{address}/{AZURE_ACCOUNT}"
        places = {f"{api}_storage_authority": authority for api in ["blob", "dfs"]}
        places |= {f"{api}_storage_scheme": "http" for api in ["blob", "dfs"]}
        settings = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY, **places}
        return cls(
            "abfss",
            f"c{uuid.uuid4().hex}/warehouse",
            pyarrow.fs.AzureFileSystem(**settings),
            {"azure.adls2.storage_account": AZURE_ACCOUNT, "azure.adls2.endpoint": endpoint},
            {f"adls.{key.replace('_', '-')}": value for key, value in settings.items()} | StandInIO.PROPERTIES,
            {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY, "use_emulator": "true"},
        )

    def url(self, path):
        return f"abfss://{path.replace('/', f'@{AZURE_HOST}/', 1)}"


class StandInIO(PyArrowFileIO):
    """Lets pyiceberg record a cloud's locations while it writes to our services."""

    PROPERTIES = {"py-io-impl": "cloud_stores.StandInIO"}  # noqa: RUF012

    @staticmethod
    def parse_location(location, properties=None):
        scheme, _, rest = location.partition("://")
        path = rest.replace(f"@{AZURE_HOST}", "")
        return scheme if scheme == "abfss" else "s3", path.partition("/")[0], path


def gcs_store(s3_address, gate):
    store = Store.s3(s3_address)
    for_iceberg = store.for_iceberg | StandInIO.PROPERTIES
    return replace(store, scheme="gs", for_hydrofoil={"gcp.gcs.endpoint": gate.address}, for_iceberg=for_iceberg)


class GcsGate(Front):
    """Admits the bearer tokens that `accepts` does."""

    def accepts(self, token):
        return False

    def answer(self, request):
        if self.accepts(request.bearer):
            return self.forward_as_s3_owner(request)
        return Response.s3_error(401, "AuthenticationRequired")


def account_sas(expiry="2099-01-01T00:00:00Z"):
    """A token to read and list, signed as Azure's "Create an account SAS" says."""
    fields = {"sp": "rl", "ss": "b", "srt": "sco", "st": "", "se": expiry, "sip": "", "spr": "", "sv": "2019-12-12"}
    text = "\n".join([AZURE_ACCOUNT, *fields.values(), ""])
    fields["sig"] = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), text.encode(), "sha256")).decode()
    return urlencode({key: value for key, value in fields.items() if value})
