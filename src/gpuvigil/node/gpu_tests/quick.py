"""The quick test: which GPUs are idle, then each of them, and then their copies."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuvigil.core.gpu_tests.choice import Gpu
from gpuvigil.core.gpu_tests.copies import Copies, Pair
from gpuvigil.core.gpu_tests.readings import Reading
from gpuvigil.core.gpu_tests.result import Outcome, Result
from gpuvigil.node.driver import Module, libraries
from gpuvigil.node.gpu_tests.messages import Library, Listed, Speed, Step
from gpuvigil.node.gpu_tests.runner import Child, Runner
from gpuvigil.node.sysfs.files import text_of

START = "start"


@dataclass(frozen=True)
class Listing:
    gpus: Sequence[Gpu]
    nvml: str | None
    """None if the list could not be made."""
    results: Sequence[Result]


def list_gpus(runner: Runner, driver_root: Path | None, module: Module) -> Listing:
    if not (candidates := libraries(runner.host_root, driver_root, module)):
        why = f"there is no NVML library in {driver_root}"
        return Listing((), None, [Result(START, runner.node, None, Outcome.SKIPPED, why)])
    child = Child("list_gpus", candidates, Step(START, None, "starting"))
    results, messages = runner.run([child]), [it for _, it in child.messages]
    nvml = next((it.path for it in messages if isinstance(it, Library)), None)
    return Listing([it.gpu for it in messages if isinstance(it, Listed)], nvml, results)


def quick_test(runner: Runner, nvml: str, gpus: Sequence[Gpu]) -> list[Reading]:
    jobs = [
        Child("worker", [nvml, "gpu", it.uuid], Step(START, it.uuid, "starting"), visible([it]))
        for it in gpus
    ]
    results = runner.run(jobs)
    troubled = {it.gpu for it in results if it.outcome is not Outcome.PASSED}
    # One process can open only one MIG instance.
    whole = [it for it in gpus if it.uuid not in troubled and not it.is_instance]
    return [*results, *(_copies(runner, nvml, whole) if whole else ())]


def visible(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return the variables under which CUDA opens only these GPUs."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(it.uuid for it in gpus), "CUDA_CACHE_DISABLE": "1"}


def _copies(runner: Runner, nvml: str, gpus: Sequence[Gpu]) -> list[Reading]:
    named = [f"{it.uuid}={_near_cpus(runner.host_root, it)}" for it in gpus]
    child = Child(
        "worker", [nvml, "copies", *named], Step("copies", None, "starting"), visible(gpus)
    )
    results, speeds = runner.run([child]), defaultdict[str, dict[Pair, float]](dict)
    for step, it in child.messages:
        if isinstance(it, Speed):
            speeds[step.test][it.source, it.target] = it.gb_per_second
    models = {it.uuid: it.model for it in gpus}
    return [*results, *(Copies(test, runner.node, it, models) for test, it in speeds.items())]


def _near_cpus(host_root: Path, gpu: Gpu) -> str:
    text = text_of(host_root / f"sys/bus/pci/devices/{gpu.name.pci}.0/local_cpulist")
    return text if re.fullmatch(r"\d+(?:[,-]\d+)*", text) else ""
