"""The protocols that we read without a client library."""

import httptools

from fuzz.target import in_pieces, target
from gpuvigil.clients.hostengine import BODY_SIZE, COMMAND, DEVICES, FRAME, MAGIC, read_reply
from gpuvigil.clients.repeated_get import Answer
from gpuvigil.formats.pod_resources import read_allocations
from gpuvigil.formats.text import UnreadableError
from gpuvigil.node.server import Request

ENGINE_HEAD = FRAME.pack(MAGIC, 1, BODY_SIZE, 0x300, 0) + bytes(COMMAND.size)


def _field(number, *parts):
    body = b"".join(parts)
    return bytes([number << 3 | 2, len(body)]) + body


@target(*(ENGINE_HEAD + DEVICES.pack(1, *range(32), *end) for end in ((8, 0), (0, -56))))
def hostengine(data):
    """A count can lead to a restart, so only DCGM's own frame may give one."""
    gpus = read_reply(data).gpus
    assert gpus is None or (0 <= gpus <= 32 and data.startswith(ENGINE_HEAD[:12]))
    return gpus is not None


@target(
    "HTTP/1.1 200 OK\r\nContent-Length: 4\r\nConnection: upgrade\r\n\r\nm 1\nHTTP/1.1 404 No\r\n",
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nm \r\n1\r\n1\r\n0\r\n\r\n",
)
def repeated_get(data):
    """Where a read ends makes no difference."""
    body = _body_of([data])
    assert body == _body_of(in_pieces(data))
    assert body is None or b" 200" in data
    return body


def _body_of(pieces):
    reply = Answer(with_headers=True)
    for piece in (*pieces, b""):
        if not reply.is_done:
            reply.feed(piece)
    reply.close()
    return reply.body


@target(
    "GET /v1/report?after=3 HTTP/1.1\r\nAuthorization: Basic YTpi\r\nAccept-Encoding: gzip\r\n\r\n",
    "HEAD /metrics HTTP/1.0\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\nGET / HTTP/1.1\r\n\r\n",
    "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nAuthorization: b\r\n\r\n",
)
def agent_request(data):
    """What is answered if it comes at once is the same request if it trickles in."""
    request = _request_of([data])
    assert request is None or request == _request_of(in_pieces(data))
    return request


def _request_of(pieces):
    request = Request("")
    try:
        for piece in pieces:
            request.feed(piece)
            if request.is_whole:
                return request.method, request.target, request.headers
    except httptools.HttpParserCallbackError:
        raise  # One of our own methods has failed.
    except httptools.HttpParserError:
        return None
    finally:
        request.close()


@target(
    _field(
        1,
        _field(1, b"pod"),
        b"\x20\x81\x01\x2d\0\0\0\0",
        _field(3, _field(1, b"main"), _field(2, _field(1, b"nvidia.com/gpu"), _field(2, b"GPU-a"))),
        _field(3, _field(5, _field(2, b"claim"), _field(4, _field(3, b"a"), _field(4, b"gpu-0")))),
    )
)
def pod_resources(data):
    """In protobuf, two messages in a row are one with the lists of both."""
    try:
        allocations = read_allocations(data)
    except UnreadableError:
        return None
    assert read_allocations(data * 2) == allocations * 2
    return allocations
