"""Real Slurm on top of the real control plane."""

import json
from dataclasses import replace

import pytest

from gpuvigil.core.model.scrape import ROW_REMAP_FAILURE
from tests.support.command import audit, problems
from tests.support.kubernetes import manifests
from tests.support.slurm import slurm_cluster, using

pytestmark = pytest.mark.xdist_group("repair")


@pytest.mark.slow
def test_slurm_on_kubernetes(plane, kubelet, watch, monkeypatch, tmp_path):
    hosts = {name: kubelet.add_node(name) for name in ("k1", "k2", "outside")}
    hosts["k2"].driver_up = False
    kubelet.install(manifests.operator_daemon_sets())
    both = ("--platform=slurm", f"--kubeconfig={plane.kubeconfig}", "--via=direct")

    with slurm_cluster(2) as slurm, using(slurm, monkeypatch):
        for name, host in (("gpu1", "k1"), ("gpu2", "k2")):
            slurm.update(name, Comment=json.dumps({"podName": name, "node": host}))
        nodes = audit(*both, "--collect-interval=500ms").nodes
        assert {name: [*problems(node)] for name, node in nodes.items()} == {
            "gpu1": [],
            "gpu2": ["hostengine-blind", "exporter-empty"],
        }

        hosts["k2"].driver_up = True
        worn = hosts["k1"].exporter.gpus
        worn[0] = replace(worn[0], overrides=((ROW_REMAP_FAILURE, 1),))
        acting = ("--quarantine", "--repair", "--grace=2s", f"--state-dir={tmp_path}")
        plane.label("k1", {"gpuvigil/hands-off": "true"})
        watcher = watch(*both, *acting, "--collect-interval=500ms")
        assert watcher.wait_for(event="refused", node="gpu1")["reason"] == "hands-off"
        assert slurm.drains() == {}
        plane.label("k1", {"gpuvigil/hands-off": None})
        watcher.wait_for(action="drain", node="gpu1")
        watcher.wait_for(action="cured", node="gpu2")
        watcher.kill()

        assert slurm.drains()["gpu1"].startswith("gpuvigil: memory @")
        assert kubelet.deletions == [("k2", "hostengine"), ("k2", "exporter")]
        specs = [node["spec"] for node in plane.items("/api/v1/nodes")]
        assert not any(spec.get("unschedulable") or spec.get("taints") for spec in specs)
