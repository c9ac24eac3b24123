"""Simulated agents. They judge log lines with the real fault tracker."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress

import msgspec
from aiohttp import web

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
from gpuvigil.sim.gpu import SimGpu
from gpuvigil.sim.host import SimHost
from gpuvigil.sim.servers import serving_at

_POLICY = XidPolicy(catalogue())
_INTERVAL = 30.0


class SimAgent:
    """Call its methods on the loop that serves it."""

    def __init__(self, host: SimHost, clock: Callable[[], float] = time.time) -> None:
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
        self.sequence += 1
        self.news.set()
        self.news = asyncio.Event()

    def report(self, nonce: str) -> AgentReport:
        return AgentReport(
            SCHEMA,
            self.host.name,
            nonce,
            self.sequence,
            time.time(),
            self.tracker.boot,
            _INTERVAL,
            _INTERVAL,
            len(self.host.gpus),
            Driver(DriverState.READY if self.host.driver_up else DriverState.ABSENT),
            self._statuses(),
            tuple(self.tracker.faults.values()),
            tuple(self.tracker.gpu_events),
            tuple(self.tracker.unknowns),
        )

    def _statuses(self) -> tuple[GpuStatus, ...]:
        health = Health.RESPONDING if self.host.driver_up else Health.UNSEEN
        return tuple(
            GpuStatus(it.uuid, it.pci, health, it.index, it.model, recovery=0, monitored=True)
            for it in self.host.gpus
        )


def serving(agents: Sequence[SimAgent]) -> AbstractAsyncContextManager[None]:
    async def answer(agent: SimAgent, request: web.BaseRequest) -> web.Response:
        if request.path != PATH:
            return web.Response(status=404)
        if request.query.get("after") == str(agent.sequence):
            with suppress(TimeoutError):
                await asyncio.wait_for(agent.news.wait(), float(request.query["wait"]))
        return web.Response(body=msgspec.json.encode(agent.report(request.query.get("nonce", ""))))

    return serving_at(agents, answer)
