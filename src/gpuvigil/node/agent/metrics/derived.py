"""Computes the XID and clock event fields from counted events. NVML has no such values."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gpuvigil.core.checks import signals
from gpuvigil.core.health.recovery import OFF_THE_BUS
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.log_record import Record
from gpuvigil.core.model.scrape import LAST_XID
from gpuvigil.node.agent.metrics import field_selection
from gpuvigil.node.agent.metrics.event_counter import CLOCK_EVENTS, EventCounter
from gpuvigil.node.agent.metrics.gpu_page import Derived
from gpuvigil.node.agent.workloads.mapper import Attributes
from gpuvigil.node.nvml.messages import Reading

_Rows = list[tuple[Attributes, int]]


class DerivedFields:
    """The counts of each GPU, by device key. `now` is a monotonic time."""

    def __init__(self, policy: XidPolicy, xid_window: float, clock_window: float) -> None:
        self._policy = policy
        self._xid_window, self._clock_window = xid_window, clock_window
        self._xids = defaultdict[str, EventCounter[tuple[int, int | None]]](
            lambda: EventCounter(xid_window)
        )
        self._clock_events = defaultdict[str, EventCounter[str]](lambda: EventCounter(clock_window))

    def note_xid(self, record: Record, source: str, now: float) -> None:
        self._xids[record.pci].add((record.code, record.instance), now, source)

    def note_reading(self, pci: str, reading: Reading, now: float) -> None:
        mask = int(reading.values.get(signals.CLOCK_EVENTS, 0))
        for bit, name in enumerate(CLOCK_EVENTS):
            if mask >> bit & 1:
                self._clock_events[pci].add(name, now)

    def xid_totals(self) -> Iterator[tuple[str, int, int]]:
        for pci, counter in self._xids.items():
            for code, count in _of_instance(counter.total, None).items():
                yield pci, code, count

    def all_xids(self, pci: str) -> int:
        return self._xids[pci].total.total()

    def of_clocks(self, pci: str, now: float) -> Derived:
        counter = self._clock_events[pci]
        return {
            field_selection.CLOCK_COUNT: _rows(
                "clock_event", counter.in_window(now), self._clock_window
            ),
            field_selection.CLOCK_TOTAL: _rows("clock_event", counter.total),
        }

    def of_xids(self, pci: str, instance: int | None, fault: Fault | None, now: float) -> Derived:
        recent = _of_instance(self._xids[pci].in_window(now), instance)
        standing = None
        if fault and not fault.recovered:
            standing = fault.xid or (OFF_THE_BUS if fault.code is Code.GPU_LOST else None)
        code = standing or next(reversed(recent), 0)
        name = self._policy.entry(code).name if code else "No Error"
        return {
            LAST_XID: [({"err_code": str(code), "err_msg": name}, code)],
            field_selection.XID_COUNT: _rows("xid", recent, self._xid_window),
            field_selection.XID_TOTAL: _rows("xid", _of_instance(self._xids[pci].total, instance)),
        }


def _of_instance(counts: Counter[tuple[int, int | None]], instance: int | None) -> Counter[int]:
    found = Counter[int]()
    for (code, where), count in counts.items():
        if None in (instance, where) or where == instance:
            found[code] = found.pop(code, 0) + count
    return found


def _rows(label: str, counts: Counter[int] | Counter[str], window: float | None = None) -> _Rows:
    fixed = {"window_size_in_ms": f"{window * 1000:.0f}"} if window else {}
    return [(fixed | {label: str(key)}, count) for key, count in counts.items()] or [(fixed, 0)]
