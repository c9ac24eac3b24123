"""From one node's history to its findings, and to whether it needs another look."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from gpuvigil.core.model.agent_report import RECOVERY_ACTIONS
from gpuvigil.core.model.findings import ABOUT_THE_AGENT, Code, Finding, Kind
from gpuvigil.core.model.inventory import Node, SavedPage
from gpuvigil.core.model.scrape import ENERGY, LAST_XID
from gpuvigil.core.monitoring import agent_findings, remedies, symptoms, value_ranges
from gpuvigil.core.monitoring.detection import Policy
from gpuvigil.core.monitoring.scrape_state import History, Streak, Track
from gpuvigil.core.text import counted, listed, natural_order, span

TRIES_BEFORE_GIVING_UP = 12


class Device(Struct, frozen=True):
    """None is "not known"."""

    uuid: str
    model: str | None
    index: str | None
    exported: bool | None
    fresh: bool | None
    scraped: bool | None = None


class Diagnosis(Struct, frozen=True):
    node: Node
    devices: tuple[Device, ...] = ()
    findings: tuple[Finding, ...] = ()
    seen: bool = True
    """False if we could not tell what the exporter serves."""
    watched: bool = False
    """Whether freshness was looked into."""
    asked_prometheus: bool = False
    may_be_hung: bool = False
    """DCGM has stopped asking the driver, so only an agent or a person knows how the GPUs are."""

    @property
    def problems(self) -> frozenset[Code]:
        return frozenset(it.code for it in self.findings if it.kind is not Kind.NOTE)

    @property
    def exporter_problems(self) -> frozenset[Code]:
        return self.problems - ABOUT_THE_AGENT

    def with_findings(self, *findings: Finding) -> "Diagnosis":
        return replace(self, findings=(*self.findings, *findings))


def diagnose(node: Node, history: History, policy: Policy) -> Diagnosis:
    """All that is known so far. An open question is the finding `undecided`, never a pass."""
    node = history.informed(node)
    if node.absence and not node.source:
        history = History(tracks=history.tracks, word=history.word)
    findings = [*node.findings, *_faults_on_the_page(history)]
    dark = history.dark
    dark = dark if dark and _is_proven(dark, node, history, policy) else None
    if dark:
        findings.append(_finding_of(dark))
    elif history.page:
        findings += _page_findings(node, history, policy)
    if doubts := _open_questions(node, history, policy):
        findings.append(_undecided(doubts, history))
    if history.by_agent and (witness := history.witness):
        findings = [agent_findings.as_agents_symptom(it, witness.report, node) for it in findings]

    if dark or not history.page:
        seen = not doubts and all(
            it.kind is not Kind.SIGHT or it.code in ABOUT_THE_AGENT for it in findings
        )
        exported: Mapping[str, Track] = {}
    else:
        seen, exported = True, _exported(history)
    devices = _devices(node, history, policy, exported, seen)
    watched = not policy.quick and not isinstance(node.source, SavedPage)
    if history.word:
        findings += agent_findings.notes(history.word)
    may_be_hung = bool(history.xid_only)
    return Diagnosis(node, devices, tuple(findings), seen, watched, may_be_hung=may_be_hung)


def next_look(node: Node, history: History, policy: Policy, now: float) -> float | None:
    """When to scrape the node again; None once it is decided, or plainly never will be."""
    node = history.informed(node)
    if not _open_questions(node, history, policy):
        return None
    if not history.tries:
        return now
    elapsed = now - history.began
    longest_wait = max(policy.frozen_after(node), policy.settle)
    if history.tries >= TRIES_BEFORE_GIVING_UP and elapsed > 2 * longest_wait:
        return None

    # Soon at first, in case the exporter collects more often than we were told; then sparingly.
    pause = min(max(elapsed, 1.0), policy.interval(node) / 4)
    due = [track.still_since + policy.frozen_after(node) for track in history.tracks.values()]
    for streak in filter(None, (history.dark, *history.streaks)):
        due.append(streak.since + policy.patience(streak.symptom.code, node).seconds)
    return min([now + max(pause, 0.1), *(time for time in due if time > now)])


def _open_questions(node: Node, history: History, policy: Policy) -> list[str]:
    if node.source is None:
        return []
    if not history.tries:
        return ["no answer yet"]
    if history.dark:
        is_proven = _is_proven(history.dark, node, history, policy)
        return [] if is_proven else [history.dark.symptom.evidence]
    if history.changed_hands:
        return []
    doubts = [s.symptom.evidence for s in history.streaks if not _stands(s, node, history, policy)]
    if policy.watches(node):
        waiting = sum(
            not track.has_moved and track.still_for < policy.frozen_after(node)
            for track in _exported(history).values()
        )
        if waiting:
            doubts.append(f"no change yet on {counted(waiting, 'GPU')}")
    return sorted(doubts)


def _undecided(doubts: list[str], history: History) -> Finding:
    after = f" after {counted(history.tries, 'look')}" if history.tries else ""
    return Finding(
        Code.UNDECIDED,
        f"still open{after}: {listed(doubts, 2)}",
        "Audit again and let it finish. If this stays, the exporter's answers come and go: "
        "read its log.",
    )


def _is_proven(streak: Streak, node: Node, history: History, policy: Policy) -> bool:
    absent = streak.symptom.code in (Code.EXPORTER_EMPTY, Code.GPU_MISSING)
    witness = history.witness if history.by_agent and absent else None
    if witness and agent_findings.explains_absence(witness.report):
        return True
    return streak.outlasts(policy.patience(streak.symptom.code, node))


def _stands(streak: Streak, node: Node, history: History, policy: Policy) -> bool:
    """A GPU that dies loses fields too. So we wait to see whether it has moved since."""
    if streak.symptom.code is Code.FIELD_MISSING and policy.watches(node):
        track = history.tracks[streak.symptom.gpu or ""]
        if track.still_since <= streak.first_ended and track.still_for < policy.frozen_after(node):
            return False
    return _is_proven(streak, node, history, policy)


def _finding_of(streak: Streak) -> Finding:
    if streak.tries == 1:
        return streak.symptom
    return replace(streak.symptom, evidence=f"{streak.symptom.evidence} (on repeated tries)")


def _exported(history: History) -> dict[str, Track]:
    gpus = history.page.gpus if history.page else {}
    return {uuid: history.tracks[uuid] for uuid, gpu in gpus.items() if gpu.values}


def _freshness(track: Track, node: Node, policy: Policy) -> bool | None:
    if not policy.watches(node):
        return None
    if track.still_for >= policy.frozen_after(node):
        return False if track.gpu.has_heartbeat else None
    return track.has_moved or None


def _devices(
    node: Node, history: History, policy: Policy, exported: Mapping[str, Track], seen: bool
) -> tuple[Device, ...]:
    names = {known.uuid: (known.model, "") for known in node.known_gpus if known.uuid}
    names |= {uuid: (track.gpu.model, track.gpu.index) for uuid, track in history.tracks.items()}
    names |= {uuid: (gpu.model, gpu.index) for uuid, gpu in history.xid_only.items()}
    devices = []
    for uuid, (model, index) in names.items():
        if track := exported.get(uuid):
            links: tuple[bool | None, bool | None] = True, _freshness(track, node, policy)
        else:
            links = (False, False) if seen else (None, None)
        devices.append(Device(uuid, model or None, index or None, *links))
    return tuple(sorted(devices, key=lambda it: (natural_order(it.index or "~"), it.uuid)))


def _faults_on_the_page(history: History) -> Iterator[Finding]:
    for uuid, track in history.tracks.items():
        if track.memory_failed:
            yield Finding(
                Code.MEMORY_FAILED,
                f"{track.gpu.title} reports that row remapping has failed",
                "No restart helps. Keep work off this GPU, confirm on the node with "
                "`nvidia-smi -q -d ROW_REMAPPER`, and ask your vendor to replace it.",
                uuid,
            )
        # An agent reports this itself, and names the XID.
        if track.needs_reset and not history.by_agent:
            action = RECOVERY_ACTIONS[track.recovery or 0]
            yield Finding(
                Code.XID,
                f"the driver asks for {action} for {track.gpu.title}",
                "No restart helps. Keep work off this GPU, let its jobs end, and do what the "
                "driver asks. To see why, on the node: `sudo dmesg | gpuvigil xid -`",
                uuid,
            )


def _page_findings(node: Node, history: History, policy: Policy) -> Iterator[Finding]:
    exported = _exported(history)
    frozen = [
        track
        for track in exported.values()
        if _freshness(track, node, policy) is False
        and not value_ranges.has_only_zeros(track.gpu.values)
    ]
    yield from _frozen(frozen, len(exported), node, policy)

    stale = {track.gpu.uuid for track in frozen}
    for streak in history.streaks:
        # Two frozen values that disagree say nothing more than that they are frozen.
        explained = streak.symptom.code is Code.VALUE_WRONG and streak.symptom.gpu in stale
        if _stands(streak, node, history, policy) and not explained:
            yield _finding_of(streak)

    if history.changed_hands:
        yield Finding(
            Code.SAMPLED_ONLY,
            "each answer came from other GPUs: this address is a Service or a load balancer",
            "Give each exporter's own address. One answer proves nothing about the others.",
        )
    yield from _notes(exported, node, history, policy)
    yield from _notes_on_values(exported, history)


def _frozen(frozen: list[Track], exported: int, node: Node, policy: Policy) -> Iterator[Finding]:
    if not frozen:
        return
    window = f"{span(policy.frozen_after(node))} (three collect intervals)"
    if len(frozen) == exported:
        yield Finding(
            Code.EXPORTER_FROZEN,
            f"every energy counter on the page has stood still for {window}",
            remedies.restart(
                node.runbook,
                f"If the exporter collects less often than every {span(policy.interval(node))}, "
                "say so with `--collect-interval`. Otherwise restart it.",
            ),
            frozen[0].gpu.uuid if exported == 1 else None,
        )
        return
    for track in frozen:
        yield Finding(
            Code.EXPORTER_FROZEN,
            f"the energy counter of {track.gpu.title} has stood still for {window}, "
            "unlike others on the page",
            remedies.careful_cure(node.runbook),
            track.gpu.uuid,
        )


def _notes(
    exported: Mapping[str, Track], node: Node, history: History, policy: Policy
) -> Iterator[Finding]:
    silent = [
        track
        for track in exported.values()
        if not (track.gpu.has_heartbeat or ENERGY in track.lost_fields)
        and not _freshness(track, node, policy)
    ]
    if silent and (
        not policy.watches(node) or all(t.still_for >= policy.frozen_after(node) for t in silent)
    ):
        yield Finding(
            Code.FRESHNESS_UNKNOWN,
            f"no energy counter on {counted(len(silent), 'GPU')}, and no other value was seen to "
            "move: that is normal when idle, and proves nothing",
            f"Add {ENERGY} to the exporter's counters file. A vGPU or a card older than Volta "
            "has none: audit it while it is busy.",
        )
    if history.observed_interval:
        yield Finding(
            Code.EXPORTER_SLOW,
            f"it collects about every {span(history.observed_interval)}, and not every "
            f"{span(policy.stated_interval(node))}",
            "If that is meant, say so with `--collect-interval`. If not, read the exporter's log.",
        )
    if ".x" in history.lapses.lstrip("."):
        failed, looks = history.lapses.count("x"), len(history.lapses)
        yield Finding(
            Code.EXPORTER_FLAKY,
            f"{failed} of the last {looks} answers failed or lacked a GPU, in separate spells",
            f"Expect gaps in Prometheus. Read the exporter's log: `{node.runbook.exporter_log}`",
        )
    if history.page_took > policy.timeout / 2:
        yield Finding(
            Code.EXPORTER_SLOW,
            f"the page took {span(history.page_took)} of the {span(policy.timeout)} allowed",
            "Check that Prometheus's scrape timeout and the liveness probe leave it enough time.",
        )


def _notes_on_values(exported: Mapping[str, Track], history: History) -> Iterator[Finding]:
    for uuid, track in exported.items():
        title = track.gpu.title
        if (xid := track.gpu.values.get(LAST_XID)) and not history.by_agent:
            yield Finding(
                Code.XID_SEEN,
                f"the last XID on {title} was {xid:.0f}; the gauge never clears, so it may be "
                "long past",
                "See when it happened, on the node: `sudo dmesg -T | grep Xid`.",
                uuid,
            )
        if track.recovery and not track.needs_reset:
            action = RECOVERY_ACTIONS.get(track.recovery, f"recovery action {track.recovery}")
            remedy = "It needs no reset. To see why, on the node: `sudo dmesg | gpuvigil xid -`"
            yield Finding(Code.XID_SEEN, f"the driver asks for {action} for {title}", remedy, uuid)
        if uuid in history.impossible:
            yield Finding(
                Code.VALUE_IMPOSSIBLE,
                f"{title} gave {history.impossible[uuid][0]}, which no GPU can have",
                "Leave that value out of dashboards and alerts. If it lasts, restart the exporter.",
                uuid,
            )
    if history.page:
        yield from symptoms.mig_memory_note(history.page)
