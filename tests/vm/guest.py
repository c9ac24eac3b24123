"""A virtual machine in QEMU. It needs no KVM, can reach nothing, and has its sshd on loopback."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

from tests.support.servers import closed_port
from tests.support.waiting import eventually
from tests.vm.disk import API_SERVER, run

SLOW = 600
"""Seconds to wait for anything: each instruction is emulated."""


class Guest(ExitStack):
    def __init__(self, disk, folder):
        super().__init__()
        self._disk, self._folder, port = disk, folder, closed_port()
        self._ssh = ["ssh", "-F", "none", "-q", "-i", folder / "key", "-p", str(port)]
        for option in (
            *("IdentitiesOnly=yes", "BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=20"),
            *("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"),
        ):
            self._ssh += ["-o", option]
        self._ssh.append("root@127.0.0.1")
        self._network = f"restrict=on,ipv6=off,hostfwd=tcp:127.0.0.1:{port}-:22"

    def boot(self):
        root, folder = self._disk.root, self._folder
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
        self._disk.write("root/.ssh/authorized_keys", (folder / "key.pub").read_text())
        image = folder / "disk.img"
        self.callback(shutil.rmtree, root)
        self.callback(image.unlink, missing_ok=True)
        run(shutil.which("mke2fs", path="/usr/sbin"), "-q", "-t", "ext4", "-d", root, image, "8G")
        qemu = [
            *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "3G"),
            *("-nodefaults", "-display", "none", "-serial", f"file:{folder}/console.log"),
            *("-kernel", root / "vmlinuz", "-initrd", root / "initrd.img"),
            *("-append", "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off"),
            *("-drive", f"file={image},format=raw,if=virtio,cache=unsafe"),
            *("-device", "virtio-rng-pci", "-nic", f"user,model=virtio-net-pci,{self._network}"),
        ]
        self.enter_context(_running(qemu))
        eventually(self._boot_id, SLOW)

    def reboot(self):
        with self.rebooted():
            self.ask("systemctl reboot")

    @contextmanager
    def rebooted(self):
        """The block must cause a reboot. It ends when the guest is back."""
        before = self._boot_id()
        yield
        eventually(lambda: self._boot_id() not in ("", before), SLOW)

    def run(self, script):
        return run(*self._ssh, "bash -e", input=script, timeout=SLOW)

    def ask(self, command):
        """Return a command's output, whether or not it fails."""
        words = [*self._ssh, command]
        return subprocess.run(words, input="", capture_output=True, text=True, timeout=SLOW).stdout

    def log(self, message):
        """Write a line to the kernel log, as the kernel's own record."""
        self.run(f"echo '{message}' > /sys/module/nvidia/parameters/say")

    def tunnel(self, plane, kubelet_port):
        """It ends with a reboot."""
        self.run(f"ip address replace {API_SERVER}/32 dev lo")
        kubelet = f"127.0.0.1:{kubelet_port}"
        links = (
            "-R",
            f"{API_SERVER}:443:{urlsplit(plane.server).netloc}",
            "-L",
            f"{kubelet}:{kubelet}",
        )
        return _running([*self._ssh[:-1], "-N", *links, self._ssh[-1]])

    def _boot_id(self):
        return self.ask("cat /proc/sys/kernel/random/boot_id")


@contextmanager
def _running(command):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()
