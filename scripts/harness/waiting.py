"""Free ports, and waiting for what listens on them."""

import socket
import time
import urllib.request
from collections.abc import Callable
from typing import TypeVar

LOOPBACK = "127.0.0.1"

T = TypeVar("T")

without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_ports_given: set[int] = set()


def free_port() -> int:
    """A port that nothing listens on, and that this process has not been given before."""
    while True:
        with socket.create_server((LOOPBACK, 0)) as listener:
            port: int = listener.getsockname()[1]
        if port not in _ports_given:
            _ports_given.add(port)
            return port


def wait_until(condition: Callable[[], T | None], what: str, seconds: float = 60) -> T:
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return value


def accepts_connections(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


def http_get(port: int, path: str) -> bytes | None:
    """The body of a successful answer."""
    try:
        with without_proxy.open(f"http://{LOOPBACK}:{port}{path}", timeout=5) as answer:
            body: bytes = answer.read()
            return body
    except OSError:
        return None
