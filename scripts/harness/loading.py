"""A client of Stream Load."""

import base64
import http.client
import json
from collections.abc import Iterable
from typing import IO, Any

from harness.server import Server
from harness.waiting import without_proxy

Body = str | bytes | IO[bytes] | Iterable[bytes]
Reply = dict[str, Any]


class Loader:
    """Keyword arguments are headers."""

    def __init__(self, server: Server, database: str, login: str | None = "root:") -> None:
        self.server = server
        self.database = database
        self.login = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}

    def __call__(self, table: str, body: Body, **headers: object) -> Reply:
        return self.call("PUT", f"/api/{self.database}/{table}/_stream_load", body, **headers)

    def ok(self, table: str, body: Body, **headers: object) -> Reply:
        reply = self(table, body, **headers)
        assert reply["Status"] == "Success", reply
        return reply

    def error(self, table: str, body: Body, **headers: object) -> str:
        reply = self(table, body, **headers)
        assert reply["Status"] == "Fail", reply
        return str(reply["Message"])

    def transaction(self, verb: str, label: str, body: Body = b"", **headers: object) -> Reply:
        method = "PUT" if verb == "load" else "POST"
        return self.call(method, f"/api/transaction/{verb}", body, db=self.database, label=label, **headers)

    def state(self, label: str) -> str:
        return str(self.call("GET", f"/api/{self.database}/get_load_state?label={label}")["state"])

    def call(self, method: str, path: str, body: Body = b"", **headers: object) -> Reply:
        status, text = self.request(method, path, body, **headers)
        assert status == 200, (status, text)
        reply: Reply = json.loads(text)
        return reply

    def request(self, method: str, path: str, body: Body = b"", **headers: object) -> tuple[int, str]:
        connection = http.client.HTTPConnection(self.server.host, self.server.http_port, blocksize=1 << 20)
        try:
            encoded = {name: str(value).encode() for name, value in (self.login | headers).items()}
            connection.request(method, path, body.encode() if isinstance(body, str) else body, encoded)
            answer = connection.getresponse()
            return answer.status, answer.read().decode()
        finally:
            connection.close()


def rejected_rows(url: str) -> list[str]:
    with without_proxy.open(url) as answer:
        assert answer.headers["Content-Type"].startswith("text/plain")
        return str(answer.read().decode()).splitlines()
