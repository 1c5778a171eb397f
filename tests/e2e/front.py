"""An HTTP proxy in front of one of our services, which adds what the service lacks: logins, paging and faults."""

import hashlib
import hmac
import http.client
import json
import re
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote

from harness.services import S3_ACCESS_KEY, S3_REGION, S3_SECRET_KEY
from harness.waiting import LOOPBACK


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes

    @property
    def form(self):
        return dict(parse_qsl(self.body.decode()))

    @property
    def bearer(self):
        return self.headers.get("authorization", "").removeprefix("Bearer ")

    @property
    def query_text(self):
        return "&".join(f"{quote(key, safe='')}={quote(value, safe='')}" for key, value in sorted(self.query.items()))


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    is_cut_short: bool = False

    @classmethod
    def json(cls, value, status=200):
        return cls(status, json.dumps(value).encode())

    @classmethod
    def s3_error(cls, status, code):
        return cls(status, f"<Error><Code>{code}</Code></Error>".encode())


class Front:
    """Subclasses override `answer`. A test may set `fault`, which answers in its place unless it returns None."""

    def __init__(self, service_port):
        self.service_port = service_port
        self.fault = lambda request: None
        self.exchanges = []
        self.server = ThreadingHTTPServer((LOOPBACK, 0), _Handler, bind_and_activate=False)
        self.server.front, self.server.request_queue_size = self, 128
        self.server.server_bind()
        self.server.server_activate()
        self.address = f"http://{LOOPBACK}:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def answer(self, request):
        return self.forward(request)

    def forward(self, request):
        with closing(http.client.HTTPConnection(LOOPBACK, self.service_port, timeout=60)) as connection:
            target = f"{request.path}?{request.query_text}".rstrip("?")
            connection.request(request.method, target, request.body or None, request.headers)
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            for name in ["connection", "transfer-encoding", *(["content-length"] if request.method != "HEAD" else [])]:
                headers.pop(name, None)
            return Response(response.status, response.read(), headers)

    def forward_as_s3_owner(self, request):
        """MinIO checks this signature, which shows that `signature` is right."""
        date = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers = {name: request.headers[name] for name in ["host", "range", "if-match"] if name in request.headers}
        headers |= {"x-amz-date": date, "x-amz-content-sha256": hashlib.sha256(b"").hexdigest()}
        signed = Request(request.method, quote(unquote(request.path)), request.query, headers, b"")
        names, scope = ";".join(sorted(headers)), f"{date[:8]}/{S3_REGION}/s3/aws4_request"
        proof = f"SignedHeaders={names}, Signature={signature(signed, names, scope, S3_SECRET_KEY)}"
        headers["authorization"] = f"AWS4-HMAC-SHA256 Credential={S3_ACCESS_KEY}/{scope}, {proof}"
        return self.forward(signed)

    def statuses(self, text=""):
        """Of the answers so far, to requests whose path holds `text`."""
        return [response.status for request, response in self.exchanges if text in request.path]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        front = self.server.front
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(self.command, path, dict(parse_qsl(query, keep_blank_values=True)), headers, body)
        response = front.fault(request) or front.answer(request)
        front.exchanges.append((request, response))
        self.send_response_only(response.status)
        for name, value in {"content-length": len(response.body), **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body[: len(response.body) // 2] if response.is_cut_short else response.body)
        self.close_connection = response.is_cut_short

    do_DELETE = do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


def first(count, fault):
    """A fault that strikes `count` times, and is then over."""
    remaining, lock = [count], threading.Lock()

    def limited(request):
        with lock:
            response = fault(request) if remaining[0] else None
            remaining[0] -= response is not None
            return response

    return limited


def signature(request, names, scope, secret):
    """AWS Signature Version 4."""
    path = request.path if "/s3/" in scope else quote(request.path)
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    canonical = [request.method, path, request.query_text, headers, names, hashlib.sha256(request.body).hexdigest()]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{digest}"]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def signer(request, service, secrets):
    """The access key that rightly signed the request for `service`, which is `region/name`, or None."""
    pattern = rf"Credential=([^/]+)/(\d+/{service}/aws4_request), SignedHeaders=(\S+), Signature=(\w+)"
    if found := re.search(pattern, request.headers.get("authorization", "")):
        key, scope, names, given = found.groups()
        if key in secrets and signature(request, names, scope, secrets[key]) == given:
            return key
    return None
