"""The chart, installed on the real control plane. No pod of a Deployment or Job is ever placed."""

import copy
import subprocess
from contextlib import suppress

from tests.support.command import gpuvigil
from tests.support.kubernetes.chart import HOME, HelmError, container_of, helm, helm_command
from tests.support.kubernetes.container import confined
from tests.support.waiting import eventually

PODS = f"/api/v1/namespaces/{HOME}/pods"
JOBS = f"/apis/batch/v1/namespaces/{HOME}/jobs"
CONFIG_MAPS = f"/api/v1/namespaces/{HOME}/configmaps"
LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{HOME}/leases"
_REPLICA_SETS = f"/apis/apps/v1/namespaces/{HOME}/replicasets"
_UNPLACED = {"nodeSelector": {"test/no-node": "has-this"}}
# Nothing is made in this namespace, so the API server never dials the webhook's Service.
_NEVER_CALLED = {"operatorNamespace": "nowhere"}


class Release:
    def __init__(self, plane):
        self.plane = plane

    def __enter__(self):
        with suppress(OSError):
            self.plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": HOME}})
        return self

    def __exit__(self, *_):
        with suppress(HelmError):
            helm("uninstall", "gpuvigil", "--no-hooks", kubeconfig=self.plane.kubeconfig)
        for path in (_REPLICA_SETS, JOBS, CONFIG_MAPS, LEASES):
            self.plane.call("DELETE", path, {"propagationPolicy": "Background"})

    def enforce(self, level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        self.plane.call("PATCH", f"/api/v1/namespaces/{HOME}", {"metadata": {"labels": labels}})

    def apply(self, values, rendered=False):
        """Install or upgrade it, with Helm or as `helm template | kubectl apply`."""
        values = values | {
            "watch": values.get("watch", {}) | _UNPLACED,
            "webhook": values.get("webhook", {}) | _UNPLACED | _NEVER_CALLED,
        }
        if rendered:
            return self.plane.kubectl("apply", "-f", "-", stdin=helm("template", values=values))
        return helm("upgrade", "--install", values=values, kubeconfig=self.plane.kubeconfig)

    def workload(self, kind, name):
        return self.plane.call("GET", f"/apis/apps/v1/namespaces/{HOME}/{kind}/gpuvigil-{name}")

    def pods(self, component):
        return self.plane.items(f"{PODS}?labelSelector=app.kubernetes.io/component={component}")

    def client_of(self, workload):
        """The control plane, as that workload's service account."""
        account = workload["spec"]["template"]["spec"]["serviceAccountName"]
        path = f"/api/v1/namespaces/{HOME}/serviceaccounts/{account}/token"
        client = copy.copy(self.plane)
        client.admin = self.plane
        client.token = self.plane.call("POST", path, {"spec": {}})["status"]["token"]
        client.kubeconfig = client.kubeconfig_for({"token": client.token}, account)
        return client

    def confine(self, workload, container=None, **folders):
        """The words that run a command as this workload's container."""
        pod, client = workload["spec"]["template"]["spec"], None
        if "serviceAccountName" in pod:
            client = self.client_of(workload)
        variables = folders.pop("variables", {})
        return confined(
            pod, container or container_of(workload), client, HOME, folders, **variables
        )

    def run(self, workload, container=None, **folders):
        container = container or container_of(workload)
        prefix = self.confine(workload, container, **folders)
        return gpuvigil(*container["command"][1:], *container["args"], prefix=prefix)

    def uninstall(self):
        """Gives the result of the hook, which runs as a local process with its own account."""

        def pending():
            return [it for it in self.pods("uninstall") if it["status"]["phase"] == "Pending"]

        command = helm_command("uninstall", "gpuvigil", kubeconfig=self.plane.kubeconfig)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                (pod,) = eventually(pending)
                (job,) = self.plane.items(JOBS)
                result = self.run(job)
                assert result.code == 0, result.err
                ended = {"status": {"phase": "Succeeded"}}
                self.plane.call("PATCH", f"{PODS}/{pod['metadata']['name']}/status", ended)
                assert process.wait(60) == 0, result.err
                return result
            finally:
                process.kill()
