"""A large simulated fleet, in a process of its own.

Each node has its own loopback address, on which one server answers for all. Pages and reports are
rendered once for the fleet, and only the node's names are filled in, which takes little CPU.
"""

import asyncio
import multiprocessing
import resource
import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import parse_qsl
from zlib import crc32

import msgspec

from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.sim.agent import SimAgent
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.host import SimHost
from gpuvigil.sim.page import render_page

_NAME, _STEM, _NONCE = "<node>", "<stem>", "<nonce>"
_SAMPLE_EVERY = 30.0


def name_of(number):
    """As long as a name on GKE can be."""
    return f"gke-training-cluster-europe-west4-h100-pool-{crc32(b'%d' % number):08x}-{number:05}"


def uuids_of(number):
    return [f"GPU-{number:08x}{it.uuid[12:]}" for it in gpus_of(_NAME)]


def host_of(number):
    return f"127.9.{number // 250}.{number % 250 + 1}"


@dataclass(frozen=True)
class Settings:
    has_check_fields: bool = False
    keeps_idle: float = 10.0
    """dcgm-exporter closes an idle connection after this many seconds."""
    tls: object = None


@dataclass(frozen=True)
class Fleet:
    size: int
    port: int
    pipe: object

    @property
    def addresses(self):
        return [(host_of(number), self.port) for number in range(self.size)]

    def waiting_nodes(self):
        """Return the nodes whose agent has a long poll open."""
        self.pipe.send(None)
        return self.pipe.recv()

    def break_a_gpu(self, number):
        self.pipe.send(number)


@contextmanager
def simulated_fleet(size, **settings):
    """Healthy nodes with 8 GPUs. Each has an exporter that collects every 0.5 s, and an agent."""
    ours, theirs = multiprocessing.Pipe()
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        listener.bind(("", 0))
        listener.listen(4096)
        process = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(_Server(Settings(**settings), theirs).run(listener)),
            daemon=True,
        )
        process.start()
        fleet = Fleet(size, listener.getsockname()[1], ours)
    try:
        yield fleet
    finally:
        process.terminate()
        process.join()


class _Server:
    def __init__(self, settings, pipe):
        self.settings, self.broken, self.waiting = settings, set(), {}
        self._pipe = pipe
        self._host = SimHost(_NAME, gpus_of(_NAME), 0.5)
        for gpu in self._host.gpus:
            gpu.has_check_fields = settings.has_check_fields
        self.agents = [SimAgent(self._host, check_times=CheckTimes()) for _ in range(2)]
        for agent in self.agents:
            agent.settle()
        self.agents[1].log_xid(self._host.gpus[0], 79)
        self._template = lru_cache(8)(self._render)

    async def run(self, listener):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        loop = asyncio.get_running_loop()
        loop.add_reader(self._pipe, self._obey)
        server = await loop.create_server(
            lambda: _Connection(self), sock=listener, backlog=4096, ssl=self.settings.tls
        )
        await server.serve_forever()

    def body(self, number, what):
        text = (b"%08x" % number).join(self._template(what, int(2 * time.time())))
        return text.replace(_NAME.encode(), name_of(number).encode())

    def _render(self, what, collection):
        if what == "page":
            text = render_page(self._host.gpus, collection % 1_000_000)
        else:
            text = msgspec.json.encode(self.agents[what].report(_NONCE))
        for gpu in self._host.gpus:
            text = text.replace(gpu.uuid.encode(), f"GPU-{_STEM}{gpu.uuid[12:]}".encode())
        return text.split(_STEM.encode())

    def _obey(self):
        if (number := self._pipe.recv()) is None:
            self._pipe.send(sorted(self.waiting))
            return
        self.broken.add(number)
        if connection := self.waiting.get(number):
            connection.report()


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self._server, self._request, self._timer = server, b"", None

    def connection_made(self, transport):
        high, low = map(int, transport.get_extra_info("sockname")[0].split(".")[2:])
        self._transport, self._number = transport, 250 * high + low - 1

    def connection_lost(self, _):
        self._stop_waiting()

    def data_received(self, data):
        self._request += data
        if not self._request.endswith(b"\r\n\r\n"):
            return
        self._stop_waiting()
        path, _, query = self._request.split(b" ", 2)[1].decode().partition("?")
        self._query, self._closes = dict(parse_qsl(query)), b"Connection: close" in self._request
        self._request = b""
        if path == "/metrics":
            self._send(self._server.body(self._number, "page"))
        elif self._query.get("after") == str(self._sequence()):
            self._server.waiting[self._number] = self
            self._later(min(float(self._query["wait"]), _SAMPLE_EVERY), self.report)
        else:
            self.report()

    def report(self):
        self._stop_waiting()
        body = self._server.body(self._number, self._number in self._server.broken)
        self._send(body.replace(_NONCE.encode(), self._query["nonce"].encode()))

    def _sequence(self):
        return self._server.agents[self._number in self._server.broken].sequence

    def _send(self, body):
        head = b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n\r\n"
        self._transport.write(head % len(body) + body)
        if self._closes:
            self._transport.close()
        else:
            self._later(self._server.settings.keeps_idle, self._transport.close)

    def _later(self, seconds, action):
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def _stop_waiting(self):
        if self._timer:
            self._timer.cancel()
        if self._server.waiting.get(self._number) is self:
            del self._server.waiting[self._number]
