"""`gpuvigil certificate`."""

import asyncio
from pathlib import Path
from typing import Any

import click

from gpuvigil.cli.fleet import open_api
from gpuvigil.cli.fleet_options import cluster_options
from gpuvigil.cli.options import Options
from gpuvigil.cli.state import checked_namespace
from gpuvigil.clients.http import open_http
from gpuvigil.core.errors import InputError
from gpuvigil.platforms.kubernetes.actions.certificate import ensure_certificate

_API_TIMEOUT = 10.0


@click.command(short_help="Give the chart's webhook a certificate. Its init container runs this.")
@click.option("--namespace", "-n", required=True, callback=checked_namespace, help="The chart's.")
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    required=True,
    help="For tls.crt and tls.key.",
)
@cluster_options
def certificate(folder: Path, **options: Any) -> None:
    """Make the webhook's certificate unless its Secret has one, and have the API server trust it.

    A chart that is only rendered, as by Argo CD, cannot keep a certificate itself.
    """
    for name, data in asyncio.run(_ensure(options)).items():
        try:
            (folder / name).write_bytes(data)
        except OSError as error:
            raise InputError(f"cannot write {folder / name}: {error.strerror}") from None


async def _ensure(options: Options) -> dict[str, bytes]:
    async with open_http(_API_TIMEOUT, True) as http:
        return await ensure_certificate(open_api(options, http)[0], options["namespace"])
