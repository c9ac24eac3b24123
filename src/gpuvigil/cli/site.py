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
from gpuvigil.platforms.kubernetes.actions.condition_publisher import Notices
from gpuvigil.platforms.kubernetes.actions.conditions import withdraw
from gpuvigil.platforms.kubernetes.actions.device_snapshot import listed_layout
from gpuvigil.platforms.kubernetes.actions.events import NodeEvents
from gpuvigil.platforms.kubernetes.actions.isolator import ClusterMarker
from gpuvigil.platforms.kubernetes.actions.rules_api import RulesApi
from gpuvigil.platforms.kubernetes.client.informer import Mirror
from gpuvigil.platforms.kubernetes.discovery.cluster import Cluster
from gpuvigil.platforms.kubernetes.state.lease import Lease
from gpuvigil.platforms.kubernetes.state.store import ConfigMapStore, ledger_namespace
from gpuvigil.platforms.slurm.cluster import SlurmCluster
from gpuvigil.platforms.slurm.drainer import SlurmMarker
from gpuvigil.platforms.slurm.scontrol import Controller
from gpuvigil.storage.file_store import StateDir

_API_TIMEOUT = 10.0
_WATCH_WINDOW = (5.0, 60.0)


def site_for_watch(platform: Restarter, options: Options) -> Site:
    if isinstance(platform, SlurmCluster):
        return _slurm_site(platform, options)
    if not isinstance(platform, Cluster):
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
    site.loops = [events.run, *(mirror.run for mirror in platform.mirrors(window))]
    if options["quarantine"]:
        rules = RulesApi(api)
        mirror = Mirror(api, rules.locate, window)
        look = partial(platform.layout, mirror)
        site.marker = ClusterMarker(api, rules, look)
        site.notices = Notices(api, rules, look, whole_cluster=not options["node"])
        site.loops.append(mirror.run)
    else:
        site.loops.append(
            partial(withdraw, api, lease, platform.mirrored_nodes, options["interval"])
        )
    return site


def _slurm_site(platform: SlurmCluster, options: Options) -> Site:
    if options["repair"] and not (platform.command or platform.beneath):
        raise InputError(
            "--repair on Slurm's nodes needs --restart-command; for this host alone, "
            "give --platform local"
        )
    state = _state_dir(options)
    controller = Controller(options["timeout"])
    marker = SlurmMarker(controller, Author.WATCH, options["interval"], platform.vetoes)
    return Site(state, state, marker if options["quarantine"] else None)


async def site_for_repair(platform: Restarter, options: Options) -> Site:
    if not isinstance(platform, Cluster):
        return Site(_state_dir(options))
    namespace = options["namespace"] or await ledger_namespace(platform.api) or platform.home
    events = NodeEvents(platform.api, platform.uid_of)
    return Site(ConfigMapStore(platform.api, namespace), node_events=events)


@asynccontextmanager
async def existing_site(options: Options) -> AsyncIterator[Site]:
    """The one that a watch has made."""
    if not is_kubernetes(options):
        state = _state_dir(options)
        drains = SlurmMarker(Controller(_API_TIMEOUT), None) if is_slurm(options) else None
        # Health checks keep their ledgers on their nodes, so there may be drains and none here.
        if not state.folder.is_dir() and (options["state_dir"] or not drains):
            raise InputError(f"there is no ledger in {state.folder}: give the watch's --state-dir")
        yield Site(state, marker=drains)
        return
    async with open_http(_API_TIMEOUT) as http:
        api, _ = open_api(options, http)
        namespace = options["namespace"] or await ledger_namespace(api)
        if not namespace:
            raise InputError("this cluster has no ledger: `gpuvigil watch` makes it")
        rules = RulesApi(api, lifts_only=True)
        marker = ClusterMarker(api, rules, partial(listed_layout, api, rules), lifts_only=True)
        yield Site(ConfigMapStore(api, namespace), marker=marker)


def _state_dir(options: Options) -> StateDir:
    return StateDir(options["state_dir"] or default_state_dir(os.environ))
