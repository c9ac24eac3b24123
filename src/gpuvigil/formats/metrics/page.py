"""Parses a metrics page of any dcgm-exporter version into its GPUs.

prometheus-client is not used: it renames DCGM's counters, refuses unescaped labels, and is too slow
for a fleet.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, cycle
from operator import eq

from msgspec.structs import replace

from gpuvigil.core.checks import signals
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.scrape import LAST_XID, RECOVERY_ACTION, Failure, Gpu, Page
from gpuvigil.core.sharing import shared
from gpuvigil.core.text import clipped, slot_of
from gpuvigil.formats.metrics import agent_rows, rows
from gpuvigil.formats.metrics.fields import (
    field_of,
    is_blank,
    may_have_blanks,
    numbers_of,
    value_of,
)
from gpuvigil.formats.metrics.rejection import rejection
from gpuvigil.formats.text import BLANKS, UnreadableError, decode, looks_binary, unpack

MAX_GPUS = 1024
MAX_LINES = 250_000
"""More than fit in 32 MiB of real rows. It limits the cost of a page of tiny lines."""

_RESIDENT = "process_resident_memory_bytes"
# At 0, these say nothing about whether a GPU is still being read.
_FILLERS = (
    RECOVERY_ACTION,
    "DCGM_FI_DEV_VGPU_LICENSE_STATUS",
    "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL",
)
_NEW_DRIVER_LABEL = "DCGM_FI_SYSTEM_DRIVER_VERSION"
_MORE_LABELS = ("pod", "pod_name", "hpc_job", "DCGM_FI_DEV_SERIAL", "DCGM_FI_DEV_BOARD_SERIAL")
_MOST_WORKLOADS = 64
_SMALL_NUMBER = re.compile(r"[0-4]?[0-9]")
_BLOCK = 1 << 20
_HELP = "\n# HELP "
_FAMILY_HEAD = re.compile(r"(\w++).*+(?:\n#.*+)*+(\n\1\{)")
_LONGEST_HEAD = 2048
_COMMENT = re.compile(r"^[ \t]*+(?:# (?:HELP|TYPE) \w|# EOF)", re.MULTILINE)
_ROW_START = re.compile(r"(?i:dcgm_)\w*+(?:\s*+\{|$)")
_BURIED_ROW = re.compile(r'(?i:dcgm_)\w{1,128}+\{\w++=\\?"')
_ROW_TAIL = re.compile(r'"\} [\d.e+-]{1,32}$')
_MARKUP = re.compile(r"\s*+<(?:!doctype|html|head|body|title|h1|\?xml)\b", re.IGNORECASE)

_Values = dict[str, float]
_Family = tuple[str, list[str]]
"""A family's text, and what follows the name and the opening brace in each row."""


def read_page(data: bytes | bytearray) -> Page | Failure:
    """Read what a server sent. Never raises."""
    try:
        text = decode(data := unpack(data))
        if _MARKUP.match(text):
            raise UnreadableError("it is an HTML page")
        page, unchecked = _parse(text)
        if len(text) != len(data) or b"\r" in data or not text.isascii():
            # Prometheus checks the bytes, and decoding has hidden their errors.
            unchecked = data.decode(errors="surrogateescape")
        rejected = unchecked and rejection(unchecked, text.endswith(("# EOF", "# EOF\n")))
        return replace(page, rejected=rejected) if rejected else page
    except UnreadableError as error:
        return Failure(Code.NOT_METRICS, f"the answer is not a complete metrics page: {error}")


def parse(text: str) -> Page:
    """Parse a page, and skip stray lines. Raises UnreadableError."""
    return _parse(text)[0]


def _parse(text: str) -> tuple[Page, str]:
    """Return the page, and the lines that the fast path did not validate."""
    reader = _Reader()
    for block in _blocks(text):
        reader.read(block)
    if (last := reader.without_value) and text.rstrip(BLANKS + "\n").endswith(last):
        raise _cut_off(last)
    page, unchecked = reader.page(), "\n".join(reader.irregular)
    if reader.stray and not page.gpus and not page.xid_only:
        if _BURIED_ROW.search(text) and not page.other_dcgm_rows:
            raise UnreadableError(
                f'its rows have other text before them: "{clipped(reader.stray)}"'
            )
        if page.other_dcgm_rows or _COMMENT.search(text):
            return page, unchecked
        if looks_binary(text):
            raise UnreadableError("it is binary data")
        raise UnreadableError(f'it has the line "{clipped(reader.stray)}"')
    return page, unchecked


def _blocks(text: str) -> Iterator[str]:
    """Yield the text in blocks of whole lines. Millions of short lines would not fit in memory."""
    start = 0
    while (end := text.find("\n", start + _BLOCK)) >= 0:
        yield text[start:end]
        start = end + 1
    yield text[start:]


@lru_cache(maxsize=1024)
def _declared(head: str) -> tuple[str, str] | None:
    """Return a family's field, and how its rows start. All exporters have the same headers."""
    match = _FAMILY_HEAD.fullmatch(head)
    is_valid = match and not rejection(_HELP + head[: match.start(2)])
    return (field, match[2]) if match and is_valid and (field := field_of(match[1])) else None


@lru_cache(maxsize=1024)
def _pci_address(bus_id: str) -> str:
    """Format a PCI address as sysfs does. The exporter pads the domain to eight digits."""
    return slot_of(bus_id) + "".join(bus_id.partition(".")[1:])


def _joined(versions: Iterable[str | None]) -> str:
    known = {it for it in versions if it and not it.startswith("<<<")}
    return shared(clipped(", ".join(sorted(known))))


def _cut_off(line: str) -> UnreadableError:
    return UnreadableError(f'it is cut off in the line "{clipped(line, 60)}"')


def _is_part_of_a_row(line: str) -> bool:
    """Return whether the line is only the start or the end of a row."""
    is_end = "{" not in line and _ROW_TAIL.search(line)
    return bool(_ROW_START.match(line) or "DCGM_".startswith(line) or is_end)


def _has_only_an_xid(values: Mapping[str, float]) -> bool:
    if not values.get(LAST_XID):
        return values.keys() == {LAST_XID}
    return all(it == LAST_XID or (it in _FILLERS and not values[it]) for it in values)


def _keep_highest(values: _Values, readings: Iterable[tuple[str, float]]) -> None:
    """Keep each field's highest value, so that the order of rows does not matter."""
    for field, value in readings:
        if values.setdefault(field, value) < value:
            values[field] = value


class _Reader:
    def __init__(self) -> None:
        self.stray = self.without_value = ""
        self.irregular: list[str] = []
        self._lines = 0
        self._other_dcgm_rows = 0
        self._foreign_rows = 0
        self._resident: float | None = None
        self._agent_rows: list[tuple[str, rows.Labels, str]] = []
        self._instances: dict[str, dict[str, _Values]] = {}
        self._names: dict[str, tuple[str, str, str]] = {}
        self._versions: set[tuple[str | None, str | None]] = set()
        self._workloads: dict[str, tuple[str, ...]] = {}
        self._serials: dict[str, str] = {}
        self._links: dict[str, dict[int, float]] = {}
        self._switches: dict[str, _Values] = {}

    def read(self, text: str) -> None:
        """Read a block. Nearly all families have the same labels, so they form a table."""
        families = text.split(_HELP)
        if text.startswith(_HELP[1:]):
            families[0] = families[0].removeprefix(_HELP[1:])
        else:
            self._read_lines(families.pop(0))
        tables = defaultdict[tuple[int, str], dict[str, _Family]](dict)
        for family in families:
            if declared := _declared(family[: family.find("{", 0, _LONGEST_HEAD) + 1]):
                field, row_start = declared
                _, *tails = family.split(row_start)
                table = tables[len(tails), tails[0].rpartition("} ")[0]]
                if field not in table:
                    table[field] = family, tails
                    continue
            self._read_lines(_HELP + family)
        for table in tables.values():
            if not self._read_table(table):
                for family, _ in table.values():
                    self._read_lines(_HELP + family)

    def page(self) -> Page:
        gpus = {}
        for uuid, instances in self._instances.items():
            index, model, pci = self._names[uuid]
            workloads, serial = self._workloads.get(uuid, ()), self._serials.get(uuid, "")
            if instances.keys() == {""}:
                gpus[uuid] = Gpu(uuid, index, model, pci, instances[""], {}, workloads, serial)
                continue
            highest: _Values = {}
            for values in instances.values():
                _keep_highest(highest, values.items())
            gpus[uuid] = Gpu(uuid, index, model, pci, highest, instances, workloads, serial)
        xid_only = [uuid for uuid, it in gpus.items() if _has_only_an_xid(it.values)]
        apart = {uuid: gpus.pop(uuid) for uuid in xid_only}
        agent = agent_rows.read_agent_rows(self._agent_rows) if self._agent_rows else None
        driver, vbios = (_joined(it[n] for it in self._versions) for n in (0, 1))
        counts = self._other_dcgm_rows, self._foreign_rows, self._resident
        return Page(gpus, *counts, agent, apart, None, driver, vbios, self._links, self._switches)

    def _read_table(self, table: dict[str, _Family]) -> bool:
        """The fast path. Return False unless every row is a plain number about a GPU.

        Labels are parsed in the first family only, and removed as a prefix from the others. If only
        numbers are left, the labels were the same.
        """
        columns = [tails for _, tails in table.values()]
        prefixes = [tail[: tail.rfind("} ") + 2] for tail in columns[0]]
        tails = [*chain(*columns)]
        rests = [*map(str.removeprefix, tails, cycle(prefixes))]
        if any(map(eq, tails, rests)) or (numbers := numbers_of(rests)) is None:
            return False
        targets = []
        for prefix in prefixes:
            labels = rows.plain_labels(prefix[:-2])
            if not labels or (values := self._values_for(labels)) is None:
                return False
            targets.append(values)

        self._count(len(numbers))
        has_blanks = may_have_blanks(numbers)
        for row, values in enumerate(targets):
            readings = zip(table, numbers[row :: len(targets)])  # noqa: B905
            if values or has_blanks:
                _keep_highest(values, (it for it in readings if not is_blank(it[1])))
            else:
                values.update(readings)
        return True

    def _read_lines(self, text: str) -> None:
        self.irregular.append(text)
        for line in filter(None, text.split("\n")):
            self._read_line(line)

    def _count(self, lines: int) -> None:
        self._lines += lines
        if self._lines > MAX_LINES:
            raise UnreadableError(f"it is past the limit of {MAX_LINES:,} lines")

    def _values_for(self, labels: rows.Labels) -> _Values | None:
        """Return the values that a row with these labels belongs to, or None if it is not about a
        GPU.
        """
        uuid = (labels.get("UUID") or labels.get("uuid") or "")[:128]
        # Only the first label shows a link or a switch. A later one can be a pod's label.
        is_link = next(iter(labels), "") in ("nvswitch", "nvlink") and "modelName" not in labels
        if not uuid or uuid.startswith("<<<") or is_link:
            return None
        names = (
            shared(labels.get("gpu", "")[:16]),
            shared(labels.get("modelName", "")[:128]),
            _pci_address(labels.get("pci_bus_id", "")[:32]),
        )
        if uuid not in self._names:
            uuid = sys.intern(uuid)
            driver = labels.get(signals.DRIVER_VERSION) or labels.get(_NEW_DRIVER_LABEL)
            self._versions.add((driver, labels.get(signals.VBIOS_VERSION)))
        if not labels.keys().isdisjoint(_MORE_LABELS):
            self._note_more_labels(uuid, labels)
        known = self._names.setdefault(uuid, names)
        if known != names:
            index, model, pci = map(max, known, names)
            self._names[uuid] = index, model, pci
        if len(self._names) > MAX_GPUS:
            raise UnreadableError(f"it is past the limit of {MAX_GPUS:,} GPUs on a page")
        return self._instances.setdefault(uuid, {}).setdefault(labels.get("GPU_I_ID", ""), {})

    def _note_more_labels(self, uuid: str, labels: rows.Labels) -> None:
        serial = labels.get("DCGM_FI_DEV_SERIAL") or labels.get("DCGM_FI_DEV_BOARD_SERIAL", "")
        if serial.isalnum():
            self._serials[uuid] = max(serial[:64], self._serials.get(uuid, ""))
        pod = labels.get("pod") or labels.get("pod_name")
        namespace = labels.get("namespace") or labels.get("pod_namespace")
        for name in (pod and namespace and f"{namespace}/{pod}", labels.get("hpc_job")):
            if name and name not in (known := self._workloads.get(uuid, ())):
                self._workloads[uuid] = tuple(sorted({*known, name[:320]}))[:_MOST_WORKLOADS]

    def _read_line(self, line: str) -> None:
        self._count(1)
        line = line.strip(BLANKS)
        if not line or line[0] == "#":
            return
        metric = rows.name_of(line)
        is_dcgm = metric[:5].upper() == "DCGM_"
        row = rows.read_row(line)
        # "error 404" has the form of a row, but no metric is named like that.
        if row is None or not (row[0] or "_" in metric):
            if is_dcgm and line.endswith('"}'):
                self.without_value = line
            elif self.without_value and value_of(line) is not None:
                raise _cut_off(self.without_value)
            elif _is_part_of_a_row(line):
                raise _cut_off(line)
            self.stray = self.stray or line
        elif not is_dcgm:
            self._foreign_rows += 1
            if metric == _RESIDENT:
                self._resident = value_of(row[1])
            elif metric.startswith(agent_rows.PREFIX):
                self._agent_rows.append((metric.removeprefix(agent_rows.PREFIX), *row))
        elif not self._record(metric, *row):
            self._other_dcgm_rows += 1

    def _record(self, metric: str, labels: rows.Labels, text: str) -> bool:
        field = field_of(metric)
        values = self._values_for(labels) if field else None
        if not field or values is None:
            if field in (signals.NVLINK_STATE, signals.SWITCH_FATAL):
                self._record_link_or_switch(field, labels, value_of(text))
            return False
        if (value := value_of(text)) is not None:
            _keep_highest(values, [(field, value)])
        return True

    def _record_link_or_switch(self, field: str, labels: rows.Labels, value: float | None) -> None:
        link, switch, gpu = (labels.get(it, "") for it in ("nvlink", "nvswitch", "gpu_uuid"))
        if value is None or len(self._links) > MAX_GPUS:
            return
        if field == signals.NVLINK_STATE and gpu and _SMALL_NUMBER.fullmatch(link):
            self._links.setdefault(gpu[:128], {})[int(link)] = value
        elif field == signals.SWITCH_FATAL and not link and _SMALL_NUMBER.fullmatch(switch):
            _keep_highest(self._switches.setdefault(switch, {}), [(field, value)])
