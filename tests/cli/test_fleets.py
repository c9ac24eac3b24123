"""Several fleets in one state folder, and a fleet that is too large."""

import json
from pathlib import Path

import pytest

from gpuvigil.app.watch import WatchApp
from gpuvigil.config.fleet import Config
from gpuvigil.core.errors import InputError
from gpuvigil.core.model.inventory import Inventory, Node
from gpuvigil.core.model.ledger import MOST_NODES
from gpuvigil.platforms.backend import Backend
from gpuvigil.platforms.static.platform import StaticPlatform
from gpuvigil.sim.platform import MemoryStore
from tests.support.clock import virtual
from tests.support.command import gpuvigil
from tests.support.servers import live
from tests.support.waiting import eventually

ACTING = "--state-dir=state", "--repair", "--restart-command=true"


def counted_in(name):
    return [*json.loads(Path("state", name).read_text())["counts"]]


@virtual
async def test_a_fleet_past_the_limit_is_refused():
    nodes = tuple(Node(f"n{number}") for number in range(MOST_NODES + 1))
    platform, store = StaticPlatform(None, None, Inventory("test", "test", nodes)), MemoryStore()
    with pytest.RaisesGroup(pytest.RaisesExc(InputError, match="20,001 GPU nodes.*--selector")):
        await WatchApp(Backend(platform, store, store), Config(), print).run(serve=False)


@pytest.mark.slow
def test_a_watch_of_other_nodes_gets_its_own_lead_and_ledger(serve, watch):
    first, second = (serve(live(name)).target for name in "ab")
    watch(first, *ACTING).sweep(2)
    eventually(Path("state/status.json.gz").exists)
    standby, other = watch(first, *ACTING), watch(second, *ACTING)
    eventually(lambda: "--fleet=" in other.log)
    fleet = other.log.partition("--fleet=")[2][:8]
    eventually(Path(f"state/fleet-{fleet}.ledger.json").exists)
    eventually(lambda: counted_in(f"fleet-{fleet}.ledger.json") == [second])
    assert (counted_in("ledger.json"), other.events(event="removed")) == ([first], [])
    assert gpuvigil("status", second, "--state-dir=state", f"--fleet={fleet}").code == 0
    assert (standby.metric("acting"), "--fleet=" in standby.log) == (0, False)

    other.kill()
    again = watch(second, *ACTING)
    eventually(lambda: again.metric("acting"))
    assert again.log.count("serving on") == 1, "it must not try the shared ledger first"


def test_a_watch_of_new_targets_goes_on_with_the_ledger_of_one_that_has_stopped(serve, watch):
    first, second = (serve(live(name)).target for name in "ab")
    (stopped := watch(first, *ACTING)).sweep(2)
    eventually(Path("state/history.json.gz").exists)
    stopped.process.terminate()
    stopped.process.wait()
    watch(second, *ACTING).wait_for(event="removed", node=first)
    assert [*Path("state").glob("fleet-*")] == []
