"""The real watch, fault tracker and quarantine controller on a simulated fleet and clock."""

import asyncio
from asyncio import sleep
from contextlib import asynccontextmanager, suppress

from gpuvigil.config.fleet import Config
from gpuvigil.config.policy import PolicyConfig
from gpuvigil.controllers.quarantine import QuarantineController
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.remediation.quarantine import QuarantineConfig
from gpuvigil.fleet.watch import Watch
from gpuvigil.formats.metrics.page import read_page
from gpuvigil.sim.agent import SimAgent
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.host import SimHost
from gpuvigil.sim.isolator import SimIsolator
from gpuvigil.sim.platform import SimPlatform
from gpuvigil.storage.ledger_client import LedgerClient, steady_clock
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
        self.store, self.isolator = Store(), SimIsolator(self.by_name)

    async def scrape(self, node):
        return read_page(self.by_name[node.name].exporter.page(now()))

    async def collect_diagnostics(self, _node):
        return None

    async def fetch_report(self, node, _agent, news=None):
        agent = self.agents[node.name]
        if news and news.after == agent.sequence:
            with suppress(TimeoutError):
                await asyncio.wait_for(agent.news.wait(), news.wait)
        return (
            AgentUnreachable("gone")
            if node.name in self.silent
            else ReceivedReport(agent.report(""), True)
        )

    def xid(self, code, node="n0", gpu=0):
        self.agents[node].log_xid(self.by_name[node].gpus[gpu], code)

    def marked(self):
        return sorted(self.isolator.marks())

    def said(self, kind):
        return [event for event in self.events if event.event == kind]

    async def release(self, node="n0", gpu=None, ahead=0):
        await release_at(now() + ahead, self.store, self.isolator, node, gpu)

    @asynccontextmanager
    async def watched(self, acting=True, percent=None, policy=None):
        emit, ledger_client = (
            self.events.append,
            LedgerClient(self.store, steady_clock(self.date, now)),
        )
        self.watch = Watch(
            self,
            Config(
                quarantine=QuarantineConfig(HOLD),
                policy=PolicyConfig(policy, max_quarantine_percent=percent),
            ),
            emit,
            ledger_client.clock,
        )
        with suppress(PlatformError):
            self.watch.ledger_sync.adopt(await ledger_client.read())
        acts = (self.isolator, self.store) if acting else None
        async with asyncio.TaskGroup() as tasks:
            loops = (
                self.watch.scheduler.run(),
                QuarantineController(
                    self.watch, ledger_client, emit, QuarantineConfig(HOLD), acts
                ).run(15),
            )
            running = [tasks.create_task(loop) for loop in loops]
            await sleep(60)
            yield
            for task in running:
                task.cancel()
