"""Joins the agent's parts, and runs them until a signal ends the process."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from gpuvigil.app.agent.page_setup import node_name, page_style, read_selection
from gpuvigil.app.output import never_wait_for_readers
from gpuvigil.clients.files import read_key
from gpuvigil.clients.reloading_file import ReloadingFile
from gpuvigil.config.agent import AgentConfig
from gpuvigil.config.policy import PolicySource, open_policy
from gpuvigil.core.errors import InputError
from gpuvigil.formats.address import spelled_address
from gpuvigil.node import sockets
from gpuvigil.node.agent.checkpoint import CheckpointFile
from gpuvigil.node.agent.http.auth import WebAuth
from gpuvigil.node.agent.http.routes import Routes
from gpuvigil.node.agent.metrics.derived import DerivedFields
from gpuvigil.node.agent.sampler import SamplingConfig
from gpuvigil.node.agent.service import AgentService, FaultDetection
from gpuvigil.node.agent.workloads.jobs import follow_jobs
from gpuvigil.node.server import Server
from gpuvigil.node.state import StateFolder

log = logging.getLogger(__name__)

_SYSTEMD_SOCKET = 3
_POLICY_POLL = 1.0


def run_agent(config: AgentConfig, warnings: Iterable[str]) -> None:
    _set_up_logging(config)
    for warning in warnings:
        log.warning("%s", warning)
    with suppress(asyncio.CancelledError):
        asyncio.run(_run(config))


async def _run(config: AgentConfig) -> None:
    selection = read_selection(config.page.collectors)
    policy_source = open_policy(config.faults.policy)
    policy = policy_source().xids
    style, auth = page_style(config, selection), _auth(config.web.web_config_file)
    key = read_key(config.web.key_file) if config.web.key_file else None
    faults = FaultDetection(
        policy, config.faults.kernel_log, config.faults.hung_after, config.faults.check_times
    )
    interval = config.collect_interval
    plan = SamplingConfig(
        selection.sources,
        interval,
        config.deadline,
        config.host.host_root,
        config.host.driver_root,
        events=not config.faults.no_faults,
        briefly=config.session == "per-sample",
        shares=config.workloads.kubernetes and config.workloads.kubernetes_virtual_gpus,
    )
    with _listener(config) as listener:
        service = AgentService(
            node_name(),
            plan,
            None if config.faults.no_faults else faults,
            DerivedFields(
                policy,
                config.page.xid_count_window_size,
                config.page.clock_events_count_window_size,
            ),
            CheckpointFile(StateFolder(config.host.state_folder)),
            counts_gpus=not style.devices.is_restricted,
        )
        routes = Routes(service, style, auth, key)
        timeouts = config.web.web_read_timeout, config.web.web_write_timeout
        server = Server(routes.answer, lambda: auth().tls, *timeouts)
        _handle_signals(policy_source)
        gc.freeze()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(service.run())
            tasks.create_task(server.run(listener))
            if config.faults.policy.file:
                tasks.create_task(_follow_policy(policy_source, service))
            if config.workloads.kubernetes:
                from gpuvigil.node.agent.workloads.kubelet import follow_pods

                kubelet = config.workloads.pod_resources_kubelet_socket
                tasks.create_task(follow_pods(kubelet, interval, routes.note_pods))
            if folder := config.workloads.hpc_job_mapping_dir:
                tasks.create_task(follow_jobs(Path(folder), interval, routes.note_jobs))
            address = spelled_address(*listener.getsockname()[:2])
            log.info("serving on %s://%s", "https" if auth().tls else "http", address)


async def _follow_policy(source: PolicySource, service: AgentService) -> None:
    before = source()
    while True:
        await asyncio.sleep(_POLICY_POLL)
        if (policy := source()) != before:
            log.info("the policy was reloaded")
        service.note_policy(policy.xids, source.error)
        before = policy


def _handle_signals(policy_source: PolicySource) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())

    def reload() -> None:
        policy_source.reload()
        log.info("to read the counters file again, restart the agent")

    # dcgm-exporter reloads on this, so a unit's ExecReload sends it.
    loop.add_signal_handler(signal.SIGHUP, reload)


def _auth(web_config: str | None) -> Callable[[], WebAuth]:
    if not web_config:
        return ReloadingFile(lambda: (WebAuth(), ()))
    from gpuvigil.app.agent.web_config import load_web_config

    return ReloadingFile(lambda: load_web_config(Path(web_config)))


def _listener(config: AgentConfig) -> socket.socket:
    if config.web.web_systemd_socket:
        if os.environ.get("LISTEN_PID") != str(os.getpid()):
            raise InputError("--web-systemd-socket: systemd has passed no socket")
        return socket.socket(fileno=_SYSTEMD_SOCKET)
    return sockets.listen(*config.web.address)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%dT%H:%M:%S%z")
        line = {"time": time, "level": record.levelname, "msg": record.getMessage()}
        return msgspec.json.encode(line).decode()


def _set_up_logging(config: AgentConfig) -> None:
    never_wait_for_readers()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gpuvigil").setLevel(logging.DEBUG if config.debug else logging.INFO)
    if config.log_format == "json":
        logging.root.handlers[0].setFormatter(_JsonLines())
