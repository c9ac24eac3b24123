"""Credentials and paging, against the real API server."""

import asyncio
import base64
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gpuvigil.clients.http import open_http
from gpuvigil.platforms.kubernetes.client.api import PAGE_SIZE, Api, ApiError
from gpuvigil.platforms.kubernetes.client.credentials import Credentials
from gpuvigil.platforms.kubernetes.client.kubeconfig import load_kubeconfig
from gpuvigil.platforms.kubernetes.discovery.listing import NODES, slice_collection
from tests.support.command import audit, problems
from tests.support.kubernetes import manifests
from tests.support.kubernetes.control_plane import SLICES, TOOLS
from tests.support.servers import closed_port

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.slow]


def with_api(config, use):
    async def main():
        async with open_http(30, keep_alive=True) as http:
            return await use(Api(http, config.server.server, Credentials(config)))

    return asyncio.run(main())


def gets_in(*args, **options):
    return [*problems(audit(*args, **options).report)] == ["no-gpus-found"]


def plugin(version, status, script="", **fields):
    """It answers in the version that KUBERNETES_EXEC_INFO asks for."""
    program = (
        f"import json, os, sys\n{script}\n"
        "info = json.loads(os.environ['KUBERNETES_EXEC_INFO'])\n"
        "print(json.dumps(info | {'status': json.loads(os.environ['STATUS'])}))"
    )
    return {
        "exec": {
            "apiVersion": f"client.authentication.k8s.io/{version}",
            "command": sys.executable,
            "args": ["-c", program],
            "env": [{"name": "STATUS", "value": json.dumps(status)}],
            **fields,
        }
    }


@pytest.fixture
def certificate(plane):
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    signer = ["-CA", plane.ca_file, "-CAkey", plane.ca_file.with_suffix(".key")]
    command = [TOOLS / "openssl", *make.split(), *signer, "-subj", "/CN=me/O=system:masters"]
    subprocess.run(command, check=True, capture_output=True)
    return Path("cert").read_text(), Path("key").read_text()


def test_each_kind_of_credential(plane, certificate):
    cert, key = certificate
    Path("token").write_text(f"{plane.token}\n")
    users = [
        {"tokenFile": "token"},
        {"client-certificate": "cert", "client-key": "key"},
        {
            "client-certificate-data": base64.b64encode(cert.encode()).decode(),
            "client-key-data": base64.b64encode(key.encode()).decode(),
        },
        plugin("v1", {"token": plane.token}, interactiveMode="Never"),
        plugin("v1beta1", {"token": plane.token}),
        plugin("v1", {"clientCertificateData": cert, "clientKeyData": key}),
    ]
    for user in users:
        assert gets_in("--kubeconfig", plane.kubeconfig_for(user, "config")), user


def test_kubeconfig_files_are_found_and_merged(plane):
    Path("first").write_text(
        "current-context: mine\ncontexts: [{name: mine, context: {cluster: test, user: test}}]\n"
    )
    assert gets_in(env={"KUBECONFIG": f"missing:first:{plane.kubeconfig}"})
    Path(".kube").mkdir()
    Path(".kube/config").write_text(plane.kubeconfig.read_text(), encoding="utf-16")
    assert gets_in("--context", "test")


def test_a_rewritten_kubeconfig_is_read_again_but_not_for_another_server(plane):
    async def use(api):
        plane.kubeconfig_for({"token": plane.token}, "config", server="https://127.0.0.1:1")
        with pytest.raises(ApiError, match="refuses the credentials"):
            await NODES.list(api)
        plane.kubeconfig_for({"token": plane.token}, "config")
        return await NODES.list(api)

    expired = plane.kubeconfig_for({"token": "expired"}, "config")
    assert with_api(load_kubeconfig(expired, None, {}), use) == []


def test_inside_a_pod_a_rotated_token_is_picked_up(plane, tmp_path):
    Path("ca.crt").write_bytes(plane.ca_file.read_bytes())
    Path("namespace").write_text("monitoring")
    Path("token").write_text("expired")
    host, port = plane.server.removeprefix("https://").split(":")
    environment = {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port, "HOME": "."}
    config = load_kubeconfig(None, None, environment, tmp_path)
    assert (config.in_cluster, config.namespace) == (True, "monitoring")

    async def rotate(api):
        before = await api.send("/api/v1/nodes")
        await asyncio.to_thread(Path("token").write_text, plane.token)
        return before.status, (await api.send("/api/v1/nodes")).status

    assert with_api(config, rotate) == (401, 200)


@pytest.mark.parametrize(
    ("user", "cluster", "cause"),
    [
        ({"token": "s3cret"}, {}, "refuses the credentials"),
        (
            {"token": "s3cret"},
            {"server": f"https://127.0.0.1:{closed_port()}"},
            "connection refused",
        ),
        ({"token": "s3cret"}, {"certificate-authority": None}, "TLS failed"),
    ],
    ids=["expired token", "dead server", "unknown CA"],
)
def test_no_way_in_is_one_finding(plane, user, cluster, cause):
    result = audit("--kubeconfig", plane.kubeconfig_for(user, "config", **cluster))
    (finding,) = result.report["findings"]
    assert (result.code, finding["code"]) == (3, "no-access")
    assert cause in finding["evidence"]
    assert "s3cret" not in result.out + result.err


@pytest.mark.parametrize(
    ("user", "cause"),
    [
        (plugin("v1", {}, "sys.exit('log in first')"), "exited with 1. log in first"),
        (plugin("v1", {}), "printed no ExecCredential"),
        (
            plugin("v1", {}, command="gone", installHint="Get it."),
            "No such file or directory. Get it.",
        ),
        (plugin("v1alpha1", {}), "only v1 and v1beta1"),
        ({"client-certificate-data": "AAAA"}, "kubeconfig: client-certificate-data and its key"),
    ],
)
def test_broken_credentials_are_one_message(plane, user, cause):
    result = audit("--kubeconfig", plane.kubeconfig_for(user, "config"))
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


def test_lists_are_paged(plane, kubelet):
    names = [f"node-{number:03}" for number in range(PAGE_SIZE + 10)]
    for name in names:
        plane.call("POST", "/api/v1/nodes", manifests.node(name))
    before = plane.requests_served(["LIST"]).get("nodes", 0)
    nodes = with_api(load_kubeconfig(plane.kubeconfig, None, {}), NODES.list)
    assert [node.name for node in nodes] == names
    assert plane.requests_served(["LIST"])["nodes"] - before == 2


def test_slices_read_alike_in_every_served_version(plane, kubelet):
    kubelet.add_node("a")
    taint = {"key": "gpu.nvidia.com/xid", "value": "79", "effect": "NoSchedule"}
    devices = [manifests.device(0, "GPU-a", taints=[taint])]
    plane.call("POST", SLICES, manifests.resource_slice("a", devices))
    plane.call("POST", SLICES, manifests.resource_slice("a", devices, driver="other.example.com"))

    async def each_version(api):
        newest = await slice_collection(api)
        assert newest.path == SLICES
        paths = [SLICES.replace("v1", version) for version in ("v1", "v1beta2", "v1beta1")]
        return [await replace(newest, path=it).list(api) for it in paths]

    v1, *older = with_api(load_kubeconfig(plane.kubeconfig, None, {}), each_version)
    assert older == [v1, v1]
    assert [(it.uuid, it.taints[0].value) for each in v1 for it in each.devices] == [
        ("GPU-a", "79")
    ]
