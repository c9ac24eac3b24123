"""`gpuvigil audit` on real Slurm: from a head node, and through a Service."""

import os
import signal
from dataclasses import replace

import pytest

from gpuvigil.sim.exporter import SimExporter, serving
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.service import service
from tests.support import servers
from tests.support.command import audit, gpuvigil, problems
from tests.support.prometheus import job, prometheus
from tests.support.slurm import POD

pytestmark = [pytest.mark.xdist_group("slurm"), pytest.mark.slow]


@pytest.fixture
def audited(slurm, port):
    return lambda *args, **options: audit(
        "--exporter-port", port, "--collect-interval=500ms", *args, **options
    )


@pytest.fixture
def pods(slurm, background):
    """An exporter for each node, at an address that Slurm does not know."""
    exporters = [SimExporter(name, gpus_of(name, 8), 0.1) for name in slurm.names]
    background.start(serving(exporters))
    return exporters


@pytest.fixture
def from_a_pod(audited, background, tmp_path):
    def run(backends, *args):
        (tmp_path / "resolv.conf").write_text(POD)
        url = background.start(service([it.address for it in backends]))
        return audited("--resolv-conf", tmp_path / "resolv.conf", "--exporter-url", url, *args)

    return run


def states(result):
    return {name: it["state"] for name, it in result.nodes.items() if it["state"] != "excluded"}


def test_the_one_blind_node_is_named(slurm, on_metal, audited):
    on_metal()["gpu7"].gpus = []
    slurm.update("gpu3", State="DOWN", Reason="no power")
    slurm.update("gpu4", State="DRAIN", Reason="new fans")
    result = audited()

    assert (result.code, result.report["platform"]) == (1, "slurm")
    assert states(result) == dict.fromkeys(slurm.names, "ok") | {"gpu7": "blind", "gpu3": "down"}
    assert [*problems(result.nodes["gpu7"])] == ["exporter-empty"]
    assert "no power" in result.nodes["gpu3"]["reason"]
    assert result.report["gpus"] == {
        "expected": 144,
        "exported": 128,
        "fresh": 128,
        "scraped": None,
    }
    assert result.nodes.keys() - slurm.names == {"later01", "later02"}
    assert result.nodes["later01"]["reason"] == "a future node in Slurm"


def test_a_host_list_picks_nodes(on_metal, audited):
    on_metal("gpu5")
    result = audited("--node", "gpu[1-3,10]", "--node=gpu17,gpu18")
    assert (result.code, [*result.nodes]) == (0, [f"gpu{n}" for n in (1, 2, 3, 10, 17, 18)])
    assert "no GPU node named gpu19" in audited("--node", "gpu[18-19]").err


def test_18_of_18_through_a_service(slurm, pods, from_a_pod):
    result = from_a_pod(pods)
    assert (result.code, states(result)) == (0, dict.fromkeys(slurm.names, "ok"))
    assert "18 of 18 nodes seen through the Service" in result.report["detected_by"]
    assert result.report["gpus"]["fresh"] == 144


def test_17_of_18_names_the_unseen_node(pods, from_a_pod):
    result = from_a_pod(pods[:6] + pods[7:])
    assert (result.code, result.nodes["gpu7"]["state"]) == (3, "unknown")
    assert problems(result.report) == {"sampled-only": "17 of 18 nodes seen; never seen: gpu7"}


def test_a_service_that_sticks_is_not_ok(pods, from_a_pod):
    result = from_a_pod(pods[:1])
    assert result.code == 3
    assert problems(result.report) == {"sampled-only": "1 of 18 nodes seen; never seen: gpu[2-18]"}


def test_prometheus_leads_past_a_service_that_sticks(pods, from_a_pod, tmp_path):
    targets = ["{}:{}".format(*it.address) for it in pods]
    with prometheus(tmp_path, [job("dcgm", *targets)]) as (url, _):
        result = from_a_pod(pods[:1], "--prometheus", url, "--prometheus-max-age=1m")
    assert (result.code, result.report["gpus"]["scraped"]) == (0, 144)
    assert "the addresses that Prometheus scrapes" in result.report["detected_by"]


def test_a_frozen_backend_fails(pods, from_a_pod):
    pods[4].gpus = [replace(gpu, frozen=True) for gpu in pods[4].gpus]
    result = from_a_pod(pods)
    assert (result.code, [*problems(result.nodes["gpu5"])]) == (1, ["exporter-frozen"])
    assert [*states(result).values()].count("ok") == 17


def test_an_empty_backend_fails(pods, from_a_pod):
    pods[4].gpus = []
    result = from_a_pod(pods)
    assert (result.code, [*problems(result.report)]) == (1, ["exporter-empty", "sampled-only"])
    assert problems(result.report)["sampled-only"].endswith("never seen: gpu5")


def test_the_url_override_works_on_metal(pods, background, audited):
    url = background.start(service([it.address for it in pods]))
    result = audited("--quick", env={"CLUSTERMAX_DCGM_EXPORTER_URL": url})
    assert (result.code, result.report["gpus"]["exported"]) == (0, 144)
    assert "named by CLUSTERMAX_DCGM_EXPORTER_URL" in result.report["detected_by"]


@pytest.mark.parametrize(
    "body", [b"# TYPE go_threads gauge\ngo_threads 7\n", b"<html>DCGM_FI_DEV_GPU_UTIL</html>"]
)
def test_an_answer_without_dcgm_metrics_does_not_count(audited, serve, body):
    result = audited("--exporter-url", serve(servers.always(body)).url)
    assert (result.code, [*problems(result.report)]) == (3, ["not-metrics"])
    assert "0 of 18 nodes seen" in result.report["detected_by"]


def test_an_unreachable_service_does_not_count(audited):
    result = audited("--exporter-url", f"127.0.0.1:{servers.closed_port()}")
    assert (result.code, set(states(result).values())) == (3, {"unknown"})
    assert "connection refused" in problems(result.report)["no-access"]


def test_a_silent_service_gets_five_seconds(audited, serve):
    result = audited("--exporter-url", serve(servers.silent).url, "--timeout=1m")
    assert result.code == 3
    assert "no answer within 5s" in problems(result.report)["no-access"]


def test_a_hung_controller_is_named_in_time(slurm, audited):
    pid = int((slurm.folder / "pids/slurmctld").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        result = audited("--timeout=1s")
    finally:
        os.kill(pid, signal.SIGCONT)
    said = "cannot ask slurmctld: scontrol did not end within 1s"
    assert (result.code, problems(result.report)) == (3, {"no-access": said})


def test_a_missing_controller_is_named(slurm, audited, tmp_path):
    config = (slurm.folder / "slurm.conf").read_text()
    config += f"SlurmctldPort={servers.closed_port()}\nMessageTimeout=1\n"
    (tmp_path / "slurm.conf").write_text(config)
    result = audited(env={"SLURM_CONF": str(tmp_path / "slurm.conf")})
    assert result.code == 3
    assert "Unable to contact slurm controller" in problems(result.report)["no-access"]


def test_a_missing_scontrol_is_named(audited):
    result = audited("--platform=slurm", env={"PATH": "/nowhere"})
    assert (result.code, result.nodes) == (3, {})
    assert "cannot run scontrol" in problems(result.report)["no-access"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["audit", "--platform=slurm", "127.0.0.1:1"], "not both"),
        (["audit", "--platform=local", "--exporter-url=127.0.0.1:1"], "goes with --platform slurm"),
        (["audit", "--exporter-url=ftp://127.0.0.1"], "--exporter-url: 'ftp://127.0.0.1' is no"),
        (["audit", "--node=gpu[9-1]"], "is not a host list"),
        (["watch", "--repair"], "needs --restart-command"),
    ],
)
def test_bad_usage_is_named(slurm, arguments, said):
    result = gpuvigil(*arguments)
    assert (result.code, said in result.err) == (2, True), result.err


def test_with_no_way_to_reach_the_others_a_repair_means_this_host(slurm, machine, port, tmp_path):
    def where_it_looks(*args):
        here = (
            "--state-dir",
            tmp_path / "state",
            "--exporter-port",
            port,
            "--resolv-conf=/dev/null",
        )
        return gpuvigil("repair", "gpu99", *here, *args).err

    assert "the cluster has no GPU node named gpu99" in where_it_looks("--host-root", tmp_path)
    assert "this host has no GPU node named gpu99" in where_it_looks("--host-root", machine.root)
