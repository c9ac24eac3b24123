"""From the fleet's options to its platform, and to its Prometheus."""

import io
import os
import socket
import sys
from collections.abc import AsyncIterator, Set
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace as replace_fields
from functools import partial

from msgspec.structs import replace

from gpuvigil.cli.access import access_from
from gpuvigil.cli.options import Options
from gpuvigil.cli.slurm import pod_evidence, search_from
from gpuvigil.clients.access import Access
from gpuvigil.clients.files import read_key
from gpuvigil.clients.http import Http, open_http
from gpuvigil.clients.prometheus import Prometheus
from gpuvigil.core.errors import InputError
from gpuvigil.core.interfaces import Restarter
from gpuvigil.core.model.findings import Finding
from gpuvigil.core.model.inventory import SavedPage
from gpuvigil.core.model.restart_targets import Role
from gpuvigil.core.monitoring.detection import DetectionConfig
from gpuvigil.core.monitoring.prometheus_coverage import PrometheusCoverage
from gpuvigil.fleet.audit import CoverageQuery
from gpuvigil.fleet.prometheus import read_coverage
from gpuvigil.formats.address import base_url
from gpuvigil.node.host import read_host
from gpuvigil.platforms.kubernetes.client.api import Api
from gpuvigil.platforms.kubernetes.client.credentials import Credentials
from gpuvigil.platforms.kubernetes.client.kubeconfig import (
    Kubeconfig,
    is_configured,
    load_kubeconfig,
)
from gpuvigil.platforms.kubernetes.discovery.cluster import KubernetesCluster
from gpuvigil.platforms.kubernetes.discovery.inventory import InventoryOptions
from gpuvigil.platforms.kubernetes.discovery.pod_client import PodClient
from gpuvigil.platforms.local.platform import LocalPlatform, Services
from gpuvigil.platforms.slurm import nodes as slurm_nodes
from gpuvigil.platforms.slurm.cluster import SlurmCluster
from gpuvigil.platforms.slurm.exporter_discovery import ExporterDiscovery
from gpuvigil.platforms.slurm.scontrol import Scontrol, is_slurm_host
from gpuvigil.platforms.slurm.service import LONGEST_REQUEST
from gpuvigil.platforms.static.platform import StaticPlatform
from gpuvigil.platforms.targets import TargetDefaults, target_inventory

_CLUSTER_OPTIONS = ("kubeconfig", "context", "exporter_selector", "namespace")


@asynccontextmanager
async def open_fleet(
    options: Options, detection: DetectionConfig, services: Services | None = None
) -> AsyncIterator[tuple[Restarter, CoverageQuery | None]]:
    """`services` is for the commands that restart things."""
    key = read_key(options["key_file"]) if options["key_file"] else None
    access = replace_fields(access_from(options), key=key)
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(open_http(detection.timeout))
        api_http = await stack.enter_async_context(open_http(detection.timeout, True))
        prometheus = _prometheus(options, http)
        query_coverage = _query_coverage(options, prometheus, detection) if prometheus else None
        cluster = partial(_cluster, options, http, api_http, access, services)
        if is_slurm(options):
            brief = await stack.enter_async_context(
                open_http(min(detection.timeout, LONGEST_REQUEST))
            )
            discovery = search_from(options, brief, access, detection.settle_time, prometheus)
            kubernetes = cluster() if _runs_on_kubernetes(options) else None
            yield _slurm(options, http, access, services, discovery, kubernetes), query_coverage
        elif is_kubernetes(options):
            yield cluster(), query_coverage
        else:
            yield _hosts(options, http, access, services), query_coverage


def is_slurm(options: Options) -> bool:
    platform, targets = options.get("platform", "auto"), options.get("targets")
    if targets and platform == "slurm":
        raise InputError("give targets or --platform slurm, not both; --node picks Slurm's nodes")
    if platform == "auto" and not (targets or any(map(options.get, _CLUSTER_OPTIONS))):
        on_slurm = is_slurm_host(os.environ) and not _can_repair_only_here(options)
        return bool(options.get("exporter_url")) or on_slurm
    if platform != "slurm" and options.get("exporter_url"):
        raise InputError("--exporter-url goes with --platform slurm, and with no target")
    return bool(platform == "slurm")


def _can_repair_only_here(options: Options) -> bool:
    """On a GPU host of a Slurm cluster, a repair with no way to reach the others means this one."""
    repairs = options.get("repair", "force" in options)
    if not repairs or options.get("quarantine") or options["restart_command"]:
        return False
    return not pod_evidence(options) and bool(read_host(options["host_root"]).addresses)


def is_kubernetes(options: Options) -> bool:
    if is_slurm(options):
        return False
    platform, targets = options.get("platform", "auto"), options.get("targets")
    asked = any(map(options.get, _CLUSTER_OPTIONS))
    if targets and (platform == "kubernetes" or (platform == "auto" and asked)):
        raise InputError("give targets or a cluster, not both; --node picks nodes of a cluster")
    if platform != "auto":
        return bool(platform == "kubernetes")
    return asked or (not (targets or options.get("state_dir")) and is_configured(os.environ))


def open_api(options: Options, http: Http) -> tuple[Api, Kubeconfig]:
    config = load_kubeconfig(options["kubeconfig"], options["context"], os.environ)
    return Api(http, config.server.server, Credentials(config)), config


def _cluster(
    options: Options, http: Http, api_http: Http, access: Access, services: Services | None
) -> KubernetesCluster:
    api, config = open_api(options, api_http)
    direct = options["via"] == "direct" or (options["via"] == "auto" and config.in_cluster)
    command = services.command if services else None
    settings = InventoryOptions(
        options["grace"],
        options["expect_gpus"],
        _scheme(access),
        config.kubectl,
        host_engine=command.component(Role.HOSTENGINE) if command else None,
        agents_in=(options["namespace"] or config.namespace) if services else None,
    )
    pod_client = PodClient(api, http, access, direct)
    return KubernetesCluster(
        pod_client, settings, options["exporter_selector"], config.namespace, command
    )


def _runs_on_kubernetes(options: Options) -> bool:
    """On metal, a kubeconfig that happens to be there is for some other cluster."""
    asked = any(map(options.get, _CLUSTER_OPTIONS))
    return asked or (is_configured(os.environ) and bool(pod_evidence(options)))


def _slurm(
    options: Options,
    http: Http,
    access: Access,
    services: Services | None,
    discovery: ExporterDiscovery | None,
    kubernetes: KubernetesCluster | None,
) -> SlurmCluster:
    command = services.command if services else None
    settings = slurm_nodes.NodeDefaults(
        _scheme(access), options["exporter_port"], options["expect_gpus"], options["agent_port"]
    )
    settings = replace(settings, restart_targets=command.restart_targets()) if command else settings
    return SlurmCluster(
        http, access, Scontrol(http.timeout), settings, discovery, kubernetes, command
    )


def _scheme(access: Access) -> str:
    return "https" if access.tls else "http"


def _hosts(options: Options, http: Http, access: Access, services: Services | None) -> Restarter:
    defaults = TargetDefaults(
        _scheme(access), options["exporter_port"], options["expect_gpus"], options["agent_port"]
    )
    targets = options["targets"]
    this_host = [f"{defaults.scheme}://127.0.0.1:{defaults.port}"]
    stdin = sys.stdin.buffer if sys.stdin else io.BytesIO()
    named = target_inventory(targets or this_host, defaults, stdin)
    saved = [node.name for node in named.nodes if isinstance(node.source, SavedPage)]
    if services and saved:
        raise InputError(f"{saved[0]} is a saved page, which only an audit can judge")
    if targets and options["platform"] == "auto":
        return StaticPlatform(http, access, named, services.command if services else None)
    if len(named.nodes) != 1:
        raise InputError("--platform local takes one target at most: this host's exporter")
    node = named.nodes[0] if targets else replace(named.nodes[0], name=socket.gethostname())
    return LocalPlatform(http, access, node, options["host_root"], services)


def _prometheus(options: Options, http: Http) -> Prometheus | None:
    if not options.get("prometheus"):
        return None
    access = access_from(options, "prometheus-")
    if tenant := options["prometheus_tenant"]:
        header = options["prometheus_tenant_header"]
        if not (f"{header}{tenant}".isprintable() and header.replace("-", "_").isidentifier()):
            raise InputError("--prometheus-tenant and its header must be plain text")
        access = replace_fields(access, headers={**access.headers, header: tenant})
    return Prometheus(http, base_url(options["prometheus"], _scheme(access)), access)


def _query_coverage(
    options: Options, prometheus: Prometheus, detection: DetectionConfig
) -> CoverageQuery:
    async def query_coverage(uuids: Set[str]) -> PrometheusCoverage | Finding:
        return await read_coverage(
            prometheus, uuids, options["prometheus_max_age"], detection.settle_time
        )

    return query_coverage
