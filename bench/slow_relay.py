"""Stands in front of the S3 server and delays each request, as the distance to a real one would."""

import fcntl
import os
import socket
import threading
import time
from contextlib import suppress

from harness.waiting import LOOPBACK

PIPE_BYTES = 1 << 20


class SlowRelay:
    def __init__(self, service_port: int, delay_seconds: float) -> None:
        self.service_port = service_port
        self.delay_seconds = delay_seconds
        self.listener = socket.create_server((LOOPBACK, 0), backlog=512)
        self.address = f"http://{LOOPBACK}:{self.listener.getsockname()[1]}"
        self.request_lines: list[bytes] = []
        threading.Thread(target=self._accept, daemon=True).start()

    def data_requests(self) -> int:
        return sum(b".parquet" in line for line in self.request_lines)

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._serve, args=(self.listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection((LOOPBACK, self.service_port)) as service:
            for connection in (client, service):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=_copy, args=(service, client), daemon=True)
            replies.start()
            with suppress(OSError):
                while data := client.recv(1 << 16):
                    if data.startswith((b"GET ", b"HEAD ")):
                        self.request_lines.append(data.partition(b"\r")[0])
                        time.sleep(self.delay_seconds)
                    service.sendall(data)
            with suppress(OSError):
                service.shutdown(socket.SHUT_RDWR)
            replies.join()


def _copy(source: socket.socket, destination: socket.socket) -> None:
    """Inside the kernel, so that the relay takes little of the processor from the engines."""
    pipe_out, pipe_in = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(pipe_in, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with suppress(OSError):
        while waiting := os.splice(source.fileno(), pipe_in, PIPE_BYTES):
            while waiting:
                waiting -= os.splice(pipe_out, destination.fileno(), waiting)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)
    os.close(pipe_out)
    os.close(pipe_in)
