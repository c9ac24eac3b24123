"""`gpuvigil agent`."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import msgspec

from gpuvigil.app.output import never_wait_for_readers
from gpuvigil.cli import dcgm_options
from gpuvigil.cli.options import (
    Duration,
    Options,
    driver_root_option,
    host_root_option,
    key_file_option,
    state_dir_option,
)
from gpuvigil.cli.xid_options import xid_options, xid_policy_from
from gpuvigil.clients.files import read_key, read_text
from gpuvigil.core.errors import InputError
from gpuvigil.formats.address import hostengine_host, spelled_address
from gpuvigil.formats.metrics.counters import read_counters
from gpuvigil.formats.metrics.devices import parse_devices
from gpuvigil.formats.tables import packaged_text
from gpuvigil.formats.text import UnreadableError, printable
from gpuvigil.node import sockets
from gpuvigil.node.agent.checkpoint import CheckpointFile
from gpuvigil.node.agent.http.auth import WebAuth
from gpuvigil.node.agent.http.routes import Routes
from gpuvigil.node.agent.metrics import field_selection
from gpuvigil.node.agent.metrics.derived import DerivedFields
from gpuvigil.node.agent.metrics.gpu_page import PageStyle
from gpuvigil.node.agent.sampler import SamplingConfig
from gpuvigil.node.agent.service import AgentService, FaultDetection
from gpuvigil.node.agent.workloads.jobs import follow_jobs
from gpuvigil.node.agent.workloads.mapper import Naming
from gpuvigil.node.reloading_file import ReloadingFile
from gpuvigil.node.server import Server
from gpuvigil.node.state import StateFolder, default_state_dir

log = logging.getLogger(__name__)

# dcgm-exporter's image has these two, with the same fields. Ours has neither.
_BUILT_IN = (
    dcgm_options.DEFAULT_COUNTERS,
    dcgm_options.DEFAULT_COUNTERS.with_name("dcp-metrics-included.csv"),
)
_SYSTEMD_SOCKET = 3


@click.command(
    cls=dcgm_options.GoStyleCommand,
    short_help="A hang-proof exporter and fault source for this node.",
    context_settings={"show_default": True},
    epilog="dcgm-exporter's variables work too, and its other flags are accepted with a warning.",
)
@click.option(
    "--deadline",
    type=Duration(),
    default="10s",
    help="A GPU that takes longer has hung. Its first sample gets more time.",
)
@click.option(
    "--session",
    type=click.Choice(["keep", "per-sample"]),
    default="keep",
    help="per-sample opens NVML only for each sample, where nothing can tell us to let go.",
)
@click.option(
    "--host-label",
    type=click.Choice(["Hostname", "hostname"]),
    default="Hostname",
    help="dcgm-exporter has the second from 4.8.3.",
)
@click.option(
    "--kernel-log",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    default="/dev/kmsg",
    help="Or a text log to follow.",
)
@click.option("--no-faults", is_flag=True, help="Only export: look for no XID and no other fault.")
@click.option(
    "--hung-after",
    type=Duration(),
    default="2m",
    help="A killed worker that lasts this long is driver-hung.",
)
@xid_options
@key_file_option
@state_dir_option
@host_root_option
@driver_root_option
@dcgm_options.dcgm_options
@click.pass_context
def agent(context: click.Context, /, **options: Any) -> None:
    """Serve dcgm-exporter's metrics straight from NVML, and report this node's GPU faults.

    It serves /metrics, /health and /v1/report, and needs no driver to start.
    """
    _set_up_logging(options)
    for warning in dcgm_options.warnings(context):
        log.warning("%s", warning)
    with suppress(asyncio.CancelledError):
        asyncio.run(_run(options))


async def _run(options: Options) -> None:
    selection, policy = _selection(options["collectors"]), xid_policy_from(options)
    style, auth = _style(options, selection), _auth(options["web_config_file"])
    key = read_key(options["key_file"]) if options["key_file"] else None
    faults = FaultDetection(policy, options["kernel_log"], options["hung_after"])
    interval = options["collect_interval"]
    plan = SamplingConfig(
        selection.sources,
        interval,
        options["deadline"],
        options["host_root"],
        options["driver_root"],
        events=not options["no_faults"],
        briefly=options["session"] == "per-sample",
        shares=options["kubernetes"] and options["kubernetes_virtual_gpus"],
    )
    with _listener(options) as listener:
        service = AgentService(
            _node_name(),
            plan,
            None if options["no_faults"] else faults,
            DerivedFields(
                policy, options["xid_count_window_size"], options["clock_events_count_window_size"]
            ),
            CheckpointFile(StateFolder(options["state_dir"] or default_state_dir(os.environ))),
            counts_gpus=not style.devices.is_restricted,
        )
        routes = Routes(service, style, auth, key)
        timeouts = options["web_read_timeout"], options["web_write_timeout"]
        server = Server(routes.answer, lambda: auth().tls, *timeouts)
        _end_on_signals()
        gc.freeze()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(service.run())
            tasks.create_task(server.run(listener))
            if options["kubernetes"]:
                from gpuvigil.node.agent.workloads.kubelet import follow_pods

                kubelet = options["pod_resources_kubelet_socket"]
                tasks.create_task(follow_pods(kubelet, interval, routes.note_pods))
            if folder := options["hpc_job_mapping_dir"]:
                tasks.create_task(follow_jobs(Path(folder), interval, routes.note_jobs))
            address = spelled_address(*listener.getsockname()[:2])
            log.info("serving on %s://%s", "https" if auth().tls else "http", address)


def _end_on_signals() -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    # dcgm-exporter reloads on this, so a unit's ExecReload sends it.
    loop.add_signal_handler(signal.SIGHUP, log.info, "to read the counters anew, restart the agent")


def _node_name() -> str:
    return os.environ.get("NODE_NAME") or socket.gethostname()


def _host_name(options: Options) -> str:
    remote = None if options["kubernetes"] else options["remote_hostengine_info"]
    # The release that renamed the label also stopped calling a host "localhost".
    keeps_loopback = options["host_label"] == "Hostname"
    return (remote and hostengine_host(remote, keeps_loopback)) or _node_name()


def _selection(path: Path) -> field_selection.Selection:
    is_built_in = path in _BUILT_IN and not path.exists()
    try:
        text = packaged_text("default_counters.csv") if is_built_in else read_text(path)
        counters, warnings = read_counters(text)
    except UnreadableError as error:
        raise InputError(f"{path} is no counters file: {error}") from None
    for warning in warnings:
        log.warning("%s: %s", path, printable(warning))
    selection = field_selection.select(counters)
    left_out = ", ".join(selection.left_out)
    if all(counter.type == "label" for counter in selection.counters):
        raise InputError(f"{path} names no metric that NVML can give, only: {left_out}")
    if left_out:
        log.warning("left out, since they need DCGM, are misspelt or are no number: %s", left_out)
    return selection


def _style(options: Options, selection: field_selection.Selection) -> PageStyle:
    try:
        devices = parse_devices(options["devices"])
    except InputError as error:
        raise InputError(f"--devices: {error}") from None
    if devices.names_instances:
        log.warning("--devices: only DCGM numbers MIG instances so, and all of them are served")
    return PageStyle(
        selection.counters,
        frozenset(source.field for source in selection.sources if source.per_instance),
        None if options["no_hostname"] else (options["host_label"], _host_name(options)),
        devices,
        Naming(
            ",".join(options["nvidia_resource_names"]).split(","),
            options["kubernetes_virtual_gpus"],
            options["kubernetes_enable_dra"],
            options["use_old_namespace"],
        ),
        options["replace_blanks_in_model_name"],
    )


def _auth(web_config: str | None) -> Callable[[], WebAuth]:
    if not web_config:
        return ReloadingFile(lambda: (WebAuth(), ()))
    from gpuvigil.app.agent.web_config import load_web_config

    return ReloadingFile(lambda: load_web_config(Path(web_config)))


def _listener(options: Options) -> socket.socket:
    if options["web_systemd_socket"]:
        if os.environ.get("LISTEN_PID") != str(os.getpid()):
            raise InputError("--web-systemd-socket: systemd has passed us no socket")
        return socket.socket(fileno=_SYSTEMD_SOCKET)
    return sockets.listen(*options["address"])


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%Y-%m-%dT%H:%M:%S%z")
        line = {"time": time, "level": record.levelname, "msg": record.getMessage()}
        return msgspec.json.encode(line).decode()


def _set_up_logging(options: Options) -> None:
    never_wait_for_readers()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gpuvigil").setLevel(logging.DEBUG if options["debug"] else logging.INFO)
    if options["log_format"] == "json":
        logging.root.handlers[0].setFormatter(_JsonLines())
