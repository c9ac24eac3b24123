"""Finds the requests for a reset that dcgm-exporter's page shows."""

from collections.abc import Sequence
from typing import Any

from gpuvigil.core.checks.gpu import memory_failed
from gpuvigil.core.health.fault_tracking import FROM_A_PAGE, FaultObservation, TrackedFaults
from gpuvigil.core.health.recovery import HardwareState
from gpuvigil.core.model.agent_report import RECOVERY_ACTIONS, Fault, GpuStatus, Health
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.monitoring.scrape_state import GpuSeries, ScrapeState
from gpuvigil.core.text import slot_of

_RESET = f"{FROM_A_PAGE}reset/"
_OVER = "/over"


class PageFaults:
    """Gives ids to the faults on a page.

    Each request for a reset gets its own id, so that a `release` does not apply to a later one.
    """

    def __init__(self) -> None:
        self.resets: dict[str, str] = {}
        """The id of each active reset request, by GPU UUID."""

    def observation(
        self,
        node: Node,
        scrapes: ScrapeState,
        tracked_faults: TrackedFaults,
        closed: Sequence[str],
        trusted: bool,
        now: float,
    ) -> FaultObservation:
        self.resets = {
            uuid: self.resets.get(uuid) or _reset_id(series, tracked_faults, closed, now)
            for uuid, series in scrapes.gpu_series.items()
            if series.needs_reset
        }
        faults, gpus = [], []
        for uuid, series in scrapes.gpu_series.items():
            pci = slot_of(series.gpu.pci)
            names: dict[str, Any] = {
                "gpu": uuid,
                "pci": pci,
                "index": int(series.gpu.index) if series.gpu.index.isdecimal() else None,
                "dra_device": node.name_gpu(None, uuid, pci).dra_device,
            }
            if identity := self.resets.get(uuid):
                detail = f"the driver asks for {RECOVERY_ACTIONS[series.recovery or 0]}"
                faults.append(Fault(identity, Code.XID, detail, now, reset_asked=True, **names))
            if (
                series.has_moved
                and not scrapes.no_metrics
                and scrapes.page
                and uuid in scrapes.page.gpus
            ):
                failed = memory_failed.has_failed(series.gpu.values)
                gpus.append(
                    GpuStatus(
                        uuid, pci, Health.RESPONDING, recovery=series.recovery, memory_failed=failed
                    )
                )
        return FaultObservation(tuple(faults), HardwareState(gpus), trusted, by_agent=False)


def closing_ids(fault: Fault) -> tuple[str, ...]:
    """Return the ids that the ledger stores for a closed fault.

    They let a later watch tell a released request, which may be active, from one that has ended.
    """
    has_ended = fault.recovery_evidence and fault.id.startswith(_RESET)
    return (fault.id, fault.id + _OVER) if has_ended else (fault.id,)


def _reset_id(
    series: GpuSeries, tracked_faults: TrackedFaults, closed: Sequence[str], now: float
) -> str:
    prefix = f"{_RESET}{series.gpu.uuid}/"
    known = [it for it in closed if not series.was_recovered and not it.endswith(_OVER)]
    known += (tracked.fault.id for tracked in tracked_faults.values())
    last = next((it for it in reversed(known) if it.startswith(prefix)), None)
    return last if last and last + _OVER not in closed else f"{prefix}{now:.0f}"
