"""A TCP relay in front of one of our services, to see what is asked of it and to make it hang."""

import socket
import threading
from contextlib import suppress

from harness.waiting import LOOPBACK


class Relay:
    def __init__(self, service_port, address=(LOOPBACK, 0)):
        self.service_port = service_port
        self.listener = socket.create_server(address)
        self.port = self.listener.getsockname()[1]
        self.sockets = [self.listener]
        self.requests = []
        self.is_holding = threading.Event()
        self.released = threading.Event()
        self.held_text = None
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self, text=b""):
        """Delays every request that contains `text`, until `release`."""
        self.released.clear()
        self.held_text = text

    def release(self):
        self.held_text = None
        self.released.set()

    def close(self):
        """Refuses new connections and breaks the open ones."""
        self.release()
        self._end(self.sockets)

    def break_connections(self):
        self._end(self.sockets[1:])

    @staticmethod
    def _end(sockets):
        for connection in sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                try:
                    service = socket.create_connection((LOOPBACK, self.service_port))
                except ConnectionRefusedError:
                    client.close()
                    continue
                self.sockets += [client, service]
                threading.Thread(target=self._copy, args=(client, service, self._inspect), daemon=True).start()
                threading.Thread(target=self._copy, args=(service, client), daemon=True).start()

    def _inspect(self, request):
        self.requests.append(request)
        held_text = self.held_text
        if held_text is not None and held_text in request:
            self.is_holding.set()
            self.released.wait()

    @staticmethod
    def _copy(source, destination, on_data=lambda data: None):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                on_data(data)
                destination.sendall(data)
            destination.shutdown(socket.SHUT_WR)
