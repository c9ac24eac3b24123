import re
import shlex
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from gpuvigil.sim.gpu import gpus_of
from tests.support.command import audit, problems
from tests.support.kubernetes import manifests
from tests.support.kubernetes.control_plane import SLICES
from tests.support.kubernetes.manifests import COUNT, DEPLOY, H100, PRODUCT, operator_labels
from tests.support.kubernetes.roles import account_with, manual_role
from tests.support.prometheus import job, prometheus
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("cluster")

DRA_LABELS = {f"{DEPLOY}dcgm-dra": "true", f"{DEPLOY}dcgm-exporter-dra": "true"}


def audit_directly(kubeconfig, *args):
    return audit("--kubeconfig", kubeconfig, "--via", "direct", *args)


def add_dra_node(kubelet, name, taint=None):
    gpus = kubelet.add_node(name, gpus_of(name, 2), labels=DRA_LABELS).gpus
    devices = [manifests.device(gpu.index, gpu.uuid) for gpu in gpus]
    devices[1]["taints"] = [taint] if taint else []
    kubelet.plane.call("POST", SLICES, manifests.resource_slice(name, devices))


def add_mixed_fleet(kubelet):
    def add(name, labels=None, **fields):
        return kubelet.add_node(name, labels=operator_labels() | (labels or {}), **fields)

    def partitioned(name, first):
        return [replace(it, mig_instances=7 if it.index < first else 0) for it in gpus_of(name)]

    add("healthy")
    add("deaf").driver_up = False
    add("deaf-new").driver_up = False
    kubelet.hosts["deaf-new"].hostengine.before_4_5 = False
    add("stale").driver_up = False
    add("no-exporter", {f"{DEPLOY}dcgm-exporter": ""})
    kubelet.add_node("bare", labels={"feature.node.kubernetes.io/pci-10de.present": "true"})
    add("crash-loop")
    out_of_memory = {"reason": "OOMKilled", "exitCode": 137}
    kubelet.statuses["crash-loop", "exporter"] = manifests.waiting(
        "CrashLoopBackOff", 9, out_of_memory
    )
    add("no-driver").driver_up = False
    kubelet.statuses["no-driver", "driver"] = manifests.waiting("CrashLoopBackOff", 4)
    add("starting").driver_up = False
    kubelet.statuses["starting", "exporter"] = manifests.running(datetime.now(UTC))
    add("seven", gpus=gpus_of("seven", 7))
    big = {"node.kubernetes.io/instance-type": "big"}
    add("shrunk", big | {COUNT: "7"}, gpus=gpus_of("shrunk", 7))
    add("queued", big | {"nvidia.com/gpu-driver-upgrade-state": "upgrade-required"})
    add(
        "paused", {f"{DEPLOY}{it}": "paused-for-driver-upgrade" for it in ("dcgm", "dcgm-exporter")}
    )
    add("not-ready", ready="Unknown")
    kubelet.add_node(
        "passthrough",
        labels={
            "nvidia.com/gpu.present": "true",
            "nvidia.com/gpu.workload.config": "vm-passthrough",
        },
    )
    add(
        "time-sliced",
        {PRODUCT: f"{H100}-SHARED", "nvidia.com/gpu.replicas": "4"},
        capacity={"nvidia.com/gpu": "32"},
        gpus=[replace(gpu, pods=("a", "b")) for gpu in gpus_of("time-sliced")],
    )
    add(
        "mig-single",
        {COUNT: "56", PRODUCT: f"{H100}-MIG-1g.10gb", "nvidia.com/mig.strategy": "single"},
        capacity={"nvidia.com/gpu": "56"},
        gpus=partitioned("mig-single", 8),
    )
    add(
        "mig-mixed",
        {"nvidia.com/mig.strategy": "mixed"},
        capacity={"nvidia.com/gpu": "6", "nvidia.com/mig-1g.10gb": "14"},
        gpus=partitioned("mig-mixed", 2),
    )
    add_dra_node(kubelet, "dra")
    add_dra_node(
        kubelet, "tainted", {"key": "gpu.nvidia.com/xid", "value": "79", "effect": "NoSchedule"}
    )
    kubelet.add_node("cpu", labels={})

    kubelet.install(manifests.operator_daemon_sets())
    kubelet.hosts["stale"].driver_up = True
    kubelet.hosts["stale"].start_hostengine()


def test_each_node_of_a_mixed_fleet_gets_its_state(plane, kubelet):
    add_mixed_fleet(kubelet)
    result = audit_directly(account_with(plane, "auditor", manual_role("kubernetes.md")))
    nodes = result.nodes
    assert {
        name: (node["state"], node["gpus"]["expected"], *problems(node))
        for name, node in nodes.items()
    } == {
        "healthy": ("ok", 8),
        "deaf": ("blind", 8, "hostengine-blind", "exporter-empty"),
        "deaf-new": ("blind", 8, "hostengine-blind", "exporter-empty"),
        "stale": ("blind", 8, "exporter-empty"),
        "no-exporter": ("blind", 8, "exporter-missing"),
        "bare": ("blind", None, "exporter-missing"),
        "crash-loop": ("blind", 8, "exporter-restarting"),
        "no-driver": ("blind", 8, "driver-not-ready", "hostengine-blind", "exporter-empty"),
        "starting": ("paused", 8),
        "seven": ("blind", 8, "gpu-missing"),
        "shrunk": ("unknown", 7, "count-suspect"),
        "queued": ("ok", 8),
        "paused": ("paused", 8),
        "not-ready": ("down", 8),
        "passthrough": ("excluded", None),
        "time-sliced": ("ok", 8),
        "mig-single": ("ok", None),
        "mig-mixed": ("ok", 8),
        "dra": ("ok", 2),
        "tainted": ("faulty", 2, "xid"),
    }
    assert (result.code, result.report["findings"]) == (1, [])
    assert "pods labelled app=nvidia-dcgm-exporter" in result.report["detected_by"]
    assert nodes["healthy"]["expected_from"] == "label nvidia.com/gpu.count"
    assert nodes["dra"]["expected_from"] == "ResourceSlices"
    assert nodes["tainted"]["findings"][0]["gpu"] == kubelet.hosts["tainted"].gpus[1].uuid
    assert "the hostengine lists 8 GPUs" in problems(nodes["stale"])["exporter-empty"]
    assert "OOMKilled" in problems(nodes["crash-loop"])["exporter-restarting"]


def test_the_cure_for_a_deaf_hostengine_works_as_written(plane, kubelet):
    host = kubelet.add_node("deaf")
    host.driver_up = False
    kubelet.install(manifests.operator_daemon_sets())
    host.driver_up = True
    remedy = audit_directly(plane.kubeconfig).nodes["deaf"]["findings"][0]["remedy"]
    driver, restart_engine, hostengine_status, restart_exporter = re.findall("`(.*?)`", remedy)
    assert kubelet.pod("deaf", "driver")["metadata"]["name"] in driver

    plane.kubectl(*shlex.split(restart_engine)[1:])
    eventually(lambda: host.hostengine.gpus)
    successor = plane.kubectl(*shlex.split(re.search(r"\$\((.*)\)", hostengine_status)[1])[1:])
    assert successor.strip() == f"pod/{kubelet.pod('deaf', 'hostengine')['metadata']['name']}"
    plane.kubectl(*shlex.split(restart_exporter)[1:])
    eventually(
        lambda: host.exporter.gpus and kubelet.pod("deaf", "exporter")["status"].get("podIP")
    )
    assert audit_directly(plane.kubeconfig).code == 0


def test_the_age_of_a_pause_comes_from_managed_fields(plane, kubelet):
    label = f"{DEPLOY}dcgm-exporter"
    kubelet.add_node("stuck", labels=operator_labels() | {label: "paused-for-mig-change"})
    assert audit_directly(plane.kubeconfig).nodes["stuck"]["state"] == "paused"
    node = plane.call("GET", "/api/v1/nodes/stuck")
    for manager in node["metadata"]["managedFields"]:
        # The API server ignores an update that changes nothing but these times.
        manager |= {"manager": f"old-{manager['manager']}", "time": "2020-01-01T00:00:00Z"}
    plane.call("PUT", "/api/v1/nodes/stuck", node)
    stuck = audit_directly(plane.kubeconfig).nodes["stuck"]
    assert (stuck["state"], *problems(stuck)) == ("blind", "paused-too-long", "exporter-missing")


def test_a_selector_finds_exporters_under_other_labels(plane, kubelet):
    kubelet.add_node("a")
    kubelet.add_node("b")
    container = manifests.exporter_container(hostengine=None)
    kubelet.install([manifests.daemon_set("our-exporter", "dcgm-exporter", container)])
    assert [*problems(audit_directly(plane.kubeconfig).nodes["a"])] == ["exporter-missing"]
    found = audit_directly(plane.kubeconfig, "--exporter-selector", "app=our-exporter", "--node=b")
    assert (found.code, [*found.nodes]) == (0, ["b"])
    assert audit_directly(plane.kubeconfig, "--exporter-selector", "a b(").code == 2


@pytest.mark.parametrize(
    ("resource", "state"), [("nodes", "ok"), ("pods", "unknown"), ("resourceslices", "ok")]
)
def test_a_missing_permission_is_named_and_the_rest_goes_on(plane, kubelet, resource, state):
    kubelet.add_node("a")
    kubelet.install(manifests.operator_daemon_sets())
    role = re.sub(rf"\b{resource}\b(?!/)", "nothing", manual_role("kubernetes.md"))
    result = audit_directly(account_with(plane, f"without-{resource}", role))
    assert (result.code, result.nodes["a"]["state"]) == (3, state)
    (finding,) = result.report["findings"]
    assert finding["evidence"] == f"there is no permission to list {resource}"
    assert f"resources: [{resource}], verbs: [list]" in finding["remedy"]


def test_a_healthy_cluster_is_proven_up_to_prometheus(plane, kubelet, tmp_path):
    hosts = [kubelet.add_node(name) for name in "ab"]
    kubelet.install(manifests.operator_daemon_sets())
    targets = ["{}:{}".format(*host.exporter.address) for host in hosts]
    with prometheus(tmp_path, [job("dcgm", *targets)]) as (url, _):
        result = audit_directly(plane.kubeconfig, "--prometheus", url, "--strict")
    assert result.report["gpus"] == {"expected": 16, "exported": 16, "fresh": 16, "scraped": 16}
    assert (result.code, result.report["not_checked"]) == (0, [])
