"""`watch --remediate` with the chart's token, templates and policies, on the real API server."""

import json
from copy import deepcopy

import pytest

from tests.support.command import gpuvigil
from tests.support.kubernetes import dra
from tests.support.kubernetes.chart import HOME, switched_on
from tests.support.kubernetes.release import JOBS, PODS, Release
from tests.support.nvml.machine import Machine
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("quarantine"), pytest.mark.slow]

WORK = "/api/v1/namespaces/default/pods"
BUDGETS = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
FAST = ("--via=direct", "--hold=1s", "--lease-duration=4s", "--grace=0")


class Cluster:
    """The test is the kubelet of its one node."""

    def __init__(self, plane, client, agent, watch):
        self.plane, self.client, self.agent, self._watch = plane, client, agent, watch
        self.options = ("--kubeconfig", client.kubeconfig, "-n", HOME)

    def watch(self, *args, switch=("--remediate",)):
        return self._watch(*self.options, "--quarantine", *switch, *FAST, *args)

    def add_pod(self, name, owner="Work", annotations=None, **spec):
        """The garbage collector cannot judge an owner of an unknown kind."""
        owners = [
            {"apiVersion": "test/v1", "kind": owner, "name": "x", "uid": "x", "controller": True}
        ]
        meta = {"name": name, "labels": {"app": name}, "annotations": annotations}
        spec |= {"nodeName": "a", "containers": [{"name": "main", "image": "work"}]}
        self.plane.call(
            "POST", WORK, {"metadata": meta | {"ownerReferences": owner and owners}, "spec": spec}
        )
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        self.plane.call("PATCH", f"{WORK}/{name}/status", {"status": status})

    def evicted(self):
        metas = (it["metadata"] for it in self.plane.items(WORK))
        return sorted(it["name"] for it in metas if "deletionTimestamp" in it)

    def remove_pods(self, *names):
        for name in names:
            self.plane.call("DELETE", f"{WORK}/{name}", {"gracePeriodSeconds": 0})

    def jobs(self, kind):
        return [it for it in self.plane.items(JOBS) if f"-{kind}-" in it["metadata"]["name"]]

    def end_job(self, kind, code=0):
        selector = (
            f"labelSelector=app.kubernetes.io/component={kind}&fieldSelector=status.phase=Pending"
        )
        (pod,) = eventually(lambda: self.plane.items(f"{PODS}?{selector}"))
        ended = {
            "name": kind,
            "state": {"terminated": {"exitCode": code}},
            "image": "x",
            "imageID": "",
        }
        status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]}
        self.plane.call("PATCH", f"{PODS}/{pod['metadata']['name']}/status", {"status": status})
        return pod

    def last(self):
        status = gpuvigil("status", "--format=json", *self.options)
        return [{}, *json.loads(status.out or "{}").get("remediations", ())][-1]

    def reaches(self, step, waits_for=None):
        def is_there():
            it = self.last()
            return it.get("step") == step and waits_for in (None, it["waits_for"]) and it

        return eventually(is_there)

    def marks(self):
        return dra.cordoned(self.plane), len(dra.taints(self.plane))


@pytest.fixture
def cluster(plane, agent, watch, tmp_path):
    nowhere = {"nodes": [{"key": "test/agent", "operator": "Exists"}]}
    with Release(plane) as release:
        release.enforce("privileged")
        release.apply(switched_on("remediate", "quarantine", "agent", agent=nowhere))
        running = agent(Machine(tmp_path / "a", "a", gpus=2), "-c", "500").ready()
        dra.add_node(plane, "a")
        eventually(lambda: plane.items(f"/api/v1/namespaces/{HOME}/serviceaccounts")[2:])
        dra.add_agent_pod(plane, "a", (running.host, running.port), HOME)
        dra.publish(plane, "a", dra.devices_of(running.machine.uuids))
        yield Cluster(
            plane, release.client_of(release.workload("deployments", "watch")), running, watch
        )
    plane.call("DELETE", BUDGETS)
    dra.clear(plane)


@pytest.mark.timeout(400)
def test_the_whole_way_with_a_new_leader_at_each_step(plane, cluster):
    def change_leader():
        watches.append(cluster.watch())
        eventually(lambda: watches[-1].metric("sweeps_total"))
        watches[-2].kill()
        eventually(lambda: watches[-1].metric("acting"))

    cluster.add_pod("plain")
    cluster.add_pod("guarded")
    cluster.add_pod("daemon", "DaemonSet")
    cluster.add_pod("bare", None)
    cluster.add_pod("karpenter", annotations={"karpenter.sh/do-not-disrupt": "true"})
    cluster.add_pod(
        "scaler", annotations={"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    )
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}
    plane.call("POST", BUDGETS, {"metadata": {"name": "quorum"}, "spec": budget})
    watches = [cluster.watch()]
    eventually(lambda: dra.gpu_health(plane, "a") == "True")
    cluster.agent.machine.log_xid(0, 79)
    assert "default/bare has no controller" in cluster.reaches("draining", "bare-pod")["detail"]
    assert (cluster.evicted(), cluster.marks()) == (["plain"], (["a"], 1))
    cluster.remove_pods("bare", "karpenter", "scaler", "plain")
    eventually(lambda: "The disruption budget quorum needs 1 healthy" in cluster.last()["detail"])
    labels = {"node": "a", "step": "draining", "waits_for": "disruption-budget"}
    assert watches[0].metric("node_remediation", **labels) == 1

    change_leader()
    assert (cluster.evicted(), cluster.jobs("reboot")) == ([], [])
    plane.call("DELETE", BUDGETS)
    eventually(lambda: cluster.evicted() == ["guarded"])
    cluster.add_pod("comes-back", tolerations=[{"operator": "Exists"}])
    cluster.remove_pods("guarded")
    eventually(lambda: cluster.jobs("reboot"))
    change_leader()
    pod = cluster.end_job("reboot")
    boot = cluster.agent.report()["boot"]
    assert (pod["spec"]["nodeName"], pod["metadata"]["annotations"]["gpuvigil/boot"]) == ("a", boot)
    cluster.agent.reboot()
    late = gpuvigil("reboot", f"--if-boot={boot}", f"--host-root={cluster.agent.machine.root}")
    assert (late.code, "nothing was done" in late.out) == (0, True)

    cluster.reaches("testing", "test")
    change_leader()
    watches[-1].sweep(10)
    assert cluster.marks() == (["a"], 1)
    cluster.end_job("test")
    eventually(lambda: cluster.marks() == ([], 0))
    assert [len(cluster.jobs(it)) for it in ("reboot", "test")] == [1, 1]
    assert (cluster.last()["step"], cluster.evicted()) == ("done", [])
    reasons = {it["reason"] for it in plane.items("/api/v1/namespaces/default/events")}
    assert reasons >= {"GpuvigilDraining", "GpuvigilRebooting", "GpuvigilTesting", "GpuvigilDone"}
    assert [it.log for it in watches if "no permission" in it.log] == []


@pytest.mark.timeout(400)
def test_a_failed_reset_a_node_that_stays_away_and_a_failed_test(plane, cluster):
    watcher = cluster.watch("--reset-command=false {gpu}", "--reboot-timeout=5s")
    eventually(lambda: dra.gpu_health(plane, "a") == "True")
    cluster.agent.machine.log_xid(0, 119)
    assert "--reset-command failed" in watcher.wait_for(action="rebooting")["detail"]
    cluster.agent.stop()
    assert "rebooting did not end within 5s" in cluster.reaches("needs-person")["detail"]
    assert cluster.jobs("reboot") == []
    cluster.agent.machine.reboot()
    cluster.agent.start()
    watcher.sweep(15)
    assert cluster.marks() == (["a"], 1)

    by_hand = ("remediate", "a", "--kubeconfig", plane.kubeconfig, "--via=direct")
    done = gpuvigil(*by_hand, "--test-command=false")
    assert (done.code, "needs-person: --test-command failed" in done.out) == (1, True), done.err
    assert "gpuvigil bundle a" in gpuvigil("status", *cluster.options).out
    watcher.sweep(10)
    assert cluster.marks() == (["a"], 1)
    assert gpuvigil(*by_hand, "--test-command=true").code == 0
    eventually(lambda: cluster.marks() == ([], 0))
    assert cluster.jobs("reboot") == []


def test_a_driver_upgrade_and_a_persons_label_and_a_test_job_that_fails(plane, cluster, tmp_path):
    (tmp_path / "policy").write_text("version: 1\nremediation: {running_jobs: finish}")
    cluster.add_pod("job", restartPolicy="Never")
    cluster.add_pod("server")
    watcher = cluster.watch("--policy=policy")
    eventually(lambda: dra.gpu_health(plane, "a") == "True")
    plane.label("a", {"nvidia.com/gpu-driver-upgrade-state": "drain-required"})
    cluster.agent.machine.log_xid(0, 79)
    cluster.reaches("waiting", "maintenance")
    plane.label("a", {"nvidia.com/gpu-driver-upgrade-state": "upgrade-done"})
    cluster.reaches("draining", "jobs")
    plane.label("a", {"gpuvigil/hands-off": "true"})
    assert "taken the node over" in cluster.reaches("needs-person")["detail"]
    assert cluster.evicted() == []
    cluster.remove_pods("job", "server")
    assert gpuvigil("remediate", "a", *cluster.options, "--via=direct").code == 2

    plane.label("a", {"gpuvigil/hands-off": None})
    assert gpuvigil("release", "a", "--kubeconfig", plane.kubeconfig).code == 0
    cluster.agent.machine.log_xid(1, 79)
    cluster.end_job("reboot")
    cluster.agent.reboot()
    cluster.end_job("test", code=1)
    assert "logs job/gpuvigil-test-" in cluster.reaches("needs-person")["detail"]
    watcher.sweep(10)
    assert cluster.marks() == (["a"], 1)


def test_the_token_is_refused_any_other_job_or_eviction(plane, cluster):
    def answer(path, body):
        try:
            cluster.client.text("POST", f"{path}?dryRun=All", body)
        except OSError as error:
            return str(error)
        return "allowed"

    def job(template, pod=None, container=None, **spec):
        own = deepcopy(template)
        own["spec"]["containers"][0] |= container or {}
        own["spec"] |= {"nodeName": "a"} | (pod or {})
        return answer(JOBS, {"metadata": {"name": "x"}, "spec": {"template": own, **spec}})

    other = [{"name": "other", "image": "x"}]
    volumes = [{"name": "host", "secret": {"secretName": "x"}}]
    for template in (
        it["template"] for it in plane.items(f"/api/v1/namespaces/{HOME}/podtemplates")
    ):
        eventually(lambda it=template: "must be exactly" in job(it, container={"image": "x"}))
        assert job(template) == "allowed"
        mounts = {"volumeMounts": [{"name": "host", "mountPath": "/opt"}]}
        for pod, container in (
            ({}, {"command": ["gpuvigil", "agent"]}),
            ({}, {"args": ["--host-root=/tmp"]}),
            ({}, {"env": [{"name": "LD_PRELOAD", "value": "x"}]}),
            ({}, {"lifecycle": {"postStart": {"exec": {"command": ["x"]}}}}),
            ({"volumes": [{"name": "host", "hostPath": {"path": "/"}}]}, mounts),
            ({"volumes": volumes}, {}),
            ({"initContainers": other}, {}),
            ({"serviceAccountName": "gpuvigil-watch"}, {}),
            ({"affinity": None}, {}),
        ):
            assert "must be exactly" in job(template, pod, container), (pod, container)
        assert "only one" in job(template, parallelism=5)
        assert "only one" in job(template | {"metadata": {}})

    cluster.add_pod("work")
    by_uid = {"preconditions": {"uid": plane.call("GET", f"{WORK}/work")["metadata"]["uid"]}}
    for options, words in (
        (by_uid, "allowed"),
        ({}, "by its UID"),
        (by_uid | {"gracePeriodSeconds": 0}, "by its UID"),
    ):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "work"}}
        assert words in answer(f"{WORK}/work/eviction", eviction | {"deleteOptions": options})
