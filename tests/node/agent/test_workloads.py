"""Pod and job labels."""

import socket
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from gpuvigil.formats.pod_resources import read_allocations
from gpuvigil.formats.text import UnreadableError
from tests.support.kubernetes.pod_resources import pod, pod_resources, response
from tests.support.waiting import eventually

KUBERNETES = ("-k", "--pod-resources-kubelet-socket=kubelet.sock")


def holders(running, *names):
    rows = (labels for labels, _ in running.rows("DCGM_FI_DEV_FB_USED"))
    place = ("gpu", "GPU_I_ID")
    return [
        tuple(filter(None, map(it.get, (*place, *names)))) for it in rows if it.keys() & set(names)
    ]


def test_each_kind_of_device_id(machine, agent):
    machine.set(2, mig=2)
    machine.set(6, mig=1)
    pods = [
        pod("whole", machine.uuids[0]),
        pod("first", f"{machine.uuids[1]}::0"),
        pod("second", f"{machine.uuids[1]}::1", f"{machine.uuids[1]}::2"),
        pod("mig", machine.mig_uuid(2, 1), resource="nvidia.com/mig-1g.10gb"),
        pod("dra", claimed="gpu-4"),
        pod("renamed", f"{machine.uuids[4]}::0", resource="nvidia.com/gpu.shared"),
        pod("gke", "nvidia5/vgpu3"),
        pod("gke-mig", "nvidia6/gi7"),
        pod("other-vendor", "nvidia7", resource="example.com/nic"),
    ]
    with pod_resources("kubelet.sock", pods):
        running = agent(machine, *KUBERNETES).ready()
        assert eventually(lambda: holders(running, "pod")) == [
            ("0", "whole"),
            ("1", "second"),
            ("2", "8", "mig"),
            ("5", "gke"),
            ("6", "7", "gke-mig"),
        ]
        labels, _ = running.rows("DCGM_FI_DEV_XID_ERRORS")[0]
        assert [*labels][-5:] == ["container", "err_code", "err_msg", "namespace", "pod"]
        running.stop()

        more = ("--kubernetes-virtual-gpus", "--kubernetes-enable-dra")
        running = agent(
            machine, *KUBERNETES, *more, "--nvidia-resource-names=a/b,nvidia.com/gpu.shared"
        ).ready()
        assert eventually(lambda: holders(running, "pod", "vgpu", "dra_claim_name"))[1:8] == [
            ("1", "first", "0"),
            ("1", "second", "1"),
            ("1", "second", "2"),
            ("2", "8", "mig"),
            ("3", "dra", "dra-gpu"),
            ("4", "renamed", "0"),
            ("5", "gke", "3"),
        ]


def test_a_kubelet_that_comes_late_hangs_and_goes(machine, agent):
    running = agent(machine, *KUBERNETES).ready()
    with socket.create_server("kubelet.sock", family=socket.AF_UNIX) as restarting:
        for _ in range(3):
            restarting.accept()[0].close()
    with pod_resources("kubelet.sock", [pod("train-0", machine.uuids[0])]) as kubelet:
        eventually(lambda: holders(running, "pod"))
        kubelet.hangs = True
        assert kubelet.hanging.wait(60)
        running.sample()
        assert holders(running, "pod") == [("0", "train-0")]
    eventually(lambda: not holders(running, "pod"))
    assert len(running.gpus()) == 8


def test_hpc_jobs(machine, agent):
    machine.set(2, mig=2)
    running = agent(machine, "--hpc-job-mapping-dir=jobs").ready()
    Path("jobs/3").mkdir(parents=True)
    files = {
        "0": b"41\n42\n\n41",
        "1": b'\xef\xbb\xbf4"3\r\n',
        "2.8": b"44",
        "4": b"",
        "notes": b"45",
    }
    for name, data in files.items():
        Path("jobs", name).write_bytes(data)
    expected = [("0", "41"), ("0", "42"), ("1", '4"3'), ("2", "8", "44")]
    eventually(lambda: holders(running, "hpc_job") == expected)
    assert len(running.gpus()) == 8


@given(st.data())
def test_a_damaged_answer_is_refused_or_read_and_nothing_else(data):
    whole = response([pod("a", "GPU-1", claimed="gpu-0")]).SerializeToString()
    at, noise = data.draw(st.integers(0, len(whole))), data.draw(st.binary(max_size=12))
    try:
        assert all(isinstance(it.pod, str) for it in read_allocations(whole[:at] + noise))
    except UnreadableError as error:
        assert str(error) in ("it is cut off", "it is not a protobuf message")  # noqa: PT017
