"""Trino's client protocol, as plain requests: for tests that look at the documents and headers themselves."""

import json
from collections.abc import Iterator, Mapping
from http.client import HTTPConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from harness.waiting import LOOPBACK


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes

    @property
    def document(self) -> Any:
        return json.loads(self.body)


class Protocol:
    """One connection, which sends `headers` with every statement."""

    def __init__(self, port: int, headers: Mapping[str, str] | None = None) -> None:
        self.connection = HTTPConnection(LOOPBACK, port, timeout=120)
        self.headers = {"X-Trino-User": "root", **(headers or {})}

    def request(
        self, method: str, address: str, body: str | bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        target = urlsplit(address)._replace(scheme="", netloc="").geturl()
        payload = body.encode() if isinstance(body, str) else body
        self.connection.request(method, target, payload, {**self.headers, **(headers or {})})
        response = self.connection.getresponse()
        return Reply(response.status, {name.lower(): value for name, value in response.getheaders()}, response.read())

    def post(self, statement: str | bytes, headers: Mapping[str, str] | None = None) -> Reply:
        return self.request("POST", "/v1/statement", statement, headers)

    def replies(self, statement: str, headers: Mapping[str, str] | None = None) -> Iterator[Reply]:
        reply = self.post(statement, headers)
        yield reply
        while following := reply.document.get("nextUri"):
            reply = self.request("GET", following)
            yield reply

    def answer(self, statement: str, headers: Mapping[str, str] | None = None) -> dict[str, Any]:
        """All that a client keeps of the replies, apart from an error's words."""
        answer: dict[str, Any] = {}
        for reply in self.replies(statement, headers):
            document = reply.document
            if error := document.get("error"):
                return {key: error[key] for key in ("errorName", "errorCode", "errorType")}
            answer |= {key: document[key] for key in ("columns", "updateType", "updateCount") if key in document}
            answer["data"] = answer.get("data", []) + document.get("data", [])
            answer |= {name: value for name, value in reply.headers.items() if name.startswith("x-trino-")}
        return answer
