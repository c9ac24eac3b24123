"""The webhook, called by the real API server for the pods and claims of real controllers."""

from contextlib import contextmanager

import pytest

from gpuvigil.core.model import injection
from gpuvigil.sim.gpu import gpus_of
from tests.support.command import audit, problems
from tests.support.kubernetes import manifests, operands
from tests.support.kubernetes.chart import IMAGE
from tests.support.kubernetes.control_plane import SLICES
from tests.support.kubernetes.manifests import DEPLOY, NAMESPACE
from tests.support.kubernetes.runtime import RunningKubelet
from tests.support.kubernetes.webhook import Webhook
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("webhook"), pytest.mark.slow]

HOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
DAEMON_SETS = f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets"
DRA = "/apis/resource.k8s.io/v1"
CLAIMS = f"{DRA}/namespaces/{NAMESPACE}/resourceclaims"
RULES = "/apis/resource.k8s.io/v1alpha3/devicetaintrules"
AT_ONCE = {"gracePeriodSeconds": 0}
GATE = injection.GATE_CONTAINER
ALL_THREE = [f"--also-gate={it}" for it in ("device-plugin", "feature-discovery", "mig-manager")]


@pytest.fixture(scope="module", autouse=True)
def _operator_is_installed(plane):
    """Install the operator before the webhook, so that its claim templates are older."""
    admin = {"metadata": {"labels": {"resource.kubernetes.io/admin-access": "true"}}}
    plane.call("PATCH", f"/api/v1/namespaces/{NAMESPACE}", admin)
    made = [
        ("/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "nvidia"}, "handler": "nv"}),
        (f"{DRA}/deviceclasses", {"metadata": {"name": "gpu.nvidia.com"}, "spec": {}}),
        *(
            (f"{DRA}/namespaces/{NAMESPACE}/resourceclaimtemplates", it)
            for it in operands.claim_templates()
        ),
    ]
    for path, body in made:
        plane.call("POST", path, body)
    yield
    for path, body in made:
        plane.call("DELETE", f"{path}/{body['metadata']['name']}")


@pytest.fixture(autouse=True)
def _cleared(plane):
    yield
    plane.clear()
    plane.call("DELETE", RULES)
    plane.call("DELETE", CLAIMS)


@contextmanager
def registered(plane, folder, *args):
    with Webhook(folder, *args) as webhook:
        plane.call("POST", HOOKS, webhook.configuration())
        try:
            eventually(lambda: is_called(plane))
            yield webhook
        finally:
            plane.call("DELETE", f"{HOOKS}/{injection.WEBHOOK_CONFIGURATION}")


def admitted(plane, pod, namespace=NAMESPACE):
    pod = pod | {"metadata": pod["metadata"] | {"name": "trial", "namespace": namespace}}
    return plane.call("POST", f"/api/v1/namespaces/{namespace}/pods?dryRun=All", pod)


def is_called(plane):
    return injection.has_gate(init_names(admitted(plane, operands.pod("v26.3", "nvidia-dcgm"))))


def init_names(pod):
    return [it["name"] for it in pod["spec"].get("initContainers", ())]


def liveness(pod):
    return pod["spec"]["containers"][0].get("livenessProbe", {})


def has_probe(pod):
    return injection.has_probe(liveness(pod).get("exec", {}).get("command", ()))


def install(plane, daemon_sets):
    """On one node with eight GPUs, where no container runs."""
    labels = {}
    for daemon_set in daemon_sets.values():
        labels |= daemon_set["spec"]["template"]["spec"]["nodeSelector"]
    plane.call("POST", "/api/v1/nodes", manifests.node("a", labels))
    plane.call("PATCH", "/api/v1/nodes/a", {"spec": {"taints": None}})
    devices = [manifests.device(gpu.index, gpu.uuid) for gpu in gpus_of("a")]
    plane.call("POST", SLICES, manifests.resource_slice("a", devices))
    for daemon_set in daemon_sets.values():
        plane.call("POST", DAEMON_SETS, daemon_set)
    return pods_of(plane, daemon_sets)


def pods_of(plane, names, other_than=()):
    """Return the pods by the name of their DaemonSet, once each has one."""
    old = {pod["metadata"]["uid"] for pod in other_than}

    def found():
        new = (pod for pod in plane.items(PODS) if pod["metadata"]["uid"] not in old)
        pods = {pod["metadata"]["ownerReferences"][0]["name"]: pod for pod in new}
        return pods.keys() == set(names) and pods

    return eventually(found)


def replaced(plane, pods):
    plane.call("DELETE", PODS, AT_ONCE)
    return pods_of(plane, pods, other_than=pods.values())


@pytest.mark.parametrize("release", operands.RELEASES)
def test_the_dcgm_pods_of_each_release_are_guarded_and_no_others(plane, tmp_path, release):
    with registered(plane, tmp_path):
        first = install(plane, operands.daemon_sets(release))
        second = replaced(plane, first)

    for name, pod in [*first.items(), *second.items()]:
        template = operands.pod(release, name)
        if "dcgm" not in name:
            assert (init_names(pod), liveness(pod)) == (init_names(template), {})
            assert pod["metadata"].get("annotations") == template["metadata"].get("annotations")
            continue
        assert init_names(pod) == [*init_names(template), GATE]
        gate, main = pod["spec"]["initContainers"][-1], pod["spec"]["containers"][0]
        assert (gate["image"], gate["args"]) == (IMAGE, ["--renew-after=2m"])
        assert gate["securityContext"] == {"privileged": True, "runAsUser": 0}
        if release.endswith("dra"):
            assert gate["resources"]["claims"] == [{"name": "gpus"}]
        elif release.endswith("nri"):
            annotation = pod["metadata"]["annotations"][operands.NRI + GATE]
            assert annotation == "management.nvidia.com/gpu=all"
        else:
            assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in gate["env"]
        marker, *address = liveness(pod)["exec"]["command"][3:6]
        port = main["ports"][0]["containerPort"]
        assert (marker, address) == (injection.PROBE_MARKER, ["127.0.0.1", str(port)])
        assert ("readinessProbe" in main) == (release != "v25.10")


def test_on_request_three_more_get_a_gate_that_gives_way_but_never_the_validator(plane, tmp_path):
    with registered(plane, tmp_path, *ALL_THREE, "--give-way-after=90s"):
        pods = install(plane, operands.daemon_sets("v26.7"))
    assert GATE not in init_names(pods.pop("nvidia-operator-validator"))
    for name, pod in pods.items():
        gate = pod["spec"]["initContainers"][-1]
        assert gate["name"] == GATE
        assert (gate["args"] == ["--give-way", "--timeout=90s"]) == ("dcgm" not in name)
        assert has_probe(pod) == ("dcgm" in name)


def test_a_second_admission_changes_nothing_but_keeps_the_gate_last(plane, tmp_path):
    with registered(plane, tmp_path, "--image-pull-secret=ours"):
        once = admitted(plane, operands.pod("v26.7-nri", "nvidia-dcgm"))
        assert once["spec"]["imagePullSecrets"] == [{"name": "ours"}]
        once["metadata"] = {key: once["metadata"][key] for key in ("labels", "annotations")}
        assert admitted(plane, once)["spec"] == once["spec"]

        once["spec"]["initContainers"].append({"name": "mesh", "image": "mesh:1"})
        assert init_names(admitted(plane, once)) == ["toolkit-validation", "mesh", GATE]


def test_a_namesake_in_another_namespace_is_left_alone(plane, tmp_path):
    with registered(plane, tmp_path):
        pod = admitted(plane, operands.pod("v26.3", "nvidia-dcgm"), "default")
    assert init_names(pod) == ["toolkit-validation"]
    assert "tcpSocket" in liveness(pod)


def test_pods_and_claims_are_still_made_while_the_webhook_is_down(plane, tmp_path):
    with registered(plane, tmp_path) as webhook:
        webhook.process.terminate()
        assert webhook.process.wait(30) == 0
        pods = install(plane, operands.daemon_sets("v26.7-dra"))
        eventually(lambda: all(pod["spec"].get("nodeName") for pod in plane.items(PODS)))
    assert not any(init_names(pod) or has_probe(pod) for pod in pods.values())


def test_with_tolerations_dcgm_is_placed_beside_tainted_gpus(plane, tmp_path):
    def taint(name, gpu, key, effect):
        device = {"driver": "gpu.nvidia.com", "pool": "a", "device": f"gpu-{gpu}"}
        spec = {"deviceSelector": device, "taint": {"key": key, "value": "79", "effect": effect}}
        plane.call("POST", RULES, {"metadata": {"name": name}, "spec": spec})

    def now(name):
        return plane.call("GET", f"{PODS}/{pods[name]['metadata']['name']}")

    def placement(name):
        status = now(name)["status"]
        scheduled = next(iter(status.get("conditions", ())), {})
        if "cannot allocate" in scheduled.get("message", ""):
            return "refused"
        return scheduled.get("status") == "True" and "placed"

    for gpu, key in enumerate(injection.TOLERATED_TAINTS):
        taint(f"ours-{gpu}", gpu, key, "NoSchedule")
    pods = install(plane, operands.daemon_sets("v26.7-dra"))
    # The validator needs only one GPU, so it shows that the scheduler knows the node.
    eventually(lambda: placement("nvidia-dra-validator") == "placed")
    assert eventually(lambda: placement("nvidia-dcgm-dra")) == "refused"

    with registered(plane, tmp_path):
        pods = replaced(plane, pods)
        eventually(lambda: all(pod["spec"].get("nodeName") for pod in plane.items(PODS)))
        for pod in plane.items(PODS):
            name = pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
            (request,) = plane.call("GET", f"{CLAIMS}/{name}")["spec"]["devices"]["requests"]
            assert request["exactly"]["tolerations"] == [
                {"key": key, "operator": "Exists", "effect": "NoSchedule"}
                for key in injection.TOLERATED_TAINTS
            ]

        taint("theirs", 7, injection.TOLERATED_TAINTS[0], "NoExecute")
        eventually(lambda: "deletionTimestamp" in now("nvidia-dcgm-dra")["metadata"])


def start_while_the_driver_is_down(plane, kubelet):
    labels = manifests.operator_labels()
    del labels[DEPLOY + "driver"]
    kubelet.add_node("a", labels=labels)
    for name in ("nvidia-dcgm", "nvidia-dcgm-exporter"):
        plane.call("POST", DAEMON_SETS, operands.daemon_sets("v26.3")[name])


def is_running(kubelet, role):
    pod = kubelet.pod("a", role)
    return bool(pod) and pod["status"]["phase"] == "Running"


def audited(plane):
    return audit("--kubeconfig", plane.kubeconfig, "--via=direct", "--grace=0")


def test_unguarded_the_deaf_hostengine_passes_every_check_and_stays_dark(plane, tmp_path):
    eventually(lambda: not is_called(plane))
    with RunningKubelet(plane, tmp_path) as kubelet:
        start_while_the_driver_is_down(plane, kubelet)
        eventually(lambda: is_running(kubelet, "exporter"))
        kubelet.set_driver("a", True)
        eventually(lambda: len(kubelet.exits["exporter", "probe"]) > 5)
        assert "hostengine-blind" in problems(audited(plane).nodes["a"])
        assert kubelet.restarts == []


def test_guarded_the_deaf_hostengine_ends_with_fresh_data_and_no_watch(plane, tmp_path):
    roles = ("hostengine", "exporter")
    with registered(plane, tmp_path), RunningKubelet(plane, tmp_path) as kubelet:
        start_while_the_driver_is_down(plane, kubelet)
        eventually(lambda: all("module is not loaded" in kubelet.logs[it, GATE] for it in roles))
        assert [kubelet.exits[it, "toolkit-validation"] for it in roles] == [[0], [0]]
        assert not any(is_running(kubelet, it) for it in roles)

        # The gates were made without a library, so each needs a second container.
        kubelet.set_driver("a", True)
        eventually(lambda: is_running(kubelet, "exporter"))
        assert [kubelet.exits[it, GATE] for it in roles] == [[1, 0], [1, 0]]
        assert audited(plane).report["gpus"]["fresh"] == 8
        assert kubelet.restarts == []

        # A container that restarts in place does not pass the gate again.
        host = kubelet.hosts["a"]
        kubelet.set_driver("a", False)
        for role in roles:
            kubelet.restart_container("a", role)
        assert not host.exporter.gpus
        kubelet.set_driver("a", True)
        eventually(lambda: host.exporter.gpus)
        result = audited(plane)
        assert (result.code, result.report["gpus"]["fresh"]) == (0, 8)
        assert kubelet.restarts[-2:] == list(roles)
        assert kubelet.deletions == []
        assert kubelet.machines["a"].calls("modprobe") == []
