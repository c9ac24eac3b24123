"""What looks wrong in one scrape. A symptom is a finding only once it has lasted."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from gpuvigil.core import remedies
from gpuvigil.core.findings import Code, Finding
from gpuvigil.core.inventory import Node
from gpuvigil.core.scrape import ENGINE_ACTIVE, GPU_UTIL, LAST_XID, MIG_MODE, Failure, Gpu, Page
from gpuvigil.core.words import counted, listed

HIGH_UTILISATION = 50
NOT_ON_MIG = frozenset(f"DCGM_FI_DEV_{unit}_UTIL" for unit in ("GPU", "MEM_COPY", "ENC", "DEC"))
_NEED_AN_INSTANCE = NOT_ON_MIG | {ENGINE_ACTIVE}


def darkness(node: Node, result: Page | Failure) -> Finding | None:
    """The symptom of a scrape that shows no GPU at all."""
    if isinstance(result, Failure):
        remedy = result.remedy or remedies.for_failure(result.code, node.runbook)
        return Finding(result.code, result.reason, remedy)
    if any(gpu.values for gpu in result.gpus.values()):
        return None
    remedy = remedies.cure(node.runbook)
    if result.gpus:
        evidence = f"the page lists {counted(len(result.gpus), 'GPU')}, but every value is blank"
    elif result.other_dcgm_rows:
        rows = counted(result.other_dcgm_rows, "DCGM row")
        evidence = f"the page has no GPU on it, only {rows} of other things, such as switches"
    elif result.foreign_rows:
        rows = counted(result.foreign_rows, "row")
        evidence = f"the page has no GPU on it, only {rows} not from DCGM"
        remedy = remedies.cure(node.runbook, "First check that this is dcgm-exporter's port.")
    else:
        evidence = "the page has no GPU on it"
    return Finding(Code.EXPORTER_EMPTY, evidence, remedy)


def missing_gpus(node: Node, page: Page, seen_before: Iterable[Gpu]) -> Iterator[Finding]:
    exported = {uuid: gpu for uuid, gpu in page.gpus.items() if gpu.values}
    absent = {known.uuid: f"{known.uuid} is not on the page" for known in node.known_gpus}
    absent.pop("", None)
    absent |= {gpu.uuid: f"{gpu.title} has left the page" for gpu in seen_before}
    absent |= {gpu.uuid: f"{gpu.title} has only blank values" for gpu in page.gpus.values()}
    named = absent.keys() - exported.keys()
    expected = node.expected or 0
    if not named and (doubt := _doubtful_count(node, len(exported))):
        yield doubt
        return
    if not named and len(exported) >= expected:
        return

    remedy = remedies.careful_cure(node.runbook)
    tally = f"{counted(len(exported), 'GPU')} exported"
    if len(exported) < expected:
        tally += f", {expected} expected ({node.expected_from})"
    for uuid in named:
        yield Finding(Code.GPU_MISSING, f"{absent[uuid]}: {tally}", remedy, uuid)
    if len(exported) + len(named) < expected:
        yield Finding(Code.GPU_MISSING, tally + _whereabouts(node, exported, expected), remedy)


def _doubtful_count(node: Node, exported: int) -> Finding | None:
    expected, claim = node.expected or 0, node.higher_claim
    if node.expected_may_be_shares and exported < expected and expected % exported == 0:
        doubt = f"{node.expected_from} is {expected}, which could be time-slicing or a loss"
    elif claim and expected <= exported < claim.count:
        doubt = f"{claim.source} {claim.count}"
    else:
        return None
    return Finding(
        Code.COUNT_SUSPECT,
        f"{counted(exported, 'GPU')} exported, but {doubt}",
        "A node's own count can shrink with the very fault that we look for. Count its GPUs: "
        f"`{node.runbook.ask_driver}`, and `lspci -d 10de:` on the node. Then state the right "
        f"number: `{node.runbook.state_count}`",
    )


def _whereabouts(node: Node, exported: Mapping[str, Gpu], expected: int) -> str:
    addresses = {gpu.pci for gpu in exported.values()}
    known = {gpu.pci for gpu in node.known_gpus if gpu.pci}
    if addresses < known:
        return f"; nothing from PCI {listed(sorted(known - addresses))}"
    indexes = {gpu.index for gpu in exported.values()}
    usual = [str(index) for index in range(expected)]
    # Only a gap tells: DCGM numbers the GPUs that it found, so the last index says nothing.
    if indexes < set(usual) and usual[-1] in indexes:
        return f"; no GPU has index {listed([index for index in usual if index not in indexes])}"
    return ""


def missing_fields(node: Node, page: Page, lost: Mapping[str, Set[str]]) -> Iterator[Finding]:
    """`lost` has, by UUID, the fields that a GPU had before."""
    for siblings in _like_siblings(page):
        shared = set[str]().union(*(gpu.values for gpu in siblings))
        for gpu in siblings:
            if len(gpu.values) == len(shared) and gpu.uuid not in lost:
                continue
            if lacking := sorted(filter(_is_due, shared - gpu.values.keys())):
                evidence = f"unlike a sibling of its model, {gpu.title} lacks {listed(lacking)}"
            elif lacking := sorted(filter(_is_due, lost.get(gpu.uuid, ()))):
                evidence = f"{gpu.title} has lost {listed(lacking)}"
            else:
                continue
            yield Finding(Code.FIELD_MISSING, evidence, remedies.restart(node.runbook), gpu.uuid)


def _is_due(field: str) -> bool:
    # Healthy GPUs differ here: one has had an XID, or only some pairs have an NVLink bridge.
    return field != LAST_XID and "NVLINK" not in field


def _like_siblings(page: Page) -> Iterable[Sequence[Gpu]]:
    partitioned_models = {gpu.model for gpu in page.gpus.values() if gpu.instances}
    groups = defaultdict[tuple[str, str], list[Gpu]](list)
    for gpu in page.gpus.values():
        if gpu.instances:
            mode = "instances"
        elif gpu.values.get(MIG_MODE) or (
            gpu.model in partitioned_models and gpu.values.keys().isdisjoint(_NEED_AN_INSTANCE)
        ):
            mode = "MIG with no instance yet"
        else:
            mode = "whole"
        if gpu.values:
            groups[gpu.model, mode].append(gpu)
    return groups.values()


def wrong_values(node: Node, page: Page) -> Iterator[Finding]:
    for gpu in page.gpus.values():
        utilisation = gpu.values.get(GPU_UTIL, 0)
        if utilisation >= HIGH_UTILISATION and gpu.values.get(ENGINE_ACTIVE) == 0:
            yield Finding(
                Code.VALUE_WRONG,
                f"{gpu.title} is {utilisation:.0f}% busy, yet {ENGINE_ACTIVE} reads 0",
                remedies.restart(
                    node.runbook,
                    "Profiling has stopped; the GPU is fine. Where `dcgmi` reaches the hostengine, "
                    "`dcgmi dmon -e 1001 -c 1` can wake it. Otherwise restart the exporter.",
                ),
                gpu.uuid,
            )
