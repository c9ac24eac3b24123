"""Finds an NVLink that is down.

A PCIe card is compared only with its own past: with no bridge, all of its links are down.
"""

import shlex
from operator import or_

from gpuvigil.core.checks import signals
from gpuvigil.core.checks.base import (
    PASS,
    UNKNOWN,
    UNSUPPORTED,
    Check,
    Comparison,
    Status,
    Usual,
    Verdict,
    Verdicts,
    fail,
    most_have,
    siblings_have,
)
from gpuvigil.core.checks.past import Past
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.model.check_report import PartName, Severity, Trait, Traits
from gpuvigil.core.model.inventory import Runbook
from gpuvigil.core.model.scrape import MIG_MODE
from gpuvigil.core.monitoring import remedies
from gpuvigil.core.text import listed

# A GPU's own row on an exporter's page says nothing about its other links.
_ONLY_LINK_0 = Verdict(Status.PARTIAL)


def _evaluate(node: NodeSample, past: Past) -> Verdicts:
    status = UNSUPPORTED if any(gpu.is_mig for gpu in node.gpus) else UNKNOWN
    if not _can_judge(node):
        return {gpu.key: status for gpu in node.gpus}
    return {gpu.key: _judge(gpu, node, past) for gpu in node.gpus}


def _can_judge(node: NodeSample) -> bool:
    """MIG switches a GPU's links off. A link to such a GPU, or to a lost one, is down too."""
    return node.has_all_gpus and not any(gpu.is_mig for gpu in node.gpus)


def _has_links(gpu: Part) -> bool:
    return signals.NVLINKS_UP in gpu.values and signals.NVLINKS_DOWN in gpu.values


def _judge(gpu: Part, node: NodeSample, past: Past) -> Verdict:
    if not _has_links(gpu):
        return UNKNOWN
    up, down = int(gpu.values[signals.NVLINKS_UP]), int(gpu.values[signals.NVLINKS_DOWN])
    before = past.best(gpu, signals.NVLINKS_UP)
    if down and past.links_train:
        # Its best state can be a broken one, which only its siblings show.
        return PASS if gpu.is_card and before and not before & ~up else UNKNOWN
    if lost := before & down:
        evidence = f"{_links(lost)} down; it had {before.bit_count()} up before"
        return fail(evidence, signals.NVLINKS_UP, state=up)
    if not gpu.is_card:
        siblings = [int(it).bit_count() for it in node.siblings(gpu, signals.NVLINKS_UP)]
        usual = most_have(siblings, above=up.bit_count())
        if usual and down:
            count = sum(it >= usual for it in siblings)
            evidence = f"{_links(down)} down; {siblings_have(count, len(siblings), f'{usual} up')}"
            return fail(evidence, signals.NVLINKS_UP, state=up, by_siblings=True)
        if usual or (down and node.lacks_siblings(gpu, signals.NVLINKS_UP)):
            return UNKNOWN
    if before & ~up:
        return UNKNOWN
    return _ONLY_LINK_0 if up | down == 1 else PASS if up else UNSUPPORTED


def _links(mask: int) -> str:
    numbers = [str(link) for link in range(mask.bit_length()) if mask >> link & 1]
    return f"NVLink {numbers[0]} is" if len(numbers) == 1 else f"NVLinks {listed(numbers, 6)} are"


def _traits(node: NodeSample, past: Past) -> Traits:
    # A virtual machine with one GPU may have NVLink switched off.
    if past.links_train or not _can_judge(node) or len(node.gpus) < 2:
        return {}
    gpus = ((it, it.values) for it in node.gpus if _has_links(it) and not it.is_card)
    return {
        gpu.label: Trait(
            int(it[signals.NVLINKS_UP]).bit_count(), gpu.name, not it[signals.NVLINKS_DOWN]
        )
        for gpu, it in gpus
    }


def _compare(own: Traits, usual: Usual) -> dict[PartName, Verdict]:
    verdicts = {}
    for label, trait in own.items():
        up, due = trait.value, usual.get(label)
        if up == due:
            verdicts[trait.part] = PASS
        elif trait.is_below(due):
            evidence = f"it has {up} NVLinks up; on like nodes it has {due}"
            verdicts[trait.part] = fail(evidence, state=f"{up} links")
    return verdicts


def _remedy(runbook: Runbook, gpu: str) -> str:
    return remedies.for_hardware(
        "Jobs that use several GPUs will be slow, or will fail.",
        f"See the links on the node: `{runbook.nvidia_smi} nvlink --status -i {shlex.quote(gpu)}`",
        *runbook.reboot_steps,
        "If a link is still down, ask your vendor to check the GPU and its baseboard.",
    )


CHECK = Check(
    name="nvlink-down",
    severity=Severity.FAILED,
    when="a link is down that was up, or that all like GPUs have up",
    fix="reboot the node; if a link stays down, have the GPU checked",
    remedy=_remedy,
    needs=(signals.NVLINKS_UP, signals.NVLINKS_DOWN),
    uses=(MIG_MODE,),
    evaluate=_evaluate,
    comparison=Comparison(_traits, _compare),
    is_noisy=True,
    remembers={signals.NVLINKS_UP: or_},
)
