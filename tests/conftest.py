import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.agent import Agent
from tests.support.nvml.machine import Machine
from tests.support.on_call import receiver
from tests.support.servers import raw_server
from tests.support.watcher import Watcher

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

SAMPLES = Path(__file__).parents[2] / "shared" / "samples"


@pytest.fixture(autouse=True)
def _nothing_of_the_users(monkeypatch, tmp_path):
    """No test may find the user's cluster, proxy, authorities or settings."""
    for name in os.environ:
        if name.upper().startswith(
            (
                "GPUVIGIL_",
                "KUBE",
                "DCGM_",
                "ADDITIONAL_XIDS",
                "NODE_NAME",
                "SLURM_",
                "CLUSTERMAX_",
                "CUDA_",
            )
        ) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "no-slurm.conf"))
    # Each process would also spend a tenth of a second on loading the system's authorities.
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def samples():
    """The real samples belong to their authors, so they are kept beside the repository."""
    if not SAMPLES.is_dir():
        pytest.skip("the real samples are not beside this checkout")
    return SAMPLES


@pytest.fixture
def cases(samples):
    return samples.with_name("cases")


@pytest.fixture
def watch():
    """Start `gpuvigil watch` with these arguments."""
    with ExitStack() as watchers:
        yield lambda *args, **options: watchers.enter_context(Watcher(*args, **options))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "node-a")


@pytest.fixture
def agent():
    """Start `gpuvigil agent` on a machine, with these arguments."""
    with ExitStack() as agents:
        yield lambda *args, **options: agents.enter_context(Agent(*args, **options))


@pytest.fixture
def serve():
    """Start a server on loopback that calls `handler(request, socket)`."""
    with ExitStack() as servers:
        yield lambda handler, **options: servers.enter_context(raw_server(handler, **options))


@pytest.fixture
def chat():
    """A server for --notify."""
    with receiver() as server:
        yield server
