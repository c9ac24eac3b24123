import pytest

from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.inventory import Exporter
from gpuvigil.platforms.kubernetes.discovery.operand_pods import Topology
from tests.support.kubernetes.facts import ago, inventory_of, node_of, pod
from tests.support.kubernetes.manifests import (
    DEPLOY,
    exporter_container,
    node,
    operator_labels,
    running,
    stamp,
    waiting,
)

ENGINE = pod({"app": "nvidia-dcgm"}, {"name": "nvidia-dcgm-ctr"})
NAME = "app.kubernetes.io/name"


def codes(findings):
    return [finding.code for finding in findings]


@pytest.mark.parametrize(
    ("container", "url", "interval"),
    [
        ({}, "http://127.0.0.9:9400/metrics", None),
        ({"ports": [{"name": "metrics", "containerPort": 9500}]}, ":9500/", None),
        ({"args": ["-a", ":9401", "--collect-interval=5000"]}, ":9401/", 5),
        (exporter_container(args=["-c", "$(EVERY)", "-c=2000"]), ":9400/", 2),
        ({"args": ["-c", "$(EVERY)"], "env": [{"name": "EVERY", "value": "100"}]}, ":9400/", 0.1),
        (
            {"command": ["/bin/bash", "-c"], "args": ["hostname -a x; dcgm-exporter -c 1000"]},
            ":9400/",
            1,
        ),
        ({"command": ["sh", "-c", "exec dcgm-exporter"]}, ":9400/", None),
        ({"livenessProbe": {"httpGet": {"port": 9400, "scheme": "HTTPS"}}}, "https://", None),
    ],
)
def test_settings_come_from_the_spec(container, url, interval):
    source = node_of(pod(container={"name": "exporter", **container})).source
    assert url in source.url
    assert source.collect_interval == interval


@pytest.mark.parametrize(
    ("setting", "others", "spec", "topology", "address"),
    [
        (None, [ENGINE], {}, Topology.EMBEDDED, None),
        ("nvidia-dcgm:5555", [ENGINE], {}, Topology.POD, ("127.0.0.9", 5555)),
        ("nvidia-dcgm:5555", [], {}, Topology.POD, None),
        ("$(NODE_IP)", [ENGINE], {}, Topology.POD, ("127.0.0.9", 5555)),
        ("$(NODE_IP):5556", [], {}, Topology.HOST, ("127.0.0.1", 5556)),
        ("localhost:5555", [], {"hostNetwork": True}, Topology.HOST, ("127.0.0.1", 5555)),
        ("localhost:5555", [], {}, Topology.EMBEDDED, None),
    ],
)
def test_where_the_hostengine_is(setting, others, spec, topology, address):
    exporter = pod(container=exporter_container(hostengine=setting), **spec)
    inventory, stacks = inventory_of(node("a"), exporter, *others)
    assert (stacks["a"].topology, stacks["a"].hostengine_address) == (topology, address)
    if topology is Topology.EMBEDDED:
        assert inventory.nodes[0].runbook.restart_hostengine is None


def test_the_chart_and_the_clouds():
    chart = pod({NAME: "dcgm-exporter"}, namespace="monitoring")
    gke = pod({NAME: "gke-managed-dcgm-exporter"}, namespace="gke-managed-system")
    eks = pod({"app.kubernetes.io/component": "dcgm-exporter"}, namespace="amazon-cloudwatch")
    assert node_of(gke).runbook.where.startswith("GKE manages")
    assert node_of(eks).runbook.where.startswith("EKS manages")
    assert node_of(gke, chart).source.pod == "dcgm-exporter-a"
    aks = node_of(node("a", {"kubernetes.azure.com/dcgm-exporter": "enabled"}))
    assert (aks.source, aks.findings) == (Exporter("http://127.0.0.1:19400/metrics"), ())


def test_a_chart_pod_that_fails_on_a_cpu_node_makes_no_gpu_node():
    assert node_of(node("a", {}), pod(status=waiting("CrashLoopBackOff", 9))) is None
    assert node_of(node("a", {}), pod()).expected is None


def ended(reason, code, ran, before):
    return {
        "reason": reason,
        "exitCode": code,
        "startedAt": stamp(ago(seconds=before + ran)),
        "finishedAt": stamp(ago(seconds=before)),
    }


@pytest.mark.parametrize(
    ("restarts", "reason", "code", "ran", "running_for", "counts"),
    [
        (5, "OOMKilled", 137, 300, 20, True),
        (5, "OOMKilled", 137, 300, 500, True),
        (5, "Error", 2, 60, 40, True),
        (4, "Error", 1, 1, 5, True),
        (4, "Error", 1, 1, 60, False),
        (5, "OOMKilled", 137, 300, 7200, False),
        (40, "OOMKilled", 137, 86400, 20, False),
        (1, "OOMKilled", 137, 300, 20, False),
    ],
)
def test_only_restarts_that_go_on_count(restarts, reason, code, ran, running_for, counts):
    status = running(ago(seconds=running_for), restarts, ended(reason, code, ran, running_for))
    found = node_of(pod(status=status), ENGINE)
    assert codes(found.findings) == ([Code.EXPORTER_RESTARTING] if counts else [])
    assert not (counts and found.starting)


def test_a_pod_that_does_not_run_is_a_missing_exporter():
    pulling = node_of(pod(status=waiting("ImagePullBackOff")))
    assert (pulling.source, pulling.starting) == (None, None)
    assert "ImagePullBackOff" in pulling.findings[0].evidence

    gated = pod(status=waiting("PodInitializing"))
    gated["status"] |= {
        "phase": "Pending",
        "initContainerStatuses": [{"name": "toolkit-validation"}],
    }
    assert codes(node_of(gated).suspects) == [Code.DRIVER_NOT_READY]

    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    unscheduled = pod(nodeName="", affinity={"nodeAffinity": required})
    assert "is not scheduled" in node_of(unscheduled).findings[0].evidence


def test_grace():
    young = pod(status=running(ago(seconds=100)))
    assert "exporter is starting" in node_of(young).starting
    assert node_of(young, grace=60).starting is None


def test_a_driver_that_was_never_deployed():
    labels = {"nvidia.com/gpu.present": "true", f"{DEPLOY}driver": "true"}
    assert codes(node_of(node("a", labels)).suspects) == [Code.DRIVER_NOT_READY]
    assert node_of(node("a", labels, {"nvidia.com/gpu": "8"})).suspects == ()


@pytest.mark.parametrize(
    ("labels", "pods", "state"),
    [
        ({"gpuvigil/exclude": "true"}, [pod()], "excluded"),
        ({f"{DEPLOY}vfio-manager": "true"}, [], "excluded"),
        ({f"{DEPLOY}operands": "false"}, [], "excluded"),
        ({f"{DEPLOY}dcgm-exporter": "false"}, [], "excluded"),
        ({f"{DEPLOY}dcgm-exporter": "false"}, [pod({NAME: "dcgm-exporter"})], None),
        ({f"{DEPLOY}dcgm-exporter": "mine_paused-for-driver-upgrade"}, [], "paused"),
        ({"nvidia.com/gpu-driver-upgrade-state": "drain-required"}, [], "paused"),
        ({"nvidia.com/gpu-driver-upgrade-state": "upgrade-required"}, [], None),
        ({"nvidia.com/mig.config.state": "rebooting"}, [], "paused"),
        ({"nvidia.com/mig.config.state": "failed"}, [], None),
    ],
)
def test_absences(labels, pods, state):
    unavailable = node_of(node("a", operator_labels() | labels), *pods).unavailable
    assert (unavailable and unavailable.state) == state


def test_commands_reach_the_cluster_that_was_audited():
    runbook = node_of(pod(), kubectl=("kubectl", "--context=my cluster")).runbook
    assert runbook.restart_exporter == (
        "kubectl '--context=my cluster' -n gpu-operator delete pod nvidia-dcgm-exporter-a"
    )


@pytest.mark.parametrize(
    ("labels", "capacity", "code"),
    [
        ({"gpuvigil/expect-gpus": "8"}, {}, Code.GPU_MISSING),
        ({}, {"nvidia.com/gpu": "0"}, Code.GPU_MISSING),
        ({}, {}, Code.COUNT_SUSPECT),
        ({"gpuvigil/exclude": "true"}, {}, None),
    ],
)
def test_a_node_that_has_lost_all_its_gpus_stays_in_the_audit(labels, capacity, code):
    found = node_of(node("a", {"nvidia.com/gpu.present": "false"} | labels, capacity))
    assert codes(found.findings) == [code] * bool(code)


@pytest.mark.parametrize(
    ("rebooted", "init_failed", "is_starting"), [(30, False, True), (900, True, False)]
)
def test_after_a_reboot_a_pod_that_is_still_running_gets_its_grace(
    rebooted, init_failed, is_starting
):
    lost = {"reason": "Unknown", "exitCode": 255, "finishedAt": stamp(ago(seconds=rebooted))}
    exporter = pod(status=waiting("PodInitializing", 3, lost))
    init = running(ago(seconds=5), 4, {"exitCode": int(init_failed)}, ready=False)
    exporter["status"]["initContainerStatuses"] = [{"name": "toolkit-validation", **init}]
    found = node_of(exporter)
    assert (bool(found.starting), codes(found.findings)) == (is_starting, [Code.EXPORTER_MISSING])
    assert "waits in its init container" in found.findings[0].evidence


def test_after_a_reboot_a_pod_that_is_pending_again_gets_its_grace():
    lost = {"reason": "Unknown", "exitCode": 255, "finishedAt": stamp(ago(seconds=100))}
    exporter = pod(status={"state": {"terminated": lost}})
    gate = {"name": "gpuvigil-gate", **running(ago(seconds=5), ready=False)}
    exporter["status"] |= {"phase": "Pending", "initContainerStatuses": [gate]}
    assert node_of(exporter).starting


def test_a_failed_upgrade_is_no_maintenance():
    labels = operator_labels() | {"nvidia.com/gpu-driver-upgrade-state": "upgrade-failed"}
    exporter = pod()
    exporter["metadata"]["ownerReferences"] = [
        {"kind": "DaemonSet", "name": "a", "controller": True}
    ]
    found = node_of(node("a", labels), exporter)
    assert (found.unavailable, found.restart_targets.blocker) == (None, None)
