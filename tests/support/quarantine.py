"""The real watch, fault book and quarantiner on a simulated fleet, by a virtual clock."""

import asyncio
from asyncio import sleep
from contextlib import asynccontextmanager, suppress

from gpuvigil.controllers.quarantine import Quarantiner
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.agent_report import Silence, Witness
from gpuvigil.core.monitoring.detection import Policy
from gpuvigil.core.remediation.quarantine import Terms
from gpuvigil.fleet.watch import Settings, Watch
from gpuvigil.formats.metrics.page import read_page
from gpuvigil.sim.agent import SimAgent
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.host import SimHost
from gpuvigil.sim.isolator import SimMarker
from gpuvigil.sim.platform import SimPlatform
from gpuvigil.storage.ledger_client import Keeper, steady_clock
from tests.support.simulation import Date, Store, now, release_at

HOLD = 300


class Fleet(SimPlatform):
    def __init__(self, size=1, agents=True):
        hosts = [SimHost(f"n{n}", gpus_of(f"n{n}", 2), 30) for n in range(size)]
        super().__init__(
            hosts, None, 2, agents={it.name: SimAgent(it, now) for it in hosts if agents}
        )
        for host in hosts:
            host.boot()
        self.silent, self.events, self.date = set(), [], Date()
        self.store, self.marker = Store(), SimMarker(self.by_name)

    async def scrape(self, node):
        return read_page(self.by_name[node.name].exporter.page(now()))

    async def inquire(self, _node):
        return None

    async def hear(self, node, _agent, news=None):
        agent = self.agents[node.name]
        if news and news.after == agent.sequence:
            with suppress(TimeoutError):
                await asyncio.wait_for(agent.news.wait(), news.wait)
        return Silence("gone") if node.name in self.silent else Witness(agent.report(""), True)

    def xid(self, code, node="n0", gpu=0):
        self.agents[node].log_xid(self.by_name[node].gpus[gpu], code)

    def marked(self):
        return sorted(self.marker.marks())

    def said(self, kind):
        return [event for event in self.events if event.event == kind]

    async def release(self, node="n0", gpu=None, ahead=0):
        await release_at(now() + ahead, self.store, self.marker, node, gpu)

    @asynccontextmanager
    async def watched(self, acting=True, percent=10):
        emit, keeper = self.events.append, Keeper(self.store, steady_clock(self.date, now))
        self.watch = Watch(self, Policy(), Settings(hold=HOLD), emit, keeper.clock)
        with suppress(PlatformError):
            self.watch.adopt(await keeper.read())
        acts = (self.marker, self.store) if acting else None
        async with asyncio.TaskGroup() as tasks:
            loops = (
                self.watch.run(),
                Quarantiner(self.watch, keeper, emit, Terms(HOLD, percent), acts).run(15),
            )
            running = [tasks.create_task(loop) for loop in loops]
            await sleep(60)
            yield
            for task in running:
                task.cancel()
