"""Opens a Kubernetes cluster as a backend."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

from msgspec import structs

from gpuvigil.clients.http import open_http
from gpuvigil.config.fleet import Config, KubernetesConfig
from gpuvigil.core.errors import InputError
from gpuvigil.core.interfaces import Remediator
from gpuvigil.core.model.restart_targets import Role
from gpuvigil.platforms.backend import Backend, Clients, SavedState, refuse_mark_commands
from gpuvigil.platforms.command_remediator import CommandRemediator
from gpuvigil.platforms.kubernetes.actions.condition_publisher import ConditionPublisher
from gpuvigil.platforms.kubernetes.actions.conditions import withdraw
from gpuvigil.platforms.kubernetes.actions.device_snapshot import listed_snapshot
from gpuvigil.platforms.kubernetes.actions.events import NodeEvents
from gpuvigil.platforms.kubernetes.actions.isolator import KubernetesIsolator
from gpuvigil.platforms.kubernetes.actions.rules_api import RulesApi
from gpuvigil.platforms.kubernetes.client.api import Api
from gpuvigil.platforms.kubernetes.client.credentials import Credentials
from gpuvigil.platforms.kubernetes.client.informer import Informer
from gpuvigil.platforms.kubernetes.client.kubeconfig import (
    Kubeconfig,
    is_configured,
    load_kubeconfig,
)
from gpuvigil.platforms.kubernetes.discovery.cluster import KubernetesCluster
from gpuvigil.platforms.kubernetes.discovery.inventory import InventoryOptions
from gpuvigil.platforms.kubernetes.discovery.pod_client import PodClient
from gpuvigil.platforms.kubernetes.remediation.jobs import REBOOT, TEST
from gpuvigil.platforms.kubernetes.remediation.remediator import KubernetesRemediator
from gpuvigil.platforms.kubernetes.state.lease import Lease
from gpuvigil.platforms.kubernetes.state.store import ConfigMapStore, ledger_namespace
from gpuvigil.platforms.kubernetes.workloads import KubernetesWorkloads

_API_TIMEOUT = 10.0
_SHORTEST_STREAM, _LONGEST_STREAM = 5.0, 60.0


def detect(config: Config, environ: Mapping[str, str]) -> bool:
    platform = config.platform
    is_named = platform.name == "kubernetes" or (
        platform.name == "auto" and platform.kubernetes.names_a_cluster
    )
    if is_named and platform.targets:
        raise InputError("give targets or a cluster, not both; --node picks nodes of a cluster")
    is_unsaid = platform.name == "auto" and not (platform.targets or config.host.state_dir)
    return is_named or (is_unsaid and is_configured(environ))


@asynccontextmanager
async def open_backend(config: Config, clients: Clients) -> AsyncIterator[Backend]:
    refuse_mark_commands(config, "Kubernetes")
    if config.command in ("bundle", "remediate"):
        config = await _with_ledgers_namespace(config)
    async with open_cluster(config, clients) as cluster:
        api, settings = cluster.api, config.platform.kubernetes
        namespace, fleet = settings.namespace, config.platform.fleet
        if config.command == "repair":
            namespace = namespace or await ledger_namespace(api, fleet)
        namespace = namespace or cluster.home
        lease = Lease(api, namespace, settings.lease_duration, fleet)
        events = NodeEvents(api, cluster.uid_of)
        backend = Backend(cluster, ConfigMapStore(api, namespace, fleet), lease, events=events)
        if config.remediation.enabled:
            backend = replace(backend, remediator=_remediator(cluster, namespace, config))
        if config.command == "remediate":
            rules = RulesApi(api)
            isolator = KubernetesIsolator(api, rules, partial(listed_snapshot, api, rules))
            backend = replace(backend, isolator=isolator)
        if config.command != "watch":
            yield backend
            return

        backend = replace(backend, workloads=KubernetesWorkloads(api))
        interval = config.watch.interval
        window = min(max(4 * interval, _SHORTEST_STREAM), _LONGEST_STREAM)
        tasks = [events.run, *(informer.run for informer in cluster.informers(window))]
        if not config.quarantine.enabled:
            withdrawal = partial(withdraw, api, lease, cluster.cached_nodes, interval)
            yield replace(backend, tasks=[*tasks, withdrawal])
            return

        rules = RulesApi(api)
        informer = Informer(api, rules.locate, window)
        snapshot = partial(cluster.snapshot, informer)
        yield replace(
            backend,
            isolator=KubernetesIsolator(api, rules, snapshot),
            conditions=ConditionPublisher(api, rules, snapshot, not config.platform.is_narrowed),
            tasks=[*tasks, informer.run],
        )


async def _with_ledgers_namespace(config: Config) -> Config:
    """Only the agents in that namespace are trusted."""
    settings = config.platform.kubernetes
    if settings.namespace:
        return config
    async with open_api(settings) as (api, _):
        namespace = await ledger_namespace(api, config.platform.fleet)
    settings = structs.replace(settings, namespace=namespace)
    return structs.replace(config, platform=structs.replace(config.platform, kubernetes=settings))


def _remediator(cluster: KubernetesCluster, namespace: str, config: Config) -> Remediator:
    steps = config.remediation
    commands = {REBOOT: steps.reboot_command, TEST: steps.test_command}
    kinds = [kind for kind, command in commands.items() if not command]
    return CommandRemediator(KubernetesRemediator(cluster.api, namespace, kinds), steps)


@asynccontextmanager
async def open_saved_state(config: Config) -> AsyncIterator[SavedState]:
    async with open_api(config.platform.kubernetes) as (api, _):
        fleet = config.platform.fleet
        namespace = config.platform.kubernetes.namespace or await ledger_namespace(api, fleet)
        if not namespace:
            of_fleet = fleet and f" for the fleet {fleet}"
            raise InputError(f"this cluster has no ledger{of_fleet}: `gpuvigil watch` makes it")
        rules = RulesApi(api, removes_only=True)
        snapshot = partial(listed_snapshot, api, rules)
        isolator = KubernetesIsolator(api, rules, snapshot, removes_only=True)
        yield SavedState(ConfigMapStore(api, namespace, fleet), isolator)


@asynccontextmanager
async def open_cluster(config: Config, clients: Clients) -> AsyncIterator[KubernetesCluster]:
    settings, command = config.platform.kubernetes, clients.restart_command
    async with open_api(settings, config.detection.timeout) as (api, kubeconfig):
        direct = settings.via == "direct" or (settings.via == "auto" and kubeconfig.in_cluster)
        our_namespace = settings.namespace or kubeconfig.namespace
        options = InventoryOptions(
            config.detection.grace,
            config.platform.expect_gpus,
            clients.access.scheme,
            kubeconfig.kubectl,
            hostengine_service=command.component(Role.HOSTENGINE) if command else None,
            agents_in=None if config.command == "audit" else our_namespace,
        )
        pods = PodClient(api, clients.http, clients.access, direct)
        yield KubernetesCluster(
            pods, options, settings.exporter_selector, kubeconfig.namespace, command
        )


@asynccontextmanager
async def open_api(
    config: KubernetesConfig, timeout: float = _API_TIMEOUT
) -> AsyncIterator[tuple[Api, Kubeconfig]]:
    kubeconfig = load_kubeconfig(config.kubeconfig, config.context, os.environ)
    async with open_http(timeout, True) as http:
        yield Api(http, kubeconfig.server.server, Credentials(kubeconfig)), kubeconfig
