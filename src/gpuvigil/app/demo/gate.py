"""The demo's act with the ready file that has outlived its driver."""

import tempfile
from pathlib import Path

import click

from gpuvigil.node.driver_probe import DriverProbe
from gpuvigil.node.gate import GateConfig, wait_for_driver

_READY_FILE = "run/nvidia/validations/toolkit-ready"


def show_gate() -> bool:
    click.echo("\nA host's driver has been unloaded, and its toolkit-ready file is still there:\n")
    with tempfile.TemporaryDirectory() as folder:
        ready_file = Path(folder, _READY_FILE)
        ready_file.parent.mkdir(parents=True)
        ready_file.touch()
        passes = ready_file.exists()
        click.echo(
            f"  the operator's check  {'passes, and the pod starts blind' if passes else 'waits'}"
        )
        outcome = wait_for_driver(
            DriverProbe(Path(folder)),
            GateConfig(timeout=0.5),
            lambda news: click.echo(f"  gpuvigil gate         {news}"),
        )
    click.echo(
        f"  gpuvigil gate         {'lets it start' if outcome.is_open else 'holds the pod back'}"
    )
    return passes and not outcome.is_open
