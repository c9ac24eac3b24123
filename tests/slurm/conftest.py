import pytest

from gpuvigil.sim.exporter import SimExporter, serving
from gpuvigil.sim.gpu import gpus_of
from tests.support.background import Background
from tests.support.servers import closed_port
from tests.support.slurm import slurm_cluster, using


@pytest.fixture(scope="session")
def cluster():
    others = (
        "NodeName=cpu1 NodeAddr=127.0.0.1 Port=1 State=FUTURE",
        "NodeName=later[01-02] NodeAddr=127.0.0.1,127.0.0.1 Port=[2-3] Gres=gpu:8 State=FUTURE",
    )
    with slurm_cluster(18, *others) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster, monkeypatch):
    with using(cluster, monkeypatch):
        yield cluster


@pytest.fixture
def background():
    with Background() as servers:
        yield servers


@pytest.fixture
def port():
    """The exporters' port, on which nothing listens yet."""
    return closed_port()


@pytest.fixture
def on_metal(slurm, background, port):
    """Start an exporter at each node's own address, but for these."""

    def start(*but):
        exporters = {
            name: SimExporter(name, gpus_of(name), 0.1, address=(address, port))
            for name, address in slurm.addresses.items()
            if name not in but
        }
        background.start(serving([*exporters.values()]))
        return exporters

    return start
