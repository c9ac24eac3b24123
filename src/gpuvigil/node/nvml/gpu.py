"""Reads one GPU through NVML. It keeps unsupported fields, failed fields and a lost GPU apart."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import pynvml
from msgspec.structs import replace

from gpuvigil.core.model.agent_report import Health
from gpuvigil.core.monitoring.value_ranges import is_possible
from gpuvigil.node.nvml.calls import COMPOSED, field_values, if_supported, sums_of_links
from gpuvigil.node.nvml.conversions import CONVERSIONS
from gpuvigil.node.nvml.messages import Identity, Instance, Reading, Shares, Source, Values
from gpuvigil.node.nvml.rates import Profiler, Traffic
from gpuvigil.node.nvml.session import ENDS_THE_SESSION, UNSUPPORTED, described
from gpuvigil.node.nvml.shares import read_shares

_TRAFFIC_FIELDS = (
    pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
    pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
)
_ALL_LINKS = 0xFFFFFFFF
_ABOUT_THE_SYSTEM = ("nvmlSystem", "nvmlDeviceGetCount")


class GpuReader:
    """It raises only errors that end the NVML session."""

    def __init__(self, index: int, sources: Sequence[Source], shares_from: str | None) -> None:
        self.handle: Any = None
        self.identity: Identity | None = None
        self._index = index
        self._sources = sources
        self._shares_from = shares_from
        self._has_gpm = None if any(it.function == "gpm" for it in sources) else False
        """None until NVML has answered."""
        self._profilers: dict[int | None, Profiler] = {}
        self._traffic = Traffic()
        self._failed: dict[str, int] = {}

    def prime(self) -> None:
        """Take the first of the two samples of each rate, so that all GPUs share one wait."""
        with suppress(pynvml.NVMLError):
            self._open()
            self._read(self.handle, None, [it for it in self._sources if it.function == "nvlink"])
            if self._has_gpm:
                self._failed.clear()
                for instance in (*(it[0] for it in self._mig_devices()), None):
                    self._profiler(instance).prime()

    def read(self) -> Reading:
        began, self._failed = time.monotonic(), {}
        try:
            self._open()
            values = self._read(self.handle, None, self._sources)
            instances = self._optional("MIG", self._instances) or ()
            shares = {} if instances else self._shares(self.handle, is_instance=False)
        except pynvml.NVMLError as error:
            if error.value in ENDS_THE_SESSION:
                raise
            return self._failed_reading(error.value, began)
        own = [it for it in self._sources if _is_about_the_gpu(it) and not it.for_checks]
        answering = {source.function for source in own if source.field in values}
        failing = {source.function for source in own if source.field in self._failed} - answering
        # With an invalid handle, every call fails as unsupported.
        if len(failing) >= len(answering):
            code = next(iter(self._failed.values()), pynvml.NVML_ERROR_NOT_SUPPORTED)
            return self._failed_reading(code, began)
        return Reading(
            self._index,
            Health.RESPONDING,
            began,
            self.identity,
            values=values,
            failed=self._failed,
            instances=instances,
            shares=shares,
        )

    def _failed_reading(self, code: int, began: float) -> Reading:
        health = Health.LOST if code == pynvml.NVML_ERROR_GPU_IS_LOST else Health.FAILED
        needs_reset = code == pynvml.NVML_ERROR_RESET_REQUIRED
        detail = f"NVML says {described(code)}"
        return Reading(self._index, health, began, self.identity, detail, needs_reset=needs_reset)

    def _open(self) -> None:
        """Get the GPU's handle and identity. Parts that failed before are asked for again."""
        if not self.identity:
            self.handle = pynvml.nvmlDeviceGetHandleByIndex(self._index)
            self.identity = Identity(pynvml.nvmlDeviceGetUUID(self.handle), "", "", None)
            # Only the history needs it, so no error counts against the GPU.
            with suppress(pynvml.NVMLError):
                serial = pynvml.nvmlDeviceGetSerial(self.handle)
                self.identity = replace(self.identity, serial=serial)
        handle, known = self.handle, self.identity
        if not known.bus_id and (pci := self._optional("PCI", pynvml.nvmlDeviceGetPciInfo, handle)):
            known = replace(known, bus_id=pci.busId)
        if not known.model:
            model = self._optional("name", pynvml.nvmlDeviceGetName, handle)
            known = replace(known, model=model or "")
        if known.minor is None:
            minor = self._optional("minor", pynvml.nvmlDeviceGetMinorNumber, handle)
            known = replace(known, minor=minor)
        self.identity = known
        if self._has_gpm is None:
            support = self._optional("GPM", pynvml.nvmlGpmQueryDeviceSupport, handle)
            if "GPM" not in self._failed:
                self._has_gpm = bool(support and support.isSupportedDevice)

    def _optional(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function, and return None if it fails. The GPU's other values are still useful."""
        try:
            return function(*arguments)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_RESET_REQUIRED:
                raise
            self._note_failure(name, error.value)
            return None

    def _shares(self, handle: Any, is_instance: bool) -> Shares:
        if self._shares_from is None:
            return {}
        root = Path(self._shares_from)
        return self._optional("processes", read_shares, handle, root, is_instance) or {}

    def _read(self, handle: Any, instance: int | None, sources: Sequence[Source]) -> Values:
        """Read the fields. Each NVML function is called once, however many fields it gives."""
        answers: dict[tuple[str, int | None], Any] = {}
        values: Values = {}
        for source in sources:
            key = source.function, source.argument
            if key not in answers:
                answers |= self._ask(handle, instance, source, sources)
            answer = answers[key]
            if isinstance(answer, pynvml.NVMLError):
                if not (source.for_checks and answer.value == pynvml.NVML_ERROR_NO_PERMISSION):
                    self._note_failure(source.field, answer.value)
            elif (value := _converted(source, answer)) is not None and (
                isinstance(value, str) or is_possible(source.field, value)
            ):
                values[source.field] = value
        return values

    def _ask(
        self, handle: Any, instance: int | None, source: Source, sources: Sequence[Source]
    ) -> dict[tuple[str, int | None], Any]:
        function = source.function
        batched = function in ("field", "all-links", "each-link", "gpm")
        asked = [it for it in sources if it.function == function] if batched else [source]
        arguments = [it.argument or 0 for it in asked]
        try:
            if function == "field":
                results = field_values(handle, [(field, 0) for field in arguments])
            elif function == "all-links":
                results = field_values(handle, [(field, _ALL_LINKS) for field in arguments])
            elif function == "each-link":
                results = sums_of_links(handle, arguments)
            elif function == "gpm":
                results = self._profile(instance, arguments)
            else:
                results = [self._call(handle, source)]
        except pynvml.NVMLError as error:
            results = [error.with_traceback(None)] * len(asked)
        return {(function, it.argument): result for it, result in zip(asked, results, strict=True)}

    def _call(self, handle: Any, source: Source) -> Any:
        if source.function == "nvlink":
            counters = field_values(handle, [*product(_TRAFFIC_FIELDS, [source.argument or 0])])
            error = next((it for it in counters if isinstance(it, Exception)), None)
            return error or self._traffic.rate(source.argument or 0, sum(counters))
        if source.function in COMPOSED:
            return COMPOSED[source.function](handle)
        function = getattr(pynvml, source.function, None)
        if function is None:
            return None
        if not _is_about_the_gpu(source):
            return function()
        return function(handle) if source.argument is None else function(handle, source.argument)

    def _note_failure(self, field: str, code: int) -> None:
        if code == pynvml.NVML_ERROR_GPU_IS_LOST or code in ENDS_THE_SESSION:
            raise pynvml.NVMLError(code)
        if code not in UNSUPPORTED:
            self._failed[field] = code

    def _profile(self, instance: int | None, metrics: Sequence[int]) -> list[Any]:
        results = self._profiler(instance).read(metrics) if self._has_gpm else {}
        return [results.get(metric) for metric in metrics]

    def _profiler(self, instance: int | None) -> Profiler:
        if instance not in self._profilers:
            self._profilers[instance] = Profiler(self.handle, instance)
        return self._profilers[instance]

    def _instances(self) -> tuple[Instance, ...]:
        sources = [source for source in self._sources if source.per_instance]
        found: dict[int, Instance] = {}
        for instance, handle in self._mig_devices():
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            if known := found.get(instance):
                # The shares of several compute instances in one GPU instance are not added up.
                found[instance] = replace(known, uuids=(*known.uuids, uuid), shares={})
                continue
            # A name ends in "MIG 3g.40gb", or for a part of that, in "MIG 1c.3g.40gb".
            profile = pynvml.nvmlDeviceGetName(handle).rpartition(" MIG ")[2].rpartition("c.")[2]
            values = self._read(handle, instance, sources)
            shares = self._shares(handle, is_instance=True)
            found[instance] = Instance(instance, profile, (uuid,), values, shares)
        for gone in self._profilers.keys() - found.keys() - {None}:
            self._profilers.pop(gone).close()
        return tuple(found.values())

    def _mig_devices(self) -> Iterator[tuple[int, Any]]:
        mode = if_supported(pynvml.nvmlDeviceGetMigMode, self.handle)
        if not mode or not mode[0]:
            return
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(self.handle)):
            # An empty slot is NotFound, and an instance can be hidden from an unprivileged user.
            with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
                handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(self.handle, slot)
                yield pynvml.nvmlDeviceGetGpuInstanceId(handle), handle


def _is_about_the_gpu(source: Source) -> bool:
    return not source.function.startswith(_ABOUT_THE_SYSTEM)


def _converted(source: Source, answer: Any) -> int | float | str | None:
    if answer is not None and source.member:
        member = source.member
        answer = answer[int(member)] if member.isdecimal() else getattr(answer, member, None)
    return None if answer is None else CONVERSIONS[source.conversion](answer)
