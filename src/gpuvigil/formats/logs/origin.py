"""Decides who wrote a log line, the kernel or a program, from its prefix or its fields."""

import re
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct


class Writer(Enum):
    KERNEL = auto()
    PROGRAM = auto()
    """A program quotes the line, or the kernel quotes a user's text."""
    UNSAID = auto()
    """The line has only the message and perhaps a time, as from `dmesg -t`."""
    UNKNOWN = auto()


class Origin(Struct, frozen=True):
    writer: Writer
    host: str = ""


_LEVEL = r"(?:emerg|alert|crit|err|error|warn|warning|notice|info|debug)"
_NOT_KERN = r"(?:user|mail|daemon|auth|syslog|lpr|news|uucp|cron|authpriv|ftp|local[0-7])"
_KERNEL_TAG = rf"(?:kernel|vmunix|kern(?:el)?\.{_LEVEL})(?:\[[0-]?\])?:"
# dmesg -x and Talos, or a syslog priority.
_FACILITY = rf"(?:kern|(?P<other>{_NOT_KERN}))\s*+:\s*+{_LEVEL}\s*+:\s*+|<(?P<priority>\d{{1,3}})>"
_ISO_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,:+Z-]*"

_QUOTATION = " \t>\"'\ufeff"
# What pdsh, grep and cat -n put first: a host, a file or a line number. grep -A ends it in a dash.
_SOURCE = re.compile(
    rf"(?!{_ISO_TIME}|\d\d:\d\d:\d\d|{_KERNEL_TAG}|{_FACILITY})"
    rf"(?:[^\s:\[]+-(?=[\[<]|{_ISO_TIME})|(?P<name>[^\s:\[{{<\",;]++):++|\d++\t)(?P<gap>\s*+)"
)
_TALOS_NODE = re.compile(rf"(?P<name>\S+):(?P<gap> )(?=\w++: *+{_LEVEL}:)")
_LEADING_FACILITY = re.compile(_FACILITY)
_KMSG = re.compile(r"(?P<priority>\d{1,4}),\d++,\d++,[^;]*+;(?P<rest>.*)")
_RFC_5424 = re.compile(
    r"(?:\d++ )?<(?P<priority>\d{1,3})>1 \S++ (?P<host>\S++) (?P<tag>\S++) \S++ \S++ "
    r"(?:-|(?:\[(?:[^\]\\]|\\.)*+\])++)[ \ufeff]*+(?P<rest>.*)"
)
_LABEL = re.compile(r'([\w.]++)="((?:[^"\\]|\\.)*+)"')
_LOKI = re.compile(
    rf"(?:{_ISO_TIME}\s++)?\{{(?P<labels>(?:{_LABEL.pattern},? ?)*+)\}}\s*+(?P<rest>.*)"
)
# CloudWatch and other stores put their own time first, and perhaps the name of a stream.
_STORE = re.compile(
    rf"(?:EVENTS\s++)?(?:{_ISO_TIME}|\d{{10,19}})[,\s]++(?:(?P<stream>[\w/][^\s<]*+)\s++)?\"?"
)
_WORD = re.compile(r"\[[^\[\]]*+\]:?|<\d>|\S++")
_STAMP = re.compile(r"\[(?:.*\d[.:]\d.*|\s*+[TC]\d++)\]:?|<[0-7]>|\S++T\d\d:\d\d:\d\d,\d++\S++")
"""What dmesg puts before a message."""
_TIME = re.compile(r"\S*?\d\d:\d\d\S*+|\d{4}-\d\d-\d\d|\d{9,}+(?:\.\d++)?")
_ZONE = re.compile(r"[A-Z]{2,5}|[+-]\d{2,4}")
_SELECTOR = re.compile(rf"(?:kern|(?P<other>{_NOT_KERN}))\.{_LEVEL}")

_FACILITY_FIELDS = ("syslog_facility", "facility", "fac")
_TAG_FIELDS = ("syslog_identifier", "identifier", "ident", "appname", "app_name", "programname")
_SERVICE_FIELDS = frozenset(
    {"unit", "systemd_unit", "app", "container", "container_name", "pod", "pod_name"}
)
_SOURCE_FIELDS = _SERVICE_FIELDS | {"job", "source", "filename", "service_name", "tag", "logname"}
_HOST_FIELDS = ("hostname", "host", "node", "node_name", "instance", "logstreamname")
_COLLECTOR = re.compile(r"journal|log|kmsg|dmesg|kern|promtail|alloy|fluent|vector|^unknown$")
_ROTATION = re.compile(r"(?:(?<=log)|(?<=messages))[.-]\d[\d-]*+(?:\.[a-z]\w++)?$")
_KERNEL_SOURCE = re.compile(r"(?:.*/)?(?:kernel|kern|kmsg|dmesg)(?:\.log)?")


def line_origin(prefix: str, pasted: bool) -> Origin:
    """Return a line's origin. `pasted` allows prefixes from people and their tools."""
    names, is_tag = [], False
    prefix = prefix.lstrip(_QUOTATION if pasted else " \ufeff")
    while source := (pasted and _SOURCE.match(prefix)) or _TALOS_NODE.match(prefix):
        name, prefix = source["name"] or "0", prefix[source.end() :]
        names += [] if name.isdecimal() else [_ROTATION.sub("", name)]
        is_tag = bool(source["gap"]) and not name.isdecimal()
    origin = _origin(prefix)
    # `gpu-01: NVRM: Xid` from pdsh looks the same as `python3: NVRM: Xid`.
    writer = Writer.UNKNOWN if is_tag and not prefix else origin.writer
    return Origin(writer, " ".join((*names, origin.host)).strip())


def entry_origin(fields: Mapping[str, object], line: Origin) -> Origin:
    """Return the origin of an entry with fields or labels. `line` is the origin of its text."""
    named = {name.lstrip("_").lower(): str(value).lower() for name, value in fields.items()}
    host = line.host or next(filter(None, map(named.get, _HOST_FIELDS)), "")
    is_kernels = _says_kernel(named)
    if is_kernels is False or line.writer is Writer.PROGRAM:
        return Origin(Writer.PROGRAM, host)
    if is_kernels or any(_KERNEL_SOURCE.fullmatch(named.get(it, "")) for it in _SOURCE_FIELDS):
        return Origin(Writer.KERNEL if line.writer is Writer.UNSAID else line.writer, host)
    if services := [*filter(None, map(named.get, _SERVICE_FIELDS))]:
        # A service may quote a kernel's line, or be the one that collects them.
        may_collect = line.writer is Writer.KERNEL or any(map(_COLLECTOR.search, services))
        return Origin(Writer.UNKNOWN if may_collect else Writer.PROGRAM, host)
    return Origin(Writer.UNKNOWN if line.writer is Writer.UNSAID else line.writer, host)


def _says_kernel(fields: Mapping[str, str]) -> bool | None:
    """Return whether the fields say kernel, or None if none says.

    Root can write to /dev/kmsg, but not with the kernel's facility.
    """
    votes = [fields[it] in ("0", "kern", "kernel") for it in _FACILITY_FIELDS if it in fields]
    if "transport" in fields:
        votes.append(fields["transport"] == "kernel")
    if (priority := fields.get("pri", "")).isdecimal():
        votes.append(priority in "01234567" and len(priority) == 1)
    votes = votes or [fields[it] == "kernel" for it in _TAG_FIELDS if it in fields]
    return all(votes) if votes else None


def _origin(prefix: str) -> Origin:
    if found := _KMSG.fullmatch(prefix):
        is_kernels = int(found["priority"]) < 8 and not found["rest"]
        return Origin(Writer.KERNEL if is_kernels else Writer.PROGRAM)
    if found := _RFC_5424.fullmatch(prefix):
        is_kernels = int(found["priority"]) < 8 and found["tag"] in ("kernel", "kernel:", "-")
        writer = _after_kernel_tag(_WORD.findall(found["rest"])) if is_kernels else Writer.PROGRAM
        return Origin(writer, found["host"])
    if found := _LOKI.fullmatch(prefix):
        return entry_origin(dict(_LABEL.findall(found["labels"])), _origin_of_text(found["rest"]))
    origin = _origin_of_text(prefix)
    if origin.writer is Writer.UNKNOWN and (found := _STORE.match(prefix)):
        rest = prefix[found.end() :]
        inner = Origin(Writer.UNKNOWN) if _STORE.match(rest) and found["stream"] else _origin(rest)
        return entry_origin({"source": found["stream"] or "", "host": found["stream"] or ""}, inner)
    return origin


def _origin_of_text(prefix: str) -> Origin:
    """Return the origin of a line from dmesg, syslog or journalctl, in any locale."""
    if facility := _LEADING_FACILITY.match(prefix):
        if facility["other"] or int(facility["priority"] or 0) >= 8:
            return Origin(Writer.PROGRAM)
        prefix = prefix[facility.end() :]
    words = _WORD.findall(prefix)
    timed = [bool(_STAMP.fullmatch(it) or _TIME.fullmatch(it)) for it in words]
    if all(timed):
        is_dmesg = facility or any(map(_STAMP.fullmatch, words))
        return Origin(Writer.KERNEL if is_dmesg else Writer.UNSAID)
    at = next((n for n, it in enumerate(words) if it.endswith(":") and not timed[n]), None)
    if at is None:
        return Origin(Writer.UNKNOWN)
    # Before the time come the names of days and months, which can be any words.
    start = max((n + 1 for n in range(at) if timed[n]), default=0)
    return _origin_by_tag(words[start - 1] if start else "", words[start:at], words[at:])


def _origin_by_tag(time: str, header: list[str], rest: list[str]) -> Origin:
    """`header` is the words between the time and the tag. `rest` begins with the tag."""
    if header and (selector := _SELECTOR.fullmatch(header[-1])):
        if selector["other"]:
            return Origin(Writer.PROGRAM)
        header = header[:-1]
    if len(header) > 1 and _ZONE.fullmatch(header[0]):
        header = header[1:]
    if len(header) > 1:
        return Origin(Writer.UNKNOWN)
    if re.fullmatch(_KERNEL_TAG, rest[0]):
        return Origin(_after_kernel_tag(rest[1:]), "".join(header))
    has_pid = re.search(r"\[\d+\]:$", rest[0])
    is_tag = has_pid or (time and header) or _STAMP.fullmatch(time)
    return Origin(Writer.PROGRAM if is_tag else Writer.UNKNOWN)


def _after_kernel_tag(words: list[str]) -> Writer:
    others = [word for word in words if not _STAMP.fullmatch(word)]
    if not others:
        return Writer.KERNEL
    return Writer.PROGRAM if others[0].endswith(":") else Writer.UNKNOWN
