"""Turns an address as people type it into one canonical URL."""

import ipaddress
import re
from urllib.parse import urlsplit

from gpuvigil.core.errors import InputError
from gpuvigil.core.model.inventory import Agent

EXPORTER_PORT = 9400

_HOST = re.compile(r"\w[\w.-]{0,252}")
_IPV6 = re.compile(r"[\da-f:.]+(?:%[\w.-]+)?", re.ASCII)


def exporter_url(target: str, scheme: str, port: int) -> str:
    """Return an exporter's URL. `scheme` and `port` are the defaults for a bare host."""
    if "@" in target:
        raise InputError(
            "an address has credentials in it, where they would show in reports: give --username "
            "with --password-file, or the --prometheus- forms of these options, instead"
        )
    is_url = "://" in target
    try:
        parts = urlsplit(target if is_url else f"{scheme}://{_bracketed(target)}")
        host, given_port = parts.hostname or "", parts.port
    except ValueError as error:
        raise InputError(f"{target!r} is not a valid address: {error}") from None
    if parts.scheme not in ("http", "https"):
        raise InputError(f"{target!r} is not an http or https address")
    if re.search(r"\s", target) or not _is_host(host) or given_port == 0:
        raise InputError(f"{target!r} is neither a URL, a host[:port] nor an existing file")

    if given_port is None:
        given_port = {"http": 80, "https": 443}[parts.scheme] if is_url else port
    path = parts.path if parts.path.strip("/") else "/metrics"
    query = f"?{parts.query}" if parts.query else ""
    return f"{parts.scheme}://{_bracketed(host)}:{given_port}{path}{query}"


def agent_beside(url: str, port: int | None) -> Agent | None:
    """Return the agent on the same host as this exporter, if a port is given."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    return Agent(f"{parts.scheme}://{_bracketed(host)}:{port}", host) if port else None


def hostengine_host(address: str, keeps_loopback: bool) -> str | None:
    """Return the host label that dcgm-exporter takes from `-r`. None means this host."""
    if address.lower().startswith(("unix:", "vsock:")):
        return None
    address = re.sub(r"(?i)^tcp://", "", address)
    with_port = re.fullmatch(r"(?:\[(.*)\]|([^:]*)):\d*", address)
    host = (with_port[1] or with_port[2]) if with_port else address
    is_loopback = re.fullmatch(r"(?i)localhost|127(?:\.\d+){3}|\[?::1\]?", host or "")
    return None if is_loopback and not keeps_loopback else host


def spelled_address(host: str | None, port: int) -> str:
    return f"{_bracketed(host or '0.0.0.0')}:{port}"


def base_url(address: str, scheme: str) -> str:
    """Return Prometheus's base URL with its path prefix, also if an API path was pasted."""
    url = urlsplit(exporter_url(address, scheme, 9090))
    prefix = re.sub(r"/(metrics|graph|query|api/v1(/query)?)?/?$", "", url.path, count=1)
    return f"{url.scheme}://{url.netloc}{prefix}"


def _is_host(host: str) -> bool:
    if ":" in host:
        # ipaddress takes any text for a zone, also what no URL can hold.
        return bool(_IPV6.fullmatch(host)) and _bracketed(host) != host
    try:
        return bool(_HOST.fullmatch(host) and host.encode("idna"))
    except UnicodeError:
        return False


def _bracketed(host: str) -> str:
    try:
        return f"[{ipaddress.IPv6Address(host)}]"
    except ValueError:
        return host
