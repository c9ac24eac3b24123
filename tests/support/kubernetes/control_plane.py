"""A real etcd, API server, scheduler and controller manager, and an administrator's client."""

import http.client
import json
import os
import selectors
import ssl
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import yaml

from tests.support.command import ROOT

TOOLS = ROOT / ".tools/cluster/bin"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"


class ControlPlane:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.kubeconfig = self.folder / "kubeconfig"
        config = yaml.safe_load(self.kubeconfig.read_text())
        self.server = config["clusters"][0]["cluster"]["server"]
        self.token = config["users"][0]["user"]["token"]
        self.ca_file = self.folder / "pki/tls.crt"
        self._tls = ssl.create_default_context(cafile=self.ca_file)
        self._bounced = False
        self._idle = []
        """Connections are kept, since tests poll and a handshake costs more than an answer."""

    def close(self):
        while self._idle:
            self._idle.pop().close()

    def _connect(self):
        address = self.server.removeprefix("https://")
        return http.client.HTTPSConnection(address, timeout=60, context=self._tls)

    def _kept_connection(self):
        with suppress(IndexError):
            connection = self._idle.pop()
            # It has something to read only if the server has hung up.
            if connection.sock:
                with selectors.DefaultSelector() as selector:
                    selector.register(connection.sock, selectors.EVENT_READ)
                    if not selector.select(0):
                        return connection
            connection.close()
        return self._connect()

    def text(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        connection = self._kept_connection()
        try:
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            text = response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise OSError(f"{method} {path}: {error!r}") from None
        self._idle.append(connection)
        if response.status >= 300:
            raise OSError(f"{method} {path}: {text}")
        return text

    @contextmanager
    def stream(self, path):
        with closing(self._connect()) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {self.token}"})
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                yield response

    def call(self, method, path, body=None):
        return json.loads(self.text(method, path, body))

    def items(self, path):
        return self.call("GET", path)["items"]

    def label(self, node, labels):
        self.call("PATCH", f"/api/v1/nodes/{node}", {"metadata": {"labels": labels}})

    def kubectl(self, *args, stdin=""):
        command = [TOOLS / "kubectl", f"--kubeconfig={self.kubeconfig}", *args]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def kubeconfig_for(self, user, path, **cluster):
        cluster = {"server": self.server, "certificate-authority": str(self.ca_file), **cluster}
        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": user}],
        }
        Path(path).write_text(yaml.safe_dump(config))
        return Path(path).absolute()

    def requests_served(self, verbs):
        """Return request counts by resource, from the API server's own metrics."""
        counts = {}
        for line in self.text("GET", "/metrics").splitlines():
            if line.startswith("apiserver_request_total") and any(f'"{v}"' in line for v in verbs):
                resource = line.partition(',resource="')[2].partition('"')[0]
                counts[resource] = counts.get(resource, 0) + int(line.split()[-1])
        return counts

    def clear(self):
        at_once = {"gracePeriodSeconds": 0}
        for kind, root in (("daemonsets", "/apis/apps/v1"), ("pods", "/api/v1")):
            for namespace in {it["metadata"]["namespace"] for it in self.items(f"{root}/{kind}")}:
                self.call("DELETE", f"{root}/namespaces/{namespace}/{kind}", at_once)
        self.call("DELETE", "/api/v1/nodes")
        self.call("DELETE", SLICES)
        ours = "?labelSelector=app.kubernetes.io/managed-by=gpuvigil"
        self.call("DELETE", f"/api/v1/namespaces/default/configmaps{ours}")
        self.call("DELETE", f"/api/v1/namespaces/default/events{ours}")
        self.call("DELETE", f"/apis/coordination.k8s.io/v1/namespaces/default/leases{ours}")
        # With old caches, the DaemonSet controller would delete pods in the next test.
        if self._bounced:
            _script("renew", self.folder)
            self._bounced = False

    def restart_api_server(self):
        self._bounced = True
        _script("bounce", self.folder)


def _script(verb, folder, **variables):
    env = os.environ | {"PATH": f"{TOOLS}:{os.environ['PATH']}", "GOGC": "300", **variables}
    command = [ROOT / "scripts/cluster.sh", verb, folder]
    subprocess.run(command, env=env, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def control_plane(folder, api_only=False):
    assert TOOLS.is_dir(), "run `make test` once: it installs the control plane"
    _script("start", folder, API_ONLY=str(int(api_only)))
    try:
        with closing(ControlPlane(folder)) as plane:
            yield plane
    finally:
        _script("stop", folder)
