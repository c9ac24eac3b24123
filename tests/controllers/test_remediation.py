"""A whole watch with --remediate, on a simulated fleet and the virtual clock."""

import asyncio
import json
import random
from asyncio import sleep
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpuvigil.config.policy import PolicyConfig
from gpuvigil.controllers.manual_remediation import remediate_now
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.ledger import HOUR
from gpuvigil.core.model.remediation import Wait
from gpuvigil.core.remediation.machine import SUCCEEDED, RemediationConfig, failed, running
from gpuvigil.formats.time_window import read_window
from gpuvigil.sim.remediator import SimRemediator
from gpuvigil.storage.ledger_json import read_ledger
from tests.support import history
from tests.support.clock import virtual
from tests.support.quarantine import HOLD
from tests.support.simulation import now

BOOT_TIME = 200
WHOLE_WAY = ["draining", "rebooting", "testing", "done"]


class Site(SimRemediator):
    """Each call takes time, so that a crash can fall into it."""

    def __init__(self, fleet):
        super().__init__(fleet.agents, BOOT_TIME)
        self.fleet, self.did = fleet, Counter()
        self.busy, self.dead, self.failing = set(), set(), set()
        self.reset_result = SUCCEEDED

    async def drain(self, it, evicts_jobs):
        await sleep(1)
        return running("pods", "a/work is stopping") if it.node in self.busy else SUCCEEDED

    async def reset(self, it, is_first):
        self.did["reset", it.node] += is_first
        await sleep(1)
        return self.reset_result if is_first else running("command", "its result is not known")

    async def reboot(self, it, is_first):
        assert it.node in self.fleet.marked()
        assert it.node not in self.busy
        if is_first:
            self.did["reboot", it.node] += 1
            self.fleet.silent.add(it.node)
            asyncio.get_running_loop().call_later(BOOT_TIME, self.come_back, it.node)
        await sleep(1)
        return running("boot", "not yet")

    def come_back(self, node):
        if node not in self.dead:
            self.agents[node].reboot()
            self.fleet.silent.discard(node)

    async def test(self, it):
        await sleep(2)
        self.did["test", it.node] += 1
        return failed("wrong values") if it.node in self.failing else SUCCEEDED


class Fleet(history.Fleet):
    def __init__(self, size=1, reset=False, **policy):
        super().__init__(size)
        self.site = self.remediator = Site(self)
        self.gone = set()
        self.config = RemediationConfig(reset_command="x" if reset else None, drain_timeout=HOUR)
        self.set_policy(**policy)

    def set_policy(self, **policy):
        policy["budgets"] = {"quarantine": "100%"} | policy.get("budgets", {})
        Path("policy").write_text(json.dumps({"version": 1, **policy}))

    def remove(self, name):
        self.gone.add(name)
        self.isolator.nodes = self.by_name.keys() - self.gone

    async def inventory(self):
        whole = await super().inventory()
        return replace(whole, nodes=tuple(it for it in whole.nodes if it.name not in self.gone))

    def watch(self, **options):
        policy = PolicyConfig(Path("policy"))
        return self.running(remediation=self.config, policy=policy, **options)

    def steps(self, node="n0"):
        own = (it for it in self.said("acted") if it.node == node)
        return [it.action for it in own if "taint" not in it.action and it.action != "waiting"]

    def last(self, node="n0"):
        return [it for it in read_ledger(self.store.text).remediations if it.node == node][-1]

    def waits(self):
        current = read_ledger(self.store.text).current_remediations().values()
        return sorted(it.wait.what if it.step == "waiting" else it.step for it in current)


@virtual
async def test_the_whole_way_takes_only_seconds_of_ours():
    fleet = Fleet(2)
    async with fleet.watch():
        began = now()
        fleet.xid(79)
        await sleep(BOOT_TIME + HOLD - 1)
        assert (fleet.steps(), fleet.marked()) == (WHOLE_WAY, ["n0"])
        await sleep(600)
    (incident,) = await fleet.incidents(code="xid")
    assert [it.action for it in incident.actions] == ["taint", *WHOLE_WAY, "untaint"]
    assert incident.actions[-1].time - began < BOOT_TIME + HOLD + 10
    assert (fleet.site.did, fleet.marked()) == ({("reboot", "n0"): 1, ("test", "n0"): 1}, [])


@virtual
async def test_without_the_switch_it_is_only_proposed():
    fleet = Fleet()
    fleet.remediator = None
    async with fleet.watch():
        fleet.xid(79)
        await sleep(600)
    (proposed,) = fleet.said("proposed")
    assert proposed.detail.startswith("--remediate would drain the node, reboot it, test it")
    assert (fleet.steps(), fleet.site.did) == ([], {})


@pytest.mark.parametrize(
    ("xid", "result", "steps"),
    [
        (119, SUCCEEDED, ["draining", "resetting", "testing", "done"]),
        (119, failed("in use"), ["draining", "resetting", *WHOLE_WAY[1:]]),
        (79, SUCCEEDED, WHOLE_WAY),
    ],
)
@virtual
async def test_a_reset_comes_first_where_it_can_help(xid, result, steps):
    fleet = Fleet(reset=True)
    fleet.site.reset_result = result
    async with fleet.watch():
        fleet.xid(xid)
        await sleep(900)
    async with fleet.watch() as app:
        (state,) = app._watch.nodes.states.values()
        assert {it.code for it in state.findings} <= {"memory-unknown"}
    assert (fleet.steps(), fleet.marked()) == (steps, [])


@pytest.mark.parametrize(
    ("trouble", "words", "returns"),
    [
        ("busy", "draining did not end within 60m: a/work is stopping", True),
        ("dead", "rebooting did not end within 30m", False),
        ("failing", "wrong values", False),
    ],
)
@virtual
async def test_a_person_is_asked_and_an_untested_node_stays_out(trouble, words, returns):
    fleet = Fleet()
    getattr(fleet.site, trouble).add("n0")
    async with fleet.watch() as app:
        fleet.xid(79)
        await sleep(HOUR + 60)
        assert (fleet.last().step, words in fleet.last().wait.detail) == ("needs-person", True)
        assert "gpuvigil bundle n0" in fleet.said("acted")[-1].detail
        assert "a/work" not in str((await app.history.history()).redacted())
        fleet.site.dead.clear()
        fleet.site.come_back("n0")
        await sleep(900)
        assert fleet.marked() == ([] if returns else ["n0"])
        await fleet.release()
        await sleep(60)
    assert (fleet.last().step, fleet.site.did["reboot", "n0"]) == ("done", not returns)


@virtual
async def test_a_fault_that_keeps_coming_back_ends_with_a_person():
    fleet = Fleet()
    async with fleet.watch():
        for gpu in (0, 1, 0):
            fleet.xid(79, gpu=gpu)
            # The next one comes during the hold.
            await sleep(BOOT_TIME + 100)
    assert fleet.steps() == [*WHOLE_WAY * 2, "needs-person"]
    assert fleet.last().wait.detail == "it has had 2 remediations within a week"


@virtual
async def test_a_fault_right_after_the_reboot_gets_no_second_one():
    fleet = Fleet()
    async with fleet.watch():
        fleet.xid(79)
        await sleep(60)
        fleet.agents["n0"].reboot()
        fleet.site.dead.add("n0")
        fleet.xid(79)
        fleet.silent.clear()
        await sleep(900)
    assert fleet.steps() == ["draining", "rebooting", "testing", "needs-person"]


@pytest.mark.parametrize("case", ["memory", "control-plane"])
@virtual
async def test_some_nodes_go_straight_to_a_person(case):
    fleet = Fleet()
    agent, listed = fleet.agents["n0"], fleet.node
    statuses, label = agent._statuses(), "node-role.kubernetes.io/control-plane="
    if case == "control-plane":
        fleet.node = lambda host: replace(listed(host), labels=(label,))
    async with fleet.watch():
        if case == "memory":
            agent._statuses = lambda: (replace(statuses[0], memory_failed=True), *statuses[1:])
        fleet.xid(119)
        await sleep(60)
    assert fleet.steps() == ["needs-person"]


@pytest.mark.parametrize(
    ("policy", "waits"),
    [
        ({}, ["budget", "draining"]),
        ({"budgets": {"remediate": 2}}, ["draining", "draining"]),
        ({"pools": [{"name": "a", "match": {"nodes": "n1"}}]}, ["draining", "draining"]),
        (
            {"budgets": {"remediate": 2}, "remediation": {"per_day": 1}},
            ["daily-budget", "draining"],
        ),
        ({"remediation": {"windows": ["Thu 00:30-01:00"]}}, ["window", "window"]),
        (
            {"remediation": {"windows": ["Wed 19:00-20:00"], "time_zone": "EST"}},
            ["budget", "draining"],
        ),
    ],
)
@virtual
async def test_the_limits(policy, waits):
    """The clock starts on a Thursday, at midnight in UTC."""
    fleet = Fleet(2, **policy)
    fleet.site.busy |= {"n0", "n1"}
    async with fleet.watch():
        fleet.xid(79, "n0")
        fleet.xid(79, "n1")
        await sleep(60)
    assert fleet.waits() == waits


@pytest.mark.parametrize("helps", [True, False])
@virtual
async def test_when_many_fail_one_goes_first(helps):
    fleet = Fleet(4, budgets={"remediate": 4})
    fleet.site.failing |= set() if helps else {"n0"}
    async with fleet.watch():
        for node in fleet.by_name:
            fleet.xid(79, node)
        await sleep(60)
        assert fleet.waits() == ["outage", "outage", "outage", "rebooting"]
        await sleep(BOOT_TIME)
        if not helps:
            assert fleet.waits() == ["needs-person", "outage", "outage", "outage"]
            await fleet.release()
            await sleep(60)
        assert fleet.waits()[-3:] == ["rebooting"] * 3


@virtual
async def test_maintenance_holds_it_and_a_person_ends_it():
    fleet = Fleet()
    fleet.site.busy.add("n0")
    async with fleet.watch():
        fleet.site.obstacles["n0"] = Wait("maintenance", "a driver upgrade")
        fleet.xid(79)
        await sleep(600)
        assert fleet.waits() == ["maintenance"]
        fleet.site.obstacles.clear()
        await sleep(60)
        fleet.site.obstacles["n0"] = Wait("person", "it is labelled")
        fleet.site.busy.clear()
        await sleep(60)
        fleet.site.obstacles.clear()
        await sleep(600)
    assert (fleet.steps(), fleet.site.did) == (["draining", "needs-person"], {})


@virtual
async def test_a_release_ends_a_drain_but_waits_for_a_reboot():
    fleet = Fleet(2, budgets={"remediate": 2})
    fleet.site.busy.add("n0")
    async with fleet.watch():
        fleet.xid(79, "n0")
        fleet.xid(79, "n1")
        await sleep(60)
        await fleet.release("n0")
        with pytest.raises(InputError, match="n1 is rebooting now"):
            await fleet.release("n1")
        fleet.site.busy.clear()
        await sleep(60)
    assert (fleet.steps(), [*fleet.site.did]) == (["draining", "done"], [("reboot", "n1")])


@virtual
async def test_nothing_is_done_without_the_lease_or_when_switched_off():
    fleet = Fleet()
    fleet.site.busy.add("n0")
    async with fleet.watch():
        fleet.xid(79)
        await sleep(60)
        fleet.store.held, fleet.site.busy = False, set()
        await sleep(60)
        fleet.store.held, fleet.store.switched_off = True, "a label"
        await sleep(60)
        assert fleet.site.did == {}
    fleet.store.switched_off = fleet.remediator = None
    async with fleet.watch():
        assert fleet.last().wait.detail == "the watch runs without --remediate"


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(it, marks=pytest.mark.slow) for it in range(4, 40))]
)
@virtual
async def test_crashes_cause_no_second_reboot_and_no_untested_return(seed):
    fleet, dice = Fleet(reset=seed % 2), random.Random(seed)
    fleet.site.reset_result = failed("in use") if seed % 4 == 1 else SUCCEEDED
    async with fleet.watch(crash=True):
        fleet.xid(119)
        await sleep(0.1)
    while fleet.marked() and now() < 1000:
        async with fleet.watch(crash=True, settle=dice.uniform(0.1, 8)):
            pass
    async with fleet.watch(settle=900):
        did = fleet.site.did
    assert (fleet.last().step, fleet.marked(), did["test", "n0"] > 0) == ("done", [], True)
    assert max(did["reboot", "n0"], did["reset", "n0"]) == 1


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("Mon-Fri 22:00-06:00", ["01 22:00", "06 05:59"], ["01 05:00", "01 21:59", "06 22:00"]),
        ("sat, Sun", ["06 00:00", "07 23:59"], ["05 23:59", "08 00:00"]),
        ("Sun-Mon 9:00 - 24:00", ["01 23:59", "07 09:00"], ["02 09:00", "01 08:59"]),
    ],
)
def test_a_time_window(text, inside, outside):
    """June 2026 begins on a Monday."""
    times = [datetime.fromisoformat(f"2026-06-{it}").replace(tzinfo=UTC) for it in inside + outside]
    assert [*map(read_window(text).has, times)] == [True] * len(inside) + [False] * len(outside)
    with pytest.raises(ValueError, match="give days, times or both"):
        read_window(f"{text} pm")


@virtual
async def test_a_node_that_failed_its_test_gets_its_mark_back_and_needs_the_same_test():
    fleet = Fleet()
    fleet.config = replace(fleet.config, test_command="x")
    fleet.site.failing.add("n0")
    async with fleet.watch() as app:
        fleet.xid(79)
        await sleep(400)
        fleet.isolator.tainted.clear()
        await sleep(30)
        assert fleet.marked() == ["n0"]
        (ledger := app._remediation._ledger).config = RemediationConfig()
        with pytest.raises(InputError, match="had --test-command"):
            await remediate_now(ledger, fleet.site, None, "n0")


@virtual
async def test_a_node_that_leaves_while_no_watch_runs_frees_its_place():
    fleet = Fleet(2, budgets={"remediate": 1})
    fleet.site.busy.add("n0")
    async with fleet.watch():
        fleet.xid(79)
        await sleep(60)
    fleet.remove("n0")
    async with fleet.watch():
        fleet.xid(79, "n1")
        await sleep(2 * HOUR)
    assert fleet.steps("n1") == WHOLE_WAY


@virtual
async def test_a_first_node_that_dies_and_is_deleted_has_not_helped():
    fleet = Fleet(4, budgets={"remediate": 4})
    fleet.site.dead.add("n0")
    async with fleet.watch():
        for name in fleet.by_name:
            fleet.xid(79, name)
        await sleep(600)
    fleet.remove("n0")
    async with fleet.watch():
        await sleep(600)
    assert (fleet.waits(), fleet.site.did) == (["outage"] * 3, {("reboot", "n0"): 1})


@virtual
async def test_a_fault_that_the_policy_calls_harmless_during_the_drain_causes_no_reboot():
    fleet = Fleet()
    fleet.site.busy.add("n0")
    async with fleet.watch():
        fleet.xid(119)
        await sleep(60)
    fleet.set_policy(xids={"harmless": [119]})
    async with fleet.watch():
        fleet.site.busy.clear()
        await sleep(600)
    assert (fleet.last().wait.what, fleet.site.did) == ("recovery", {})


@virtual
async def test_the_watch_goes_on_after_a_person_has_interrupted_the_command():
    fleet = Fleet()
    fleet.site.busy.add("n0")
    async with fleet.watch() as app:
        fleet.xid(79)
        await sleep(60)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(
                remediate_now(app._remediation._ledger, fleet.site, None, "n0"), 10
            )
        fleet.site.busy.clear()
        await sleep(600)
    assert fleet.steps() == WHOLE_WAY


@virtual
async def test_a_waiting_remediation_outlasts_a_run_without_the_switch():
    fleet = Fleet(2)
    fleet.site.busy.add("n0")
    async with fleet.watch():
        for name in fleet.by_name:
            fleet.xid(79, name)
        await sleep(60)
    for remediator in (None, fleet.site):
        fleet.remediator = remediator
        async with fleet.watch():
            await sleep(600)
    assert (fleet.last().step, fleet.steps("n1")) == ("needs-person", WHOLE_WAY)
