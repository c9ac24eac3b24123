"""Decides who may see workloads, serial numbers and kernel lines on the watch's pages."""

import base64
import hmac
import re
from contextlib import suppress

from gpuvigil.node.server import Request

# A mesh's sidecar connects from another loopback address, such as 127.0.0.6.
_OWN_ADDRESSES = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
# A web site can point its own name at 127.0.0.1, and a proxy on this host passes on its name.
_OWN_NAMES = re.compile(r"(?:localhost|127\.0\.0\.1|\[::1\])(?::\d+)?", re.IGNORECASE)


def is_trusted(request: Request, token: bytes | None) -> bool:
    headers = request.headers
    is_local = request.peer in _OWN_ADDRESSES and _OWN_NAMES.fullmatch(headers.get("host", ""))
    if is_local and headers.keys().isdisjoint(("forwarded", "x-forwarded-for")):
        return True
    return token is not None and hmac.compare_digest(_given(request), token)


def _given(request: Request) -> bytes:
    """Return a bearer token, or the password of basic auth, which a browser can ask for."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
