"""Prints the results of a soak."""

import os
import statistics

from soak import faults, hardware
from soak.breaches import Breach


def summary(soak):
    scale, truth = soak.scale, soak.truth
    monitoring, gpu, degraded, harmless = (
        sum(soak.done[fault] for fault in group)
        for group in (faults.MONITORING, faults.GPU, hardware.DEGRADED, faults.LOOK_ALIKES)
    )
    yield f"{scale.nodes} nodes for {soak.seconds:.0f} s, with {' '.join(scale.options)}"
    yield f"{monitoring} monitoring faults, {gpu} GPU faults and {degraded} degraded checks"
    yield f"{harmless} look-alikes"
    yield f"the watch was killed {scale.kills} times, and the API server {scale.api_restarts}"
    yield (
        f"promised: a monitoring finding in {scale.to_find_darkness:g} s, a GPU finding in "
        f"{scale.to_find_a_gpu_fault:g} s, each action in {scale.to_act:g} s\n"
    )
    for kind in Breach:
        found = [detail for its_kind, detail in truth.breaches if its_kind is kind]
        yield f"{len(found):5} {kind}"
        yield from (f"        {detail}" for detail in found)
    yield f"\n{'Seconds to':36}{'count':>6}{'median':>8}{'most':>7}"
    for what, times in sorted(soak.times.items()):
        yield f"{what:36}{len(times):6}{statistics.median(times):8.1f}{max(times):7.1f}"
    yield (
        f"\nat one time: {truth.peaks['in repair']} nodes in repair (budget "
        f"{scale.most_in_repair}), {truth.peaks['marked']} marked ({scale.most_in_quarantine}), "
        f"{truth.remediations.peak} in remediation ({scale.most_in_remediation})"
    )
    yield f"left dark, since the node had had its attempts: {soak.repair_failed}"
    yield f"load average of the last 15 minutes: {os.getloadavg()[2]:.1f} on {os.cpu_count()} cores"
    yield f"peak MiB of each watch: {' '.join(f'{peak:.0f}' for peak in soak.watch.peaks)}"
