"""Runs NVIDIA's test tools where they are installed, for `gpuvigil test --level full`."""

import shutil
import time
from collections.abc import Sequence

from msgspec.structs import replace

from gpuvigil.core.gpu_tests.choice import Gpu
from gpuvigil.core.gpu_tests.collectives import Collective
from gpuvigil.core.gpu_tests.copies import Copies
from gpuvigil.core.gpu_tests.readings import Reading
from gpuvigil.core.gpu_tests.result import Outcome, Result, unfinished
from gpuvigil.core.text import clipped
from gpuvigil.formats.test_tools.saved import read_saved
from gpuvigil.formats.text import MAX_BYTES, UnreadableError
from gpuvigil.node import children
from gpuvigil.node.gpu_tests.quick import visible
from gpuvigil.node.gpu_tests.runner import Runner
from gpuvigil.node.host import read_host

_COPIES = (
    "host_to_device_memcpy_ce",
    "device_to_host_memcpy_ce",
    "device_to_device_memcpy_read_ce",
)
TOOLS = {
    "nvbandwidth": ("-j", "-t", *_COPIES),
    "all_reduce_perf": ("-b", "256M", "-e", "1G", "-f", "2", "-c", "1", "-g", "{gpus}"),
    # Level 3 can start NVIDIA's EUD, which pauses DCGM's monitoring.
    "dcgmi": ("diag", "-r", "2", "-j"),
}


def run_tool(tool: str, runner: Runner, idle: Sequence[Gpu], listed: int) -> list[Reading]:
    """`listed` is the number of GPUs that NVML lists here."""
    node, gpus = runner.node, [it for it in idle if not it.is_instance]
    if why := _why_not(tool, runner, len(gpus), listed):
        return [Result(tool, node, None, Outcome.SKIPPED, why)]
    runner.on_progress(f"running {tool}")
    words = [tool, *(it.format(gpus=len(gpus)) for it in TOOLS[tool])]
    try:
        output, status = _run(words, {} if tool == "dcgmi" else visible(gpus), runner.give_up)
    except OSError as error:
        return [unfinished(tool, node, f"it cannot be run: {error.strerror}")]
    ending = "the time ran out" if status is None else f"it exited with {status}"
    try:
        readings = read_saved(output, node)
    except UnreadableError:
        return [unfinished(tool, node, f"{ending}: {clipped(' '.join(output.split()), 200)}")]
    # dcgmi also exits with an error for a setting, and it has indexes of its own.
    is_cut = status is None or (status and tool != "dcgmi")
    uuids = {} if tool == "dcgmi" else {str(index): it.uuid for index, it in enumerate(gpus)}
    return [
        *(_on_this_node(it, node, uuids) for it in readings),
        *([unfinished(tool, node, ending)] if is_cut else ()),
    ]


def _why_not(tool: str, runner: Runner, gpus: int, listed: int) -> str:
    if not shutil.which(tool):
        return "it is not installed: it is not on PATH"
    if gpus < (least := 2 if tool == "all_reduce_perf" else 1):
        return f"it needs {least} or more idle GPUs without MIG"
    if tool == "dcgmi" and gpus < max(listed, len(read_host(runner.host_root).addresses)):
        return "it tests all GPUs of the host, and some of them must not be tested now"
    return "no time was left for it" if time.monotonic() >= runner.give_up else ""


def _run(words: list[str], variables: dict[str, str], give_up: float) -> tuple[str, int | None]:
    process, output = children.start(words, variables), bytearray()
    try:
        for _, data in children.outputs([process], give_up - time.monotonic()):
            output += data[: MAX_BYTES - len(output)]
        return output.decode(errors="replace"), process.poll()
    finally:
        children.end(process)


def _on_this_node(reading: Reading, node: str, uuids: dict[str, str]) -> Reading:
    if isinstance(reading, Collective):
        return replace(reading, nodes=(node,))
    if isinstance(reading, Copies):
        speeds = {(uuids.get(a, a), uuids.get(b, b)): it for (a, b), it in reading.speeds.items()}
        models = {uuids.get(index, index): it for index, it in reading.models.items()}
        return Copies(reading.test, node, speeds, models)
    return replace(reading, node=node)
