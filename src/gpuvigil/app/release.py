"""Runs `gpuvigil release`."""

from collections.abc import Callable

from gpuvigil.app.status import read_overview
from gpuvigil.config.fleet import Config
from gpuvigil.controllers.release import release
from gpuvigil.core.errors import InputError
from gpuvigil.core.health.fault_names import described
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.overview import Overview
from gpuvigil.platforms.registry import factory_for
from gpuvigil.storage.ledger_client import LedgerClient


async def run_release(
    config: Config,
    node: str | None,
    gpu: str | None,
    say: Callable[[str], None],
    confirm: Callable[[], bool],
) -> bool:
    """Return whether every mark was removed. With no node, release all nodes.

    `confirm` is asked if a GPU that would be released has not recovered.
    """
    async with factory_for(config).open_saved_state(config) as saved:
        overview = await read_overview(saved, config, node, lambda _: None)
        node = node if not node or node in saved.own_nodes else overview.resolve(node)
        own = _own_nodes(overview, config.platform.fleet)
        if node and own is not None and node not in own:
            if node in overview.marks and not saved.has_marks_of_nodes:
                raise InputError(
                    f"{node} is not in this watch's fleet: give the --fleet of its watch"
                )
            own.add(node)
        client = LedgerClient(saved.store)
        reported, recovered = _watchs_faults(overview)

        def may_release(faults: list[tuple[str, Fault]]) -> bool:
            for name, fault in faults:
                state = "has recovered" if fault.id in recovered else "has not recovered"
                say(f"{name}: releasing {described(fault)} ({state})")
            return all(fault.id in recovered for _, fault in faults) or confirm()

        reported = {name: [] for name in saved.own_nodes} | reported
        results = {it.name: [each for each in it.checks if each.accepts] for it in overview.nodes()}
        return await release(
            client, saved.isolator, node, gpu, say, reported, may_release, results, own
        )


def _own_nodes(overview: Overview, fleet: str) -> set[str] | None:
    """Return the nodes of this ledger, if other watches may have the other nodes."""
    watch, ledger = overview.watch, overview.ledger
    if not (fleet or (watch and watch.is_narrowed)):
        return None
    return {*ledger.counts, *ledger.quarantines, *(watch.names if watch else ())}


def _watchs_faults(overview: Overview) -> tuple[dict[str, list[Fault]], set[str]]:
    """Return the faults that are not released, by node, and the ids of the recovered ones."""
    active = {node.name: [it for it in node.faults if not it.released] for node in overview.nodes()}
    recovered = {it.fault.id for each in active.values() for it in each if it.healthy_since}
    return {name: [it.fault for it in each] for name, each in active.items()}, recovered
