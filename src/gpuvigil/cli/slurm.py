"""The options and the wiring that only Slurm needs."""

import os
from pathlib import Path

import click

from gpuvigil.cli.options import FILE, Options, several
from gpuvigil.clients.access import Access
from gpuvigil.clients.files import read_text
from gpuvigil.clients.http import Http
from gpuvigil.clients.prometheus import Prometheus
from gpuvigil.core.errors import InputError
from gpuvigil.formats.address import exporter_url
from gpuvigil.formats.resolv import pod_domain
from gpuvigil.platforms.slurm.exporter_discovery import DEFAULT_SERVICE, ExporterDiscovery

# The ClusterMAX audit's own.
_URL_VARIABLE, _RESOLV_VARIABLE = "CLUSTERMAX_DCGM_EXPORTER_URL", "CLUSTERMAX_RESOLV_CONF"
_RESOLV_CONF = Path("/etc/resolv.conf")

slurm_options = several(
    click.option(
        "--exporter-url",
        metavar="URL",
        help="For Slurm: the Service in front of the exporters.  "
        "[default: in a pod, the GPU Operator's]",
    ),
    click.option(
        "--resolv-conf",
        type=FILE,
        help=f"For Slurm: tells whether this is a pod.  [default: {_RESOLV_CONF}]",
    ),
)


def pod_evidence(options: Options) -> str | None:
    """Why we take this host for a pod, if we do."""
    named = options["resolv_conf"] or os.environ.get(_RESOLV_VARIABLE)
    path = Path(named or _RESOLV_CONF)
    domain = pod_domain(read_text(path)) if named or os.access(path, os.R_OK) else None
    return domain and f"this is a pod: {path} searches {domain}"


def search_from(
    options: Options, http: Http, access: Access, settle_time: float, prometheus: Prometheus | None
) -> ExporterDiscovery | None:
    """None on metal, unless a Service is named."""
    given = {
        "--exporter-url": options["exporter_url"],
        _URL_VARIABLE: os.environ.get(_URL_VARIABLE),
    }
    for source, text in given.items():
        if text:
            scheme = "https" if access.tls else "http"
            try:
                url = exporter_url(text.strip(), scheme, options["exporter_port"])
            except InputError as error:
                raise InputError(f"{source}: {error}") from None
            return ExporterDiscovery(
                http, access, url, f"named by {source}", settle_time, prometheus
            )
    why = pod_evidence(options)
    return (
        ExporterDiscovery(http, access, DEFAULT_SERVICE, why, settle_time, prometheus)
        if why
        else None
    )
