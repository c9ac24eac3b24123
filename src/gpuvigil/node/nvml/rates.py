"""Reads the fields that need two samples: GPM profiling and NVLink traffic."""

import time
from collections.abc import Sequence
from typing import Any

import pynvml

SHORTEST_SPAN = 0.11
"""GPM wants its two samples more than 100 ms apart."""


class Profiler:
    """The GPM samples of one GPU or GPU instance. Methods raise NVMLError."""

    def __init__(self, handle: Any, instance: int | None) -> None:
        self._handle, self._instance = handle, instance
        self._samples = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
        self._taken_at: float | None = None

    def prime(self) -> None:
        if self._taken_at is None:
            self._take()

    def read(self, metrics: Sequence[int]) -> dict[int, float | Exception]:
        self.prime()
        time.sleep(max(0, (self._taken_at or 0) + SHORTEST_SPAN - time.monotonic()))
        self._take()
        request = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, len(metrics))
        request.sample1, request.sample2 = self._samples
        results = request.metrics[: len(metrics)]
        for result, metric in zip(results, metrics, strict=True):
            result.metricId = metric
        pynvml.nvmlGpmMetricsGet(request)
        return {
            it.metricId: pynvml.NVMLError(it.nvmlReturn) if it.nvmlReturn else it.value
            for it in results
        }

    def close(self) -> None:
        for sample in self._samples:
            pynvml.nvmlGpmSampleFree(sample)

    def _take(self) -> None:
        self._samples.reverse()
        self._taken_at = None
        if self._instance is None:
            pynvml.nvmlGpmSampleGet(self._handle, self._samples[1])
        else:
            pynvml.nvmlGpmMigSampleGet(self._handle, self._instance, self._samples[1])
        self._taken_at = time.monotonic()


class Traffic:
    """The NVLink traffic of one GPU."""

    def __init__(self) -> None:
        self._before: dict[int, tuple[float, float]] = {}

    def rate(self, link: int, kibibytes: float) -> int:
        """Return the rate in DCGM's unit, which is about MB/s. As in DCGM, the first is 0."""
        now = time.monotonic()
        then, before = self._before.get(link, (now, kibibytes))
        self._before[link] = now, kibibytes
        return int(max(0, kibibytes - before) / (now - then) / 1000) if now > then else 0
