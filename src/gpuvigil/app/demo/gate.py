"""Shows that the gate waits where the GPU Operator's own check does not."""

import tempfile
from pathlib import Path

import click

from gpuvigil.config.gate import GateConfig
from gpuvigil.node.driver_probe import DriverProbe
from gpuvigil.node.gate import wait_for_driver


def show_gate() -> bool:
    """Return whether the gate kept the pod from starting."""
    click.echo(
        "\nA host's driver was unloaded, but its toolkit-ready file is still there. The GPU "
        "Operator\nchecks only that file, so it would start a pod that sees no GPU. The gate:\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        ready_file = Path(folder, "run/nvidia/validations/toolkit-ready")
        ready_file.parent.mkdir(parents=True)
        ready_file.touch()
        probe, config = DriverProbe(Path(folder)), GateConfig(timeout=0.5)
        outcome = wait_for_driver(probe, config, lambda line: click.echo(f"  {line}"))
    click.echo(f"  {'lets the pod start' if outcome.is_open else 'keeps the pod from starting'}")
    return not outcome.is_open
