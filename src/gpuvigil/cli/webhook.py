"""`gpuvigil webhook`."""

import re
from pathlib import Path
from typing import Any

import click
from click import option

from gpuvigil.app.webhook import run_webhook
from gpuvigil.cli.command import Command
from gpuvigil.cli.options.value_types import FILE, Address, Duration
from gpuvigil.config.webhook import WebhookConfig
from gpuvigil.webhook.pods import ON_REQUEST


def _checked_name(_: click.Context, __: click.Parameter, value: str | tuple[str, ...]) -> Any:
    """A bad name would make every pod that the webhook changes invalid."""
    for name in [value] if isinstance(value, str) else value:
        if not re.fullmatch(r"[A-Za-z0-9\[][\w.:/@\[\]-]*", name, re.ASCII):
            raise click.BadParameter(f"{name!r} is not a valid name")
    return value


@click.command(
    cls=Command,
    settings=WebhookConfig,
    short_help="Add the gate and the probes to the GPU Operator's pods.",
)
@option("--image", required=True, callback=_checked_name, help="gpuvigil's image, for the gate.")
@option(
    "--image-pull-secret",
    metavar="NAME",
    multiple=True,
    callback=_checked_name,
    help="A Secret in the operator's namespace that can pull the image. Repeatable.",
)
@option(
    "--image-pull-policy",
    type=click.Choice(["Always", "IfNotPresent", "Never"]),
    help="The pull policy of the gate's container.",
)
@option("--tls-cert-file", type=FILE, required=True, help="It is read again when it changes.")
@option("--tls-key-file", type=FILE, required=True, help="The key of that certificate.")
@option("--listen", type=Address(), help="The address for HTTPS.")
@option(
    "--also-gate",
    type=click.Choice(ON_REQUEST),
    multiple=True,
    help="Add a gate to these pods too. It has a time limit. Repeatable.",
)
@option("--give-way-after", type=Duration(), help="After this time, such a pod starts anyway.")
def webhook(config: WebhookConfig, tls_cert_file: Path, tls_key_file: Path) -> None:
    """Serve a mutating admission webhook at /mutate.

    It changes the GPU Operator's new DCGM and exporter pods. Each gets `gpuvigil gate` as its last
    init container, and a liveness probe that fails if it sees no GPU. Their DRA claims get
    tolerations for our taints. The webhook denies nothing, and needs no access to the cluster.
    """
    run_webhook(config, tls_cert_file, tls_key_file)
