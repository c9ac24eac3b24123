"""From a line in the kernel log to the stored rule, on a real API server."""

import base64
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from bench.large_cluster import large_cluster
from bench.measure import Goal
from bench.watch import mib
from tests.released.release import unpack
from tests.support.agent import Agent
from tests.support.history import full_history
from tests.support.kubernetes import dra
from tests.support.kubernetes.control_plane import control_plane
from tests.support.nvml.machine import Machine
from tests.support.waiting import eventually
from tests.support.watcher import Watcher

NODES = 2000
REAL_NODES = 5
_BEFORE_HISTORY = "4519c57"


def _times(plane, faults):
    """Each fault is a function that writes a line. They are a little more than 0.5 s apart."""
    times, version = [], plane.call("GET", dra.RULES)["metadata"]["resourceVersion"]
    with plane.stream(f"{dra.RULES}?watch=true&resourceVersion={version}") as stored:
        for write in faults:
            time.sleep(0.53)
            started = time.perf_counter()
            write()
            assert b'"ADDED"' in (event := stored.readline()), event
            times.append(1000 * (time.perf_counter() - started))
    print(
        f"  {len(times)} faults: median {statistics.median(times):.0f} ms, most {max(times):.0f} ms"
    )
    return times


def _p95(times):
    return statistics.quantiles(times, n=20, method="inclusive")[-1]


@contextmanager
def _watching(plane, nodes, env=None, interval=15):
    cluster = ("--kubeconfig", plane.kubeconfig, "--via=direct", f"--interval={interval}s")
    # On two cores, the API server can take long for its first lists of a large cluster.
    cluster += ("--timeout=60s",)
    with Watcher(*cluster, "--quarantine", "--max-quarantine-percent=100", env=env) as watcher:
        eventually(lambda: time.sleep(2) or watcher.metric("nodes", state="ok") == nodes, 600)
        eventually(lambda: watcher.metric("acting"))
        yield watcher


def _with_real_agents(documents=(), env=None):
    with (
        tempfile.TemporaryDirectory() as folder,
        control_plane(folder, api_only=True) as plane,
        ExitStack() as agents,
    ):
        plane.kubectl("create", "serviceaccount", "default")
        machines = [Machine(Path(folder, f"node-{n}"), f"node-{n}") for n in range(REAL_NODES)]
        for machine in machines:
            agent = agents.enter_context(Agent(machine, "-c", "30000")).ready()
            dra.add_node(plane, machine.name)
            dra.add_agent_pod(plane, machine.name, (agent.host, agent.port))
            dra.publish(plane, machine.name, dra.devices_of(machine.uuids))
        for name, data in documents:
            _store(plane, name, data)
        with _watching(plane, REAL_NODES, env):
            faults = (partial(it.log_xid, gpu, 79) for gpu in range(8) for it in machines)
            return _times(plane, faults)


def real_agents():
    yield Goal("ms at the 95th percentile", _p95(_with_real_agents()), at_most=250)


def with_history():
    """Beside the last watch that had no history."""
    with tempfile.TemporaryDirectory() as folder:
        old, documents = unpack(Path(folder), _BEFORE_HISTORY), full_history(time.time()).items()
        without, full = [], []
        for _ in range(2):
            without += _with_real_agents(env=old)
            full += _with_real_agents(documents)
    for name, figure in (("median", statistics.median), ("95th percentile", _p95)):
        print(f"  {name}: {figure(full):.0f} ms with a full history, {figure(without):.0f} without")
    share = 100 * statistics.median(full) / statistics.median(without)
    yield Goal("% of the median with no history", share, at_most=120)


def _store(plane, name, data):
    metadata = {"name": f"gpuvigil-{name.partition('.')[0]}"}
    body = {"metadata": metadata, "binaryData": {name: base64.b64encode(data).decode()}}
    plane.call("POST", "/api/v1/namespaces/default/configmaps", body)


def in_a_fleet(plane, fleet, interval=15):
    """Return the 95th percentile for 100 faults."""
    with _watching(plane, fleet.size, interval=interval) as watcher:
        waiting = fleet.waiting_nodes()
        p95 = _p95(
            _times(
                plane,
                (partial(fleet.break_a_gpu, it) for it in waiting[:: len(waiting) // 100][:100]),
            )
        )
        peak = mib(watcher.process, "VmHWM")
    print(f"  {len(waiting):,} long polls; the watch has {peak:.0f} MiB at its peak")
    return p95


def simulated_agents():
    with large_cluster(NODES, with_agents=True) as (plane, fleet):
        p95 = in_a_fleet(plane, fleet)
    yield Goal(f"ms at the 95th percentile, with {NODES:,} agents", p95, at_most=1000)
