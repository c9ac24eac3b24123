"""`watch --quarantine` with the real scheduler, the real agent and the fake NVML."""

import json
import re
import tarfile

import pytest

from gpuvigil.core.model.injection import TOLERATED_TAINTS
from tests.support.command import ROOT, gpuvigil
from tests.support.kubernetes import dra, manifests
from tests.support.kubernetes.control_plane import SLICES, TOOLS
from tests.support.kubernetes.dra import cordoned, gpu_health, placement, taints
from tests.support.kubernetes.manifests import DEPLOY, NAMESPACE
from tests.support.kubernetes.roles import account_with, manual_role
from tests.support.nvml.machine import GPU_IS_LOST, HANG, REMAP_FAILURE, UNKNOWN, Machine
from tests.support.on_call import run_printed
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("quarantine")

XID_79 = "gpu.nvidia.com/xid=79:NoSchedule"
UPGRADE = "nvidia.com/gpu-driver-upgrade-state"
PLUGIN = {"nvidia.com/gpu": "2"}


@pytest.fixture(autouse=True)
def _dra(plane):
    plane.call(
        "POST", f"{dra.DRA}/deviceclasses", {"metadata": {"name": "gpu.nvidia.com"}, "spec": {}}
    )
    yield
    dra.clear(plane)
    plane.call("DELETE", f"{dra.DRA}/deviceclasses")


@pytest.fixture
def gpu_node(plane, agent, tmp_path):
    """A node of two GPUs with its agent. With a capacity, the device plugin hands them out."""

    def add(name, capacity=None, labels=None, namespace="default", machine=None, mig=0):
        machine = machine or Machine(tmp_path / name, name, gpus=2)
        machine.set(0, mig=mig)
        running = agent(machine, "-c", "500", "--deadline=2s")
        dra.add_node(plane, name, labels, capacity)
        dra.add_agent_pod(plane, name, (running.host, running.port), namespace)
        if not capacity:
            instances = {0: [machine.mig_uuid(0, it) for it in range(mig)]} if mig else None
            dra.publish(plane, name, dra.devices_of(machine.uuids, instances))
        return running.ready()

    return add


@pytest.fixture
def quarantining(plane, watch):
    def start(*args, kubeconfig=plane.kubeconfig):
        fast = ("--via=direct", "--hold=1s", "--lease-duration=4s", "--grace=0")
        return watch("--kubeconfig", kubeconfig, "--quarantine", *fast, *args)

    return start


def set_cordon(plane, node, value):
    plane.kubectl("cordon" if value else "uncordon", node)


def test_work_stays_off_a_broken_gpu_until_it_is_proven_well(plane, gpu_node, quarantining):
    running = gpu_node("a")
    machine, (broken, well) = running.machine, running.machine.uuids
    more_rules = manual_role("quarantine.md").partition("rules:\n")[2]
    roles = manual_role("watch.md").replace("---\n", f"{more_rules}---\n")
    watcher = quarantining(kubeconfig=account_with(plane, "marker", roles))
    dra.add_workload(plane, "running", [broken])
    assert eventually(lambda: placement(plane, "running")) == "gpu-1"
    eventually(lambda: gpu_health(plane, "a") == "True")

    machine.log_xid(0, 79, "GPU has fallen off the bus.")
    assert eventually(lambda: taints(plane)) == [("a", "gpu-1", XID_79)]
    (rule,) = plane.items(dra.RULES)
    machine.log_xid(0, 43)
    machine.log_xid(1, 43)
    eventually(lambda: gpu_health(plane, "a") == "False")
    watcher.sweep(3)
    assert (plane.items(dra.RULES), cordoned(plane)) == ([rule], [])
    assert placement(plane, "running") == "gpu-1"
    shown = gpuvigil("status", "--kubeconfig", plane.kubeconfig).out
    assert f"mark: {XID_79} on gpu-1" in shown
    assert f"gpuvigil release a {broken}" in shown

    plane.call("DELETE", "/api/v1/namespaces/default/pods/running", {"gracePeriodSeconds": 0})
    claim = f"{dra.DRA}/namespaces/default/resourceclaims/running"
    eventually(lambda: "allocation" not in plane.call("GET", claim).get("status", {}))
    dra.add_workload(plane, "any", [broken, well])
    assert eventually(lambda: placement(plane, "any")) == "gpu-0"
    dra.add_workload(plane, "picky", [broken])
    assert eventually(lambda: placement(plane, "picky")) == "refused"

    running.reboot()
    eventually(lambda: placement(plane, "picky") == "gpu-1")
    assert "the node has rebooted" in watcher.wait_for(action="untaint")["detail"]
    eventually(lambda: (gpu_health(plane, "a"), watcher.states()) == ("True", {"a": "ok"}))
    eventually(lambda: "GpuvigilUntaint" in plane.kubectl("describe", "node", "a"))
    assert "no permission" not in watcher.log
    assert watcher.log.count("does not support the taint effect None") == 1


def test_mig_and_a_name_that_changes_and_the_marks_of_others(plane, gpu_node, quarantining):
    running = gpu_node("a", mig=2)
    machine, watcher = running.machine, quarantining()
    machine.log_xid(0, 119, instance=7)
    taint = "gpu.nvidia.com/xid=119:NoSchedule"
    eventually(
        lambda: taints(plane) == [("a", f"gpu-1-mig-1g10gb-19-{it}", taint) for it in (0, 1)]
    )
    dra.add_workload(plane, "sibling", [machine.mig_uuid(0, 1)])
    assert eventually(lambda: placement(plane, "sibling")) == "refused"

    plane.call("DELETE", SLICES)
    watcher.sweep(3)
    assert (len(taints(plane)), cordoned(plane)) == (2, [])
    dra.publish(
        plane,
        "a",
        [manifests.device(7, machine.uuids[0]), manifests.device(1, machine.uuids[1])],
        2,
    )
    eventually(lambda: taints(plane) == [("a", "gpu-7", taint)])

    plane.call("DELETE", dra.RULES)
    eventually(
        lambda: any("gpuvigil release a" in it["detail"] for it in watcher.events(action="taint"))
    )
    manual = re.search(r"<<EOF\n(.*?)EOF", (ROOT / "docs/quarantine.md").read_text(), re.DOTALL)[1]
    plane.kubectl(
        "apply", "-f-", stdin=manual.replace("pool: gpu-a, device: gpu-3", "pool: a, device: gpu-7")
    )
    watcher.sweep(2)
    machine.unload_module()
    machine.load_module()
    eventually(lambda: taints(plane) == [("a", "gpu-7", "example.com/evict:NoExecute")])
    eventually(
        lambda: "of the rule evict-gpu-a-gpu-3" in watcher.events(action="untaint")[-1]["detail"]
    )


def test_what_only_looks_like_a_fault(plane, gpu_node, quarantining, tmp_path):
    scarred = Machine(tmp_path / "old-line", "old-line", gpus=2)
    scarred.log_xid(0, 79)
    gpu_node("old-line", machine=scarred).machine.log_xid(1, 43)
    troubled, foreign = gpu_node("troubled"), gpu_node("foreign", PLUGIN, namespace=NAMESPACE)
    foreign.machine.log_xid(0, 79)
    # This node's agent reports the GPUs of another node.
    dra.add_node(plane, "liar")
    dra.add_agent_pod(plane, "liar", (foreign.host, foreign.port))
    dra.publish(plane, "liar", dra.devices_of(["GPU-1", "GPU-2"]))
    watcher = quarantining("--max-quarantine-percent=100")
    watcher.wait_for(node="foreign", reason="no-witness")

    for how, state in ((UNKNOWN, "failed"), (HANG, "hung")):
        troubled.machine.misbehave(how)
        eventually(lambda: troubled.driver() == state)  # noqa: B023
        watcher.sweep(2)
    troubled.machine.misbehave(None)
    plane.label("troubled", {UPGRADE: "pod-restart-required"})
    troubled.machine.unload_module()
    watcher.sweep(3)
    plane.label("troubled", {UPGRADE: "upgrade-done"})
    troubled.stop()
    watcher.wait_for(node="troubled", code="exporter-down")
    assert (taints(plane), cordoned(plane), watcher.events(event="acted")) == ([], [], [])
    healths = [gpu_health(plane, it) for it in ("old-line", "troubled", "foreign", "liar")]
    assert healths == ["Unknown"] * 4


def test_the_fallback_and_its_budget_and_other_peoples_cordons(plane, gpu_node, quarantining):
    first, second = gpu_node("first", PLUGIN), gpu_node("second", PLUGIN)
    watcher = quarantining()
    first.machine.misbehave(GPU_IS_LOST, gpu=1)
    assert "as a fallback" in watcher.wait_for(action="cordon")["detail"]
    second.machine.log_xid(0, 48)
    watcher.wait_for(node="second", reason="quarantine-budget")
    assert (cordoned(plane), taints(plane)) == (["first"], [])
    assert watcher.metric("node_refused", node="second", reason="quarantine-budget") == 1
    set_cordon(plane, "first", False)
    eventually(lambda: cordoned(plane) == ["first"])

    set_cordon(plane, "second", True)
    first.machine.misbehave(None, gpu=1)
    first.reboot()
    eventually(lambda: watcher.metric("node_quarantined", node="second") == 1)
    second.reboot()
    watcher.wait_for(node="second", event="cleared", code="xid")
    watcher.sweep(2)
    assert cordoned(plane) == ["second"]
    assert not any(
        it["metadata"].get("annotations", {}).get("gpuvigil/mark")
        for it in plane.items("/api/v1/nodes")
    )


def test_a_driver_upgrade_is_never_in_our_way_nor_we_in_its(plane, gpu_node, quarantining):
    running = gpu_node("a", PLUGIN)
    watcher = quarantining()
    plane.label("a", {UPGRADE: "drain-required"})
    set_cordon(plane, "a", True)
    eventually(lambda: watcher.states() == {"a": "paused"})
    running.machine.log_xid(0, 79)
    watcher.wait_for(reason="paused")
    set_cordon(plane, "a", False)
    watcher.sweep(3)
    assert cordoned(plane) == []
    plane.label("a", {UPGRADE: "upgrade-done"})
    eventually(lambda: cordoned(plane) == ["a"])

    plane.label("a", {UPGRADE: "pod-restart-required"})
    running.reboot()
    watcher.sweep(10)
    held = gpuvigil("release", "a", "--kubeconfig", plane.kubeconfig)
    assert (held.code, "during maintenance" in held.out, cordoned(plane)) == (1, True, ["a"])
    plane.label("a", {UPGRADE: "upgrade-done"})
    eventually(lambda: cordoned(plane) == [])


def test_our_cordon_stays_while_another_tool_empties_the_node(plane, gpu_node, quarantining):
    running, path = gpu_node("a", PLUGIN), "/api/v1/nodes/a"
    watcher = quarantining()
    running.machine.log_xid(0, 79)
    watcher.wait_for(action="cordon")
    kured = "weave.works/kured-reboot-in-progress"
    plane.call("PATCH", path, {"metadata": {"annotations": {kured: "2026-01-01T00:00:00Z"}}})
    running.reboot()
    assert "kured" in watcher.wait_for(event="refused")["detail"]
    taint = {"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}
    plane.call(
        "PATCH", path, {"metadata": {"annotations": {kured: None}}, "spec": {"taints": [taint]}}
    )
    watcher.sweep(8)
    assert cordoned(plane) == ["a"]
    plane.call("PATCH", path, {"spec": {"taints": None}})
    watcher.wait_for(action="uncordon")
    assert "this replica is the leader" in watcher.log


def test_gpu_healthy_is_true_only_while_that_is_seen(plane, gpu_node, quarantining):
    names = ("released", "no-pod", "not-ready", "excluded", "hands-off", "switched-off")
    agents = {name: gpu_node(name, PLUGIN) for name in names}
    watcher = quarantining()
    eventually(lambda: {gpu_health(plane, it) for it in names} == {"True"})

    agents["released"].machine.log_xid(0, 79)
    watcher.wait_for(action="cordon")
    assert gpuvigil("release", "released", "--kubeconfig", plane.kubeconfig).code == 0
    plane.call(
        "DELETE", "/api/v1/namespaces/default/pods/gpuvigil-agent-no-pod", {"gracePeriodSeconds": 0}
    )
    conditions = plane.call("GET", "/api/v1/nodes/not-ready")["status"]["conditions"]
    conditions = [it | {"status": "False"} if it["type"] == "Ready" else it for it in conditions]
    plane.call("PATCH", "/api/v1/nodes/not-ready/status", {"status": {"conditions": conditions}})
    plane.label("excluded", {"gpuvigil/exclude": "true"})
    plane.label("hands-off", {"gpuvigil/hands-off": "true"})
    agents["hands-off"].machine.log_xid(0, 79)
    eventually(lambda: {gpu_health(plane, it) for it in names[1:-1]} == {"Unknown"})
    watcher.sweep(3)
    assert gpu_health(plane, "released") == "False"
    watcher.wait_for(event="raised", node="no-pod", code="agent-unheard")

    plane.kubectl("label", "configmap", "gpuvigil-ledger", "gpuvigil/hands-off=true")
    watcher.sweep(3)
    agents["switched-off"].stop()
    eventually(lambda: gpu_health(plane, "switched-off") == "Unknown")


def test_nothing_but_proof_or_a_person_lifts_a_mark(plane, gpu_node, quarantining):
    running, cluster = gpu_node("a"), ("--kubeconfig", plane.kubeconfig)
    machine, watcher = running.machine, quarantining()
    machine.log_xid(0, 79)
    machine.set_field(1, REMAP_FAILURE, 1)
    marks = [("a", "gpu-0", "gpuvigil/memory-failed:NoSchedule"), ("a", "gpu-1", XID_79)]
    eventually(lambda: taints(plane) == marks)

    watcher.process.terminate()
    watcher.process.wait()
    running.stop()
    (running.state / "agent.json").unlink()
    plane.call("DELETE", "/api/v1/namespaces/default/configmaps/gpuvigil-ledger")
    running.start()
    watcher = quarantining()
    watcher.wait_for(event="raised", code="xid")
    watcher.sweep(10)
    assert taints(plane) == marks
    status = json.loads(gpuvigil("status", "--format=json", *cluster).out)
    assert [it["code"] for it in status["quarantines"]] == ["xid", "memory-failed"]

    assert "is not a GPU with a fault on a" in gpuvigil("release", "a", "GPU-9", *cluster).err
    assert gpuvigil("release", "a", machine.uuids[1], *cluster).code == 0
    watcher.sweep(3)
    eventually(lambda: taints(plane) == marks[1:])
    assert gpuvigil("release", "--all", *cluster).code == 0
    watcher.wait_for(event="cleared", code="xid")
    eventually(lambda: taints(plane) == [])
    machine.log_xid(0, 79)
    eventually(lambda: taints(plane) == marks[1:])
    plane.call("DELETE", "/api/v1/nodes/a")
    eventually(lambda: taints(plane) == [])


@pytest.mark.parametrize("tolerant", [False, True])
def test_the_operators_dra_stack_is_not_locked_out(plane, gpu_node, quarantining, tolerant):
    running = gpu_node("a", labels={DEPLOY + "dra-validator": "true"})
    tolerations = [{"key": key, "operator": "Exists"} for key in TOLERATED_TAINTS] * tolerant
    labels = {"app": "nvidia-operator-validator"}
    dra.add_workload(
        plane, "validator", labels=labels, allocationMode="All", tolerations=tolerations
    )
    eventually(lambda: placement(plane, "validator") not in (None, "refused"))
    watcher = quarantining()
    running.machine.log_xid(0, 79)
    watcher.wait_for(event="acted")
    assert (cordoned(plane), len(taints(plane))) == (([], 1) if tolerant else (["a"], 0))


def test_a_rule_gives_way_to_an_operator_pod_that_it_keeps_pending(plane, gpu_node, quarantining):
    running, first = gpu_node("a"), quarantining()
    running.machine.log_xid(0, 79)
    eventually(lambda: taints(plane))
    first.process.terminate()
    plane.label("a", {DEPLOY + "dra-validator": "true", UPGRADE: "validation-required"})
    here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}
    affinity = {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}
        }
    }
    spec = {"affinity": affinity, "tolerations": [{"operator": "Exists"}]}
    labels = {"app": "nvidia-operator-validator"}
    dra.add_workload(plane, "validator", labels=labels, spec=spec, allocationMode="All")
    assert eventually(lambda: placement(plane, "validator")) == "refused"
    quarantining()
    eventually(lambda: placement(plane, "validator").startswith("gpu-"))
    assert (cordoned(plane), taints(plane)) == (["a"], [])


def test_an_incident_needs_only_the_printed_commands(plane, gpu_node, quarantining, chat):
    running = gpu_node("a", PLUGIN, {"pool": "train"})
    gpu_node("b", PLUGIN, {"pool": "serve"})
    watcher = quarantining(f"--notify={chat.url}", "--selector=pool=train")
    eventually(lambda: watcher.states() == {"a": "ok"})
    running.machine.log_xid(1, 79)
    message = chat.wait_for("cordon for xid")
    assert f"GPU 1 ({running.machine.uuids[1]}, PCI 0000:19:00)" in message

    shown = run_printed(message, "gpuvigil status")
    assert "mark: cordon" in shown
    drain, reboot, uncordon = re.findall(r"`(kubectl [^`]+)`", shown)[:3]
    assert "drain a" in drain
    assert re.search("node/a .* reboot$", reboot)
    # No kubelet would end the agent's pod, which a real cluster's DaemonSet owns.
    plane.kubectl("delete", "pod", "--field-selector=spec.nodeName=a", "--force")
    run_printed(shown.partition("next:")[2], "kubectl", TOOLS)
    running.reboot()
    dra.add_agent_pod(plane, "a", (running.host, running.port))

    chat.wait_for("xid ended")
    run_printed(f"`{uncordon}`", "kubectl", TOOLS)
    eventually(lambda: "1 node: 1 ok" in run_printed(message, "gpuvigil status"))
    assert cordoned(plane) == []


def test_release_takes_a_dra_device(plane, gpu_node, quarantining):
    running = gpu_node("a")
    watcher = quarantining()
    running.machine.log_xid(0, 79)
    assert "DRA device gpu-1)" in watcher.wait_for(action="taint")["detail"]
    assert gpuvigil("release", "a", "gpu-1", "--kubeconfig", plane.kubeconfig).code == 0
    assert taints(plane) == []


def test_a_failed_check_is_tainted_until_it_passes(plane, gpu_node, quarantining):
    running, watcher = gpu_node("a"), quarantining()
    machine = running.machine
    eventually(lambda: gpu_health(plane, "a") == "True")
    machine.set(1, width=4)
    eventually(lambda: "degraded: pcie-width on GPU 1" in plane.kubectl("describe", "node", "a"))
    assert watcher.metric("gpus_degraded") == 1
    eventually(
        lambda: (
            "pcie-width (degraded): GPU 1"
            in gpuvigil("status", "--kubeconfig", plane.kubeconfig).out
        )
    )
    assert (taints(plane), gpu_health(plane, "a")) == ([], "True")

    machine.set(0, links_down=1)
    taint = [("a", "gpu-1", "gpuvigil/unhealthy=nvlink-down:NoSchedule")]
    assert eventually(lambda: taints(plane)) == taint
    dra.add_workload(plane, "picky", [machine.uuids[0]])
    assert eventually(lambda: placement(plane, "picky")) == "refused"
    running.reboot()
    running.ready().sample(6)
    assert (taints(plane), gpu_health(plane, "a")) == (taint, "False")
    machine.set(0, links_down=0)
    assert "the check nvlink-down passes" in watcher.wait_for(action="untaint")["detail"]


def test_an_incident_names_its_pods_and_outlives_a_crash_and_a_leader(
    plane, gpu_node, quarantining, tmp_path
):
    running, cluster = gpu_node("a"), ("--kubeconfig", plane.kubeconfig)
    broken, well = running.machine.uuids
    dra.add_workload(plane, "hit", [broken])
    dra.add_workload(plane, "beside", [well])
    for name, limits in (("plugin", {"nvidia.com/gpu": "1"}), ("no-gpu", {})):
        containers = [{"name": "main", "image": "work", "resources": {"limits": limits}}]
        pod = {"metadata": {"name": name}, "spec": {"nodeName": "a", "containers": containers}}
        plane.call("POST", "/api/v1/namespaces/default/pods", pod)
    eventually(lambda: placement(plane, "hit") and placement(plane, "beside"))
    first = quarantining()
    eventually(lambda: first.metric("acting"))
    second = quarantining()

    def faults():
        answer = json.loads(gpuvigil("history", *cluster, "--format=json").out)
        return [it for it in answer["incidents"] if it["kind"] == "gpu"]

    def told():
        events = plane.items("/api/v1/namespaces/default/events")
        return sorted(
            it["involvedObject"]["name"] for it in events if it["reason"] == "GpuvigilGpuFault"
        )

    running.machine.log_xid(0, 79, "GPU has fallen off the bus.")
    eventually(lambda: told() == ["hit", "plugin"])
    first.kill()
    eventually(lambda: second.metric("acting"))
    (incident,) = eventually(lambda: [it for it in faults() if it["workloads"]])
    assert (incident["gpu"], incident["xid"], incident["end"]) == (broken, 79, None)
    assert incident["workloads"] == ["default/hit", "default/plugin"]
    assert incident["workloads_on_gpu"] == ["default/hit"]
    assert "A GPU that this pod uses has failed" in plane.kubectl("describe", "pod", "hit")

    assert gpuvigil("bundle", "a", *cluster, "--via=direct", "-o", "a.tar.gz").code == 0
    with tarfile.open(tmp_path / "a.tar.gz") as tar:
        summary = tar.extractfile("gpuvigil-a/SUMMARY.txt").read().decode()
    assert "affected: default/hit (on that GPU)" in summary
    assert "agent log" in summary.partition("Not collected")[2].replace("-", " ")

    second.kill()
    running.reboot()
    quarantining()
    (ended,) = eventually(lambda: [it for it in faults() if it["end"]])
    assert (faults(), ended["start"]) == ([ended], incident["start"])
    assert (ended["ending"], told()) == ("recovered: the node has rebooted", ["hit", "plugin"])


@pytest.mark.slow
def test_each_pool_has_a_watch_that_leaves_the_others_marks_alone(plane, gpu_node, quarantining):
    agents = {name: gpu_node(name, PLUGIN, {"pool": name}) for name in "ab"}
    watches = {name: quarantining(f"--selector=pool={name}", f"--fleet={name}") for name in "ab"}
    eventually(lambda: all(it.metric("acting") for it in watches.values()))
    agents["a"].machine.log_xid(0, 79)
    eventually(lambda: cordoned(plane) == ["a"])
    watches["b"].sweep(5)
    assert [it.metric("node_quarantined", node="a") for it in watches.values()] == [1, None]
    agents["b"].machine.log_xid(0, 79)
    eventually(lambda: cordoned(plane) == ["a", "b"])
    of_b = "--kubeconfig", plane.kubeconfig, "--fleet=b"
    assert "give the --fleet of its watch" in gpuvigil("release", "a", *of_b).err
    assert gpuvigil("release", "--all", *of_b).out.count("uncordoned") == 1
    assert cordoned(plane) == ["a"]
    agents["b"].machine.log_xid(1, 79)
    eventually(lambda: cordoned(plane) == ["a", "b"])
    assert gpuvigil("release", "b", *of_b).code == 0
    agents["a"].reboot()
    eventually(lambda: cordoned(plane) == [])
    assert [it for it in watches["b"].events() if it["node"] == "a"] == []
