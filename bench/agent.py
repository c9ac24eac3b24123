"""The agent on the fake NVML with 8 GPUs, beside nvitop-exporter on the same fake."""

import http.client
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from bench.measure import Goal
from tests.released.release import unpack
from tests.support.agent import Agent, pss_mib
from tests.support.nvml.machine import LIBRARIES, Machine
from tests.support.servers import closed_port
from tests.support.waiting import eventually

SCRAPES, SAMPLES = 100_000, 10_000
BEFORE_CHECKS = "4519c57"
_INSIDE = "BENCH_HAS_ITS_OWN_NETWORK"


def scrape_time(connection):
    started = time.perf_counter()
    connection.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})
    response = connection.getresponse()
    assert (response.status, len(response.read()) > 1000) == (200, True)
    return time.perf_counter() - started


def both_mib(agent):
    return pss_mib(agent.process.pid, *agent.workers())


@contextmanager
def peer(machine):
    port, program = closed_port(), Path(sys.executable).with_name("nvitop-exporter")
    env = os.environ | machine.env | {"LD_LIBRARY_PATH": str(machine.root / LIBRARIES)}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    def has_all_gpus():
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
            client.request("GET", "/metrics")
            return machine.uuids[-1].encode() in client.getresponse().read()

    with subprocess.Popen([program, f"--port={port}"], env=env, **quiet) as process:
        try:
            eventually(has_all_gpus)
            yield port, process
        finally:
            process.kill()


def beside_the_peer():
    """Both sample every second, and are scraped in turns. Each one's memory is taken while it runs
    alone, since the two would share Python's pages."""
    assert os.environ.get(_INSIDE), "the peer looks up its own address"
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder)
        with Agent(machine, "-c", "1000") as agent, peer(machine) as (port, process):
            clients = [
                http.client.HTTPConnection("127.0.0.1", it) for it in (agent.ready().port, port)
            ]
            times = [(time.sleep(0.01), *map(scrape_time, clients))[1:] for _ in range(500)]
            ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
            means = [statistics.mean(column) for column in zip(*times, strict=True)]
            agent.stop()
            their_mib = pss_mib(process.pid)
            process.kill()
            agent.start()
            with closing(http.client.HTTPConnection(agent.ready().target)) as client:
                for _ in range(500):
                    scrape_time(client)
            our_mib = both_mib(agent)
    print(f"  median scrape: {ours * 1000:.2f} ms; nvitop-exporter {theirs * 1000:.2f} ms")
    print(f"  mean scrape: {means[0] * 1000:.2f} ms; nvitop-exporter {means[1] * 1000:.2f} ms")
    print(f"  PSS: {our_mib:.1f} MiB; nvitop-exporter {their_mib:.1f} MiB")
    yield Goal("times as fast as nvitop-exporter", theirs / ours, at_least=10)
    yield Goal("percent of its PSS, server and worker", 100 * our_mib / their_mib, at_most=100)


def run():
    """In a network namespace with nothing but loopback."""
    up = 'ip link set lo up && exec "$@"'
    inner = [sys.executable, "-m", "bench.agent"]
    env = os.environ | {_INSIDE: "1", "PATH": f"{os.environ['PATH']}:/sbin"}
    failed = subprocess.run(["unshare", "-rn", "sh", "-c", up, "sh", *inner], env=env).returncode
    yield Goal("runs beside the peer that missed a goal", failed, at_most=0)


def checks():
    """Beside the agent of the last commit that had no checks. Each runs alone, with 8 ports."""
    with tempfile.TemporaryDirectory() as folder:
        machine, sizes = Machine(Path(folder, "node")), []
        for nic in range(8):
            machine.set_port(nic)
        for env in (None, unpack(Path(folder), BEFORE_CHECKS)):
            with Agent(machine, "-c", "100", env=env) as agent:
                agent.ready().sample(50)
                assert ("checks" in agent.report()) == (env is None)
                sizes.append(both_mib(agent))
    yield Goal("MiB PSS that the checks add", sizes[0] - sizes[1], at_most=2)


def flat():
    """Profiling keeps samples 110 ms apart, so it is on for the scrapes and off for the samples."""
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder)
        with Agent(machine, "-c", "100") as agent:
            with closing(http.client.HTTPConnection(agent.ready().target)) as client:

                def after_scrapes(count):
                    for _ in range(count):
                        scrape_time(client)
                    return both_mib(agent)

                early, late = after_scrapes(5000), after_scrapes(SCRAPES)
            yield Goal(f"MiB of growth over {SCRAPES:,} scrapes", late - early, at_most=1)
        machine.set(gpm=0)
        with Agent(machine, "-c", "1") as agent:

            def after_samples(count):
                goal = agent.ready().own("samples_total") + count
                eventually(lambda: agent.own("samples_total") >= goal, 900)
                return both_mib(agent)

            early, late = after_samples(500), after_samples(SAMPLES)
            assert len(machine.calls("init")) == 2, "a new worker would hide a leak"
            yield Goal(f"MiB of growth over {SAMPLES:,} samples", late - early, at_most=1)


if __name__ == "__main__":
    goals = list(beside_the_peer())
    print(*goals, sep="\n")
    sys.exit(not all(goal.met for goal in goals))
