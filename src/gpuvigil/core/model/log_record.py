"""What the kernel log says about a GPU."""

from enum import Enum, auto

from msgspec import Struct


class Topic(Enum):
    XID = auto()
    OFF_THE_BUS = auto()
    """With no XID of its own. Some of these lines have no address."""
    SXID = auto()
    INIT_FAILED = auto()
    PCIE_FATAL = auto()
    UVM_FATAL = auto()
    NVLINK_FAILED = auto()
    LOADED = auto()
    IDENTITY = auto()
    """Its text is the UUID of the GPU at that address."""
    UNKNOWN = auto()
    """A line about a failure that is cut short, or that the kernel may or may not have written."""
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
    """Tells hosts and files apart, in a log that joins several."""
