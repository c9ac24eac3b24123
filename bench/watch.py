"""What a sweep costs beside Prometheus, and whether a watch's memory stays flat."""

import json
import os
import re
import ssl
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import trustme

from bench.cluster import NODES
from bench.fleet import simulated_fleet
from bench.large_cluster import large_cluster
from bench.measure import Goal
from gpuvigil.core.checks.registry import CHECKS
from tests.support.kubernetes import manifests
from tests.support.kubernetes.control_plane import control_plane
from tests.support.kubernetes.kubelet import Kubelet
from tests.support.prometheus import job, prometheus, query
from tests.support.waiting import eventually
from tests.support.watcher import Watcher

INTERVAL = 15
SWEEPS = 6


def cpu(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def mib(process, measure):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{measure}:\s*(\d+)", status)[1]) / 1024


def _beside_prometheus(folder, watch_options, scrape_job, launcher=()):
    """Both scrape the same exporters during the same seconds. Return the percent, and our MiB."""
    with (
        Watcher(*watch_options, f"--interval={INTERVAL}s", prefix=launcher) as watcher,
        prometheus(folder, [scrape_job], interval=f"{INTERVAL}s", launcher=launcher) as (url, peer),
    ):
        eventually(lambda: time.sleep(3) or watcher.metric("sweeps_total") >= 4, 180)
        swept, before = watcher.metric("sweeps_total"), (cpu(watcher.process), cpu(peer))
        time.sleep(SWEEPS * INTERVAL)
        ours, theirs = cpu(watcher.process) - before[0], cpu(peer) - before[1]
        assert watcher.metric("sweeps_total") - swept >= SWEEPS - 1
        assert watcher.metric("gpus", link="fresh") == 8 * NODES
        assert query(url, f"sum(up) == {NODES}")
        watcher.get("/")
        watcher.get("/report")
        peak = mib(watcher.process, "VmHWM")
    print(f"  CPU s a sweep: {ours / SWEEPS:.2f}; Prometheus {theirs / SWEEPS:.2f}; {peak:.0f} MiB")
    return 100 * ours / theirs, peak


def _on_a_cluster(**settings):
    with large_cluster(NODES, **settings) as (plane, fleet):
        options = "--kubeconfig", plane.kubeconfig, "--via=direct", "--repair"
        targets = (f"{host}:{port}" for host, port in fleet.addresses)
        return _beside_prometheus(plane.folder, options, job("dcgm", *targets))


def sweep():
    percent, peak = _on_a_cluster()
    yield Goal("percent of Prometheus's CPU", percent, at_most=50)
    yield Goal("MiB at its peak", peak, at_most=250)


def kept_connections():
    yield Goal("percent of Prometheus's CPU", _on_a_cluster(keeps_idle=120)[0], at_most=100)


def over_tls():
    """A list of host names, with verified certificates."""
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("*.exporter.test").configure_cert(tls)
    for title, idle in (("closed when idle", 10), ("kept", 120)):
        with (
            tempfile.TemporaryDirectory() as folder,
            simulated_fleet(NODES, tls=tls, keeps_idle=idle) as fleet,
        ):
            authority.cert_pem.write_to_path(ca := f"{folder}/ca.pem")
            names = {f"n{n}.exporter.test": it[0] for n, it in enumerate(fleet.addresses)}
            targets = [f"{name}:{fleet.port}" for name in names]
            (listed := Path(folder, "targets")).write_text("".join(f"{it} 8\n" for it in targets))
            # Go reads no OpenSSL settings. With OpenSSL's defaults, both use X25519.
            launcher = *_resolving(folder, names), "env", f"OPENSSL_CONF={os.devnull}"
            percent, _ = _beside_prometheus(
                folder,
                (f"@{listed}", f"--state-dir={folder}/state", f"--ca-file={ca}"),
                job("dcgm", *targets, scheme="https", tls_config={"ca_file": ca}),
                launcher,
            )
        yield Goal(f"percent of Prometheus's CPU, with connections {title}", percent, at_most=100)


def _resolving(folder, names):
    """Return the start of a command that has a hosts file of its own."""
    lines = (f"{ip} {name}\n" for name, ip in ({"localhost": "127.0.0.1"} | names).items())
    (hosts := Path(folder, "hosts")).write_text("".join(lines))
    return "unshare", "-rm", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', str(hosts)


def churn():
    """An exporter pod is deleted all the time, and the DaemonSet brings a new one."""
    with (
        tempfile.TemporaryDirectory() as folder,
        control_plane(folder) as plane,
        Kubelet(plane) as kubelet,
    ):
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": manifests.NAMESPACE}})
        eventually(lambda: plane.items(f"/api/v1/namespaces/{manifests.NAMESPACE}/serviceaccounts"))
        names = [kubelet.add_node(f"node-{number}").name for number in range(10)]
        kubelet.install(manifests.operator_daemon_sets())
        with Watcher(
            "--kubeconfig", plane.kubeconfig, "--via=direct", "--interval=100ms"
        ) as watcher:

            def mib_after(sweeps):
                while watcher.metric("sweeps_total") < sweeps:
                    if pod := kubelet.pod(names[len(kubelet.deletions) % len(names)], "exporter"):
                        path = f"/api/v1/namespaces/{manifests.NAMESPACE}/pods"
                        with suppress(OSError):  # it may have been on its way out already
                            plane.call("DELETE", f"{path}/{pod['metadata']['name']}")
                    time.sleep(0.3)
                return mib(watcher.process, "VmRSS")

            early, late = mib_after(200), mib_after(1200)
    print(f"  {early:.1f} MiB, then {late:.1f} MiB; {len(kubelet.deletions)} pods replaced")
    yield Goal("MiB of growth over 1,000 sweeps", late - early, at_most=2)


def checks():
    """Two watches sweep the same exporters during the same seconds. One has every check off."""
    off = {"version": 1, "checks": {name: {"severity": "off"} for name in CHECKS}}
    for title, has_check_fields in (("default", False), ("the checks'", True)):
        with (
            large_cluster(NODES, has_check_fields=has_check_fields) as (plane, _),
            tempfile.TemporaryDirectory() as folder,
        ):
            (policy := Path(folder, "off.json")).write_text(json.dumps(off))
            common = "--kubeconfig", plane.kubeconfig, "--via=direct", f"--interval={2 * INTERVAL}s"
            with (
                Watcher(*common, "-n", "default") as checking,
                Watcher(*common, "-n", "kube-public", f"--policy={policy}") as plain,
            ):
                both = checking, plain
                # The first samples of a node are more work: its traits are not settled.
                time.sleep(4 * 2 * INTERVAL)
                before = [cpu(it.process) for it in both]
                time.sleep(SWEEPS * INTERVAL)
                ours, theirs = (cpu(it.process) - at for it, at in zip(both, before, strict=True))
                assert [it.metric("gpus", link="fresh") for it in both] == [8 * NODES] * 2
                assert checking.metric("checks_skipped", check="pcie-errors") == 0
        yield Goal(
            f"percent that the checks add, with {title} fields",
            100 * (ours / theirs - 1),
            at_most=15,
        )
