"""Runs `gpuvigil probe`."""

import os
import threading
from collections.abc import Callable
from functools import partial

import click

from gpuvigil.config.access import read_access
from gpuvigil.config.probe import ProbeConfig
from gpuvigil.core.text import span
from gpuvigil.formats.address import EXPORTER_PORT, exporter_url
from gpuvigil.node.children import LONGEST_DEADLINE
from gpuvigil.node.driver_probe import DriverProbe
from gpuvigil.node.probe import probe_exporter, probe_hostengine


def run_probe(config: ProbeConfig) -> tuple[int, str]:
    """Return how many GPUs were seen, and a sentence that says how."""
    timeout = min(config.timeout, LONGEST_DEADLINE)
    if config.hostengine:
        host, port = config.hostengine
        return _within(timeout, partial(probe_hostengine, host or "127.0.0.1", port))
    if config.exporter is not None:
        access = read_access(config.access, "probe")
        url = exporter_url(config.exporter, "http", EXPORTER_PORT)
        return _within(timeout, partial(probe_exporter, url, access))
    result = DriverProbe(config.host.host_root, config.host.driver_root)(timeout)
    return result.gpus, result.detail


def _within(timeout: float, probe: Callable[[float], tuple[int, str]]) -> tuple[int, str]:
    """End the process at the deadline, since nothing else can stop a DNS lookup."""

    def give_up() -> None:
        click.echo(f"no whole answer within {span(timeout)}")
        os._exit(1)

    timer = threading.Timer(timeout, give_up)
    timer.start()
    try:
        # The probe's own limit is later, so that only one of the two prints a result.
        return probe(2 * timeout)
    finally:
        timer.cancel()
