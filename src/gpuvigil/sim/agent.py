"""Simulated agents. They judge log lines with the real fault tracker, and run the real checks."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from zlib import crc32

import msgspec
from aiohttp import web

from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.checks.sample import NodeSample, Part
from gpuvigil.core.checks.signals import link_masks
from gpuvigil.core.checks.tracker import CheckTracker
from gpuvigil.core.health.fault_tracker import FaultTracker, PciDevice
from gpuvigil.core.health.xid_policy import XidPolicy
from gpuvigil.core.model.agent_report import (
    SCHEMA,
    AgentReport,
    Driver,
    DriverState,
    GpuStatus,
    Health,
)
from gpuvigil.formats.agent_report import PATH
from gpuvigil.formats.logs.kernel_log import LogReader
from gpuvigil.formats.logs.xids import catalogue
from gpuvigil.sim.gpu import NVLINKS, SimGpu
from gpuvigil.sim.host import SimHost
from gpuvigil.sim.servers import serving_at

_POLICY = XidPolicy(catalogue())
_INTERVAL = 30.0
_SAMPLES_TO_SETTLE = 4


class SimAgent:
    """Call its methods on the loop that serves it."""

    def __init__(
        self,
        host: SimHost,
        clock: Callable[[], float] = time.time,
        check_times: CheckTimes | None = None,
    ) -> None:
        """Without `check_times`, it is an agent that runs no checks."""
        self.checks = check_times and CheckTracker(check_times)
        self.host = host
        self._clock = clock
        self.address = ("127.0.0.1", 0)
        self.sequence = 0
        self.news = asyncio.Event()
        self.tracker = FaultTracker(_POLICY, patience=0)
        self.reboot()

    @property
    def url(self) -> str:
        return "http://{}:{}".format(*self.address)

    def log_xid(self, gpu: SimGpu, code: int, text: str = "Ch 00000008") -> str:
        """Log an XID, and return the line that the kernel would have written."""
        line = f"NVRM: Xid (PCI:{gpu.pci}): {code}, pid=4242, name=python3, {text}"
        for record in LogReader().feed(f"{line}\n".encode()):
            self.tracker.note_record(record, self._clock())
        self.sample()
        return line

    def reboot(self) -> None:
        self.tracker.note_driver(str(uuid.uuid4()), "")
        self.sample()

    def sample(self) -> None:
        """Poll the host again, and wake the long polls."""
        self.tracker.devices |= {gpu.pci: PciDevice(gpu.uuid) for gpu in self.host.gpus}
        for gpu in self._statuses():
            self.tracker.note_poll(gpu, now := self._clock(), now)
        if self.checks:
            self.checks.note(self._node_sample())
        self.sequence += 1
        self.news.set()
        self.news = asyncio.Event()

    def settle(self) -> None:
        """Sample as often as a check needs to believe a change."""
        for _ in range(_SAMPLES_TO_SETTLE):
            self.sample()

    def report(self, nonce: str) -> AgentReport:
        return AgentReport(
            SCHEMA,
            self.host.name,
            nonce,
            self.sequence,
            self._clock(),
            self.tracker.boot,
            _INTERVAL,
            _INTERVAL,
            len(self.host.gpus),
            Driver(DriverState.READY if self.host.driver_up else DriverState.ABSENT),
            self._statuses(),
            tuple(self.tracker.faults.values()),
            tuple(self.tracker.gpu_events),
            tuple(self.tracker.unknowns),
            checks=self.checks.report if self.checks else None,
            kernel_lines=tuple(self.tracker.kernel_lines),
        )

    def _node_sample(self) -> NodeSample:
        host = self.host
        ports = (
            Part(f"{nic}/1", f"{nic} port 1", f"{nic}/1", "MT4129", {**it})
            for nic, it in host.ports.items()
        )
        return NodeSample(
            self._clock(),
            tuple(_part(gpu, self.sequence) for gpu in host.gpus if host.driver_up),
            len(host.gpus),
            ports=tuple(ports),
            boot=self.tracker.boot,
        )

    def _statuses(self) -> tuple[GpuStatus, ...]:
        health = Health.RESPONDING if self.host.driver_up else Health.UNSEEN
        return tuple(
            GpuStatus(
                it.uuid,
                it.pci,
                health,
                it.index,
                it.model,
                recovery=0,
                monitored=True,
                serial=f"165{crc32(it.uuid.encode()):010}",
            )
            for it in self.host.gpus
        )


def _part(gpu: SimGpu, collection: int) -> Part:
    values = replace(gpu, has_check_fields=True).read(collection)
    values |= link_masks({link: 1 - (gpu.links_down >> link & 1) for link in range(NVLINKS)})
    return Part(gpu.uuid, str(gpu.index), gpu.pci, gpu.model, values, gpu.mig_instances > 0)


def serving(agents: Sequence[SimAgent]) -> AbstractAsyncContextManager[None]:
    async def answer(agent: SimAgent, request: web.BaseRequest) -> web.Response:
        if request.path != PATH:
            return web.Response(status=404)
        if request.query.get("after") == str(agent.sequence):
            with suppress(TimeoutError):
                async with asyncio.timeout(float(request.query["wait"])):
                    await agent.news.wait()
        return web.Response(body=msgspec.json.encode(agent.report(request.query.get("nonce", ""))))

    return serving_at(agents, answer)
