"""Builds the agent's TLS settings from the `tls_server_config` of a web config."""

import os
import socket
import ssl
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct

from gpuvigil.core.errors import InputError
from gpuvigil.node.server import Tls

_ANY_CERTIFICATE = ("RequireAnyClientCert", "RequireClientCert")
_VERIFY = {
    "": ssl.CERT_NONE,
    "NoClientCert": ssl.CERT_NONE,
    "RequestClientCert": ssl.CERT_NONE,
    **dict.fromkeys(_ANY_CERTIFICATE, ssl.CERT_NONE),
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
_Version = Literal["TLS10", "TLS11", "TLS12", "TLS13"]


class TlsConfig(Struct, forbid_unknown_fields=True):
    """An unknown key is an error, because it may be meant to restrict access."""

    cert_file: str = ""
    key_file: str = ""
    client_ca_file: str = ""
    cert: str = ""
    key: str = ""
    client_ca: str = ""
    client_auth_type: str = ""
    client_allowed_sans: frozenset[str] | None = None
    min_version: _Version = "TLS12"
    max_version: _Version = "TLS13"
    cipher_suites: object = None
    curve_preferences: object = None
    prefer_server_cipher_suites: object = None

    @property
    def files(self) -> list[str]:
        return [it for it in (self.cert_file, self.key_file, self.client_ca_file) if it]

    @property
    def is_on(self) -> bool:
        return any((self.files, self.cert, self.key, self.client_ca, self.client_auth_type))


def load_tls(config: TlsConfig, path: Path) -> Tls:
    """`path` is the web config file. Raises InputError."""
    if flaw := _flaw(config):
        raise InputError(f"{path}: {flaw}")
    try:
        wrap = _wrapper(config, path.parent)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: its certificate, key or CA cannot be used: {cause}") from None
    if config.client_allowed_sans is None:
        return Tls(wrap)
    return Tls(wrap, partial(_has_one_of, config.client_allowed_sans))


def _flaw(config: TlsConfig) -> str | None:
    policy = config.client_auth_type
    if not ((config.cert_file or config.cert) and (config.key_file or config.key)):
        return "TLS needs both cert_file and key_file"
    if policy not in _VERIFY:
        return f"client_auth_type must be one of {', '.join(filter(None, _VERIFY))}"
    if (config.client_ca_file or config.client_ca) and policy in ("", "NoClientCert"):
        return "client_ca_file needs a client_auth_type that asks for a certificate"
    if config.client_allowed_sans is not None and not policy.startswith("Require"):
        return "client_allowed_sans needs a client_auth_type that requires a certificate"
    return None


def _wrapper(config: TlsConfig, folder: Path) -> Callable[[socket.socket], ssl.SSLSocket]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = _VERIFY[config.client_auth_type]
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    lowest, highest = (
        ssl.TLSVersion.TLSv1_3 if it == "TLS13" else ssl.TLSVersion.TLSv1_2
        for it in (config.min_version, config.max_version)
    )
    context.minimum_version, context.maximum_version = lowest, highest
    if config.client_ca_file:
        context.load_verify_locations(folder / config.client_ca_file)
    elif config.client_ca:
        context.load_verify_locations(cadata=config.client_ca)
    elif context.verify_mode is not ssl.CERT_NONE:
        context.load_default_certs(ssl.Purpose.CLIENT_AUTH)
    with ExitStack() as files:
        cert = folder / config.cert_file if config.cert_file else _in_memory(config.cert, files)
        key = folder / config.key_file if config.key_file else _in_memory(config.key, files)
        context.load_cert_chain(cert, key, password="")
        if config.client_auth_type in _ANY_CERTIFICATE:
            from gpuvigil.node.agent.http.any_certificate import wrapper

            return wrapper(cert, key, lowest, highest)
    return partial(context.wrap_socket, server_side=True, do_handshake_on_connect=False)


def _in_memory(text: str, files: ExitStack) -> Path:
    """Return an in-memory file. OpenSSL reads only files, and a key must not reach the disk."""
    file = os.memfd_create("pem")
    files.callback(os.close, file)
    os.write(file, text.encode())
    return Path(f"/proc/self/fd/{file}")


def _has_one_of(allowed: Collection[str], connection: ssl.SSLSocket) -> bool:
    from cryptography import x509

    with suppress(ValueError, x509.ExtensionNotFound, x509.DuplicateExtension):
        certificate = x509.load_der_x509_certificate(connection.getpeercert(True) or b"")
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return any(str(name.value) in allowed for name in names)
    return False
