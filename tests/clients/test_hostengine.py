"""The bytes here come from DCGM's headers, not from our own definitions."""

import asyncio
import struct

import pytest

from gpuvigil.clients.hostengine import ask_hostengine
from tests.support.servers import closed_port, silent

HEAD = bytes.fromhex(
    "adbcbcad 01000000 a4000000 00030000 00000000"
    "a4000000 00000000 22000000 00000000 01000000 a4000001"
)


def answering(count, result, head=HEAD):
    return lambda *_: head + struct.pack("<i32Iii", 1, *range(32), count, result)


def ask(port, timeout=10):
    return asyncio.run(ask_hostengine("127.0.0.1", port, timeout))


def test_the_request(serve):
    server = serve(answering(8, 0))
    assert ask(server.port).gpus == 8
    assert server.requests == [(HEAD + b"\1\0\0\0" + bytes(136)).decode("latin-1")]


@pytest.mark.parametrize(
    ("handler", "gpus", "detail"),
    [
        (answering(0, -56), 0, "has no NVML"),
        (answering(0, 0), 0, "lists 0 GPUs"),
        (answering(0, -12), None, "status -12"),
        (answering(99, 0), None, "unknown protocol version"),
        (answering(8, 0, HEAD[:16] + struct.pack("<i", -12) + HEAD[20:]), None, "unknown protocol"),
        (lambda *_: b"HTTP/1.1 400 Bad Request\r\n\r\n", None, "unknown protocol version"),
        (lambda *_: HEAD, None, "closed the connection"),
    ],
)
def test_answers(serve, handler, gpus, detail):
    answer = ask(serve(handler).port)
    assert answer.gpus == gpus
    assert detail in answer.detail


def test_silence_is_blind_on_the_second_try(serve):
    server = serve(silent)
    assert ask(server.port, timeout=0.5).gpus == 0
    # Another test's watch may still scrape a stopped server that had this port.
    assert sum(it.startswith(HEAD.decode("latin-1")) for it in server.requests) == 2


def test_a_closed_port_tells_nothing():
    assert ask(closed_port()).gpus is None
