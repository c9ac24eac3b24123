"""The pod proxy refuses loopback addresses, so this file runs itself in a network namespace."""

import os
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

from tests.support import servers
from tests.support.command import ROOT, audit, problems
from tests.support.kubernetes import dra, manifests
from tests.support.kubernetes.roles import account_with, manual_role

NETWORK = "10.244"
INSIDE = os.environ.get("TEST_POD_NETWORK") == NETWORK


def stand_in_for_exporter(kubelet, serve, node, handler):
    """Point the node's exporter pod at another address, where `handler`, if any, answers."""
    pod = kubelet.pod(node, "exporter")["metadata"]["name"]
    ip = f"{NETWORK}.200.{len(node)}"
    path = f"/api/v1/namespaces/{manifests.NAMESPACE}/pods/{pod}/status"
    kubelet.plane.call("PATCH", path, {"status": {"podIP": ip, "podIPs": [{"ip": ip}]}})
    if handler:
        serve(handler, host=ip, port=9400)


def hung_but_healthy(request, connection):
    return servers.response(b"OK") if "/health" in request else servers.silent(request, connection)


if not INSIDE:

    @pytest.mark.slow
    def test_in_a_network_namespace():
        if subprocess.run(["unshare", "-rn", "true"]).returncode:
            assert not os.environ.get("CI"), "CI must be able to make a network namespace"
            pytest.skip("this user may not make a network namespace")
        set_up = f'ip link set lo up && ip addr add {NETWORK}.0.1/16 dev lo && exec "$@"'
        inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
        done = subprocess.run(
            ["unshare", "-rn", "sh", "-c", set_up, "sh", *inner],
            cwd=ROOT,
            env=os.environ | {"TEST_POD_NETWORK": NETWORK, "PATH": f"{os.environ['PATH']}:/sbin"},
            capture_output=True,
            text=True,
        )
        assert "4 passed" in done.stdout, done.stdout + done.stderr
        assert done.returncode == 0

else:

    def test_an_audit_from_a_laptop(plane, kubelet, serve):
        stand_ins = {
            "down": None,
            "hangs": hung_but_healthy,
            "locked": servers.always(status=401),
            "blocked": servers.silent,
        }
        for name in ("healthy", *stand_ins):
            kubelet.add_node(name)
        for name in ("deaf", "silent"):
            kubelet.add_node(name).driver_up = False
        kubelet.install(manifests.operator_daemon_sets())
        kubelet.hosts["silent"].hostengine_log = kubelet.hosts["silent"].exporter_log = ""
        for name, handler in stand_ins.items():
            stand_in_for_exporter(kubelet, serve, name, handler)

        kubeconfig = account_with(plane, "auditor", manual_role("kubernetes.md"))
        nodes = audit("--kubeconfig", kubeconfig, "--timeout", "3s").nodes
        assert {name: [*problems(node)] for name, node in nodes.items()} == {
            "healthy": [],
            "down": ["exporter-down"],
            "hangs": ["exporter-hung"],
            "locked": ["no-access"],
            "blocked": ["no-access"],
            "deaf": ["hostengine-blind", "exporter-empty"],
            "silent": ["exporter-empty"],
        }
        assert nodes["healthy"]["gpus"]["fresh"] == 8
        assert "Cannot load NVML" in problems(nodes["deaf"])["hostengine-blind"]
        unexplained, *unguarded = nodes["silent"]["findings"]
        assert [it["code"] for it in unguarded] == ["unguarded"] * 2
        assert "it is not known" in unexplained["evidence"]
        engine, exporter = (
            unexplained["remedy"].index(
                f"delete pod {kubelet.pod('silent', it)['metadata']['name']}"
            )
            for it in ("hostengine", "exporter")
        )
        assert engine < exporter

    def test_an_agent_is_heard_through_the_proxy(plane, kubelet, machine, agent):
        Path("key").write_text("k" * 32)
        running = agent(machine, "-c", "1h", "--key-file=key", address=f"{NETWORK}.201.1:0").ready()
        machine.log_xid(0, 79)
        dra.add_node(plane, "a")
        dra.add_agent_pod(plane, "a", (running.host, running.port))
        node = audit("--kubeconfig", plane.kubeconfig, "--key-file=key").nodes["a"]
        assert ([*problems(node)], node["gpus"]["fresh"]) == (["xid"], 8)

    def test_an_exporter_with_tls_and_no_probe_as_on_eks(plane, kubelet, serve):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trustme.CA().issue_cert("dcgm-exporter-service").configure_cert(tls)
        serve(servers.live(), host=f"{NETWORK}.202.1", port=9400, tls=tls)
        dra.add_node(plane, "a")
        labels, args = {"k8s-app": "dcgm-exporter"}, ["--web-config-file=/etc/web-config.yaml"]
        dra.add_running_pod(plane, "a", "dcgm", labels, (f"{NETWORK}.202.1", 9400), args=args)
        assert audit("--kubeconfig", plane.kubeconfig, "--quick").nodes["a"]["state"] == "ok"

    def test_missing_permissions_are_named(plane, kubelet):
        kubelet.add_node("deaf").driver_up = False
        kubelet.install(manifests.operator_daemon_sets())
        for resource, code in (("pods/proxy", "no-access"), ("pods/log", "exporter-empty")):
            role = manual_role("kubernetes.md").replace(resource, "nothing")
            kubeconfig = account_with(plane, resource.replace("pods/", "no-"), role)
            finding = audit("--kubeconfig", kubeconfig).nodes["deaf"]["findings"][0]
            assert finding["code"] == code
            assert (
                f"resources: [{resource}], verbs: [get]" in finding["evidence"] + finding["remedy"]
            )
