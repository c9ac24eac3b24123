"""`gpuvigil certificate`."""

import asyncio
from pathlib import Path

import click
from click import option

from gpuvigil.app.chart_jobs import write_certificate
from gpuvigil.cli.command import Command
from gpuvigil.cli.options.fleet import checked_namespace, cluster_options
from gpuvigil.cli.options.value_types import EXISTING_FOLDER
from gpuvigil.config.fleet import KubernetesConfig


@click.command(
    cls=Command, settings=KubernetesConfig, short_help="Make a certificate for the webhook."
)
@option("--namespace", "-n", required=True, callback=checked_namespace, help="Where the chart is.")
@option("--folder", type=EXISTING_FOLDER, required=True, help="Write tls.crt and tls.key here.")
@cluster_options
def certificate(config: KubernetesConfig, folder: Path) -> None:
    """Make the webhook's certificate if its Secret has none, and make the API server trust it.

    The webhook's init container runs this where the chart is only rendered, as by Argo CD.
    """
    asyncio.run(write_certificate(config, folder))
