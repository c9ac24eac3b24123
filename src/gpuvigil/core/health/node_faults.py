"""One node's cases, kept in step with its agent and with the ledger, by the ledger's clock."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpuvigil.core.health import fault_tracking
from gpuvigil.core.health.fault_findings import finding_of
from gpuvigil.core.health.page_faults import PageFaults
from gpuvigil.core.health.recovery import Present
from gpuvigil.core.model.agent_report import Fault, Silence, Unknown, Witness
from gpuvigil.core.model.findings import Finding
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.ledger import Ledger, Quarantine
from gpuvigil.core.model.restart_targets import Role
from gpuvigil.core.monitoring.agent_findings import finding_of_unknown
from gpuvigil.core.monitoring.scrape_state import History

_SILENCE = fault_tracking.Account((), Present(()), trusted=False)


class Docket:
    def __init__(self, name: str, hold: float) -> None:
        self.cases: fault_tracking.Cases = {}
        self.doubts: dict[str, fault_tracking.Doubt] = {}
        self.release: float | None = None
        """The stamp of the last release that was applied."""
        self._page = PageFaults()
        self._name = name
        self._hold = hold
        self._held: Quarantine | None = None
        self._closed: tuple[str, ...] = ()

    def holds(self, place: str) -> bool:
        return self._held is not None and self._held.holds(place)

    def is_released(self, fault: Fault) -> bool:
        case = self.cases.get(fault.place)
        return fault.id in self._closed or bool(case and case.waived)

    def findings(self) -> Iterator[Finding]:
        for place, case in self.cases.items():
            if not case.waived:
                chronic = bool(self._held and self._held.is_chronic(case.fault))
                mended = case.sound_since is not None
                yield finding_of(case.fault, self._name, self.holds(place), mended, chronic)
        for unknown in self.unknowns:
            yield finding_of_unknown(unknown, self._name)

    @property
    def unknowns(self) -> list[Unknown]:
        doubts = self.doubts.items()
        return [it.unknown for key, it in doubts if not it.waived and key not in self._closed]

    @property
    def accepted(self) -> list[str]:
        """The ids of the unknowns that a release has covered."""
        return [key for key, doubt in self.doubts.items() if doubt.waived]

    def adopt(self, ledger: Ledger, machine: str, now: float) -> None:
        held = ledger.quarantines.get(self._name)
        self._held = held if held and held.machine == machine else None
        self._closed = ledger.closed.get(self._name, ())
        faults = self._held.faults if self._held else ()
        self.cases = fault_tracking.with_ledger(self.cases, faults, self._closed, now)

    def waive(self, heard_until: float) -> None:
        """What the ledger holds, the release itself has closed. So the stamp of a release, which
        an older ledger can bring back, lifts no mark."""
        self.cases = {
            place: replace(case, waived=True)
            if case.heard_at <= heard_until and not self.holds(place)
            else case
            for place, case in self.cases.items()
        }
        self.doubts = {
            key: replace(it, waived=True) if it.unknown.id and it.heard_at <= heard_until else it
            for key, it in self.doubts.items()
        }

    def note_word(self, word: Witness | Silence | None, now: float) -> None:
        self._follow(
            fault_tracking.agents_account(word) if isinstance(word, Witness) else _SILENCE, now
        )
        if not isinstance(word, Silence):
            told = {it.id or it.cause: it for it in word.report.unknowns} if word else {}
            self.doubts = {
                key: replace(self.doubts.get(key) or fault_tracking.Doubt(it, now), unknown=it)
                for key, it in told.items()
            }

    def note_page(self, node: Node, history: History, now: float) -> None:
        """Only where there is no agent, and only from an exporter that the platform runs."""
        if node.agent or history.by_agent:
            return
        if (
            self.cases
            or self._page.resets
            or any(track.is_faulty for track in history.tracks.values())
        ):
            exporter = node.controls.unit(Role.EXPORTER)
            trusted = bool(exporter and exporter.identity)
            self._follow(self._page.account(history, self.cases, self._closed, trusted, now), now)

    def _follow(self, account: fault_tracking.Account, now: float) -> None:
        # A case with a mark ends only when the ledger says so.
        self.cases = {
            place: case
            for place, case in fault_tracking.followed(
                self.cases, account, self._closed, now
            ).items()
            if not case.is_over(self._hold) or self.holds(place)
        }
