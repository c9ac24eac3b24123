"""The tests of a GPU's arithmetic, its memory and its copies. They run in a child process."""

import os
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import permutations

from gpuvigil.core.gpu_tests.collectives import size_text
from gpuvigil.core.gpu_tests.copies import HOST
from gpuvigil.core.gpu_tests.result import Outcome
from gpuvigil.core.text import counted
from gpuvigil.node.gpu_tests.cuda import OUT_OF_MEMORY, CudaError, Device
from gpuvigil.node.gpu_tests.kernels import BLOCKS, THREADS, expected_words, pattern
from gpuvigil.node.gpu_tests.messages import CudaRefused, Done, Speed, Step, send

# Each bit is 0 under one key of a pair, and 1 under the other.
_KEYS = (0, 0xFFFFFFFF, 0x55555555, 0xAAAAAAAA)
_LEAST_MEMORY, _COPY = 8 << 20, 256 << 20
_SHARE_OF_FREE = 0.9


@dataclass(frozen=True)
class _Buffer:
    gpu: str
    device: Device
    address: int
    size: int


@contextmanager
def _step(test: str, gpu: str, doing: str) -> Iterator[None]:
    send(Step(test, gpu, doing))
    try:
        yield
    except CudaError as error:
        send(CudaRefused(error.code, str(error)))


def exercise_gpu(gpu: str) -> None:
    with _step("start", gpu, "starting CUDA"):
        device = Device(gpu)
        with _step("compute", gpu, "running a kernel"):
            send(_compute(device))
        with _step("memory", gpu, "allocating memory"):
            send(_memory(device, gpu))


def _compute(device: Device) -> Done:
    words = BLOCKS * THREADS
    address = device.allocate(4 * words)
    device.set_words(address, 0, words)
    device.compute(address)
    found, expected = device.read_words(address, words), expected_words() * BLOCKS
    if found == expected:
        return Done(Outcome.PASSED, f"{words:,} results of a kernel are right")
    wrong = sum(map(int.__ne__, found, expected))
    return Done(Outcome.FAILED, f"{wrong:,} of {words:,} results of a kernel are wrong")


def _memory(device: Device, gpu: str) -> Done:
    size = int(device.free_bytes() * _SHARE_OF_FREE) >> 20 << 20
    while size >= _LEAST_MEMORY:
        try:
            return _patterns(_Buffer(gpu, device, device.allocate(size), size))
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
        size = size >> 21 << 20
    return Done(Outcome.SKIPPED, "it has no free memory to test")


def _patterns(it: _Buffer) -> Done:
    for key in _KEYS:
        send(Step("memory", it.gpu, f"writing and reading {size_text(it.size)}"))
        it.device.fill(it.address, it.size, key)
        if wrong := it.device.wrong_words(it.address, it.size, key):
            evidence = f"{counted(wrong, 'word')} of {size_text(it.size)} came back changed"
            return Done(Outcome.FAILED, evidence)
    # A kernel that does not run also counts no wrong word.
    last = it.size // 4 - 1
    it.device.set_words(it.address + 4 * last, pattern(last, _KEYS[-1]) ^ 1, 1)
    if (found := it.device.wrong_words(it.address, it.size, _KEYS[-1])) != 1:
        return Done(Outcome.FAILED, f"we changed 1 word on purpose, and the GPU found {found:,}")
    return Done(Outcome.PASSED, f"{size_text(it.size)} kept {len(_KEYS)} patterns")


def exercise_copies(cpus_by_gpu: Mapping[str, Set[int]]) -> None:
    """One copy runs at a time, because GPUs can share a PCIe link."""
    buffers, allowed = [], os.sched_getaffinity(0)
    for gpu, cpus in cpus_by_gpu.items():
        with _step("copy-to-host", gpu, "allocating memory"):
            # Memory comes from the socket that we run on, and another socket's is slower.
            with suppress(OSError):
                os.sched_setaffinity(0, allowed & cpus or allowed)
            device = Device(gpu)
            size = max(1 << 20, min(_COPY, device.free_bytes() >> 22 << 20))
            if _copy_with_host(buffer := _Buffer(gpu, device, device.allocate(size), size)):
                buffers.append(buffer)
    for source, target in permutations(buffers, 2):
        with _step("copy-to-peer", source.gpu, f"copying to {target.gpu}"):
            if source.device.connect(target.device) and target.device.connect(source.device):
                _copy_to_peer(source, target)


def _copy_with_host(it: _Buffer) -> bool:
    device, host = it.device, it.device.allocate_on_host(it.size)
    device.fill(it.address, it.size, _KEYS[0])
    send(Step("copy-to-host", it.gpu, "copying to the host"))
    send(Speed(it.gpu, HOST, it.size / 1e9 / device.seconds_to_host(host, it.address, it.size)))
    send(Step("copy-from-host", it.gpu, "copying from the host"))
    device.fill(it.address, it.size, _KEYS[1])
    seconds = device.seconds_from_host(it.address, host, it.size)
    if wrong := device.wrong_words(it.address, it.size, _KEYS[0]):
        send(Done(Outcome.FAILED, f"a copy to the host and back changed {counted(wrong, 'word')}"))
    else:
        send(Speed(HOST, it.gpu, it.size / 1e9 / seconds))
    return not wrong


def _copy_to_peer(source: _Buffer, target: _Buffer) -> None:
    size = min(source.size, target.size)
    source.device.fill(source.address, size, _KEYS[0])
    target.device.fill(target.address, size, _KEYS[1])
    seconds = source.device.seconds_to_peer(target.device, target.address, source.address, size)
    if wrong := target.device.wrong_words(target.address, size, _KEYS[0]):
        send(Done(Outcome.FAILED, f"a copy to {target.gpu} changed {counted(wrong, 'word')}"))
    else:
        send(Speed(source.gpu, target.gpu, size / 1e9 / seconds))
