"""Runs a container's command locally, with its own mounts, variables and security context."""

import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.command import GPUVIGIL, ROOT

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
# What stands in for the image: the system's libraries, Python and the source.
_IMAGE = ("/usr", "/lib", "/lib64", "/bin", "/etc/ld.so.cache", "/proc")
_IMAGE += (sys.base_prefix, sys.prefix, str(ROOT / "src"))
_IMAGES_USER = 65532


def confined(pod, container, client=None, namespace="", folders=None, **variables):
    """Return the words to put before the container's command.

    `pod` is a spec, and `client` is its service account's. `folders` has a local folder for each
    volume that is neither empty, a ConfigMap nor the account's.
    """
    security = container.get("securityContext", {})
    user = str(security.get("runAsUser", _IMAGES_USER))
    words = ["bwrap", "--die-with-parent", "--unshare-user", "--uid", user, "--gid", user]
    words += ["--cap-add" if security.get("privileged") else "--cap-drop", "ALL"]
    words += ["--dev", "/dev", "--remount-ro", "/dev", "--dir", "/tmp", "--chdir", "/tmp"]
    for path in _IMAGE:
        words += ["--ro-bind-try", path, path]

    volumes, mounts = {it["name"]: it for it in pod.get("volumes", ())}, {}
    if client and pod.get("automountServiceAccountToken", True):
        mounts[ACCOUNT] = _account(client, namespace), True
    for mount in container.get("volumeMounts", ()):
        volume, folder = volumes[mount["name"]], (folders or {}).get(mount["name"])
        folder = folder or _folder_of(volume, client, namespace)
        is_read_only = mount.get("readOnly") or not {"emptyDir", "hostPath"} & volume.keys()
        mounts[mount["mountPath"]] = folder, is_read_only
    for path, (folder, is_read_only) in mounts.items():
        words += ["--ro-bind" if is_read_only else "--bind", str(Path(folder).absolute()), path]
    if security.get("readOnlyRootFilesystem"):
        words += ["--remount-ro", "/"]

    variables |= {it["name"]: it["value"] for it in container.get("env", ()) if "value" in it}
    variables |= {"PATH": f"{Path(GPUVIGIL).parent}:/usr/bin", "HOME": "/tmp"}
    if client:
        server = urlsplit(client.server)
        variables |= {"KUBERNETES_SERVICE_HOST": server.hostname}
        variables |= {"KUBERNETES_SERVICE_PORT": server.port}
    words.append("--clearenv")
    for name, value in variables.items():
        words += ["--setenv", name, str(value)]
    return words


def _folder_of(volume, client, namespace):
    if "projected" in volume:
        return _account(client, namespace)
    if "configMap" in volume:
        return _config_map(client, namespace, volume["configMap"]["name"])
    assert "emptyDir" in volume, f"the test must give a folder for {volume}"
    return tempfile.mkdtemp(dir=".")


def _config_map(client, namespace, name):
    folder = Path(tempfile.mkdtemp(dir="."))
    path = f"/api/v1/namespaces/{namespace}/configmaps/{name}"
    for key, text in client.admin.call("GET", path)["data"].items():
        (folder / key).write_text(text)
    return folder


def _account(client, namespace):
    folder = Path(tempfile.mkdtemp(dir="."))
    files = {"token": client.token, "ca.crt": client.ca_file.read_text(), "namespace": namespace}
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder
