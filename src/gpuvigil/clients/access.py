"""The TLS settings, credentials and proxy for connecting to a server."""

import base64
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpuvigil.core.errors import InputError
from gpuvigil.formats.text import BLANKS


@dataclass(frozen=True)
class Access:
    tls: ssl.SSLContext | None = None
    """None verifies the server against the system's roots."""
    server_name: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    proxies: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Proxies by scheme, and the exceptions under "no", as in urllib."""
    key: bytes | None = field(default=None, repr=False)
    """What an agent's report must be signed with."""

    @property
    def scheme(self) -> str:
        """The scheme for an address that has none."""
        return "https" if self.tls else "http"


def tls_context(
    ca_file: Path | None, cert_file: Path | None, key_file: Path | None, verify: bool = True
) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"{ca_file} is not a readable PEM certificate: {error.strerror}") from None
    # From 3.13 Python refuses certificates that Go tools such as kubectl accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if cert_file:
        try:
            # The empty password makes an encrypted key fail, where OpenSSL would prompt.
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            raise InputError(
                f"{cert_file} and its key are not a matching, unencrypted PEM pair: "
                f"{error.strerror}"
            ) from None
    return context


def basic_auth(username: str, password: str) -> dict[str, str]:
    pair = f"{username}:{password}".encode(errors="surrogateescape")
    return {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}


def bearer_auth(token: str) -> dict[str, str]:
    token = token.strip(BLANKS + "\n")
    if not (token.isascii() and token.isprintable()):
        raise InputError("a bearer token must be one line of ASCII text")
    return {"Authorization": f"Bearer {token}"}
