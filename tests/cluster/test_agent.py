"""Agents as pods."""

import pytest

from tests.support.command import audit, problems
from tests.support.kubernetes import dra, manifests
from tests.support.nvml.machine import Machine

pytestmark = pytest.mark.xdist_group("quarantine")


def test_alone_on_a_node_the_agent_is_its_exporter(plane, kubelet, agent, tmp_path):
    labels = {
        "whole": manifests.operator_labels(),
        "shrunk": manifests.operator_labels(7),
        "no-driver": manifests.operator_labels(),
        "unlabelled": {},
        "cpu": {},
    }
    for name, its_labels in labels.items():
        gpus, loaded = 8 * (name != "cpu"), name not in ("cpu", "no-driver")
        machine = Machine(tmp_path / name, name, gpus, loaded)
        (machine.root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
        machine.set(count=gpus - (name == "shrunk"))
        running = agent(machine, "-c", "1h")
        plane.call("POST", "/api/v1/nodes", manifests.node(name, its_labels))
        dra.add_agent_pod(plane, name, (running.host, running.port))
    nodes = audit("--kubeconfig", plane.kubeconfig, "--via=direct").nodes
    assert {name: (node["state"], [*problems(node)]) for name, node in nodes.items()} == {
        "whole": ("ok", []),
        "shrunk": ("blind", ["gpu-missing"]),
        "no-driver": ("blind", ["driver-not-ready", "exporter-empty"]),
        "unlabelled": ("ok", []),
        "cpu": ("excluded", []),
    }
    assert nodes["unlabelled"]["gpus"]["expected"] == nodes["whole"]["gpus"]["fresh"] == 8


@pytest.mark.slow
def test_its_word_that_the_driver_is_up_lets_a_repair_go_ahead(
    plane, kubelet, agent, watch, tmp_path
):
    kubelet.add_node("a").driver_up = False
    kubelet.statuses["a", "driver"] = manifests.waiting("CrashLoopBackOff")
    kubelet.install(manifests.operator_daemon_sets())
    kubelet.hosts["a"].driver_up = True
    watcher = watch("--kubeconfig", plane.kubeconfig, "--repair", "--via=direct", "--grace=2s")
    watcher.wait_for(reason="driver-not-ready")
    running = agent(Machine(tmp_path / "a", "a")).ready()
    dra.add_agent_pod(plane, "a", (running.host, running.port))
    watcher.wait_for(action="cured")
    assert kubelet.deletions == [("a", "hostengine"), ("a", "exporter")]
