"""What a node's earlier samples tell a check: growth, the best state seen, and link training."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct, field

from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.checks.signals import NVLINKS_DOWN
from gpuvigil.core.model.agent_report import RESET_OR_REBOOT
from gpuvigil.core.model.scrape import ENERGY, POWER, RECOVERY_ACTION
from gpuvigil.core.text import span

_MINUTE = 60.0
_MOST_SLOTS = 256


class CheckTimes(Struct, frozen=True):
    link_grace: float = 600.0
    """How long links may take to come up after a boot, a driver load or a GPU reset."""
    error_window: float = 600.0
    """How long new errors count."""


class Baseline(Struct, omit_defaults=True):
    """The best state of each link and port. It is stored, and outlasts a reboot."""

    model: str = ""
    best: dict[str, dict[str, int]] = {}
    """By signal, then by slot."""
    ports: dict[str, str] = {}
    """The label of each port that was ever seen, by slot."""


class Growth(Struct, frozen=True):
    """How much a counter rose within the error window."""

    total: float
    per_minute: float
    """In its worst minute."""


class _Rise(Struct, frozen=True, array_like=True):
    time: float
    amount: float
    seconds: float


class Past(Struct, omit_defaults=True):
    """All but `baseline` is about the current boot. Times are those of the samples."""

    times: CheckTimes
    baseline: Baseline = field(default_factory=Baseline)
    boot: str | None = None
    setup: str = ""
    """What a driver load or a GPU reset changes."""
    now: float = 0.0
    boot_ends: float = 0.0
    training_ends: float = 0.0
    values: Mapping[str, Mapping[str, float]] = {}
    """The last sample's values, by the key of each part."""
    sampled_at: float = 0.0
    rises: dict[str, dict[str, list[_Rise]]] = {}

    @property
    def is_booting(self) -> bool:
        return self.now < self.boot_ends

    @property
    def links_train(self) -> bool:
        """Whether NVLinks may still be coming up."""
        return self.now < self.training_ends

    @property
    def window(self) -> str:
        return span(self.times.error_window)

    def best(self, part: Part, signal: str) -> int:
        return self.baseline.best.get(signal, {}).get(part.slot, 0)

    def rate(self, part: Part, signal: str) -> float | None:
        """Return a counter's rise per second since the last sample. None if that is unknown."""
        before, value = self.values.get(part.key, {}).get(signal), part.values.get(signal)
        if before is None or value is None or value < before or self.now <= self.sampled_at:
            return None
        return (value - before) / (self.now - self.sampled_at)

    def growth(self, part: Part, signal: str) -> Growth | None:
        """Return a counter's recent growth. None unless it was read in this sample and the last."""
        if signal not in part.values or signal not in self.values.get(part.key, ()):
            return None
        rises = self._recent(self.rises.get(signal, {}).get(part.key, ()))
        peak = max((it.amount * _MINUTE / max(it.seconds, _MINUTE) for it in rises), default=0)
        window = self.times.error_window
        return Growth(sum(it.amount * window / max(it.seconds, window) for it in rises), peak)

    def is_from_another_boot(self, sample: NodeSample) -> bool:
        return self.boot is not None and (sample.boot != self.boot or sample.time < self.now)

    def begin(self, sample: NodeSample) -> bool:
        """Move on to this sample. Return whether a boot, a driver load or a reset came before."""
        grace, is_first = self.times.link_grace, self.boot is None
        if has_rebooted := self.is_from_another_boot(sample):
            self.values, self.rises, self.boot_ends = {}, {}, sample.time + grace
        if sample.uptime is not None:
            self.boot_ends = sample.time - sample.uptime + grace
        setup = sample.load + "".join(map(_setup_of, sample.gpus))
        was_reset = is_first or has_rebooted or setup != self.setup or self._energy_fell(sample)
        if is_first:
            age = _driver_age(sample)
            self.training_ends = max(self.boot_ends, sample.time + grace - age)
        elif was_reset:
            self.training_ends = sample.time + grace
        self.boot, self.setup, self.now = sample.boot, setup, sample.time
        return was_reset

    def count(self, sample: NodeSample, counters: Iterable[str]) -> None:
        """Note how these counters have risen. A fall is a reset of the counter, and no error."""
        for signal in counters:
            by_part = self.rises.get(signal, {})
            by_part = {key: kept for key, it in by_part.items() if (kept := self._recent(it))}
            for part in sample.parts:
                before = self.values.get(part.key, {}).get(signal)
                is_starting = self.is_booting or (self.links_train and "NVLINK" in signal)
                if before is not None and part.values.get(signal, 0) > before and not is_starting:
                    self._add(by_part.setdefault(part.key, []), part.values[signal] - before)
            self.rises[signal] = by_part

    def learn(
        self, sample: NodeSample, merges: Mapping[str, Callable[[int, int], int]]
    ) -> set[str]:
        """Update the baseline. Return the slots of ports that have moved to another slot."""
        if (model := max((gpu.model for gpu in sample.gpus), default="")) and sample.has_all_gpus:
            if self.baseline.model not in ("", model):
                self.baseline = Baseline()
            self.baseline.model = model
        # Ports come and go under other names while a node boots.
        ports = () if self.is_booting else sample.ports or ()
        moved = self._learn_ports(ports)
        for signal, merge in merges.items():
            for part in (it for it in (*sample.gpus, *ports) if it.values.get(signal, 0) > 0):
                best = self.baseline.best.setdefault(signal, {})
                if part.slot in best or len(best) < _MOST_SLOTS:
                    best[part.slot] = merge(best.get(part.slot, 0), int(part.values[signal]))
        return moved

    def end(self, sample: NodeSample) -> None:
        self.values = {part.key: part.values for part in sample.parts}
        self.sampled_at = sample.time
        may_end = self.links_train and sample.has_all_gpus
        if may_end and all(gpu.values.get(NVLINKS_DOWN) == 0 for gpu in sample.gpus):
            self.training_ends = sample.time

    def _learn_ports(self, ports: tuple[Part, ...]) -> set[str]:
        known, present = self.baseline.ports, {port.slot: port.label for port in ports}
        gone = known.keys() - present.keys()
        # A virtual machine can get new PCI addresses at each start.
        moved = gone if len(present.keys() - known.keys()) >= len(gone) else set()
        for slot in moved:
            known.pop(slot)
            for best in self.baseline.best.values():
                best.pop(slot, None)
        known |= present
        return moved

    def _energy_fell(self, sample: NodeSample) -> bool:
        for gpu in sample.gpus:
            energy = gpu.values.get(ENERGY)
            if energy is not None and energy < self.values.get(gpu.key, {}).get(ENERGY, 0):
                return True
        return False

    def _recent(self, rises: Iterable[_Rise]) -> list[_Rise]:
        return [it for it in rises if self.now - it.time < self.times.error_window]

    def _add(self, rises: list[_Rise], amount: float) -> None:
        """Rises within one minute are added up, so that the list stays short."""
        seconds, minute = self.now - self.sampled_at, min(_MINUTE, self.times.error_window / 2)
        if rises and self.now - rises[-1].time < minute:
            last = rises[-1]
            rises[-1] = _Rise(last.time, last.amount + amount, last.seconds + seconds)
        else:
            rises.append(_Rise(self.now, amount, seconds))


def _setup_of(gpu: Part) -> str:
    asks_for_reset = gpu.values.get(RECOVERY_ACTION) in RESET_OR_REBOOT
    return gpu.key[-6:] + ("m" if gpu.is_mig else "") + ("r" if asks_for_reset else "")


def _driver_age(sample: NodeSample) -> float:
    """Estimate the seconds since the driver was loaded, from the energy that was used since.

    It is too high only for a GPU that has been busy, and that GPU's links have trained.
    """
    ages = (
        gpu.values[ENERGY] / 1000 / gpu.values[POWER]
        for gpu in sample.gpus
        if gpu.values.get(ENERGY) and gpu.values.get(POWER)
    )
    return min(ages, default=sample.uptime or 0)
