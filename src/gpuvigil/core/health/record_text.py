"""Describes a kernel log record in words, and gives its fault code."""

from gpuvigil.core.health.recovery import OFF_THE_BUS
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.core.text import clipped

FAILS_TO_START = "the driver fails to start it again and again"


def described(record: Record, policy: XidPolicy) -> str:
    text = f": {clipped(record.text, 120)}" if record.text else ""
    match record.topic:
        case Topic.XID:
            return f"XID {record.code} ({policy.entry(record.code).name}){text}"
        case Topic.SXID:
            return f"SXid {record.code} of the NVSwitch at {record.pci}{text}"
        case Topic.OFF_THE_BUS if record.pci:
            return "the kernel log says that it has fallen off the bus"
        case Topic.OFF_THE_BUS:
            return "the kernel log says that a GPU is lost, but not which"
        case Topic.PCIE_FATAL:
            return f"a fatal PCIe error{text}"
    return clipped(record.text, 200)


def device_key_of(record: Record) -> str:
    """Return the record's GPU, or "" for the whole node. An NVSwitch serves all GPUs of a node."""
    return "" if record.topic is Topic.SXID else record.pci


def code_of(record: Record) -> Code:
    is_gone = record.topic in (Topic.OFF_THE_BUS, Topic.PCIE_FATAL, Topic.INIT_FAILED)
    return Code.GPU_LOST if is_gone else Code.XID


def is_gpu_loss(record: Record) -> bool:
    is_79 = record.topic is Topic.XID and record.code == OFF_THE_BUS
    return is_79 or code_of(record) is Code.GPU_LOST
