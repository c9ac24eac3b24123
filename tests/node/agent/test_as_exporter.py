"""What users' dashboards and alerts need from the agent's page when something is wrong."""

import pytest

from gpuvigil.formats.address import hostengine_host
from tests.support.kubernetes.pod_resources import pod, pod_resources
from tests.support.nvml.machine import GPU_IS_LOST, NO_PERMISSION, NOT_SUPPORTED, UNKNOWN
from tests.support.waiting import eventually


def last_xids(running):
    return {it["UUID"]: value for it, value in running.rows("DCGM_FI_DEV_XID_ERRORS") if value}


def test_a_gpu_that_fell_off_the_bus_keeps_its_xid_row_and_the_counter_starts_at_0(machine, agent):
    running = agent(machine).ready()
    lost = machine.uuids[2]
    assert running.own("xid_events_total", UUID=lost) == 0
    machine.misbehave(GPU_IS_LOST, gpu=2)
    machine.log_xid(2, 79)
    eventually(lambda: 2 not in running.gpus() and last_xids(running) == {lost: 79})
    assert running.own("xid_events_total", UUID=lost) == 1
    running.stop()
    running.start()
    eventually(lambda: last_xids(running) == {lost: 79})


def test_an_optional_call_or_an_impossible_value_costs_only_itself(machine, agent):
    machine.misbehave(UNKNOWN, 0, "nvmlGpmQueryDeviceSupport")
    machine.misbehave(NO_PERMISSION, 1, "nvmlDeviceGetMigMode")
    machine.misbehave(UNKNOWN, 2, "nvmlDeviceGetMinorNumber")
    machine.set(3, temperature=65535)
    gpus = agent(machine).ready().gpus()
    temperatures = [gpus[gpu].values.get("DCGM_FI_DEV_GPU_TEMP") for gpu in range(5)]
    assert temperatures == [40, 41, 42, None, 44]


def test_an_event_counts_where_nvml_gives_no_pci_address(machine, agent):
    machine.misbehave(NOT_SUPPORTED, function="nvmlDeviceGetPciInfo_v3")
    running = agent(machine).ready()
    machine.send_event(4, 48)
    (fault,) = eventually(running.faults)
    assert (fault["gpu"], fault["xid"]) == (machine.uuids[4], 48)
    eventually(lambda: last_xids(running) == {machine.uuids[4]: 48})


def test_time_sliced_pods_get_their_shares(machine, agent):
    pods = [pod(name, f"{machine.uuids[0]}::{at}") for at, name in enumerate(("a", "b", "idle"))]
    for pid, name in ((11, "a"), (12, "a"), (13, "b")):
        machine.start_process(pid, "ml", name)
    machine.set(0, processes="11:1000:10 12:500:20 13:4000:45")

    def shares(field):
        rows = running.rows(f"DCGM_FI_DEV_{field}")
        return {it.get("pod"): value for it, value in rows if it["gpu"] == "0"}

    with pod_resources("kubelet.sock", pods):
        sharing = ("--pod-resources-kubelet-socket=kubelet.sock", "--kubernetes-virtual-gpus")
        running = agent(machine, "-k", *sharing).ready()
        eventually(lambda: "a" in shares("GPU_TEMP"))
        assert shares("GPU_UTIL") == {None: 91, "a": 30, "b": 45, "idle": 0}
        assert shares("FB_USED") == {None: 20250, "a": 1500, "b": 4000, "idle": 0}
        machine.set(0, processes="99:1:1")
        eventually(lambda: shares("FB_USED") == {None: 20250})


@pytest.mark.parametrize(
    ("address", "host"),
    [
        ("dcgm.example:5555", "dcgm.example"),
        ("tcp://[fd00::7]:5555", "fd00::7"),
        ("engine", "engine"),
        ("localhost:5555", None),
        ("unix:///run/dcgm.sock", None),
    ],
)
def test_the_host_in_a_hostengines_address(address, host):
    assert hostengine_host(address, keeps_loopback=False) == host


@pytest.mark.parametrize(("more", "host"), [((), "engine-7"), (("-k",), "node-a")])
def test_the_host_label_with_a_remote_hostengine(machine, agent, more, host):
    kubelet = "--pod-resources-kubelet-socket=none.sock"
    running = agent(machine, "-r", "engine-7:5555", kubelet, *more).ready()
    labels, _ = running.rows("DCGM_FI_DEV_GPU_TEMP")[0]
    assert labels.get("Hostname", labels.get("hostname")) == host
