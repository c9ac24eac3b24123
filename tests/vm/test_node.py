"""The shipped units and the chart on a real kernel, systemd, containerd and kubelet."""

import base64
import json
from contextlib import ExitStack
from datetime import UTC, datetime

import msgspec
import pytest
import yaml

from gpuvigil.config.webhook import WebhookConfig
from gpuvigil.core.model.injection import GATE_CONTAINER
from gpuvigil.formats.kubernetes.pods import PodObject
from gpuvigil.platforms.kubernetes.discovery.pods import pod_facts
from gpuvigil.webhook.pods import Pod, mutate_pod
from tests.support.kubernetes import dra
from tests.support.kubernetes.chart import HOME, IMAGE, helm, switched_on
from tests.support.kubernetes.control_plane import control_plane
from tests.support.kubernetes.release import JOBS
from tests.support.servers import closed_port
from tests.support.waiting import eventually
from tests.vm.disk import LIBRARY_ALONE, PAUSE, Disk, manual_block
from tests.vm.guest import SLOW, Guest

XID_79 = "NVRM: Xid (PCI:0000:19:00): 79, pid=1, name=a, GPU has fallen off the bus."
NODE, GATED = "localhost", "/api/v1/namespaces/default/pods/gated"
VALUES = {"image": f"localhost/{IMAGE}", "imagePullPolicy": "Never"}
OUR_KINDS = (
    "deployments,daemonsets,pods,services,serviceaccounts,configmaps,secrets,leases,roles,"
    "rolebindings,clusterroles,clusterrolebindings,priorityclasses,validatingadmissionpolicies,"
    "validatingadmissionpolicybindings,mutatingwebhookconfigurations"
)


def soon(condition):
    return eventually(condition, SLOW)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as plane:
        yield plane


@pytest.fixture(scope="module")
def kubelet_port():
    return closed_port()


@pytest.fixture(scope="module")
def guest(tmp_path_factory, plane, kubelet_port):
    disk = Disk(folder := tmp_path_factory.mktemp("node"))
    disk.add_driver()
    disk.add_gpuvigil()
    disk.add_images()
    disk.add_kubelet(plane, kubelet_port)
    with Guest(disk, folder) as guest:
        guest.boot()
        yield guest


@pytest.fixture(scope="module")
def tunnel(guest, plane, kubelet_port):
    """The guest has joined the cluster. Gives a function that links the two again."""

    def link():
        links.close()
        links.enter_context(guest.tunnel(plane, kubelet_port))

    guest.run(
        "systemctl start containerd; for it in *.tar; do ctr -n k8s.io image import $it; done"
    )
    with ExitStack() as links:
        link()
        guest.run("systemctl enable --now kubelet")
        for state in ("create", "condition=Ready"):
            plane.kubectl("wait", f"node/{NODE}", f"--for={state}", f"--timeout={SLOW}s")
        # No node lifecycle controller runs to remove it.
        plane.kubectl("taint", "node", NODE, "node.kubernetes.io/not-ready-")
        labels = {"pod-security.kubernetes.io/enforce": "privileged"}
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": HOME, "labels": labels}})
        yield link


def test_the_units_see_a_fault_and_go_without_a_trace(guest):
    def unit(name):
        return guest.ask(
            f"systemctl show --value -p ActiveState -p NRestarts gpuvigil-{name}"
        ).split()

    guest.run(manual_block(0).splitlines()[-1])
    soon(lambda: '"verdict": "ok"' in guest.ask("curl -s 127.0.0.1:9401/report"))
    guest.run(f"echo '{XID_79.replace('19', '1a')}' > /dev/kmsg")
    guest.log(XID_79)
    soon(lambda: '"code": "xid"' in guest.ask("journalctl -u gpuvigil-watch"))
    faults = json.loads(guest.ask("curl -s 127.0.0.1:9400/v1/report"))["faults"]
    assert [it["pci"] for it in faults] == ["0000:19:00"], "what a program writes is no record"

    guest.run("gpuvigil pause --timeout 5m; rmmod nvidia; modprobe nvidia; gpuvigil resume")
    soon(lambda: "the driver was reloaded" in guest.ask("curl -s 127.0.0.1:9400/v1/report"))

    # The first is a usage error. The second is temporary: sshd has that port.
    guest.run(
        "printf 'AGENT_ARGS=--misspelt\\nWATCH_ARGS=--listen=:22\\n' > /etc/default/gpuvigil\n"
        "systemctl restart gpuvigil-agent gpuvigil-watch"
    )
    soon(lambda: unit("watch")[0] != "0")
    soon(lambda: unit("agent") == ["0", "failed"])

    guest.run(manual_block(1))
    assert guest.ask("find /etc /opt /usr/local /var/lib -name '*gpuvigil*'") == ""
    # The kernel's log keeps the XID, and a later agent would find it.
    guest.run("rmmod nvidia; modprobe nvidia")


def gated_pod(plane):
    """An operator's exporter pod, as the webhook changes it."""
    image = VALUES["image"]
    validation = {"name": "toolkit-validation", "image": image, "args": ["--version"]}
    main = {"name": "nvidia-dcgm-exporter", "image": PAUSE, "securityContext": {"privileged": True}}
    pod = {
        "metadata": {"name": "gated", "labels": {"app": "nvidia-dcgm-exporter"}},
        "spec": {"nodeName": NODE, "initContainers": [validation], "containers": [main]},
    }
    changes = mutate_pod(msgspec.convert(pod, Pod), WebhookConfig(image, pull_policy="Never"))
    patch = ("patch", "--local", "-f=-", "-o=json", "--type=json", "-p", json.dumps(changes.patch))
    pod = json.loads(
        plane.kubectl(*patch, stdin=json.dumps({"apiVersion": "v1", "kind": "Pod", **pod}))
    )
    # There is no NVIDIA runtime here to inject the library.
    pod["spec"]["volumes"] = [{"name": "host", "hostPath": {"path": "/"}}]
    gate = pod["spec"]["initContainers"][-1]
    gate["volumeMounts"] = [{"name": "host", "mountPath": "/host", "readOnly": True}]
    gate["env"].append({"name": "LD_LIBRARY_PATH", "value": f"/host/{LIBRARY_ALONE}"})
    return pod


def test_a_kernel_record_cordons_a_reboot_lifts_and_uninstall_leaves_nothing(guest, plane, tunnel):
    def gated():
        return pod_facts(msgspec.json.decode(plane.text("GET", GATED), type=PodObject))

    def events():
        return [it["message"] for it in plane.items("/api/v1/namespaces/default/events")]

    values = switched_on("agent", "quarantine", watch={"extraArgs": ["--hold=10s"]}) | VALUES
    helm("install", "--wait", f"--timeout={SLOW}s", values=values, kubeconfig=plane.kubeconfig)
    soon(lambda: dra.gpu_health(plane, NODE) == "True")
    plane.call("POST", GATED.rpartition("/")[0], gated_pod(plane))
    soon(lambda: not gated().trouble)

    guest.log(XID_79)
    soon(lambda: (dra.cordoned(plane), dra.gpu_health(plane, NODE)) == ([NODE], "False"))

    guest.run("rm /etc/modules-load.d/nvidia.conf")
    rebooted = datetime.now(UTC)
    guest.reboot()
    tunnel()
    soon(lambda: gated().waits_in == GATE_CONTAINER)
    assert gated().since > rebooted, f"its grace begins anew: {plane.call('GET', GATED)['status']}"
    soon(lambda: "module is not loaded" in guest.ask(f"cat /var/log/pods/*/{GATE_CONTAINER}/*"))
    assert (gated().waits_in, dra.cordoned(plane)) == (GATE_CONTAINER, [NODE])

    guest.run("modprobe nvidia")
    soon(lambda: not gated().trouble)
    soon(lambda: any("uncordoned the node: the node has rebooted" in it for it in events()))
    assert dra.cordoned(plane) == []

    plane.call("DELETE", GATED)
    helm("uninstall", "gpuvigil", f"--timeout={SLOW}s", kubeconfig=plane.kubeconfig)
    assert "Removed the ledger" in plane.kubectl("-n", HOME, "logs", "job/gpuvigil-uninstall")
    # The Job stays for a day, for that log.
    plane.kubectl("-n", HOME, "delete", "job/gpuvigil-uninstall")
    soon(lambda: "gpuvigil" not in plane.kubectl("get", OUR_KINDS, "-A", "-o", "name"))
    node = plane.call("GET", f"/api/v1/nodes/{NODE}")
    assert "gpuvigil/mark" not in node["metadata"]["annotations"]
    assert dra.gpu_health(plane, NODE) is None


def test_a_remediation_evicts_reboots_tests_and_returns_the_node(guest, plane, tunnel):
    def work():
        pods = plane.items("/api/v1/namespaces/default/pods?labelSelector=app=work")
        return [it["metadata"]["uid"] for it in pods if it["status"]["phase"] == "Running"]

    def boots():
        return len(guest.ask("journalctl --list-boots --quiet").splitlines())

    guest.run("echo nvidia > /etc/modules-load.d/nvidia.conf")
    parts = "agent", "quarantine", "remediate"
    values = switched_on(*parts, watch={"extraArgs": ["--hold=10s"]}) | VALUES
    helm("install", "--wait", f"--timeout={SLOW}s", values=values, kubeconfig=plane.kubeconfig)
    plane.kubectl("create", "deployment", "work", f"--image={PAUSE}")
    (first,), before = soon(work), boots()
    soon(lambda: dra.gpu_health(plane, NODE) == "True")

    with guest.rebooted():
        guest.log(XID_79)
    assert (work(), dra.cordoned(plane)) == ([], [NODE])
    tunnel()
    assert soon(work) != [first]
    assert (dra.cordoned(plane), boots()) == ([], before + 1)
    jobs = [it["metadata"]["name"] for it in plane.items(JOBS)]
    assert [it.split("-")[1] for it in jobs] == ["reboot", "test"]
    assert "results of a kernel are right" in guest.ask("cat /var/log/pods/*/test/*")

    plane.kubectl("delete", "deployment", "work")
    helm("uninstall", "gpuvigil", f"--timeout={SLOW}s", kubeconfig=plane.kubeconfig)


@pytest.mark.usefixtures("tunnel")
def test_a_rendered_webhook_makes_its_own_certificate(plane):
    # Nothing is made in that namespace, so the API server never dials the webhook's Service.
    webhook = {"operatorNamespace": "nowhere", "replicas": 1}
    objects = yaml.safe_load_all(
        helm("template", values=switched_on("webhook", webhook=webhook) | VALUES)
    )
    of_the_webhook = [
        it for it in objects if it and "watch" not in it["metadata"]["labels"].values()
    ]
    plane.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(of_the_webhook))
    plane.kubectl(
        "-n", HOME, "rollout", "status", "deployment/gpuvigil-webhook", f"--timeout={SLOW}s"
    )
    (hooks,) = plane.items("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations")
    (bundle,) = {it["clientConfig"]["caBundle"] for it in hooks["webhooks"]}
    assert base64.b64decode(bundle).startswith(b"-----BEGIN CERTIFICATE")
