"""The Helm chart on the real control plane, with its own accounts and arguments."""

import base64
import os
import socket
import ssl
from datetime import UTC, datetime, timedelta

import pytest

from gpuvigil.core.model import injection
from gpuvigil.core.model.agent_report import Fault
from gpuvigil.core.model.findings import Code
from gpuvigil.core.model.ledger import Ledger
from gpuvigil.core.model.restart_targets import Role
from gpuvigil.platforms.kubernetes.actions import owner_annotation
from gpuvigil.platforms.kubernetes.client.api import OURS
from gpuvigil.platforms.kubernetes.discovery.pods import LABELS
from gpuvigil.storage.ledger_json import write_ledger
from tests.support.command import gpuvigil
from tests.support.kubernetes import dra, manifests
from tests.support.kubernetes.chart import HOME, arguments_of, container_of, helm, switched_on
from tests.support.kubernetes.kubelet import Kubelet
from tests.support.kubernetes.manifests import DEPLOY, NAMESPACE
from tests.support.kubernetes.release import CONFIG_MAPS, JOBS, LEASES, PODS, Release
from tests.support.kubernetes.webhook import Webhook
from tests.support.nvml.machine import Machine
from tests.support.simulation import deafen
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("chart"), pytest.mark.slow]

ADMISSION = "/apis/admissionregistration.k8s.io/v1"
HOOKS = f"{ADMISSION}/mutatingwebhookconfigurations/{injection.WEBHOOK_CONFIGURATION}"
SECRETS = f"/api/v1/namespaces/{HOME}/secrets"
THEIR_PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
CLIENT, PAUSED = DEPLOY + "client", "paused-for-driver-upgrade"
XID_79 = "gpu.nvidia.com/xid=79:NoSchedule"
FAST = ["--listen=127.0.0.1:0", "--grace=2s", "--lease-duration=3s", "--max-quarantine-percent=100"]


class OperandsKubelet(Kubelet):
    """The simulated kubelet would take our pods for DCGM's."""

    async def _sync(self, pod):
        if pod["metadata"]["namespace"] != HOME:
            await super()._sync(pod)


@pytest.fixture
def release(plane):
    with Release(plane) as release:
        release.enforce("privileged")
        yield release
    dra.clear(plane)


def add_pod(plane, name, labels, owner=None, **spec):
    """A pod that fits no node, so nothing runs it."""
    metadata = {"name": name, "labels": labels, "ownerReferences": [owner] if owner else []}
    spec |= {"nodeSelector": {"test/no-node": "has-this"}}
    spec |= {"containers": [{"name": "main", "image": "main"}]}
    plane.call("POST", THEIR_PODS, {"metadata": metadata, "spec": spec})


def rule(name="new", labels=OURS, effect="NoSchedule", **selector):
    spec = {"deviceSelector": selector, "taint": {"key": "a/b", "effect": effect}}
    return {"metadata": {"name": name, "labels": labels}, "spec": spec}


def run_agent(release, agent, folder, node, number):
    """Run the chart's agent pod for this node, as the kubelet would."""
    machine, daemon_set = (
        Machine(folder / node, node, gpus=2),
        release.workload("daemonsets", "agent"),
    )
    (state := machine.root / "state").mkdir()
    variables = machine.env | {"FAKE_NVML": "/host"}
    prefix = release.confine(
        daemon_set, host=machine.root, state=state, counters=folder, variables=variables
    )
    for name, text in release.plane.call("GET", f"{CONFIG_MAPS}/gpuvigil-agent")["data"].items():
        (folder / name).write_text(text)
    address = f"127.{1 + os.getpid() % 250}.255.{number}"
    (port,) = container_of(daemon_set)["ports"]
    running = agent(
        machine,
        *arguments_of(daemon_set),
        "--kernel-log=/host/kern.log",
        address=f"{address}:{port['containerPort']}",
        prefix=prefix,
    )
    (pod,) = eventually(
        lambda: [it for it in release.pods("agent") if it["spec"].get("nodeName") == node]
    )
    status = manifests.running(datetime.now(UTC) - timedelta(hours=1)) | {"name": "agent"}
    body = {"status": {"phase": "Running", "podIP": address, "containerStatuses": [status]}}
    release.plane.call("PATCH", f"{PODS}/{pod['metadata']['name']}/status", body)
    return running.ready().machine


def leftovers(plane):
    """The chart's objects outside its namespace."""
    kinds = "clusterroles,clusterrolebindings,roles,rolebindings,validatingadmissionpolicies"
    kinds += ",validatingadmissionpolicybindings,mutatingwebhookconfigurations,priorityclasses"
    return plane.kubectl("get", kinds, "-A", "-l", "app.kubernetes.io/name=gpuvigil", "-o", "name")


@pytest.mark.timeout(400)
def test_it_watches_then_repairs_and_quarantines_then_goes(plane, release, watch, agent, tmp_path):
    def start_watch():
        deployment = release.workload("deployments", "watch")
        return watch(*arguments_of(deployment), prefix=release.confine(deployment))

    release.apply({"watch": {"extraArgs": FAST}})
    with OperandsKubelet(plane) as kubelet:
        host = kubelet.add_node("deaf")
        kubelet.install(manifests.operator_daemon_sets())
        watcher = start_watch()
        eventually(lambda: "gpuvigil-ledger" in str(plane.items(CONFIG_MAPS)))
        eventually(lambda: watcher.states() == {"deaf": "ok"})
        assert "no permission" not in watcher.log
        watcher.kill()
        deafen(host)

        agents = {"nodes": [{"key": "test/agent", "operator": "Exists"}]}
        agents |= {"asExporter": True, "counters": "DCGM_FI_DEV_GPU_TEMP, gauge, Heat."}
        parts = switched_on("repair", "quarantine", "agent", agent=agents)
        release.apply(parts | {"watch": {"extraArgs": FAST}, "exporterNamespaces": [NAMESPACE]})
        watcher = start_watch()
        dra.add_node(plane, "dra", {"test/agent": ""})
        dra.add_node(plane, "plugin", {"test/agent": ""}, {"nvidia.com/gpu": "2"})
        machines = [run_agent(release, agent, tmp_path, *it) for it in (("dra", 1), ("plugin", 2))]
        dra.publish(plane, "dra", dra.devices_of(machines[0].uuids))
        watcher.wait_for(node="deaf", action="cured")
        assert kubelet.deletions == [("deaf", "hostengine"), ("deaf", "exporter")]

        for machine in machines:
            machine.log_xid(0, 79, "GPU has fallen off the bus.")
        marked = [("dra", "gpu-1", XID_79)], ["plugin"]
        eventually(lambda: (dra.taints(plane), dra.cordoned(plane)) == marked)
        eventually(lambda: dra.gpu_health(plane, "dra") == "False")
        eventually(lambda: "GpuvigilTaint" in str(plane.items("/api/v1/namespaces/default/events")))
        assert "no permission" not in watcher.log
        watcher.kill()

    add_pod(
        plane,
        "gated",
        {"app": "x"},
        initContainers=[{"name": injection.GATE_CONTAINER, "image": "x"}],
    )
    dra.add_node(plane, "theirs")
    theirs = {"status": {"conditions": [{"type": "GPUHealthy", "status": "True"}]}}
    plane.call("PATCH", "/api/v1/nodes/theirs/status", theirs)
    said = release.uninstall().out
    assert f"dra: kept {XID_79} on gpu-1" in said
    assert "plugin: kept cordon: GPU 0 (GPU-" in said
    assert said.endswith(f"until they are replaced:\n  {NAMESPACE}/gated\n")
    assert (dra.taints(plane), dra.cordoned(plane)) == marked
    health = {it: dra.gpu_health(plane, it) for it in ("deaf", "dra", "plugin", "theirs")}
    assert health == {"deaf": None, "dra": None, "plugin": None, "theirs": "True"}
    assert (plane.items(LEASES), leftovers(plane)) == ([], "")
    assert "gpuvigil-ledger" not in str(plane.items(CONFIG_MAPS))

    # Without the ledger, the marks themselves name their faults.
    again = gpuvigil("uninstall", "-n", HOME, "--kubeconfig", plane.kubeconfig)
    assert again.out.count(": kept ") == 2
    release.apply({"uninstall": {"liftMarks": True}})
    assert "plugin: uncordoned the node" in release.uninstall().out
    assert (dra.taints(plane), dra.cordoned(plane)) == ([], [])


def test_uninstalling_by_hand_waits_for_the_watch(plane, release):
    def uninstall():
        return gpuvigil("uninstall", "-n", HOME, "--timeout=1ms", "--kubeconfig", plane.kubeconfig)

    release.apply({})
    (pod,) = eventually(lambda: release.pods("watch"))
    plane.call("POST", CONFIG_MAPS, {"metadata": {"name": "gpuvigil-ledger"}})
    result = uninstall()
    assert result.code == 2
    assert f"a watch still runs in {pod['metadata']['name']}" in result.err
    assert "gpuvigil-ledger" in str(plane.items(CONFIG_MAPS))


def test_uninstalling_stops_for_a_watch_outside_the_cluster(plane, release, watch):
    cluster = ("-n", HOME, "--kubeconfig", plane.kubeconfig)
    watch(*cluster, "--repair", "--lease-duration=4s")
    eventually(lambda: plane.items(LEASES))
    result = gpuvigil("uninstall", *cluster)
    assert (result.code, result.out) == (2, "")
    assert "a watch still holds the lease" in result.err


def test_uninstalling_lifts_the_marks_that_stand_for_no_fault(plane, release):
    def add_rule(name, node, *faults, labels=OURS):
        body = rule(name, labels, driver="gpu.nvidia.com", pool=node, device=name)
        machine = uids.get(node, "of a node that is gone")
        body["metadata"]["annotations"] = owner_annotation.annotation(name, node, machine, faults)
        plane.call("POST", dra.RULES, body)

    dra.add_node(plane, "a")
    dra.add_node(plane, "hands-off", {"gpuvigil/hands-off": "true"})
    uids = {it["metadata"]["name"]: it["metadata"]["uid"] for it in plane.items("/api/v1/nodes")}
    fault = Fault("one", Code.XID, "XID 79", 0, pci="0000:18:00", xid=79)
    add_rule("informs", "a")
    add_rule("waived", "a", fault)
    add_rule("orphan", "gone", fault)
    add_rule("vetoed", "hands-off", fault)
    add_rule("theirs", "a", fault, labels={})
    ledger = write_ledger(Ledger(closed={"a": (fault.id,), "hands-off": (fault.id,)}), 0)
    body = {"metadata": {"name": "gpuvigil-ledger"}, "data": {"ledger.json": ledger}}
    plane.call("POST", CONFIG_MAPS, body)

    assert gpuvigil("uninstall", "-n", HOME, "--kubeconfig", plane.kubeconfig).code == 0
    assert [device for _, device, _ in dra.taints(plane)] == ["theirs", "vetoed"]


def test_the_watchs_token_does_no_more_than_we_say(plane, release):
    def answer(method, path, body=None):
        try:
            client.text(method, path + ("" if method == "GET" else "?dryRun=All"), body)
        except OSError as error:
            return str(error)
        return "allowed"

    parts = switched_on("repair", "quarantine", "agent", exporterLabels={"team": "a", "is": "it"})
    release.apply(parts)
    client = release.client_of(release.workload("deployments", "watch"))

    # The collector cannot judge an owner of an unknown kind, and no controller adopts its pods.
    owner = {"apiVersion": "test/v1", "kind": "DaemonSet", "name": "x", "uid": "x"}
    ours = [
        {key: value}
        for (key, value), role in LABELS.items()
        if role in (Role.EXPORTER, Role.HOSTENGINE) and "managed" not in value
    ]
    ours.append(parts["exporterLabels"])
    others = [{}, {"team": "a"}, {"app": "nvidia-driver-daemonset"}, {"k8s-app": "nvidia-dcgm"}]
    for number, labels in enumerate([*ours, *others]):
        add_pod(plane, f"pod-{number}", labels, owner)
    add_pod(plane, "bare", {"app": "nvidia-dcgm"})
    one = {"driver": "gpu.nvidia.com", "pool": "a", "device": "gpu-0"}
    plane.call("POST", dra.RULES, rule("ours", effect="NoExecute", **one))
    plane.call("POST", dra.RULES, rule("theirs", {}, **one))
    for name in ("free", "cordoned"):
        plane.call("POST", "/api/v1/nodes", manifests.node(name, {"kept": "yes"}))
    plane.call("PATCH", "/api/v1/nodes/cordoned", {"spec": {"unschedulable": True}})

    free, cordoned = "/api/v1/nodes/free", "/api/v1/nodes/cordoned"
    mark = {"metadata": {"annotations": {"gpuvigil/mark": "x"}}}
    ready, healthy = ({"type": it, "status": "True"} for it in ("Ready", "GPUHealthy"))
    fields, one_gpu = "only a node's cordon", "only one NVIDIA GPU"
    pod_paths = [f"{THEIR_PODS}/pod-{number}" for number in range(len(ours) + len(others))]
    expected = [
        *(("allowed", "DELETE", path) for path in pod_paths[: len(ours)]),
        *(("only exporter and hostengine", "DELETE", path) for path in pod_paths[len(ours) :]),
        ("that a DaemonSet replaces", "DELETE", f"{THEIR_PODS}/bare"),
        ("allowed", "POST", dra.RULES, rule(**one)),
        (one_gpu, "POST", dra.RULES, rule()),
        (one_gpu, "POST", dra.RULES, rule() | {"spec": {"taint": rule()["spec"]["taint"]}}),
        (one_gpu, "POST", dra.RULES, rule(driver="gpu.nvidia.com", pool="a")),
        (one_gpu, "POST", dra.RULES, rule(driver="gpu.nvidia.com", device="gpu-0")),
        (one_gpu, "POST", dra.RULES, rule(**one | {"driver": "nic.example"})),
        ("only with NoSchedule or None", "POST", dra.RULES, rule(effect="NoExecute", **one)),
        ("labelled as its own", "POST", dra.RULES, rule(labels={}, **one)),
        ("allowed", "DELETE", f"{dra.RULES}/ours"),
        ("labelled as its own", "DELETE", f"{dra.RULES}/theirs"),
        ("allowed", "PATCH", free, mark | {"spec": {"unschedulable": True}}),
        ("must mark its cordon", "PATCH", free, {"spec": {"unschedulable": True}}),
        ("anyone else's", "PATCH", cordoned, {"spec": {"unschedulable": None}}),
        ("anyone else's", "PATCH", cordoned, mark),
        (fields, "PATCH", free, {"metadata": {"labels": {"kept": None}}}),
        (fields, "PATCH", free, {"metadata": {"annotations": {"other": "x"}}}),
        (fields, "PATCH", free, {"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}}),
        (fields, "PATCH", f"{free}/status", {"metadata": {"labels": {"new": "x"}}}),
        (fields, "PATCH", f"{free}/status", {"status": {"capacity": {"cpu": "1"}}}),
        ("allowed", "PATCH", f"{free}/status", {"status": {"conditions": [ready, healthy]}}),
        ("no condition but", "PATCH", f"{free}/status", {"status": {"conditions": [healthy]}}),
        ("cannot delete", "DELETE", free),
        ("cannot list", "GET", f"/api/v1/namespaces/{HOME}/secrets"),
        ("cannot get", "GET", f"/api/v1/namespaces/{HOME}/secrets/sh.helm.release.v1.gpuvigil.v1"),
        ("cannot get", "GET", f"{CONFIG_MAPS}/kube-root-ca.crt"),
    ]
    # Admission policies take effect a moment after they are created.
    eventually(lambda: "gpuvigil may" in answer("POST", dra.RULES, rule()))
    eventually(lambda: "gpuvigil may" in answer("DELETE", f"{THEIR_PODS}/bare"))
    eventually(lambda: "gpuvigil must" in answer("PATCH", cordoned, mark))
    for words, *request in expected:
        assert words in answer(*request), request

    def type_checks():
        policies = plane.items(f"{ADMISSION}/validatingadmissionpolicies")
        return [it["status"].get("typeChecking") for it in policies]

    eventually(lambda: None not in type_checks())
    assert type_checks() == [{}] * 3


def test_the_agent_runs_on_gpu_nodes_and_leaves_for_each_operators_upgrade(plane, release):
    def placed():
        pods = (it for it in release.pods("agent") if "deletionTimestamp" not in it["metadata"])
        return sorted(
            (pod["spec"].get("nodeName", ""), CLIENT in pod["spec"].get("nodeSelector", {}))
            for pod in pods
        )

    operands = {DEPLOY + "operator-validator": "true", DEPLOY + "dcgm-exporter": "false"}
    leaving = {
        "new": (operands | {CLIENT: "true"}, {CLIENT: PAUSED}),
        "old": (operands, {DEPLOY + "operator-validator": PAUSED}),
        "old-drained": (operands, {"nvidia.com/gpu-driver-upgrade-state": "drain-required"}),
        "old-mig": (operands, {DEPLOY + "device-plugin": "paused-for-mig-change"}),
        "dra": ({DEPLOY + "dra-validator": "true"}, {DEPLOY + "dra-validator": PAUSED}),
    }
    never = {
        "cpu": {"nvidia.com/gpu.present": "false"},
        "excluded": {"gpuvigil/exclude": "true", CLIENT: "true"},
        "opted-out": {CLIENT: "false"},
        "vm": {"nvidia.com/gpu.workload.config": "vm-passthrough"},
    }
    for name, labels in (never | {name: it for name, (it, _) in leaving.items()}).items():
        dra.add_node(plane, name, labels)
    dra.add_node(plane, "queued", {"nvidia.com/gpu-driver-upgrade-state": "upgrade-required"})
    taint = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
    plane.call(
        "PATCH", "/api/v1/nodes/queued", {"spec": {"taints": [taint], "unschedulable": True}}
    )

    release.apply(switched_on("agent"))
    # The operator waits only for pods with its label in their nodeSelector.
    everywhere = sorted((name, name == "new") for name in (*leaving, "queued"))
    eventually(lambda: placed() == everywhere)
    for pod in release.pods("agent"):
        assert not any("projected" in volume for volume in pod["spec"]["volumes"])
        assert (pod["spec"]["priority"], pod["spec"]["preemptionPolicy"]) == (10**9, "Never")

    for name, (_, pause) in leaving.items():
        plane.label(name, pause)
    eventually(lambda: placed() == [("queued", False)])
    plane.call("DELETE", PODS, {"gracePeriodSeconds": 0})
    for name, (labels, pause) in leaving.items():
        plane.label(name, {key: labels.get(key) for key in pause})
    eventually(lambda: placed() == everywhere)


def assert_trusted(release, folder, deployment):
    """Check that the API server would trust the webhook when it runs with these files."""
    client = release.plane.call("GET", HOOKS)["webhooks"][0]["clientConfig"]
    tls = ssl.create_default_context(cadata=base64.b64decode(client["caBundle"]).decode())
    name = "{name}.{namespace}.svc".format(**client["service"])
    prefix = release.confine(deployment, tls=folder)
    with (
        Webhook(folder.parent, *arguments_of(deployment), prefix=prefix) as webhook,
        socket.create_connection(("127.0.0.1", webhook.port)) as plain,
        tls.wrap_socket(plain, server_hostname=name) as connection,
    ):
        path = container_of(deployment)["readinessProbe"]["httpGet"]["path"]
        connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        assert b" 200 " in connection.recv(100)


def test_watch_and_webhook_are_restricted_and_an_upgrade_keeps_what_is_there(
    plane, release, tmp_path
):
    def certificate():
        client = plane.call("GET", HOOKS)["webhooks"][0]["clientConfig"]
        return client, plane.call("GET", f"{SECRETS}/{secret}")["data"]

    release.enforce("restricted")
    plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": "nowhere"}})
    plane.call("POST", SECRETS, {"metadata": {"name": "pull"}, "stringData": {"a": "b"}})
    values = switched_on("webhook", webhook={"alsoGate": ["mig-manager"]})
    release.apply(values | {"imagePullSecrets": ["pull"]})
    eventually(lambda: (len(release.pods("watch")), len(release.pods("webhook"))) == (1, 2))
    deployment = release.workload("deployments", "webhook")
    (copy,) = plane.items("/api/v1/namespaces/nowhere/secrets")
    assert copy["data"] == {"a": "Yg=="}
    assert f"--image-pull-secret={copy['metadata']['name']}" in arguments_of(deployment)

    secret = deployment["spec"]["template"]["spec"]["volumes"][0]["secret"]["secretName"]
    client, files = certificate()
    (mounted := tmp_path / "mounted").mkdir()
    for name, data in files.items():
        (mounted / name).write_bytes(base64.b64decode(data))
    assert_trusted(release, mounted, deployment)

    # As AKS's admissions enforcer does.
    edited = plane.call("GET", HOOKS)
    for hook in edited["webhooks"]:
        aks = {"key": "kubernetes.azure.com/managedby", "operator": "NotIn", "values": ["aks"]}
        hook["namespaceSelector"]["matchExpressions"] = [aks]
    plane.call("PUT", f"{HOOKS}?fieldManager=admissionsenforcer", edited)
    release.apply(switched_on("webhook", "repair"))
    assert certificate() == (client, files)


def test_a_chart_that_is_only_rendered_starts_no_job_and_keeps_its_certificate(
    plane, release, tmp_path
):
    def certify(folder):
        folder.mkdir()
        (init,) = deployment["spec"]["template"]["spec"]["initContainers"]
        eventually(lambda: release.run(deployment, init, tls=folder).code == 0)
        return (folder / "tls.crt").read_text()

    release.enforce("restricted")
    try:
        release.apply(switched_on("webhook"), rendered=True)
        eventually(lambda: len(release.pods("webhook")) == 2)
        deployment = release.workload("deployments", "webhook")
        first = certify(tmp_path / "first")
        assert "configured" not in "".join(
            line
            for line in release.apply(switched_on("webhook"), rendered=True).splitlines()
            if line.startswith("secret")
        )
        assert_trusted(release, tmp_path / "first", deployment)
        assert certify(tmp_path / "second") == first
        assert plane.items(JOBS) == []
        assert "uninstall" not in leftovers(plane)
    finally:
        objects = helm("template", values=switched_on("webhook"))
        plane.kubectl("delete", "--wait=false", "-f", "-", stdin=objects)


def test_switching_quarantine_off_takes_back_what_it_said(plane, release, watch):
    release.apply(
        switched_on("quarantine", "agent", agent={"nodes": [{"key": "a", "operator": "Exists"}]})
    )
    for name, reason in (("ours", "GpusWell"), ("theirs", "Fine")):
        dra.add_node(plane, name)
        conditions = [{"type": "GPUHealthy", "status": "True", "reason": reason}]
        plane.call("PATCH", f"/api/v1/nodes/{name}/status", {"status": {"conditions": conditions}})
    release.apply({"watch": {"extraArgs": FAST}})
    deployment = release.workload("deployments", "watch")
    watch(*arguments_of(deployment), prefix=release.confine(deployment))
    eventually(lambda: dra.gpu_health(plane, "ours") == "Unknown")
    assert dra.gpu_health(plane, "theirs") == "True"
    release.apply({})
    assert "nodes/status" not in plane.kubectl("get", "clusterrole", "gpuvigil-cluster", "-o=yaml")
