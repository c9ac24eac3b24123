"""A ledger with its counts beside it, and many writers at once."""

import asyncio

import pytest
from msgspec.structs import replace

from gpuvigil.core.errors import PlatformError
from gpuvigil.core.model.ledger import Count, Ledger, with_closed_ids, with_release
from gpuvigil.sim.platform import MemoryStore
from gpuvigil.storage.counts_json import COUNTS
from gpuvigil.storage.ledger_client import LedgerClient
from gpuvigil.storage.ledger_json import MAX_BYTES, read_ledger, write_ledger
from tests.support.clock import virtual
from tests.support.large_ledger import large_ledger


class Store(MemoryStore):
    saves, fails = 0, False

    async def save(self, text, revision):
        await asyncio.sleep(1)
        if self.fails:
            raise PlatformError("it is down")
        self.saves += 1
        return await super().save(text, revision)


def counted(nodes):
    return lambda it: replace(it, counts={f"n{n}": Count(f"m{n}", 8) for n in range(nodes)})


@virtual
async def test_a_release_holds_for_a_count_that_is_beside_the_ledger():
    await LedgerClient(store := Store()).change(counted(1000))
    person = LedgerClient(store)
    await person.change(lambda it: with_release(it, ["n7"], person.clock()))
    counts = (await LedgerClient(store).read()).counts
    assert (len(counts), "n7" in counts, counts["n8"]) == (999, False, Count("m8", 8))
    assert len(store.text) < 500


@virtual
async def test_no_count_is_lost_between_the_two_writes():
    await LedgerClient(store := Store()).change(counted(400))
    for nodes in (1000, 2000):
        before, store.fails = len((await LedgerClient(store).read()).counts), True
        with pytest.raises(PlatformError):
            await LedgerClient(store).change(counted(nodes))
        assert len((await LedgerClient(store).read()).counts) >= before
        store.fails = False
        await LedgerClient(store).change(counted(nodes))


@virtual
async def test_damaged_counts_are_not_overwritten():
    await LedgerClient(store := Store()).change(counted(1000))
    await store.write_document(COUNTS, b"{")
    with pytest.raises(PlatformError, match="cannot read counts"):
        await LedgerClient(store).change(counted(2000))


@virtual
async def test_changes_that_wait_together_take_one_write():
    client = LedgerClient(store := Store())
    edits = [lambda it, n=n: with_closed_ids(it, f"n{n}", ["x"]) for n in range(20)]
    results = await asyncio.gather(*map(client.change, [*edits, lambda _: None]))
    assert (results, store.saves) == ([True] * 20 + [False], 2)
    assert len(read_ledger(store.text).closed) == 20


def test_the_oldest_closed_faults_go_before_anything_that_is_in_force():
    whole = large_ledger(0)
    closed = {name: (it.machine, it.machine[::-1]) for name, it in whole.counts.items()}
    ledger = Ledger(quarantines=whole.quarantines, closed=closed, released={next(iter(closed)): 0})
    stored = read_ledger(text := write_ledger(ledger, 0))
    assert (len(text) <= MAX_BYTES, stored.quarantines) == (True, ledger.quarantines)
    assert stored.closed.keys() >= {*ledger.quarantines, *ledger.released, [*closed][-1]}


@virtual
async def test_a_running_watch_writes_lost_counts_again():
    await (watch := LedgerClient(store := Store())).change(counted(1000))
    await watch.read()
    await store.write_document(COUNTS, b"")
    await watch.restore_counts()
    assert len((await LedgerClient(store).read()).counts) == 1000
