"""Failed checks in the quarantine, on a simulated fleet and clock."""

from asyncio import sleep

from gpuvigil.core.checks import signals as s
from gpuvigil.core.checks.past import CheckTimes
from gpuvigil.core.checks.tracker import CheckTracker
from gpuvigil.core.model.ledger import HOUR
from gpuvigil.storage.ledger_json import read_ledger
from tests.support.clock import virtual
from tests.support.quarantine import HOLD, Fleet


def held(fleet):
    return [it.what for it in read_ledger(fleet.store.text).held("n0")]


def actions(fleet):
    return [event.action for event in fleet.said("acted")]


@virtual
async def test_only_a_pass_lifts_the_mark():
    fleet = Fleet(checks=True)
    gpu, agent = fleet.hosts[0].gpus[1], fleet.agents["n0"]
    async with fleet.watched():
        gpu.links_down = 4
        await sleep(100)
        assert held(fleet) == ["nvlink-down"]
        agent.reboot()
        await sleep(HOUR)
        fleet.silent.add("n0")
        gpu.links_down = 0
        await sleep(HOUR)
    agent.checks = None
    fleet.silent.clear()
    async with fleet.watched():
        await sleep(HOUR)
        assert fleet.marked() == ["n0"], "an agent that does not check proves nothing"
    agent.checks = CheckTracker(CheckTimes())
    async with fleet.watched():
        await sleep(HOLD - 100)
        assert fleet.marked() == ["n0"]
        await sleep(200)
    assert actions(fleet) == ["taint", "untaint"]
    assert "the check nvlink-down passes" in fleet.said("acted")[1].detail


@virtual
async def test_a_reboot_ends_an_xid_but_not_the_check_behind_it():
    fleet = Fleet(checks=True)
    async with fleet.watched():
        fleet.hosts[0].gpus[0].links_down = 1
        await sleep(100)
        fleet.xid(74)
        await sleep(10)
        assert held(fleet) == ["xid"]
        fleet.agents["n0"].reboot()
        await sleep(HOUR)
        assert (held(fleet), actions(fleet)) == (["nvlink-down"], ["taint"])


@virtual
async def test_a_release_accepts_the_state_for_good_but_not_a_worse_one():
    fleet = Fleet(checks=True)
    host = fleet.hosts[0]
    async with fleet.watched():
        host.gpus[0].links_down = 1
        del host.ports["mlx5_1"]
        await sleep(130)
        assert fleet.checks() == ["nvlink-down", "nic-down"]
        assert [it.code for it in fleet.said("raised")].count("nic-down") == 1
        await fleet.release()
        await fleet.keep_ledger()
        await fleet.keep_ledger()
    fleet.agents["n0"].reboot()
    async with fleet.watched():
        await sleep(HOUR)
        await fleet.keep_ledger()
        assert (fleet.marked(), fleet.checks()) == ([], [])
        assert fleet.watch.reporter.prepare_report()().verdict == "ok"
        host.gpus[0].links_down = 3
        host.add_ports(2)
        await sleep(130)
        await fleet.keep_ledger()
        del host.ports["mlx5_1"]
        await sleep(130)
        assert (fleet.marked(), fleet.checks()) == (["n0"], ["nvlink-down", "nic-down"])


@virtual
async def test_a_degraded_check_gets_no_mark_unless_the_policy_says_so(tmp_path):
    fleet, policy = Fleet(checks=True), tmp_path / "policy.yaml"
    async with fleet.watched():
        fleet.hosts[0].ports["mlx5_0"][s.PORT_RATE] = 100
        await sleep(HOUR)
        condition = (await fleet.watch.nodes.faults.node_conditions())["n0"]
        assert (fleet.marked(), condition.healthy, condition.reason) == (
            [],
            True,
            "HardwareDegraded",
        )
        assert condition.message.endswith("degraded: nic-down on mlx5_0 port 1")
    policy.write_text("version: 1\nchecks: {nic-down: {severity: failed}}")
    async with fleet.watched(policy=policy):
        assert fleet.isolator.marks() == {"n0": [""]}, "a port serves the whole node"
    async with fleet.watched():
        await sleep(HOUR)
        assert fleet.marked() == ["n0"], "a new policy removes no mark"
        assert "does not treat nic-down as failed" in fleet.said("refused")[-1].detail
        fleet.hosts[0].add_ports(2)
        await sleep(2 * HOLD)
    assert fleet.marked() == []


@virtual
async def test_a_stock_exporters_page_is_enough():
    fleet = Fleet(agents=False, checks=True)
    gpu = fleet.hosts[0].exporter.gpus[0]
    async with fleet.watched():
        gpu.overrides = ((s.FABRIC_STATUS, 2),)
        await sleep(500)
        assert (fleet.checks(), fleet.marked()) == (["fabric"], [])
        await sleep(200)
        assert held(fleet) == ["fabric"]
        gpu.overrides, gpu.lost_fields = (), frozenset({s.FABRIC_STATUS})
        await sleep(HOUR)
        assert fleet.marked() == ["n0"]
        gpu.lost_fields = frozenset()
        await sleep(2 * HOLD)
    assert fleet.marked() == []


@virtual
async def test_a_watch_remembers_a_pages_links_while_it_is_down():
    fleet = Fleet(agents=False, checks=True)
    async with fleet.watched():
        await sleep(100)
    for gpu in fleet.hosts[0].exporter.gpus:
        gpu.overrides = ((s.PCIE_WIDTH, 8),)
    async with fleet.watched():
        await sleep(100)
        assert fleet.checks() == ["pcie-width"] * 2
    await fleet.release()
    async with fleet.watched():
        await sleep(100)
        assert fleet.checks() == []


@virtual
async def test_a_mark_stays_while_the_stored_links_cannot_be_read(tmp_path):
    fleet, policy = Fleet(agents=False, checks=True), tmp_path / "policy.yaml"
    policy.write_text("version: 1\nchecks: {pcie-width: {severity: failed}}")
    async with fleet.watched(policy=policy):
        for gpu in fleet.hosts[0].exporter.gpus:
            gpu.overrides = ((s.PCIE_WIDTH, 8),)
        await sleep(200)
    fleet.store.documents["links.json.gz"] = b"damaged"
    async with fleet.watched(policy=policy):
        await sleep(3 * HOLD)
    assert fleet.marked() == ["n0"]
