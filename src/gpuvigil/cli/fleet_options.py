"""The options that say which fleet to look at, and how."""

import os

import click

from gpuvigil.cli.access import access_options
from gpuvigil.cli.options import FILE, Duration, host_root_option, key_file_option, several
from gpuvigil.cli.slurm import slurm_options
from gpuvigil.fleet.request_limiter import DEFAULT_CONCURRENCY
from gpuvigil.formats.slurm.host_list import expanded


def _node_names(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    # A saved page is a node too, by the name of its file.
    return tuple(
        name for it in texts for name in ([it] if os.access(it, os.F_OK) else expanded(it))
    )


targets_argument = click.argument(
    "targets", nargs=-1, type=click.Path(readable=False), metavar="[TARGET]..."
)
cluster_options = several(
    click.option("--kubeconfig", type=FILE, help="As for kubectl."),
    click.option("--context", metavar="NAME", help="As for kubectl."),
)
platform_option = click.option(
    "--platform",
    type=click.Choice(["auto", "kubernetes", "slurm", "local"]),
    default="auto",
    help="Where the inventory comes from.",
)
reach_options = several(
    platform_option,
    click.option("--expect-gpus", type=click.IntRange(1, 1024), help="GPUs on each node."),
    click.option(
        "--collect-interval",
        type=Duration(),
        help="How often the exporters collect. Frozen means still for three of these.  "
        "[default: the pod's own, else 30s]",
    ),
    click.option(
        "--timeout", type=Duration(), default="10s", show_default=True, help="For a whole request."
    ),
    click.option(
        "--concurrency",
        type=click.IntRange(1),
        default=DEFAULT_CONCURRENCY,
        show_default=True,
        help="Scrapes at a time.",
    ),
    click.option(
        "--exporter-port",
        type=click.IntRange(1, 65535),
        default=9400,
        show_default=True,
        help="For hosts without a port.",
    ),
    click.option(
        "--agent-port",
        type=click.IntRange(1, 65535),
        help="For hosts where an agent runs beside the exporter.  [default: the exporter's]",
    ),
    key_file_option,
    host_root_option,
    slurm_options,
    cluster_options,
    click.option(
        "--via",
        type=click.Choice(["auto", "direct", "proxy"]),
        default="auto",
        help="Reach pods directly, or through the API server.  [default: direct inside a cluster]",
    ),
    click.option("--exporter-selector", metavar="LABELS", help="Find exporter pods by these."),
    click.option(
        "--grace",
        type=Duration(allow_zero=True),
        default="2m",
        show_default=True,
        help="A container younger than this is starting, not broken.",
    ),
    click.option("--use-proxy", is_flag=True, help="Honour http_proxy, https_proxy and no_proxy."),
    access_options("the exporters"),
)
fleet_options = several(
    targets_argument,
    click.option(
        "--node",
        multiple=True,
        metavar="NAME",
        callback=_node_names,
        help="Only this node, or these, as in gpu[01-04]. Repeatable.",
    ),
    click.option("--expect-total", type=click.IntRange(1), help="GPUs in the whole fleet."),
    reach_options,
    click.option("--prometheus", metavar="URL", help="Also prove that this has each GPU."),
    click.option("--prometheus-tenant", metavar="NAME", help="Sent as X-Scope-OrgID."),
    click.option(
        "--prometheus-tenant-header",
        metavar="NAME",
        default="X-Scope-OrgID",
        help="Another header for the tenant.",
    ),
    click.option(
        "--prometheus-max-age",
        type=Duration(),
        help="An older sample is stale.  [default: three scrape intervals]",
    ),
    access_options("Prometheus", "prometheus-"),
)
