"""Loads `--web-config-file`, which has the format of Prometheus's exporter-toolkit."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from gpuvigil.app.agent.web_tls import TlsConfig, load_tls
from gpuvigil.clients.files import read_text
from gpuvigil.core.errors import InputError
from gpuvigil.formats.text import UnreadableError
from gpuvigil.formats.yaml_text import read_yaml
from gpuvigil.node.agent.http.auth import WebAuth

log = logging.getLogger(__name__)

_BCRYPT = re.compile(r"\$2[abxy]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")


class _Http(Struct, forbid_unknown_fields=True):
    http2: object = None
    headers: dict[str, str] | None = None


class _Config(Struct, forbid_unknown_fields=True):
    tls_server_config: TlsConfig | None = None
    rate_limit: object = None
    http_server_config: _Http | None = None
    basic_auth_users: dict[str, str] | None = None


def load_web_config(path: Path) -> tuple[WebAuth, Sequence[Path]]:
    """Return the settings and the files that they came from. Raises InputError."""
    try:
        config = msgspec.convert(read_yaml(read_text(path)) or {}, _Config)
    except UnreadableError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not a web config that the agent can follow: {error}") from None

    users = config.basic_auth_users or {}
    if plain := [name for name, hashed in users.items() if not _BCRYPT.fullmatch(hashed)]:
        raise InputError(f"{path}: the password of {plain[0]} is not a bcrypt hash")
    headers = (config.http_server_config and config.http_server_config.headers) or {}
    if not all(f"{name}{value}".isprintable() for name, value in headers.items()):
        raise InputError(f"{path}: a header has a line break in it")
    if config.rate_limit:
        log.warning("%s: rate_limit has no effect, since no request makes the agent sample", path)
    if not ((tls := config.tls_server_config) and tls.is_on):
        return WebAuth(None, users, headers), [path]
    files = [path.parent / it for it in tls.files]
    return WebAuth(load_tls(tls, path), users, headers), [path, *files]
