"""What the child processes of `gpuvigil test` tell their parent, as lines of JSON."""

import os
import signal

import msgspec
from msgspec import Struct

from gpuvigil.core.gpu_tests.choice import Gpu
from gpuvigil.core.gpu_tests.result import Outcome


class Step(Struct, frozen=True, tag=True):
    """The next call into the driver. Whatever follows is about this test and GPU."""

    test: str
    gpu: str | None
    doing: str


class Done(Struct, frozen=True, tag=True):
    outcome: Outcome
    evidence: str


class CudaRefused(Struct, frozen=True, tag=True):
    code: int
    text: str


class Speed(Struct, frozen=True, tag=True):
    source: str
    target: str
    gb_per_second: float


class Listed(Struct, frozen=True, tag=True):
    gpu: Gpu


class Library(Struct, frozen=True, tag=True):
    """The NVML that works. The right libcuda is beside it."""

    path: str


Message = Step | Done | CudaRefused | Speed | Listed | Library


def send(message: Message) -> None:
    os.write(1, b"\n" + msgspec.json.encode(message) + b"\n")


def end_after(seconds: str) -> None:
    """End this process even if its parent is killed while the driver does not return."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.alarm(int(float(seconds)) + 5)
