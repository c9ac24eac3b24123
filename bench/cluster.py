"""An audit of 2,000 nodes on a real API server, with three of the operator's pods on each."""

import math

from bench.large_cluster import large_cluster
from bench.measure import Goal, audit
from gpuvigil.platforms.kubernetes.client.api import PAGE_SIZE

NODES = 2000
# Nodes, exporters with hostengines and drivers, and drivers again; then three empty lists.
LISTED = (NODES, 3 * NODES, NODES, 0, 0, 0)


def run():
    with large_cluster(NODES) as (plane, _):
        before = plane.requests_served(["LIST"])
        cost = audit("--kubeconfig", plane.kubeconfig, "--via=direct")
        after = plane.requests_served(["LIST"])
    assert cost.report["gpus"]["fresh"] == 8 * NODES, cost.report["headline"]
    lists = sum(after[it] - before.get(it, 0) for it in ("nodes", "pods", "resourceslices"))
    pages = sum(math.ceil(size / PAGE_SIZE) or 1 for size in LISTED)
    print(f"  {NODES:,} nodes: {cost}")
    yield Goal("MiB", cost.mib, at_most=250)
    yield Goal(f"list calls, at {PAGE_SIZE} objects a page", lists, at_most=pages)
