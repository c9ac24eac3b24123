"""The TLS settings and credentials for one kind of server."""

import os
import urllib.request
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from gpuvigil.clients.access import Access, basic_auth, bearer_auth, tls_context
from gpuvigil.clients.files import read_secret
from gpuvigil.core.errors import InputError


class AccessConfig(Struct, frozen=True):
    """No flag takes a secret itself, since it would show in `ps` and in the shell's history."""

    flag_prefix: ClassVar[str] = ""

    ca_file: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None
    tls_server_name: str | None = None
    insecure: bool = False
    username: str | None = None
    password_file: Path | None = None
    bearer_token_file: Path | None = None


def read_access(config: AccessConfig, command: str, use_proxy: bool = False) -> Access:
    """Read the files and variables that the settings name. Raises InputError."""
    flag = f"--{config.flag_prefix}".replace("_", "-")
    variable = f"GPUVIGIL_{command}_{config.flag_prefix}".upper()
    password = _secret(config.password_file, f"{variable}PASSWORD")
    token = _secret(config.bearer_token_file, f"{variable}BEARER_TOKEN")
    if bool(config.username) != bool(password):
        raise InputError(f"{flag}username goes with {flag}password-file or {variable}PASSWORD")
    if config.username and token:
        raise InputError("give basic auth or a bearer token, not both")
    if config.client_key and not config.client_cert:
        raise InputError(f"{flag}client-key needs {flag}client-cert")

    headers = bearer_auth(token) if token else {}
    if config.username and password:
        headers = basic_auth(config.username, password)
    tls = None
    if config.ca_file or config.client_cert or config.tls_server_name or config.insecure:
        files = config.ca_file, config.client_cert, config.client_key
        tls = tls_context(*files, verify=not config.insecure)
    proxies = urllib.request.getproxies_environment() if use_proxy else {}
    return Access(tls, config.tls_server_name, headers, proxies)


def _secret(file: Path | None, variable: str) -> str | None:
    return read_secret(file) if file else os.environ.get(variable) or None
