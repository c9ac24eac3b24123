"""Tells the operator which requested fields are not on the page, and why."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from gpuvigil.core.model.agent_report import Health
from gpuvigil.core.text import clipped
from gpuvigil.formats.metrics.counters import Counter
from gpuvigil.formats.metrics.fields import all_names
from gpuvigil.node.agent.metrics.field_selection import FROM_CLOCK_EVENTS, FROM_XIDS, nvml_sources
from gpuvigil.node.nvml.messages import Reading, Source

log = logging.getLogger(__name__)

# Most names begin with DCGM_FI_DEV_, so even two unrelated names have a high score.
_SIMILAR = 0.75
_NEEDS_DCGM = "these fields need DCGM, so they are not served. Remove them, or use dcgm-exporter"
_IS_TEXT = 'these fields are text, not numbers, so they are not served. Set their type to "label"'
_IS_NO_LABEL = 'these fields cannot be labels, so they are not served. Set their type to "gauge"'


def why_left_out(counters: Sequence[Counter]) -> Iterator[str]:
    """Yield a message for each unknown name, and one for each other reason."""
    if not counters:
        return
    real, from_nvml = all_names(), nvml_sources()
    names_by_reason = defaultdict[str, list[str]](list)
    for counter in counters:
        if counter.field in from_nvml:
            names_by_reason[_IS_TEXT].append(counter.name)
        elif counter.field in (*FROM_XIDS, *FROM_CLOCK_EVENTS):
            names_by_reason[_IS_NO_LABEL].append(counter.name)
        elif counter.field in real:
            names_by_reason[_NEEDS_DCGM].append(counter.name)
        else:
            yield _unknown(clipped(counter.name), real)
    for reason, names in names_by_reason.items():
        yield f"{reason}: {', '.join(names)}"


def _unknown(name: str, real: Collection[str]) -> str:
    # Most agents never get here, so they do not pay for this import.
    from difflib import get_close_matches

    nearest = get_close_matches(name.upper(), real, n=1, cutoff=_SIMILAR)
    advice = f"Did you mean {nearest[0]}?" if nearest else "Check its spelling."
    return f"{name} is not a known DCGM field, so it is not served. {advice}"


class MissingFieldLog:
    """Logs the requested fields that a GPU lacks: once, and again if MIG is turned on or off."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._seen: set[tuple[str, bool]] = set()
        self._unwritten = defaultdict[tuple[str, tuple[str, ...]], list[int]](list)
        """The indexes of the GPUs, by their kind and the names that they lack."""

    def note_reading(self, reading: Reading) -> None:
        if reading.health is not Health.RESPONDING or not reading.identity:
            return
        key = reading.identity.uuid, bool(reading.instances)
        if key in self._seen:
            return
        self._seen.add(key)
        lacking = (source for source in self._sources if _lacks(reading, source))
        if names := tuple(name for source in lacking for name in source.requested_as):
            model = reading.identity.model or "unknown model"
            kind = f"{model}, in MIG mode" if reading.instances else model
            self._unwritten[kind, names].append(reading.index)

    def write(self) -> None:
        """Call it after all GPUs are read, so that equal GPUs share one line."""
        for (kind, names), indexes in self._unwritten.items():
            log.warning(
                "%s %s (%s): NVML has no value for these fields, so they are not served: %s",
                "GPU" if len(indexes) == 1 else "GPUs",
                ", ".join(map(str, indexes)),
                kind,
                ", ".join(names),
            )
        self._unwritten.clear()


def _lacks(reading: Reading, source: Source) -> bool:
    # After a failed call, it is not known whether the GPU has the field.
    if (
        source.field in reading.failed
        or (source.function == "gpm" and "GPM" in reading.failed)
        or (source.per_instance and "MIG" in reading.failed)
    ):
        return False
    if source.per_instance and reading.instances:
        return not any(source.field in instance.values for instance in reading.instances)
    return source.field not in reading.values
