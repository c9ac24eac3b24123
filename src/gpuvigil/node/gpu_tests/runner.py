"""Runs the child processes of `gpuvigil test`, and turns their messages into results."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.gpu_tests.cuda_errors import FABRIC_NOT_READY, FAILURES, SETTINGS, UNKNOWN_ERROR
from gpuvigil.core.gpu_tests.result import Outcome, Result, unfinished
from gpuvigil.core.text import clipped, span
from gpuvigil.node import children
from gpuvigil.node.driver import uptime
from gpuvigil.node.gpu_tests.messages import CudaRefused, Done, Message, Step

_SURELY_HUNG = 60.0


@dataclass
class Child:
    module: str
    arguments: Sequence[str]
    step: Step
    """What its first message is about, if that is no Step."""
    variables: Mapping[str, str] = field(default_factory=dict)
    messages: list[tuple[Step, Message]] = field(default_factory=list)
    other_output: str = ""
    _unread: bytes = b""
    _in_driver_since: float | None = None

    def feed(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in filter(None, lines):
            try:
                message: Message = msgspec.json.decode(line, type=Message)
            except (msgspec.DecodeError, UnicodeError):
                self.other_output = line.decode(errors="replace")
                continue
            if isinstance(message, Step):
                self.step, self._in_driver_since = message, time.monotonic()
            else:
                self.messages.append((self.step, message))

    @property
    def silence(self) -> float:
        return 0 if self._in_driver_since is None else time.monotonic() - self._in_driver_since


@dataclass(frozen=True)
class Runner:
    node: str
    host_root: Path
    timeout: float
    give_up: float
    """On the monotonic clock."""
    on_progress: Callable[[str], None]

    def run(self, jobs: Sequence[Child]) -> list[Result]:
        """Run them at the same time. Their other messages stay in each Child."""
        left = min(self.give_up - time.monotonic(), children.LONGEST_DEADLINE)
        if left <= 0:
            why = "no time was left for it"
            return [unfinished(it.step.test, self.node, why, it.step.gpu) for it in jobs]
        with ExitStack() as running:
            started = {}
            for job in jobs:
                # Without -P, a file in the working directory could replace a module.
                program = sys.executable, "-P", "-m", f"{__package__}.{job.module}"
                process = children.start([*program, str(left), *job.arguments], job.variables)
                running.callback(children.end, process)
                started[process] = job
            for process, data in children.outputs([*started], left):
                started[process].feed(data)
                self.on_progress(started[process].step.doing)
            return [it for each, job in started.items() for it in self._results(job, each.poll())]

    def _results(self, job: Child, status: int | None) -> Iterator[Result]:
        for step, message in job.messages:
            if isinstance(message, Done):
                yield Result(step.test, self.node, step.gpu, message.outcome, message.evidence)
            elif isinstance(message, CudaRefused):
                yield self._refused(step, message)
        step = job.step
        if status is None and time.monotonic() >= self.give_up:
            # A run that was merely given too little time is no failure of the GPU.
            if job.silence >= min(self.timeout / 2, _SURELY_HUNG):
                why = f"the driver has not answered for {span(job.silence)}, while {step.doing}"
                yield Result(step.test, self.node, step.gpu, Outcome.FAILED, why)
            else:
                why = f"the time ran out while {step.doing}. Give a longer --timeout"
                yield unfinished(step.test, self.node, why, step.gpu)
        elif status:
            why = f"its process ended with {status} while {step.doing}: {clipped(job.other_output)}"
            yield unfinished(step.test, self.node, why.removesuffix(": "), step.gpu)

    def _refused(self, step: Step, error: CudaRefused) -> Result:
        outcome, evidence = Outcome.SKIPPED, error.text
        up = uptime(self.host_root)
        if error.code == FABRIC_NOT_READY and up is not None and up < CheckTimes().link_grace:
            why = f"{evidence}. The node booted {span(up)} ago, so its fabric may still be starting"
            return unfinished(step.test, self.node, why, step.gpu)
        if failure := FAILURES.get(error.code):
            outcome, evidence = Outcome.FAILED, f"{evidence}. {failure.advice}"
        elif error.code == UNKNOWN_ERROR:
            if os.access(self.host_root / "dev/nvidia-uvm", os.R_OK | os.W_OK):
                outcome, evidence = Outcome.FAILED, f"{evidence}. Look for an XID in `dmesg`"
            else:
                evidence += ". /dev/nvidia-uvm is missing, or we have no permission to open it"
        elif error.code not in SETTINGS:
            return unfinished(step.test, self.node, evidence, step.gpu)
        return Result(step.test, self.node, step.gpu, outcome, evidence)
