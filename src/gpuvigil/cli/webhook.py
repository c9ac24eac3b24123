"""`gpuvigil webhook`."""

import asyncio
import logging
import re
from typing import Any

import click

from gpuvigil.app.output import never_wait_for_readers
from gpuvigil.cli.options import FILE, Address, Duration, Options
from gpuvigil.cli.terminal import until_interrupted
from gpuvigil.webhook.pods import ON_REQUEST, WebhookConfig
from gpuvigil.webhook.server import reloading_tls, serving

log = logging.getLogger(__name__)


def _reference(_: click.Context, __: click.Parameter, value: str | tuple[str, ...]) -> Any:
    """A bad one would make every pod that we touch invalid."""
    for name in [value] if isinstance(value, str) else value:
        if not re.fullmatch(r"[A-Za-z0-9\[][\w.:/@\[\]-]*", name, re.ASCII):
            raise click.BadParameter(f"{name!r} is no valid name")
    return value


@click.command(short_help="Add the gate and the probes to the GPU Operator's pods.")
@click.option("--image", required=True, callback=_reference, help="gpuvigil's image, for the gate.")
@click.option(
    "--image-pull-secret",
    metavar="NAME",
    multiple=True,
    callback=_reference,
    help="A Secret in the operator's namespace that can pull it. Repeatable.",
)
@click.option(
    "--image-pull-policy",
    type=click.Choice(["Always", "IfNotPresent", "Never"]),
    default=WebhookConfig.pull_policy,
    show_default=True,
    help="The gate's.",
)
@click.option("--tls-cert-file", type=FILE, required=True, help="Read again when it changes.")
@click.option("--tls-key-file", type=FILE, required=True, help="Its key.")
@click.option("--listen", type=Address(), default=":8443", show_default=True, help="For HTTPS.")
@click.option(
    "--also-gate",
    type=click.Choice(ON_REQUEST),
    multiple=True,
    help="Give these pods a gate too, one that gives way. Repeatable.",
)
@click.option(
    "--give-way-after",
    type=Duration(),
    default="5m",
    show_default=True,
    help="How long that gate waits.",
)
def webhook(**options: Any) -> None:
    """Serve a mutating admission webhook at /mutate.

    New DCGM and exporter pods of the GPU Operator get `gpuvigil gate` as their last init container
    and a liveness probe that fails with no GPU. Their DRA claims tolerate our taints. It denies
    nothing, and needs no access to the cluster.
    """
    never_wait_for_readers()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    asyncio.run(until_interrupted(_serve(options)))


async def _serve(options: Options) -> None:
    settings = WebhookConfig(
        options["image"],
        options["image_pull_secret"],
        frozenset(options["also_gate"]),
        options["give_way_after"],
        options["image_pull_policy"],
    )
    tls = reloading_tls(options["tls_cert_file"], options["tls_key_file"])
    host, port = options["listen"]
    async with serving(host, port, tls, settings) as port:
        log.info("serving on port %d", port)
        await asyncio.Event().wait()
