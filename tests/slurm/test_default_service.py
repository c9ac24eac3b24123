"""The Service's default name must never be looked up for real. So this file runs itself in
namespaces of its own, with no network but loopback, and its own hosts file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuvigil.sim.exporter import SimExporter, serving
from gpuvigil.sim.gpu import gpus_of
from gpuvigil.sim.service import service
from tests.support import servers
from tests.support.command import ROOT, audit, problems
from tests.support.slurm import METAL, POD

NAME = "nvidia-dcgm-exporter.gpu-operator.svc"
FOLDER = os.environ.get("TEST_OWN_HOSTS")

if not FOLDER:

    @pytest.mark.xdist_group("slurm")
    @pytest.mark.slow
    def test_in_namespaces(slurm, tmp_path):
        if subprocess.run(["unshare", "-rmn", "true"]).returncode:
            assert not os.environ.get("CI"), "CI must be able to make namespaces"
            pytest.skip("this user may not make namespaces")
        # slurmctld cannot be reached from in there, so its answer goes along.
        (tmp_path / "nodes").write_text(slurm.run("scontrol", "show", "node", "gpu[1-3]"))
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\ncat {tmp_path}/nodes\n")
        (tmp_path / "scontrol").chmod(0o755)
        (tmp_path / "hosts").touch()
        set_up = (
            "ip link set lo up && ip addr add 10.244.0.1/16 dev lo && "
            f'mount --bind {tmp_path}/hosts /etc/hosts && exec "$@"'
        )
        inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        done = subprocess.run(
            ["unshare", "-rmn", "sh", "-c", set_up, "sh", *inner],
            cwd=ROOT,
            env=os.environ
            | {"TEST_OWN_HOSTS": str(tmp_path), "PYTEST_ADDOPTS": ""}
            | {"PATH": f"{os.environ['PATH']}:/sbin"},
            capture_output=True,
            text=True,
        )
        assert "4 passed" in done.stdout, done.stdout + done.stderr

else:

    def audit_on(resolv_conf, *addresses):
        Path(FOLDER, "hosts").write_text("".join(f"{it} {NAME}\n" for it in addresses))
        Path("resolv.conf").write_text(resolv_conf)
        env = {"PATH": f"{FOLDER}:{os.environ['PATH']}", "CLUSTERMAX_RESOLV_CONF": "resolv.conf"}
        return audit("--platform=slurm", "--collect-interval=500ms", env=env)

    @pytest.fixture
    def pods(background):
        exporters = [
            SimExporter(name, gpus_of(name), 0.1, address=(f"10.244.1.{name[3:]}", 9400))
            for name in ("gpu1", "gpu2", "gpu3")
        ]
        background.start(serving(exporters))
        return exporters

    def test_a_pod_finds_the_exporter(pods, background):
        background.start(service([it.address for it in pods], ("10.244.0.9", 9400)))
        result = audit_on(POD, "10.244.0.9")
        assert result.code == 0
        assert result.report["detected_by"] == (
            f"Slurm's GPU nodes; 3 of 3 nodes seen through the Service http://{NAME}:9400/metrics "
            "(this is a pod: resolv.conf searches slurm.svc.k8s.example)"
        )

    def test_a_headless_service_gives_each_address(pods):
        result = audit_on(POD, *(it.address[0] for it in pods))
        assert (result.code, [*result.nodes]) == (0, ["gpu1", "gpu2", "gpu3"])
        assert "the addresses of the headless Service" in result.report["detected_by"]

    def test_a_pod_with_no_such_service_does_not_blame_its_nodes():
        result = audit_on(POD)
        assert (result.code, {it["state"] for it in result.nodes.values()}) == (3, {"unknown"})
        assert "DNS lookup failed" in problems(result.report)["no-access"]

    def test_metal_sends_no_request(serve):
        the_service = serve(servers.live(), host="10.244.0.9", port=9400)
        result = audit_on(METAL, "10.244.0.9")
        assert (result.code, [*problems(result.nodes["gpu1"])]) == (1, ["exporter-down"])
        assert the_service.requests == []
