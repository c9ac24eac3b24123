"""A whole audit of 200 and of 2,000 live exporters."""

import tempfile
from pathlib import Path

from bench.fleet import simulated_fleet
from bench.measure import Goal, audit

RUNS = 3


def cheapest_audit(addresses):
    with tempfile.TemporaryDirectory() as folder:
        targets = Path(folder, "targets")
        targets.write_text("".join(f"{host}:{port} 8\n" for host, port in addresses))
        costs = [audit(f"@{targets}") for _ in range(RUNS)]
    for cost in costs:
        assert cost.report["gpus"]["fresh"] == 8 * len(addresses), cost.report["headline"]
    return min(costs, key=lambda cost: cost.cpu)


def run():
    with simulated_fleet(2000) as fleet:
        one, small, large = (cheapest_audit(fleet.addresses[:size]) for size in (1, 200, 2000))
    print(f"  1 target: {one}\n  200 targets: {small}\n  2,000 targets: {large}")
    print(f"  CPU ratio without start-up: {(large.cpu - one.cpu) / (small.cpu - one.cpu):.1f}")
    yield Goal("MiB for 2,000 targets, with 1,024 file descriptors", large.mib, at_most=200)
    yield Goal("times the CPU for ten times the targets", large.cpu / small.cpu, at_most=12)
