"""All that a watch knows of one node, and how each piece of news changes it."""

from collections.abc import Callable, Set

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.health.fault_findings import reported, with_faults
from gpuvigil.core.health.fault_tracking import Cases
from gpuvigil.core.health.node_faults import Docket
from gpuvigil.core.model.agent_report import Silence, Witness
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.ledger import Ledger, Scars, remembered
from gpuvigil.core.model.scrape import Page, Scrape
from gpuvigil.core.monitoring import agent_findings, leak, prometheus_coverage, remedies
from gpuvigil.core.monitoring.causes import Testimony, excuse_start, explain
from gpuvigil.core.monitoring.debounce import Steady, steadied
from gpuvigil.core.monitoring.detection import Policy
from gpuvigil.core.monitoring.diagnosis import Diagnosis
from gpuvigil.core.monitoring.scrape_state import History, after_restart, heard, observe, recalled
from gpuvigil.core.remediation.repair import Situation, may_have_a_dead_gpu
from gpuvigil.core.text import span

# A repair keeps a node starting for about twice the grace.
_GRACES_OF_STARTING, _LEAST_STARTING = 5, 300.0
_RESTARTS_IN_A_LOOP = 3


class Settings(Struct, frozen=True):
    policy: Policy
    interval: float = 15.0
    grace: float = 120.0
    memory_ceiling: float | None = None
    hold: float = 300.0
    needs_agent: bool = False


class Dossier:
    def __init__(self, node: Node, settings: Settings, ledger: Ledger) -> None:
        self.node = node
        self.situation: Situation | None = None
        """As of the last look."""
        self.steady: Steady | None = None
        self._settings = settings
        self._listed_at = float("-inf")
        self._starting_since: float | None = None
        self._restarts = 0
        self._memory: leak.Samples = ()
        self._memory_finding: Finding | None = None
        self.docket = Docket(node.name, settings.hold)
        self.history = History()
        self.testimony: Testimony | None = None
        self.forget()
        self.recall(ledger)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.steady.shown.findings if self.steady else ()

    @property
    def scars(self) -> Scars | None:
        tracks = self.history.tracks
        failed = tuple(sorted(uuid for uuid, track in tracks.items() if track.memory_failed))
        lost = {
            uuid: tuple(sorted(it.lost_fields)) for uuid, it in tracks.items() if it.lost_fields
        }
        doubted = self._doubted or any(track.needs_reset for track in tracks.values())
        if not (failed or lost or doubted):
            return None
        return Scars(self.node.machine, self.node.controls.version, failed, lost, doubted)

    @property
    def gpus(self) -> set[str]:
        return {*self.history.tracks, *(gpu.uuid for gpu in self.node.known_gpus)}

    def believed_cases(self, in_the_fleet: Callable[[], Set[str]]) -> Cases:
        """An agent is not believed about a GPU that is known to be in another node."""
        own = {"", *self.gpus}
        return {
            place: case
            if case.fault.gpu in own
            or self.docket.holds(place)
            or case.fault.gpu not in in_the_fleet()
            else replace(case, trusted=False)
            for place, case in self.docket.cases.items()
        }

    def forget(self) -> None:
        self.history = History(by_agent=self.history.by_agent, word=self.history.word)
        self.most_exported = 0
        self._doubted = False
        self._suspect_since: float | None = None

    def recall(self, ledger: Ledger) -> None:
        """Take up what an earlier process knew, unless this one has seen the GPUs itself."""
        count = ledger.counts.get(self.node.name)
        if count and count.machine == self.node.machine and not self.history.page:
            interval = (ledger.intervals or {}).get(self.node.name, 0)
            self.history = replace(self.history, observed_interval=interval)
        scars = ledger.scars.get(self.node.name)
        if scars and scars.machine == self.node.machine and not self.history.tracks:
            same_version = self.node.controls.version in ("", scars.version)
            tracks = recalled(scars.failed_memory, scars.lost_fields if same_version else {})
            self.history, self._doubted = replace(self.history, tracks=tracks), scars.doubted

    def note_listing(self, node: Node, ledger: Ledger, now: float) -> None:
        if now < self._listed_at:
            return
        old, before, after = self.node, self.node.controls, node.controls
        if node.machine != old.machine:
            self.docket = Docket(node.name, self._settings.hold)
            self.forget()
        if not after.version:
            # Between two pods there is no version, and the next pod's is compared with the last.
            node = replace(node, controls=replace(after, version=before.version))
        new_version = bool(before.version) and node.controls.version != before.version
        if new_version or after.run != before.run or node.source != old.source:
            self.note_restart(new_version)
        self.node, self._listed_at = self._unless_looping(remembered(node, ledger), now), now

    def note_restart(self, new_version: bool = False) -> None:
        self.history = after_restart(self.history, new_version)
        self._memory, self._memory_finding = (), None
        self._restarts += 1

    def note_scrape(self, scrape: Scrape) -> None:
        self.history = observe(self.history, scrape, self.node, self._settings.policy)
        if isinstance(scrape.result, Page) and not self.node.partly_hidden:
            self.most_exported = max(self.most_exported, len(scrape.result.gpus))

    def note_word(self, word: Witness | Silence | None, now: float) -> None:
        if word:
            self.history = heard(self.history, word, self.node, now)
        else:
            self.history = replace(self.history, word=None)

    def note_memory(self, used: float | None, now: float) -> None:
        """Where the platform does not know it, the page may."""
        history, interval = self.history, self._settings.interval
        if not used and history.page and not history.dark:
            used = history.page.resident_bytes
        if used:
            self._memory = leak.with_sample(self._memory, now, used, interval)
        ceiling = self._settings.memory_ceiling or self.node.controls.memory_limit
        self._memory_finding = leak.leak_finding(self.node, self._memory, ceiling, interval)

    def conclude(
        self,
        diagnosis: Diagnosis,
        testimony: Testimony | None,
        stored: prometheus_coverage.Stored | None,
        now: float,
    ) -> Diagnosis:
        """End a look. Gives what is now shown of the node."""
        node, settings = diagnosis.node, self._settings
        self.testimony = testimony
        found = [*self.docket.findings()]
        if (rows := self.history.agent_rows) and not self.history.witness:
            found = [*reported(rows.faults, rows.unknowns, node.name), *found]
        has_agent = node.agent or self.history.by_agent or Code.AGENT_UNHEARD in diagnosis.problems
        if settings.needs_agent and not (has_agent or node.absence):
            found.append(agent_findings.NO_AGENT)
        diagnosis = explain(with_faults(diagnosis, found), testimony)
        if self._memory_finding and node.source and not self.history.by_agent:
            diagnosis = diagnosis.with_findings(self._memory_finding)
        if stored:
            diagnosis = prometheus_coverage.join(diagnosis, stored)
        situation = Situation(
            diagnosis,
            testimony.engine if testimony else None,
            vouched=agent_findings.sound_gpus(self.history.witness),
            by_agent=self.history.by_agent,
        )
        self._weigh_doubt(situation, now)
        self.situation = replace(situation, doubted=self._doubted)

        policy = settings.policy
        hold = 2 * max(policy.frozen_after(node), policy.settle, settings.interval)
        hold += settings.grace if node.starting else 0
        self.steady = steadied(self.steady, excuse_start(diagnosis), now, hold)
        return self.steady.shown

    def _weigh_doubt(self, situation: Situation, now: float) -> None:
        """A GPU that may be dead stays so when its siblings go dark too."""
        diagnosis = situation.diagnosis
        if may_have_a_dead_gpu(situation):
            self._suspect_since = now if self._suspect_since is None else self._suspect_since
            # A page that freezes whole can do so over two collections.
            lasted = now - self._suspect_since > 2 * self._settings.policy.interval(self.node)
            self._doubted = self._doubted or lasted
            return
        self._suspect_since = None
        if self._doubted and Code.UNDECIDED not in diagnosis.problems:
            fresh = {device.fresh for device in diagnosis.devices if device.exported}
            self._doubted = not fresh or False in fresh

    def _unless_looping(self, node: Node, now: float) -> Node:
        """What is always young is not starting. It keeps being restarted."""
        if not node.starting:
            self._starting_since, self._restarts = None, 0
            return node
        self._starting_since = now if self._starting_since is None else self._starting_since
        age = now - self._starting_since
        if age < max(_GRACES_OF_STARTING * self._settings.grace, _LEAST_STARTING):
            return node
        loop = Finding(
            Code.EXPORTER_RESTARTING,
            f"it has started again and again for {span(age)}",
            remedies.numbered(
                "Another restart will not help.",
                node.runbook,
                f"See what ends it: `{node.runbook.exporter_log}`",
                "Look for a cron job or a timer that restarts it.",
            ),
        )
        found = (loop,) if self._restarts >= _RESTARTS_IN_A_LOOP else ()
        return replace(node, starting=None, findings=(*node.findings, *found))
