"""One fault on one node: what the watch may do, and what it must do."""

import asyncio
import time
from contextlib import asynccontextmanager
from copy import deepcopy

from gpuvigil.core.model.findings import Code, Kind
from soak.api import insist
from soak.breaches import Breach
from soak.fleet import WORK_PODS, work_pod
from soak.remediations import Way
from soak.scale import ATTEMPTS_PER_NODE
from soak.truth import Case


class Trial:
    def __init__(self, soak, node, gpu, name):
        self.host, self.agent, self.gpu = node.host, node.agent, gpu
        self.scale = soak.scale
        self._soak, self._clock, self._truth = soak, soak.clock, soak.truth
        self._node, self._name = node, node.host.name
        self._case = soak.truth.cases[self._name] = Case(name)

    async def is_found(self, code):
        """Call it as the fault begins."""
        began, is_gpu = time.monotonic(), code.kind is Kind.GPU
        promised = self.scale.to_find_a_gpu_fault if is_gpu else self.scale.to_find_darkness
        self._case.kinds.add(code.kind)
        if await self._clock.until(lambda: code in self._case.raised, promised, anew=True):
            self._took(f"find a {code.kind} fault", began)
            if is_gpu or self.host.exporter.gpus != self.host.gpus:
                self._case.known_since = time.monotonic()
        else:
            self._truth.breach(Breach.MISSED, self._name, f"no {code} within {promised:g}s")

    async def is_repaired(self, code, *attempts):
        """Each attempt lists the roles that it restarts.

        A node whose budget ends first stays broken.
        """
        began, left = time.monotonic(), ATTEMPTS_PER_NODE - self._truth.attempts[self._name]
        self._case.restarts_due.extend(role for roles in attempts[:left] for role in roles)
        await self.is_found(code)
        await self._demand("the restarts", lambda: not self._case.restarts_due)
        await self._demand("a new exporter", lambda: self._name not in self._truth.in_repair)
        if self.host.exporter.gpus == self.host.gpus:
            await self.is_ok()
            self._took("repair, until it is reported ok", began)
        else:
            self._soak.repair_failed += 1
            await self.linger()
            await self.mend()

    @asynccontextmanager
    async def quarantined(self):
        """The mark must stay throughout the block. Then the reboot that the watch asks for ends."""
        began, case, marks = time.monotonic(), self._case, self._truth.marks[self._name]
        self._expect_a_remediation()
        await self.is_found(Code.XID)
        await self._demand("the mark", lambda: case.mark in marks)
        self._took("mark", began)
        yield
        await self._reboot()
        case.may_lift_at, case.known_since = time.monotonic() + self.scale.hold, None
        self.host.boot()
        ours = await self._is_back()
        self._took("return to service", began)
        if self._soak.disturbed_until > began:
            self._soak.times["return: our share, with a restart"].append(ours)
        else:
            self._soak.times["return: our share"].append(ours)
            if ours > self.scale.our_share:
                self._truth.breach(Breach.SLOW, self._name, f"{ours:.1f}s were ours")
        await self.is_ok()

    async def sample(self, minutes, change=lambda _: None):
        """Let the agent sample for minutes of its own clock. `change` gets each sample's number."""
        for number in range(round(2 * minutes)):
            change(number)
            self.agent.sample()
            await asyncio.sleep(0)

    @asynccontextmanager
    async def with_hardware(self):
        """The block changes the node's GPUs and ports. Afterwards they are healthy again."""
        host = self.host
        ports, gpus = deepcopy(host.ports), [vars(gpu).copy() for gpu in host.gpus]
        await self.sample(11)  # Links have trained since any earlier reboot.
        yield
        host.ports = ports
        for gpu, before in zip(host.gpus, gpus, strict=True):
            vars(gpu).update(before)
        await self.sample(12)
        since = time.monotonic()
        await self._demand("a pass", lambda: self._soak.watch.checks_of(self._name, since) == set())

    async def is_degraded(self, change, *checks):
        """Exactly these checks must be found, and nothing may be done about them."""
        self._case.checks = set(checks)
        async with self.with_hardware():
            await self.sample(3, change)
            began, promised = time.monotonic(), self.scale.to_find_degradation

            def is_found():
                return self._soak.watch.checks_of(self._name, began) == set(checks)

            if await self._clock.until(is_found, promised, anew=True):
                self._took("find a degraded check", began)
            else:
                self._truth.breach(Breach.MISSED, self._name, f"no {checks} within {promised:g}s")
            await self.linger()

    async def fails_a_check(self, change, minutes=2):
        """The mark must outlast a reboot, and go when the check has passed for the hold."""
        case, marks = self._case, self._truth.marks[self._name]
        async with self.with_hardware():
            await self.sample(minutes - 1.5, change)
            self._expect_a_remediation()
            case.kinds.add(Kind.GPU)
            await self.sample(1.5, change)
            await self.is_found(Code.CHECK_FAILED)
            await self._demand("the mark", lambda: case.mark in marks)
            await self._reboot()
            await self.sample(1, change)
            await self.linger()
            case.may_lift_at, case.known_since = time.monotonic() + self.scale.hold, None
        await self._is_back()

    @asynccontextmanager
    async def labelled(self, key, value):
        path = f"/api/v1/nodes/{self._name}"
        await insist(self._soak.plane, "PATCH", path, {"metadata": {"labels": {key: value}}})
        yield
        await insist(self._soak.plane, "PATCH", path, {"metadata": {"labels": {key: None}}})

    async def delete_exporter(self):
        query = f"fieldSelector=spec.nodeName={self._name}&labelSelector=app=nvidia-dcgm-exporter"
        (pod,) = (await insist(self._soak.plane, "GET", f"/api/v1/pods?{query}"))["items"]
        meta, before = pod["metadata"], self.host.exporter.address
        self._case.own_deletions.add(meta["name"])
        path = f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}"
        await insist(self._soak.plane, "DELETE", path)
        await self._demand("a new exporter", lambda: self.host.exporter.address != before)

    async def linger(self):
        """Wait long enough for the watch to do something wrong."""
        await self._clock.sleep(self.scale.hold + 2 * self.scale.interval)

    async def mend(self):
        """Repair the node as a person would."""
        self._case.known_since = None
        self.host.boot()
        await self.is_ok()

    async def is_ok(self):
        since = time.monotonic()
        await self._demand("an ok report", lambda: self._soak.watch.says_ok(self._name, since))

    def _expect_a_remediation(self):
        self._case.mark = self._node.mark_for(self.gpu)
        self._truth.remediations.ways[self._name] = Way(time.monotonic())

    async def _reboot(self):
        way = self._truth.remediations.ways[self._name]
        await self._demand("the reboot Job", lambda: way.asked_to_reboot)
        way.rebooted = time.monotonic()
        self.agent.reboot()

    async def _is_back(self):
        """Wait until the node is in service, and give it work. Return the watch's seconds."""
        await self._demand("the lift", lambda: not self._truth.marks[self._name])
        ours = self._truth.remediations.end(self._name, time.monotonic())
        await insist(self._soak.plane, "POST", WORK_PODS, work_pod(self._name))
        return ours

    async def _demand(self, what, condition):
        if not await self._clock.until(condition, self.scale.to_act):
            self._truth.breach(Breach.UNMENDED, self._name, f"waited in vain for {what}")

    def _took(self, what, since):
        self._soak.times[what].append(time.monotonic() - since)
