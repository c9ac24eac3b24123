"""Works out the fields and labels of the agent's page from its settings."""

import logging
import os
import socket
from pathlib import Path

from gpuvigil.clients.files import read_text
from gpuvigil.config.agent import DEFAULT_COUNTERS, AgentConfig
from gpuvigil.core.errors import InputError
from gpuvigil.formats.address import hostengine_host
from gpuvigil.formats.metrics.counters import read_counters
from gpuvigil.formats.metrics.devices import parse_devices
from gpuvigil.formats.tables import packaged_text
from gpuvigil.formats.text import UnreadableError, printable
from gpuvigil.node.agent.metrics import field_selection, missing_fields
from gpuvigil.node.agent.metrics.gpu_page import PageStyle
from gpuvigil.node.agent.workloads.mapper import Naming

log = logging.getLogger(__name__)

# dcgm-exporter's image has these two files, with the same fields. Our image has neither.
_BUILT_IN = (DEFAULT_COUNTERS, DEFAULT_COUNTERS.with_name("dcp-metrics-included.csv"))


def node_name() -> str:
    return os.environ.get("NODE_NAME") or socket.gethostname()


def _host_name(config: AgentConfig) -> str:
    remote = None if config.workloads.kubernetes else config.page.remote_hostengine_info
    # The release that renamed the label also stopped calling a host "localhost".
    keeps_loopback = config.page.host_label == "Hostname"
    return (remote and hostengine_host(remote, keeps_loopback)) or node_name()


def read_selection(path: Path) -> field_selection.Selection:
    is_built_in = path in _BUILT_IN and not path.exists()
    try:
        text = packaged_text("default_counters.csv") if is_built_in else read_text(path)
        counters, warnings = read_counters(text)
    except UnreadableError as error:
        raise InputError(f"{path} is not a counters file: {error}") from None
    for warning in warnings:
        log.warning("%s: %s", path, printable(warning))
    selection = field_selection.select(counters, with_checks=is_built_in)
    for reason in missing_fields.why_left_out(selection.left_out):
        log.warning("%s: %s", path, reason)
    if all(counter.type == "label" for counter in selection.counters):
        left_out = ", ".join(counter.name for counter in selection.left_out)
        raise InputError(f"{path} names no metric that NVML can give, only: {left_out}")
    return selection


def page_style(config: AgentConfig, selection: field_selection.Selection) -> PageStyle:
    try:
        devices = parse_devices(config.page.devices)
    except InputError as error:
        raise InputError(f"--devices: {error}") from None
    if devices.names_instances:
        log.warning("--devices: MIG instance numbers need DCGM, so all instances are served")
    return PageStyle(
        selection.counters,
        frozenset(source.field for source in selection.sources if source.per_instance),
        None if config.page.no_hostname else (config.page.host_label, _host_name(config)),
        devices,
        Naming(
            ",".join(config.workloads.nvidia_resource_names).split(","),
            config.workloads.kubernetes_virtual_gpus,
            config.workloads.kubernetes_enable_dra,
            config.workloads.use_old_namespace,
        ),
        config.page.replace_blanks_in_model_name,
    )
