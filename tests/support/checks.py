"""Runs the real checks on scripted samples of a node, beside like nodes."""

from dataclasses import dataclass, field, replace

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.node_checks import NodeChecks, check_rules
from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.checks.tracker import CheckTracker
from gpuvigil.core.model.agent_report import AgentReport, Driver, DriverState, ReceivedReport
from gpuvigil.core.model.inventory import Node
from gpuvigil.fleet.checks import FleetChecks
from gpuvigil.sim.gpu import H100, NVLINKS, SimGpu

INTERVAL = 30
ALL_LINKS = 2**NVLINKS - 1
PORT = {
    signals.PORT_RATE: 400,
    signals.PORT_UP: 1,
    signals.PCIE_WIDTH: 16,
    signals.PCIE_MAX_WIDTH: 16,
    signals.AER_CORRECTED: 0,
    **dict.fromkeys(signals.PORT_COUNTERS, 0),
}
DOWN = {signals.PORT_RATE: 0, signals.PORT_UP: 0}
QUIET, SKIPPED = "quiet", "skipped"


def links(down):
    return {signals.NVLINKS_UP: ALL_LINKS & ~down, signals.NVLINKS_DOWN: down}


def rising(per_minute, start=0):
    return lambda seconds: start + per_minute * seconds / 60


@dataclass(frozen=True)
class State:
    """A healthy node of 4 GPUs and 4 ports, with changes, for some minutes.

    A value can be None for a missing one, or a function of the seconds in this state.
    """

    one: dict = field(default_factory=dict)
    """Changes of GPU 1."""
    each: dict = field(default_factory=dict)
    port: dict | None = field(default_factory=dict)
    """Changes of port 1. None removes it."""
    each_port: dict | None = field(default_factory=dict)
    """None means that the ports cannot be listed."""
    minutes: float = 2
    gpus: int = 4
    answering: int | None = None
    model: str = H100
    mig: bool = False
    sample: dict = field(default_factory=dict)
    """Changes of the NodeSample."""
    reboot: bool = False

    def without(self, *names):
        gone = dict.fromkeys(names)
        port = self.port and self.port | gone
        return replace(self, one=self.one | gone, each=self.each | gone, port=port, each_port=gone)


@dataclass(frozen=True)
class Case:
    """`expected` is QUIET, SKIPPED, or a part of the only result's evidence."""

    title: str
    expected: str
    states: tuple[State, ...]
    like: tuple[State, ...] = ()
    """One for each like node."""
    results: int = 1
    severity: str | None = None

    @property
    def fails(self):
        return self.expected not in (QUIET, SKIPPED) and not self.severity


def case(title, expected, *states, **more):
    return Case(title, expected, states, **more)


class Checked:
    """One node with its agent's tracker and a watch's view of it."""

    def __init__(self, name="a", fleet=None, severities=None):
        self.node, self.fleet = Node(name), fleet or FleetChecks(check_rules(severities or {}))
        self.tracker, self.checks = CheckTracker(CheckTimes()), NodeChecks(CheckTimes())
        self.now, self.booted, self.boots, self.tick = 0, -86_400, 0, 0

    def beside(self, states):
        for number, state in enumerate(states):
            Checked(f"like-{number}", self.fleet).run(state)
        return self

    def run(self, *states):
        for state in states:
            if state.reboot:
                self.booted, self.boots = self.now, self.boots + 1
            for step in range(int(state.minutes * 60 / INTERVAL)):
                self.now, self.tick = self.now + INTERVAL, self.tick + 1
                self.tracker.note(self._sample(state, step * INTERVAL))
                assert self.tracker.errors == {}
                driver = Driver(DriverState.READY)
                report = AgentReport(
                    1, "", "", 0, 0, "", 1, 1, None, driver, (), checks=self.tracker.report
                )
                self.checks.note_agent_answer(ReceivedReport(report, trusted=True))
                self.fleet.judge(self.node, self.checks, self.now)
        return self.checks.judgement

    def _sample(self, state, seconds):
        def values(base, *changes):
            for change in changes:
                base = base | change
            found = {name: it(seconds) if callable(it) else it for name, it in base.items()}
            return {name: it for name, it in found.items() if it is not None}

        def gpu(index):
            sim = SimGpu(self.node.name, index, has_check_fields=True)
            own = values(
                sim.read(self.tick) | links(0), state.each, state.one if index == 1 else {}
            )
            return Part(sim.uuid, str(index), sim.pci, state.model, own, state.mig and index == 1)

        def port(index):
            slot = f"0000:8{index}:00.0/1"
            own = values(PORT, state.each_port, state.port if index == 1 else {})
            return Part(slot, f"mlx5_{index} port 1", slot, "MT4129", own)

        present = [it for it in range(4) if it != 1 or state.port is not None]
        fields = {
            "gpus": tuple(
                map(gpu, range(state.gpus if state.answering is None else state.answering))
            ),
            "expected": state.gpus,
            "driver": "580.105.08",
            "vbios": "96.00.74.00.01",
            "ports": None if state.each_port is None else tuple(map(port, present)),
            "boot": str(self.boots),
            "uptime": self.now - self.booted,
        }
        return NodeSample(self.now, **fields | state.sample)
