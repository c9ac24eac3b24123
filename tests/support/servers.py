"""Servers that can misbehave in ways that an HTTP library would not allow."""

import random
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from itertools import count

from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 256

    def __init__(self, address, handler, tls):
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, None)
        self.handler, self.tls, self.requests = handler, tls, []
        self.port = self.server_address[1]
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        self.target = f"{host}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.target}/metrics"

    def finish_request(self, connection, _address):
        connection.settimeout(30)
        with suppress(OSError):
            if self.tls:
                connection = self.tls.wrap_socket(connection, server_side=True)
            with connection:
                self.requests.append(request := _request_from(connection))
                if answer := self.handler(request, connection):
                    connection.sendall(answer)


def _request_from(connection):
    """Bash sends a GET line by line. To close with a part of it unread would reset the answer."""
    data = connection.recv(65536)
    while data.startswith(b"GET ") and b"\r\n\r\n" not in data and (more := connection.recv(65536)):
        data += more
    return data.decode("latin-1")


@contextmanager
def raw_server(handler, host="127.0.0.1", port=0, tls=None):
    with Server((host, port), handler, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def response(body=b"", status=200, headers=""):
    head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\nConnection: close\r\n{headers}"
    return f"{head}\r\n".encode() + body


def always(*args, **kwargs):
    answer = response(*args, **kwargs)
    return lambda *_: answer


def live(host="node-a", gpus=None):
    """An exporter whose values change with every request."""
    gpus, collections = gpus_of(host) if gpus is None else gpus, count()
    return lambda *_: response(render_page(gpus, next(collections)))


def silent(_request, connection):
    connection.recv(1)


def trickling(_request, connection):
    connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    for _ in range(1000):
        connection.sendall(b"# more\n")
        threading.Event().wait(0.05)


def endless(_request, connection):
    connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    for _ in range(1000):
        connection.sendall(b"# more\n" * 100_000)


def closed_port():
    """It is below the range that the kernel gives out, so no other test's server gets it."""
    while True:
        port = random.SystemRandom().randrange(11000, 20000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
