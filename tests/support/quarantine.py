"""The real watch, fault tracker and quarantine controller on a simulated fleet and clock."""

import asyncio
from asyncio import sleep
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from gpuvigil.config.fleet import Config
from gpuvigil.config.policy import PolicyConfig
from gpuvigil.controllers.quarantine import QuarantineController
from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.agent_report import AgentUnreachable, ReceivedReport
from gpuvigil.core.remediation.quarantine import QuarantineConfig
from gpuvigil.fleet.link_memory import LinkMemory
from gpuvigil.fleet.watch import Watch
from gpuvigil.formats.metrics.page import read_page
from gpuvigil.sim.agent import SimAgent
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.host import SimHost
from gpuvigil.sim.isolator import SimIsolator
from gpuvigil.sim.platform import SimPlatform
from gpuvigil.storage.ledger_client import LedgerClient, steady_clock
from gpuvigil.storage.ledger_json import read_ledger
from tests.support.simulation import Date, Store, now, release_at

HOLD = 300


class Fleet(SimPlatform):
    def __init__(self, size=1, agents=True, checks=False):
        hosts = [SimHost(f"n{n}", gpus_of(f"n{n}", 2), 30) for n in range(size)]
        for host in hosts if checks else ():
            host.gpus = [replace(gpu, has_check_fields=True) for gpu in host.gpus]
            host.add_ports(2)
        times = CheckTimes() if checks else None
        super().__init__(
            hosts, None, 2, agents={it.name: SimAgent(it, now, times) for it in hosts if agents}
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
                async with asyncio.timeout(news.wait):
                    await agent.news.wait()
        return (
            AgentUnreachable("gone")
            if node.name in self.silent
            else ReceivedReport(agent.report(""), True)
        )

    async def _sample(self):
        while checking := [it for it in self.agents.values() if it.checks]:
            await sleep(30)
            for agent in checking:
                agent.sample()

    async def keep_ledger(self):
        """Store what the watch has learnt, as its repair controller does."""
        await LedgerClient(self.store, steady_clock(self.date, now)).change(
            lambda ledger: self.watch.ledger_sync.updated(self.watch.nodes.states, ledger)
        )
        self.watch.ledger_sync.adopt(read_ledger(self.store.text))

    def checks(self, node="n0"):
        return [it.check for it in self.watch.nodes.states[node].judgement.found]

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
            links = LinkMemory(self.watch.nodes, self.store)
            await self.watch.nodes.take_inventory()
            await links.sync(may_write=False)
            loops += (links.run(15, lambda: acting), self._sample())
            running = [tasks.create_task(loop) for loop in loops]
            await sleep(60)
            yield
            for task in running:
                task.cancel()
