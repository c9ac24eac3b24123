"""Builds the liveness probes that the webhook injects. They are bash: the images have no Python.

A wrong address would cause restarts, so no probe is added unless the address is certain.
"""

import re
from functools import cache
from importlib.resources import files
from typing import Any

from gpuvigil.core.model.injection import PROBE_MARKER
from gpuvigil.formats.container_args import arguments_of, flag_in
from gpuvigil.formats.kubernetes.pods import Container

_ALLOWANCE = 120
_PERIOD = 30
_DEADLINE = 8
# A script waits for its deadline at most twice, and the kubelet counts a timeout as a failure.
_KUBELET_TIMEOUT = 3 * _DEADLINE
# The hostengine must restart first. An exporter that restarts before it has no GPUs again.
_HOSTENGINE_FAILURES, _EXPORTER_FAILURES = 3, 5

_INTERVAL = "DCGM_EXPORTER_INTERVAL"
_REACHED_ON_LOOPBACK = ("", "0.0.0.0", "localhost", "ALL")
_ADDRESS = re.compile(r"(\d{1,3}(?:\.\d{1,3}){3}):(\d{1,5})", re.ASCII)


def hostengine_probe(container: Container) -> dict[str, Any] | None:
    words = arguments_of("nv-hostengine", (*container.command, *container.args))
    if flag_in(words, ("d", "domain-socket")) is not None:
        return None
    host, port = flag_in(words, ("b", "bind-interface")), flag_in(words, ("p", "port"))
    return _probe("hostengine", host or "", port or "5555", _ALLOWANCE, _HOSTENGINE_FAILURES)


def exporter_probe(container: Container) -> dict[str, Any] | None:
    words = arguments_of("dcgm-exporter", (*container.command, *container.args))
    listen = flag_in(words, ("a", "address")) or container.variable("DCGM_EXPORTER_LISTEN")
    if not listen:
        return None
    # Go's [::] takes IPv4 too.
    host, _, port = listen.removeprefix("[::]").rpartition(":")
    # Exporters before 4.0 serve an empty page for their first interval.
    interval = flag_in(words, ("c", "collect-interval")) or container.variable(_INTERVAL)
    first_page = int(interval) // 1000 if re.fullmatch(r"[0-9]{1,9}", interval) else 0
    http = container.liveness_probe.http_get
    path = http.path if http and re.fullmatch(r"/[\w./-]*", http.path, re.ASCII) else ""
    return _probe("exporter", host, port, _ALLOWANCE + first_page, _EXPORTER_FAILURES, path)


def _probe(
    script: str, host: str, port: str, allowance: int, failures: int, replaced_path: str = ""
) -> dict[str, Any] | None:
    address = _ADDRESS.fullmatch(f"{'127.0.0.1' if host in _REACHED_ON_LOOPBACK else host}:{port}")
    if not address:
        return None
    command = [
        "bash",
        "-c",
        _script(script),
        PROBE_MARKER,
        *address.groups(),
        replaced_path,
        str(_DEADLINE),
    ]
    return {
        "exec": {"command": command},
        "initialDelaySeconds": allowance,
        "periodSeconds": _PERIOD,
        "timeoutSeconds": _KUBELET_TIMEOUT,
        "failureThreshold": failures,
    }


@cache
def _script(name: str) -> str:
    """Return a probe script without its comments, since every pod gets a copy."""
    folder = files("gpuvigil.webhook") / "probes"
    text = "".join((folder / f"{part}.bash").read_text() for part in ("common", name))
    return re.sub(r"^ *(#.*)?\n", "", text, flags=re.MULTILINE)
