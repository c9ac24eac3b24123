"""Parses the kernel's messages about NVIDIA GPUs into records."""

import re

from msgspec.structs import replace

from gpuvigil.core.health.recovery import OFF_THE_BUS
from gpuvigil.core.model.log_record import Record, Topic
from gpuvigil.core.text import clipped, slot_of

_PCI = r"(?P<pci>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.\d)?"
NOT_RECOVERED = b"can't recover (no error_detected callback)"
PCIE_ERROR = b"PCIe Bus Error: severity=Uncorrect"
NEEDLES = (b"NVRM", b"Xid (PCI:", PCIE_ERROR, NOT_RECOVERED)
"""Each message contains one of these. Long strings are found faster."""
NOT_AER_AWARE = b"device has no AER-aware driver"
"""What kernels before 4.20 say in place of NOT_RECOVERED, right after a PCIE_ERROR."""
START = re.compile(rf"NVRM[: ]|(?:nvidia-nvswitch\d++: )?S?Xid \(|nvidia {_PCI}: ")

_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{_PCI}(?: GPU-I:(?P<instance>\d{{1,4}}))?(?: GPU-CI:\d+)?\): "
    r"(?P<code>\d{1,9})\b,? ?(?:pid=[^,]*, name=.{0,15}?, |pid=[^,]*, )?(?P<text>.*)"
)
_SXID = re.compile(
    rf"(?:nvidia-nvswitch\d++: )?SXid \((?:PCI:)?{_PCI}\): (?P<code>\d{{1,9}})\b,? ?(?P<text>.*)"
)
_GPU = rf"NVRM:?(?: GPU {_PCI}:)?"
_PATTERNS = (
    (Topic.XID, _XID),
    (Topic.SXID, _SXID),
    *(
        (topic, re.compile(pattern))
        for topic, pattern in (
            (Topic.OFF_THE_BUS, rf"NVRM: GPU (?:at )?{_PCI}:? (?:GPU )?has fallen off the bus"),
            (Topic.INIT_FAILED, rf"{_GPU} (?:GPU\d+ )?(?P<text>RmInitAdapter failed.*)"),
            (Topic.IDENTITY, rf"NVRM: GPU at (?:PCI:)?{_PCI}: (?P<text>GPU-[0-9a-f-]{{36}})"),
            (Topic.LOADED, r"NVRM: loading "),
            (Topic.UVM_FATAL, r"NVRM.*?(?P<text>uvm encountered global fatal error.*)"),
            (Topic.OFF_THE_BUS, rf"{_GPU}.*?(?P<text>NV_ERR_GPU_IS_LOST|GPU (?:is )?lost\b)"),
            (Topic.NVLINK_FAILED, rf"{_GPU} (?:GPU\d+ )?(?P<text>knvlink\w*+:.*(?i:fail).*)"),
            (
                Topic.PCIE_FATAL,
                rf"nvidia {_PCI}: (?:AER: )?"
                r"(?P<text>PCIe Bus Error: severity=\w+ \(Fatal\).*|can't recover.*|"
                r"device has no AER.*)",
            ),
        )
    ),
)
_SUBJECT = re.compile(rf"NVRM: The NVIDIA GPU {_PCI}")
GOES_ON = re.compile(r"NVRM: (?:\(PCI ID|fallen off the bus)")
"""The later lines of the only multi-line message."""
_PCIE_SEVERITY = re.compile(r"\((?:Non-)?Fatal\)|ERR_(?:NON)?FATAL ")
_SXID_DETAILS = ("Severity ", "Data {")
# A pager or a terminal has cut off the words that say whether it is fatal.
_CUT = re.compile(
    r"NVRM: Xid \(.*?\): 94\b(?!.*(?:RST: Yes|D-RST: No)).*(?:[>\u2026]|RST:[^,]*(?:,.*)?)$"
    r"|.*?SXid \(.*?\): \d++,? ?(?:F|Fa|Fat|Fata)?[>\u2026]?$"
)
_FAILURE = re.compile(r"Xid \((?:PCI:|[0-9a-f]{4})|fallen off the bus")
_PROCESS = re.compile(r"(?<=, )name=[^,]*,? ?")
_MOST_REMEMBERED, _MOST_SUBJECTS = 100_000, 64


def unknown_record(message: str) -> Record | None:
    """Return a record for a message that we cannot judge, or None if it is not about a failure."""
    record = _record_of(message)
    is_routine = record is None or record.topic in (Topic.LOADED, Topic.IDENTITY)
    is_failure = not is_routine or _FAILURE.search(message)
    # This text becomes evidence, which everyone may read.
    text = clipped(_PROCESS.sub("", message), 160)
    return Record(Topic.UNKNOWN, text=text) if is_failure else None


def last_pcie_error_is_fatal(log: str, host: str) -> bool:
    """Return whether the last PCIe error was fatal. "can't recover" also follows non-fatal ones."""
    errors = [it for it in log.splitlines() if _PCIE_SEVERITY.search(it)]
    own = [it for it in errors if set(host.split()) <= set(re.split(r"[\s:\"]", it))] or errors
    return "non" not in ["", *_PCIE_SEVERITY.findall("\n".join(own))][-1].lower()


class DriverMessages:
    """Reads messages in order. One that only repeats an earlier one gives no record."""

    def __init__(self) -> None:
        self._subjects: dict[str, Record] = {}
        """The GPU of each host's unfinished multi-line message."""
        self._last: dict[tuple[str, str], Record] = {}
        """The latest failure at each host and address."""
        self._has_lost_a_gpu: set[str] = set()

    @property
    def awaits_more(self) -> bool:
        return bool(self._subjects)

    def read(self, message: str, host: str) -> Record | None:
        if len(self._last) > _MOST_REMEMBERED:
            self._last, self._has_lost_a_gpu = {}, set()
        if found := _SUBJECT.match(message):
            others = list(self._subjects.items())[-_MOST_SUBJECTS:]
            self._subjects = dict(it for it in others if it[0] != host)
            self._subjects[host] = Record(
                Topic.OFF_THE_BUS, slot_of(found["pci"]), host=host, message=message
            )
        if found or GOES_ON.match(message):
            # The address comes two lines before what happened to that GPU.
            if "fallen off the bus" not in message:
                return None
            record = self._take_subject(host)
            record = replace(record, message=f"{record.message} {message}".lstrip())
        elif not _CUT.match(message) and (whole := _record_of(message)):
            record = replace(whole, host=host, message=message)
            self._subjects.pop(host, None)
        else:
            return unknown_record(message)
        return record if self._is_new(record) else None

    def _take_subject(self, host: str) -> Record:
        """Return the GPU of a multi-line message.

        In the journal, only its first line has the host.
        """
        named = (it for it in reversed(self._subjects) if f"{it} ".startswith(f"{host} ".lstrip()))
        return self._subjects.pop(next(named, host), Record(Topic.OFF_THE_BUS, host=host))

    def _is_new(self, record: Record) -> bool:
        host, key = record.host, (record.host, record.pci)
        last = self._last.get(key, Record(Topic.LOADED))
        if record.topic is Topic.LOADED:
            self._last = {at: it for at, it in self._last.items() if at[0] != host}
            self._has_lost_a_gpu.discard(host)
            return True
        if record.topic is Topic.SXID and record.text.startswith(_SXID_DETAILS):
            return (last.topic, last.code) != (Topic.SXID, record.code)
        self._last[key] = record
        if record.topic is Topic.PCIE_FATAL and not record.text.startswith("PCIe"):
            return not (last.topic is Topic.PCIE_FATAL and last.text.startswith("PCIe"))
        had_lost = host in self._has_lost_a_gpu
        if record.topic is Topic.OFF_THE_BUS or record.code == OFF_THE_BUS:
            self._has_lost_a_gpu.add(host)
        if record.topic is Topic.OFF_THE_BUS:
            if record.pci and record.text.startswith("GPU"):
                return last.topic is not Topic.OFF_THE_BUS and last.code != OFF_THE_BUS
            # Each call to a lost GPU logs a line, so there can be thousands.
            return not had_lost if record.text or not record.pci else last.code != OFF_THE_BUS
        return True


def _record_of(message: str) -> Record | None:
    for topic, pattern in _PATTERNS:
        if found := pattern.match(message):
            parts = {name: it for name, it in found.groupdict().items() if it}
            instance = int(parts["instance"]) if "instance" in parts else None
            pci, code = slot_of(parts.get("pci", "")), int(parts.get("code", 0))
            return Record(topic, pci, code, parts.get("text", ""), instance)
    return None
