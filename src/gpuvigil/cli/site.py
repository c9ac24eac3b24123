"""Where a fleet's ledger, lead and marks are. Each platform's choice of them is made here."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from gpuvigil.app.site import Site
from gpuvigil.cli.fleet import is_kubernetes, is_slurm, open_api
from gpuvigil.cli.options import Options
from gpuvigil.clients.http import open_http
from gpuvigil.core.errors import InputError
from gpuvigil.core.interfaces import Restarter
from gpuvigil.formats.slurm.drain_reason import Author
from gpuvigil.node.state import default_state_dir
from gpuvigil.platforms.kubernetes.actions.condition_publisher import ConditionPublisher
from gpuvigil.platforms.kubernetes.actions.conditions import withdraw
from gpuvigil.platforms.kubernetes.actions.device_snapshot import listed_snapshot
from gpuvigil.platforms.kubernetes.actions.events import NodeEvents
from gpuvigil.platforms.kubernetes.actions.isolator import KubernetesIsolator
from gpuvigil.platforms.kubernetes.actions.rules_api import RulesApi
from gpuvigil.platforms.kubernetes.client.informer import Informer
from gpuvigil.platforms.kubernetes.discovery.cluster import KubernetesCluster
from gpuvigil.platforms.kubernetes.state.lease import Lease
from gpuvigil.platforms.kubernetes.state.store import ConfigMapStore, ledger_namespace
from gpuvigil.platforms.slurm.cluster import SlurmCluster
from gpuvigil.platforms.slurm.drainer import SlurmDrainer
from gpuvigil.platforms.slurm.scontrol import Scontrol
from gpuvigil.storage.file_store import FileStore

_API_TIMEOUT = 10.0
_WATCH_WINDOW = (5.0, 60.0)


def site_for_watch(platform: Restarter, options: Options) -> Site:
    if isinstance(platform, SlurmCluster):
        return _slurm_site(platform, options)
    if not isinstance(platform, KubernetesCluster):
        if options["quarantine"]:
            raise InputError(
                "--quarantine needs a scheduler to keep work away, such as Kubernetes or Slurm"
            )
        state = _state_dir(options)
        return Site(state, state)

    api, namespace = platform.api, options["namespace"] or platform.home
    window = min(max(4 * options["interval"], _WATCH_WINDOW[0]), _WATCH_WINDOW[1])
    events = NodeEvents(api, platform.uid_of)
    lease = Lease(api, namespace, options["lease_duration"])
    site = Site(ConfigMapStore(api, namespace), lease)
    site.node_events = events
    site.loops = [events.run, *(informer.run for informer in platform.informers(window))]
    if options["quarantine"]:
        rules = RulesApi(api)
        informer = Informer(api, rules.locate, window)
        look = partial(platform.snapshot, informer)
        site.isolator = KubernetesIsolator(api, rules, look)
        site.publisher = ConditionPublisher(api, rules, look, whole_cluster=not options["node"])
        site.loops.append(informer.run)
    else:
        site.loops.append(partial(withdraw, api, lease, platform.cached_nodes, options["interval"]))
    return site


def _slurm_site(platform: SlurmCluster, options: Options) -> Site:
    if options["repair"] and not (platform.command or platform.kubernetes):
        raise InputError(
            "--repair on Slurm's nodes needs --restart-command; for this host alone, "
            "give --platform local"
        )
    state = _state_dir(options)
    scontrol = Scontrol(options["timeout"])
    isolator = SlurmDrainer(scontrol, Author.WATCH, options["interval"], platform.blockers)
    return Site(state, state, isolator if options["quarantine"] else None)


async def site_for_repair(platform: Restarter, options: Options) -> Site:
    if not isinstance(platform, KubernetesCluster):
        return Site(_state_dir(options))
    namespace = options["namespace"] or await ledger_namespace(platform.api) or platform.home
    events = NodeEvents(platform.api, platform.uid_of)
    return Site(ConfigMapStore(platform.api, namespace), node_events=events)


@asynccontextmanager
async def existing_site(options: Options) -> AsyncIterator[Site]:
    """The one that a watch has made."""
    if not is_kubernetes(options):
        state = _state_dir(options)
        drains = SlurmDrainer(Scontrol(_API_TIMEOUT), None) if is_slurm(options) else None
        # Health checks keep their ledgers on their nodes, so there may be drains and none here.
        if not state.folder.is_dir() and (options["state_dir"] or not drains):
            raise InputError(f"there is no ledger in {state.folder}: give the watch's --state-dir")
        yield Site(state, isolator=drains)
        return
    async with open_http(_API_TIMEOUT) as http:
        api, _ = open_api(options, http)
        namespace = options["namespace"] or await ledger_namespace(api)
        if not namespace:
            raise InputError("this cluster has no ledger: `gpuvigil watch` makes it")
        rules = RulesApi(api, removes_only=True)
        isolator = KubernetesIsolator(
            api, rules, partial(listed_snapshot, api, rules), removes_only=True
        )
        yield Site(ConfigMapStore(api, namespace), isolator=isolator)


def _state_dir(options: Options) -> FileStore:
    return FileStore(options["state_dir"] or default_state_dir(os.environ))
