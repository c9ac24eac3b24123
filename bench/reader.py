"""Our page reader beside prometheus-client's, from bytes to each GPU's values."""

import statistics
import time
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

from bench.measure import Goal
from gpuvigil.formats.metrics.page import read_page
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.page import render_page

ROUNDS = 15
PAGES = 400
PEER_PAGES = 8


def ours(page):
    return {uuid: gpu.values for uuid, gpu in read_page(page).gpus.items()}


def peer(page):
    gpus = defaultdict(dict)
    for family in text_string_to_metric_families(page.decode()):
        for sample in family.samples:
            gpus[sample.labels["UUID"]][sample.name.removesuffix("_total")] = sample.value
    return gpus


def pages_per_second(read, pages):
    started = time.process_time()
    for page in pages:
        read(page)
    return len(pages) / (time.process_time() - started)


def run():
    rates = []
    for round_ in range(ROUNDS):
        # No page, UUID or value comes twice, so no cache can help.
        pages = [render_page(gpus_of(f"node-{round_}-{n}"), n) for n in range(PAGES)]
        rates.append((pages_per_second(ours, pages), pages_per_second(peer, pages[:PEER_PAGES])))
    assert ours(pages[0]) == peer(pages[0])
    our_rate, peer_rate = map(statistics.median, zip(*rates, strict=True))
    size = len(pages[0]) // 1000
    print(f"  {size} kB pages per CPU second: {our_rate:.0f}; prometheus-client {peer_rate:.0f}")
    ratio = statistics.median(ours / theirs for ours, theirs in rates)
    yield Goal("times as fast as prometheus-client", ratio, at_least=50)
