"""The options that say which fleet to check, how to reach it, and where its ledger is."""

import os
import re

import click
from click import option

from gpuvigil.cli.options.shared import (
    access_options,
    check_options,
    host_root_option,
    key_file_option,
    policy_option,
    several,
    state_dir_option,
)
from gpuvigil.cli.options.value_types import FILE, PORT, Duration
from gpuvigil.core.model.labels import Requirement
from gpuvigil.formats.selector import parse_selector
from gpuvigil.formats.slurm.host_list import expanded


def _node_names(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    # A saved page is a node too, with the name of its file.
    return tuple(
        name for it in texts for name in ([it] if os.access(it, os.F_OK) else expanded(it))
    )


def _selector(_: click.Context, __: click.Parameter, text: str | None) -> tuple[Requirement, ...]:
    return parse_selector(text) if text is not None else ()


def checked_namespace(_: click.Context, __: click.Parameter, name: str | None) -> str | None:
    if name and not (name.isascii() and name.replace("-", "").isalnum()):
        raise click.BadParameter(f"{name!r} is not a namespace")
    return name


def _fleet_name(_: click.Context, __: click.Parameter, name: str | None) -> str:
    if name and not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?", name):
        raise click.BadParameter(f"{name!r} is not up to 32 small letters, digits and hyphens")
    return name or ""


fleet_name_option = option(
    "--fleet",
    metavar="NAME",
    callback=_fleet_name,
    help="The ledger's name, where several fleets share a namespace or a state folder.",
)
cluster_options = several(
    option("--kubeconfig", type=FILE, help="The same as for kubectl."),
    option("--context", metavar="NAME", help="The same as for kubectl."),
)
platform_options = several(
    option(
        "--platform",
        type=click.Choice(["auto", "kubernetes", "slurm", "local"]),
        help="Where the list of nodes comes from.",
    ),
    cluster_options,
)
ledger_options = several(
    option("--namespace", "-n", callback=checked_namespace, help="The namespace of the ledger."),
    state_dir_option,
    fleet_name_option,
)
scrape_options = several(
    platform_options,
    option("--expect-gpus", type=click.IntRange(1, 1024), help="How many GPUs each node has."),
    option(
        "--collect-interval",
        type=Duration(),
        help="How often the exporters collect. Values that do not change for three intervals "
        "are frozen.  [default: the pod's own setting, else 30s]",
    ),
    option("--timeout", type=Duration(), help="The time limit for one request."),
    option("--concurrency", type=click.IntRange(1), help="How many scrapes may run at a time."),
    option("--exporter-port", type=PORT, help="The port for hosts that are given without one."),
    option("--agent-port", type=PORT, help="The port of an agent that runs beside the exporter."),
    key_file_option,
    policy_option,
    host_root_option,
    option(
        "--exporter-url",
        metavar="URL",
        help="For Slurm: the Service in front of the exporters.  "
        "[default: in a pod, the GPU Operator's]",
    ),
    option(
        "--resolv-conf",
        type=FILE,
        help="For Slurm: the file that shows whether this is a pod.  [default: /etc/resolv.conf]",
    ),
    option(
        "--via",
        type=click.Choice(["auto", "direct", "proxy"]),
        help="Reach pods directly, or through the API server. auto is direct inside a cluster.",
    ),
    option("--exporter-selector", metavar="LABELS", help="Find exporter pods by these labels."),
    option(
        "--grace",
        type=Duration(allow_zero=True),
        help="A container that is younger than this is starting, and not broken.",
    ),
    option("--use-proxy", is_flag=True, help="Use http_proxy, https_proxy and no_proxy."),
    access_options("the exporters"),
)
targets_argument = click.argument(
    "targets", nargs=-1, type=click.Path(readable=False), metavar="[TARGET]..."
)
fleet_options = several(
    targets_argument,
    option(
        "--node",
        multiple=True,
        metavar="NAME",
        callback=_node_names,
        help="Check only this node, or a list such as gpu[01-04]. Repeatable.",
    ),
    option(
        "--selector",
        "-l",
        metavar="LABELS",
        callback=_selector,
        help="Check only the nodes with these labels, as in pool=a,zone in (x,y),!spot.",
    ),
    option("--expect-total", type=click.IntRange(1), help="How many GPUs the whole fleet has."),
    scrape_options,
    check_options,
    option("--prometheus", metavar="URL", help="Also check that this Prometheus has each GPU."),
    option("--prometheus-tenant", metavar="NAME", help="The tenant, for Mimir or Thanos."),
    option("--prometheus-tenant-header", metavar="NAME", help="The header for the tenant."),
    option(
        "--prometheus-max-age",
        type=Duration(),
        help="An older sample is stale.  [default: three scrape intervals]",
    ),
    access_options("Prometheus", "--prometheus-"),
    access_options("an http_sd server", "--list-"),
)
restart_options = several(
    option("--step-timeout", type=Duration(), help="The time limit for each step of a repair."),
    option(
        "--restart-command",
        metavar="COMMAND",
        help="Your command to restart a target. It runs with no shell. {node}, {host} and "
        "{component} are filled in.",
    ),
    option("--exporter-unit", metavar="UNIT", help="The systemd unit of this host's exporter."),
    option("--hostengine-unit", metavar="UNIT", help="The systemd unit of its hostengine."),
    option("--hostengine-port", type=PORT, help="The port of its hostengine."),
)
