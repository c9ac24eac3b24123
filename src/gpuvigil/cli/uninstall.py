"""`gpuvigil uninstall`."""

import asyncio

import click
from click import option

from gpuvigil.app.chart_jobs import run_uninstall
from gpuvigil.cli.command import Command, say
from gpuvigil.cli.options.fleet import checked_namespace, cluster_options, fleet_name_option
from gpuvigil.cli.options.value_types import Duration
from gpuvigil.config.fleet import KubernetesConfig


@click.command(
    cls=Command, settings=KubernetesConfig, short_help="Remove what a watch has left in a cluster."
)
@option("--namespace", "-n", required=True, callback=checked_namespace, help="Where the watch ran.")
@option("--lift-marks", is_flag=True, help="Also remove the taints and cordons of faulty GPUs.")
@option("--timeout", type=Duration(), default="2m", help="How long to wait for the watch to stop.")
@fleet_name_option
@cluster_options
def uninstall(config: KubernetesConfig, fleet: str, lift_marks: bool, timeout: float) -> None:
    """Remove a stopped watch's ledger, lease and node conditions. `helm uninstall` runs this.

    It keeps the taints and cordons of GPUs that are still faulty, and lists them. It also lists the
    pods that still have our gate. Exits 1 if a taint or a cordon could not be removed.

    With --fleet, it removes only that fleet's ledger and lease, and changes no node.
    """
    if fleet and lift_marks:
        raise click.UsageError(f"to remove one fleet's marks, run `release --all --fleet {fleet}`")
    is_done = asyncio.run(run_uninstall(config, fleet, timeout, lift_marks, say))
    click.get_current_context().exit(not is_done)
