"""Tests this host's GPUs, for `gpuvigil test`."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gpuvigil.app.gpu_tests.tools import TOOLS, run_tool
from gpuvigil.config.gpu_test import TIMEOUTS, GpuTestConfig
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.gpu_tests.choice import Gpu, NoChoiceError, chosen, is_job_without_gpus
from gpuvigil.core.gpu_tests.readings import Reading, judged
from gpuvigil.core.gpu_tests.result import Outcome, Result
from gpuvigil.node.driver import Module, loaded_module
from gpuvigil.node.gpu_tests.quick import START, list_gpus, quick_test
from gpuvigil.node.gpu_tests.runner import Runner
from gpuvigil.node.state import StateFolder


def exercise_host(config: GpuTestConfig, on_progress: Callable[[str], None]) -> list[Result]:
    """Raises InputError for a --gpu that is not here."""
    names = (os.environ.get(it) for it in ("SLURMD_NODENAME", "NODE_NAME"))
    node, seconds = next(filter(None, names), socket.gethostname()), config.seconds
    runner = Runner(node, config.host.host_root, seconds, time.monotonic() + seconds, on_progress)
    try:
        return judged(_readings(config, runner, _module(config)))
    except NoChoiceError as error:
        return [Result(START, node, None, Outcome.SKIPPED, str(error))]


def _module(config: GpuTestConfig) -> Module:
    if is_job_without_gpus(os.environ):
        raise NoChoiceError("this job has no GPU")
    try:
        is_paused = StateFolder(config.host.state_folder).pause_left() > 0
    except PlatformError:
        is_paused = False
    if is_paused:
        raise NoChoiceError("this host is paused for maintenance. Run `gpuvigil resume` first")
    if not (module := loaded_module(config.host.host_root)):
        raise NoChoiceError("the nvidia kernel module is not loaded")
    return module


def _readings(config: GpuTestConfig, runner: Runner, module: Module) -> Iterator[Reading]:
    quick = runner
    if config.level == "full":
        # A GPU that hangs must not use up the tools' time.
        seconds = min(runner.timeout, TIMEOUTS["quick"])
        quick = replace(runner, timeout=seconds, give_up=time.monotonic() + seconds)
    listing = list_gpus(quick, config.host.driver_root, module)
    yield from listing.results
    if not listing.nvml:
        return
    if not listing.gpus:
        raise NoChoiceError("NVML lists no GPU")
    asked = [it for each in config.gpus for it in each.split(",")]
    gpus = chosen(listing.gpus, asked, os.environ)
    yield from (_not_tested(it, runner.node) for it in gpus if it.why_not)
    readings = quick_test(quick, listing.nvml, idle := [it for it in gpus if not it.why_not])
    yield from readings
    failed = {it.gpu for it in readings if isinstance(it, Result) and it.outcome is Outcome.FAILED}
    if config.level == "full":
        yield from _with_tools(config, runner, module, [it for it in idle if it.uuid not in failed])


def _with_tools(
    config: GpuTestConfig, runner: Runner, module: Module, idle: Sequence[Gpu]
) -> Iterator[Reading]:
    for tool in (*TOOLS, None):
        # While a tool runs, a job can start and a GPU can be lost.
        now, indexes = (
            list_gpus(runner, config.host.driver_root, module),
            {it.name.index for it in idle},
        )
        yield from now.results
        own = [it for it in now.gpus if it.uuid in {each.uuid for each in idle}]
        own += [it for it in now.gpus if not it.uuid and it.name.index in indexes]
        yield from (
            _not_tested(it, runner.node) for it in own if it.is_lost or (tool and it.why_not)
        )
        idle = [it for it in own if now.nvml and not it.why_not]
        yield from run_tool(tool, runner, idle, len(now.gpus)) if tool else ()


def _not_tested(gpu: Gpu, node: str) -> Result:
    outcome = Outcome.FAILED if gpu.is_lost else Outcome.SKIPPED
    return Result(START, node, gpu.uuid or gpu.name.index, outcome, gpu.why_not, gpu.is_unreadable)
