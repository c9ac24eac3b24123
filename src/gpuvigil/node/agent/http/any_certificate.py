"""TLS that requires a client certificate but does not verify it. Python's `ssl` cannot do that."""

import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from OpenSSL import SSL, crypto


def wrapper(
    cert_file: Path, key_file: Path, lowest: int, highest: int
) -> Callable[[socket.socket], ssl.SSLSocket]:
    """Return a function that wraps a socket. The certificate and key must be a valid pair."""
    context = SSL.Context(SSL.TLS_SERVER_METHOD)
    context.set_min_proto_version(lowest)
    context.set_max_proto_version(highest)
    context.use_certificate_chain_file(str(cert_file))
    context.use_privatekey_file(str(key_file))
    context.set_verify(SSL.VERIFY_PEER | SSL.VERIFY_FAIL_IF_NO_PEER_CERT, lambda *_: True)
    # Without one, OpenSSL fails each client that resumes a session.
    context.set_session_id(b"gpuvigil")
    return lambda plain: cast(ssl.SSLSocket, _Connection(context, plain))


class _Connection:
    """The part of `ssl.SSLSocket` that the server uses, with the same errors."""

    def __init__(self, context: SSL.Context, plain: socket.socket) -> None:
        self.fileno, self.close = plain.fileno, plain.close
        self._tls = SSL.Connection(context, plain)
        self._tls.set_accept_state()

    def do_handshake(self) -> None:
        _call(self._tls.do_handshake)

    def recv(self, size: int) -> Any:
        return _call(self._tls.recv, size)

    def send(self, data: bytes) -> Any:
        return _call(self._tls.send, data)

    def getpeercert(self, binary_form: bool) -> bytes | None:
        certificate = self._tls.get_peer_certificate()
        return crypto.dump_certificate(crypto.FILETYPE_ASN1, certificate) if certificate else None


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except SSL.WantReadError:
        raise ssl.SSLWantReadError from None
    except SSL.WantWriteError:
        raise ssl.SSLWantWriteError from None
    except SSL.Error as error:
        raise ssl.SSLError(str(error)) from None
