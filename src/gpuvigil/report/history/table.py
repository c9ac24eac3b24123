"""Formats `gpuvigil history` for a terminal."""

from collections.abc import Iterator

from gpuvigil.core.history.incident import Incident
from gpuvigil.core.history.query import Answer
from gpuvigil.core.text import counted
from gpuvigil.formats.text import printable
from gpuvigil.report.history import words
from gpuvigil.report.times import Stamps

_MOST_INCIDENTS, _MOST_OFFENDERS = 50, 10


def history_table(answer: Answer, stamp: Stamps, whole: bool = False) -> str:
    """The summary is last, where a terminal leaves it on the screen."""
    lines = (*_incidents(answer, stamp, whole), *_summary(answer, stamp, whole))
    return "".join(f"{printable(line)}\n" for line in lines)


def _incidents(answer: Answer, stamp: Stamps, whole: bool) -> Iterator[str]:
    shown = answer.incidents
    if not whole:
        older = shown[:-_MOST_INCIDENTS]
        still_open = [it for it in older if it.end is None][-_MOST_INCIDENTS:]
        shown = [*still_open, *shown[-_MOST_INCIDENTS:]]
    if hidden := len(answer.incidents) - len(shown):
        yield f"{counted(hidden, 'older incident')} not shown: give --full to see them."
        yield ""
    question = answer.question
    for incident in shown:
        yield from _incident(incident, stamp, whole or bool(question.node or question.workload))
        yield ""


def _incident(it: Incident, stamp: Stamps, with_evidence: bool) -> Iterator[str]:
    yield f"{stamp(it.start)}  {it.node or 'the fleet'}  {words.title(it)}  {words.outcome(it)}"
    yield f"  {it.described}"
    yield from (f"  {label}: {text}" for label, text in words.details(it))
    if with_evidence:
        yield from (f"  kernel: {line}" for line in it.kernel_lines)
        yield from (f"  {stamp(each.time)} {each.action}: {each.detail}" for each in it.actions)
    elif it.actions:
        yield f"  our actions: {', '.join(each.action for each in it.actions)}"


def _summary(answer: Answer, stamp: Stamps, whole: bool) -> Iterator[str]:
    if answer.question.workload:
        yield words.verdict(answer)
        yield from words.completeness(answer, stamp)
        return
    yield f"{words.headline(answer)}."
    yield from words.completeness(answer, stamp)
    yield ""
    pools = answer.pools.items() if len(answer.pools) > 1 else ()
    times = [
        (f"GPU time of {f'the pool {name}' if name else 'all others'}", it) for name, it in pools
    ]
    for label, gpu_time in (("GPU time", answer.gpu_time), *times):
        yield f"{label}: {words.shares(gpu_time.monitoring)}"
        yield f"{' ' * len(label)}  {words.shares(gpu_time.service)}"
    for label, delays in (("detect", answer.time_to_detect), ("return", answer.time_to_return)):
        if delays:
            parts = (
                f"{words.KIND_NAMES.get(kind, kind)} {words.delay(it)}"
                for kind, it in delays.items()
            )
            yield f"Time to {label}: {'; '.join(parts)}"
    for label, offenders in (("GPUs", answer.gpus), ("Nodes", answer.nodes)):
        if offenders:
            yield ""
            yield f"{label} that failed or were degraded more than once:"
        shown = offenders if whole else offenders[:_MOST_OFFENDERS]
        yield from (f"  {words.offender(it, label == 'GPUs')}" for it in shown)
        if len(shown) < len(offenders):
            yield f"  and {len(offenders) - len(shown):,} more: give --full to see them"
