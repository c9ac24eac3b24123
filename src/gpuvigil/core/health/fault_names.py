"""Names a fault's GPU in messages, and builds the `release` and `status` commands for it."""

import shlex
from collections.abc import Iterable

from msgspec.structs import replace

from gpuvigil.core.model.agent_report import AgentReport, Fault
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.scrape import AgentRows


def with_names(fault: Fault, report: AgentReport | AgentRows, node: Node) -> Fault:
    """Return the fault with its GPU's index and DRA device."""
    device = node.name_gpu(None, fault.gpu, fault.pci).dra_device
    return replace(fault, index=report.index_of(fault.gpu, fault.pci), dra_device=device)


def described(fault: Fault) -> str:
    others = ", ".join(str(it.xid) for it in fault.other_xids)
    detail = f"{fault.detail} (also XID {others})" if others else fault.detail
    return f"{fault.gpu_name}: {detail}" if fault.device_key else detail


def release_command(node: str, fault: Fault | None, flags: Iterable[str] = ()) -> str:
    gpu = fault.gpu or fault.pci if fault else None
    return shlex.join(filter(None, ("gpuvigil", "release", node, gpu, *flags)))


def status_command(node: str | None, flags: Iterable[str]) -> str:
    return shlex.join(filter(None, ("gpuvigil", "status", node, *flags)))


def bundle_command(node: str, flags: Iterable[str]) -> str:
    return shlex.join(("gpuvigil", "bundle", node, "-o", "ticket.tar.gz", *flags))
