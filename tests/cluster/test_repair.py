"""`watch --repair` on the real control plane."""

import json
import signal
from datetime import UTC, datetime, timedelta

import pytest

from gpuvigil.core.model.scrape import GPU_UTIL, LAST_XID, ROW_REMAP_FAILURE
from tests.support import servers
from tests.support.command import gpuvigil
from tests.support.kubernetes import manifests
from tests.support.kubernetes.manifests import COUNT, DEPLOY, NAMESPACE, operator_labels
from tests.support.kubernetes.roles import account_with, manual_role
from tests.support.simulation import deafen, freeze
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("repair")

LEDGER = "/api/v1/namespaces/default/configmaps/gpuvigil-ledger"
FAST = ("--via=direct", "--grace=2s", "--step-timeout=60s")
IN_ORDER = [("a", "hostengine"), ("a", "exporter")]


@pytest.fixture
def repairing(plane, watch):
    def start(*args, kubeconfig=plane.kubeconfig):
        return watch("--kubeconfig", kubeconfig, "--repair", "--lease-duration=4s", *FAST, *args)

    return start


def install(kubelet, *names, **options):
    hosts = [kubelet.add_node(name) for name in names]
    kubelet.install(manifests.operator_daemon_sets(**options))
    return hosts


def attempts(plane):
    return json.loads(plane.call("GET", LEDGER)["data"]["ledger.json"])["attempts"]


def test_the_deaf_hostengine_is_cured_by_two_deletions_once_the_driver_is_up(
    plane, kubelet, repairing
):
    (host,) = install(kubelet, "a")
    deafen(host)
    host.driver_up = False
    before = datetime.now(UTC) - timedelta(minutes=3)
    kubelet.set_status("a", "driver", manifests.running(before, ready=False))
    start_error = {"reason": "StartError", "exitCode": 128, "finishedAt": manifests.stamp(before)}
    kubelet.set_status("a", "exporter", manifests.running(before, 4, start_error))

    watcher = repairing(kubeconfig=account_with(plane, "watcher", manual_role("watch.md")))
    watcher.wait_for(event="refused", reason="driver-not-ready")
    watcher.sweep(5)
    assert kubelet.deletions == []
    assert watcher.metric("node_refused", node="a", reason="driver-not-ready") == 1

    host.driver_up = True
    kubelet.set_status("a", "driver", manifests.running(datetime.now(UTC)))
    watcher.wait_for(action="cured")
    assert kubelet.deletions == IN_ORDER
    eventually(lambda: watcher.states() == {"a": "ok"})
    assert watcher.metric("repairs_total", outcome="cured") == 1
    assert "no permission" not in watcher.log

    eventually(lambda: "GpuvigilCured" in plane.kubectl("describe", "node", "a"))
    shown = gpuvigil("status", "a", "--kubeconfig", plane.kubeconfig).out
    assert "[x] restart the hostengine" in shown
    assert "StartError" in shown
    watcher.process.send_signal(signal.SIGTERM)
    assert watcher.process.wait(30) == 0
    lease = plane.call("GET", "/apis/coordination.k8s.io/v1/namespaces/default/leases/gpuvigil")
    assert "holderIdentity" not in lease["spec"]


def test_each_fault_gets_the_least_that_cures_it(plane, kubelet, repairing):
    frozen, gappy, engine, never = install(kubelet, "frozen", "gappy", "engine", "never")
    frozen.exporter.gpus[0].overrides = ((LAST_XID, 43),)
    freeze(frozen.exporter.gpus)
    gappy.exporter.gpus[2].lost_fields = {GPU_UTIL}
    freeze(engine.exporter.gpus + engine.hostengine.gpus)
    freeze(never.exporter.gpus + never.hostengine.gpus + never.gpus)
    # A healthy node keeps this from being an outage.
    kubelet.add_node("well")
    budgets = ("--max-concurrent-percent=100", "--outage-percent=100")

    watcher = repairing(*budgets)
    for name in ("frozen", "gappy", "engine"):
        watcher.wait_for(node=name, action="cured")
    watcher.wait_for(node="never", reason="node-budget")
    watcher.kill()
    again = repairing(*budgets)
    again.wait_for(node="never", reason="node-budget")
    again.sweep(5)

    deleted = {
        name: [role for node, role in kubelet.deletions if node == name] for name in kubelet.hosts
    }
    assert deleted == {
        "frozen": ["exporter"],
        "gappy": ["exporter"],
        "engine": ["exporter", "hostengine", "exporter"],
        "never": ["exporter", "hostengine", "exporter"],
        "well": [],
    }
    status = gpuvigil("status", "frozen", "--format=json", "--kubeconfig", plane.kubeconfig)
    evidence = json.loads(status.out)["attempts"][0]["evidence"]
    assert evidence["XID gauge"].endswith("} 43")
    assert "Starting dcgm-exporter" in evidence["exporter log"]


def test_an_embedded_hostengine_is_cured_by_one_deletion(kubelet, repairing):
    deafen(*install(kubelet, "a", hostengine=None))
    repairing().wait_for(action="cured")
    assert kubelet.deletions == [("a", "exporter")]


def point_at(kubelet, node, ip):
    pod = kubelet.pod(node, "exporter")["metadata"]["name"]
    status = {"status": {"podIP": ip, "podIPs": [{"ip": ip}]}}
    kubelet.plane.call("PATCH", f"/api/v1/namespaces/{NAMESPACE}/pods/{pod}/status", status)


def test_nothing_is_deleted_where_it_must_not_be(plane, kubelet, repairing, serve):
    for name, labels in {
        "paused": {"nvidia.com/gpu-driver-upgrade-state": "drain-required"},
        "hands-off": {"gpuvigil/hands-off": "true"},
        "look-alike": {f"{DEPLOY}dcgm-exporter": ""},
    }.items():
        kubelet.add_node(name, labels=operator_labels() | labels).driver_up = False
    hosts = {
        name: kubelet.add_node(name)
        for name in ("faulty", "frozen-gpu", "lost-gpu", "401", "blocked", "unscraped")
    }
    daemon_sets = manifests.operator_daemon_sets()
    template = daemon_sets[2]["spec"]["template"]
    template["spec"]["containers"][0]["readinessProbe"] = {"tcpSocket": {"port": 9400}}
    kubelet.install(daemon_sets)
    # Under the DaemonSet's own label it would be adopted.
    metadata = {"name": "stray", "labels": {"app": "dcgm-exporter"}}
    spec = {"nodeName": "look-alike", "containers": template["spec"]["containers"]}
    plane.call("POST", f"/api/v1/namespaces/{NAMESPACE}/pods", {"metadata": metadata, "spec": spec})

    hosts["faulty"].exporter.gpus[0].overrides = ((ROW_REMAP_FAILURE, 1),)
    freeze(hosts["faulty"].exporter.gpus + hosts["frozen-gpu"].exporter.gpus[:1])
    del hosts["lost-gpu"].exporter.gpus[0], hosts["lost-gpu"].hostengine.gpus[0]
    point_at(kubelet, "blocked", f"{kubelet.network}.200.1")
    point_at(kubelet, "401", f"{kubelet.network}.200.2")
    serve(servers.always(status=401), host=f"{kubelet.network}.200.2", port=9400)
    empty_prometheus = serve(servers.always(b'{"data":{"result":[]}}'))

    watcher = repairing("--prometheus", empty_prometheus.target)
    for node, reason in {
        "hands-off": "hands-off",
        "look-alike": "not-restartable",
        "faulty": "faulty",
        "frozen-gpu": "no-witness",
        "lost-gpu": "no-witness",
    }.items():
        watcher.wait_for(node=node, reason=reason)
    for node, code in {
        "401": "no-access",
        "blocked": "no-access",
        "unscraped": "not-scraped",
    }.items():
        watcher.wait_for(node=node, event="raised", code=code)
    watcher.sweep(10)
    assert (watcher.states()["paused"], watcher.metric("acting")) == ("paused", 1)
    assert (kubelet.deletions, attempts(plane)) == ([], [])


@pytest.mark.slow
def test_the_off_switches_and_a_persons_repair(plane, kubelet, watch, repairing):
    first, second = install(kubelet, "a", "b")
    dry = watch("--kubeconfig", plane.kubeconfig, *FAST)
    eventually(
        lambda: (
            dry.states() == {"a": "ok", "b": "ok"}
            and plane.items(
                LEDGER.rpartition("/")[0] + "?fieldSelector=metadata.name=gpuvigil-ledger"
            )
        )
    )
    deafen(first)
    assert "restart the hostengine" in dry.wait_for(event="proposed")["detail"]

    plane.kubectl("label", "configmap", "gpuvigil-ledger", "gpuvigil/hands-off=true")
    watcher = repairing("--max-per-hour=1")
    watcher.wait_for(reason="switched-off")
    assert kubelet.deletions == []
    plane.kubectl("label", "configmap", "gpuvigil-ledger", "gpuvigil/hands-off-")
    watcher.wait_for(action="cured")

    deafen(second)
    watcher.wait_for(node="b", reason="hourly-budget")
    result = gpuvigil("repair", "b", "--kubeconfig", plane.kubeconfig, *FAST)
    assert (result.code, result.out) == (0, "b: cured: 8 of 8 GPUs have fresh metrics\n")
    assert "the hostengine lists 8 GPUs" in result.err
    assert kubelet.deletions == [*IN_ORDER, ("b", "hostengine"), ("b", "exporter")]


def test_a_vanished_gpu_outlasts_its_labels_a_restart_and_the_api_server(plane, kubelet, watch):
    (host,) = install(kubelet, "a")
    args = ("--kubeconfig", plane.kubeconfig, *FAST)
    first = watch(*args)
    eventually(lambda: '"a": 8' in gpuvigil("status", "--format=json", *args[:2]).out)
    first.kill()
    del host.exporter.gpus[7], host.hostengine.gpus[7]
    plane.label("a", {COUNT: "7"})

    watcher = watch(*args)
    assert "8 expected" in watcher.wait_for(event="raised", code="gpu-missing")["detail"]
    assert gpuvigil("release", "a", *args[:2]).code == 0
    watcher.wait_for(event="cleared", code="gpu-missing")

    plane.restart_api_server()
    plane.label("a", {"gpuvigil/exclude": "true"})
    eventually(lambda: watcher.states() == {"a": "excluded"})
