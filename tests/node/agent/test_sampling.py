"""The agent against a driver that is late, changes, hangs and crashes."""

import resource
from pathlib import Path

import pytest

from gpuvigil.core.model.scrape import ENERGY
from gpuvigil.node.agent.workers import MOST_STUCK
from tests.support.nvml.machine import (
    CRASH,
    GPU_IS_LOST,
    HANG,
    INVALID_ARGUMENT,
    LIBRARIES,
    NOT_SUPPORTED,
    UNKNOWN,
    Machine,
)
from tests.support.unkillable import unkillable
from tests.support.waiting import eventually

TEMPERATURE = "DCGM_FI_DEV_GPU_TEMP"


@pytest.mark.parametrize(("how", "cause"), [(HANG, "hung"), (CRASH, "crashed")])
def test_old_values_are_withheld_and_new_ones_return(machine, agent, how, cause):
    running = agent(machine, "--deadline=500ms").ready()
    before = running.gpus()[0].values[ENERGY]
    machine.misbehave(how)
    eventually(lambda: "DCGM_FI_" not in running.text())
    eventually(lambda: running.driver() == {"hung": "hung", "crashed": "failed"}[cause])
    assert running.request("/health").status == 200
    assert running.own("gpus_seen") == 0
    assert running.own("gpus_expected") == 8
    assert running.own("worker_restarts_total", cause=cause) >= 1

    machine.misbehave(None)
    assert running.ready().gpus()[0].values[ENERGY] > before
    assert running.faults() == []


@pytest.mark.parametrize(
    ("how", "health"),
    [
        (HANG, "hung"),
        (CRASH, "failed"),
        (GPU_IS_LOST, "lost"),
        (UNKNOWN, "failed"),
        (INVALID_ARGUMENT, "failed"),
    ],
)
def test_one_bad_gpu_leaves_the_other_seven_on_the_page(machine, agent, how, health):
    running = agent(machine, "--deadline=2s").ready()
    machine.misbehave(how, gpu=3)

    def seven_stay_until(condition):
        assert running.gpus().keys() >= {0, 1, 2, 4, 5, 6, 7}
        return condition()

    eventually(lambda: seven_stay_until(lambda: running.healths()[3] == health))
    running.sample(3)
    assert running.gpus().keys() == {0, 1, 2, 4, 5, 6, 7}
    assert running.own("gpu_state", UUID=machine.uuids[3], state=health) == 1
    assert [fault["code"] for fault in running.faults()] == ["gpu-lost"] * (health == "lost")
    machine.misbehave(None, gpu=3)
    running.ready()


def test_unsupported_is_silent_and_failed_is_told(machine, agent):
    machine.misbehave(NOT_SUPPORTED, gpu=0, function="nvmlDeviceGetTemperature")
    machine.misbehave(UNKNOWN, gpu=1, function="nvmlDeviceGetTemperature")
    machine.set_field(2, 82, -NOT_SUPPORTED)
    running = agent(machine).ready()
    gpus = running.gpus()
    assert [TEMPERATURE in gpus[index].values for index in range(3)] == [False, False, True]
    assert "DCGM_FI_DEV_MEMORY_TEMP" not in gpus[2].values
    ((failed, _),) = running.rows("gpuvigil_agent_field_failed")
    assert (failed["gpu"], failed["field"], failed["nvml_error"]) == ("1", TEMPERATURE, "999")
    assert set(running.healths()) == {"well"}


def test_an_old_driver_that_lacks_functions(tmp_path, agent):
    machine = Machine(tmp_path / "old", gpus=1, installed=False)
    lacking = ("nvmlDeviceGetMemoryInfo_v2", "nvmlGpmQueryDeviceSupport", "nvmlDeviceGetMigMode")
    machine.install(lacking=lacking)
    values = agent(machine).ready().gpus()[0].values
    assert values["DCGM_FI_DEV_FB_USED"] == 20809
    assert not [field for field in values if "PROF" in field or "RESERVED" in field]


def test_a_driver_that_comes_late_and_then_changes(tmp_path, agent):
    machine = Machine(tmp_path / "late", loaded=False)
    running = agent(machine)
    eventually(lambda: "the nvidia module is not loaded" in running.log)
    assert running.own("driver_state", state="absent") == 1
    assert running.healths() == ["unseen"] * 8
    machine.load_module()
    running.ready()

    machine.unload_module()
    eventually(lambda: not machine.holders() and not running.gpus())
    machine.load_module("590.44.01")
    eventually(lambda: running.driver() == "mismatch")
    machine.install(version="590.44.01")
    labels, _ = running.ready().rows(TEMPERATURE)[0]
    assert labels["DCGM_FI_DRIVER_VERSION"] == "590.44.01"
    assert machine.calls("modprobe") == []
    assert running.process.pid not in machine.calls("load")


@pytest.mark.parametrize(
    "folder", [f"run/nvidia/driver/{LIBRARIES}", "usr/lib64", "home/kubernetes/bin/nvidia/lib64"]
)
def test_the_library_is_found_and_loaded_without_its_neighbours(tmp_path, agent, folder):
    machine = Machine(tmp_path / "host", gpus=1, installed=False)
    machine.install("usr/lib", version="535.1")
    (machine.install(folder) / "libc.so.6").write_text("not ours to load")
    agent(machine).ready()
    assert len(machine.calls("load")) == 1


def test_absolute_links_stay_inside_a_given_root(tmp_path, agent):
    machine = Machine(tmp_path / "host", gpus=1, installed=False)
    root = machine.root / "driver"
    running = agent(machine, f"--driver-root={root}")
    eventually(lambda: f"no libnvidia-ml.so.1 in {root}" in running.log)
    machine.install("driver/opt/current")
    (root / LIBRARIES).mkdir(parents=True)
    (root / LIBRARIES / "libnvidia-ml.so.1").symlink_to("/opt/current/libnvidia-ml.so.1")
    running.ready()


def test_a_gpu_that_only_the_bus_shows(machine, agent):
    machine.set(count=7)
    running = agent(machine).ready(7)
    assert (running.own("gpus_expected"), running.own("gpus_seen")) == (8, 7)
    assert running.own("gpu_state", pci=machine.pci(7), state="unseen") == 1
    assert running.faults() == []
    machine.set(count=8)
    running.ready()


def test_a_worker_that_cannot_be_started(tmp_path, agent):
    machine = Machine(tmp_path / "host", loaded=False)
    running = agent(machine)
    eventually(lambda: running.driver() == "absent")
    files = len([*Path(f"/proc/{running.process.pid}/fd").iterdir()])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.prlimit(running.process.pid, resource.RLIMIT_NOFILE, (files + 3, limits[1]))
    machine.load_module()
    eventually(lambda: "no worker can be started" in running.log)
    resource.prlimit(running.process.pid, resource.RLIMIT_NOFILE, limits)
    running.ready()


def test_a_worker_that_cannot_be_killed_is_left_behind_and_told_of(machine, agent):
    running = agent(machine, "--deadline=1s", "--hung-after=500ms").ready()
    with unkillable(*machine.holders()):
        machine.misbehave(HANG, gpu=3)
        (fault,) = eventually(running.faults)
        assert (fault["code"], fault["gpu"]) == ("driver-hung", machine.uuids[3])
        assert running.own("workers_stuck") == 1
        running.sample(5)
        assert len(running.gpus()) == 7
        assert len(machine.calls("load")) == 2
    machine.misbehave(None, gpu=3)
    running.ready()
    eventually(lambda: not running.faults())


def test_stuck_workers_are_capped(machine, agent):
    running = agent(machine, "--deadline=200ms", "--hung-after=500ms").ready()
    with unkillable(*machine.holders()) as hold:
        machine.misbehave(HANG)
        eventually(
            lambda: hold(*machine.holders()) or running.own("workers_stuck") == MOST_STUCK, 90
        )
        started = machine.calls("load")
        (fault,) = eventually(running.faults)
        assert (fault["code"], fault.get("gpu")) == ("driver-hung", None)
        age = running.own("sample_age_seconds")
        eventually(lambda: running.own("sample_age_seconds") > age + 1)
        assert machine.calls("load") == started
        machine.misbehave(None)
    running.ready()
    eventually(lambda: not running.faults())
