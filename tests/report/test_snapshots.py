"""Pages come from a snapshot, and a large fleet's page is in parts."""

import asyncio
import re
import threading

from msgspec.structs import replace

from gpuvigil.report.cached_page import CachedPage
from gpuvigil.report.html import render_html
from gpuvigil.report.node_filter import NodeFilter
from gpuvigil.report.snapshots import PageCache
from tests.support.reports import mixed_report


def test_a_page_is_built_once_in_a_thread_and_again_after_an_event():
    built, fleet = [], ["ok"]

    async def prepare_snapshot():
        return lambda state=fleet[0]: sum(range(3_000_000)) and state

    async def prepare(snapshot):
        return lambda: built.append(threading.current_thread()) or CachedPage.of("a", [snapshot])

    async def main():
        cache = PageCache(prepare_snapshot, 60)
        before = await asyncio.gather(*(cache.get("/", prepare) for _ in range(9)))
        fleet[0] = "faulty"
        cache.note_event()
        return [it.length for it in (*before, await cache.get("/", prepare))]

    assert asyncio.run(main()) == [len("ok")] * 9 + [len("faulty")]
    assert (len(built), threading.main_thread() in built) == (2, False)


def test_each_node_of_a_large_fleet_is_on_one_page():
    report = mixed_report(healthy=1)
    nodes = [replace(it, name=f"{it.name}-{n}") for it in report.nodes for n in range(70)]
    report = replace(report, nodes=tuple(nodes))
    pages = [render_html(report, 15, NodeFilter(page=number)) for number in (1, 2, 3)]
    shown = [name for page in pages for name in re.findall(r'aria-label="([^"]+)"><b>', page)]
    assert sorted(shown) == sorted(it.name for it in nodes)
    assert ["?page=2" in it for it in pages] == [True, False, True]
    assert render_html(report).count('<li class="node') == len(nodes), "a saved report is whole"
