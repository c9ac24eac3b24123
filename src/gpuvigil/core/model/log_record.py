"""One kernel log record about a GPU."""

from enum import Enum, auto

from msgspec import Struct


class Topic(Enum):
    XID = auto()
    OFF_THE_BUS = auto()
    """A lost GPU without an XID. Some of these lines have no PCI address."""
    SXID = auto()
    INIT_FAILED = auto()
    PCIE_FATAL = auto()
    UVM_FATAL = auto()
    NVLINK_FAILED = auto()
    LOADED = auto()
    IDENTITY = auto()
    """Its text is the UUID of the GPU at that address."""
    UNKNOWN = auto()
    """A failure line that is cut off, or that may not come from the kernel."""
    GAP = auto()
    """A part of the log is lost. Its text says how."""


class Record(Struct, frozen=True):
    topic: Topic
    pci: str = ""
    code: int = 0
    text: str = ""
    instance: int | None = None
    """The GPU instance, under MIG."""
    host: str = ""
    """The host or file, in a log that combines several."""
    message: str = ""
    """The kernel's own words. Empty for an event from NVML."""
