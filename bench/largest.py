"""One watch for 20,000 nodes."""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from bench import quarantine
from bench.cluster import NODES
from bench.fleet import name_of
from bench.large_cluster import large_cluster
from bench.measure import Goal
from bench.watch import cpu, mib
from gpuvigil.core.model.ledger import MOST_NODES
from tests.support.waiting import eventually
from tests.support.watcher import Watcher

INTERVAL = 60
SWEEPS = 2
ROUTES = (
    *("/", "/?page=30", "/?q=00017", "/report", "/metrics", "/runbook"),
    *(f"/node?name={name_of(17)}", "/history", "/history?format=html"),
)


def _watch(plane):
    options = "--kubeconfig", plane.kubeconfig, "--via=direct", "--repair", "--timeout=60s"
    return Watcher(*options, f"--interval={INTERVAL}s")


def _longest_stall(watcher):
    """Fetch every route again and again for a whole sweep, and meanwhile time `/healthz`."""

    def fetch(route):
        longest = 0
        while time.monotonic() < end:
            longest = max(longest, _seconds(watcher.get, route))
            time.sleep(1)
        return longest

    def ask():
        client.request("GET", "/healthz")
        assert client.getresponse().read() == b"ok\n"

    end, stalls = time.monotonic() + INTERVAL + 5, []
    with (
        ThreadPoolExecutor(len(ROUTES)) as pool,
        closing(http.client.HTTPConnection(watcher.url.removeprefix("http://"))) as client,
    ):
        waits = pool.map(fetch, ROUTES)
        while time.monotonic() < end:
            stalls.append(_seconds(ask))
            time.sleep(0.02)
        print(
            "  slowest answers:",
            *(f"{it[0][:9]} {it[1]:.1f} s," for it in zip(ROUTES, waits, strict=True)),
        )
    return 1000 * max(stalls)


def _seconds(call, *args):
    began = time.perf_counter()
    call(*args)
    return time.perf_counter() - began


def sweep():
    """Beside a watch of 2,000 nodes, during the same seconds."""
    with (
        large_cluster(MOST_NODES) as (large_plane, _),
        large_cluster(NODES) as (small_plane, _),
        _watch(large_plane) as large,
        _watch(small_plane) as small,
    ):
        eventually(lambda: time.sleep(5) or large.metric("sweeps_total") >= 3, 600)
        before = [cpu(it.process) for it in (large, small)]
        time.sleep(SWEEPS * INTERVAL)
        ours, of_small = (
            cpu(it.process) - at for it, at in zip((large, small), before, strict=True)
        )
        assert large.metric("gpus", link="fresh") == 8 * MOST_NODES
        stall, size = _longest_stall(large), len(large.get("/").encode())
        assert (large.metric("acting"), large.metric("ledger_ok"), large.metric("history_ok")) == (
            1,
            1,
            1,
        )
        assert "cannot" not in large.log, large.log
        peak = mib(large.process, "VmHWM")
    yield Goal("percent of one core", 100 * ours / (SWEEPS * INTERVAL), at_most=100)
    yield Goal("times the CPU of 2,000 nodes", ours / of_small, at_most=12)
    yield Goal("MiB at its peak", peak, at_most=600)
    yield Goal("ms of the longest stall", stall, at_most=250)
    yield Goal("MB of the first page", size / 1e6, at_most=2)


def faults():
    with large_cluster(MOST_NODES, with_agents=True) as (plane, fleet):
        p95 = quarantine.in_a_fleet(plane, fleet, INTERVAL)
    yield Goal("ms from fault to taint, at the 95th percentile", p95, at_most=1000)
