"""`--web-config-file`, in the format of Prometheus's exporter-toolkit."""

import re
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from gpuvigil.clients.files import read_text
from gpuvigil.core.errors import InputError
from gpuvigil.formats.text import UnreadableError
from gpuvigil.formats.yaml_text import read_yaml
from gpuvigil.node.agent.door import Door

_BCRYPT = re.compile(r"\$2[abxy]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")
_VERIFY = {
    "": ssl.CERT_NONE,
    "NoClientCert": ssl.CERT_NONE,
    "RequestClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
_Version = Literal["TLS10", "TLS11", "TLS12", "TLS13"]


class _Tls(Struct, forbid_unknown_fields=True):
    """A key that is not here could be meant to keep someone out, so it is refused."""

    cert_file: str
    key_file: str
    client_auth_type: str = ""
    client_ca_file: str = ""
    min_version: _Version = "TLS12"
    max_version: _Version = "TLS13"
    cipher_suites: object = None
    curve_preferences: object = None
    prefer_server_cipher_suites: object = None


class _Http(Struct, forbid_unknown_fields=True):
    http2: object = None
    headers: dict[str, str] | None = None


class _Config(Struct, forbid_unknown_fields=True):
    tls_server_config: _Tls | None = None
    http_server_config: _Http | None = None
    basic_auth_users: dict[str, str] | None = None


def load_door(path: Path) -> tuple[Door, Sequence[Path]]:
    """And the files that it came from. Raises InputError."""
    try:
        config = msgspec.convert(read_yaml(read_text(path)) or {}, _Config)
    except UnreadableError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is no web config that the agent can follow: {error}") from None

    users = config.basic_auth_users or {}
    if plain := [name for name, hashed in users.items() if not _BCRYPT.fullmatch(hashed)]:
        raise InputError(f"{path}: the password of {plain[0]} is no bcrypt hash")
    headers = (config.http_server_config and config.http_server_config.headers) or {}
    if not all(f"{name}{value}".isprintable() for name, value in headers.items()):
        raise InputError(f"{path}: a header has a line break in it")
    if not (tls := config.tls_server_config):
        return Door(None, users, headers), [path]
    files = [path.parent / it for it in (tls.cert_file, tls.key_file, tls.client_ca_file) if it]
    return Door(_context(tls, path), users, headers), [path, *files]


def _context(tls: _Tls, path: Path) -> ssl.SSLContext:
    if tls.client_auth_type not in _VERIFY:
        raise InputError(
            f"{path}: client_auth_type must be one of {', '.join(filter(None, _VERIFY))}"
        )
    verifies = _VERIFY[tls.client_auth_type] is not ssl.CERT_NONE
    if verifies != bool(tls.client_ca_file):
        raise InputError(f"{path}: client_ca_file and a client_auth_type that verifies go together")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = _VERIFY[tls.client_auth_type]
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if tls.min_version == "TLS13":
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    if tls.max_version != "TLS13":
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(
            path.parent / tls.cert_file, path.parent / tls.key_file, password=""
        )
        if verifies:
            context.load_verify_locations(path.parent / tls.client_ca_file)
    except OSError as error:
        raise InputError(
            f"{path}: its certificate, key or CA cannot be used: {error.strerror}"
        ) from None
    return context
