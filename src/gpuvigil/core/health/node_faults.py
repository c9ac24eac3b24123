"""Tracks one node's GPU faults from agent reports and the ledger. Times are the ledger's."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuvigil.core.checks.judgement import Judgement
from gpuvigil.core.health import fault_tracking
from gpuvigil.core.health.check_faults import counts_as_fault, with_checks
from gpuvigil.core.health.fault_findings import RemedyContext, finding_of, released_note
from gpuvigil.core.health.fault_names import release_command
from gpuvigil.core.health.page_faults import PageFaults
from gpuvigil.core.health.recovery import HardwareState
from gpuvigil.core.model.agent_report import (
    AgentReport,
    AgentUnreachable,
    Fault,
    ReceivedReport,
    Unknown,
)
from gpuvigil.core.model.findings import Finding
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.ledger import Ledger, Quarantine
from gpuvigil.core.model.restart_targets import Role
from gpuvigil.core.monitoring.agent_findings import finding_of_unknown
from gpuvigil.core.monitoring.scrape_state import ScrapeState

_NO_REPORT = fault_tracking.FaultObservation((), HardwareState(()), trusted=False)


class NodeFaults:
    def __init__(self, name: str, hold: float) -> None:
        self.tracked_faults: fault_tracking.TrackedFaults = {}
        self.tracked_unknowns: dict[str, fault_tracking.TrackedUnknown] = {}
        self.release: float | None = None
        """The timestamp of the last `release` that was applied."""
        self._report: AgentReport | None = None
        self._reported: tuple[Fault, ...] = ()
        self._page = PageFaults()
        self._name = name
        self._hold = hold
        self._held: Quarantine | None = None
        self._closed: tuple[str, ...] = ()
        self._reset: tuple[str, ...] = ()

    def holds(self, device_key: str) -> bool:
        return self._held is not None and self._held.holds(device_key)

    def is_released(self, fault: Fault) -> bool:
        tracked = self.tracked_faults.get(fault.device_key)
        return fault.id in self._closed or bool(tracked and tracked.acknowledged)

    @property
    def agents_name(self) -> str:
        return self._report.node if self._report else ""

    @property
    def released(self) -> list[Fault]:
        """The faults that the agent still reports, although a person has released them."""
        return [fault for fault in self._reported if self.is_released(fault)]

    def is_recurring(self, fault: Fault) -> bool:
        return bool(self._held and self._held.is_recurring(fault))

    def findings(self, node: Node, context: RemedyContext) -> Iterator[Finding]:
        for tracked in self.tracked_faults.values():
            if not tracked.acknowledged:
                fault, recovered = tracked.fault, tracked.healthy_since is not None
                yield finding_of(fault, node, context, True, recovered, self.is_recurring(fault))
        for fault in self.released:
            yield released_note(fault, node, context)
        for unknown in self.unknowns:
            release = release_command(node.name, None, context.flags)
            yield finding_of_unknown(unknown, self._report, node, release)

    @property
    def unknowns(self) -> list[Unknown]:
        tracked_unknowns = self.tracked_unknowns.items()
        return [
            it.unknown
            for key, it in tracked_unknowns
            if not it.acknowledged and key not in self._closed
        ]

    @property
    def accepted(self) -> list[str]:
        """The ids of the unknowns that a `release` has acknowledged."""
        return [
            key
            for key, tracked_unknown in self.tracked_unknowns.items()
            if tracked_unknown.acknowledged
        ]

    def adopt(self, ledger: Ledger, machine: str, now: float) -> None:
        held = ledger.quarantines.get(self._name)
        self._held = held if held and held.machine == machine else None
        self._closed = ledger.closed.get(self._name, ())
        self._reset = ledger.reset.get(self._name, ())
        faults = self._held.faults if self._held else ()
        self.tracked_faults = fault_tracking.with_ledger(
            self.tracked_faults, faults, self._closed, now
        )

    def acknowledge(self, received_until: float) -> None:
        """Acknowledge the faults that arrived before a `release` and are not in the ledger.

        `release` closes the ledger's faults itself. So an old release timestamp, from a restored
        ledger, removes no mark.
        """
        self.tracked_faults = {
            device_key: replace(tracked, acknowledged=True)
            if tracked.received_at <= received_until and not self.holds(device_key)
            else tracked
            for device_key, tracked in self.tracked_faults.items()
        }
        self.tracked_unknowns = {
            key: replace(it, acknowledged=True)
            if it.unknown.id and it.received_at <= received_until
            else it
            for key, it in self.tracked_unknowns.items()
        }

    def note_agent_answer(
        self,
        agent_answer: ReceivedReport | AgentUnreachable | None,
        node: Node,
        judgement: Judgement,
        now: float,
    ) -> None:
        observation = _NO_REPORT
        if isinstance(agent_answer, ReceivedReport):
            observation = fault_tracking.observation_of(agent_answer, node, self._reset)
            self._report = agent_answer.report
            standing = (it for it in observation.faults if not it.recovered)
            self._reported = tuple(it for it in standing if counts_as_fault(it, judgement))
            observation = with_checks(
                observation, judgement, self.tracked_faults, self._closed, now
            )
        self._follow(observation, judgement, now)
        if not isinstance(agent_answer, AgentUnreachable):
            told = (
                {it.id or it.cause: it for it in agent_answer.report.unknowns}
                if agent_answer
                else {}
            )
            self.tracked_unknowns = {
                key: replace(
                    self.tracked_unknowns.get(key) or fault_tracking.TrackedUnknown(it, now),
                    unknown=it,
                )
                for key, it in told.items()
            }

    def note_page(self, node: Node, scrapes: ScrapeState, judgement: Judgement, now: float) -> None:
        """Read faults from the exporter's page. Only used where the node has no agent."""
        if node.agent or scrapes.by_agent:
            return
        if (
            self.tracked_faults
            or self._page.resets
            or judgement.found
            or any(series.needs_reset for series in scrapes.gpu_series.values())
        ):
            exporter, tracked = node.restart_targets.component(Role.EXPORTER), self.tracked_faults
            trusted = bool(exporter and exporter.identity)
            observation = self._page.observation(node, scrapes, tracked, self._closed, trusted, now)
            observation = with_checks(observation, judgement, tracked, self._closed, now)
            self._follow(observation, judgement, now)

    def _follow(
        self, observation: fault_tracking.FaultObservation, judgement: Judgement, now: float
    ) -> None:
        # A fault that has a mark ends only when the ledger closes it.
        self.tracked_faults = {
            device_key: tracked
            for device_key, tracked in fault_tracking.with_observation(
                self.tracked_faults, observation, self._closed, now
            ).items()
            if self.holds(device_key)
            or (
                counts_as_fault(tracked.fault, judgement)
                and not tracked.hold_has_passed(self._hold)
            )
        }
