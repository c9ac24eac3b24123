"""Reads each pod's share of a time-sliced GPU, from NVML's processes and the host's cgroups."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pynvml

from gpuvigil.core.model.scrape import GPU_UTIL
from gpuvigil.core.monitoring.value_ranges import FB_USED
from gpuvigil.node.nvml.messages import Shares

# A pod's cgroup name, with cgroupfs or systemd. A static pod's UID has no dashes.
_POD = re.compile(r"[/-]pod([0-9a-f_-]{32,36})\b")


def read_shares(handle: Any, host_root: Path, is_instance: bool) -> Shares:
    """Return the shares. A field is left out if they cannot be known. Raises NVMLError."""
    running = pynvml.nvmlDeviceGetComputeRunningProcesses_v3(handle)
    names = _pod_names(host_root)
    pods = {it.pid: _pod_of(it.pid, host_root, names) for it in running}
    if None in pods.values() or (not pods and _may_be_hidden(host_root)):
        return {}
    shares = {}
    if all(it.usedGpuMemory is not None for it in running):
        used = _by_pod({it.pid: it.usedGpuMemory for it in running}, pods)
        shares[FB_USED] = {pod: size >> 20 for pod, size in used.items()}
    if not is_instance and (busy := _utilisation(handle)) is not None:
        # These also cover graphics processes, and some that have just ended.
        pods |= {pid: _pod_of(pid, host_root, names) for pid in busy.keys() - pods.keys()}
        shares[GPU_UTIL] = {pod: min(it, 100) for pod, it in _by_pod(busy, pods).items()}
    return shares


def _utilisation(handle: Any) -> dict[int, int] | None:
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, 0)
    except pynvml.NVMLError_NotFound:
        return {}  # No process has been busy lately.
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        return None
    return {it.pid: it.smUtil for it in sorted(samples, key=lambda it: it.timeStamp)}


def _by_pod(by_pid: Mapping[int, int], pods: Mapping[int, str | None]) -> Counter[str]:
    sums = Counter[str]()
    for pid, value in by_pid.items():
        if pod := pods[pid]:
            sums[pod] += value
    return sums


def _pod_names(host_root: Path) -> dict[str, str]:
    """Return pod names by UID, from the kubelet's log folders: NAMESPACE_NAME_UID."""
    with suppress(OSError):
        folders = (it.name.split("_") for it in (host_root / "var/log/pods").iterdir())
        return {it[2]: f"{it[0]}/{it[1]}" for it in folders if len(it) == 3}
    return {}


def _pod_of(pid: int, host_root: Path, names: Mapping[str, str]) -> str | None:
    """Return a process's pod: "" if it is in no pod, and None if we cannot tell."""
    with suppress(OSError):
        found = _POD.search((host_root / f"proc/{pid}/cgroup").read_text(errors="replace"))
        return names.get(found[1].replace("_", "-")) if found else ""
    return None


def _may_be_hidden(host_root: Path) -> bool:
    """Return whether we are outside the host's PID namespace. NVML may then hide processes."""
    with suppress(OSError):
        return not os.path.samefile(host_root / "proc/1/ns/pid", "/proc/self/ns/pid")  # noqa: PTH121
    return False
