"""`gpuvigil test`, with NVIDIA's bindings on the fake libcuda."""

import json
import os
import time
from pathlib import Path

import pytest

from tests.support.command import gpuvigil
from tests.support.nvml.machine import CRASH, GPU_IS_LOST, HANG, LIBRARIES, Machine
from tests.support.tool_output import dcgmi, gpu_result, nccl, nvbandwidth
from tests.support.waiting import eventually

slow = pytest.mark.slow


class Host(Machine):
    def __init__(self, root, gpus):
        super().__init__(root, gpus=gpus)
        self.options = self.install_cuda()

    def test(self, *args, **env):
        """Return the exit code, and the evidence of what did not pass."""
        done = gpuvigil("test", "--format=json", *self.options, *args, env=self.env | env)
        self.results = json.loads(done.out)["results"]
        index = {uuid: at for at, uuid in enumerate(self.uuids)}
        return done.code, {
            (it["result"], it["test"], index.get(it["gpu"], it["gpu"])): it["evidence"]
            for it in self.results
            if it["result"] != "passed"
        }

    def opened(self):
        return [gpu for gpu in range(len(self.uuids)) if self.calls(f"context{gpu}")]


@pytest.fixture
def host(tmp_path):
    return lambda gpus=1: Host(tmp_path / "a", gpus)


def test_healthy_gpus_pass_and_busy_ones_are_left_alone(host):
    it = host(4)
    it.set(1, processes="77:500:1 ")
    it.set(2, used_mib=900)
    assert it.test() == (
        0,
        {
            ("skipped", "start", 1): "it has work: process 77",
            ("skipped", "start", 2): "it has work: 900 MiB are in use",
        },
    )
    assert {each["test"]: each["evidence"] for each in it.results[2:]} == {
        "compute": "524,288 results of a kernel are right",
        "memory": "12 MiB kept 4 patterns",
        "copy-to-host": "52 GB/s on 2 GPUs",
        "copy-from-host": "55 GB/s on 2 GPUs",
        "copy-to-peer": "370 GB/s on 2 GPUs",
    }
    assert (it.opened(), it.in_use) == ([0, 3], False)
    assert it.test("--gpu=1")[0] == 3


def test_each_fault_is_found_on_its_gpu(host):
    it = host(8)
    faults = ("stuck_bit", "corrupt_result", "corrupt_copy", "runs_nothing")
    for gpu, fault in enumerate(faults):
        it.set(gpu, **{fault: 1})
    it.set(4, host_speed=13, peer_speed=90)
    code, found = it.test()
    assert (code, found["failed", "memory", 0]) == (1, "1 word of 12 MiB came back changed")
    assert {*found} == {
        ("failed", "memory", 0),
        ("failed", "compute", 1),
        ("failed", "copy-from-host", 2),
        ("failed", "compute", 3),
        ("failed", "memory", 3),
        *(("slow", test, 4) for test in ("copy-to-host", "copy-from-host", "copy-to-peer")),
    }


@pytest.mark.parametrize(
    ("function", "error", "code", "words"),
    [
        ("cuInit", 802, 1, "nvidia-fabricmanager"),
        ("cuInit", 803, 1, "does not match the kernel module"),
        ("cuCtxSynchronize", 214, 1, "CUDA_ERROR_ECC_UNCORRECTABLE (214)"),
        ("cuMemAlloc_v2", 2, 3, "CUDA_ERROR_OUT_OF_MEMORY (2)"),
        pytest.param("cuDevicePrimaryCtxRetain", 46, 3, "(46)", marks=slow),
        pytest.param("cuModuleLoadData", 221, 3, "JIT_COMPILER_NOT_FOUND", marks=slow),
        pytest.param("cuInit", 999, 3, "no permission", marks=slow),
        pytest.param("cuMemGetInfo_v2", CRASH, 3, "ended with -11", marks=slow),
        ("nvmlDeviceGetName", GPU_IS_LOST, 1, "NVML error 15"),
        ("nvmlDeviceGetComputeRunningProcesses_v3", 4, 3, "NVML error 4"),
    ],
)
def test_an_error_of_the_driver(host, function, error, code, words):
    (it := host()).misbehave(error, function=function)
    found = it.test()
    assert (found[0], {key[0] for key in found[1]}) == (
        code,
        {"failed" if code == 1 else "skipped"},
    )
    assert words in "".join(found[1].values())


@slow
def test_a_healthy_gpu_does_not_hide_one_that_is_lost_or_cannot_start(host):
    it = host(2)
    it.misbehave(46, 1, "cuDevicePrimaryCtxRetain")
    assert it.test()[0] == 3
    it.misbehave(999, 1, "nvmlDeviceGetHandleByIndex_v2")
    it.set(0, minor=0)
    for env in (
        {},
        {"CUDA_VISIBLE_DEVICES": ",".join(it.uuids)},
        {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd", "SLURM_JOB_GPUS": "0,1"},
    ):
        code, found = it.test(**env)
        assert (code, [*found]) == (1, [("failed", "start", "1")])


@slow
def test_a_hang_ends_at_the_deadline(host):
    (it := host(2)).misbehave(HANG, 1, "cuLaunchKernel")
    started, (code, found) = time.monotonic(), it.test("--timeout=20s")
    assert (code, time.monotonic() - started >= 20) == (1, True)
    assert "not answered" in found["failed", "compute", 1]
    eventually(lambda: not Path(f"/proc/{it.calls('hang')[0]}").exists())
    assert it.test("--timeout=10ms")[0] == 3


@slow
def test_odd_hosts(host):
    it = host(2)
    it.set(0, corrupt_peer=1)
    assert [*it.test()[1]] == [("failed", "copy-to-peer", 0)]
    it.set(no_peers=1)
    assert it.test() == (0, {})
    it.set(0, cuda_mib=6)
    assert it.test("--require-all") == (
        3,
        {("skipped", "memory", 0): "it has no free memory to test"},
    )
    it.set(0, mig=2, cuda_mib=None)
    assert it.test("--gpu=0") == (0, {})
    assert {each["gpu"] for each in it.results} == {it.mig_uuid(0, 0), it.mig_uuid(0, 1)}
    assert it.test(CUDA_VISIBLE_DEVICES=it.uuids[1][:12])[0] == 0
    assert {each["gpu"] for each in it.results} == {it.uuids[1], None}
    it.set_uptime(60)
    it.misbehave(802, function="cuInit")
    assert it.test()[0] == 3


def test_it_opens_nothing_where_it_must_not(host):
    it = host()
    assert gpuvigil("test", *it.options, "--gpu=7", env=it.env).code == 2
    assert it.test(CUDA_VISIBLE_DEVICES="")[0] == 3
    assert it.test(SLURM_SCRIPT_CONTEXT="prolog_slurmd")[0] == 0
    (it.root / "state").mkdir()
    (it.root / "state/pause.json").write_text('{"version": 1, "until": 4e9}')
    assert "paused" in it.test()[1]["skipped", "start", None]
    (it.root / "state/pause.json").unlink()
    it.unload_module()
    assert (it.test()[0], it.calls("modprobe"), it.calls("cuinit")) == (3, [], [])


def test_without_cuda_nothing_is_tested(host):
    it = host()
    next((it.root / LIBRARIES).glob("libcuda*")).write_text("not a library")
    code, found = it.test()
    assert (code, "CUDA cannot be loaded" in found["skipped", "start", 0]) == (3, True)


@slow
def test_the_full_level_runs_the_tools_on_idle_gpus_only(host, tmp_path):
    it, tools = host(4), tmp_path / "tools"
    tools.mkdir()
    for name, text in {
        "nvbandwidth": nvbandwidth([["50.00", "50.00", "9.00"]], as_json=True),
        "all_reduce_perf": nccl("a"),
        "dcgmi": dcgmi(memory=[gpu_result(0, "Fail")]),
    }.items():
        (tools / f"{name}.out").write_text(text)
        (tools / name).write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES $*" >$0.ran; cat $0.out')
        (tools / name).chmod(0o755)
    it.set(0, used_mib=900)
    code, found = it.test("--level=full", PATH=f"{tools}:{os.defpath}")
    slow_copy = "slow", "nvbandwidth host_to_device_memcpy_ce", 3
    assert (code, {*found}) == (1, {("skipped", "start", 0), ("skipped", "dcgmi", None), slow_copy})
    ran = (tools / "all_reduce_perf.ran").read_text().split()
    assert (ran[0].split(","), ran[-1]) == (it.uuids[1:], "3")
    it.set(0, used_mib=4)
    (tools / "nvbandwidth").unlink()
    assert {*it.test("--level=full", PATH=f"{tools}:{os.defpath}")[1]} == {
        ("skipped", "nvbandwidth", None),
        ("failed", "dcgmi memory", "0"),
    }


def test_files(tmp_path):
    (tmp_path / "a").write_text(nccl("a"), encoding="utf-16")
    (tmp_path / "empty").touch()
    done = gpuvigil("test", "a", "-", stdin=nccl("b\x1b", speed=200).encode())
    assert (done.code, done.out.splitlines()[-1]) == (1, "SLOW on b\\x1b: 1 slow, 1 passed")
    assert [gpuvigil("test", *it).code for it in (["a"], ["a", "empty"], ["empty"])] == [0, 3, 2]
