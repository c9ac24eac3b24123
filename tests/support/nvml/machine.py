"""A GPU host in a folder: its sysfs, procfs and kernel log, and the fake NVML that goes with it."""

import fcntl
import os
import shutil
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path

from gpuvigil.sim.gpu import H100, SimGpu
from tests.support.nvml.build import cuda_library, library

VERSION = "580.105.08"
LIBRARIES = "usr/lib/x86_64-linux-gnu"
HANG, CRASH = -1, -2
INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, UNKNOWN = 2, 3, 4, 15, 999
XID_EVENT, UNAVAILABLE_EVENT, RECOVERY_EVENT = 0x8, 0x4000, 0x8000
REMAP_FAILURE, RECOVERY_ACTION = 145, 230
WHOLE_GPU = 0xFFFFFFFF


class Machine:
    def __init__(self, root, name="node-a", gpus=8, loaded=True, installed=True):
        self.root, self.name = Path(root).absolute(), name
        self.env = {"FAKE_NVML": str(self.root), "NODE_NAME": name}
        self.kernel_log = self.root / "kern.log"
        self.uuids = [SimGpu(name, index).uuid for index in range(gpus)]
        self._settings = {}
        self._loads = count()
        self._write("nvml/calls", "")
        self._write("dev/nvidiactl", "")
        self._write("kern.log", "")
        self._write("proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
        self.set(count=gpus, model=H100)
        for gpu, its_uuid in enumerate(self.uuids):
            # Minors run the other way, so that nothing can take one for an index.
            self.set(gpu, uuid=its_uuid, bus=0x18 + gpu, minor=gpus - 1 - gpu)
            self.set(gpu, serial=1650000000000 + gpu)
            self._write(f"{self._device(gpu)}/vendor", "0x10de\n")
            self._write(f"{self._device(gpu)}/class", "0x030200\n")
            self._write(f"{self._device(gpu)}/power/runtime_status", "active\n")
            self.set_on_bus(gpu, True)
        if installed:
            self.install()
        if loaded:
            self.load_module()

    def pci(self, gpu):
        return f"0000:{0x18 + gpu:02x}:00"

    def mig_uuid(self, gpu, instance):
        """MIG instances count from 0, and their GPU instance ids from 7."""
        return f"MIG-{self.uuids[gpu][4:38]}{instance + 1:02}"

    def set(self, gpu=None, **settings):
        """Set values of the fake.

        For the host: count, model, gpm, licensed, fabric_state, fabric_status, fabric_health, wsl.
        For a GPU: uuid, serial, domain, bus, minor, mig, temperature, clock_events, processes,
        compute_mode, persistence, width, max_width, generation, max_generation, replays,
        full_banks, sram_exceeded, unrepairable, links (count), nvlink (its version), the masks
        links_down and links_asleep, and field<id>, where a negative value is its return code.
        """
        prefix = "" if gpu is None else f"{gpu}."
        self._settings |= {prefix + key: value for key, value in settings.items()}
        lines = (f"\n{key}={value}" for key, value in self._settings.items() if value is not None)
        self._write("nvml/settings", "".join(lines))

    def misbehave(self, how, gpu="*", function="*"):
        """`how` is HANG, CRASH, a return code, or None to behave again."""
        self.set(gpu, **{function: how})

    def set_field(self, gpu, field, value):
        self.set(gpu, **{f"field{field}": value})

    def set_links(self, gpu, field, value_by_link):
        """Set an NVLink counter. It is 0 on the other links."""
        self.set(gpu, **{f"field{field}.{link}": it for link, it in value_by_link.items()})

    def start_process(self, pid, namespace, pod):
        """Add a pod's files, as the kubelet with the systemd cgroup driver leaves them."""
        uid = uuid.uuid5(uuid.NAMESPACE_URL, f"{namespace}/{pod}")
        group = f"kubepods.slice/kubepods-pod{str(uid).replace('-', '_')}.slice"
        self._write(f"proc/{pid}/cgroup", f"0::/{group}/cri-containerd-{pid:064x}.scope\n")
        self._write(f"var/log/pods/{namespace}_{pod}_{uid}/main/0.log", "")

    def send_event(self, gpu, data=0, kind=XID_EVENT, instance=WHOLE_GPU):
        with (self.root / "nvml/events").open("a") as events:
            events.write(f"{gpu} {kind} {data} {instance}\n")

    def log(self, *messages):
        with self.kernel_log.open("a") as log:
            log.write("".join(f"[ 1843.308145] {message}\n" for message in messages))

    def log_xid(self, gpu, code, text="Ch 00000008", instance=None):
        where = self.pci(gpu) + ("" if instance is None else f" GPU-I:{instance:02}")
        self.log(f"NVRM: Xid (PCI:{where}): {code}, pid=4242, name=python3, {text}")

    def set_on_bus(self, gpu, answers):
        config = b"\xde\x10\x30\x23".ljust(64, b"\0") if answers else b"\xff" * 64
        (self.root / self._device(gpu) / "config").write_bytes(config)

    def set_port(
        self, nic, rate=400, state="4: ACTIVE", physical="5: LinkUp", name=None, **counters
    ):
        """Add or change the only port of an InfiniBand NIC."""
        folder, card = f"sys/class/infiniband/{name or f'mlx5_{nic}'}", self.nic_device(nic)
        self._write(f"{card}/class", "0x020700\n")
        files = {"state": state, "phys_state": physical, "rate": f"{rate} Gb/sec (4X NDR)"}
        files |= {"link_layer": "InfiniBand", "counters/link_downed": 0}
        files |= {f"counters/{counter}": value for counter, value in counters.items()}
        for file, text in files.items():
            self._write(f"{folder}/ports/1/{file}", f"{text}\n")
        self._write(f"{folder}/hca_type", "MT4129\n")
        if not (link := self.root / folder / "device").is_symlink():
            link.symlink_to(self.root / card)

    def unplug_port(self, nic):
        # A port that is down still shows a rate.
        self.set_port(nic, 40, "1: DOWN", "2: Polling")

    def remove_nic(self, name):
        (self.root / "sys/class/infiniband" / name).rename(
            self.root / f"nvml/gone-{next(self._loads)}"
        )

    def nic_device(self, nic):
        return f"sys/bus/pci/devices/0000:{0x80 + nic:02x}:00.0"

    def set_aer(self, gpu, corrected=0, fatal=0):
        for name, first, total, count_ in (
            ("correctable", "Receiver Error", "COR", corrected),
            ("fatal", "Data Link Protocol", "FATAL", fatal),
        ):
            text = f"{first} {count_}\nTOTAL_ERR_{total} {count_}\n"
            self._write(f"{self._device(gpu)}/aer_dev_{name}", text)

    def set_uptime(self, seconds):
        self._write("proc/uptime", f"{seconds:.2f} 1234.56\n")

    def install(self, folder=LIBRARIES, version=VERSION, lacking=()):
        """Install the library in that folder, in place of any other. Return the folder."""
        folder = self.root / folder
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("libnvidia-ml.so*"):
            old.unlink()
        shutil.copy(library(version, lacking), folder / f"libnvidia-ml.so.{version}")
        (folder / "libnvidia-ml.so.1").symlink_to(f"libnvidia-ml.so.{version}")
        return folder

    def install_cuda(self):
        """Add the fake libcuda, and make each GPU idle. Return the options that `test` needs.

        Its settings for the host: integrated, no_peers. For a GPU: used_mib, cuda_mib, hidden,
        host_speed, peer_speed, stuck_bit, corrupt_result, corrupt_copy, corrupt_peer, runs_nothing.
        """
        shutil.copy(cuda_library(), self.root / LIBRARIES / f"libcuda.so.{VERSION}")
        for gpu in range(len(self.uuids)):
            self.set(gpu, used_mib=4)
        folders = {
            "host-root": self.root,
            "driver-root": self.root,
            "state-dir": self.root / "state",
        }
        return [f"--{name}={it}" for name, it in folders.items()]

    def load_module(self, version=VERSION):
        for name, text in (("version", version), ("refcnt", "0"), ("initstate", "live")):
            self._write(f"sys/module/.nvidia/{name}", f"{text}\n")
        (self.root / "sys/module/.nvidia").rename(self.root / "sys/module/nvidia")

    def unload_module(self):
        # Kept aside, so that the next load gets another inode, as in sysfs.
        (self.root / "sys/module/nvidia").rename(self.root / f"nvml/load-{next(self._loads)}")

    def reboot(self):
        self._write("proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")

    @property
    def in_use(self):
        """Whether an open session would block an unload, a MIG change or a reset."""
        with (self.root / "dev/nvidiactl").open() as control, suppress(BlockingIOError):
            fcntl.flock(control, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        return True

    def calls(self, what):
        """The processes that did this: load, modprobe, init, hang or shutdown."""
        lines = map(str.split, (self.root / "nvml/calls").read_text().splitlines())
        return [int(pid) for pid, did in lines if did == what]

    def holders(self):
        """The processes that have the library mapped now."""
        found = []
        for pid in self.calls("load"):
            with suppress(OSError):
                if os.fspath(self.root) in Path(f"/proc/{pid}/maps").read_text():
                    found.append(pid)
        return found

    def _device(self, gpu):
        return f"sys/bus/pci/devices/{self.pci(gpu)}.0"

    def _write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)
