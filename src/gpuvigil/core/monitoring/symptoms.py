"""Finds the symptoms in one scrape. A symptom becomes a finding only if it lasts."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import partial

from gpuvigil.core.checks.signals import ECC_MODE
from gpuvigil.core.model.findings import Code, Finding
from gpuvigil.core.model.inventory import Node
from gpuvigil.core.model.scrape import (
    ENGINE_ACTIVE,
    GPU_UTIL,
    LAST_XID,
    MIG_MODE,
    Failure,
    Gpu,
    Page,
    Values,
)
from gpuvigil.core.monitoring import remedies, value_ranges
from gpuvigil.core.text import counted, listed

HIGH_UTILISATION = 50
NOT_ON_MIG = frozenset(f"DCGM_FI_DEV_{unit}_UTIL" for unit in ("GPU", "MEM_COPY", "ENC", "DEC"))
_NEEDS_ECC = re.compile("_ECC_|REMAP|RETIRED|_SRM|UNREPAIRABLE")
_NEED_AN_INSTANCE = NOT_ON_MIG | {ENGINE_ACTIVE}


def no_metrics(node: Node, result: Page | Failure) -> Finding | None:
    """The symptom of a scrape that shows no GPU at all."""
    if isinstance(result, Failure):
        remedy = result.remedy or remedies.for_failure(result.code, node.runbook)
        return Finding(result.code, result.reason, remedy)
    if any(gpu.values for gpu in result.gpus.values()):
        return None
    # Our agent keeps that row for a faulty GPU, and its report says why the rest is gone.
    if result.xid_only and not result.agent:
        lone = counted(len(result.xid_only), "GPU")
        xids = sorted({f"{it.values[LAST_XID]:.0f}" for it in result.xid_only.values()} - {"0"})
        evidence = f"the page has nothing but the last XID of {lone}: {listed(xids) or 'none'}"
        return Finding(Code.GPU_MISSING, evidence, remedies.after_xid(node.runbook))
    remedy = remedies.ordered_restart(node.runbook)
    if result.gpus:
        evidence = f"the page lists {counted(len(result.gpus), 'GPU')}, but every value is blank"
    elif result.other_dcgm_rows:
        rows = counted(result.other_dcgm_rows, "DCGM row")
        evidence = f"the page has no GPU on it, only {rows} of other things, such as switches"
    elif result.foreign_rows:
        rows = counted(result.foreign_rows, "row")
        evidence = f"the page has no GPU on it, only {rows} not from DCGM"
        remedy = remedies.ordered_restart(
            node.runbook,
            "This may be another program: dcgm-exporter's port is usually 9400. If the port "
            "is wrong, correct it and skip these steps.",
        )
    else:
        evidence = "the page has no GPU on it"
    return Finding(Code.EXPORTER_EMPTY, evidence, remedy)


def missing_gpus(node: Node, page: Page, seen_before: Sequence[Gpu]) -> Iterator[Finding]:
    exported = {uuid: gpu for uuid, gpu in page.gpus.items() if gpu.values}
    is_known = exported.keys() >= {it.uuid for it in node.known_gpus} | {
        it.uuid for it in seen_before
    }
    if (
        is_known
        and len(exported) == len(page.gpus) == node.expected
        and not (page.xid_only or node.higher_count)
    ):
        return
    absent = {
        known.uuid: f"{node.name_gpu(None, known.uuid, known.pci)} is not on the page"
        for known in node.known_gpus
        if known.uuid and known.uuid not in exported
    }
    for gpus, words in (
        (seen_before, "has left the page"),
        (page.gpus.values(), "has only blank values"),
    ):
        absent |= {it.uuid: f"{node.title(it)} {words}" for it in gpus if it.uuid not in exported}
    absent |= {
        gpu.uuid: f"{node.title(gpu)} has no value but its last XID, {gpu.values[LAST_XID]:.0f}"
        for gpu in page.xid_only.values()
    }
    named = absent.keys() - exported.keys()
    expected = node.expected or 0
    if not named and (doubt := _doubtful_count(node, len(exported))):
        yield doubt
        return
    if not named and len(exported) >= expected:
        return

    remedy = (remedies.after_xid if page.xid_only else remedies.careful_restart)(node.runbook)
    tally = f"{counted(len(exported), 'GPU')} exported"
    if len(exported) < expected:
        tally += f", {expected} expected ({node.expected_from})"
    for uuid in named:
        yield Finding(Code.GPU_MISSING, f"{absent[uuid]}: {tally}", remedy, uuid)
    if len(exported) + len(named) < expected:
        yield Finding(Code.GPU_MISSING, tally + _whereabouts(node, exported, expected), remedy)


def _doubtful_count(node: Node, exported: int) -> Finding | None:
    expected, claim = node.expected or 0, node.higher_count
    if node.expected_may_be_shares and exported < expected and expected % exported == 0:
        doubt = f"{node.expected_from} is {expected}, which could be time-slicing or a loss"
    elif claim and expected <= exported < claim.count:
        doubt = f"{claim.source} {claim.count}"
    else:
        return None
    return Finding(
        Code.COUNT_SUSPECT,
        f"{counted(exported, 'GPU')} exported, but {doubt}",
        "The node may have lost a GPU, and its own count may have dropped with it. Count its "
        f"GPUs with `{node.runbook.ask_driver}`, and `lspci -d 10de:` on the node. If it has "
        "fewer than it was built with, power cycle it. Then state how many it should have, in "
        f"place of N: `{node.runbook.state_count}`",
    )


def _whereabouts(node: Node, exported: Mapping[str, Gpu], expected: int) -> str:
    addresses = {gpu.pci for gpu in exported.values()}
    known = {gpu.pci for gpu in node.known_gpus if gpu.pci}
    if addresses < known:
        return f"; nothing from PCI {listed(sorted(known - addresses))}"
    indexes = {gpu.index for gpu in exported.values()}
    usual = [str(index) for index in range(expected)]
    # Only a gap names a GPU: DCGM numbers the GPUs that it found, so the last index can be any GPU.
    if indexes < set(usual) and usual[-1] in indexes:
        return f"; no GPU has index {listed([index for index in usual if index not in indexes])}"
    return ""


def missing_fields(node: Node, page: Page, lost: Mapping[str, Set[str]]) -> Iterator[Finding]:
    """Find missing fields. `lost` has the fields that each GPU had before, by UUID."""
    if not lost and _are_alike(page):
        return
    reported = set()
    for gpu, lacking_memory in _without_mig_memory(node, page):
        reported.add(gpu.uuid)
        yield Finding(Code.FIELD_MISSING, lacking_memory, remedies.restart(node.runbook), gpu.uuid)
    for siblings in _like_siblings(page):
        shared = set[str]().union(*(gpu.values for gpu in siblings))
        for gpu in siblings:
            if gpu.uuid in reported or (len(gpu.values) == len(shared) and gpu.uuid not in lost):
                continue
            is_due = partial(_is_due, gpu)
            if lacking := sorted(filter(is_due, shared - gpu.values.keys())):
                evidence = f"unlike others of its model, {node.title(gpu)} lacks {listed(lacking)}"
            elif lacking := sorted(filter(is_due, lost.get(gpu.uuid, ()))):
                evidence = f"{node.title(gpu)} has lost {listed(lacking)}"
            else:
                continue
            yield Finding(Code.FIELD_MISSING, evidence, remedies.restart(node.runbook), gpu.uuid)


def _are_alike(page: Page) -> bool:
    """Test quickly for the usual page: whole GPUs that all have the same fields."""
    fields = [None if it.instances else [*it.values] for it in page.gpus.values()]
    return None not in fields and fields[1:] == fields[:-1]


def _without_mig_memory(node: Node, page: Page) -> Iterator[tuple[Gpu, str]]:
    """Find MIG instances without memory fields, if the page shows that they are collected."""
    for gpu in (it for it in page.gpus.values() if it.instances):
        has_it = {_has_memory(values) for name, values in gpu.instances.items() if name}
        if len(has_it) == 2:
            yield gpu, f"some MIG instances of {node.title(gpu)} lack DCGM_FI_DEV_FB_*"
        elif not _has_memory(gpu.values) and any(
            _has_memory(it.values) for it in page.gpus.values()
        ):
            yield (
                gpu,
                f"unlike other GPUs, the MIG instances of {node.title(gpu)} lack DCGM_FI_DEV_FB_*",
            )


def _has_memory(values: Values) -> bool:
    return any(field.startswith("DCGM_FI_DEV_FB_") for field in values)


def mig_memory_note(page: Page) -> Iterator[Finding]:
    # A page without temperatures is from a counters file that leaves out much on purpose.
    partitioned = [
        it for it in page.gpus.values() if it.instances and value_ranges.GPU_TEMP in it.values
    ]
    if partitioned and not any(_has_memory(it.values) for it in page.gpus.values()):
        yield Finding(
            Code.MIG_MEMORY_MISSING,
            f"the MIG instances of {counted(len(partitioned), 'GPU')} have no DCGM_FI_DEV_FB_*",
            "If the counters file has these fields, DCGM cannot read the instances: run the "
            "exporter with the SYS_ADMIN capability. Otherwise add the fields to the file.",
        )


def _is_due(gpu: Gpu, field: str) -> bool:
    # Healthy GPUs differ here: one has ECC off, has had an XID, or has no NVLink bridge.
    if gpu.values.get(ECC_MODE) == 0 and _NEEDS_ECC.search(field):
        return False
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


def rejected_page(node: Node, page: Page) -> Iterator[Finding]:
    if page.rejected:
        url = node.url or "http://HOST:9400/metrics"
        yield Finding(
            Code.PAGE_REJECTED,
            f"Prometheus drops the whole page, since {page.rejected}",
            "A restart does not help. If a field is the cause, correct its type in the counters "
            "file or remove it. If a label is the cause, rename it or upgrade the exporter. To "
            f"see the line, run `curl -sS {shlex.quote(url)} | promtool check metrics`",
        )


def impossible_values(gpu: Gpu) -> str:
    """Describe the GPU's impossible values, or return ""."""
    return listed(
        [f"{it} = {gpu.values[it]:.15g}" for it in value_ranges.impossible_fields(gpu.values)]
    )


def wrong_values(node: Node, page: Page, over_time: bool) -> Iterator[Finding]:
    """Find wrong values. Without `over_time`, skip those that could be a short spike."""
    for gpu in page.gpus.values():
        utilisation, lead = gpu.values.get(GPU_UTIL, 0), ""
        if value_ranges.has_only_zeros(gpu.values):
            evidence = (
                f"every value of {node.title(gpu)} is 0, which is not true even of an idle GPU"
            )
            lead = f"If `{node.runbook.ask_driver}` lists the GPU, restart the exporter."
        elif not over_time:
            continue
        elif fields := value_ranges.impossible_fields(gpu.values):
            evidence = f"{node.title(gpu)} has impossible values of {listed(fields)}"
        elif utilisation >= HIGH_UTILISATION and gpu.values.get(ENGINE_ACTIVE) == 0:
            evidence = f"{node.title(gpu)} is {utilisation:.0f}% busy, yet {ENGINE_ACTIVE} reads 0"
            lead = (
                "DCGM's profiling has stopped, but the GPU works. Run `dcgmi dmon -e 1001 -c 1` "
                "where the hostengine runs, and audit again. If that does not help, restart the "
                "exporter."
            )
        else:
            continue
        yield Finding(Code.VALUE_WRONG, evidence, remedies.restart(node.runbook, lead), gpu.uuid)
