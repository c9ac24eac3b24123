"""Asks a DCGM hostengine for its GPUs, without DCGM being installed.

The protocol is internal to DCGM. This request is the same from 3.0.4 to 4.6.0, and any other answer
means "cannot tell". The list comes from a cache, so it does not prove that data is fresh.
"""

import asyncio
import os
import socket
import struct

from gpuvigil.core.monitoring.causes import HostengineStatus
from gpuvigil.core.text import counted, span

DEFAULT_PORT = 5555

FRAME = struct.Struct("<IIiii")  # magic, request id, body length, type, status
COMMAND = struct.Struct("<6I")  # length, module, subcommand, connection id, request id, version
DEVICES = struct.Struct("<i32Iii")  # active only, GPU ids, count, result
MAGIC = 0xADBCBCAD
BODY_SIZE = COMMAND.size + DEVICES.size
NVML_NOT_LOADED = -56

_REQUEST_ID = 1
_MODULE_COMMAND = 0x0300
_GET_ALL_DEVICES = 34
_MAX_DEVICES = 32
_REQUEST = (
    FRAME.pack(MAGIC, _REQUEST_ID, BODY_SIZE, _MODULE_COMMAND, 0)
    + COMMAND.pack(BODY_SIZE, 0, _GET_ALL_DEVICES, 0, _REQUEST_ID, 1 << 24 | BODY_SIZE)
    + DEVICES.pack(1, *[0] * _MAX_DEVICES, 0, 0)
)
_UNKNOWN_PROTOCOL = HostengineStatus(None, "its answer has an unknown protocol version")


async def ask_hostengine(host: str, port: int, timeout: float) -> HostengineStatus:
    """Ask for the GPUs. Never raises. An empty list is asked for twice: it can cause a restart."""
    answer = await _ask(host, port, timeout)
    return await _ask(host, port, timeout) if answer.gpus == 0 else answer


async def _ask(host: str, port: int, timeout: float) -> HostengineStatus:
    writer = None
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection(host, port)
            writer.write(_REQUEST)
            reply = await reader.readexactly(FRAME.size)
            if _answers_our_request(reply):
                reply += await reader.readexactly(BODY_SIZE)
    except TimeoutError:
        if writer:
            return HostengineStatus(
                0, f"the hostengine takes the connection, but does not answer in {span(timeout)}"
            )
        return HostengineStatus(None, f"no connection to its port {port} within {span(timeout)}")
    except asyncio.IncompleteReadError:
        return HostengineStatus(None, "it closed the connection without an answer")
    except (socket.gaierror, UnicodeError):
        return HostengineStatus(None, f"its name {host} does not resolve")
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else "cannot connect"
        return HostengineStatus(None, f"its port {port}: {cause.lower()}")
    finally:
        if writer:
            writer.transport.abort()
    return read_reply(reply)


def _answers_our_request(reply: bytes) -> bool:
    magic, request_id, size, _, status = FRAME.unpack_from(reply)
    return (magic, request_id, size, status) == (MAGIC, _REQUEST_ID, BODY_SIZE, 0)


def read_reply(reply: bytes) -> HostengineStatus:
    """Parse a reply. Never raises."""
    if len(reply) != FRAME.size + BODY_SIZE or not _answers_our_request(reply):
        return _UNKNOWN_PROTOCOL
    *_, count, result = DEVICES.unpack_from(reply, FRAME.size + COMMAND.size)
    # Without NVML, DCGM up to 4.4 gives an error, and later ones an empty list.
    if result == NVML_NOT_LOADED:
        return HostengineStatus(0, "the hostengine answers that it has no NVML")
    if result != 0:
        return HostengineStatus(None, f"it answers with DCGM status {result}")
    if not 0 <= count <= _MAX_DEVICES:
        return _UNKNOWN_PROTOCOL
    return HostengineStatus(count, f"the hostengine lists {counted(count, 'GPU')}")
