"""The manual's commands, run by a shell as they are printed, with our addresses for its own."""

import gzip
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.command import GPUVIGIL, ROOT
from tests.support.kubernetes import manifests
from tests.support.kubernetes.chart import IMAGE
from tests.support.kubernetes.control_plane import TOOLS
from tests.support.kubernetes.release import Release
from tests.support.manual import PAGES, commands_in
from tests.support.prometheus import job, prometheus
from tests.support.tool_output import nccl
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("manual"), pytest.mark.slow]

OURS = re.compile(r"(^|[|;] )gpuvigil ")
SERVER = re.compile(r"gpuvigil (agent|watch)\b")
ON_THE_CLUSTER = re.compile(r"(helm|kubectl) ")
# These need root, a registry or this suite itself.
NEVER_RUN = re.compile(r"(sudo|docker|make|export) ")
# These need a kubelet, so it is only checked that what they name is there.
AT_A_POD = re.compile(r"(?:port-forward|logs(?: -f)?|rollout status) ([a-z]+[/ ]gpuvigil-\w+).*")
CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
FATAL_LOG = b"[12.5] NVRM: Xid (PCI:0000:18:00): 79, pid=1, GPU has fallen off the bus.\n"


def environment(plane, **variables):
    path = os.pathsep.join([str(Path(GPUVIGIL).parent), str(TOOLS), os.environ["PATH"]])
    return os.environ | {"PATH": path, "KUBECONFIG": str(plane.kubeconfig)} | variables


def defaults(options, *commands):
    return {f"GPUVIGIL_{it}_{name}": str(options[name]) for it in commands for name in options}


def run(command, env, folder="."):
    shell = ["bash", "-o", "pipefail", "-c", command]
    done = subprocess.run(shell, env=env, cwd=folder, capture_output=True, text=True, timeout=120)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def serve_and_stop(command, env, has_worked):
    log = Path("server.log")
    with log.open("w") as file:
        process = subprocess.Popen(["bash", "-c", f"exec {command}"], env=env, stderr=file)
    try:
        eventually(lambda: "serving on" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, f"{command}: {log.read_text()}"
        eventually(has_worked)
        process.terminate()
        assert process.wait(60) == 0, f"{command}: {log.read_text()}"
    finally:
        process.kill()
        process.wait()


def test_no_command_is_overlooked():
    kinds = (OURS.search, ON_THE_CLUSTER.match, NEVER_RUN.match)
    assert [it for it in commands_in(*PAGES) if not any(kind(it) for kind in kinds)] == []


def test_the_gpuvigil_commands(plane, kubelet, machine, tmp_path):
    hosts = [kubelet.add_node(name) for name in ("gpu-17", "gpu-18")]
    kubelet.install(manifests.operator_daemon_sets())
    first, second = ("{}:{}".format(*host.exporter.address) for host in hosts)
    config = yaml.safe_load(plane.kubeconfig.read_text())
    config["contexts"].append(config["contexts"][0] | {"name": "prod"})
    files = {
        "kubeconfig": yaml.safe_dump(config).encode(),
        "hosts.txt": f"{first} 8\n{second}\n".encode(),
        "policy.yaml": (ROOT / "docs/policy.md")
        .read_bytes()
        .split(b"```")[3]
        .removeprefix(b"yaml"),
        "k": b"0123456789abcdef" * 2,
        "a.log": nccl("a").encode(),
        "kern.log.2.gz": gzip.compress(FATAL_LOG),
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    env = environment(plane, KUBECONFIG="kubeconfig", **machine.env)
    on_a_laptop = {"HOST_ROOT": tmp_path, "VIA": "direct", "LISTEN": "127.0.0.1:0"}
    on_a_node = {"HOST_ROOT": machine.root, "DRIVER_ROOT": machine.root, "ADDRESS": "127.0.0.1:0"}
    on_a_node |= {"KERNEL_LOG": machine.kernel_log, "STATE_DIR": tmp_path / "state"}
    env |= defaults(on_a_laptop | {"COLLECT_INTERVAL": "500ms"}, "AUDIT", "WATCH")
    env |= defaults(on_a_node, "AGENT", "PROBE", "PAUSE", "RESUME", "TEST")
    machine.install_cuda()

    def has_a_ledger():
        return plane.items("/api/v1/configmaps?fieldSelector=metadata.name=gpuvigil-ledger")

    with prometheus(tmp_path, [job("dcgm", first, second)]) as (url, _):
        ours_for_theirs = {
            r"gpu-01(:9400)?|localhost:9400": first,
            r"gpu-02": second,
            r"localhost:5555": "{}:{}".format(*hosts[0].hostengine.address),
            r"http://prom:9090|https://mimir\S+": url,
            r"-a :9402": "-a 127.0.0.1:0",
            r"NODE( \[GPU\])?": "gpu-17",
            r"results/": "a",
            r"sudo dmesg": "gunzip <kern.log.2.gz",
            r"sudo nvidia-smi [^;]+": "true",
            r"'ssh ": "'echo ",
        }
        printed = [it for it in dict.fromkeys(commands_in(*PAGES)) if OURS.search(it)]
        assert len(printed) > 20
        for command in printed:
            for theirs, ours in ours_for_theirs.items():
                command = re.sub(theirs, ours, command)
            if SERVER.match(command):
                serve_and_stop(command, env, has_a_ledger)
            else:
                done = run(command, env)
                wanted = 1 if "gpuvigil xid" in command else 0  # Each is shown a fatal XID.
                assert done.returncode == wanted, f"{command}\n{done.stdout}{done.stderr}"
    assert first in Path("report.html").read_text()
    manifest = (ROOT / "docs/test.md").read_text().partition("```yaml")[2].partition("```")[0]
    plane.kubectl("create", "--dry-run=server", "-f-", stdin=manifest.replace(": NODE\n", ": a\n"))


@pytest.fixture
def prometheus_operators_kinds(plane):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind in ("ServiceMonitor", "PrometheusRule"):
        names, group = {"kind": kind, "plural": f"{kind.lower()}s"}, "monitoring.coreos.com"
        versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
        spec = {"group": group, "scope": "Namespaced", "names": names, "versions": versions}
        plane.call("POST", CRDS, {"metadata": {"name": f"{names['plural']}.{group}"}, "spec": spec})
    yield
    plane.call("DELETE", CRDS)


@pytest.mark.usefixtures("prometheus_operators_kinds")
def test_the_helm_and_kubectl_commands(plane):
    """With no node, no pod is made that the API server would dial the webhook for."""
    assert not plane.items("/api/v1/nodes")
    pages = [ROOT / f"docs/{name}.md" for name in ("install", "alerts", "guard")]
    printed = [it for it in commands_in(*pages) if ON_THE_CLUSTER.match(it)]
    # The operator's own objects are not here, and test_quarantine.py applies the one rule.
    commands = [it for it in printed if not it.startswith("kubectl -n gpu-operator")]
    env = environment(plane, IMAGE=IMAGE)
    with Release(plane) as release:
        for command in sorted(commands, key=lambda it: "uninstall" in it):
            if command == "helm uninstall gpuvigil -n gpuvigil":
                assert release.uninstall().code == 0
            else:
                done = run(AT_A_POD.sub(r"get \1", command), env, ROOT)
                assert done.returncode == 0, f"{command}\n{done.stderr}"
    assert len(commands) > 10
