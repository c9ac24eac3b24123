"""The files of a GPU node: a stand-in driver, gpuvigil as the manual installs it, and a kubelet.

They are put together outside the virtual machine, which is many times slower.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.command import ROOT
from tests.support.kubernetes.chart import IMAGE
from tests.support.nvml.build import compile_c, compile_cuda
from tests.support.nvml.machine import LIBRARIES, VERSION, Machine

HOME = ROOT / ".tools/node"
API_SERVER = "10.96.0.1"
LIBRARY_ALONE = "srv/gpus/lib"
PAUSE = "localhost/pause:test"

# The library finds its settings by itself, so that the units and the chart run as they are shipped.
_FIND_ROOT = """#include <stdlib.h>
#include <unistd.h>
__attribute__((constructor(101))) static void find_root(void) {
  setenv("FAKE_NVML", access("/host/srv/gpus", F_OK) ? "/srv/gpus" : "/host/srv/gpus", 0);
}
"""
_PAUSE = """#include <signal.h>
#include <unistd.h>
int main(void) { signal(SIGTERM, _exit); signal(SIGCHLD, SIG_IGN); for (;;) pause(); }
"""
_CONTAINERD = f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{SystemdCgroup = true}}
"""
# By the name localhost, the API server finds the kubelet at its own end of the tunnel.
_KUBELET = """[Unit]
Wants=containerd.service
After=containerd.service
[Service]
ExecStart=kubelet --config /etc/kubernetes/kubelet.json --kubeconfig /etc/kubernetes/kubeconfig \
  --hostname-override localhost --node-ip 10.0.2.15 \
  --node-labels nvidia.com/gpu.present=true,nvidia.com/gpu.count=8
Restart=always
RestartSec=5s
[Install]
WantedBy=multi-user.target
"""


def run(*words, **options):
    return subprocess.run(words, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def manual_block(number):
    """The commands of that shell block under the manual's "A plain host". We are root already."""
    section = (ROOT / "docs/install.md").read_text().partition("## A plain host")[2]
    block = re.findall(r"^```sh\n(.*?)^```", section, re.DOTALL | re.MULTILINE)[number]
    return re.sub(r"^sudo ", "", block, flags=re.MULTILINE)


class Disk:
    def __init__(self, folder):
        self.root, self._work = folder / "root", folder
        run("cp", "-a", HOME / "base", self.root)

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text if isinstance(text, str) else json.dumps(text))

    def shell(self, script, **variables):
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", **variables}
        return run(
            shutil.which("chroot", path="/usr/sbin"), self.root, "bash", "-ec", script, env=env
        )

    def add_driver(self):
        """It is loaded at each boot, and has 8 GPUs."""
        (release,) = os.listdir(self.root / "lib/modules")  # noqa: PTH208
        (build := self._work / "module").mkdir()
        shutil.copy(Path(__file__).with_name("nvidia.c"), build)
        (build / "Kbuild").write_text("obj-m=nvidia.o\n")
        run("make", "-s", "-C", f"/usr/src/linux-headers-{release}", f"M={build}")
        shutil.copy(build / "nvidia.ko", self.root / "lib/modules" / release)
        self.write("etc/modules-load.d/nvidia.conf", "nvidia\n")

        gpus = self.root / "srv/gpus"
        machine = Machine(self._work / "gpus", "node", installed=False)
        for gpu in range(len(machine.uuids)):
            machine.set(gpu, used_mib=4)
        shutil.copytree(machine.root / "nvml", gpus / "nvml")
        for name in ("sys", "dev"):
            (gpus / name).symlink_to(f"../../{name}")
        (build / "root.c").write_text(_FIND_ROOT)
        library = self.root / LIBRARIES / f"libnvidia-ml.so.{VERSION}"
        flags = ("-shared", "-fPIC", f'-DVERSION="{VERSION}"', "-Wl,-soname,libnvidia-ml.so.1")
        compile_c(ROOT / "tests/support/nvml/fake.c", library, *flags, build / "root.c")
        compile_cuda(library.with_name(f"libcuda.so.{VERSION}"), build / "root.c")
        (self.root / LIBRARY_ALONE).mkdir()
        shutil.copy(library, self.root / LIBRARY_ALONE / "libnvidia-ml.so.1")
        self.shell(f"ldconfig; depmod {release}")

    def add_gpuvigil(self):
        """Install as the manual says, except for the commands that need a running systemd."""
        source, wheels = self.root / "root/gpuvigil", HOME / "wheels"
        source.mkdir()
        run(
            "cp",
            "-r",
            "pyproject.toml",
            "README.md",
            "LICENSE",
            "src",
            "deploy",
            "docs",
            source,
            cwd=ROOT,
        )
        python = self.shell("python3 --version").split()[1]
        download = (sys.executable, "-m", "pip", "download", "--quiet", "--dest", wheels)
        download += ("--only-binary=:all:", f"--python-version={python}")
        run(*download, "--require-hashes", "-r", ROOT / "requirements/runtime.lock")
        run(*download, "hatchling")
        shutil.copytree(wheels, self.root / "root/wheels")
        script = re.sub(r"^systemctl .*", "", manual_block(0), flags=re.MULTILINE)
        self.shell(f"cd /root/gpuvigil\n{script}", PIP_NO_INDEX="1", PIP_FIND_LINKS="/root/wheels")

    def add_images(self):
        """Ours is laid out as deploy/Containerfile does it, on the node's own Python."""
        (pause := self._work / "pause").mkdir()
        run("cc", "-static", "-x", "c", "-o", pause / "pause", "-", input=_PAUSE)
        self._pack(pause, PAUSE, Entrypoint=["/pause"])

        (image := self._work / "image").mkdir()
        (image / "tmp").mkdir()
        (image / "tmp").chmod(0o1777)
        (image / "lib").symlink_to("usr/lib")
        self.shell(
            """/opt/gpuvigil/bin/pip install -q --no-index -f /root/wheels '/root/gpuvigil[cuda]'
            libraries=$(ldd /usr/bin/python3 /usr/lib/python3.*/lib-dynload/*.so |
              grep -o '/lib[^ ]* (' | cut -d' ' -f1 | sort -u | sed 's|^/lib/|/usr/lib/|')
            tar -c -h -f /image.tar --exclude=sitecustomize.py --exclude='config-3*' $libraries \
              /usr/bin/python3 /usr/lib/python3.* \
              /usr/lib/x86_64-linux-gnu/lib{pthread.so.0,dl.so.2,rt.so.1,gcc_s.so.1,stdc++.so.6}
            tar -r -f /image.tar --exclude=site-packages/pip /opt/gpuvigil"""
        )
        run("tar", "-C", image, "-xf", self.root / "image.tar")
        (self.root / "image.tar").unlink()
        settings = {"Entrypoint": ["gpuvigil"], "User": "65532:65532", "WorkingDir": "/tmp"}
        self._pack(
            image, f"localhost/{IMAGE}", Env=["PATH=/opt/gpuvigil/bin", "HOME=/tmp"], **settings
        )

    def add_kubelet(self, plane, port):
        shutil.copy(HOME / "kubelet/bin/kubelet", self.root / "usr/local/bin")
        authority = "/etc/kubernetes/ca.crt"
        self.write(authority[1:], plane.ca_file.read_text())
        cluster = {"server": f"https://{API_SERVER}", "certificate-authority": authority}
        plane.kubeconfig_for(
            {"token": plane.token}, self.root / "etc/kubernetes/kubeconfig", **cluster
        )
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "systemd",
            "address": "127.0.0.1",
            "port": port,
            "authentication": {"x509": {"clientCAFile": authority}},
            "authorization": {"mode": "AlwaysAllow"},
        }
        self.write("etc/kubernetes/kubelet.json", settings)
        addresses = {"type": "host-local", "subnet": "10.244.0.0/24", "dataDir": "/run/cni-ipam"}
        bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": addresses}
        self.write(
            "etc/cni/net.d/a.conflist", {"cniVersion": "1.0.0", "name": "a", "plugins": [bridge]}
        )
        self.write("etc/containerd/config.toml", _CONTAINERD)
        self.write("etc/systemd/system/kubelet.service", _KUBELET)
        self.write("etc/ssh/sshd_config.d/tunnel.conf", "GatewayPorts clientspecified\n")

    def _pack(self, folder, name, **settings):
        """As /root/NAME.tar, which ctr can import."""
        (parts := folder.with_suffix(".parts")).mkdir()
        run("tar", "-C", folder, "-cf", parts / "layer.tar", ".")
        digest = hashlib.sha256((parts / "layer.tar").read_bytes()).hexdigest()
        layers = {"type": "layers", "diff_ids": [f"sha256:{digest}"]}
        config = {"architecture": "amd64", "os": "linux", "config": settings, "rootfs": layers}
        manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
        (parts / "config.json").write_text(json.dumps(config))
        (parts / "manifest.json").write_text(json.dumps(manifest))
        archive = self.root / f"root/{folder.name}.tar"
        run("tar", "-C", parts, "-cf", archive, "manifest.json", "config.json", "layer.tar")
