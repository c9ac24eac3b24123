"""Opens a Slurm cluster as a backend. The cluster may run on Kubernetes."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from gpuvigil.clients.files import read_text
from gpuvigil.clients.http import Http, open_http
from gpuvigil.config.fleet import Config, SlurmConfig
from gpuvigil.core.errors import InputError
from gpuvigil.formats.address import exporter_url
from gpuvigil.formats.resolv import pod_domain
from gpuvigil.formats.slurm.drain_reason import Author
from gpuvigil.node.host import read_host
from gpuvigil.platforms.backend import (
    Backend,
    Clients,
    SavedState,
    existing_file_store,
    refuse_mark_commands,
)
from gpuvigil.platforms.command_remediator import CommandRemediator
from gpuvigil.platforms.direct import NO_COMMAND
from gpuvigil.platforms.kubernetes.backend import open_cluster
from gpuvigil.platforms.kubernetes.client.kubeconfig import is_configured
from gpuvigil.platforms.slurm.cluster import SlurmCluster
from gpuvigil.platforms.slurm.drainer import SlurmDrainer
from gpuvigil.platforms.slurm.exporter_discovery import DEFAULT_SERVICE, ExporterDiscovery
from gpuvigil.platforms.slurm.nodes import NodeDefaults
from gpuvigil.platforms.slurm.remediator import SlurmRemediator
from gpuvigil.platforms.slurm.scontrol import Scontrol, is_slurm_host
from gpuvigil.platforms.slurm.service import LONGEST_REQUEST
from gpuvigil.platforms.slurm.workloads import SlurmWorkloads
from gpuvigil.storage.file_store import FileStore

# These two variables come from the ClusterMAX audit.
_URL_VARIABLE, _RESOLV_VARIABLE = "CLUSTERMAX_DCGM_EXPORTER_URL", "CLUSTERMAX_RESOLV_CONF"
_RESOLV_CONF = "/etc/resolv.conf"


def detect(config: Config, environ: Mapping[str, str]) -> bool:
    platform = config.platform
    if platform.targets and platform.name == "slurm":
        raise InputError("give targets or --platform slurm, not both; --node picks Slurm's nodes")
    if platform.name == "auto" and not (platform.targets or platform.kubernetes.names_a_cluster):
        on_slurm = is_slurm_host(environ) and not _can_repair_only_this_host(config)
        return bool(platform.slurm.exporter_url) or on_slurm
    if platform.name != "slurm" and platform.slurm.exporter_url:
        raise InputError("--exporter-url goes with --platform slurm, and with no target")
    return platform.name == "slurm"


@asynccontextmanager
async def open_backend(config: Config, clients: Clients) -> AsyncIterator[Backend]:
    refuse_mark_commands(config, "Slurm")
    timeout, command = config.detection.timeout, clients.restart_command
    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(open_http(min(timeout, LONGEST_REQUEST)))
        discovery, kubernetes = _discovery(config, clients, http), None
        if _runs_on_kubernetes(config):
            kubernetes = await stack.enter_async_context(open_cluster(config, clients))
        if config.repair.enabled and not (command or kubernetes):
            raise InputError(
                "--repair on Slurm's nodes needs --restart-command; for this host alone, "
                "give --platform local"
            )
        defaults = NodeDefaults(
            clients.access.scheme,
            config.scrape.exporter_port,
            config.platform.expect_gpus,
            config.scrape.agent_port,
            command.restart_targets() if command else NO_COMMAND,
        )
        cluster = SlurmCluster(
            clients.http,
            clients.access,
            Scontrol(timeout),
            defaults,
            discovery,
            kubernetes,
            command,
        )
        store, drainer = FileStore(config.host.state_folder, config.platform.fleet), None
        # They share its cache, so the drainer learns at once of a drain that Slurm has dropped.
        scontrol = Scontrol(timeout)
        if config.quarantine.enabled:
            interval = config.watch.interval
            drainer = SlurmDrainer(scontrol, Author.WATCH, interval, cluster.blockers)
        remediator = None
        if config.remediation.enabled:
            own = SlurmRemediator(scontrol, timeout, cluster.blockers, cluster.address_of)
            remediator = CommandRemediator(own, config.remediation)
        workloads = SlurmWorkloads(timeout)
        yield Backend(cluster, store, store, drainer, workloads=workloads, remediator=remediator)


@asynccontextmanager
async def open_saved_state(config: Config) -> AsyncIterator[SavedState]:
    # Health checks keep their ledgers on their nodes, so the default folder need not exist.
    host = config.host
    store = (
        existing_file_store(config)
        if host.state_dir
        else FileStore(host.state_folder, config.platform.fleet)
    )
    drainer = SlurmDrainer(Scontrol(config.detection.timeout), None)
    yield SavedState(store, drainer, has_marks_of_nodes=True)


def _can_repair_only_this_host(config: Config) -> bool:
    """Return whether a repair is asked for on a GPU host that cannot reach the other nodes."""
    repairs = config.repair.enabled or config.command == "repair"
    if not repairs or config.quarantine.enabled or config.repair.restart_command:
        return False
    has_gpus = bool(read_host(config.host.host_root).addresses)
    return has_gpus and not _pod_evidence(config.platform.slurm)


def _runs_on_kubernetes(config: Config) -> bool:
    # Outside a pod, a kubeconfig that is found by chance is for some other cluster.
    if config.platform.kubernetes.names_a_cluster:
        return True
    return is_configured(os.environ) and bool(_pod_evidence(config.platform.slurm))


def _pod_evidence(config: SlurmConfig) -> str | None:
    """Return why this host looks like a pod, or None if it does not."""
    named = config.resolv_conf or os.environ.get(_RESOLV_VARIABLE)
    path = Path(named or _RESOLV_CONF)
    domain = pod_domain(read_text(path)) if named or os.access(path, os.R_OK) else None
    return domain and f"this is a pod: {path} searches {domain}"


def _discovery(config: Config, clients: Clients, http: Http) -> ExporterDiscovery | None:
    """Return the search for exporters behind a Service, or None if there is no Service."""
    slurm, url = config.platform.slurm, DEFAULT_SERVICE
    if text := slurm.exporter_url or os.environ.get(_URL_VARIABLE):
        source = "--exporter-url" if slurm.exporter_url else _URL_VARIABLE
        try:
            url = exporter_url(text.strip(), clients.access.scheme, config.scrape.exporter_port)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None
        why: str | None = f"named by {source}"
    else:
        why = _pod_evidence(slurm)
    if not why:
        return None
    settle_time = config.detection.settle_time
    return ExporterDiscovery(http, clients.access, url, why, settle_time, clients.prometheus)
