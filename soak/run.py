"""Runs one soak: injects the faults, and meanwhile kills the watch and the API server."""

import asyncio
import json
import random
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime
from itertools import islice

from gpuvigil.sim.agent import serving
from soak import fleet
from soak.clock import Clock
from soak.kubelet import FleetKubelet
from soak.trial import Trial
from soak.truth import Case, Truth
from soak.watch import Watch


class Soak:
    """The seed decides which node gets which fault, and in what order. The timing can vary."""

    def __init__(self, plane, scale, deck, seed, log, watch_options=()):
        self.plane, self.scale = plane, scale
        self.clock, self.truth = Clock(), Truth(scale)
        self.done = Counter()
        self.times = defaultdict(list)
        self.repair_failed = 0
        self.seconds = 0.0
        self.disturbed_until = 0.0
        """When the watch was at work again after the last restart."""
        self._deck = deck
        self._random = random.Random(seed)
        self._log = log
        (policy := plane.folder / "soak-policy.json").write_text(json.dumps(scale.policy))
        acting = ["--kubeconfig", plane.kubeconfig, "--via=direct", f"--policy={policy}"]
        acting += ["--repair", "--quarantine", "--remediate"]
        self.watch = Watch([*acting, *scale.options, *watch_options], self.truth, self._note)

    def run(self):
        try:
            with FleetKubelet(self.plane, self.truth) as kubelet:
                nodes = [fleet.add_node(kubelet, number) for number in range(self.scale.nodes)]
                # On the loop that serves the simulated hosts, so changes to them need no lock.
                kubelet.run(self._with_fleet(kubelet, nodes), timeout=None)
        finally:
            self.watch.kill()

    async def _with_fleet(self, kubelet, nodes):
        async with serving([node.agent for node in nodes]), asyncio.TaskGroup() as tasks:
            await asyncio.to_thread(fleet.add_pods, kubelet, nodes)
            await self.watch.start()
            observers = [
                tasks.create_task(routine)
                for routine in (
                    self.watch.follow_events(),
                    self.watch.follow_reports(self.scale.interval),
                    fleet.follow_marks(self.plane, self.truth),
                    self._count_marks(),
                )
            ]
            await self._until_all_are_ok(nodes)
            began = time.monotonic()
            await self._inject(nodes)
            await self._until_all_are_ok(nodes)
            self.seconds = time.monotonic() - began
            for observer in observers:
                observer.cancel()
            self.watch.kill()

    async def _inject(self, nodes):
        disturbances = [self._kill_the_watch] * self.scale.kills
        disturbances += [self._restart_the_api_server] * self.scale.api_restarts
        self._random.shuffle(disturbances)
        turns = {node.host.name: asyncio.Lock() for node in nodes}
        places = asyncio.Semaphore(self.scale.at_once)

        async def try_out(node, gpu, fault):
            name, title = node.host.name, fault.__name__.replace("_", " ")
            async with turns[name], places:
                self._note(f"{name} begins: {title}")
                trial = Trial(self, node, gpu, title)
                await fault(trial)
                await trial.is_ok()
                self.truth.cases[name] = Case(f"after {title}")
                self.done[fault] += 1
                self._note(f"{name} is over it")

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._disturb(disturbances))
            deal = zip(self._shuffled(nodes), self._shuffled(self._deck), strict=True)
            for number, (node, fault) in enumerate(islice(deal, self.scale.faults)):
                # Each round takes the next GPU, since a third fault would need a `release`.
                gpu = node.host.gpus[number // len(nodes) % len(node.host.gpus)]
                tasks.create_task(try_out(node, gpu, fault))

    def _shuffled(self, items):
        """Yield faults for ever, each kind once before any is repeated."""
        while True:
            yield from self._random.sample(items, len(items))

    async def _disturb(self, disturbances):
        for number, disturbance in enumerate(disturbances, 1):
            due = self.scale.faults * number // (len(disturbances) + 1)
            await self.clock.until(lambda due=due: self.done.total() >= due, float("inf"))
            with self.clock.stopped():
                self.disturbed_until = float("inf")
                await disturbance()
                self.disturbed_until = time.monotonic() + self.scale.to_settle

    async def _kill_the_watch(self):
        self.watch.kill()
        self._note("the watch is killed")
        await self.watch.start()
        self.clock.watch_started = self.clock.now()

    async def _restart_the_api_server(self):
        self._note("the API server is killed")
        await asyncio.to_thread(self.plane.restart_api_server)
        self._note("the API server is back")

    async def _count_marks(self):
        while True:
            self.truth.count_marks(self.clock.now())
            self.truth.remediations.note_budgets(self.truth.marked, time.monotonic())
            await asyncio.sleep(0.05)

    async def _until_all_are_ok(self, nodes):
        since = time.monotonic()

        def all_are_ok():
            return all(self.watch.says_ok(node.host.name, since) for node in nodes)

        assert await self.clock.until(all_are_ok, self.scale.to_act), "a well fleet is not ok"

    def _note(self, text):
        print(f"{datetime.now(UTC):%T.%f}"[:-3], text, file=self._log, flush=True)
